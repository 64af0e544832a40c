use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::program::Process;
use super::{Frame, Program, Session, printable};
use crate::agent::Until;
use crate::bus::{Bus, Delivery, Inbox, Incoming};
use crate::message::{Ack, Command, Error, Location, Registration, Result};

/// A program that ends this often in a row without reading a byte is broken, and no message is to blame.
const FALSE_STARTS: u32 = 3;
const RESTART_PAUSE: Duration = Duration::from_millis(100);
/// Until a program reads its input, its leases are renewed this often, for up to this long.
const START_CHECK: Duration = Duration::from_millis(50);
const SLOW_START: Duration = Duration::from_secs(10);
const LONGEST_START: Duration = Duration::from_secs(120);
/// How long a program has to end by itself once its input or output is closed.
const GRACE: Duration = Duration::from_secs(2);

/// An agent in a child process that speaks the session protocol on its standard input and output.
///
/// This registers it, sends its first ACKs, derives its steps' ids, and starts it again if it dies.
#[derive(Clone, Debug)]
pub struct ChildAgent {
    pub(super) registration: Registration,
    pub(super) program: Program,
    /// How many timeouts in a row, with no word between them, show that it hangs.
    patience: Option<u32>,
}

/// How one run of the program ended.
enum End {
    /// It was our decision.
    Finished,
    /// The bus closed, or put it out.
    Disconnected,
    Died(String),
    /// It died without having read anything.
    FalseStart(String),
    /// Everything that it held timed out, without a word from it.
    Hung,
}

impl ChildAgent {
    /// An agent that runs `program`.
    pub fn new(registration: Registration, program: Program) -> Self {
        Self {
            registration: Registration { location: Location::Child, ..registration },
            program,
            patience: None,
        }
    }

    /// Starts it again after every timeout, so that one hung handler spoils no later one.
    pub(crate) fn impatient(self) -> Self {
        Self { patience: Some(1), ..self }
    }

    /// Works until the bus closes or `until` says so. Dropping the future is a clean shutdown.
    pub async fn run_until(self, bus: Bus, until: Until) -> Result<()> {
        let (name, mut false_starts) = (self.program.name(), 0);
        loop {
            let (process, stdin, stdout) =
                self.program.spawn(Some(&self.registration.agent_id), |command| command)?;
            let mut inbox = bus.connect(self.registration.clone()).await?;
            match self.converse(&mut inbox, process, stdin, stdout, &until).await {
                End::Finished => return inbox.leave().await,
                End::Disconnected => return inbox.why_ended().await,
                End::Hung => {
                    tracing::warn!("{name} has stopped answering; starting it again");
                    inbox.leave().await?;
                }
                End::Died(cause) => {
                    tracing::warn!("{cause}; starting it again");
                    false_starts = 0;
                    inbox.crashed(cause).await?;
                }
                End::FalseStart(cause) => {
                    inbox.leave().await?;
                    false_starts += 1;
                    if false_starts == FALSE_STARTS {
                        return Err(Error::Invalid(format!(
                            "{cause} before reading its input, {FALSE_STARTS} times in a row"
                        )));
                    }
                    sleep(RESTART_PAUSE).await;
                }
            }
        }
    }

