//! Python's agents, run by the Rust harness. Each handler and tool is a job for the event loop.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use tapebus::chat::Models;
use tapebus::{
    Agent, Completion, ContextChange, Delivery, Failure, Finish, Json, Message, Registration, Tool,
    Until,
};
use tokio::sync::oneshot;

use crate::bus::Bus;
use crate::pending::{Pending, Trouble, Value, parse};
use crate::port::{Event, Port};
use crate::task::{Task, failure};

/// An agent, with each of its functions as the token that its jobs come under.
#[derive(Deserialize)]
struct Declaration {
    registration: Registration,
    model: Option<String>,
    system: Option<String>,
    models: Option<PathBuf>,
    by_type: BTreeMap<String, u64>,
    otherwise: Option<u64>,
    tools: Vec<ToolDeclaration>,
}

#[derive(Deserialize)]
struct ToolDeclaration {
    name: String,
    description: String,
    parameters: Json,
    read_only: bool,
    /// `None` for one that another agent offers.
    function: Option<u64>,
}

impl Declaration {
    fn build(self, port: &Port) -> tapebus::Result<Agent> {
        let function = |token| {
            let port = port.clone();
            move |delivery| Job::run(port.clone(), token, delivery)
        };
        let mut agent = Agent::from(self.registration);
        agent = self.model.into_iter().fold(agent, Agent::model);
        agent = self.system.into_iter().fold(agent, Agent::system);
        agent = self.models.map(Models::load).transpose()?.into_iter().fold(agent, Agent::models);
        agent = self.otherwise.map(function).into_iter().fold(agent, Agent::handle);
        agent = self
            .by_type
            .into_iter()
            .fold(agent, |agent, (kind, token)| agent.on(kind, function(token)));
        for declared in self.tools {
            let mut tool =
                Tool::with_schema(&declared.name, &declared.description, declared.parameters);
            if let Some(work) = declared.function.map(function) {
                tool = tool.run_by(move |step| {
                    let job = work(step);
                    async { Ok(job.await?.result) }
                });
            }
            agent = agent.tool(if declared.read_only { tool.read_only() } else { tool });
        }
        Ok(agent)
    }
}

#[pyclass(frozen)]
pub struct Team {
    pub agents: Vec<Agent>,
    until: Until,
    finish: Finish,
}

#[pymethods]
impl Team {
    #[new]
    fn new(declarations: &str, port: &Port, drain: bool) -> Result<Self, Trouble> {
        let agents = parse::<Vec<Declaration>>(declarations)?
            .into_iter()
            .map(|declaration| declaration.build(port));
        let (until, finish) = if drain { Until::DRAINED } else { Until::CLOSED }.or_asked();
        Ok(Self { agents: agents.collect::<Result<_, _>>()?, until, finish })
    }

    fn check(&self, bus: &Bus) -> Result<(), Trouble> {
        // Under `work` and `replay`, only one of them runs, and it checks itself.
        let mut agents = self.agents.iter().filter(|_| bus.bus.session_agent().is_none());
        Ok(agents.try_for_each(|agent| agent.check(&bus.bus))?)
    }

    fn run(&self, bus: &Bus) -> Pending {
        let running = Agent::run_team(self.agents.clone(), bus.bus.clone(), self.until.clone());
        Pending::new(async { Ok(Value::of(&running.await?)) })
    }

    fn finish(&self) {
        self.finish.ask();
    }
}

#[pyclass(frozen)]
pub struct Job {
    #[pyo3(get)]
    number: u64,
    port: Port,
    delivery: Delivery,
    report: Mutex<Option<oneshot::Sender<Result<Completion, Failure>>>>,
}

impl Job {
    async fn run(port: Port, token: u64, delivery: Delivery) -> Result<Completion, Failure> {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let (number, (report, outcome)) =
            (LAST.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        port.send(
            token,
            Event::Start(Self {
                number,
                port: port.clone(),
                delivery,
                report: Some(report).into(),
            }),
        );
        let mut unanswered = Unanswered(Some((port, token, number)));
        // Python drops a job only as it shuts down or parks, which must cost no attempt.
        let Ok(outcome) = outcome.await else { return std::future::pending().await };
        unanswered.0 = None;
        outcome
    }

    /// True if the port wants a flush.
    fn end(&self, outcome: Result<Completion, Failure>) -> bool {
        self.report
            .lock()
            .take()
            .is_some_and(|report| self.port.post(|| drop(report.send(outcome))))
    }
}

/// Tells Python when the harness drops a handler.
struct Unanswered(Option<(Port, u64, u64)>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.iter().for_each(|(port, token, number)| port.send(*token, Event::Stop(*number)));
    }
}

#[derive(Deserialize)]
struct Extras {
    send: Vec<Message>,
    context: Option<ContextChange>,
}

#[pymethods]
impl Job {
    fn task(&self) -> Task {
        Task(self.delivery.clone())
    }

    fn complete(&self, result: &str, extras: Option<&str>) -> Result<bool, Trouble> {
        let mut completion = Completion::new(result.parse::<Json>()?);
        if let Some(Extras { send, context }) = extras.map(parse).transpose()? {
            (completion.send, completion.context) = (send, context);
        }
        Ok(self.end(Ok(completion)))
    }

    fn fail(&self, raised: &str) -> Result<bool, Trouble> {
        failure(raised).map(|failure| self.end(Err(failure)))
    }
}
