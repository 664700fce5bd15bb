//! The log's thread. It writes lines in the order queued, and counts every line that its output does not take.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;

use super::line::{Line, Severity};
use super::queue::{Entry, Queue};
use super::sink::{Sink, WRITE_BYTES};

pub struct Writer {
    queue: Arc<Queue>,
    sink: Sink,
    batch: String,
    /// The events that are lost if `batch` cannot be written.
    batch_events: usize,
}

impl Writer {
    pub fn new(queue: Arc<Queue>, sink: Sink) -> Self {
        Self { queue, sink, batch: String::new(), batch_events: 0 }
    }

    pub fn run(mut self) {
        loop {
            // Read before the queue, so that every line sent before `finish` is seen.
            let is_last_round = self.queue.finish.load(Ordering::Acquire);
            let mut is_drained = false;
            while !is_drained && self.batch.len() <= self.sink.batch_bytes_max() {
                match self.queue.pop() {
                    Some(Entry::Line(line)) => self.append(&line, 1),
                    Some(Entry::Switch(sink)) => {
                        self.write_batch();
                        self.sink = *sink;
                    }
                    Some(Entry::Reopen) => {
                        self.write_batch();
                        let outcome = self.sink.reopen();
                        self.append(&outcome, 1);
                    }
                    None => is_drained = true,
                }
            }
            self.write_batch();
            match (is_drained, is_last_round) {
                (true, true) => return,
                (true, false) => thread::park(),
                (false, _) => {}
            }
        }
    }

    pub fn write_batch(&mut self) {
        let dropped = self.queue.dropped_lines.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            let text = format!("Dropped {dropped} log lines that the output could not take");
            self.append(&Line::now(Severity::Warning, text), dropped);
        }
        if !self.batch.is_empty() && self.sink.write(&self.batch).is_err() {
            self.queue.dropped_lines.fetch_add(self.batch_events, Ordering::Relaxed);
        }
        self.batch_events = 0;
        self.batch.clear();
        self.batch.shrink_to(2 * WRITE_BYTES);
    }

    pub fn append(&mut self, line: &Line, events: usize) {
        self.sink.compose(line, &mut self.batch);
        self.batch_events += events;
    }
}
