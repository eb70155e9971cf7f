//! Products of tiles, which run while the warpgroup does something else.

use std::fmt::Display;
use std::marker::PhantomData;

use super::{Accumulator, Packed, SharedTile};
use crate::instruction::wgmma::{self, Group, Sums, Wgmma};
use crate::instruction::{Condition, Descriptor, Float, Mbarrier, Shared};
use crate::pipeline::{Lease, Reader};
use crate::{Kernel, Val};

/// A matrix in registers that a product can take on its left.
pub trait InRegisters<'k> {
    /// Its elements' format.
    fn dtype(&self) -> Float;
    /// Its width.
    fn columns(&self) -> u32;
    /// The registers of one instruction.
    fn step(&self, step: usize) -> [Val<'k, u32>; 4];
}

impl<'k> InRegisters<'k> for Packed<'k> {
    fn dtype(&self) -> Float {
        self.dtype()
    }

    fn columns(&self) -> u32 {
        self.columns()
    }

    fn step(&self, step: usize) -> [Val<'k, u32>; 4] {
        self.step(step)
    }
}

/// The left operand of a product: a warpgroup's 64 rows.
#[derive(Clone, Copy)]
pub struct Left<'a, 'k> {
    /// The leading columns.
    registers: Option<&'a dyn InRegisters<'k>>,
    /// All columns, of which those that are not in registers are read.
    shared: Option<SharedTile<'k>>,
    /// Whether `shared` holds the operand's transpose.
    transposed: bool,
    negated: bool,
}

impl<'a, 'k> Left<'a, 'k> {
    /// A tile whose leading columns were [read](SharedTile::read) into `registers`, to spare shared memory's bandwidth.
    pub fn cached(tile: SharedTile<'k>, registers: &'a impl InRegisters<'k>) -> Self {
        Self { registers: Some(registers), shared: Some(tile), transposed: false, negated: false }
    }

    /// The operand with its sign flipped if `negated`, which is free.
    #[must_use]
    pub fn negated_if(self, negated: bool) -> Self {
        Self { negated: self.negated != negated, ..self }
    }

    fn columns_in_registers(&self) -> u32 {
        self.registers.map_or(0, InRegisters::columns)
    }

    fn columns(&self) -> u32 {
        let depth = |tile: SharedTile<'_>| if self.transposed { tile.layout.rows() } else { tile.layout.columns() };
        self.shared.map_or(self.columns_in_registers(), depth)
    }
}

impl<'a, 'k, T: InRegisters<'k>> From<&'a T> for Left<'a, 'k> {
    fn from(registers: &'a T) -> Self {
        Self { registers: Some(registers), shared: None, transposed: false, negated: false }
    }
}

impl<'k> From<SharedTile<'k>> for Left<'_, 'k> {
    fn from(tile: SharedTile<'k>) -> Self {
        Self { registers: None, shared: Some(tile), transposed: false, negated: false }
    }
}

impl<'k> From<Transposed<'k>> for Left<'_, 'k> {
    fn from(Transposed(tile): Transposed<'k>) -> Self {
        Self { transposed: true, ..tile.into() }
    }
}

/// A tile's transpose, as an operand of a product. The tensor cores read it as it lies.
#[derive(Clone, Copy)]
pub struct Transposed<'k>(SharedTile<'k>);

/// The right operand of a product. If it is a stage of a ring, that goes back to the ring when the product is done.
pub struct Right<'k> {
    pub(super) tile: SharedTile<'k>,
    pub(super) lease: Option<Lease<'k>>,
    pub(super) transposed: bool,
}

impl<'k> From<SharedTile<'k>> for Right<'k> {
    fn from(tile: SharedTile<'k>) -> Self {
        Self { tile, lease: None, transposed: false }
    }
}

impl<'k> From<Transposed<'k>> for Right<'k> {
    fn from(Transposed(tile): Transposed<'k>) -> Self {
        Self { tile, lease: None, transposed: true }
    }
}

impl<'k> From<Lease<'k>> for Right<'k> {
    fn from(lease: Lease<'k>) -> Self {
        Self { tile: lease.tile(), lease: Some(lease), transposed: false }
    }
}

