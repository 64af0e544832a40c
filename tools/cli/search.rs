//! `list` and `count`.

use anyhow::Result;
use clap::Args;
use tapebus::{Filter, Paging, Report, Seq, State, json};

use crate::cli::options::{FilterOptions, Global};
use crate::cli::output::{preview, table};

#[derive(Args)]
pub struct Criteria {
    /// Only messages in this state: queued, in_flight, retrying, parked, done, dead or cancelled; may be repeated
    #[arg(long, value_name = "STATE", value_parser = states)]
    state: Vec<Vec<State>>,
    #[command(flatten)]
    filter: FilterOptions,
}

fn states(name: &str) -> serde_json::Result<Vec<State>> {
    serde_json::from_value(json!({"states": [name]})).map(|filter: Filter| filter.states)
}

impl From<Criteria> for Filter {
    fn from(criteria: Criteria) -> Self {
        let mut filter = Self::from(criteria.filter);
        filter.states = criteria.state.concat();
        filter
    }
}

impl Criteria {
    pub async fn count(self, global: &Global) -> Result<()> {
        let counts = global.open().await?.count(&self.into()).await?;
        Ok(global.print(&counts, |counts| {
            let total = ("total", counts.by_name().iter().map(|(_, count)| count).sum());
            let rows = counts.by_name().into_iter().filter(|(_, count)| *count > 0).chain([total]);
            table(rows.map(|(state, count)| [state.replace('_', " "), count.to_string()]))
        })?)
    }
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    criteria: Criteria,
    /// The most messages to show
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Go on after the message with this `seq`
    #[arg(long, value_name = "SEQ")]
    cursor: Option<u64>,
    /// Start with the oldest, and not the newest
    #[arg(long)]
    oldest_first: bool,
}

impl List {
    pub async fn run(self, global: &Global) -> Result<()> {
        let limit = Some(self.limit.saturating_add(1) as usize);
        let paging = Paging {
            cursor: self.cursor.map(Seq),
            limit,
            newest_first: !self.oldest_first,
            brief: !global.json,
        };
        let (mut scan, mut last) =
            (global.open().await?.search(self.criteria.into(), paging), None);
        for _ in 0..self.limit {
            let Some(report) = scan.next().await? else { return Ok(()) };
            global.print(&report, describe)?;
            last = report.message.seq;
        }
        if let Some(Seq(last)) = scan.next().await?.and(last) {
            eprintln!("there are more: --cursor {last}");
        }
        Ok(())
    }
}

fn describe(Report { message, state, attempts, is_step, .. }: &Report) -> Vec<String> {
    let what = if *is_step {
        format!("step {}", message.target.name)
    } else {
        format!("to {}", message.target)
    };
    let agent = attempts.last().map_or(String::new(), |attempt| format!("  by {}", attempt.agent));
    let (created, payload) =
        (message.created_at.unwrap_or_default(), preview(message.payload.as_str()));
    vec![format!(
        "{created:.3}  {:<9}  {}  {what}{agent}  {payload}",
        state.to_string(),
        message.id
    )]
}
