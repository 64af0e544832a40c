use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, interval, sleep_until, timeout};
use tokio_tungstenite::tungstenite::Message as Packet;

use super::endpoint::Endpoint;
use super::packets::{Socket, lines, queue};
use crate::broker::Push;
use crate::engine::{Mailbox, Responder};
use crate::message::{Command, Error, FromBus, LeaseId, Registration, Reply, Result};
use crate::stored::Parcel;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// Well inside the time that the bus keeps a silent agent's leases.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Calls wait this long for a server to come back. An agent itself waits for ever.
const PATIENCE: Duration = Duration::from_secs(120);
/// The server pings three times in this.
const SILENCE: Duration = Duration::from_secs(60);
const REGISTERING: u64 = 0;

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are calls, and a box would cost each one"
)]
pub(super) enum Input {
    Call(Command, Option<Responder>, Option<Place>),
    Close(oneshot::Sender<()>),
}

/// One of the calls that may be unanswered at once.
pub(super) struct Place(pub Arc<Semaphore>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.add_permits(1);
    }
}

pub(super) struct Connection {
    /// `None` for pipes, which cannot be opened again and need no heartbeat.
    endpoint: Option<Endpoint>,
    inputs: mpsc::UnboundedReceiver<Input>,
    mailbox: Option<Mailbox>,
    /// By `ref`, which is also the order to repeat them in.
    unanswered: BTreeMap<u64, Call>,
    last_ref: u64,
    /// What the agent last registered as, for doing so again.
    registration: Option<Registration>,
    leases: BTreeSet<LeaseId>,
    /// Packets that wait to be written.
    outgoing: VecDeque<String>,
    closer: Option<oneshot::Sender<()>>,
    is_closing: bool,
}

struct Call {
    line: String,
    read: fn(&str) -> Result<Reply>,
    responder: Responder,
    is_repeatable: bool,
    was_sent: bool,
    effect: Effect,
    _place: Option<Place>,
}

/// What a call's answer means for the connection itself.
enum Effect {
    None,
    Registers(Box<Registration>),
    Ends(LeaseId),
}

impl Connection {
    pub fn new(
        endpoint: Option<Endpoint>,
        inputs: mpsc::UnboundedReceiver<Input>,
        mailbox: Option<Mailbox>,
    ) -> Self {
        let (unanswered, leases) = (BTreeMap::new(), BTreeSet::new());
        Self {
            endpoint,
            inputs,
            mailbox,
            unanswered,
            last_ref: REGISTERING,
            registration: None,
            leases,
            outgoing: VecDeque::new(),
            closer: None,
            is_closing: false,
        }
    }

    pub async fn run(mut self, mut socket: Option<Socket>, ended: Arc<Mutex<Option<Error>>>) {
        let why = loop {
            let connected = match socket.take() {
                Some(socket) => Ok(socket),
                None => self.reconnect().await,
            };
            let lost = match connected {
                Ok(socket) => self.converse(socket).await,
                Err(fatal) => Err(fatal),
            };
            match lost {
                Ok(())
                    if self.endpoint.as_ref().is_some_and(|endpoint| endpoint.is_lasting)
                        && !self.is_closing =>
                {
                    self.give_up(|call| call.was_sent && !call.is_repeatable, unknown)
                }
                Ok(()) => break Error::Closed,
                Err(fatal) => break fatal,
            }
        };
        *ended.lock() = Some(why.clone());
        self.inputs.close();
        while let Ok(input) = self.inputs.try_recv() {
            self.accept(input);
        }
        self.give_up(|call| call.was_sent && matches!(why, Error::Closed), unknown);
        self.give_up(|_| true, || why.clone());
    }

    fn give_up(&mut self, is_lost: impl Fn(&Call) -> bool, why: impl Fn() -> Error) {
        self.unanswered
            .extract_if(.., |_, call| is_lost(call))
            .for_each(|(_, call)| call.responder.send(Err(why())));
    }

