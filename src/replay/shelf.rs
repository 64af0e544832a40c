//! One corpus, ready to replay. Its lines lie in a scratch file, and memory holds only where.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use wildmatch::WildMatch;

use super::policy::Policy;
use crate::corpus::{ContextLine, Exchange, Line, Reader, parse_line};
use crate::message::{
    Attachment, Context, ContextChange, ContextRef, Error, Json, Key, Message, Part, Result,
};

/// Which of the agents' messages are cases. Each part that is set narrows them.
#[derive(Clone, Default)]
pub(super) struct Choice {
    pub agents: Vec<String>,
    /// Any of these, with `*` for any text.
    pub ids: Vec<WildMatch>,
    pub tags: Vec<(String, String)>,
    pub trace: Option<String>,
    /// This message, and those after it in its trace.
    pub from: Option<String>,
}

impl Choice {
    fn is_narrowed(&self) -> bool {
        !self.ids.is_empty() || !self.tags.is_empty() || self.trace.is_some() || self.from.is_some()
    }
}

/// A line's number among those that are not headers.
pub(super) type LineNumber = u32;

pub(super) struct Shelf {
    pub path: PathBuf,
    /// Its size and time when it was read.
    pub stamp: Option<(u64, SystemTime)>,
    pub policy: Policy,
    /// The cases that no other case leads to.
    pub roots: Vec<LineNumber>,
    /// The chosen agents that handled any message, and as many others as an error would name.
    pub handlers: BTreeSet<String>,
    spool: File,
    /// Where each line starts, and last where the spool ends.
    starts: Vec<u64>,
    /// Each case or step, with each of its calls, and whether that is a case too. Sorted.
    calls: Vec<(LineNumber, LineNumber, bool)>,
    /// Each case with the one before it in its conversation, if the rules look back. Sorted.
    previous: Vec<(LineNumber, LineNumber)>,
    /// Each conversation's lines, with their versions. Sorted.
    contexts: Vec<(Key, LineNumber, u64)>,
    artifacts: HashMap<String, Vec<LineNumber>>,
}

pub(super) struct Case {
    pub shelf: Arc<Shelf>,
    pub line: LineNumber,
    pub exchange: Exchange,
    /// What the recorded handler sent, in order, with the calls of those steps that are run live.
    pub calls: Vec<Call>,
}

pub(super) struct Call {
    pub line: LineNumber,
    pub exchange: Exchange,
    /// Whether another of the replayed agents handled it.
    pub is_case: bool,
}

pub(super) fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((metadata.len(), metadata.modified().ok()?))
}

fn spool_failed(error: std::io::Error) -> Error {
    Error::io("use a scratch file", error)
}

impl Shelf {
    pub fn load(path: &Path, choice: &Choice, policy: Policy) -> Result<Self> {
        let (spool, stamp) = (tempfile::tempfile().map_err(spool_failed)?, stamp(path));
        let mut out = BufWriter::with_capacity(1 << 18, spool.try_clone().map_err(spool_failed)?);
        let (roots, handlers, calls, previous, contexts, artifacts) = Default::default();
        let shelf = Self {
            path: path.into(),
            stamp,
            policy,
            roots,
            handlers,
            spool,
            starts: vec![0],
            calls,
            previous,
            contexts,
            artifacts,
        };
        let mut loading = Loading {
            shelf,
            choice,
            senders: HashMap::default(),
            latest: HashMap::default(),
            orphans: Vec::new(),
            trace_from: None,
        };
        let (mut reader, mut end) = (Reader::open(path)?, 0);
        while let Some((number, text, line)) = reader.read()? {
            loading.add(line).map_err(|error| error.within(format_args!("line {number}")))?;
            out.write_all(text.as_str().as_bytes()).map_err(spool_failed)?;
            end += text.size() as u64;
            loading.shelf.starts.push(end);
        }
        out.flush().map_err(spool_failed)?;
        Ok(loading.finish())
    }

    pub fn lines(&self) -> std::ops::Range<LineNumber> {
        0..self.starts.len() as LineNumber - 1
    }

    pub fn text(&self, line: LineNumber) -> Result<Json> {
        let (start, end) = (self.starts[line as usize], self.starts[line as usize + 1]);
        let mut bytes = vec![0; (end - start) as usize];
        self.spool.read_exact_at(&mut bytes, start).map_err(spool_failed)?;
        str::from_utf8(&bytes)
            .map(Json::from_stored)
            .map_err(|error| spool_failed(std::io::Error::other(error)))
    }

