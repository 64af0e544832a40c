//! `signal` and `watch`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use tapebus::session::printable;
use tapebus::{Json, json};

use crate::cli::options::Global;

#[derive(Args)]
pub struct Signal {
    /// The id of the message whose handler waits, or will
    id: String,
    /// The signal's name
    name: String,
    /// What the handler gets, as JSON [default: null]
    #[arg(value_parser = payload, allow_negative_numbers = true)]
    payload: Option<Json>,
}

fn payload(text: &str) -> Result<Json, String> {
    text.parse().map_err(|error| format!(r#"{error}; it is JSON, such as true or '"yes"'"#))
}

impl Signal {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (Self { id, name, payload }, bus) = (self, global.open().await?);
        bus.signal(&id, &name, payload.unwrap_or_default()).await?;
        let waiting_for = bus.show(&id).await?.waiting_for;
        Ok(global.print(&json!({"id": id, "signal": name, "waiting_for": waiting_for}), |_| {
            let still = (!waiting_for.is_empty())
                .then(|| format!("it still waits for {}", waiting_for.join(", ")));
            [format!("sent {name} to {id}")].into_iter().chain(still).collect()
        })?)
    }
}

#[derive(Args)]
pub struct Watch {
    /// The message's id
    id: String,
}

impl Watch {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (bus, mut cursor, mut last) = (global.open().await?, 0, None);
        anyhow::ensure!(
            bus.directory().is_none(),
            "no process serves this bus, so no handler is running"
        );
        loop {
            let streamed = bus.watch(&self.id, cursor).await?;
            for piece in &streamed.pieces {
                if global.json {
                    global.print(piece, |_| Vec::new())?;
                    continue;
                }
                let gap = if last.replace(piece.lease).is_some_and(|last| last != piece.lease) {
                    "\n\n"
                } else {
                    ""
                };
                let lines: Vec<_> = piece.text.split('\n').map(printable).collect();
                write!(io::stdout(), "{gap}{}", lines.join("\n"))?;
                io::stdout().flush()?;
            }
            if streamed.ended {
                return Ok(last.map_or(Ok(()), |_| writeln!(io::stdout()))?);
            }
            cursor = streamed.cursor;
        }
    }
}
