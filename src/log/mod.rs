//! The append-only log: one stream of checksummed frames, cut into segment files.
//!
//! It knows nothing of what a frame means.

mod copy;
mod frame;
mod recovery;
mod scanner;
mod segment;
mod segments;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use copy::LogCopy;
pub(crate) use frame::Frame;
pub(crate) use recovery::{Recovery, Stop};
pub(crate) use scanner::Scanner;
pub(crate) use segment::{DIRECTORY, Fill};
pub(crate) use segments::Segments;
pub(crate) use writer::{Log, Synced};

/// A byte's place in the stream. Addresses only grow, and are never reused.
pub(crate) type Address = u64;

/// Where a new log starts. In the first segment, an address is then also a file offset.
pub(crate) const FIRST_ADDRESS: Address = segment::HEADER_BYTES;
