use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A scratch working directory, whose bus is the default one.
pub struct Sandbox(TempDir);

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Splits at spaces. A word that ends in `.py` stands for that test agent.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tapebus"));
        for word in line.split_whitespace() {
            match word.ends_with(".py") {
                true => command.args([
                    "python3",
                    "-B",
                    &format!("{}/tests/agents/{word}", env!("CARGO_MANIFEST_DIR")),
                ]),
                false => command.arg(word),
            };
        }
        command
            .current_dir(&self.0)
            .env_remove("TAPEBUS_BUS")
            .env_remove("TAPEBUS_TOKEN")
            .env_remove("TAPEBUS_NAMESPACE")
            .stdin(Stdio::null());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::from(&mut self.command(line))
    }

    /// Runs a command that must succeed, and reads its lines of JSON.
    #[track_caller]
    pub fn lines(&self, line: &str) -> Vec<Value> {
        self.run(&format!("--json {line}")).succeeded().lines()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.lines(line).remove(0)
    }

    pub fn publish(&self, messages: impl IntoIterator<Item = Value>) {
        self.write("messages.jsonl", json_lines(messages));
        self.lines("publish messages.jsonl");
    }

    /// The counts that are not zero.
    pub fn counts(&self) -> Value {
        let status = self.json("status");
        let counts = status["messages"].as_object().unwrap().clone();
        counts.into_iter().filter(|(_, count)| *count != 0).collect()
    }
}

impl From<&mut Command> for Ran {
    fn from(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, 0, "{}{}", self.out, self.err);
        self
    }

    /// Checks that it could not be done, and said why in these words.
    #[track_caller]
    pub fn refused(self, words: &str) -> Self {
        assert!(
            self.status == 2 && self.err.contains(words),
            "status {}, and not {words:?}: {}",
            self.status,
            self.err
        );
        self
    }

    pub fn lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn task(id: impl ToString, payload: impl serde::Serialize) -> Value {
    json!({"id": id.to_string(), "target": {"type": "capability", "name": "work"}, "payload": payload})
}

pub fn json_lines(values: impl IntoIterator<Item = Value>) -> String {
    values.into_iter().map(|value| format!("{value}\n")).collect()
}

/// Another process is making it true.
pub fn wait_until(mut is_true: impl FnMut() -> bool) {
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(60) {
        if is_true() {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("it never happened");
}
