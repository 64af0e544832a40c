use std::ops::Range;

use super::frame::{self, Header};
use super::segment::ZEROS;
use super::{Address, FIRST_ADDRESS, Frame, Segments};
use crate::message::Result;

const WINDOW_BYTES: usize = ZEROS.len();

/// Reads frames through a sliding window.
pub(crate) struct Scanner<'a> {
    segments: &'a Segments,
    span: Range<Address>,
    window: Vec<u8>,
    window_start: Address,
}

impl<'a> Scanner<'a> {
    pub fn new(segments: &'a Segments) -> Self {
        Self { segments, span: segments.span(), window: Vec::new(), window_start: 0 }
    }

    /// Where reading the whole log begins. Once old segments are gone, the first one left may
    /// start in the middle of a frame.
    pub fn first_frame(&mut self) -> Result<Address> {
        match self.span.start {
            FIRST_ADDRESS => Ok(FIRST_ADDRESS),
            start => Ok(self.next_header(start)?.map_or(start, |(address, _)| address)),
        }
    }

    /// The frame at `address`, if an intact one is there.
    pub fn frame(&mut self, address: Address) -> Result<Option<Frame<'_>>> {
        let frame = self.unchecked_frame(address)?;
        Ok(frame.filter(|(frame, crc)| crc32fast::hash(frame.body) == *crc).map(|(frame, _)| frame))
    }

    /// A frame whose header is intact, and the CRC that its body should have.
    pub(super) fn unchecked_frame(&mut self, address: Address) -> Result<Option<(Frame<'_>, u32)>> {
        let Some(header) = self.header(address)? else { return Ok(None) };
        let end = address + header.frame_bytes();
        if end > self.span.end {
            return Ok(None);
        }
        let length = if header.is_gap { 0 } else { header.length as usize };
        let body = self.bytes(address + frame::HEADER_BYTES as u64, length)?;
        Ok(Some((Frame { address, end, synced: header.synced, body }, header.body_crc)))
    }

    pub(super) fn header(&mut self, address: Address) -> Result<Option<Header>> {
        let salt = self.segments.salt();
        let bytes = self.bytes(address, frame::HEADER_BYTES)?;
        Ok(bytes.first_chunk().and_then(|bytes| Header::decode(bytes, salt, address)))
    }

    /// Searches byte by byte for the first intact header at or after `from`.
    pub(super) fn next_header(&mut self, mut from: Address) -> Result<Option<(Address, Header)>> {
        let salt = self.segments.salt();
        while let Some(written) = self.next_written(from)? {
            // A header may start with zeros.
            let start = written.saturating_sub(frame::HEADER_BYTES as u64).max(from);
            let stretch = self.bytes(start, 4096 + frame::HEADER_BYTES - 1)?;
            let found =
                stretch.windows(frame::HEADER_BYTES).zip(start..).find_map(|(bytes, address)| {
                    Some((address, Header::decode(bytes.first_chunk()?, salt, address)?))
                });
            if found.is_some() {
                return Ok(found);
            }
            from = start + 4096;
        }
        Ok(None)
    }

    /// The first byte at or after `from` that is not zero.
    pub(super) fn next_written(&mut self, mut from: Address) -> Result<Option<Address>> {
        while let Some(start) = self.segments.next_held(from) {
            let stretch = self.bytes(start, ZEROS.len())?;
            if stretch != ZEROS {
                return Ok(stretch.iter().position(|byte| *byte != 0).map(|at| start + at as u64));
            }
            from = start + ZEROS.len() as u64;
        }
        Ok(None)
    }

    pub(super) fn bytes(&mut self, address: Address, length: usize) -> Result<&[u8]> {
        let window_end = self.window_start + self.window.len() as u64;
        if address < self.window_start || address + length as u64 > window_end {
            let ahead = self.span.end.saturating_sub(address).min(WINDOW_BYTES as u64);
            self.window.resize(length.max(ahead as usize), 0);
            self.window_start = address;
            self.segments.read(address, &mut self.window)?;
        }
        Ok(&self.window[(address - self.window_start) as usize..][..length])
    }
}
