//! A matrix spread over 32-bit words that have two coordinates: threads' registers, or the cells of tensor memory.

use std::fmt;
use std::str::FromStr;

use crate::error::{alternatives, by_name};
use crate::formula::{COLUMN, ROW, Term};
use crate::{Element, Error, Formula};

/// A matrix of `D = A · B + D`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// M × K.
    A,
    /// K × N.
    B,
    /// M × N.
    Accumulator,
}

impl Operand {
    fn check(self, element: Element) -> Result<(), Error> {
        let fits =
            |element: &Element| if self == Self::Accumulator { element.accumulates() } else { element.multiplies() };
        let expected = || format!("{} for this operand", alternatives(Element::ALL.into_iter().filter(fits)));
        if fits(&element) { Ok(()) } else { Err(Error::value("the dtype", element, expected())) }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["a", "b", "accumulator"][*self as usize])
    }
}

impl FromStr for Operand {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        by_name("the operand", &[Self::A, Self::B, Self::Accumulator], name)
    }
}

/// Who holds each element of a matrix, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spread {
    /// Rows and columns.
    pub shape: [u32; 2],
    /// The thread, or the lane of tensor memory.
    pub holder: Formula,
    /// That thread's register, or the column of tensor memory.
    pub word: Formula,
    /// The place within that word, in elements from its low bits.
    pub part: Formula,
}

impl Spread {
    /// A warp's fragment for `mma.sync` of shape m16n8, whose K is 32 bytes: k8, k16 or k32.
    pub fn mma(operand: Operand, element: Element) -> Result<Self, Error> {
        operand.check(element)?;
        Ok(Self::fragment(operand, element, 16, 8))
    }

    /// A warpgroup's fragment for `wgmma` of shape m64nN.
    pub fn wgmma(operand: Operand, element: Element, n: u32) -> Result<Self, Error> {
        if operand == Operand::B {
            return Err(Error::Rule("wgmma reads B from shared memory, never from registers; draw it as a tile"));
        }
        operand.check(element)?;
        check_n(n)?;
        Ok(Self::fragment(operand, element, 64, n))
    }

    /// An operand of `tcgen05.mma` with `cta_group::1` and without `.ws`, in tensor memory.
    pub fn tensor_memory(operand: Operand, element: Element, shape: [u32; 2]) -> Result<Self, Error> {
        operand.check(element)?;
        let ([rows, columns], packed) = (shape, element.in_word());
        let lane = match rows {
            128 => Formula::new(shape, [ROW]),
            // Each warp has 16 rows, in the first half of its 32 lanes.
            64 => Formula::new(shape, [ROW.over(16).times(32), ROW.modulo(16)]),
            _ => return Err(Error::value("the number of rows", rows, "64 or 128")),
        };
        let packed = match operand {
            Operand::B => return Err(Error::Rule("B is in shared memory, never in tensor memory; draw it as a tile")),
            // An accumulator takes a whole cell, however narrow it is.
            Operand::Accumulator => check_n(columns).map(|()| 1)?,
            Operand::A => check_columns("K", columns, 8 * packed, 512 * packed).map(|()| packed)?,
        };
        let [word, part] = [COLUMN.over(packed), COLUMN.modulo(packed)].map(|term| Formula::new(shape, [term]));
        Ok(Self { shape, holder: lane, word, part })
    }

    /// Each warp has 16 rows. In a block of 8 rows, each four threads share one row; for B, one column.
    fn fragment(operand: Operand, element: Element, m: u32, n: u32) -> Self {
        let packed = element.in_word();
        let threads = |run| [ROW.over(16).times(32), ROW.modulo(8).times(4), COLUMN.over(run).modulo(4)];
        let lower_half = ROW.over(8).modulo(2);
        let new = |shape, holder: &[Term], word: &[Term], part: Term| {
            let [holder, word, part] = [holder, word, &[part]].map(|terms| Formula::new(shape, terms.iter().copied()));
            Self { shape, holder, word, part }
        };
        match operand {
            Operand::A => {
                let registers = [COLUMN.over(4 * packed).times(2), lower_half];
                new([m, 8 * packed], &threads(packed), &registers, COLUMN.modulo(packed))
            }
            Operand::B => {
                let threads = [COLUMN.times(4), ROW.over(packed).modulo(4)];
                new([8 * packed, n], &threads, &[ROW.over(4 * packed)], ROW.modulo(packed))
            }
            Operand::Accumulator => {
                // A thread has pairs of columns, which take one register or two.
                let pair = 2 / packed;
                let registers = [COLUMN.over(8).times(2 * pair), lower_half.times(pair), COLUMN.modulo(pair)];
                new([m, n], &threads(2), &registers, COLUMN.modulo(packed))
            }
        }
    }
}

fn check_n(n: u32) -> Result<(), Error> {
    check_columns("N", n, 8, 256)
}

fn check_columns(what: &'static str, given: u32, step: u32, most: u32) -> Result<(), Error> {
    if (step..=most).contains(&given) && given.is_multiple_of(step) {
        return Ok(());
    }
    Err(Error::value(what, given, format!("a multiple of {step} from {step} to {most}")))
}
