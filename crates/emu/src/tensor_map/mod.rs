//! Tensor maps, in the 128 bytes that the hardware reads.

mod field;

pub(crate) use field::Field;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The type of a tensor's elements, in the order of `CUtensorMapDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names are those of PTX")]
pub enum Element {
    U8,
    U16,
    U32,
    S32,
    U64,
    S64,
    F16,
    F32,
    F64,
    Bf16,
    F32Ftz,
    Tf32,
    Tf32Ftz,
    B4x16,
    B4x16P64,
    B6x16P32,
}

impl Element {
    /// In the order of `tensormap.replace`, which up to `Bf16` is the hardware's.
    pub(crate) const BY_PTX_CODE: [Self; 16] = {
        use Element::*;
        [U8, U16, U32, S32, U64, S64, F16, F32, F32Ftz, F64, Bf16, Tf32, Tf32Ftz, B4x16, B4x16P64, B6x16P32]
    };

    /// By their code in an encoded map. Those of the last three are our own, as no driver's have been seen.
    fn stored() -> impl Iterator<Item = Self> {
        Self::BY_PTX_CODE.into_iter().filter(|element| !matches!(element, Self::Tf32 | Self::Tf32Ftz))
    }

    /// The type with this `CUtensorMapDataType`.
    pub fn from_driver(code: u32) -> Option<Self> {
        Self::BY_PTX_CODE.into_iter().find(|element| *element as u32 == code)
    }

    /// Its size in global memory.
    pub fn bits(self) -> u32 {
        match self {
            Self::B4x16 | Self::B4x16P64 => 4,
            Self::B6x16P32 => 6,
            Self::U8 => 8,
            Self::U16 | Self::F16 | Self::Bf16 => 16,
            Self::U64 | Self::S64 | Self::F64 => 64,
            _ => 32,
        }
    }

    /// Whether each 16 of them are padded to 16 bytes in shared memory.
    pub(crate) fn is_padded(self) -> bool {
        matches!(self, Self::B4x16P64 | Self::B6x16P32)
    }

    fn is_float(self) -> bool {
        (Self::F16 as u32..=Self::Tf32Ftz as u32).contains(&(self as u32))
    }
}

/// How the 16-byte pieces of a tile's rows are permuted in shared memory, in the order of `CUtensorMapSwizzle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Swizzle {
    /// Not at all.
    #[default]
    None,
    /// Within rows of 32 bytes.
    Bytes32,
    /// Within rows of 64 bytes.
    Bytes64,
    /// Within rows of 128 bytes.
    Bytes128,
    /// Within rows of 128 bytes, in pieces of 32. Blackwell alone has it.
    Bytes128In32,
}

impl Swizzle {
    const ALL: [Self; 5] = [Self::None, Self::Bytes32, Self::Bytes64, Self::Bytes128, Self::Bytes128In32];

    /// The swizzle with this `CUtensorMapSwizzle`. Those that flip halves or have pieces of 64 bytes are not modelled.
    pub fn from_driver(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    /// The bytes of a row, or 16 if nothing is permuted.
    pub fn span(self) -> u32 {
        16 << (self as u32).min(3)
    }

    /// The rows after which its pattern repeats.
    pub(crate) fn rows(self) -> u32 {
        if self == Self::Bytes128In32 { 4 } else { 8 }
    }

    /// Where the byte that would be at this address of shared memory is instead.
    pub fn apply(self, address: u32) -> u32 {
        address ^ if self == Self::Bytes128In32 { address >> 2 & 0x60 } else { address >> 3 & (self.span() - 16) }
    }
}

/// A tiled tensor map with no interleaving: the arguments of `cuTensorMapEncodeTiled`. Axes run from the fastest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorMap {
    /// The type of the elements.
    pub element: Element,
    /// The first of them.
    pub address: u64,
    /// Elements along each axis. Its length is the rank.
    pub sizes: Vec<u64>,
    /// Bytes along each axis but the first.
    pub strides: Vec<u64>,
    /// The extent of a box along each axis.
    pub box_sizes: Vec<u32>,
    /// The step between the elements taken along each axis; usually all 1.
    pub element_strides: Vec<u32>,
    /// The box's layout in shared memory.
    pub swizzle: Swizzle,
    /// A `CUtensorMapL2promotion`, which changes no result.
    pub l2_promotion: u32,
    /// Whether loads fill what lies outside the tensor with NaN, not zero.
    pub fill_nan: bool,
}

pub(crate) type Encoded = [u8; TensorMap::BYTES];

impl TensorMap {
    /// The size of an encoded map.
    pub const BYTES: usize = 128;