    pub fn exchange(&self, line: LineNumber) -> Result<Exchange> {
        self.text(line)?.parse()
    }

    pub fn case(self: &Arc<Self>, line: LineNumber) -> Result<Arc<Case>> {
        let case = Case {
            shelf: self.clone(),
            line,
            exchange: self.exchange(line)?,
            calls: self.calls_of(line)?,
        };
        if let Some(reference) = &case.exchange.message.context_ref {
            self.context_lines(reference).map_err(|error| {
                error.within(format_args!(
                    "{}: case {:?}",
                    self.path.display(),
                    case.exchange.message.id
                ))
            })?;
        }
        Ok(Arc::new(case))
    }

    fn calls_of(&self, sender: LineNumber) -> Result<Vec<Call>> {
        let (first, mut calls) =
            (self.calls.partition_point(|(held, ..)| *held < sender), Vec::new());
        for &(_, line, is_case) in
            self.calls[first..].iter().take_while(|(held, ..)| *held == sender)
        {
            let exchange = self.exchange(line)?;
            let runs = exchange.is_step && line > sender && self.policy.is_live(&exchange.message);
            calls.push(Call { line, exchange, is_case });
            if runs {
                calls.extend(self.calls_of(line)?);
            }
        }
        Ok(calls)
    }

    /// The calls of the cases before this one in its conversation, a case at a time, latest first.
    pub fn earlier_calls(&self, case: LineNumber) -> impl Iterator<Item = Result<Vec<Call>>> {
        let before = |case: &LineNumber| {
            Some(
                self.previous
                    [self.previous.binary_search_by_key(case, |(later, _)| *later).ok()?]
                .1,
            )
        };
        std::iter::successors(before(&case), before).map(|case| self.calls_of(case))
    }

    /// A conversation's lines up to that of a version, or of its latest.
    fn context_lines(&self, reference: &ContextRef) -> Result<&[(Key, LineNumber, u64)]> {
        let key = Key::of(&[&reference.conversation_id]);
        let lines = &self.contexts[self.contexts.partition_point(|(held, ..)| *held < key)..];
        let lines = &lines[..lines.partition_point(|(held, ..)| *held == key)];
        match reference
            .snapshot_version
            .or_else(|| lines.iter().map(|(.., version)| *version).max())
        {
            None | Some(0) => Ok(&[]),
            Some(version) => lines
                .iter()
                .rposition(|(.., held)| *held == version)
                .map(|last| &lines[..=last])
                .ok_or_else(|| {
                    Error::Invalid(format!(
                        "it needs version {version} of context {:?}, which no line holds",
                        reference.conversation_id
                    ))
                }),
        }
    }

    pub fn context(&self, reference: &ContextRef) -> Result<Context> {
        let (lines, mut parts) = (self.context_lines(reference)?, Vec::new());
        for (_, line, _) in lines.iter().rev() {
            let Line::Context(ContextLine { change, .. }) = parse_line(&self.text(*line)?)? else {
                continue;
            };
            parts.push(change.json().clone());
            if let ContextChange::State(_) = change {
                break;
            }
        }
        let first = parts.pop().unwrap_or_else(Context::empty_state);
        parts.reverse();
        let snapshot_version = lines.last().map_or(0, |(.., version)| *version);
        Ok(Context {
            conversation_id: reference.conversation_id.clone(),
            snapshot_version,
            state: Context::fold(first, &parts),
        })
    }

    pub fn artifact(&self, wanted: &Attachment, part: u64) -> Result<Option<Part>> {
        let line = self.artifacts.get(wanted.identity()).and_then(|lines| lines.get(part as usize));
        let line = line.map(|line| parse_line(&self.text(*line)?)).transpose()?;
        Ok(line.and_then(|line| if let Line::Artifact(part) = line { Some(part) } else { None }))
    }
}

impl Case {
    pub fn agent(&self) -> &str {
        self.exchange.handled_by.as_deref().unwrap_or_default()
    }

    pub fn id(&self) -> &str {
        &self.exchange.message.id
    }
}

const NOT_REPLAYED: u16 = u16::MAX;

struct Loading<'a> {
    shelf: Shelf,
    choice: &'a Choice,
    /// The cases and their steps, each with its agent's place in the choice.
    senders: HashMap<Key, (LineNumber, u16)>,
    /// Each conversation's last case.
    latest: HashMap<Key, LineNumber>,
    /// Calls that no case came before, by their parents. One written by hand may yet follow.
    orphans: Vec<(Key, LineNumber)>,
    trace_from: Option<String>,
}

