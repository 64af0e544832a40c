//! Cancelling a message's descendants or a trace. The intent is recorded first, and the work then
//! proceeds in batches, so that a wide one neither holds up the bus nor is cut short by a crash.

use foldhash::HashMap;

use super::{Answer, Broker, Effect, Ticket, Turn};
use crate::message::{AttemptOutcome, Caller, Fault, Reply, Result, Seq};
use crate::stored::{Cancellation, Ending, Event, Fact, FactKey, Phase, Term};

const MESSAGES_PER_STEP: usize = 128;

pub(super) struct Sweep {
    what: Cancellation,
    since: Seq,
    /// All up to here have been looked at. Whatever is sent meanwhile comes later, and so is met too.
    cursor: Seq,
    cancelled: u64,
    /// For each ancestor met so far, whether it is in the tree.
    in_tree: HashMap<Seq, bool>,
    tickets: Vec<Ticket>,
}

impl Broker {
    pub(super) fn cancel(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        id: &str,
    ) -> Result<Answer> {
        let entry = self.named(turn, caller, id)?;
        self.require_say_over(caller, &entry)?;
        self.start_cancelling(
            turn,
            Cancellation::Tree { root: entry.root(), top: entry.seq },
            Some(ticket),
        );
        Ok(Answer::Later)
    }

    pub(super) fn cancel_trace(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        trace_id: &str,
    ) -> Result<Answer> {
        caller.require_admin()?;
        self.start_cancelling(turn, Cancellation::Trace(caller.key(trace_id)), Some(ticket));
        Ok(Answer::Later)
    }

    pub(super) fn start_cancelling(
        &mut self,
        turn: &mut Turn,
        what: Cancellation,
        ticket: Option<Ticket>,
    ) {
        let since = self.ledger.totals().last_seq.next();
        self.emit(turn, Event::Noted(Fact::Cancelling { what, since }));
        self.begin_sweep(what, since, ticket);
    }

    pub(super) fn begin_sweep(&mut self, what: Cancellation, since: Seq, ticket: Option<Ticket>) {
        if let Some(under_way) = self.sweeps.iter_mut().find(|sweep| sweep.what == what) {
            under_way.since = since;
            return under_way.tickets.extend(ticket);
        }
        let tickets = ticket.into_iter().collect();
        self.sweeps.push_back(Sweep {
            what,
            since,
            cursor: Seq::MIN,
            cancelled: 0,
            in_tree: HashMap::default(),
            tickets,
        });
    }

    /// One batch of the oldest cancellation. False if there is none.
    pub fn sweep(&mut self, turn: &mut Turn) -> Result<bool> {
        let Some(mut sweep) = self.sweeps.pop_front() else { return Ok(false) };
        for _ in 0..MESSAGES_PER_STEP {
            let Some(seq) = self.next_candidate(&sweep) else {
                self.emit(turn, Event::Retracted(FactKey::Cancelling(sweep.what)));
                let answer = |ticket| Effect::Reply(ticket, Ok(Reply::Number(sweep.cancelled)));
                turn.effects.extend(sweep.tickets.into_iter().map(answer));
                return Ok(true);
            };
            sweep.cursor = seq;
            if self.is_swept(turn, &mut sweep, seq)? {
                self.cancel_one(turn, seq)?;
                sweep.cancelled += 1;
            }
        }
        self.sweeps.push_front(sweep);
        Ok(true)
    }

    fn next_candidate(&self, sweep: &Sweep) -> Option<Seq> {
        let (head, member) = match sweep.what {
            Cancellation::Tree { root, top } => {
                (self.ledger.get(top), self.lookups.family(root, sweep.cursor.max(top)).next())
            }
            Cancellation::Trace(trace) => {
                (self.ledger.by_id(trace), self.lookups.group(trace, sweep.cursor).next())
            }
            // Whatever comes later was sent after a reopening or a resume.
            Cancellation::Scope(scope) => (
                None,
                self.lookups.group(scope, sweep.cursor).next().filter(|seq| *seq < sweep.since),
            ),
            Cancellation::Addressee { .. } => (
                self.ledger.after(sweep.cursor).next().filter(|entry| entry.seq < sweep.since),
                None,
            ),
        };
        head.map(|entry| entry.seq)
            .filter(|seq| *seq > sweep.cursor)
            .into_iter()
            .chain(member)
            .min()
    }

    fn is_swept(&self, turn: &mut Turn, sweep: &mut Sweep, seq: Seq) -> Result<bool> {
        let entry = &self.ledger[seq];
        // The replies that say "cancelled" must themselves get through.
        if entry.ending().is_some() || (entry.has(Term::IsReply) && seq >= sweep.since) {
            return Ok(false);
        }
        // A step ends with its handler, unless it is itself what was named.
        if entry.is_step() {
            return Ok(matches!(sweep.what, Cancellation::Tree { top, .. } if top == seq));
        }
        let top = match sweep.what {
            Cancellation::Trace(trace) => return Ok(entry.trace() == trace),
            Cancellation::Scope(scope) => return Ok(entry.route.guard.scope() == Some(scope)),
            Cancellation::Addressee { key, only_copies } => {
                return Ok((!only_copies || entry.has(Term::OnTopic))
                    && entry.route.addressee().key() == key);
            }
            Cancellation::Tree { root, top } if root == top || seq == top => return Ok(true),
            Cancellation::Tree { top, .. } => top,
        };
        let (mut climbed, mut next) = (Vec::new(), entry.parent());
        let is_in_tree = loop {
            let Some(ancestor) = next.filter(|ancestor| *ancestor > top) else {
                break next == Some(top);
            };
            if let Some(known) = sweep.in_tree.get(&ancestor) {
                break *known;
            }
            climbed.push(ancestor);
            next = self.entry(turn, ancestor)?.and_then(|entry| entry.parent());
        };
        sweep.in_tree.extend(climbed.into_iter().map(|ancestor| (ancestor, is_in_tree)));
        Ok(is_in_tree)
    }

    pub(super) fn cancel_one(&mut self, turn: &mut Turn, seq: Seq) -> Result<()> {
        match (self.ledger[seq].phase, self.ledger[seq].is_step()) {
            (Phase::Leased, true) => {
                self.record_attempt_end(turn, seq, AttemptOutcome::Cancelled, None)
            }
            (Phase::Leased, false) => self.end_attempt(turn, seq, AttemptOutcome::Cancelled, None),
            _ => {}
        }
        let (handler, fault) =
            (self.handler_of(seq), Fault::new("cancelled", "the message was cancelled"));
        self.conclude(turn, seq, Ending::Cancelled, Err(fault))?;
        // It may have been a signal, which can now never come.
        self.unpark(turn, handler);
        Ok(())
    }
}
