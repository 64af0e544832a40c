//! Takes old frames off the log's tail, a slice at a time, in the gaps between commands.
//!
//! A helper reads a slice, the broker keeps or forgets what starts in it, a `Trimmed` event moves
//! the log's start past it, and once that is synced the segments before it are deleted.

use std::collections::VecDeque;
use std::time::Duration;

use super::Engine;
use super::crew::{Lane, Pending};
use super::recover::{DAMAGED_PREFIX, decode_frame};
use super::space::{RECORD_BYTES, Tier};
use crate::broker::{Effect, Horizon, Origin, Ticket};
use crate::log::{Address, Scanner, Segments};
use crate::message::{Error, Now, Reply, Result, Seq, Time};
use crate::stored::{Event, Totals};

const SLICE_BYTES: u64 = 4 << 20;
/// One turn does at most this much, so that commands are not kept waiting, and on top of that a
/// multiple of what they added since the last, so that compaction always gains on them.
const ORIGINS_PER_TURN: u64 = 32;
const BYTES_PER_TURN: u64 = 256 << 10;
const GAIN: u64 = 3;
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Compaction {
    stage: Stage,
    /// The first frame that has not been dealt with.
    cursor: Address,
    /// That frame's time, once known.
    oldest: Option<Time>,
    /// While the log is being cut down to size, where that pass must end.
    sizing_until: Option<Address>,
    /// The log's size and its live messages when a whole pass could not bring it down to size.
    irreducible: Option<(u64, u64)>,
    not_before: Time,
    /// The last `seq` and the head, after the last turn.
    seen: (Seq, Address),
    /// Callers of `Purge`, and the address that must be gone for each, once that is known.
    purges: Vec<(Ticket, Option<Address>)>,
}

enum Stage {
    Idle,
    Reading(Option<Pending<Result<Slice>>>),
    Deciding(Slice),
    Deleting(Option<Pending<Result<()>>>),
}

struct Slice {
    /// Each with its frame's address and time.
    origins: VecDeque<(Address, Time, Origin)>,
    end: Address,
    /// The time of the frame at `end`, if that one was too young.
    next_time: Option<Time>,
}

impl Compaction {
    /// It starts by deleting whatever the last process trimmed and left.
    pub fn new(start: Address) -> Self {
        let stage = Stage::Deleting(None);
        Self {
            stage,
            cursor: start,
            oldest: None,
            sizing_until: None,
            irreducible: None,
            not_before: Time::MIN,
            seen: (Seq::MAX, Address::MAX),
            purges: Vec::new(),
        }
    }

    pub fn request_purge(&mut self, ticket: Ticket) {
        self.purges.push((ticket, None));
    }
}

/// Reads the frames from `from` up to `until` that are no younger than `newest`.
fn read_slice(segments: &Segments, from: Address, until: Address, newest: Time) -> Result<Slice> {
    let (mut scanner, mut slice) =
        (Scanner::new(segments), Slice { origins: VecDeque::new(), end: from, next_time: None });
    while slice.end < until.min(from + SLICE_BYTES) {
        let damaged = || {
            Error::Corrupt(
                segments.damage(slice.end, "a record that was confirmed fails its checksum"),
            )
        };
        let frame = scanner.frame(slice.end)?.ok_or_else(damaged)?;
        if let Some(body) = decode_frame(segments, &frame)? {
            if body.time > newest {
                return Ok(Slice { next_time: Some(body.time), ..slice });
            }
            let origins =
                body.events.into_iter().filter_map(|event| Origin::of(event, body.address));
            slice.origins.extend(origins.map(|origin| (frame.address, body.time, origin)));
        }
        slice.end = frame.end;
    }
    Ok(slice)
}

impl Engine {
    /// Takes compaction one step on. Returns when it next has work, unless a helper will say so.
    pub(super) fn compact(&mut self, now: Now) -> Result<Option<Time>> {
        let due = self.advance_compaction(now);
        self.compaction.seen = (self.broker.ledger().totals().last_seq, self.storage.log.head());
        due
    }

