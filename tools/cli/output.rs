//! Results go to standard output, and users' text in them stays text.

use std::io::{self, Write};

use serde::Serialize;
pub use tapebus::replay::excerpt as preview;
use tapebus::session::printable;

use crate::cli::options::Global;

impl Global {
    /// Prints a result: as a line of JSON with `--json`, and otherwise as the lines that `describe` gives.
    pub fn print<T: Serialize>(
        &self,
        result: &T,
        describe: impl FnOnce(&T) -> Vec<String>,
    ) -> io::Result<()> {
        io::stdout().lock().write_all(self.render(result, describe)?.as_bytes())
    }

    pub fn render<T: Serialize>(
        &self,
        result: &T,
        describe: impl FnOnce(&T) -> Vec<String>,
    ) -> io::Result<String> {
        Ok(match self.json {
            true => serde_json::to_string(result)? + "\n",
            false => {
                describe(result).iter().map(|line| printable(line).into_owned() + "\n").collect()
            }
        })
    }
}

/// "1 case", "2 cases".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
