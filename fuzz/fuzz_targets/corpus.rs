//! Reads the input as a corpus and as transcripts. Whatever is written from it must read back.

#![no_main]

use std::io::{self, Cursor, Write};
use std::sync::{Arc, Mutex};

use tapebus::corpus::{ChatImport, Reader, Writer};

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Vec<u8>>>);

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let written = Shared::default();
    let mut writer = Writer::new(written.clone()).unwrap();
    for (_, line) in Reader::new(Cursor::new(input.to_vec())).map_while(Result::ok) {
        writer.write(line).unwrap();
    }
    for path in [None, Some("$..traj")] {
        let mut import = ChatImport::default();
        import.messages_at = path.map(Into::into);
        let _ = import.run(Cursor::new(input.to_vec()), &mut writer);
    }
    writer.finish().unwrap();
    let corpus = written.0.lock().unwrap().clone();
    Reader::new(Cursor::new(corpus)).for_each(|line| drop(line.unwrap()));
});
