//! The doctor, with a Python function in this process or in another.

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use heedful::Progress;
use heedful_cli::Renderings;
use heedful_doctor::Failure;
use heedful_doctor::wire::Channel;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// An exception that ends the examination, such as `KeyboardInterrupt`, kept to be raised again.
type Interruption = Arc<OnceLock<PyErr>>;

/// A `heedful._doctor._Channel`.
struct InProcess {
    channel: Py<PyAny>,
    greeting: Option<String>,
    interruption: Interruption,
}

impl InProcess {
    fn with<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, Failure> {
        Python::attach(|py| call(self.channel.bind(py))).map_err(|error| {
            self.interruption.get_or_init(|| error);
            Failure::Stopped("Python raised an exception".into())
        })
    }
}

impl Channel for InProcess {
    fn open(&mut self, folder: &Path) -> Result<String, Failure> {
        let greet = |channel: &Bound<'_, PyAny>| channel.call_method1("greet", (folder.as_os_str(),))?.extract();
        let greeting = self.greeting.take().map_or_else(|| self.with(greet), Ok)?;
        Ok(self.greeting.insert(greeting).clone())
    }

    fn ask(&mut self, line: &str) -> Result<String, Failure> {
        match self.with(|channel| channel.call_method1("answer", (line,))?.extract())? {
            Some(reply) => Ok(reply),
            None => {
                Err(Failure::Hung(Duration::from_secs_f64(self.with(|channel| channel.getattr("timeout")?.extract())?)))
            }
        }
    }
}

/// Runs `heedful doctor` on `args`, through `channel` if there is one. Returns the report as text, JSON and HTML.
#[pyfunction]
pub(crate) fn doctor(py: Python<'_>, args: Vec<OsString>, channel: Option<Py<PyAny>>) -> PyResult<Renderings> {
    let interruption = Interruption::default();
    let channel = channel.map(|channel| InProcess { channel, greeting: None, interruption: Arc::clone(&interruption) });
    let watch = |_| match Python::attach(|py| py.check_signals()) {
        Ok(()) => ControlFlow::Continue(()),
        Err(error) => {
            interruption.get_or_init(|| error);
            ControlFlow::Break(())
        }
    };
    let outcome = py.detach(|| heedful_cli::doctor(args, channel, Progress::new(&watch)));
    match (interruption.get(), outcome) {
        (Some(error), _) => Err(error.clone_ref(py)),
        (None, Err(refusal)) if refusal.is_bad_input => Err(PyValueError::new_err(refusal.message)),
        (None, outcome) => outcome.map_err(|refusal| PyRuntimeError::new_err(refusal.message)),
    }
}
