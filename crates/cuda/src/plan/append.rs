//! The plan of an append.

use heedful_core::{Append, Appended, DeviceView, Error, Result};

use super::Plan;
use crate::Card;

impl Plan {
    /// Plans an append on `card`.
    pub fn append(card: &Card, append: &Append<DeviceView>, outputs: &Appended<DeviceView>) -> Result<Self> {
        append.check_layouts(outputs)?;
        Err(Error::Unsupported { device: card.device_name(), reason: "it has no kernel for an append".into() })
    }
}
