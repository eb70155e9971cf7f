//! Ways in which attention kernels have gone wrong in public bug reports. Each test starts with the reported input,
//! and goes on to others of its kind.

pub(super) mod extended;
pub(super) mod plain;
