use super::*;
use crate::message::{Bridge, Target};

/// Every call that names something, as an outsider would try it.
const PROBES: &str = r#"
    show done as=WHO
    outcome done as=WHO
    outcome queued as=WHO
    dead_letter dead as=WHO
    redrive dead as=WHO
    discard dead as=WHO
    cancel queued as=WHO
    cancel_trace trace_id=queued as=WHO
    show step as=WHO
    list as=WHO
    list select=dead as=WHO
    status as=WHO
    forget ids=["done"] as=WHO
    purge as=WHO
    drained WHO
    scopes as=WHO
    join_scope scope_id=s as=WHO
    close_scope scope_id=s as=WHO
    publish p1 to=x after=done by=WHO/
    publish p2 to=x scope_id=s by=WHO/
    publish p3 to=x attachments=["store://artifacts/file"] by=WHO/
    publish p4 to=x payload={"data_ref":"store://artifacts/file"} by=WHO/
    read_artifact artifact=store://artifacts/file as=WHO
    delete_artifact name=file as=WHO
    extend lease="6-1" as=WHO
    context lease="6-1" as=WHO
    complete lease="6-1" as=WHO
    complete lease="1-1" as=WHO
    fail lease="6-1" error=x as=WHO
    publish p5 to=agent/WHO parent_id=done by=WHO/
"#;

/// A bus with secrets for holders of the role `hr`, or the same bus without them.
fn bus(has_secrets: bool) -> Script {
    let mut script = Script::new();
    script.run(
        r#"
        register insider can=work roles=["hr"]
        register outsider can=work subscriptions=[">"]
        register other:insider can=work roles=["hr"] subscriptions=[">"]
    "#,
    );
    if has_secrets {
        script.put_artifact("file", b"secret", "access_scope=hr");
        script.run(
            r#"
            publish done to=work access_scope=hr trace_id=secret in=c -> deliver done insider
            publish step to=nobody by=insider/done
            complete insider done result=secret context={"state":"secret"}
            publish dead to=work access_scope=hr                      -> deliver dead insider
            fail insider dead retry=false
            publish queued to=work access_scope=hr deliver_in=1h
            publish news to=topic/t access_scope=hr
            publish running to=work access_scope=hr in=c              -> deliver running insider
            open_scope scope_id=s as=insider
        "#,
        );
    }
    script
}

#[test]
fn an_agent_of_another_namespace_or_without_the_access_scope_learns_nothing_through_any_call() {
    for who in ["outsider", "other:insider"] {
        let [with, without] = [true, false].map(|has_secrets| {
            let mut script = bus(has_secrets);
            let probes = PROBES
                .replace("agent/WHO", &format!("agent/{}", who.rsplit(':').next().unwrap()))
                .replace("WHO", who);
            let heard: Vec<_> = probes
                .trim()
                .lines()
                .map(|probe| (script.say(probe), script.last_error.clone()))
                .collect();
            (heard, script.delivered["p5"].trace_id.clone())
        });
        assert_eq!(with, without, "{who}");
    }
    assert_eq!(bus(true).report("running").attempts[0].lease.to_string(), "6-1");
}

#[test]
fn an_outsider_that_reuses_a_name_is_told_only_that_it_is_taken() {
    let mut script = bus(true);
    script.run("publish done to=work by=outsider/ -> done conflict");
    assert_eq!(script.last_error, "id: \"done\" is already used");
    script.run(r#"
        request done to=work by=outsider/                                                -> done conflict
        read_context conversation_id=c as=outsider                                       -> read_context forbidden
        write_context conversation_id=c expected_version=0 change={"state":1} as=outsider -> write_context forbidden
        restrict_context conversation_id=c access_scope=[] as=outsider                   -> restrict_context forbidden
        publish p to=x in=c by=outsider/                                                 -> p forbidden
        put_artifact artifact={"name":"file"} parts=[] as=outsider                       -> put_artifact conflict
        # Another namespace has names of its own.
        read_context conversation_id=c as=other:insider                                  -> v0 {}
        publish done to=work by=other:insider/                                           -> deliver done other:insider
        show done as=insider                                                             -> done "secret" insider:done
        status                                                                           -> dead=1 done=2 in_flight=1 queued=2
    "#);
}

#[test]
fn a_sender_reads_its_own_restricted_message_and_gets_the_reply() {
    check(
        r#"
        register clerk
        register hr can=payroll
        publish m1 to=payroll access_scope=payroll reply_to=agent/clerk by=clerk/ -> deliver m1 hr
        complete hr m1 result=1                                                   -> deliver m1.task_response clerk
        show m1 as=clerk                                                          -> done 1 hr:done
    "#,
    );
}

#[test]
fn a_bridge_lets_one_namespace_reach_one_target_in_another_and_nothing_else_cross() {
    let bridge =
        Bridge { from: "default".into(), to: "tools".into(), target: Target::capability("search") };
    let mut script = Script::with(|settings| settings.bridges = vec![bridge]);
    script.run(r#"
        register a
        register tools:s can=search,delete
        request m0 target={"type":"capability","name":"delete","namespace":"tools"} by=a/       -> m0 forbidden
        request m0 target={"type":"capability","name":"search","namespace":"tools"} in=c by=a/  -> m0 forbidden
        publish m0 target={"type":"agent","name":"a","namespace":"default"} by=tools:s/         -> m0 forbidden
        publish m1 target={"type":"capability","name":"search","namespace":"tools"} by=a/       -> deliver m1 tools:s
        crash
        register a
        register tools:s can=search                  -> deliver m1 tools:s attempt=2
        outcome m1 as=a
        complete tools:s m1 result=1 send=log:absent -> m1 result 1
        show log                                     -> log not_found
        show m1 as=tools:s                           -> m1 not_found
        status                                       -> done=1
    "#);
    assert_eq!(script.delivered["m1"].source.as_deref(), Some("default/a"));
}

#[test]
fn a_join_does_not_show_others_the_restricted_outcomes_that_it_holds() {
    bus(true).run(
        "
        publish join to=nobody after=done by=insider/
        show join as=outsider -> join not_found
        show join as=insider  -> queued
    ",
    );
}