    fn advance_compaction(&mut self, now: Now) -> Result<Option<Time>> {
        if now.time < self.compaction.not_before && self.compaction.purges.is_empty() {
            return Ok(Some(self.compaction.not_before));
        }
        let segments = self.storage.log.segments().clone();
        self.compaction.stage = match std::mem::replace(&mut self.compaction.stage, Stage::Idle) {
            Stage::Idle => return self.plan_slice(now),
            Stage::Reading(mut reading) => match Pending::poll(&mut reading) {
                None => Stage::Reading(reading),
                Some(Ok(slice)) => Stage::Deciding(slice),
                Some(Err(error)) => self.meet_damage(now, &error),
            },
            Stage::Deciding(slice) => self.decide_slice(now, slice)?,
            // Reads share the lane, so those that were answered from these segments finish first.
            Stage::Deleting(None) => {
                let start = self.compaction.cursor;
                if segments.holder(start).is_some_and(|holder| holder.start > segments.span().start)
                {
                    self.commit(now)?;
                    self.storage.checkpoint_past(start, self.broker.ledger())?;
                }
                Stage::Deleting(Some(
                    self.storage.crew.run(Lane::Reads, move || segments.remove_before(start)),
                ))
            }
            Stage::Deleting(mut deleting) => match Pending::poll(&mut deleting).transpose()? {
                None => Stage::Deleting(deleting),
                Some(()) => {
                    self.space.retry(now.time);
                    let start = self.compaction.cursor;
                    self.answer_purges(
                        |through| through.is_some_and(|through| through <= start),
                        Ok(Reply::Done),
                    );
                    Stage::Idle
                }
            },
        };
        let is_with_helper =
            matches!(self.compaction.stage, Stage::Reading(_) | Stage::Deleting(Some(_)));
        Ok((!is_with_helper).then_some(now.time))
    }

    /// Old frames wait a little past their time, and are then dealt with together.
    fn slack(&self) -> Duration {
        self.settings.retention / 32
    }

    fn plan_slice(&mut self, now: Now) -> Result<Option<Time>> {
        if self.compaction.purges.iter().any(|(_, through)| through.is_none()) {
            self.begin_purge(now)?;
            return Ok(Some(now.time));
        }
        let (cursor, synced) = (self.compaction.cursor, self.storage.log.synced());
        let purge_through = self.broker.ledger().totals().purge_through;
        let due = self
            .compaction
            .oldest
            .map(|oldest| oldest + self.settings.retention + 2 * self.slack());
        let (until, newest) = match self.size_pass() {
            _ if cursor < purge_through => (purge_through, now.time),
            Some(until) => (until, now.time),
            None if cursor < synced && due.is_none_or(|due| due <= now.time) => {
                (synced, self.horizon(now).published)
            }
            None => return Ok(due),
        };
        let segments = self.storage.log.segments().clone();
        // A slice ends with its segment, so that copying never needs more than that much room.
        let until = until.min(segments.next_base(cursor).unwrap_or(until));
        let reading = self
            .storage
            .crew
            .run(Lane::Reads, move || read_slice(&segments, cursor, until, newest));
        self.compaction.stage = Stage::Reading(Some(reading));
        Ok(None)
    }

    /// Where to compact up to, if the log is over its size.
    fn size_pass(&mut self) -> Option<Address> {
        let (limit, synced) = (self.settings.max_log_bytes?, self.storage.log.synced());
        let (live, compaction) = (self.broker.ledger().live_count(), &mut self.compaction);
        let bytes = synced - compaction.cursor;
        let excess = bytes.saturating_sub(limit - limit / 8);
        match compaction.sizing_until {
            Some(_) if excess == 0 => {
                (compaction.sizing_until, compaction.irreducible) = (None, None)
            }
            Some(until) if compaction.cursor >= until => {
                (compaction.sizing_until, compaction.irreducible) = (None, Some((bytes, live)))
            }
            // Going round again only helps once there is more to let go.
            None if bytes > limit
                && compaction
                    .irreducible
                    .is_none_or(|(was, held)| bytes > was + was / 4 || live < held - held / 4) =>
            {
                compaction.sizing_until = Some(synced);
            }
            _ => {}
        }
        compaction.sizing_until.map(|until| until.min(compaction.cursor + excess))
    }

    fn horizon(&self, now: Now) -> Horizon {
        let finished = now.time - self.settings.retention;
        Horizon { finished, published: finished - self.slack() }
    }

