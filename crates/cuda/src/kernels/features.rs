//! The options that a kernel is specialised on, so that it pays nothing for those that it does not use.

use std::fmt;
use std::hash::Hash;

use heedful_core::{DType, Extra, Problem};
use heedful_ptx::instruction::{Float, Half};

/// Which options a kernel has. Their values are arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    /// Tensors on the GPU say where the sequences lie.
    pub ragged: bool,
    /// Scores are capped.
    pub softcap: bool,
    /// Scores fall with the distance.
    pub alibi: bool,
    /// The dtype of the bias, if there is one.
    pub bias: Option<DType>,
    /// There is a boolean mask.
    pub mask: bool,
    /// Weights are dropped.
    pub dropout: bool,
}

impl Features {
    /// Those that `problem` needs.
    pub fn of(problem: &Problem) -> Self {
        Self {
            ragged: problem.has(Extra::CuSeqlensQ) || problem.has_own_key_lengths(),
            softcap: problem.options().softcap.is_some(),
            alibi: problem.has(Extra::AlibiSlopes),
            bias: problem.extras().get(Extra::Bias).copied(),
            mask: problem.has(Extra::Mask),
            dropout: problem.dropout().is_some(),
        }
    }

    /// None, each alone, two usual pairs, and all together: what tests take for every combination.
    pub fn samples(dtype: DType) -> [Self; 11] {
        let none = Self::default();
        [
            none,
            Self { ragged: true, ..none },
            Self { softcap: true, ..none },
            Self { alibi: true, ..none },
            Self { bias: Some(dtype), ..none },
            Self { bias: Some(DType::F32), ..none },
            Self { mask: true, ..none },
            Self { dropout: true, ..none },
            Self { ragged: true, softcap: true, dropout: true, ..none },
            Self { bias: Some(dtype), dropout: true, ..none },
            Self { ragged: true, softcap: true, alibi: true, bias: Some(DType::F32), mask: true, dropout: true },
        ]
    }

    /// Whether scores are more than a multiple of `q·k`. If not, the scale is folded into the exponential.
    pub(crate) fn change_scores(self) -> bool {
        self.softcap || self.alibi || self.read_tensors()
    }

    /// How many options do something to each score or weight, and so want registers.
    pub(crate) fn score_options(self) -> usize {
        [self.softcap, self.alibi, self.bias.is_some(), self.mask, self.dropout]
            .into_iter()
            .filter(|&is_set| is_set)
            .count()
    }

    /// Whether each score needs an element of a tensor.
    pub(crate) fn read_tensors(self) -> bool {
        self.bias.is_some() || self.mask
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ragged, softcap, alibi, bias, mask, dropout } = *self;
        let flags = [(ragged, "ragged"), (softcap, "softcap"), (alibi, "alibi"), (mask, "mask"), (dropout, "dropout")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| write!(f, "_{name}"))?;
        bias.map_or(Ok(()), |dtype| write!(f, "_{dtype}bias"))
    }
}

/// What the kernels of a family may take as their elements: a [`Half`], or any [`Float`].
pub trait Element: Copy + fmt::Debug + fmt::Display + Eq + Hash + Into<Float> + TryFrom<Float> {
    /// `dtype`, if it is one.
    fn of(dtype: DType) -> Option<Self> {
        let float = match dtype {
            DType::F16 => Half::F16.into(),
            DType::BF16 => Half::BF16.into(),
            _ => Float::Single,
        };
        Self::try_from(float).ok()
    }
}

impl Element for Half {}
impl Element for Float {}
