//! The body of a log frame: all that one command did.
//!
//! ```text
//! i64  bus time, in microseconds
//! then any number of items:
//!   u32  the item's length, with the top bit set for content
//!        an event, or content
//! ```
//!
//! Content is what users wrote: envelopes, results, errors and contexts. It stays in the log, and
//! events point at it by its offset in the body.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Event, decode, encode_into};
use crate::message::{Error, Json, Result, Time};

const CONTENT: u32 = 1 << 31;

/// Where a piece of content lies. In a stored event `address` counts from the frame's body;
/// everywhere else it is a log address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub address: u64,
    pub length: u32,
    /// Lets the content be checked without reading its whole frame.
    #[serde(with = "postcard::fixint::le")]
    pub crc: u32,
}

/// Something that content can be read from.
pub(crate) trait Contents {
    fn unchecked(&self, extent: Extent) -> Result<Cow<'_, [u8]>>;

    /// The error for content that is not what was written.
    fn damaged(&self, extent: Extent) -> Error;

    fn bytes(&self, extent: Extent) -> Result<Cow<'_, [u8]>> {
        let bytes = self.unchecked(extent)?;
        if crc32fast::hash(&bytes) == extent.crc { Ok(bytes) } else { Err(self.damaged(extent)) }
    }

    fn json(&self, extent: Extent) -> Result<Json> {
        str::from_utf8(&self.bytes(extent)?)
            .map(Json::from_stored)
            .map_err(|_| self.damaged(extent))
    }
}

/// A frame's body, decoded.
pub(crate) struct Body {
    pub address: u64,
    pub time: Time,
    pub events: Vec<Event>,
}

impl Body {
    pub fn begin(out: &mut Vec<u8>, time: Time) {
        out.extend(time.0.to_le_bytes());
    }

    pub fn push_event(out: &mut Vec<u8>, event: &Event) {
        push_item(out, 0, |out| encode_into(event, out));
    }

    /// `body_bytes` is how long the body is so far.
    pub fn push_content(
        out: &mut Vec<u8>,
        body_bytes: u64,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> Extent {
        let content = push_item(out, CONTENT, write);
        Extent {
            address: body_bytes + 4,
            length: content.len() as u32,
            crc: crc32fast::hash(content),
        }
    }

    /// Decodes the body that lies at `address`, and points its extents at the log.
    pub fn decode(bytes: &[u8], address: u64) -> Option<Self> {
        let (time, mut rest) = bytes.split_first_chunk()?;
        let mut events = Vec::new();
        while !rest.is_empty() {
            let (header, after) = rest.split_first_chunk()?;
            let header = u32::from_le_bytes(*header);
            let (item, after) = after.split_at_checked((header & !CONTENT) as usize)?;
            if header & CONTENT == 0 {
                events.push(decode::<Event>(item)?.located(address));
            }
            rest = after;
        }
        Some(Self { address, time: Time(i64::from_le_bytes(*time)), events })
    }
}

fn push_item(out: &mut Vec<u8>, flag: u32, write: impl FnOnce(&mut Vec<u8>)) -> &[u8] {
    let start = out.len();
    out.extend([0; 4]);
    write(out);
    let (header, item) = out[start..].split_at_mut(4);
    header.copy_from_slice(&(item.len() as u32 | flag).to_le_bytes());
    item
}
