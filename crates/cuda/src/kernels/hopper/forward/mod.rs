//! The forward pass.
//!
//! One persistent CTA stays on each multiprocessor, and takes tiles of queries. Its first warpgroup is the
//! [producer](crate::kernels::persistent::producer), which loads Q, K and V into rings by TMA. The others are
//! [consumers](consumer), which each own 64 rows of the tile and run the main loop.

mod consumer;
mod launch;
mod multicast;
mod pairs;
mod tiling;
mod widening;

use consumer::Consumer;
use heedful_ptx::{Kernel, Module, Target};
pub use tiling::Tiling;

use super::writer::OutputWriter;
use crate::kernels::persistent::cta;
use crate::kernels::persistent::inputs::TmaInputs;
use crate::kernels::persistent::maps::GqaMap;
use crate::kernels::persistent::producer::produce;

type Forward = crate::Forward<Tiling>;

impl Forward {
    pub(crate) fn module(&self) -> Module {
        let threads = cta::threads(self.tiling.consumers + self.widening_groups());
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, threads);
        // Products of so few keys are short, and wait for their descriptors while the other warpgroup's scores issue.
        if self.tiling.speculates && !self.has_spare_p() && self.tiling.keys <= 64 {
            k.keep_descriptors_whole();
        }
        let (inputs, out) = (TmaInputs::declare(k, self.features), k.argument::<GqaMap>("out"));
        let params = &self.declare(k);
        let writer =
            OutputWriter::reserve(k, self, self.tiling.staged_output.then(|| self.tiling.consumer_warps()), out);
        let mut pipelines = self.of_one_cta().pipelines(k, params);
        let partial_scores = self.pair_up(k, &mut pipelines);
        cta::specialise_with(
            k,
            self.tiling.consumers,
            self.producer_registers(),
            self.aides(pipelines),
            |warp| {
                produce(params, &self.own_half(inputs), pipelines, warp);
                self.widen_in_spare_warps(pipelines, warp);
            },
            |warp| Consumer::new(k, self, params, (pipelines, partial_scores), writer, warp).run(pipelines),
        );
        k.finish()
    }

    fn producer_registers(&self) -> u32 {
        match self.width {
            // Rows of five panels take more.
            513.. => 48,
            // Four stages of short blocks can spill with fewer, and these consumers have some to spare.
            193.. if self.tiling.keys == 32 && self.features.scores.is_some() && self.features.are_light() => 32,
            _ => cta::fewest_producer_registers(self.widened().features),
        }
    }
}
