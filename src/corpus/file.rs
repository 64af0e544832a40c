use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{ContextLine, Exchange, Line, Redactor, Values};
use crate::message::{Attachment, ContextChange, Data, Error, Json, Part, Result, present};

const FORMAT: u64 = 1;
/// Room for the largest message and result that any settings allow.
const LINE_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Header {
    tapebus_corpus: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ContextWrapper {
    context: ContextFields,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ContextFields {
    conversation_id: String,
    snapshot_version: u64,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    state: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    append: Option<Json>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ArtifactFields {
    artifact: Attachment,
    parts: u64,
    /// Text stays readable, and open to redaction.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<Data>,
}

/// Reads a corpus, a line at a time. An error names the line and the field.
pub struct Reader {
    values: Values,
    has_header: bool,
}

impl Reader {
    /// Reads from a file.
    pub fn open(path: &Path) -> Result<Self> {
        File::open(path)
            .map(Self::new)
            .map_err(|error| Error::io(format_args!("open {}", path.display()), error))
    }

    /// Reads from anything.
    pub fn new(input: impl Read + Send + 'static) -> Self {
        Self { values: Values::new(input, LINE_BYTES), has_header: false }
    }

    /// `None` for a header. There may be several, since corpora can be joined end to end.
    fn parse(&mut self, value: &Json) -> Result<Option<Line>> {
        let exchange = match value.parse::<Exchange>() {
            Ok(exchange) if self.has_header => return checked(exchange).map(Some),
            other => other,
        };
        let has = |wanted: &str| {
            value.members().is_some_and(|members| members.iter().any(|(name, _)| name == wanted))
        };
        if has("tapebus_corpus") {
            self.has_header = true;
            return match value.parse::<Header>()?.tapebus_corpus {
                FORMAT => Ok(None),
                other => Err(Error::Invalid(format!(
                    "the corpus has format {other}, and this release reads format {FORMAT}"
                ))),
            };
        }
        if !self.has_header {
            return Err(Error::Invalid(format!(
                r#"a corpus starts with {{"tapebus_corpus":{FORMAT}}}"#
            )));
        }
        if has("artifact") {
            let ArtifactFields { artifact, parts, text, base64 } = value.parse()?;
            let data = text
                .map(|text| Data(text.into()))
                .xor(base64)
                .ok_or_else(|| Error::Invalid("expected one of `text` and `base64`".into()))?;
            return Ok(Some(Line::Artifact(Part { artifact, parts, data })));
        }
        if has("message") || !has("context") {
            return exchange.and_then(checked).map(Some);
        }
        let ContextFields { conversation_id, snapshot_version, state, append } =
            value.parse::<ContextWrapper>()?.context;
        let change = match (state, append) {
            (Some(state), None) => ContextChange::State(state),
            (None, Some(addition)) => ContextChange::Append(addition),
            _ => {
                return Err(Error::Invalid("context: expected one of `state` and `append`".into()));
            }
        };
        Ok(Some(Line::Context(ContextLine { conversation_id, snapshot_version, change })))
    }
}

fn checked(exchange: Exchange) -> Result<Line> {
    match exchange {
        Exchange { result: Some(_), error: Some(_), .. } => {
            Err(Error::Invalid("a message has a `result` or an `error`, not both".into()))
        }
        _ if exchange.message.id.is_empty() => {
            Err(Error::Invalid("message: missing field `id`".into()))
        }
        _ => Ok(Line::Message(Box::new(exchange))),
    }
}

impl Iterator for Reader {
    /// A line, with its number in the file.
    type Item = Result<(u64, Line)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let parsed = self.values.next()?.and_then(|(number, value)| {
                let line = self
                    .parse(&value)
                    .map_err(|error| error.within(format_args!("line {number}")))?;
                Ok(line.map(|line| (number, line)))
            });
            if let Some(line) = parsed.transpose() {
                return Some(line);
            }
        }
    }
}

/// Writes a corpus, with credentials replaced by stable placeholders.
///
/// A file appears, or is replaced, only on [`Writer::finish`].
pub struct Writer {
    out: BufWriter<Box<dyn Write + Send>>,
    /// The file being written, and the name that it will take.
    draft: Option<(NamedTempFile, PathBuf)>,
    redactor: Redactor,
}

impl Writer {
    /// Writes to a file.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |error| Error::io(format_args!("write {}", path.display()), error);
        // Renaming over a device or a pipe would destroy it, and over a link would break it.
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return Self::new(File::create(path).map_err(failed)?);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
        let draft = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(failed)?;
        let writer = Self::new(draft.reopen().map_err(failed)?)?;
        Ok(Self { draft: Some((draft, path)), ..writer })
    }

    /// Writes to anything.
    pub fn new(out: impl Write + Send + 'static) -> Result<Self> {
        let mut writer = Self {
            out: BufWriter::with_capacity(1 << 16, Box::new(out)),
            draft: None,
            redactor: Redactor::default(),
        };
        writer.put(&Header { tapebus_corpus: FORMAT })?;
        Ok(writer)
    }

    /// Adds a line.
    pub fn write(&mut self, line: Line) -> Result<()> {
        match line {
            Line::Message(exchange) => self.put(&exchange),
            Line::Artifact(Part { artifact, parts, data }) => {
                let (text, base64) = match String::from_utf8(data.0) {
                    Ok(text) => (Some(text), None),
                    Err(binary) => (None, Some(Data(binary.into_bytes()))),
                };
                let line = ArtifactFields { artifact, parts, text, base64 };
                // Base64 can look like a key by chance, and a placeholder would spoil it.
                if line.text.is_some() {
                    self.put(&line)
                } else {
                    writeln!(self.out, "{}", Json::of(&line)).map_err(write_failed)
                }
            }
            Line::Context(ContextLine { conversation_id, snapshot_version, change }) => {
                let (state, append) = match change {
                    ContextChange::State(state) => (Some(state), None),
                    ContextChange::Append(addition) => (None, Some(addition)),
                };
                self.put(&ContextWrapper {
                    context: ContextFields { conversation_id, snapshot_version, state, append },
                })
            }
        }
    }

    fn put(&mut self, line: &impl Serialize) -> Result<()> {
        let line = self.redactor.redact(&Json::of(line));
        writeln!(self.out, "{line}").map_err(write_failed)
    }

    /// Makes the corpus whole and durable, and returns how many credentials were replaced.
    pub fn finish(mut self) -> Result<u64> {
        self.out.flush().map_err(write_failed)?;
        if let Some((draft, path)) = self.draft {
            draft.as_file().sync_all().map_err(write_failed)?;
            draft.persist(path).map_err(|error| write_failed(error.error))?;
        }
        Ok(self.redactor.replaced())
    }
}

fn write_failed(error: io::Error) -> Error {
    Error::io("write the corpus", error)
}
