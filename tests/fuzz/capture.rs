//! Any bytes are dissected without a panic, as a capture file and as a script of TCP segments.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_captures_are_survived(input));
