//! Any request to JetStream gets a well-formed refusal, or settings that survive being stored.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::internals::assert_requests_are_judged_soundly(input));
