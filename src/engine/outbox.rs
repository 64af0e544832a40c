use foldhash::HashMap;
use tokio::sync::{mpsc, watch};

use super::Responder;
use super::storage::Storage;
use crate::broker::{Answer, Effect, Push, Reading, Ticket};
use crate::message::{Error, Happenings, Reply, Result, SessionId};

/// It needs no bound of its own: an agent is never sent more than its `max_concurrency`.
pub(crate) type Mailbox = mpsc::UnboundedSender<Push>;

/// All that waits for a sync before it may leave.
#[derive(Default)]
pub(super) struct Outbox {
    /// What waits for the next group.
    open: Held,
    /// What waits for the group that is being written.
    sealed: Held,
    /// What may leave now.
    synced: Held,
    /// Callers whom a later effect answers.
    waiting: HashMap<Ticket, Responder>,
    mailboxes: HashMap<SessionId, Mailbox>,
    last_ticket: u64,
    /// Callers who wait for the log to grow past their cursors.
    followers: Vec<(Responder, u64)>,
    revocations: watch::Sender<()>,
}

#[derive(Default)]
struct Held {
    answers: Vec<(Responder, Result<Reply>)>,
    readings: Vec<(Responder, Reading)>,
    effects: Vec<Effect>,
    /// The size of the stored results among `answers`.
    bytes: u64,
}

impl Held {
    fn len(&self) -> usize {
        self.answers.len() + self.readings.len() + self.effects.len()
    }

    /// Adds all that `later` holds, and leaves it empty.
    fn take_over(&mut self, later: &mut Self) {
        if self.len() == 0 {
            return std::mem::swap(self, later);
        }
        self.answers.append(&mut later.answers);
        self.readings.append(&mut later.readings);
        self.effects.append(&mut later.effects);
        self.bytes += std::mem::take(&mut later.bytes);
    }

    fn into_responders(self) -> impl Iterator<Item = Responder> {
        let readers = self.readings.into_iter().map(|(responder, _)| responder);
        self.answers.into_iter().map(|(responder, _)| responder).chain(readers)
    }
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
        &mut self.open.effects
    }

    /// How many things wait for the next group.
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn bytes(&self) -> u64 {
        self.open.bytes
    }

    pub fn revocations(&self) -> watch::Receiver<()> {
        self.revocations.subscribe()
    }

    pub fn hold(&mut self, ticket: Ticket, responder: Option<Responder>, answer: Answer) {
        let Some(responder) = responder else { return };
        match answer {
            Answer::Now(reply) => {
                self.open.bytes += reply.stored_bytes();
                self.open.answers.push((responder, Ok(reply)));
            }
            Answer::Follow(cursor) => {
                self.followers.retain(|(follower, _)| !follower.is_abandoned());
                self.followers.push((responder, cursor));
            }
            Answer::Refused(error) => self.open.answers.push((responder, Err(error))),
            Answer::Read(reading) => self.open.readings.push((responder, reading)),
            Answer::Later | Answer::Purge => drop(self.waiting.insert(ticket, responder)),
        }
    }

    /// All that is held so far waits for the group that is now being written.
    pub fn seal(&mut self) {
        self.sealed.take_over(&mut self.open);
    }

    /// That group is on disk.
    pub fn confirm(&mut self) {
        self.synced.take_over(&mut self.sealed);
    }

    /// Lets go of what is confirmed.
    pub fn release(&mut self, storage: &Storage) {
        for (responder, answer) in self.synced.answers.drain(..) {
            responder.send(answer);
        }
        for effect in self.synced.effects.drain(..) {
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
        self.synced.bytes = 0;
        for (responder, reading) in self.synced.readings.drain(..) {
            storage.read_beside(move |contents| {
                if !responder.is_abandoned() {
                    responder.send(reading(contents));
                }
            });
        }
    }

    /// Gives every caller an error in place of an answer, and ends every session.
    pub fn abandon(&mut self, error: impl Fn() -> Error) {
        let Self { open, sealed, synced, waiting, followers, .. } = std::mem::take(self);
        let held = [synced, sealed, open].into_iter().flat_map(Held::into_responders);
        held.chain(waiting.into_values())
            .chain(followers.into_iter().map(|(responder, _)| responder))
            .for_each(|responder| responder.send(Err(error())));
    }
}
