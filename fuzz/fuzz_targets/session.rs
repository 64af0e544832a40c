//! Sends each line of the input to a real broker, as an agent's frame.

#![no_main]

use tapebus::session::Frame;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frames = input.split(|byte| *byte == b'\n').filter_map(Frame::parse);
    tapebus::sim::fuzz::commands(frames.filter_map(|frame| frame.command.ok()).collect());
});
