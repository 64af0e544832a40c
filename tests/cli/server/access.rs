use serde_json::{Value, json};

use super::Served;
use crate::sandbox::{Ran, Sandbox, task};

/// Each operation in the OpenAPI document that needs a token, with `secret` for every name.
fn routes(served: &Served) -> Vec<String> {
    let document: Value =
        serde_json::from_slice(served.fetch(&[], "GET /openapi.json", "").body()).unwrap();
    let named = regex::Regex::new(r"\{\w+\}").unwrap();
    let operations = document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(path, _)| !["/healthz", "/v1/sign-in"].contains(&path.as_str()))
        .flat_map(|(path, methods)| {
            let path = named.replace_all(&path.replace("{lease}", "1-1"), "secret").into_owned();
            methods
                .as_object()
                .unwrap()
                .keys()
                .map(move |method| format!("{} {path}", method.to_uppercase()))
        });
    // Sorted, so that an artifact is fetched before it is put.
    operations.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn no_token_a_revoked_one_and_a_foreign_page_are_refused_on_every_route() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let (revoked, id) = served.token("default", "w");
    served.ok(&format!("DELETE /v1/tokens/{id}"), Value::Null);
    let (routes, revoked, admin) =
        (routes(&served), format!("Bearer {revoked}"), format!("Bearer {}", served.admin));
    assert!(routes.len() > 35);
    for route in routes {
        let status = |headers: &[(&str, &str)]| served.fetch(headers, &route, "").status().as_u16();
        let foreign = [("authorization", &*admin), ("origin", "https://elsewhere.example")];
        assert_eq!(
            [
                status(&[]),
                status(&[("authorization", "Bearer guess")]),
                status(&[("authorization", &revoked)]),
                status(&foreign)
            ],
            [401, 401, 401, 403],
            "{route}"
        );
    }
    assert_eq!(
        served.call("", &format!("POST /v1/sign-in?code={}", served.admin), Value::Null).0,
        401
    );
    assert!(served.fetch(&[], "GET /healthz", "").status().is_success());
    let stored = crate::upkeep::files(&sandbox.path(".tapebus/log"));
    assert!(stored.values().all(|bytes| memchr::memmem::find(bytes, b"tpb_").is_none()));
}

#[test]
fn another_namespaces_ids_are_out_of_reach_on_every_route_and_frame() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let mut owner = served.session(&served.token("default", "w").0).unwrap();
    owner.call(json!({"op": "register", "agent_id": "w", "capabilities": ["work"]}));
    let mut message = task("secret", "classified");
    message["context_ref"] = json!({"conversation_id": "secret"});
    served.ok(
        "POST /v1/contexts/secret",
        json!({"expected_version": 0, "change": {"state": "classified"}}),
    );
    served.ok("PUT /v1/artifacts/secret", json!("classified"));
    served.ok("PUT /v1/scopes/secret", json!({"members": ["w"]}));
    served.ok("POST /v1/messages", message);
    assert_eq!(owner.next("deliver").unwrap()["lease"], "1-1");
    let state = || {
        let read = |path| served.ok(&format!("GET /v1/{path}"), Value::Null);
        let status = read("status");
        (
            ["messages", "agents", "held"].map(|part| status[part].clone()),
            ["scopes", "contexts/secret", "artifacts/secret", "messages/secret"].map(read),
        )
    };
    let before = state();

    // It has the same name as the agent that holds the lease.
    let (token, _) = served.token("other", "w");
    for route in routes(&served) {
        let (_, answer) = served.call(&token, &route, Value::Null);
        assert!(!answer.to_string().contains("classified"), "{route}: {answer}");
        assert_eq!(
            served.call(&token, &format!("{route}?namespace=default"), Value::Null).0,
            403,
            "{route}"
        );
    }
    let mut session = served.session(&token).unwrap();
    session.call(json!({"op": "register", "agent_id": "w", "capabilities": ["work"]}));
    for op in ["show", "outcome", "cancel", "dead_letter", "redrive", "discard"] {
        assert_eq!(
            session.call(json!({"op": op, "id": "secret"}))["error"]["code"],
            "not_found",
            "{op}"
        );
    }
    for mut frame in [
        json!({"op": "complete"}),
        json!({"op": "context"}),
        json!({"op": "extend"}),
        json!({"op": "fail", "error": ""}),
        json!({"op": "ack", "stage": "accepted"}),
        json!({"op": "request", "message": task("x", 1)}),
    ] {
        frame["lease"] = json!("1-1");
        assert_eq!(session.call(frame)["error"]["code"], "lease_lost");
    }
    assert_eq!(state(), before);
}

