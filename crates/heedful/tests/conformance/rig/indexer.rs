//! An indexer's call as plain data.

use heedful::check::check_indexer;
use heedful::{Anchor, DType, Device, IndexerOptions, Progress};
use itertools::iproduct;

use super::data::hash;
use super::job::Tensors;
use super::memory::Memory;
use super::placement::Arena;
use super::{Case, Errand, Geometry, Job, Operation, Role, Verdict, noise};
use crate::subjects::Subject;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerCase {
    /// The dtypes, the shapes, the sequences and where the tensors lie. Its options are not used.
    pub case: Case,
    pub top: usize,
    /// The anchor, if it is causal.
    pub causal: Option<Anchor>,
    pub compress_ratio: usize,
    /// That of the first sequence. Each other starts 3 tokens after the one before.
    pub q_start: Option<i32>,
    pub has_scales: bool,
    /// With small integers no device rounds, and many scores tie, so the lists must be the reference's.
    pub is_exact: bool,
}

impl IndexerCase {
    pub(crate) fn new(case: Case, top: usize) -> Self {
        Self { case, top, causal: None, compress_ratio: 1, q_start: None, has_scales: true, is_exact: true }
    }

    pub(crate) fn run(self, subject: &dyn Subject) -> Verdict {
        if self.is_exact {
            return self.errand().run(subject);
        }
        self.errand().run_judged(subject, |job| {
            let Operation::Indexer(options) = &job.operation else { unreachable!("it was made here") };
            let view = |region| job.memory.view(region);
            let (indexer, out) = (job.tensors.indexer(options, view)?, view(job.tensors[Role::Out])?);
            Ok(check_indexer(&indexer, out, Progress::NONE)?.map(|wrong| wrong.to_string()))
        })
    }

    /// What belongs to no sequence is left as poison.
    pub(crate) fn errand(self) -> Errand {
        let (case @ Case { group: heads, head_dim, seed, .. }, mut arena) = (self.case, Arena::default());
        let geometry = Geometry::of(&case);
        let ([batch, q_len], [entries, slots]) = (geometry.rows, geometry.pool);
        let mut wanted = vec![
            (Role::Q, case.dtype, [batch, q_len, heads, head_dim]),
            (Role::K, case.kv_dtype(), [entries, slots, 1, head_dim]),
            (Role::Weights, DType::F32, [1, batch, q_len, heads]),
            (Role::Out, DType::I32, [batch, q_len, 1, self.top]),
        ];
        wanted.extend(self.has_scales.then_some((Role::KScale, DType::F32, [1, 1, entries, slots])));
        wanted.extend(self.q_start.map(|_| (Role::QStart, DType::I32, [1, 1, 1, case.batch])));
        wanted.extend(Role::EXTRAS.into_iter().filter_map(|role| Some((role, DType::I32, geometry.table(role)?.0))));
        let place = |(role, dtype, shape)| (role, arena.place(dtype, shape, case.placements[role]));
        let tensors = Tensors(wanted.into_iter().map(place).collect());

        let mut memory = Memory::new(arena.bytes, case.poison, case.out_dtype());
        for (&role, region) in &tensors.0 {
            if region.layout.dtype().fp8().is_some() {
                memory.poison_bytes(region, case.poison);
            }
            geometry.table(role).inspect(|(_, entries)| memory.fill_integers(region, entries));
        }
        if let Some(start) = self.q_start {
            let starts: Vec<_> = (0..case.batch as i32).map(|nth| start.saturating_add(3 * nth)).collect();
            memory.fill_integers(&tensors[Role::QStart], &starts);
        }
        let value = |role, index| {
            if self.is_exact { (hash(seed, role, index) % 5) as f32 - 2.0 } else { noise(seed, role, index) }
        };
        for (sequence, (role, factor, heads)) in
            iproduct!(0..case.batch, [(Role::Q, Role::Weights, heads), (Role::K, Role::KScale, 1)])
        {
            for position in 0..geometry.length(role, sequence) {
                let Some([entry, row]) = geometry.locate(role, sequence, position) else { continue };
                for head in 0..heads {
                    memory.fill_row(&tensors[role], [entry, row, head], 0..head_dim, |channel| {
                        value(role, [entry, row, head, channel])
                    });
                    let index = if role == Role::Q { [0, entry, row, head] } else { [0, 0, entry, row] };
                    tensors.get(factor).inspect(|region| memory.store(region.byte(index), value(factor, index)));
                }
            }
        }

        let options =
            IndexerOptions::top(self.top).causal(self.causal.is_some()).anchor(self.causal.unwrap_or_default());
        let operation = Operation::Indexer(Box::new(options.compress_ratio(self.compress_ratio)));
        Errand {
            job: Job { operation, memory, tensors, threads: case.threads, lends_workspace: case.lends_workspace },
            description: format!("{self:?}"),
            model: |job| job.on_host(&Device::open("reference")?),
            slack: Vec::new(),
        }
    }
}
