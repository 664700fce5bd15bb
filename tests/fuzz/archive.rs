//! Any backup is refused or read in order, the same however it is cut into chunks.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_archives_are_read_soundly(input));
