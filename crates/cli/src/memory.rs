//! Refusing work that cannot fit.
//!
//! Linux grants allocations that it cannot back and kills the process when they are touched, so a fallible allocation
//! is not enough there.

use std::fs;
use std::hint::black_box;
use std::path::Path;

use crate::error::Error;
use crate::units::Bytes;

/// Left over for threads' stacks and for the many small allocations whose failure would abort.
const HEADROOM: usize = 16 << 20;

/// Fails if the system has less than `needed` bytes left, or would not grant them to this process.
pub(crate) fn ensure_room(needed: u128) -> Result<(), Error> {
    if let Some(available) = available().filter(|&available| needed > available.into()) {
        return Err(Error::NoRoom { needed: Bytes(needed), available: Bytes(available.into()) });
    }
    let mut trial = Vec::<u8>::new();
    let granted = trial.try_reserve_exact(usize::try_from(needed).unwrap_or(usize::MAX).saturating_add(HEADROOM));
    // The optimiser may otherwise remove an allocation that nothing uses, and assume that it succeeded.
    black_box(trial);
    granted.map_err(|_| Error::Refused { needed: Bytes(needed) })
}

fn available() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |field| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()?.checked_mul(1024)
    };
    let memory = bytes("MemAvailable:")?.min(control_group_limit().unwrap_or(u64::MAX));
    Some(memory.saturating_add(bytes("SwapFree:")?))
}

/// The tightest limit of this process's control group and its ancestors, in version 1 or 2.
fn control_group_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit_of = |line: &str| {
        let (root, file, group) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let read = |group| fs::read_to_string(Path::new(root).join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}
