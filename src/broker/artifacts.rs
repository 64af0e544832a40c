//! Artifacts: large or binary content, in chunks that are each stored once.
//!
//! A name points at a *blob*, which lists chunks. A message pins the blob, so giving the name new
//! content changes nothing that was already published.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::{Answer, Broker, Turn};
use crate::message::{
    Artifact, Attachment, Caller, Data, Error, Json, Key, Message, Name, Part, Reply, Result, Seq,
    Time,
};
use crate::stored::{Belonging, Blob, Event, Extent, Fact, FactKey, Row, RowKey, Shared, encode};

/// How long an uploaded piece waits to be made part of an artifact.
const UPLOAD_TIME: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Chunks {
    /// How many blobs and uploads hold each.
    holders: HashMap<Key, u64>,
    /// By token, oldest first. A token stands in for a chunk's key, which would let anyone who can
    /// guess some content learn whether it is stored.
    uploads: BTreeMap<(Time, u64), Upload>,
}

struct Upload {
    chunk: Key,
    bytes: u64,
    by: (Name, Option<Name>),
}

impl Chunks {
    pub fn hold(&mut self, chunk: Key) {
        *self.holders.entry(chunk).or_default() += 1;
    }

    fn let_go(&mut self, chunk: Key) {
        match self.holders.get_mut(&chunk) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.holders.remove(&chunk),
        }
    }

    pub fn is_held(&mut self, chunk: Key, now: Time) -> bool {
        self.expire_uploads(now);
        self.holders.contains_key(&chunk)
    }

    fn expire_uploads(&mut self, now: Time) {
        while let Some(oldest) =
            self.uploads.first_entry().filter(|oldest| oldest.key().0 + UPLOAD_TIME <= now)
        {
            let chunk = oldest.remove().chunk;
            self.let_go(chunk);
        }
    }
}

pub(super) fn stored_chunk(turn: &mut Turn, chunk: Key) -> Result<Option<Extent>> {
    Ok(turn
        .tape
        .row(&RowKey::Chunk(chunk))?
        .and_then(|row| if let Row::Chunk(extent) = row { Some(extent) } else { None }))
}

fn parse_token(token: &str) -> Option<(Time, u64)> {
    let (time, number) = Key::from_hex(token)?.halves();
    Some((Time(time as i64), number))
}

impl Broker {
    pub(super) fn put_part(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        data: &[u8],
    ) -> Result<String> {
        if data.len() > Data::PART_BYTES {
            return Err(Error::Invalid(format!(
                "data: a part holds at most {} bytes",
                Data::PART_BYTES
            )));
        }
        let chunk = Key::of_bytes(&[&caller.namespace], data);
        if stored_chunk(turn, chunk)?.is_none() {
            let content = turn.tape.attach(&mut |out| out.extend_from_slice(data));
            self.emit(turn, Event::ChunkStored { chunk, content });
        }
        let (now, number) = (turn.now.time, self.random.u64(..));
        self.chunks.expire_uploads(now);
        self.chunks.hold(chunk);
        self.chunks.uploads.insert(
            (now, number),
            Upload {
                chunk,
                bytes: data.len() as u64,
                by: (caller.namespace.clone(), caller.agent.clone()),
            },
        );
        Ok(format!("{:016x}{number:016x}", now.0))
    }

    pub(super) fn put_artifact(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        artifact: &Artifact,
        tokens: &[String],
    ) -> Result<Attachment> {
        self.settings.check_name("name", &artifact.name)?;
        self.settings.check_names("access_scope", &artifact.access_scope)?;
        let scope = artifact
            .scope_id
            .as_ref()
            .map(|scope| self.require_member(caller, scope).map(|scope| scope.key))
            .transpose()?;
        let name = caller.key(&artifact.name);
        if self.current_blob(name).is_some_and(|blob| !self.may_open(caller, &blob.guard)) {
            return Err(Error::Conflict(format!("name: {:?} is already used", artifact.name)));
        }
        let upload = |token: &String| {
            let upload = parse_token(token).and_then(|token| self.chunks.uploads.get(&token));
            let upload = upload.filter(|upload| {
                (&upload.by.0, &upload.by.1) == (&caller.namespace, &caller.agent)
            });
            upload.ok_or_else(|| {
                Error::NotFound(format!(
                    "the part {token:?}, which lasts an hour, one use or until a restart,"
                ))
            })
        };
        let uploads: Vec<&Upload> = tokens.iter().map(upload).collect::<Result<_>>()?;
        let (bytes, chunks) = (
            uploads.iter().map(|upload| upload.bytes).sum(),
            uploads.iter().map(|upload| upload.chunk).collect::<Vec<_>>(),
        );
        self.settings.check_artifact_size(bytes)?;

        let guard = self.guard(caller, caller.agent.as_deref(), scope, &artifact.access_scope);
        let key = Key::of_bytes(&[], &encode(&(name, &chunks, &guard)));
        if self.blob(key).is_none() {
            chunks.iter().for_each(|chunk| self.chunks.hold(*chunk));
        }
        for upload in tokens.iter().filter_map(|token| parse_token(token)).collect::<Vec<_>>() {
            self.chunks
                .uploads
                .remove(&upload)
                .into_iter()
                .for_each(|upload| self.chunks.let_go(upload.chunk));
        }
        self.note(
            turn,
            Fact::Blob(Blob { key, name, bytes, chunks, guard, written: turn.now.time }),
        );
        self.note(turn, Fact::Artifact { name, blob: key });
        scope
            .into_iter()
            .for_each(|scope| self.note(turn, Fact::InScope(scope, Belonging::Artifact(name))));
        Ok(Attachment {
            version: Some(key.to_hex()),
            bytes: Some(bytes),
            ..Attachment::new(&format!("{}{}", Attachment::PREFIX, artifact.name))
        })
    }

