//! What follows an attempt that did not complete.

use std::time::Duration;

use super::{Broker, Turn};
use crate::message::{AttemptOutcome, Caller, Error, Failure, Fault, LeaseId, Result, Seq, Time};
use crate::stored::{Ending, Event};

/// An error is cut to this, since refusing it would only hide the failure.
const ERROR_BYTES: usize = 64 << 10;

impl Broker {
    pub(super) fn fail(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        mut failure: Failure,
    ) -> Result<()> {
        let Ok(entry) = self.held(caller, lease) else {
            return match self.past_outcome(turn, caller, lease)? {
                Some(AttemptOutcome::Failed | AttemptOutcome::Unavailable) => Ok(()),
                _ => Err(Error::LeaseLost),
            };
        };
        let (seq, now) = (entry.seq, turn.now.time);
        let in_grace = self.is_in_grace(entry, now);
        let (is_step, agent) = (entry.is_step(), self.leases[&self.handler_of(seq)].agent);
        if let Some(state) = failure.state.take() {
            self.settings.check_json("state", &state)?;
            self.agents[agent].state = Some(state);
        }
        failure.error.truncate(failure.error.floor_char_boundary(ERROR_BYTES));
        if is_step {
            self.fail_step(turn, seq, failure);
            return Ok(());
        }
        let least_wait = failure.retry_after.unwrap_or_default().min(self.settings.outage_grace);
        if failure.unavailable {
            self.observe_outage(turn, agent, &failure.error, least_wait);
        }
        if failure.unavailable && failure.retry && in_grace {
            self.end_attempt(turn, seq, AttemptOutcome::Unavailable, Some(&failure.error));
            let in_a_row = self.ledger[seq].attempts.iter().rev();
            let in_a_row = in_a_row
                .take_while(|attempt| attempt.outcome() == Some(AttemptOutcome::Unavailable));
            let due = now + self.backoff(in_a_row.count() as u32).max(least_wait);
            self.requeue(turn, seq, Some(due), false);
            return self.announce_failure(turn, seq, &Fault::new("unavailable", failure.error));
        }
        let may_retry = failure.retry && self.has_retry_left(seq);
        self.end_attempt(turn, seq, AttemptOutcome::Failed, Some(&failure.error));
        self.retry_or_bury(turn, seq, may_retry, least_wait, Fault::new("failed", failure.error))
    }

    pub(super) fn time_out(&mut self, turn: &mut Turn, seq: Seq) -> Result<()> {
        let error = format!("the attempt did not end within its {:?}", self.leases[&seq].ttl);
        let may_retry = self.has_retry_left(seq);
        self.end_attempt(turn, seq, AttemptOutcome::Timeout, Some(&error));
        self.retry_or_bury(turn, seq, may_retry, Duration::ZERO, Fault::new("timeout", error))
    }

    /// Takes a message back from its agent at no attempt's cost.
    pub(super) fn release(&mut self, turn: &mut Turn, seq: Seq) {
        self.end_attempt(turn, seq, AttemptOutcome::Released, None);
        self.requeue(turn, seq, None, false);
    }

    /// Whether another attempt may follow the one that is running.
    pub(super) fn has_retry_left(&self, seq: Seq) -> bool {
        let entry = &self.ledger[seq];
        let of_agent = self.agents[self.leases[&seq].agent].registration.max_retries;
        entry.spent < entry.max_retries().or(of_agent).unwrap_or(self.settings.max_retries)
    }

    fn retry_or_bury(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        may_retry: bool,
        least_wait: Duration,
        fault: Fault,
    ) -> Result<()> {
        self.announce_failure(turn, seq, &fault)?;
        if !may_retry {
            return self.conclude(turn, seq, Ending::Dead, Err(fault));
        }
        let due = turn.now.time + self.backoff(self.ledger[seq].spent).max(least_wait);
        self.requeue(turn, seq, Some(due), false);
        Ok(())
    }

    pub(super) fn requeue(&mut self, turn: &mut Turn, seq: Seq, due: Option<Time>, alone: bool) {
        self.emit(turn, Event::Requeued { seq, due, alone });
        self.schedule(turn, seq);
    }

    /// The wait after this many failures. Jitter keeps those that failed together from retrying together.
    pub(super) fn backoff(&mut self, failures: u32) -> Duration {
        let doubled = self
            .settings
            .retry_backoff
            .saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        let wait = doubled.min(self.settings.max_retry_backoff);
        wait - (wait / 5).mul_f64(self.random.f64())
    }
}
