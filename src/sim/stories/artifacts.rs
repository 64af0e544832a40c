use super::*;

#[test]
fn a_message_pins_an_artifacts_content_for_as_long_as_it_is_kept() {
    let mut script = Script::new();
    script.put_artifact("../report", b"first draft", "");
    script.put_artifact("unused", b"left alone", "");
    script.run(
        r#"
        publish m0 to=work attachments=["store://artifacts/none"] -> m0 not_found
        publish m0 to=work attachments=["/etc/passwd"]            -> m0 invalid
        publish m1 to=work payload={"data_ref":"store://artifacts/../report"}
    "#,
    );
    script.put_artifact("../report", b"second draft", "");
    script.run("read_artifact artifact=store://artifacts/../report -> second draft \n advance 30days \n crash \n register w can=work -> deliver m1 w");
    let pinned = format!(
        "read_artifact as=w artifact={}",
        serde_json::to_string(&script.delivered["m1"].attachments[0]).unwrap()
    );
    script.run(&format!(
        "
        {pinned}                                         -> first draft
        read_artifact artifact=store://artifacts/unused  -> read_artifact not_found
        complete w m1
        advance 6days
        {pinned}                                         -> first draft
        advance 30days
        {pinned}                                         -> read_artifact not_found
        purge
    "
    ));
    assert_eq!(script.copies_of("draft") + script.copies_of("left alone"), 0);
}

#[test]
fn equal_content_is_stored_once_and_outlives_any_one_of_its_names() {
    let mut script = Script::new();
    script.put_artifact("a", b"the same bytes", "");
    script.put_artifact("b", b"the same bytes", "");
    assert_eq!(script.copies_of("the same bytes"), 1);
    script.run(
        r#"
        publish m1 to=work attachments=["store://artifacts/a"]
        forget ids=["m1"]                           -> 1
        purge
        read_artifact artifact=store://artifacts/a  -> read_artifact not_found
        read_artifact artifact=store://artifacts/b  -> the same bytes
        publish m2 to=work attachments=["store://artifacts/b"]
        forget ids=["m2"]                           -> 1
        purge
    "#,
    );
    assert_eq!(script.copies_of("the same bytes"), 0);
}

#[test]
fn a_scopes_artifact_is_for_its_members_and_goes_when_it_closes() {
    let mut script = Script::new();
    script.run("register in \n register out \n open_scope scope_id=s members=[\"in\"]");
    script.put_artifact("notes", b"scratch", "scope_id=s");
    script.run(
        "
        advance 30days
        read_artifact artifact=store://artifacts/notes as=in  -> scratch
        read_artifact artifact=store://artifacts/notes as=out -> read_artifact not_found
        close_scope scope_id=s                                -> 0
        read_artifact artifact=store://artifacts/notes        -> read_artifact not_found
    ",
    );
}

#[test]
fn an_artifact_that_a_finished_step_returned_lasts_as_long_as_that_step() {
    for (stop, resume) in [
        ("wait_for w m name=ok -> m parked; stop m w parked", "signal m name=ok"),
        ("fail w m retry=false", "redrive m"),
    ] {
        let mut script = Script::new();
        script.put_artifact("page", b"fetched once", "");
        script.run(&format!(
            r#"
            register w can=work
            publish m to=work                             -> deliver m w
            step fetch to=fetch by=w/m                    -> run fetch
            complete w fetch result={{"pages":["store://artifacts/page","store://artifacts/none"]}}
            {stop}
            advance 30days
            crash
            advance 30days
            register w can=work
            {resume}                                      -> deliver m w
            read_artifact artifact=store://artifacts/page -> fetched once
            complete w m
            advance 60days
            read_artifact artifact=store://artifacts/page -> read_artifact not_found
        "#
        ));
    }
}

#[test]
fn erasing_spares_the_artifacts_that_are_to_stay_and_clears_what_agents_reported() {
    let mut script = Script::new();
    script.put_artifact("a", b"shared", "");
    script.run(
        r#"
        register w
        heartbeat w state=secret
        publish m to=work attachments=["store://artifacts/a"]
    "#,
    );
    assert!(script.status().agents[0].state.is_some());
    let version = script.report("m").message.attachments.remove(0).version.unwrap();
    script.run(&format!(
        r#"
        forget ids=["m"] keep={version}            -> 1
        purge
        read_artifact artifact=store://artifacts/a -> shared
    "#
    ));
    assert_eq!(script.status().agents[0].state, None);
}
