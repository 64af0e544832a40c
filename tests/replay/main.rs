//! Record and replay from Rust: a real run of one agent is held against changed versions of it.

#![allow(missing_docs)]

mod rules;
mod runs;

use serde_json::Value;
use tapebus::corpus::{self, Writer};
use tapebus::replay::{Replay, Rules, Verdict};
use tapebus::{
    Agent, Bus, Completion, ContextChange, Delivery, Failure, Filter, Message, Until, json,
};
use tempfile::TempDir;

/// Asks the tool each of `questions`, and then sends each of `notices`.
fn planner(questions: Value, notices: &'static [&'static str]) -> Agent {
    Agent::new("planner").capability("plan").handle(move |task: Delivery| {
        let questions = questions.as_array().unwrap().clone();
        async move {
            let mut answers = serde_json::Map::new();
            for question in questions {
                let answer = task.request(Message::to("tool", question.clone())).await;
                answer.into_iter().for_each(|answer| {
                    drop(answers.insert(question["key"].to_string(), json!(answer)))
                });
            }
            let notify = |completion: Completion, notice| {
                completion.send(Message::to("notify", json!(notice)))
            };
            Ok(notices.iter().fold(Completion::new(json!(answers)), notify))
        }
    })
}

struct Recording(TempDir);

impl Recording {
    async fn of(agent: Agent, tasks: Vec<Message>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let bus = Bus::builder(directory.path().join("bus"))
            .configure(|settings| settings.retry_backoff /= 1000)
            .open()
            .await
            .unwrap();
        let tool = Agent::new("tool")
            .capability("tool")
            .handle(|task: Delivery| async move { Ok(json!(task.message().seq)) });
        let echo = Agent::new("echo")
            .capability("echo")
            .handle(async |task: Delivery| Ok(task.message().payload.clone()));
        tokio::spawn(Agent::run_team([tool, echo], bus.clone(), Until::CLOSED));
        bus.publish_all(tasks).await.unwrap();
        agent.run_until(bus.clone(), Until::DRAINED).await.unwrap();
        let (mut filter, mut writer) =
            (Filter::default(), Writer::create(&directory.path().join("corpus")).unwrap());
        filter.agent = Some("planner".into());
        corpus::record(&bus, &filter, &mut writer).await.unwrap();
        writer.finish().unwrap();
        Self(directory)
    }

    async fn of_one(agent: Agent) -> Self {
        Self::of(agent, vec![Message::to("plan", json!(null))]).await
    }

    fn text(&self) -> String {
        std::fs::read_to_string(self.0.path().join("corpus")).unwrap()
    }

    fn path(&self) -> std::path::PathBuf {
        self.0.path().join("corpus")
    }

    fn replay(&self) -> Replay {
        Replay::new("planner").corpus(self.path()).unwrap()
    }

    /// `rules` is the text of a rules file.
    async fn differences(&self, agent: Agent, rules: &str) -> Vec<String> {
        described(
            self.replay()
                .rules(Rules::from_toml(rules).unwrap())
                .unwrap()
                .run(agent)
                .await
                .unwrap(),
        )
    }
}

fn described(verdict: Verdict) -> Vec<String> {
    let describe = |found: tapebus::replay::Difference| match found.note {
        Some(note) => format!("{} {note}", found.path),
        None => format!("{} {} {}", found.path, json!(found.expected), json!(found.actual)),
    };
    verdict.results.into_iter().flat_map(|result| result.differences).map(describe).collect()
}

fn answering(result: Value) -> Agent {
    Agent::new("planner").capability("plan").handle(move |_| std::future::ready(Ok(result.clone())))
}

#[tokio::test]
async fn a_last_message_that_is_omitted_or_added_is_a_difference() {
    let recording = Recording::of_one(planner(json!([]), &["a", "b"])).await;
    assert_eq!(recording.differences(planner(json!([]), &["a", "b"]), "").await, [""; 0]);
    assert_eq!(
        recording.differences(planner(json!([]), &["a"]), "").await,
        ["$.sent[1] recorded, but not sent"]
    );
    assert_eq!(
        recording.differences(planner(json!([]), &["a", "b", "c"]), "").await,
        ["$.sent[2] sent, but not recorded"]
    );
}

#[tokio::test]
async fn calls_get_their_own_answers_in_any_order_and_an_early_insertion_is_one_difference() {
    let recording =
        Recording::of_one(planner(json!([{"key": 1}, {"key": 2}, {"key": 3}]), &[])).await;
    assert_eq!(
        recording.differences(planner(json!([{"key": 3}, {"key": 1}, {"key": 2}]), &[]), "").await,
        [""; 0]
    );
    let inserted = planner(json!([{"key": 0}, {"key": 1}, {"key": 2}, {"key": 3}]), &[]);
    assert_eq!(recording.differences(inserted, "").await, ["$.sent[0] sent, but not recorded"]);
    let repeated = planner(json!([{"key": 1}, {"key": 2}, {"key": 3}, {"key": 3}]), &[]);
    assert_eq!(
        recording.differences(repeated, "").await,
        ["$.sent[3] sent more often than recorded: its answers are used up"]
    );
}

