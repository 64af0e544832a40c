use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tapebus::corpus::{self, ChatImport, Writer};
use tapebus::replay::Replay;
use tapebus::server::Options;
use tapebus::{
    Agent, Bus, ContextChange, Delivery, Failure, Filter, Json, Message, Selection, Target, Until,
    json, upkeep,
};

use crate::Result;
use crate::payloads::{bytes_of, weigh};

/// The number and size of each payload that an agent got, in order.
type Seen = Vec<(usize, usize)>;

/// How many callers, conversations and order keys there are. Item `n` is in lane `n % LANES`.
const LANES: usize = 8;
pub const SUBSCRIBERS: usize = 3;

/// One run of a scenario on a new bus. Work is checked once its clock has stopped.
pub struct Trial<'a> {
    bus: Bus,
    scratch: &'a Path,
    payloads: &'a [Json],
    wanted: &'a [&'a str],
    /// For each wanted feature, in order.
    seconds: Vec<f64>,
}

impl Trial<'_> {
    pub async fn run(
        scenario: &str,
        wanted: &[&str],
        is_remote: bool,
        payloads: &[Json],
    ) -> Result<Vec<f64>> {
        let scratch = tempfile::tempdir()?;
        // A backlog outlasts the default wait, and its conversations would then be free to move.
        let holder = Bus::builder(scratch.path().join("bus"))
            .configure(|settings| settings.sticky_wait = Duration::from_secs(3600))
            .open()
            .await?;
        let (bus, server) = if is_remote {
            let server = holder.serve(Options::for_the_directory()).await?;
            let client = Bus::builder(server.url()).token(server.token()).open().await?;
            (client, Some(server))
        } else {
            (holder.clone(), None)
        };
        let mut trial =
            Trial { bus, scratch: scratch.path(), payloads, wanted, seconds: Vec::new() };
        match scenario {
            "tasks" => trial.tasks().await?,
            "fan-out" => trial.fan_out().await?,
            "sticky" => trial.sticky().await?,
            "ordered" => trial.ordered().await?,
            "context append" => trial.contexts().await?,
            "artifact put" => trial.artifacts().await?,
            "dead fail" => trial.dead_letters().await?,
            "import" => trial.import()?,
            "replay" => trial.replay().await?,
            other => unreachable!("no scenario begins with {other}"),
        }
        trial.bus.close().await?;
        if let Some(server) = server {
            drop(server);
            holder.close().await?;
        }
        Ok(trial.seconds)
    }

    fn note(&mut self, feature: &str, started: Instant) {
        if self.wanted.contains(&feature) {
            self.seconds.push(started.elapsed().as_secs_f64());
        }
    }

    fn count(&self) -> u64 {
        self.payloads.len() as u64
    }

    fn assert_each_once(&self, mut seen: Seen) {
        seen.sort_unstable();
        assert!(seen.into_iter().eq(self.payloads.iter().map(weigh)), "lost, cut or repeated");
    }

    async fn publish(&self, shape: fn(Message, String) -> Message) -> Result {
        let (bus, payloads) = (&self.bus, self.payloads);
        let message = |n: usize| shape(task(n, &payloads[n]), (n % LANES).to_string());
        each(payloads.len(), |n| bus.publish(message(n))).await?;
        Ok(())
    }

    /// Runs agents until nothing is left for them.
    async fn work(&self, agents: usize, concurrency: usize, fails: bool) -> Result<Vec<Seen>> {
        let logs: Vec<Arc<Mutex<Seen>>> = (0..agents).map(|_| Arc::default()).collect();
        let team = logs.iter().enumerate().map(|(number, log)| {
            let agent = agent(number, concurrency, fails, log.clone());
            tokio::spawn(agent.run_until(self.bus.clone(), Until::DRAINED))
        });
        for ended in try_join_all(team).await? {
            ended?;
        }
        Ok(logs.iter().map(|log| log.lock().clone()).collect())
    }

    /// All is published before any is handled, so that the backlog grows with the count.
    async fn deliver(
        &mut self,
        feature: &str,
        agents: usize,
        shape: fn(Message, String) -> Message,
    ) -> Result<Vec<Seen>> {
        let started = Instant::now();
        self.publish(shape).await?;
        let seen = self.work(agents, LANES / agents, false).await?;
        self.note(feature, started);
        self.assert_each_once(seen.concat());
        assert_eq!(self.bus.status().await?.messages.done, self.count());
        Ok(seen)
    }

    /// Then all that works on history, since filling a bus takes longer than most of that.
    async fn tasks(&mut self) -> Result {
        self.deliver("tasks", 1, |message, _| message).await?;
        let bytes = bytes_of(self.payloads) as u64;
        if self.wanted.contains(&"record") {
            let (path, started) = (self.scratch.join("recorded.jsonl"), Instant::now());
            let mut out = Writer::create(&path)?;
            let recorded = corpus::record(&self.bus, &Filter::default(), &mut out).await?;
            out.finish()?;
            self.note("record", started);
            assert_eq!(recorded.messages, self.count());
            assert!(fs::metadata(&path)?.len() > bytes);
        }
        if self.wanted.contains(&"verify") {
            let started = Instant::now();
            let report = self.bus.verify().await?;
            self.note("verify", started);
            assert_eq!((report.messages, report.damage.len()), (self.count(), 0));
        }
        if self.wanted.contains(&"backup") {
            let (copy, started) = (self.scratch.join("copy"), Instant::now());
            let backup = self.bus.backup(&copy).await?;
            self.note("backup", started);
            assert!(backup.bytes > bytes);
            assert_eq!(upkeep::verify(&copy)?.messages, self.count());
        }
        if self.wanted.contains(&"index rebuild") {
            let directory = self.scratch.join("bus");
            self.bus.close().await?;
            fs::remove_file(directory.join("index.redb"))?;
            let started = Instant::now();
            self.bus = Bus::open(&directory).await?;
            let oldest = self.bus.show("0").await?;
            self.note("index rebuild", started);
            assert!(oldest.message.payload == self.payloads[0]);
            assert_eq!(self.bus.status().await?.messages.done, self.count());
        }
        Ok(())
    }

    async fn fan_out(&mut self) -> Result {
        // Subscriptions last while their agents are away.
        self.work(SUBSCRIBERS, LANES, false).await?;
        let started = Instant::now();
        self.publish(|mut message, _| {
            message.target = Target::topic("news");
            message
        })
        .await?;
        let seen = self.work(SUBSCRIBERS, LANES, false).await?;
        self.note("fan-out", started);
        seen.into_iter().for_each(|log| self.assert_each_once(log));
        Ok(())
    }

    async fn sticky(&mut self) -> Result {
        let seen = self.deliver("sticky", 2, |message, lane| message.in_conversation(lane)).await?;
        let lanes = |log: &Seen| log.iter().map(|(n, _)| n % LANES).collect::<BTreeSet<_>>();
        assert!(lanes(&seen[0]).is_disjoint(&lanes(&seen[1])), "a conversation changed agents");
        Ok(())
    }

    async fn ordered(&mut self) -> Result {
        let keyed: fn(Message, String) -> Message = |mut message, lane| {
            message.order_key = Some(lane);
            message
        };
        let mut seen = self.deliver("ordered", 1, keyed).await?.concat();
        seen.sort_by_key(|(n, _)| n % LANES);
        assert!(seen.is_sorted_by_key(|(n, _)| (n % LANES, *n)), "out of order");
        Ok(())
    }

    /// Conversations grow with the count. Each is read once, whole, and an operation is one turn.
    async fn contexts(&mut self) -> Result {
        let (bus, payloads) = (&self.bus.clone(), self.payloads);
        let turns = |turns: &[&str]| format!(r#"{{"turns":[{}]}}"#, turns.join(","));
        let additions = payloads.iter().map(|payload| turns(&[payload.as_str()]).parse::<Json>());
        let additions = additions.collect::<tapebus::Result<Vec<_>>>()?;
        let names: Vec<String> = (0..LANES.min(payloads.len())).map(|n| n.to_string()).collect();

        let started = Instant::now();
        each(payloads.len(), |n| {
            let change = ContextChange::Append(additions[n].clone());
            bus.write_context(&names[n % LANES], (n / LANES) as u64, change)
        })
        .await?;
        self.note("context append", started);

        let started = Instant::now();
        let read = each(names.len(), |lane| bus.context(&names[lane], None)).await?;
        self.note("context read", started);
        for (lane, context) in read.iter().enumerate() {
            let own: Vec<&str> = payloads[lane..].iter().step_by(LANES).map(Json::as_str).collect();
            assert!(context.state.as_str() == turns(&own), "conversation {lane} differs");
        }
        Ok(())
    }

    async fn artifacts(&mut self) -> Result {
        let (bus, payloads) = (&self.bus.clone(), self.payloads);
        let content = |n: usize| payloads[n].as_str().as_bytes();

        let started = Instant::now();
        let stored = &each(payloads.len(), |n| bus.put_artifact(n.to_string(), content(n))).await?;
        self.note("artifact put", started);

        let started = Instant::now();
        let fetched = each(payloads.len(), |n| async move {
            let mut out: Vec<u8> = Vec::new();
            let read = bus.read_artifact(&stored[n], &mut out).await;
            read.map(|_| out)
        })
        .await?;
        self.note("artifact get", started);
        assert!((0..payloads.len()).all(|n| fetched[n] == content(n)), "an artifact differs");
        Ok(())
    }

    async fn dead_letters(&mut self) -> Result {
        let bus = &self.bus.clone();
        self.publish(|message, _| message).await?;

        let started = Instant::now();
        self.work(1, LANES, true).await?;
        self.note("dead fail", started);
        assert_eq!(bus.status().await?.messages.dead, self.count());

        let started = Instant::now();
        let (mut scan, mut ids, mut listed) = (bus.scan(Selection::Dead), Vec::new(), Seen::new());
        while let Some(report) = scan.next().await? {
            listed.push(weigh(&report.message.payload));
            ids.push(report.message.id);
        }
        self.note("dead list", started);
        self.assert_each_once(listed);

        let started = Instant::now();
        each(ids.len(), |n| bus.redrive(&ids[n])).await?;
        self.note("dead redrive", started);
        let counts = bus.status().await?.messages;
        assert_eq!((counts.queued, counts.dead), (self.count(), 0));
        Ok(())
    }

    /// An operation is one transcript. A body that is not one becomes what its user says.
    fn import(&mut self) -> Result {
        let (source, path) = (self.scratch.join("chats.jsonl"), self.scratch.join("corpus.jsonl"));
        let (mut file, mut cases) = (BufWriter::new(File::create(&source)?), 0);
        for payload in self.payloads {
            let chat = match payload.parse::<Value>()?["body"].take() {
                Value::Array(chat) => chat,
                body => vec![
                    json!({"role": "user", "content": body}),
                    json!({"role": "assistant", "content": "Yes."}),
                ],
            };
            let answered = chat
                .windows(2)
                .filter(|two| two[0]["role"] == "user" && two[1]["role"] == "assistant");
            cases += answered.count() as u64;
            writeln!(file, "{}", json!({"messages": chat}))?;
        }
        file.flush()?;

        let started = Instant::now();
        let mut out = Writer::create(&path)?;
        let imported = ChatImport::default().run(File::open(&source)?, &mut out)?;
        out.finish()?;
        self.note("import", started);
        assert_eq!((imported.conversations, imported.cases), (self.count(), cases));
        assert!(fs::metadata(&path)?.len() > bytes_of(self.payloads) as u64 * 9 / 10);
        Ok(())
    }

    /// A case passes only if the agent got as many bytes as were recorded.
    async fn replay(&mut self) -> Result {
        let path = self.scratch.join("cases.jsonl");
        let mut file = BufWriter::new(File::create(&path)?);
        writeln!(file, "{}", json!({"tapebus_corpus": 1}))?;
        for (n, payload) in self.payloads.iter().enumerate() {
            let (message, size) = (Json::new(&task(n, payload))?, payload.as_str().len());
            writeln!(file, r#"{{"message":{message},"handled_by":"agent-0","result":{size}}}"#)?;
        }
        file.flush()?;

        let started = Instant::now();
        let replay = Replay::new("agent-0").corpus(&path)?.concurrency(LANES as u32);
        let verdict = replay.run(agent(0, LANES, false, Arc::default())).await?;
        self.note("replay", started);
        assert_eq!((verdict.passed, verdict.failed), (self.payloads.len(), 0));
        Ok(())
    }
}

/// Makes `count` calls, each lane's one after another, and gives their results in order.
async fn each<T, F>(count: usize, call: impl Fn(usize) -> F) -> Result<Vec<T>>
where
    F: Future<Output = tapebus::Result<T>>,
{
    let call = &call;
    let lanes = (0..LANES).map(|first| async move {
        let mut results = Vec::new();
        for n in (first..count).step_by(LANES) {
            results.push((n, call(n).await?));
        }
        Ok::<_, tapebus::Error>(results)
    });
    let mut results: Vec<(usize, T)> = try_join_all(lanes).await?.into_iter().flatten().collect();
    results.sort_by_key(|(n, _)| *n);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

fn agent(number: usize, concurrency: usize, fails: bool, log: Arc<Mutex<Seen>>) -> Agent {
    let agent = Agent::new(format!("agent-{number}")).capability("work").subscribe("news");
    agent.concurrency(concurrency as u32).handle(move |task: Delivery| {
        let (n, size) = weigh(&task.message().payload);
        log.lock().push((n, size));
        std::future::ready(if fails {
            Err(Failure::permanent("as asked"))
        } else {
            Ok(json!(size))
        })
    })
}

fn task(n: usize, payload: &Json) -> Message {
    Message::to("work", payload.clone()).with_id(n.to_string())
}
