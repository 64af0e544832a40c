//! What each rule lets pass, and what it still catches.

use super::*;

const NONE: [&str; 0] = [];

#[tokio::test]
async fn each_rule_lets_its_kind_of_change_pass_and_no_other() {
    let stories = [
        (
            "unordered = '$.result'",
            json!([1, {"a": 2}, 1]),
            json!([{"a": 2}, 1, 1]),
            json!([{"a": 2}, 1, 3]),
        ),
        (
            "unordered = '$.result'\nignore = '$..at'",
            json!([{"a": 1, "at": 1}, {"a": 2, "at": 1}]),
            json!([{"a": 2, "at": 3}, {"a": 1, "at": 3}]),
            json!([{"a": 2, "at": 3}, {"a": 2, "at": 3}]),
        ),
        (
            "tolerance.'$.result' = 0.01",
            json!({"x": [1.10]}),
            json!({"x": [1.11]}),
            json!({"x": [1.12]}),
        ),
        (
            r"pattern.'$.result.at' = '\d+ ms'",
            json!({"at": "5 ms"}),
            json!({"at": "71 ms"}),
            json!({"at": "71 ms late"}),
        ),
        (
            "shape = '$.result'",
            json!({"a": [{"b": 1}], "c": "x"}),
            json!({"a": [{"b": 2}, {"b": 3}], "c": ""}),
            json!({"a": [{"b": 2}, {"b": "3"}], "c": ""}),
        ),
        ("shape = '$.result'", json!([1]), json!([2, 3]), json!([])),
        (
            "similar.'$.result' = 0.7",
            json!("Your order has been refunded."),
            json!("Your order has now been refunded!"),
            json!("We cannot help with that."),
        ),
        (
            "ignore = '$.result.rows[*].at'",
            json!({"rows": [{"at": 1, "n": 1}]}),
            json!({"rows": [{"at": 2, "n": 1}]}),
            json!({"rows": [{"at": 2, "n": 2}]}),
        ),
        (
            "ignore = '$.result.body.rows[*].at'",
            json!({"body": r#"{"rows": [{"at": 1, "n": 1}]}"#}),
            json!({"body": r#"{"rows":[{"n":1,"at":2}]}"#}),
            json!({"body": r#"{"rows":[{"n":2,"at":2}]}"#}),
        ),
        (
            r"ids = 'tk_\w+'",
            json!(["tk_a", "see tk_a"]),
            json!(["tk_b", "see tk_b"]),
            json!(["tk_b", "see tk_c"]),
        ),
    ];
    for (rules, recorded, alike, unlike) in stories {
        let recording = Recording::of_one(answering(recorded)).await;
        assert_ne!(recording.differences(answering(alike.clone()), "").await, NONE, "{rules}");
        assert_eq!(recording.differences(answering(alike), rules).await, NONE, "{rules}");
        assert_eq!(recording.differences(answering(unlike), rules).await.len(), 1, "{rules}");
    }
}

#[tokio::test]
async fn an_item_inserted_in_a_list_is_one_difference_and_so_is_another_order() {
    let recording = Recording::of_one(answering(json!([1, 2, 3]))).await;
    assert_eq!(
        recording.differences(answering(json!([0, 1, 2, 3])), "").await,
        ["$.result[0] null 0"]
    );
    assert_eq!(
        recording.differences(answering(json!([3, 1, 2])), "").await,
        ["$.result the same items in another order"]
    );
}

/// Makes up two ids, opens a ticket under each, and then closes the one that `closed` picks.
fn ticketer(closed: fn(given: String, first: String, second: String) -> String) -> Agent {
    Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
        let [first, second] = [(); 2].map(|()| uuid::Uuid::now_v7().to_string());
        let echoed =
            task.request(Message::to("echo", json!({"open": first, "for": "Oslo"}))).await?;
        assert_eq!(echoed.parse::<Value>()?["open"], first);
        task.send(Message::to("echo", json!({"open": second, "for": "Rome"}))).await?;
        Ok(json!(format!("closed {}", closed(task.payload()?, first, second))))
    })
}

#[tokio::test]
async fn fresh_ids_pass_if_used_consistently_and_not_if_crossed_or_put_for_one_that_was_given() {
    let task = || vec![Message::to("plan", json!(uuid::Uuid::now_v7().to_string()))];
    let crossed = ["$.result this id was given, or stands for another elsewhere"];
    let recording = Recording::of(ticketer(|_, first, _| first), task()).await;
    assert_eq!(recording.differences(ticketer(|_, first, _| first), "").await, NONE);
    assert_eq!(recording.differences(ticketer(|_, _, second| second), "").await, crossed);

    let recording = Recording::of(ticketer(|given, _, _| given), task()).await;
    assert_eq!(
        recording.differences(ticketer(|_, _, _| uuid::Uuid::now_v7().to_string()), "").await,
        crossed
    );
}

#[tokio::test]
async fn only_and_except_choose_the_calls_that_count_and_a_rule_that_matches_nothing_is_reported() {
    let recording = Recording::of_one(planner(json!([{"key": 1}]), &["a"])).await;
    let quiet = || planner(json!([{"key": 1}]), &[]);
    assert_eq!(recording.differences(quiet(), "only = 'to*'").await, NONE);
    assert_eq!(recording.differences(quiet(), "except = 'notify'").await, NONE);
    assert_eq!(
        recording.differences(quiet(), "only = 'type:task_request'").await,
        ["$.sent[1] recorded, but not sent"]
    );

    let rules = Rules::from_toml(
        "except = ['notfy', 'notify']\nignore = ['$.reslt', '$.sent[*].payload.key']",
    )
    .unwrap();
    let verdict = recording
        .replay()
        .rules(rules)
        .unwrap()
        .run(planner(json!([{"key": 1}]), &["a"]))
        .await
        .unwrap();
    assert_eq!(verdict.unmatched_rules, ["except notfy", "ignore $.reslt"]);
}

#[tokio::test]
async fn a_miss_names_the_nearest_recorded_call_and_a_repeat_says_that_the_answers_are_used_up() {
    let asker = |keys: &'static [u32]| {
        Agent::new("planner").capability("plan").handle(move |task: Delivery| async move {
            for key in keys {
                task.request(Message::to("tool", json!({"key": key, "unit": "m"}))).await?;
            }
            Ok(json!(null))
        })
    };
    let recording = Recording::of_one(asker(&[1])).await;
    assert!(
        recording
            .differences(asker(&[2]), "")
            .await
            .concat()
            .contains("the nearest has 1 at $.sent[0].payload.key, not 2")
    );
    assert!(
        recording
            .differences(asker(&[1, 1]), "")
            .await
            .concat()
            .contains("the 1 recorded answers to this call to capability tool are used up")
    );
}

#[tokio::test]
async fn a_stub_answers_every_call_and_a_read_only_target_is_answered_from_its_own_conversation() {
    let asker = |always: bool| {
        Agent::new("planner").capability("plan").concurrency(1).handle(
            move |task: Delivery| async move {
                if always || task.payload()? {
                    task.request(Message::to("tool", json!("user"))).await?;
                }
                Ok(json!(null))
            },
        )
    };
    let turn =
        |id, asks: bool, chat| Message::to("plan", json!(asks)).with_id(id).in_conversation(chat);
    let recording = Recording::of(
        asker(false),
        vec![turn("first", true, "a"), turn("later", false, "a"), turn("other", false, "b")],
    )
    .await;
    let failed = async |replay: Replay, rules| {
        let verdict =
            replay.rules(Rules::from_toml(rules).unwrap()).unwrap().run(asker(true)).await.unwrap();
        verdict
            .results
            .into_iter()
            .filter(|result| !result.passed)
            .map(|result| result.id)
            .collect::<Vec<_>>()
    };
    assert_eq!(failed(recording.replay(), "").await, ["later", "other"]);
    assert_eq!(failed(recording.replay(), "read_only = 'tool'").await, ["other"]);
    assert_eq!(failed(recording.replay().case("later"), "read_only = 'tool'").await, NONE);
    assert_eq!(failed(recording.replay(), "stub.tool = { name = 'Ann' }").await, NONE);
}

#[tokio::test]
async fn a_judge_decides_results_and_look_ups_and_one_that_breaks_ends_the_replay() {
    let recording = Recording::of_one(planner(json!([{"key": 1, "why": "late"}]), &[])).await;
    let judged = async |why: &str, judge: &str| {
        let replay = recording
            .replay()
            .rules(Rules::from_toml("judged = '$.sent[*].payload.why'").unwrap())
            .unwrap();
        replay.judge(judge).run(planner(json!([{"key": 1, "why": why}]), &[])).await
    };
    let judge =
        r#"grep -q '"expected":"late","actual":"delayed"' || { echo not the same; exit 1; }"#;
    judged("delayed", judge).await.unwrap().assert_passed();
    let objected = judged("broken", judge).await.unwrap().results.remove(0).differences.remove(0);
    assert_eq!(
        (&*objected.path, objected.reason.as_deref()),
        ("$.sent[0].payload.why", Some("not the same"))
    );
    assert!(
        judged("delayed", "exit 3")
            .await
            .unwrap_err()
            .to_string()
            .contains("the judge ended with exit status: 3")
    );
}

#[tokio::test]
async fn an_id_after_an_escape_was_still_given_and_one_in_two_traces_is_no_generated_one() {
    let [first, second] = [(); 2].map(|()| uuid::Uuid::now_v7().to_string());
    let answering = |id: &str| {
        let id = json!(id);
        Agent::new("planner")
            .capability("plan")
            .handle(move |_: Delivery| std::future::ready(Ok(id.clone())))
    };
    let given = vec![Message::to("plan", json!(format!("ids:\n{first}\n{second}")))];
    for tasks in [given, vec![Message::to("plan", json!(1)), Message::to("plan", json!(2))]] {
        let recording = Recording::of(answering(&first), tasks).await;
        assert_eq!(recording.differences(answering(&first), "").await, NONE);
        assert_eq!(recording.differences(answering(&second), "").await.len(), 1);
    }
    let recording = Recording::of_one(answering(&first)).await;
    assert_eq!(recording.differences(answering(&second), "").await, NONE);
    assert_eq!(
        recording
            .differences(answering(&second), &format!("pattern.'$.result' = '{first}'"))
            .await
            .len(),
        1
    );
    let from_the_end = Rules::from_toml("ignore = '$.sent[-1].payload'").unwrap();
    assert!(
        Replay::new("planner")
            .rules(from_the_end)
            .is_err_and(|error| error.to_string().contains("from the end"))
    );
}

#[tokio::test]
async fn an_only_rule_that_matches_nothing_in_the_corpus_is_an_error() {
    let agent = Agent::new("planner").capability("plan").handle(async |task: Delivery| {
        if task.message().id == "asks" {
            task.request(Message::to("tool", json!(1))).await?;
        }
        Ok(json!(null))
    });
    let tasks = ["asks", "quiet"].map(|id| Message::to("plan", json!(null)).with_id(id));
    let recording = Recording::of(agent.clone(), tasks.into()).await;
    let under = |rules| recording.replay().rules(Rules::from_toml(rules).unwrap()).unwrap();
    for misspelt in [under("only = ['tool', 'tol']"), under("only = 'tol'").case("quiet")] {
        let error = misspelt.run(agent.clone()).await.unwrap_err();
        assert!(error.to_string().contains("\"only tol\" matched no call"), "{error}");
    }
    under("only = 'tool'").case("quiet").run(agent).await.unwrap().assert_passed();
}
