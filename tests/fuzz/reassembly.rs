//! A TCP stream gives the same operations however it is cut, reordered and retransmitted.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&seed, stream)) = input.split_first() {
        corelay::fuzz::assert_delivery_does_not_matter(stream, u64::from(seed));
    }
});
