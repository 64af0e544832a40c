//! `record` and `import`: the two ways to make a corpus.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde::Serialize;
use tapebus::corpus::{self, Filter, Writer};

use crate::cli::options::{FilterOptions, Global, input};
use crate::cli::output::counted;

#[derive(Args)]
pub struct Output {
    /// The corpus to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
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
        Ok(if self.is_stdout() {
            Writer::new(io::stdout())?
        } else {
            Writer::create(&self.output)?
        })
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
        #[command(flatten)]
        output: Output,
    },
}

impl Import {
    pub fn run(self, global: &Global) -> Result<()> {
        let Self::OpenaiChat { file, messages_at, output } = self;
        let is_same_file = file
            .canonicalize()
            .is_ok_and(|file| output.output.canonicalize().is_ok_and(|output| output == file));
        anyhow::ensure!(
            !is_same_file,
            "the corpus would replace the transcripts; choose another name for -o"
        );
        let (input, mut writer) = (input(Some(&file))?, output.create()?);
        let imported = corpus::import_openai_chat(input, messages_at.as_deref(), &mut writer);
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
