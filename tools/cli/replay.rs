use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use tapebus::Json;
use tapebus::replay::{self, Difference, Verdict};

use crate::cli::Finding;
use crate::cli::options::{Global, ProgramOptions, seconds, unless_interrupted};
use crate::cli::output::{counted, preview};

/// How much of what two long values share is shown before they part.
const LEAD_CHARS: usize = 40;

#[derive(Args)]
pub struct Replay {
    /// Corpus files
    #[arg(required = true, value_name = "CORPUS")]
    corpora: Vec<PathBuf>,
    /// The agent whose recorded messages are the cases
    #[arg(long, value_name = "NAME")]
    agent: String,
    /// Leave a path of {"result" or "error", "sent": [{"type", "target", "payload"}]} out of the
    /// comparison; may be repeated
    #[arg(long, value_name = "JSONPATH")]
    ignore: Vec<String>,
    /// Pass a variable to the agent, which otherwise gets a minimal environment; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(OsString, OsString)>,
    /// How many cases the agent gets at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    concurrency: u32,
    /// The time that one case may take [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    program: ProgramOptions,
}

fn variable(text: &str) -> Result<(OsString, OsString), &'static str> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var_os(text).ok_or("the variable is not set")?)),
    }
}

impl Replay {
    pub async fn run(self, global: &Global) -> Result<Finding> {
        let timeout = self.timeout.unwrap_or(replay::Replay::DEFAULT_TIMEOUT);
        let replay = replay::Replay::new(self.agent).concurrency(self.concurrency).timeout(timeout);
        let replay = self
            .ignore
            .iter()
            .try_fold(replay, |replay, path| replay.ignore(path))
            .context("--ignore")?;
        let replay = self.corpora.iter().try_fold(replay, replay::Replay::corpus)?;
        let program = self.program.program();
        let running = async {
            if self.program.exec {
                replay.run_exec(program, self.env).await
            } else {
                replay.run_program(program, self.env).await
            }
        };
        let verdict = unless_interrupted(running).await?.context("interrupted")??;
        global.print(&verdict, describe)?;
        Ok(if verdict.failed == 0 { Finding::Fine } else { Finding::Something })
    }
}

pub fn describe(verdict: &Verdict) -> Vec<String> {
    let mut lines = Vec::new();
    for result in verdict.results.iter().filter(|result| !result.passed) {
        lines.push(format!("FAILED {}", result.id));
        lines.extend(result.differences.iter().flat_map(describe_difference));
    }
    lines.push(format!(
        "{}: {} passed, {} failed",
        counted(verdict.cases, "case"),
        verdict.passed,
        verdict.failed
    ));
    lines
}

fn describe_difference(difference: &Difference) -> [String; 3] {
    let [expected, actual] = [&difference.expected, &difference.actual]
        .map(|value| value.as_ref().map_or("(nothing)", Json::as_str));
    // Long texts often differ only near their ends.
    let shared = expected.chars().zip(actual.chars()).take_while(|(old, new)| old == new).count();
    let skipped = if shared > 3 * LEAD_CHARS { shared - LEAD_CHARS } else { 0 };
    let excerpt = |text: &str| {
        format!(
            "{}{}",
            if skipped > 0 { "…" } else { "" },
            preview(&text.chars().skip(skipped).collect::<String>())
        )
    };
    [
        format!(
            "  {}{}",
            difference.path,
            difference.note.map_or(String::new(), |note| format!("  ({note})"))
        ),
        format!("    recorded  {}", excerpt(expected)),
        format!("    replayed  {}", excerpt(actual)),
    ]
}
