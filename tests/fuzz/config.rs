//! Any bytes give either settings that are valid or an error that says something. NUL bytes separate included files.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match corelay::fuzz::read_in_memory(input) {
        Ok(config) => config.validate().expect("what was read is valid"),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
