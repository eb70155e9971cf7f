//! `tcgen05.mma`: a whole product, issued by one thread, into an accumulator in tensor memory.

use std::rc::Rc;

use super::completion::issue;
use super::descriptor::{self, Family, Instruction};
use super::operand::{LINE_BYTES, Location, Scales, gather, trace};
use super::{Cell, Pointer, in_each_quarter};
use crate::Kind;
use crate::check::taint::{Buffer, State};
use crate::check::tensor::{Operation, Region, TENSOR_LANES, Work};
use crate::explain::Sums;
use crate::isa::product::Product;
use crate::isa::run;
use crate::machine::{Exec, LANES, Step};
use crate::number::{self, Rounding};
use crate::program::{Decoder, Run, Source};
use crate::syntax::{Form, Parsed, Type};

#[derive(Clone, Copy)]
enum Left {
    Shared(Source),
    Tensor(Pointer),
}

/// The instruction's modifiers and operands.
struct Mma {
    family: Family,
    /// `.ws`, with which a product of fewer than 128 rows is cut into parts along N, to fill all lanes.
    is_stationary: bool,
    accumulator: Pointer,
    a: Left,
    b: Source,
    descriptor: Source,
    /// Of A and of B, and how many each line has.
    scales: Option<([Pointer; 2], usize)>,
    /// A word for each quarter, or none.
    disabled_lanes: Vec<Source>,
    accumulates: Source,
    /// What the old accumulator is multiplied by.
    weight: f32,
}

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    if let Some(name) = d.one_of(&["sp", "ashift"]) {
        return Err(d.unsupported_because(format!("`tcgen05.mma` with `.{name}` is not modelled")));
    }
    // A collector only lets the tensor core keep an operand that it may just as well read again.
    d.take_with(|name| name.strip_prefix("collector::"));
    let (family, is_stationary) = (d.take_with(Family::named).ok_or_else(|| d.unsupported())?, d.take("ws"));
    let scale_count = scale_count(d, family)?;
    let accumulator = Pointer::decode(d)?;
    let a = match d.peek(0) {
        Some(Form::Address(_)) => Left::Tensor(Pointer::decode(d)?),
        _ => Left::Shared(d.source(Type::B64)?),
    };
    let (b, descriptor) = (d.source(Type::B64)?, d.source(Type::B32)?);
    let scales = match scale_count {
        Some(count) => Some(([Pointer::decode(d)?, Pointer::decode(d)?], count)),
        None => None,
    };
    let disabled_lanes = match d.peek(0) {
        Some(Form::Vector(_)) => d.sources(Type::B32, TENSOR_LANES / LANES)?,
        _ => Vec::new(),
    };
    let accumulates = d.source(Type::Pred)?;
    let halvings = match d.operands_left() {
        0 => 0,
        _ if is_stationary => match d.source(Type::B64)? {
            Source::Constant(0) => 0,
            _ => return Err(d.unsupported_because("a mask of zero columns in `tcgen05.mma.ws` is not modelled".into())),
        },
        _ => d.immediate()?,
    };
    if !(0..16).contains(&halvings) || halvings > 0 && !matches!(family, Family::F16 | Family::Tf32) {
        return Err(
            d.invalid("can halve its accumulator at most 15 times, and only with `.kind::f16` or `.kind::tf32`")
        );
    }
    let weight = 0.5f32.powi(halvings as i32);
    let mma = Mma { family, is_stationary, accumulator, a, b, descriptor, scales, disabled_lanes, accumulates, weight };
    run(move |x| mma.execute(x))
}

/// How many scales each line of a factor has, if any.
fn scale_count(d: &mut Decoder, family: Family) -> Parsed<Option<usize>> {
    if d.take("block_scale") != family.is_scaled() {
        return Err(d.invalid("needs `.block_scale` with the `mx` kinds, and with no other"));
    }
    match (family, d.one_of(&["scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32"])) {
        (_, None) if !family.is_scaled() => Ok(None),
        (Family::Mxf8f6f4, None | Some("scale_vec::1X" | "block32")) => Ok(Some(1)),
        (Family::Mxf4, None) | (Family::Mxf4 | Family::Mxf4Nvf4, Some("scale_vec::2X" | "block32")) => Ok(Some(2)),
        (Family::Mxf4Nvf4, Some("scale_vec::4X" | "block16")) => Ok(Some(4)),
        _ => Err(d.invalid("has no size of blocks that its kind allows")),
    }
}

impl Mma {
    fn execute(&self, x: &mut Exec) -> Step {
        x.narrow(1 << x.first_lane());
        let instruction = Instruction::get(x, self.descriptor, self.family, self.is_stationary)?;
        let (start, m, n) = (self.accumulator.get(x), instruction.a.lines, instruction.b.lines);
        let region =
            self.place(x, "an accumulator", start, m, if self.is_stationary { n * m / TENSOR_LANES } else { n })?;
        let left = self.locate_a(x, &instruction, start)?;
        let right = descriptor::matrix(x, self.b, instruction.b.is_k_major, instruction.b.format.width())?;

        let operation = issue(x, Work::Product([start.address(), m as u32, n as u32]));
        let traced = trace(x, instruction.a, &left).zip(trace(x, instruction.b, &Location::Shared(right)));
        let origins = traced.and_then(|operands| x.trace_product(operands.into()));
        let mut a = gather(x, &operation, instruction.a, left);
        let mut b = gather(x, &operation, instruction.b, Location::Shared(right));
        if let Some(([of_a, of_b], count)) = self.scales {
            for (pointer, side, factor, are_shared) in
                [(of_a, instruction.a, &mut a, false), (of_b, instruction.b, &mut b, true)]
            {
                let scales =
                    Scales { start: pointer.get(x), count, are_powers: instruction.has_power_scales, are_shared };
                scales.apply(x, &operation, side, factor)?;
            }
        }
        if instruction.negates {
            a.negate();
        }
        self.accumulate(x, &operation, &instruction, &region, &Product::new(a, b), origins);
        Ok(())
    }

