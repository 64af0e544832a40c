//! Subscriptions. They are durable: an agent that is offline gets its messages when it returns.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Broker, Turn};
use crate::message::{Caller, Error, Name, Result, TargetKind, topic};
use crate::stored::{Addressee, Cancellation, Fact, FactKey};

/// How many dropped subscriptions `status` goes on reporting.
const DROPPED_KEPT: usize = 100;

#[derive(Default)]
pub(super) struct Topics {
    /// By namespace, then pattern.
    subscribers: BTreeMap<Name, BTreeMap<String, BTreeSet<Name>>>,
    /// By namespace, in words.
    pub dropped: Vec<(Name, String)>,
}

impl Topics {
    pub fn add(&mut self, namespace: &Name, pattern: &str, agent: &Name) {
        self.subscribers
            .entry(namespace.clone())
            .or_default()
            .entry(pattern.into())
            .or_default()
            .insert(agent.clone());
    }

    fn remove(&mut self, namespace: &Name, pattern: &str, agent: &Name) {
        let Some(patterns) = self.subscribers.get_mut(namespace) else { return };
        if patterns.get_mut(pattern).is_some_and(|agents| agents.remove(agent) && agents.is_empty())
        {
            patterns.remove(pattern);
        }
    }

    /// Whether any pattern starts with this text.
    pub fn has_any(&self, namespace: &str, prefix: &str) -> bool {
        let first = self
            .subscribers
            .get(namespace)
            .and_then(|patterns| patterns.range(prefix.to_owned()..).next());
        first.is_some_and(|(pattern, _)| pattern.starts_with(prefix))
    }

    /// It follows the topic word by word, and only down prefixes that some pattern has.
    pub fn subscribers(&self, namespace: &str, topic: &str) -> BTreeSet<Name> {
        let Some(patterns) = self.subscribers.get(namespace) else { return BTreeSet::new() };
        let is_prefix = |prefix: &String| self.has_any(namespace, prefix);
        let (mut prefixes, mut matching) = (vec![String::new()], Vec::new());
        for (place, word) in topic.split('.').enumerate() {
            let dot = if place == 0 { "" } else { "." };
            // A leading wildcard does not reach the bus's own topics.
            let is_open = place > 0 || !word.starts_with('$');
            matching.extend(
                prefixes.iter().filter(|_| is_open).map(|prefix| format!("{prefix}{dot}>")),
            );
            let words = [Some(word), is_open.then_some("*")];
            let longer = prefixes.iter().flat_map(|prefix| {
                words.iter().flatten().map(move |word| format!("{prefix}{dot}{word}"))
            });
            prefixes = longer.filter(is_prefix).collect();
        }
        matching
            .iter()
            .chain(&prefixes)
            .filter_map(|pattern| patterns.get(pattern))
            .flatten()
            .cloned()
            .collect()
    }
}

impl Broker {
    pub(super) fn check_pattern(&self, caller: &Caller, pattern: &str) -> Result<()> {
        self.settings.check_name("a subscription", pattern)?;
        if pattern.starts_with('$') && !pattern.starts_with(topic::CONTEXT) {
            caller.require_admin()?;
        }
        let is_misplaced = |(from_end, word): (usize, &str)| {
            word.contains(['*', '>']) && word != "*" && (word != ">" || from_end > 0)
        };
        match pattern.rsplit('.').enumerate().any(is_misplaced) {
            true => Err(Error::Invalid(format!(
                "the subscription {pattern:?}: `*` stands for one whole word, and `>` for all the last ones"
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn subscribe(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        pattern: &str,
    ) -> Result<()> {
        let agent = self.agents[self.agents.of_caller(caller)?].name.clone();
        self.check_pattern(caller, pattern)?;
        self.topics.add(&caller.namespace, pattern, &agent);
        self.note(
            turn,
            Fact::Subscription {
                namespace: caller.namespace.clone(),
                agent,
                pattern: pattern.into(),
            },
        );
        Ok(())
    }

    pub(super) fn unsubscribe(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        pattern: &str,
    ) -> Result<()> {
        let agent = self.agents[self.agents.of_caller(caller)?].name.clone();
        self.end_subscription(turn, &caller.namespace, &agent, pattern.into());
        Ok(())
    }

    fn end_subscription(&mut self, turn: &mut Turn, namespace: &Name, agent: &Name, pattern: Name) {
        self.topics.remove(namespace, &pattern, agent);
        self.retract(
            turn,
            FactKey::Subscription { namespace: namespace.clone(), agent: agent.clone(), pattern },
        );
    }

    pub(super) fn subscriptions(&self, namespace: &Name, agent: &Name) -> Vec<Name> {
        let first = FactKey::Subscription {
            namespace: namespace.clone(),
            agent: agent.clone(),
            pattern: "".into(),
        };
        let own = |fact: &Fact| match fact {
            Fact::Subscription { namespace: of, agent: by, pattern }
                if (of, by) == (namespace, agent) =>
            {
                Some(pattern.clone())
            }
            _ => None,
        };
        self.ledger.facts_from(first).map_while(own).collect()
    }

    /// Ends the subscriptions of an agent that has stayed away, with the copies that piled up for it.
    pub(super) fn drop_subscriptions(
        &mut self,
        turn: &mut Turn,
        namespace: &Name,
        agent: &Name,
    ) -> Result<()> {
        let patterns = self.subscriptions(namespace, agent);
        if patterns.is_empty() {
            return Ok(());
        }
        patterns
            .iter()
            .for_each(|pattern| self.end_subscription(turn, namespace, agent, pattern.clone()));
        let key = Addressee {
            namespace: namespace.clone(),
            kind: TargetKind::Agent,
            name: agent.clone(),
        }
        .key();
        self.start_cancelling(turn, Cancellation::Addressee { key, only_copies: true }, None);
        let words = format!(
            "agent {agent} stayed away past retention, so its subscriptions were dropped: {}",
            patterns.join(", ")
        );
        self.topics.dropped.drain(..self.topics.dropped.len().saturating_sub(DROPPED_KEPT));
        self.topics.dropped.push((namespace.clone(), words));
        let what =
            json!({"event": "subscriptions_dropped", "agent": agent, "subscriptions": patterns});
        self.notify_admins(turn, namespace, topic::ERRORS, what, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_stand_for_whole_words_and_never_for_the_buss_own_topics() {
        let (mut topics, namespace) = (Topics::default(), Name::from("n"));
        for pattern in ["a", "a.b", "a.*", "*.b", "a.>", ">", "*", "a.*.c", "ab", "$bus.>"] {
            topics.add(&namespace, pattern, &pattern.into());
        }
        let matching =
            |topic| topics.subscribers("n", topic).into_iter().collect::<Vec<_>>().join(" ");
        assert_eq!(matching("a"), "* > a");
        assert_eq!(matching("a.b"), "*.b > a.* a.> a.b");
        assert_eq!(matching("a.x.c"), "> a.*.c a.>");
        assert_eq!(matching("$bus.b"), "$bus.>");
        assert!(topics.subscribers("other", "a").is_empty());
    }
}
