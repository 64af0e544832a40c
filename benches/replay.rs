//! Cases a second, and peak memory, replaying corpora of growing size to an agent in the same process.
#![allow(missing_docs)]

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use tapebus::replay::Replay;
use tapebus::{Agent, Delivery, Message, json};

/// Each case makes one tool call. Its payload, the call's result and its own have `bytes` each.
fn write_corpus(path: &Path, megabytes: usize, bytes: usize) -> std::io::Result<()> {
    let (mut out, mut written) = (BufWriter::new(File::create(path)?), 0);
    writeln!(out, "{}", json!({"tapebus_corpus": 1}))?;
    for number in (0..).map(|number: u64| number.to_string()) {
        let text: String = std::iter::repeat_with(fastrand::alphabetic).take(bytes).collect();
        let case = json!({"message": Message::to("ask", json!(text)).with_id(&number), "handled_by": "asker", "result": text});
        let mut call =
            Message::tool_call("look_up", json!({"key": number})).with_id(format!("{number}-call"));
        call.parent_id = Some(number);
        let lines = format!("{case}\n{}\n", json!({"message": call, "result": text}));
        out.write_all(lines.as_bytes())?;
        written += lines.len();
        if written >= megabytes * 1_000_000 {
            break;
        }
    }
    out.into_inner()?.sync_all()
}

#[tokio::main(flavor = "current_thread")]
async fn replay(corpus: &str) -> tapebus::Result<()> {
    let asker = Agent::new("asker").handle(async |task: Delivery| {
        task.call_tool("look_up", json!({"key": task.message().id})).await
    });
    let started = Instant::now();
    let verdict =
        Replay::new("asker").corpus(corpus)?.concurrency(64).each(|_, _| Ok(())).run(asker).await?;
    let seconds = started.elapsed().as_secs_f64();
    verdict.assert_passed();
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    println!(
        "{} | {seconds:.1} | {:.0} | {} |",
        verdict.cases,
        verdict.cases as f64 / seconds,
        peak.map_or("?".into(), |peak| (peak >> 10).to_string())
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Ok(corpus) = std::env::var("REPLAY_CORPUS") {
        return Ok(replay(&corpus)?);
    }
    println!("| Corpus | Text | Cases | Seconds | Cases/s | Peak MiB |\n|--:|--:|--:|--:|--:|--:|");
    for (megabytes, bytes) in [(100, 1024), (1000, 1024), (100, 100), (1000, 100), (1000, 64 << 10)]
    {
        let corpus = tempfile::NamedTempFile::new()?;
        write_corpus(corpus.path(), megabytes, bytes)?;
        print!("| {megabytes} MB | {bytes} B | ");
        std::io::stdout().flush()?;
        // A process of its own, so that each peak is its own.
        assert!(
            Command::new(std::env::current_exe()?)
                .env("REPLAY_CORPUS", corpus.path())
                .status()?
                .success()
        );
    }
    Ok(())
}