    async fn converse(
        &self,
        inbox: &mut Inbox,
        mut process: Process,
        stdin: ChildStdin,
        stdout: ChildStdout,
        until: &Until,
    ) -> End {
        let settings = inbox.bus().settings();
        let patience =
            self.patience.or(self.registration.max_concurrency).unwrap_or(settings.max_concurrency);
        let mut lines = Lines {
            reader: BufReader::with_capacity(1 << 16, stdout),
            line: Vec::new(),
            limit: settings.max_frame_bytes(),
        };
        let written = AtomicU64::new(0);
        let (gauge, started) = (stdin.as_fd().try_clone_to_owned().ok(), Instant::now());
        let is_unread = |pipe: &OwnedFd| {
            rustix::io::ioctl_fionread(pipe).is_ok_and(|unread| unread == written.load(Relaxed))
        };
        let (mut input, mut is_starting) = (Input { pipe: stdin, written: &written }, true);
        let (out, outgoing) = mpsc::unbounded_channel();
        let (mut session, mut reached) =
            (Session::new(inbox.bus().clone()), pin!(until.reached(inbox)));
        let (mut silent_timeouts, mut is_stopping, mut has_warned) = (0, false, false);
        let end = {
            let mut writing = pin!(input.write(outgoing));
            loop {
                if is_stopping && session.is_idle() {
                    break Some(End::Finished);
                }
                tokio::select! {
                    line = lines.next() => match line {
                        Ok(Some(line)) => if self.hear(&mut session, &line).await { silent_timeouts = 0 },
                        Ok(None) => break None,
                        Err(problem) => return End::Died(format!("{} {problem}", self.program.name())),
                    },
                    () = &mut writing => unreachable!("the channel stays open"),
                    line = session.answered() => line.into_iter().for_each(|line| drop(out.send((line, None)))),
                    incoming = inbox.next() => {
                        let Some(incoming) = incoming else { break Some(End::Disconnected) };
                        silent_timeouts += u32::from(matches!(&incoming, Incoming::Cancel { reason, .. } if reason == "timeout"));
                        if silent_timeouts == patience {
                            return End::Hung;
                        }
                        let line = session.push(&incoming);
                        let _ = out.send((line, if let Incoming::Delivery(delivery) = incoming { Some(delivery) } else { None }));
                    }
                    () = &mut reached, if !is_stopping => is_stopping = true,
                    // The time that it takes to start is no message's fault.
                    () = sleep(START_CHECK), if is_starting && !session.is_idle() => {
                        is_starting = started.elapsed() < LONGEST_START && gauge.as_ref().is_some_and(is_unread);
                        if is_starting && started.elapsed() > SLOW_START && !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!("still waiting for {} to read its input; a program that takes one message needs --exec", self.program.name());
                        }
                        session.renew_leases().await;
                    }
                    _ = process.0.wait() => break None,
                }
            }
        };
        let has_read_nothing = gauge.is_some_and(|pipe| is_unread(&pipe));
        drop(input);
        // All that it wrote before it died still counts.
        let last_words = async {
            while let Ok(Some(line)) = lines.next().await {
                self.hear(&mut session, &line).await;
            }
        };
        let _ = timeout(GRACE, last_words).await;
        let cause = match timeout(GRACE, process.0.wait()).await {
            Ok(Ok(status)) => format!("{} ended with {status}", self.program.name()),
            _ => format!("{} closed its output", self.program.name()),
        };
        end.unwrap_or(if has_read_nothing { End::FalseStart(cause) } else { End::Died(cause) })
    }

    /// Whether the line was a frame.
    async fn hear(&self, session: &mut Session, line: &[u8]) -> bool {
        let Some(mut frame) = Frame::parse(line) else {
            if !line.trim_ascii().is_empty() {
                tracing::info!(
                    "{}: {}",
                    self.registration.agent_id,
                    printable(String::from_utf8_lossy(line).trim_end())
                );
            }
            return false;
        };
        if let Ok(Command::Register(own)) = &mut frame.command {
            **own = self.merged(std::mem::take(own));
        }
        session.accept(frame).await;
        true
    }

    /// The program's own registration adds to the one made for it, so that it runs under any name
    /// and transport.
    fn merged(&self, own: Registration) -> Registration {
        let given = self.registration.clone();
        Registration {
            capabilities: [given.capabilities, own.capabilities].concat(),
            roles: [given.roles, own.roles].concat(),
            subscriptions: own.subscriptions,
            labels: own.labels.into_iter().chain(given.labels).collect(),
            description: given.description.or(own.description),
            max_concurrency: given.max_concurrency.or(own.max_concurrency),
            version: given.version.or(own.version),
            ttl_seconds: given.ttl_seconds.or(own.ttl_seconds),
            max_retries: given.max_retries.or(own.max_retries),
            ..given
        }
    }
}

struct Lines {
    reader: BufReader<ChildStdout>,
    /// Kept here, so that dropping `next` halfway loses nothing.
    line: Vec<u8>,
    limit: u64,
}

impl Lines {
    async fn next(&mut self) -> Result<Option<Vec<u8>>, String> {
        let room = self.limit - self.line.len() as u64;
        let read = (&mut self.reader).take(room).read_until(b'\n', &mut self.line).await;
        read.map_err(|error| format!("cannot be read: {error}"))?;
        if self.line.len() as u64 == self.limit {
            return Err(format!(
                "wrote a line of over {} bytes, twice max_completion_bytes",
                self.limit
            ));
        }
        Ok(Some(std::mem::take(&mut self.line)).filter(|line| !line.is_empty()))
    }
}

struct Input<'a> {
    pipe: ChildStdin,
    written: &'a AtomicU64,
}

impl Input<'_> {
    /// A program that has died is noticed by its exit, so a failed write only ends the writing.
    async fn write(&mut self, mut outgoing: mpsc::UnboundedReceiver<(String, Option<Delivery>)>) {
        let mut batch = Vec::new();
        while outgoing.recv_many(&mut batch, 256).await > 0 {
            let text: String = batch.iter().map(|(line, _)| line.as_str()).collect();
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                let Ok(count) = self.pipe.write(rest).await else {
                    return std::future::pending().await;
                };
                self.written.fetch_add(count as u64, Relaxed);
                rest = &rest[count..];
            }
            batch
                .drain(..)
                .filter_map(|(_, delivery)| delivery)
                .for_each(|delivery| delivery.ack(Ack::Received));
        }
    }
}
