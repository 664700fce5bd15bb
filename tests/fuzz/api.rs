//! Any request to JetStream gets a well-formed refusal, or settings that survive being stored.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_requests_are_judged_soundly(input));
