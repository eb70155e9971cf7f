//! A problem together with its inputs.

use crate::overlap::{overlaps, overlaps_itself};
use crate::{DType, DeviceView, Error, Layout, Options, Problem, Result, Tensor, View, ViewMut};

/// Queries, keys, values and options that are known to fit each other, ready for a device.
///
/// `T` is [`View`] for host memory or [`DeviceView`] for a GPU's. The inputs may share memory with each other.
#[derive(Clone, Copy, Debug)]
pub struct Attention<T> {
    problem: Problem,
    inputs: [T; 3],
}

impl<T: Tensor> Attention<T> {
    /// Validates `[batch, length, heads, head_dim]` tensors.
    pub fn new(q: T, k: T, v: T, options: Options) -> Result<Self> {
        Ok(Self { problem: Problem::new(q.layout(), k.layout(), v.layout(), options)?, inputs: [q, k, v] })
    }

    /// The sizes and options.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The queries.
    pub fn q(&self) -> &T {
        &self.inputs[0]
    }

    /// The keys.
    pub fn k(&self) -> &T {
        &self.inputs[1]
    }

    /// The values.
    pub fn v(&self) -> &T {
        &self.inputs[2]
    }

    /// Checks that a result has this problem's shapes, whatever its dtype.
    pub(crate) fn check_shapes(&self, out: &Layout, lse_len: Option<usize>) -> Result<()> {
        let wrong = |tensor, given: &[usize], expected: &[usize]| {
            Err(Error::OutputShape { tensor, given: given.into(), expected: expected.into() })
        };
        match lse_len {
            _ if out.shape() != self.problem.out_shape() => wrong("out", &out.shape(), &self.problem.out_shape()),
            Some(len) if len != self.problem.rows() => wrong("lse", &[len], &self.problem.lse_shape()),
            _ => Ok(()),
        }
    }

    fn check_outputs_at(&self, out: &impl Tensor, lse: Option<(u64, usize)>) -> Result<()> {
        let layout = out.layout();
        self.check_shapes(layout, lse.map(|(_, len)| len))?;
        if layout.dtype() != self.problem.dtype() {
            return Err(Error::DTypeMismatch { q: self.problem.dtype(), tensor: "out", given: layout.dtype() });
        }
        if overlaps_itself(layout) {
            return Err(Error::SelfOverlap { output: "out", strides: layout.strides() });
        }
        self.check_apart("out", out)?;
        if let Some((address, len)) = lse {
            let lse = DeviceView::new(address, Layout::contiguous(DType::F32, [1, 1, 1, len])?)?;
            self.check_apart("lse", &lse)?;
            if overlaps(&lse, out) {
                return Err(Error::Overlap { output: "lse", other: "out" });
            }
        }
        Ok(())
    }

    fn check_apart(&self, output: &'static str, tensor: &impl Tensor) -> Result<()> {
        match ["q", "k", "v"].into_iter().zip(&self.inputs).find(|(_, input)| overlaps(tensor, *input)) {
            Some((other, _)) => Err(Error::Overlap { output, other }),
            None => Ok(()),
        }
    }
}

impl Attention<View<'_>> {
    /// Checks that the outputs fit and overlap nothing. Every device does this before it writes.
    #[doc(hidden)]
    pub fn check_outputs(&self, out: &ViewMut<'_>, lse: Option<&[f32]>) -> Result<()> {
        self.check_outputs_at(out, lse.map(|lse| (lse.as_ptr().addr() as u64, lse.len())))
    }
}

impl Attention<DeviceView> {
    /// Checks that the outputs fit and overlap nothing. Every device does this before it writes.
    #[doc(hidden)]
    pub fn check_outputs(&self, out: &DeviceView, lse: Option<u64>) -> Result<()> {
        self.check_outputs_at(out, lse.map(|address| (address, self.problem.rows())))
    }
}
