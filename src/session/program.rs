use std::ffi::OsString;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::message::{Error, Result};

/// A program to run as an agent.
#[derive(Clone, Debug)]
pub struct Program {
    path: OsString,
    arguments: Vec<OsString>,
    /// `None` inherits this process's.
    environment: Option<Vec<(OsString, OsString)>>,
}

impl Program {
    /// A program and its arguments. No shell reads them.
    pub fn new(
        path: impl Into<OsString>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        Self {
            path: path.into(),
            arguments: arguments.into_iter().map(Into::into).collect(),
            environment: None,
        }
    }

    /// Gives it these variables and no others.
    pub fn only_environment(
        self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Self {
        Self { environment: Some(variables.into_iter().collect()), ..self }
    }

    pub(super) fn name(&self) -> std::ffi::os_str::Display<'_> {
        self.path.display()
    }

    pub(super) fn spawn(
        &self,
        prepare: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<(Process, ChildStdin, ChildStdout)> {
        let mut command = Command::new(&self.path);
        if let Some(variables) = &self.environment {
            command.env_clear().envs(variables.iter().cloned());
        }
        // In a group of its own, Ctrl-C reaches only us, and so is a clean shutdown and not a crash.
        command.args(&self.arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = prepare(&mut command)
            .spawn()
            .map_err(|error| Error::io(format_args!("run {}", self.name()), error))?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        Ok((Process(child), stdin, stdout))
    }
}

/// A running program. Dropping it ends the program and all that it started.
pub(super) struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        // Once it has been waited for it has no id, so the id cannot have been reused.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
