//! What a call allocates. The test has a process to itself, so that it counts no other's memory.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use heedful_core::{Attention, Element, Error, Options, Progress, View, ViewMut, bf16};
use heedful_cpu::Cpu;

use crate::common::{Case, threads};

/// All the bytes ever asked for.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.load(Relaxed);
    work();
    ALLOCATED.load(Relaxed) - before
}

fn assert_a_repeat_allocates_nothing<T: Element>(case: &Case<T>, cpu: &Cpu) {
    let mut out = case.q.clone();
    case.bits(cpu);
    // A worker allocates when it first joins in, which may be late.
    let mut repeats = (0..3).map(|_| allocated_by(|| case.forward(cpu, &mut out, Progress::NONE).unwrap()));
    assert!(repeats.any(|bytes| bytes == 0));
}

#[test]
fn memory_is_small_and_reused() {
    for (case, count) in Case::one_of_each_kind().iter().flat_map(|case| [(case, 1), (case, 2)]) {
        assert_a_repeat_allocates_nothing(case, &threads(count));
        assert_a_repeat_allocates_nothing(&case.rounded::<bf16>(), &threads(count).with_modelled_pairs());
    }

    const TOKENS: usize = 128 << 10;
    for (q_len, head_dim) in [(1, 128), (3000, 128), (TOKENS, 128), (3000, 576)] {
        let (row, mut out) = (vec![0.0f32; head_dim], vec![0.0f32; q_len * head_dim]);
        let [q, kv] = [q_len, TOKENS].map(|n| View::strided(&row, [1, n, 1, head_dim], [0, 0, 0, 1], 0).unwrap());
        let attention = Attention::new(q, kv, kv, Options::new()).unwrap();
        let out = ViewMut::new(&mut out, [1, q_len, 1, head_dim]).unwrap();

        // Each thread allocates before its first task, so the rest of the call would show nothing new.
        let reports = AtomicUsize::new(0);
        let watcher = |_| if reports.fetch_add(1, Relaxed) < 64 { Continue(()) } else { Break(()) };
        let bytes = allocated_by(|| {
            let result = threads(64).forward(&attention, out, None, Progress::new(&watcher));
            assert!(matches!(result, Ok(()) | Err(Error::Cancelled)));
        });
        assert!(bytes < 48 << 20, "{bytes} bytes for {q_len} queries of {head_dim} channels");
    }
}
