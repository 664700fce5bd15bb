//! What lies between those who log and the log's thread. Pushing takes no lock and never waits.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam_queue::SegQueue;

use super::line::Line;
use super::sink::Sink;

/// With this many lines or bytes waiting, further lines are dropped and counted.
pub const LINES_MAX: usize = 64 << 10;
const BYTES_MAX: usize = 32 << 20;

pub enum Entry {
    Line(Line),
    /// Later lines go here.
    Switch(Box<Sink>),
    /// Earlier lines go to the file that is open, and later ones to whatever has its name by then.
    Reopen,
}

/// A stalled output holds one `Switch` and one `Reopen`, however many signals come.
enum Queued {
    Line(Line),
    /// To `next_sink`.
    Switch,
    Reopen,
}

#[derive(Default)]
pub struct Queue {
    entries: SegQueue<Queued>,
    next_sink: Mutex<Option<Box<Sink>>>,
    holds_reopen: AtomicBool,
    queued_lines: AtomicUsize,
    queued_bytes: AtomicUsize,
    pub dropped_lines: AtomicUsize,
    pub finish: AtomicBool,
}

impl Queue {
    pub fn push(&self, line: Line) {
        let bytes = line.text.capacity();
        let lines_before = self.queued_lines.fetch_add(1, Ordering::Relaxed);
        let bytes_before = self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        if lines_before < LINES_MAX && bytes_before + bytes <= BYTES_MAX {
            self.entries.push(Queued::Line(line));
        } else {
            self.release(&line);
            self.dropped_lines.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn switch(&self, sink: Sink) {
        if self.next_sink.lock().expect("a panic aborts").replace(Box::new(sink)).is_none() {
            self.entries.push(Queued::Switch);
        }
    }

    pub fn reopen(&self) {
        if !self.holds_reopen.swap(true, Ordering::AcqRel) {
            self.entries.push(Queued::Reopen);
        }
    }

    pub fn pop(&self) -> Option<Entry> {
        match self.entries.pop()? {
            Queued::Line(line) => {
                self.release(&line);
                Some(Entry::Line(line))
            }
            Queued::Switch => self.next_sink.lock().expect("a panic aborts").take().map(Entry::Switch),
            Queued::Reopen => {
                self.holds_reopen.store(false, Ordering::Release);
                Some(Entry::Reopen)
            }
        }
    }

    fn release(&self, line: &Line) {
        self.queued_lines.fetch_sub(1, Ordering::Relaxed);
        self.queued_bytes.fetch_sub(line.text.capacity(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::log::line::Severity;

    #[test]
    fn the_queue_is_bounded_in_bytes() {
        let queue = Queue::default();
        let line = || Line::now(Severity::Trace, String::with_capacity(1 << 20));
        (0..40).for_each(|_| queue.push(line()));
        assert_eq!((queue.entries.len(), queue.dropped_lines.load(Ordering::Relaxed)), (32, 8));
        queue.pop();
        queue.push(line());
        assert_eq!(queue.entries.len(), 32);
    }
}