    /// The bytes that the driver would give, after the checks that it would make.
    pub fn encode(&self) -> Result<[u8; Self::BYTES]> {
        if let Some(reason) = self.objection() {
            return Err(Error::InvalidTensorMap(reason));
        }
        let mut map = [0; Self::BYTES];
        let bits = u64::from(self.element.bits());
        let tensor_bytes = self.sizes.iter().fold(bits, |bits, &size| bits.wrapping_mul(size)) / 8;
        let taken = self.box_sizes.iter().zip(&self.element_strides).map(|(size, step)| u64::from(size / step));
        let period = if self.swizzle == Swizzle::None { 16 } else { self.swizzle.rows() * self.swizzle.span() };
        for (field, value) in [
            (Field::ADDRESS, self.address),
            (Field::RANK, self.sizes.len() as u64 - 1),
            (Field::SWIZZLE, (self.swizzle as u64).min(3)),
            (Field::SWIZZLE_ATOM, (self.swizzle == Swizzle::Bytes128In32).into()),
            (Field::FILL, self.fill_nan.into()),
            (Field::L2_PROMOTION, self.l2_promotion.into()),
            (Field::IS_LARGE, (tensor_bytes >= 128 << 10).into()),
            (Field::BOX_BYTES, bits * taken.product::<u64>() / 8),
            (Field::SWIZZLE_PERIOD, period.into()),
        ] {
            field.set(&mut map, value);
        }
        Field::set_element(&mut map, self.element);
        for axis in 0..self.sizes.len() {
            Field::size(axis).set(&mut map, self.sizes[axis] - 1);
            Field::box_size(axis).set(&mut map, u64::from(self.box_sizes[axis]) - 1);
            Field::element_stride(axis).set(&mut map, u64::from(self.element_strides[axis]) - 1);
        }
        self.strides.iter().enumerate().for_each(|(index, &stride)| Field::set_stride(&mut map, index, stride));
        Ok(map)
    }

    /// Reads an encoded map, unless it is of a sort that is not modelled: im2col, interleaved or with another swizzle.
    pub fn decode(map: &[u8; Self::BYTES]) -> Option<Self> {
        if [Field::IM2COL, Field::INTERLEAVE].iter().any(|field| field.get(map) != 0) {
            return None;
        }
        let rank = Some(Field::RANK.get(map) as usize + 1).filter(|rank| *rank <= 5)?;
        let element = match (Element::stored().nth(Field::ELEMENT.get(map) as usize)?, Field::TF32.get(map)) {
            (Element::F32, 1) => Element::Tf32,
            (Element::F32Ftz, 1) => Element::Tf32Ftz,
            (element, _) => element,
        };
        let stride = |[low, high]: [Field; 2]| low.get(map) << 4 | high.get(map) << 36;
        Some(Self {
            element,
            address: Field::ADDRESS.get(map),
            sizes: (0..rank).map(|axis| Field::size(axis).get(map) + 1).collect(),
            strides: (0..rank - 1).map(Field::stride).map(stride).collect(),
            box_sizes: (0..rank).map(|axis| Field::box_size(axis).get(map) as u32 + 1).collect(),
            element_strides: (0..rank).map(|axis| Field::element_stride(axis).get(map) as u32 + 1).collect(),
            swizzle: match (Field::SWIZZLE.get(map), Field::SWIZZLE_ATOM.get(map)) {
                (code, 0) => Swizzle::ALL[code as usize],
                (3, 1) => Swizzle::Bytes128In32,
                _ => return None,
            },
            l2_promotion: Field::L2_PROMOTION.get(map) as u32,
            fill_nan: Field::FILL.get(map) == 1,
        })
    }

    /// Why the driver would refuse it.
    pub(crate) fn objection(&self) -> Option<String> {
        let Self { address, sizes, strides, box_sizes, element_strides, .. } = self;
        let rank = sizes.len();
        let bits = if self.element.is_padded() { 8 } else { self.element.bits() };
        let row_bytes = (u64::from(*box_sizes.first().unwrap_or(&0)) * u64::from(bits)).div_ceil(8);
        Some(if !(1..=5).contains(&rank) {
            format!("its rank is {rank}, but must be from 1 to 5")
        } else if strides.len() != rank - 1 || box_sizes.len() != rank || element_strides.len() != rank {
            format!("at rank {rank} it needs {} strides, {rank} box sizes and {rank} element strides", rank - 1)
        } else if !address.is_multiple_of(16) || *address >= 1 << 57 {
            format!("its address is {address:#x}, but must be a multiple of 16 below 2^57")
        } else if sizes.iter().any(|size| !(1..=1 << 32).contains(size)) {
            format!("its sizes are {sizes:?}, but each must be from 1 to 2^32")
        } else if strides.iter().any(|stride| !stride.is_multiple_of(16) || *stride >= 1 << 40) {
            format!("its strides are {strides:?} bytes, but each must be a multiple of 16 below 2^40")
        } else if box_sizes.iter().any(|size| !(1..=256).contains(size)) {
            format!("its box is {box_sizes:?}, but each size must be from 1 to 256")
        } else if element_strides.iter().any(|step| !(1..=8).contains(step)) {
            format!("its element strides are {element_strides:?}, but each must be from 1 to 8")
        } else if self.element.is_padded() && (box_sizes[0] != 128 || !sizes[0].is_multiple_of(128)) {
            format!(
                "its elements are padded, so rows need a multiple of 128 and its box 128, not {} and {}",
                sizes[0], box_sizes[0]
            )
        } else if self.element.bits() < 8 && !sizes[0].is_multiple_of(2) {
            format!("its rows have {} elements of 4 bits, but must be whole bytes", sizes[0])
        } else if !row_bytes.is_multiple_of(16) {
            format!("a row of its box is {row_bytes} bytes, but must be a multiple of 16")
        } else if self.swizzle != Swizzle::None && row_bytes > self.swizzle.span().into() {
            format!("a row of its box is {row_bytes} bytes, but its swizzle allows {}", self.swizzle.span())
        } else if self.l2_promotion > 3 {
            format!("its L2 promotion is {}, but must be from 0 to 3", self.l2_promotion)
        } else if self.fill_nan && !self.element.is_float() {
            format!("it fills with NaN, which needs floating-point elements, not {:?}", self.element)
        } else {
            return None;
        })
    }
}
