//! Any bytes sent to the monitoring port are judged without a panic, and the same however they are split.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_requests_are_read_soundly(input));
