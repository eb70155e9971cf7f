//! Steps, and their registers.

use std::collections::HashMap;
use std::ops::BitOr;

use heedful_core::expr::{Argument, Binary, Comparison, Input, Unary};
use heedful_core::{Block, Extra};

use crate::simd::MAX_LANES;

/// The most numbers in a register, and keys in a tile. Several registers stay in L1, and a step is long enough to repay
/// its dispatch.
pub(super) const REGISTER_FLOATS: usize = 1024;

const MAX_OPERANDS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Constant(u32),
    Argument(Argument),
    ProductFactor,
    Input(Input),
    /// Whether the block mask has this for the score.
    IsBlock(Block),
    /// Of four indices. A bool selects the fifth operand if it is true, and else the sixth, which does not vary.
    Load(Extra, Option<Run>),
    /// Adds its fifth operand to the element of a gradient that the first four name.
    Sum(Option<Run>),
    Lanewise(Lanewise),
}

/// A bool has all its bits set or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lanewise {
    Copy,
    Select,
    FloatUnary(Unary),
    FloatBinary(Binary),
    FloatCompare(Comparison),
    IntUnary(Unary),
    IntBinary(Binary),
    IntCompare(Comparison),
    /// `abs(a − b)`, of integers.
    Distance,
    /// `(a − b) · c` and `abs(a − b) · c`, of two integers and a float.
    ScaledDifference,
    ScaledDistance,
    /// With `x = a · b`, it is `tanh(x · c) · d`, or `x · e` where that has underflowed. Only `a` varies.
    ScaledTanh,
    /// It also writes the slope, `(1 − tanh²) · e`, in its sixth operand.
    ScaledTanhAndSlope,
    /// `tanh(a · b)`.
    TanhOfProduct,
    /// `a · b`, or `c · d` where `a` has underflowed.
    ProductOrElse,
    /// `a · b`, or zero where `a` is, whatever `b` is.
    ProductUnlessZero,
}

/// Says that one index alone varies along the keys, by one from each to the next. Its operand is that of the first key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Run {
    pub axis: u8,
    pub falls: bool,
}

/// Along which sides of a tile a value varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub rows: bool,
    pub keys: bool,
}

impl Shape {
    pub(super) const ONE: Self = Self { rows: false, keys: false };
    pub(super) const ROWS: Self = Self { rows: true, keys: false };
    pub(super) const KEYS: Self = Self { rows: false, keys: true };
    pub(super) const ALL: Self = Self { rows: true, keys: true };
}

impl BitOr for Shape {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { rows: self.rows || other.rows, keys: self.keys || other.keys }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Home {
    /// It starts at this number among all.
    Register(u32),
    /// One of the caller's.
    Tile(u8),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub home: Home,
    pub shape: Shape,
}

#[derive(Debug)]
pub(super) struct Step {
    pub op: Op,
    pub from: [Place; MAX_OPERANDS],
    pub to: Place,
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(super) steps: Vec<Step>,
    /// So many come first that are the same for all rows.
    pub(super) hoisted: usize,
    /// The numbers in all its registers.
    pub(super) floats: usize,
    pub(super) tiles: usize,
    /// Whether any register varies along both sides.
    pub(super) has_full_registers: bool,
}

impl Program {
    pub(crate) fn reads_first_tile(&self) -> bool {
        self.steps.iter().flat_map(|step| step.from).any(|place| matches!(place.home, Home::Tile(0)))
    }

    /// Whether it treats all scores alike, so that they may lie in any order.
    pub(crate) fn ignores_places(&self) -> bool {
        self.steps.iter().all(|step| step.to.shape == Shape::ONE || matches!(step.op, Op::Lanewise(_)))
    }
}

/// A value's place in its draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Value(usize);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Entry {
    /// `None` for what a tile holds at first.
    op: Option<Op>,
    from: Vec<Value>,
    shape: Shape,
}

/// Values in order, each once. It may hold some that no program needs.
pub(super) struct Draft {
    entries: Vec<Entry>,
    values: HashMap<Entry, Value>,
}

impl Draft {
    /// What the caller's tiles hold at first.
    pub(super) const TILES: [Value; 2] = [Value(0), Value(1)];

    pub(super) fn new() -> Self {
        Self { entries: vec![Entry { op: None, from: Vec::new(), shape: Shape::ALL }; 2], values: HashMap::new() }
    }

    /// It varies as `shape` says, and as its operands do.
    pub(super) fn push(&mut self, op: Op, shape: Shape, from: &[Value]) -> Value {
        let shape = from.iter().fold(shape, |shape, &operand| shape | self.shape(operand));
        *self.values.entry(Entry { op: Some(op), from: from.to_vec(), shape }).or_insert_with_key(|entry| {
            self.entries.push(entry.clone());
            Value(self.entries.len() - 1)
        })
    }

    /// A step that is run for what it does, and so is not shared with one like it.
    pub(super) fn push_effect(&mut self, op: Op, from: &[Value]) -> Value {
        self.entries.push(Entry { op: Some(op), from: from.to_vec(), shape: Shape::ALL });
        Value(self.entries.len() - 1)
    }

