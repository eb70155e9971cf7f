//! Evaluating the [graph of the score options](heedful_core::expr::Scores) on a tile.
//!
//! A [`Program`] is a list of steps, and each step is one loop over vectors. Keys lie along the lanes. A value that is
//! the same for all rows or for all keys is held and computed once, and the steps that read it broadcast it.

mod indexer;
mod load;
mod lower;
mod math;
mod operations;
mod program;
mod sums;
#[cfg(test)]
mod tests;

use std::ops::Range;

use heedful_core::expr::Input;
use heedful_core::{Extras, Options, View};

pub(crate) use self::lower::{Programs, Transform};
use self::operations::{Operand, Operands};
pub(crate) use self::program::Program;
use self::program::{Home, Op, Place, REGISTER_FLOATS, Step};
pub(crate) use self::sums::Sums;
use crate::block_mask::Table;
use crate::simd::{Simd, lanes_mut};

/// What a call gives to its programs.
pub(crate) struct Bindings<'a> {
    pub options: Options,
    pub extras: &'a Extras<View<'a>>,
    pub table: Option<Table<'a>>,
    /// What makes a score of a product.
    pub product_factor: f32,
}

/// Which scores a tile holds. Its [rows](crate::head) are pairs of a query and one of `heads`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    pub sequence: usize,
    pub batch: usize,
    pub heads: Range<usize>,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// The row and the position of the sequence's first query, and the slot of its first key.
    pub first_row: usize,
    pub first_position: i64,
    pub first_slot: usize,
}

impl Site {
    /// The query and the head of each row.
    #[inline(always)]
    fn queries_and_heads(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let heads = self.heads.clone();
        let (mut query, mut head) = (self.rows.start / heads.len(), heads.start + self.rows.start % heads.len());
        self.rows.clone().map(move |_| {
            let own = [query, head];
            (query, head) = if head + 1 == heads.end { (query + 1, heads.start) } else { (query, head + 1) };
            own
        })
    }
}

/// One thread's registers.
pub(crate) struct Interpreter<'a, S: Simd> {
    simd: S,
    bindings: &'a Bindings<'a>,
    registers: &'a mut [f32],
    /// Those of one row's elements in a tensor.
    offsets: &'a mut [isize],
}

impl<'a, S: Simd> Interpreter<'a, S> {
    /// The bytes that it needs, for its registers and its offsets.
    pub(crate) fn room(programs: Option<&Programs>) -> [usize; 2] {
        programs.map_or([0; 2], |it| [it.floats * size_of::<f32>(), REGISTER_FLOATS * size_of::<isize>()])
    }

    pub(crate) fn new(
        simd: S,
        bindings: &'a Bindings<'a>,
        registers: &'a mut [S::Vector],
        offsets: &'a mut [isize],
    ) -> Self {
        Self { simd, bindings, registers: lanes_mut(registers), offsets }
    }

    /// Runs a program on its `tiles`, which are `[row][pitch]` vectors. One that sums a gradient takes `sums`.
    pub(crate) fn run(
        &mut self,
        program: &Program,
        site: &Site,
        tiles: &mut [&mut [S::Vector]],
        pitch: usize,
        sums: Option<&Sums<'_>>,
    ) {
        let (width, mut firsts) = (site.keys.len().div_ceil(S::LANES), [std::ptr::null_mut(); 2]);
        assert!(program.floats <= self.registers.len() && width * S::LANES <= REGISTER_FLOATS && width <= pitch);
        for (first, tile) in firsts.iter_mut().zip(&mut tiles[..program.tiles]) {
            *first = tile[..(site.rows.len() - 1) * pitch + width].as_mut_ptr();
        }
        // So many rows fill a register.
        let height = REGISTER_FLOATS / S::LANES / if program.has_full_registers { width } else { 1 };
        let (mut part, mut steps) = (site.clone(), &program.steps[..]);
        while part.rows.start < site.rows.end {
            part.rows.end = site.rows.end.min(part.rows.start + height);
            for step in steps {
                // SAFETY: the assertion and the slices above show that the registers and tiles hold these rows.
                unsafe { self.step(step, &part, firsts, pitch, sums) };
            }
            (part.rows.start, steps) = (part.rows.end, &program.steps[program.hoisted..]);
            firsts = firsts.map(|first| first.wrapping_add(height * pitch));
        }
    }

