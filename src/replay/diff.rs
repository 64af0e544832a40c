//! Finds where two JSON documents differ, less what the user ignores.

use std::fmt::{self, Write};

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_json::Value;
use serde_json_path::{JsonPath, PathElement};

use crate::message::{Error, Json, Result};

/// One place where the new version departs from the recording.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The place, as a JSONPath that `--ignore` accepts.
    pub path: String,
    /// What the recording has there, if anything.
    pub expected: Option<Json>,
    /// What the new version has there, if anything.
    pub actual: Option<Json>,
    /// What kind of difference it is, where the two values alone do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<&'static str>,
}

/// A place in a document.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Place(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Step {
    Name(String),
    Index(usize),
}

impl Place {
    pub fn member(&self, name: &str) -> Self {
        Self([&self.0[..], &[Step::Name(name.into())]].concat())
    }

    pub fn item(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('$')?;
        self.0.iter().try_for_each(|step| match step {
            Step::Index(index) => write!(f, "[{index}]"),
            Step::Name(name) if is_plain(name) => write!(f, ".{name}"),
            Step::Name(name) => write!(f, "[{}]", Json::of(name)),
        })
    }
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[derive(Default)]
pub(super) struct Rules {
    ignored: Vec<JsonPath>,
}

impl Rules {
    pub fn ignore(&mut self, path: &str) -> Result<()> {
        let parsed = JsonPath::parse(path);
        let parsed = parsed.map_err(|error| {
            Error::Invalid(format!("{path:?} is no JSONPath, such as $.result.text: {error}"))
        })?;
        self.ignored.push(parsed);
        Ok(())
    }

    /// The places that the rules leave out of a document.
    pub fn mask(&self, document: impl FnOnce() -> Json) -> Mask {
        if self.ignored.is_empty() {
            return Mask::default();
        }
        let value = lossy(&document(), Json::DEEPEST_INSPECTED);
        let located = self.ignored.iter().flat_map(|path| path.query_located(&value));
        let step = |element: &PathElement| match element {
            PathElement::Name(name) => Step::Name((*name).to_owned()),
            PathElement::Index(index) => Step::Index(*index),
        };
        Mask(located.map(|node| node.location().iter().map(step).collect()).collect())
    }
}

/// JSONPath works on parsed values. What those cannot hold, such as `1e999`, is still a place.
fn lossy(json: &Json, levels: usize) -> Value {
    serde_json::from_str(json.as_str()).unwrap_or_else(|_| match (json.members(), json.items()) {
        _ if levels == 0 => Value::Null,
        (Some(members), _) => {
            members.iter().map(|(name, value)| (name.clone(), lossy(value, levels - 1))).collect()
        }
        (_, Some(items)) => items.iter().map(|item| lossy(item, levels - 1)).collect(),
        _ => Value::Null,
    })
}

#[derive(Default)]
pub(super) struct Mask(HashSet<Vec<Step>>);

impl Mask {
    pub fn covers(&self, place: &Place) -> bool {
        !self.0.is_empty() && (0..=place.0.len()).any(|length| self.0.contains(&place.0[..length]))
    }
}

/// One side of a comparison: a value, where it is in its own document, and that document's mask.
#[derive(Clone)]
pub(super) struct Side<'a> {
    pub value: Option<Json>,
    pub place: Place,
    pub mask: &'a Mask,
}

impl Side<'_> {
    fn member(&self, name: &str, value: Option<Json>) -> Self {
        Self { value, place: self.place.member(name), mask: self.mask }
    }

    fn item(&self, index: usize, value: Option<Json>) -> Self {
        Self { value, place: self.place.item(index), mask: self.mask }
    }

    fn is_ignored(&self) -> bool {
        self.value.is_some() && self.mask.covers(&self.place)
    }
}

/// Lists the deepest places that differ, by their paths on the expected side.
pub(super) fn compare(expected: &Side, actual: &Side) -> Vec<Difference> {
    if expected.value == actual.value || expected.is_ignored() || actual.is_ignored() {
        return Vec::new();
    }
    if let (Some(old), Some(new)) = (&expected.value, &actual.value) {
        let may_descend = expected.place.0.len() < Json::DEEPEST_INSPECTED;
        if let Some((old, new)) = old.members().zip(new.members()).filter(|_| may_descend) {
            let (before, after): (HashMap<_, _>, HashMap<_, _>) =
                (old.iter().cloned().collect(), new.iter().cloned().collect());
            let names = old
                .iter()
                .chain(new.iter().filter(|(name, _)| !before.contains_key(name)))
                .map(|(name, _)| name);
            let differ = |name: &String| {
                compare(
                    &expected.member(name, before.get(name).cloned()),
                    &actual.member(name, after.get(name).cloned()),
                )
            };
            return names.flat_map(differ).collect();
        }
        if let Some((old, new)) = old.items().zip(new.items()).filter(|_| may_descend) {
            let differ = |at| {
                compare(
                    &expected.item(at, old.get(at).cloned()),
                    &actual.item(at, new.get(at).cloned()),
                )
            };
            return (0..old.len().max(new.len())).flat_map(differ).collect();
        }
        if old.same_value(new) {
            return Vec::new();
        }
    }
    vec![Difference {
        path: expected.place.to_string(),
        expected: expected.value.clone(),
        actual: actual.value.clone(),
        note: None,
    }]
}
