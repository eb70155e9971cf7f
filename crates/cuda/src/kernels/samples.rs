//! The combinations of options that tests take for all.

use heedful_core::expr::ScoresKey;
use heedful_core::{BlockSize, DType, Extra, Extras, MaskMod, ScoreMod};

use super::scoring::Formula;
use super::visibility::{BlockMaskKernel, Masks, PackingKernel};
use super::{Features, Variant};

fn formula(key: ScoresKey, bias: DType) -> Option<Formula> {
    Formula::new(key, &Extras::new().with(Extra::Bias, Some(bias)).score_tensor(0, DType::F32))
}

/// A learned term for each head and distance.
fn relative() -> ScoresKey {
    let function =
        ScoreMod::new(|f, score, at| score + f.load::<f32>(0, &[at.head, at.query - at.key + f.argument(1)]));
    ScoresKey::of_mods(function.ok(), None)
}

/// Documents, and a neighbourhood in the rows of an image.
fn nearby() -> ScoresKey {
    let function = MaskMod::new(|f, at| {
        let (side, document) = (f.argument(1), |index| f.load::<i32>(0, &[index]));
        (at.query.modulo(side) - at.key.modulo(side)).abs().le(6) & document(at.query).eq(document(at.key))
    });
    ScoresKey::of_mods(None, function.ok())
}

impl Features {
    /// None, each alone, some usual pairs, and all of the built-in ones together, which comes last.
    pub fn samples(dtype: DType) -> [Self; 19] {
        let (none, no_key) = (Self::default(), ScoresKey::default());
        let scores = |key, bias| Self { scores: formula(key, bias), ..none };
        let masks = |key| Some(Masks::Evaluated(formula(key, dtype)));
        let (softcap, alibi) = (ScoresKey { softcap: true, ..no_key }, ScoresKey { alibi: true, ..no_key });
        let (bias, mask) = (ScoresKey { bias: true, ..no_key }, ScoresKey { mask: true, ..no_key });
        let (packed, blocks) = (Some(Masks::Packed), Some(BlockSize::default()));
        [
            none,
            Self { ragged: true, ..none },
            scores(softcap, dtype),
            scores(alibi, dtype),
            scores(bias, dtype),
            Self { learns: true, ..scores(bias, DType::F32) },
            Self { one_head: true, tiled_bias: true, ..scores(bias, dtype) },
            Self { one_head: true, scores: formula(bias, DType::F32).map(Formula::with_bias_of_keys), ..none },
            Self { one_head: true, ..scores(relative(), dtype) },
            Self { learns: true, ..scores(relative(), dtype) },
            Self { masks: packed, ..none },
            Self { masks: packed, blocks: BlockSize::new(64, 64).ok(), ..none },
            Self { masks: packed, blocks, one_head: true, ..scores(alibi, dtype) },
            Self { ragged: true, masks: masks(mask), ..none },
            Self { ragged: true, masks: masks(nearby()), blocks, ..none },
            Self { dropout: true, ..none },
            Self { ragged: true, dropout: true, ..scores(softcap, dtype) },
            Self { dropout: true, ..scores(bias, dtype) },
            Self {
                ragged: true,
                dropout: true,
                learns: true,
                masks: masks(mask),
                ..scores(ScoresKey { softcap: true, alibi: true, ..bias }, DType::F32)
            },
        ]
    }
}

impl Variant {
    /// Some of the kernels that make a block mask, or pack a mask into bits.
    pub fn mask_samples() -> impl Iterator<Item = Self> {
        let [function, both] = [nearby(), ScoresKey { mask: true, ..nearby() }].map(|key| formula(key, DType::F32));
        let packing = [None, function, both].into_iter().flat_map(PackingKernel::all).map(Self::PackMask);
        packing.chain(function.map(BlockMaskKernel).map(Self::BlockMask))
    }
}
