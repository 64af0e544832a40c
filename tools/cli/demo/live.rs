//! `demo --panel`: a scripted team that keeps working, with a few things wrong for the panel to show.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tapebus::server::Options;
use tapebus::{Agent, Bus, Delivery, Failure, Json, Message, Scope, Until, json};
use tokio::time::sleep;

use crate::cli::options::{Global, scratch_directory, unless_interrupted};
use crate::cli::serve::announce_panel;

const QUESTIONS: [&str; 5] = [
    "Why are there tides?",
    "Why is the sky blue?",
    "How do bees find their way home?",
    "What makes bread rise?",
    "Why does ice float?",
];
const SOURCES: [&str; 3] = ["encyclopedia", "journals", "archive"];
const SCOPE: &str = "newsroom";

pub async fn run(global: &Global) -> Result<()> {
    let scratch = scratch_directory("demo")?;
    let bus = Bus::open(scratch.path().join("bus")).await?;
    let server = bus.serve(Options::for_the_directory()).await?;
    let mut scope = Scope::new(SCOPE);
    scope.members = ["planner", "searcher-1", "searcher-2", "writer"].map(Into::into).into();
    bus.open_scope(scope).await?;
    let searcher =
        |name| Agent::new(name).capability("search").concurrency(2).on("task_request", search);
    let team = [
        Agent::new("planner").capability("plan").concurrency(4).on("task_request", plan),
        searcher("searcher-1"),
        searcher("searcher-2"),
        Agent::new("writer").capability("write").concurrency(1).on("task_request", write),
    ];
    let team = team.map(|agent| agent.handle(async |_: Delivery| Ok(json!("noted"))));
    let checker =
        Agent::new("checker").capability("factcheck").handle(async |_: Delivery| Ok(json!(true)));

    eprintln!(
        "The agents are scripted, and call no model. One request is misaddressed, one task fails until it is"
    );
    eprintln!("redriven, and one waits for your approval. Ctrl-C ends the demo.");
    announce_panel(global, &bus, server.url()).await?;
    let working = async {
        tokio::try_join!(
            Agent::run_team(team.into_iter().chain([checker]), bus.clone(), Until::CLOSED),
            ask(&bus)
        )
    };
    unless_interrupted(working).await?.transpose()?;
    server.shut_down().await;
    Ok(bus.close().await?)
}

async fn ask(bus: &Bus) -> tapebus::Result<()> {
    bus.publish(
        Message::to("fact_check", json!({"claim": "The Moon is made of rock."})).with_id("check-1"),
    )
    .await?;
    for (number, question) in (1..).zip(QUESTIONS.iter().cycle()) {
        // While a visitor has the team paused, work must not pile up without end.
        while bus.status().await?.messages.unfinished() > 40 {
            sleep(Duration::from_secs(1)).await;
        }
        let mut task = Message::to("plan", json!({"question": question, "number": number}))
            .with_id(format!("task-{number}"));
        task.scope_id = Some(SCOPE.into());
        bus.publish(task).await?;
        sleep(Duration::from_millis(2500)).await;
    }
    Ok(())
}

/// Stands in for a model call: it takes a while, and reports tokens.
async fn think(task: &Delivery, millis: u64) -> Result<Value, Failure> {
    let input: Value = task.payload()?;
    let spread = task.key().bytes().map(u64::from).sum::<u64>() % 100;
    task.step("model", input, async |_| {
        sleep(Duration::from_millis(millis + millis * spread / 100)).await;
        Ok(json!({"usage": {"input_tokens": millis + spread, "output_tokens": millis / 4}}))
    })
    .await
}

async fn plan(task: Delivery) -> Result<Json, Failure> {
    let asked: Value = task.payload()?;
    task.report_state(json!({"planning": asked["question"]})).await?;
    think(&task, 400).await?;
    let searches = SOURCES.map(|source| {
        task.request(Message::to(
            "search",
            json!({"source": source, "question": asked["question"], "number": asked["number"]}),
        ))
    });
    let findings = futures_util::future::try_join_all(searches).await?;
    if asked["number"] == 3 {
        task.wait_for("approval", None).await?;
    }
    let draft = Message::to("write", json!({"findings": findings, "number": asked["number"]}));
    task.request(draft).await.map_err(Failure::permanent)
}

async fn search(task: Delivery) -> Result<Value, Failure> {
    let asked: Value = task.payload()?;
    sleep(Duration::from_millis(300 + 150 * asked["source"].to_string().len() as u64 % 900)).await;
    if asked["source"] == "archive"
        && asked["number"].as_u64().is_some_and(|number| number % 4 == 1)
        && task.attempt() == 1
    {
        return Err(Failure::new("the archive closed the connection"));
    }
    Ok(json!({"source": asked["source"], "text": format!("Notes on {}", asked["question"])}))
}

async fn write(task: Delivery) -> Result<Value, Failure> {
    let asked: Value = task.payload()?;
    think(&task, 700).await?;
    if asked["number"] == 2 && task.bus().show(&task.message().id).await?.attempts.len() == 1 {
        return Err(Failure::permanent("the draft cites a source that no search found"));
    }
    Ok(json!({"text": "A short answer, from three sources.", "sources": SOURCES}))
}
