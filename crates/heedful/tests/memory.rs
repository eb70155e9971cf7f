//! At 128k tokens, the CPU needs under 64 MiB beyond its inputs and outputs.
//!
//! The whole heap of this process is counted, so that buffers kept from an earlier call count too. That is why these
//! tests have a binary of their own, and run one at a time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::env;
use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use heedful::check::check_queries;
use heedful::{Attention, Device, Element, Options, Progress, View, ViewMut, bf16};
use libtest_mimic::{Arguments, Failed, Trial};

const TOKENS: usize = 128 * 1024;
const LIMIT: usize = 64 << 20;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: `System` does all the allocating.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as for `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Queries over `TOKENS` keys of one KV head.
#[derive(Clone, Copy)]
struct Workload {
    q_len: usize,
    heads: usize,
    head_dim: usize,
    options: Options,
}

fn main() -> ExitCode {
    let full = env::var("HEEDFUL_FULL").is_ok_and(|value| value == "1");
    let causal = Workload { q_len: TOKENS, heads: 1, head_dim: 128, options: Options::new().causal(true) };
    let window = Workload { options: causal.options.window(64, None), ..causal };
    let decode = Workload { q_len: 2, heads: 4, ..causal };

    let mut trials = Vec::new();
    for threads in [2, 64] {
        let trial = |name: &str, workload, run: fn(Workload, usize) -> _| {
            Trial::test(format!("{name}_on_{threads}_threads"), move || run(workload, threads))
        };
        trials.extend([
            trial("window", window, stays_small::<bf16>),
            trial("few_queries", decode, stays_small::<f32>),
            trial("one_chunk_of_queries", Workload { q_len: 256, ..causal }, stays_small::<bf16>),
            trial("widest_window", Workload { head_dim: 576, ..window }, stays_small::<bf16>).with_ignored_flag(!full),
            trial("whole_causal_head", causal, stays_small::<bf16>).with_ignored_flag(!full),
        ]);
    }
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    if !full && !arguments.list {
        eprintln!("the slowest tests are skipped: set HEEDFUL_FULL=1 to run them");
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn stays_small<T: Element>(workload: Workload, threads: usize) -> Result<(), Failed> {
    let Workload { q_len, heads, head_dim, options } = workload;
    let (q_shape, kv_shape) = ([1, q_len, heads, head_dim], [1, TOKENS, 1, head_dim]);
    let [q, k, v] = [(q_shape, 1), (kv_shape, 2), (kv_shape, 3)].map(|(shape, seed)| noise::<T>(shape, seed));
    let (mut out, mut lse) = (vec![T::from_f32(f32::NAN); q.len()], vec![f32::NAN; q_len * heads]);
    let tensors = [&q, &k, &v, &out].map(|tensor| size_of_val(&tensor[..])).iter().sum::<usize>() + 4 * lse.len();
    let attention =
        Attention::new(View::new(&q, q_shape)?, View::new(&k, kv_shape)?, View::new(&v, kv_shape)?, options)?;

    PEAK.store(LIVE.load(Relaxed), Relaxed);
    let device = Device::open("cpu")?.with_threads(threads.try_into()?);
    device.forward(&attention, ViewMut::new(&mut out, q_shape)?, Some(&mut lse))?;
    let beyond = PEAK.load(Relaxed) - tensors;
    if beyond >= LIMIT {
        return Err(format!("{} MiB beyond the inputs and outputs", beyond >> 20).into());
    }

    let queries = (0..q_len).rev().step_by(q_len / 4 + 1);
    let report = check_queries(&attention, View::new(&out, q_shape)?, Some(&lse), queries, Progress::NONE)?;
    if report.passed() { Ok(()) } else { Err(report.into()) }
}

/// Uniform in −2..2.
fn noise<T: Element>(shape: [usize; 4], mut state: u64) -> Vec<T> {
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        T::from_f32((state >> 48) as f32 / 16384.0 - 2.0)
    };
    (0..shape.iter().product::<usize>()).map(next).collect()
}
