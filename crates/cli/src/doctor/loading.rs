//! From files to what the doctor diagnoses: a call, and whichever of its results were saved.

use heedful::Options;
use heedful_doctor::{AttentionCall, Contract, Finding, Kind, Order, Output, Product, Saved, Tensor};

use super::call::{call, dense, like_scores};
use super::reproducer::{ALSO_FITS_KEY, EVIDENCE_KEY, KIND_KEY, MEMORY_KEY};
use crate::array::Axes;
use crate::case::{self, Case, CaseFlags, Names, Unfit};
use crate::error::Error;
use crate::files::{Catalog, Listed};
use crate::memory::ensure_room;
use crate::role::Role;

/// The doctor holds several f32 copies of each tensor.
const COPIES: u128 = 6;

/// `contract` supplies the axis order and the anchor where neither flags nor files do. It also returns the names of
/// what the files hold beside the call, if there is anything.
pub(super) fn saved(
    catalog: &Catalog,
    flags: &CaseFlags,
    contract: Option<Contract>,
) -> Result<(Saved, Option<String>), Error> {
    let flags = &with_defaults(flags, contract);
    let names = &Names::new(catalog, flags);
    let name = catalog.files().map(|(path, _)| path.to_string_lossy()).collect::<Vec<_>>().join(", ");
    let roles = [Role::Q, Role::K, Role::V, Role::Out, Role::Scores, Role::Weights];
    let needed = roles
        .iter()
        .filter_map(|&role| names.result(role).ok().flatten())
        .map(|tensor| tensor.footprint(heedful::DType::F32));
    ensure_room(COPIES * needed.sum::<u128>())?;

    let has = |role| names.result(role).map(|found| found.is_some());
    let (has_q, has_k, has_v) = (has(Role::Q)?, has(Role::K)?, has(Role::V)?);
    if has_v && !(has_q && has_k) && has(Role::Out)? && (has_q || has(Role::Weights)?) {
        return Ok((second_product(name, names)?, None));
    }
    // With no V yet, the result is the scores.
    let is_first_product = has_q && has_k && !has_v && (has(Role::Scores)? || has(Role::Out)?);
    let flags = &if is_first_product { flags.with(Role::V, names.input(Role::K)?) } else { flags.clone() };
    let case = Case::find(catalog, flags)?;
    let (call, sequences) = call(&case)?;
    let problem = &case.reading.problem;
    let has_8_bit_weights = problem.dtype().fp8().is_some();
    let mut saved = Saved { sequences, has_8_bit_weights, ..Saved::new(name, call, None) };
    let [batch, q_len, heads, _] = problem.out_shape();
    let whole = |role, tensor: Listed<'_>| like_scores(role, tensor, [batch, heads, q_len, problem.kv_len()]);
    // A model's files have other tensors by these names. Only one that the user has named has to fit.
    let intermediate =
        |role| match names.result(role).and_then(|found| found.map(|found| whole(role, found)).transpose()) {
            Err(error) if names.assigned(role).is_none() && !matches!(error, Error::Read { .. }) => Ok(None),
            found => found,
        };
    (saved.scores, saved.weights) = (intermediate(Role::Scores)?, intermediate(Role::Weights)?);

    match (&case.stored, names.result(Role::Out)?) {
        (Some(Ok(stored)), _) if !is_first_product || whole(Role::Out, stored.out).is_err() => {
            let out = dense(stored.out, stored.axes)?;
            let gradients = gradients(names, stored.axes, &out, &mut saved)?;
            let lse = stored.load_lse()?.and_then(|lse| Tensor::new([batch, heads, q_len, 1], lse));
            saved.call.wants_lse = lse.is_some();
            saved.output = Some(Output { out, lse, gradients });
        }
        (Some(Err(unfit @ Unfit::Converted { .. })), _) => return Err(Error::Misfit(unfit.to_string())),
        (_, Some(out)) if saved.scores.is_none() => {
            let unfit = Error::ResultShape {
                name: out.name.into(),
                shape: out.floats()?.shape.clone(),
                due: case.out_shape()?,
            };
            saved.scores = Some(
                whole(Role::Out, out)
                    .map_err(|error| if matches!(error, Error::Read { .. }) { error } else { unfit })?,
            );
        }
        _ => {}
    }

    let metadata = |key: &str| catalog.files().rev().find_map(|(_, metadata)| metadata.get(key));
    saved.call.memory = metadata(MEMORY_KEY).and_then(|memory| serde_json::from_str(memory).ok()).unwrap_or_default();
    // A later file's result is not the one that was found wrong.
    saved.recorded =
        metadata(KIND_KEY).filter(|_| catalog.files().len() == 1).and_then(|kind| Kind::named(kind)).map(|kind| {
            let mut finding = Finding::new(kind, metadata(EVIDENCE_KEY).cloned().unwrap_or_default());
            finding.also_fits =
                metadata(ALSO_FITS_KEY).iter().flat_map(|kinds| kinds.split(',')).filter_map(Kind::named).collect();
            finding
        });
    let unused = case.unused();
    Ok((saved, (!unused.is_empty()).then(|| names.list(unused.into_iter()))))
}

