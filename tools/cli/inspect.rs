//! `show` and `context`.

use anyhow::Result;
use clap::Args;
use tapebus::{AttemptReport, Report};

use crate::cli::options::Global;
use crate::cli::output::preview;

#[derive(Args)]
pub struct Show {
    /// The message's id
    id: String,
}

impl Show {
    pub async fn run(self, global: &Global) -> Result<()> {
        Ok(global.print(&global.open().await?.show(&self.id).await?, describe_report)?)
    }
}

fn describe_report(report: &Report) -> Vec<String> {
    let message = &report.message;
    let fields = [
        ("id", Some(message.id.clone())),
        ("state", Some(report.state.to_string())),
        ("type", Some(message.kind.to_string())),
        ("target", Some(message.target.to_string())),
        ("source", message.source.clone()),
        ("scope", message.scope_id.clone()),
        ("parent", message.parent_id.clone()),
        ("trace", message.trace_id.clone().filter(|trace| *trace != message.id)),
        ("created", message.created_at.map(|time| format!("{time:.3}"))),
        ("payload", Some(preview(message.payload.as_str()))),
        ("result", report.result.as_ref().map(|result| preview(result.as_str()))),
        (
            "error",
            report
                .error
                .as_ref()
                .map(|fault| format!("{}: {}", fault.code, preview(&fault.message))),
        ),
        ("waits for", Some(report.waiting_for.join(", ")).filter(|names| !names.is_empty())),
        ("retry at", report.retry_at.map(|time| format!("{time:.3}"))),
    ];
    let fields =
        fields.into_iter().filter_map(|(name, value)| Some(format!("{name:<9} {}", value?)));
    fields
        .chain(
            report
                .attempts
                .iter()
                .map(|attempt| format!("attempt   {}", describe_attempt(attempt))),
        )
        .collect()
}

pub fn describe_attempt(attempt: &AttemptReport) -> String {
    let outcome = attempt.outcome.map_or("running".into(), |outcome| outcome.to_string());
    let error =
        attempt.error.as_ref().map_or(String::new(), |error| format!(": {}", preview(error)));
    format!(
        "{:.3} {}, last ACK {}, {outcome}{error}",
        attempt.delivered_at, attempt.agent, attempt.last_ack
    )
}

#[derive(Args)]
pub struct Context {
    /// The conversation's id
    conversation_id: String,
    /// The version [default: the latest]
    #[arg(long, value_name = "N")]
    snapshot_version: Option<u64>,
    /// First let only agents with these capabilities or roles use it; with none, anyone
    #[arg(long, value_name = "NAME", num_args = 0..)]
    restrict: Option<Vec<String>>,
}

impl Context {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = global.open().await?;
        if let Some(access_scope) = self.restrict {
            bus.restrict_context(&self.conversation_id, access_scope).await?;
        }
        let context = bus.context(&self.conversation_id, self.snapshot_version).await?;
        Ok(global.print(&context, |context| {
            vec![format!("version {}", context.snapshot_version), context.state.to_string()]
        })?)
    }
}