    async fn reconnect(&mut self) -> Result<Socket> {
        let endpoint = self.endpoint.clone().ok_or(Error::Closed)?;
        let (mut pause, mut patient_until) = (FIRST_PAUSE, Instant::now() + PATIENCE);
        loop {
            let failure = match endpoint.dial().await {
                Err(failure @ Error::Io { .. }) if endpoint.is_lasting => failure,
                settled => return settled,
            };
            tracing::debug!(%failure, "the bus is out of reach");
            if Instant::now() >= patient_until && self.mailbox.is_none() {
                patient_until = Instant::now() + PATIENCE;
                self.give_up(|call| call.was_sent, unknown);
                self.give_up(|_| true, || failure.clone());
            }
            // Jitter keeps a thousand agents from all coming back in one instant.
            let again = Instant::now() + pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            pause = LONGEST_PAUSE.min(2 * pause);
            while Instant::now() < again {
                tokio::select! {
                    () = sleep_until(again) => {}
                    input = self.inputs.recv() => self.take(input),
                }
                if self.is_closing {
                    return Err(Error::Closed);
                }
            }
        }
    }

    /// Returns when the connection is lost or closed. An error means that connecting again would not help.
    async fn converse(&mut self, socket: Socket) -> Result<()> {
        self.outgoing.clear();
        if let Some(registration) = self.registration.clone() {
            let registration = Registration {
                leases: self.leases.iter().copied().collect(),
                subscriptions: Vec::new(),
                resumed: true,
                ..registration
            };
            queue(
                &mut self.outgoing,
                Command::Register(Box::new(registration)).frame(Some(REGISTERING))?,
            );
        }
        self.unanswered.values().for_each(|call| queue(&mut self.outgoing, &call.line));

        // Writing has its own future, so that a server that waits for us to read is never kept waiting.
        let ((mut sink, mut stream), (packets, mut to_write)) =
            (socket, mpsc::unbounded_channel::<String>());
        let mut writing = std::pin::pin!(async move {
            while let Some(packet) = to_write.recv().await {
                sink.send(Packet::Text(packet.into())).await?;
            }
            sink.close().await
        });
        let (mut beats, mut last_heard, mut first_unsent) = (
            interval(
                self.endpoint.as_ref().map_or(SILENCE, |endpoint| endpoint.heartbeat_interval),
            ),
            Instant::now(),
            0,
        );
        while !self.is_closing || !self.outgoing.is_empty() {
            self.unanswered.range_mut(first_unsent..).for_each(|(_, call)| call.was_sent = true);
            first_unsent = self.last_ref + 1;
            self.outgoing.drain(..).for_each(|packet| drop(packets.send(packet)));
            if self.is_closing {
                break;
            }
            tokio::select! {
                _ = &mut writing => return Ok(()),
                packet = stream.next() => {
                    let mut next = Some(packet);
                    while let Some(packet) = next {
                        match packet {
                            Some(Ok(Packet::Text(text))) => lines(&text).try_for_each(|line| self.hear(&text[line]))?,
                            Some(Ok(Packet::Close(_)) | Err(_)) | None => return Ok(()),
                            Some(Ok(_)) => {}
                        }
                        next = stream.next().now_or_never();
                    }
                    last_heard = Instant::now();
                }
                input = self.inputs.recv() => {
                    self.take(input);
                    // Whatever else is ready goes in the same packet.
                    while let Ok(input) = self.inputs.try_recv() {
                        self.accept(input);
                    }
                }
                _ = beats.tick(), if self.endpoint.is_some() => match self.registration {
                    _ if last_heard.elapsed() > SILENCE => return Ok(()),
                    Some(_) => queue(&mut self.outgoing, Command::Heartbeat { state: None }.frame(None)?),
                    None => {}
                },
            }
        }
        drop(packets);
        let goodbye = async { tokio::join!(writing, stream.count()) };
        let _ = timeout(LONGEST_PAUSE, goodbye).await;
        Ok(())
    }

