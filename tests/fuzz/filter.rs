//! Any text is a display filter or gets a one-line error, and a filter selects just what its negation does not.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| corelay::fuzz::assert_filters_are_read_soundly(text));
