use std::io::{self, Write};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use tapebus::corpus::Values;
use tapebus::{Message, Receipt};
use tokio::sync::mpsc;

use crate::cli::options::{Global, input};

/// One sync covers at most this much, and the reader runs at most one batch ahead.
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;

#[derive(Args)]
pub struct Publish {
    /// JSON objects: a line each, pretty-printed, or in an array [default: standard input]
    file: Option<PathBuf>,
}

/// A message and its line, with its share of the bytes that may wait.
type Read = (u64, Message, tokio::sync::OwnedSemaphorePermit);

impl Publish {
    pub async fn run(self, global: &Global) -> Result<()> {
        let input = input(self.file.as_deref())?;
        let bus = global.open_or_create().await?;
        // Pretty-printing makes a message longer than what is stored of it.
        let mut messages =
            read_beside(Values::new(input, 4 * bus.settings().max_payload_bytes + (1 << 20)));
        let mut read = Vec::new();
        // One batch at a time, so that nothing after a refused message is stored.
        while messages.recv_many(&mut read, BATCH_MESSAGES).await > 0 {
            let unreadable = read.pop_if(|last| last.is_err()).and_then(Result::err);
            let (lines, batch): (Vec<u64>, Vec<Message>) =
                read.drain(..).flatten().map(|(line, message, _)| (line, message)).unzip();
            if let Some(first) = lines.first() {
                let published =
                    bus.publish_all(batch).await.with_context(|| format!("line {first}"))?;
                let receipts =
                    published.receipts.iter().map(|receipt| global.render(receipt, describe));
                io::stdout().write_all(receipts.collect::<io::Result<String>>()?.as_bytes())?;
                if let Some(refusal) = published.refused {
                    return Err(anyhow!(refusal)
                        .context(format!("line {}", lines[published.receipts.len()])));
                }
            }
            unreadable.map_or(Ok(()), Err)?;
        }
        Ok(bus.close().await?)
    }
}

/// Parses on another thread while the last batch syncs. An error is the last thing sent.
fn read_beside(values: Values) -> mpsc::Receiver<Result<Read>> {
    let (sender, messages) = mpsc::channel(BATCH_MESSAGES);
    let (room, runtime) = (
        std::sync::Arc::new(tokio::sync::Semaphore::new(BATCH_BYTES)),
        tokio::runtime::Handle::current(),
    );
    thread::spawn(move || {
        for value in values {
            let read = value.map_err(Into::into).and_then(|(line, json)| {
                let message = json.parse().with_context(|| format!("line {line}"))?;
                let share =
                    room.clone().acquire_many_owned(json.as_str().len().min(BATCH_BYTES) as u32);
                Ok((line, message, runtime.block_on(share)?))
            });
            let is_last = read.is_err();
            if sender.blocking_send(read).is_err() || is_last {
                break;
            }
        }
    });
    messages
}

pub fn describe(receipt: &Receipt) -> Vec<String> {
    let duplicate = receipt.state.map_or(String::new(), |state| format!("  duplicate, {state}"));
    vec![format!("{}  seq {}{duplicate}", receipt.id, receipt.seq)]
}
