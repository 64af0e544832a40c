//! Picks one agent's cases out of corpora, each with the calls that it made.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::corpus::{ContextLine, Exchange, Line, Reader};
use crate::message::{Context, ContextChange, Error, Fault, Json, Message, Part, Result, Target};

pub(super) struct Case {
    pub message: Message,
    pub outcome: Result<Json, Fault>,
    /// What the recorded handler sent, in order.
    pub calls: Vec<Exchange>,
}

impl Case {
    /// What goes through the bus. The recorded message takes its place on delivery, so none of its
    /// routing, scopes, deadlines or references has to hold here.
    pub fn stand_in(&self, agent: &str) -> Message {
        let mut message =
            Message::new(Target::agent(agent), Json::default()).with_id(&self.message.id);
        message.context_ref.clone_from(&self.message.context_ref);
        message
    }
}

pub(super) struct Cases {
    agent: String,
    cases: Vec<Case>,
    by_id: HashMap<String, usize>,
    /// Each conversation's lines, in the order read.
    contexts: HashMap<String, Vec<(u64, ContextChange)>>,
    other_agents: BTreeSet<String>,
    artifacts: Vec<Part>,
}

impl Cases {
    pub fn new(agent: String) -> Self {
        Self {
            agent,
            cases: Vec::new(),
            by_id: HashMap::default(),
            contexts: HashMap::default(),
            other_agents: BTreeSet::new(),
            artifacts: Vec::new(),
        }
    }

    pub fn agent(&self) -> &str {
        &self.agent
    }

    pub fn all(&self) -> &[Case] {
        &self.cases
    }

    pub fn into_parts(self) -> (Vec<Case>, Vec<Part>) {
        (self.cases, self.artifacts)
    }

    pub fn load(&mut self, corpus: Reader) -> Result<()> {
        let (first_case, mut calls) = (self.cases.len(), Vec::new());
        for line in corpus {
            match line? {
                (_, Line::Context(ContextLine { conversation_id, snapshot_version, change })) => {
                    self.contexts
                        .entry(conversation_id)
                        .or_default()
                        .push((snapshot_version, change));
                }
                (_, Line::Artifact(part)) => self.artifacts.push(part),
                (number, Line::Message(exchange)) => {
                    self.add_if_case(&exchange)
                        .map_err(|error| error.within(format_args!("line {number}")))?;
                    calls.extend(
                        Some(exchange)
                            .filter(|call| call.message.parent_id.is_some() && !call.incidental),
                    );
                }
            }
        }
        for call in calls {
            let parent = call.message.parent_id.as_ref().and_then(|parent| self.by_id.get(parent));
            if let Some(&case) = parent.filter(|case| **case >= first_case) {
                self.cases[case].calls.push(*call);
            }
        }
        Ok(())
    }

    fn add_if_case(&mut self, exchange: &Exchange) -> Result<()> {
        let Exchange { message, handled_by: Some(handler), result, error, .. } = exchange else {
            return Ok(());
        };
        if *handler != self.agent {
            self.other_agents.insert(handler.clone());
            return Ok(());
        }
        let Some(outcome) = result.clone().map(Ok).or(error.clone().map(Err)) else {
            return Err(Error::Invalid("a handled message needs a `result` or an `error`".into()));
        };
        if self.by_id.insert(message.id.clone(), self.cases.len()).is_some() {
            return Err(Error::Invalid(format!(
                "message.id: another case is already called {:?}",
                message.id
            )));
        }
        self.cases.push(Case { message: message.clone(), outcome, calls: Vec::new() });
        Ok(())
    }

    /// A replay of nothing must not pass.
    pub fn require_some(&self) -> Result<()> {
        if !self.cases.is_empty() {
            return Ok(());
        }
        let others: Vec<&String> = self.other_agents.iter().take(20).collect();
        Err(Error::Invalid(format!(
            "no cases: {:?} handled no message in the corpus, whose agents are {others:?}",
            self.agent
        )))
    }

    /// For each conversation, the states that cases work from, by version.
    pub fn pinned_contexts(&self) -> Result<impl Iterator<Item = (String, BTreeMap<u64, Json>)>> {
        let mut pinned: BTreeMap<&String, BTreeSet<u64>> = BTreeMap::new();
        for case in &self.cases {
            let Some(reference) = &case.message.context_ref else { continue };
            let lines =
                self.contexts.get(&reference.conversation_id).map_or(&[][..], Vec::as_slice);
            let latest = || lines.iter().map(|(version, _)| *version).max();
            let Some(version @ 1..) = reference.snapshot_version.or_else(latest) else { continue };
            if !lines.iter().any(|(held, _)| *held == version) {
                let (id, conversation) = (&case.message.id, &reference.conversation_id);
                return Err(Error::Invalid(format!(
                    "case {id:?} needs version {version} of context {conversation:?}, which no line holds"
                )));
            }
            pinned.entry(&reference.conversation_id).or_default().insert(version);
        }
        Ok(pinned.into_iter().map(|(conversation, versions)| {
            let (mut state, mut states) = (None, BTreeMap::new());
            for (version, change) in &self.contexts[conversation] {
                let next = match (state, change) {
                    (Some(state), ContextChange::Append(addition)) => {
                        Context::fold(state, std::slice::from_ref(addition))
                    }
                    (_, change) => change.json().clone(),
                };
                if versions.contains(version) {
                    states.insert(*version, next.clone());
                }
                state = Some(next);
            }
            (conversation.clone(), states)
        }))
    }
}
