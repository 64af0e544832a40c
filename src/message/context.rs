use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Json;

/// Points a message at a conversation's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ContextRef {
    /// The conversation. A new one starts as `{}`, at version 0.
    pub conversation_id: String,
    /// With none, the latest version is pinned at first delivery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_version: Option<u64>,
}

/// One immutable version of a conversation's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Context {
    /// The conversation.
    pub conversation_id: String,
    /// The version.
    pub snapshot_version: u64,
    /// The whole state at that version.
    pub state: Json,
}

/// How the next version of a context differs from the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ContextChange {
    /// Replaces the state.
    State(Json),
    /// Stores only an addition. An array extends a state that is an array. An object's arrays
    /// extend the state's arrays of the same names, and its other members are set.
    Append(Json),
}

/// A conversation's next version, written by compare-and-set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ContextWrite {
    /// The conversation.
    pub conversation_id: String,
    /// The version that must still be its latest. A new conversation is at 0.
    pub expected_version: u64,
    /// What changes.
    pub change: ContextChange,
    /// The new version's number, where it is to skip some.
    pub as_version: Option<u64>,
    /// Any string that is unique to this write, which makes it safe to repeat.
    pub id: Option<String>,
}

impl ContextChange {
    pub(crate) fn json(&self) -> &Json {
        match self {
            Self::State(json) | Self::Append(json) => json,
        }
    }

    /// The addition that turns `from` into exactly `to`, if there is one.
    pub(crate) fn addition(from: &Json, to: &Json) -> Option<Self> {
        let tail =
            |from: &Json, to: &Json| Some(Json::of(&to.items()?.strip_prefix(&*from.items()?)?));
        let addition = tail(from, to).or_else(|| {
            let before: HashMap<String, Json> = from.members()?.into_iter().collect();
            let changed =
                to.members()?.into_iter().filter(|(name, value)| before.get(name) != Some(value));
            Some(Json::object(changed.map(|(name, value)| {
                let added = before.get(&name).and_then(|old| tail(old, &value));
                (name, added.unwrap_or(value))
            })))
        })?;
        (Context::fold(from.clone(), std::slice::from_ref(&addition)) == *to)
            .then_some(Self::Append(addition))
    }
}

impl Context {
    pub(crate) fn empty_state() -> Json {
        Json::from_stored("{}")
    }

    /// The state after a run of additions, in time linear in its size.
    pub(crate) fn fold(state: Json, additions: &[Json]) -> Json {
        if additions.is_empty() {
            return state;
        }
        let all = || [&state].into_iter().chain(additions);
        let mut text = String::with_capacity(all().map(Json::size).sum());
        if state.is_array() {
            write_joined(&all().map(Json::as_str).collect::<Vec<_>>(), &mut text);
            return Json::from_stored(&text);
        }
        let mut members: Vec<(String, Vec<&str>)> = Vec::new();
        let mut places = HashMap::default();
        for (name, value) in all().filter_map(Json::member_texts).flatten() {
            let (place, value) =
                (*places.entry(name.clone()).or_insert(members.len()), value.get());
            match members.get_mut(place) {
                None => members.push((name, vec![value])),
                Some((_, parts)) if parts[0].starts_with('[') && value.starts_with('[') => {
                    parts.push(value)
                }
                Some((_, parts)) => *parts = vec![value],
            }
        }
        text.push('{');
        for (place, (name, parts)) in members.iter().enumerate() {
            text.extend([if place == 0 { "" } else { "," }, Json::of(name).as_str(), ":"]);
            write_joined(parts, &mut text);
        }
        Json::from_stored(&(text + "}"))
    }
}

/// One value as it is, or several arrays as one.
fn write_joined(parts: &[&str], out: &mut String) {
    if let [only] = parts {
        return out.push_str(only);
    }
    let insides = parts.iter().map(|array| &array[1..array.len() - 1]);
    out.push('[');
    for (place, inside) in insides.filter(|inside| !inside.is_empty()).enumerate() {
        out.extend([if place == 0 { "" } else { "," }, inside]);
    }
    out.push(']');
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(state: &str, additions: &[&str]) -> String {
        let additions: Vec<Json> = additions.iter().map(|text| text.parse().unwrap()).collect();
        Context::fold(state.parse().unwrap(), &additions).to_string()
    }

    #[test]
    fn additions_extend_arrays_and_set_other_members() {
        let folded = fold(r#"{"z":[1.0],"n":1}"#, &[r#"{"z":[],"n":2}"#, r#"{"z":[2,3],"a":[4]}"#]);
        assert_eq!(folded, r#"{"z":[1.0,2,3],"n":2,"a":[4]}"#);
        assert_eq!(fold("[]", &["[1]", "[[2]]"]), "[1,[2]]");
    }

    #[test]
    fn an_addition_is_found_only_where_it_gives_the_same_text() {
        let addition = |from: &str, to: &str| {
            ContextChange::addition(&from.parse().unwrap(), &to.parse().unwrap())
                .map(|change| change.json().to_string())
        };
        assert_eq!(
            addition(r#"{"a":[1],"n":1,"k":0}"#, r#"{"a":[1,2],"n":2,"k":0}"#).unwrap(),
            r#"{"a":[2],"n":2}"#
        );
        assert_eq!(addition(r#"{"a":[1,2]}"#, r#"{"a":[2]}"#), None);
        assert_eq!(addition(r#"{"a":1,"b":2}"#, r#"{"a":1}"#), None);
    }
}
