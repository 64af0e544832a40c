//! What the log and the index hold, byte for byte. Nothing here does I/O.
//!
//! These types are encoded with postcard, which is positional. A struct's fields are fixed for
//! good; an enum may only gain variants at its end. So whatever is optional, or may yet be added,
//! is a variant in a list.

mod body;
mod entry;
mod envelope;
mod event;
mod fact;
#[cfg(test)]
mod golden;
mod route;
mod row;
mod view;

pub(crate) use body::{Body, Contents, Extent};
pub(crate) use entry::{Attempt, Ending, Entry, Phase, Pin, Term};
pub(crate) use envelope::{Parcel, Parcels};
pub(crate) use event::{Event, Finished, Totals};
pub(crate) use fact::{
    Addressee, AgentRecord, Belonging, Blob, Cancellation, Fact, FactKey, HoldMode, ScopeRecord,
};
pub(crate) use route::{Guard, Route, Rule};
pub(crate) use row::{Row, RowKey, Shared, Snapshot};
pub(crate) use view::{ContextChain, FailureNote, Joined, outcomes};

/// Appends a value's encoding.
pub(crate) fn encode_into(value: &impl serde::Serialize, out: &mut Vec<u8>) {
    *out = postcard::to_extend(value, std::mem::take(out))
        .expect("stored types encode, and a Vec takes any length");
}

pub(crate) fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

/// `None` unless the bytes are exactly one value.
pub(crate) fn decode<'a, T: serde::Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}
