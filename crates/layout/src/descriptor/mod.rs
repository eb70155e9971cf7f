//! The descriptors of `wgmma` and `tcgen05.mma`. One table of fields for each serves encoding and decoding.

mod field;
mod formats;

pub use self::field::{Field, parse_number};
pub use self::formats::{Format, Kind};
use crate::Error;
use crate::error::alternatives;

impl Format {
    /// Packs fields, each given as its name and its value as [`Field::read`] prints it.
    pub fn encode<'a>(self, values: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<u64, Error> {
        let mut fields: Vec<_> = self.fields().into_iter().map(|field| (field, None)).collect();
        for (name, value) in values {
            let Some((field, bits)) = fields.iter_mut().find(|(field, _)| field.name == name) else {
                let known = alternatives(self.fields().iter().map(|field| field.name));
                return Err(Error::UnknownField { given: name.into(), known });
            };
            if bits.replace(field.write(value)?).is_some() {
                return Err(Error::RepeatedField(field.name));
            }
        }
        let descriptor =
            fields.iter().map(|(field, bits)| bits.map_or_else(|| field.default(), Ok)).sum::<Result<_, _>>()?;
        self.defects(descriptor).into_iter().next().map_or(Ok(descriptor), Err)
    }

    /// Everything about `descriptor` that the specification forbids.
    pub fn defects(self, descriptor: u64) -> Vec<Error> {
        let fields = self.fields();
        let reserved = fields.iter().fold(descriptor, |rest, field| rest & !field.mask());
        let value = |name: &str| fields.iter().find(|field| field.name == name)?.read(descriptor).ok();
        let invalid = fields.iter().filter_map(|field| field.read(descriptor).err());
        let broken = self.broken_rules(|name| value(name).unwrap_or_default()).into_iter().map(Error::Rule);
        invalid.chain((reserved != 0).then_some(Error::ReservedBits(reserved))).chain(broken).collect()
    }
}
