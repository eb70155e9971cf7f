//! A call that owns its tensors.

use heedful_core::{
    Attention, Backward, Extra, Extras, Gradients, Options, Output, Progress, Result, Scalar, View, ViewMut, reference,
};

/// What outputs hold before a call.
pub(crate) const UNWRITTEN: f32 = 777.0;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array<T = f32> {
    pub shape: [usize; 4],
    pub data: Vec<T>,
}

impl<T: Scalar> Array<T> {
    pub(crate) fn new(shape: [usize; 4], data: &[T]) -> Self {
        Self { shape, data: data.into() }
    }

    pub(crate) fn vector(data: &[T]) -> Self {
        Self::new([1, 1, 1, data.len()], data)
    }

    /// One head with one channel.
    pub(crate) fn column(data: &[T]) -> Self {
        Self::new([1, data.len(), 1, 1], data)
    }

    pub(crate) fn filled(shape: [usize; 4], value: T) -> Self {
        Self { shape, data: vec![value; shape.iter().product()] }
    }

    pub(crate) fn view(&self) -> View<'_> {
        View::new(&self.data, self.shape).unwrap()
    }

    pub(crate) fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(&mut self.data, self.shape).unwrap()
    }
}

impl Array {
    /// Irregular multiples of 1/64 in −1..=1, which a small step changes exactly.
    pub(crate) fn wavy(shape: [usize; 4], phase: f32) -> Self {
        let element = |n: usize| ((phase + 0.7 * (n * n % 251) as f32).sin() * 64.0).round() / 64.0;
        Self { shape, data: (0..shape.iter().product()).map(element).collect() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Scene {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub options: Options,
    pub floats: Vec<(Extra, Array)>,
    pub tables: Vec<(Extra, Array<i32>)>,
    pub mask: Option<Array<bool>>,
}

impl Scene {
    pub(crate) fn new(q: Array, k: Array, v: Array) -> Self {
        Self { q, k, v, options: Options::new(), floats: Vec::new(), tables: Vec::new(), mask: None }
    }

    /// Zero queries and keys, so that each row is the mean of the values that it sees.
    pub(crate) fn averaging(q: [usize; 4], v: Array) -> Self {
        let [batch, length, heads, _] = v.shape;
        Self::new(Array::filled(q, 0.0), Array::filled([batch, length, heads, q[3]], 0.0), v)
    }

    pub(crate) fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(crate) fn with(mut self, extra: Extra, tensor: Array) -> Self {
        self.floats.push((extra, tensor));
        self
    }

    pub(crate) fn table(mut self, extra: Extra, entries: &[i32]) -> Self {
        self.tables.push((extra, Array::vector(entries)));
        self
    }

    pub(crate) fn pages<const COLUMNS: usize>(mut self, rows: &[[i32; COLUMNS]]) -> Self {
        self.tables.push((Extra::PageTable, Array::new([1, 1, rows.len(), COLUMNS], rows.as_flattened())));
        self
    }

    pub(crate) fn mask(self, mask: Array<bool>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    pub(crate) fn attention(&self) -> Result<Attention<View<'_>>> {
        let floats = self.floats.iter().map(|(extra, tensor)| (*extra, tensor.view()));
        let all = floats.chain(self.tables.iter().map(|(extra, table)| (*extra, table.view())));
        let mask = Extras::new().mask(self.mask.as_ref().map(Array::view));
        let extras = all.fold(mask, |extras, (extra, view)| extras.with(extra, Some(view)));
        Attention::with_extras(self.q.view(), self.k.view(), self.v.view(), self.options, extras)
    }

    pub(crate) fn forward(&self) -> Output<Array> {
        let attention = self.attention().unwrap();
        let mut out = Array::filled(attention.problem().out_shape(), UNWRITTEN);
        let mut lse = Array::filled([1, 1, 1, attention.problem().rows()], UNWRITTEN);
        reference::forward(&attention, out.view_mut(), Some(&mut lse.data), Progress::NONE).unwrap();
        Output { out, lse }
    }

    /// The gradients of all that has one.
    pub(crate) fn backward(&self, output: &Output<Array>, dout: &Array, dlse: Option<&Array>) -> Gradients<Array> {
        let attention = self.attention().unwrap();
        let (problem, blank) = (*attention.problem(), |shape| Array::filled(shape, UNWRITTEN));
        let like = |extra| self.floats.iter().find(|it| it.0 == extra).map(|(_, tensor)| blank(tensor.shape));
        let all = Gradients::new(blank(self.q.shape), blank(problem.dk_shape()), blank(problem.dv_shape()));
        let mut all =
            all.bias(like(Extra::Bias)).sinks(like(Extra::Sinks)).score_tensor(0, like(Extra::ScoreTensor(0)));

        let output = Output { out: output.out.view(), lse: output.lse.view() };
        let backward = Backward::new(attention, output, dout.view(), dlse.map(Array::view)).unwrap();
        let views = Gradients::new(all.q.view_mut(), all.k.view_mut(), all.v.view_mut());
        let views = views.bias(all.bias.as_mut().map(Array::view_mut)).sinks(all.sinks.as_mut().map(Array::view_mut));
        let views = views.score_tensor(0, all.score_tensors[0].as_mut().map(Array::view_mut));
        reference::backward(&backward, views, Progress::NONE).unwrap();
        all
    }
}

/// To within the rounding of f32.
#[track_caller]
pub(crate) fn assert_close(given: &[f32], expected: &[f64]) {
    let close = |(&given, &expected): (&f32, &f64)| {
        f64::from(given) == expected || (f64::from(given) - expected).abs() <= 1e-6 * expected.abs().min(1e30) + 1e-7
    };
    assert!(given.len() == expected.len() && given.iter().zip(expected).all(close), "{given:?}, not {expected:?}");
}
