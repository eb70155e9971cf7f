//! What this machine has, without starting a context on it.

use heedful_core::{Error, Result};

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

impl Card {
    /// Fails, saying why, unless we have kernels for this GPU.
    pub fn check_usable(&self) -> Result<()> {
        let (major, minor) = self.compute_capability;
        if (major, minor) == (9, 0) {
            return Ok(());
        }
        let reason =
            format!("{} is sm_{major}{minor}, and the kernels need Hopper (sm_90), such as an H100", self.name);
        Err(Error::Unavailable { device: self.device_name(), reason })
    }
}
