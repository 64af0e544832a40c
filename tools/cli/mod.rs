//! The `tapebus` command. It holds no logic that the library lacks.

mod artifact;
mod bench;
mod corpus;
mod dead;
mod demo;
mod drill;
mod inspect;
mod options;
mod output;
mod publish;
mod replay;
mod search;
mod serve;
mod signal;
mod status;
mod tail;
mod team;
mod token;
mod trace;
mod upkeep;
mod work;

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use clap::{Parser, Subcommand};
use tapebus::Control;
use tapebus::session::printable;
use tracing_subscriber::prelude::*;

use self::options::Global;

/// A durable message bus for teams of LLM agents, with record and replay.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 fine; 1 the check found something; 2 it could not be done."
)]
struct Arguments {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch a team of scripted agents survive a crash, and a replay catch a regression
    Demo(demo::Demo),

    /// Publish JSON messages, in order, and print a line for each once it is on disk
    Publish(publish::Publish),
    /// Run a program as an agent
    Work(work::Work),
    /// Serve the bus over HTTP and WebSocket
    Serve(serve::Serve),
    /// Make, list or revoke access tokens
    #[command(subcommand)]
    Token(token::Token),
    /// Follow what happens to messages and agents
    Tail(tail::Tail),
    /// Show a message, its attempts and its result
    Show(inspect::Show),
    /// Show what is in flight, the queues and the agents, and say what is wrong
    Status(status::Status),
    /// Show a task as a tree, with where its time went
    Trace(trace::Trace),
    /// List messages, newest first
    List(search::List),
    /// Count messages, by state
    Count(search::Criteria),
    /// Show each agent's and capability's latency, success rate and tokens
    Stats(status::Stats),
    /// Print a link that signs in to the web panel, and serve it if nothing else does
    Panel,
    /// Send a signal, such as an approval, that a message's handler waits for
    Signal(signal::Signal),
    /// Show the text that a message's handler streams, until the message ends
    Watch(signal::Watch),
    /// Show who offers what
    Agents(team::Agents),
    /// Stop deliveries, until resumed
    Pause(team::Subject),
    /// Undo a pause, a drain or a termination
    Resume(team::Subject),
    /// Pause, and let one more delivery through
    Step(team::Subject),
    /// Stop new deliveries, and wait for running handlers to end
    Drain(team::Subject),
    /// Put an agent out, cancel a capability's or role's work, or close a scope
    Terminate(team::Subject),
    /// Put a human's message into a scope
    Say(team::Say),
    /// Open, change, close or list scopes
    #[command(subcommand)]
    Scope(team::Scope),
    /// Store, fetch or delete large content
    #[command(subcommand)]
    Artifact(artifact::Artifact),
    /// Show a conversation's state
    Context(inspect::Context),
    /// Cancel a message and its descendants, or a trace
    Cancel(dead::Cancel),
    /// List, redrive or discard dead letters
    #[command(subcommand)]
    Dead(dead::Dead),
    /// Write finished messages to a corpus
    Record(corpus::Record),
    /// Turn transcripts into a corpus
    #[command(subcommand)]
    Import(corpus::Import),
    /// Send a corpus to a new version of an agent, and compare what it does
    Replay(Box<replay::Replay>),
    /// Send a corpus's outside messages into a bus again, for real agents, as load
    Resend(corpus::Resend),
    /// Check every record and the index, and name the file and offset of any damage
    Verify,
    /// Save all that is readable from a damaged bus, keeping the original
    Repair,
    /// Copy a bus, running or not, to a directory that opens as it is
    Backup(upkeep::Backup),
    /// Remove a conversation's, trace's or tag's content from the disk, for good
    Erase(upkeep::Erase),
    /// Kill processes and simulate power cuts on a scratch bus, and report what survived
    Drill(drill::Drill),
    /// Measure durable operations per second
    Bench(bench::Bench),
    #[command(hide = true)]
    DemoAgent(demo::ScriptedAgent),
    #[command(hide = true)]
    DrillLoad(drill::Load),
}

/// How a command that could be carried out ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    Fine = 0,
    /// Replay differences, damage or a broken promise.
    Something = 1,
}

async fn run(Arguments { global, command }: Arguments) -> anyhow::Result<Finding> {
    match command {
        Command::Demo(command) => command.run(&global).await?,
        Command::Publish(command) => command.run(&global).await?,
        Command::Work(command) => command.run(&global).await?,
        Command::Serve(command) => command.run(&global).await?,
        Command::Token(command) => command.run(&global).await?,
        Command::Tail(command) => command.run(&global).await?,
        Command::Show(command) => command.run(&global).await?,
        Command::Status(command) => command.run(&global).await?,
        Command::Trace(command) => command.run(&global).await?,
        Command::List(command) => command.run(&global).await?,
        Command::Count(criteria) => criteria.count(&global).await?,
        Command::Stats(command) => command.run(&global).await?,
        Command::Panel => serve::panel(&global).await?,
        Command::Signal(command) => command.run(&global).await?,
        Command::Watch(command) => command.run(&global).await?,
        Command::Agents(command) => command.run(&global).await?,
        Command::Pause(subject) => subject.control(&global, Control::Pause).await?,
        Command::Resume(subject) => subject.control(&global, Control::Resume).await?,
        Command::Step(subject) => subject.control(&global, Control::Step).await?,
        Command::Drain(subject) => subject.control(&global, Control::Drain).await?,
        Command::Terminate(subject) => subject.control(&global, Control::Terminate).await?,
        Command::Say(command) => command.run(&global).await?,
        Command::Scope(command) => command.run(&global).await?,
        Command::Artifact(command) => command.run(&global).await?,
        Command::Context(command) => command.run(&global).await?,
        Command::Cancel(command) => command.run(&global).await?,
        Command::Dead(command) => command.run(&global).await?,
        Command::Record(command) => command.run(&global).await?,
        Command::Import(command) => command.run(&global)?,
        Command::Replay(command) => return command.run(&global).await,
        Command::Resend(command) => command.run(&global).await?,
        Command::Verify => return upkeep::verify(&global).await,
        Command::Repair => upkeep::repair(&global)?,
        Command::Backup(command) => command.run(&global).await?,
        Command::Erase(command) => command.run(&global).await?,
        Command::Drill(command) => return command.run(&global).await,
        Command::DrillLoad(load) => load.run().await?,
        Command::Bench(command) => command.run(&global).await?,
        Command::DemoAgent(agent) => agent.run()?,
    }
    Ok(Finding::Fine)
}

/// Runs the command, and returns its exit status. `launcher` is the program, and any arguments, that
/// start the command again.
pub fn main(arguments: impl IntoIterator<Item = OsString>, launcher: Vec<OsString>) -> u8 {
    let arguments = Arguments::parse_from([OsString::from("tapebus")].into_iter().chain(arguments));
    options::LAUNCHER.get_or_init(|| launcher);
    let log = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .without_time()
        .with_target(false)
        .with_level(false);
    // Nothing here would export a span, and one for each message would cost.
    let is_shown = tracing_subscriber::filter::filter_fn(|what| {
        what.is_event() && *what.level() <= tracing::Level::INFO
    });
    tracing_subscriber::registry().with(is_shown).with(log).init();
    // The bus has threads of its own, and one more keeps up with them, unless it serves many clients.
    let mut runtime = match arguments.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(finding) => finding as u8,
        Err(error) => {
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
            {
                eprintln!("error: {}", printable(&format!("{error:#}")));
            }
            2
        }
    }
}
