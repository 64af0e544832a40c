use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::segment::{self, DIRECTORY, FORMAT, Fill, HEADER_BYTES, Segment, Unreadable};
use super::{Address, FIRST_ADDRESS};
use crate::disk::{BLOCK_BYTES, Disk, File, if_present};
use crate::message::{Damage, Error, Result};

/// A long log has more segments than a process may have open files.
const OPEN_FILES: usize = 32;

/// The segment files, seen as one stream of bytes. Threads share it.
///
/// Nothing is ever written in the last segment. So if the last one holds anything, later ones
/// have gone missing.
pub(crate) struct Segments {
    disk: Arc<dyn Disk>,
    salt: u64,
    /// Each segment's capacity, by its first address.
    layout: Mutex<BTreeMap<Address, u64>>,
    /// The most recently used comes first.
    files: Mutex<VecDeque<(Address, Arc<dyn File>)>>,
}

impl Segments {
    /// Reads every segment's header and changes nothing. Lists what is missing, cut or foreign.
    ///
    /// `new_salt` serves if there is no log yet.
    pub fn survey(disk: Arc<dyn Disk>, new_salt: u64) -> Result<(Self, Vec<Damage>)> {
        let names =
            disk.list(DIRECTORY).map_err(|error| failed(&*disk, "list", DIRECTORY, error))?;
        let (mut layout, mut damage) = (BTreeMap::new(), Vec::new());
        let (mut salt, mut expected_base) = (None, None);
        for base in names.iter().filter_map(|name| segment::base_of(name)) {
            let mut report = |base, offset, problem: &str| {
                let file = disk.locate(&segment::path(base));
                damage.push(Damage { file, offset, problem: problem.into() });
            };
            if let Some(missing) = expected_base.take().filter(|expected| *expected != base) {
                report(missing, 0, "the segment is missing");
            }
            let (size, header) = read_header(&*disk, base)?;
            let held = size.saturating_sub(HEADER_BYTES);
            match header {
                Err(Unreadable::Format(found)) => {
                    return Err(Error::NewerFormat { found, supported: FORMAT });
                }
                Err(Unreadable::Damaged) => report(base, 0, "the segment's header is damaged"),
                Ok(header)
                    if header.base != base || *salt.get_or_insert(header.salt) != header.salt =>
                {
                    report(base, 0, "the segment belongs elsewhere");
                }
                Ok(header) => {
                    if held != header.capacity {
                        report(base, size, "the segment is cut short or has grown");
                    }
                    expected_base = base.checked_add(header.capacity);
                }
            }
            layout.insert(base, held);
        }
        let salt = salt.unwrap_or(new_salt);
        Ok((Self { disk, salt, layout: Mutex::new(layout), files: Mutex::default() }, damage))
    }

    pub fn disk(&self) -> &Arc<dyn Disk> {
        &self.disk
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    /// All the addresses that have a file.
    pub fn span(&self) -> Range<Address> {
        let layout = self.layout.lock();
        let start = layout.first_key_value().map_or(FIRST_ADDRESS, |(base, _)| *base);
        start..layout.last_key_value().map_or(start, |(base, capacity)| base + capacity)
    }

    /// Where the last segment starts, and so where writing must stop.
    pub fn writable_end(&self) -> Address {
        self.layout.lock().last_key_value().map_or(FIRST_ADDRESS, |(base, _)| *base)
    }

    /// The first segment that starts after `address`.
    pub fn next_base(&self, address: Address) -> Option<Address> {
        self.layout.lock().range(address + 1..).next().map(|(base, _)| *base)
    }

    /// The segment that holds `address`.
    pub fn holder(&self, address: Address) -> Option<Range<Address>> {
        let layout = self.layout.lock();
        let (base, held) = layout.range(..=address).next_back()?;
        Some(*base..base + held).filter(|segment| segment.contains(&address))
    }

    /// The first address at or after `address` that has a file.
    pub(super) fn next_held(&self, address: Address) -> Option<Address> {
        self.holder(address).map(|_| address).or_else(|| self.next_base(address))
    }

    /// Adds a segment at the end. One thread at a time may do so.
    pub fn extend(&self, capacity: u64, fill: Fill) -> Result<()> {
        self.put(self.span().end, capacity.next_multiple_of(BLOCK_BYTES), fill)
    }

    /// Replaces all the empty segments after the one that holds `head` with one of `capacity`.
    pub fn shrink_after(&self, head: Address, capacity: u64) -> Result<()> {
        let Some(next) = self.next_base(head) else { return Ok(()) };
        while self.writable_end() > next {
            self.remove(self.writable_end())?;
        }
        self.put(next, capacity.next_multiple_of(BLOCK_BYTES), Fill::Zeros)
    }

    /// Deletes the segments that end by `start`, and the torn tails that were set aside from before it.
    pub fn remove_before(&self, start: Address) -> Result<()> {
        let disk = &*self.disk;
        for (_, path) in self.torn_tails()?.into_iter().filter(|(torn, _)| torn.start < start) {
            let removed = disk.remove(&path).and_then(|()| disk.sync_directory(DIRECTORY));
            removed.map_err(|error| failed(disk, "delete", &path, error))?;
        }
        while let Some(oldest) = self.holder(self.span().start).filter(|oldest| oldest.end <= start)
        {
            self.remove(oldest.start)?;
        }
        Ok(())
    }

    /// One at a time and durably, so that a power cut leaves no hole among the segments.
    fn remove(&self, base: Address) -> Result<()> {
        self.layout.lock().remove(&base);
        self.files.lock().retain(|(open, _)| *open != base);
        let removed = self
            .disk
            .remove(&segment::path(base))
            .and_then(|()| self.disk.sync_directory(DIRECTORY));
        removed.map_err(|error| failed(&*self.disk, "delete", &segment::path(base), error))
    }

    /// Where each torn tail that was set aside lay, and its file.
    pub(super) fn torn_tails(&self) -> Result<Vec<(Range<Address>, String)>> {
        let names = self
            .disk
            .list(DIRECTORY)
            .map_err(|error| failed(&*self.disk, "list", DIRECTORY, error))?;
        Ok(names
            .iter()
            .filter_map(|name| segment::torn_range(name))
            .map(|torn| (torn.clone(), segment::torn_path(&torn)))
            .collect())
    }

    pub(super) fn put(&self, base: Address, capacity: u64, fill: Fill) -> Result<()> {
        let created = Segment { salt: self.salt, base, capacity }.create(&*self.disk, fill);
        created.map_err(|error| failed(&*self.disk, "prepare", &segment::path(base), error))?;
        self.files.lock().retain(|(open, _)| *open != base);
        self.layout.lock().insert(base, capacity);
        Ok(())
    }

    /// Fills `buffer`. What has no file reads as zeros, which no checksum accepts.
    pub fn read(&self, address: Address, buffer: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        self.each_part("read", address, buffer.len(), |file, offset, part| {
            buffer[filled..part.start].fill(0);
            filled = part.end;
            file.read_exact_at(&mut buffer[part], offset)
        })?;
        buffer[filled..].fill(0);
        Ok(())
    }

    pub(super) fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.each_part("write", address, bytes.len(), |file, offset, part| {
            file.write_all_at(&bytes[part], offset)
        })
    }

