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
    /// Reads from a file, which is compressed if its name ends in `.zst`.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::io(format_args!("open {}", path.display()), error);
        let file = File::open(path).map_err(failed)?;
        Ok(if is_compressed(path) {
            Self::new(zstd::Decoder::new(file).map_err(failed)?)
        } else {
            Self::new(file)
        })
    }

    /// Reads from anything.
    pub fn new(input: impl Read + Send + 'static) -> Self {
        Self { values: Values::new(input, LINE_BYTES), has_header: false }
    }

    /// The next line's number, text and meaning.
    pub(crate) fn read(&mut self) -> Result<Option<(u64, Json, Line)>> {
        while let Some((number, text)) = self.values.next().transpose()? {
            let line =
                self.parse(&text).map_err(|error| error.within(format_args!("line {number}")))?;
            if let Some(line) = line {
                return Ok(Some((number, text, line)));
            }
        }
        Ok(None)
    }

    /// `None` for a header. There may be several, since corpora can be joined end to end.
    fn parse(&mut self, value: &Json) -> Result<Option<Line>> {
        let line = parse_line(value);
        if self.has_header && line.is_ok() {
            return line.map(Some);
        }
        if value.member("tapebus_corpus").is_some() {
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
        line.map(Some)
    }
}

pub(crate) fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "zst")
}

/// Any line but a header.
pub(crate) fn parse_line(value: &Json) -> Result<Line> {
    let exchange = serde_json::from_str(value.as_str());
    if let Ok(exchange) = exchange {
        return checked(exchange);
    }
    let members = value.members().unwrap_or_default();
    let has = |wanted: &str| members.iter().any(|(name, _)| name == wanted);
    if has("artifact") {
        let ArtifactFields { artifact, parts, text, base64 } = value.parse()?;
        let data = text
            .map(|text| Data(text.into()))
            .xor(base64)
            .ok_or_else(|| Error::Invalid("expected one of `text` and `base64`".into()))?;
        return Ok(Line::Artifact(Part { artifact, parts, data }));
    }
    if has("message") || !has("context") {
        return value.parse().and_then(checked);
    }
    let ContextFields { conversation_id, snapshot_version, state, append } =
        value.parse::<ContextWrapper>()?.context;
    let change = match (state, append) {
        (Some(state), None) => ContextChange::State(state),
        (None, Some(addition)) => ContextChange::Append(addition),
        _ => return Err(Error::Invalid("context: expected one of `state` and `append`".into())),
    };
    Ok(Line::Context(ContextLine { conversation_id, snapshot_version, change }))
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
        self.read().map(|read| read.map(|(number, _, line)| (number, line))).transpose()
    }
}

/// Writes a corpus, with credentials replaced by stable placeholders.
///
/// A file appears, or is replaced, only on [`Writer::finish`].
pub struct Writer {
    out: BufWriter<Output>,
    /// The file being written, and the name that it will take.
    draft: Option<(NamedTempFile, PathBuf)>,
    redactor: Redactor,
}

enum Output {
    Plain(Box<dyn Write + Send>),
    Compressed(zstd::Encoder<'static, File>),
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(out) => out.write(bytes),
            Self::Compressed(out) => out.write(bytes),
        }
    }

    /// It is flushed once, at its end.
    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(out) => out.flush(),
            Self::Compressed(out) => out.do_finish(),
        }
    }
}

impl Writer {
    /// Writes to a file, which is compressed if its name ends in `.zst`.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |error| Error::io(format_args!("write {}", path.display()), error);
        let start = |file| match is_compressed(path) {
            true => Self::start(Output::Compressed(zstd::Encoder::new(file, 0).map_err(failed)?)),
            false => Self::new(file),
        };
        let existing = fs::metadata(path).ok();
        // Renaming over a device or a pipe would destroy it, and over a link would break it.
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return start(File::create(path).map_err(failed)?);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
        let draft = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(failed)?;
        let writer = start(draft.reopen().map_err(failed)?)?;
        existing
            .map_or(Ok(()), |existing| draft.as_file().set_permissions(existing.permissions()))
            .map_err(failed)?;
        Ok(Self { draft: Some((draft, path)), ..writer })
    }

    /// Writes to anything.
    pub fn new(out: impl Write + Send + 'static) -> Result<Self> {
        Self::start(Output::Plain(Box::new(out)))
    }

    fn start(out: Output) -> Result<Self> {
        let mut writer = Self {
            out: BufWriter::with_capacity(1 << 16, out),
            draft: None,
            redactor: Redactor::default(),
        };
        writer.put(&Header { tapebus_corpus: FORMAT })?;
        Ok(writer)
    }

    /// Also replaces whatever these regular expressions match in users' text, or the first group of
    /// one that has groups.
    pub fn redacting(self, patterns: &[String]) -> Result<Self> {
        Ok(self.redacting_as(Redactor::with(patterns)?))
    }

    pub(crate) fn redacting_as(self, redactor: Redactor) -> Self {
        Self { redactor, ..self }
    }

    /// Adds a line.
    pub fn write(&mut self, mut line: Line) -> Result<()> {
        self.redactor.mask_line(&mut line);
        match line {
            Line::Message(exchange) => self.put(&exchange),
            Line::Artifact(Part { artifact, parts, data }) => {
                let (text, base64) = match String::from_utf8(data.0) {
                    Ok(text) => (Some(text), None),
                    Err(binary) => (None, Some(Data(binary.into_bytes()))),
                };
                let line = ArtifactFields { artifact, parts, text, base64 };
                // Base64 can look like a key by chance, and a placeholder would spoil it.
                if line.text.is_some() { self.put(&line) } else { self.copy(&Json::of(&line)) }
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
        let line = self.redactor.redact_credentials(&Json::of(line));
        self.copy(&line)
    }

    /// Adds a line just as it is.
    pub(crate) fn copy(&mut self, line: &Json) -> Result<()> {
        writeln!(self.out, "{line}").map_err(write_failed)
    }

    /// Makes the corpus whole and durable, and returns how many credentials were replaced.
    pub fn finish(self) -> Result<u64> {
        Self::finish_all(vec![self])
    }

    /// No file is replaced until all are written.
    pub(crate) fn finish_all(mut writers: Vec<Self>) -> Result<u64> {
        for Self { out, draft, .. } in &mut writers {
            out.flush().map_err(write_failed)?;
            draft
                .iter()
                .try_for_each(|(draft, _)| draft.as_file().sync_all())
                .map_err(write_failed)?;
        }
        for (draft, path) in writers.iter_mut().filter_map(|writer| writer.draft.take()) {
            draft.persist(path).map_err(|error| write_failed(error.error))?;
        }
        Ok(writers.iter().map(|writer| writer.redactor.replaced()).sum())
    }
}

fn write_failed(error: io::Error) -> Error {
    Error::io("write the corpus", error)
}
