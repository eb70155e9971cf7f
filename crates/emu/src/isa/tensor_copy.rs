//! The copy engine's moves of boxes (TMA), and the instructions that edit tensor maps.

use std::ops::Range;

use super::async_copy::{PIECE, Signal, check_same_block, deposit};
use super::atomic::Reduction;
use super::load_store::ignore_cache_policy;
use super::{run, warp};
use crate::check::clock::Stream;
use crate::check::history::{Access, Effect, Route};
use crate::check::taint::Buffer;
use crate::machine::{Exec, Interrupt, Place, Step};
use crate::number::{self, Rounding};
use crate::program::{Address, Decoder, Run, Source, Space};
use crate::syntax::{Parsed, Type};
use crate::tensor_map::{Encoded, Field};
use crate::{Arch, Element, Kind, Swizzle, TensorMap};

const MAP_ALIGNMENT: usize = 64;
const TILE_ALIGNMENT: usize = 128;
/// The hardware needs only the first half of a map, and libraries pack maps that closely.
const MAP_BYTES_USED: usize = 64;
/// Is a NaN in every floating-point type.
const NAN_FILL: u64 = 0x7ff7;

/// Where a copy's box lies.
enum Coordinates {
    Corner(Vec<Source>),
    /// A column, and four rows.
    FourRows(Vec<Source>),
}

impl Coordinates {
    /// With the address of the map. `rank` is None for four rows.
    fn decode(d: &mut Decoder, rank: Option<usize>) -> Parsed<(Address, Self)> {
        let (map, sources) = d.address_with_coordinates(Space::Generic, rank.unwrap_or(5))?;
        Ok((map, if rank.is_some() { Self::Corner(sources) } else { Self::FourRows(sources) }))
    }
}

/// A box of a tensor.
struct Tile {
    map: TensorMap,
    corner: Vec<i64>,
    /// The rows of a `.tile::gather4` or `.tile::scatter4`, which need not follow each other.
    picked: Vec<i64>,
    /// The rows that are taken along each axis but the first.
    counts: Vec<usize>,
    rows: usize,
    /// In global memory.
    row_bytes: usize,
    /// What each 16 bytes of shared memory hold of them.
    piece_bytes: usize,
    /// From one row to the next in shared memory.
    pitch: usize,
}

impl Tile {
    fn fetch(x: &mut Exec, map: Address, coordinates: &Coordinates) -> Step<Self> {
        let (lane, access) = (x.first_lane(), x.access(Stream::Thread, x.lanes, Route::TensorMap, Effect::Read));
        let address = x.addresses(map)[lane];
        let place = x.locate(&access, map.space, address, MAP_BYTES_USED, MAP_ALIGNMENT).ok_or(Interrupt::Stop)?;
        if matches!(place, Place::Shared(..) | Place::Local(..)) {
            let message = "a tensor map must be in global or constant memory, or be a `__grid_constant__` parameter";
            return Err(x.stop(Kind::InvalidCall, message));
        }
        let mut bytes = Buffer::zeroed(TensorMap::BYTES);
        x.read(&access, place, &mut bytes, 0..MAP_BYTES_USED);
        if let Some(state) = bytes.taint(0, MAP_BYTES_USED) {
            x.report_taint(state, x.lanes, "a tensor map");
            return Err(Interrupt::Stop);
        }
        let Some(map) = TensorMap::decode(&encoded(&bytes)) else {
            let message =
                format!("what is at {} is not a tiled tensor map of a sort that is modelled", x.describe(place));
            return Err(x.stop(Kind::Unsupported, message));
        };
        let (coordinates, picked) = match coordinates {
            Coordinates::Corner(corner) => (&corner[..], &[][..]),
            Coordinates::FourRows(all) => (&all[..2], &all[1..]),
        };
        let (rank, given) = (map.sizes.len(), coordinates.len());
        let mismatch = (rank != given).then(|| format!("its rank is {rank}, but the copy has {given} coordinates"));
        let is_too_new =
            (map.swizzle == Swizzle::Bytes128In32 || map.element.bits() < 8) && x.context.arch != Arch::Sm100a;
        let mismatch = mismatch.or(is_too_new.then(|| "its swizzle or its type needs sm_100".into()));
        let is_tall = !picked.is_empty() && map.box_sizes.get(1) != Some(&1);
        let mismatch = mismatch.or(is_tall.then(|| "to gather or scatter rows, its box must be one row high".into()));
        if let Some(reason) = map.objection().or(mismatch) {
            return Err(
                x.stop(Kind::InvalidCall, format!("the tensor map at {} is invalid: {reason}", x.describe(place)))
            );
        }
        let mut coordinate = |&source: &Source| i64::from(x.get_defined(source, "a coordinate").bits[lane] as i32);
        let corner: Vec<_> = coordinates.iter().map(&mut coordinate).collect();
        let picked: Vec<_> = picked.iter().map(coordinate).collect();
        let counts: Vec<_> =
            (1..rank).map(|axis| map.box_sizes[axis].div_ceil(map.element_strides[axis]) as usize).collect();
        let row_bytes = (map.box_sizes[0] * map.element.bits() / 8) as usize;
        let piece_bytes = if map.element.is_padded() { PIECE * map.element.bits() as usize / 8 } else { PIECE };
        let pitch =
            if map.swizzle == Swizzle::None { row_bytes / piece_bytes * PIECE } else { map.swizzle.span() as usize };
        let rows = counts.iter().fold(picked.len().max(1), |rows: usize, &count| rows.saturating_mul(count));
        if rows.saturating_mul(pitch) > x.context.arch.max_shared_bytes() as usize {
            return Err(
                x.stop(Kind::OutOfBounds, format!("a box of {:?} does not fit in shared memory", map.box_sizes))
            );
        }
        let bit = corner[0] * i64::from(map.element.bits());
        if bit % (8 * PIECE as i64) != 0 {
            x.error(Kind::Misaligned, |x| {
                x.draft(
                    "a box does not start at a multiple of 16 bytes",
                    format!("it starts {} bytes into its rows", bit as f64 / 8.0),
                )
            });
        }
        Ok(Self { map, corner, picked, counts, rows, row_bytes, piece_bytes, pitch })
    }

