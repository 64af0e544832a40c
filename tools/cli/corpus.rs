//! `record` and `import`, the two ways to make a corpus, and `resend`.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde::Serialize;
use tapebus::Filter;
use tapebus::corpus::{self, ChatImport, Pace, Reader, Writer};
use tapebus::replay::Rules;

use crate::cli::options::{FilterOptions, Global, input, name_and_value, require_apart, seconds};
use crate::cli::output::counted;

#[derive(Args)]
pub struct Output {
    /// The corpus to write, compressed if its name ends in .zst, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Also replace what this matches, as `redact` in the rules beside the corpus does; may be repeated
    #[arg(long, value_name = "REGEX")]
    redact: Vec<String>,
}

#[derive(Serialize)]
struct Summary<T> {
    #[serde(flatten)]
    counts: T,
    redacted: u64,
}

impl Output {
    fn is_stdout(&self) -> bool {
        self.output == Path::new("-")
    }

    fn create(&self) -> Result<Writer> {
        let writer = if self.is_stdout() {
            Writer::new(io::stdout())?
        } else {
            Writer::create(&self.output)?
        };
        Ok(writer
            .redacting(&[Rules::beside(&self.output)?.redact, self.redact.clone()].concat())?)
    }

    fn finish<T: Serialize>(
        &self,
        global: &Global,
        writer: Writer,
        counts: T,
        what: String,
    ) -> Result<()> {
        let summary = Summary { counts, redacted: writer.finish()? };
        let line = format!("wrote {what}; replaced {}", counted(summary.redacted, "credential"));
        if self.is_stdout() {
            eprintln!("{line}");
            return Ok(());
        }
        Ok(global.print(&summary, |_| vec![line])?)
    }
}

#[derive(Args)]
pub struct Record {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    filter: FilterOptions,
    /// Only dead letters
    #[arg(long)]
    dead: bool,
}

impl Record {
    pub async fn run(self, global: &Global) -> Result<()> {
        let mut filter = Filter::from(self.filter);
        filter.dead = self.dead;
        let (bus, mut writer) = (global.open().await?, self.output.create()?);
        let recorded = corpus::record(&bus, &filter, &mut writer).await?;
        let path = &self.output.output;
        anyhow::ensure!(
            recorded.messages > 0 || !path.is_file(),
            "no finished message matches, so {} is left as it was",
            path.display()
        );
        let what = format!(
            "{} and {}",
            counted(recorded.messages, "message"),
            counted(recorded.contexts, "context")
        );
        self.output.finish(global, writer, recorded, what)
    }
}

#[derive(Subcommand)]
pub enum Import {
    /// Transcripts in OpenAI's chat form: each answered user turn becomes a case for `assistant`
    OpenaiChat {
        /// JSON or JSON Lines, or - for standard input
        file: PathBuf,
        /// Where each transcript's array of messages is, such as '$[*].traj'
        #[arg(long, value_name = "JSONPATH")]
        messages_at: Option<String>,
        /// Take only transcripts whose record passes this JSONPath filter, such as '@.reward == 1'
        #[arg(long = "where", value_name = "FILTER")]
        only: Option<String>,
        /// Tag each case with a value from its transcript's record, such as 'task=$.task_id'; may be repeated
        #[arg(long, value_name = "NAME=JSONPATH", value_parser = name_and_value)]
        tag: Vec<(String, String)>,
        #[command(flatten)]
        output: Output,
    },
}

impl Import {
    pub fn run(self, global: &Global) -> Result<()> {
        let Self::OpenaiChat { file, messages_at, only, tag, output } = self;
        require_apart(&output.output, &file)?;
        let mut import = ChatImport::default();
        (import.messages_at, import.only, import.tags) = (messages_at, only, tag);
        let (input, mut writer) = (input(Some(&file))?, output.create()?);
        let imported = import.run(input, &mut writer);
        let imported = imported.with_context(|| file.display().to_string())?;
        let (cases, calls) =
            (counted(imported.cases, "case"), counted(imported.tool_calls, "tool call"));
        output.finish(
            global,
            writer,
            imported,
            format!("{cases} and {calls} from {}", counted(imported.conversations, "conversation")),
        )
    }
}

#[derive(Args)]
pub struct Resend {
    /// The corpus
    corpus: PathBuf,
    /// Keep the recorded gaps between messages, in place of full speed
    #[arg(long)]
    paced: bool,
    /// Go this many times as fast as recorded
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor, requires = "paced")]
    speed: f64,
    /// The longest wait between two messages
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds, requires = "paced")]
    max_gap: Duration,
}

impl Resend {
    pub async fn run(self, global: &Global) -> Result<()> {
        let recorded = Pace::Recorded { speed: self.speed, longest_gap: self.max_gap };
        let (reader, bus) = (Reader::open(&self.corpus)?, global.open_or_create().await?);
        let resent =
            corpus::resend(reader, &bus, if self.paced { recorded } else { Pace::Full }).await;
        Ok(global.print(&resent.with_context(|| self.corpus.display().to_string())?, |resent| {
            vec![format!(
                "sent {} in {:.1} s, with the tag resend={}",
                counted(resent.messages, "message"),
                resent.seconds,
                resent.run
            )]
        })?)
    }
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor| *factor > 0.0).ok_or("expected a positive number")
}
