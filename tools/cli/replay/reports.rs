//! Results go to the terminal and the reports as they come, so that none has to be kept.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use console::{Style, style};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tapebus::replay::{CaseResult, HtmlReport, JunitReport, Progress, Verdict};
use tapebus::session::printable;

use crate::cli::options::require_apart;

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct ReportOptions {
    /// Also write JUnit XML, for CI
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub struct Reports(Arc<Mutex<Sinks>>);

struct Sinks {
    bar: ProgressBar,
    failed: usize,
    shows_failures: bool,
    /// The results so far, parted by commas. Printed early, they would be half a document if the
    /// replay then failed.
    json: Option<BufWriter<File>>,
    junit: Option<(PathBuf, JunitReport)>,
    html: Option<(PathBuf, HtmlReport)>,
}

impl Reports {
    pub fn start(
        options: ReportOptions,
        corpora: &[PathBuf],
        is_json: bool,
        shows_failures: bool,
    ) -> Result<Self> {
        for report in options.junit.iter().chain(&options.html) {
            corpora.iter().try_for_each(|corpus| require_apart(report, corpus))?;
            // Now and not at the end, so that a bad path costs no run, and no stale report stays.
            File::create(report).with_context(|| format!("cannot write {}", report.display()))?;
        }
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
            "{bar:30} {pos}/{len} cases{msg}, {eta} left",
        )?);
        Ok(Self(Arc::new(Mutex::new(Sinks {
            bar,
            failed: 0,
            shows_failures: shows_failures && !is_json,
            json: is_json.then(tempfile::tempfile).transpose()?.map(BufWriter::new),
            junit: options.junit.map(|path| (path, JunitReport::default())),
            html: options.html.map(|path| (path, HtmlReport::default())),
        }))))
    }

    pub fn listener(&self) -> impl FnMut(CaseResult, Progress) -> tapebus::Result<()> + use<> {
        let (sinks, mut is_first) = (self.0.clone(), true);
        move |result, progress| {
            let added = sinks.lock().add(&result, progress, std::mem::take(&mut is_first));
            added.map_err(|cause| tapebus::Error::Io {
                action: "write the results".into(),
                cause: cause.into(),
            })
        }
    }

    pub fn finish(self, verdict: &Verdict) -> Result<()> {
        let Sinks { bar, json, junit, html, .. } = &mut *self.0.lock();
        bar.finish_and_clear();
        let junit = junit.take().map(|(path, report)| (path, report.finish()));
        for (path, text) in junit
            .into_iter()
            .chain(html.take().map(|(path, report)| (path, report.finish(verdict))))
        {
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        for rule in &verdict.unmatched_rules {
            eprintln!(
                "{} this rule matched nothing: {}",
                style("warning:").yellow().for_stderr(),
                printable(rule)
            );
        }
        let mut out = io::stdout().lock();
        let Some(results) = json.take() else {
            let colour =
                if verdict.failed == 0 { Style::new().green() } else { Style::new().red() };
            return Ok(writeln!(out, "{}", colour.bold().apply_to(verdict.summary()))?);
        };
        let (mut results, whole) = (results.into_inner()?, serde_json::to_string(verdict)?);
        out.write_all(whole.strip_suffix("]}").expect("the empty results come last").as_bytes())?;
        results.rewind()?;
        io::copy(&mut results, &mut out)?;
        Ok(out.write_all(b"]}\n")?)
    }
}

impl Sinks {
    fn add(&mut self, result: &CaseResult, progress: Progress, is_first: bool) -> io::Result<()> {
        if is_first {
            self.bar.set_length(progress.total as u64);
        }
        self.bar.set_position(progress.done as u64);
        if !result.passed {
            self.failed += 1;
            self.bar.set_message(format!(", {} failed", self.failed));
        }
        if !result.passed && self.shows_failures {
            self.bar.suspend(|| io::stdout().write_all(coloured(result).as_bytes()))?;
        }
        if let Some(out) = &mut self.json {
            out.write_all(if is_first { b"" } else { b"," })?;
            serde_json::to_writer(out, result)?;
        }
        self.junit.iter_mut().for_each(|(_, report)| report.add(result));
        self.html.iter_mut().for_each(|(_, report)| report.add(result));
        Ok(())
    }
}

/// After its heading, a case displays as three lines for each difference.
pub fn coloured(result: &CaseResult) -> String {
    let styles = [Style::new().bold(), Style::new().red(), Style::new().green()];
    let styles = [Style::new().red().bold()].into_iter().chain(styles.into_iter().cycle());
    result
        .to_string()
        .lines()
        .zip(styles)
        .map(|(line, style)| format!("{}\n", style.apply_to(line)))
        .collect()
}