    /// The address and the bytes of the part of a row that lies in the tensor, unless none does.
    fn inside(&self, mut row: usize) -> Option<(u64, Range<usize>)> {
        let (map, bits) = (&self.map, i64::from(self.map.element.bits()));
        let (first, end) =
            (self.corner[0].max(0), (self.corner[0] + i64::from(map.box_sizes[0])).min(map.sizes[0] as i64));
        let mut address = map.address.wrapping_add_signed(first * bits / 8);
        for (axis, count) in (1..).zip(&self.counts) {
            let step = (row % count) as i64 * i64::from(map.element_strides[axis]);
            let index = self.picked.get(row).copied().unwrap_or(self.corner[axis] + step);
            let index = u64::try_from(index).ok().filter(|index| *index < map.sizes[axis])?;
            (address, row) = (address.wrapping_add(index.wrapping_mul(map.strides[axis - 1])), row / count);
        }
        let byte = |index: i64| ((index - self.corner[0]) * bits / 8) as usize;
        (first < end).then(|| (address, byte(first)..byte(end)))
    }

    /// For each piece of the box, its bytes there and its place in the shared memory at `start`.
    fn pieces(&self, start: Place) -> impl Iterator<Item = (Range<usize>, Place)> {
        (0..self.rows * self.row_bytes).step_by(self.piece_bytes).map(move |at| {
            let part = at..at + self.piece_bytes;
            match start.offset(at / self.row_bytes * self.pitch + at % self.row_bytes / self.piece_bytes * PIECE) {
                Place::Shared(block, address) => (part, Place::Shared(block, self.map.swizzle.apply(address))),
                other => (part, other),
            }
        })
    }

    /// Finds the box's place in shared memory.
    fn locate(&self, x: &mut Exec, access: &Access, space: Space, address: u64) -> Step<Place> {
        let (bytes, span) = (self.rows * self.pitch, self.map.swizzle.span());
        match x.locate(access, space, address, bytes, TILE_ALIGNMENT) {
            Some(place @ Place::Shared(_, address)) if address.is_multiple_of(span) => Ok(place),
            Some(Place::Shared(..)) | None => Err(Interrupt::Stop),
            Some(_) => Err(x.stop(Kind::InvalidCall, "one side of a tensor copy must be shared memory")),
        }
    }

    fn read_global(&self, x: &mut Exec, access: &Access) -> Buffer {
        let mut data = Buffer::zeroed(self.rows * self.row_bytes);
        if self.map.fill_nan {
            (0..data.bytes.len()).step_by(2).for_each(|at| data.set_word(at, 2, NAN_FILL));
        }
        for row in 0..self.rows {
            let Some((address, part)) = self.inside(row) else { continue };
            let Some(place) = x.locate(access, Space::Global, address, part.len(), 1) else { continue };
            let part = row * self.row_bytes + part.start..row * self.row_bytes + part.end;
            x.read(access, place, &mut data, part.clone());
            for at in part.step_by(4).filter(|_| matches!(self.map.element, Element::Tf32 | Element::Tf32Ftz)) {
                data.set_word(
                    at,
                    4,
                    number::round(Type::Tf32, number::double(Type::F32, data.word(at, 4)), Rounding::Nearest),
                );
            }
        }
        x.trace_map(&self.map, &mut data);
        data
    }

