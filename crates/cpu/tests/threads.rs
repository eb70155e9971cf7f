//! Threads, and what they keep between calls. Whether results are right is tested in `heedful`'s conformance suite.

mod common;

use std::ops::ControlFlow::{Break, Continue};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use heedful_core::{Element, Error, Progress, bf16};
use heedful_cpu::{Cpu, Isa};

use crate::common::{Case, threads};

fn long_case() -> Case {
    Case::new(1000, 1000, 4, 64)
}

#[test]
fn concurrent_calls_give_the_same_bits_as_a_lone_one() {
    for case in Case::one_of_each_kind() {
        let alone = case.bits(&threads(3));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..5).for_each(|_| assert!(case.bits(&threads(3)) == alone)));
            }
        });
    }
}

fn nans_do_not_linger<T: Element>(cpu: &Cpu) {
    for case in Case::one_of_each_kind().map(|case| case.rounded::<T>()) {
        let before = case.bits(cpu);
        for mut poisoned in [Case::new(100, 600, 1, 96), Case::new(3, 2000, 4, 96)].map(|case| case.rounded::<T>()) {
            poisoned.q.fill(T::from_f32(f32::NAN));
            poisoned.kv.fill(T::from_f32(f32::NAN));
            poisoned.forward(cpu, &mut poisoned.q.clone(), Progress::NONE).unwrap();
            assert!(case.bits(cpu) == before, "{cpu}");
        }
    }
}

#[test]
fn nans_from_an_earlier_call_do_not_linger() {
    for cpu in Isa::ALL.into_iter().filter_map(|isa| threads(2).with_isa(isa).ok()) {
        nans_do_not_linger::<f32>(&cpu);
        nans_do_not_linger::<bf16>(&cpu);
    }
    nans_do_not_linger::<bf16>(&threads(2).with_modelled_pairs());
}

#[test]
fn progress_rises_in_steps_to_one() {
    let (case, heard) = (long_case(), Mutex::new(Vec::new()));
    let watcher = |share| {
        heard.lock().unwrap().push(share);
        Continue(())
    };
    case.forward(&threads(1), &mut case.q.clone(), Progress::new(&watcher)).unwrap();
    let alone = std::mem::take(&mut *heard.lock().unwrap());
    assert!(alone.windows(2).all(|pair| pair[1] - pair[0] < 0.15) && alone[0] < 0.15, "{alone:?}");

    case.forward(&threads(3), &mut case.q.clone(), Progress::new(&watcher)).unwrap();
    for shares in [alone, heard.into_inner().unwrap()] {
        assert!(shares.is_sorted() && shares.last() == Some(&1.0), "{shares:?}");
    }
}

#[test]
fn a_cancelled_call_stops_and_asks_no_more() {
    let (case, asked) = (long_case(), AtomicUsize::new(0));
    let watcher = |_| {
        asked.fetch_add(1, Relaxed);
        Break(())
    };
    for count in [1, 3] {
        let mut out = vec![f32::NAN; case.q.len()];
        assert_eq!(case.forward(&threads(count), &mut out, Progress::new(&watcher)), Err(Error::Cancelled));
        assert_eq!(asked.swap(0, Relaxed), 1);
        // Other threads go on for as long as the watcher takes to answer.
        assert!(count > 1 || out.iter().filter(|element| element.is_nan()).count() > out.len() / 2);
    }
}

#[test]
fn a_watchers_panic_reaches_the_caller_and_spares_the_pool() {
    let (case, cpu) = (long_case(), threads(3));
    let before = case.bits(&cpu);
    for _ in 0..4 {
        let watcher = |_| panic::resume_unwind(Box::new("from the watcher"));
        let call = AssertUnwindSafe(|| case.forward(&cpu, &mut case.q.clone(), Progress::new(&watcher)));
        assert_eq!(panic::catch_unwind(call).unwrap_err().downcast_ref(), Some(&"from the watcher"));
    }
    assert!(case.bits(&cpu) == before);
}

fn nested_calls_are_unchanged<T: Element>() {
    let ([_, inner, _], cpu) = (Case::one_of_each_kind(), threads(2));
    let (outer, inner) = (long_case().rounded::<T>(), inner.rounded::<T>());
    let (expected, mut out) = (inner.bits(&cpu), outer.q.clone());
    let watcher = |_| if inner.bits(&cpu) == expected { Continue(()) } else { Break(()) };
    outer.forward(&cpu, &mut out, Progress::new(&watcher)).unwrap();
    assert!(out.into_iter().map(|element| element.to_f32().to_bits()).eq(outer.bits(&cpu)));
}

#[test]
fn a_watcher_may_make_a_call_of_its_own() {
    nested_calls_are_unchanged::<f32>();
    // The inner call gives up AMX's tiles when it ends.
    nested_calls_are_unchanged::<bf16>();
}

#[test]
fn a_call_from_a_rayon_pool_stays_in_it() {
    let (case, pool) = (long_case(), rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
    let watcher = |_| if pool.current_thread_index().is_some() { Continue(()) } else { Break(()) };
    let mut out = case.q.clone();
    pool.install(|| {
        assert_eq!((Cpu::new().threads(), threads(5).threads()), (3, 5));
        case.forward(&Cpu::new(), &mut out, Progress::new(&watcher)).unwrap();
    });
    assert!(out.into_iter().map(f32::to_bits).eq(case.bits(&threads(3))));
}

#[test]
fn a_cpu_describes_itself() {
    let portable = |count| threads(count).with_isa(Isa::Portable).unwrap().to_string();
    assert_eq!([portable(1), portable(2)], ["portable, 1 thread", "portable, 2 threads"]);
}
