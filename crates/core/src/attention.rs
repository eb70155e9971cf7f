//! A problem together with its inputs.

use crate::expect::{Expect, Named, apart};
use crate::{DType, DeviceView, Error, Extra, Extras, Layout, Options, Problem, Result, Tensor, View, ViewMut};

/// Queries, keys, values and options that are known to fit each other, ready for a device.
///
/// k and v may have fewer heads than q, for grouped-query attention (GQA), or one, for multi-query attention (MQA). For
/// multi-head latent attention (MLA), v is narrower than k, and may be a view of it. [`Extras`] adds varlen batches and
/// a paged KV cache.
///
/// `T` is [`View`] for host memory or [`DeviceView`] for a GPU's. The inputs may share memory with each other.
#[doc(alias("GQA", "MQA", "MLA", "SDPA"))]
#[derive(Clone, Copy, Debug)]
pub struct Attention<T> {
    problem: Problem,
    inputs: [T; 3],
    extras: Extras<T>,
}

impl<T: Tensor> Attention<T> {
    /// Validates `[batch, length, heads, head_dim]` tensors.
    pub fn new(q: T, k: T, v: T, options: Options) -> Result<Self> {
        Self::with_extras(q, k, v, options, Extras::new())
    }

    /// Like [`new`](Self::new), with further tensors. Lengths and page numbers in host memory are checked too.
    pub fn with_extras(q: T, k: T, v: T, options: Options, extras: Extras<T>) -> Result<Self> {
        let layouts = extras.map(|tensor| *tensor.layout());
        let problem = Problem::with_extras(q.layout(), k.layout(), v.layout(), options, &layouts)?;
        let inputs = [q, k, v];
        // A move of the tensors copies kilobytes, so it is spared where there are no lengths to check.
        if (problem.has(Extra::CuSeqlensQ) || problem.has_own_key_lengths() || problem.has(Extra::BlockMask))
            && let [Some(q), Some(k), Some(v)] = inputs.each_ref().map(T::on_host)
        {
            let extras = extras.map(|tensor| tensor.on_host().expect("it is of the same type as q"));
            Attention { problem, inputs: [q, k, v], extras }.check_sequences()?;
        }
        Ok(Self { problem, inputs, extras })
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

    /// Whether v is a view of the first channels of k, as under MLA.
    #[doc(hidden)]
    pub fn values_are_in_keys(&self) -> bool {
        let (k, v) = (self.k().layout(), self.v().layout());
        let steps_alike = |axis: usize| v.shape()[axis] == 1 || v.strides()[axis] == k.strides()[axis];
        self.k().address() == self.v().address()
            && (k.dtype(), &k.shape()[..3]) == (v.dtype(), &v.shape()[..3])
            && v.shape()[3] <= k.shape()[3]
            && (0..4).all(steps_alike)
    }

    /// The optional tensors.
    pub fn extras(&self) -> &Extras<T> {
        &self.extras
    }

    pub(crate) fn named_inputs(&self) -> impl Iterator<Item = Named> + Clone {
        let extras = self.extras.iter().map(|(extra, tensor)| (extra.name(), tensor));
        ["q", "k", "v"].into_iter().zip(&self.inputs).chain(extras).map(|(name, tensor)| (name, tensor.place()))
    }

    /// Checks that a result has this problem's shapes, whatever its dtype.
    pub(crate) fn check_shapes(&self, out: &Layout, lse_len: Option<usize>) -> Result<()> {
        check_result_shapes(self.problem.out_shape(), out, lse_len)
    }

    /// `check_outputs`, for any kind of tensor and the dense log-sum-exp of this address and length.
    #[doc(hidden)]
    pub fn check_outputs_at(&self, out: &impl Tensor, lse: Option<(u64, usize)>) -> Result<()> {
        let layout = out.layout();
        self.check_shapes(layout, lse.map(|(_, len)| len))?;
        let (q, written) = (self.problem.dtypes().q, self.problem.written_dtype());
        if written == q && layout.dtype() != q {
            return Err(Error::DTypeMismatch { q, tensor: "out", given: layout.dtype() });
        }
        Expect("out", layout).dtype(&[written])?;
        apart(named_result(out, lse)?, self.named_inputs())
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

/// What a forward call wrote, as the input of another.
#[derive(Clone, Copy, Debug)]
pub struct Output<T> {
    /// `[batch, q_len, heads, v_head_dim]`.
    pub out: T,
    /// The LSE (log-sum-exp) of each row, as an f32 vector of `batch · heads · q_len` elements.
    #[doc(alias("logsumexp", "softmax_lse"))]
    pub lse: T,
}

pub(crate) fn check_result_shapes(shape: [usize; 4], out: &Layout, lse_len: Option<usize>) -> Result<()> {
    let [batch, q_len, heads, _] = shape;
    let wrong = |tensor, given: &[usize], expected: &[usize]| {
        Err(Error::OutputShape { tensor, given: given.into(), expected: expected.into() })
    };
    match lse_len {
        _ if out.shape() != shape => wrong("out", &out.shape(), &shape),
        Some(len) if len != batch * heads * q_len => wrong("lse", &[len], &[batch, heads, q_len]),
        _ => Ok(()),
    }
}

/// An output, and the dense log-sum-exp of this address and length.
pub(crate) fn named_result(
    out: &impl Tensor,
    lse: Option<(u64, usize)>,
) -> Result<impl Iterator<Item = Named> + Clone> {
    let lse = lse.map(|(address, len)| DeviceView::vector(address, DType::F32, len)).transpose()?;
    Ok([("out", out.place())].into_iter().chain(lse.map(|lse| ("lse", lse))))
}
