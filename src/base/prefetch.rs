//! A hint that has the CPU fetch memory while it goes on with other work.
#![allow(unsafe_code)]

/// Starts to fetch the cache line in which `value` begins. Unlike a load, it holds up no later instruction.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    let address = std::ptr::from_ref(value);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, and it neither faults nor changes memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    _ = address;
}
