use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::message::{AGENT_VARIABLE, Error, Result, SESSION_VARIABLE};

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

    /// `session` is the agent that it is to speak the session protocol as, if it is to.
    pub(super) fn spawn(
        &self,
        session: Option<&str>,
        prepare: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<(Process, ChildStdin, ChildStdout)> {
        let mut command = Command::new(&self.path);
        if let Some(variables) = &self.environment {
            command.env_clear().envs(variables.iter().cloned());
        }
        let failed = |error| Error::io(format_args!("run {}", self.name()), error);
        let (input, stdin) = std::io::pipe().map_err(failed)?;
        if let Some(agent) = session {
            let pipe = rustix::fs::fstat(&input).map_err(|error| failed(error.into()))?;
            // A variable cannot hold a NUL, and a name can.
            command
                .env(SESSION_VARIABLE, pipe.st_ino.to_string())
                .env(AGENT_VARIABLE, agent.replace('\0', "\\0"));
        }
        // In a group of its own, Ctrl-C reaches only us, and so is a clean shutdown and not a crash.
        command.args(&self.arguments).stdin(input).stdout(Stdio::piped()).process_group(0);
        let mut process = Process(prepare(&mut command).spawn().map_err(failed)?);
        let stdin = ChildStdin::from_std(OwnedFd::from(stdin).into()).map_err(failed)?;
        let stdout = process.0.stdout.take().expect("it is piped");
        Ok((process, stdin, stdout))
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
