//! The tensors that a `score_mod` and a `mask_mod` read, and block masks, as plain data.

use heedful::expr::MAX_TENSORS;
use heedful::{BLOCKS_PER_WORD, DType, Device};

use super::data::hash;
use super::job::supervise;
use super::{Case, Geometry, Operation, Role, TestCall, Verdict, noise};
use crate::subjects::Subject;

/// The functions themselves are among a case's options.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Functions {
    pub score_tensors: [Option<Captured>; MAX_TENSORS],
    pub mask_tensors: [Option<Captured>; MAX_TENSORS],
    pub blocks: Option<Blocks>,
}

/// A tensor that a function loads from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Captured {
    pub dtype: DType,
    pub shape: [usize; 4],
    pub contents: Contents,
    /// Whether a backward pass that trains scores is asked for its gradient.
    pub is_trained: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Contents {
    Noise,
    /// This share is true, as any byte but 0.
    Chance(f32),
    /// Whole numbers, from the first to below the second.
    Between(i32, i32),
    /// These, again and again along the last axis.
    Listed(&'static [f64]),
    Of(fn([usize; 4]) -> f64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    /// Which of `[sequences, heads]` have size 1.
    pub broadcast: [bool; 2],
    pub bits: Bits,
}

/// What a block mask says.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bits {
    /// What the reference makes of the `mask_mod`.
    Made,
    /// Any two bits, also past the last key, whatever the `mask_mod` says.
    Random,
    /// Those of `[sequence, head, block of queries, block of keys]`.
    Of(fn([usize; 4]) -> u32),
}

impl Captured {
    /// `shape` is that of the last axes.
    pub(crate) fn new(dtype: DType, shape: &[usize], contents: Contents) -> Self {
        let mut whole = [1; 4];
        whole[4 - shape.len()..].copy_from_slice(shape);
        Self { dtype, shape: whole, contents, is_trained: !matches!(dtype, DType::I32 | DType::Bool) }
    }

    pub(crate) fn noise(shape: &[usize]) -> Self {
        Self::new(DType::F32, shape, Contents::Noise)
    }

    fn value(self, seed: u64, role: Role, index: [usize; 4]) -> f64 {
        let bits = hash(seed, role, index);
        match self.contents {
            Contents::Noise => noise(seed, role, index).into(),
            Contents::Chance(share) if (bits >> 48) as f32 >= share * 65536.0 => 0.0,
            Contents::Chance(_) => [1.0, 2.0, 128.0, 255.0][bits as usize % 4],
            Contents::Between(start, end) => f64::from(start) + (bits % u64::from(end.abs_diff(start))) as f64,
            Contents::Listed(values) => values[index[3] % values.len()],
            Contents::Of(value) => value(index),
        }
    }
}

impl Blocks {
    pub(crate) const MADE: Self = Self { broadcast: [false; 2], bits: Bits::Made };
    pub(crate) const RANDOM: Self = Self { bits: Bits::Random, ..Self::MADE };

    pub(crate) const fn shared(self) -> Self {
        Self { broadcast: [true; 2], ..self }
    }

    /// `[sequences, heads, q_len, kv_len]`, for the longest sequence.
    fn sizes(self, case: &Case, geometry: &Geometry) -> [usize; 4] {
        let longest = |role| (0..case.batch).map(|sequence| geometry.length(role, sequence)).max().unwrap_or(0);
        let count = |axis: usize, count: usize| if self.broadcast[axis] { 1 } else { count.max(1) };
        let q_len = if case.batch == 0 { geometry.rows[1] } else { longest(Role::Q) };
        let kv_len = if case.batch == 0 { geometry.slots[1] } else { longest(Role::K) };
        [count(0, case.batch), count(1, case.kv_heads * case.group), q_len, kv_len]
    }
}

impl Functions {
    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_none() && self.score_tensors.iter().chain(&self.mask_tensors).all(Option::is_none)
    }

    fn captured(&self) -> impl Iterator<Item = (Role, Captured)> {
        let roles = Role::SCORE_TENSORS.into_iter().chain(Role::MASK_TENSORS);
        roles.zip(self.score_tensors.into_iter().chain(self.mask_tensors)).filter_map(|(role, it)| Some((role, it?)))
    }
}

