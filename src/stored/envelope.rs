//! The stored form of a message: its id, its time, the fields that it set, and then its payload.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Contents, Entry, encode_into};
use crate::message::{Attachment, ContextRef, Json, Message, Result, Seq, Target, kind};

const POOL_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    id: &'a str,
    created_micros: i64,
    target: Cow<'a, Target>,
    fields: Vec<Field<'a>>,
}

#[derive(Serialize, Deserialize)]
enum Field<'a> {
    Kind(&'a str),
    Source(&'a str),
    TraceId(&'a str),
    ParentId(&'a str),
    TtlSeconds(f64),
    MaxRetries(u32),
    DeliverAtNanos(i128),
    ExpiresAtNanos(i128),
    OrderKey(&'a str),
    ReplyTo(Cow<'a, Target>),
    Conversation(&'a str),
    Tag(&'a str, &'a str),
    Meta(&'a str),
    After(&'a str),
    Scope(&'a str),
    Access(&'a str),
    /// The reference, the version and the size.
    Attachment(&'a str, Option<&'a str>, Option<u64>),
    ReadOnly,
}

impl Message {
    pub(crate) fn encode_into(&self, created: Timestamp, out: &mut Vec<u8>) {
        let optional = [
            (self.kind != kind::TASK_REQUEST).then_some(Field::Kind(&self.kind)),
            self.source.as_deref().map(Field::Source),
            self.trace_id.as_deref().map(Field::TraceId),
            self.parent_id.as_deref().map(Field::ParentId),
            self.ttl_seconds.map(Field::TtlSeconds),
            self.max_retries.map(Field::MaxRetries),
            self.deliver_at.map(|time| Field::DeliverAtNanos(time.as_nanosecond())),
            self.expires_at.map(|time| Field::ExpiresAtNanos(time.as_nanosecond())),
            self.order_key.as_deref().map(Field::OrderKey),
            self.reply_to.as_ref().map(|target| Field::ReplyTo(Cow::Borrowed(target))),
            self.context_ref.as_ref().map(|context| Field::Conversation(&context.conversation_id)),
            self.scope_id.as_deref().map(Field::Scope),
            self.read_only.then_some(Field::ReadOnly),
            self.meta.as_ref().map(|meta| Field::Meta(meta.as_str())),
        ];
        let tags = self.tags.iter().map(|(name, value)| Field::Tag(name, value));
        let after = self.after.iter().map(|id| Field::After(id));
        let access = self.access_scope.iter().map(|name| Field::Access(name));
        let attachments = self
            .attachments
            .iter()
            .map(|it| Field::Attachment(&it.reference, it.version.as_deref(), it.bytes));
        let fields = optional
            .into_iter()
            .flatten()
            .chain(tags)
            .chain(after)
            .chain(access)
            .chain(attachments)
            .collect();
        encode_into(
            &Envelope {
                id: &self.id,
                created_micros: created.as_microsecond(),
                target: Cow::Borrowed(&self.target),
                fields,
            },
            out,
        );
        out.extend_from_slice(self.payload.as_str().as_bytes());
    }

    /// The id in an envelope that may be damaged.
    pub(crate) fn stored_id(bytes: &[u8]) -> Option<&str> {
        postcard::take_from_bytes(bytes).ok().map(|(id, _)| id)
    }

    fn decode(stamp: Stamp, bytes: &[u8]) -> Option<Self> {
        let (envelope, payload) = postcard::take_from_bytes::<Envelope>(bytes).ok()?;
        let payload = Json::from_stored(str::from_utf8(payload).ok()?);
        let mut message = Self::new(envelope.target.into_owned(), payload).with_id(envelope.id);
        message.seq = Some(stamp.seq);
        message.priority = Some(stamp.priority);
        message.created_at = Some(Timestamp::from_microsecond(envelope.created_micros).ok()?);
        for field in envelope.fields {
            match field {
                Field::Kind(kind) => message.kind = Cow::Owned(kind.into()),
                Field::Source(name) => message.source = Some(name.into()),
                Field::TraceId(id) => message.trace_id = Some(id.into()),
                Field::ParentId(id) => message.parent_id = Some(id.into()),
                Field::TtlSeconds(seconds) => message.ttl_seconds = Some(seconds),
                Field::MaxRetries(count) => message.max_retries = Some(count),
                Field::DeliverAtNanos(time) => {
                    message.deliver_at = Some(Timestamp::from_nanosecond(time).ok()?)
                }
                Field::ExpiresAtNanos(time) => {
                    message.expires_at = Some(Timestamp::from_nanosecond(time).ok()?)
                }
                Field::OrderKey(key) => message.order_key = Some(key.into()),
                Field::ReplyTo(target) => message.reply_to = Some(target.into_owned()),
                Field::Conversation(id) => {
                    let snapshot_version = stamp.snapshot_version;
                    message.context_ref =
                        Some(ContextRef { conversation_id: id.into(), snapshot_version });
                }
                Field::Tag(name, value) => drop(message.tags.insert(name.into(), value.into())),
                Field::After(id) => message.after.push(id.into()),
                Field::Scope(id) => message.scope_id = Some(id.into()),
                Field::Access(name) => message.access_scope.push(name.into()),
                Field::Attachment(reference, version, bytes) => {
                    message.attachments.push(Attachment {
                        reference: reference.into(),
                        version: version.map(Into::into),
                        bytes,
                    });
                }
                Field::ReadOnly => message.read_only = true,
                Field::Meta(text) => message.meta = Some(Json::from_stored(text)),
            }
        }
        message.trace_id.get_or_insert_with(|| envelope.id.into());
        Some(message)
    }
}

/// The parts of a message that its entry holds, and its envelope does not.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    seq: Seq,
    priority: u8,
    snapshot_version: Option<u64>,
}

/// A message on its way to an agent.
pub(crate) enum Parcel {
    /// It is decoded on the agent's thread, not the engine's.
    Sealed(Stamp, Bytes),
    /// It had to be put together from several records.
    Open(Box<Message>),
}

/// The memory that parcels are cut from, so that each needs no allocation of its own.
#[derive(Default)]
pub(crate) struct Parcels([BytesMut; 4]);

impl Parcels {
    /// Moves on to memory that agents have done with, so that no two cores count its users at once.
    pub fn rotate(&mut self) {
        self.0.rotate_left(1);
    }
}

impl Parcel {
    /// About what it takes in memory.
    pub fn bytes(&self) -> u64 {
        let content = match self {
            Self::Sealed(_, envelope) => envelope.len(),
            Self::Open(message) => {
                message.weight()
                    + message
                        .outcomes
                        .iter()
                        .flat_map(|it| &it.result)
                        .map(Json::size)
                        .sum::<usize>()
            }
        };
        (size_of::<Message>() + content) as u64
    }

    pub fn open(self) -> Message {
        match self {
            Self::Sealed(stamp, envelope) => {
                Message::decode(stamp, &envelope).expect("the envelope passed its checksum")
            }
            Self::Open(message) => *message,
        }
    }
}

impl Entry {
    /// What its own record holds. [`Joined`](super::Joined) adds what lies in others.
    pub fn message(&self, contents: &dyn Contents) -> Result<Message> {
        Message::decode(self.stamp(), &contents.bytes(self.envelope)?)
            .ok_or_else(|| contents.damaged(self.envelope))
    }

    pub fn parcel(
        &self,
        contents: &dyn Contents,
        Parcels([pool, ..]): &mut Parcels,
    ) -> Result<Parcel> {
        let bytes = contents.bytes(self.envelope)?;
        if bytes.len() > POOL_BYTES {
            return Ok(Parcel::Sealed(self.stamp(), bytes.into_owned().into()));
        }
        if pool.capacity() < bytes.len() && !pool.try_reclaim(bytes.len()) {
            *pool = BytesMut::with_capacity(POOL_BYTES);
        }
        pool.extend_from_slice(&bytes);
        Ok(Parcel::Sealed(self.stamp(), pool.split().freeze()))
    }

    fn stamp(&self) -> Stamp {
        Stamp {
            seq: self.seq,
            priority: self.priority,
            snapshot_version: self.pin().map(|pin| pin.version),
        }
    }
}
