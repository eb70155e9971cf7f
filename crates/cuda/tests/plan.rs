//! What a call is turned into, seen with no GPU.

use std::collections::HashSet;

use heedful_core::{
    Attention, Backward, DType, DeviceView, ErrorKind, Extras, Gradients, Indexer, IndexerOptions, Layout, MaskMod,
    Options, Output, Result, ScoreMod,
};
use heedful_cuda::{BackwardKernel, Card, Family, ForwardKernel, Order, Plan, Share, Step, Variant};

const WORKSPACE: u64 = 1 << 60;

fn card(name: &str, compute_capability: (u32, u32), family: Family) -> Card {
    Card {
        ordinal: 0,
        emulates: None,
        name: name.into(),
        compute_capability,
        family,
        multiprocessors: 132,
        share: None,
        memory_bytes: 80 << 30,
    }
}

fn dense(shape: [usize; 4]) -> Layout {
    Layout::contiguous(DType::BF16, shape).unwrap()
}

/// Plans q, k and v, each `shift` bytes past an aligned address, into a dense output.
fn plan(inputs: [Layout; 3], shift: u64, options: Options) -> Result<Plan> {
    plan_on(&card("H100", (9, 0), Family::Hopper), inputs, shift, options)
}

fn plan_on(card: &Card, inputs: [Layout; 3], shift: u64, options: Options) -> Result<Plan> {
    let [q, k, v] = [0, 1, 2].map(|n| DeviceView::new(((n as u64 + 1) << 50) + shift, inputs[n]).unwrap());
    let attention = Attention::new(q, k, v, options)?;
    let out = DeviceView::new(4 << 50, Layout::contiguous(inputs[0].dtype(), attention.problem().out_shape())?)?;
    Plan::new(card, &attention, out, Some(5 << 50))
}

fn outline(plan: Result<Plan>) -> Vec<&'static str> {
    let name = |step: &Step| match step {
        Step::Fill { .. } => "fill",
        Step::Launch { variant: Variant::Copy, .. } => "copy",
        Step::Launch { variant: Variant::Forward(_), .. } => "attend",
        Step::Launch { variant: Variant::Combine(_), .. } => "combine",
        Step::Launch { .. } => "other",
    };
    plan.unwrap().steps(WORKSPACE).iter().map(name).collect()
}

#[test]
fn common_layouts_are_read_where_they_lie() {
    let shape = [2, 300, 4, 72];
    let bhld = dense([2, 4, 300, 72]).transposed();
    let slice_of_qkv = Layout::strided(DType::BF16, shape, [300 * 864, 864, 72, 1]).unwrap();
    let broadcast = Layout::strided(DType::BF16, shape, [0, 72, 0, 1]).unwrap();
    for inputs in [[dense(shape); 3], [bhld; 3], [slice_of_qkv; 3], [dense(shape), broadcast, broadcast]] {
        assert_eq!(plan(inputs, 16, Options::new()).unwrap().workspace_bytes(), 0);
        assert_eq!(outline(plan(inputs, 16, Options::new())), ["attend"]);
    }
}

#[test]
fn only_what_the_copy_engine_cannot_reach_is_copied() {
    let (aligned, odd) = (dense([1, 100, 2, 64]), dense([1, 100, 2, 63]));
    assert_eq!(outline(plan([aligned; 3], 2, Options::new())), ["copy", "copy", "copy", "attend"]);
    assert_eq!(outline(plan([odd, odd, aligned], 0, Options::new())), ["copy", "copy", "attend"]);
    assert_eq!(outline(plan([aligned, aligned, odd], 0, Options::new())), ["copy", "attend", "copy"]);
}

#[test]
fn a_causal_call_of_128k_tokens_needs_only_a_counter() {
    let (q, kv) = (dense([1, 1 << 17, 32, 128]), dense([1, 1 << 17, 8, 128]));
    let plan = plan([q, kv, kv], 0, Options::new().causal(true));
    assert!(plan.as_ref().unwrap().workspace_bytes() < 256);
    assert_eq!(outline(plan), ["fill", "attend"]);
}

#[test]
fn even_tiles_are_drawn_from_a_counter_unless_the_call_is_short() {
    let steps = |length| outline(plan([dense([2, length, 16, 128]); 3], 0, Options::new()));
    assert_eq!(steps(8192), ["fill", "attend"]);
    assert_eq!(steps(512), ["attend"]);
}

