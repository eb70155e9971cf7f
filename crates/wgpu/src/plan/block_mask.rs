//! Making a block mask from a `mask_mod`.

use heedful_core::expr::ScoresKey;
use heedful_core::{BlockMasking, Result};

use super::builder::PlanBuilder;
use super::{Plan, Step};
use crate::kernel::{BLOCK_SIDE, BLOCK_STRIP};
use crate::{BufferView, Gpu, Kernel};

impl Plan {
    /// Plans [`Gpu::block_mask`].
    pub fn block_mask(gpu: &Gpu, masking: &BlockMasking<BufferView>, out: &BufferView) -> Result<Self> {
        masking.check_output(out)?;
        let (options, [sequences, heads, q_len, kv_len]) = (masking.options(), masking.sizes());
        let scores = ScoresKey::of_mods(None, options.mask_mod).scores().expect("a block mask has a function");
        let counts = [sequences, heads, q_len.div_ceil(BLOCK_SIDE).max(1), kv_len.div_ceil(BLOCK_STRIP).max(1)];
        let flops = (BLOCK_SIDE * BLOCK_STRIP) as f64 * Step::flops_per_score(&scores);
        let step = Step::new(Kernel::BlockMask(scores), counts.into_iter().fold(1, usize::saturating_mul), flops)
            .functions(Some(&scores), &options)
            .extras(masking.tensors())
            .tensor("block_mask", out)
            .count("q_len", q_len)
            .count("kv_len", kv_len);

        let mut builder = PlanBuilder::new(gpu);
        builder.clear(out);
        builder.push(step);
        builder.finish()
    }
}
