use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::corpus::is_compressed;
use crate::message::{Result, from_file, from_toml, one_or_many};

/// What counts in a replay. The keys of a rules file are these fields' names.
///
/// A *path* is a JSONPath in `{"result" or "error", "sent": [{"type", "target", "payload"}]}`, and
/// leads on into JSON inside strings. A *target* is the name that a call is sent to, in which `*`
/// stands for any text, or else `type:` and a message type.
///
/// ```
/// let rules = tapebus::replay::Rules::from_toml(r#"
///     only = ["refund", "book_*"]
///     ignore = "$.result.content"
///     tolerance."$.sent[*].payload.amount" = 0.01
/// "#)?;
/// # Ok::<(), tapebus::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rules {
    /// If any targets are given, only calls to those count.
    #[serde(deserialize_with = "one_or_many")]
    pub only: Vec<String>,
    /// Targets whose calls do not count. They are still answered from the tape, where it has them.
    #[serde(deserialize_with = "one_or_many")]
    pub except: Vec<String>,
    /// Paths that are left out.
    #[serde(deserialize_with = "one_or_many")]
    pub ignore: Vec<String>,
    /// Paths of lists whose order is free.
    #[serde(deserialize_with = "one_or_many")]
    pub unordered: Vec<String>,
    /// Paths under which only types and members' names count.
    #[serde(deserialize_with = "one_or_many")]
    pub shape: Vec<String>,
    /// Paths whose differences a [judge](super::Replay::judge) decides.
    #[serde(deserialize_with = "one_or_many")]
    pub judged: Vec<String>,
    /// Regular expressions for generated ids, besides UUIDs.
    #[serde(deserialize_with = "one_or_many")]
    pub ids: Vec<String>,
    /// Targets that change nothing, so that a call to one may be answered from earlier in its
    /// conversation, and is then no difference.
    #[serde(deserialize_with = "one_or_many")]
    pub read_only: Vec<String>,
    /// Regular expressions for secrets of your own, to keep out of corpora and reports.
    #[serde(deserialize_with = "one_or_many")]
    pub redact: Vec<String>,
    /// By path, how far the numbers under it may move.
    pub tolerance: BTreeMap<String, f64>,
    /// By path, a regular expression that a changed text under it must match whole.
    pub pattern: BTreeMap<String, String>,
    /// By path, how alike the texts under it must be, from 0 to 1.
    pub similar: BTreeMap<String, f64>,
    /// By target, the result that every call to it gets. Those calls do not count.
    pub stub: BTreeMap<String, Value>,
}

impl Rules {
    /// Reads the text of a rules file.
    pub fn from_toml(text: &str) -> Result<Self> {
        from_toml(text)
    }

    /// Reads a rules file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        from_file(path.as_ref(), Self::from_toml)
    }

    /// Where a corpus's own rules are: `NAME.rules.toml` for `NAME.jsonl` or `NAME.jsonl.zst`.
    pub fn path_beside(corpus: &Path) -> PathBuf {
        let plain = if is_compressed(corpus) { &corpus.with_extension("") } else { corpus };
        plain.with_extension("rules.toml")
    }

    /// A corpus's own rules, or none if it has no such file.
    pub fn beside(corpus: &Path) -> Result<Self> {
        Some(Self::path_beside(corpus))
            .filter(|path| path.exists())
            .map_or(Ok(Self::default()), Self::load)
    }

    /// Adds more rules. Where both give a value for one path or target, the later counts.
    pub fn and(mut self, more: Self) -> Self {
        let Self {
            only,
            except,
            ignore,
            unordered,
            shape,
            judged,
            ids,
            read_only,
            redact,
            tolerance,
            pattern,
            similar,
            stub,
        } = more;
        self.only.extend(only);
        self.except.extend(except);
        self.ignore.extend(ignore);
        self.unordered.extend(unordered);
        self.shape.extend(shape);
        self.judged.extend(judged);
        self.ids.extend(ids);
        self.read_only.extend(read_only);
        self.redact.extend(redact);
        self.tolerance.extend(tolerance);
        self.pattern.extend(pattern);
        self.similar.extend(similar);
        self.stub.extend(stub);
        self
    }
}
