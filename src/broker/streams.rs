//! Text on its way from a handler to those who watch its message. None of it is stored.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::timers::Timer;
use super::{Answer, Broker, Effect, Ticket, Turn};
use crate::message::{Caller, LeaseId, Piece, Reply, Result, Seq, Streamed, Time};

/// How long text is kept after the last piece, and how long a watcher waits for more.
const LINGER: Duration = Duration::from_secs(30);
/// Past this much for one message, the oldest pieces go.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Streams {
    by_message: BTreeMap<Seq, Stream>,
    /// Each with its cursor, and when it gives up.
    watchers: BTreeMap<(Seq, Ticket), (u64, Time)>,
}

#[derive(Default)]
struct Stream {
    /// Each under its cursor. Those come from the clock, so that they go on growing after a restart.
    pieces: VecDeque<(u64, Piece)>,
    bytes: usize,
    lapses: Time,
}

fn weight(piece: &Piece) -> usize {
    size_of::<(u64, Piece)>() + piece.text.len()
}

impl Broker {
    pub(super) fn stream(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        text: String,
    ) -> Result<()> {
        let seq = self.handler_of(self.held(caller, lease)?.seq);
        self.settings.check_bytes("text", text.len())?;
        self.leases.entry(seq).and_modify(|lease| lease.last_active = turn.now.time);
        // Only a result crosses a bridge.
        if self.ledger[seq].route.target.namespace.is_some() {
            return Ok(());
        }
        let stream = self.streams.by_message.entry(seq).or_default();
        self.timers.clear(stream.lapses, Timer::StreamLapses(seq));
        stream.lapses = turn.now.time + LINGER;
        self.timers.set(stream.lapses, Timer::StreamLapses(seq));

        let cursor =
            stream.pieces.back().map_or(1, |(last, _)| last + 1).max(turn.now.time.0 as u64);
        let piece = Piece { lease, text };
        stream.bytes += weight(&piece);
        while stream.bytes > KEPT_BYTES
            && let Some((_, oldest)) = stream.pieces.pop_front()
        {
            stream.bytes -= weight(&oldest);
        }
        stream.pieces.push_back((cursor, piece));
        self.answer_watches(turn, seq, false);
        Ok(())
    }

    pub(super) fn watch(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        id: &str,
        after: u64,
    ) -> Result<Answer> {
        let entry = self.named(turn, caller, id)?;
        let streamed = self.streamed(entry.seq, after, entry.ending().is_some());
        if streamed.ended || !streamed.pieces.is_empty() {
            return Ok(Answer::Now(Reply::Streamed(streamed)));
        }
        let until = turn.now.time + LINGER;
        self.timers.set(until, Timer::WatchEnds(entry.seq, ticket));
        self.streams.watchers.insert((entry.seq, ticket), (after, until));
        Ok(Answer::Later)
    }

    pub(super) fn end_watches(&mut self, turn: &mut Turn, seq: Seq) {
        self.answer_watches(turn, seq, true);
    }

    fn answer_watches(&mut self, turn: &mut Turn, seq: Seq, has_ended: bool) {
        while let Some((&(_, ticket), _)) =
            self.streams.watchers.range((seq, Ticket(0))..(seq.next(), Ticket(0))).next()
        {
            self.answer_watch(turn, seq, ticket, has_ended);
        }
    }

    pub(super) fn answer_watch(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        ticket: Ticket,
        has_ended: bool,
    ) {
        let Some((after, until)) = self.streams.watchers.remove(&(seq, ticket)) else { return };
        self.timers.clear(until, Timer::WatchEnds(seq, ticket));
        turn.effects
            .push(Effect::Reply(ticket, Ok(Reply::Streamed(self.streamed(seq, after, has_ended)))));
    }

    pub(super) fn drop_stream(&mut self, seq: Seq) {
        self.streams.by_message.remove(&seq);
    }

    fn streamed(&self, seq: Seq, after: u64, ended: bool) -> Streamed {
        let mut streamed = Streamed { pieces: Vec::new(), cursor: after, ended };
        let Some(Stream { pieces, .. }) = self.streams.by_message.get(&seq) else {
            return streamed;
        };
        for (cursor, piece) in
            pieces.range(pieces.partition_point(|(cursor, _)| *cursor <= after)..)
        {
            streamed.cursor = *cursor;
            match streamed.pieces.last_mut().filter(|last| last.lease == piece.lease) {
                Some(last) => last.text.push_str(&piece.text),
                None => streamed.pieces.push(piece.clone()),
            }
        }
        streamed
    }
}
