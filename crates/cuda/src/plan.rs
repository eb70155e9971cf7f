//! From a call to the launches that compute it. No GPU is needed to make a plan, or to read one.

use heedful_core::{Attention, DeviceView, Error, Layout, Problem, Result, Tensor};
use heedful_ptx::{Argument, Arguments};

use crate::hopper::{Forward, Launch, Operands, Role};
use crate::kernels::copy;
use crate::kernels::schedule::Order;
use crate::{Card, Variant};

/// Each part of the workspace starts at a multiple of this, which suits every access.
const WORKSPACE_ALIGNMENT: usize = 128;

/// One thing to queue on the stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Sets 32-bit words.
    Fill {
        /// The first.
        address: u64,
        /// Their value.
        word: u32,
        /// How many.
        count: usize,
    },
    /// Runs a kernel.
    Launch {
        /// Which.
        variant: Variant,
        /// The size of its grid.
        blocks: u32,
        /// Its arguments.
        arguments: Vec<Argument>,
    },
}

impl Step {
    pub(crate) fn launch(variant: Variant, blocks: u32, arguments: &impl Arguments) -> Self {
        let mut encoded = Vec::with_capacity(32);
        arguments.encode(&mut encoded);
        Self::Launch { variant, blocks, arguments: encoded }
    }
}

/// How one call will run: its kernels, their grids, and the workspace that they need.
#[derive(Clone, Debug)]
pub struct Plan {
    multiprocessors: u32,
    work: Work,
    lse: Option<u64>,
    workspace_bytes: usize,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and boxing it would cost an allocation")]
enum Work {
    Nothing,
    /// No row sees a key. The workspace holds one zero.
    NoKeys {
        out: DeviceView,
        rows: usize,
    },
    /// If the launch counts its tiles, the workspace starts with the counter.
    Attend {
        launch: Launch,
        inputs: [Placed; 3],
        out: Placed,
    },
}

/// A caller's tensor, and its stand-in if the kernel cannot reach the tensor where it lies.
#[derive(Clone, Copy, Debug)]
struct Placed {
    given: DeviceView,
    copy: Option<(usize, Layout)>,
}

impl Plan {
    /// Plans a call on `card`.
    pub fn new(card: &Card, attention: &Attention<DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Self> {
        let problem = attention.problem();
        Self::tuned(card, attention, out, lse, Forward::for_problem(card, problem)?, Order::for_problem(card, problem))
    }

    /// Plans a call with a given kernel and order of work, in place of the best known.
    pub fn tuned(
        card: &Card,
        attention: &Attention<DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        kernel: Forward,
        order: Order,
    ) -> Result<Self> {
        attention.check_outputs(&out, lse)?;
        let problem = attention.problem();
        let mut used = 0;
        let work = if problem.rows() == 0 {
            Work::Nothing
        } else if problem.kv_len() == 0 {
            reserve(&mut used, size_of::<u32>())?;
            Work::NoKeys { out, rows: problem.rows() }
        } else {
            let launch = Launch::new(card, problem, kernel, order)?;
            if launch.counts_tiles() {
                reserve(&mut used, size_of::<u32>())?;
            }
            let mut place = |role, tensor: &DeviceView| Placed::new(role, *tensor, &mut used);
            let inputs = [
                place(Role::Queries, attention.q())?,
                place(Role::Keys, attention.k())?,
                place(Role::Keys, attention.v())?,
            ];
            Work::Attend { launch, inputs, out: place(Role::Output, &out)? }
        };
        let workspace_bytes = if used == 0 { 0 } else { used + WORKSPACE_ALIGNMENT - 1 };
        Ok(Self { multiprocessors: card.multiprocessors, work, lse, workspace_bytes })
    }

    /// The scratch memory that a launch needs; often none.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The attention kernel, unless there is nothing for one to do.
    pub fn kernel(&self) -> Option<Forward> {
        match &self.work {
            Work::Attend { launch, .. } => Some(launch.kernel()),
            Work::Nothing | Work::NoKeys { .. } => None,
        }
    }

    /// What to queue, in order, given where the workspace is.
    pub fn steps(&self, workspace: u64) -> Vec<Step> {
        let workspace = workspace.next_multiple_of(WORKSPACE_ALIGNMENT as u64);
        let zero_first_word = Step::Fill { address: workspace, word: 0, count: 1 };
        let copy = |from: DeviceView, to: DeviceView, shape| {
            copy::step(self.multiprocessors, shape, (&from).into(), (&to).into())
        };
        let mut steps = Vec::new();
        match &self.work {
            Work::Nothing => {}
            Work::NoKeys { out, rows } => {
                let zeros = copy::Side::broadcast(workspace);
                steps.extend([
                    zero_first_word,
                    copy::step(self.multiprocessors, out.layout().shape(), zeros, out.into()),
                ]);
                steps.extend(self.lse.map(|address| Step::Fill {
                    address,
                    word: f32::NEG_INFINITY.to_bits(),
                    count: *rows,
                }));
            }
            Work::Attend { launch, inputs, out } => {
                for input in inputs.iter().filter(|input| input.copy.is_some()) {
                    steps.push(copy(input.given, input.used(workspace), input.given.layout().shape()));
                }
                steps.extend(launch.counts_tiles().then_some(zero_first_word));
                let [q, k, v] = inputs.map(|input| input.used(workspace));
                steps.push(launch.step(&Operands {
                    q,
                    k,
                    v,
                    out: out.used(workspace),
                    lse: self.lse,
                    counter: workspace,
                }));
                steps.extend(out.copy.map(|_| copy(out.used(workspace), out.given, out.given.layout().shape())));
            }
        }
        steps
    }
}

impl Placed {
    fn new(role: Role, given: DeviceView, used: &mut usize) -> Result<Self> {
        let Some(layout) = role.stand_in(&given)? else { return Ok(Self { given, copy: None }) };
        let bytes = layout.shape()[0] * layout.strides()[0] as usize * layout.dtype().size();
        Ok(Self { given, copy: Some((reserve(used, bytes)?, layout)) })
    }

    /// The tensor that the kernel sees.
    fn used(&self, workspace: u64) -> DeviceView {
        self.copy.map_or(self.given, |(offset, layout)| {
            DeviceView::new(workspace + offset as u64, layout).expect("a workspace is aligned and not null")
        })
    }
}

/// Takes `bytes` more of the workspace, and returns where they start.
fn reserve(used: &mut usize, bytes: usize) -> Result<usize> {
    let start = used.next_multiple_of(WORKSPACE_ALIGNMENT);
    let end = start as u128 + bytes as u128;
    *used = isize::try_from(end).map_err(|_| Error::OutOfMemory { what: "the workspace", bytes: end })? as usize;
    Ok(start)
}

impl Card {
    /// Fails, saying why, unless we have a kernel for `problem` on this GPU.
    pub fn check_supports(&self, problem: &Problem) -> Result<()> {
        Forward::for_problem(self, problem).map(drop)
    }
}