impl Case {
    /// The dtype and the shape of one of [`Role::of_functions`], if the call has it.
    pub(super) fn tensor_of_functions(&self, geometry: &Geometry, role: Role) -> Option<(DType, [usize; 4])> {
        if role == Role::BlockMask {
            let [sequences, heads, q_len, kv_len] = self.functions.blocks?.sizes(self, geometry);
            let [rows, words] = self.options.block_size.table(q_len, kv_len);
            return Some((DType::I32, [sequences, heads, rows, words]));
        }
        if let Some(nth) = Role::DSCORE_TENSORS.iter().position(|&gradient| gradient == role) {
            let input = self.functions.score_tensors[nth].filter(|it| it.is_trained && self.trains_scores)?;
            return Some((DType::F32, input.shape));
        }
        self.functions.captured().find(|it| it.0 == role).map(|(_, it)| (it.dtype, it.shape))
    }
}

impl TestCall {
    pub(super) fn with_tensors_of_functions(mut self) -> Self {
        let (Case { functions, seed, .. }, memory) = (self.case, &mut self.job.memory);
        for (role, tensor) in functions.captured() {
            self.job.tensors[role].for_each(|index, byte| match tensor.value(seed, role, index) {
                value if tensor.dtype == DType::I32 => memory.store(byte, value as i32),
                value => memory.write(byte, tensor.dtype, value as f32),
            });
        }
        let Some(blocks) = functions.blocks else { return self };
        let region = self.job.tensors[Role::BlockMask];
        match blocks.bits {
            Bits::Made => self.make_block_mask_by_reference(),
            Bits::Random => region.for_each(|at, byte| memory.store(byte, hash(seed, Role::BlockMask, at) as u32)),
            Bits::Of(bits) => region.for_each(|[sequence, head, row, word], byte| {
                let placed = |nth| bits([sequence, head, row, word * BLOCKS_PER_WORD + nth]) << (2 * nth);
                memory.store(byte, (0..BLOCKS_PER_WORD).map(placed).sum::<u32>());
            }),
        }
        self
    }

    fn masking(&self) -> Operation {
        let blocks = self.case.functions.blocks.expect("the case has no block mask");
        Operation::BlockMask(self.case.options, blocks.sizes(&self.case, &self.geometry))
    }

    fn make_block_mask_by_reference(&mut self) {
        let masking = self.masking();
        let operation = std::mem::replace(&mut self.job.operation, masking);
        Device::open("reference").and_then(|it| self.job.on_host(&it)).expect("the reference makes any block mask");
        self.job.operation = operation;
    }

    /// Has the subject make the block mask again. It must have the reference's bits, and no other byte may change.
    pub(crate) fn run_masking(mut self, subject: &dyn Subject) -> Verdict {
        let (expected, region) = (self.job.memory.clone(), self.job.tensors[Role::BlockMask]);
        self.job.memory.erase(&region);
        self.job.operation = self.masking();
        let what = format!("the block mask of {self}");
        supervise(&what, subject, || subject.run(&mut self.job))?.map_err(|error| format!("{error}\n  in {what}"))?;

        let mut fault = None;
        region.for_each(|index, byte| {
            let [given, expected] = [&self.job.memory, &expected]
                .map(|memory| bytemuck::pod_read_unaligned::<u32>(&memory.bytes()[byte..][..4]));
            if given != expected {
                fault.get_or_insert(format!("word {index:?} is {given:#010x}, not {expected:#010x}"));
            }
        });
        let stray = self.job.memory.first_change(&expected.snapshot());
        match fault.or(stray.map(|byte| format!("byte {byte} was written, and must not be"))) {
            Some(fault) => Err(format!("{fault}\n  in {what}").into()),
            None => Ok(()),
        }
    }
}
