//! Shows how far an import has come: a bar on a terminal, and elsewhere a line every few seconds.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::base::text::printable;

const LINE_EVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Progress {
    /// With when the last line was written.
    current: Option<(ProgressBar, Instant)>,
}

impl Progress {
    /// Writes a report to standard output. With that gone, the exit status is all that is left to say it.
    pub fn say(&self, text: &str) {
        let write = || _ = writeln!(io::stdout(), "{text}");
        self.current.as_ref().map_or_else(write, |(bar, _)| bar.suspend(write));
    }

    /// About `count` messages of the stream are to be dealt with.
    pub(super) fn begin(&mut self, stream: &str, doing: &str, count: u64) {
        self.end_stream();
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {human_pos}/{human_len} messages, {eta} left");
        let bar = ProgressBar::new(count).with_style(style.expect("a valid template").progress_chars("=> "));
        let bar = bar.with_message(format!("{}: {doing}", printable(stream.as_bytes())));
        self.current = Some((bar, Instant::now()));
    }

    pub(super) fn advance(&mut self) {
        let Some((bar, written_at)) = &mut self.current else { return };
        bar.inc(1);
        if written_at.elapsed() >= LINE_EVERY {
            *written_at = Instant::now();
            if !io::stderr().is_terminal() {
                let (done, count) = (bar.position(), bar.length().unwrap_or(0));
                _ = writeln!(io::stderr(), "{}, {done} of about {} messages", bar.message(), count.max(done));
            }
        }
    }

    pub(super) fn end_stream(&mut self) {
        self.current.take().inspect(|(bar, _)| bar.finish_and_clear());
    }
}
