//! Joins entries with their content, into what callers see.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Attempt, Contents, Ending, Entry, Extent, Phase};
use crate::message::{
    AgentStatus, AttemptReport, Call, Context, Fault, Json, LeaseId, Message, Report, Result,
};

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
    /// Its result or fault, once it has ended.
    pub fn outcome(&self, contents: &dyn Contents) -> Result<Option<Result<Json, Fault>>> {
        Ok(match self.phase {
            Phase::Ended { how: Ending::Done, outcome, .. } => Some(Ok(contents.json(outcome)?)),
            Phase::Ended { outcome, .. } => Some(Err(parsed(contents, outcome)?)),
            _ => None,
        })
    }

    pub fn report(&self, contents: &dyn Contents) -> Result<Report> {
        let message = self.message(contents)?;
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