impl<'k> SharedTile<'k> {
    /// Its transpose.
    pub fn transposed(self) -> Transposed<'k> {
        Transposed(self)
    }
}

impl<'k> Lease<'k> {
    /// The tile's transpose, as the right operand of a product.
    pub fn transposed(self) -> Right<'k> {
        Right { transposed: true, ..self.into() }
    }
}

impl Right<'_> {
    /// Its depth and width.
    pub(super) fn shape(&self) -> (u32, u32) {
        let layout = self.tile.layout;
        if self.transposed { (layout.columns(), layout.rows()) } else { (layout.rows(), layout.columns()) }
    }

    /// The byte at which the instruction for `depth` starts to read.
    pub(super) fn step_offset(&self, depth: u32) -> u32 {
        if self.transposed { self.tile.layout.byte(0, depth) } else { self.tile.layout.byte(depth, 0) }
    }
}

/// A product that has been started. It holds its operands and its result until [`wait`](Self::wait).
///
/// ```compile_fail,E0499
/// # use heedful_ptx::{Kernel, pipeline::Lease, tile::{Accumulator, Packed}};
/// fn too_soon<'k>(k: &'k Kernel, acc: &mut Accumulator<'k>, left: &Packed<'k>, right: Lease<'k>) {
///     let product = k.multiply_into(acc, left, right);
///     acc.fill(0..8, 0.0); // the tensor cores are still adding to these
///     product.wait();
/// }
/// ```
#[must_use = "a product must be waited for"]
pub struct InFlight<'a, 'k, T> {
    kernel: &'k Kernel,
    group: Group,
    held: Option<(T, Option<Lease<'k>>)>,
    operands: PhantomData<&'a mut ()>,
}

impl<T> InFlight<'_, '_, T> {
    /// Waits for this product but not for later ones, and releases its right operand's stage.
    #[track_caller]
    pub fn wait(mut self) -> T {
        let (result, lease) = self.held.take().expect("only `wait` takes it");
        self.kernel.wait_for_products(self.group);
        if let Some(lease) = lease {
            lease.release();
        }
        result
    }
}

impl<'k, T> InFlight<'_, 'k, T> {
    /// Waits now, and releases its right operand's stage. [`wait`](Self::wait) must still follow.
    #[track_caller]
    pub fn settle(&mut self) {
        self.kernel.wait_for_products(self.group);
        if let Some(lease) = self.held.as_mut().and_then(|(_, lease)| lease.take()) {
            lease.release();
        }
    }

    /// Where `condition` holds, waits now and lets `change` work on the result. [`wait`](Self::wait) must still follow.
    ///
    /// The branch also keeps the assembler from moving that wait up, above the work that was to overlap the product.
    #[track_caller]
    pub fn amend_if(&mut self, condition: Condition<'k>, change: impl FnOnce(&mut T)) {
        let (result, _) = self.held.as_mut().expect("only `wait` takes it");
        self.kernel.if_(condition, || {
            self.kernel.wait_for_products(self.group);
            change(result);
        });
    }

    /// Waits now, and gives its `left` operand `new` values. Branches that each do so need no second operand, and no copy
    /// where they meet. [`wait`](Self::wait) must still follow.
    #[track_caller]
    pub fn refill(&self, left: &Packed<'k>, new: impl FnOnce() -> Packed<'k>) {
        self.kernel.wait_for_products(self.group);
        left.overwrite(&new());
    }

    /// Waits once a `sum` that is not negative has been computed. The assembler would move a later
    /// [`refill`](Self::refill)'s wait up, above all the work that was to overlap the product.
    #[track_caller]
    pub fn wait_after(&self, sum: Val<'k, f32>) {
        if let Some((_, Some(lease))) = &self.held {
            // This releases nothing, but the wait cannot pass it.
            lease.release_if(sum.lt(-1.0));
        }
        self.kernel.wait_for_products(self.group);
    }
}

impl<'a, 'k: 'a> InFlight<'a, 'k, Accumulator<'k>> {
    /// Starts to add `left · right` to the result.
    #[track_caller]
    pub fn add(&mut self, left: impl Into<Left<'a, 'k>>, right: Transposed<'k>) {
        let (acc, _) = self.held.as_ref().expect("only `wait` takes it");
        self.group = self.kernel.issue(Sums::Floats(&acc.registers()), left.into(), &right.into(), &1);
    }
}

