//! `status` and `stats`: the bus at a glance, and how its agents have done.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tapebus::{AgentStatus, Performance};

use crate::cli::options::{FilterOptions, Global, share, unless_interrupted};
use crate::cli::output::{section, span, table};

#[derive(Args)]
pub struct Status {
    /// Show it afresh every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
}

impl Status {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = global.open().await?;
        if !self.watch {
            return Ok(global.print(&bus.status().await?, describe)?);
        }
        let (_server, screen) = (share(&bus).await, console::Term::stdout());
        let watching = async {
            loop {
                let status = bus.status().await?;
                if screen.is_term() && !global.json {
                    screen.clear_screen()?;
                }
                global.print(&status, |status| [describe(status), vec![String::new()]].concat())?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        unless_interrupted(watching).await?.unwrap_or(Ok(()))
    }
}

fn describe(status: &tapebus::Status) -> Vec<String> {
    let total = |of: fn(&AgentStatus) -> u32| {
        status.agents.iter().map(|agent| u64::from(of(agent))).sum::<u64>()
    };
    let (counts, mut lines) = (status.messages, Vec::new());
    lines.extend(table([
        ["in flight".into(), counts.in_flight.to_string()],
        ["queued".into(), counts.queued.to_string()],
        [
            "agent load".into(),
            format!(
                "{} of {} slots",
                total(|agent| agent.load),
                total(|agent| agent.max_concurrency)
            ),
        ],
        ["missed heartbeats".into(), total(|agent| agent.missed_heartbeats).to_string()],
    ]));
    lines.extend((!status.problems.is_empty()).then(String::new));
    for problem in &status.problems {
        lines.push(format!("! {problem}"));
        lines.extend(status.examples.get(problem).map(|id| format!("  trace {id}")));
    }
    let queues = status.queues.iter().filter(|queue| queue.waiting > 0).map(|queue| {
        [
            queue.target.to_string(),
            queue.waiting.to_string(),
            span(queue.waited_seconds * 1e3),
            queue.agents.to_string(),
        ]
    });
    lines.extend(section(["queue", "depth", "first has waited", "agents"], queues));
    let agents = status.agents.iter().map(|agent| {
        let running = status.running.iter().filter(|running| running.agent == agent.agent_id);
        let mut awaited: Vec<&str> =
            running.flat_map(|running| &running.waiting_on).map(|target| &*target.name).collect();
        awaited.sort_unstable();
        awaited.dedup();
        let load = format!("{} of {}", agent.load, agent.max_concurrency);
        [
            agent.agent_id.clone(),
            agent.lifecycle.to_string(),
            load,
            agent.missed_heartbeats.to_string(),
            awaited.join(", "),
        ]
    });
    lines.extend(section(["agent", "state", "load", "missed", "waits on"], agents));
    let others =
        counts.by_name().into_iter().skip(2).map(|(state, count)| format!("{count} {state}"));
    lines.extend([String::new(), others.collect::<Vec<_>>().join(", ")]);
    lines
}

#[derive(Args)]
pub struct Stats {
    /// Look at this many of the newest messages
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    last: u64,
    #[command(flatten)]
    filter: FilterOptions,
}

impl Stats {
    pub async fn run(self, global: &Global) -> Result<()> {
        let stats = global.open().await?.stats_of(&self.filter.into(), self.last).await?;
        Ok(global.print(&stats, |stats| {
            let heading =
                ["", "done", "failed", "success", "p50", "p90", "p99", "tokens in", "out"]
                    .map(Into::into);
            match stats.agents.is_empty() {
                true => vec!["no attempt has ended".into()],
                false => table(
                    [heading].into_iter().chain(stats.agents.iter().chain(&stats.targets).map(row)),
                ),
            }
        })?)
    }
}

fn row(record: &Performance) -> [String; 9] {
    [
        record.of.to_string(),
        record.done.to_string(),
        (record.failed + record.unavailable).to_string(),
        record.success_rate.map_or(String::new(), |rate| format!("{:.1}%", 100.0 * rate)),
        span(record.p50_ms),
        span(record.p90_ms),
        span(record.p99_ms),
        record.usage.input_tokens.to_string(),
        record.usage.output_tokens.to_string(),
    ]
}
