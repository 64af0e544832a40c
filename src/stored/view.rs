//! Joins entries with their content, into what callers see.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Attempt, Contents, Ending, Entry, Extent, Phase};
use crate::message::{
    AgentStatus, AttemptReport, Call, Context, Fault, Json, Key, LeaseId, Message, Outcome, Report,
    Result, State, Usage,
};

/// The longest id that any settings allow, with its length.
const ID_BYTES: u32 = 1026;

/// The content that a failed attempt leaves, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct FailureNote {
    pub error: String,
    pub agent: AgentStatus,
}

fn parsed<T: DeserializeOwned>(contents: &dyn Contents, extent: Extent) -> Result<T> {
    serde_json::from_slice(&contents.bytes(extent)?).map_err(|_| contents.damaged(extent))
}

impl Entry {
    /// Its id, without reading its payload. The hash of the id does the checksum's job.
    pub fn id_text(&self, contents: &dyn Contents) -> Result<String> {
        let start = contents
            .unchecked(Extent { length: self.envelope.length.min(ID_BYTES), ..self.envelope })?;
        let id = Message::stored_id(&start)
            .filter(|id| Key::of(&[&self.route.namespace, id]) == self.id);
        id.map(Into::into).ok_or_else(|| contents.damaged(self.envelope))
    }

    /// Its result or fault, once it has ended.
    pub fn outcome(&self, contents: &dyn Contents) -> Result<Option<Result<Json, Fault>>> {
        Ok(match self.phase {
            Phase::Ended { how: Ending::Done, outcome, .. } => Some(Ok(contents.json(outcome)?)),
            Phase::Ended { outcome, .. } => Some(Err(parsed(contents, outcome)?)),
            _ => None,
        })
    }

    fn report(&self, message: Message, contents: &dyn Contents) -> Result<Report> {
        // All of a message's times are shown on the clock that it was published by.
        let skew =
            message.created_at.map_or(0, |created| created.as_microsecond() - self.published.0);
        let outcome = self.outcome(contents)?;
        let attempts =
            self.attempts.iter().map(|attempt| self.attempt_report(attempt, skew, contents));
        let (retry_at, ended_at) = match self.phase {
            Phase::Retrying { due } => (Some(due.on_wall(skew)), None),
            Phase::Ended { at, .. } => (None, Some(at.on_wall(skew))),
            _ => (None, None),
        };
        Ok(Report {
            message,
            state: self.state(),
            is_step: self.is_step(),
            usage: outcome.iter().flatten().filter(|_| self.is_step()).find_map(Usage::of),
            waiting_for: Vec::new(),
            attempts: attempts.collect::<Result<_>>()?,
            error: outcome.clone().and_then(Result::err),
            result: outcome.and_then(Result::ok),
            retry_at,
            ended_at,
        })
    }

    fn attempt_report(
        &self,
        attempt: &Attempt,
        skew: i64,
        contents: &dyn Contents,
    ) -> Result<AttemptReport> {
        let note: Option<FailureNote> =
            attempt.failure.map(|note| parsed(contents, note)).transpose()?;
        let (error, agent_state) = note.map(|note| (note.error, note.agent)).unzip();
        Ok(AttemptReport {
            lease: LeaseId { seq: self.seq, delivery: attempt.delivery },
            agent: attempt.agent.to_string(),
            outcome: attempt.outcome(),
            last_ack: attempt.last_ack(),
            error,
            delivered_at: attempt.delivered.on_wall(skew),
            received_at: attempt.received.map(|time| time.on_wall(skew)),
            accepted_at: attempt.accepted.map(|time| time.on_wall(skew)),
            ended_at: attempt.ended.map(|(_, time)| time.on_wall(skew)),
            progress: attempt.progress.map(|note| contents.json(note)).transpose()?,
            agent_state,
            calls: attempt.calls.clone(),
        })
    }

    pub fn call(&self, contents: &dyn Contents) -> Result<Call> {
        let Message { id, kind, source, target, .. } = self.message(contents)?;
        let handled_by = self.attempts.last().map(|attempt| attempt.agent.to_string());
        Ok(Call { id, kind: kind.into_owned(), source, target, handled_by, state: self.state() })
    }
}

/// An entry, with the others that hold parts of its message.
pub(crate) struct Joined {
    pub entry: Entry,
    /// The message that it is a copy of.
    pub original: Option<Entry>,
    /// The messages in its `after`, once all have ended. `None` for one that has been erased.
    pub awaited: Vec<Option<Entry>>,
    /// The most that their results may add up to.
    pub results_bytes: u64,
    /// The signals that it is parked for.
    pub waiting_for: Vec<String>,
}

impl Joined {
    pub fn message(&self, contents: &dyn Contents) -> Result<Message> {
        let mut message = self.entry.message(contents)?;
        if let Some(original) = &self.original {
            Message { payload: message.payload, meta: message.meta, .. } =
                original.message(contents)?;
        }
        message.outcomes = outcomes(
            message.after.iter().cloned().zip(&self.awaited),
            self.results_bytes,
            contents,
        )?;
        Ok(message)
    }

    pub fn report(&self, contents: &dyn Contents) -> Result<Report> {
        let report = self.entry.report(self.message(contents)?, contents)?;
        Ok(Report { waiting_for: self.waiting_for.clone(), ..report })
    }

    pub fn content_bytes(&mut self) -> u64 {
        let others = self.original.iter_mut().chain(self.awaited.iter_mut().flatten());
        others.chain([&mut self.entry]).map(Entry::content_bytes).sum()
    }
}

/// How each of these messages ended, with as many results as fit in `room`.
pub(crate) fn outcomes<'a>(
    ended: impl Iterator<Item = (String, &'a Option<Entry>)>,
    mut room: u64,
    contents: &dyn Contents,
) -> Result<Vec<Outcome>> {
    let describe = |(id, entry): (String, &Option<Entry>)| {
        let Some(entry @ Entry { phase: Phase::Ended { how, outcome, .. }, .. }) = entry else {
            return Ok(Outcome {
                id,
                state: State::Cancelled,
                result: None,
                error: Some(Fault::new("erased", "the message was erased")),
            });
        };
        let left = room.checked_sub(outcome.length.into());
        room = left.unwrap_or(room);
        let outcome =
            if left.is_none() && *how == Ending::Done { None } else { entry.outcome(contents)? };
        Ok(Outcome {
            id,
            state: entry.state(),
            error: outcome.clone().and_then(Result::err),
            result: outcome.and_then(Result::ok),
        })
    };
    ended.map(describe).collect()
}

/// The content that makes up one context version: a whole state, then additions.
pub(crate) struct ContextChain {
    pub version: u64,
    pub parts: Vec<Extent>,
}

impl ContextChain {
    pub fn read(&self, conversation_id: String, contents: &dyn Contents) -> Result<Context> {
        let parts: Vec<Json> =
            self.parts.iter().map(|part| contents.json(*part)).collect::<Result<_>>()?;
        let state = match parts.split_first() {
            Some((state, additions)) => Context::fold(state.clone(), additions),
            None => Context::empty_state(),
        };
        Ok(Context { conversation_id, snapshot_version: self.version, state })
    }
}
