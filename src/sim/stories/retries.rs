use super::*;

#[test]
fn a_message_that_always_fails_gets_four_spaced_attempts_across_restarts() {
    check(
        "
        register w can=work
        publish m1 to=work  -> deliver m1 w
        fail w m1
        crash
        register w can=work
        advance 799ms
        advance 201ms       -> deliver m1 w attempt=2
        fail w m1
        restart
        register w can=work
        advance 1599ms
        advance 401ms       -> deliver m1 w attempt=3
        fail w m1
        crash
        register w can=work
        advance 3199ms
        advance 801ms       -> deliver m1 w attempt=4
        fail w m1
        crash
        register w can=work
        advance 1h
        show m1             -> dead (failed) w:failed w:failed w:failed w:failed
        list select=dead    -> m1
    ",
    );
}

#[test]
fn backoff_stops_doubling_at_a_minute_and_varies() {
    let mut script = Script::new();
    script.run("register w can=work max_retries=20 \n publish m1 to=work -> deliver m1 w");
    let mut waits = Vec::new();
    for attempt in 2..12 {
        script.run("fail w m1");
        let report = script.report("m1");
        waits.push(
            report
                .retry_at
                .unwrap()
                .duration_since(report.attempts.last().unwrap().ended_at.unwrap())
                .as_millis(),
        );
        script.run(&format!("advance 60s -> deliver m1 w attempt={attempt}"));
    }
    assert!(waits[6..].iter().all(|wait| (48_000..=60_000).contains(wait)), "{waits:?}");
    assert_ne!(waits[7], waits[8]);
}

#[test]
fn messages_in_backoff_hold_no_slot() {
    check(
        "
        register w can=work slots=2
        publish m1 to=work -> deliver m1 w
        publish m2 to=work -> deliver m2 w
        fail w m1
        fail w m2
        publish m3 to=work -> deliver m3 w
        status             -> in_flight=1 retrying=2
    ",
    );
}

#[test]
fn a_retry_prefers_another_agent_even_a_busier_one() {
    check(
        "
        register a can=work
        register b can=work
        publish m1 to=work -> deliver m1 a
        publish m2 to=work -> deliver m2 b
        fail a m1
        advance 1s         -> deliver m1 b attempt=2
    ",
    );
}

#[test]
fn a_failure_that_is_not_retryable_is_dead_at_once() {
    check(
        "
        register w can=work
        publish m1 to=work -> deliver m1 w
        fail w m1 retry=false
        fail w m1 retry=false
        show m1            -> dead (failed) w:failed
    ",
    );
}

#[test]
fn the_messages_own_limits_override_its_agents() {
    check(
        "
        register w can=work max_retries=5 ttl=1h
        publish m1 to=work max_retries=0 ttl=5s -> deliver m1 w
        advance 5s                              -> stop m1 w timeout
        show m1                                 -> dead (timeout) w:timeout
    ",
    );
}
