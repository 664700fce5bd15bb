//! What an import says of each stream, and of all together.

use crate::base::text::counted;

/// The lines under a stream's summary.
#[derive(Debug, Default)]
pub struct Notes {
    lines: Vec<String>,
    has_omission: bool,
}

impl Notes {
    pub fn add(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    /// For something of the source's that the copy lacks, which makes the run fail.
    pub fn add_omission(&mut self, what: &str, cause: &str) {
        self.has_omission = true;
        self.lines.push(format!("{what}: NOT IMPORTED: {cause}"));
    }

    pub fn has_omission(&self) -> bool {
        self.has_omission
    }

    pub fn lines(&self) -> &[String] {
        &self.lines
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It has all that the source has. In a dry run, nothing speaks against that.
    Verified,
    /// The source changed it as fast as it was copied.
    Changing,
    Removed,
}

pub struct Report {
    pub outcome: Outcome,
    pub summary: String,
    pub notes: Notes,
}

/// What became of the streams. Each counts once.
#[derive(Debug, Default)]
pub struct Tally {
    verified: u64,
    changing: u64,
    removed: u64,
    /// They were copied, but with an omission.
    incomplete: u64,
    failed: u64,
}

impl Tally {
    pub(super) fn count(&mut self, report: &Report) {
        *match report.outcome {
            _ if report.notes.has_omission => &mut self.incomplete,
            Outcome::Verified => &mut self.verified,
            Outcome::Changing => &mut self.changing,
            Outcome::Removed => &mut self.removed,
        } += 1;
    }

    pub(super) fn count_failure(&mut self) {
        self.failed += 1;
    }

    pub fn is_success(&self) -> bool {
        self.incomplete + self.failed == 0
    }

    pub fn summary(&self, is_dry_run: bool) -> String {
        let verb = if is_dry_run { "would be imported" } else { "imported and verified" };
        let mut text = format!("{} {verb}", counted(self.verified, "stream"));
        let others = [
            (self.changing, "still changing (stop the publishers and consumers, and run this again)"),
            (self.removed, "removed"),
            (self.incomplete, "INCOMPLETE"),
            (self.failed, "NOT IMPORTED"),
        ];
        text.extend(others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")));
        text
    }
}
