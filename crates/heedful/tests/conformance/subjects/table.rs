//! The manual's table of devices states the limits that the suite holds each to.

use itertools::Itertools;
use libtest_mimic::Trial;

use super::Limits;

const PAGE: &str = include_str!("../../../../../docs/devices.md");

/// How each row's first cell starts.
const ROWS: &[(&str, Limits)] = &[
    ("[CPU]", Limits::ALL),
    #[cfg(feature = "cuda")]
    ("[NVIDIA Hopper]", super::cuda::LIMITS),
    #[cfg(feature = "cuda")]
    ("[NVIDIA Ampere", super::cuda::LIMITS),
    #[cfg(feature = "cuda")]
    ("[NVIDIA Blackwell]", super::cuda::LIMITS),
    ("[Vulkan]", Limits::ALL),
    ("[Metal]", Limits::ALL),
];

pub(crate) fn trials() -> impl Iterator<Item = Trial> {
    ROWS.iter().map(|&(device, Limits { dtypes, head_dim, v_head_dim, trained_width, .. })| {
        Trial::test(format!("manual::{}", device.trim_matches(['[', ']'])), move || {
            let row = PAGE.lines().find(|line| line.starts_with(&format!("| {device}"))).ok_or("it has no row")?;
            let cells = format!("| {} | {head_dim}, {v_head_dim} | {trained_width} |", dtypes.iter().rev().join(", "));
            if row.contains(&cells) { Ok(()) } else { Err(format!("expected {cells} in {row}").into()) }
        })
    })
}
