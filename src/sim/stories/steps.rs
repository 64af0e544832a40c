use super::*;

#[test]
fn a_step_that_succeeded_is_kept_and_one_that_failed_or_was_cut_off_runs_again() {
    check(
        "
        register w can=work slots=1
        publish m to=work         -> deliver m w
        step good to=x by=w/m     -> run good
        step bad to=y by=w/m      -> run bad
        step cut to=z by=w/m      -> run cut
        complete w good result=1
        fail w bad
        status                    -> done=1 in_flight=1
        list select=dead
        redrive bad               -> bad conflict
        crash
        register w can=work       -> deliver m w attempt=2
        complete w cut            -> cut lease_lost
        step cut to=z by=w/m      -> run cut
        step bad to=y by=w/m      -> run bad
        step good to=x by=w/m     -> good result 1
        fail w bad
        complete w m
        show bad                  -> cancelled (failed) w:failed w:failed
        show cut                  -> cancelled (cut_off) w:cancelled w:cancelled
        status                    -> cancelled=2 done=2
    ",
    );
}

#[test]
fn a_remote_agent_keeps_its_running_step_across_a_restart_of_the_bus() {
    check(
        "
        register w remote can=work
        publish m to=work                 -> deliver m w
        step s to=x by=w/m                -> run s
        crash
        register w remote can=work keep=m
        step s to=x by=w/m                -> run s
        complete w s result=1
        complete w s result=1
        show s                            -> done 1 w:done
    ",
    );
}

#[test]
fn a_step_runs_on_its_handlers_clock_which_its_requests_stop() {
    check(
        "
        register w can=work
        publish m to=work ttl=30s            -> deliver m w
        step s to=x by=w/m                   -> run s
        request r to=slow by=w/s timeout=1m
        advance 1m                           -> r timeout
        advance 30s                          -> stop m w timeout
        complete w s                         -> s lease_lost
    ",
    );
}

#[test]
fn nobody_can_forge_a_step_or_route_one() {
    check(
        "
        register w can=work
        publish s to=x
        publish m to=work                   -> deliver m w
        step s to=x by=w/m                  -> s conflict
        step t to=agent/w by=w/m            -> t invalid
        step u to=work by=w/m               -> run u
        complete w u send=v:work            -> u invalid
    ",
    );
}

#[test]
fn a_step_is_hidden_from_other_agents_but_serves_the_one_that_retries_its_parent() {
    check(
        "
        register w can=work
        publish m to=work      -> deliver m w
        register v can=work
        step s to=x by=w/m     -> run s
        complete w s result=1
        show s as=v            -> s not_found
        leave w                -> deliver m v
        step s to=x by=v/m     -> s result 1
    ",
    );
}

const REFUNDED_ONCE: &str = "
    register w can=work
    publish m to=work                                   -> deliver m w
    step a to=refund type=tool_call payload=1 by=w/m    -> run a
    complete w a result=1
    crash
    register w can=work                                 -> deliver m w attempt=2
";

#[test]
fn a_retry_that_rewords_a_finished_call_is_dead_before_it_runs_even_once_redriven() {
    Script::new().run(REFUNDED_ONCE).run(
        "
        step b to=refund type=tool_call payload=2 by=w/m
        advance 5s    -> b diverged; stop m w diverged
        show m        -> dead (diverged) w:crashed w:failed
        show b        -> b not_found
        redrive m     -> deliver m w
        request c to=refund type=tool_call payload=3 by=w/m
        advance 5s    -> c diverged; stop m w diverged
    ",
    );
}

#[test]
fn a_new_call_that_overtakes_the_repeat_of_an_old_one_only_waits_for_it() {
    Script::new().run(REFUNDED_ONCE).run(
        "
        step b to=refund type=tool_call payload=2 by=w/m
        step o to=other type=tool_call payload=2 by=w/m  -> run o
        step r to=refund type=tool_call payload=3 read_only=true by=w/m -> run r
        advance 4s
        step a to=refund type=tool_call payload=1 by=w/m -> run b; a result 1
        advance 1m
    ",
    );
}

