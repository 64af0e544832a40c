//! Peers that only append, and so can be measured only against publishing.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use hdrhistogram::Histogram;
use okaywal::{Configuration, LogVoid};

use crate::workload::{Load, Measured};

const BLOCK_BYTES: usize = 4096;
const FILE_BYTES: usize = 64 << 20;

/// A thread for each caller, as its group commit expects. It keeps nothing, so it reuses its files.
pub fn okaywal(load: Load, directory: &Path) -> Result<Measured> {
    let log = Configuration::default_for(directory)
        .preallocate_bytes(16 << 20)
        .checkpoint_after_bytes(15 << 20)
        .buffer_bytes(256 << 10)
        .open(LogVoid)?;
    let payload = vec![b'x'; load.bytes];
    let measured = on_threads(load, |_| {
        let mut entry = log.begin_entry()?;
        entry.write_chunk(&payload)?;
        entry.commit().map(drop)
    });
    log.shutdown()?;
    measured
}

/// One block at a time over written zeros, past the page cache, and a sync: the least that any
/// confirmed write can cost.
pub fn disk(load: Load, directory: &Path) -> Result<Measured> {
    let path = directory.join("blocks");
    std::fs::write(&path, vec![0; FILE_BYTES])?;
    File::open(&path)?.sync_all()?;
    let mut options = OpenOptions::new();
    #[cfg(target_os = "linux")]
    options.custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32);
    let (file, memory) = (options.write(true).open(&path)?, [b'x'; 2 * BLOCK_BYTES]);
    let block = &memory[memory.as_ptr().align_offset(BLOCK_BYTES)..][..BLOCK_BYTES];
    on_threads(load, |count| {
        file.write_all_at(block, count * BLOCK_BYTES as u64 % FILE_BYTES as u64)?;
        file.sync_data()
    })
}

/// `append` is told how often its thread has called it.
fn on_threads(load: Load, append: impl Fn(u64) -> std::io::Result<()> + Sync) -> Result<Measured> {
    let (started, mut all) = (Instant::now(), Histogram::new(3)?);
    let call = || {
        let mut latencies = Histogram::<u64>::new(3)?;
        while started.elapsed() < load.duration {
            let called = Instant::now();
            append(latencies.len())?;
            latencies.record(called.elapsed().as_micros() as u64)?;
        }
        anyhow::Ok(latencies)
    };
    std::thread::scope(|scope| {
        let callers: Vec<_> = (0..load.callers).map(|_| scope.spawn(call)).collect();
        for caller in callers {
            all.add(caller.join().expect("a caller panicked")?)?;
        }
        Ok(Measured::of(&all, started.elapsed()))
    })
}
