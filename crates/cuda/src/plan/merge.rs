//! The plan of a merge.

use heedful_core::{DeviceView, Error, Merge, Result};

use super::Plan;
use crate::Card;

impl Plan {
    /// Plans a merge on `card`.
    pub fn merge(card: &Card, merge: &Merge<'_, DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Self> {
        merge.check_outputs(&out, lse)?;
        Err(Error::Unsupported { device: card.device_name(), reason: "it has no kernel for a merge".into() })
    }
}
