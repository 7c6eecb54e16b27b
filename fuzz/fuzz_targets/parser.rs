//! Every target is this file: its name chooses the parser in `src/fuzz.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| poolhub::fuzz::run(env!("CARGO_BIN_NAME"), data));