    /// The cells of a matrix of `m` rows. 64 rows take the first or the second half of each quarter.
    fn place(&self, x: &mut Exec, what: &str, start: Cell, m: usize, columns: usize) -> Step<Region> {
        let lanes = if m == TENSOR_LANES || self.is_stationary { u128::MAX } else { in_each_quarter(0xffff) };
        let region = start.region(x, what, lanes, columns)?;
        if !start.lane.is_multiple_of(LANES / 2) {
            let message = format!("{what} of 64 rows starts at lane {}, but must start at 0 or 16", start.lane);
            return Err(x.stop(Kind::Misaligned, message));
        }
        Ok(region)
    }

    fn locate_a(&self, x: &mut Exec, instruction: &Instruction, accumulator: Cell) -> Step<Location> {
        let side = instruction.a;
        let start = match self.a {
            Left::Shared(source) => {
                return descriptor::matrix(x, source, side.is_k_major, side.format.width()).map(Location::Shared);
            }
            Left::Tensor(pointer) => pointer.get(x),
        };
        if self.is_stationary && side.lines < TENSOR_LANES {
            return Err(x.stop(Kind::Unsupported, "`.ws` with an A of 32 or 64 rows in tensor memory is not modelled"));
        } else if !side.is_k_major {
            let message = "A is in tensor memory and cannot be transposed, but its instruction descriptor sets bit 15";
            return Err(x.stop(Kind::InvalidCall, message));
        }
        let region = self.place(x, "an A operand", start, side.lines, LINE_BYTES / 4)?;
        if start.lane != accumulator.lane {
            let message = format!("A starts at lane {}, but must share lane {} with D", start.lane, accumulator.lane);
            return Err(x.stop(Kind::InvalidCall, message));
        }
        Ok(Location::Tensor(region))
    }

    /// Adds `product` to the accumulator, whose cells hold one element each, in their low bits.
    fn accumulate(
        &self,
        x: &mut Exec,
        operation: &Rc<Operation>,
        instruction: &Instruction,
        whole: &Region,
        product: &Product<f32>,
        origins: Option<Sums>,
    ) {
        let disabled = (self.disabled_lanes.iter().rev())
            .fold(0, |mask, &word| mask << LANES | u128::from(x.get_uniform(word, "a mask of lanes")));
        let region = Region { lanes: whole.lanes & !disabled, ..whole.clone() };
        let mut cells = match x.get_uniform(self.accumulates, "whether a product accumulates") {
            0 => Buffer::zeroed(region.bytes()),
            _ => x.load_cells(operation, &region),
        };
        let (m, n, width, ty) = (instruction.a.lines, instruction.b.lines, region.columns.len(), instruction.result);
        let is_clean = State::all_written(&cells.states) && product.is_clean();
        let enabled = whole.each_lane().enumerate().filter(|(_, lane)| disabled >> lane & 1 == 0);
        for (position, (index, _)) in enabled.enumerate() {
            let (row, first, at) = (index % m, index / m * width, position * region.row_bytes());
            let sums = &product.sums[row * n + first..][..width];
            self.add(instruction, cells.bytes[at..][..4 * width].as_chunks_mut().0, sums);
            if let Some(origins) = &origins {
                (0..width).for_each(|column| origins.tag_cell(&mut cells, at + 4 * column, ty, row, first + column));
            }
            for column in 0..if is_clean { 0 } else { width } {
                let at = at + 4 * column;
                let taint = product.taint(row, first + column).or(cells.taint(at, ty.bytes()).map(State::derived));
                cells.states[at..at + 4].fill(taint.unwrap_or(State::WRITTEN));
            }
        }
        x.store_cells(operation, &region, &cells);
    }

    fn add(&self, instruction: &Instruction, cells: &mut [[u8; 4]], sums: &[f32]) {
        let pairs = cells.iter_mut().zip(sums);
        match instruction.result {
            Type::F32 => pairs.for_each(|(cell, sum)| {
                *cell = (number::single_bits(sum + self.weight * f32::from_le_bytes(*cell)) as u32).to_le_bytes();
            }),
            Type::F16 => pairs.for_each(|(cell, sum)| {
                let old = self.weight * number::single(Type::F16, u32::from_le_bytes(*cell).into());
                let new = number::round(Type::F16, f64::from(*sum) + f64::from(old), Rounding::Nearest);
                *cell = (new as u32).to_le_bytes();
            }),
            _ => pairs.for_each(|(cell, sum)| {
                let (old, sum) = (i32::from_le_bytes(*cell), *sum as i32);
                *cell =
                    if instruction.saturates { old.saturating_add(sum) } else { old.wrapping_add(sum) }.to_le_bytes();
            }),
        }
    }
}
