use super::*;
use crate::message::{Lifecycle, State};

#[test]
fn a_dead_letter_holds_the_attempts_the_agent_the_context_and_the_call_chain() {
    let mut script = Script::new();
    script.run(
        r#"
        write_context conversation_id=c expected_version=0 change={"state":"then"} -> 1
        register planner can=plan
        register w can=work version=v7 max_retries=1 ttl=10s
        publish root to=plan in=c           -> deliver root planner
        complete planner root send=m1:work  -> deliver m1 w
        ack w m1 stage=received
        advance 11s                         -> stop m1 w timeout; deliver m1 w attempt=2
        ack w m1 stage=accepted
        fail w m1 error=broke state={"step":3}
        write_context conversation_id=c expected_version=1 change={"state":"now"} -> 2
        crash
    "#,
    );
    let letter = script.letter("m1");
    let attempts: Vec<_> = letter
        .attempts
        .iter()
        .map(|attempt| (attempt.last_ack, attempt.error.as_deref().unwrap()))
        .collect();
    assert_eq!(
        attempts,
        [(State::Received, "the attempt did not end within its 10s"), (State::Accepted, "broke")]
    );
    let agent = letter.agent_state.unwrap();
    assert_eq!(
        (agent.lifecycle, agent.load, agent.version.as_deref()),
        (Lifecycle::Running, 1, Some("v7"))
    );
    assert_eq!(agent.state.unwrap().as_str(), r#"{"step":3}"#);
    assert_eq!(letter.context.unwrap().state.as_str(), r#""then""#);
    assert_eq!(letter.call_chain.iter().map(|call| &*call.id).collect::<Vec<_>>(), ["root", "m1"]);
}

#[test]
fn a_dead_letter_outlives_its_deadline_and_runs_afresh_when_redriven() {
    check(
        "
        publish m1 to=work expires_in=1m max_retries=1
        advance 30days
        restart
        list select=dead    -> m1
        redrive m1
        redrive m1          -> m1 conflict
        advance 1h
        register w can=work -> deliver m1 w
        fail w m1
        advance 1s          -> deliver m1 w attempt=2
        complete w m1
        status              -> done=1
    ",
    );
}

#[test]
fn a_dead_message_frees_its_order_key_and_is_redriven_to_the_back_of_it() {
    check(
        "
        register w can=work
        publish a1 to=work order_key=a -> deliver a1 w
        publish a2 to=work order_key=a
        publish a3 to=work order_key=a
        fail w a1 retry=false          -> deliver a2 w
        redrive a1
        restart
        register w can=work            -> deliver a2 w
        complete w a2                  -> deliver a3 w
        complete w a3                  -> deliver a1 w
    ",
    );
}

#[test]
fn a_discarded_letter_keeps_its_id() {
    check(
        "
        register w can=work
        publish m1 to=work -> deliver m1 w
        fail w m1 retry=false
        discard m1
        list select=dead
        publish m1 to=work -> duplicate cancelled
    ",
    );
}

#[test]
fn a_redrive_that_would_wedge_its_order_key_is_refused() {
    check(
        "
        register w can=work
        publish a1 to=work order_key=a          -> deliver a1 w
        publish a2 to=later order_key=a after=a1
        fail w a1 retry=false
        redrive a1                              -> a1 conflict
    ",
    );
}
