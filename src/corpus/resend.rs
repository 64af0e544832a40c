//! Sends a corpus's traffic into a running bus again, as load.

use std::time::Duration;

use foldhash::HashSet;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Exchange, Line, Reader};
use crate::bus::Bus;
use crate::message::{Attachment, ContextRef, Error, Key, Message, Published, Result, TargetKind};

/// One sync covers at most this much.
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;

/// How fast to send.
#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// As fast as the bus takes them.
    Full,
    /// With the recorded gaps.
    Recorded {
        /// What each gap is divided by.
        speed: f64,
        /// The longest that a gap can then be.
        longest_gap: Duration,
    },
}

/// What [`resend`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Resent {
    /// How many messages it sent.
    pub messages: u64,
    /// The value of their tag `resend`, which also ends their ids and those of their conversations.
    pub run: String,
    /// How long it took.
    pub seconds: f64,
}

/// Publishes each message that came from outside the corpus, for real agents to handle.
///
/// Each is a new message in a new conversation, in no scope and with no deadline or `reply_to`, so
/// that it touches nothing that is already on the bus.
pub async fn resend(corpus: Reader, bus: &Bus, pace: Pace) -> Result<Resent> {
    let (run, started) = (format!("{:08x}", fastrand::u32(..)), Instant::now());
    let (mut seen, mut roots, mut batch, mut bytes) =
        (HashSet::default(), HashSet::default(), Vec::new(), 0);
    let (mut due, mut last) = (started, None::<Timestamp>);
    for line in corpus {
        let (_, Line::Message(exchange)) = line? else { continue };
        let Exchange { mut message, is_step, .. } = *exchange;
        let is_new = seen.insert(Key::of(&[&message.id]));
        let has_parent =
            message.parent_id.as_ref().is_some_and(|parent| seen.contains(&Key::of(&[parent])));
        if !is_new || has_parent || is_step || message.target.kind == TargetKind::Scope {
            continue;
        }
        if let (Pace::Recorded { speed, longest_gap }, Some(created)) = (pace, message.created_at) {
            // Each gap counts from the last message alone, so a clock that stepped back delays nothing.
            let gap = last
                .replace(created)
                .map_or(0.0, |last| created.duration_since(last).as_secs_f64().max(0.0));
            due += Duration::try_from_secs_f64(gap / speed).unwrap_or(longest_gap).min(longest_gap);
        }
        if batch.len() == BATCH_MESSAGES || bytes >= BATCH_BYTES || due > Instant::now() {
            publish(bus, std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
        if due > Instant::now() {
            sleep_until(due).await;
        }
        message.after.retain(|id| roots.contains(&Key::of(&[id])));
        roots.insert(Key::of(&[&message.id]));
        bytes += message.weight();
        batch.push(anew(message, &run));
    }
    publish(bus, batch).await?;
    Ok(Resent { messages: roots.len() as u64, run, seconds: started.elapsed().as_secs_f64() })
}

fn anew(recorded: Message, run: &str) -> Message {
    let fresh = |id: &String| format!("{}~{run}", &id[..id.floor_char_boundary(240)]);
    let conversation = |context: &ContextRef| ContextRef {
        conversation_id: fresh(&context.conversation_id),
        snapshot_version: None,
    };
    let message = Message {
        id: fresh(&recorded.id),
        trace_id: recorded.trace_id.as_ref().map(fresh),
        order_key: recorded.order_key.as_ref().map(fresh),
        after: recorded.after.iter().map(fresh).collect(),
        context_ref: recorded.context_ref.as_ref().map(conversation),
        attachments: recorded.attachments.iter().map(|it| Attachment::new(&it.reference)).collect(),
        outcomes: Vec::new(),
        parent_id: None,
        scope_id: None,
        reply_to: None,
        deliver_at: None,
        expires_at: None,
        ..recorded
    };
    message.with_tag("resend", run)
}

/// A bus that is full slows the sending.
async fn publish(bus: &Bus, mut batch: Vec<Message>) -> Result<()> {
    while !batch.is_empty() {
        let Published { receipts, refused } = bus.publish_all(batch.clone()).await?;
        batch.drain(..receipts.len());
        match refused {
            Some(Error::Busy { retry_after, .. }) => sleep(retry_after).await,
            Some(refusal) => return Err(refusal.within(format_args!("message {:?}", batch[0].id))),
            None => {}
        }
    }
    Ok(())
}
