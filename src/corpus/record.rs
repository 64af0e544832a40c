//! Exports a slice of the bus as a corpus.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::{ContextLine, Exchange, Line, Writer};
use crate::bus::Bus;
use crate::message::{
    Attachment, ContextChange, ContextRef, Error, Filter, Json, Message, Paging, Report, Result,
    Scope, Seq, State,
};

/// What [`record`] wrote.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Recorded {
    /// Lines for messages.
    pub messages: u64,
    /// Lines for contexts.
    pub contexts: u64,
}

/// Writes every ended message that the filter takes, with the calls and contexts that replaying
/// it needs. A scope stands for those nested in it too.
pub async fn record(bus: &Bus, filter: &Filter, out: &mut Writer) -> Result<Recorded> {
    let mut recorder = Recorder {
        bus,
        out,
        callers: BTreeMap::new(),
        contexts: Contexts::default(),
        artifacts: HashSet::default(),
        recorded: Recorded::default(),
    };
    let mut nest = match &filter.scope_id {
        Some(scope_id) => Some(Nest::of(scope_id, &bus.scopes().await?)),
        None => None,
    };
    let filter = Filter { scope_id: None, ..filter.clone() };
    // A case's calls may pass no filter, so only those that an index serves narrow the walk.
    let mut scan = bus.search(filter.indexed(), Paging::default());
    while let Some(report) = scan.next().await? {
        recorder.visit_calls_before(report.message.seq.unwrap_or_default()).await?;
        let is_within = nest.as_mut().is_none_or(|nest| nest.takes(&report.message));
        let is_taken = is_within && report.state.has_ended() && filter.matches(&report);
        recorder.visit(report, is_taken).await?;
    }
    recorder.visit_calls_before(Seq::MAX).await?;
    Ok(recorder.recorded)
}

struct Recorder<'a> {
    bus: &'a Bus,
    out: &'a mut Writer,
    /// For each message still to come that a case called, the ids of those cases.
    callers: BTreeMap<Seq, Vec<String>>,
    contexts: Contexts,
    /// Those that have been written.
    artifacts: HashSet<String>,
    recorded: Recorded,
}

impl Recorder<'_> {
    async fn visit_calls_before(&mut self, end: Seq) -> Result<()> {
        while let Some(&seq) = self.callers.keys().next().filter(|seq| **seq < end) {
            match self.fetch(seq).await? {
                Some(report) => self.visit(report, false).await?,
                None => drop(self.callers.remove(&seq)),
            }
        }
        Ok(())
    }

    async fn fetch(&mut self, seq: Seq) -> Result<Option<Report>> {
        let paging = Paging { cursor: Some(Seq(seq.0 - 1)), limit: Some(1), ..Paging::default() };
        let mut page = self.bus.find(Filter::default(), paging).await?;
        Ok(page.reports.pop().filter(|report| report.message.seq == Some(seq)))
    }

    async fn visit(&mut self, report: Report, is_taken: bool) -> Result<()> {
        let seq = report.message.seq.unwrap_or_default();
        let mut callers = self.callers.remove(&seq).unwrap_or_default();
        if is_taken {
            let parent =
                callers.iter().position(|caller| Some(caller) == report.message.parent_id.as_ref());
            let was_called = parent.map(|place| callers.remove(place)).is_some();
            self.write_case(&report, was_called).await?;
        }
        if let Some(attempt) =
            report.attempts.last().filter(|_| report.is_step && (is_taken || !callers.is_empty()))
        {
            attempt.calls.iter().for_each(|call| {
                self.callers.entry(*call).or_default().push(report.message.id.clone())
            });
        }
        for caller in callers {
            self.write_call(&report, caller).await?;
        }
        Ok(())
    }

    async fn write_case(&mut self, report: &Report, was_called: bool) -> Result<()> {
        // A cancelled handler never gave its answer, so there is nothing to hold a new one to. A
        // step is only an answer on its handler's tape.
        let mut attempt =
            report.attempts.last().filter(|_| report.state != State::Cancelled && !report.is_step);
        // Nor can it be replayed without its context.
        if let Some(reference) = report.message.context_ref.as_ref().filter(|_| attempt.is_some())
            && !self.write_context(reference).await?
        {
            attempt = None;
        }
        for artifact in report.message.attachments.iter().filter(|_| attempt.is_some()) {
            self.write_artifact(artifact).await?;
        }
        for awaited in report.message.outcomes.iter().filter(|_| attempt.is_some()) {
            self.write_returned(awaited.result.as_ref()).await?;
        }
        self.write_returned(report.result.as_ref().filter(|_| was_called)).await?;
        let mut exchange = exchange_of(report);
        exchange.handled_by = attempt.map(|attempt| attempt.agent.clone());
        exchange.incidental = report.message.parent_id.is_some() && !was_called;
        self.write(exchange)?;
        for &call in attempt.iter().flat_map(|attempt| &attempt.calls) {
            if Some(call) > report.message.seq {
                self.callers.entry(call).or_default().push(report.message.id.clone());
                continue;
            }
            // The handler named an id that was already there.
            if let Some(earlier) = &self.fetch(call).await? {
                self.write_call(earlier, report.message.id.clone()).await?;
            }
        }
        Ok(())
    }

    /// Writes a message only as an answer on its caller's tape.
    async fn write_call(&mut self, report: &Report, caller: String) -> Result<()> {
        self.write_returned(report.result.as_ref()).await?;
        let mut exchange = exchange_of(report);
        exchange.message.parent_id = Some(caller);
        self.write(exchange)
    }

    fn write(&mut self, exchange: Exchange) -> Result<()> {
        self.recorded.messages += 1;
        self.out.write(Line::Message(Box::new(exchange)))
    }

    /// The artifacts that a result refers to, since the handler that is given it may read them.
    async fn write_returned(&mut self, result: Option<&Json>) -> Result<()> {
        for artifact in result.map(Attachment::within).unwrap_or_default() {
            self.write_artifact(&artifact).await?;
        }
        Ok(())
    }

    async fn write_artifact(&mut self, artifact: &Attachment) -> Result<()> {
        let mut parts = u64::from(self.artifacts.insert(artifact.identity().clone()));
        let mut pinned = artifact.clone();
        for number in 0.. {
            let part = match number < parts {
                true => self.bus.read_part(pinned, number).await,
                false => break,
            };
            // An artifact that was erased is as absent in a replay as it is here.
            let mut part = if let Err(Error::NotFound(_)) = part { break } else { part? };
            (parts, pinned) = (part.parts, part.artifact.clone());
            // A replay looks for it as it was referred to.
            part.artifact.version.clone_from(&artifact.version);
            self.out.write(Line::Artifact(part))?;
        }
        Ok(())
    }

    /// False if history no longer holds it.
    async fn write_context(&mut self, reference: &ContextRef) -> Result<bool> {
        let (conversation_id, Some(snapshot_version @ 1..)) =
            (reference.conversation_id.clone(), reference.snapshot_version)
        else {
            return Ok(true);
        };
        if self.contexts.written.contains(&(conversation_id.clone(), snapshot_version)) {
            return Ok(true);
        }
        let state = match self.bus.context(&conversation_id, Some(snapshot_version)).await {
            Err(Error::NotFound(_)) => return Ok(false),
            context => context?.state,
        };
        self.contexts.written.insert((conversation_id.clone(), snapshot_version));
        let change = self.contexts.change_to(&conversation_id, state);
        self.recorded.contexts += 1;
        self.out
            .write(Line::Context(ContextLine { conversation_id, snapshot_version, change }))
            .map(|()| true)
    }
}

