//! Counts what each instruction's accesses cost: wavefronts in shared memory, and sectors in global memory.

mod copy;
mod cost;

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub(crate) use self::copy::Cache;
use self::cost::Addresses;
pub(crate) use self::cost::Request;
use crate::Site;
use crate::machine::{Exec, LANES, Mask, resolve};
use crate::program::{Pc, Program, Space};

/// The memory that some [`Traffic`] goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryKind {
    /// Its cost is in wavefronts, each of which reaches one word of every bank.
    Shared,
    /// Its cost is in sectors of 32 bytes.
    Global,
}

/// What the instructions of one sort, on one line, asked of one memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Where it went.
    pub memory: MemoryKind,
    /// Their opcode and modifiers.
    pub instruction: String,
    /// How often a warp executed one of them, with some lane reaching that memory.
    pub requests: u64,
    /// The wavefronts or sectors that those took.
    pub cost: u64,
    /// What they would have taken with no bank conflict, or with adjacent and aligned addresses.
    pub ideal: u64,
    /// The request that exceeded its ideal by most, if any did.
    pub worst: Option<WorstRequest>,
    /// The instruction that made it, or else the first.
    pub site: Site,
}

/// One request of some [`Traffic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorstRequest {
    /// Its wavefronts or sectors.
    pub cost: u64,
    /// What it could have taken.
    pub ideal: u64,
    /// The bytes from each lane's address to the next lane's, if that is the same for all.
    pub stride: Option<i64>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    requests: u64,
    cost: u64,
    ideal: u64,
    worst: Option<(Pc, WorstRequest)>,
}

impl Counts {
    fn add(&mut self, later: Self) {
        self.requests += later.requests;
        self.cost += later.cost;
        self.ideal += later.ideal;
        let excess = |counts: &Self| counts.worst.map(|(_, worst)| worst.cost - worst.ideal);
        if excess(&later) > excess(self) {
            self.worst = later.worst;
        }
    }
}

/// What some clusters have counted. It stays empty without `Options::profile`.
#[derive(Default)]
pub(crate) struct Profile(BTreeMap<(Pc, MemoryKind), Counts>);

impl Profile {
    pub(crate) fn absorb(&mut self, later: Self) {
        later.0.into_iter().for_each(|(key, counts)| self.0.entry(key).or_default().add(counts));
    }

    /// Joins the copies of an instruction on one line of source. The order is the program's.
    pub(crate) fn finish(self, program: &Program) -> Vec<Traffic> {
        let (mut lines, mut known) = (Vec::<(Pc, MemoryKind, Counts)>::new(), HashMap::default());
        for ((pc, memory), counts) in self.0 {
            let Site { ptx, source, .. } = program.site(pc, String::new());
            let line = source.map(|source| (source.file, source.line)).ok_or(pc);
            let index = *known.entry((line, memory, ptx.mnemonic().to_owned())).or_insert(lines.len());
            match lines.get_mut(index) {
                Some((.., earlier)) => earlier.add(counts),
                None => lines.push((pc, memory, counts)),
            }
        }
        let traffic = |(first, memory, Counts { requests, cost, ideal, worst })| {
            let site = program.site(worst.map_or(first, |(pc, _)| pc), String::new());
            let (instruction, worst) = (site.ptx.mnemonic().into(), worst.map(|(_, worst)| worst));
            Traffic { memory, instruction, requests, cost, ideal, worst, site }
        };
        lines.into_iter().map(traffic).collect()
    }
}

impl Exec<'_, '_> {
    /// Counts a request in which each of `lanes` reaches `bytes` bytes at its address.
    #[inline]
    pub(crate) fn count(
        &mut self,
        request: Request,
        lanes: Mask,
        space: Space,
        addresses: &[u64; LANES],
        bytes: usize,
    ) {
        if self.context.options.profile {
            self.add_request(request, lanes, space, addresses, bytes as u64);
        }
    }

    #[cold]
    fn add_request(&mut self, request: Request, lanes: Mask, space: Space, addresses: &[u64; LANES], bytes: u64) {
        let resolved = addresses.map(|address| resolve(space, address));
        let memory_of = |lane: usize| match resolved[lane].0 {
            Space::Shared | Space::Cluster => Some(MemoryKind::Shared),
            Space::Global if space != Space::Const => Some(MemoryKind::Global),
            _ => None,
        };
        for memory in [MemoryKind::Shared, MemoryKind::Global] {
            let own: [_; LANES] = std::array::from_fn(|lane| {
                (lanes >> lane & 1 == 1 && memory_of(lane) == Some(memory)).then_some(resolved[lane].1)
            });
            if own.iter().any(Option::is_some) {
                let counted = match memory {
                    MemoryKind::Shared => cost::wavefronts(request, &own, bytes),
                    MemoryKind::Global => cost::sectors(&own, bytes),
                };
                self.add_counts(memory, counted, &own);
            }
        }
    }

    /// Counts a `cp.async`, whose `readers` read their sources. Its other lanes only write zeros.
    pub(crate) fn count_copy(&mut self, cache: Cache, readers: Mask, ends: [(Space, &[u64; LANES]); 2], bytes: usize) {
        if !self.context.options.profile {
            return;
        }
        let of = |lanes: Mask, (space, addresses): (Space, &[u64; LANES])| -> Addresses {
            std::array::from_fn(|lane| (lanes >> lane & 1 == 1).then(|| resolve(space, addresses[lane]).1))
        };
        let (sources, targets) = (of(readers, ends[0]), of(self.lanes, ends[1]));
        let [wavefronts, sectors] = copy::cost(cache, &sources, &targets, bytes as u64);
        if self.lanes != 0 {
            self.add_counts(MemoryKind::Shared, wavefronts, &targets);
        }
        if readers != 0 {
            self.add_counts(MemoryKind::Global, sectors, &sources);
        }
    }

    fn add_counts(&mut self, memory: MemoryKind, [cost, ideal]: [u64; 2], addresses: &Addresses) {
        let worst = (cost > ideal).then(|| (self.pc, WorstRequest { cost, ideal, stride: cost::stride(addresses) }));
        let counts = Counts { requests: 1, cost, ideal, worst };
        self.cluster.profile.0.entry((self.pc, memory)).or_default().add(counts);
    }
}
