//! Keeps a sampled command's timesheet with it in the inbox, and then with the last output that it made.

use super::Stream;
use crate::base::time::SteadyTime;
use crate::metrics::Timesheet;

impl Stream {
    pub fn output_bytes(&self) -> usize {
        self.outbox.bytes()
    }

    /// For the command that was just handled, before which `output_bytes` was `bytes_before`.
    pub fn await_answer(&mut self, now: SteadyTime, bytes_before: usize, sheet: &Timesheet) {
        if self.inbox.is_empty() {
            self.outbox.attach(bytes_before, sheet, 0);
        } else {
            self.inbox.attach(now, sheet);
        }
    }
}
