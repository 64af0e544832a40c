use super::*;
use crate::message::Lifecycle;

#[test]
fn a_pause_survives_a_restart_and_a_step_lets_exactly_one_through() {
    for subject in ["agent/w", "work", "scope/outer"] {
        check(&format!(
            r#"
            register w can=work
            open_scope scope_id=outer
            open_scope scope_id=inner parent_id=outer members=["w"]
            control action=pause to={subject}
            publish m1 to=work scope_id=inner
            publish m2 to=work scope_id=inner
            publish m3 to=work scope_id=inner
            crash
            register w can=work
            control action=step to={subject}   -> deliver m1 w
            complete w m1
            control action=resume to={subject} -> deliver m2 w; deliver m3 w
        "#
        ));
    }
}

#[test]
fn a_drain_lets_running_handlers_and_their_calls_finish_and_ends_with_the_upgrade() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work version=v1
        publish m1 to=work               -> deliver m1 w
        control action=drain to=agent/w
        publish m2 to=work
        request step to=work by=w/m1     -> deliver step w
        complete w step                  -> step result null
    ",
    );
    assert_eq!((script.status().agents[0].lifecycle, script.unanswered()), (Lifecycle::Paused, 1));
    script.run("complete w m1");
    assert_eq!(script.unanswered(), 0);
    script.run("leave w \n register w can=work version=v2 -> deliver m2 w");
}

#[test]
fn a_terminated_agent_stays_out_and_its_work_goes_to_others_unharmed() {
    check(
        "
        register bad can=work
        publish m1 to=work                  -> deliver m1 bad
        register good can=work
        control action=terminate to=agent/bad -> deliver m1 good
        complete bad m1                     -> m1 lease_lost
        restart
        register bad can=work               -> bad forbidden
        agents                              -> bad:terminated good:offline
        control action=resume to=agent/bad
        register bad can=work               -> deliver m1 bad
    ",
    );
}

#[test]
fn terminating_a_capability_cancels_its_work_and_refuses_more() {
    check(
        "
        register w can=work slots=1
        publish m1 to=work                -> deliver m1 w
        publish m2 to=work
        publish other to=else
        control action=terminate to=work  -> 2; stop m1 w cancelled
        publish m3 to=work                -> m3 forbidden
        status                            -> cancelled=2 queued=1
    ",
    );
}

#[test]
fn control_from_anyone_but_an_admin_is_refused_and_counted() {
    let mut script = Script::new();
    script.run(
        r#"
        register w
        register admin
        control as=w action=pause to=agent/admin           -> control forbidden
        publish m1 to=agent/admin type=control_signal by=w/ -> m1 forbidden
        subscribe as=w pattern=$bus.dead                   -> subscribe forbidden
        publish m2 to=topic/$bus.dead by=w/                -> m2 invalid
        control as=admin action=pause to=agent/w
    "#,
    );
    assert_eq!(script.status().refused_controls, 2);
}

#[test]
fn an_admin_agent_hears_of_control_errors_and_dead_letters_but_not_of_its_own_troubles_with_them() {
    let mut script = Script::new();
    script.run(
        r#"
        register admin subscriptions=["$bus.>"] slots=9
        register w can=work subscriptions=[">"]
        control action=pause to=other -> deliver .event_notify admin
    "#,
    );
    script.run("publish m1 to=work -> deliver m1 w");
    assert_eq!(script.say("fail w m1 retry=false").len(), 2);
    let notice = &script.delivered[".event_notify"];
    let what: serde_json::Value = notice.payload.parse().unwrap();
    assert_eq!(
        (notice.target.name.as_str(), &what["id"], &what["error"]["message"]),
        ("$bus.dead", &"m1".into(), &"oops".into())
    );
    script.run("fail admin .event_notify retry=false");
}

#[test]
fn a_draining_agent_gets_no_other_agents_calls_and_a_draining_scope_lets_a_handlers_list_through() {
    check(
        r#"
        register old can=tool
        register new can=tool slots=1
        register w can=work
        open_scope scope_id=s members=["w","old","new"]
        publish m1 to=work scope_id=s    -> deliver m1 w
        control action=drain to=agent/old
        request q1 to=tool by=w/m1       -> deliver q1 new
        request q2 to=tool by=w/m1
        control action=drain to=scope/s
        complete new q1                  -> q1 result null; deliver q2 new
        complete new q2                  -> q2 result null
        request q3 target=[{"type":"agent","name":"new"}] by=w/m1 -> deliver q3.task_request new
    "#,
    );
}

#[test]
fn pausing_a_message_that_must_run_alone_does_not_idle_its_whole_process() {
    check(
        "
        register a can=x max_retries=0
        register b can=y max_retries=9
        publish m1 to=x           -> deliver m1 a
        publish m2 to=y           -> deliver m2 b
        crash
        register b can=y          -> deliver m2 b attempt=2
        register a can=x
        publish m3 to=y
        control action=pause to=x -> deliver m3 b
    ",
    );
}

#[test]
fn a_drain_outlasts_a_reconnection_and_ends_with_a_new_process() {
    check(
        "
        register w remote can=work
        control action=drain to=agent/w
        publish m to=work
        restart
        register w remote can=work resumed=true
        advance 1m
        register w remote can=work resumed=true
        leave w
        register w remote can=work -> deliver m w
    ",
    );
}
