//! Every shader that Metal can be given is valid, translates to its language, and fits what its tiling claims.

use std::collections::BTreeMap;

use heedful_core::expr::{Interned, Scores, ScoresKey};
use heedful_core::{Float, MaskMod, ScoreMod};
use heedful_wgpu::{Fp8Inputs, Kernel, Profile, Variant};
use libtest_mimic::{Failed, Trial};
use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ResourceBinding};

/// What macOS 11 has, the first on Apple silicon.
const LANGUAGE: (u8, u8) = (2, 3);
/// Metal has 31 slots for buffers, of which wgpu takes two.
const MOST_BUFFERS: usize = 29;

pub(crate) fn trials() -> Vec<Trial> {
    // A caller's device may have wgpu's default limits and no subgroups. An AMD GPU in a Mac has more memory.
    let others = [(16 << 10, 1), (32 << 10, 1), (64 << 10, 1), (16 << 10, 64), (64 << 10, 64)];
    let others = others.map(|(workgroup_bytes, subgroup_size)| Profile {
        workgroup_bytes,
        subgroup_size,
        matrices: None,
        ..Profile::APPLE
    });
    let mut trials = BTreeMap::new();
    let usual = [Variant::default(), Variant { is_general: false, ..Variant::general() }];
    let functions =
        Variant { has_extras: true, scores: Some(every_operation(true)), has_blocks: true, ..Variant::default() };
    let listed = Variant { has_extras: true, has_lists: true, ..Variant::default() };
    let rare = [Variant { has_extras: true, ..Variant::default() }, Variant::general(), functions, listed];
    // What those add does not depend on the dtype or the tile.
    let is_sampled = |kernel: &Kernel| matches!(kernel, Kernel::Attention(it) if (it.dtype == Float::F16 || matches!(it.fp8, Fp8Inputs::All | Fp8Inputs::Records)) && it.slice == 64);
    // On matrices, Q and O are held apart, so their widths need not be tried in every pair.
    let is_lopsided = |kernel: &Kernel| matches!(kernel, Kernel::Attention(it) if it.matrices.is_some_and(|(_, depth)| depth != it.slice));
    for (nth, profile) in [Profile::APPLE].into_iter().chain(others).enumerate() {
        let rare = profile.kernels(if nth == 0 { &rare } else { &[] }).into_iter().filter(is_sampled);
        let kernels = profile.kernels(&usual).into_iter().chain(rare).filter(|kernel| !is_lopsided(kernel));
        for kernel in kernels.chain([Kernel::BlockMask(every_operation(false))]) {
            let name = format!("metal::{kernel}");
            trials.entry(name.clone()).or_insert_with(|| Trial::test(name, move || translates(kernel, &profile)));
        }
    }
    let receipt = || translate(include_str!("../../src/shaders/receipt.wgsl"), Capabilities::empty(), 1).map(drop);
    trials.into_values().chain([Trial::test("metal::receipt", receipt)]).collect()
}

/// A `mask_mod` with every operation on integers, and perhaps every option and a `score_mod` with those on floats.
fn every_operation(has_scores: bool) -> Interned<Scores> {
    let mask_mod = MaskMod::new(|f, at| {
        let (a, b) = (f.load::<i32>(0, &[at.batch, at.query]) + f.argument(3), at.key * at.head - i32::MIN);
        let integer = ((a.floor_div(b) << a.modulo(b)) & (-a >> b.abs()) | a.min(b)) ^ a.max(b);
        let float = (a.to_f32() / b.to_f32().sqrt()).floor().round_ties_even();
        let bools = [integer.lt(a), integer.le(b), float.to_i32().eq(a), float.ne(f32::NAN), !f.load::<bool>(1, &[b])];
        bools.into_iter().fold(f.argument(true), |all, one| (all ^ one) & all.select(one, true) | one)
    });
    let score_mod = ScoreMod::new(|f, score, at| {
        let x = f.load::<f32>(0, &[at.head, at.key]) * f.load::<f32>(1, &[]) - score;
        let y = (x.exp2() + x.log2()).min(x.sqrt() / x.tanh()).max(x.sin() * -x.cos().abs());
        (x.lt(y) | x.le(0.5) | x.eq(f.argument(1.0))).select(y, f32::NEG_INFINITY)
    });
    let key = ScoresKey::of_mods(has_scores.then(|| score_mod.unwrap()), Some(mask_mod.unwrap()));
    ScoresKey { softcap: has_scores, alibi: has_scores, bias: has_scores, mask: has_scores, ..key }.scores().unwrap()
}

fn translates(kernel: Kernel, profile: &Profile) -> Result<(), Failed> {
    let shader = kernel.shader();
    let uses_subgroups = matches!(kernel, Kernel::Attention(tiling) if tiling.uses_subgroups);
    let mut capabilities = if uses_subgroups { Capabilities::SUBGROUP } else { Capabilities::empty() };
    if matches!(kernel, Kernel::Attention(tiling) if tiling.matrices.is_some()) {
        capabilities |= Capabilities::COOPERATIVE_MATRIX | Capabilities::SHADER_FLOAT16;
    }
    let module = translate(&shader.source, capabilities, 1 + shader.tensors.len())?;
    let claimed = if let Kernel::Attention(tiling) = kernel { tiling.workgroup_bytes() } else { 16 << 10 };
    assert!(workgroup_bytes(&module) <= claimed && claimed <= profile.workgroup_bytes);
    Ok(())
}

fn translate(source: &str, capabilities: Capabilities, buffers: usize) -> Result<Module, Failed> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let mut validator = Validator::new(ValidationFlags::all(), capabilities);
    let info = validator.validate(&module).map_err(|error| error.emit_to_string(source))?;

    assert!(buffers <= MOST_BUFFERS);
    let slot = |binding: u32| msl::BindTarget {
        buffer: Some(binding as u8),
        mutable: binding > 0 || buffers == 1,
        ..Default::default()
    };
    let resources = (0..buffers as u32).map(|binding| (ResourceBinding { group: 0, binding }, slot(binding))).collect();
    let resources = msl::EntryPointResources { resources, sizes_buffer: Some(buffers as u8), ..Default::default() };
    let options = msl::Options {
        lang_version: LANGUAGE,
        per_entry_point_map: [("main".into(), resources)].into(),
        fake_missing_bindings: false,
        ..Default::default()
    };
    let (_, translation) = msl::write_string(&module, &info, &options, &Default::default())?;
    assert!(matches!(translation.entry_point_names[..], [Ok(_)]), "{:?}", translation.entry_point_names);
    Ok(module)
}

fn workgroup_bytes(module: &Module) -> usize {
    let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
    shared
        .map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16) as usize)
        .sum()
}
