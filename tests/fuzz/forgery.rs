//! Records, indexes and checkpoints with any content under valid checksums are refused, or read in order.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_forgery_is_survived(input));