#[test]
fn a_false_source_a_false_claim_and_a_non_admins_control_are_refused_on_every_route_and_frame() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let (token, _) = served.token("default", "w");
    let mut session = served.session(&token).unwrap();
    let mut code = |frame: Value| session.call(frame)["error"]["code"].take();
    assert_eq!(code(json!({"op": "register", "agent_id": "boss"})), "forbidden");
    assert_eq!(
        code(json!({"op": "register", "agent_id": "w", "capabilities": ["payroll"]})),
        "forbidden"
    );
    assert_eq!(
        code(json!({"op": "register", "agent_id": "w", "capabilities": ["work"], "admin": true})),
        Value::Null
    );
    served.ok("POST /v1/messages", task("held", 1));

    let to = json!({"type": "agent", "name": "x"});
    for message in
        [json!({"target": to, "source": "boss"}), json!({"target": to, "type": "control_signal"})]
    {
        for route in ["POST /v1/messages", "POST /v1/requests"] {
            assert_eq!(served.call(&token, route, message.clone()).0, 403);
        }
        assert_eq!(
            served.call(&token, "POST /v1/leases/1-1/complete", json!({"send": [message]})).0,
            403
        );
        assert_eq!(
            served.call(&token, "POST /v1/batches", json!([message])).1["refused"]["code"],
            "forbidden"
        );
        assert_eq!(code(json!({"op": "publish", "message": message})), "forbidden");
        assert_eq!(code(json!({"op": "request", "lease": "1-1", "message": message})), "forbidden");
        assert_eq!(code(json!({"op": "complete", "lease": "1-1", "send": [message]})), "forbidden");
    }
    assert_eq!(
        served.call(&token, "POST /v1/control", json!({"action": "pause", "target": to})).0,
        403
    );
    assert_eq!(code(json!({"op": "control", "action": "pause", "target": to})), "forbidden");
    for op in ["status", "list", "tokens", "events", "verify", "purge", "forget"] {
        assert_eq!(code(json!({"op": op})), "forbidden", "{op}");
    }
    assert_eq!(code(json!({"op": "add_token", "hash": "00", "grant": {}})), "forbidden");
    assert_eq!(code(json!({"op": "backup", "destination": sandbox.path("copy")})), "forbidden");
    let status = served.ok("GET /v1/status", Value::Null);
    assert_eq!(
        (&status["refused_controls"], &status["messages"]["queued"]),
        (&json!(9), &json!(0))
    );
}

#[test]
fn revoking_a_token_ends_its_sessions_and_frees_their_work() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    let (token, id) = served.token("default", "w");
    let mut sessions = [served.session(&token).unwrap(), served.session(&token).unwrap()];
    sessions[0].call(json!({"op": "register", "agent_id": "w", "capabilities": ["work"]}));
    served.ok("POST /v1/messages", task("m1", 1));
    sessions[0].next("deliver").unwrap();
    sandbox.lines(&format!("token revoke {id}"));
    for mut session in sessions {
        assert_eq!(session.next("end").unwrap()["error"]["code"], "unauthorized");
        assert!(session.next("deliver").is_none());
    }
    assert!(served.session(&token).is_none());
    assert_eq!(sandbox.counts(), json!({"queued": 1}));
}

#[test]
fn beyond_loopback_needs_tls_which_clients_then_check() {
    let sandbox = Sandbox::new();
    sandbox.run("serve --listen 0.0.0.0:0").refused("it needs TLS");
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    sandbox.write("cert.pem", own.cert.pem());
    sandbox.write("key.pem", own.signing_key.serialize_pem());
    sandbox.write(
        "other.pem",
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap().cert.pem(),
    );
    let served =
        Served::with(&sandbox, "--listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem");
    let status = |trusted: &str| {
        Ran::from(
            sandbox
                .command(&format!("status --bus {}", served.url))
                .env("TAPEBUS_TOKEN", &served.admin)
                .env("SSL_CERT_FILE", trusted),
        )
    };
    assert!(served.url.starts_with("https://"));
    status("cert.pem").succeeded();
    status("other.pem").refused("certificate");
    sandbox.run("status").succeeded();
}
