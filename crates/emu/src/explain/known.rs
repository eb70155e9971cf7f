//! The layouts of shared memory that have names.

use super::fit::{PIECE, SPANS, hardware_key};
use super::formula::Variable::{self, Column, Row};
use super::formula::{Chain, Formula, Term};

/// Of a core matrix, and of a swizzle's pattern.
const GROUP_ROWS: i64 = 8;

pub(super) struct Known {
    pub name: String,
    /// Draws it, or one of its tiles.
    pub command: Option<String>,
    /// How it is usually written, if it is one tile in an arrangement for tensor cores.
    pub usual: Option<Formula>,
}

impl Known {
    /// `formulas` give the lane, the column and the byte.
    pub(super) fn of_tensor_memory(formulas: &[Formula], shape: [i64; 2], width: i64) -> Option<Self> {
        let is = |formula, term| agree(formula, &Formula::plain(Chain::sum(vec![term], 0)), shape);
        let [_, column, byte] = formulas else { return None };
        let per_column = [1, 2, 4].into_iter().find(|&count| {
            is(column, Term { divisor: count, ..Term::whole(Column) }) && is(byte, Term::digit(Column, 1, count, width))
        })?;
        let (name, words) = match per_column {
            1 => ("one element to a column, as an accumulator lies".into(), "accumulator"),
            _ => (format!("{per_column} elements to a column, as an A operand lies"), "a"),
        };
        let is_drawn = shape[0] == 128 && shape[1] % 32 == 0 && is(&formulas[0], Term::whole(Row));
        let dtype = if per_column == 4 { " --dtype e4m3" } else { "" };
        let command = is_drawn.then(|| format!("heedful layout tensor-memory {words} --shape 128x{}{dtype}", shape[1]));
        Some(Self { name, command, usual: None })
    }
}

#[derive(Clone, Copy)]
enum Arrangement {
    Swizzled(i64),
    CoreMatricesDown,
    CoreMatricesAcross,
}

impl Arrangement {
    /// `axes` are what runs down and across the tile, and `sizes` how far.
    fn formula(self, [down, across]: [Variable; 2], sizes: [i64; 2], width: i64) -> Option<Formula> {
        let ([rows, columns], run) = (sizes, if let Self::Swizzled(span) = self { span } else { PIECE } / width);
        if rows < GROUP_ROWS || columns % run != 0 {
            return None;
        }
        let rows = (rows + GROUP_ROWS - 1) / GROUP_ROWS * GROUP_ROWS;
        let above = |variable, divisor, size, stride| Term {
            variable,
            divisor,
            modulus: None,
            stride: if size > divisor { stride } else { 0 },
        };
        let below = |variable, modulus, size, stride| Term {
            modulus: (size > modulus).then_some(modulus),
            stride,
            ..Term::whole(variable)
        };
        let (in_run, block) = (below(across, run, columns, 1), GROUP_ROWS * run);
        let blocks = |step_across, step_down| {
            let outer = [above(across, run, columns, step_across), above(down, GROUP_ROWS, rows, step_down)];
            Formula::plain(Chain::sum([outer, [below(down, GROUP_ROWS, rows, run), in_run]].concat(), 0))
        };
        Some(match self {
            Self::Swizzled(span) => {
                let terms = vec![above(across, run, columns, rows * run), above(down, 1, rows, run), in_run];
                Formula::swizzled(Chain::sum(terms, 0), hardware_key(span, width))
            }
            Self::CoreMatricesDown => blocks(rows * run, block),
            Self::CoreMatricesAcross => blocks(block, GROUP_ROWS * columns),
        })
    }

    /// Its name, and the words with which `heedful layout` draws it.
    fn words(self, width: i64) -> (String, String) {
        let core_matrices = format!("8 × {} core matrices", PIECE / width);
        match self {
            Self::Swizzled(span) => (format!("{span}-byte swizzle"), format!("swizzle {span}")),
            Self::CoreMatricesDown => (core_matrices, "core-matrix".into()),
            Self::CoreMatricesAcross => (core_matrices, "core-matrix --order across".into()),
        }
    }
}

