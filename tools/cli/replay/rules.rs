use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::Value;
use tapebus::replay::{Replay, Rules};

/// Each is also a key of a rules file, and may be repeated.
#[derive(Args)]
#[command(
    next_help_heading = "Rules (a PATH is a JSONPath in {\"result\" or \"error\", \"sent\": [{\"type\", \"target\", \"payload\"}]})"
)]
pub struct RuleOptions {
    /// A rules file, whose keys are the names of the options below
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Count only calls to this target: a name with * for any text, or type:TYPE
    #[arg(long, value_name = "TARGET")]
    only: Vec<String>,
    /// Do not count calls to this target
    #[arg(long, value_name = "TARGET")]
    except: Vec<String>,
    /// Leave a path out
    #[arg(long, value_name = "PATH")]
    ignore: Vec<String>,
    /// Let a list come in any order
    #[arg(long, value_name = "PATH")]
    unordered: Vec<String>,
    /// Compare only types and members' names
    #[arg(long, value_name = "PATH")]
    shape: Vec<String>,
    /// Let numbers move this far
    #[arg(long, num_args = 2, value_names = ["PATH", "DISTANCE"])]
    tolerance: Vec<String>,
    /// Let a text change to any that matches this whole
    #[arg(long, num_args = 2, value_names = ["PATH", "REGEX"])]
    pattern: Vec<String>,
    /// Let a text change to any that is this alike, from 0 to 1
    #[arg(long, num_args = 2, value_names = ["PATH", "LIKENESS"])]
    similar: Vec<String>,
    /// Let the judge decide the differences here [default with --judge: $.result]
    #[arg(long, value_name = "PATH")]
    judged: Vec<String>,
    /// A shell command that reads {"message", "path", "expected", "actual"}, and ends with 0 to let
    /// the difference pass or 1 to object. It cannot be given in a file
    #[arg(long, value_name = "COMMAND")]
    judge: Option<String>,
    /// Take what this matches for a generated id, as UUIDs are
    #[arg(long, value_name = "REGEX")]
    ids: Vec<String>,
    /// Answer every call to this target with this result
    #[arg(long, num_args = 2, value_names = ["TARGET", "JSON"])]
    stub: Vec<String>,
    /// Answer calls to this target from earlier in their conversation, if need be
    #[arg(long, value_name = "TARGET")]
    read_only: Vec<String>,
    /// Keep what this matches out of reports and of accepted outcomes
    #[arg(long, value_name = "REGEX")]
    redact: Vec<String>,
}

fn pairs<T: std::str::FromStr<Err: std::fmt::Display>, C: FromIterator<(String, T)>>(
    option: &str,
    words: &[String],
) -> Result<C> {
    let pair = |pair: &[String]| {
        Ok((
            pair[0].clone(),
            pair[1]
                .parse()
                .map_err(|error| anyhow::anyhow!("--{option}: {:?}: {error}", pair[1]))?,
        ))
    };
    words.chunks(2).map(pair).collect()
}

impl RuleOptions {
    pub fn apply(self, replay: Replay) -> Result<Replay> {
        let mut given = Rules::default();
        (given.only, given.except, given.ignore) = (self.only, self.except, self.ignore);
        (given.unordered, given.shape, given.judged) = (self.unordered, self.shape, self.judged);
        (given.ids, given.read_only, given.redact) = (self.ids, self.read_only, self.redact);
        given.tolerance = pairs("tolerance", &self.tolerance)?;
        given.pattern = pairs("pattern", &self.pattern)?;
        given.similar = pairs("similar", &self.similar)?;
        given.stub = pairs::<Value, _>("stub", &self.stub)?;
        let replay =
            self.rules.iter().try_fold(replay, |replay, path| replay.rules(Rules::load(path)?))?;
        Ok(self.judge.into_iter().fold(replay.rules(given)?, Replay::judge))
    }
}
