use super::*;

#[test]
fn a_parked_message_holds_no_slot_lease_or_attempt_and_resumes_after_a_crash() {
    check(
        "
        register w can=work slots=1
        publish m to=work max_retries=0   -> deliver m w
        publish n to=work
        wait_for w m name=ok              -> m parked; stop m w parked; deliver n w
        complete w n
        advance 2days
        crash
        register w can=work
        status                            -> done=1 parked=1
        signal m name=ok payload=7        -> deliver m w
        wait_for w m name=ok              -> m result 7
        complete w m
        signal m name=ok payload=7
        signal m name=ok payload=8        -> m conflict
        signal m name=late                -> m conflict
    ",
    );
}

#[test]
fn a_signal_that_comes_early_is_kept_for_its_own_message_alone() {
    check(
        "
        publish m to=work
        publish n to=work
        signal m name=ok payload=1
        restart after 30days
        advance 1h
        register w can=work    -> deliver m w; deliver n w
        wait_for w m name=ok   -> m result 1
        wait_for w n name=ok   -> n parked; stop n w parked
        signal n name=other
    ",
    );
}

#[test]
fn a_wait_times_out_across_a_restart_and_a_late_signal_is_refused() {
    check(
        "
        register w can=work
        publish m to=work                  -> deliver m w
        wait_for w m name=ok timeout=1h    -> m parked; stop m w parked
        restart after 30m
        register w can=work
        advance 30m                        -> deliver m w
        signal m name=ok                   -> m conflict
        wait_for w m name=ok timeout=1h    -> m timeout
    ",
    );
}

#[test]
fn parking_waits_for_other_steps_but_not_for_the_one_that_it_is_within() {
    check(
        "
        register w can=work
        publish m to=work          -> deliver m w
        step asks to=x by=w/m      -> run asks
        step model to=y by=w/m     -> run model
        wait_for w asks name=ok
        complete w model result=1  -> asks parked; stop m w parked
        signal m name=ok           -> deliver m w
        step model to=y by=w/m     -> model result 1
        step asks to=x by=w/m      -> run asks
        wait_for w asks name=ok    -> asks result null
    ",
    );
}

#[test]
fn two_steps_that_both_wait_do_not_wait_for_each_other() {
    check(
        "
        register w can=work
        publish m to=work     -> deliver m w
        step a to=x by=w/m    -> run a
        step b to=y by=w/m    -> run b
        wait_for w a name=one
        wait_for w b name=two -> a lease_lost; b parked; stop m w parked
    ",
    );
}

#[test]
fn a_handler_cannot_approve_itself_and_cancelling_ends_the_wait() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m to=work        -> deliver m w
        signal m name=ok as=w    -> m forbidden
        wait_for w m name=ok     -> m parked; stop m w parked
    ",
    );
    assert_eq!(script.report("m").waiting_for, ["ok"]);
    script.run("cancel m -> 1 \n status -> cancelled=2");
}
