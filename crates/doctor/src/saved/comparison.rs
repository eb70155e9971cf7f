//! One saved quantity beside what a kernel of some build and faults would have given, in every row.

use itertools::Itertools;

use super::Saved;
use super::build::Quantity;
use super::distance::rms;
use super::pass::{Block, Pass, strict_unit};
use super::real::row;
use crate::expected::{LENIENT, region};
use crate::words::number;

pub(super) struct Comparison<'a> {
    pub saved: &'a Saved,
    pub quantity: Quantity,
    /// Never empty.
    pub blocks: Vec<Block>,
}

impl<'a> Comparison<'a> {
    /// `None` if the quantity was not saved, or has no rows.
    pub(super) fn new(pass: &Pass<'a, '_>) -> Option<Self> {
        let blocks = pass.run().filter(|blocks| !blocks.is_empty())?;
        Some(Self { saved: pass.saved, quantity: pass.quantity, blocks })
    }

    pub(super) fn worst(&self) -> &Block {
        self.blocks.iter().fold(&self.blocks[0], |worst, block| if block.total > worst.total { block } else { worst })
    }

    pub(super) fn strict_unit(&self) -> f64 {
        strict_unit(&self.saved.call)
    }

    pub(super) fn is_within(&self, unit: f64) -> bool {
        self.blocks.iter().all(|block| block.excess <= unit)
    }

    /// Whether all that is wrong is NaN in heads whose K or V holds some. A weight of zero does not stop it.
    pub(super) fn is_wrong_only_by_spread_nan(&self) -> bool {
        let call = &self.saved.call;
        let is_poisoned = |(batch, head): (usize, usize)| {
            let inputs = call.keys_and_values(batch, head / call.shape().group_size());
            inputs.iter().any(|input| input.values().iter().any(|value| !value.is_finite()))
        };
        let is_nan =
            |block: &Block| block.errors.iter().all(|&error| f64::from(error) <= LENIENT || error.is_infinite());
        let wrong = self.blocks.iter().filter(|block| block.excess > LENIENT).collect_vec();
        !wrong.is_empty()
            && wrong.iter().all(|block| is_nan(block))
            && wrong.iter().map(|block| block.place).dedup().all(is_poisoned)
    }

    /// Rounding that is coarser than the dtype's touches every row about alike, and every element of a row. A fault
    /// spares most.
    pub(super) fn looks_like_rounding(&self) -> bool {
        let is_level = |errors: Vec<f64>, spread: f64| {
            let errors = errors.into_iter().sorted_by(f64::total_cmp).collect_vec();
            errors.last().is_none_or(|largest| errors[errors.len() / 2] > largest / spread)
        };
        let rows = self.blocks.iter().flat_map(|block| block.errors.rows());
        let rows = rows.map(|row| (rms(row.iter().map(|&error| error.into())), row)).collect_vec();
        let worst = rows.iter().max_by(|a, b| a.0.total_cmp(&b.0)).into_iter().flat_map(|(_, row)| row);
        // A weight's error follows its size, so only the output has elements that are alike.
        let worst = worst.filter(|&&error| error > 0.0 && self.quantity == Quantity::Out);
        let is_even = is_level(rows.iter().map(|row| row.0).collect(), 30.0)
            && is_level(worst.map(|&error| error.into()).collect(), 100.0);
        self.is_within(self.strict_unit()) && self.is_under(LENIENT)
            || self.is_within(LENIENT) && is_even && self.is_under(LENIENT / 2.0)
    }

    /// Whether the RMS of the error is at most this share of the prediction's.
    pub(super) fn is_under(&self, share: f64) -> bool {
        let [given, both, predicted] = self.sums();
        (given - 2.0 * both + predicted).max(0.0).sqrt() <= share * predicted.sqrt()
    }

    /// How like the prediction the quantity is as a whole, in a sentence, if that can be said.
    pub(super) fn likeness(&self) -> Option<String> {
        let [given, both, predicted] = self.sums();
        match (both / (given * predicted).sqrt(), both / predicted) {
            (0.9999.., factor) if (factor - 1.0).abs() > 0.005 => {
                Some(format!(" It is {} times the right result.", number(factor)))
            }
            (cosine @ ..0.999, _) => Some(format!(" Its cosine with the right result is {}.", number(cosine))),
            _ => None,
        }
    }

    /// How much of the quantity is wrong, and where.
    pub(super) fn describe(&self) -> String {
        let (shape, columns) = (self.saved.call.shape(), self.blocks[0].errors.ncols());
        let unit = [LENIENT, self.strict_unit()].into_iter().find(|&unit| !self.is_within(unit)).unwrap_or(0.0);
        let wrong = || self.blocks.iter().flat_map(move |block| block.wrong(unit));
        let place = region([shape.batch, shape.q_len, shape.heads, columns], "query", wrong());
        let place = if self.quantity == Quantity::Out { place } else { place.replace("channel", "key") };
        let nan = match self.blocks.iter().flat_map(|block| &block.errors).filter(|error| error.is_infinite()).count() {
            0 => String::new(),
            some => format!(", {some} of them NaN or infinite on one side"),
        };
        let total = shape.batch * shape.heads * shape.q_len * columns;
        format!("{} of the {total} elements of {} are wrong{nan} ({place})", wrong().count(), self.quantity.name())
    }

    fn sums(&self) -> [f64; 3] {
        std::array::from_fn(|sum| self.blocks.iter().map(|block| block.sums[sum]).sum())
    }
}

impl Block {
    /// Each element that is off by more than `unit`, as an index of the output.
    pub(super) fn wrong(&self, unit: f64) -> impl Iterator<Item = [usize; 4]> {
        let rows = if self.excess > unit { self.queries.len() } else { 0 };
        (0..rows).flat_map(move |index| {
            let columns =
                row(&self.errors, index).iter().positions(move |&error| f64::from(error) > unit + self.slack[index]);
            columns.map(move |column| [self.place.0, self.queries[index], self.place.1, column])
        })
    }
}