impl<'a, 'k: 'a> InFlight<'a, 'k, &'a mut Accumulator<'k>> {
    /// Starts `acc += left · right` too, which is then waited for with this.
    #[track_caller]
    pub fn beside(&mut self, acc: &'a mut Accumulator<'k>, left: impl Into<Left<'a, 'k>>, right: SharedTile<'k>) {
        self.group = self.kernel.issue(Sums::Floats(&acc.registers()), left.into(), &right.into(), &1);
    }
}

impl<'k> InFlight<'_, 'k, Vec<Val<'k, i32>>> {
    /// Like [`wait`](Self::wait). The result holds the bits of the integers.
    #[track_caller]
    pub fn wait_for_bits(self) -> Accumulator<'k> {
        let kernel = self.kernel;
        let integers = self.wait();
        let mut bits = Accumulator::unset(kernel, 2 * integers.len() as u32);
        for (element, integer) in super::Element::all(bits.columns()).zip(integers) {
            bits.set(element, integer.cast());
        }
        bits
    }
}

impl<T> Drop for InFlight<'_, '_, T> {
    fn drop(&mut self) {
        assert!(self.held.is_none() || std::thread::panicking(), "a product was never waited for");
    }
}

impl Kernel {
    /// Starts `left · right`.
    #[track_caller]
    pub fn multiply<'a, 'k: 'a>(
        &'k self,
        left: impl Into<Left<'a, 'k>>,
        right: impl Into<Right<'k>>,
    ) -> InFlight<'a, 'k, Accumulator<'k>> {
        let right = right.into();
        let acc = Accumulator::unset(self, right.shape().1);
        let group = self.issue(Sums::Floats(&acc.registers()), left.into(), &right, &0);
        InFlight { kernel: self, group, held: Some((acc, right.lease)), operands: PhantomData }
    }

    /// Like [`multiply`](Self::multiply), into the registers of a `spent` accumulator.
    ///
    /// The assembler would take fresh ones, put off reading the old, and spill. It cannot if the product may add to them,
    /// which it does where `never` holds: a uniform condition that the assembler cannot tell to be false.
    #[track_caller]
    pub fn multiply_over<'a, 'k: 'a>(
        &'k self,
        (acc, never): (Accumulator<'k>, Val<'k, bool>),
        left: impl Into<Left<'a, 'k>>,
        right: impl Into<Right<'k>>,
    ) -> InFlight<'a, 'k, Accumulator<'k>> {
        let right = right.into();
        let group = self.issue(Sums::Floats(&acc.registers()), left.into(), &right, &never);
        InFlight { kernel: self, group, held: Some((acc, right.lease)), operands: PhantomData }
    }

    /// Starts `left · right` of two matrices of bytes, which it reads as signed integers whatever their dtype.
    #[track_caller]
    pub fn multiply_integers<'a, 'k: 'a>(
        &'k self,
        left: impl Into<Left<'a, 'k>>,
        right: impl Into<Right<'k>>,
    ) -> InFlight<'a, 'k, Vec<Val<'k, i32>>> {
        let right = right.into();
        let acc: Vec<_> = (0..right.shape().1 / 2).map(|_| self.register()).collect();
        let group = self.issue(Sums::Integers(&acc), left.into(), &right, &0);
        InFlight { kernel: self, group, held: Some((acc, right.lease)), operands: PhantomData }
    }

    /// Starts `acc += left · right`.
    #[track_caller]
    pub fn multiply_into<'a, 'k: 'a>(
        &'k self,
        acc: &'a mut Accumulator<'k>,
        left: impl Into<Left<'a, 'k>>,
        right: impl Into<Right<'k>>,
    ) -> InFlight<'a, 'k, &'a mut Accumulator<'k>> {
        let right = right.into();
        let group = self.issue(Sums::Floats(&acc.registers()), left.into(), &right, &1);
        InFlight { kernel: self, group, held: Some((acc, right.lease)), operands: PhantomData }
    }

    /// Like [`multiply_into`](Self::multiply_into) where the uniform `adds` holds. Elsewhere it overwrites `acc`, which so
    /// needs no clearing.
    #[track_caller]
    pub fn multiply_into_or_over<'a, 'k: 'a>(
        &'k self,
        (acc, adds): (&'a mut Accumulator<'k>, Val<'k, bool>),
        left: impl Into<Left<'a, 'k>>,
        right: impl Into<Right<'k>>,
    ) -> InFlight<'a, 'k, &'a mut Accumulator<'k>> {
        let right = right.into();
        let group = self.issue(Sums::Floats(&acc.registers()), left.into(), &right, &adds);
        InFlight { kernel: self, group, held: Some((acc, right.lease)), operands: PhantomData }
    }

    /// Adds to `acc` the product of the `operands` in each of a ring's next `count` stages, and releases those. Each product
    /// starts before the last has ended.
    #[track_caller]
    pub fn multiply_stages<'k>(
        &'k self,
        acc: &mut Accumulator<'k>,
        ring: &Reader<'k>,
        count: Val<'k, i32>,
        operands: impl FnOnce(SharedTile<'k>) -> (Left<'k, 'k>, Right<'k>),
    ) {
        // The assembler serialises the products if a path with none leads to the last wait.
        self.if_(count.gt(0).uniform(), || {
            let (step, last, mut newest) = (self.var(0), self.var(Shared(0)), None);
            let take_stage = || {
                let stage = ring.next();
                let (left, right) = operands(stage.tile());
                let group = newest.insert(self.issue(Sums::Floats(&acc.registers()), left, &right, &1));
                self.wait_for_products(group.before());
                Mbarrier(last.get()).arrive_if(self.elect() & step.get().gt(0));
                last.set(stage.empty.0);
                step.set(step.get() + 1);
                step.get().lt(count).uniform()
            };
            self.while_(take_stage, || {});
            self.wait_for_products(newest.expect("the loop has been printed"));
            Mbarrier(last.get()).arrive_if(self.elect());
        });
    }

    #[track_caller]
    fn issue<'k>(
        &'k self,
        acc: Sums<'_, 'k>,
        left: Left<'_, 'k>,
        right: &Right<'k>,
        accumulate: &dyn Display,
    ) -> Group {
        assert_eq!((left.columns(), acc.columns()), right.shape(), "the shapes of a product must fit");
        let mut dtypes = left.registers.map(InRegisters::dtype).into_iter().chain(left.shared.map(|tile| tile.dtype));
        assert!(dtypes.all(|dtype| dtype == right.tile.dtype), "the operands of a product must have one dtype");
        let tile = right.tile;
        let describe = |tile: SharedTile<'k>| (Descriptor::new(tile.start, &tile.layout, true), tile.layout);
        let (left_tile, (right_tile, _)) = (left.shared.map(describe), describe(tile));

        // An instruction must fit in the registers that a thread starts with, however many it gains later.
        let parts = match acc {
            Sums::Floats(sums) if sums.len() as u32 >= 65_536 / self.threads() && !right.transposed => {
                let (first, second) = sums.split_at(sums.len() / 2);
                vec![(Sums::Floats(first), 0), (Sums::Floats(second), tile.layout.byte(0, sums.len() as u32))]
            }
            Sums::Floats(_) | Sums::Integers(_) => vec![(acc, 0)],
        };
        let steps = (0..left.columns()).step_by(wgmma::depth(tile.dtype) as usize).enumerate();

        self.fence_products();
        for ((step, depth), &(acc, across)) in steps.flat_map(|step| parts.iter().map(move |part| (step, part))) {
            let left_step = match (left.registers, left_tile) {
                (Some(registers), _) if depth < registers.columns() => wgmma::Left::Registers(registers.step(step)),
                (_, Some((descriptor, layout))) => {
                    let start = if left.transposed { layout.byte(depth, 0) } else { layout.byte(0, depth) };
                    wgmma::Left::Shared(descriptor.at(start), left.transposed)
                }
                (_, None) => unreachable!("with no tile, the registers give the depth"),
            };
            Wgmma {
                dtype: tile.dtype,
                acc,
                left: left_step,
                right: right_tile.at(right.step_offset(depth) + across),
                right_is_mn_major: !right.transposed,
                negate: left.negated,
                accumulate: if step == 0 { accumulate } else { &1 },
            }
            .issue();
        }
        self.commit_products()
    }
}
