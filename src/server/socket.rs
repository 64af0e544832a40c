//! The session protocol over a WebSocket.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message as Packet, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures_util::stream::SplitSink;
use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::time::{Instant, interval_at, timeout};

use super::caller::Caller;
use super::http::App;
use super::listener::Place;
use crate::bus::{Bus, Inbox, Incoming};
use crate::client::CALLS_IN_FLIGHT;
use crate::client::packets::{PACKET_BYTES, READ_BYTES, lines, queue};
use crate::message::{Command, Error, Json, Location, Reply, Result, ToAgent};
use crate::session::{Frame, Session, reply_line};

pub(super) async fn upgrade(
    State(app): State<App>,
    Extension(place): Extension<Place>,
    Caller(bus): Caller,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let (upgrade, limit) = (
        upgrade.map_err(|error| Error::Invalid(error.body_text()))?,
        bus.settings().max_frame_bytes() as usize,
    );
    let upgrade =
        upgrade.read_buffer_size(READ_BYTES).max_message_size(limit).max_frame_size(limit);
    Ok(upgrade.on_upgrade(async move |socket| {
        let _place = place;
        Connection {
            session: Session::new(bus.clone()),
            bus,
            inbox: None,
            outgoing: Outgoing::default(),
        }
        .run(app, socket)
        .await;
    }))
}

struct Connection {
    /// As the token's holder, whatever it has registered as.
    bus: Bus,
    session: Session,
    inbox: Option<Inbox>,
    outgoing: Outgoing,
}

impl Connection {
    async fn run(mut self, app: App, socket: WebSocket) {
        let (mut sink, mut stream) = socket.split();
        let (patience, most_bytes) =
            (self.bus.settings().idle_timeout, self.bus.settings().max_session_bytes as usize);
        let (mut ended, mut pings, mut last_heard) = (
            std::pin::pin!(app.ended(&self.bus)),
            interval_at(Instant::now() + patience / 3, patience / 3),
            Instant::now(),
        );
        let why = loop {
            // A client that does not read is first not listened to, and then let go.
            if self.outgoing.bytes > most_bytes {
                return;
            }
            let (may_read, has_output) =
                (self.outgoing.bytes < most_bytes / 16, self.outgoing.is_pending());
            tokio::select! {
                packet = stream.next(), if may_read => {
                    match packet {
                        Some(Ok(Packet::Text(text))) => self.hear(text.as_bytes()).await,
                        Some(Ok(Packet::Binary(bytes))) => self.hear(&bytes).await,
                        Some(Ok(Packet::Ping(_) | Packet::Pong(_))) => {}
                        Some(Ok(Packet::Close(_))) | None => return,
                        Some(Err(error)) => break Error::Invalid(error.to_string()),
                    }
                    last_heard = Instant::now();
                }
                line = self.session.answered() => self.outgoing.extend(line),
                incoming = next(&mut self.inbox) => match incoming {
                    Some(incoming) => self.outgoing.extend(Some(self.session.push(&incoming))),
                    // Having left, it may still be waiting for answers. Otherwise it is to connect again.
                    None => match self.inbox.take().filter(|_| !self.session.has_left()) {
                        Some(inbox) => break inbox.why_ended().await.err().unwrap_or(Error::Closed),
                        None => continue,
                    },
                },
                written = self.outgoing.write(&mut sink), if has_output => match written {
                    // A client that is only being sent things is not idle.
                    Ok(()) if !may_read => last_heard = Instant::now(),
                    Ok(()) => {}
                    Err(_) => return,
                },
                _ = pings.tick() => match last_heard.elapsed() > patience {
                    true => return,
                    false => self.outgoing.is_ping_due = true,
                },
                why = &mut ended => break why,
            }
            self.gather();
        };
        self.outgoing.extend(Some(ToAgent::End { error: (&why).into() }.line()));
        let _ = timeout(Duration::from_secs(1), async {
            self.outgoing.write(&mut sink).await.and(sink.close().await)
        })
        .await;
    }

    /// Takes all else that is ready, so that it shares a packet. Nothing is waited for.
    fn gather(&mut self) {
        while self.outgoing.bytes < PACKET_BYTES {
            if let Some(line) = self.session.answered().now_or_never() {
                self.outgoing.extend(line);
            } else if let Some(Some(incoming)) = next(&mut self.inbox).now_or_never() {
                self.outgoing.extend(Some(self.session.push(&incoming)));
            } else {
                break;
            }
        }
    }

    async fn hear(&mut self, packet: &[u8]) {
        let mut lines: Vec<_> = lines(packet).collect();
        // One pretty-printed object is as good as lines.
        if lines.len() > 1 && serde_json::from_slice::<serde::de::IgnoredAny>(packet).is_ok() {
            lines.splice(.., std::iter::once(0..packet.len()));
        }
        for line in lines.into_iter().map(|line| &packet[line]) {
            let Some(mut frame) = Frame::parse(line) else {
                let refusal = Err(Error::Invalid("a frame is a JSON object with an `op`".into()));
                self.outgoing.extend(Some(reply_line(&Json::default(), &refusal)));
                continue;
            };
            if self.session.calls_in_flight() > 2 * CALLS_IN_FLIGHT && !frame.ends_attempt {
                frame.command = Err(Error::Busy {
                    what: "the session".into(),
                    retry_after: Duration::from_secs(1),
                });
            }
            if let Ok(Command::Register(registration)) = &mut frame.command {
                registration.location = Location::Remote;
                if self.inbox.is_none() {
                    let kept = !registration.leases.is_empty();
                    let connected = self.bus.connect(std::mem::take(registration)).await;
                    let answer = connected
                        .map(|inbox| {
                            self.session.act_as(self.inbox.insert(inbox).bus().clone(), kept)
                        })
                        .map(|()| Reply::Done);
                    // Without this an agent would wait for ever for work, so it is told even with no `ref`.
                    let reference = frame.reference.or_else(|| answer.is_err().then(Json::default));
                    self.outgoing
                        .extend(reference.map(|reference| reply_line(&reference, &answer)));
                    continue;
                }
            }
            self.session.accept(frame).await;
        }
    }
}

async fn next(inbox: &mut Option<Inbox>) -> Option<Incoming> {
    match inbox {
        Some(inbox) => inbox.next().await,
        None => pending().await,
    }
}

#[derive(Default)]
struct Outgoing {
    packets: VecDeque<String>,
    bytes: usize,
    is_ping_due: bool,
    is_unflushed: bool,
}

impl Outgoing {
    fn extend(&mut self, line: Option<String>) {
        let Some(line) = line else { return };
        self.bytes += line.len();
        queue(&mut self.packets, line);
    }

    fn is_pending(&self) -> bool {
        !self.packets.is_empty() || self.is_ping_due || self.is_unflushed
    }

    /// Dropping the future loses nothing: a packet leaves the queue only as the sink takes it.
    async fn write(&mut self, sink: &mut SplitSink<WebSocket, Packet>) -> Result<(), axum::Error> {
        poll_fn(|context| {
            loop {
                std::task::ready!(sink.poll_flush_unpin(context))?;
                self.is_unflushed = false;
                std::task::ready!(sink.poll_ready_unpin(context))?;
                let packet = match self.packets.pop_front() {
                    Some(mut text) => {
                        self.bytes -= text.len();
                        text.pop();
                        Packet::Text(text.into())
                    }
                    None if std::mem::take(&mut self.is_ping_due) => {
                        Packet::Ping(Default::default())
                    }
                    None => return Poll::Ready(Ok(())),
                };
                sink.start_send_unpin(packet)?;
                self.is_unflushed = true;
            }
        })
        .await
    }
}