fn command(words: &str, [rows, columns]: [i64; 2], width: i64) -> Option<String> {
    let dtype = [(1, " --dtype u8"), (2, ""), (4, " --dtype f32")].into_iter().find(|known| known.0 == width)?.1;
    Some(format!("heedful layout {words} --shape {rows}x{columns}{dtype}"))
}

/// What `formula` is called, for a tile of `shape` whose elements have `width` bytes.
pub(super) fn recognise(formula: &Formula, shape: [i64; 2], width: i64) -> Option<Known> {
    let sizes = |variable: Variable| [vec![shape[variable as usize]], formula.divisors(variable)].concat();
    let mut tiles: Vec<_> =
        sizes(Row).into_iter().flat_map(|rows| sizes(Column).into_iter().map(move |columns| [rows, columns])).collect();
    tiles.sort_by_key(|[rows, columns]| -rows.saturating_mul(*columns));
    by_rows(formula, shape, width)
        .or_else(|| tiles.into_iter().find_map(|tile| tiled(formula, shape, tile, width)))
        .or_else(|| {
            let span = SPANS.into_iter().find(|&span| formula.outer.terms.contains(&hardware_key(span, width)))?;
            Some(Known { name: Arrangement::Swizzled(span).words(width).0, command: None, usual: None })
        })
}

fn by_rows(formula: &Formula, shape: [i64; 2], width: i64) -> Option<Known> {
    let Formula { outer: Chain { terms, constant: 0, is_xor: false }, inner: None } = formula else { return None };
    let &[outer @ Term { divisor: 1, modulus: None, stride: pitch, .. }, inner] = &terms[..] else { return None };
    let (lines, length) = (shape[outer.variable as usize], shape[inner.variable as usize]);
    let mut name = if outer.variable == Row { "row by row" } else { "transposed" }.to_owned();
    name.extend((pitch > length).then(|| format!(", padded from {length} to {pitch}")));
    let command = command("swizzle none", [lines, pitch], width);
    (inner == Term::whole(inner.variable) && pitch >= length).then_some(Known { name, command, usual: None })
}

/// A known arrangement of the first `tile`, which the formula's outer digits repeat.
fn tiled(formula: &Formula, shape: [i64; 2], tile: [i64; 2], width: i64) -> Option<Known> {
    let cores = [Arrangement::CoreMatricesDown, Arrangement::CoreMatricesAcross];
    let arrangements = SPANS.map(Arrangement::Swizzled).into_iter().chain(cores);
    // The stages of a pipeline may be in any order.
    let corner = if tile == shape { 0 } else { formula.at([0, 0]) };
    let is_swizzled = formula.inner.is_some() || formula.outer.is_xor;
    let mut candidates = arrangements
        .filter(|arrangement| matches!(arrangement, Arrangement::Swizzled(_)) == is_swizzled)
        .flat_map(|arrangement| [[Row, Column], [Column, Row]].map(|axes| (arrangement, axes)));
    candidates.find_map(|(arrangement, axes)| {
        let sizes = axes.map(|axis| tile[axis as usize]);
        let usual =
            arrangement.formula(axes, sizes, width).filter(|usual| agree_but_for(corner, usual, formula, tile))?;
        let (mut name, words) = arrangement.words(width);
        name += if axes[0] == Row { "" } else { ", transposed" };
        name.extend((tile != shape).then(|| format!(", in tiles of {} × {}", tile[0], tile[1])));
        let drawn = [(sizes[0] + GROUP_ROWS - 1) / GROUP_ROWS * GROUP_ROWS, sizes[1]];
        Some(Known { name, command: command(&words, drawn, width), usual: (tile == shape).then_some(usual) })
    })
}

/// Whether two formulas are the same throughout `shape`. One that is too sparse to go through counts as different.
pub(super) fn agree(a: &Formula, b: &Formula, shape: [i64; 2]) -> bool {
    a == b || agree_but_for(0, a, b, shape)
}

pub(super) fn agree_but_for(offset: i64, a: &Formula, b: &Formula, [rows, columns]: [i64; 2]) -> bool {
    let is_same = |at| a.at(at) + offset == b.at(at);
    rows.saturating_mul(columns) <= 1 << 20 && (0..rows).all(|row| (0..columns).all(|column| is_same([row, column])))
}
