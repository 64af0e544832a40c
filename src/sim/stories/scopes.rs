use super::*;
use crate::message::Lifecycle;

#[test]
fn a_parent_scopes_member_cannot_send_into_a_child_scope_until_it_joins_but_the_creator_can() {
    check(
        r#"
        register lead
        register peer
        register stranger
        open_scope as=lead scope_id=task members=["peer"]
        open_scope as=lead scope_id=sub parent_id=task
        open_scope as=stranger scope_id=x parent_id=task -> open_scope forbidden
        crash
        register peer
        register stranger
        register lead
        publish m1 to=agent/lead scope_id=sub by=peer/   -> m1 forbidden
        publish m1 to=scope/sub by=peer/                 -> m1 forbidden
        publish m2 to=agent/lead scope_id=sub by=lead/   -> deliver m2 lead
        join_scope as=stranger scope_id=sub              -> join_scope forbidden
        join_scope as=peer scope_id=sub
        publish m1 to=agent/lead scope_id=sub by=peer/   -> deliver m1 lead
        close_scope as=peer scope_id=sub                 -> close_scope forbidden
    "#,
    );
}

#[test]
fn only_members_receive_and_a_broadcast_reaches_all_but_its_sender() {
    check(
        r#"
        register a
        register b
        register outsider can=work
        open_scope as=a scope_id=s members=["b"]
        publish m1 to=work scope_id=s by=a/
        publish all to=scope/s by=a/                  -> deliver all.task_request b
        show m1 as=outsider                           -> m1 not_found
        join_scope as=a scope_id=s agent_id=outsider  -> deliver m1 outsider
        complete outsider m1 send=m2:agent/nobody
        leave_scope as=outsider scope_id=s
        publish m3 to=work scope_id=s by=a/
        scopes as=outsider                            -> []
    "#,
    );
}

#[test]
fn a_role_resolves_within_the_scope_and_recruits_only_if_it_must() {
    check(
        r#"
        register lead
        register c1 roles=["critic"] slots=1
        register c2 roles=["critic"]
        open_scope as=lead scope_id=s
        publish m1 to=role/critic scope_id=s by=lead/ -> deliver m1 c1
        publish m2 to=role/critic scope_id=s by=lead/
        complete c1 m1                                -> deliver m2 c1
        leave c1                                      -> deliver m2 c2
    "#,
    );
}

#[test]
fn closing_a_scope_cancels_what_is_left_in_it_and_within_it_and_frees_its_state() {
    let mut script = Script::new();
    script.run(
        r#"
        register w can=work
        open_scope scope_id=s members=["w"]
        open_scope scope_id=inner parent_id=s members=["w"]
        publish m1 to=work scope_id=s         -> deliver m1 w
        publish m2 to=nobody by=w/m1
        publish m3 to=nobody scope_id=inner
        publish outside to=nobody
        control action=pause target={"type":"scope","name":"inner"}
        close_scope scope_id=s                -> 2; stop m1 w cancelled
        status                                -> cancelled=3 queued=1
        publish m4 to=work scope_id=inner     -> m4 not_found
        scopes                                -> []
        open_scope scope_id=s
        publish m5 to=work scope_id=s
    "#,
    );
    assert!(!script.status().problems.concat().contains("paused"));
}

#[test]
fn a_wait_that_times_out_reaches_the_scopes_owner() {
    let mut script = Script::new();
    script.run(
        r#"
        register owner
        register w can=work
        open_scope as=owner scope_id=s members=["w"]
        publish m1 to=work scope_id=s by=owner/       -> deliver m1 w
        request step to=nobody by=w/m1 timeout=1m
    "#,
    );
    assert_eq!(script.status().agents[1].lifecycle, Lifecycle::Waiting);
    script.run("advance 1m -> step timeout; deliver step.error owner");
    let error: serde_json::Value = script.delivered["step.error"].payload.parse().unwrap();
    assert_eq!([&error["code"], &error["agent"], &error["waiting_on"]], ["timeout", "w", "step"]);
}

