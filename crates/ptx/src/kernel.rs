//! The kernel under construction, and the text that it becomes.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::panic::Location;

use crate::instruction::{Scalar, Shared, Val};

/// The alignment of a CTA's shared memory. Nothing in it needs more than a tile does.
const SHARED_ALIGNMENT: u32 = crate::tile::TILE_ALIGNMENT;

/// Prints one instruction, attributed to the caller of the enclosing `#[track_caller]` function.
macro_rules! emit {
    ($kernel:expr, $($format:tt)*) => {
        $kernel.instruction(format_args!($($format)*))
    };
}
pub(crate) use emit;

/// The architecture that a kernel is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Ampere, and every chip since.
    Sm80,
    /// Hopper, with the instructions that no other chip has.
    Sm90a,
    /// Blackwell with tensor memory, as in the B200, and the instructions that no other chip has.
    Sm100a,
}

impl Target {
    /// The oldest that has everything we print, so that old drivers compile it: 8.2 is that of CUDA 12.2.
    fn ptx_version(self) -> &'static str {
        match self {
            Self::Sm80 | Self::Sm90a => "8.2",
            Self::Sm100a => "8.6",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sm80 => "sm_80",
            Self::Sm90a => "sm_90a",
            Self::Sm100a => "sm_100a",
        })
    }
}

/// A finished kernel, and what a launch must know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// The entry's name.
    pub name: String,
    /// The PTX.
    pub text: String,
    /// What it is written for.
    pub target: Target,
    /// Threads in a CTA.
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// Whether it [waits](Kernel::wait_for_previous_kernel) for the kernel before it, and so may start before that ends.
    pub starts_early: bool,
}

/// A kernel under construction. Values borrow it, and print into it as they are combined.
#[derive(Debug)]
pub struct Kernel {
    name: String,
    target: Target,
    threads: u32,
    state: RefCell<State>,
}

#[derive(Debug, Default)]
struct State {
    parameters: Vec<String>,
    body: String,
    registers: [u32; RegisterClass::ALL.len()],
    labels: u32,
    shared_bytes: u32,
    /// The register that has each one's address, and its first byte.
    reservations: Vec<(String, u32)>,
    named_barriers: u32,
    product_groups: u32,
    has_whole_descriptors: bool,
    starts_early: bool,
    resident_ctas: Option<u32>,
    files: Vec<&'static str>,
    line: Option<(usize, u32)>,
}

/// The kinds of register that PTX declares apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegisterClass {
    /// One bit.
    Predicate,
    /// 16 bits.
    B16,
    /// 32 bits.
    B32,
    /// 64 bits.
    B64,
    /// A 32-bit float.
    F32,
}

impl RegisterClass {
    const ALL: [Self; 5] = [Self::Predicate, Self::B16, Self::B32, Self::B64, Self::F32];

    pub(crate) fn prefix(self) -> &'static str {
        ["%p", "%rs", "%r", "%rd", "%f"][self as usize]
    }

    pub(crate) fn type_name(self) -> &'static str {
        ["pred", "b16", "b32", "b64", "f32"][self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Label(u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$L{}", self.0)
    }
}

impl Kernel {
    /// Starts a kernel whose CTAs have `threads` threads.
    pub fn new(name: impl Into<String>, target: Target, threads: u32) -> Self {
        Self { name: name.into(), target, threads, state: RefCell::default() }
    }

    /// What it is written for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// Threads in a CTA.
    pub fn threads(&self) -> u32 {
        self.threads
    }

    /// Keeps matrix descriptors whole, so that the next costs one instruction and not two, for more uniform registers.
    /// The grid must have one dimension.
    pub fn keep_descriptors_whole(&self) {
        self.state.borrow_mut().has_whole_descriptors = true;
    }

    pub(crate) fn has_whole_descriptors(&self) -> bool {
        self.state.borrow().has_whole_descriptors
    }

    /// Waits until the kernel before this one in the stream has ended. Every thread must call it before it touches global
    /// memory, since the kernel is then a programmatic dependent launch. It needs Hopper or later.
    #[track_caller]
    pub fn wait_for_previous_kernel(&self) {
        self.state.borrow_mut().starts_early = true;
        emit!(self, "griddepcontrol.wait");
    }

    /// Lets a next kernel that [waits](Self::wait_for_previous_kernel) take each multiprocessor as it comes free.
    #[track_caller]
    pub fn let_next_kernel_start(&self) {
        emit!(self, "griddepcontrol.launch_dependents");
    }

