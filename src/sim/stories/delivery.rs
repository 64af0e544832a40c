use super::*;
use crate::message::State;

#[test]
fn a_message_waits_visibly_until_an_agent_fits() {
    let mut script = Script::new();
    script.run(
        "
        register reader can=read
        publish m1 to=write
        publish m2 to=agent/writer
        status                      -> queued=2
    ",
    );
    assert_eq!(
        script.status().problems,
        [
            "1 message waits for agent writer; there is no such agent",
            "1 message waits for capability write; no agent has it"
        ]
    );
    script.run("register writer can=write -> deliver m1 writer; deliver m2 writer");
}

#[test]
fn work_goes_to_the_least_loaded_and_never_past_an_agents_limit() {
    check(
        "
        register small can=work slots=1
        register large can=work slots=3
        publish m1 to=work -> deliver m1 small
        publish m2 to=work -> deliver m2 large
        publish m3 to=work -> deliver m3 large
        complete small m1
        publish m4 to=work -> deliver m4 small
        publish m5 to=work -> deliver m5 large
        publish m6 to=work
        complete large m2  -> deliver m6 large
    ",
    );
}

#[test]
fn higher_priority_goes_first_across_an_agents_targets_until_waiting_outweighs_it() {
    check(
        "
        publish old to=a priority=0
        advance 10m
        publish low to=a priority=1
        publish mid to=agent/w
        publish high to=b priority=9
        register w can=a,b slots=1 -> deliver old w
        complete w old             -> deliver high w
        complete w high            -> deliver mid w
        complete w mid             -> deliver low w
    ",
    );
}

#[test]
fn each_ack_is_recorded_with_its_time_and_implies_the_earlier_ones() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m1 to=work        -> deliver m1 w
        publish m2 to=work        -> deliver m2 w
        show m1                   -> delivered
        advance 1s
        ack w m1 stage=received
        show m1                   -> received
        advance 2s
        ack w m1 stage=accepted
        ack w m1 stage=received
        show m1                   -> accepted
        advance 3s
        complete w m1
        complete w m2
    ",
    );
    let mut seconds = |id| {
        let attempt = script.report(id).attempts.remove(0);
        assert_eq!(attempt.last_ack, State::Done);
        [attempt.received_at, attempt.accepted_at, attempt.ended_at]
            .map(|time| time.unwrap().as_second() - attempt.delivered_at.as_second())
    };
    assert_eq!(seconds("m1"), [1, 3, 6]);
    assert_eq!(seconds("m2"), [6, 6, 6]);
}

#[test]
fn a_known_id_runs_nothing_and_returns_the_stored_result_even_after_a_restart() {
    check(
        r#"
        register w can=work
        publish m1 to=work payload={"a":1,"b":2}        -> deliver m1 w
        publish m1 to=work payload={"a":1.0,"b":2}      -> duplicate delivered
        complete w m1 result=42
        restart
        register w can=work
        publish m1 to=work payload={"a":1,"b":2}        -> duplicate done 42
        publish m1 to=work payload={"a":1,"b":3}        -> m1 conflict
        publish m1 to=other payload={"a":1,"b":2}       -> m1 conflict
        publish m1 to=work payload={"a":1,"b":2} type=x -> m1 conflict
    "#,
    );
}

#[test]
fn ids_are_found_in_every_generation_of_the_index() {
    let mut script = Script::new();
    script.run("register w can=work");
    for n in 0..300 {
        script
            .run(&format!("publish m{n} to=work -> deliver m{n} w \n complete w m{n} result={n}"));
    }
    script.run("crash");
    for n in 0..300 {
        script.run(&format!("publish m{n} to=work -> duplicate done {n}"));
    }
}

#[test]
fn a_completion_lands_whole_or_not_at_all_and_can_be_repeated() {
    check(
        "
        register w can=work
        publish taken to=elsewhere
        publish m1 to=work                        -> deliver m1 w
        complete w m1 send=f1:next,taken:next     -> m1 conflict
        complete w m1 send=f1:next,f1:other       -> m1 conflict
        status                                    -> in_flight=1 queued=1
        complete w m1 result=1 send=f1:next,f2:next
        complete w m1 result=1 send=f1:next,f2:next
        status                                    -> done=1 queued=3
    ",
    );
}

#[test]
fn a_handlers_messages_inherit_its_trace_and_conversation_and_carry_its_name() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m1 to=work trace_id=t in=chat    -> deliver m1 w
        publish m2 to=next by=w/m1 source=boss   -> m2 forbidden
        complete w m1 send=m2:next
    ",
    );
    let child = script.report("m2").message;
    assert_eq!(
        [child.parent_id, child.trace_id, child.source].map(Option::unwrap),
        ["m1", "t", "w"]
    );
    assert_eq!(child.context_ref.unwrap().conversation_id, "chat");
}

#[test]
fn a_late_completion_loses_to_the_agent_that_now_holds_the_lease() {
    check(
        "
        register a can=work
        publish m1 to=work ttl=30s -> deliver m1 a
        register b can=work
        advance 31s                -> stop m1 a timeout; deliver m1 b attempt=2
        complete a m1 result=1     -> m1 lease_lost
        extend a m1                -> m1 lease_lost
        fail a m1                  -> m1 lease_lost
        complete b m1 result=2
        complete a m1 result=1     -> m1 lease_lost
        show m1                    -> done 2 a:timeout b:done
    ",
    );
}

#[test]
fn a_lease_runs_from_delivery_and_only_its_holder_extends_it() {
    let mut script = Script::new();
    script.run(
        "
        publish m1 to=work
        advance 1h
        register w can=work ttl=30s     -> deliver m1 w
        advance 29s
        extend w m1 progress=halfway
        advance 29s
        extend w m1 seconds=10
        heartbeat w
        advance 9s
        advance 1s                      -> stop m1 w timeout
    ",
    );
    assert_eq!(script.report("m1").attempts[0].progress.as_ref().unwrap().as_str(), "\"halfway\"");
}

#[test]
fn a_stall_of_the_bus_costs_no_lease() {
    check(
        "
        register w can=work
        publish m1 to=work ttl=30s -> deliver m1 w
        stall 5m
        advance 29s
        complete w m1
    ",
    );
}

#[test]
fn a_message_is_not_delivered_early_and_is_dead_if_not_begun_in_time() {
    check(
        "
        register w can=work slots=1
        publish later to=work deliver_in=1m expires_in=2m
        publish never to=nobody expires_in=30s
        advance 59s
        show never   -> dead (expired)
        advance 1s   -> deliver later w
        fail w later
        leave w
        advance 5m
        register w can=work -> deliver later w attempt=2
    ",
    );
}

#[test]
fn a_key_in_backoff_holds_up_its_own_messages_and_no_others() {
    check(
        "
        register w can=work slots=3
        publish a1 to=work order_key=a -> deliver a1 w
        publish a2 to=work order_key=a priority=9
        fail w a1
        publish b1 to=work order_key=b -> deliver b1 w
        complete w b1
        crash
        register w can=work slots=3
        advance 1s                     -> deliver a1 w attempt=2
        complete w a1                  -> deliver a2 w
    ",
    );
}

#[test]
fn one_agent_of_a_name_is_online_at_a_time() {
    check(
        "
        register w can=work
        register w can=work -> w conflict
    ",
    );
}

#[test]
fn an_agent_is_drained_only_once_its_retries_are_over_too() {
    check(
        "
        register w can=work
        publish other to=elsewhere
        publish m1 to=work -> deliver m1 w
        drained w
        fail w m1
        advance 1s         -> deliver m1 w attempt=2
        complete w m1      -> drained
    ",
    );
}
