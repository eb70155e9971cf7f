//! The plan of a backward pass.

use heedful_core::{Backward, DeviceView, Error, Gradients, Result};

use super::Plan;
use crate::Card;

impl Plan {
    /// Plans a backward pass on `card`.
    pub fn backward(card: &Card, backward: &Backward<DeviceView>, gradients: &Gradients<DeviceView>) -> Result<Self> {
        backward.check_outputs(gradients)?;
        Err(Error::Unsupported { device: card.device_name(), reason: "it has no kernel for a backward pass".into() })
    }
}
