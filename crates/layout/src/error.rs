//! Why a layout or a descriptor cannot be.

/// What was given, and what the hardware takes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{what} is {given}; it must be {expected}")]
    Value { what: &'static str, given: String, expected: String },

    #[error("the descriptor has no field '{given}'; use {known}")]
    UnknownField { given: String, known: String },

    #[error("{0} is given twice; give it once")]
    RepeatedField(&'static str),

    #[error("{field} has no default; give {field}=VALUE, which must be {expected}")]
    MissingField { field: &'static str, expected: String },

    #[error("the bits {0:#x} are set, and belong to no field; they must be 0")]
    ReservedBits(u64),

    #[error("{0}")]
    Rule(&'static str),
}

impl Error {
    pub(crate) fn value(what: &'static str, given: impl ToString, expected: impl ToString) -> Self {
        Self::Value { what, given: given.to_string(), expected: expected.to_string() }
    }
}

/// `a, b or c`.
pub(crate) fn alternatives<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// The one of `known` that prints as `name`.
pub(crate) fn by_name<T: ToString + Copy>(what: &'static str, known: &[T], name: &str) -> Result<T, Error> {
    let found = known.iter().copied().find(|known| known.to_string() == name);
    found.ok_or_else(|| Error::value(what, name, alternatives(known.iter().copied())))
}
