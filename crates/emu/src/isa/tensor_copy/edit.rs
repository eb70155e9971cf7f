//! The instructions with which a kernel builds a tensor map.

use super::{MAP_ALIGNMENT, encoded};
use crate::TensorMap;
use crate::check::clock::Stream;
use crate::check::history::{Access, Effect, Route};
use crate::check::taint::Buffer;
use crate::isa::{run, warp};
use crate::program::{Decoder, Run};
use crate::syntax::Parsed;
use crate::tensor_map::{Encoded, Field};

/// `tensormap.replace` and `tensormap.cp_fenceproxy`.
pub(in crate::isa) fn edit(d: &mut Decoder) -> Parsed<Run> {
    d.require(90)?;
    if d.take("cp_fenceproxy") {
        return publish(d);
    }
    d.ignore(&["replace", "tile", "b1024"]);
    type Setter = fn(&mut Encoded, usize, u64);
    let field = d.take_with::<(usize, Setter)>(|name| {
        Some(match name {
            "global_address" => (0, |map, _, value| Field::ADDRESS.set(map, value)),
            "rank" => (0, |map, _, value| Field::RANK.set(map, value)),
            "box_dim" => (5, |map, axis, value| Field::box_size(axis).set(map, value.wrapping_sub(1))),
            "global_dim" => (5, |map, axis, value| Field::size(axis).set(map, value.wrapping_sub(1))),
            "global_stride" => (4, Field::set_stride),
            "element_stride" => (5, |map, axis, value| Field::element_stride(axis).set(map, value.wrapping_sub(1))),
            "elemtype" => (0, |map, _, code| Field::set_element_code(map, code)),
            "interleave_layout" => (0, |map, _, value| Field::INTERLEAVE.set(map, value)),
            "swizzle_mode" => (0, |map, _, value| Field::SWIZZLE.set(map, value)),
            "swizzle_atomicity" => (0, |map, _, value| Field::SWIZZLE_ATOM.set(map, value)),
            "fill_mode" => (0, |map, _, value| Field::FILL.set(map, value)),
            _ => return None,
        })
    });
    let ((axes, set), space, ty) = (field.ok_or_else(|| d.unsupported())?, d.space(), d.ty()?);
    let address = d.address(space)?;
    let axis = if axes > 0 { d.immediate()? as usize } else { 0 };
    if axis >= axes.max(1) {
        return Err(d.invalid(format!("has an ordinal below {axes}")));
    }
    let value = d.source(ty)?;
    run(move |x| {
        let (addresses, values) = (x.addresses(address), x.get_defined(value, "a tensor map"));
        for lane in x.each_lane() {
            let write = x.access(Stream::Thread, 1 << lane, Route::Thread, Effect::Write);
            let Some(place) = x.locate(&write, address.space, addresses[lane], TensorMap::BYTES, MAP_ALIGNMENT) else {
                continue;
            };
            let mut old = Buffer::zeroed(TensorMap::BYTES);
            x.read(&Access { effect: Effect::Read, ..write }, place, &mut old, 0..TensorMap::BYTES);
            // A map may be built in memory that was never cleared, so all of it counts as written.
            let (mut map, mut new) = (encoded(&old), Buffer::zeroed(TensorMap::BYTES));
            set(&mut map, axis, values.bits[lane]);
            new.bytes.copy_from_slice(&map);
            x.write(&write, place, &new, 0..TensorMap::BYTES);
        }
        Ok(())
    })
}

fn publish(d: &mut Decoder) -> Parsed<Run> {
    d.ignore(&["tensormap::generic", "release", "cta", "cluster", "gpu", "sys", "sync", "aligned"]);
    let spaces = [d.space(), d.space()];
    let (to, from, _) = (d.address(spaces[0])?, d.address(spaces[1])?, d.immediate()?);
    run(move |x| {
        warp::align(x)?;
        x.warp.knowledge.synchronise(x.lanes);
        let (lane, mut map) = (x.first_lane(), Buffer::zeroed(TensorMap::BYTES));
        let (target, source) = (x.addresses(to)[lane], x.addresses(from)[lane]);
        let read = x.access(Stream::Thread, 1 << lane, Route::Thread, Effect::Read);
        if let Some(place) = x.locate(&read, from.space, source, TensorMap::BYTES, MAP_ALIGNMENT) {
            x.read(&read, place, &mut map, 0..TensorMap::BYTES);
        }
        let write = Access { effect: Effect::Write, ..read };
        if let Some(place) = x.locate(&write, to.space, target, TensorMap::BYTES, MAP_ALIGNMENT) {
            x.write(&write, place, &map, 0..TensorMap::BYTES);
        }
        x.warp.knowledge.synchronise(x.lanes);
        Ok(())
    })
}
