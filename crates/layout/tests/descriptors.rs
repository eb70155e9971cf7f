//! Descriptors: values that real kernels use, each field's place, and round trips.

use heedful_layout::Error;
use heedful_layout::descriptor::{Format, Kind, parse_number};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const F16: Format = Format::Instruction(Kind::F16);

fn formats() -> Vec<Format> {
    Kind::ALL.map(Format::Instruction).into_iter().chain([Format::Wgmma, Format::Tcgen05]).collect()
}

fn encode(format: Format, fields: &str) -> Result<u64, Error> {
    format.encode(fields.split_whitespace().map(|field| field.split_once('=').unwrap()))
}

#[test]
fn tritons_instruction_descriptors() {
    assert_eq!(encode(F16, "m=128 n=64 a=bf16 b=bf16 d=f32"), Ok(0x0810_0490));
    assert_eq!(encode(F16, "m=128 n=64 a=bf16 b=bf16 d=f32 transpose-b=yes"), Ok(0x0811_0490));
}

#[test]
fn shared_memory_fields_are_where_the_specification_has_them() {
    let fields = "start=0x3fff0 leading=16 stride=1024 swizzle=128 base-offset=5";
    assert_eq!(encode(Format::Wgmma, fields), Ok(0x400a_0040_0001_3fff));
    assert_eq!(encode(Format::Tcgen05, fields), Ok(0x400a_4040_0001_3fff));
    for (swizzle, wgmma, tcgen05) in [("none", 0, 0), ("64", 2, 4), ("32", 3, 6)] {
        assert_eq!(encode(Format::Wgmma, &format!("swizzle={swizzle}")), Ok(wgmma << 62));
        assert_eq!(encode(Format::Tcgen05, &format!("swizzle={swizzle}")), Ok(tcgen05 << 61 | 1 << 46));
    }
    assert_eq!(encode(Format::Tcgen05, "swizzle=128 leading-mode=address"), Ok(2 << 61 | 1 << 52 | 1 << 46));
}

#[test]
fn instruction_fields_are_where_the_specification_has_them() {
    let cases = [
        (Kind::F16, "m=64 n=8 a=f16 b=f16 d=f16 negate-a=yes transpose-a=yes", 0x0402_a000),
        (Kind::Tf32, "m=32 n=256 negate-b=yes max-shift=16 sparse=yes selector=3", 0x8240_4917),
        (Kind::F8f6f4, "m=256 n=16 a=e2m1 b=e3m2 d=f32", 0x1004_1290),
        (Kind::I8, "m=128 n=24 a=s8 b=u8 saturate=yes", 0x0806_00a8),
        (Kind::Mxf8f6f4, "m=128 n=8 a=e5m2 b=e2m3 scale-a-id=3 scale-b-id=1", 0x6882_0c90),
        (Kind::Mxf4, "m=256 n=32 k=96", 0x9088_0480),
        (Kind::Mxf4nvf4, "m=128 n=8 scale=ue4m3 scale-b-id=2", 0x0802_04a0),
    ];
    for (kind, fields, expected) in cases {
        assert_eq!(encode(Format::Instruction(kind), fields), Ok(expected), "{kind}");
    }
}

#[test]
fn fields_do_not_overlap() {
    for format in formats() {
        let fields = format.fields();
        assert!(fields.windows(2).all(|pair| pair[0].bits.end() < pair[1].bits.start()), "{format:?}");
        assert!(fields.iter().all(|field| *field.bits.end() < format.bits()), "{format:?}");
    }
}

#[test]
fn what_the_specification_forbids_is_refused() {
    let cases = [
        (Format::Wgmma, "start=8", "start is 8; it must be a multiple of 16 from 0 to 262128"),
        (Format::Wgmma, "stride=0x40000", "stride is 0x40000; it must be a multiple of 16 from 0 to 262128"),
        (Format::Wgmma, "base-offset=1", "a base-offset needs a swizzle; make it 0"),
        (Format::Wgmma, "start=0 start=16", "start is given twice; give it once"),
        (Format::Tcgen05, "leading-mode=address", "leading-mode=address needs swizzle=128 and base-offset=0"),
        (F16, "n=8 a=f16 b=f16 d=f32", "m has no default; give m=VALUE, which must be 32, 64, 128 or 256"),
        (F16, "m=64 n=8 a=bf16 b=bf16 d=f16", "a bf16 operand needs d=f32"),
        (F16, "m=256 n=8 a=f16 b=f16 d=f16", "m=256 needs n to be a multiple of 16"),
        (Format::Instruction(Kind::I8), "negate-a=yes", "negate-a is yes; it must be no"),
    ];
    for (format, fields, message) in cases {
        assert_eq!(encode(format, fields).unwrap_err().to_string(), message);
    }
    assert_eq!(F16.defects(0x0810_0490 | 1 << 23 | 1 << 40), [Error::ReservedBits(1 << 23 | 1 << 40)]);
}

#[test]
fn numbers_are_read_as_listings_print_them() {
    let numbers = ["0x8000_0000_0000_0010ULL", "9223372036854775824", "-9223372036854775792"];
    assert_eq!(numbers.map(parse_number), [const { Ok(1 << 63 | 16) }; 3]);
    assert!(["", "0x", "1.5", "18446744073709551616"].into_iter().all(|text| parse_number(text).is_err()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Each field takes its bits from the first word in which they are valid.
    #[test]
    fn decoding_and_encoding_are_inverses(format in select(formats()), words in prop::collection::vec(any::<u64>(), 200)) {
        let (mut descriptor, mut values) = (0, Vec::new());
        for field in format.fields() {
            let &word = words.iter().find(|&&word| field.read(word).is_ok()).unwrap();
            descriptor |= field.raw(word) << field.bits.start();
            values.push((field.name, field.read(word)?));
        }
        let expected = format.defects(descriptor).into_iter().next().map_or(Ok(descriptor), Err);
        prop_assert!(matches!(expected, Ok(_) | Err(Error::Rule(_))));
        prop_assert_eq!(format.encode(values.iter().map(|(name, value)| (*name, value.as_str()))), expected);
    }
}
