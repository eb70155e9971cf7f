//! A small tiled kernel with two faults, for a newcomer to examine.

use crate::{Answer, Error, Failure, Feature, Greeting, Kernel, Request};

const TILE: usize = 32;

/// Attention with an online softmax, in `[batch, length, heads, head_dim]`.
pub struct Example;

impl Kernel for Example {
    fn name(&self) -> String {
        "the built-in example".into()
    }

    fn greet(&mut self) -> Result<Greeting, Error> {
        Ok(Greeting { features: [Feature::Causal, Feature::Scale].into(), ..Greeting::default() })
    }

    fn call(&mut self, request: &Request) -> Result<Answer, Failure> {
        let [q, k, v] = ["q", "k", "v"].map(|name| &request.buffers[request.tensors[name].buffer].values);
        let (&[batch, q_len, heads, dim], &[_, kv_len, kv_heads, _]) =
            (&request.tensors["q"].shape[..], &request.tensors["k"].shape[..])
        else {
            return Err(Failure::Refused("tensors must have 4 axes".into()));
        };
        if !dim.is_multiple_of(8) {
            return Err(Failure::Refused("head_dim must be a multiple of 8".into()));
        }
        let scale = request.options.scale.unwrap_or(1.0 / (dim as f64).sqrt()) as f32;
        let mut out = vec![0.0; q.len()];
        for (b, query, head) in itertools::iproduct!(0..batch, 0..q_len, 0..heads) {
            let row = ((b * q_len + query) * heads + head) * dim;
            let key_row = |key: usize| ((b * kv_len + key) * kv_heads + head / (heads / kv_heads)) * dim;
            // The first fault: with fewer queries than keys, the last query should see them all.
            let visible = if request.options.causal { kv_len.min(query + 1) } else { kv_len };
            let (mut max, mut sum, sums) = (f32::NEG_INFINITY, 0.0, &mut out[row..row + dim]);
            for first in (0..visible).step_by(TILE) {
                let keys = first..visible.min(first + TILE);
                let score =
                    |key| scale * q[row..row + dim].iter().zip(&k[key_row(key)..]).map(|(q, k)| q * k).sum::<f32>();
                let scores: Vec<_> = keys.clone().map(score).collect();
                let new_max = scores.iter().copied().fold(max, f32::max);
                // The second fault: `sums` needs this correction too.
                sum *= (max - new_max).exp();
                max = new_max;
                for (key, weight) in keys.zip(scores.iter().map(|score| (score - max).exp())) {
                    sum += weight;
                    sums.iter_mut().zip(&v[key_row(key)..]).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            sums.iter_mut().for_each(|total| *total /= sum.max(f32::MIN_POSITIVE));
        }
        Ok(Answer { results: [("out".into(), out)].into(), ..Answer::default() })
    }
}
