//! The live feed: the log's events, as people read them.

use super::{Answer, Broker, Turn};
use crate::message::{
    Ack, AttemptOutcome, Caller, Happening, Happenings, Reply, Result, Seq, Time,
};
use crate::stored::{Ending, Entry, Event, Fact, Phase};

impl Broker {
    /// What has happened since `after`. If nothing has, the engine answers once something does.
    pub(super) fn events(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        after: Option<u64>,
    ) -> Result<Answer> {
        caller.require_admin()?;
        let (frames, cursor) = turn.tape.frames_after(after)?;
        if after == Some(cursor) {
            return Ok(Answer::Follow(cursor));
        }
        let mut items: Vec<(Happening, Option<Entry>)> = Vec::new();
        for (frame, body) in frames {
            let first = items.len();
            for event in &body.events {
                let Some((name, seq, agent)) = describe(event, body.time, &caller.namespace) else {
                    continue;
                };
                let entry = match seq.map(|seq| self.entry(turn, seq)).transpose()? {
                    Some(entry)
                        if entry.as_ref().is_none_or(|entry| !self.may_read(caller, entry)) =>
                    {
                        continue;
                    }
                    entry => entry.flatten(),
                };
                let holder = || {
                    entry
                        .as_ref()?
                        .attempts
                        .iter()
                        .rfind(|attempt| attempt.delivered <= body.time)
                        .map(|attempt| attempt.agent.to_string())
                };
                let agent = agent
                    .or_else(|| holder().filter(|_| !matches!(name, "published" | "redriven")));
                let at = body.time.on_wall(turn.now.skew_micros);
                items.push((
                    Happening {
                        cursor: frame.start,
                        at,
                        event: name.into(),
                        seq,
                        id: None,
                        target: None,
                        agent,
                    },
                    entry,
                ));
            }
            // Resuming from any earlier event of a frame repeats the frame, and so misses nothing.
            items[first..].last_mut().into_iter().for_each(|(last, _)| last.cursor = frame.end);
        }
        Ok(Answer::Read(Box::new(move |contents| {
            let named = |(happening, entry): (Happening, Option<Entry>)| {
                let (id, target) = entry
                    .map(|entry| entry.message(contents))
                    .transpose()?
                    .map(|message| (message.id, message.target))
                    .unzip();
                Ok(Happening { id, target, ..happening })
            };
            Ok(Reply::Happenings(Happenings {
                events: items.into_iter().map(named).collect::<Result<_>>()?,
                cursor,
            }))
        })))
    }
}

/// An event's name, message and agent, unless it is only bookkeeping.
fn describe(
    event: &Event,
    time: Time,
    namespace: &str,
) -> Option<(&'static str, Option<Seq>, Option<String>)> {
    let name = match event {
        // Compaction stores old messages again.
        Event::Stored(entry) if entry.published == time && entry.phase == Phase::Queued => {
            return Some(("published", Some(entry.seq), None));
        }
        Event::Noted(Fact::Agent(agent))
            if *agent.namespace == *namespace && agent.since == time =>
        {
            return Some((
                if agent.is_online { "online" } else { "offline" },
                None,
                Some(agent.name.to_string()),
            ));
        }
        Event::Delivered { seq, agent, .. } => {
            return Some(("delivered", Some(*seq), Some(agent.to_string())));
        }
        Event::Acked { stage: Ack::Received, .. } => "received",
        Event::Acked { stage: Ack::Accepted, .. } => "accepted",
        Event::AttemptEnded { outcome, .. } => match outcome {
            AttemptOutcome::Done | AttemptOutcome::Cancelled => return None,
            AttemptOutcome::Failed => "failed",
            AttemptOutcome::Parked => "parked",
            AttemptOutcome::Timeout => "timeout",
            AttemptOutcome::Crashed => "crashed",
            AttemptOutcome::Unavailable => "unavailable",
            AttemptOutcome::Released | AttemptOutcome::StaleContext => "released",
        },
        Event::Ended { how: Ending::Done, .. } => "done",
        Event::Ended { how: Ending::Dead, .. } => "dead",
        Event::Ended { how: Ending::Cancelled, .. } => "cancelled",
        Event::Redriven { .. } => "redriven",
        _ => return None,
    };
    Some((name, event.subject(), None))
}
