//! The GPUs that the driver sees, and their contexts.

use std::ffi::c_int;

use heedful_core::Result;

use super::api::{Api, Handle, call, text};
use super::{Card, cu};
use crate::Family;

impl Api {
    /// Every GPU that the driver sees.
    pub(crate) fn cards(&self) -> Result<Vec<Card>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, 0, cuDeviceGetCount(&mut count)) }?;
        (0..count as usize).map(|ordinal| self.card(ordinal)).collect()
    }

    fn device(&self, ordinal: usize) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, ordinal, cuDeviceGet(&mut device, ordinal as c_int)) }.map(|()| device)
    }

    fn card(&self, ordinal: usize) -> Result<Card> {
        let device = self.device(ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(self, ordinal, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
        };
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the pointers are to locals, of the size given.
        unsafe {
            call!(self, ordinal, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            call!(self, ordinal, cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let compute_capability =
            (attribute(cu::DEVICE_COMPUTE_CAPABILITY_MAJOR)?, attribute(cu::DEVICE_COMPUTE_CAPABILITY_MINOR)?);
        Ok(Card {
            ordinal,
            emulates: None,
            name: text(&name),
            compute_capability,
            family: Family::chosen(compute_capability)?,
            multiprocessors: attribute(cu::DEVICE_MULTIPROCESSOR_COUNT)?,
            memory_bytes,
        })
    }

    /// The card of this thread's current context, and that context.
    pub(crate) fn current_context(&self) -> Result<Option<(Card, Handle)>> {
        let (mut context, mut device) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(self, 0, cuCtxGetCurrent(&mut context))?;
            if context == 0 {
                return Ok(None);
            }
            call!(self, 0, cuCtxGetDevice(&mut device))?;
        }
        Ok(self.cards()?.into_iter().find(|card| self.device(card.ordinal) == Ok(device)).map(|card| (card, context)))
    }

    /// The context that the runtime API uses, and so PyTorch. It is kept for the life of the process.
    pub(crate) fn primary_context(&self, card: &Card) -> Result<Handle> {
        let (mut context, device) = (0, self.device(card.ordinal)?);
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, card.ordinal, cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| context)
    }
}
