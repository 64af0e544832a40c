//! Replay to Python's agents, in this process.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use tapebus::replay::{Replay, Rules, Verdict};
use tapebus::{Agent, Error};

use crate::pending::{Pending, Trouble, Value, parse};
use crate::team::Team;

#[derive(Deserialize)]
struct Options {
    corpus: PathBuf,
    rules: Rules,
    cases: Vec<String>,
    live: Vec<String>,
    judge: Option<String>,
    nearest: bool,
    concurrency: u32,
    timeout: Option<f64>,
    repeat: u32,
    pass_rate: f64,
}

/// The replay, and the agent to run it with.
fn prepare(team: &Team, options: &str) -> Result<(Replay, Agent), Trouble> {
    let Options {
        corpus,
        rules,
        cases,
        live,
        judge,
        nearest,
        concurrency,
        timeout,
        repeat,
        pass_rate,
    } = parse(options)?;
    let (first, others) = team.agents.split_first().expect("Python gives at least one");
    let name = |agent: &Agent| agent.registration().agent_id.clone();
    let timeout = timeout
        .map(Duration::try_from_secs_f64)
        .transpose()
        .map_err(|error| Error::Invalid(format!("timeout: {error}")))?;
    let mut replay = Replay::new(name(first))
        .corpus(corpus)?
        .rules(rules)?
        .concurrency(concurrency)
        .repeat(repeat, pass_rate);
    replay = others.iter().fold(replay, |replay, agent| replay.with(name(agent), agent.clone()));
    replay = cases.iter().fold(replay, |replay, id| replay.case(id));
    replay = live.into_iter().fold(replay, Replay::live);
    replay = judge.into_iter().fold(replay, Replay::judge);
    replay = timeout.into_iter().fold(replay, Replay::timeout);
    Ok((if nearest { replay.nearest() } else { replay }, first.clone()))
}

#[pyfunction]
pub fn case_ids(team: &Team, options: &str) -> Result<Vec<String>, Trouble> {
    Ok(prepare(team, options)?.0.case_ids()?)
}

#[pyfunction]
pub fn replay(team: &Team, options: &str) -> Result<Pending, Trouble> {
    #[derive(Serialize)]
    struct Told {
        reports: Vec<String>,
        verdict: Verdict,
    }
    let (replay, agent) = prepare(team, options)?;
    Ok(Pending::new(async {
        let verdict = replay.run(agent).await?;
        Ok(Value::of(&Told {
            reports: verdict.results.iter().map(ToString::to_string).collect(),
            verdict,
        }))
    }))
}
