//! Assembling many kernels at once, which the driver would do one by one.

use std::collections::{HashMap, HashSet};
use std::process::Command;

use heedful_cuda::Variant;
use rayon::prelude::*;

use crate::Result;

const SHARED_BYTES: u32 = 227 << 10;

pub(crate) struct Assembled {
    pub machine_code: Vec<u8>,
    pub complaints: String,
}

/// The kernels that fit in shared memory. The files stay in the temporary folder, for `nvdisasm`.
pub(crate) fn all(kernels: impl Iterator<Item = Variant>) -> Result<HashMap<Variant, Assembled>> {
    let mut seen = HashSet::new();
    let distinct: Vec<_> = kernels.filter(|kernel| seen.insert(*kernel)).collect();
    distinct.into_par_iter().enumerate().filter_map(|(index, kernel)| one(index, kernel).transpose()).collect()
}

fn one(index: usize, kernel: Variant) -> Result<Option<(Variant, Assembled)>> {
    let module = kernel.module();
    if module.shared_bytes > SHARED_BYTES {
        return Ok(None);
    }
    let [source, binary] =
        ["ptx", "cubin"].map(|ending| std::env::temp_dir().join(format!("heedful-tune-{index}.{ending}")));
    std::fs::write(&source, module.text)?;
    let ptxas = std::env::var_os("PTXAS").unwrap_or("ptxas".into());
    let output = Command::new(ptxas).args(["-v", "-arch=sm_90a", "-o"]).args([&binary, &source]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{}: {log}", source.display()).into());
    }
    let is_complaint =
        |line: &&str| line.contains("(C75") || line.contains("spill") && !line.contains(" 0 bytes spill stores");
    let complaints: String = log.lines().filter(is_complaint).map(|line| format!("  [{:.110}]", line.trim())).collect();
    eprintln!("{}: {:?}{complaints}", binary.display(), kernel);
    Ok(Some((kernel, Assembled { machine_code: std::fs::read(binary)?, complaints })))
}
