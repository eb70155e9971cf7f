//! The memory that one thread needs for a queue's tasks.

use heedful_core::Problem;

use super::paired;
use super::panel::Panel;
use crate::prefetch::PREFETCH_QUEUE_BYTES;
use crate::queue::Queue;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd};

pub(super) struct ScratchSizes {
    /// The pitches of a [block](super::panel::Block).
    pub k_pitch: usize,
    pub v_pitch: usize,
    /// For panels, keys, values, scores, offsets, staging, the prefetch queue, and each panel's stage.
    pub bytes: [usize; 8],
}

impl ScratchSizes {
    pub(super) fn new<S: Simd>(problem: &Problem, queue: &Queue<'_>, has_pairs: bool, has_options: bool) -> Self {
        let [k_vectors, v_vectors] = [problem.head_dim(), problem.v_head_dim()].map(|width| width.div_ceil(S::LANES));
        let key_block = queue.most(|cut| cut.key_block);
        let ([k_pitch, v_pitch], v_lines) = if has_pairs {
            (paired::pitches::<S>(problem.head_dim(), key_block), v_vectors * S::LANES)
        } else {
            // Not a power of two, which would put all of a value's vectors in one cache set.
            ([k_vectors, key_block + CACHE_LINE / size_of::<S::Vector>()], v_vectors)
        };
        let vectors = |count| count * size_of::<S::Vector>();
        let scored_keys = if has_options { key_block.next_multiple_of(S::LANES) } else { 0 };
        let bytes = [
            vectors(queue.most(|cut| cut.panels_per_task) * Panel::<S>::room(problem)),
            vectors((key_block + MAX_LANES) * k_pitch),
            vectors(v_lines * v_pitch),
            vectors((key_block + MAX_LANES) * S::PANEL_VECTORS),
            vectors(scored_keys * S::PANEL_VECTORS),
            vectors(scored_keys.max(S::LANES * k_vectors.max(2 * v_vectors))),
            PREFETCH_QUEUE_BYTES,
            queue.most(|cut| cut.panels_per_task),
        ];
        Self { k_pitch, v_pitch, bytes }
    }
}

#[cfg(test)]
mod tests {
    use heedful_core::{Attention, Options, View};

    use super::ScratchSizes;
    use crate::pairs::DotUnit;
    use crate::plan::{Kernel, Machine, Plan};
    use crate::queue::Queue;
    use crate::simd::{self, Simd};

    /// With this for each, 64 threads and the partial results stay under 64 MiB.
    const LIMIT: usize = 850 << 10;

    fn assert_small_at_every_width<S: Simd>(has_pairs: bool) {
        let machine = Machine::of::<S>(64).with(has_pairs.then_some(DotUnit::MODEL));
        let tensor = |width| View::strided(&[0.0f32], [1, 128 << 10, 1, width], [0; 4], 0).unwrap();
        let widths = || [1].into_iter().chain((3..=576).step_by(3));
        for [k, v] in widths().flat_map(|k| widths().map(move |v| [k, v])) {
            let attention = Attention::new(tensor(k), tensor(k), tensor(v), Options::new()).unwrap();
            let plan = Plan::new(&attention, machine).unwrap();
            let sizes = ScratchSizes::new::<S>(attention.problem(), &Queue::new(&plan, Kernel::Tiled), has_pairs, true);
            let bytes: usize = sizes.bytes.iter().sum();
            assert!(bytes < LIMIT, "{} KiB for {k} and {v} channels on {machine:?}", bytes >> 10);
        }
    }

    /// Sizes need no instructions, so this covers those that the processor lacks.
    #[test]
    fn a_thread_needs_little_memory_at_any_width() {
        assert_small_at_every_width::<simd::portable::Portable>(false);
        #[cfg(target_arch = "x86_64")]
        {
            assert_small_at_every_width::<simd::avx2::Avx2>(false);
            assert_small_at_every_width::<simd::avx512::Avx512>(false);
            assert_small_at_every_width::<simd::avx512::Avx512>(true);
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        assert_small_at_every_width::<simd::neon::Neon>(false);
    }
}
