//! A merge as plain data.

use heedful::{DType, Device, Output};

use super::data::hash;
use super::job::Tensors;
use super::memory::Memory;
use super::placement::Arena;
use super::{Errand, Job, Operation, Placement, Poison, Role, SETTINGS, Verdict, noise};
use crate::subjects::Subject;

#[derive(Clone, Debug)]
pub(crate) struct MergeCase {
    pub dtype: DType,
    pub out_dtype: DType,
    pub shape: [usize; 4],
    /// Where each lies.
    pub parts: Vec<Placement>,
    /// Where their log-sum-exps lie.
    pub lses: Placement,
    pub out: Placement,
    pub wants_lse: bool,
    /// The centre and the spread of the log-sum-exps.
    pub levels: (f32, f32),
    /// How many rows in eight saw no key in a part. Their outputs hold poison.
    pub empty: u64,
    pub threads: usize,
    pub lends_workspace: bool,
    pub seed: u64,
}

impl MergeCase {
    pub(crate) fn new(dtype: DType, parts: usize, shape: [usize; 4]) -> Self {
        Self {
            dtype,
            out_dtype: dtype,
            shape,
            parts: vec![Placement::Dense; parts],
            lses: Placement::Dense,
            out: Placement::Dense,
            wants_lse: true,
            levels: (3.0, 1.0),
            empty: 0,
            threads: 3,
            lends_workspace: false,
            seed: SETTINGS.seed,
        }
    }

    pub(crate) fn run(&self, subject: &dyn Subject) -> Verdict {
        self.errand().run(subject)
    }

    pub(crate) fn errand(&self) -> Errand {
        let ([batch, q_len, heads, width], mut arena) = (self.shape, Arena::default());
        let rows = [1, 1, 1, batch * heads * q_len];
        let place = |&placement| Output {
            out: arena.place(self.dtype, self.shape, placement),
            lse: arena.place(DType::F32, rows, self.lses),
        };
        let parts: Vec<_> = self.parts.iter().map(place).collect();
        let mut tensors = Tensors([(Role::Out, arena.place(self.out_dtype, self.shape, self.out))].into());
        tensors.0.extend(self.wants_lse.then(|| (Role::Lse, arena.place(DType::F32, rows, Placement::Offset(1)))));

        let mut memory = Memory::new(arena.bytes, Poison::NaN, self.dtype);
        for (nth, part) in parts.iter().enumerate() {
            let seed = self.seed.wrapping_add(nth as u64);
            let is_empty = |row| hash(!seed, Role::Lse, [0, 0, 0, row]) % 8 < self.empty;
            let level = |index| self.levels.0 + self.levels.1 * noise(seed, Role::Lse, index);
            memory.fill(&part.lse, |index| if is_empty(index[3]) { f32::NEG_INFINITY } else { level(index) });
            for row in (0..rows[3]).filter(|&row| !is_empty(row)) {
                let [batch, query, head] = [row / q_len / heads, row % q_len, row / q_len % heads];
                memory.fill_row(&part.out, [batch, query, head], 0..width, |c| {
                    noise(seed, Role::Out, [batch, query, head, c])
                });
            }
        }
        let (threads, lends_workspace) = (self.threads, self.lends_workspace);
        Errand {
            job: Job { operation: Operation::Merge(parts), memory, tensors, threads, lends_workspace },
            description: format!("{self:?}"),
            model: |job| job.on_host(&Device::open("reference")?),
            // A fast exponential is off by 2⁻¹⁹, in the sum and in its terms, and the values are below 4.
            slack: vec![(Role::Out, 2e-5), (Role::Lse, 2e-5)],
        }
    }
}
