//! Parking a message until a signal comes.
//!
//! A signal is a step of the message that nobody runs: it ends when it is sent. So one that comes
//! early is simply a step that has already succeeded.

use super::timers::Timer;
use super::waits::given_timeout;
use super::{Answer, Broker, Turn};
use crate::message::{
    AttemptOutcome, Caller, Error, Fault, Json, Key, LeaseId, Message, Reply, Result, Seq,
};
use crate::stored::{Ending, Entry, Event, Phase};

fn signal_id(handler: &Entry, name: &str) -> String {
    Key::of(&["signal", &handler.id.to_hex(), &handler.seq.to_string(), name]).to_id()
}

impl Broker {
    pub(super) fn wait_for_signal(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        name: &str,
        timeout_seconds: Option<f64>,
    ) -> Result<Answer> {
        let handler = self.handler_of(self.held(caller, lease)?.seq);
        let timeout = given_timeout(timeout_seconds)?;
        let mut message = self.signal_record(handler, name)?;
        message.expires_at =
            timeout.map(|timeout| (turn.now.time + timeout).on_wall(turn.now.skew_micros));
        let signal = self.admit_signal(turn, handler, message, Some(lease.seq))?;
        match signal.outcome(turn.tape)? {
            Some(Ok(payload)) => return Ok(Answer::Now(Reply::Result(payload))),
            Some(Err(fault)) => return Ok(Answer::Refused(Error::Failed(fault))),
            None => {}
        }
        signal
            .expires()
            .into_iter()
            .for_each(|deadline| self.timers.set(deadline, Timer::Expires(signal.seq)));
        self.end_attempt(turn, handler, AttemptOutcome::Parked, None);
        self.emit(turn, Event::Parked { seq: handler });
        Ok(Answer::Refused(Error::Parked))
    }

    /// Whether a wait would be answered, and not park the message.
    pub(super) fn has_signal(&self, turn: &mut Turn, waiter: Seq, name: &str) -> Result<bool> {
        let handler = &self.ledger[self.handler_of(waiter)];
        let id = Caller::admin_of(handler.route.namespace.clone()).key(&signal_id(handler, name));
        Ok(self.find(turn, id)?.is_some_and(|signal| signal.ending().is_some()))
    }

    /// Sending the same signal again succeeds, even once the message has finished.
    pub(super) fn signal(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        id: &str,
        name: &str,
        payload: &Json,
    ) -> Result<()> {
        let entry = self.named(turn, caller, id)?;
        self.require_say_over(caller, &entry)?;
        self.settings.check_json("payload", payload)?;
        let conflict = |problem: &str| Err(Error::Conflict(format!("message {id:?} {problem}")));
        let known = self.find(turn, caller.key(&signal_id(&entry, name)))?;
        let is_awaited = known.is_some();
        match known
            .filter(Entry::is_step)
            .map(|signal| signal.outcome(turn.tape))
            .transpose()?
            .flatten()
        {
            Some(Ok(first)) if first.same_value(payload) => return Ok(()),
            Some(Ok(_)) => {
                return conflict(&format!("has had signal {name:?}, with another payload"));
            }
            Some(Err(_)) => return conflict(&format!("no longer waits for signal {name:?}")),
            None if entry.is_finished() => {
                return conflict(&format!("is already {}", entry.state()));
            }
            None if entry.is_step() || entry.route.target.kind.fans_out() => {
                return conflict("has no handler of its own to wait for a signal");
            }
            None => {}
        }
        let message = self.signal_record(entry.seq, name)?;
        let signal = self.admit_signal(turn, entry.seq, message, None)?;
        self.conclude_step(turn, signal.seq, Ending::Done, Ok(payload));
        if is_awaited {
            self.unpark(turn, entry.seq);
        }
        Ok(())
    }

    pub(super) fn give_up_signal(&mut self, turn: &mut Turn, seq: Seq) {
        let name = &self.ledger[seq].route.target.name;
        let fault = Fault::new("timeout", format!("signal {name:?} did not come in time"));
        let handler = self.handler_of(seq);
        self.conclude_step(turn, seq, Ending::Cancelled, Err(fault));
        self.unpark(turn, handler);
    }

    /// Its handler goes through its stored steps, and parks again if it still has to wait.
    pub(super) fn unpark(&mut self, turn: &mut Turn, seq: Seq) {
        if self.ledger.get(seq).is_some_and(|entry| entry.phase == Phase::Parked) {
            self.requeue(turn, seq, None, false);
        }
    }

    pub(super) fn awaited_signals(&self, entry: &Entry) -> Vec<String> {
        if entry.phase != Phase::Parked {
            return Vec::new();
        }
        let steps = self.lookups.steps(entry.seq).map(|step| &self.ledger[step]);
        steps
            .filter(|step| step.phase == Phase::Queued)
            .map(|signal| signal.route.target.name.clone())
            .collect()
    }

    fn signal_record(&self, handler: Seq, name: &str) -> Result<Message> {
        self.settings.check_name("name", name)?;
        Ok(Message::signal(name).with_id(signal_id(&self.ledger[handler], name)))
    }

    /// It is the same record whichever side comes first.
    fn admit_signal(
        &mut self,
        turn: &mut Turn,
        handler: Seq,
        mut message: Message,
        waiter: Option<Seq>,
    ) -> Result<Entry> {
        let bus = Caller::admin_of(self.ledger[handler].route.namespace.clone());
        self.admit_step(turn, &bus, &mut message, handler, waiter)
    }
}
