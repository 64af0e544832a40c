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

/// A length of time, to about three figures.
pub fn span(millis: f64) -> String {
    match millis {
        ..10.0 => format!("{millis:.2} ms"),
        ..1e3 => format!("{millis:.0} ms"),
        ..120e3 => format!("{:.1} s", millis / 1e3),
        ..7200e3 => format!("{:.0} min", millis / 60e3),
        _ => format!("{:.1} h", millis / 3600e3),
    }
}

/// Rows, with their columns lined up.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| console::measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| console::pad_str(cell, width + 2, console::Alignment::Left, None));
        cells.collect::<String>().trim_end().into()
    };
    rows.iter().map(line).collect()
}

/// An empty line and a table, or nothing if there are no rows.
pub fn section<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let lines = table([heading.map(Into::into)].into_iter().chain(rows));
    if lines.len() > 1 { [vec![String::new()], lines].concat() } else { Vec::new() }
}
