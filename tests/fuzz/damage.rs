//! A stream with flipped bytes, lost sectors and cut or missing files serves nothing but what was published.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_damage_is_contained(input));
