//! Times every feature from Rust, embedded and over a WebSocket, to find the slowest and any that
//! outgrows its job.
//!
//! `cargo bench --bench features -- [--shrink N] [WORD...]` runs the rows whose names have all the
//! words. The scenarios and the table are those of `benches/sweep`, which explains them.

mod payloads;
mod trial;

use std::path::Path;

use tapebus::Json;

use self::payloads::{bytes_of, conversations, texts};
use self::trial::{SUBSCRIBERS, Trial};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each kind's name, its size unless it is real, and its usual count.
const PAYLOADS: [(&str, Option<usize>, usize); 4] = [
    ("100B", Some(100), 2000),
    ("64KiB", Some(64 << 10), 48),
    ("4MiB", Some(4 << 20), 8),
    ("real", None, 48),
];
/// The features that each times. The first names it.
const SCENARIOS: [&[&str]; 9] = [
    &["tasks", "record", "verify", "backup", "index rebuild"],
    &["fan-out"],
    &["sticky"],
    &["ordered"],
    &["context append", "context read"],
    &["artifact put", "artifact get"],
    &["dead fail", "dead list", "dead redrive"],
    &["import"],
    &["replay"],
];
const ONLY_EMBEDDED: [&str; 3] = ["index rebuild", "import", "replay"];

#[tokio::main]
async fn main() -> Result {
    let (mut words, mut shrink) = (Vec::new(), 1);
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    while let Some(argument) = arguments.next() {
        if argument == "--shrink" {
            shrink = arguments.next().ok_or("--shrink needs a number")?.parse::<usize>()?.max(1);
        } else {
            words.push(argument);
        }
    }
    println!(
        "| Feature | Interface | Payload | Count | Operations/s | MB/s | Time each, 10x / 1x |"
    );
    println!("|---|---|---|--:|--:|--:|--:|");
    for features in SCENARIOS {
        for (interface, is_remote) in [("Rust", false), ("WebSocket", true)] {
            for (payload, size, count) in PAYLOADS {
                let mut wanted = features.to_vec();
                wanted.retain(|feature| !(is_remote && ONLY_EMBEDDED.contains(feature)));
                wanted.retain(|feature| {
                    let name = format!("{feature} {interface} {payload}");
                    words.iter().all(|word| name.split(' ').any(|w| w.eq_ignore_ascii_case(word)))
                });
                let cells = rows(features[0], &wanted, is_remote, size, (count / shrink).max(1));
                for (feature, cells) in wanted.iter().zip(cells.await?) {
                    println!("| {feature} | {interface} | {payload} | {cells} |");
                }
            }
        }
    }
    Ok(())
}

/// The figures for each wanted feature.
async fn rows(
    scenario: &str,
    wanted: &[&str],
    is_remote: bool,
    size: Option<usize>,
    count: usize,
) -> Result<Vec<String>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let bodies = match (size, std::env::var_os("TAPEBUS_CORPORA")) {
        (Some(size), _) => texts(size, 10 * count),
        (None, Some(corpora)) if !corpora.is_empty() => conversations(Path::new(&corpora), count)?,
        _ => return Ok(vec!["skipped: TAPEBUS_CORPORA is not set | | |".into(); wanted.len()]),
    };
    let mut payloads: Vec<Json> = Vec::new();
    for (n, body) in bodies.into_iter().enumerate() {
        payloads.push(format!(r#"{{"n":{n},"body":{body}}}"#).parse()?);
    }
    let usual = Trial::run(scenario, wanted, is_remote, &payloads[..count]).await?;
    let large = Trial::run(scenario, wanted, is_remote, &payloads).await?;
    let copies = if scenario == "fan-out" { SUBSCRIBERS } else { 1 };
    let (operations, bytes) = (copies * payloads.len(), copies * bytes_of(&payloads));
    let figures = usual.iter().zip(large).map(|(usual, large)| {
        let (rate, megabytes) = (operations as f64 / large, bytes as f64 / large / 1e6);
        format!("{operations} | {rate:.0} | {megabytes:.2} | {:.2}", large / usual / 10.0)
    });
    Ok(figures.collect())
}
