//! The host's calls, and what people read.

use heedful_emu::{Arch, Device, Element, Error, Launch, Memory, Swizzle, TensorMap};

const RACY: &str = r#".version 8.0
.target sm_80
.address_size 64
.file 1 "missing.cu"
.const .u32 table[2][2] = {{1}, {3, 4}};
.entry racy(.param .u32 count, .param .u64 out) .maxntid 64 {
    .reg .b32 %id;
    .reg .b64 %out;
    ld.param.u64 %out, [out];
    mov.u32 %id, %tid.x;
    .loc 1 7 5
    st.global.u32 [%out], %id;
}"#;

#[test]
fn memory_is_checked_and_remembers_what_was_written() {
    let mut memory = Memory::default();
    let [first, second] = ["first", "second"].map(|name| memory.allocate(10_000, name).unwrap());
    memory.fill(first + 1, &[1, 2, 3], 3000).unwrap();
    memory.copy(second + 7, first, 9002).unwrap();
    let mut bytes = [0; 4];
    memory.read(second + 7 + 8998, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 2, 3, 0]);
    assert_eq!(memory.first_unwritten(second + 8, 9500), Ok(Some(second + 9008)));

    let past_the_end = memory.write(first + 10_004, &[0]).unwrap_err().to_string();
    assert!(past_the_end.contains("4 bytes past the end of `first`"), "{past_the_end}");
    memory.free(first).unwrap();
    assert!(memory.read(first, &mut bytes).unwrap_err().to_string().contains("`first`, which was freed"));
    assert!(matches!(memory.free(first), Err(Error::InvalidFree { .. })));
    assert!(matches!(memory.allocate(u64::MAX, "all"), Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_module_states_its_parameters_and_variables() {
    let mut device = Device::new(Arch::Sm90a);
    let module = device.load("racy.ptx", RACY).unwrap();
    let kernel = module.kernel("racy").unwrap();
    let parameters: Vec<_> = kernel.parameters().iter().map(|p| (&*p.name, p.offset, p.bytes)).collect();
    assert_eq!(parameters, [("count", 0, 4), ("out", 8, 8)]);
    let mut table = [9; 16];
    device.memory.read(module.variable("table").unwrap().address, &mut table).unwrap();
    assert_eq!(table.iter().step_by(4).collect::<Vec<_>>(), [&1, &0, &3, &4]);
}

#[test]
fn launches_that_the_driver_would_refuse_are_refused() {
    let mut device = Device::new(Arch::Sm80);
    let kernel = device.load("racy.ptx", RACY).unwrap().kernel("racy").unwrap();
    let valid = Launch::new([1; 3], [1; 3], vec![0; 16]);
    for launch in [
        Launch { grid: [0, 1, 1], ..valid.clone() },
        Launch { block: [65, 1, 1], ..valid.clone() },
        Launch { grid: [2, 1, 1], cluster: Some([2, 1, 1]), ..valid.clone() },
        Launch { shared_bytes: 200_000, ..valid.clone() },
        Launch { parameters: vec![0; 4], ..valid.clone() },
    ] {
        assert!(matches!(device.launch(&kernel, &launch), Err(Error::InvalidLaunch { .. })), "{launch:?}");
    }
    assert!(device.launch(&kernel, &valid).is_ok());
}

#[test]
fn a_tensor_map_survives_its_encoding_unless_the_driver_would_refuse_it() {
    let map = TensorMap {
        element: Element::Tf32,
        address: 0x1234_5678_9ab0,
        sizes: vec![1 << 32, 3, 5],
        strides: vec![0xab_cdef_0120, 16],
        box_sizes: vec![16, 256, 7],
        element_strides: vec![1, 8, 2],
        swizzle: Swizzle::Bytes64,
        l2_promotion: 2,
        fill_nan: true,
    };
    assert_eq!(TensorMap::decode(&map.encode().unwrap()), Some(map.clone()));
    for invalid in [
        TensorMap { address: 8, ..map.clone() },
        TensorMap { strides: vec![24, 16], ..map.clone() },
        TensorMap { swizzle: Swizzle::Bytes32, ..map.clone() },
        TensorMap { element: Element::U32, ..map.clone() },
        TensorMap { sizes: vec![], ..map },
    ] {
        assert!(matches!(invalid.encode(), Err(Error::InvalidTensorMap(_))), "{invalid:?}");
    }
}

#[test]
fn a_refusal_names_the_kernel_as_its_source_does() {
    let error = Error::InvalidLaunch { kernel: "_Z4racyPf".into(), reason: "why".into() };
    assert_eq!(error.to_string(), "cannot launch `racy`: why");
}

#[test]
fn an_unwritten_value_is_traced_to_its_read_after_more_such_reads_than_can_be_told_apart() {
    const HARMLESS: usize = 300;
    let reads: String = (1..=HARMLESS).map(|line| format!(".loc 1 {line} 1\nld.shared.u32 %r, [spare];\n")).collect();
    let ptx = format!(
        r#".version 8.0 .target sm_80 .address_size 64 .file 1 "missing.cu"
        .entry many(.param .u64 out) {{
            .shared .u32 spare, culprit; .reg .b32 %r; .reg .b64 %out;
            {reads} .loc 1 999 1
            ld.shared.u32 %r, [culprit];
            add.u32 %r, %r, 1; ld.param.u64 %out, [out]; st.global.u32 [%out], %r;
        }}"#
    );
    let mut device = Device::new(Arch::Sm80);
    let kernel = device.load("many.ptx", &ptx).unwrap().kernel("many").unwrap();
    let out = device.memory.allocate(4, "out").unwrap();
    let report = device.launch(&kernel, &Launch::new([1; 3], [1; 3], out.to_le_bytes().into())).unwrap();
    let [finding] = &report.findings[..] else { panic!("{:?}", report.findings) };
    let read = &finding.sites[1];
    assert!(read.ptx.text.contains("[culprit]") && read.label.contains("`culprit`"), "{read:?}");
    assert!(read.label.contains("the latest of many"), "{read:?}");
}

#[test]
fn a_race_names_both_accesses() {
    let mut device = Device::new(Arch::Sm80);
    let kernel = device.load("racy.ptx", RACY).unwrap().kernel("racy").unwrap();
    let out = device.memory.allocate(4, "out").unwrap();
    let parameters = kernel.pack(&[&[0; 4][..], &out.to_le_bytes()]).unwrap();
    let report = device.launch(&kernel, &Launch::new([1; 3], [64, 1, 1], parameters)).unwrap();
    insta::assert_snapshot!(report.findings[0].render(false));
}
