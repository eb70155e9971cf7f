//! The plan that makes a block mask.

use heedful_core::{BlockMasking, DeviceView, Result};

use super::{Plan, PlanBuilder};
use crate::Card;
use crate::kernels::visibility::BlockMaskKernel;

impl Plan {
    /// Plans the making of a block mask on `card`: one launch, with no workspace.
    pub fn block_mask(card: &Card, masking: &BlockMasking<DeviceView>, out: DeviceView) -> Result<Self> {
        masking.check_output(&out)?;
        card.check_usable()?;
        let mut builder = PlanBuilder::new(card);
        BlockMaskKernel::plan(&mut builder, masking, [None; 2], &out)?;
        Ok(builder.finish())
    }
}
