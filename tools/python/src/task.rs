use std::collections::HashMap;
use std::time::Duration;

use pyo3::prelude::*;
use serde::Deserialize;
use tapebus::chat::{Memory, Prompt};
use tapebus::{Begun, Command, Delivery, Failure, Json, Message};

use crate::bus::Bus;
use crate::pending::{Pending, Trouble, Value, parse};

/// The attempt that a handler works on, or one of its steps.
#[pyclass(frozen)]
pub struct Task(pub Delivery);

/// An exception, as Python describes it.
#[derive(Deserialize)]
struct Raised {
    error: String,
    retry: bool,
    unstorable: bool,
    unavailable: bool,
    retry_after: Option<f64>,
    /// Of the HTTP answer that an SDK's exception carries.
    status: Option<u16>,
    headers: HashMap<String, String>,
}

pub fn failure(raised: &str) -> Result<Failure, Trouble> {
    let Raised { error, retry, unstorable, unavailable, retry_after, status, headers } =
        parse(raised)?;
    if unstorable {
        return Ok(Failure::unstorable(error));
    }
    let outage = status.and_then(|status| {
        Failure::of_outage(status, |name| headers.get(name).map(String::as_str), &error)
    });
    let mut plain = Failure::new(error);
    (plain.retry, plain.unavailable) = (retry, unavailable);
    plain.retry_after = retry_after.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(outage.unwrap_or(plain))
}

impl Task {
    fn pending<T, E, F>(&self, call: impl FnOnce(Delivery) -> F) -> Pending
    where
        T: serde::Serialize,
        Trouble: From<E>,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let answer = call(self.0.clone());
        Pending::new(async { Ok(Value::of(&answer.await?)) })
    }
}

#[pymethods]
impl Task {
    fn message(&self) -> Value {
        Value::of(self.0.handler().message())
    }

    fn payload(&self) -> &str {
        self.0.handler().message().payload.as_str()
    }

    /// A tool's are its step's payload.
    fn arguments(&self) -> &str {
        self.0.message().payload.as_str()
    }

    fn attempt(&self) -> u32 {
        self.0.attempt()
    }

    fn key(&self) -> &str {
        self.0.key()
    }

    fn lease(&self) -> String {
        self.0.lease().to_string()
    }

    fn bus(&self) -> Bus {
        self.0.bus().clone().into()
    }

    fn call(&self, command: &str) -> Result<Pending, Trouble> {
        let command = command.parse::<Command>()?;
        Ok(self.pending(|task| async move { task.submit(command).await.await }))
    }

    fn broadcast(&self, payload: &str) -> Result<Pending, Trouble> {
        let payload = payload.parse::<Json>()?;
        Ok(self.pending(|task| async move { task.broadcast(payload).await }))
    }

    fn reply(&self, payload: &str) -> Result<Pending, Trouble> {
        let payload = payload.parse::<Json>()?;
        Ok(self.pending(|task| async move { task.reply(payload).await }))
    }

    fn open_scope(&self, name: String, members: Vec<String>) -> Pending {
        self.pending(|task| async move {
            task.open_scope(&name, &members.iter().map(String::as_str).collect::<Vec<_>>()).await
        })
    }

    fn call_tool(&self, name: String, arguments: &str) -> Result<Pending, Trouble> {
        let arguments = arguments.parse::<Json>()?;
        Ok(self.pending(|task| async move { task.call_tool(&name, arguments).await }))
    }

    /// `check` takes the final text, and raises if it does not fit.
    fn chat(&self, prompt: &str, check: Option<Py<PyAny>>) -> Result<Pending, Trouble> {
        let prompt = check.into_iter().fold(parse::<Prompt>(prompt)?, |prompt, check| {
            prompt.checked_by(move |text| {
                let run = |py: Python<'_>| {
                    check.call1(py, (text,)).map(drop).map_err(|error| error.value(py).to_string())
                };
                // The interpreter may be busy for long, and heartbeats must not wait for it.
                tokio::task::block_in_place(|| Python::try_attach(run)).unwrap_or(Ok(()))
            })
        });
        Ok(self.pending(|task| async move { task.chat(prompt).await }))
    }

    /// Fits these turns, or with none those of the scope.
    fn remember(
        &self,
        tokens: usize,
        model: Option<String>,
        turns: Option<&str>,
    ) -> Result<Pending, Trouble> {
        let (memory, turns) = (
            model.into_iter().fold(Memory::new(tokens), Memory::summarised_by),
            turns.map(parse).transpose()?,
        );
        Ok(self.pending(|task| async move {
            match turns {
                Some(turns) => memory.condense(&task, turns).await,
                None => memory.recall(&task).await,
            }
        }))
    }

    fn begin_step(&self, message: &str) -> Result<Pending, Trouble> {
        let (task, mut message) = (self.0.clone(), parse::<Message>(message)?);
        Ok(Pending::new(async move {
            Ok(match task.begin_step(&mut message).await.await? {
                Begun::Stored(result) => Value::Json(result.to_string()),
                Begun::Run(step) => Value::Task(Self(step)),
            })
        }))
    }

    fn complete_step(&self, result: &str) -> Result<Pending, Trouble> {
        let result = result.parse::<Json>()?;
        Ok(self.pending(|step| async move { step.end_step(Ok(result)).await }))
    }

    fn fail_step(&self, raised: &str) -> Result<Pending, Trouble> {
        let failure = failure(raised)?;
        Ok(self.pending(
            |step| async move { Ok::<_, Failure>(step.end_step(Err(failure)).await.ok()) },
        ))
    }

    fn abandon(&self) {
        self.0.abandon();
    }
}
