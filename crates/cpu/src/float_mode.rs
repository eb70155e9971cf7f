//! How a thread rounds, and whether it flushes subnormal numbers to zero.
//!
//! A program may change that for its own thread alone, as `torch.set_flush_denormal` does. Threads take each other's work,
//! so unless they all had the caller's mode, the result would depend on timing.

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FloatMode(u32);

impl FloatMode {
    /// Calls `work` in this mode.
    pub(crate) fn during(self, work: &dyn Fn()) {
        struct Restore(FloatMode);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.set();
            }
        }
        let own = Self::current();
        let _restore = (own != self).then(|| {
            self.set();
            Restore(own)
        });
        work();
    }
}

#[cfg(target_arch = "x86_64")]
impl FloatMode {
    pub(crate) fn current() -> Self {
        /// These record exceptions, and control nothing.
        const FLAGS: u32 = 0x3f;
        let mut mxcsr = 0u32;
        // SAFETY: it stores four bytes.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack, preserves_flags)) };
        Self(mxcsr & !FLAGS)
    }

    fn set(self) {
        // SAFETY: some thread of this program has had the mode, and runs the same code in it.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
impl FloatMode {
    pub(crate) fn current() -> Self {
        let fpcr: u64;
        // SAFETY: it only reads the register.
        unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags)) };
        Self(fpcr as u32)
    }

    fn set(self) {
        // SAFETY: some thread of this program has had the mode, and runs the same code in it.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) u64::from(self.0), options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl FloatMode {
    pub(crate) fn current() -> Self {
        Self(0)
    }

    fn set(self) {}
}
