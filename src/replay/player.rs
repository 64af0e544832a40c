//! What is replayed to, and the environment that a replayed program is confined to.

use std::ffi::OsString;

use crate::agent::Agent;
use crate::session::Program;

/// What a program needs in order to start at all. None of these holds a credential.
const BASIC_VARIABLES: [&str; 7] =
    ["PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "VIRTUAL_ENV"];

/// The new version of an agent: an [`Agent`] in this process, or a program.
pub struct Player(pub(super) Plays);

pub(super) enum Plays {
    Agent(Box<Agent>),
    Program(Program),
    Exec(Program),
}

impl From<Agent> for Player {
    fn from(agent: Agent) -> Self {
        Self(Plays::Agent(Box::new(agent)))
    }
}

impl Player {
    /// A program that speaks the session protocol, as every one built on the harness does.
    ///
    /// Its other calls cannot be intercepted, so it gets no credentials: only a minimal environment,
    /// `variables`, and `TAPEBUS_REPLAY=1`.
    pub fn program(program: Program, variables: Vec<(OsString, OsString)>) -> Self {
        Self(Plays::Program(confined(program, variables)))
    }

    /// As [`Player::program`], for a program that is run once for each message.
    pub fn exec(program: Program, variables: Vec<(OsString, OsString)>) -> Self {
        Self(Plays::Exec(confined(program, variables)))
    }
}

fn confined(program: Program, variables: Vec<(OsString, OsString)>) -> Program {
    let basic =
        BASIC_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
    program.only_environment(
        basic.chain(variables).chain([(crate::message::REPLAY_VARIABLE.into(), "1".into())]),
    )
}
