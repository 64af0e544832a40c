//! Real servers on loopback.

mod access;
mod directory;
mod http;
mod limits;
mod restarts;

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, WebSocket};

use crate::sandbox::Sandbox;

/// A process that is killed when the test is over, however that ends.
pub struct Running(pub Child);

impl Running {
    pub fn terminate(&self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Served {
    pub process: Running,
    pub url: String,
    pub admin: String,
}

impl Served {
    pub fn start(sandbox: &Sandbox) -> Self {
        Self::with(sandbox, "--listen 127.0.0.1:0")
    }

    pub fn with(sandbox: &Sandbox, options: &str) -> Self {
        let mut process = Running(
            sandbox.command(&format!("serve {options}")).stdout(Stdio::piped()).spawn().unwrap(),
        );
        let listening = BufReader::new(process.0.stdout.take().unwrap()).lines().next();
        assert!(listening.unwrap().unwrap().starts_with("listening on"));
        let file: Value = serde_json::from_str(&sandbox.read(".tapebus/server.json")).unwrap();
        Self {
            process,
            url: file["url"].as_str().unwrap().into(),
            admin: file["token"].as_str().unwrap().into(),
        }
    }

    pub fn host(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    /// `request` is a method and a path.
    pub fn fetch(
        &self,
        headers: &[(&str, &str)],
        request: &str,
        body: impl AsRef<[u8]>,
    ) -> ureq::http::Response<Vec<u8>> {
        let (method, path) = request.split_once(' ').unwrap();
        let request =
            ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .build()
            .new_agent();
        agent
            .run(request.body(body.as_ref()).unwrap())
            .unwrap()
            .map(|mut body| body.read_to_vec().unwrap())
    }

    pub fn call(&self, token: &str, request: &str, body: Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let response = self.fetch(&[("authorization", &format!("Bearer {token}"))], request, body);
        (response.status().as_u16(), serde_json::from_slice(response.body()).unwrap())
    }

    #[track_caller]
    pub fn ok(&self, request: &str, body: Value) -> Value {
        let (status, answer) = self.call(&self.admin, request, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The secret and id of a token for an agent that may claim `work`.
    pub fn token(&self, namespace: &str, agent: &str) -> (String, String) {
        let token = self.ok(
            &format!("POST /v1/tokens?namespace={namespace}"),
            json!({"agent_id": agent, "capabilities": ["work"]}),
        );
        (token["token"].as_str().unwrap().into(), token["id"].as_str().unwrap().into())
    }

    pub fn session(&self, token: &str) -> Option<Socket> {
        let mut request = format!("ws://{}/v1/session", self.host()).into_client_request().unwrap();
        request.headers_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let stream = TcpStream::connect(self.host()).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        tungstenite::client(request, stream).ok().map(|(socket, _)| Socket(socket, Vec::new()))
    }
}

/// A session as a client in any language would hold it.
pub struct Socket(WebSocket<TcpStream>, Vec<Value>);

impl Socket {
    pub fn send(&mut self, frame: Value) {
        self.0.send(frame.to_string().into()).unwrap();
    }

    /// The next frame with this `op`, unless the connection ends first.
    pub fn next(&mut self, op: &str) -> Option<Value> {
        loop {
            if let Some(place) = self.1.iter().position(|frame| frame["op"] == op) {
                return Some(self.1.remove(place));
            }
            if let tungstenite::Message::Text(text) = self.0.read().ok()? {
                self.1.extend(
                    text.split('\n').map(|line| serde_json::from_str::<Value>(line).unwrap()),
                );
            }
        }
    }

    pub fn call(&mut self, mut frame: Value) -> Value {
        frame["ref"] = json!("r");
        self.send(frame);
        self.next("reply").unwrap()
    }
}
