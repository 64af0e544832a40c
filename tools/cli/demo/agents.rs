//! The demo's agents. They speak the session protocol, as an agent in any language would.

use std::io::{self, Lines, StdinLock};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};

const FINDINGS: [(&str, &str); 3] = [
    ("moon", "The Moon pulls the near side of the Earth harder than the far side."),
    ("sun", "The Sun adds a smaller tide of its own."),
    ("coasts", "The shape of a coast decides how high the water climbs."),
];

#[derive(Args)]
pub struct ScriptedAgent {
    role: Role,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Plan,
    Search,
    Write,
    WriteChanged,
}

impl ScriptedAgent {
    pub fn run(self) -> Result<()> {
        let mut bus = Pipe(io::stdin().lines());
        while let Some(delivery) = bus.next("deliver")? {
            let payload = &delivery["message"]["payload"];
            let result = match self.role {
                Role::Plan => plan(&mut bus, &delivery)?,
                Role::Search => {
                    let (topic, text) = FINDINGS
                        .iter()
                        .find(|(topic, _)| payload["topic"] == *topic)
                        .context("unknown topic")?;
                    json!({"source": format!("notes/{topic}"), "text": text})
                }
                Role::Write => write(payload, usize::MAX),
                Role::WriteChanged => write(payload, 2),
            };
            println!("{}", json!({"op": "complete", "lease": delivery["lease"], "result": result}));
        }
        Ok(())
    }
}

fn plan(bus: &mut Pipe, delivery: &Value) -> Result<Value> {
    let mut findings = Vec::new();
    for (topic, _) in FINDINGS {
        findings.push(bus.request(delivery, "search", json!({"topic": topic}))?);
    }
    if delivery["attempt"] == 1 {
        kill_process(getpid(), Signal::KILL)?;
    }
    Ok(bus.request(delivery, "write", json!({"findings": findings}))?["text"].take())
}

fn write(payload: &Value, most_sources: usize) -> Value {
    let findings = || payload["findings"].as_array().into_iter().flatten();
    let text: Vec<&str> = findings().filter_map(|finding| finding["text"].as_str()).collect();
    let sources: Vec<&Value> =
        findings().map(|finding| &finding["source"]).take(most_sources).collect();
    json!({"text": text.join(" "), "sources": sources})
}

struct Pipe(Lines<StdinLock<'static>>);

impl Pipe {
    fn next(&mut self, op: &str) -> Result<Option<Value>> {
        for line in &mut self.0 {
            let frame: Value = serde_json::from_str(&line?)?;
            if frame["op"] == op {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    fn request(&mut self, delivery: &Value, capability: &str, payload: Value) -> Result<Value> {
        let message =
            json!({"target": {"type": "capability", "name": capability}, "payload": payload});
        println!(
            "{}",
            json!({"op": "request", "ref": 1, "lease": delivery["lease"], "message": message})
        );
        Ok(self.next("reply")?.context("the bus went away")?["result"].take())
    }
}
