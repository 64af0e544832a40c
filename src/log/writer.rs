use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::frame::{self, Header};
use super::{Address, Segments};
use crate::disk::{BLOCK_BYTES, Blocks};
use crate::message::Result;

/// The head of the log. Frames gather in memory, and one write and one sync commit them all.
pub(crate) struct Log {
    segments: Arc<Segments>,
    /// All before this address is on disk.
    synced: Address,
    /// All before this address is on disk, or in the one group that is on its way there.
    sealed: Address,
    /// The newest bytes: some that are synced, then all that are not. It starts on a block.
    newest: Stretch,
    /// The bytes before those. The two swap when `newest` is full, so a steady load allocates nothing.
    older: Stretch,
    stretch_bytes: usize,
    /// Where the frame that is being built starts.
    open_frame: Option<Address>,
    /// The frames after `sealed`. Their headers are written last, to vouch for as much as they can.
    headers: Vec<(Address, Header)>,
    /// The last group's memory, for the next.
    spare: Blocks,
    /// A running mean.
    usual_group_bytes: u64,
}

/// Frames that are ready to be written, by any thread.
pub(crate) struct Group {
    segments: Arc<Segments>,
    frames: Range<Address>,
    /// The first repeats bytes that are synced, and the last ends in zeros.
    blocks: Blocks,
}

/// A group that would survive a power cut.
pub(crate) struct Synced(Group);

impl Group {
    /// After an error the log must not be used again: the kernel may have dropped the pages, so
    /// that a second sync would succeed falsely.
    pub fn write(self) -> Result<Synced> {
        self.segments.write_blocks(block_start(self.frames.start), self.blocks.bytes())?;
        self.segments.sync(self.frames.clone())?;
        Ok(Synced(self))
    }
}

#[derive(Default)]
struct Stretch {
    start: Address,
    bytes: Vec<u8>,
}

impl Stretch {
    fn get(&self, address: Address, length: usize) -> Option<&[u8]> {
        self.bytes.get(address.checked_sub(self.start)? as usize..)?.get(..length)
    }
}

fn block_start(address: Address) -> Address {
    address - address % BLOCK_BYTES
}

impl Log {
    pub(super) fn new(segments: Arc<Segments>, end: Address, cache_bytes: u64) -> Result<Self> {
        let mut newest =
            Stretch { start: block_start(end), bytes: vec![0; (end % BLOCK_BYTES) as usize] };
        segments.read(newest.start, &mut newest.bytes)?;
        Ok(Self {
            segments,
            synced: end,
            sealed: end,
            newest,
            older: Stretch::default(),
            stretch_bytes: (cache_bytes / 2) as usize,
            open_frame: None,
            headers: Vec::new(),
            spare: Blocks::default(),
            usual_group_bytes: 0,
        })
    }

    pub fn segments(&self) -> &Arc<Segments> {
        &self.segments
    }

    pub fn synced(&self) -> Address {
        self.synced
    }

    /// Where the next byte goes.
    pub fn head(&self) -> Address {
        self.newest.start + self.newest.bytes.len() as u64
    }

    pub fn usual_group_bytes(&self) -> u64 {
        self.usual_group_bytes
    }

    /// How large the next group is so far.
    pub fn unsealed_bytes(&self) -> u64 {
        self.head() - self.sealed
    }

    /// The address of the open frame's body, if a frame is open.
    pub fn body_address(&self) -> Option<Address> {
        self.open_frame.map(|start| start + frame::HEADER_BYTES as u64)
    }

    /// The buffer to append the open frame's body to. Opens a frame if none is open.
    pub fn body(&mut self) -> &mut Vec<u8> {
        if self.open_frame.is_none() {
            self.open_frame = Some(self.head());
            self.newest.bytes.extend([0; frame::HEADER_BYTES]);
        }
        &mut self.newest.bytes
    }

    /// Closes the open frame, if there is one, and returns its address.
    pub fn end_frame(&mut self) -> Option<Address> {
        let address = self.open_frame.take()?;
        let body =
            &self.newest.bytes[(address - self.newest.start) as usize..][frame::HEADER_BYTES..];
        self.headers.push((address, Header::of(body, self.synced)));
        Some(address)
    }

    /// Adds a frame that only proves that all before it was synced.
    pub fn mark(&mut self) {
        self.body();
        self.end_frame();
    }

    /// Makes a group of every closed frame. The last group must have been confirmed, since the two
    /// share a block.
    pub fn seal(&mut self) -> Group {
        let frames = self.synced..self.head();
        assert!(self.sealed == self.synced, "one group is written at a time");
        assert!(self.open_frame.is_none(), "a frame is committed whole");
        assert!(
            frames.end <= self.segments.writable_end(),
            "space is prepared before it is written"
        );
        for (address, header) in self.headers.drain(..) {
            let header = Header { synced: self.synced, ..header };
            self.newest.bytes[(address - self.newest.start) as usize..][..frame::HEADER_BYTES]
                .copy_from_slice(&header.encode(self.segments.salt(), address));
        }
        let mut blocks = mem::take(&mut self.spare);
        blocks.fill(&self.newest.bytes[(block_start(frames.start) - self.newest.start) as usize..]);
        self.usual_group_bytes = (15 * self.usual_group_bytes + self.unsealed_bytes()) / 16;
        self.sealed = frames.end;
        Group { segments: self.segments.clone(), frames, blocks }
    }

    pub fn confirm(&mut self, Synced(group): Synced) {
        self.synced = group.frames.end;
        if group.blocks.bytes().len() <= 4 * self.stretch_bytes {
            self.spare = group.blocks;
        }
        if self.synced - self.newest.start >= self.stretch_bytes as u64 {
            self.start_stretch();
        }
    }

    /// Returns once every closed frame would survive a power cut.
    pub fn commit(&mut self) -> Result<()> {
        self.seal().write().map(|synced| self.confirm(synced))
    }

    /// Commits a gap that takes the head to `address`, or just past it. Nothing else may be unsynced.
    pub fn skip_to(&mut self, address: Address) -> Result<()> {
        let from = self.head();
        let gap = Header::gap(address - from, self.synced);
        self.newest.bytes.extend(gap.encode(self.segments.salt(), from));
        self.commit()?;
        *self = Self::new(
            self.segments.clone(),
            from + gap.frame_bytes(),
            2 * self.stretch_bytes as u64,
        )?;
        Ok(())
    }

    fn start_stretch(&mut self) {
        mem::swap(&mut self.newest, &mut self.older);
        self.newest.start = block_start(self.synced);
        self.newest.bytes.clear();
        self.newest.bytes.extend_from_slice(
            &self.older.bytes[(self.newest.start - self.older.start) as usize..],
        );
        self.newest.bytes.shrink_to(2 * self.stretch_bytes);
    }

    /// Reads bytes that were appended, whether or not they are synced yet.
    pub fn read(&self, address: Address, length: usize) -> Result<Cow<'_, [u8]>> {
        if let Some(cached) =
            self.newest.get(address, length).or_else(|| self.older.get(address, length))
        {
            return Ok(Cow::Borrowed(cached));
        }
        let mut bytes = vec![0; length];
        self.segments.read(address, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }
}
