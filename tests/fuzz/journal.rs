//! Journals and redo files with any content under valid checksums are replayed or refused.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_journals_are_survived(input));