    /// Reserves shared memory. Reserve the most aligned first: the gaps are not filled.
    #[track_caller]
    pub fn shared(&self, bytes: u32, alignment: u32) -> Val<'_, Shared> {
        assert!(SHARED_ALIGNMENT.is_multiple_of(alignment), "shared memory cannot be aligned to {alignment}");
        let start = self.state.borrow().shared_bytes.next_multiple_of(alignment);
        self.state.borrow_mut().shared_bytes = start + bytes;
        let address = self.register::<Shared>();
        self.state.borrow_mut().reservations.push((address.to_string(), start));
        self.find_shared(&address, start);
        address
    }

    /// Computes the address of each reservation afresh. The assembler otherwise keeps all of them in uniform registers from
    /// the kernel's start, in every warp, where one base and constants would do.
    #[track_caller]
    pub fn refresh_shared_addresses(&self) {
        let reservations = self.state.borrow().reservations.clone();
        for (address, start) in reservations {
            self.find_shared(&address, start);
        }
    }

    #[track_caller]
    fn find_shared(&self, address: &dyn fmt::Display, start: u32) {
        let base = self.register::<Shared>();
        emit!(self, "mov.u32 {base}, shared_memory");
        emit!(self, "add.s32 {address}, {base}, {start}");
    }

    /// The shared memory that has been reserved so far.
    pub fn shared_bytes(&self) -> u32 {
        self.state.borrow().shared_bytes
    }

    /// Prints the kernel.
    pub fn finish(&self) -> Module {
        let State { shared_bytes, starts_early, .. } = *self.state.borrow();
        Module {
            name: self.name.clone(),
            text: self.to_string(),
            target: self.target,
            threads: self.threads,
            shared_bytes,
            starts_early,
        }
    }

    #[track_caller]
    pub(crate) fn instruction(&self, text: fmt::Arguments<'_>) {
        let caller = Location::caller();
        let state = &mut *self.state.borrow_mut();
        let file = state.files.iter().position(|file| *file == caller.file()).unwrap_or_else(|| {
            state.files.push(caller.file());
            state.files.len() - 1
        });
        if state.line.replace((file, caller.line())) != Some((file, caller.line())) {
            state.print(format_args!("    .loc {} {} {}", file + 1, caller.line(), caller.column()));
        }
        state.print(format_args!("    {text};"));
    }

    pub(crate) fn register<T: Scalar>(&self) -> Val<'_, T> {
        Val::new(self, take(&mut self.state.borrow_mut().registers[T::CLASS as usize], 1))
    }

    pub(crate) fn label(&self) -> Label {
        Label(take(&mut self.state.borrow_mut().labels, 1))
    }

    pub(crate) fn place(&self, label: Label) {
        self.state.borrow_mut().print(format_args!("{label}:"));
    }

    pub(crate) fn declare_parameter(&self, declaration: String) {
        self.state.borrow_mut().parameters.push(declaration);
    }

    /// The first of `count` unused named barriers. Barrier 0 is the whole CTA's.
    pub(crate) fn reserve_named_barriers(&self, count: u32) -> u32 {
        let first = 1 + take(&mut self.state.borrow_mut().named_barriers, count);
        assert!(first + count <= 16, "a CTA has 16 named barriers");
        first
    }

    /// Counts `added` more committed groups of products, and returns how many there are now.
    pub(crate) fn count_product_groups(&self, added: u32) -> u32 {
        take(&mut self.state.borrow_mut().product_groups, added) + added
    }

    /// Gives each thread the registers with which a multiprocessor holds `ctas`, in place of the assembler's guess.
    pub fn fit_ctas(&self, ctas: u32) {
        self.state.borrow_mut().resident_ctas = Some(ctas);
    }
}

impl State {
    fn print(&mut self, line: fmt::Arguments<'_>) {
        writeln!(self.body, "{line}").expect("a String takes any text");
    }
}

fn take(counter: &mut u32, count: u32) -> u32 {
    std::mem::replace(counter, *counter + count)
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.borrow();
        writeln!(f, ".version {}\n.target {}\n.address_size 64\n", self.target.ptx_version(), self.target)?;
        for (index, file) in state.files.iter().enumerate() {
            // PTX is ASCII, and its strings have no escapes.
            let file = file.replace('\\', "/").replace(|c: char| c == '"' || !c.is_ascii(), "_");
            writeln!(f, ".file {} \"{file}\"", index + 1)?;
        }
        if state.shared_bytes > 0 {
            writeln!(f, "\n.extern .shared .align {SHARED_ALIGNMENT} .b8 shared_memory[];")?;
        }
        writeln!(f, "\n.visible .entry {}(\n    {}\n)", self.name, state.parameters.join(",\n    "))?;
        writeln!(f, ".maxntid {}, 1, 1", self.threads)?;
        if let Some(ctas) = state.resident_ctas {
            writeln!(f, ".minnctapersm {ctas}")?;
        }
        writeln!(f, "{{")?;
        for (class, count) in RegisterClass::ALL.into_iter().zip(state.registers).filter(|&(_, count)| count > 0) {
            writeln!(f, "    .reg .{} {}<{count}>;", class.type_name(), class.prefix())?;
        }
        writeln!(f, "\n{}    ret;\n}}", state.body)
    }
}