#[tokio::test]
async fn an_ignored_argument_governs_the_look_up_and_hides_no_other_change() {
    let refund = |why, amount| planner(json!([{"key": 1, "why": why, "amount": amount}]), &[]);
    let (recording, why) =
        (Recording::of_one(refund("late", 10)).await, "ignore = '$.sent[*].payload.why'");
    assert_eq!(recording.differences(refund("delayed", 10), why).await, [""; 0]);
    assert_eq!(
        recording.differences(refund("delayed", 99), why).await,
        ["$.sent[0].payload.amount 10 99", r#"$.result["1"] 2 null"#]
    );
}

#[tokio::test]
async fn only_the_calls_of_the_attempt_that_completed_are_expected() {
    let agent = |first_try_fails: bool| {
        Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
            let kept = task.request(Message::to("tool", json!("kept"))).await?;
            if first_try_fails && task.attempt() == 1 {
                task.request(Message::to("tool", json!("abandoned"))).await?;
                return Err(Failure::new("again"));
            }
            Ok(kept)
        })
    };
    assert_eq!(Recording::of_one(agent(true)).await.differences(agent(false), "").await, [""; 0]);
}

#[tokio::test]
async fn each_case_reads_the_context_that_it_pinned() {
    let agent = Agent::new("planner").capability("plan").concurrency(1).handle(
        |task: Delivery| async move {
            let addition = json!({"turns": [task.message().payload]});
            Ok(Completion::new(task.context().await?.unwrap().state)
                .context(ContextChange::Append(addition.into())))
        },
    );
    let turns =
        (0..4).map(|turn| Message::to("plan", json!(turn)).in_conversation("chat")).collect();
    let recording = Recording::of(agent.clone(), turns).await;
    assert!(recording.text().contains(
        r#"{"context":{"conversation_id":"chat","snapshot_version":3,"append":{"turns":[2]}}}"#
    ));
    assert_eq!(recording.differences(agent, "").await, [""; 0]);
}

#[tokio::test]
async fn a_credential_is_in_no_corpus_and_its_agent_still_replays_clean() {
    let key = format!("sk-{}", "k3y".repeat(12));
    let mut task = Message::to("plan", json!({"note": format!("use {key}")}));
    task.tags.insert("auth".into(), key.clone());
    let secret = key.clone();
    let agent = Agent::new("planner").capability("plan").handle(move |task: Delivery| {
        let key = secret.clone();
        async move {
            task.request(Message::to("tool", json!({"token": key}))).await?;
            Err::<Value, _>(Failure::permanent(format!("{key} was refused")))
        }
    });
    let recording = Recording::of(agent.clone(), vec![task]).await;
    assert!(
        !recording.text().contains(&key) && recording.text().matches("<redacted:").count() == 4
    );
    assert_eq!(recording.differences(agent, "").await, [""; 0]);
}

#[tokio::test]
async fn equal_calls_in_two_conversations_keep_their_own_answers_in_any_order() {
    let asker = |conversations: [&'static str; 2]| {
        Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
            let mut answers = std::collections::BTreeMap::new();
            for conversation in conversations {
                let call = Message::to("tool", json!("sum up")).in_conversation(conversation);
                answers.insert(conversation, task.request(call).await?);
            }
            Ok(json!(answers))
        })
    };
    let recording = Recording::of_one(asker(["a", "b"])).await;
    assert_eq!(recording.differences(asker(["b", "a"]), "").await, [""; 0]);
}

#[tokio::test]
async fn an_artifact_that_a_call_returned_is_recorded_with_it() {
    for (returns_version, reads_version) in [(true, true), (true, false), (false, false)] {
        let agent =
            Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
                let fetch = async |step: Delivery| {
                    let page = step.bus().put_artifact("page", &b"high water"[..]).await?;
                    Ok(if returns_version { json!(page) } else { json!(page.reference) })
                };
                let page: Value = task.step("fetch", json!(null), fetch).await?;
                let mut page: tapebus::Attachment = serde_json::from_value(page)?;
                page.version.take_if(|_| !reads_version);
                let mut content = Vec::new();
                task.bus().read_artifact(&page, &mut content).await?;
                Ok(json!(String::from_utf8(content)?))
            });
        let recording = Recording::of_one(agent.clone()).await;
        assert!(recording.text().contains(r#""result":"high water""#));
        assert_eq!(recording.differences(agent, "").await, [""; 0]);
    }
}
