//! The harness and the embedded API, on a real directory.

#![allow(missing_docs)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tapebus::{Agent, Bus, Delivery, Error, Failure, Message, Registration, State, Until, json};
use tempfile::TempDir;
use tokio::sync::mpsc;

async fn open() -> (Bus, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let builder = Bus::builder(&directory)
        .configure(|settings| settings.retry_backoff = Duration::from_millis(1));
    (builder.open().await.unwrap(), directory)
}

#[tokio::test]
async fn a_panic_fails_one_attempt_and_never_the_agent() {
    let (bus, _directory) = open().await;
    let agent = Agent::new("w").capability("work").handle(|task: Delivery| async move {
        assert!(task.attempt() > 1, "first try");
        Ok(json!("second try"))
    });
    tokio::spawn(agent.run(bus.clone()));
    assert_eq!(
        bus.request(Message::to("work", json!(0)).with_id("m")).await.unwrap(),
        json!("second try").into()
    );
    assert_eq!(
        bus.show("m").await.unwrap().attempts[0].error.as_deref(),
        Some("the handler panicked: first try")
    );
}

#[tokio::test]
async fn handlers_are_chosen_by_type_and_a_payload_that_does_not_fit_is_dead_at_once() {
    let (bus, _directory) = open().await;
    let agent = Agent::new("w")
        .capability("work")
        .on("double", |task: Delivery| async move { Ok(json!(2 * task.payload::<u32>()?)) });
    tokio::spawn(agent.run(bus.clone()));
    let double = |payload| Message::to("work", payload).with_kind("double");
    assert_eq!(bus.request(double(json!(4))).await.unwrap().parse::<u32>().unwrap(), 8);

    let unfit = bus.request(double(json!("four")).with_id("unfit")).await.unwrap_err();
    assert_eq!(unfit.to_string(), "payload: invalid type: string \"four\", expected u32");
    assert_eq!(bus.dead_letter("unfit").await.unwrap().attempts.len(), 1);
    let unknown = bus.request(Message::to("work", json!(4))).await.unwrap_err();
    assert_eq!(unknown.to_string(), "the agent has no handler for type \"task_request\"");
}

#[tokio::test]
async fn a_retry_gets_its_finished_steps_back_in_any_order_and_equal_calls_stay_apart() {
    let (bus, _directory) = open().await;
    let runs = Arc::new(AtomicU32::new(0));
    let counted = runs.clone();
    let tool = Agent::new("tool")
        .capability("count")
        .handle(move |_| std::future::ready(Ok(json!(counted.fetch_add(1, Ordering::SeqCst)))));
    let planner = Agent::new("planner").capability("plan").handle(|task: Delivery| async move {
        let mut answers = Vec::new();
        for question in if task.attempt() == 1 { ["a", "a", "b"] } else { ["b", "a", "a"] } {
            answers.push(task.request(Message::to("count", json!(question))).await?);
        }
        if task.attempt() == 1 { Err(Failure::new("again")) } else { Ok(json!(answers)) }
    });
    [tool, planner].into_iter().for_each(|agent| drop(tokio::spawn(agent.run(bus.clone()))));
    assert_eq!(bus.request(Message::to("plan", json!(null))).await.unwrap().as_str(), "[2,0,1]");
    assert_eq!(runs.load(Ordering::SeqCst), 3);
}

#[tokio::test]
async fn cancelling_drops_the_running_handler() {
    let (bus, _directory) = open().await;
    let (started, mut starts) = mpsc::unbounded_channel();
    let agent = Agent::new("w").capability("work").handle(move |_| {
        let (alive, dropped) = tokio::sync::oneshot::channel::<()>();
        started.send(dropped).unwrap();
        async move {
            let _alive = alive;
            std::future::pending::<Result<serde_json::Value, Failure>>().await
        }
    });
    tokio::spawn(agent.run(bus.clone()));
    bus.publish(Message::to("work", json!(0)).with_id("m")).await.unwrap();
    let dropped = starts.recv().await.unwrap();
    assert_eq!(bus.cancel("m").await.unwrap(), 1);
    assert!(dropped.await.is_err());
}

#[tokio::test]
async fn a_result_past_the_limit_fails_the_attempt_with_the_cause() {
    let (bus, _directory) = open().await;
    bus.publish(Message::to("work", json!(0)).with_id("m")).await.unwrap();
    let agent =
        Agent::new("w").capability("work").handle(|_| async { Ok(json!("x".repeat(8 << 20))) });
    agent.run_until(bus.clone(), Until::DRAINED).await.unwrap();
    assert!(
        bus.dead_letter("m")
            .await
            .unwrap()
            .error
            .message
            .contains("the size of result is 8388610, past the limit")
    );
}

