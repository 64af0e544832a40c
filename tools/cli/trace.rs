//! `trace`: a task as a tree.

use anyhow::Result;
use clap::Args;
use tapebus::{Hop, Report};

use crate::cli::options::Global;
use crate::cli::output::{preview, span, table};

/// A longer chain is indented no further.
const DEEPEST: u32 = 16;

#[derive(Args)]
pub struct Trace {
    /// The trace's id, or that of any of its messages
    id: String,
    /// Print a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    mermaid: bool,
}

impl Trace {
    pub async fn run(self, global: &Global) -> Result<()> {
        let trace = global.open().await?.trace(&self.id).await?;
        global.print(&trace, |trace| {
            if self.mermaid { flowchart(&trace.hops) } else { tree(&trace.hops) }
        })?;
        if trace.truncated {
            eprintln!(
                "only the first {} messages are shown; `tapebus list --trace` has them all",
                trace.hops.len()
            );
        }
        Ok(())
    }
}

fn title(report: &Report) -> String {
    let target = &report.message.target;
    if report.is_step { format!("step {}", target.name) } else { target.to_string() }
}

fn tree(hops: &[Hop]) -> Vec<String> {
    let indent = |hop: &Hop| "  ".repeat(hop.depth.min(DEEPEST) as usize);
    let heading =
        ["", "state", "agent", "attempts", "last ACK", "queued", "working", "waiting", "id"]
            .map(Into::into);
    let rows = hops.iter().map(|hop| {
        let (report, last) = (&hop.report, hop.report.attempts.last());
        let time = |millis| if millis > 0.0 { span(millis) } else { "-".into() };
        [
            format!("{}{}", indent(hop), title(report)),
            report.state.to_string(),
            last.map_or("-".into(), |attempt| attempt.agent.clone()),
            report.attempts.len().to_string(),
            last.map_or("-".into(), |attempt| attempt.last_ack.to_string()),
            time(hop.queued_ms),
            time(hop.working_ms),
            time(hop.waiting_ms),
            report.message.id.clone(),
        ]
    });
    let problems =
        hops.iter().map(|hop| Some(format!("{}! {}", indent(hop), preview(hop.problem.as_ref()?))));
    let lines = table([heading].into_iter().chain(rows))
        .into_iter()
        .zip([None].into_iter().chain(problems));
    lines.flat_map(|(row, problem)| [row].into_iter().chain(problem)).collect()
}

fn flowchart(hops: &[Hop]) -> Vec<String> {
    let (mut lines, mut ancestors) = (vec!["flowchart TD".to_string()], Vec::new());
    for (place, hop) in hops.iter().enumerate() {
        let agent = hop
            .report
            .attempts
            .last()
            .map_or(String::new(), |attempt| format!("{}: ", attempt.agent));
        let time = span(hop.queued_ms + hop.working_ms + hop.waiting_ms);
        let parts = [title(&hop.report), format!("{agent}{}, {time}", hop.report.state)];
        let problem = hop.problem.as_deref().map(preview);
        let label: Vec<String> =
            parts.into_iter().chain(problem).map(|text| literal(&text)).collect();
        lines.push(format!(
            "  n{place}[\"{}\"]{}",
            label.join("<br>"),
            if hop.problem.is_some() { ":::problem" } else { "" }
        ));
        ancestors.truncate(hop.depth as usize);
        lines.extend(ancestors.last().map(|parent| format!("  n{parent} --> n{place}")));
        ancestors.push(place);
    }
    lines.push("  classDef problem stroke:#c33,stroke-width:2px".into());
    lines
}

/// Mermaid reads labels as HTML and Markdown, so most punctuation goes as an entity.
fn literal(text: &str) -> String {
    let entity = |character: char| match character.is_alphanumeric() || " ,.:-".contains(character)
    {
        true => character.to_string(),
        false => format!("#{};", character as u32),
    };
    text.chars().map(entity).collect()
}
