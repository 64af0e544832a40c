use foldhash::HashMap;
use tokio::sync::{mpsc, watch};

use super::Responder;
use super::storage::Storage;
use crate::broker::{Answer, Effect, Push, Reading, Ticket};
use crate::message::{Error, Happenings, Reply, Result, SessionId};

/// It needs no bound of its own: an agent is never sent more than its `max_concurrency`.
pub(crate) type Mailbox = mpsc::UnboundedSender<Push>;

/// All that waits for the next sync before it may leave.
#[derive(Default)]
pub(super) struct Outbox {
    answers: Vec<(Responder, Result<Reply>)>,
    readings: Vec<(Responder, Reading)>,
    effects: Vec<Effect>,
    /// Callers whom a later effect answers.
    waiting: HashMap<Ticket, Responder>,
    mailboxes: HashMap<SessionId, Mailbox>,
    last_ticket: u64,
    /// Callers who wait for the log to grow past their cursors.
    followers: Vec<(Responder, u64)>,
    revocations: watch::Sender<()>,
    /// The size of the stored results among `answers`.
    bytes: u64,
}

impl Outbox {
    pub fn attach(&mut self, session: SessionId, mailbox: Mailbox) {
        // A registration that was refused leaves its mailbox behind.
        if self.mailboxes.len() == self.mailboxes.capacity() {
            self.mailboxes.retain(|_, mailbox| !mailbox.is_closed());
            self.mailboxes.reserve(self.mailboxes.len());
        }
        self.mailboxes.insert(session, mailbox);
    }

    pub fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    pub fn effects(&mut self) -> &mut Vec<Effect> {
        &mut self.effects
    }

    /// How many things the next sync would let go.
    pub fn len(&self) -> usize {
        self.answers.len() + self.readings.len() + self.effects.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn revocations(&self) -> watch::Receiver<()> {
        self.revocations.subscribe()
    }

    pub fn hold(&mut self, ticket: Ticket, responder: Option<Responder>, answer: Answer) {
        let Some(responder) = responder else { return };
        match answer {
            Answer::Now(reply) => {
                self.bytes += reply.stored_bytes();
                self.answers.push((responder, Ok(reply)));
            }
            Answer::Follow(cursor) => {
                self.followers.retain(|(follower, _)| !follower.is_abandoned());
                self.followers.push((responder, cursor));
            }
            Answer::Refused(error) => self.answers.push((responder, Err(error))),
            Answer::Read(reading) => self.readings.push((responder, reading)),
            Answer::Later | Answer::Purge => drop(self.waiting.insert(ticket, responder)),
        }
    }

    pub fn release(&mut self, storage: &Storage) {
        for (responder, answer) in self.answers.drain(..) {
            responder.send(answer);
        }
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Reply(ticket, answer) => {
                    if let Some(responder) = self.waiting.remove(&ticket) {
                        responder.send(answer);
                    }
                }
                Effect::Push(session, push) => {
                    drop(self.mailboxes.get(&session).map(|mailbox| mailbox.send(push)))
                }
                Effect::Revoked => self.revocations.send_replace(()),
                Effect::HangUp(session) => drop(self.mailboxes.remove(&session)),
            }
        }
        for (follower, cursor) in
            self.followers.extract_if(.., |(_, cursor)| *cursor < storage.log.synced())
        {
            follower.send(Ok(Reply::Happenings(Happenings { events: Vec::new(), cursor })));
        }
        self.bytes = 0;
        for (responder, reading) in self.readings.drain(..) {
            storage.read_beside(move |contents| {
                if !responder.is_abandoned() {
                    responder.send(reading(contents));
                }
            });
        }
    }

    /// Gives every caller an error in place of an answer, and ends every session.
    pub fn abandon(&mut self, error: impl Fn() -> Error) {
        let Self { answers, readings, waiting, followers, .. } = std::mem::take(self);
        let held = answers
            .into_iter()
            .map(|(responder, _)| responder)
            .chain(readings.into_iter().map(|(responder, _)| responder));
        held.chain(waiting.into_values())
            .chain(followers.into_iter().map(|(responder, _)| responder))
            .for_each(|responder| responder.send(Err(error())));
    }
}