#[test]
fn a_chosen_kernel_may_differ_from_the_problems_own_only_in_its_tiling() {
    let (h100, a100) = (card("H100", (9, 0), Family::Hopper), card("A100", (8, 0), Family::Ampere));
    let at = |nth: u64, length, width| DeviceView::new(nth << 50, dense([1, length, 2, width])).unwrap();
    let call = |q_len, width, options| {
        Attention::new(at(1, q_len, width), at(2, 300, width), at(3, 300, width), options).unwrap()
    };
    let (plain, capped) = (call(300, 64, Options::new()), call(300, 64, Options::new().softcap(30.0)));
    let (wide, decode) = (call(300, 128, Options::new()), call(1, 64, Options::new()));
    let own = |call: &Attention<_>| ForwardKernel::for_problem(&h100, call.problem()).unwrap();
    let order = own(&plain).order(&h100, plain.problem());
    let forward = |card, call: &Attention<_>, kernel, order| {
        let [_, q_len, _, width] = call.problem().out_shape();
        Plan::tuned(card, call, at(4, q_len, width), None, kernel, order).map(drop).map_err(|error| error.kind())
    };

    let ForwardKernel::Hopper(mut retiled) = own(&plain) else { panic!("an H100 runs Hopper's") };
    retiled.tiling.stages = 2;
    assert_eq!(forward(&h100, &plain, ForwardKernel::Hopper(retiled), order), Ok(()));
    for (card, call, meant_for) in [
        (&h100, &plain, &capped),
        (&h100, &capped, &plain),
        (&h100, &wide, &plain),
        (&h100, &plain, &decode),
        (&a100, &plain, &plain),
    ] {
        assert_eq!(forward(card, call, own(meant_for), order), Err(ErrorKind::Unsupported));
    }
    for (call, splits, cluster) in [(&plain, 2, 1), (&plain, 0, 1), (&decode, 1, 0), (&decode, 1, 9)] {
        assert_eq!(forward(&h100, call, own(call), Order { splits, cluster, ..order }), Err(ErrorKind::InvalidInput));
    }

    let output = Output { out: at(4, 300, 64), lse: DeviceView::vector(5 << 50, DType::F32, 600).unwrap() };
    let backward = Backward::new(plain, output, at(6, 300, 64), None).unwrap();
    let gradients = Gradients::new(at(7, 300, 64), at(8, 300, 64), at(9, 300, 64));
    let is_taken = |meant_for: Attention<_>| {
        let kernel = BackwardKernel::for_problem(&h100, meant_for.problem()).unwrap();
        Plan::tuned_backward(&h100, &backward, &gradients, kernel).is_ok()
    };
    assert_eq!([plain, capped, wide].map(is_taken), [true, false, false]);
}

#[test]
fn nothing_of_length_zero_is_bound_or_launched() {
    let (some, none) = (dense([1, 8, 2, 64]), dense([1, 0, 2, 64]));
    assert!(outline(plan([none, some, some], 0, Options::new())).is_empty());
    assert_eq!(outline(plan([some, none, none], 0, Options::new())), ["fill", "fill"]);
}

#[test]
fn lengths_and_masks_choose_only_between_four_heights_of_tile() {
    let kernel = |length, options| plan([dense([1, length, 2, 64]); 3], 0, options).unwrap().kernels().next();
    assert_eq!(kernel(65, Options::new()), kernel(50_000, Options::new().causal(true).window(127, None)));
    assert_eq!(kernel(17, Options::new()), kernel(32, Options::new().causal(true)));
    assert_eq!(kernel(33, Options::new()), kernel(64, Options::new().causal(true)));
    assert_eq!(kernel(1, Options::new()), kernel(16, Options::new().causal(true)));
}

#[test]
fn one_long_decode_is_shared_by_clusters_unless_it_must_be_deterministic() {
    let (q, kv) = (dense([1, 1, 32, 128]), dense([1, 1 << 15, 8, 128]));
    let steps = |options| plan([q, kv, kv], 0, options).unwrap().steps(WORKSPACE).into_owned();
    assert!(matches!(steps(Options::new())[..], [Step::Launch { ctas: 64, cluster: 8, .. }]));
    assert!(matches!(steps(Options::new().deterministic(true))[..], [Step::Launch { ctas: 8, cluster: 1, .. }]));
}

