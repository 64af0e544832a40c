//! Any program as an agent, run once for each message.

use std::process::Stdio;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::{ChildAgent, Program, printable};
use crate::agent::{Agent, Until};
use crate::bus::{Bus, Delivery};
use crate::message::{Error, Failure, Json, Result};

/// How much of the end of a failed program's standard error goes into the attempt's error.
const STDERR_BYTES: usize = 2048;
/// The statuses of sysexits.h for input that is wrong, and for a failure that will pass.
const EX_DATAERR: i32 = 65;
const EX_TEMPFAIL: i32 = 75;

impl ChildAgent {
    /// Runs the program once for each message instead, with no protocol: the payload is its
    /// standard input, its standard output is the result, and a non-zero status is a failure.
    /// Status 75 is an outage, and 65 a permanent failure. Output that is not JSON becomes a JSON string.
    pub async fn exec_until(self, bus: Bus, until: Until) -> Result<()> {
        let (program, (unrunnable, mut fatal)) = (Arc::new(self.program), mpsc::channel(1));
        let handler = move |delivery: Delivery| {
            let (program, unrunnable) = (program.clone(), unrunnable.clone());
            async move {
                match run_once(&program, &delivery).await {
                    Ok(outcome) => outcome.inspect_err(|failure| {
                        tracing::warn!(
                            "{} failed: {}",
                            printable(&delivery.message().id),
                            printable(&failure.error)
                        );
                    }),
                    // No message is to blame, so the agent stops and this one goes back unharmed.
                    Err(error) => {
                        let _ = unrunnable.send(error).await;
                        std::future::pending().await
                    }
                }
            }
        };
        tokio::select! {
            ended = Agent::from(self.registration).handle(handler).run_until(bus, until) => ended,
            Some(error) = fatal.recv() => Err(error),
        }
    }
}

async fn run_once(program: &Program, delivery: &Delivery) -> Result<Result<Json, Failure>, Error> {
    let (message, limit) = (delivery.message(), delivery.bus().settings().max_payload_bytes);
    let (mut process, mut stdin, stdout) = program.spawn(None, |command| {
        // A variable cannot hold a NUL, and an id can.
        let id = message.id.replace('\0', "\\0");
        command
            .stderr(Stdio::piped())
            .env("TAPEBUS_MESSAGE_ID", id)
            .env("TAPEBUS_ATTEMPT", delivery.attempt().to_string())
    })?;
    let stderr = process.0.stderr.take().expect("it is piped");
    Ok(async {
        let feed = async move {
            // A program is free not to read its input.
            let _ = stdin.write_all(format!("{}\n", message.payload).as_bytes()).await;
            Ok(())
        };
        let ((), output, complaint) =
            tokio::try_join!(feed, read_output(stdout, limit), forward_errors(stderr))?;
        let status = process.0.wait().await?;
        if !status.success() {
            let complaint = if complaint.is_empty() { complaint } else { format!(": {complaint}") };
            let error = format!("{} ended with {status}{complaint}", program.name());
            return Err(match status.code() {
                Some(EX_DATAERR) => Failure::permanent(error),
                Some(EX_TEMPFAIL) => Failure::unavailable(error),
                _ => Failure::new(error),
            });
        }
        let text = String::from_utf8(output)
            .map_err(|error| Failure::new(format!("the output is not text: {error}")))?;
        Ok(match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
            "" => Json::default(),
            text => text.parse().unwrap_or_else(|_| Json::of(&text)),
        })
    }
    .await)
}

async fn read_output(stdout: impl AsyncRead + Unpin, limit: u64) -> Result<Vec<u8>, Failure> {
    let mut output = Vec::new();
    // Pretty-printing may double a result's length; the bus checks the exact size.
    if stdout.take(2 * limit).read_to_end(&mut output).await? as u64 == 2 * limit {
        return Err(Failure::new(format!(
            "the output is past the limit of {limit} bytes (max_payload_bytes)"
        )));
    }
    Ok(output)
}

/// Shows the program's standard error as it comes, and returns its end.
async fn forward_errors(mut stderr: impl AsyncRead + Unpin) -> Result<String, Failure> {
    let (mut tail, mut chunk) = (Vec::new(), vec![0; 1 << 16]);
    while let count @ 1.. = stderr.read(&mut chunk).await? {
        String::from_utf8_lossy(&chunk[..count])
            .lines()
            .for_each(|line| tracing::info!("{}", printable(line)));
        tail.extend_from_slice(&chunk[..count]);
        tail.drain(..tail.len().saturating_sub(STDERR_BYTES));
    }
    Ok(String::from_utf8_lossy(&tail).trim().to_owned())
}