    pub(super) fn blob(&self, key: Key) -> Option<&Blob> {
        self.ledger
            .fact(&FactKey::Blob(key))
            .and_then(|fact| if let Fact::Blob(blob) = fact { Some(blob) } else { None })
    }

    fn current_blob(&self, name: Key) -> Option<&Blob> {
        self.ledger.fact(&FactKey::Artifact(name)).and_then(|fact| {
            if let Fact::Artifact { blob, .. } = fact { self.blob(*blob) } else { None }
        })
    }

    /// Fills in the version and size of the content that a reference means.
    fn resolve(&self, caller: &Caller, attachment: &mut Attachment) -> Result<&Blob> {
        let name = caller.key(attachment.name()?);
        let blob = match &attachment.version {
            Some(version) => Key::from_hex(version).and_then(|key| self.blob(key)),
            None => self.current_blob(name),
        };
        let blob = blob.filter(|blob| blob.name == name && self.may_open(caller, &blob.guard));
        let blob =
            blob.ok_or_else(|| Error::NotFound(format!("artifact {:?}", attachment.reference)))?;
        (attachment.version, attachment.bytes) = (Some(blob.key.to_hex()), Some(blob.bytes));
        Ok(blob)
    }

    pub(super) fn pin_attachments(&self, caller: &Caller, message: &mut Message) -> Result<()> {
        let data_ref = message.data_ref().filter(|reference| {
            message.attachments.iter().all(|held| held.reference != *reference)
        });
        message.attachments.extend(data_ref.map(|reference| Attachment::new(&reference)));
        message
            .attachments
            .iter_mut()
            .try_for_each(|attachment| self.resolve(caller, attachment).map(drop))
    }

    /// A later attempt gets the stored result, and must still find what that refers to.
    pub(super) fn pin_returned(&mut self, turn: &mut Turn, seq: Seq, result: &Json) {
        for mut artifact in Attachment::within(result) {
            let bus = Caller::admin_of(self.ledger[seq].route.namespace.clone());
            if let Ok(blob) = self.resolve(&bus, &mut artifact).map(|blob| blob.key) {
                self.note(turn, Fact::Returned(blob, seq));
            }
        }
    }

    /// Whether history holds a message whose result refers to it.
    pub(super) fn is_returned(&self, turn: &mut Turn, blob: Key) -> Result<bool> {
        for fact in self.ledger.facts_from(FactKey::Returned(blob, Seq::MIN)) {
            match *fact {
                Fact::Returned(of, by) if of == blob => {
                    if self.entry(turn, by)?.is_some() {
                        return Ok(true);
                    }
                }
                _ => break,
            }
        }
        Ok(false)
    }

    pub(super) fn read_artifact(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        mut artifact: Attachment,
        part: u64,
    ) -> Result<Answer> {
        let blob = self.resolve(caller, &mut artifact)?;
        let (parts, missing) = (blob.chunks.len() as u64, || {
            Error::NotFound(format!("part {part} of artifact {:?}", artifact.reference))
        });
        let extent = match blob.chunks.get(part as usize) {
            Some(chunk) => Some(stored_chunk(turn, *chunk)?.ok_or_else(missing)?),
            None if part == 0 => None,
            None => return Err(missing()),
        };
        Ok(Answer::Read(Box::new(move |contents| {
            let data = extent.map(|extent| contents.bytes(extent)).transpose()?.unwrap_or_default();
            Ok(Reply::Part(Box::new(Part { artifact, parts, data: Data(data.into_owned()) })))
        })))
    }

    /// Messages that pinned its content can still read that.
    pub(super) fn delete_artifact(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        name: &str,
    ) -> Result<()> {
        let blob = self.resolve(caller, &mut Attachment::new(name))?;
        self.require_author(caller, &blob.guard)?;
        self.free_artifact_name(turn, blob.name, None);
        Ok(())
    }

    /// With `scope`, only if the name still belongs to that scope.
    pub(super) fn free_artifact_name(&mut self, turn: &mut Turn, name: Key, scope: Option<Key>) {
        if scope.is_none()
            || self.current_blob(name).is_some_and(|blob| blob.guard.scope() == scope)
        {
            self.retract(turn, FactKey::Artifact(name));
        }
    }

    /// Compaction then finds its chunks unheld.
    pub(super) fn forget_blob(&mut self, turn: &mut Turn, key: Key) {
        let Some(blob) = self.blob(key).cloned() else { return };
        if self.current_blob(blob.name).is_some_and(|current| current.key == key) {
            self.free_artifact_name(turn, blob.name, None);
        }
        blob.chunks.iter().for_each(|chunk| self.chunks.let_go(*chunk));
        self.retract(turn, FactKey::Blob(key));
        self.emit(turn, Event::Unshared(Shared::Blob(key)));
    }
}