#[test]
fn wide_heads_take_pairs_of_ctas_where_the_context_has_clusters() {
    let launch = |multiprocessors, largest_cluster| {
        let share = Some(Share { chip_multiprocessors: 132, largest_cluster });
        let card = Card { multiprocessors, share, ..card("H100", (9, 0), Family::Hopper) };
        let plan = plan_on(&card, [dense([1, 8192, 2, 512]); 3], 0, Options::new()).unwrap();
        let Some(&Step::Launch { variant, ctas, cluster, .. }) = plan.steps(WORKSPACE).last() else { panic!() };
        (variant.family(), ctas, cluster)
    };
    assert_eq!(launch(132, 8), (Family::Hopper, 132, 2));
    assert_eq!(launch(15, 2), (Family::Hopper, 14, 2));
    assert!(matches!(launch(8, 1), (Family::Ampere, _, 1)));
}

#[test]
fn keys_are_multicast_only_where_taller_tiles_add_next_to_no_work() {
    let multicasts = |length, kv_heads, causal| {
        let [q, kv] = [32, kv_heads].map(|heads| dense([1, length, heads, 128]));
        let plan = plan([q, kv, kv], 0, Options::new().causal(causal)).unwrap();
        matches!(plan.steps(WORKSPACE).last(), Some(Step::Launch { ctas: 132, cluster: 2, .. }))
    };
    assert!(multicasts(8192, 32, false) && multicasts(8192, 8, true));
    assert!(!multicasts(8192, 32, true) && !multicasts(2048, 32, false) && !multicasts(4096 + 128, 32, false));
}

#[test]
fn keys_that_no_cluster_can_share_are_split_over_the_chip() {
    for (q, kv) in [([1, 1, 8, 128], [1, 1 << 17, 1, 128]), ([1, 16, 32, 128], [1, 1 << 15, 8, 128])] {
        let split = plan([dense(q), dense(kv), dense(kv)], 0, Options::new());
        assert!(matches!(split.as_ref().unwrap().steps(WORKSPACE)[0], Step::Launch { ctas: 64..=132, .. }));
        assert_eq!(outline(split), ["attend", "combine"]);
    }
}

#[test]
fn what_has_no_kernel_is_refused_by_name() {
    let error = plan([dense([1, 8, 2, 520]); 3], 0, Options::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("not 520"), "{error}");
    assert_eq!(
        card("Tesla T4", (7, 5), Family::Ampere).check_usable().unwrap_err().to_string(),
        "cuda:0 is not available: Tesla T4 is sm_75, and the kernels need Ampere (sm_80) or later"
    );
    assert_eq!(
        card("NVIDIA A100", (8, 0), Family::Hopper).check_usable().unwrap_err().to_string(),
        "cuda:0 is not available: NVIDIA A100 is sm_80, and HEEDFUL_KERNELS asks for the hopper kernels"
    );
}

fn backward_plan([batch, length, heads, kv_heads]: [usize; 4], options: Options) -> Plan {
    let at = |nth: u64, heads| DeviceView::new(nth << 50, dense([batch, length, heads, 128])).unwrap();
    let lse = Layout::contiguous(DType::F32, [1, 1, 1, batch * heads * length]).unwrap();
    let output = Output { out: at(4, heads), lse: DeviceView::new(5 << 50, lse).unwrap() };
    let attention = Attention::new(at(1, heads), at(2, kv_heads), at(3, kv_heads), options).unwrap();
    let backward = Backward::new(attention, output, at(6, heads), None).unwrap();
    let gradients = Gradients::new(at(7, heads), at(8, kv_heads), at(9, kv_heads));
    Plan::backward(&card("H100", (9, 0), Family::Hopper), &backward, &gradients).unwrap()
}

#[test]
fn persistent_kernels_leave_the_margin_in_both_passes() {
    let ctas = |plan: Plan, name: &str| {
        plan.steps(WORKSPACE).iter().find_map(|step| match step {
            Step::Launch { variant, ctas, .. } if variant.to_string().starts_with(name) => Some(*ctas),
            _ => None,
        })
    };
    for (sm_margin, left) in [(0, 132), (8, 124), (usize::MAX, 1)] {
        let options = Options::new().causal(true).sm_margin(sm_margin);
        assert_eq!(ctas(plan([dense([2, 4096, 16, 128]); 3], 0, options).unwrap(), "hopper_forward"), Some(left));
        assert_eq!(ctas(backward_plan([2, 4096, 16, 16], options), "hopper_backward"), Some(left));
    }
}