    fn take(&mut self, input: Option<Input>) {
        match input {
            Some(input) => self.accept(input),
            None => self.is_closing = true,
        }
    }

    fn accept(&mut self, input: Input) {
        let (mut command, responder, place) = match input {
            Input::Call(command, responder, place) => (command, responder, place),
            Input::Close(closer) => return (self.closer, self.is_closing) = (Some(closer), true),
        };
        self.last_ref += 1;
        let line = match command.frame(responder.as_ref().map(|_| self.last_ref)) {
            Ok(line) => line,
            Err(error) => {
                return responder
                    .into_iter()
                    .for_each(|responder| responder.send(Err(error.clone())));
            }
        };
        queue(&mut self.outgoing, &line);
        let (read, is_repeatable) = (command.reply_reader(), command.is_repeatable());
        let effect = match command {
            Command::Register(registration) => Effect::Registers(registration),
            Command::Complete { lease, .. } | Command::Fail { lease, .. } => Effect::Ends(lease),
            Command::Leave { .. } => {
                (self.registration, self.mailbox) = (None, None);
                Effect::None
            }
            _ => Effect::None,
        };
        if let Some(responder) = responder {
            self.unanswered.insert(
                self.last_ref,
                Call {
                    line,
                    read,
                    responder,
                    is_repeatable,
                    was_sent: false,
                    effect,
                    _place: place,
                },
            );
        }
    }

    fn hear(&mut self, line: &str) -> Result<()> {
        let unreadable = |problem: &dyn std::fmt::Display| {
            Error::io("read the server's answer", io::Error::other(problem.to_string()))
        };
        let frame: FromBus = serde_json::from_str(line).map_err(|error| unreadable(&error))?;
        let push = match frame {
            FromBus { op: "end", error: Some(error), .. }
            | FromBus { r#ref: Some(REGISTERING), error: Some(error), .. }
                if !is_passing(&error.code) =>
            {
                return Err(error.into());
            }
            // The server is going down. The call is repeated once it is back.
            FromBus { error: Some(error), .. } if is_passing(&error.code) => return Ok(()),
            FromBus { op: "reply", r#ref: Some(reference), result, error, .. } => {
                if let Some(call) = self.unanswered.remove(&reference) {
                    let answer = error.map_or_else(
                        || (call.read)(result.unwrap_or(RawValue::NULL).get()),
                        |error| Err(error.into()),
                    );
                    match (call.effect, &answer) {
                        (Effect::Registers(registration), Ok(_)) => {
                            self.registration = Some(*registration)
                        }
                        (Effect::Ends(lease), answer)
                            if !answer.as_ref().is_err_and(Error::is_bad_input) =>
                        {
                            _ = self.leases.remove(&lease)
                        }
                        _ => {}
                    }
                    call.responder.send(answer);
                }
                return Ok(());
            }
            FromBus {
                op: "deliver",
                lease: Some(lease),
                attempt: Some(attempt),
                message: Some(message),
                ..
            } => {
                self.leases.insert(lease);
                Push::Deliver { lease, attempt, parcel: Parcel::Open(message) }
            }
            FromBus { op: "cancel", lease: Some(lease), reason, .. } => {
                self.leases.remove(&lease);
                Push::Cancel { lease, reason: reason.unwrap_or_default().into() }
            }
            _ => return Ok(()),
        };
        self.mailbox.as_ref().map(|mailbox| mailbox.send(push));
        Ok(())
    }
}

fn is_passing(code: &str) -> bool {
    matches!(code, "closed" | "stopped" | "outcome_unknown")
}

fn unknown() -> Error {
    Error::OutcomeUnknown(Arc::new(Error::io(
        "reach the server",
        io::ErrorKind::ConnectionReset.into(),
    )))
}
