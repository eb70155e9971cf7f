//! A PTX file whose comments say how to launch it and what must come of that.
//!
//! ```text
//! // run: sm_90a grid=2 block=32,2 cluster=2 shared=1024
//! // buffer: input f32 64 = 0..64          an argument; with no values it is unwritten
//! // map: input f32 sizes=8,8 box=4,4 swizzle=0
//! // scalar: u32 7
//! // expect: input = 0 1.5 2*62            what the buffer starts with afterwards; 0x… gives bits
//! // prints: a line
//! // says: some words                      in the text of the findings
//! st.global.u32 [%rd], %r;  //~ error race           a finding that has a site here
//! bar.sync 0;               //~ without: error race  what deleting this line must bring
//! ```

use std::collections::HashMap;

use heedful_emu::{Device, Element, Finding, Launch, Options, Report, Swizzle, TensorMap};

pub(crate) struct Outcome {
    pub report: Report,
    /// A line for each buffer that does not hold what is expected.
    pub mismatches: Vec<String>,
}

pub(crate) fn directives<'t>(text: &'t str, name: &str) -> impl Iterator<Item = &'t str> {
    let prefix = format!("// {name}:");
    text.lines().filter_map(move |line| line.strip_prefix(&prefix)).map(str::trim)
}

fn setting(words: &[&str], name: &str) -> Option<Vec<u32>> {
    let list = words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))?;
    Some(list.split(',').map(|number| number.parse().unwrap()).collect())
}

fn width(ty: &str) -> usize {
    ty.trim_start_matches(char::is_alphabetic).parse::<usize>().unwrap() / 8
}

fn encode(ty: &str, words: &[&str]) -> Vec<u8> {
    let bits = |word: &str| match (word.strip_prefix("0x"), ty) {
        (Some(digits), _) => u64::from_str_radix(digits, 16).unwrap(),
        (_, "f16") => half::f16::from_f32(word.parse().unwrap()).to_bits().into(),
        (_, "bf16") => half::bf16::from_f32(word.parse().unwrap()).to_bits().into(),
        (_, "f32") => word.parse::<f32>().unwrap().to_bits().into(),
        (_, "f64") => word.parse::<f64>().unwrap().to_bits(),
        _ => word.parse::<i128>().unwrap() as u64,
    };
    let expand = |word: &&str| match (word.split_once(".."), word.split_once('*')) {
        (Some((from, to)), _) => {
            (from.parse::<i64>().unwrap()..to.parse().unwrap()).map(|n| bits(&n.to_string())).collect()
        }
        (_, Some((value, count))) => vec![bits(value); count.parse().unwrap()],
        _ => vec![bits(word)],
    };
    words.iter().flat_map(expand).flat_map(|bits| bits.to_le_bytes().into_iter().take(width(ty))).collect()
}

/// Launches the last kernel of `ptx` as the comments of `text` say.
pub(crate) fn run(text: &str, ptx: &str, options: &Options) -> Result<Outcome, Vec<Finding>> {
    let shape: Vec<_> = directives(text, "run").next().expect("a `run:` line").split_whitespace().collect();
    let mut device = Device::new(shape[0].parse().unwrap());
    device.options = options.clone();
    let module = device.load("test.ptx", ptx).map_err(|error| error.into_findings())?;
    let kernel = module.kernels().last().ok_or_else(Vec::new)?;

    let (mut arguments, mut buffers) = (Vec::new(), HashMap::new());
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["//", "scalar:", ty, value] => arguments.push(encode(ty, &[value])),
            ["//", "buffer:", name, ty, count, ref values @ ..] => {
                let address =
                    device.memory.allocate((count.parse::<usize>().unwrap() * width(ty)) as u64, name).unwrap();
                device.memory.write(address, &encode(ty, values.get(1..).unwrap_or_default())).unwrap();
                buffers.insert(name, (address, ty));
                arguments.push(address.to_le_bytes().into());
            }
            ["//", "map:", name, ty, ref settings @ ..] => arguments.push(tensor_map(buffers[name].0, ty, settings)),
            _ => {}
        }
    }
    let sizes = |name| setting(&shape, name).map(|sizes| [0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1)));
    let launch = Launch {
        grid: sizes("grid").unwrap_or([1; 3]),
        block: sizes("block").unwrap_or([1; 3]),
        cluster: sizes("cluster"),
        shared_bytes: setting(&shape, "shared").map_or(0, |bytes| bytes[0]),
        parameters: kernel.pack(&arguments).map_err(|error| error.into_findings())?,
        grid_workspace: None,
    };
    let report = device.launch(&kernel, &launch).map_err(|error| error.into_findings())?;

    let mismatch = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let (address, ty) = buffers[words[0]];
        let expected = encode(ty, &words[2..]);
        let mut found = vec![0; expected.len()];
        device.memory.read(address, &mut found).unwrap();
        let pairs = found.chunks(width(ty)).zip(expected.chunks(width(ty))).enumerate();
        let mut wrong = pairs.filter(|(_, (found, expected))| found != expected);
        wrong
            .next()
            .map(|(index, (found, expected))| format!("{}[{index}] is {found:02x?}, not {expected:02x?}", words[0]))
    };
    Ok(Outcome { mismatches: directives(text, "expect").filter_map(mismatch).collect(), report })
}

fn tensor_map(address: u64, ty: &str, settings: &[&str]) -> Vec<u8> {
    let sizes: Vec<u64> = setting(settings, "sizes").unwrap().into_iter().map(u64::from).collect();
    let map = TensorMap {
        element: match ty {
            "f32" => Element::F32,
            "u32" => Element::U32,
            "s32" => Element::S32,
            "f16" => Element::F16,
            "bf16" => Element::Bf16,
            "b4x16_p64" => Element::B4x16P64,
            _ => Element::U16,
        },
        address,
        strides: (1..sizes.len()).map(|axis| width(ty) as u64 * sizes[..axis].iter().product::<u64>()).collect(),
        box_sizes: setting(settings, "box").unwrap(),
        element_strides: setting(settings, "steps").unwrap_or(vec![1; sizes.len()]),
        sizes,
        swizzle: Swizzle::from_driver(setting(settings, "swizzle").map_or(0, |code| code[0])).unwrap(),
        l2_promotion: 0,
        fill_nan: false,
    };
    map.encode().unwrap().into()
}
