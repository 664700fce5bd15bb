//! An OCSP response counts only if its signer may speak for the issuer, and no damage changes what it says.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_only_signed_answers_count(input));
