//! One launch of a kernel, with its arguments by name.

use std::borrow::Cow;
use std::num::NonZeroU64;

use heedful_core::expr::{Node, Scores};
use heedful_core::{Anchor, Extras, Options, Problem, Result, Tensor};

use crate::kernel::{THREADS, dtype_code};
use crate::lowering::argument_name;
use crate::{BufferView, Gpu, Kernel, Shader};

/// A pass over memory takes about as long for each element as this many operations of a product.
const FLOPS_PER_ELEMENT: f64 = 256.0;
/// And a node of a graph, which is no fused product and may be a load or a division, about this many.
const FLOPS_PER_NODE: f64 = 16.0;
/// The threads that share a line, if it is long enough to give each two elements.
const LINE_THREADS: usize = 32;
/// How far a side of a window with no limit reaches: past any key, as `parts/band.wgsl` needs.
const UNLIMITED: usize = 1 << 30;

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub kernel: Kernel,
    pub jobs: usize,
    /// An upper bound.
    pub flops_per_job: f64,
    tensors: Vec<(&'static str, Operand)>,
    numbers: Vec<(Cow<'static, str>, u32)>,
}

#[derive(Clone, Debug)]
struct Operand {
    view: BufferView,
    /// The elements that the kernel counts as one.
    unit: usize,
}

/// A tensor as a shader gets it.
pub(super) struct Bound {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub size: Option<NonZeroU64>,
    /// The struct `Tensor`.
    pub words: [u32; 12],
}

impl Step {
    pub(super) fn new(kernel: Kernel, jobs: usize, flops_per_job: f64) -> Self {
        Self { kernel, jobs, flops_per_job, tensors: Vec::new(), numbers: Vec::new() }
    }

    /// A thread for each of `count` elements, which reads `reads` others.
    pub(super) fn by_element(kernel: Kernel, count: usize, reads: usize) -> Self {
        Self::new(kernel, count.div_ceil(THREADS), THREADS as f64 * reads as f64 * FLOPS_PER_ELEMENT)
    }

    /// A few threads for each of `count` lines.
    pub(super) fn by_line(kernel: Kernel, count: usize, length: usize) -> Self {
        let line_threads = if length >= 2 * LINE_THREADS { LINE_THREADS } else { 1 };
        Self::by_element(kernel, count * line_threads, length.div_ceil(line_threads))
            .count("line_threads", line_threads)
    }

    /// Likewise, in rounds that each take a stretch of the lines, from where the last left off.
    pub(super) fn by_stretch(gpu: &Gpu, kernel: Kernel, count: usize, length: usize) -> impl Iterator<Item = Self> {
        let stretch = gpu.profile().round_elements;
        (0..length.max(1)).step_by(stretch).map(move |start| {
            let end = length.min(start + stretch);
            Self::by_line(kernel, count, end - start).count("start", start).count("end", end)
        })
    }

    /// A tensor that the kernel declares and is not given is absent.
    pub(super) fn tensor<'a>(mut self, name: &'static str, view: impl Into<Option<&'a BufferView>>) -> Self {
        self.tensors.extend(view.into().map(|view| (name, Operand { view: view.clone(), unit: 1 })));
        self
    }

    /// A tensor whose rows are whole, aligned quads.
    pub(super) fn quads(mut self, name: &'static str, view: &BufferView) -> Self {
        self.tensors.push((name, Operand { view: view.clone(), unit: 4 }));
        self
    }

    pub(super) fn bits(mut self, name: &'static str, bits: u32) -> Self {
        self.numbers.push((name.into(), bits));
        self
    }

    pub(super) fn count(self, name: &'static str, count: usize) -> Self {
        self.bits(name, count as u32)
    }

    pub(super) fn float(self, name: &'static str, value: f64) -> Self {
        self.bits(name, (value as f32).to_bits())
    }

    /// The arguments of `parts/band.wgsl`.
    pub(super) fn band(self, problem: &Problem) -> Self {
        let [left, right] = reach(problem);
        let is_top_left = problem.options().anchor == Anchor::TopLeft;
        self.count("window_left", left).count("window_right", right).bits("is_top_left", is_top_left.into())
    }

    /// The arguments of a lowered graph, and of the files in `functions`.
    pub(super) fn functions(mut self, scores: Option<&Scores>, options: &Options) -> Self {
        for (graph, id) in scores.iter().flat_map(|scores| scores.graph.ids().map(|id| (&scores.graph, id))) {
            if let Node::Argument(_, argument) = graph.node(id) {
                self.numbers.push((argument_name(id).into(), argument.bits(options)));
            }
        }
        self.bits("zero", 0)
            .bits("has_softcap", options.softcap.is_some().into())
            .bits("block_queries_log2", options.block_size.queries().ilog2())
            .bits("block_keys_log2", options.block_size.keys().ilog2())
    }

    pub(super) fn extras(self, extras: &Extras<BufferView>) -> Self {
        extras.iter().fold(self, |step, (extra, tensor)| step.tensor(extra.name(), tensor))
    }

    pub(super) fn flops_per_score(scores: &Scores) -> f64 {
        scores.graph.ids().len() as f64 * FLOPS_PER_NODE
    }

    /// The tensors, in the order of the shader's bindings.
    pub(super) fn bind(&self, gpu: &Gpu, shader: &Shader) -> Result<Vec<Bound>> {
        let absent = || Ok(Bound { buffer: gpu.placeholder()?, offset: 0, size: None, words: [0; 12] });
        let bind = |name: &String| match self.tensors.iter().find(|given| given.0 == name) {
            Some((_, operand)) if operand.view.layout().is_empty() => {
                Ok(Bound { words: operand.words(0), ..absent()? })
            }
            Some((_, operand)) => operand.bind(gpu, name),
            None => absent(),
        };
        shader.tensors.iter().map(bind).collect()
    }

    /// The numbers, in the order of the shader's fields.
    pub(super) fn numbers(&self, shader: &Shader, first_job: u32) -> impl Iterator<Item = u32> {
        shader.numbers.iter().map(move |(name, _)| {
            let mut given = self.numbers.iter().map(|(name, bits)| (&**name, *bits)).chain([("first_job", first_job)]);
            given.find(|given| given.0 == name).unwrap_or_else(|| panic!("{} needs {name}", self.kernel)).1
        })
    }
}