    fn element_type(&self) -> Type {
        match self.map.element {
            Element::U8 | Element::B4x16 | Element::B4x16P64 | Element::B6x16P32 => Type::U8,
            Element::U16 => Type::U16,
            Element::U32 => Type::U32,
            Element::S32 => Type::S32,
            Element::U64 => Type::U64,
            Element::S64 => Type::S64,
            Element::F16 => Type::F16,
            Element::Bf16 => Type::Bf16,
            Element::F64 => Type::F64,
            Element::F32 | Element::F32Ftz | Element::Tf32 | Element::Tf32Ftz => Type::F32,
        }
    }
}

fn encoded(buffer: &Buffer) -> Encoded {
    std::array::from_fn(|index| buffer.bytes[index])
}

/// `cp.async.bulk.tensor` and its kin, once those modifiers have been taken.
pub(super) fn decode(d: &mut Decoder, reduction: Option<Reduction>) -> Parsed<Run> {
    d.ignore(&["tile"]);
    let rank = d.take_with(|name| ["1d", "2d", "3d", "4d", "5d"].iter().position(|known| *known == name));
    let rank = match (rank.ok_or_else(|| d.unsupported())? + 1, d.one_of(&["tile::gather4", "tile::scatter4"])) {
        (rank, None) => Some(rank),
        (2, Some(_)) => d.require(100).map(|()| None)?,
        _ => return Err(d.invalid("needs `.2d`")),
    };
    if d.take("prefetch") {
        d.ignore(&["L2", "global"]);
        let ((map, corner), ()) = (Coordinates::decode(d, rank)?, ignore_cache_policy(d)?);
        return run(move |x| {
            x.narrow(1 << x.first_lane());
            Tile::fetch(x, map, &corner).map(drop)
        });
    }
    let spaces = [d.space(), d.space()];
    let Some(multicasts) = Signal::modifiers(d)? else { return store(d, rank, spaces[1], reduction) };
    let (to, (map, corner)) = (d.address(spaces[0])?, Coordinates::decode(d, rank)?);
    let (signal, ()) = (Signal::decode(d, spaces[0], multicasts)?, ignore_cache_policy(d)?);
    run(move |x| {
        x.narrow(1 << x.first_lane());
        let (lane, tile) = (x.first_lane(), Tile::fetch(x, map, &corner)?);
        let target = x.addresses(to)[lane];
        let targets = signal.targets(x, lane, target)?;
        let data = tile.read_global(x, &targets[0].1.signalling(x, x.lanes, Route::Bulk, Effect::Read));
        for (target, barrier) in targets {
            let write = barrier.signalling(x, x.lanes, Route::Bulk, Effect::Write);
            let start = tile.locate(x, &write, to.space, target)?;
            check_same_block(x, start, barrier)?;
            tile.pieces(start).for_each(|(part, place)| x.write(&write, place, &data, part));
            barrier.deliver(x, data.bytes.len() as u64);
        }
        Ok(())
    })
}

fn store(d: &mut Decoder, rank: Option<usize>, space: Space, reduction: Option<Reduction>) -> Parsed<Run> {
    let ((map, corner), from) = (Coordinates::decode(d, rank)?, d.address(space)?);
    ignore_cache_policy(d)?;
    run(move |x| {
        x.narrow(1 << x.first_lane());
        let (tile, read) =
            (Tile::fetch(x, map, &corner)?, x.access(Stream::BulkRead, x.lanes, Route::Bulk, Effect::Read));
        if tile.corner.iter().chain(&tile.picked).any(|coordinate| *coordinate < 0) {
            return Err(x.stop(
                Kind::InvalidCall,
                format!("a box is stored at {:?}, but only loads may start below 0", tile.corner),
            ));
        }
        if tile.map.element.is_padded() {
            return Err(x.stop(Kind::Unsupported, "storing a box of padded 4-bit or 6-bit elements is not modelled"));
        }
        let source = x.addresses(from)[x.first_lane()];
        let (start, mut data) =
            (tile.locate(x, &read, from.space, source)?, Buffer::zeroed(tile.rows * tile.row_bytes));
        tile.pieces(start).for_each(|(part, place)| x.read(&read, place, &mut data, part));
        let write = x.access(Stream::BulkWrite, x.lanes, Route::Bulk, Effect::Write);
        for row in 0..tile.rows {
            let Some((address, part)) = tile.inside(row) else { continue };
            // A row's last 16 bytes are written whole, even if the tensor ends within them.
            let whole = part.len().next_multiple_of(PIECE).min(tile.row_bytes - part.start);
            let length = if x.context.memory.holder(address, whole as u64).is_some() { whole } else { part.len() };
            if let Some(place) = x.locate(&write, Space::Global, address, length, 1) {
                let reduction = reduction.map(|reduction| (reduction, tile.element_type()));
                deposit(x, &write, place, data.part(row * tile.row_bytes + part.start, length), reduction);
            }
        }
        Ok(())
    })
}

/// `tensormap.replace` and `tensormap.cp_fenceproxy`.
pub(super) fn edit(d: &mut Decoder) -> Parsed<Run> {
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
