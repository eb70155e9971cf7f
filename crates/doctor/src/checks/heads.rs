//! Whether each head of each sequence is computed from its own q, k and v.

use itertools::{Itertools, iproduct};

use super::coverage;
use super::explanation;
use crate::Kind;
use crate::exam::{Exam, Seen, Step};
use crate::expected::worst_share;
use crate::words::list;

/// Sequences, heads and KV heads. A group's size is unlike the number of groups, so that no wrong formula is right.
const STACKS: [[usize; 3]; 10] =
    [[1, 4, 4], [3, 1, 1], [2, 3, 3], [1, 17, 17], [9, 2, 2], [1, 6, 2], [1, 6, 3], [2, 8, 2], [2, 4, 1], [1, 10, 2]];

/// A sequence and one of its heads.
type Place = (usize, usize);

pub(super) fn pairing(exam: &mut Exam<'_>) -> Step {
    for (stack, q_len) in iproduct!(STACKS, [16, 1]) {
        let shape = exam.fit(exam.sized(q_len, 64).stacked(stack));
        let probe = exam.ordinary(shape);
        let Some(seen) = exam.glance(probe).filter(|seen| !seen.is_right()) else { continue };
        if coverage::check(exam, shape) {
            continue;
        }
        let Some(seen) = exam.observe(seen.call).filter(|seen| !seen.is_right()) else { continue };
        let (alone, without_gqa) =
            (exam.ordinary(shape.stacked([1, 1, 1])), exam.ordinary(shape.stacked([stack[0], stack[1], stack[1]])));
        if !exam.passes(alone) {
            return Err(exam.hidden());
        }
        let is_of_gqa = shape.heads != shape.kv_heads && exam.passes(without_gqa);
        report(exam, &seen, is_of_gqa);
        exam.known.no_gqa = true;
        exam.known.one_head_only = !is_of_gqa;
        break;
    }
    Ok(())
}

fn report(exam: &mut Exam<'_>, seen: &Seen, is_of_gqa: bool) {
    let shape = seen.call.shape();
    let own =
        |(batch, head): Place| [(batch, head), (batch, head / shape.group_size()), (batch, head / shape.group_size())];
    let sources = shape
        .all_heads()
        .map(|place| Some((place, sources(exam, seen, place, own(place))?)))
        .collect::<Option<Vec<_>>>();
    let moved =
        |input: usize| sources.iter().flatten().filter(move |(place, sources)| sources[input] != own(*place)[input]);
    let name = |(batch, head): Place| if shape.batch > 1 { format!("{batch}:{head}") } else { head.to_string() };
    let table = |input: usize| {
        let (places, from): (Vec<_>, Vec<_>) =
            moved(input).take(8).map(|(place, from)| (name(*place), name(from[input]))).unzip();
        (format!("{}heads {}", if shape.batch > 1 { "(sequence:head) " } else { "" }, list(places)), list(from))
    };

    if moved(0).next().is_some() {
        let (places, from) = table(0);
        let also_fits = [Kind::StridesIgnored].into_iter().chain(is_of_gqa.then_some(Kind::GqaHeadMap)).collect_vec();
        exam.find(Kind::OutputPermuted, &also_fits, format!("For {shape}, {places} hold the results of {from}."), seen);
    } else if let Some(input) = (1..3).find(|&input| moved(input).next().is_some()) {
        let (places, from) = table(input);
        let both = sources.iter().flatten().all(|(_, [_, k, v])| k == v);
        let what = if both { "K and V" } else { ["", "K", "V"][input] };
        let is_modulo =
            sources.iter().flatten().all(|((batch, head), from)| from[input] == (*batch, head % shape.kv_heads));
        let rule = if is_modulo { ": that is h % kv_heads, where h / group_size is due" } else { "" };
        let evidence = format!("For {shape}, {places} read the {what} of {from}{rule}.");
        let is_of_batch = moved(input).any(|((batch, _), from)| from[input].0 != *batch);
        match is_of_gqa {
            _ if is_of_batch => {
                let also_fits = if is_of_gqa { [Kind::GqaHeadMap] } else { [Kind::StridesIgnored] };
                exam.find(Kind::BatchMisread, &also_fits, evidence, seen);
            }
            true => exam.find(Kind::GqaHeadMap, &[], evidence, seen),
            false if exam.patient.is_always_paged() => {
                exam.find(Kind::PageTableWrong, &[Kind::StridesIgnored], evidence, seen)
            }
            false => exam.find(Kind::StridesIgnored, &[Kind::GqaHeadMap], evidence, seen),
        }
    } else if is_of_gqa && seen.is_far_off() {
        let evidence = format!("{} With a KV head for each query head it is right.", seen.describe());
        match explanation::cause(exam, seen) {
            Some(cause) => cause.report(exam, seen),
            None => exam.find(Kind::GqaHeadMap, &[Kind::StridesIgnored], evidence, seen),
        }
    } else {
        explanation::explain(exam, seen);
    }
}

/// The q, k and v that give what the kernel stored at `place`, if any do. Its `own` are tried first.
fn sources(exam: &Exam<'_>, seen: &Seen, place: Place, own: [Place; 3]) -> Option<[Place; 3]> {
    let (call, shape) = (exam.known.as_understood(&seen.call), seen.call.shape());
    let queries = (0..shape.q_len.min(4)).collect_vec();
    let given = seen.output.out.matrix(place.0, place.1, &queries);
    let kv_places = iproduct!(0..shape.batch, 0..shape.kv_heads).collect_vec();
    let caches = kv_places.iter().map(|&(batch, head)| call.keys_and_values(batch, head)).collect_vec();
    let cache = |(batch, head): Place, input: usize| caches[batch * shape.kv_heads + head][input].clone();

    let with_own_query = iproduct!(&kv_places, &kv_places).map(|(&k, &v)| [place, k, v]);
    let with_other_query = iproduct!(shape.all_heads(), &kv_places).map(|(q, &kv)| [q, kv, kv]);
    let mut head = call.head(place, &queries);
    [own].into_iter().chain(with_own_query).chain(with_other_query).find(|&[q, k, v]| {
        (head.q, head.k, head.v) = (call.q.matrix(q.0, q.1, &queries), cache(k, 0), cache(v, 1));
        worst_share(&head, &given) <= 2.0
    })
}
