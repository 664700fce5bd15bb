//! Any bytes are read as WebSocket frames without a panic, and in the same way however they are split.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&seed, input)) = input.split_first() {
        corelay::fuzz::assert_frames_ignore_cuts(input, u64::from(seed));
    }
});
