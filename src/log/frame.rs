//! A frame: the unit that reaches the log whole or not at all.
//!
//! ```text
//! 0   u32  CRC-32 of the log's salt, the frame's address and bytes 4..20
//! 4   u32  CRC-32 of the body
//! 8   u32  length of the body; with the top bit set, of a gap that is not to be read
//! 12  u64  the address up to which the log was synced when this frame was written
//! 20       body
//! ```
//!
//! Integers are little-endian. The salt and address keep payloads and stale bytes from passing as
//! frames. A frame with no body is a marker: it only proves that all before it was synced.

use super::{Address, FIRST_ADDRESS};

pub(super) const HEADER_BYTES: usize = 20;
pub(super) const MAX_LENGTH: usize = GAP as usize - 1;
const GAP: u32 = 1 << 31;

/// A frame that passed both its checksums.
pub(crate) struct Frame<'a> {
    pub address: Address,
    /// Where the next frame starts.
    pub end: Address,
    /// All before this address was synced when the frame was written.
    pub synced: Address,
    pub body: &'a [u8],
}

impl Frame<'_> {
    pub fn body_address(&self) -> Address {
        self.address + HEADER_BYTES as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub body_crc: u32,
    pub length: u32,
    pub is_gap: bool,
    pub synced: Address,
}

impl Header {
    pub fn of(body: &[u8], synced: Address) -> Self {
        assert!(body.len() <= MAX_LENGTH, "the limits keep frames far below this");
        Self { body_crc: crc32fast::hash(body), length: body.len() as u32, is_gap: false, synced }
    }

    /// The header of a frame that spans `frame_bytes` and holds nothing.
    pub fn gap(frame_bytes: u64, synced: Address) -> Self {
        Self {
            length: frame_bytes.saturating_sub(HEADER_BYTES as u64) as u32,
            is_gap: true,
            ..Self::of(&[], synced)
        }
    }

    pub fn frame_bytes(self) -> u64 {
        HEADER_BYTES as u64 + u64::from(self.length)
    }

    pub fn encode(self, salt: u64, address: Address) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let length = self.length | if self.is_gap { GAP } else { 0 };
        bytes[4..8].copy_from_slice(&self.body_crc.to_le_bytes());
        bytes[8..12].copy_from_slice(&length.to_le_bytes());
        bytes[12..].copy_from_slice(&self.synced.to_le_bytes());
        let crc = checksum(&bytes, salt, address);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8; HEADER_BYTES], salt: u64, address: Address) -> Option<Self> {
        let word = |at| u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index]));
        let synced = u64::from_le_bytes(std::array::from_fn(|index| bytes[12 + index]));
        // The range test rules out zeros, and makes searching byte by byte cheap.
        let intact = (FIRST_ADDRESS..=address).contains(&synced)
            && word(0) == checksum(bytes, salt, address);
        intact.then(|| Self {
            body_crc: word(4),
            length: word(8) & !GAP,
            is_gap: word(8) & GAP != 0,
            synced,
        })
    }
}

fn checksum(header: &[u8; HEADER_BYTES], salt: u64, address: Address) -> u32 {
    let mut covered = [0; 32];
    covered[..8].copy_from_slice(&salt.to_le_bytes());
    covered[8..16].copy_from_slice(&address.to_le_bytes());
    covered[16..].copy_from_slice(&header[4..]);
    crc32fast::hash(&covered)
}
