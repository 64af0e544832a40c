use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::Served;
use crate::sandbox::{Sandbox, task};

fn peak_mebibytes(served: &Served) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", served.process.0.id())).unwrap();
    status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}

fn begin(served: &Served, request: &str, length_header: &str) -> TcpStream {
    let mut stream = TcpStream::connect(served.host()).unwrap();
    write!(
        stream,
        "{request} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {}\r\n{length_header}\r\n\r\n",
        served.admin
    )
    .unwrap();
    stream
}

fn status_of(mut stream: TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[test]
fn a_gibibyte_body_and_deeply_nested_json_are_refused_with_memory_bounded() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    assert_eq!(status_of(begin(&served, "POST /v1/messages", "Content-Length: 1073741824")), "413");
    assert_eq!(
        status_of(begin(&served, "PUT /v1/artifacts/a", "Content-Length: 1073741825")),
        "413"
    );

    let (mut undeclared, chunk) = (
        begin(&served, "POST /v1/messages", "Transfer-Encoding: chunked"),
        format!("100000\r\n{}\r\n", " ".repeat(1 << 20)),
    );
    let sent = (0..1024).take_while(|_| undeclared.write_all(chunk.as_bytes()).is_ok()).count();
    assert!(sent < 100, "{sent} MiB were taken");

    let (deep, authorization) = (
        format!("{}{}", "[".repeat(1_000_000), "]".repeat(1_000_000)),
        format!("Bearer {}", served.admin),
    );
    for (field, status) in [
        ("payload", 413),
        ("meta", 413),
        ("reply_to", 400),
        ("attachments", 400),
        ("access_scope", 400),
    ] {
        let body = format!(r#"{{"target":{{"type":"agent","name":"w"}},"{field}":{deep}}}"#);
        assert_eq!(
            served.fetch(&[("authorization", &authorization)], "POST /v1/messages", body).status(),
            status,
            "{field}"
        );
    }
    served.ok("POST /v1/messages", task("fine", 1));
    println!("peak {} MiB", peak_mebibytes(&served));
    assert!(peak_mebibytes(&served) < 250);
}

#[test]
fn a_client_that_stops_reading_is_let_go_while_others_are_served_and_memory_stays_bounded() {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "idle_timeout = \"2s\"\nmax_session_bytes = 16777216");
    let served = Served::start(&sandbox);
    let (mut greedy, mut nosy) =
        (served.session(&served.admin).unwrap(), served.session(&served.admin).unwrap());
    greedy.call(json!({"op": "register", "agent_id": "greedy", "capabilities": ["work"], "max_concurrency": 1_000_000}));
    served.ok("POST /v1/messages", task(0, "x".repeat(1 << 20)));
    // Two gibibytes of answers, were they all kept.
    nosy.0
        .send(format!("{}\n", json!({"op": "show", "ref": 1, "id": "0"})).repeat(2000).into())
        .unwrap();
    for number in 1..100 {
        served.ok("POST /v1/messages", task(number, "x".repeat(1 << 20)));
    }
    assert!(served.ok("GET /v1/status", Value::Null)["messages"]["in_flight"].as_u64() < Some(10));

    let mut silent = TcpStream::connect(served.host()).unwrap();
    silent.read_to_end(&mut Vec::new()).unwrap();
    assert!(std::iter::from_fn(|| nosy.next("reply")).count() < 100);
    println!("peak {} MiB", peak_mebibytes(&served));
    assert!(peak_mebibytes(&served) < 250);
}

#[test]
fn a_connection_past_the_limit_waits_for_a_place() {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "max_connections = 1");
    let served = Served::start(&sandbox);
    let first = served.session(&served.admin).unwrap();
    let mut second = begin(&served, "GET /v1/status", "Content-Length: 0");
    second.set_read_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
    assert!(second.read(&mut [0]).is_err());
    drop(first);
    second.set_read_timeout(None).unwrap();
    assert_eq!(status_of(second), "200");
}