#[test]
fn two_reviewers_that_wait_on_each_other_get_a_deadlock_naming_both_at_once() {
    let mut script = Script::new();
    script.run(
        "
        register ann can=legal slots=1
        register bob can=style slots=1
        publish m1 to=legal            -> deliver m1 ann
        publish m2 to=style            -> deliver m2 bob
        request q1 to=style by=ann/m1
        request q2 to=legal by=bob/m2  -> q2 deadlock
    ",
    );
    assert_eq!(
        script.last_error,
        "deadlock: bob waits on ann waits on bob, and none has a slot free"
    );
    script.run("fail bob m2 -> deliver q1 bob \n complete bob q1 result=1 -> q1 result 1");
}

#[test]
fn waiting_on_oneself_or_on_ones_own_order_key_is_a_deadlock_but_a_wait_that_can_end_is_none() {
    check(
        "
        register one can=a slots=1
        publish m1 to=a                      -> deliver m1 one
        request q1 to=a by=one/m1            -> q1 deadlock
        register many can=b slots=9
        publish m2 to=b order_key=k          -> deliver m2 many
        request q2 to=b order_key=k by=many/m2 -> q2 deadlock
        register busy can=c slots=1
        publish m3 to=c                      -> deliver m3 busy
        request q3 to=absent by=busy/m3
        request q4 to=c by=many/m2
    ",
    );
}

#[test]
fn two_agents_that_answer_each_other_for_ever_are_stopped_at_1000_hops() {
    let mut script = Script::new();
    script.run("register a \n register b \n publish m0 to=agent/a -> deliver m0 a");
    let agent = |hop: usize| ["a", "b"][hop % 2];
    for hop in 1..=1000 {
        script.run(&format!(
            "complete {} m{} send=m{hop}:agent/{} -> deliver m{hop} {2}",
            agent(hop - 1),
            hop - 1,
            agent(hop)
        ));
    }
    script.run("complete a m1000 send=m1001:agent/b \n show m1001 -> dead (too_many_hops) \n status -> dead=1 done=1001");
}

#[test]
fn a_scope_caps_round_trips_and_gives_its_default_answer_even_across_a_restart() {
    check(
        r#"
        register a
        register b
        open_scope as=a scope_id=s members=["b"] max_round_trips=2 default_answer=agreed
        open_scope as=a scope_id=strict members=["b"] max_round_trips=0
        publish m1 to=agent/b scope_id=s by=a/ -> deliver m1 b
        complete b m1 send=r1:agent/a          -> deliver r1 a
        complete a r1 send=m2:agent/b          -> deliver m2 b
        complete b m2 send=r2:agent/a          -> deliver r2 a
        crash
        register b
        register a                             -> deliver r2 a attempt=2
        request m3 to=agent/b by=a/r2          -> m3 result "agreed"
        request m4 to=agent/b scope_id=strict by=a/ -> m4 too_many_round_trips
    "#,
    );
}

#[test]
fn a_stranger_cannot_reopen_a_closed_scope_to_read_what_was_said_in_it() {
    check(
        "
        register a
        register stranger
        open_scope as=a scope_id=s
        publish m1 to=nobody scope_id=s by=a/
        close_scope as=a scope_id=s       -> 1
        open_scope as=stranger scope_id=s -> open_scope conflict
        show m1 as=stranger               -> m1 not_found
        open_scope as=a scope_id=s
    ",
    );
}

#[test]
fn a_retry_does_not_get_around_the_hop_limit() {
    Script::with(|settings| settings.max_hops = 1).run(
        "
        register w can=work
        publish m0 to=work         -> deliver m0 w
        complete w m0 send=m1:work -> deliver m1 w
        request m2 to=work by=w/m1 -> m2 too_many_hops
        fail w m1
        advance 1s                 -> deliver m1 w attempt=2
        request m2 to=work by=w/m1 -> m2 too_many_hops
    ",
    );
}

#[test]
fn a_deadlock_is_found_through_a_list() {
    check(
        r#"
        register w slots=1
        publish m1 to=agent/w                                      -> deliver m1 w
        request q target=[{"type":"agent","name":"w"}] by=w/m1     -> q deadlock
    "#,
    );
}
