//! A consumer's messages that have been delivered and not acknowledged, in stream order.
//!
//! Settling one leaves a gap that is swept up later, so the usual ack takes constant time.

use std::collections::VecDeque;

use crate::base::ids::{ConsumerSeq, StreamSeq};
use crate::base::time::{Nanos, Timestamp};

/// However `max_ack_pending` is set, a consumer delivers nothing new beyond this.
pub const PENDING_MAX: usize = 1 << 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Delivered,
    /// A nak has said when the message is to come again.
    Delayed,
    /// The message is in the queue for redelivery.
    Due,
    Settled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unacked {
    pub seq: StreamSeq,
    /// The consumer sequence of the message's first delivery.
    pub consumer_seq: ConsumerSeq,
    pub deliveries: u32,
    /// The time of day at which its wait for an ack began.
    pub since: Timestamp,
    state: State,
}

impl Unacked {
    pub fn new(seq: StreamSeq, consumer_seq: ConsumerSeq, deliveries: u32, since: Timestamp) -> Self {
        Self { seq, consumer_seq, deliveries, since, state: State::Delivered }
    }

    /// The same message with a wait that begins at `since`. `is_delayed` says that a nak has chosen its end.
    pub fn waiting(self, since: Timestamp, is_delayed: bool) -> Self {
        Self { since, state: if is_delayed { State::Delayed } else { State::Delivered }, ..self }
    }

    pub fn is_delayed(&self) -> bool {
        self.state == State::Delayed
    }

    pub fn is_due(&self) -> bool {
        self.state == State::Due
    }
}

#[derive(Default)]
pub struct Pending {
    /// The first entry is never a settled one.
    entries: VecDeque<Unacked>,
    len: usize,
    /// The queue for redelivery, which may name messages that are no longer due.
    due: VecDeque<StreamSeq>,
    due_count: usize,
    redelivered_count: usize,
}

impl Pending {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn due_count(&self) -> usize {
        self.due_count
    }

    pub fn redelivered_count(&self) -> usize {
        self.redelivered_count
    }

    #[inline]
    pub fn oldest(&self) -> Option<&Unacked> {
        self.entries.front()
    }

    pub fn iter_from(&self, seq: StreamSeq) -> impl Iterator<Item = &Unacked> {
        let start = self.entries.partition_point(|entry| entry.seq < seq);
        self.entries.range(start..).filter(|entry| entry.state != State::Settled)
    }

    pub fn first_from(&self, seq: StreamSeq) -> Option<StreamSeq> {
        self.iter_from(seq).next().map(|unacked| unacked.seq)
    }

    #[inline]
    fn position(&self, seq: StreamSeq) -> Option<usize> {
        let guess = seq.0.checked_sub(self.entries.front()?.seq.0)? as usize;
        let position = match self.entries.get(guess) {
            Some(entry) if entry.seq == seq => guess,
            _ => self.entries.binary_search_by_key(&seq, |entry| entry.seq).ok()?,
        };
        (self.entries[position].state != State::Settled).then_some(position)
    }

    #[inline]
    pub fn get(&self, seq: StreamSeq) -> Option<&Unacked> {
        self.position(seq).map(|position| &self.entries[position])
    }

    /// Adds a message, or replaces one that is there. Either way the message is not due afterwards.
    #[inline]
    pub fn put(&mut self, unacked: Unacked) {
        let unacked = unacked.waiting(unacked.since, unacked.is_delayed());
        if self.entries.back().is_none_or(|last| last.seq < unacked.seq) {
            self.entries.push_back(unacked);
        } else if let Some(position) = self.position(unacked.seq) {
            let before = std::mem::replace(&mut self.entries[position], unacked);
            self.uncount(&before);
        } else {
            match self.entries.binary_search_by_key(&unacked.seq, |entry| entry.seq) {
                Ok(settled) => self.entries[settled] = unacked,
                Err(position) => self.entries.insert(position, unacked),
            }
        }
        self.len += 1;
        self.redelivered_count += usize::from(unacked.deliveries > 1);
    }

    #[inline]
    fn uncount(&mut self, unacked: &Unacked) {
        self.len -= 1;
        self.due_count -= usize::from(unacked.is_due());
        self.redelivered_count -= usize::from(unacked.deliveries > 1);
        if self.due_count == 0 {
            self.due.clear();
        }
    }

    #[inline]
    pub fn remove(&mut self, seq: StreamSeq) -> Option<Unacked> {
        let position = self.position(seq)?;
        let removed = self.entries[position];
        self.entries[position].state = State::Settled;
        self.uncount(&removed);
        while self.entries.front().is_some_and(|first| first.state == State::Settled) {
            self.entries.pop_front();
        }
        if self.entries.len() > 2 * self.len + 64 {
            self.entries.retain(|entry| entry.state != State::Settled);
        }
        Some(removed)
    }

    pub fn make_due(&mut self, seq: StreamSeq) {
        if let Some(position) = self.position(seq).filter(|&position| !self.entries[position].is_due()) {
            self.entries[position].state = State::Due;
            self.due_count += 1;
            self.queue(seq);
        }
    }

    /// Puts a message that is due in the queue for redelivery.
    pub fn queue(&mut self, seq: StreamSeq) {
        if self.due.len() > 2 * self.len + 64 {
            self.queue_all();
        } else if self.get(seq).is_some_and(Unacked::is_due) {
            self.due.push_back(seq);
        }
    }

    pub fn queue_all(&mut self) {
        self.due = self.entries.iter().filter(|it| it.is_due()).map(|it| it.seq).collect();
    }

    /// Takes the next message out of the queue. The message stays due, and comes again only when it is queued.
    pub fn set_next_aside(&mut self) {
        self.due.pop_front();
    }

    /// The message to deliver again next. It stays the next until it is put or removed.
    #[inline]
    pub fn next_due(&mut self) -> Option<Unacked> {
        while let Some(&seq) = self.due.front() {
            match self.get(seq).filter(|entry| entry.is_due()) {
                Some(entry) => return Some(*entry),
                None => self.due.pop_front(),
            };
        }
        None
    }

    pub fn shift_waits(&mut self, by: Nanos) {
        self.entries.iter_mut().for_each(|entry| entry.since = entry.since.saturating_add(by));
    }

    pub fn shrink(&mut self) {
        self.entries.shrink_to(2 * self.entries.len());
        self.due.shrink_to(2 * self.due.len());
    }
}
