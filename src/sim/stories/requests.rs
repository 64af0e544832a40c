use super::*;

#[test]
fn a_request_is_answered_by_its_result_or_as_soon_as_it_is_dead_or_cancelled() {
    check(
        "
        register w can=work
        request m1 to=work    -> deliver m1 w
        request m2 to=work    -> deliver m2 w
        request m3 to=nobody
        complete w m1 result=7 -> m1 result 7
        fail w m2 retry=false -> m2 failed
        cancel m3             -> m3 cancelled; 1
        restart
        outcome m1            -> m1 result 7
        outcome m2            -> m2 failed
        outcome m4            -> m4 not_found
    ",
    );
}

#[test]
fn a_request_that_times_out_leaves_its_message_on_the_bus() {
    check(
        "
        request m1 to=work
        advance 599s
        advance 1s          -> m1 timeout
        register w can=work -> deliver m1 w
    ",
    );
}

#[test]
fn a_handlers_clock_stops_while_it_waits() {
    check(
        "
        register w can=work
        publish m1 to=work ttl=30s             -> deliver m1 w
        advance 20s
        request step to=slow by=w/m1 timeout=5m
        advance 5m                             -> step timeout
        advance 9s
        advance 1s                             -> stop m1 w timeout
    ",
    );
}

#[test]
fn a_later_attempt_gets_finished_steps_back_and_runs_dead_ones_again() {
    check(
        "
        register w can=work
        register t can=tool
        publish m1 to=work           -> deliver m1 w
        request good to=tool by=w/m1 -> deliver good t
        request bad to=tool by=w/m1  -> deliver bad t
        complete t good result=1     -> good result 1
        fail t bad retry=false       -> bad failed
        request bad to=tool by=w/m1  -> bad failed
        crash
        register t can=tool
        register w can=work          -> deliver m1 w attempt=2
        request good to=tool by=w/m1 -> good result 1
        request bad to=tool by=w/m1  -> deliver bad t
    ",
    );
}

#[test]
fn reply_to_gets_every_outcome() {
    check(
        "
        register w can=work
        register boss
        publish m1 to=work reply_to=agent/boss -> deliver m1 w
        fail w m1 retry=false                  -> deliver m1.error boss
        redrive m1                             -> deliver m1 w
        complete w m1                          -> deliver m1.task_response boss
        publish m2 to=nobody reply_to=agent/boss
        cancel m2                              -> 1; deliver m2.error boss
    ",
    );
}

#[test]
fn cancelling_reaches_descendants_through_finished_ones_and_tells_handlers() {
    check(
        "
        register w can=work slots=9
        publish root to=work                  -> deliver root w
        complete w root send=a:work,b:work    -> deliver a w; deliver b w
        publish a1 to=work by=w/a             -> deliver a1 w
        complete w a1 send=a2:work,a3:nobody  -> deliver a2 w
        cancel a                              -> 3; stop a w cancelled; stop a2 w cancelled
        complete w a2                         -> a2 lease_lost
        show b                                -> delivered
        cancel root                           -> 1; stop b w cancelled
        status                                -> cancelled=4 done=2
    ",
    );
}

#[test]
fn cancelling_a_trace_leaves_other_traces_alone() {
    check(
        "
        publish t to=work
        publish m2 to=work trace_id=t deliver_in=1h
        publish m3 to=work trace_id=u
        cancel_trace trace_id=t -> 2
        register w can=work     -> deliver m3 w
        advance 2m
    ",
    );
}

#[test]
fn a_wide_cancellation_goes_on_after_a_crash() {
    let mut script = Script::new();
    for n in 0..400 {
        script.run(&format!("publish m{n} to=work trace_id=t"));
    }
    let _unanswered = script.rig.submit(
        &crate::message::Caller::admin().into(),
        Command::CancelTrace { trace_id: "t".into() },
    );
    script.rig.close().unwrap();
    script.run(
        "
        crash
        register w can=work
        status -> cancelled=400
    ",
    );
}

#[test]
fn handlers_outwait_an_approval_however_far_down_unless_they_named_a_timeout() {
    check(
        "
        register w can=work slots=9 ttl=1year
        publish top to=work                             -> deliver top w
        request middle to=work by=w/top                 -> deliver middle w
        request leaf to=work by=w/middle                -> deliver leaf w
        wait_for w leaf name=ok                         -> leaf parked; stop leaf w parked
        publish hasty to=work                           -> deliver hasty w
        request later to=work after=leaf by=w/hasty timeout=10m
        outcome leaf
        advance 10m                                     -> later timeout; leaf timeout
        cancel later                                    -> 1
        advance 2days
        advance 599s
        signal leaf name=ok                             -> deliver leaf w
        advance 10m
        complete w leaf result=1                        -> leaf result 1
        advance 1s                                      -> middle timeout
    ",
    );
}

#[test]
fn a_handler_outwaits_its_calls_outage_for_the_grace_period() {
    Script::with(|settings| settings.outage_grace = std::time::Duration::from_secs(3600)).run(
        "
        register w can=work
        register t can=tool ttl=1year
        publish m to=work              -> deliver m w
        request call to=tool by=w/m    -> deliver call t
        fail t call unavailable=true retry_after_seconds=3000
        advance 69m                    -> deliver call t
        advance 1m                     -> call timeout
    ",
    );
}

#[test]
fn a_handler_outwaits_the_hold_on_the_agent_that_its_call_is_queued_for() {
    Script::with(|settings| settings.outage_threshold = 1).run(
        "
        register w can=work
        register t can=tool
        publish other to=tool          -> deliver other t
        fail t other unavailable=true retry_after_seconds=3600
        cancel other                   -> 1
        publish m to=work              -> deliver m w
        request call to=tool by=w/m
        advance 1h                     -> deliver call t
        complete t call result=1       -> call result 1
    ",
    );
}
