use super::*;
use crate::message::{Capability, Lifecycle};

#[test]
fn a_role_or_a_label_narrows_who_may_take_a_message_and_what_waits_blocks_no_other() {
    let mut script = Script::new();
    script.run(
        r#"
        register cpu can=embed roles=["critic"]
        publish m1 target={"type":"capability","name":"embed","labels":{"pool":"gpu"}}
        publish m2 to=embed       -> deliver m2 cpu
        publish m3 to=role/critic -> deliver m3 cpu
    "#,
    );
    assert_eq!(
        script.status().problems,
        ["1 message waits for capability embed with pool=gpu; no agent that is online is eligible"]
    );
    script.run(r#"register gpu can=embed labels={"pool":"gpu"} -> deliver m1 gpu"#);
}

#[test]
fn weights_send_work_to_the_agent_that_is_faster_and_away_from_one_that_fails() {
    let mut script = Script::with(|settings| settings.weighted_routing = true);
    script.run(
        "
        register fast can=work slots=9
        register slow can=work slots=9
        publish m1 to=work -> deliver m1 fast
        publish m2 to=work -> deliver m2 slow
        advance 1s
        complete fast m1
        advance 1500ms
        complete slow m2
        publish m3 to=work -> deliver m3 fast
        publish m4 to=work -> deliver m4 fast
        publish m5 to=work -> deliver m5 slow
        advance 2500ms
        complete slow m5
        fail fast m3 retry=false
        fail fast m4 retry=false
        publish m6 to=work -> deliver m6 slow
    ",
    );
}

#[test]
fn a_conversation_sticks_to_its_agent_until_that_stays_full_and_meanwhile_blocks_no_other() {
    check(
        "
        register a can=work slots=1
        register b can=work slots=3
        publish m1 to=work in=chat -> deliver m1 a
        publish m2 to=work in=chat
        publish other to=work      -> deliver other b
        advance 4s
        complete a m1              -> deliver m2 a
        publish m3 to=work in=chat
        advance 4s
        advance 1s                 -> deliver m3 b
        complete a m2
        publish m4 to=work in=chat -> deliver m4 b
    ",
    );
}

#[test]
fn a_dead_agent_loses_its_work_and_its_conversations_after_three_missed_heartbeats() {
    let mut script = Script::new();
    script.run(
        "
        register a remote can=work
        register b can=work
        publish m1 to=work in=chat -> deliver m1 a
        advance 5s
        heartbeat a
        advance 14s
        publish m2 to=work in=chat -> deliver m2 a
    ",
    );
    assert_eq!(script.status().agents[0].missed_heartbeats, 2);
    script.run(
        "
        advance 1s                 -> deliver m1 b attempt=2; deliver m2 b attempt=2
        register a remote can=work
        publish m3 to=work in=chat -> deliver m3 b
    ",
    );
}

#[test]
fn heartbeats_keep_an_agent_online_but_not_its_hung_handlers_lease() {
    let mut script = Script::new();
    script.run(
        "register w remote can=work \n publish m1 to=work ttl=30s max_retries=0 -> deliver m1 w",
    );
    (0..5).for_each(|_| _ = script.run("advance 5s \n heartbeat w"));
    script.run("advance 5s -> stop m1 w timeout");
    assert_eq!(script.status().agents[0].lifecycle, Lifecycle::Idle);
}

#[test]
fn a_task_that_merely_queues_for_an_hour_loses_no_attempt() {
    check(
        "
        register w can=work slots=1
        publish long to=work ttl=2h                 -> deliver long w
        publish next to=work ttl=30s max_retries=0
        advance 1h
        complete w long                             -> deliver next w
        advance 29s
        complete w next
    ",
    );
}

#[test]
fn a_sync_that_stalls_for_longer_than_three_heartbeats_evicts_no_agent() {
    check(
        "
        register w remote can=work
        publish m1 to=work -> deliver m1 w
        stall 1m
        advance 5s
        heartbeat w
        complete w m1
    ",
    );
}

#[test]
fn each_subscriber_gets_its_own_child_over_one_stored_payload_even_while_away() {
    let (mut script, payload) = (Script::new(), "one-payload");
    script.run(
        r#"
        register a subscriptions=["news.*"]
        register b subscriptions=["news.>","news.tides"]
        register c subscriptions=["sport.*"]
        leave b
        crash
        register a
    "#,
    );
    script.run(&format!(
        r#"
        publish m1 to=topic/news.tides payload={payload} -> deliver m1.task_request a
        show m1                                          -> done {{"copies":2}}
        fail a m1.task_request retry=false
        status                                           -> dead=1 done=1 queued=1
    "#
    ));
    assert_eq!(script.copies_of(payload), 1);
    script.run("advance 6days \n register b -> deliver m1.task_request b \n advance 1m \n complete b m1.task_request");
    let copy = script.child("m1", 1).message;
    assert_eq!(
        (copy.payload.as_str(), copy.target.to_string()),
        ("\"one-payload\"", "topic news.tides".into())
    );
    script.run("unsubscribe as=a pattern=news.* \n publish m2 to=topic/news.x -> deliver m2.task_request b");
}

#[test]
fn a_wide_fan_out_that_a_crash_interrupts_reaches_each_subscriber_once() {
    let mut script = Script::new();
    (0..300).for_each(|n| {
        _ = script.run(&format!("register s{n} subscriptions=[\"t\"] \n leave s{n}"))
    });
    let message = Box::new(
        crate::Message::new(crate::Target::topic("t"), crate::Json::default()).with_id("m1"),
    );
    let _unanswered = script
        .rig
        .submit(&crate::message::Caller::admin().into(), Command::Publish { message, lease: None });
    // The group spans several segments, and the first few land.
    script.rig.disk.plan(20, crate::sim::disk::Mishap::Halt);
    script.rig.turn();
    script.run("crash \n publish m1 to=topic/t -> duplicate done {\"copies\":300} \n status -> done=1 queued=300");
}

#[test]
fn a_subscription_that_is_abandoned_is_dropped_with_its_backlog_and_that_is_reported() {
    let mut script = Script::new();
    script.run(
        r#"
        register admin subscriptions=["$bus.errors"] ttl=1year
        register gone subscriptions=["t"]
        leave gone
        publish m1 to=topic/t
        publish kept target=[{"type":"agent","name":"gone"}]
        advance 8days         -> deliver .event_notify admin
        publish m2 to=topic/t
        show m2               -> done {"copies":0}
    "#,
    );
    let status = script.status();
    assert_eq!(
        (status.messages.queued, &**status.problems.last().unwrap()),
        (2, "agent gone stayed away past retention, so its subscriptions were dropped: t")
    );
}

#[test]
fn a_list_gives_each_target_a_child_and_gathers_their_outcomes() {
    let mut script = Script::new();
    script.run(
        r#"
        register a can=x
        register b
        publish m1 target=[{"type":"capability","name":"x"},{"type":"agent","name":"b"}] payload=7
            -> deliver m1.task_request a; deliver m1.task_request b
        complete a m1.task_request result=1
        restart
        register b -> deliver m1.task_request b
        fail b m1.task_request retry=false
    "#,
    );
    let outcomes: Vec<crate::Outcome> = script.report("m1").result.unwrap().parse().unwrap();
    let seen: Vec<String> = outcomes
        .iter()
        .map(|it| {
            format!(
                "{} {:?} {:?}",
                it.state,
                it.result,
                it.error.as_ref().map(|fault| &fault.message)
            )
        })
        .collect();
    assert_eq!(seen, ["done Some(1) None", "dead None Some(\"oops\")"]);
    assert_eq!(script.letter(&outcomes[1].id).message.payload.as_str(), "7");
}

#[test]
fn a_join_is_held_until_all_have_ended_and_then_gets_their_outcomes() {
    let mut script = Script::new();
    script.run(r#"
        register w can=work,join slots=9
        publish j0 to=join after=nothing -> j0 not_found
        publish root to=work             -> deliver root w
        complete w root send=[{"id":"a","target":{"type":"capability","name":"work"}},{"id":"b","target":{"type":"capability","name":"late"}},{"id":"j","after":["a","b"],"target":{"type":"capability","name":"join"}}]
            -> deliver a w
        complete w a result=1
        advance 30days
        crash
        register w can=late,join         -> deliver b w
        fail w b retry=false             -> deliver j w
    "#);
    let outcomes = serde_json::to_string(&script.delivered["j"].outcomes).unwrap();
    assert_eq!(
        outcomes,
        r#"[{"id":"a","state":"done","result":1},{"id":"b","state":"dead","error":{"code":"failed","message":"oops"}}]"#
    );
}

#[test]
fn the_dictionary_resolves_synonyms_refuses_the_unknown_and_names_stand_ins() {
    let mut script = Script::with(|settings| {
        let search =
            Capability { synonyms: vec!["lookup".into()], stand_ins: vec!["browse".into()] };
        settings.capabilities =
            [("search".into(), search), ("browse".into(), Capability::default())].into();
    });
    script.run(
        "
        register odd can=serch      -> odd invalid
        register s can=lookup slots=1
        register b can=browse
        publish m1 to=lookup        -> deliver m1 s
        publish m1 to=search        -> duplicate delivered
        publish m2 to=search
        leave s                     -> deliver m1 b; deliver m2 b
    ",
    );
    let message = Box::new(crate::Message::to("serch", crate::Json::default()).with_id("m3"));
    let refusal =
        script.rig.call(Command::Publish { message, lease: None }).unwrap_err().to_string();
    assert_eq!(
        refusal,
        "target: the dictionary has no capability `serch`; the nearest is `search`"
    );
}

#[test]
fn any_agent_can_ask_who_offers_what() {
    check(
        r#"
        register a can=x
        register b can=y roles=["x"]
        register c can=z
        leave b
        agents as=c offering=x -> a:idle b:offline
    "#,
    );
}

#[test]
fn a_heartbeat_may_report_a_load_which_changes_nothing() {
    let mut script = Script::new();
    script.run("register w remote \n heartbeat w load=2 state=7 \n heartbeat w");
    let agent = script.status().agents.remove(0);
    assert_eq!((agent.load, agent.state), (0, Some(serde_json::json!(7).into())));
}
