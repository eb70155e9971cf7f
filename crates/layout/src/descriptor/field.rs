//! A run of a descriptor's bits, and what their values mean.

use std::ops::RangeInclusive;

use crate::Error;
use crate::error::alternatives;

/// One field of a descriptor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// What it is called when encoding.
    pub name: &'static str,
    /// Its lowest and highest bit.
    pub bits: RangeInclusive<u32>,
    /// What it is for.
    pub meaning: &'static str,
    pub(super) code: Code,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Code {
    /// A number in a range, stored in units of `step`.
    Number { step: u64, range: RangeInclusive<u64> },
    /// A setting whose code 0 is the usual one.
    Option(Names),
    /// A setting that has no usual value, unless it has only one.
    Choice(Names),
}

pub(super) type Names = &'static [(u64, &'static str)];

/// Reads decimal, or hexadecimal after `0x`, as listings and debuggers print it.
pub fn parse_number(text: &str) -> Result<u64, Error> {
    let digits = text.to_ascii_lowercase().replace('_', "");
    let digits = digits.trim_end_matches(['u', 'l']);
    let number = match digits.strip_prefix("0x") {
        Some(hexadecimal) => u64::from_str_radix(hexadecimal, 16).ok(),
        // Compilers print a 64-bit constant as a signed number.
        None => digits.parse().ok().or_else(|| digits.parse().ok().map(i64::cast_unsigned)),
    };
    number.ok_or_else(|| Error::value("the number", text, "decimal, or hexadecimal after 0x, and fit in 64 bits"))
}

impl Field {
    /// Its bits as a number.
    pub fn raw(&self, descriptor: u64) -> u64 {
        (descriptor & self.mask()) >> self.bits.start()
    }

    /// Its value, unless the bits stand for none.
    pub fn read(&self, descriptor: u64) -> Result<String, Error> {
        let raw = self.raw(descriptor);
        match &self.code {
            Code::Number { step, range } if range.contains(&(raw * step)) => Ok((raw * step).to_string()),
            Code::Number { step, .. } => Err(self.refuse(raw * step)),
            Code::Option(names) | Code::Choice(names) => {
                let found = names.iter().find(|(code, _)| *code == raw);
                found.map(|(_, name)| name.to_string()).ok_or_else(|| self.refuse(format!("the code {raw}")))
            }
        }
    }

    pub(super) fn mask(&self) -> u64 {
        u64::MAX >> (63 - self.bits.end()) & u64::MAX << self.bits.start()
    }

    /// The bits for `value`, in their place.
    pub(super) fn write(&self, value: &str) -> Result<u64, Error> {
        let raw = match &self.code {
            Code::Number { step, range } => {
                let number = parse_number(value).ok().filter(|number| range.contains(number));
                number.filter(|number| number.is_multiple_of(*step)).map(|number| number / step)
            }
            Code::Option(names) | Code::Choice(names) => {
                names.iter().find(|(_, name)| *name == value).map(|(code, _)| *code)
            }
        };
        raw.map(|raw| raw << self.bits.start()).ok_or_else(|| self.refuse(value))
    }

    /// The bits for a field that was not given.
    pub(super) fn default(&self) -> Result<u64, Error> {
        match &self.code {
            Code::Option(_) => Ok(0),
            Code::Number { range, .. } if range.contains(&0) => Ok(0),
            Code::Choice([(_, only)]) => self.write(only),
            _ => Err(Error::MissingField { field: self.name, expected: self.expected() }),
        }
    }

    fn refuse(&self, given: impl ToString) -> Error {
        Error::value(self.name, given, self.expected())
    }

    fn expected(&self) -> String {
        match &self.code {
            Code::Number { step: 1, range } => format!("from {} to {}", range.start(), range.end()),
            Code::Number { step, range } => format!("a multiple of {step} from {} to {}", range.start(), range.end()),
            Code::Option(names) | Code::Choice(names) => alternatives(names.iter().map(|(_, name)| name)),
        }
    }
}
