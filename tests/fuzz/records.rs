//! Whatever records a TLS client sends and however they are changed on their way, only authentic data comes out.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| corelay::fuzz::assert_only_authentic_records_count(script));
