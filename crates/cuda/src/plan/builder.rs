//! A plan under construction.

use heedful_core::{DeviceView, Error, Layout, Result, Tensor};

use super::{Access, Plan, Step};
use crate::Card;
use crate::kernels::copy;

/// Each part of the workspace starts at a multiple of this, which suits every access.
const ALIGNMENT: usize = 128;

/// Where the builder pretends that the workspace is: far from any memory, so that a launch can tell which addresses to
/// move.
const WORKSPACE: u64 = 1 << 62;
const WORKSPACE_LIMIT: u64 = 1 << 60;

/// The steps so far, and the workspace that they use.
pub(crate) struct PlanBuilder<'a> {
    pub card: &'a Card,
    steps: Vec<Step>,
    /// Copies from stand-ins to the caller's outputs.
    last_steps: Vec<Step>,
    /// Inputs, each with a stand-in that it has been copied to.
    copies: Vec<(DeviceView, DeviceView)>,
    used: usize,
}

impl<'a> PlanBuilder<'a> {
    pub(crate) fn new(card: &'a Card) -> Self {
        Self { card, steps: Vec::new(), last_steps: Vec::new(), copies: Vec::new(), used: 0 }
    }

    pub(crate) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// Takes room in the workspace for `count` of `T`.
    pub(crate) fn reserve<T>(&mut self, count: u128) -> Result<u64> {
        let start = self.used.next_multiple_of(ALIGNMENT);
        let bytes = count.saturating_mul(size_of::<T>() as u128).saturating_add(start as u128);
        let fitting = usize::try_from(bytes).ok().filter(|&bytes| (bytes as u64) < WORKSPACE_LIMIT);
        self.used = fitting.ok_or(Error::OutOfMemory { what: "the workspace", bytes })?;
        Ok(WORKSPACE + start as u64)
    }

    /// Takes room for `count` words, and clears them.
    pub(crate) fn zeros(&mut self, count: usize) -> Result<u64> {
        let address = self.reserve::<u32>(count as u128)?;
        self.fill(address, 0, count);
        Ok(address)
    }

    pub(crate) fn fill(&mut self, address: u64, word: u32, count: usize) {
        if count > 0 {
            self.push(Step::Fill { address, word, count });
        }
    }

    /// Sets an output of any layout to zero.
    pub(crate) fn clear(&mut self, tensor: &DeviceView) -> Result<()> {
        let (layout, word) = (tensor.layout(), size_of::<u32>());
        let bytes = layout.len() * layout.dtype().size();
        if layout.span() == (0..layout.len() as isize) && (tensor.address() as usize | bytes).is_multiple_of(word) {
            self.fill(tensor.address(), 0, bytes / word);
        } else {
            let zero = Layout::strided(layout.dtype(), layout.shape(), [0; 4])?;
            let zero = DeviceView::new(self.zeros(1)?, zero)?;
            self.push(copy::step(self.card, &zero, tensor));
        }
        Ok(())
    }

    /// `given`, or a copy of it, padded with zeros, if a kernel cannot reach it where it lies.
    pub(crate) fn input(&mut self, access: Access, given: &DeviceView) -> Result<DeviceView> {
        let serves = |(source, copy): &&(_, _)| source == given && access.takes(copy);
        if let Some(&(_, copy)) = self.copies.iter().find(serves) {
            return Ok(copy);
        }
        let Some(stand_in) = self.stand_in(access, given)? else { return Ok(*given) };
        self.copies.push((*given, stand_in));
        if stand_in.layout().shape() != given.layout().shape() {
            self.clear(&stand_in)?;
        }
        self.push(copy::step(self.card, given, &stand_in));
        Ok(stand_in)
    }

    /// `given`, or a stand-in that is copied to it at the end.
    pub(crate) fn output(&mut self, given: &DeviceView) -> Result<DeviceView> {
        let Some(stand_in) = self.stand_in(Access::Output, given)? else { return Ok(*given) };
        self.last_steps.push(copy::step(self.card, &stand_in, given));
        Ok(stand_in)
    }

    pub(crate) fn finish(mut self) -> Plan {
        self.steps.append(&mut self.last_steps);
        // The driver refuses a grid with no CTA, which an empty tensor gives.
        self.steps.retain(|step| !matches!(step, Step::Launch { ctas: 0, .. }));
        let workspace_bytes = if self.used == 0 { 0 } else { self.used + ALIGNMENT - 1 };
        Plan { steps: self.steps.into(), workspace_bytes, seed: None }
    }

    fn stand_in(&mut self, access: Access, given: &DeviceView) -> Result<Option<DeviceView>> {
        let Some(layout) = access.stand_in(given)? else { return Ok(None) };
        let elements = layout.shape()[0] as u128 * layout.strides()[0] as u128;
        DeviceView::new(self.reserve::<u8>(elements * layout.dtype().size() as u128)?, layout).map(Some)
    }
}

/// Where the builder's `address` lies once the workspace is known.
pub(super) fn relocated(address: u64, workspace: u64) -> u64 {
    if address.abs_diff(WORKSPACE) <= WORKSPACE_LIMIT {
        address.wrapping_sub(WORKSPACE).wrapping_add(workspace.next_multiple_of(ALIGNMENT as u64))
    } else {
        address
    }
}
