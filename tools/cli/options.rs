//! Options that several commands share.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use tapebus::server::{Options, Server};
use tapebus::session::Program;
use tapebus::{Bus, Filter, Timestamp};
use tokio::signal::unix::{SignalKind, signal};

/// The program, and any arguments, that start this command again.
pub static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn launcher() -> (&'static OsString, &'static [OsString]) {
    LAUNCHER.get().and_then(|words| words.split_first()).expect("`main` was given one")
}

#[derive(Args)]
pub struct Global {
    /// The bus directory, or a server's URL with its token in TAPEBUS_TOKEN [default: .tapebus]
    #[arg(long, global = true, env = unless_empty("TAPEBUS_BUS"), value_name = "DIR|URL")]
    pub bus: Option<PathBuf>,
    /// The namespace to act in [default: the token's, or `default`]
    #[arg(long, global = true, env = unless_empty("TAPEBUS_NAMESPACE"), value_name = "NAME")]
    namespace: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

/// An empty variable counts as unset, as in the library. Clap would take it for an empty value.
fn unless_empty(variable: &'static str) -> Option<&'static str> {
    std::env::var_os(variable).is_none_or(|value| !value.is_empty()).then_some(variable)
}

impl Global {
    pub fn address(&self) -> &Path {
        self.bus.as_deref().unwrap_or(Path::new(".tapebus"))
    }

    /// Opens the bus, which must exist.
    pub async fn open(&self) -> Result<Bus> {
        self.connect(false, true).await
    }

    pub async fn open_or_create(&self) -> Result<Bus> {
        self.connect(true, true).await
    }

    /// Opens the directory in this process.
    pub async fn hold(&self) -> Result<Bus> {
        anyhow::ensure!(!self.is_url(), "--bus: this needs the directory itself, not a URL");
        self.connect(true, false).await
    }

    pub fn is_url(&self) -> bool {
        self.address().to_string_lossy().contains("://")
    }

    async fn connect(&self, may_create: bool, may_join: bool) -> Result<Bus> {
        let bus = Bus::builder(self.address())
            .create(may_create)
            .join(may_join)
            .wait(true)
            .session(false)
            .open()
            .await?;
        Ok(self.namespace.as_ref().map_or(Ok(bus.clone()), |namespace| bus.namespace(namespace))?)
    }
}

#[derive(Args)]
#[group(id = "filter", multiple = true)]
pub struct FilterOptions {
    /// Only this trace
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// Only messages in this scope
    #[arg(long, value_name = "ID")]
    scope: Option<String>,
    /// Only messages of this type
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// Only messages to a target of this name
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// Only what this agent handled last
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only messages with this tag; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    tag: Vec<(String, String)>,
    /// Only messages published at this time or later (RFC 3339)
    #[arg(long, value_name = "TIME")]
    since: Option<Timestamp>,
    /// Only messages published before this time (RFC 3339)
    #[arg(long, value_name = "TIME")]
    until: Option<Timestamp>,
}

impl From<FilterOptions> for Filter {
    fn from(options: FilterOptions) -> Self {
        let mut filter = Self::default();
        (filter.trace_id, filter.agent, filter.tags) = (options.trace, options.agent, options.tag);
        (filter.scope_id, filter.kind, filter.target) =
            (options.scope, options.kind, options.target);
        (filter.since, filter.until) = (options.since, options.until);
        filter
    }
}

pub fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let span = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    span.filter(|span| !span.is_zero()).ok_or("expected a positive number of seconds")
}

#[derive(Args)]
pub struct ProgramOptions {
    /// Run the program once for each message: the payload is its input, its output is the result,
    /// and a non-zero status fails. Status 75 is an outage, and 65 is not retried
    #[arg(long)]
    pub exec: bool,
    /// The agent's program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl ProgramOptions {
    pub fn program(&self) -> Program {
        Program::new(&self.command[0], &self.command[1..])
    }
}

/// Refuses to write over a file that is being read.
pub fn require_apart(output: &Path, input: &Path) -> Result<()> {
    let is_same = input
        .canonicalize()
        .is_ok_and(|input| output.canonicalize().is_ok_and(|output| output == input));
    anyhow::ensure!(!is_same, "{} would replace the input; choose another name", output.display());
    Ok(())
}

/// A file, or standard input for none or `-`.
pub fn input(path: Option<&Path>) -> Result<Box<dyn Read + Send>> {
    Ok(match path.filter(|path| *path != Path::new("-")) {
        Some(path) => {
            Box::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?)
        }
        None => Box::new(io::stdin()),
    })
}

/// Runs `work`, unless Ctrl-C or SIGTERM comes first. Dropping it then tidies up after it.
pub async fn unless_interrupted<T>(work: impl Future<Output = T>) -> Result<Option<T>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        done = work => Ok(Some(done)),
        _ = interrupt.recv() => Ok(None),
        _ = terminate.recv() => Ok(None),
    }
}

pub fn scratch_directory(purpose: &str) -> Result<tempfile::TempDir> {
    tempfile::Builder::new()
        .prefix(&format!("tapebus-{purpose}-"))
        .tempdir()
        .context("cannot make a scratch directory")
}

/// Serves the directory to other commands, if this process holds it. Failing to is no reason to stop.
pub async fn share(bus: &Bus) -> Option<Server> {
    bus.directory()?;
    let served = bus.serve(Options::for_the_directory()).await;
    served.inspect_err(|error| eprintln!("other commands cannot reach this bus: {error}")).ok()
}
