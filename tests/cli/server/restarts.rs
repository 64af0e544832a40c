use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tapebus::{Agent, Bus, Delivery, Error, Message, Registration, Selection, State, Until};
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};

use super::Served;
use crate::sandbox::Sandbox;

const RESTARTS: usize = 20;

async fn connect(served: &Served) -> Bus {
    Bus::builder(&served.url).token(&served.admin).open().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_carry_on_through_twenty_kills_and_nothing_is_lost_stored_twice_or_run_twice() {
    let sandbox = Sandbox::new();
    let mut served = Served::start(&sandbox);
    let (bus, runs) = (connect(&served).await, Arc::new(Mutex::new(HashMap::<String, u32>::new())));
    let (restart, restarts) = watch::channel(0);
    let (counted, seen) = (runs.clone(), restarts.clone());
    let agent = Agent::new("w").capability("work").concurrency(16).handle(move |task: Delivery| {
        *counted.lock().unwrap().entry(task.message().id.clone()).or_default() += 1;
        let mut restarts = seen.clone();
        async move {
            if task.message().id == "long" {
                restarts.wait_for(|count| *count == RESTARTS).await?;
            }
            Ok(task.message().payload.clone())
        }
    });
    let (until, finish) = Until::CLOSED.or_asked();
    let working = tokio::spawn(agent.run_until(bus.clone(), until));
    bus.publish(Message::to("work", json!("long")).with_id("long")).await.unwrap();

    let (mut callers, (progress, mut confirmed)) = (JoinSet::new(), watch::channel(0));
    for caller in 0..8 {
        let (bus, restarts, progress) = (bus.clone(), restarts.clone(), progress.clone());
        callers.spawn(async move {
            // No id is given, so only the client's own keeps a repeated call from being stored twice.
            for payload in (0..)
                .map(|number| json!([caller, number]))
                .take_while(|_| *restarts.borrow() < RESTARTS)
            {
                assert_eq!(
                    bus.request(Message::to("work", payload.clone())).await.unwrap(),
                    payload.into()
                );
                progress.send_modify(|count| *count += 1);
            }
        });
    }
    let mut random = fastrand::Rng::with_seed(1);
    for count in 1..=RESTARTS {
        let goal = *confirmed.borrow() + random.usize(20..100);
        confirmed.wait_for(|count| *count >= goal).await.unwrap();
        let options = format!("--listen {}", served.host());
        drop(served);
        served = block_in_place(|| Served::with(&sandbox, &options));
        restart.send_replace(count);
    }
    callers.join_all().await;
    bus.outcome("long", None).await.unwrap();
    finish.ask();
    working.await.unwrap().unwrap();

    let (mut stored, mut scan) = (0, bus.scan(Selection::All));
    while let Some(report) = scan.next().await.unwrap() {
        assert_eq!(
            (report.state, runs.lock().unwrap()[&report.message.id]),
            (State::Done, 1),
            "{report:?}"
        );
        stored += 1;
    }
    assert_eq!(
        (stored, bus.show("long").await.unwrap().attempts.len()),
        (*confirmed.borrow() + 1, 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_another_connection_replaces_does_not_fight_back() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let bus = connect(&served).await;
    let mut first = bus.connect(Registration::new("w")).await.unwrap();
    let _second = bus.connect(Registration::new("w")).await.unwrap();
    assert!(
        first.next().await.is_none() && matches!(first.why_ended().await, Err(Error::Conflict(_)))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_keep_their_kind_over_the_wire() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let bus = connect(&served).await;
    let stale = bus.write_context("c", 3, tapebus::ContextChange::State(json!(1).into())).await;
    assert!(matches!(stale, Err(Error::StaleContext { expected: 3, latest: 0 })));
    assert!(matches!(bus.show("none").await, Err(Error::NotFound(_))));
    assert!(matches!(
        Bus::builder(&served.url).token("guess").open().await,
        Err(Error::Unauthorized)
    ));
}

#[test]
fn on_sigterm_the_server_closes_cleanly() {
    let sandbox = Sandbox::new();
    let mut served = Served::start(&sandbox);
    let mut session = served.session(&served.admin).unwrap();
    session.call(json!({"op": "publish", "message": crate::sandbox::task("m1", 1)}));
    served.process.terminate();
    assert_eq!(session.next("end").unwrap()["error"]["code"], "closed");
    assert!(served.process.0.wait().unwrap().success());
    assert_eq!(
        (sandbox.json("verify")["messages"].take(), sandbox.read(".tapebus/lock")),
        (json!(1), String::new())
    );
}

#[test]
fn a_call_repeated_on_a_new_connection_is_never_stored_twice() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let mut register = json!({"op": "register", "agent_id": "w", "capabilities": ["work"]});
    let message = json!({"target": {"type": "agent", "name": "other"}});
    let mut publish = json!({"op": "publish", "lease": "1-1", "message": message});
    let mut first = served.session(&served.admin).unwrap();
    first.call(register.clone());
    served.ok("POST /v1/messages", crate::sandbox::task("m1", 1));
    first.next("deliver").unwrap();
    let id = first.call(publish.clone())["result"]["id"].take();

    let mut second = served.session(&served.admin).unwrap();
    register["leases"] = json!(["1-1"]);
    second.call(register);
    assert_eq!(second.call(publish.clone())["error"]["code"], "invalid");
    publish["message"]["id"] = id;
    assert_eq!(second.call(publish)["result"]["duplicate"], true);
}
