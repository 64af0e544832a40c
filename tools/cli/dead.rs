//! `dead` and `cancel`: dealing with work that will not finish by itself.

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, Subcommand};

use tapebus::{Bus, Command, DeadLetter, json};

use crate::cli::inspect::describe_attempt;
use crate::cli::options::{FilterOptions, Global};
use crate::cli::output::{counted, preview};

#[derive(Subcommand)]
pub enum Dead {
    /// Show dead letters, with their attempts and call chains
    List(FilterOptions),
    /// Queue dead letters again, with fresh attempts; their finished steps are kept
    Redrive(Choice),
    /// End dead letters as cancelled
    Discard(Choice),
}

#[derive(Args)]
#[command(group(ArgGroup::new("choice").required(true).multiple(true).args(["ids", "all", "trace", "scope", "kind", "target", "agent", "tag", "since", "until"])))]
pub struct Choice {
    /// The messages' ids
    #[arg(value_name = "ID", conflicts_with_all = ["all", "filter"])]
    ids: Vec<String>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
}

impl Dead {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = global.open().await?;
        match self {
            Self::List(filter) => {
                for id in bus.dead_ids(filter.into()).await? {
                    global.print(&bus.dead_letter(&id).await?, describe)?;
                }
            }
            Self::Redrive(choice) => {
                choice.apply(global, &bus, "redriven", |id| Command::Redrive { id }).await?
            }
            Self::Discard(choice) => {
                choice.apply(global, &bus, "discarded", |id| Command::Discard { id }).await?
            }
        }
        Ok(bus.close().await?)
    }
}

impl Choice {
    async fn apply(
        self,
        global: &Global,
        bus: &Bus,
        done: &str,
        command: impl Fn(String) -> Command,
    ) -> Result<()> {
        let ids =
            if self.ids.is_empty() { bus.dead_ids(self.filter.into()).await? } else { self.ids };
        let mut first_failure = None;
        for (id, answer) in ids.iter().zip(bus.call_each(&ids, command).await) {
            match answer {
                Ok(_) => global
                    .print(&json!({"id": id, done: true}), |_| vec![format!("{id}  {done}")])?,
                Err(error) => drop(first_failure.get_or_insert(error)),
            }
        }
        first_failure.map_or(Ok(()), |error| Err(error.into()))
    }
}

fn describe(letter: &DeadLetter) -> Vec<String> {
    let DeadLetter { message, error, attempts, call_chain, .. } = letter;
    let mut lines = vec![format!(
        "{}  to {}  {}: {}",
        message.id,
        message.target,
        error.code,
        preview(&error.message)
    )];
    lines
        .extend(attempts.iter().map(|attempt| format!("  attempt  {}", describe_attempt(attempt))));
    if call_chain.len() > 1 {
        let ids: Vec<&str> = call_chain.iter().map(|call| call.id.as_str()).collect();
        lines.push(format!("  calls    {}", ids.join(" > ")));
    }
    lines
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Cancel {
    /// The message's id
    id: Option<String>,
    /// A whole trace instead
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
}

impl Cancel {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = global.open().await?;
        let count = match self.id {
            Some(id) => bus.cancel(&id).await?,
            None => bus.cancel_trace(&self.trace.context("name a message or a trace")?).await?,
        };
        global.print(&json!({"cancelled": count}), |_| {
            vec![format!("cancelled {}", counted(count, "message"))]
        })?;
        Ok(bus.close().await?)
    }
}
