//! What a route, a leaf node or a gateway sends reads the same however it is cut, and is passed on unchanged.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| corelay::fuzz::assert_links_are_read_soundly(input));
