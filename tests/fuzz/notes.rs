//! Any notes are refused or read, and a consumer's progress is written back as it was read.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_notes_are_read_soundly(input));
