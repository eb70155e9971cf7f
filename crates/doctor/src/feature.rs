//! What a kernel may take, by the words of its greeting.

macro_rules! features {
    ($($variant:ident $word:literal $meaning:literal,)*) => {
        /// Something that a kernel, or the program around it, may take. Its parameters come first.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Feature {
            $(#[doc = $meaning] $variant,)*
        }

        impl Feature {
            pub(crate) fn from_word(word: &str) -> Option<Self> {
                match word {
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub(crate) fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }
    };
}

features! {
    Causal "causal" "A causal mask.",
    Window "window" "A sliding window.",
    Scale "scale" "A scale.",
    Softcap "softcap" "A soft cap.",
    Alibi "alibi" "ALiBi's slopes.",
    Mask "mask" "A boolean mask.",
    Bias "bias" "A bias.",
    Lse "lse" "It returns the LSE.",
    Backward "backward" "It returns gradients.",
    Lengths "lengths" "A length for each sequence of a cache.",
    Pages "pages" "A paged KV cache.",
    Sinks "sinks" "A sink for each head.",
    Dropout "dropout" "Dropout.",
    Seed "seed" "Dropout's seed.",
    Anchor "anchor" "Either anchor.",
    Chunk "chunk" "A size of the runs of keys to which queries are confined.",
    Varlen "varlen" "Packed sequences, with the offsets of their queries.",
    Indices "indices" "Top-k indices.",
    IndexCounts "counts" "A length for each list of indices.",
    LeftPadding "padding" "Slots before each sequence's first key.",
    CacheIndex "entries" "Each sequence's entry in the cache.",
    Append "append" "New keys and values, which it stores in the cache.",
    Rotary "rotary" "RoPE for those and for q.",
    Qv "qv" "A second query, which meets v.",
    QScale "q_scale" "What an FP8 q is multiplied by.",
    KScale "k_scale" "What an FP8 k is multiplied by.",
    VScale "v_scale" "What an FP8 v is multiplied by.",
    Records "records" "FlashMLA's FP8 cache.",
    Latent "latent" "One tensor for K and V.",
    ValueWidth "v_head_dim" "How many channels of that are V.",
    PackedKeys "packed-keys" "Packed sequences have offsets for their keys too.",
    OneOffsets "one-offsets" "Those are the queries' offsets.",
    ScalarScales "scalar-scales" "Each FP8 scale is one number.",
    Descales "descales" "Its scales have FlashAttention-3's names, and so that shape if it accepts it.",
    LseWithoutSinks "lse-without-sinks" "Its LSE leaves the sinks out.",
    HeldSeed "held-seed" "An argument that is the same in every call may decide what dropout drops.",
    BatchSlopes "batch-slopes" "ALiBi's slopes may differ by sequence.",
    Strides "strides" "Views that are not dense.",
    AllStrides "all-strides" "Such views of dout and of tables too, and a v that lies in k.",
    Fp8 "fp8" "The program can make FP8 tensors.",
    Far "far" "The program can spread a tensor over gigabytes.",
    Heap "heap" "The program can fill the memory that the kernel allocates.",
    Watch "watch" "The program says when an input has changed.",
    TermGradients "term-gradients" "The program can ask for the gradients of the sinks and the bias.",
    NeedsScale "needs-scale" "There is no default scale.",
    NeedsPages "needs-pages" "There is no cache but a paged one.",
    NeedsLengths "needs-lengths" "Even packed sequences have lengths.",
    NeedsSinks "needs-sinks" "Every call has sinks.",
    NeedsVarlen "needs-varlen" "Every call is packed.",
    NeedsIndices "needs-indices" "Every call has indices.",
    NeedsScales "needs-scales" "Every call has FP8 scales.",
}

impl Feature {
    /// Whether it alters or hides scores in a way that a scale, a causal mask and a sliding window cannot.
    pub(crate) fn changes_scores(self) -> bool {
        use Feature::*;
        matches!(self, Softcap | Alibi | Mask | Bias | Lengths | Sinks | Indices | Chunk)
    }

    /// Whether it stands for a parameter of the kernel, which some call has to exercise.
    pub(crate) fn is_parameter(self) -> bool {
        self <= Self::Records && !matches!(self, Self::Backward | Self::Seed)
    }

    /// Whether the doctor has to guess its shape, so that a refusal may only mean a wrong guess.
    pub(crate) fn is_guessed(self) -> bool {
        matches!(self, Self::Indices | Self::QScale | Self::KScale | Self::VScale)
    }

    /// Why a check that needs this cannot be made without.
    pub(crate) fn absence(self) -> String {
        match self {
            Self::Strides | Self::AllStrides | Self::Far | Self::Heap | Self::Watch => {
                "the kernel's memory is out of the doctor's reach"
            }
            _ => "the kernel has no such option",
        }
        .into()
    }
}
