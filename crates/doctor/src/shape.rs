//! The sizes that checks vary.

use std::fmt;
use std::str::FromStr;

use crate::words::count;

/// The sizes that a probe's tensors are made to, or cut down to.
///
/// It comes before the tensors, where core's `Problem` is read off them, and it has no dtype or option. Nor do Heedful's
/// limits bind it, for the kernel is someone else's. A probe becomes a `Problem` only if one of our devices is examined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProbeShape {
    pub batch: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub v_head_dim: usize,
}

impl ProbeShape {
    pub(crate) const fn one_head(q_len: usize, kv_len: usize, head_dim: usize) -> Self {
        Self { batch: 1, q_len, kv_len, heads: 1, kv_heads: 1, head_dim, v_head_dim: head_dim }
    }

    pub(crate) fn lengths(self, q_len: usize, kv_len: usize) -> Self {
        Self { q_len, kv_len, ..self }
    }

    pub(crate) fn queries(self, q_len: usize) -> Self {
        Self { q_len, ..self }
    }

    pub(crate) fn keys(self, kv_len: usize) -> Self {
        Self { kv_len, ..self }
    }

    pub(crate) fn channels(self, head_dim: usize) -> Self {
        Self { head_dim, v_head_dim: head_dim, ..self }
    }

    /// Its head_dim, and V's.
    pub(crate) fn widths(self) -> [usize; 2] {
        [self.head_dim, self.v_head_dim]
    }

    pub(crate) fn with_widths(self, [head_dim, v_head_dim]: [usize; 2]) -> Self {
        Self { head_dim, v_head_dim, ..self }
    }

    /// The multiplications of its first product.
    pub(crate) fn work(self) -> usize {
        self.scores().into_iter().fold(self.head_dim, usize::saturating_mul)
    }

    pub(crate) fn stacked(self, [batch, heads, kv_heads]: [usize; 3]) -> Self {
        Self { batch, heads, kv_heads, ..self }
    }

    pub(crate) fn q(self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.head_dim]
    }

    pub(crate) fn k(self) -> [usize; 4] {
        [self.batch, self.kv_len, self.kv_heads, self.head_dim]
    }

    pub(crate) fn v(self) -> [usize; 4] {
        [self.batch, self.kv_len, self.kv_heads, self.v_head_dim]
    }

    /// The output's shape.
    pub(crate) fn out(self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.v_head_dim]
    }

    /// The shape of the scores, and of a mask that broadcasts nothing.
    pub(crate) fn scores(self) -> [usize; 4] {
        [self.batch, self.heads, self.q_len, self.kv_len]
    }

    /// The log-sum-exp's shape.
    pub(crate) fn lse(self) -> [usize; 4] {
        [self.batch, self.heads, self.q_len, 1]
    }

    pub(crate) fn group_size(self) -> usize {
        self.heads / self.kv_heads.max(1)
    }

    pub(crate) fn default_scale(self) -> f64 {
        1.0 / (self.head_dim as f64).sqrt()
    }

    /// Each sequence with each of its query heads.
    pub(crate) fn all_heads(self) -> impl Iterator<Item = (usize, usize)> + Clone {
        itertools::iproduct!(0..self.batch, 0..self.heads)
    }
}

impl fmt::Display for ProbeShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.batch != 1 {
            write!(f, "batch {}, ", self.batch)?;
        }
        if self.heads != self.kv_heads {
            write!(f, "{} heads on {}, ", self.heads, count(self.kv_heads, "KV head"))?;
        } else if self.heads != 1 {
            write!(f, "{} heads, ", self.heads)?;
        }
        write!(f, "{}, {}, head_dim {}", count(self.q_len, "query"), count(self.kv_len, "key"), self.head_dim)?;
        if self.v_head_dim != self.head_dim {
            write!(f, " ({} in V)", self.v_head_dim)?;
        }
        Ok(())
    }
}

/// A shape that the user has asked for, as in `heads=32,kv_heads=8,head_dim=128`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserShape([Option<usize>; 7]);

impl UserShape {
    const NAMES: [&str; 7] = ["batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "v_head_dim"];
    /// The doctor holds several copies of each tensor, in f32.
    const MOST_ELEMENTS: usize = 1 << 28;

    /// The shape, with the sizes that were not given taken from `base`.
    pub(crate) fn or(self, base: ProbeShape) -> ProbeShape {
        let [batch, q_len, kv_len, heads, kv_heads, head_dim, v_head_dim] = self.0;
        ProbeShape {
            batch: batch.unwrap_or(base.batch),
            q_len: q_len.unwrap_or(base.q_len),
            kv_len: kv_len.unwrap_or(base.kv_len),
            heads: heads.or(kv_heads).unwrap_or(base.heads),
            kv_heads: kv_heads.or(heads).unwrap_or(base.kv_heads),
            head_dim: head_dim.unwrap_or(base.head_dim),
            v_head_dim: v_head_dim.or(head_dim).unwrap_or(base.v_head_dim),
        }
    }
}

impl FromStr for UserShape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sizes = Self([None; 7]);
        for part in text.split(',') {
            let (name, size) = part.split_once('=').unwrap_or((part, ""));
            let place = Self::NAMES.iter().position(|&known| known == name.trim());
            let Some((place, size)) = place.zip(size.trim().parse().ok().filter(|&size| size > 0)) else {
                return Err(format!("expected NAME=SIZE above 0, where NAME is one of {}", Self::NAMES.join(", ")));
            };
            sizes.0[place] = Some(size);
        }
        let shape = sizes.or(ProbeShape::one_head(256, 256, 64));
        let elements =
            [shape.q(), shape.k(), shape.v(), shape.out()].map(|it| it.into_iter().fold(1, usize::saturating_mul));
        match elements.into_iter().max() {
            _ if !shape.heads.is_multiple_of(shape.kv_heads) => Err("heads must be a multiple of kv_heads".into()),
            Some(most) if most > Self::MOST_ELEMENTS => {
                Err("a tensor would have over 2^28 elements; give a smaller batch or fewer heads".into())
            }
            _ => Ok(sizes),
        }
    }
}
