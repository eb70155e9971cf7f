//! Everything that decides one call, as plain data.

use std::fmt;

use heedful::{DType, Options};

use super::{Call, Data, Outcome, Placement, Poison, Role, SETTINGS, Verdict};
use crate::subjects::Subject;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub dtype: DType,
    pub batch: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
    pub v_head_dim: usize,
    pub options: Options,
    /// Of q, k, v and the output.
    pub placements: [Placement; 4],
    pub poison: Poison,
    pub data: Data,
    pub lse: bool,
    /// For devices that have threads.
    pub threads: usize,
    /// For devices that take a workspace: whether the caller brings it.
    pub lends_workspace: bool,
    pub seed: u64,
}

impl Case {
    /// One dense head of 64 channels with normal data.
    pub(crate) fn new(dtype: DType, q_len: usize, kv_len: usize) -> Self {
        Self {
            dtype,
            batch: 1,
            q_len,
            kv_len,
            kv_heads: 1,
            group: 1,
            head_dim: 64,
            v_head_dim: 64,
            options: Options::new(),
            placements: [Placement::Dense; 4],
            poison: Poison::NaN,
            data: Data::Normal,
            lse: true,
            threads: 3,
            lends_workspace: false,
            seed: SETTINGS.seed,
        }
    }

    pub(crate) fn heads(self, batch: usize, kv_heads: usize, group: usize) -> Self {
        Self { batch, kv_heads, group, ..self }
    }

    pub(crate) fn width(self, head_dim: usize) -> Self {
        Self { head_dim, v_head_dim: head_dim, ..self }
    }

    pub(crate) fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(crate) fn data(self, data: Data) -> Self {
        Self { data, ..self }
    }

    pub(crate) fn place(mut self, roles: &[Role], placement: Placement) -> Self {
        roles.iter().for_each(|&role| self.placements[role as usize] = placement);
        self
    }

    pub(crate) fn shape(&self, role: Role) -> [usize; 4] {
        match role {
            Role::Q => [self.batch, self.q_len, self.kv_heads * self.group, self.head_dim],
            Role::K => [self.batch, self.kv_len, self.kv_heads, self.head_dim],
            Role::V => [self.batch, self.kv_len, self.kv_heads, self.v_head_dim],
            Role::Out => [self.batch, self.q_len, self.kv_heads * self.group, self.v_head_dim],
        }
    }

    pub(crate) fn call(self) -> Call {
        Call::new(self)
    }

    pub(crate) fn run(self, subject: &dyn Subject) -> Verdict<Outcome> {
        self.call().run(subject)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, options, placements, poison, data, lse, threads, lends_workspace, seed, .. } = self;
        write!(f, "{dtype}, {options:?}, {data:?} data from seed {seed}, lse {lse}, {threads} threads, ")?;
        write!(f, "lends workspace {lends_workspace}, {placements:?} in {poison:?}")
    }
}