#[test]
fn a_call_that_may_have_happened_is_guarded_even_within_a_reworded_step_and_a_refused_one_is_not() {
    let first = |ending: &str| {
        let mut script = Script::new();
        script.run(&format!(
            "
            register w can=work
            publish m to=work                                -> deliver m w
            step outer to=x payload=1 by=w/m                 -> run outer
            step a to=refund type=tool_call by=w/outer       -> run a
            {ending}
            crash
            register w can=work                              -> deliver m w attempt=2
            step reworded to=x payload=2 by=w/m              -> run reworded
        "
        ));
        [script.say("step b to=refund type=tool_call by=w/reworded"), script.say("advance 5s")]
            .concat()
    };
    assert_eq!(first("complete w a"), ["b diverged", "stop m w diverged"]);
    assert_eq!(first("abandon w a"), ["b diverged", "stop m w diverged"]);
    assert_eq!(first("fail w a"), ["b diverged", "stop m w diverged"]);
    assert_eq!(first("fail w a retry=false"), ["run b"]);
}

#[test]
fn a_dead_tool_call_that_the_handler_made_good_itself_is_not_run_again() {
    check(
        "
        register w can=work
        register t can=refund
        publish m to=work                           -> deliver m w
        request a to=refund type=tool_call by=w/m   -> deliver a t
        fail t a retry=false                        -> a failed
        request b to=refund type=tool_call by=w/m   -> deliver b t
        complete t b result=1                       -> b result 1
        crash
        register t can=refund
        register w can=work                         -> deliver m w attempt=2
        request a to=refund type=tool_call by=w/m   -> a failed
        request b to=refund type=tool_call by=w/m   -> b result 1
    ",
    );
}

#[test]
fn a_failed_call_that_was_made_good_in_other_words_is_not_run_again() {
    check(
        "
        register w can=work
        publish m to=work                                -> deliver m w
        step a to=refund type=tool_call payload=1 by=w/m -> run a
        fail w a
        step b to=refund type=tool_call payload=2 by=w/m -> run b
        complete w b result=1
        crash
        register w can=work                              -> deliver m w attempt=2
        step a to=refund type=tool_call payload=1 by=w/m -> a failed
    ",
    );
}

#[test]
fn a_step_that_runs_again_within_one_attempt_is_guarded_too_but_not_while_another_step_is_busy() {
    check(
        "
        register w can=work
        publish m to=work                                -> deliver m w
        step s to=x by=w/m                               -> run s
        step a to=refund type=tool_call payload=1 by=w/s -> run a
        complete w a
        fail w s
        step s to=x by=w/m                               -> run s
        step slow to=y by=w/m                            -> run slow
        step b to=refund type=tool_call payload=2 by=w/s
        advance 1m
        complete w slow
        advance 5s                                       -> b diverged; stop m w diverged
    ",
    );
}

#[test]
fn an_outage_of_a_hundred_deliveries_does_not_make_the_bus_forget_an_effect() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m to=work                                -> deliver m w
        step a to=refund type=tool_call payload=1 by=w/m -> run a
        complete w a
    ",
    );
    for _ in 0..120 {
        script.run("leave w \n register w can=work -> deliver m w");
    }
    script.run("step b to=refund type=tool_call payload=2 by=w/m \n advance 5s -> b diverged; stop m w diverged");
}

#[test]
fn streamed_text_reaches_watchers_and_is_never_stored() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m to=work            -> deliver m w
        watch m
        stream w m text=spring       -> spring
        stream w m text=tide
        complete w m
        watch m                      -> springtide (ended)
        advance 30s
        watch m                      -> (ended)
    ",
    );
    assert_eq!(script.copies_of("spring"), 0);
}

#[test]
fn a_scopes_messages_are_listed_for_its_members_alone_from_memory_and_from_the_index() {
    check(
        r#"
        register w can=work slots=1
        register outsider
        open_scope scope_id=s members=["w"]
        publish a to=work scope_id=s         -> deliver a w
        publish other to=nobody
        complete w a
        restart
        register w can=work
        register outsider
        publish b to=work scope_id=s         -> deliver b w
        publish c to=nobody scope_id=s access_scope=hr
        scope_messages scope_id=s as=w        -> a b
        scope_messages scope_id=s as=outsider -> scope_messages forbidden
        forget ids=["a"]                      -> 1
        restart
        scope_messages scope_id=s             -> b c
    "#,
    );
}
