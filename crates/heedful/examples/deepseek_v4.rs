//! A layer shaped like DeepSeek-V4's: a window of raw tokens, the pooled keys that an indexer selects and a sink in one
//! softmax, over two caches of FP8 records.
//!
//! `cargo run --release -p heedful --example deepseek_v4 -- cpu`

use std::error::Error;

use heedful::check::{check, check_indexer};
use heedful::{
    Append, Appended, Attention, Device, Extras, F8E4M3, Indexer, IndexerOptions, Merge, Options, Output, Progress,
    Record, View, ViewMut, bf16,
};

const HEADS: usize = 64;
const WIDTH: usize = Record::V4.head_dim();
const TOKENS: usize = 320;
/// The last tokens, as with draft tokens.
const QUERIES: usize = 3;
const WINDOW: usize = 128;
/// The tokens in a pooled key.
const POOLED: usize = 4;
const TOP: usize = 32;
const INDEXER_WIDTH: usize = 128;
const PAGE: usize = 16;

const SHAPE: [usize; 4] = [1, QUERIES, HEADS, WIDTH];

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("auto".into()))?;
    let (q, raw, sinks) = (model(QUERIES * HEADS * WIDTH, 0.37), model(TOKENS * WIDTH, 0.11), model(HEADS, 0.73));
    let mean = |run: &[f32], channel: usize| run[channel..].iter().step_by(WIDTH).sum::<f32>() / POOLED as f32;
    let pooled: Vec<_> = raw.chunks(POOLED * WIDTH).flat_map(|run| (0..WIDTH).map(move |c| mean(run, c))).collect();
    let [q, raw, pooled] = [q, raw, pooled].map(|it| it.into_iter().map(bf16::from_f32).collect::<Vec<_>>());
    let (q, sinks) = (View::new(&q, SHAPE)?, View::vector(&sinks));

    // One call on each cache. The sink joins only one of them.
    let (raw_cache, pooled_cache, listed) =
        (Cache::new(&device, &raw)?, Cache::new(&device, &pooled)?, select(&device)?);
    let calls = [
        raw_cache.attention(q, Options::new().causal(true).window(WINDOW - 1, None), Extras::new().sinks(sinks))?,
        pooled_cache.attention(q, Options::new(), Extras::new().indices(View::new(&listed, [1, QUERIES, 1, TOP])?))?,
    ];
    let blank = || (vec![bf16::ZERO; SHAPE.iter().product()], vec![0.0; HEADS * QUERIES]);
    let (mut parts, (mut out, mut lse)) = ([blank(), blank()], blank());
    for (call, (out, lse)) in calls.iter().zip(&mut parts) {
        device.forward(call, ViewMut::new(out, SHAPE)?, Some(lse))?;
    }
    let parts = parts.iter().map(|(out, lse)| Ok(Output { out: View::new(out, SHAPE)?, lse: View::vector(lse) }));
    let parts = parts.collect::<heedful::Result<Vec<_>>>()?;
    device.merge(&Merge::new(&parts)?, ViewMut::new(&mut out, SHAPE)?, Some(&mut lse))?;

    // The reference sees one cache of its own making, with the pooled keys last, and one list for each query.
    let joined = Cache::new(&Device::open("reference")?, &[raw, pooled].concat())?;
    let both = (TOKENS - QUERIES..TOKENS).zip(listed.chunks(TOP)).flat_map(|(position, list)| {
        (0..WINDOW).map(move |back| (position - back) as i32).chain(list.iter().map(|key| TOKENS as i32 + key))
    });
    let both: Vec<_> = both.collect();
    let extras = Extras::new().sinks(sinks).indices(View::new(&both, [1, QUERIES, 1, WINDOW + TOP])?);
    let whole = joined.attention(q, Options::new(), extras)?;
    let report = check(&whole, View::new(&out, SHAPE)?, Some(&lse), Progress::NONE)?;
    println!("{}: {report}", device.name());
    if report.passed() { Ok(()) } else { Err("the result is wrong".into()) }
}

/// Each query's best pooled keys, of those that are complete. The indexer has small queries and FP8 keys of its own.
fn select(device: &Device) -> Result<Vec<i32>, Box<dyn Error>> {
    let (q_shape, k_shape) = ([1, QUERIES, HEADS, INDEXER_WIDTH], [1, TOKENS / POOLED, 1, INDEXER_WIDTH]);
    let fp8 =
        |shape: [usize; 4], step| Vec::from_iter(model(shape.iter().product(), step).into_iter().map(F8E4M3::from_f32));
    let (q, k, weights) = (fp8(q_shape, 0.29), fp8(k_shape, 0.53), model(QUERIES * HEADS, 0.91));
    let (scales, start) = ([0.5f32; TOKENS / POOLED], [(TOKENS - QUERIES) as i32]);
    let options = IndexerOptions::top(TOP).k_scale(View::vector(&scales));
    let options = options.causal(true).compress_ratio(POOLED).q_start(View::vector(&start));
    let weights = View::matrix(&weights, [QUERIES, HEADS])?;
    let indexer = Indexer::new(View::new(&q, q_shape)?, View::new(&k, k_shape)?, weights, options)?;

    let mut lists = vec![0; QUERIES * TOP];
    device.indexer(&indexer, ViewMut::new(&mut lists, indexer.shape())?)?;
    match check_indexer(&indexer, View::new(&lists, indexer.shape())?, Progress::NONE)? {
        Some(wrong) => Err(wrong.to_string().into()),
        None => Ok(lists),
    }
}

/// Stands in for the model's projections.
fn model(count: usize, step: f64) -> Vec<f32> {
    (0..count).map(|n| ((n * n) as f64 * step).sin() as f32).collect()
}

/// One sequence's pages, which it fills.
struct Cache {
    records: Vec<F8E4M3>,
    page_table: Vec<i32>,
}

impl Cache {
    fn new(device: &Device, keys: &[bf16]) -> heedful::Result<Self> {
        let (tokens, bytes) = (keys.len() / WIDTH, Record::V4.bytes());
        let (mut records, page_table) =
            (vec![F8E4M3::ZERO; tokens * bytes], (0..(tokens / PAGE) as i32).rev().collect::<Vec<_>>());
        let append = Append::new(View::new(keys, [1, tokens, 1, WIDTH])?, None, View::vector(&[0]));
        let pool = ViewMut::new(&mut records, [page_table.len(), PAGE, 1, bytes])?;
        device.append(&append.page_table(View::vector(&page_table)), Appended::new(pool, None))?;
        Ok(Self { records, page_table })
    }

    /// The records are both the keys and the values.
    fn attention<'a>(
        &'a self,
        q: View<'a>,
        options: Options,
        extras: Extras<View<'a>>,
    ) -> heedful::Result<Attention<View<'a>>> {
        let pool = View::new(&self.records, [self.page_table.len(), PAGE, 1, Record::V4.bytes()])?;
        Attention::with_extras(q, pool, pool, options, extras.page_table(View::vector(&self.page_table)))
    }
}
