//! `Options::explain`: the formulas that it prints, and the faults of layout that it finds.

mod arithmetic;
mod bench;
mod mma;
mod tiles;
mod wgmma;
