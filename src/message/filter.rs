use jiff::Timestamp;
use serde::de::{IntoDeserializer, value};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Counts, Report, Selection, Seq, State};

/// Which messages to take. Each part that is set narrows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Filter {
    /// Of this trace.
    pub trace_id: Option<String>,
    /// Sent in this scope.
    pub scope_id: Option<String>,
    /// Of this type.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// Sent to a target of this name.
    pub target: Option<String>,
    /// Last handled by this agent.
    pub agent: Option<String>,
    /// In one of these states. In JSON, `in_flight` stands for `delivered`, `received` and `accepted`.
    #[serde(deserialize_with = "named_states")]
    #[cfg_attr(feature = "server", schemars(with = "Vec<NamedStates>"))]
    pub states: Vec<State>,
    /// With all of these tags, each a name and a value.
    pub tags: Vec<(String, String)>,
    /// Published at this time or later.
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub since: Option<Timestamp>,
    /// Published before this time.
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub until: Option<Timestamp>,
    /// Only dead letters.
    pub dead: bool,
}

impl Filter {
    /// Whether it takes this message.
    pub fn matches(&self, report: &Report) -> bool {
        let message = &report.message;
        self.admits(
            report.state,
            report.is_step,
            report.attempts.last().map(|attempt| &*attempt.agent),
            &message.target.name,
        ) && self.trace_id.as_ref().is_none_or(|trace| message.trace_id.as_ref() == Some(trace))
            && self.scope_id.as_ref().is_none_or(|scope| message.scope_id.as_ref() == Some(scope))
            && self.kind.as_ref().is_none_or(|kind| message.kind == **kind)
            && self.tags.iter().all(|(name, value)| message.tags.get(name) == Some(value))
            && self.since.is_none_or(|since| message.created_at >= Some(since))
            && self.until.is_none_or(|until| message.created_at < Some(until))
    }

    /// The part of it that can be told without reading a message.
    pub(crate) fn admits(
        &self,
        state: State,
        is_step: bool,
        agent: Option<&str>,
        target: &str,
    ) -> bool {
        (self.states.is_empty() || self.states.contains(&state))
            && (!self.dead || (state == State::Dead && !is_step))
            && self.agent.as_deref().is_none_or(|wanted| agent == Some(wanted))
            && self.target.as_deref().is_none_or(|wanted| target == wanted)
    }

    /// The part of it that an index serves, which a message's calls pass if it does.
    pub(crate) fn indexed(&self) -> Self {
        Self { trace_id: self.trace_id.clone(), scope_id: self.scope_id.clone(), ..Self::default() }
    }

    pub(crate) fn reads_envelopes(&self) -> bool {
        self.kind.is_some() || !self.tags.is_empty() || self.since.is_some() || self.until.is_some()
    }

    pub(crate) fn takes_finished(&self) -> bool {
        !self.dead
            && (self.states.is_empty()
                || self.states.iter().any(|state| matches!(state, State::Done | State::Cancelled)))
    }
}

impl From<Selection> for Filter {
    fn from(select: Selection) -> Self {
        Self { dead: select == Selection::Dead, ..Self::default() }
    }
}

/// What one name in a filter's `states` stands for.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct NamedStates(Vec<State>);

impl NamedStates {
    pub const IN_FLIGHT: &str = "in_flight";
}

impl TryFrom<String> for NamedStates {
    type Error = value::Error;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name == Self::IN_FLIGHT {
            return Ok(Self(vec![State::Delivered, State::Received, State::Accepted]));
        }
        State::deserialize(name.into_deserializer()).map(|state| Self(vec![state]))
    }
}

fn named_states<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<State>, D::Error> {
    Ok(Vec::deserialize(input)?.into_iter().flat_map(|NamedStates(states)| states).collect())
}

/// Which page of a search.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Paging {
    /// The last page's `next`.
    pub cursor: Option<Seq>,
    /// The most messages that it holds, up to 256.
    pub limit: Option<usize>,
    /// Whether the newest come first.
    pub newest_first: bool,
    /// Whether long payloads and results are cut short, as strings.
    pub brief: bool,
}

/// Part of a count.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Counted {
    /// The messages of this part.
    pub messages: Counts,
    /// Where the next part starts, unless this is the last.
    pub next: Option<Seq>,
}

#[cfg(test)]
mod tests {
    use super::State::{Accepted, Dead, Delivered, Received};
    use super::*;
    use crate::message::from_json;

    #[test]
    fn in_flight_stands_for_three_states_and_a_mistake_is_named() {
        let filter: Filter = from_json(r#"{"states":["dead","in_flight"]}"#).unwrap();
        assert_eq!(filter.states, [Dead, Delivered, Received, Accepted]);
        assert_eq!(
            from_json::<Filter>(r#"{"states":["dead","qeued"]}"#).unwrap_err().to_string(),
            "states[1]: unknown variant `qeued`; the nearest known one is `queued`"
        );
    }
}
