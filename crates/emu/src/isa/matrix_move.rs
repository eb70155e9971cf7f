//! `ldmatrix`, `stmatrix` and `movmatrix`, which move 8 × 8 matrices of 16-bit elements.

use super::{run, warp};
use crate::check::clock::Stream;
use crate::check::history::{Effect, Route};
use crate::check::taint::{Buffer, Value};
use crate::machine::{LANES, Mask, lanes_of};
use crate::program::{Decoder, Run};
use crate::syntax::{Parsed, Type};

const ROW_BYTES: usize = 16;
const MATRIX_BYTES: usize = 8 * ROW_BYTES;

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    d.ignore(&["sync", "aligned"]);
    if !d.take("m8n8") || !d.take("b16") {
        return Err(d.unsupported());
    }
    let transposes = d.take("trans");
    if d.opcode() == "movmatrix" {
        let (destination, source) = (d.destination(Type::B32)?, d.source(Type::B32)?);
        return run(move |x| {
            warp::align_all(x, "movmatrix")?;
            let matrix = rows(&[x.get(source)], true);
            x.set(destination, &matrix.gather(Mask::MAX, 4, |lane| 4 * lane));
            Ok(())
        });
    }
    let count = d.take_with(|name| ["x1", "x2", "x4"].iter().position(|known| *known == name));
    let (count, space) = (1usize << count.ok_or_else(|| d.unsupported())?, d.space());
    // Each of the first lanes gives the address of one row, and the access counts as that lane's.
    let givers = Mask::MAX >> (LANES - 8 * count);
    let stores = d.opcode() == "stmatrix";
    d.require(if stores { 90 } else { 75 })?;
    let destinations = if stores { Vec::new() } else { d.destinations(Type::B32, count)? };
    let address = d.address(space)?;
    let sources = if stores { d.sources(Type::B32, count)? } else { Vec::new() };
    run(move |x| {
        warp::align_all(x, if stores { "stmatrix" } else { "ldmatrix" })?;
        let values: Vec<_> = sources.iter().map(|&source| x.get(source)).collect();
        let mut data = if stores { rows(&values, transposes) } else { Buffer::zeroed(count * MATRIX_BYTES) };
        let lanes = x.lanes;
        x.lanes &= givers;
        let addresses = x.addresses(address);
        for lane in lanes_of(std::mem::replace(&mut x.lanes, lanes)) {
            let access =
                x.access(Stream::Thread, 1 << lane, Route::Matrix, if stores { Effect::Write } else { Effect::Read });
            let row = lane * ROW_BYTES..(lane + 1) * ROW_BYTES;
            match x.locate(&access, address.space, addresses[lane], ROW_BYTES, ROW_BYTES) {
                Some(place) if stores => x.write(&access, place, &data, row),
                Some(place) => x.read(&access, place, &mut data, row),
                None => {}
            }
        }
        if !stores {
            x.warp.knowledge.converge();
            let data = if transposes { transposed(&data) } else { data };
            for (index, &destination) in destinations.iter().enumerate() {
                x.set(destination, &data.gather(x.lanes, 4, |lane| index * MATRIX_BYTES + 4 * lane));
            }
        }
        Ok(())
    })
}

/// The matrices that these registers hold, row by row.
fn rows(registers: &[Value], transposes: bool) -> Buffer {
    let mut data = Buffer::zeroed(registers.len() * MATRIX_BYTES);
    for (index, register) in registers.iter().enumerate() {
        data.scatter(register, Mask::MAX, 4, |lane| index * MATRIX_BYTES + 4 * lane);
    }
    if transposes { transposed(&data) } else { data }
}

fn transposed(data: &Buffer) -> Buffer {
    let mut result = data.clone();
    for element in 0..data.bytes.len() / 2 {
        result.copy_from(2 * element, data, 2 * (element / 64 * 64 + element % 8 * 8 + element / 8 % 8), 2);
    }
    result
}
