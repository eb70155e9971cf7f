//! From a call to the launches that compute it. No GPU is needed to make a plan, or to read one.

mod access;
mod append;
mod backward;
mod block_mask;
mod builder;
mod forward;
mod indexer;
mod merge;

use std::borrow::Cow;
use std::sync::Arc;

pub(crate) use access::{Access, PIECE_BYTES};
pub(crate) use builder::PlanBuilder;
use heedful_core::Result;
use heedful_ptx::{Argument, Arguments};

use crate::kernels::queue::count_tiles;
use crate::{Card, Variant};

/// One thing to queue on the stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Sets 32-bit words.
    Fill {
        /// The first.
        address: u64,
        /// Their value.
        word: u32,
        /// How many.
        count: usize,
    },
    /// Runs a kernel.
    Launch {
        /// Which.
        variant: Variant,
        /// The size of its grid.
        ctas: u32,
        /// How many of those make a cluster.
        cluster: u32,
        /// Its arguments.
        arguments: Vec<Argument>,
        /// Which of those is dropout's seed.
        seed_at: Option<usize>,
    },
}

impl Step {
    pub(crate) fn launch(variant: Variant, ctas: u32, arguments: &impl Arguments) -> Self {
        let mut encoded = Vec::with_capacity(96);
        arguments.encode(&mut encoded);
        Self::Launch { variant, ctas, cluster: 1, arguments: encoded, seed_at: None }
    }

    /// A launch with a cluster of `size` in place of each CTA.
    pub(crate) fn in_clusters(mut self, card: &Card, size: usize) -> Result<Self> {
        if let Self::Launch { ctas, cluster, .. } = &mut self {
            (*ctas, *cluster) = (count_tiles(card, &[*ctas as usize, size])? as u32, size as u32);
        }
        Ok(self)
    }

    /// A launch with `more` arguments, whose number depends on the kernel.
    pub(crate) fn and_all(mut self, more: Vec<Argument>) -> Self {
        if let Self::Launch { arguments, .. } = &mut self {
            arguments.extend(more);
        }
        self
    }

    /// A launch with `more` arguments, if there are any.
    pub(crate) fn and(mut self, more: Option<impl Arguments>) -> Self {
        if let (Self::Launch { arguments, .. }, Some(more)) = (&mut self, more) {
            more.encode(arguments);
        }
        self
    }

    /// Likewise, where the first of them is dropout's seed.
    pub(crate) fn and_seeded(mut self, more: Option<impl Arguments>) -> Self {
        if let (Self::Launch { arguments, seed_at, .. }, Some(_)) = (&mut self, &more) {
            *seed_at = Some(arguments.len());
        }
        self.and(more)
    }
}

/// How one call will run: its kernels, their grids, and the workspace that they need. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Plan {
    /// With the workspace where a [`PlanBuilder`] pretends that it is.
    steps: Arc<[Step]>,
    workspace_bytes: usize,
    /// Takes the place of the one in the steps.
    seed: Option<u64>,
}

impl Plan {
    /// The plan of the same call with this seed for dropout.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        let has_dropout = self.steps.iter().any(|step| matches!(step, Step::Launch { seed_at: Some(_), .. }));
        Self { seed: has_dropout.then_some(seed), ..self }
    }

    /// The scratch memory that a launch needs; often none.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The kernels that it launches, in order.
    pub fn kernels(&self) -> impl Iterator<Item = Variant> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch { variant, .. } => Some(*variant),
            Step::Fill { .. } => None,
        })
    }

    /// What to queue, in order, given where the workspace is.
    pub fn steps(&self, workspace: u64) -> Cow<'_, [Step]> {
        if self.workspace_bytes == 0 && self.seed.is_none() {
            return Cow::Borrowed(&self.steps);
        }
        let mut steps = self.steps.to_vec();
        let relocate = |address: &mut u64| *address = builder::relocated(*address, workspace);
        for step in &mut steps {
            match step {
                Step::Fill { address, .. } => relocate(address),
                Step::Launch { arguments, seed_at, .. } => {
                    arguments.iter_mut().for_each(|argument| match argument {
                        Argument::Pointer(address) => relocate(address),
                        Argument::TensorMap(map) => relocate(&mut map.address),
                        Argument::Scalar(_) => {}
                    });
                    if let Some((at, seed)) = seed_at.zip(self.seed) {
                        arguments[at] = Argument::Scalar(seed);
                    }
                }
            }
        }
        Cow::Owned(steps)
    }
}