#[test]
fn a_plan_given_another_seed_is_the_plan_for_that_seed() {
    let cards = [((8, 0), Family::Ampere), ((9, 0), Family::Hopper), ((10, 0), Family::Blackwell)];
    let calls = [(DType::BF16, 300, 64), (DType::F32, 300, 64), (DType::F16, 1, 128), (DType::BF16, 300, 512)];
    for ((capability, family), (dtype, q_len, width)) in cards.into_iter().flat_map(|it| calls.map(|call| (it, call))) {
        let card = card("GPU", capability, family);
        let at = |nth: u64, length| {
            DeviceView::new(nth << 50, Layout::contiguous(dtype, [2, length, 4, width]).unwrap()).unwrap()
        };
        let passes = |options| {
            let attention = Attention::new(at(1, q_len), at(2, 4000), at(3, 4000), options).unwrap();
            let lse = DeviceView::vector(5 << 50, DType::F32, attention.problem().rows()).unwrap();
            let backward = Backward::new(attention, Output { out: at(4, q_len), lse }, at(6, q_len), None).unwrap();
            let gradients = Gradients::new(at(7, q_len), at(8, 4000), at(9, 4000));
            [Plan::new(&card, &attention, at(4, q_len), Some(5 << 50)), Plan::backward(&card, &backward, &gradients)]
        };
        for dropout in [0.0, 0.1] {
            let [first, second] = [1, u64::MAX].map(|seed| passes(Options::new().dropout(dropout, seed)));
            for (first, second) in first.into_iter().zip(second) {
                let (first, second) = (first.unwrap(), second.unwrap());
                assert_eq!(first.steps(WORKSPACE) == second.steps(WORKSPACE), dropout == 0.0);
                assert_eq!(first.with_seed(u64::MAX).steps(WORKSPACE), second.steps(WORKSPACE));
            }
        }
    }
}

#[test]
fn a_group_is_cut_only_where_its_keys_cannot_fill_the_chip() {
    let is_cut = |sizes @ [batch, length, heads, kv_heads]: [usize; 4], options| {
        let plan = backward_plan(sizes, options);
        // The sums of dq are always there, and those of dk and dv only for parts.
        plan.workspace_bytes() > batch * length * (heads + 2 * kv_heads) * 128 * size_of::<f32>()
    };
    let causal = Options::new().causal(true);
    assert!(is_cut([1, 2048, 32, 8], causal) && is_cut([1, 8192, 8, 1], Options::new()));
    assert!(!is_cut([2, 8192, 32, 8], causal) && !is_cut([1, 2048, 32, 8], Options::new()));
    assert!(!is_cut([1, 2048, 8, 8], causal) && !is_cut([1, 2048, 32, 8], causal.deterministic(true)));
}

#[test]
fn hopper_runs_f32_on_the_kernels_of_ampere() {
    let single = Layout::contiguous(DType::F32, [1, 8, 2, 64]).unwrap();
    let kernel = plan([single; 3], 0, Options::new()).unwrap().kernels().next();
    assert!(matches!(kernel, Some(Variant::Forward(ForwardKernel::Ampere(_)))), "{kernel:?}");
}

#[test]
fn no_card_gets_the_kernels_of_blackwell_unasked() {
    let chosen = [(8, 9), (9, 0), (10, 0), (10, 3), (12, 0)].map(|chip| Family::chosen(chip).unwrap());
    let unasked = [Family::Ampere, Family::Hopper, Family::Ampere, Family::Ampere, Family::Ampere];
    assert_eq!(chosen, Family::asked_for().unwrap().map_or(unasked, |asked| [asked; 5]));
    assert!(card("NVIDIA B300", (10, 3), Family::Blackwell).check_usable().is_err());
}

#[test]
fn blackwell_leaves_to_ampere_what_it_has_no_kernel_for() {
    let family = |q: Layout, kv: Layout, options| {
        let plan = plan_on(&card("B200", (10, 0), Family::Blackwell), [q, kv, kv], 0, options).unwrap();
        plan.kernels().next().unwrap().family()
    };
    let (heads, plain) = (|count, width| dense([4, 4096, count, width]), Options::new());
    for (width, options) in [(64, plain), (72, plain.scale(-1.0)), (128, plain.causal(true).window(127, None))] {
        assert_eq!(family(heads(32, width), heads(8, width), options), Family::Blackwell);
    }
    let single = Layout::contiguous(DType::F32, [4, 4096, 8, 64]).unwrap();
    assert_eq!(family(single, single, plain), Family::Ampere);
    assert_eq!(family(heads(8, 136), heads(8, 136), plain), Family::Ampere);
    assert_eq!(family(heads(8, 64), heads(8, 64), plain.softcap(30.0)), Family::Ampere);
    assert_eq!(family(dense([4, 1, 32, 128]), heads(8, 128), plain), Family::Ampere);
}

