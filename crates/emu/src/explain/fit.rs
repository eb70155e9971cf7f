//! Finds a formula for a map from rows and columns to numbers.
//!
//! A candidate is read off one row and one column, and is accepted only if it gives a place of every element.

use super::formula::Variable::{self, Column, Inner, Row};
use super::formula::{Chain, Formula, Term};

/// The widths in bytes of the swizzles that TMA and tensor cores know.
pub(super) const SPANS: [i64; 3] = [128, 64, 32];
/// What those swizzles move as one.
pub(super) const PIECE: i64 = 16;
/// A longer chain of exclusive ors explains nothing.
const MAX_XOR_TERMS: usize = 12;

/// A row and a column, and the number that they map to.
pub(super) type Point = ([i64; 2], i64);

/// The bits of an index that a hardware swizzle flips, for elements of `width` bytes.
pub(super) fn hardware_key(span: i64, width: i64) -> Term {
    Term::digit(Inner, 128 / width, span / PIECE, PIECE / width)
}

pub(super) struct Map<'p> {
    /// In order. An element may be in several places, and a formula then gives one of them.
    points: &'p [Point],
    /// The column and the row that have the most points.
    fullest: [Vec<Point>; 2],
}

impl<'p> Map<'p> {
    /// `points` are in order.
    pub(super) fn new(points: &'p [Point]) -> Option<Self> {
        let row = points.chunk_by(|a, b| a.0[0] == b.0[0]).rev().max_by_key(|row| elements(row).count())?;
        let mut columns: Vec<_> = elements(points).map(|copies| copies[0].0[1]).collect();
        columns.sort_unstable();
        let column = columns.chunk_by(|a, b| a == b).rev().max_by_key(|column| column.len())?[0];
        let column = points.iter().filter(|point| point.0[1] == column).copied().collect();
        Some(Self { points, fullest: [column, row.to_vec()] })
    }

    pub(super) fn is(&self, formula: &Formula) -> bool {
        self.is_shifted(formula, 0)
    }

    fn is_shifted(&self, formula: &Formula, shift: i64) -> bool {
        // Wrong candidates are right near the start.
        elements(self.points).rev().all(|copies| copies.iter().any(|&(at, number)| formula.at(at) == number + shift))
    }

    fn get(&self, at: [i64; 2]) -> Option<i64> {
        self.points
            .get(self.points.partition_point(|point| point.0 < at))
            .filter(|point| point.0 == at)
            .map(|point| point.1)
    }

    /// The simplest formula for the numbers plus a shift, and that shift.
    ///
    /// The numbers are indices of elements of `width` bytes, counted from the one at index `start` of their memory. A
    /// swizzle's pattern may begin before it, and the shift is then how far.
    pub(super) fn fit(&self, width: i64, start: i64) -> Option<(Formula, i64)> {
        let unshifted = |formula| (formula, 0);
        let swizzled = |key: Term| {
            let phase = start % (key.divisor * key.modulus.unwrap_or(1));
            self.swizzled(key, 0).or_else(|| (phase != 0).then(|| self.swizzled(key, phase)).flatten())
        };
        (self.sum(|number| number).map(Formula::plain).filter(|formula| self.is(formula)).map(unshifted))
            .or_else(|| SPANS.into_iter().find_map(|span| swizzled(hardware_key(span, width))))
            .or_else(|| self.twisted().map(unshifted))
            .or_else(|| {
                keys(Inner, 12).filter(|key| key.stride * key.modulus.unwrap_or(1) <= key.divisor).find_map(swizzled)
            })
            .or_else(|| self.bitwise().map(unshifted))
    }

    /// Digits of the row and of the column, each with a stride, that might give `change` of the numbers.
    fn sum(&self, change: impl Fn(i64) -> i64) -> Option<Chain> {
        let least = |copies: &[Point]| copies.iter().map(|point| change(point.1)).min().unwrap_or(0);
        let along = |variable: Variable| {
            let axis = variable as usize;
            digits(variable, elements(&self.fullest[axis]).map(|copies| (copies[0].0[axis], least(copies))))
        };
        let (mut chain, first) = (Chain::sum([along(Row)?, along(Column)?].concat(), 0), elements(self.points).next()?);
        let [row, column] = first[0].0;
        chain.constant = least(first) - chain.at([row, column, 0]);
        Some(chain)
    }

