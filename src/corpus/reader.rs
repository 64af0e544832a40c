//! Reads a corpus file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::file::{ArtifactFields, ContextFields, ContextWrapper, FORMAT, Header, is_compressed};
use super::{ContextLine, Exchange, Line, Values};
use crate::message::{ContextChange, Data, Error, Json, Part, Result};

/// Room for the largest message and result that any settings allow.
const LINE_BYTES: u64 = 1 << 30;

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
