//! The progress bar on standard error. Where that is no terminal, each scenario gets one line.

use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::scenario::Scenario;

/// A bar that measures the planned time of the runs made so far.
pub struct Progress(ProgressBar);

pub fn planned(point: &Scenario) -> Duration {
    point.warmup.duration() + point.duration.duration()
}

impl Progress {
    pub fn new(total: Duration) -> Self {
        let style = ProgressStyle::with_template("[{bar:30}] {percent:>3}% {elapsed_precise} {wide_msg}");
        Self(
            ProgressBar::new(total.as_millis() as u64)
                .with_style(style.expect("a valid template").progress_chars("=> ")),
        )
    }

    pub fn is_shown(&self) -> bool {
        !self.0.is_hidden()
    }

    pub fn announce(&self, line: &str) {
        if !std::io::stderr().is_terminal() {
            eprintln!("{line}");
        }
    }

    pub fn describe(&self, what: String) {
        self.0.set_message(what);
    }

    pub fn advance(&self, by: Duration) {
        self.0.inc(by.as_millis() as u64);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
