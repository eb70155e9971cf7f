//! Times variants of the kernels side by side, to fill the tables in `tiling.rs`.
//!
//! ```text
//! cargo run --release -p heedful-cuda --example tune -- bench/workloads.csv 'd64-1k,d64-4k consumers=2,3 keys=128,176'
//! ```
//!
//! Each argument after the first names workloads (NAME or GROUP/NAME), then values for fields of their tiling and order;
//! every combination is tried, with the best known for the rest. `ptxas` assembles them in parallel, and with no GPU that is all that
//! happens. Those that fit are checked against the reference, then take turns, with L2 flushed before each call.
//! `HEEDFUL_KERNELS` names the family.

mod assemble;
mod candidate;
mod race;

use std::error::Error;

use heedful_cuda::Gpu;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let workloads =
        std::fs::read_to_string(arguments.next().ok_or("usage: tune WORKLOADS.csv 'NAME,… FIELD=VALUE,…'…")?)?;
    let gpu = Gpu::open(0).inspect_err(|error| println!("assembling only: {error}")).ok();
    let heats = candidate::heats(&workloads, arguments, gpu.as_ref().map_or(&candidate::h100()?, Gpu::card))?;
    let assembled =
        assemble::all(heats.iter().flat_map(|heat| &heat.candidates).map(|candidate| candidate.choice.variant()))?;
    let Some(gpu) = gpu else { return Ok(()) };
    let track = race::Track::new(&gpu, &heats)?;
    heats.iter().try_for_each(|heat| track.run(heat, &assembled))
}
