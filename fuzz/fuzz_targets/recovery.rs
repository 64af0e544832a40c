//! Damages a stored bus as the input says, and opens it.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tapebus::sim::fuzz::recovery(input));
