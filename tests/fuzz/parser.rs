//! Any bytes decode without a panic, and to the same operations however they are split.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&seed, input)) = input.split_first() {
        corelay::fuzz::assert_cuts_do_not_matter(input, u64::from(seed));
    }
});
