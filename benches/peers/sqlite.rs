//! A durable queue on SQLite, tuned as far as equal durability allows.
//!
//! One thread owns the connection and commits all waiting calls in one transaction, with the
//! deliveries that they make possible. Payloads are apart from the state that changes, so that a
//! lease rewrites a small row, and a cursor finds the next message without a second index.

use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use rusqlite::Connection;
use tokio::sync::{mpsc as channel, oneshot};

use crate::workload::Queue;

const SCHEMA: &str = "
    PRAGMA page_size = 8192;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA cache_size = -65536;
    PRAGMA wal_autocheckpoint = 4000;
    CREATE TABLE messages (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, payload TEXT NOT NULL);
    CREATE TABLE leases (seq INTEGER PRIMARY KEY, attempts INTEGER NOT NULL, until INTEGER NOT NULL, result TEXT);
";

pub struct Job {
    seq: i64,
    payload: String,
}

enum Call {
    Publish { id: String, payload: String },
    Subscribe { handlers: u32, jobs: channel::UnboundedSender<Job> },
    Complete { seq: i64 },
}

pub struct Sqlite {
    calls: Option<mpsc::Sender<(Call, oneshot::Sender<()>)>>,
    writer: Option<JoinHandle<()>>,
}

impl Sqlite {
    pub fn open(directory: &Path) -> Result<Self> {
        let connection = Connection::open(directory.join("queue.db"))?;
        connection.execute_batch(SCHEMA)?;
        let (calls, queue) = mpsc::channel();
        let writer = thread::spawn(move || write(&connection, &queue).expect("SQLite failed"));
        Ok(Self { calls: Some(calls), writer: Some(writer) })
    }

    async fn call(&self, call: Call) -> Result<()> {
        let (confirm, confirmed) = oneshot::channel();
        self.calls
            .as_ref()
            .and_then(|calls| calls.send((call, confirm)).ok())
            .context("the writer stopped")?;
        Ok(confirmed.await?)
    }
}

impl Drop for Sqlite {
    fn drop(&mut self) {
        self.calls = None;
        self.writer.take().map(JoinHandle::join);
    }
}

fn write(
    connection: &Connection,
    queue: &mpsc::Receiver<(Call, oneshot::Sender<()>)>,
) -> rusqlite::Result<()> {
    let (mut begin, mut commit) =
        (connection.prepare("BEGIN IMMEDIATE")?, connection.prepare("COMMIT")?);
    let mut insert =
        connection.prepare("INSERT OR IGNORE INTO messages (id, payload) VALUES (?, ?)")?;
    let mut next =
        connection.prepare("SELECT seq, payload FROM messages WHERE seq > ? ORDER BY seq")?;
    let mut lease =
        connection.prepare("INSERT INTO leases VALUES (?, 1, unixepoch() + 300, NULL)")?;
    let mut finish = connection.prepare("UPDATE leases SET result = 'null' WHERE seq = ?")?;
    let (mut subscriber, mut free, mut cursor) = (None, 0, 0);
    while let Ok(first) = queue.recv() {
        begin.execute([])?;
        let mut waiting = Vec::new();
        for (call, confirm) in [first].into_iter().chain(queue.try_iter()) {
            match call {
                Call::Publish { id, payload } => drop(insert.execute((id, payload))?),
                Call::Subscribe { handlers, jobs } => {
                    (free, subscriber) = (handlers as usize, Some(jobs))
                }
                Call::Complete { seq } => free += finish.execute([seq])?,
            }
            waiting.push(confirm);
        }
        let rows =
            next.query_map([cursor], |row| Ok(Job { seq: row.get(0)?, payload: row.get(1)? }))?;
        let jobs: Vec<Job> = rows.take(free).collect::<Result<_, _>>()?;
        for job in &jobs {
            lease.execute([job.seq])?;
            (free, cursor) = (free - 1, job.seq);
        }
        commit.execute([])?;
        waiting.into_iter().for_each(|confirm| _ = confirm.send(()));
        jobs.into_iter().for_each(|job| drop(subscriber.as_ref().map(|jobs| jobs.send(job))));
    }
    Ok(())
}

impl Queue for Sqlite {
    type Job = Job;

    async fn publish(&self, id: Option<String>, payload: String) -> Result<()> {
        self.call(Call::Publish {
            id: id.unwrap_or_else(|| uuid::Uuid::now_v7().to_string()),
            payload,
        })
        .await
    }

    async fn subscribe(&self, handlers: u32) -> Result<impl AsyncFnMut() -> Option<Job> + 'static> {
        let (jobs, mut inbox) = channel::unbounded_channel();
        self.call(Call::Subscribe { handlers, jobs }).await?;
        Ok(async move || inbox.recv().await)
    }

    fn payload(job: &Job) -> &str {
        &job.payload
    }

    async fn complete(&self, job: Job) -> Result<()> {
        self.call(Call::Complete { seq: job.seq }).await
    }
}
