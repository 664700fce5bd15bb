//! Any bytes are read as an S2 stream within the limit on memory, and in the same way however they are split. Whatever
//! is compressed reads back.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&seed, input)) = input.split_first() {
        corelay::fuzz::assert_s2_streams_are_read_soundly(input, u64::from(seed));
    }
});
