//! Three agents that know each other only by capability: `cargo run --example team`.
//!
//! The reporter asks for an analysis, and the analyst for searches. Any of them could be replaced,
//! or joined by a second, without the others changing. Their work is scripted.

use tapebus::{Agent, Bus, Delivery, Failure, Message, json};

const TIDAL_RANGES: [(&str, f64); 3] = [("harbour", 4.2), ("estuary", 11.5), ("lagoon", 0.6)];

async fn search(task: Delivery) -> Result<serde_json::Value, Failure> {
    let place: String = task.payload()?;
    let found = TIDAL_RANGES.iter().find(|(known, _)| *known == place);
    found
        .map(|(_, metres)| json!(metres))
        .ok_or_else(|| Failure::permanent(format!("nothing is known of {place}")))
}

async fn analyse(task: Delivery) -> Result<serde_json::Value, Failure> {
    let mut ranges = Vec::new();
    for place in task.payload::<Vec<String>>()? {
        // A durable step: if this attempt dies, the next gets the answer from the tape.
        let metres: f64 = task.request(Message::to("tides_search", json!(place))).await?.parse()?;
        ranges.push((place, metres));
    }
    Ok(json!(ranges.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))))
}

async fn report(task: Delivery) -> Result<serde_json::Value, Failure> {
    let analysis =
        task.request(Message::to("tides_analyse", task.message().payload.clone())).await?;
    let (place, metres): (String, f64) = analysis.parse()?;
    Ok(json!(format!("The {place} has the largest tides, at {metres} m.")))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directory = tempfile::tempdir()?;
    let bus = Bus::open(&directory).await?;
    tokio::spawn(Agent::new("searcher").capability("tides_search").handle(search).run(bus.clone()));
    tokio::spawn(
        Agent::new("analyst").capability("tides_analyse").handle(analyse).run(bus.clone()),
    );
    tokio::spawn(Agent::new("reporter").capability("tides_report").handle(report).run(bus.clone()));

    let answer =
        bus.request(Message::to("tides_report", json!(["harbour", "estuary", "lagoon"]))).await?;
    println!("{}", answer.parse::<String>()?);
    Ok(bus.close().await?)
}
