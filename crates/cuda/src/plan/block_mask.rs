//! The plan that makes a block mask.

use heedful_core::{BlockMasking, DeviceView, Error, Result};

use super::Plan;
use crate::Card;

impl Plan {
    /// Plans the making of a block mask on `card`.
    pub fn block_mask(card: &Card, masking: &BlockMasking<DeviceView>, out: DeviceView) -> Result<Self> {
        masking.check_output(&out)?;
        Err(Error::Unsupported { device: card.device_name(), reason: "it cannot make block masks yet".into() })
    }
}
