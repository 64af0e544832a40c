use std::sync::Arc;

use super::frame::{self, Header};
use super::{Address, Fill, Frame, Segments};
use crate::disk::Disk;
use crate::message::{Result, Settings};

const BUFFER_BYTES: usize = 1 << 20;

/// Writes frames into a new log at the addresses that they had in another, with gaps for any that
/// are left out. Nothing in it may be trusted until [`LogCopy::finish`].
pub(crate) struct LogCopy {
    segments: Arc<Segments>,
    start: Address,
    buffer: Vec<u8>,
    /// Where the buffer goes.
    written: Address,
    segment_bytes: (u64, u64),
}

impl LogCopy {
    /// `start` is the address of the first frame.
    pub fn create(
        disk: Arc<dyn Disk>,
        salt: u64,
        start: Address,
        settings: &Settings,
    ) -> Result<Self> {
        let (segments, _) = Segments::survey(disk, salt)?;
        segments.settle_directory()?;
        let least = settings.min_segment_bytes.next_multiple_of(crate::disk::BLOCK_BYTES);
        segments.put(start - start % crate::disk::BLOCK_BYTES, least, Fill::Reserved)?;
        Ok(Self {
            segments: Arc::new(segments),
            start,
            buffer: Vec::new(),
            written: start,
            segment_bytes: (least, settings.max_segment_bytes.max(least)),
        })
    }

    pub fn head(&self) -> Address {
        self.written + self.buffer.len() as u64
    }

    /// Adds another log's frame. Markers and gaps are left out, and become part of a gap.
    pub fn keep(&mut self, frame: &Frame) -> Result<()> {
        if frame.body.is_empty() { Ok(()) } else { self.push(frame.address, frame.body) }
    }

    /// Adds a frame at `address`, which is the head or at least a header's length past it.
    pub fn push(&mut self, address: Address, body: &[u8]) -> Result<()> {
        while self.head() < address {
            let distance = address - self.head();
            // Half the most, so that what is left over still has room for a header.
            let length = if distance > frame::MAX_LENGTH as u64 {
                frame::MAX_LENGTH as u64 / 2
            } else {
                distance
            };
            let (head, gap) = (self.head(), Header::gap(length, self.head()));
            self.buffer.extend(gap.encode(self.segments.salt(), head));
            if gap.length > 0 {
                self.flush()?;
                self.written = head + gap.frame_bytes();
            }
        }
        assert_eq!(self.head(), address, "frames do not overlap");
        self.buffer.extend(Header::of(body, address).encode(self.segments.salt(), address));
        self.buffer.extend_from_slice(body);
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// Ends the log with a marker, and makes all of it durable.
    pub fn finish(mut self) -> Result<(Arc<Segments>, Address)> {
        self.push(self.head(), &[])?;
        self.flush()?;
        self.segments.sync(self.start..self.written)?;
        Ok((self.segments, self.written))
    }

    fn flush(&mut self) -> Result<()> {
        while self.segments.writable_end() < self.head() {
            self.segments.extend(
                ((self.head() - self.start) / 16).clamp(self.segment_bytes.0, self.segment_bytes.1),
                Fill::Reserved,
            )?;
        }
        self.segments.write(self.written, &self.buffer)?;
        self.written = self.head();
        self.buffer.clear();
        Ok(())
    }
}