    /// A sum, some of whose bits are flipped by higher ones.
    fn swizzled(&self, key: Term, shift: i64) -> Option<(Formula, i64)> {
        let formula = Formula::swizzled(self.sum(|number| (number + shift) ^ key.of(number + shift))?, key);
        self.is_shifted(&formula, shift).then_some((formula, shift))
    }

    /// A sum in which one coordinate has had bits flipped by the other. Unlike a swizzle, it may be padded.
    pub(super) fn twisted(&self) -> Option<Formula> {
        let corner = self.get([0, 0])?;
        [(Column, Row), (Row, Column)].into_iter().find_map(|(flipped, other)| {
            let (axis, other_axis) = (flipped as usize, other as usize);
            let edge = |axis: usize| {
                elements(self.points).map(|copies| &copies[0]).filter(move |point| point.0[1 - axis] == 0)
            };
            let inner = digits(Inner, edge(axis).map(|&(at, number)| (at[axis], number)))?;
            let lines: Vec<_> = edge(other_axis).map(|point| point.0[other_axis]).collect();
            keys(other, 6).filter(|key| Some(&key.divisor) <= lines.last()).find_map(|key| {
                let start_of = |&line: &i64| {
                    let at = if axis == 1 { [line, key.of(line)] } else { [key.of(line), line] };
                    Some((line, self.get(at)?))
                };
                let terms = [digits(other, lines.iter().filter_map(start_of))?, inner.clone()].concat();
                let formula = Formula { outer: Chain::sum(terms, corner), inner: Some(Chain::flipped(flipped, key)) };
                self.is(&formula).then_some(formula)
            })
        })
    }

    /// Each bit of the number as the exclusive or of some bits of the row and the column.
    fn bitwise(&self) -> Option<Formula> {
        let (corner, mut terms) = (self.get([0, 0])?, Vec::<Term>::new());
        for (variable, bit) in
            [Row, Column].into_iter().flat_map(|variable| (0..31).map(move |bit| (variable, 1 << bit)))
        {
            let flips = self.get(if variable == Row { [bit, 0] } else { [0, bit] }).map_or(0, |number| number ^ corner);
            for stride in (0..31).map(|bit| 1 << bit).filter(|stride| flips & stride != 0) {
                let next = |term: &Term| term.modulus.map(|modulus| (term.divisor * modulus, term.stride * modulus));
                match terms.iter_mut().find(|term| term.variable == variable && next(term) == Some((bit, stride))) {
                    Some(term) => term.modulus = term.modulus.map(|modulus| 2 * modulus),
                    None => terms.push(Term::digit(variable, bit, 2, stride)),
                }
            }
        }
        terms.sort_by_key(|term| -term.stride);
        let is_short = terms.len() <= MAX_XOR_TERMS;
        Some(Formula::plain(Chain { terms, constant: corner, is_xor: true }))
            .filter(|formula| is_short && self.is(formula))
    }
}

/// The points of each element.
pub(super) fn elements<T>(points: &[([i64; 2], T)]) -> impl DoubleEndedIterator<Item = &[([i64; 2], T)]> {
    points.chunk_by(|a, b| a.0 == b.0)
}

/// Fields of up to 5 bits of `variable` that start at one of its lowest `starts` bits, each moved to each low bit.
fn keys(variable: Variable, starts: u32) -> impl Iterator<Item = Term> {
    let fields = (0..starts).flat_map(|start| (1..=5).map(move |bits| (1 << start, 1 << bits)));
    fields.flat_map(move |(divisor, modulus)| (0..8).map(move |to| Term::digit(variable, divisor, modulus, 1 << to)))
}

/// Mixed-radix digits that give each sample less the first. Samples ascend from 0, and a new digit begins at each that
/// the earlier ones do not explain.
fn digits(variable: Variable, mut samples: impl Iterator<Item = (i64, i64)>) -> Option<Vec<Term>> {
    let (_, first) = samples.next().filter(|(value, _)| *value == 0)?;
    let mut terms = Vec::<Term>::new();
    for (value, number) in samples {
        if terms.iter().fold(first, |sum, term| sum.wrapping_add(term.of(value))) == number {
            continue;
        }
        if let Some(last) = terms.last_mut() {
            last.modulus = Some((value % last.divisor == 0).then_some(value / last.divisor)?);
        }
        terms.push(Term { variable, divisor: value, modulus: None, stride: number - first });
    }
    Some(terms)
}
