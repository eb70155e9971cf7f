//! A function of an element's row and column.

use std::fmt::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variable {
    Row,
    Column,
    /// The value of a formula's inner chain.
    Inner,
}

/// `variable / divisor % modulus · stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub variable: Variable,
    pub divisor: i64,
    pub modulus: Option<i64>,
    pub stride: i64,
}

impl Term {
    pub(super) fn whole(variable: Variable) -> Self {
        Self { variable, divisor: 1, modulus: None, stride: 1 }
    }

    pub(super) fn digit(variable: Variable, divisor: i64, modulus: i64, stride: i64) -> Self {
        Self { variable, divisor, modulus: Some(modulus), stride }
    }

    pub(super) fn of(&self, value: i64) -> i64 {
        let quotient = value / self.divisor;
        self.modulus.map_or(quotient, |modulus| quotient % modulus).wrapping_mul(self.stride)
    }

    /// Without its sign.
    fn text(&self, names: [&str; 3]) -> String {
        let mut text = names[self.variable as usize].to_owned();
        text.extend((self.divisor > 1).then(|| format!("/{}", self.divisor)));
        text.extend(self.modulus.map(|modulus| format!("%{modulus}")));
        text.extend((self.stride.abs() > 1).then(|| format!(" · {}", self.stride.abs())));
        text
    }
}

/// Terms and a constant, all added or all joined by exclusive or.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chain {
    pub terms: Vec<Term>,
    pub constant: i64,
    pub is_xor: bool,
}

impl Chain {
    /// With the longest strides first, and none that is zero.
    pub(super) fn sum(mut terms: Vec<Term>, constant: i64) -> Self {
        terms.retain(|term| term.stride != 0);
        terms.sort_by_key(|term| -term.stride.abs());
        Self { terms, constant, is_xor: false }
    }

    /// `variable`, with some of its bits flipped by `key`.
    pub(super) fn flipped(variable: Variable, key: Term) -> Self {
        Self { terms: vec![Term::whole(variable), key], constant: 0, is_xor: true }
    }

    pub(super) fn at(&self, values: [i64; 3]) -> i64 {
        let terms = self.terms.iter().map(|term| term.of(values[term.variable as usize]));
        terms.fold(self.constant, |all, term| if self.is_xor { all ^ term } else { all.wrapping_add(term) })
    }

    fn text(&self, names: [&str; 3]) -> String {
        let terms = self.terms.iter().map(|term| (term.stride < 0, term.text(names)));
        let mut parts: Vec<_> = terms.collect();
        if self.constant != 0 || parts.is_empty() {
            let at = if parts.first().is_some_and(|(is_negative, _)| *is_negative) { 0 } else { parts.len() };
            parts.insert(at, (self.constant < 0, self.constant.abs().to_string()));
        }
        let mut text = String::new();
        for (is_negative, part) in &parts {
            text += match (text.is_empty(), is_negative) {
                (true, true) => "0 - ",
                (true, false) => "",
                (false, true) => " - ",
                (false, false) if self.is_xor => " ^ ",
                (false, false) => " + ",
            };
            let is_bracketed = self.is_xor && parts.len() > 1 && part.contains(['/', '%', '·']);
            let _ = if is_bracketed { write!(text, "({part})") } else { write!(text, "{part}") };
        }
        text
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Formula {
    pub outer: Chain,
    pub inner: Option<Chain>,
}

impl Formula {
    pub(super) fn plain(outer: Chain) -> Self {
        Self { outer, inner: None }
    }

    /// A sum, some of whose bits `key` flips.
    pub(super) fn swizzled(sum: Chain, key: Term) -> Self {
        Self { outer: Chain::flipped(Variable::Inner, key), inner: Some(sum) }
    }

    pub(super) fn at(&self, [row, column]: [i64; 2]) -> i64 {
        self.outer.at([row, column, self.inner.as_ref().map_or(0, |inner| inner.at([row, column, 0]))])
    }

    /// Where the digits of a variable begin, from the greatest, but for 1.
    pub(super) fn divisors(&self, variable: Variable) -> Vec<i64> {
        let terms = self.inner.iter().chain([&self.outer]).flat_map(|chain| &chain.terms);
        let mut divisors: Vec<_> = terms.filter(|term| term.variable == variable).map(|term| term.divisor).collect();
        divisors.retain(|divisor| *divisor > 1);
        divisors.sort_unstable_by_key(|divisor| -divisor);
        divisors.dedup();
        divisors
    }

    /// In `r` and `c`, or in `i` if the elements have no rows.
    pub(super) fn text(&self, has_rows: bool) -> String {
        let names = ["r", if has_rows { "c" } else { "i" }, "x"];
        match &self.inner {
            Some(inner) => format!("{}, where x = {}", self.outer.text(names), inner.text(names)),
            None => self.outer.text(names),
        }
    }
}
