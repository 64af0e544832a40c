use std::fmt;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use crate::disk::File;

const PAGE_BYTES: usize = 4096;
const CRC_BYTES: usize = 4;
/// A commit of the log may have to wait behind one sync of the index, so none is larger than this.
const SYNC_BYTES: usize = 256 << 10;
const STORED_BYTES: usize = CRC_BYTES + PAGE_BYTES;

/// Stores each of redb's pages behind a CRC of its number and bytes.
///
/// redb's ordinary reads check nothing, so on a damaged file they could panic, or miss a row and
/// let finished work run again. Under this layer redb never sees a damaged byte. The CRC comes
/// first so that it shares a sector with redb's header, the one thing that is rewritten in place.
pub(super) struct CheckedPages {
    pub file: Arc<dyn File>,
    /// Removes the file.
    pub discard: Box<dyn Fn() -> io::Result<()> + Send + Sync>,
    pub flaw: Arc<Flaw>,
    pub unsynced_bytes: AtomicUsize,
}

/// The offset and cause of the first damage met. redb reports every later call as "previous I/O
/// error", so they are kept here.
pub(super) type Flaw = Mutex<Option<(u64, &'static str)>>;

fn checksum(number: u64, page: &[u8]) -> [u8; CRC_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial(number as u32);
    hasher.update(page);
    hasher.finalize().to_le_bytes()
}

impl CheckedPages {
    fn damaged(&self, number: u64) -> BackendError {
        let offset = number.saturating_mul(STORED_BYTES as u64);
        self.flaw.lock().get_or_insert((offset, "a page fails its checksum"));
        io::Error::new(io::ErrorKind::InvalidData, format!("page {number} fails its checksum"))
            .into()
    }
}

impl StorageBackend for CheckedPages {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.size()? / STORED_BYTES as u64 * PAGE_BYTES as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (first, skipped) = (offset / PAGE_BYTES as u64, offset as usize % PAGE_BYTES);
        let mut stored = vec![0; (skipped + out.len()).div_ceil(PAGE_BYTES) * STORED_BYTES];
        match self.file.read_exact_at(&mut stored, first * STORED_BYTES as u64) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(self.damaged(first));
            }
            read => read?,
        }
        let mut filled = 0;
        for (number, stored) in (first..).zip(stored.chunks(STORED_BYTES)) {
            let (crc, page) = stored.split_at(CRC_BYTES);
            if crc != checksum(number, page) {
                return Err(self.damaged(number));
            }
            let page = if number == first { &page[skipped..] } else { page };
            let length = page.len().min(out.len() - filled);
            out[filled..filled + length].copy_from_slice(&page[..length]);
            filled += length;
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        // Only the header is less than a page, and nothing follows it in its page.
        if !offset.is_multiple_of(PAGE_BYTES as u64)
            || (offset > 0 && !data.len().is_multiple_of(PAGE_BYTES))
        {
            return Err(io::Error::other("redb wrote part of a page").into());
        }
        let first = offset / PAGE_BYTES as u64;
        let mut stored = vec![0; data.len().div_ceil(PAGE_BYTES) * STORED_BYTES];
        for ((number, stored), data) in
            (first..).zip(stored.chunks_mut(STORED_BYTES)).zip(data.chunks(PAGE_BYTES))
        {
            let (crc, page) = stored.split_at_mut(CRC_BYTES);
            page[..data.len()].copy_from_slice(data);
            crc.copy_from_slice(&checksum(number, page));
        }
        self.file.write_all_at(&stored, first * STORED_BYTES as u64)?;
        let unsynced = self.unsynced_bytes.fetch_add(stored.len(), Ordering::Relaxed);
        if unsynced >= SYNC_BYTES { self.sync_data() } else { Ok(()) }
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.file.resize(length.div_ceil(PAGE_BYTES as u64) * STORED_BYTES as u64)?;
        Ok(())
    }

    /// After a failed sync the page cache may show pages that the disk never gets. Opened again,
    /// redb would build on them, and a power cut would put older pages with good CRCs in their place.
    fn sync_data(&self) -> Result<(), BackendError> {
        self.unsynced_bytes.store(0, Ordering::Relaxed);
        let Err(error) = self.file.sync() else { return Ok(()) };
        self.flaw.lock().get_or_insert((0, "it could not be synced"));
        (self.discard)()?;
        Err(error.into())
    }
}

impl fmt::Debug for CheckedPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CheckedPages")
    }
}
