//! Finds where the log ends, and tells a torn tail from corruption.

use std::ops::Range;
use std::sync::Arc;

use super::segment::{DIRECTORY, ZEROS, torn_path};
use super::segments::failed;
use super::{Address, Frame, Log, Scanner, Segments};
use crate::message::{Damage, Error, Result};

/// A walk through the log, from a known frame to wherever intact frames stop.
pub(crate) struct Recovery<'a> {
    segments: &'a Arc<Segments>,
    scanner: Scanner<'a>,
    /// Where the next frame should be.
    position: Address,
    /// All before this address is known to have been synced.
    proven: Address,
}

/// What lies where the intact frames stop.
pub(crate) enum Stop {
    /// Only zeros.
    End,
    /// Part of a group that was never confirmed.
    TornTail(Range<Address>),
    /// Something that was synced, and so may have been confirmed, cannot be read.
    Corrupt(Damage),
}

impl<'a> Recovery<'a> {
    /// Starts at `from`, or else at the oldest frame. `proven` is what a checkpoint vouches for.
    pub fn new(
        segments: &'a Arc<Segments>,
        from: Option<Address>,
        proven: Address,
    ) -> Result<Self> {
        let mut scanner = Scanner::new(segments);
        let position = from.map_or_else(|| scanner.first_frame(), Ok)?;
        Ok(Self { segments, scanner, position, proven: proven.max(position) })
    }

    pub fn position(&self) -> Address {
        self.position
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let frame = self.scanner.frame(self.position)?;
        if let Some(frame) = &frame {
            self.position = frame.end;
            self.proven = self.proven.max(frame.synced);
        }
        Ok(frame)
    }

    /// Moves past a damaged stretch, to the next frame header. False if there is none.
    pub fn skip_damage(&mut self) -> Result<bool> {
        let next = self.scanner.next_header(self.position + 1)?;
        self.position = next.map_or(self.position, |(address, _)| address);
        Ok(next.is_some())
    }

    /// The frame at which the walk stopped, if its header is intact. Its body fails its checksum.
    pub fn damaged_frame(&mut self) -> Result<Option<Frame<'_>>> {
        Ok(self.scanner.unchecked_frame(self.position)?.map(|(frame, _)| frame))
    }

    /// Examines all that follows the last intact frame.
    ///
    /// The sectors of one group reach the disk in any order, so an intact frame after a bad one
    /// proves nothing by being there. What counts is whether it says that the bad one was synced.
    pub fn examine(&mut self) -> Result<Stop> {
        let (stop, writable_end) = (self.position, self.segments.writable_end());
        let is_blank = self.scanner.next_written(stop)?.is_none();
        let (mut proven, mut reached) = (self.proven, stop);
        while !is_blank && proven <= stop {
            let Some((address, header)) = self.scanner.next_header(reached)? else { break };
            proven = proven.max(header.synced);
            reached = address + header.frame_bytes();
        }
        let corrupt = |address, problem| Stop::Corrupt(self.segments.damage(address, problem));
        Ok(match (proven > stop, reached > writable_end, is_blank) {
            (true, _, true) => {
                corrupt(stop, "the log ends here, but the index shows that more was confirmed")
            }
            (true, _, false) => corrupt(stop, "a record that was confirmed fails its checksum"),
            (false, true, _) => corrupt(self.segments.span().end, "the segment is missing"),
            (false, false, true) => Stop::End,
            (false, false, false) => Stop::TornTail(stop..self.written_end(stop)?),
        })
    }

    fn written_end(&mut self, mut end: Address) -> Result<Address> {
        while let Some(written) = self.scanner.next_written(end)? {
            let stretch = self.scanner.bytes(written, ZEROS.len())?;
            end = written + stretch.iter().rposition(|byte| *byte != 0).unwrap_or(0) as u64 + 1;
        }
        Ok(end)
    }

    /// Makes the disk agree with what was read, and returns the log, ready to append.
    pub fn finish(mut self, cache_bytes: u64) -> Result<Log> {
        let stop = self.examine()?;
        let (segments, end) = (self.segments, self.position);
        match stop {
            Stop::Corrupt(damage) => return Err(Error::Corrupt(damage)),
            Stop::End => segments.settle_directory()?,
            Stop::TornTail(torn) => {
                segments.settle_directory()?;
                self.set_aside(torn)?;
            }
        }
        // Stale frames must not be found behind the ones that are about to be written. The file
        // that was set aside says how far to go: after a failed sync, the page cache may show
        // zeros that the disk does not hold.
        let torn_ends = segments
            .torn_tails()?
            .into_iter()
            .filter(|(torn, _)| torn.start == end)
            .map(|(torn, _)| torn.end);
        let torn_end = torn_ends.fold(end, Address::max).min(segments.span().end);
        for at in (end..torn_end).step_by(ZEROS.len()) {
            segments.write(at, &ZEROS[..ZEROS.len().min((torn_end - at) as usize)])?;
        }
        // Likewise, frames that no later one vouches for may be in the page cache alone.
        for at in (self.proven..end).step_by(ZEROS.len()) {
            segments.write(at, self.scanner.bytes(at, ZEROS.len().min((end - at) as usize))?)?;
        }
        segments.sync(self.proven..torn_end)?;
        Log::new(segments.clone(), end, cache_bytes)
    }

    fn set_aside(&mut self, torn: Range<Address>) -> Result<()> {
        let disk = self.segments.disk();
        let path = torn_path(&torn);
        let file = disk.create(&path).map_err(|error| failed(&**disk, "create", &path, error))?;
        let mut copied = Ok(());
        for at in torn.clone().step_by(ZEROS.len()) {
            let bytes = self.scanner.bytes(at, ZEROS.len().min((torn.end - at) as usize))?;
            copied = copied.and_then(|()| file.write_all_at(bytes, at - torn.start));
        }
        // None of it was confirmed, so a full disk may cost the copy but not the opening.
        match copied.and_then(|()| file.sync()).and_then(|()| disk.sync_directory(DIRECTORY)) {
            Ok(()) => tracing::info!(file = path, "set aside an unconfirmed, torn write"),
            Err(error) => {
                tracing::warn!(%error, "could not keep a copy of an unconfirmed, torn write")
            }
        }
        Ok(())
    }
}
