//! Teams, live calls, noise, accepting and resending.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tapebus::corpus::{Pace, Reader};

use super::*;

fn written(lines: &[Value]) -> Recording {
    let recording = Recording(tempfile::tempdir().unwrap());
    let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
    std::fs::write(recording.path(), format!("{{\"tapebus_corpus\":1}}\n{lines}")).unwrap();
    recording
}

fn line(
    id: &str,
    parent: Option<&str>,
    (to, agent): (&str, &str),
    payload: u32,
    result: u32,
) -> Value {
    let message = json!({"id": id, "parent_id": parent, "trace_id": "t", "target": {"type": "capability", "name": to}, "payload": payload});
    json!({"message": message, "handled_by": agent, "result": result})
}

/// Passes its payload on with `added` more, and gives the answer.
fn relay(to: &'static str, added: u32) -> Agent {
    Agent::new("relay").handle(move |task: Delivery| async move {
        Ok(task.request(Message::to(to, json!(task.payload::<u32>()? + added))).await?)
    })
}

fn chain() -> Recording {
    written(&[
        line("top", None, ("plan", "planner"), 1, 30),
        line("middle", Some("top"), ("write", "writer"), 2, 30),
        line("bottom", Some("middle"), ("tool", "tool"), 3, 30),
    ])
}

fn passed(verdict: &Verdict) -> Vec<(&str, bool)> {
    verdict.results.iter().map(|result| (&*result.id, result.passed)).collect()
}

#[tokio::test]
async fn agents_replayed_together_call_each_others_new_versions_from_any_point_in_a_trace() {
    let recording = chain();
    let team = |writer| recording.replay().with("writer", writer);
    assert_eq!(
        passed(&team(relay("tool", 1)).run(relay("write", 1)).await.unwrap()),
        [("top", true), ("middle", true)]
    );
    // Alone, the planner would get the writer's recorded answer, and pass.
    assert_eq!(
        passed(&team(answering(json!(0))).run(relay("write", 1)).await.unwrap()),
        [("top", false), ("middle", false)]
    );
    // The planner's change reaches the writer, whose own change makes up for it.
    let shifted = team(relay("tool", 0)).run(relay("write", 2)).await.unwrap();
    assert_eq!(described(shifted), ["$.sent[0].payload 2 3"]);
    let from_the_middle =
        team(relay("tool", 1)).from_message("middle").run(answering(json!(0))).await.unwrap();
    assert_eq!(passed(&from_the_middle), [("middle", true)]);
}

#[tokio::test]
async fn a_live_request_goes_to_the_named_bus_and_accepting_puts_its_answer_on_tape() {
    let (recording, directory) = (chain(), tempfile::tempdir().unwrap());
    let bus = Bus::open(&directory).await.unwrap();
    tokio::spawn(answering(json!(31)).capability("write").run(bus.clone()));
    let refusal = recording.replay().live("write").run(relay("write", 5)).await.unwrap_err();
    assert!(refusal.to_string().contains("name the bus"), "{refusal}");

    let verdict = recording
        .replay()
        .live("write")
        .live_bus(bus)
        .for_accepting()
        .run(relay("write", 5))
        .await
        .unwrap();
    assert_eq!((verdict.cost.live_calls, verdict.cost.taped_calls, verdict.failed), (1, 0, 1));
    Verdict::accept(&verdict.changes).unwrap();
    recording.replay().run(relay("write", 5)).await.unwrap().assert_passed();
    // The call that it replaced is still the writer's own case.
    Replay::new("writer")
        .corpus(recording.path())
        .unwrap()
        .run(relay("tool", 1))
        .await
        .unwrap()
        .assert_passed();
}

#[tokio::test]
async fn the_calls_within_a_step_are_on_tape_for_when_it_runs_live() {
    let runs = Arc::new(AtomicU32::new(0));
    let counted = runs.clone();
    let agent = Agent::new("planner").capability("plan").handle(move |task: Delivery| {
        let runs = counted.clone();
        async move {
            let work = async |step: Delivery| {
                Ok((runs.fetch_add(1, SeqCst), step.request(Message::to("tool", json!(1))).await?)
                    .1)
            };
            task.step("outer", json!(0), work).await
        }
    });
    let recording = Recording::of_one(agent.clone()).await;
    for (replay, calls, ran) in
        [(recording.replay(), (1, 0), 1), (recording.replay().live("outer"), (1, 1), 2)]
    {
        let verdict = replay.run(agent.clone()).await.unwrap();
        verdict.assert_passed();
        assert_eq!(
            ((verdict.cost.taped_calls, verdict.cost.live_calls), runs.load(SeqCst)),
            (calls, ran)
        );
    }
}

