//! Tensors, saved and read by the `safetensors` crate and not by our own code.

use std::collections::HashMap;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::sandbox::Sandbox;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Tensor {
    pub(crate) fn from_fn(shape: &[usize], value: impl FnMut(usize) -> f32) -> Self {
        Self { shape: shape.into(), values: (0..shape.iter().product()).map(value).collect() }
    }

    pub(crate) fn random(shape: &[usize], seed: u64) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self::from_fn(shape, |_| random.random_range(-2.0..2.0))
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), values: self.values.clone() }
    }

    /// With the two middle axes of four exchanged.
    pub(crate) fn transposed(&self) -> Self {
        let [batch, first, second, dim] = self.shape[..] else { panic!("rank {}", self.shape.len()) };
        Self::from_fn(&[batch, second, first, dim], |index| {
            let (row, channel) = (index / dim, index % dim);
            let (sequence, outer, inner) = (row / first / second, row / first % second, row % first);
            self.values[((sequence * first + inner) * second + outer) * dim + channel]
        })
    }

    #[track_caller]
    pub(crate) fn assert_close(&self, expected: &Self) {
        assert_eq!(self.shape, expected.shape);
        let close = |(given, expected): (&f32, &f32)| given == expected || (given - expected).abs() < 1e-5;
        assert!(self.values.iter().zip(&expected.values).all(close), "{self:?} is not {expected:?}");
    }
}

/// Integers, with their shape.
pub(crate) enum Table<'a> {
    I32(&'a [usize], &'a [i32]),
    I64(&'a [usize], &'a [i64]),
}

impl Sandbox {
    pub(crate) fn save_tables(&self, file: &str, tables: &[(&str, Table<'_>)]) {
        let views = tables.iter().map(|(name, table)| match *table {
            Table::I32(shape, values) => {
                (name, TensorView::new(Dtype::I32, shape.into(), bytemuck::cast_slice(values)))
            }
            Table::I64(shape, values) => {
                (name, TensorView::new(Dtype::I64, shape.into(), bytemuck::cast_slice(values)))
            }
        });
        self.write(file, safetensors::serialize(views.map(|(name, view)| (name, view.unwrap())), None).unwrap());
    }

    pub(crate) fn save(&self, file: &str, tensors: &[(&str, &Tensor)], metadata: &[(&str, &str)]) {
        let views = tensors.iter().map(|&(name, tensor)| {
            (name, TensorView::new(Dtype::F32, tensor.shape.clone(), bytemuck::cast_slice(&tensor.values)).unwrap())
        });
        let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        self.write(file, safetensors::serialize(views, Some(metadata)).unwrap());
    }

    /// Saves and returns random q, k and v.
    pub(crate) fn save_random(&self, file: &str, q: &[usize], kv: &[usize], metadata: &[(&str, &str)]) -> [Tensor; 3] {
        let [q, k, v] = [Tensor::random(q, 1), Tensor::random(kv, 2), Tensor::random(kv, 3)];
        self.save(file, &[("q", &q), ("k", &k), ("v", &v)], metadata);
        [q, k, v]
    }

    pub(crate) fn load(&self, file: &str, name: &str) -> Tensor {
        let bytes = self.read(file);
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        assert_eq!(tensor.dtype(), Dtype::F32);
        let values = tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        Tensor { shape: tensor.shape().into(), values }
    }

    pub(crate) fn metadata(&self, file: &str) -> HashMap<String, String> {
        SafeTensors::read_metadata(&self.read(file)).unwrap().1.metadata().clone().unwrap()
    }

    /// The `out` and `lse` of `run ARGUMENTS`.
    pub(crate) fn compute(&self, arguments: &str) -> [Tensor; 2] {
        self.succeeds(&format!("run {arguments} -o result.safetensors"));
        ["out", "lse"].map(|name| self.load("result.safetensors", name))
    }
}