#[test]
fn every_instruction_is_attributed_to_a_line_of_ours() {
    for family in Family::ALL {
        let text = Variant::Forward(ForwardKernel::new(family, DType::BF16, 128).unwrap()).module().text;
        let foreign: Vec<_> =
            text.lines().filter(|line| line.starts_with(".file") && !line.contains("crates/")).collect();
        assert!(foreign.is_empty(), "a builder method was passed as a function, not called in a closure: {foreign:?}");
    }
}

#[test]
fn a_kernel_takes_nothing_for_an_option_that_it_does_not_use() {
    let parameters = |options| {
        let text = plan([dense([1, 300, 2, 64]); 3], 0, options).unwrap().kernels().next().unwrap().module().text;
        ["score_", "dropout_", "ragged_", "pages_"].map(|option| text.contains(&format!(" {option}")))
    };
    assert_eq!(parameters(Options::new().causal(true)), [false; 4]);
    assert_eq!(parameters(Options::new().softcap(30.0)), [true, false, false, false]);
    assert_eq!(parameters(Options::new().dropout(0.1, 1)), [false, true, false, false]);
}

/// How many forward kernels all lengths take between them, with 32 heads on `kv_heads`.
fn kernels_for_any_length(kv_heads: usize, head_dim: usize, options: Options, has_bias: bool) -> usize {
    const LENGTHS: [usize; 14] = [1, 2, 4, 5, 16, 17, 64, 65, 128, 1000, 1025, 4096, 32_768, 100_001];
    let (card, view) = (card("H100", (9, 0), Family::Hopper), |shape| DeviceView::new(1 << 50, dense(shape)).unwrap());
    let kernel = |(q_len, kv_len)| {
        let (q, k) = (view([1, q_len, 32, head_dim]), view([1, kv_len, kv_heads, head_dim]));
        let extras = if has_bias { Extras::new().bias(view([1, 1, q_len, kv_len])) } else { Extras::new() };
        ForwardKernel::for_call(&card, &Attention::with_extras(q, k, k, options, extras).unwrap()).unwrap()
    };
    LENGTHS.into_iter().flat_map(|q| LENGTHS.map(|kv| (q, kv))).map(kernel).collect::<HashSet<_>>().len()
}

#[test]
fn lengths_choose_among_a_few_kernels() {
    let scored = Options::new().score_mod(ScoreMod::new(|_, score, at| score + (at.key - at.query).to_f32()).unwrap());
    let stripes = MaskMod::new(|_, at| (at.query - at.key).modulo(9).lt(4)).unwrap();
    let counts = [
        kernels_for_any_length(8, 128, Options::new(), false),
        kernels_for_any_length(32, 128, scored, false),
        kernels_for_any_length(8, 128, scored, false),
        kernels_for_any_length(8, 128, Options::new().mask_mod(stripes), false),
        kernels_for_any_length(8, 128, scored.mask_mod(stripes), false),
        kernels_for_any_length(8, 128, Options::new(), true),
        kernels_for_any_length(8, 256, Options::new(), true),
    ];
    assert_eq!(counts, [5, 4, 6, 5, 7, 3, 2]);
}

#[test]
fn an_indexers_workspace_does_not_grow_with_queries_times_keys() {
    let at = |nth: u64, dtype, shape| DeviceView::new(nth << 50, Layout::contiguous(dtype, shape).unwrap()).unwrap();
    for length in [8 << 10, 128 << 10, 1 << 20] {
        let [q, k] = [64, 1].map(|heads| at(heads as u64, DType::E4M3, [1, length, heads, 128]));
        let indexer = Indexer::new(q, k, at(2, DType::F32, [1, 1, length, 64]), IndexerOptions::top(2048)).unwrap();
        let plan = Plan::indexer(&card("H100", (9, 0), Family::Hopper), &indexer, at(3, DType::I32, indexer.shape()));
        assert!(plan.unwrap().workspace_bytes() < 65 << 20);
    }
}
