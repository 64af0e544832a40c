//! What it costs to look at a bus with a long history, over HTTP as the panel does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tapebus::server::{Options, Server};
use tapebus::{Bus, Message};

use crate::SECOND_OF_TASKS;
use crate::workload::Tapebus;

const ROUNDS: usize = 15;

/// A finished trace of 31 messages, for history to bury.
pub async fn plant_trace(bus: &Bus) -> Result<()> {
    for number in 1..32 {
        let mut message =
            Message::to("absent", json!("x".repeat(1000))).with_id(format!("old-{number}"));
        message.parent_id = (number > 1).then(|| format!("old-{}", number / 2));
        bus.publish(message).await?;
    }
    Ok(bus.cancel("old-1").await.map(drop)?)
}

#[derive(Clone)]
struct Panel(ureq::Agent, Arc<Server>);

impl Panel {
    fn fetch(&self, route: &str, filter: Option<&Value>) -> Result<Duration> {
        let (url, token, started) = (
            format!("{}{route}", self.1.url()),
            format!("Bearer {}", self.1.token()),
            Instant::now(),
        );
        let body = filter.map(|filter| json!({"filter": filter, "page": {"limit": 50, "newest_first": true, "brief": true}}));
        let mut response = match body {
            Some(body) => self.0.post(url).header("authorization", token).send(body.to_string())?,
            None => self.0.get(url).header("authorization", token).call()?,
        };
        response.body_mut().read_to_vec()?;
        Ok(started.elapsed())
    }

    fn time_queries(&self) -> Result<()> {
        let queries = [
            ("status", "/v1/status", None),
            ("the oldest trace", "/v1/traces/old-1", None),
            ("the newest page", "/v1/search", Some(json!({}))),
            ("a page of that trace", "/v1/search", Some(json!({"trace_id": "old-1"}))),
            (
                "a page, for a tag that no message has",
                "/v1/search",
                Some(json!({"tags": [["a", "b"]]})),
            ),
            ("a page, for an agent that has none", "/v1/search", Some(json!({"agent": "nobody"}))),
            ("metrics", "/metrics", None),
        ];
        for (name, route, filter) in queries {
            let mut times =
                (0..21).map(|_| self.fetch(route, filter.as_ref())).collect::<Result<Vec<_>>>()?;
            times.sort();
            println!("  {name}: median {:.2?}, slowest {:.2?}", times[10], times[20]);
        }
        Ok(())
    }

    /// What the overview and the list of messages ask for between them, so many times a second.
    fn keep_open(&self, rate: &AtomicU32) -> Result<()> {
        loop {
            let rate = rate.load(Ordering::Relaxed);
            if rate > 0 {
                self.fetch("/v1/status", None)?;
                self.fetch("/v1/stats", None)?;
                self.fetch("/v1/search", Some(&json!({})))?;
            }
            std::thread::sleep(Duration::from_secs(1) / if rate > 0 { rate } else { 100 });
        }
    }
}

pub async fn run(directory: &str) -> Result<()> {
    let bus = Bus::open(directory).await?;
    let client = ureq::Agent::config_builder().proxy(None).build().into();
    let panel = Panel(client, Arc::new(bus.serve(Options::for_the_directory()).await?));
    for is_loaded in [false, true] {
        println!("queries, {}:", if is_loaded { "under full load" } else { "idle" });
        let panel = panel.clone();
        let timing = tokio::task::spawn_blocking(move || panel.time_queries());
        while is_loaded && !timing.is_finished() {
            SECOND_OF_TASKS.run(Tapebus::new(bus.clone())).await?;
        }
        timing.await??;
    }

    let (rate, mut found) =
        (Arc::new(AtomicU32::new(0)), [0, 1, 10].map(|panels| (panels, Vec::new())));
    let shared = rate.clone();
    let watcher = std::thread::spawn(move || panel.keep_open(&shared));
    for turn in 0..3 * ROUNDS {
        // The order rotates, so that no one setting always meets the checkpoint.
        let (panels, rates) = &mut found[(turn + turn / 3) % 3];
        rate.store(*panels, Ordering::Relaxed);
        let load = crate::Load { duration: Duration::from_secs(2), ..SECOND_OF_TASKS };
        rates.push(load.run(Tapebus::new(bus.clone())).await?.per_second);
    }
    anyhow::ensure!(!watcher.is_finished(), "the panel's requests failed: {:?}", watcher.join());
    for (panels, mut rates) in found {
        rates.sort_by(f64::total_cmp);
        println!(
            "{panels} panels open: median {} tasks a second (quartiles {} and {})",
            rates[ROUNDS / 2],
            rates[ROUNDS / 4],
            rates[3 * ROUNDS / 4]
        );
    }
    Ok(())
}
