use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tapebus::Json;

use crate::Result;

/// JSON strings. Each starts elsewhere, since equal pieces of artifacts are stored once.
pub fn texts(size: usize, count: usize) -> Vec<String> {
    let size = size - r#"{"n":1000,"body":""}"#.len();
    let (mut random, letters) = (fastrand::Rng::with_seed(0), b"abcdefghijklmnopqrstuvwxyz      ");
    let text: String =
        (0..size + count).map(|_| char::from(letters[random.usize(..letters.len())])).collect();
    (0..count).map(|start| format!("\"{}\"", &text[start..start + size])).collect()
}

/// By turns a whole chat and a round of a negotiation: the same `count` ten times, or the ratio
/// would compare two mixes.
pub fn conversations(corpora: &Path, count: usize) -> Result<Vec<String>> {
    let read = |path: PathBuf| -> Result<Value> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    let (mut histories, mut rounds) = (BTreeSet::new(), Vec::new());
    for entry in fs::read_dir(corpora.join("llm-deliberation/all_coop_temp1_base_gpt4"))? {
        histories.insert(entry?.path());
    }
    for path in histories {
        let history = read(path)?;
        rounds.extend(history["rounds"].as_array().into_iter().flatten().map(Value::to_string));
    }
    let runs = read(corpora.join("tau-bench-airline/gpt-4o-airline.json"))?;
    let chats = runs.as_array().into_iter().flatten().map(|run| run["traj"].to_string());
    let bodies: Vec<String> =
        chats.zip(rounds).flat_map(|(chat, round)| [chat, round]).take(count).collect();
    assert_eq!(bodies.len(), count, "the corpora are too small");
    Ok(bodies.into_iter().cycle().take(10 * count).collect())
}

/// Its number and size, without the parsing that would outweigh the bus's own work.
pub fn weigh(payload: &Json) -> (usize, usize) {
    let text = payload.as_str();
    let number =
        text.strip_prefix(r#"{"n":"#).and_then(|rest| rest.split_once(',')?.0.parse().ok());
    (number.expect("a payload starts with its number"), text.len())
}

pub fn bytes_of(payloads: &[Json]) -> usize {
    payloads.iter().map(|payload| payload.as_str().len()).sum()
}