    fn decide_slice(&mut self, now: Now, mut slice: Slice) -> Result<Stage> {
        let is_sizing = self.compaction.sizing_until.is_some()
            && self.compaction.cursor >= self.broker.ledger().totals().purge_through;
        let (usual, head) = (self.horizon(now), self.storage.log.head());
        let (mut wanted, mut is_stuck) = (0, false);
        let (seen_seq, seen_head) = self.compaction.seen;
        let most_bytes = BYTES_PER_TURN + GAIN * head.saturating_sub(seen_head);
        for _ in 0..ORIGINS_PER_TURN
            + GAIN * self.broker.ledger().totals().last_seq.0.saturating_sub(seen_seq.0)
        {
            let Some((_, time, origin)) = slice.origins.front() else { break };
            let horizon = if is_sizing {
                Horizon { finished: Time::MAX, published: usual.published.max(*time) }
            } else {
                usual
            };
            is_stuck = !self.space.ensure(
                &self.storage.log,
                now.time,
                Tier::Relief,
                wanted + RECORD_BYTES as u64,
            )?;
            if is_stuck || self.storage.log.head() - head >= most_bytes {
                break;
            }
            let room = self.space.room(&self.storage.log).saturating_sub(RECORD_BYTES as u64);
            wanted = match self
                .decide(now, |broker, turn| broker.keep_or_forget(turn, origin, horizon, room))
            {
                Err(damage @ Error::Corrupt(_)) => return Ok(self.meet_damage(now, &damage)),
                wanted => wanted?.unwrap_or(0),
            };
            if wanted == 0 {
                slice.origins.pop_front();
            }
        }
        let reached = match slice.origins.front() {
            Some((frame, ..)) if is_stuck => *frame,
            Some(_) => return Ok(Stage::Deciding(slice)),
            None => slice.end,
        };
        self.compaction.oldest = slice.next_time.filter(|_| !is_stuck);
        if reached == self.compaction.cursor {
            return Ok(if is_stuck {
                self.give_up_compacting(now.time + RETRY, &Error::DiskFull)
            } else {
                Stage::Idle
            });
        }
        self.trim(now, reached)
    }

    fn trim(&mut self, now: Now, log_start: Address) -> Result<Stage> {
        let totals = Totals { log_start, ..self.broker.ledger().totals() };
        let finished = self.broker.ledger().finished();
        self.emit(now, Event::Trimmed(totals, finished));
        self.commit(now)?;
        (self.compaction.cursor, self.storage.log_start) = (log_start, log_start);
        self.space.set_start(log_start.max(totals.purge_through));
        self.storage.shrink_index(self.broker.ledger())?;

        // After a burst has expired, the segments that were made for it are far too large.
        let (log, segments) = (&self.storage.log, self.storage.log.segments());
        let needed = log.head() - log_start;
        let kept = segments.span().end
            - segments.holder(log_start).map_or(log_start, |holder| holder.start);
        if log_start >= totals.purge_through && self.space.is_wasteful(kept, needed) {
            self.space.shrink(log, now.time, needed)?;
            self.leave_segment(now)?;
        }
        Ok(Stage::Deleting(None))
    }

    /// Refuses while the directory holds a copy of the log that no purge would reach.
    pub(super) fn check_purgeable(&self) -> Result<()> {
        let disk = self.storage.log.segments().disk();
        let names = disk.list("").map_err(|error| Error::io("list the bus directory", error))?;
        match names.iter().find(|name| name.starts_with(DAMAGED_PREFIX)) {
            Some(name) => Err(Error::Conflict(format!(
                "{} is a repair's copy of the log, and may hold the content too; move or delete it, and erase again",
                disk.locate(name).display()
            ))),
            None => Ok(()),
        }
    }

    fn begin_purge(&mut self, now: Now) -> Result<()> {
        let through = self.leave_segment(now)?.ok_or(Error::DiskFull);
        match through {
            Ok(through) => self
                .compaction
                .purges
                .iter_mut()
                .for_each(|(_, asked)| *asked = asked.or(Some(through))),
            Err(refusal) => self.answer_purges(|through| through.is_none(), Err(refusal)),
        }
        Ok(())
    }

    /// Moves the head to a fresh segment, and has all before it compacted. `None` on a full disk.
    fn leave_segment(&mut self, now: Now) -> Result<Option<Address>> {
        self.commit(now)?;
        let head = self.storage.log.head();
        let Some(boundary) = self.storage.log.segments().next_base(head) else { return Ok(None) };
        if !self.space.ensure(
            &self.storage.log,
            now.time,
            Tier::Relief,
            boundary - head + RECORD_BYTES as u64,
        )? {
            return Ok(None);
        }
        self.storage.log.skip_to(boundary)?;
        let through = self.storage.log.head();
        self.emit(now, Event::Purging { through });
        self.commit(now).map(|()| Some(through))
    }

    /// Whatever is readable can still be served. Salvage is for the owner to ask for.
    fn meet_damage(&mut self, now: Now, error: &Error) -> Stage {
        tracing::error!(%error, "compaction cannot go on");
        self.give_up_compacting(now.time + 600 * RETRY, error)
    }

    fn give_up_compacting(&mut self, until: Time, why: &Error) -> Stage {
        self.compaction.not_before = until;
        self.answer_purges(|_| true, Err(why.clone()));
        Stage::Idle
    }

    fn answer_purges(
        &mut self,
        is_answered: impl Fn(Option<Address>) -> bool,
        answer: Result<Reply>,
    ) {
        let answered = self.compaction.purges.extract_if(.., |(_, through)| is_answered(*through));
        self.outbox
            .effects()
            .extend(answered.map(|(ticket, _)| Effect::Reply(ticket, answer.clone())));
    }
}
