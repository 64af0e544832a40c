//! Steps, tools and models through the Rust API. The providers' protocols are tested through Python's.
#![allow(missing_docs)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tapebus::chat::{
    Memory, Model, ModelReply, ModelRequest, Models, Role, ToolCall, Turn, Watchers,
};
use tapebus::{Agent, Bus, Delivery, Failure, Json, Message, Tool, json};

/// Calls `add`, and then answers with what that gave.
struct Adder(Arc<AtomicU32>);

impl Model for Adder {
    fn chat<'a>(
        &'a self,
        request: &'a ModelRequest,
        _: Option<Watchers<'a>>,
    ) -> BoxFuture<'a, Result<ModelReply, Failure>> {
        self.0.fetch_add(1, SeqCst);
        let schema = json!(request.tools)[0]["parameters"].clone();
        assert_eq!(schema["properties"]["terms"]["description"], "What to add.");
        let turn = match request.messages.last().filter(|last| last.role == Role::Tool) {
            Some(result) => Turn::assistant(format!(r#"{{"terms":[{}]}}"#, result.content)),
            None => Turn::calls(vec![ToolCall {
                id: "c".into(),
                name: "add".into(),
                arguments: json!({"terms": [2, 3]}).into(),
            }]),
        };
        std::future::ready(Ok(turn.into())).boxed()
    }
}

#[derive(Deserialize, JsonSchema)]
struct Sum {
    /// What to add.
    terms: Vec<u32>,
}

async fn start(team: impl IntoIterator<Item = Agent>) -> (Bus, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let builder = Bus::builder(&directory)
        .configure(|settings| settings.retry_backoff = Duration::from_millis(1));
    let bus = builder.open().await.unwrap();
    team.into_iter().for_each(|agent| drop(tokio::spawn(agent.run(bus.clone()))));
    (bus, directory)
}

#[tokio::test]
async fn a_retry_pays_for_no_call_again_whether_the_tool_is_its_own_or_anothers() {
    let add = async |sum: Sum, _| Ok(sum.terms.iter().sum::<u32>());
    for tool in [Tool::new("add", "Adds", add), Tool::remote::<Sum>("add", "Adds")] {
        let asked = Arc::new(AtomicU32::new(0));
        let asker = Agent::new("asker")
            .capability("ask")
            .models(Models::default().with("default", Adder(asked.clone())))
            .tool(tool)
            .handle(async |task: Delivery| {
                let answer: Sum = task.chat_as("2 + 3?").await?;
                if task.attempt() == 1 {
                    Err(Failure::new("again"))
                } else {
                    Ok(json!(answer.terms))
                }
            });
        let adder =
            Agent::new("adder").capability("add").handle(move |task: Delivery| async move {
                Ok(json!(add(task.payload()?, task).await?))
            });
        let (bus, _directory) = start([asker, adder]).await;
        assert_eq!(bus.request(Message::to("ask", json!(0))).await.unwrap().as_str(), "[5]");
        assert_eq!((asked.load(SeqCst), bus.status().await.unwrap().messages.done), (2, 4));
    }
}

#[tokio::test]
async fn a_step_that_is_dropped_midway_does_not_keep_its_handler_from_parking() {
    let agent = Agent::new("w").capability("work").handle(async |task: Delivery| {
        let (begun, has_begun) = tokio::sync::oneshot::channel();
        let endless = task.step("endless", json!(0), async |_| {
            begun.send(()).unwrap();
            std::future::pending::<Result<Json, Failure>>().await
        });
        tokio::select! { _ = endless => {}, _ = has_begun => {} }
        Ok(task.wait_for("go", None).await?)
    });
    let (bus, _directory) = start([agent]).await;
    bus.publish(Message::to("work", json!(0)).with_id("m")).await.unwrap();
    let mut cursor = 0;
    while bus.show("m").await.unwrap().waiting_for != ["go"] {
        cursor = bus.events(Some(cursor)).await.unwrap().cursor;
    }
    bus.signal("m", "go", json!(7)).await.unwrap();
    assert_eq!(bus.outcome("m", None).await.unwrap().as_str(), "7");
}

#[tokio::test]
async fn memory_fits_a_chat_to_its_budget_as_the_given_tokenizer_counts() {
    let agent = Agent::new("w").capability("work").handle(async |task: Delivery| {
        let (chat, memory) = (vec![Turn::user("tide ".repeat(40))], Memory::new(100));
        let estimated = memory.condense(&task, chat.clone()).await?;
        let by_bytes = memory.counted_by(str::len).condense(&task, chat).await?;
        Ok(json!([estimated[0].content, by_bytes[0].content]))
    });
    let (bus, _directory) = start([agent]).await;
    let result = bus.request(Message::to("work", json!(0))).await.unwrap();
    let [estimated, by_bytes]: [String; 2] = result.parse().unwrap();
    assert_eq!(estimated, "tide ".repeat(40));
    // The turn's framing takes 8 of the 100.
    assert!(by_bytes.contains("[…]") && (90..=92).contains(&by_bytes.len()), "{by_bytes}");
}

#[test]
fn a_registrys_mistakes_are_named() {
    let error = |text| Models::from_toml(text).err().unwrap().to_string();
    assert_eq!(
        error("a.model = 'openai/x'\na.keyenv = 'k'"),
        "line 2: a.keyenv: unknown field `keyenv`; the nearest known one is `key_env`"
    );
    assert_eq!(
        error("a.model = 'antropic/x'"),
        "a.model: unknown provider `antropic`; the nearest known one is `anthropic`"
    );
}
