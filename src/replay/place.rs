//! Places in a document, and the values that JSONPath finds them in.

use std::fmt::{self, Write};

use serde_json::Value;
use serde_json_path::{JsonPath, PathElement};

use crate::message::Json;

#[derive(Clone, Debug, Default)]
pub(super) struct Place(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Name(String),
    Index(usize),
}

impl Place {
    pub fn of_call(index: usize) -> Self {
        Self(vec![Step::Name("sent".into()), Step::Index(index)])
    }

    pub fn then(&self, step: Step) -> Self {
        Self([&self.0[..], &[step]].concat())
    }

    pub fn find(path: &JsonPath, document: &Value) -> Vec<Self> {
        let step = |element: &PathElement| match element {
            PathElement::Name(name) => Step::Name((*name).to_owned()),
            PathElement::Index(index) => Step::Index(*index),
        };
        path.query_located(document)
            .locations()
            .map(|found| Self(found.iter().map(step).collect()))
            .collect()
    }

    /// A JSONPath to all places like it: in any item of a list, and in any call to this target.
    pub fn generalised(&self, target: Option<&str>) -> String {
        let steps = self.0.iter().enumerate().map(|(depth, step)| match (step, target) {
            (Step::Index(_), Some(target)) if depth == 1 => {
                format!("[?@.target.name=={}]", Json::of(&target))
            }
            (Step::Index(_), _) => "[*]".into(),
            (name, _) => name.to_string(),
        });
        format!("${}", steps.collect::<String>())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('$')?;
        self.0.iter().try_for_each(|step| step.fmt(f))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match self {
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Name(name) if is_plain(name) => write!(f, ".{name}"),
            Self::Name(name) => write!(f, "[{}]", Json::of(name)),
        }
    }
}

pub(super) fn text_of(json: &Json) -> Option<String> {
    serde_json::from_str(json.as_str()).ok()
}

/// The object or array that a string holds, if it holds one.
pub(super) fn inside(text: &str) -> Option<Json> {
    text.trim_start().starts_with(['{', '[']).then(|| text.parse().ok())?
}

/// A parsed copy, with the JSON inside its strings opened up. What a `Value` cannot hold, such as
/// `1e999`, is still a place.
pub(super) fn opened(json: &Json, levels: usize) -> Value {
    let Some(levels) = levels.checked_sub(1) else { return Value::Null };
    if let Some(members) = json.members() {
        return members.into_iter().map(|(name, value)| (name, opened(&value, levels))).collect();
    }
    if let Some(items) = json.items() {
        return items.iter().map(|item| opened(item, levels)).collect();
    }
    let plain: Value = serde_json::from_str(json.as_str()).unwrap_or_default();
    plain.as_str().and_then(inside).map_or(plain, |within| opened(&within, levels))
}
