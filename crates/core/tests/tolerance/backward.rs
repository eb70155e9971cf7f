//! The tolerance of gradients, on a backward kernel in f32 with switches for how real ones differ, and for faults.

use std::f32::consts::LOG2_E;

use heedful_core::check::{GradientReport, check_gradients};
use heedful_core::{
    Attention, Backward, DType, Element, Extras, Gradients, Options, Output, Progress, View, ViewMut, bf16, f16,
    reference,
};

use crate::head::{Data, Head};

#[derive(Clone, Copy, Debug, Default)]
struct Kernel {
    /// Whether weights and the gradients of scores are rounded to the dtype for their products.
    rounds: bool,
    /// Whether the scale comes before that rounding, or after the sum.
    scales_first: bool,
    base_2: bool,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    DropsKeyFromDq(usize),
    DropsQueryFromDkAndDv(usize),
    ForgetsTheSlopeOfTheCap,
    RoundsTheLse,
}

/// What a head is given besides q, k and v.
#[derive(Clone, Copy, Debug, Default)]
struct Scores {
    softcap: Option<f32>,
    /// The bias of every third key, and of all keys in every fourth row.
    bias: Option<f32>,
}

struct Step<T> {
    head: Head<T>,
    scores: Scores,
    bias: Vec<f32>,
    out: Vec<T>,
    lse: Vec<f32>,
    dout: Vec<T>,
}

impl<T: Element> Step<T> {
    fn new(data: Data, [q_len, kv_len, width]: [usize; 3], scores: Scores) -> Self {
        let is_biased = |n: usize| n % kv_len % 3 == 1 || n / kv_len % 4 == 1;
        let bias = (0..q_len * kv_len).map(|n| scores.bias.filter(|_| is_biased(n)).unwrap_or(0.0)).collect();
        let (head, dout) = (Head::new(data, q_len, kv_len, width), Head::new(Data::Normal, q_len, 999, width).q);
        let (mut out, mut lse) = (dout.clone(), vec![0.0; q_len]);
        let step = Self { head, scores, bias, out: Vec::new(), lse: Vec::new(), dout };
        let view = ViewMut::new(&mut out, [1, q_len, 1, width]).unwrap();
        reference::forward(&step.attention(), view, Some(&mut lse), Progress::NONE).unwrap();
        Self { out, lse, ..step }
    }

    fn attention(&self) -> Attention<View<'_>> {
        let Head { width, q, k, v } = &self.head;
        let bias = self.scores.bias.map(|_| View::matrix(&self.bias, [q.len() / width, k.len() / width]).unwrap());
        let [q, k, v] = [q, k, v].map(|tensor| self.head.view(tensor));
        let options = Options::new().softcap(self.scores.softcap.map(f64::from));
        Attention::with_extras(q, k, v, options, Extras::new().bias(bias)).unwrap()
    }

    fn check(&self, kernel: Kernel) -> GradientReport {
        let (gradients, view) = (self.run(kernel), |tensor| self.head.view(tensor));
        let output = Output { out: view(&self.out), lse: View::vector(&self.lse) };
        let backward = Backward::new(self.attention(), output, view(&self.dout), None).unwrap();
        let [dq, dk, dv] = gradients.each_ref().map(|gradient| view(gradient));
        check_gradients(&backward, &Gradients::new(dq, dk, dv), Progress::NONE).unwrap()
    }

    fn run(&self, kernel: Kernel) -> [Vec<T>; 3] {
        let (Head { width, q, k, v }, has) = (&self.head, |fault| kernel.fault == Some(fault));
        let (scale, keys) = ((*width as f32).sqrt().recip(), k.len() / width);
        let narrow = |value: f32| T::from_f32(value).to_f32();
        let operand = |value: f32| if kernel.rounds { narrow(value) } else { value };
        let row = |nth: usize| nth * width..(nth + 1) * width;
        let dot = |a: &[T], b: &[T]| a.iter().zip(b).map(|(a, b)| a.to_f32() * b.to_f32()).sum::<f32>();
        let add = |sums: &mut [f32], factor: f32, terms: &[T]| {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term.to_f32());
        };
        // Rounding to f16 is as coarse as the `tanh` of GPUs.
        let tanh = |x: f32| if T::DTYPE == DType::F32 { x.tanh() } else { f16::from_f32(x.tanh()).to_f32() };
        let (early, late) = if kernel.scales_first { (scale, 1.0) } else { (1.0, scale) };

        let [mut dq, mut dk, mut dv] = [q, k, v].map(|tensor| vec![0.0; tensor.len()]);
        for (query, &lse) in self.lse.iter().enumerate() {
            let (q, dout) = (&q[row(query)], &self.dout[row(query)]);
            let (mean, lse) =
                (dot(dout, &self.out[row(query)]), if has(Fault::RoundsTheLse) { narrow(lse) } else { lse });
            for key in 0..keys {
                let (product, bias) = (dot(q, &k[row(key)]), self.bias[query * keys + key]);
                let turned = self.scores.softcap.map(|cap| (cap, tanh(product * (scale / cap))));
                let weight = match turned {
                    None if kernel.base_2 && self.scores.bias.is_none() => {
                        product.mul_add(scale * LOG2_E, -lse * LOG2_E).exp2()
                    }
                    _ => (turned.map_or(product * scale, |(cap, tanh)| cap * tanh) + bias - lse).exp(),
                };
                let slope = turned.filter(|_| !has(Fault::ForgetsTheSlopeOfTheCap)).map_or(1.0, |(_, t)| 1.0 - t * t);
                let dproduct = operand(weight * (dot(dout, &v[row(key)]) - mean) * slope * early);
                if !has(Fault::DropsKeyFromDq(key)) {
                    add(&mut dq[row(query)], dproduct, &k[row(key)]);
                }
                if !has(Fault::DropsQueryFromDkAndDv(query)) {
                    add(&mut dk[row(key)], dproduct, q);
                    add(&mut dv[row(key)], operand(weight), dout);
                }
            }
        }
        [(dq, late), (dk, late), (dv, 1.0)].map(|(sums, by)| sums.iter().map(|sum| T::from_f32(sum * by)).collect())
    }
}

