//! What this machine has, without starting a context on it.

use heedful_core::Result;

use crate::Card;
use crate::driver::Api;

/// The NVIDIA driver and its GPUs.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The newest CUDA that the driver serves: major and minor.
    pub cuda_version: (u32, u32),
    /// The GPUs, of which [`Card::check_usable`] says whether we have kernels for them.
    pub cards: Vec<Card>,
}

/// Lists the GPUs, or says why the driver is missing, too old or not working.
pub fn survey() -> Result<Survey> {
    let api = Api::get()?;
    Ok(Survey { cuda_version: api.version(), cards: api.cards()? })
}
