//! `--accept` and `--review`.

use std::io;

use anyhow::Result;
use tapebus::replay::{Change, Verdict};
use tapebus::session::printable;

use super::reports::coloured;
use crate::cli::output::counted;

/// Returns how many failures are left.
pub fn write_back(verdict: &Verdict, is_review: bool) -> Result<usize> {
    let (mut chosen, mut must_ask) = (Vec::<&Change>::new(), is_review);
    for change in &verdict.changes {
        let id = printable(&change.results[0].id);
        if must_ask {
            change
                .results
                .iter()
                .filter(|result| !result.passed)
                .for_each(|result| eprint!("{}", coloured(result)));
        }
        if let Some(obstacle) = &change.obstacle {
            eprintln!("{id} cannot be accepted: {}", printable(obstacle));
            continue;
        }
        if change.loses_a_result && !is_review {
            eprintln!(
                "{id} now fails where it had a result; if that is meant, accept it with --review"
            );
            continue;
        }
        let mut answer = String::from(if must_ask { "" } else { "y" });
        while !["y", "n", "a", "q"].contains(&answer.trim()) {
            eprint!(
                "accept {id}? [y]es, [n]o, [a]ll that are left, [q]uit and write those accepted: "
            );
            answer.clear();
            if io::stdin().read_line(&mut answer)? == 0 {
                answer = "q".into();
            }
        }
        match answer.trim() {
            "q" => break,
            "n" => continue,
            answer => must_ask &= answer != "a",
        }
        chosen.push(change);
    }
    Verdict::accept(chosen.iter().copied())?;
    let results = || chosen.iter().flat_map(|change| &change.results);
    eprintln!("accepted {}", counted(results().count(), "case"));
    Ok(verdict.failed.saturating_sub(results().filter(|result| !result.passed).count()))
}
