use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tapebus::session::ChildAgent;
use tapebus::{Finish, Registration, Until};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::cli::options::{Global, ProgramOptions, name_and_value, seconds, share};

#[derive(Args)]
pub struct Work {
    /// The agent's name
    #[arg(long, value_name = "NAME")]
    agent: String,
    /// A capability that it offers; may be repeated
    #[arg(long, value_name = "NAME")]
    capability: Vec<String>,
    /// A role that it has; may be repeated
    #[arg(long, value_name = "NAME")]
    role: Vec<String>,
    /// A topic to subscribe to, with `*` for a word and `>` for the rest; may be repeated
    #[arg(long, value_name = "PATTERN")]
    subscribe: Vec<String>,
    /// A label that targets can require; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    label: Vec<(String, String)>,
    /// What it does, for people and other agents
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Let it do all that an admin may
    #[arg(long)]
    admin: bool,
    /// The most messages that it holds at once [default: the bus's max_concurrency]
    #[arg(long, value_name = "N")]
    concurrency: Option<u32>,
    /// Time for one attempt, for messages that set none [default: the bus's ttl]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    ttl: Option<Duration>,
    /// Attempts after the first, for messages that set none [default: the bus's max_retries]
    #[arg(long, value_name = "N")]
    max_retries: Option<u32>,
    /// The agent's version, which dead letters record
    #[arg(long, value_name = "TEXT")]
    agent_version: Option<String>,
    /// End once no message for this agent is unfinished
    #[arg(long)]
    drain: bool,
    #[command(flatten)]
    program: ProgramOptions,
}

impl Work {
    pub async fn run(self, global: &Global) -> Result<()> {
        let mut registration = Registration::new(self.agent);
        registration.capabilities = self.capability;
        registration.roles = self.role;
        registration.subscriptions = self.subscribe;
        registration.labels = self.label.into_iter().collect();
        registration.description = self.description;
        registration.is_admin = self.admin;
        registration.max_concurrency = self.concurrency;
        registration.ttl_seconds = self.ttl.map(|ttl| ttl.as_secs_f64());
        registration.max_retries = self.max_retries;
        registration.version = self.agent_version;
        let (agent, exec) =
            (ChildAgent::new(registration, self.program.program()), self.program.exec);
        let (until, finish) = if self.drain { Until::DRAINED } else { Until::CLOSED }.or_asked();
        let mut signals = Signals::listen()?;
        loop {
            let bus = global.open_or_create().await?;
            let (server, (agent, until)) = (share(&bus).await, (agent.clone(), until.clone()));
            let working = async {
                if exec {
                    agent.exec_until(bus.clone(), until).await
                } else {
                    agent.run_until(bus.clone(), until).await
                }
            };
            let ended = tokio::select! {
                ended = working => Some(ended),
                () = signals.demand_a_stop(&finish) => None,
            };
            // The command that we reached the directory through has gone, so it is ours or another's now.
            if ended.is_some() && !signals.has_asked && bus.is_orphaned().await {
                continue;
            }
            if let Some(server) = server {
                server.shut_down().await;
            }
            ended.transpose()?;
            if bus.directory().is_some() {
                let counts = bus.status().await?.messages;
                eprintln!(
                    "the bus holds {} done, {} dead and {} unfinished",
                    counts.done,
                    counts.dead,
                    counts.unfinished()
                );
            }
            return Ok(bus.close().await?);
        }
    }
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
    has_asked: bool,
}

impl Signals {
    fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            has_asked: false,
        })
    }

    /// The first SIGTERM has the agent finish what it holds. A second, or Ctrl-C, gives that back at once.
    async fn demand_a_stop(&mut self, finish: &Finish) {
        loop {
            tokio::select! {
                _ = self.interrupt.recv() => return,
                _ = self.terminate.recv() => if std::mem::replace(&mut self.has_asked, true) { return },
            }
            eprintln!("finishing the messages in hand; a second signal stops at once");
            finish.ask();
        }
    }
}
