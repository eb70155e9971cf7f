//! The memory that a backward pass writes.

use heedful::{Attention, DType, Extra, Gradients, Problem, Tensor, View, ViewMut};

use crate::array::{Array, Axes};

/// One for each input that has a gradient, with the axes that read it as the kernels do.
pub(crate) struct GradientArrays(Gradients<(Array, Axes)>);

impl GradientArrays {
    /// The bytes of those of q, k and v.
    pub(crate) fn footprint(problem: &Problem) -> u128 {
        let [batch, q_len, heads, _] = problem.out_shape();
        let shapes = [[batch, q_len, heads, problem.head_dim()], problem.dk_shape(), problem.dv_shape()];
        let elements = shapes.map(|shape| shape.into_iter().map(|size| size as u128).product::<u128>());
        elements.iter().sum::<u128>() * problem.dtype().size() as u128
    }

    /// Those of q, k and v get `axes`, and those of the bias and the sinks the `rank` of their input.
    pub(crate) fn new(
        attention: &Attention<View<'_>>,
        axes: [Axes; 3],
        rank: impl Fn(Extra) -> usize,
    ) -> heedful::Result<Self> {
        let problem = attention.problem();
        let new = |dtype, shape, axes: Axes| Ok((Array::zeros("a gradient", dtype, axes.arrange(shape))?, axes));
        let shapes = [attention.q().layout().shape(), problem.dk_shape(), problem.dv_shape()];
        let [q, k, v] = [0, 1, 2].map(|input| new(problem.dtype(), shapes[input], axes[input].holding(shapes[input])));
        let [bias, sinks] = [Extra::Bias, Extra::Sinks].map(|extra| {
            let input = attention.extras().get(extra);
            input.map(|input| new(DType::F32, input.layout().shape(), Axes::last(rank(extra)))).transpose()
        });
        heedful::Result::Ok(Self(Gradients::new(q?, k?, v?).bias(bias?).sinks(sinks?)))
    }

    pub(crate) fn views(&self) -> heedful::Result<Gradients<View<'_>>> {
        let Gradients { q, k, v, bias, sinks, .. } = &self.0;
        Gradients::new(q, k, v).bias(bias.as_ref()).sinks(sinks.as_ref()).try_map(|(array, axes)| array.view(*axes))
    }

    pub(crate) fn views_mut(&mut self) -> heedful::Result<Gradients<ViewMut<'_>>> {
        let Gradients { q, k, v, bias, sinks, .. } = &mut self.0;
        Gradients::new(q, k, v).bias(bias.as_mut()).sinks(sinks.as_mut()).try_map(|(array, axes)| array.view_mut(*axes))
    }

    /// Each with its name in a file.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &Array)> {
        self.0.iter().map(|(name, (array, _))| (name, array))
    }
}
