//! Where each field lies in an encoded map.

use super::{Element, Encoded};

/// Some bits of an encoded map: the first, and how many.
#[derive(Clone, Copy)]
pub(crate) struct Field(usize, usize);

impl Field {
    pub(crate) const ADDRESS: Self = Self(0, 64);
    pub(super) const IM2COL: Self = Self(64, 1);
    pub(crate) const RANK: Self = Self(68, 3);
    pub(super) const ELEMENT: Self = Self(71, 4);
    pub(crate) const INTERLEAVE: Self = Self(75, 2);
    pub(crate) const SWIZZLE: Self = Self(77, 2);
    pub(crate) const FILL: Self = Self(79, 1);
    pub(super) const TF32: Self = Self(80, 1);
    pub(super) const L2_PROMOTION: Self = Self(81, 2);
    pub(crate) const SWIZZLE_ATOM: Self = Self(83, 2);
    pub(super) const IS_LARGE: Self = Self(85, 1);
    pub(super) const BOX_BYTES: Self = Self(512, 64);
    pub(super) const SWIZZLE_PERIOD: Self = Self(576, 64);

    /// This and the next two hold one less than their value.
    pub(crate) fn size(axis: usize) -> Self {
        Self(256 + 32 * axis, 32)
    }

    pub(crate) fn element_stride(axis: usize) -> Self {
        Self(416 + 3 * axis, 3)
    }

    pub(crate) fn box_size(axis: usize) -> Self {
        Self(440 + 8 * axis, 8)
    }

    /// Bits 4 to 35 of a stride, and bits 36 to 39.
    pub(super) fn stride(index: usize) -> [Self; 2] {
        [Self(96 + 32 * index, 32), Self(224 + 4 * index, 4)]
    }

    pub(super) fn get(self, map: &Encoded) -> u64 {
        let bytes = map[self.0 / 8..(self.0 + self.1).div_ceil(8)].iter().rev();
        bytes.fold(0, |word, &byte| word << 8 | u64::from(byte)) >> (self.0 % 8) & u64::MAX >> (64 - self.1)
    }

    pub(crate) fn set(self, map: &mut Encoded, value: u64) {
        for (index, bit) in (self.0..self.0 + self.1).enumerate() {
            map[bit / 8] = map[bit / 8] & !(1 << (bit % 8)) | ((value >> index & 1) as u8) << (bit % 8);
        }
    }

    pub(crate) fn set_stride(map: &mut Encoded, index: usize, bytes: u64) {
        let [low, high] = Self::stride(index);
        low.set(map, bytes >> 4);
        high.set(map, bytes >> 36);
    }

    /// By the numbers of `tensormap.replace`. A type that is not modelled makes a map that does not decode.
    pub(crate) fn set_element_code(map: &mut Encoded, code: u64) {
        match Element::BY_PTX_CODE.get(code as usize) {
            Some(&element) => Self::set_element(map, element),
            None => Self::ELEMENT.set(map, u64::MAX),
        }
    }

    pub(super) fn set_element(map: &mut Encoded, element: Element) {
        let stored = match element {
            Element::Tf32 => Element::F32,
            Element::Tf32Ftz => Element::F32Ftz,
            other => other,
        };
        Self::ELEMENT.set(map, Element::stored().take_while(|other| *other != stored).count() as u64);
        Self::TF32.set(map, u64::from(stored != element));
    }
}
