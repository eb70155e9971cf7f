//! The backward pass.
//!
//! One persistent CTA stays on each multiprocessor, and takes tiles of keys. Its [`producer`] loads a tile's K and V,
//! and then Q, dO and the row statistics of every block of queries that sees it, in every head of the group. Two
//! [consumers](consumer) each own 64 of the keys, and run the main loop. [`backward`](crate::kernels::backward) has the
//! mathematics, and the kernels before and after this one.

mod consumer;
mod courier;
mod launch;
mod producer;
mod tiling;

use consumer::Consumer;
use heedful_ptx::{Kernel, Module, Target};
use launch::Tensors;
use producer::{Pipelines, produce};
pub use tiling::BackwardTiling;
use tiling::CONSUMERS;

use crate::kernels::persistent::cta;

type Backward = crate::Backward<BackwardTiling>;

impl Backward {
    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, cta::threads(CONSUMERS));
        let (tensors, params) = (&Tensors::declare(k, self), &self.declare(k));
        let pipelines = Pipelines::new(k, self, params);
        cta::specialise(
            k,
            CONSUMERS,
            self.producer_registers(),
            |warp| {
                k.refresh_shared_addresses();
                produce(params, tensors, pipelines, warp);
            },
            |warp| {
                k.refresh_shared_addresses();
                Consumer::new(k, self, pipelines, warp).run(pipelines);
            },
        );
        k.finish()
    }

    /// A scout wants more, which the consumers can spare if their blocks are short.
    fn producer_registers(&self) -> u32 {
        let has_room = self.width * self.tiling.queries <= 64 * 64;
        match self.features.skip_blocks() {
            true if has_room => 40,
            true => cta::fewest_producer_registers(self.features),
            false => 24,
        }
    }
}
