//! One file of the log: a header block, then a stretch of the stream, zeroed ahead of need.
//!
//! ```text
//! 0     8    "tapebus\n"
//! 8     u32  format version
//! 12    u32  CRC-32 of the rest of the block
//! 16    u64  the log's salt
//! 24    u64  the address of the segment's first byte, which is also its name, in hex
//! 32    u64  how many bytes of the stream it holds
//! 4096       the stream
//! ```
//!
//! The first 16 bytes mean the same in every format, so that any release can refuse a later one.

use std::io;
use std::ops::Range;

use super::Address;
use crate::disk::{Blocks, Disk, File};

pub(crate) const DIRECTORY: &str = "log";
pub(super) const PREPARING: &str = "log/preparing.tmp";
pub(super) const HEADER_BYTES: u64 = 4096;
pub(super) const FORMAT: u32 = 1;
const MAGIC: &[u8; 8] = b"tapebus\n";

pub(super) static ZEROS: [u8; 256 << 10] = [0; 256 << 10];
/// A commit may have to wait behind one write of zeros, so they are not many.
const FILL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub salt: u64,
    pub base: Address,
    pub capacity: u64,
}

/// How a new segment gets its space. Either way it reads as zeros, and a full disk is met here and
/// not in a commit.
#[derive(Clone, Copy)]
pub(crate) enum Fill {
    /// With real zeros a commit changes no metadata, which halves the cost of a small one.
    Zeros,
    /// Large commits lose less to metadata than to having every byte written twice.
    Reserved,
}

pub(super) enum Unreadable {
    Damaged,
    Format(u32),
}

pub(super) fn path(base: Address) -> String {
    format!("{DIRECTORY}/{base:016x}.seg")
}

pub(super) fn base_of(name: &str) -> Option<Address> {
    let digits = name.strip_suffix(".seg").filter(|digits| digits.len() == 16)?;
    Address::from_str_radix(digits, 16).ok().filter(|base| *base < 1 << 62)
}

pub(super) fn torn_path(torn: &Range<Address>) -> String {
    format!("{DIRECTORY}/torn-{:016x}-{:016x}", torn.start, torn.end)
}

pub(super) fn torn_range(name: &str) -> Option<Range<Address>> {
    let (start, end) = name
        .strip_prefix("torn-")?
        .split_once('-')
        .filter(|(start, end)| start.len() == 16 && end.len() == 16)?;
    Some(Address::from_str_radix(start, 16).ok()?..Address::from_str_radix(end, 16).ok()?)
}

impl Segment {
    pub fn encode(self) -> Vec<u8> {
        let mut block = [&MAGIC[..], &FORMAT.to_le_bytes(), &[0; 4]].concat();
        block.extend([self.salt, self.base, self.capacity].map(u64::to_le_bytes).as_flattened());
        block.resize(HEADER_BYTES as usize, 0);
        let crc = checksum(&block);
        block[12..16].copy_from_slice(&crc.to_le_bytes());
        block
    }

    pub fn decode(block: &[u8; HEADER_BYTES as usize]) -> Result<Self, Unreadable> {
        let word = |at| u32::from_le_bytes(std::array::from_fn(|index| block[at + index]));
        let long = |at| u64::from_le_bytes(std::array::from_fn(|index| block[at + index]));
        if !block.starts_with(MAGIC) || word(12) != checksum(block) {
            return Err(Unreadable::Damaged);
        }
        match word(8) {
            FORMAT => Ok(Self { salt: long(16), base: long(24), capacity: long(32) }),
            other => Err(Unreadable::Format(other)),
        }
    }

    /// Makes the file, durably and under its final name only once it is whole.
    pub fn create(self, disk: &dyn Disk, fill: Fill) -> io::Result<()> {
        let written = disk.create(PREPARING).and_then(|file| {
            file.write_blocks_at(Blocks::of(&self.encode()).bytes(), 0)?;
            if matches!(fill, Fill::Zeros) || !file.resize(HEADER_BYTES + self.capacity)? {
                write_zeros(&*file, HEADER_BYTES, self.capacity)?;
            }
            file.sync()
        });
        if written.is_err() {
            // It may hold the last of the disk.
            let _ = disk.remove(PREPARING);
        }
        written?;
        disk.rename(PREPARING, &path(self.base))?;
        disk.sync_directory(DIRECTORY)
    }
}

fn write_zeros(file: &dyn File, offset: u64, length: u64) -> io::Result<()> {
    let zeros = Blocks::of(&ZEROS[..FILL_BYTES]);
    (0..length).step_by(FILL_BYTES).try_for_each(|done| {
        let piece = FILL_BYTES.min((length - done) as usize);
        file.write_blocks_at(&zeros.bytes()[..piece], offset + done)
    })
}

fn checksum(block: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&block[..12]);
    hasher.update(&block[16..]);
    hasher.finalize()
}
