//! An outside command that says whether a difference matters.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::diff::Question;
use crate::message::{Error, Json, Result};

/// Its objection, if it has one. A judge that gives no answer ends the replay: counting that either
/// way would be a guess.
pub(super) async fn ask(
    command: &str,
    case: &Json,
    (path, expected, actual): &Question,
    patience: Duration,
) -> Result<Option<String>> {
    let question = Json::object([
        ("message", case.clone()),
        ("path", Json::of(path)),
        ("expected", expected.clone()),
        ("actual", actual.clone()),
    ]);
    let failed = |error| Error::io("run the judge", error);
    let mut judge = Command::new("sh")
        .args(["-c", command])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(failed)?;
    let mut input = judge.stdin.take().expect("it is piped");
    // A judge is free not to read all of it.
    let asking = async move { drop(input.write_all(format!("{question}\n").as_bytes()).await) };
    let answer =
        tokio::time::timeout(patience, async { tokio::join!(asking, judge.wait_with_output()).1 })
            .await;
    let answer = answer.map_err(Into::into).flatten().map_err(failed)?;
    match answer.status.code() {
        Some(0) => Ok(None),
        Some(1) => Ok(Some(String::from_utf8_lossy(&answer.stdout).trim().into())),
        _ => Err(Error::Invalid(format!(
            "the judge ended with {}; 0 lets a difference pass, and 1 objects",
            answer.status
        ))),
    }
}
