//! A planner, two searchers and a writer, on whichever model `TAPEBUS_MODEL` names.
//!
//! ```sh
//! TAPEBUS_MODEL=ollama/llama3.2 cargo run --example research -- "tidal power"
//! ```
//!
//! With no topic it serves, so it also runs under `tapebus work` and `tapebus replay`.

use futures_util::future::try_join_all;
use schemars::JsonSchema;
use serde::Deserialize;
use tapebus::chat::{Memory, Prompt};
use tapebus::{Agent, Bus, Delivery, Failure, Json, Message, Target, Tool, Until, json};

const SEARCHERS: [&str; 2] = ["searcher-1", "searcher-2"];
const NOTES: [&str; 3] = [
    "The Rance tidal power station opened in 1966, and has a peak output of 240 MW.",
    "The Sihwa Lake tidal power station opened in 2011, and has a peak output of 254 MW.",
    "Tides follow the Moon and the Sun, so tidal power can be forecast years ahead.",
];

#[derive(Deserialize, JsonSchema)]
struct Plan {
    #[schemars(length(min = 1, max = 3))]
    questions: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct LookUp {
    word: String,
}

async fn plan(task: Delivery) -> Result<Json, Failure> {
    let topic: String = task.payload()?;
    let plan: Plan = task.chat_as(&*topic).await?;
    let scope = task.open_scope("research", &SEARCHERS).await?;
    let ask = |target, text| task.request(Message::new(target, json!(text)).in_scope(&scope));
    try_join_all(
        plan.questions.into_iter().map(|question| ask(Target::capability("search"), question)),
    )
    .await?;
    let report = ask(Target::role("writer"), format!("Write about {topic}.")).await?;
    task.bus().close_scope(&scope).await?;
    Ok(report)
}

async fn write(task: Delivery) -> Result<serde_json::Value, Failure> {
    let found = Memory::new(2000).recall(&task).await?;
    Ok(json!(task.chat(Prompt::from(found).max_tokens(300)).await?.text))
}

fn searcher(name: &str) -> Agent {
    let look_up =
        Tool::new("look_up", "Finds the notes that hold a word.", async |LookUp { word }, _| {
            Ok(NOTES
                .into_iter()
                .filter(|note| note.to_lowercase().contains(&word.to_lowercase()))
                .collect::<Vec<_>>())
        });
    Agent::new(name)
        .capability("search")
        .system("You answer briefly, from the notes.")
        .tool(look_up.read_only())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let team = [
        Agent::new("planner")
            .capability("research")
            .system("You split a topic into at most three short questions. Answer in JSON.")
            .handle(plan),
        Agent::new("writer")
            .role("writer")
            .system("You write one short paragraph from what the team has found.")
            .handle(write),
        searcher(SEARCHERS[0]),
        searcher(SEARCHERS[1]),
    ];
    let bus = Bus::from_env().await?;
    let working = Agent::run_team(team, bus.clone(), Until::CLOSED);
    match std::env::args().nth(1) {
        Some(topic) => tokio::select! {
            report = bus.request(Message::to("research", json!(topic))) => println!("{}", report?.parse::<String>()?),
            stopped = working => stopped?,
        },
        None => working.await?,
    }
    Ok(bus.close().await?)
}
