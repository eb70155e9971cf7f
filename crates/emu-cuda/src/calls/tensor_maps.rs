//! Tensor maps made on the host.

use heedful_emu::{Arch, Element, Swizzle, TensorMap};

use super::{Process, Refusal, Result, Status};
use crate::caller::ApiCall;

const MAX_RANK: u64 = 5;
/// The last `CUtensorMapDataType` and `CUtensorMapSwizzle` that the driver knows.
const LAST_ELEMENT: u32 = 15;
const LAST_SWIZZLE: u32 = 6;

impl Process {
    pub(super) fn tensor_maps(&mut self, call: &ApiCall) -> Result {
        match call.name {
            "cuTensorMapEncodeTiled" if self.device.arch() == Arch::Sm80 => {
                Err(Refusal::unsupported("the emulated sm_80 has no tensor maps", "run it with `--arch sm_90a`"))
            }
            "cuTensorMapEncodeTiled" => {
                let encoded = self.tiled_map(call)?.encode()?;
                self.caller.write(call.words[0], &encoded)
            }
            // The address is a map's first word.
            "cuTensorMapReplaceAddress" => match call.words {
                [map, address, ..] if address.is_multiple_of(16) => self.caller.write_u64(map, address),
                [_, address, ..] => Err(Refusal::invalid(format!("was given {address:#x}; pass a multiple of 16"))),
            },
            _ => Err(Refusal::NotModelled),
        }
    }

    fn tiled_map(&mut self, call: &ApiCall) -> Result<TensorMap> {
        let [_, element, rank, address, sizes, strides, box_sizes, steps, interleave, swizzle, promotion, fill] =
            call.words;
        let [element, rank, interleave, swizzle] = [element, rank, interleave, swizzle].map(|word| word as u32);
        let rank = u64::from(rank);
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(Refusal::invalid(format!("was given rank {rank}; a tensor map has from 1 to {MAX_RANK} axes")));
        }
        let unknown = |what: &str, code: u32, last: u32| match code <= last {
            true => Refusal::unsupported(format!("tensor maps with {what} {code} are not modelled"), "choose another"),
            false => Refusal::Invalid(Status::INVALID_VALUE, format!("was given {what} {code}; the last is {last}")),
        };
        if interleave != 0 {
            return Err(unknown("interleave", interleave, 2));
        }
        Ok(TensorMap {
            element: Element::from_driver(element).ok_or_else(|| unknown("data type", element, LAST_ELEMENT))?,
            address,
            sizes: self.caller.read_u64s(sizes, rank)?,
            strides: self.caller.read_u64s(strides, rank - 1)?,
            box_sizes: self.caller.read_u32s(box_sizes, rank)?,
            element_strides: self.caller.read_u32s(steps, rank)?,
            swizzle: Swizzle::from_driver(swizzle).ok_or_else(|| unknown("swizzle", swizzle, LAST_SWIZZLE))?,
            l2_promotion: promotion as u32,
            fill_nan: fill as u32 != 0,
        })
    }
}
