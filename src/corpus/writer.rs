//! Writes a corpus file.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;

use super::file::{ArtifactFields, ContextFields, ContextWrapper, FORMAT, Header, is_compressed};
use super::{ContextLine, Line, Redactor};
use crate::message::{ContextChange, Data, Error, Json, Part, Result};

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