/// dq, dk and dv. It gives `saved` its `dout`, and says there why gradients that the files have cannot be judged.
fn gradients(names: &Names<'_>, axes: Axes, out: &Tensor, saved: &mut Saved) -> Result<Option<[Tensor; 3]>, Error> {
    let (mut lacking, mut has_any) = (Vec::new(), false);
    let mut load = |role, like: &Tensor| -> Result<_, Error> {
        let found = names.result(role)?;
        has_any |= found.is_some() && role != Role::Dout;
        let fitting = found.map(|found| dense(found, axes)).transpose()?.filter(|it| it.shape() == like.shape());
        if fitting.is_none() {
            lacking.push(format!("{role} {}", if found.is_some() { "has the wrong shape" } else { "was not saved" }));
        }
        Ok(fitting)
    };
    let AttentionCall { q, k, v, .. } = &saved.call;
    let (dq, dk, dv) = (load(Role::Dq, q)?, load(Role::Dk, k)?, load(Role::Dv, v)?);
    saved.call.dout = load(Role::Dout, out)?;
    saved.unjudged_gradients = (has_any && !lacking.is_empty()).then(|| lacking.join(", "));
    Ok(dq.zip(dk).zip(dv).filter(|_| lacking.is_empty()).map(|((dq, dk), dv)| [dq, dk, dv]))
}

/// Without a kernel to run, there has to be something to judge. A reproducer of a crash has its record.
pub(super) fn with_a_result(saved: Saved, catalog: &Catalog, flags: &CaseFlags) -> Result<Saved, Error> {
    match saved.output.is_some() || saved.scores.is_some() || saved.weights.is_some() || saved.recorded.is_some() {
        true => Ok(saved),
        false => Names::new(catalog, flags).input(Role::Out).map(|_| saved),
    }
}

fn with_defaults(flags: &CaseFlags, contract: Option<Contract>) -> CaseFlags {
    let contract = contract.filter(|&contract| contract != Contract::Auto);
    flags.or(contract.map(Contract::order), contract.map(Contract::anchor))
}

/// Weights, or q in their place, times V: matrices, or stacks of them with the heads first.
fn second_product(name: String, names: &Names<'_>) -> Result<Saved, Error> {
    let (role, product) = match names.result(Role::Weights)? {
        Some(_) => (Role::Weights, Product::WeightsByValues),
        None => (Role::Q, Product::QueriesByValues),
    };
    let listed = [names.input(role)?, names.input(Role::V)?, names.input(Role::Out)?];
    let shapes = [&listed[0].floats()?.shape, &listed[1].floats()?.shape, &listed[2].floats()?.shape];
    let misfit = || Error::NoProduct { role, shapes: shapes.map(Clone::clone) };
    let axes = |shape: &[usize], order: Order| case::axes(shape, order, case::are_matrices(shapes.map(Vec::as_slice)));
    let left = dense(listed[0], axes(shapes[0], Order::Bhld).ok_or_else(misfit)?)?;
    let [batch, q_len, heads, kv_len] = left.shape();
    let fits = |order: &Order| {
        let [v, out] = [1, 2].map(|index| axes(shapes[index], *order).map(|axes: Axes| axes.shape(shapes[index])));
        v.zip(out).is_some_and(|(v, out)| {
            (v[0], v[1]) == (batch, kv_len)
                && v[2] > 0
                && heads.is_multiple_of(v[2])
                && v[3] > 0
                && out == [batch, q_len, heads, v[3]]
        })
    };
    let order = [Order::Bhld, Order::Blhd].into_iter().find(fits).ok_or_else(misfit)?;
    let [v, out] = [1, 2].map(|index| dense(listed[index], axes(shapes[index], order).ok_or_else(misfit)?));
    let (v, out) = (v?, out?);

    let is_square = product == Product::QueriesByValues && kv_len == v.shape()[3];
    let k = if is_square { v.clone() } else { Tensor::filled([batch, kv_len, v.shape()[2], kv_len], 0.0) };
    let weights = (product == Product::WeightsByValues).then(|| left.transposed());
    let call = AttentionCall::new(listed[1].floats()?.dtype.computed_as(), [left, k, v], Options::new());
    Ok(Saved {
        weights,
        product: Some(product),
        ..Saved::new(name, call, Some(Output { out, lse: None, gradients: None }))
    })
}