pub(super) fn trace_of(message: &Message) -> &String {
    message.trace_id.as_ref().unwrap_or(&message.id)
}

impl Loading<'_> {
    fn add(&mut self, line: Line) -> Result<()> {
        let number = self.shelf.lines().end;
        match line {
            Line::Context(line) => self.shelf.contexts.push((
                Key::of(&[&line.conversation_id]),
                number,
                line.snapshot_version,
            )),
            Line::Artifact(part) => self
                .shelf
                .artifacts
                .entry(part.artifact.identity().clone())
                .or_default()
                .push(number),
            Line::Message(exchange) => return self.add_message(&exchange, number),
        }
        Ok(())
    }

    fn add_message(&mut self, exchange: &Exchange, line: LineNumber) -> Result<()> {
        let message = &exchange.message;
        if self.choice.from.as_ref() == Some(&message.id) {
            self.trace_from = Some(trace_of(message).clone());
        }
        let parent = message
            .parent_id
            .as_ref()
            .filter(|_| !exchange.incidental)
            .map(|parent| Key::of(&[parent]));
        // An `only` rule is no mistake for matching nothing in the few cases that were chosen.
        if parent.is_some() && self.choice.is_narrowed() {
            self.shelf.policy.try_only(message);
        }
        let sender = parent.and_then(|parent| self.senders.get(&parent).copied());
        let agent = self
            .choice
            .agents
            .iter()
            .position(|agent| Some(agent) == exchange.handled_by.as_ref())
            .map(|place| place as u16);
        // An agent's messages to itself stay cases of their own, as they are when it is replayed alone.
        let is_led_to = agent
            .zip(sender)
            .is_some_and(|(agent, (_, sender))| ![agent, NOT_REPLAYED].contains(&sender));
        match sender {
            Some((sender, _)) => self.shelf.calls.push((sender, line, is_led_to)),
            None => self
                .orphans
                .extend(parent.filter(|_| message.seq.is_none()).map(|parent| (parent, line))),
        }
        if let Some(handler) =
            exchange.handled_by.as_ref().filter(|handler| !self.shelf.handlers.contains(*handler))
        {
            self.shelf.handlers.extend(
                (agent.is_some() || self.shelf.handlers.len() < 20).then(|| handler.clone()),
            );
        }
        if let Some((_, agent)) = sender.filter(|_| exchange.is_step) {
            self.senders.insert(Key::of(&[&message.id]), (line, agent));
        }
        let is_chosen = is_led_to || self.is_chosen(message);
        // One that is not replayed can still answer a later one.
        let Some(agent) = agent.filter(|_| is_chosen || self.shelf.policy.looks_back()) else {
            return Ok(());
        };
        if exchange.result.is_none() && exchange.error.is_none() {
            return Err(Error::Invalid("a handled message needs a `result` or an `error`".into()));
        }
        let sends_as = if is_chosen { agent } else { NOT_REPLAYED };
        if self.senders.insert(Key::of(&[&message.id]), (line, sends_as)).is_some() {
            return Err(Error::Invalid(format!(
                "message.id: another case is already called {:?}",
                message.id
            )));
        }
        self.shelf.roots.extend((is_chosen && !is_led_to).then_some(line));
        if self.shelf.policy.looks_back() {
            let conversation = message
                .context_ref
                .as_ref()
                .map_or(trace_of(message), |context| &context.conversation_id);
            self.shelf.previous.extend(
                self.latest.insert(Key::of(&[conversation]), line).map(|previous| (line, previous)),
            );
        }
        Ok(())
    }

    fn is_chosen(&self, message: &Message) -> bool {
        let Choice { ids, tags, trace, from, .. } = self.choice;
        (ids.is_empty() || ids.iter().any(|id| id.matches(&message.id)))
            && tags.iter().all(|(name, value)| message.tags.get(name) == Some(value))
            && trace.as_ref().is_none_or(|trace| trace == trace_of(message))
            && (from.is_none() || self.trace_from.as_ref() == Some(trace_of(message)))
    }

    fn finish(self) -> Shelf {
        let Self { mut shelf, senders, orphans, .. } = self;
        shelf.calls.extend(
            orphans
                .into_iter()
                .filter_map(|(parent, line)| Some((senders.get(&parent)?.0, line, false))),
        );
        shelf.calls.sort_unstable();
        shelf.contexts.sort_unstable();
        shelf
    }
}
