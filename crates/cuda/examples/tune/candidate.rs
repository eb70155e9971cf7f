//! Reading what to try.

use std::collections::HashMap;

use heedful_core::{DType, Layout, Options, Problem};
use heedful_cuda::Card;
use heedful_cuda::hopper::{Forward, Order};

use crate::Result;

/// One workload, and the candidates that race on it.
pub(crate) struct Heat {
    pub name: String,
    pub problem: Problem,
    pub candidates: Vec<Candidate>,
}

#[derive(Clone)]
pub(crate) struct Candidate {
    pub label: String,
    pub kernel: Forward,
    pub order: Order,
}

pub(crate) fn h100() -> Card {
    let name = "H100".into();
    Card { ordinal: 0, emulates: None, name, compute_capability: (9, 0), multiprocessors: 132, memory_bytes: 80 << 30 }
}

pub(crate) fn heats(workloads: &str, requests: impl Iterator<Item = String>, card: &Card) -> Result<Vec<Heat>> {
    let mut heats: Vec<Heat> = Vec::new();
    for request in requests {
        let mut words = request.split_whitespace();
        for name in words.next().unwrap_or_default().split(',') {
            let problem = problem(workloads, name)?;
            let (kernel, order) = (Forward::for_problem(card, &problem)?, Order::for_problem(card, &problem));
            let best_known = Candidate { label: String::new(), kernel, order };
            let candidates =
                words.clone().try_fold(vec![best_known.clone()], |candidates, word| vary(&candidates, word))?;
            if !heats.iter().any(|heat| heat.name == name) {
                heats.push(Heat { name: name.into(), problem, candidates: vec![best_known] });
            }
            let field = &mut heats.iter_mut().find(|heat| heat.name == name).expect("it was just added").candidates;
            for candidate in candidates {
                if !field.iter().any(|known| (known.kernel, known.order) == (candidate.kernel, candidate.order)) {
                    field.push(candidate);
                }
            }
        }
    }
    Ok(heats)
}

fn vary(candidates: &[Candidate], word: &str) -> Result<Vec<Candidate>> {
    let (field, values) = word.split_once('=').ok_or_else(|| format!("expected FIELD=VALUE,… and found {word}"))?;
    let mut varied = Vec::new();
    for (candidate, value) in
        candidates.iter().flat_map(|candidate| values.split(',').map(move |value| (candidate, value)))
    {
        let Candidate { label, mut kernel, mut order } = candidate.clone();
        let (tiling, number) = (&mut kernel.tiling, value.parse::<u32>()?);
        match field {
            "consumers" => tiling.consumers = number,
            "keys" => tiling.keys = number,
            "stages" => tiling.stages = number,
            "query_stages" => tiling.query_stages = number,
            "cached_columns" => tiling.cached_columns = number,
            "staged_output" => tiling.staged_output = number != 0,
            "tail_tiles" => order.tail_tiles = number as usize,
            "on_demand" => order.on_demand = number != 0,
            _ => return Err(format!("unknown field {field}").into()),
        }
        varied.push(Candidate { label: format!("{label} {field}={value}"), kernel, order });
    }
    Ok(varied)
}

fn problem(workloads: &str, name: &str) -> Result<Problem> {
    let mut lines = workloads.lines().map(|line| line.split(','));
    let header = lines.next().ok_or("the workloads have no header")?;
    let mut rows = lines.map(|cells| header.clone().zip(cells).collect::<HashMap<_, _>>());
    let row = rows.find(|row| row.get("name") == Some(&name)).ok_or_else(|| format!("no workload is named {name}"))?;
    let number = |column: &str| -> Result<usize> { Ok(row.get(column).ok_or("a column is missing")?.parse()?) };
    let layout = |length, heads| -> Result<Layout> {
        Ok(Layout::contiguous(DType::BF16, [number("batch")?, number(length)?, number(heads)?, number("head_dim")?])?)
    };
    let (q, kv) = (layout("q_len", "heads")?, layout("kv_len", "kv_heads")?);
    let options = Options::new().causal(number("causal")? != 0).window(number("window")?.checked_sub(1), None);
    Ok(Problem::new(&q, &kv, &kv, options)?)
}