#[tokio::test]
async fn accepting_writes_the_chosen_cases_and_leaves_every_other_line_as_it_was() {
    let tasks = ["a", "b"].map(|id| Message::to("plan", json!(null)).with_id(id)).into();
    let recording = Recording::of(planner(json!([{"key": 1}, {"key": 2}]), &["x"]), tasks).await;
    let (before, changed) =
        (recording.text(), || planner(json!([{"key": 1, "new": true}]), &["y", "z"]));

    let unanswered = recording.replay().for_accepting().run(changed()).await.unwrap();
    assert!(
        Verdict::accept(&unanswered.changes)
            .unwrap_err()
            .to_string()
            .contains("its call to tool got no answer")
    );
    assert_eq!(recording.text(), before);

    let verdict = recording.replay().nearest().for_accepting().run(changed()).await.unwrap();
    Verdict::accept(&verdict.changes[1..]).unwrap();
    assert_eq!(
        passed(&recording.replay().run(changed()).await.unwrap()),
        [("a", false), ("b", true)]
    );
    let of_a =
        |text: &str| text.lines().filter(|line| line.contains(r#"id":"a""#)).collect::<String>();
    assert_eq!(
        (of_a(&recording.text()), recording.text().lines().count()),
        (of_a(&before), before.lines().count())
    );
    assert!(
        Verdict::accept(&verdict.changes[..1])
            .unwrap_err()
            .to_string()
            .contains("has changed since it was read")
    );
}

fn counting(result: fn(u32) -> Value) -> Agent {
    let runs = Arc::new(AtomicU32::new(0));
    Agent::new("planner")
        .capability("plan")
        .handle(move |_| std::future::ready(Ok(result(runs.fetch_add(1, SeqCst)))))
}

#[tokio::test]
async fn a_case_passes_if_enough_of_its_runs_do() {
    let recording = Recording::of_one(answering(json!(true))).await;
    for (pass_rate, has_passed) in [(0.8, true), (0.81, false)] {
        let verdict = recording
            .replay()
            .repeat(10, pass_rate)
            .run(counting(|run| json!(run % 5 > 0)))
            .await
            .unwrap();
        assert_eq!(
            (verdict.cases, verdict.results[0].passed_runs, verdict.results[0].passed),
            (1, 8, has_passed)
        );
    }
}

#[tokio::test]
async fn two_runs_propose_the_narrowest_rules_for_what_varies_and_none_for_what_has_changed() {
    let noisy = |total| {
        let runs = Arc::new(AtomicU32::new(total));
        Agent::new("planner").capability("plan").handle(move |task: Delivery| {
            let run = runs.fetch_add(1, SeqCst);
            async move {
                task.request(Message::to("tool", json!({"nonce": run}))).await?;
                let mut order = [1, 2, 3, 4, 5, 6, 7];
                order.rotate_left(run as usize % 7);
                Ok(json!({"at": format!("2030-01-01T00:00:{run:02}Z"), "order": order, "score": 0.5 + f64::from(run) * 1e-5, "is_new": total > 0}))
            }
        })
    };
    let recording = Recording::of_one(noisy(0)).await;
    let proposal = recording.replay().propose(noisy(1)).await.unwrap();
    let rules = &proposal.rules;
    assert_eq!(
        (&rules.shape[..], &rules.unordered[..], rules.ignore.len()),
        (
            &[r#"$.sent[?@.target.name=="tool"].payload.nonce"#.to_owned()][..],
            &["$.result.order".to_owned()][..],
            0
        )
    );
    assert_eq!((rules.tolerance["$.result.score"], rules.pattern.len()), (1e-4, 1));
    assert_eq!(proposal.changed, ["$.result.is_new"]);
    assert_eq!(
        recording.differences(noisy(4), &proposal.to_string()).await,
        ["$.result.is_new false true"]
    );
}

#[tokio::test]
async fn a_paced_resend_keeps_the_gaps_and_does_not_stall_on_a_clock_that_stepped_back() {
    let at = |id, time: &str| json!({"message": {"id": id, "target": {"type": "capability", "name": "work"}, "created_at": time}});
    let times = [
        "2030-01-02T00:00:00Z",
        "2030-01-02T00:00:01Z",
        "2030-01-01T00:00:00Z",
        "2030-01-01T00:00:01Z",
    ];
    let mut lines: Vec<Value> =
        ["a", "b", "c", "d"].into_iter().zip(times).map(|(id, time)| at(id, time)).collect();
    lines.push(line("child", Some("a"), ("tool", "tool"), 0, 0));
    let (recording, directory) = (written(&lines), tempfile::tempdir().unwrap());
    let bus = Bus::open(&directory).await.unwrap();
    for pace in [Pace::Recorded { speed: 50.0, longest_gap: Duration::MAX }, Pace::Full] {
        let resent =
            corpus::resend(Reader::open(&recording.path()).unwrap(), &bus, pace).await.unwrap();
        // A day's stall would be half an hour even at this speed.
        assert!(
            resent.messages == 4 && (matches!(pace, Pace::Full) || resent.seconds >= 0.04),
            "{resent:?}"
        );
    }
    assert_eq!(bus.status().await.unwrap().messages.queued, 8);
}