fn accepts<T: Element>(data: Data, scores: Scores) {
    let rounding = Kernel { rounds: true, base_2: true, ..Kernel::default() };
    for shape in [[1, 1, 64], [5, 2, 1], [16, 70, 64], [9, 17, 256], [700, 5, 8], [3, 700, 8]] {
        let step = Step::<T>::new(data, shape, scores);
        for kernel in [Kernel::default(), rounding, Kernel { scales_first: true, ..rounding }] {
            let report = step.check(kernel);
            assert!(report.passed(), "{}, {data:?}, {shape:?}, {scores:?}, {kernel:?}: {report}", T::DTYPE);
        }
    }
}

#[test]
fn accepts_honest_kernels() {
    use Data::*;
    let large = [Large, Shifted(120.0), Shifted(-16384.0), Rising(-1.0)];
    for data in [Normal, TinyValues, RepeatedKeys, ConstantValues, Sink(11.0), Outlier].into_iter().chain(large) {
        in_every_dtype!(accepts(data, Scores::default()));
    }
}

#[test]
fn accepts_honest_kernels_under_a_cap() {
    for (data, cap) in [(Data::Normal, 1.0), (Data::Normal, 30.0), (Data::Large, 50.0), (Data::RepeatedKeys, 0.5)] {
        in_every_dtype!(accepts(data, Scores { softcap: Some(cap), bias: None }));
    }
}

/// Where every key has the lowest bias, f32 holds nothing of the scores, and any finite gradient is honest.
#[test]
fn accepts_honest_kernels_under_a_bias() {
    for bias in [-3.3, -65504.0, -1e9, f32::MIN] {
        in_every_dtype!(accepts(Data::Normal, Scores { softcap: None, bias: Some(bias) }));
    }
}

fn faulty(fault: Fault) -> Kernel {
    Kernel { fault: Some(fault), ..Kernel::default() }
}

#[test]
fn rejects_any_one_dropped_key_or_query_of_up_to_256() {
    fn each<T: Element>(length: usize, width: usize) {
        let [keys, queries] = [[16, length, width], [length, 16, width]]
            .map(|shape| Step::<T>::new(Data::Normal, shape, Scores::default()));
        for nth in (0..length).step_by(length / 32 + 1) {
            let report = keys.check(faulty(Fault::DropsKeyFromDq(nth)));
            assert!(report.q.failed > 0, "{}, key {nth} of {length}: {report}", T::DTYPE);
            let report = queries.check(faulty(Fault::DropsQueryFromDkAndDv(nth)));
            assert!(report.k.failed > 0 && report.v.failed > 0, "{}, query {nth} of {length}: {report}", T::DTYPE);
        }
    }
    for (length, width) in [(2, 64), (17, 16), (256, 32)] {
        in_every_dtype!(each(length, width));
    }
}

#[test]
fn rejects_a_cap_without_its_slope() {
    fn rejects<T: Element>() {
        let step = Step::<T>::new(Data::Normal, [16, 64, 64], Scores { softcap: Some(5.0), bias: None });
        let report = step.check(faulty(Fault::ForgetsTheSlopeOfTheCap));
        assert!(report.q.failed > 0 && report.k.failed > 0 && report.v.failed == 0, "{}: {report}", T::DTYPE);
    }
    in_every_dtype!(rejects());
}

#[test]
fn rejects_a_large_lse_held_in_16_bits() {
    fn rejects<T: Element>() {
        let step = Step::<T>::new(Data::Shifted(120.0), [16, 64, 64], Scores::default());
        assert!(!step.check(faulty(Fault::RoundsTheLse)).passed(), "{}", T::DTYPE);
    }
    rejects::<f16>();
    rejects::<bf16>();
}