impl Operand {
    /// Binds only what the tensor spans, so that its buffer may be larger than any binding.
    fn bind(&self, gpu: &Gpu, name: &str) -> Result<Bound> {
        let alignment = u64::from(gpu.limits().min_storage_buffer_offset_alignment).max(size_of::<[f32; 4]>() as u64);
        let bytes = self.view.bytes();
        let offset = bytes.start / alignment * alignment;
        let size = bytes.end.next_multiple_of(4) - offset;
        gpu.check_bytes(name, size.into())?;
        let first = (self.view.offset() - offset) / (self.unit * self.view.layout().dtype().size()) as u64;
        Ok(Bound { buffer: self.view.buffer().clone(), offset, size: NonZeroU64::new(size), words: self.words(first) })
    }

    fn words(&self, first: u64) -> [u32; 12] {
        let layout = self.view.layout();
        let mut words = [0; 12];
        for (axis, (size, stride)) in layout.shape().into_iter().zip(layout.strides()).enumerate() {
            let (size, stride) =
                if axis == 3 { (size.div_ceil(self.unit), stride) } else { (size, stride / self.unit as isize) };
            words[axis] = size as u32;
            words[4 + axis] = if size == 1 { 0 } else { stride as u32 };
        }
        words[8..11].copy_from_slice(&[first as u32, dtype_code(layout.dtype()), (4 / layout.dtype().size()).ilog2()]);
        words
    }
}

/// How many keys a query sees before and after its own.
pub(super) fn reach(problem: &Problem) -> [usize; 2] {
    let options = problem.options();
    let right = if options.causal { Some(0) } else { options.window.1 };
    [options.window.0, right].map(|side| side.map_or(UNLIMITED, |side| side.min(UNLIMITED)))
}
