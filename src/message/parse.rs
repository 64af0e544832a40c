//! Reading users' input so that an error names the field.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Error, Json, Result};

pub(crate) fn from_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|untraced| {
        // Tracking the path slows parsing, so it is done only to explain a failure.
        let mut reader = serde_json::Deserializer::from_str(text);
        let (path, error) = match serde_path_to_error::deserialize::<_, T>(&mut reader) {
            Err(traced) => (traced.path().to_string(), traced.into_inner()),
            Ok(_) => (String::new(), untraced),
        };
        let whole = error.to_string();
        let position = format!(" at line {} column {}", error.line(), error.column());
        let problem = if error.is_data() { whole.trim_end_matches(&position) } else { &whole };
        explain(path, problem)
    })
}

/// An error names the line and the key.
pub(crate) fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    let located = |path: String, error: &toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or("");
        let line = before.matches('\n').count() + 1;
        Error::Invalid(format!("line {line}: {}", explain(path, error.message())))
    };
    let document =
        toml::Deserializer::parse(text).map_err(|error| located(String::new(), &error))?;
    serde_path_to_error::deserialize(document)
        .map_err(|error| located(error.path().to_string(), error.inner()))
}

/// Reads a file and parses its text. Either error names the file.
pub(crate) fn from_file<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
    parse(&text).map_err(|error| error.within(path.display()))
}

/// Words a serde error: the path first, and for an unknown name the nearest known one.
fn explain(path: impl Display, problem: &str) -> Error {
    let problem = with_nearest_name(problem).unwrap_or_else(|| problem.to_owned());
    match path.to_string().as_str() {
        "" | "." | "?" => Error::Invalid(problem),
        path => Error::Invalid(format!("{path}: {problem}")),
    }
}

fn with_nearest_name(problem: &str) -> Option<String> {
    let (complaint, known) = problem.strip_prefix("unknown ")?.rsplit_once("`, expected ")?;
    let nearest = nearest(complaint.split_once('`')?.1, known.split('`').skip(1).step_by(2))?;
    Some(format!("unknown {complaint}`; the nearest known one is `{nearest}`"))
}

pub(crate) fn nearest<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.to_lowercase().chars().take(64).collect();
    let likeness = |name: &&str| strsim::jaro_winkler(&given, name);
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Lets one name stand for a list of one.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a name or a list of names")]
    enum Names {
        One(String),
        Many(Option<Vec<String>>),
    }
    Ok(match Names::deserialize(deserializer)? {
        Names::One(name) => vec![name],
        Names::Many(names) => names.unwrap_or_default(),
    })
}

/// Lets `null` stand for an absent field, as most languages write one.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// For fields that the bus sets, whatever was sent.
pub(super) fn if_readable<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: serde::de::DeserializeOwned,
{
    Ok(serde_json::from_str(Box::<RawValue>::deserialize(deserializer)?.get()).ok())
}

/// For fields where `null` is a value, and differs from leaving the field out.
pub(crate) fn present<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}
