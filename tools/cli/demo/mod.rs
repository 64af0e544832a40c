//! `demo`: a team finishes a task through a crash, and a replay then catches a regression.

mod agents;
mod live;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use tapebus::corpus::{self, Writer};
use tapebus::replay::{Player, Replay};
use tapebus::session::{ChildAgent, Program};
use tapebus::{Bus, Filter, Message, Registration, Report, Selection, Until, json};

pub use self::agents::ScriptedAgent;
use crate::cli::options::{Global, scratch_directory};
use crate::cli::output::{counted, preview};

const TEAM: [(&str, &str); 4] =
    [("planner", "plan"), ("searcher-1", "search"), ("searcher-2", "search"), ("writer", "write")];

#[derive(clap::Args)]
pub struct Demo {
    /// Instead, keep a team at work, and serve the web panel
    #[arg(long)]
    panel: bool,
}

impl Demo {
    pub async fn run(self, global: &Global) -> Result<()> {
        if self.panel { live::run(global).await } else { tell(global).await }
    }
}

async fn tell(global: &Global) -> Result<()> {
    // With --json, standard output is for the summary alone.
    let mut out: Box<dyn Write> =
        if global.json { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
    let scratch = scratch_directory("demo")?;
    let bus = Bus::open(scratch.path().join("bus")).await?;
    writeln!(
        out,
        "The agents here are scripted, and call no model. All that the bus does is real."
    )?;

    writeln!(
        out,
        "\n1. A planner, two searchers and a writer, each in its own process, take on a task."
    )?;
    writeln!(out, "   The planner's process is killed halfway through.\n")?;
    let mut team = tokio::task::JoinSet::new();
    for (name, role) in TEAM {
        let agent = ChildAgent::new(
            Registration::new(name).capability(role).concurrency(1),
            program(role)?,
        );
        team.spawn(agent.run_until(bus.clone(), Until::CLOSED));
    }
    let task = Message::to("plan", json!({"question": "Why are there tides?"})).with_id("tides");
    let answer = tokio::select! {
        answer = bus.request(task) => answer?,
        Some(ended) = team.join_next() => return ended?.map_err(Into::into).and(Err(anyhow::anyhow!("an agent ended early"))),
    };
    let (mut reports, mut scan) = (Vec::new(), bus.scan(Selection::All));
    while let Some(report) = scan.next().await? {
        writeln!(out, "   {}", describe(&report))?;
        reports.push(report);
    }
    let searches = reports.iter().filter(|report| report.message.target.name == "search");
    let (asked, run) =
        (searches.clone().count(), searches.map(|search| search.attempts.len()).sum::<usize>());
    writeln!(
        out,
        "\n   Two attempts asked for the same {asked} searches, and the searchers ran {run}: finished steps come from the tape."
    )?;
    writeln!(out, "   Answer: {answer}")?;

    let path = scratch.path().join("run.jsonl");
    let mut writer = Writer::create(&path)?;
    let recorded = corpus::record(&bus, &Filter::default(), &mut writer).await?;
    writer.finish()?;
    team.shutdown().await;
    bus.close().await?;
    writeln!(
        out,
        "\n2. The run is recorded: {}. Nothing had to be switched on first.",
        counted(recorded.messages, "message")
    )?;

    let mut failed = Vec::new();
    for (heading, role) in [
        ("3. The same writer is replayed.", "write"),
        ("4. A changed writer is replayed.", "write-changed"),
    ] {
        let verdict = Replay::new("writer")
            .corpus(&path)?
            .run(Player::program(program(role)?, Vec::new()))
            .await?;
        writeln!(out, "\n{heading}\n")?;
        verdict.to_string().lines().try_for_each(|line| writeln!(out, "   {line}"))?;
        failed.push(verdict.failed);
    }
    ensure!(asked == run && failed == [0, 1], "the demo did not go as its script says");
    writeln!(
        out,
        "\nThe change lost a source, and the replay says where. Next: `tapebus --help`."
    )?;
    if global.json {
        global.print(
            &json!({"messages": recorded.messages, "searches_run": run, "regressions": failed[1]}),
            |_| Vec::new(),
        )?;
    }
    Ok(())
}

fn program(role: &str) -> Result<Program> {
    let (program, arguments) = crate::cli::options::launcher();
    Ok(Program::new(program, arguments.iter().cloned().chain(["demo-agent".into(), role.into()])))
}

fn describe(report: &Report) -> String {
    let attempts = report
        .attempts
        .iter()
        .filter_map(|attempt| Some(format!("{} {}", attempt.agent, attempt.outcome?)));
    let indent = if report.message.parent_id.is_some() { "  " } else { "" };
    let what = format!(
        "{indent}{} {}",
        report.message.target.name,
        preview(report.message.payload.as_str())
    );
    format!(
        "{:<44} {}",
        what.chars().take(42).collect::<String>(),
        attempts.collect::<Vec<_>>().join(", then ")
    )
}
