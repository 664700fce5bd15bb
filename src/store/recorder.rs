//! Collects a store's effects into batches, and remembers which batches await confirmation.
//!
//! Only a store that records its effects has a recorder. The recorder needs no limit of its own: a batch holds one
//! commit's effects, and a store with unconfirmed batches releases no output, which pauses its publishers.

use std::collections::VecDeque;

use super::effect::{Effect, EffectBatch};
use super::log::CommitId;
use super::log::LogPosition;
use crate::base::ids::StreamSeq;

#[derive(Default)]
pub struct Recorder {
    /// The effects that no batch has taken yet.
    open: Vec<u8>,
    /// A run of removals that follows `open`, and may still grow.
    removed: Option<(StreamSeq, StreamSeq)>,
    group: Option<OpenGroup>,
    sealed: VecDeque<EffectBatch>,
    sealed_count: u64,
    /// The number of each batch that has not been confirmed, with the first commit that depends on it.
    unconfirmed: VecDeque<(u64, CommitId)>,
}

/// A group that has begun. Nested groups are recorded as part of the outermost.
struct OpenGroup {
    depth: u32,
    /// The offset of the group's [`Effect::GroupBegan`] in `open`.
    start: usize,
    messages: u32,
}

impl Recorder {
    pub fn record(&mut self, effect: &Effect<'_>) {
        self.end_run();
        if let (Effect::Message { .. }, Some(group)) = (effect, &mut self.group) {
            group.messages += 1;
        }
        effect.write(&mut self.open);
    }

    pub fn record_removal(&mut self, seq: StreamSeq) {
        match &mut self.removed {
            Some((_, last)) if last.next() == seq => *last = seq,
            _ => {
                self.end_run();
                self.removed = Some((seq, seq));
            }
        }
    }

    fn end_run(&mut self) {
        if let Some((first, last)) = self.removed.take() {
            Effect::Removed { first, last }.write(&mut self.open);
        }
    }

    pub fn begin_group(&mut self) {
        if let Some(group) = &mut self.group {
            group.depth += 1;
            return;
        }
        self.end_run();
        self.group = Some(OpenGroup { depth: 1, start: self.open.len(), messages: 0 });
        Effect::GroupBegan { messages: 0, bytes: 0 }.write(&mut self.open);
    }

    pub fn end_group(&mut self) {
        self.group.as_mut().expect("a group has begun").depth -= 1;
        let Some(OpenGroup { start, messages, .. }) = self.group.take_if(|group| group.depth == 0) else { return };
        self.record(&Effect::GroupEnded);
        let mut began = Vec::new();
        Effect::GroupBegan { messages, bytes: (self.open.len() - start) as u32 }.write(&mut began);
        self.open[start..start + began.len()].copy_from_slice(&began);
    }

    /// Whether there are effects that no batch has taken yet.
    pub fn has_open(&self) -> bool {
        !self.open.is_empty() || self.removed.is_some()
    }

    /// Makes a batch of the open effects, unless there are none or a group is open. `commit` and all later ones count
    /// as committed only once the batch is confirmed.
    pub fn seal(&mut self, commit: CommitId, log_end: Option<LogPosition>) {
        if self.has_open() && self.group.is_none() {
            self.end_run();
            self.sealed_count += 1;
            self.unconfirmed.push_back((self.sealed_count, commit));
            let bytes = std::mem::take(&mut self.open);
            self.sealed.push_back(EffectBatch { number: self.sealed_count, commit, log_end, bytes });
        }
    }

    /// The last commit of a memory store. Such a store has no log, so its batches are its commits.
    pub fn last_sealed(&self) -> CommitId {
        CommitId::numbered(self.sealed_count)
    }

    /// The commit of a store in memory that will cover every effect so far.
    pub fn covering(&self) -> CommitId {
        CommitId::numbered(self.sealed_count + u64::from(self.has_open()))
    }

    pub fn poll_batch(&mut self) -> Option<EffectBatch> {
        self.sealed.pop_front()
    }

    pub fn confirm(&mut self, number: u64) {
        while self.unconfirmed.front().is_some_and(|&(oldest, _)| oldest <= number) {
            self.unconfirmed.pop_front();
        }
    }

    /// The last commit, up to `written`, that depends on no unconfirmed batch.
    pub fn committed(&self, written: CommitId) -> CommitId {
        self.unconfirmed.front().map_or(written, |(_, commit)| written.min(commit.previous()))
    }
}