    /// # Safety
    /// The step's registers, and the tiles that start at `tiles`, must each hold the site's rows and keys.
    #[inline(always)]
    unsafe fn step(
        &mut self,
        step: &Step,
        site: &Site,
        tiles: [*mut S::Vector; 2],
        pitch: usize,
        sums: Option<&Sums<'_>>,
    ) {
        let (simd, Bindings { options, extras, table, product_factor }) = (self.simd, self.bindings);
        let (width, registers) = (site.keys.len().div_ceil(S::LANES), self.registers.as_mut_ptr());
        let operand = |Place { home, shape }| {
            let (first, pitch) = match home {
                Home::Register(at) => (registers.wrapping_add(at as usize).cast(), if shape.keys { width } else { 1 }),
                Home::Tile(nth) => (tiles[usize::from(nth)], pitch),
            };
            Operand { first, per_row: if shape.rows { pitch } else { 0 }, per_column: shape.keys.into() }
        };
        let shape = step.to.shape;
        let (rows, keys) = (if shape.rows { site.rows.len() } else { 1 }, if shape.keys { site.keys.len() } else { 1 });
        let (to, from) = (operand(step.to), |nth: usize| operand(step.from[nth]));
        // SAFETY: the caller's promise, and no operand varies where its step does not.
        let all = unsafe { Operands::new(simd, [rows, keys.div_ceil(S::LANES)], to, from) };
        let tensor = |extra| extras.get(extra).expect("it was validated");
        match step.op {
            Op::Constant(bits) => all.fill(bits),
            Op::Argument(argument) => all.fill(argument.bits(options)),
            Op::ProductFactor => all.fill(product_factor.to_bits()),
            Op::Input(input) => write_input(&all, input, site),
            Op::IsBlock(block) => {
                let table = table.expect("only a block mask mixes blocks");
                all.each_row(site.queries_and_heads(), |[query, head], lanes| {
                    for (keys, found) in table.runs([site.sequence, head, query], &site.keys) {
                        lanes[keys.start - site.keys.start..keys.end - site.keys.start]
                            .fill(-i32::from(found == block));
                    }
                });
            }
            Op::Load(extra, run) => load::load(&all, tensor(extra), run, &mut self.offsets[..keys]),
            Op::Sum(run) => sums::add(&all, sums.expect("it sums a gradient"), run, &mut self.offsets[..keys]),
            Op::Lanewise(op) => all.apply(op),
        }
    }
}

/// Where the step does not vary along the keys, they are the site's first.
#[inline(always)]
fn write_input<S: Simd>(all: &Operands<S, impl Fn(usize) -> Operand<S>>, input: Input, site: &Site) {
    let of_rows = |first: i32, is_head: bool| {
        let own = move |[query, head]: [usize; 2]| first.wrapping_add(if is_head { head } else { query } as i32);
        all.fill_rows(site.queries_and_heads().map(own));
    };
    match input {
        Input::Score => unreachable!("the score is computed from a tile"),
        Input::Sequence => all.fill(site.sequence as u32),
        Input::Batch => all.fill(site.batch as u32),
        Input::Head => of_rows(0, true),
        Input::Query => of_rows(0, false),
        Input::Row => of_rows(site.first_row as i32, false),
        Input::Position => of_rows(site.first_position as i32, false),
        Input::Key => all.count_from(site.keys.start as i32),
        Input::Slot => all.count_from((site.first_slot + site.keys.start) as i32),
    }
}