    pub(super) fn shape(&self, value: Value) -> Shape {
        self.entries[value.0].shape
    }

    /// A selection by a bool that is loaded, as part of the load.
    pub(super) fn select_in_load(&mut self, condition: Value, choices: [Value; 2]) -> Option<Value> {
        let Entry { op: Some(op @ Op::Load(..)), from, shape } = self.entries[condition.0].clone() else { return None };
        Some(self.push(op, shape, &[&from[..4], &choices].concat()))
    }

    /// Its operands, if this is its operation.
    pub(super) fn operands<const N: usize>(&self, value: Value, op: Lanewise) -> Option<[Value; N]> {
        let entry = &self.entries[value.0];
        entry.from[..].try_into().ok().filter(|_| entry.op == Some(Op::Lanewise(op)))
    }

    /// The program that leaves `results` in the tiles, in order, and runs the steps in `effects`.
    ///
    /// A result may overwrite what its tile held, so no later step must read that.
    pub(super) fn program(&self, results: &[Value], effects: &[Value]) -> Program {
        let (mut entries, mut roots) = (self.entries.clone(), effects.to_vec());
        let mut homes = vec![None; entries.len() + results.len()];
        homes[..2].copy_from_slice(&[0, 1].map(|nth| Some(Home::Tile(nth))));
        for (nth, mut result) in (0..).zip(results.iter().copied()) {
            if entries[result.0].shape != Shape::ALL || homes[result.0].is_some() {
                entries.push(Entry { op: Some(Op::Lanewise(Lanewise::Copy)), from: vec![result], shape: Shape::ALL });
                result = Value(entries.len() - 1);
            }
            homes[result.0] = Some(Home::Tile(nth));
            roots.push(result);
        }

        let order = schedule(&entries, &roots);
        let hoisted = order.partition_point(|&index| !entries[index].shape.rows);
        let mut last_uses = vec![None; entries.len()];
        for (time, &index) in order.iter().enumerate() {
            for operand in &entries[index].from {
                // The later steps are repeated for further rows.
                last_uses[operand.0] = Some(time).filter(|_| time < hoisted || entries[operand.0].shape.rows);
            }
        }

        let (mut registers, mut steps) = (Registers::default(), Vec::new());
        // A lone result comes last, so until then its tile can serve as a register, unless a step reads what it held.
        if results.len() == 1 && effects.is_empty() && last_uses[0].is_none() {
            registers.lend(Home::Tile(0));
        }
        for (time, &index) in order.iter().enumerate() {
            let Entry { op, from, shape } = &entries[index];
            let mut places = [Place { home: Home::Register(0), shape: Shape::ONE }; MAX_OPERANDS];
            for (place, operand) in places.iter_mut().zip(from) {
                *place = Place { home: homes[operand.0].expect("it came earlier"), shape: entries[operand.0].shape };
                let is_last_use = last_uses[operand.0].take_if(|last| *last == time).is_some();
                if is_last_use && !Self::TILES.contains(operand) && !roots.contains(operand) {
                    registers.free.entry(place.shape).or_default().push(place.home);
                }
            }
            let home = *homes[index].get_or_insert_with(|| registers.take(*shape));
            steps.push(Step { op: op.expect("tiles are no steps"), from: places, to: Place { home, shape: *shape } });
        }
        let places = steps.iter().flat_map(|step| step.from.iter().chain([&step.to]));
        let tiles = places.filter_map(|place| if let Home::Tile(nth) = place.home { Some(nth + 1) } else { None });
        let (tiles, has_full_registers) = (tiles.max().unwrap_or(0).into(), registers.has_full);
        Program { steps, hoisted, floats: registers.floats, tiles, has_full_registers }
    }
}

/// The entries that `roots` need: first those that are the same for all rows.
fn schedule(entries: &[Entry], roots: &[Value]) -> Vec<usize> {
    let mut is_needed = vec![false; entries.len()];
    roots.iter().for_each(|root| is_needed[root.0] = true);
    for (index, entry) in entries.iter().enumerate().rev() {
        if is_needed[index] {
            entry.from.iter().for_each(|operand| is_needed[operand.0] = true);
        }
    }
    let mut order: Vec<_> = (Draft::TILES.len()..entries.len()).filter(|&index| is_needed[index]).collect();
    order.sort_by_key(|&index| entries[index].shape.rows);
    order
}

/// A register is only reused for its own shape, so a step may write where it reads.
#[derive(Default)]
struct Registers {
    floats: usize,
    has_full: bool,
    free: HashMap<Shape, Vec<Home>>,
}

impl Registers {
    fn take(&mut self, shape: Shape) -> Home {
        self.free.entry(shape).or_default().pop().unwrap_or_else(|| {
            let start = self.floats as u32;
            self.has_full |= shape == Shape::ALL;
            // Not 4 KiB apart, where a load waits for a store to another register.
            self.floats += if shape == Shape::ONE { MAX_LANES } else { REGISTER_FLOATS + 5 * MAX_LANES };
            Home::Register(start)
        })
    }

    fn lend(&mut self, tile: Home) {
        self.free.insert(Shape::ALL, vec![tile]);
    }
}