    pub(super) fn write_blocks(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.each_part("write", address, bytes.len(), |file, offset, part| {
            file.write_blocks_at(&bytes[part], offset)
        })
    }

    pub(super) fn sync(&self, range: Range<Address>) -> Result<()> {
        self.each_part("sync", range.start, (range.end - range.start) as usize, |file, _, _| {
            file.sync()
        })
    }

    /// Names the file and offset that hold `address`.
    pub fn damage(&self, address: Address, problem: impl Into<String>) -> Damage {
        let holder = self.holder(address).map(|segment| segment.start);
        let (base, offset) =
            holder.map_or((address, 0), |base| (base, address - base + HEADER_BYTES));
        Damage { file: self.disk.locate(&segment::path(base)), offset, problem: problem.into() }
    }

    /// Calls `act` with each file under a range, the offset in it, and the part of the range.
    fn each_part(
        &self,
        verb: &str,
        address: Address,
        length: usize,
        mut act: impl FnMut(&dyn File, u64, Range<usize>) -> io::Result<()>,
    ) -> Result<()> {
        let (mut at, end) = (address, address + length as u64);
        while at < end {
            let Some(Range { start: base, end: segment_end }) = self.holder(at) else {
                at = self.next_base(at).unwrap_or(end);
                continue;
            };
            let part = (at - address) as usize..(segment_end.min(end) - address) as usize;
            self.file(base)
                .and_then(|file| act(&*file, at - base + HEADER_BYTES, part))
                .map_err(|error| failed(&*self.disk, verb, &segment::path(base), error))?;
            at = segment_end;
        }
        Ok(())
    }

    fn file(&self, base: Address) -> io::Result<Arc<dyn File>> {
        let mut files = self.files.lock();
        let cached =
            files.iter().position(|(open, _)| *open == base).and_then(|at| files.remove(at));
        let file = match cached {
            Some((_, file)) => file,
            None => self.disk.open(&segment::path(base))?,
        };
        files.push_front((base, file.clone()));
        files.truncate(OPEN_FILES);
        Ok(file)
    }

    /// Makes the directory's present state durable, whatever an earlier process left half done.
    pub(super) fn settle_directory(&self) -> Result<()> {
        let disk = &*self.disk;
        let settle = || {
            disk.create_directory(DIRECTORY)?;
            if_present(disk.remove(segment::PREPARING))?;
            disk.sync_directory(DIRECTORY)?;
            disk.sync_directory("")
        };
        settle().map_err(|error| failed(disk, "prepare", DIRECTORY, error))
    }
}

fn read_header(disk: &dyn Disk, base: Address) -> Result<(u64, Result<Segment, Unreadable>)> {
    let path = segment::path(base);
    let read = || {
        let file = disk.open(&path)?;
        let (size, mut block) = (file.size()?, [0; HEADER_BYTES as usize]);
        file.read_exact_at(&mut block[..size.min(HEADER_BYTES) as usize], 0)?;
        Ok((size, Segment::decode(&block)))
    };
    read().map_err(|error| failed(disk, "read", &path, error))
}

pub(super) fn failed(disk: &dyn Disk, verb: &str, path: &str, error: io::Error) -> Error {
    Error::io(format_args!("{verb} {}", disk.locate(path).display()), error)
}