#[tokio::test]
async fn the_largest_payload_spans_segments_and_survives_reopening() {
    let (bus, directory) = open().await;
    let payload = json!("x".repeat((8 << 20) - 2));
    bus.publish(Message::to("work", payload.clone())).await.unwrap();
    drop(bus);
    let mut inbox = Bus::open(&directory)
        .await
        .unwrap()
        .connect(Registration::new("w").capability("work"))
        .await
        .unwrap();
    assert!(inbox.next_delivery().await.unwrap().message().payload == payload.into());
}

#[tokio::test]
async fn closing_ends_agents_and_waits_and_frees_the_directory() {
    let (bus, directory) = open().await;
    let mut inbox = bus.connect(Registration::new("w").capability("work")).await.unwrap();
    let waiting = tokio::spawn({
        let bus = bus.clone();
        async move { bus.request(Message::to("work", json!(0)).with_id("m")).await }
    });
    let delivery = inbox.next_delivery().await.unwrap();
    let Err(Error::Held { holder, .. }) = Bus::open(&directory).await else {
        panic!("it opened twice")
    };
    assert!(holder.starts_with(&format!("process {} ", std::process::id())), "{holder}");

    bus.close().await.unwrap();
    assert!(inbox.next().await.is_none());
    assert!(matches!(waiting.await.unwrap(), Err(Error::Closed)));
    assert!(matches!(delivery.complete(json!(1)).await, Err(Error::Closed)));
    assert_eq!(Bus::open(&directory).await.unwrap().show("m").await.unwrap().state, State::Queued);
}

#[tokio::test]
async fn an_agent_that_backs_off_gets_nothing_until_it_ends_the_pause() {
    let (bus, _directory) = open().await;
    let mut inbox = bus.connect(Registration::new("w").capability("work")).await.unwrap();
    inbox.back_off(Duration::from_secs(3600)).await.unwrap();
    bus.publish(Message::to("work", json!(0)).with_id("m")).await.unwrap();
    assert_eq!(bus.show("m").await.unwrap().state, State::Queued);
    let problems = bus.status().await.unwrap().problems;
    assert!(problems[0].ends_with("agent w has asked for a pause"), "{problems:?}");

    inbox.back_off(Duration::ZERO).await.unwrap();
    let delivery = tokio::time::timeout(Duration::from_secs(60), inbox.next_delivery()).await;
    assert_eq!(delivery.unwrap().unwrap().message().id, "m");
}

#[tokio::test]
async fn spans_have_messaging_names_and_the_trace_context_but_no_payload() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let spans =
        tracing_subscriber::fmt().with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE);
    let _guard = tracing::subscriber::set_default(
        spans.with_writer(Arc::new(log.reopen().unwrap())).finish(),
    );
    let (bus, _directory) = open().await;
    let mut message = Message::to("work", json!("private")).with_id("m1");
    message.tags.insert("traceparent".into(), "00-abc-def-01".into());
    bus.publish(message).await.unwrap();
    let agent = Agent::new("w").capability("work").handle(|task: Delivery| async move {
        task.step("look", json!("private"), async |_| Ok(1)).await?;
        Ok(json!("private"))
    });
    agent.run_until(bus, Until::DRAINED).await.unwrap();
    let log = std::fs::read_to_string(log).unwrap();
    for name in ["send work", "process work", "process look"] {
        let (_, span) = log.split_once(&format!("otel.name={name} ")).expect(&log);
        let span = span.split('}').next().unwrap();
        assert!(span.contains(r#"messaging.system="tapebus""#), "{span}");
        // A step's span is within its handler's.
        assert!(span.contains("00-abc-def-01") || name == "process look", "{span}");
    }
    assert!(!log.contains("private"), "{log}");
}

#[tokio::test]
async fn a_retry_never_takes_the_result_of_a_call_in_another_setting() {
    let settings: [fn(&mut Message, &str); 4] = [
        |call, name| *call = call.clone().in_conversation(name),
        |call, name| call.access_scope = vec!["name".into(), name.into()],
        |call, name| call.order_key = Some(name.into()),
        |call, name| call.reply_to = Some(tapebus::Target::agent(name)),
    ];
    for set in settings {
        let (bus, _directory) = open().await;
        let namer = Agent::new("namer")
            .capability("name")
            .handle(async |task: Delivery| Ok(task.message().meta.clone().unwrap()));
        let planner =
            Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
                let name = if task.attempt() == 1 { "ann" } else { "bob" };
                let mut call = Message::to("name", json!("who?"));
                call.meta = Some(json!(name).into());
                set(&mut call, name);
                let answer = task.request(call).await?;
                if task.attempt() == 1 { Err(Failure::new("again")) } else { Ok(answer) }
            });
        tokio::spawn(Agent::run_team([namer, planner], bus.clone(), Until::CLOSED));
        assert_eq!(bus.request(Message::to("plan", json!(0))).await.unwrap(), json!("bob").into());
    }
}
