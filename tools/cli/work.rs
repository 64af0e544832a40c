use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tapebus::session::ChildAgent;
use tapebus::{Registration, Until};

use crate::options::{Global, ProgramOptions, name_and_value, seconds, unless_interrupted};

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
        let agent = ChildAgent::new(registration, self.program.program());
        let until = if self.drain { Until::Drained } else { Until::Closed };

        let bus = global.open_or_create().await?;
        let working = async {
            if self.program.exec {
                agent.exec_until(bus.clone(), until).await
            } else {
                agent.run_until(bus.clone(), until).await
            }
        };
        unless_interrupted(working).await?.transpose()?;
        let counts = bus.status().await?.messages;
        eprintln!(
            "the bus holds {} done, {} dead and {} unfinished",
            counts.done,
            counts.dead,
            counts.unfinished()
        );
        Ok(bus.close().await?)
    }
}