fn exchange_of(report: &Report) -> Exchange {
    Exchange {
        result: report.result.clone(),
        error: report.error.clone(),
        duration_ms: report.attempts.last().and_then(|attempt| {
            attempt.ended_at?.duration_since(attempt.delivered_at).as_millis().try_into().ok()
        }),
        is_step: report.is_step,
        ..Exchange::new(report.message.clone())
    }
}

/// Tells which messages are in a scope, or in one nested in it.
struct Nest {
    /// Whether each is within, for the scope itself and all that are open.
    scopes: HashMap<String, bool>,
    /// The ids of those taken so far.
    taken: HashSet<String>,
}

impl Nest {
    fn of(scope_id: &str, open: &[Scope]) -> Self {
        let parents: HashMap<&String, Option<&String>> =
            open.iter().map(|scope| (&scope.scope_id, scope.parent_id.as_ref())).collect();
        let is_within = |id| {
            std::iter::successors(Some(id), |id| *parents.get(id)?)
                .any(|id: &String| id == scope_id)
        };
        let known = parents.keys().map(|id| ((*id).clone(), is_within(*id)));
        Self { scopes: known.chain([(scope_id.into(), true)]).collect(), taken: HashSet::default() }
    }

    /// The bus forgets where a closed scope was nested, so a message in one goes with its parent.
    fn takes(&mut self, message: &Message) -> bool {
        let known = message.scope_id.as_ref().and_then(|id| self.scopes.get(id).copied());
        let is_taken = known.unwrap_or_else(|| {
            message.parent_id.as_ref().is_some_and(|id| self.taken.contains(id))
        });
        self.taken.extend(is_taken.then(|| message.id.clone()));
        is_taken
    }
}

/// Keeps a growing history from being written again for every turn.
#[derive(Default)]
struct Contexts {
    written: HashSet<(String, u64)>,
    last: HashMap<String, Json>,
    last_bytes: usize,
}

impl Contexts {
    /// Past this, remembered states are dropped, and their conversations are written whole once more.
    const MEMORY_BYTES: usize = 64 << 20;

    fn change_to(&mut self, conversation_id: &str, state: Json) -> ContextChange {
        if self.last_bytes > Self::MEMORY_BYTES {
            (self.last, self.last_bytes) = Default::default();
        }
        self.last_bytes += state.size();
        let last = self.last.insert(conversation_id.to_owned(), state.clone());
        self.last_bytes -= last.as_ref().map_or(0, Json::size);
        last.and_then(|last| ContextChange::addition(&last, &state))
            .unwrap_or(ContextChange::State(state))
    }
}
