//! The stand-in `libcudart`: nothing but stubs that jump into the stand-in driver, so the two share one connection.

#![no_std]

core::arch::global_asm!(include_str!(env!("STUBS")));
