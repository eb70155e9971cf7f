//! `heedful._native`: what `python/heedful` calls. That package holds the public signatures and their documentation.
//!
//! A `library` says where its arrays' elements lie and allocates the results; `operands` gathers them, and
//! `options` reads the rest by name; `attention`, `append`, `blocks`, `indexer` or `merge` states the work; `host` or `cuda` runs
//! it. Nothing here links NumPy or PyTorch, so one wheel serves all their versions.

mod append;
mod attention;
mod axes;
mod blocks;
mod cuda;
mod doctor;
mod error;
mod host;
mod indexer;
mod library;
mod merge;
mod operands;
mod options;
mod plans;
mod program;
mod scalars;
mod search;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::append::append;

    #[pymodule_export]
    use crate::attention::{attention, backward};

    #[pymodule_export]
    use crate::blocks::block_mask;

    #[pymodule_export]
    use crate::doctor::doctor;

    #[pymodule_export]
    use crate::indexer::indexer;

    #[pymodule_export]
    use crate::library::shortcuts::{host_seed, usual_place};

    #[pymodule_export]
    use crate::merge::merge;

    #[pymodule_export]
    use crate::options::plain_settings;

    #[pymodule_export]
    use crate::plans::plans_reused;

    #[pymodule_export]
    use crate::search::search;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The magnitude above which an LSE is too coarse to rebuild the weights of this dtype.
    #[pyfunction]
    fn coarse_limit(dtype: &str) -> PyResult<f32> {
        let dtype = dtype.parse().map_err(|error| PyValueError::new_err(format!("{error}")))?;
        Ok(heedful::coarse::limit(dtype))
    }

    /// Runs the `heedful` command on `args`, whose first is the program's name, and returns its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| heedful_cli::main(args))
    }
}
