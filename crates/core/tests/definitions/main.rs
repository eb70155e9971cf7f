//! Sequences, score options, gradients, append and merge in the reference, against what is known without it.

mod append;
mod errors;
mod fp8;
mod functions;
mod gradients;
mod hostile;
mod indexer;
mod merge;
mod scene;
mod scores;
mod sequences;
mod sparse;
