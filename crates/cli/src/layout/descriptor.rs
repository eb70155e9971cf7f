//! Descriptors to and from their fields.

use clap::{Args, ValueEnum};
use heedful_layout::Error;
use heedful_layout::descriptor::{Format, Kind, parse_number};

use super::grid::{Align, align};
use crate::error::{Expected, Status};

#[derive(Args, Debug)]
pub(super) struct Encode {
    #[command(flatten)]
    format: FormatFlags,

    /// Fields as decode prints them, such as stride=1024 swizzle=128
    #[arg(value_name = "FIELD=VALUE", value_parser = parse_field)]
    fields: Vec<(String, String)>,
}

#[derive(Args, Debug)]
pub(super) struct Decode {
    #[command(flatten)]
    format: FormatFlags,

    /// The descriptor, in decimal or as 0x…
    #[arg(value_parser = parse_number, allow_negative_numbers = true)]
    value: u64,
}

#[derive(Args, Debug)]
struct FormatFlags {
    /// The shared-memory descriptor of wgmma or tcgen05, or the instruction descriptor of tcgen05.mma
    format: Name,

    /// The instruction's .kind: f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4 or mxf4nvf4 [default: f16]
    #[arg(long)]
    kind: Option<Kind>,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum Name {
    Wgmma,
    Tcgen05,
    Instruction,
}

fn parse_field(text: &str) -> Result<(String, String), Expected> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or(Expected("FIELD=VALUE, as in stride=1024"))
}

impl FormatFlags {
    fn format(&self) -> Result<Format, Error> {
        match (self.format, self.kind) {
            (Name::Instruction, kind) => Ok(Format::Instruction(kind.unwrap_or(Kind::F16))),
            (_, Some(_)) => Err(Error::Rule("a shared-memory descriptor has no kind; leave out --kind")),
            (Name::Wgmma, None) => Ok(Format::Wgmma),
            (Name::Tcgen05, None) => Ok(Format::Tcgen05),
        }
    }
}

impl Encode {
    pub(super) fn lines(&self) -> Result<Vec<String>, Error> {
        let format = self.format.format()?;
        Ok(table(format, format.encode(self.fields.iter().map(|(name, value)| (name.as_str(), value.as_str())))?))
    }
}

impl Decode {
    pub(super) fn lines(&self) -> Result<(Vec<String>, Status), Error> {
        let format = self.format.format()?;
        // A negative number is a descriptor of the format's own width, printed as signed.
        let narrow = i32::try_from(self.value.cast_signed()).ok().filter(|_| format.bits() == 32);
        let descriptor = narrow.map_or(self.value, |narrow| narrow.cast_unsigned().into());

        let (mut lines, defects) = (table(format, descriptor), format.defects(descriptor));
        lines.extend(defects.iter().map(|defect| format!("INVALID: {defect}")));
        Ok((lines, if defects.is_empty() { Status::Fine } else { Status::Wrong }))
    }
}

fn table(format: Format, descriptor: u64) -> Vec<String> {
    let mut rows = vec![["bits", "code", "field", "meaning"].map(String::from).into()];
    rows.extend(format.fields().into_iter().map(|field| {
        let (low, high) = field.bits.clone().into_inner();
        vec![
            if low == high { low.to_string() } else { format!("{low}-{high}") },
            field.raw(descriptor).to_string(),
            format!("{}={}", field.name, field.read(descriptor).as_deref().unwrap_or("?")),
            field.meaning.into(),
        ]
    }));
    let width = 2 + format.bits() as usize / 4;
    [format!("{descriptor:#0width$x}")].into_iter().chain(align(&rows, Align::Left)).collect()
}
