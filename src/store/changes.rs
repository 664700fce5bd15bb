//! Adds messages to a store and removes them. Each change applies at once, and is staged for the next commit.
//!
//! These are the only ways to change what a store holds, and each records its [`Effect`]. They take the ids and entries
//! that the caller has already looked up, whereas [`Store::apply`] looks them up itself.

use super::MessageSlot;
use super::effect::Effect;
use super::index::block::Entry;
use super::index::dedup::MessageId;
use super::index::messages::Found;
use super::index::subjects::SubjectId;
use super::record::{Content, Kind, Stored};
use super::{Medium, Store, cost};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, Timestamp};

impl Store {
    /// The highest sequence that a caller may choose. It leaves room for all the messages that could follow.
    pub const PLACED_SEQ_MAX: StreamSeq = StreamSeq(1 << 63);

    /// Begins a group: the changes from here until [`Store::end_group`] survive a crash together or not at all. Groups
    /// may nest. Call [`Store::admit_group`] first if the group has messages; [`Store::admit`] always succeeds within a
    /// group.
    ///
    /// A group may outlast a turn. Nothing is committed while it is open, so its owner must not wait for a write.
    #[inline]
    pub fn begin_group(&mut self) {
        if let Some(log) = self.log_mut() {
            log.begin_group();
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.begin_group();
        }
    }

    #[inline]
    pub fn end_group(&mut self) {
        if let Some(log) = self.log_mut() {
            log.end_group();
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.end_group();
        }
    }

    #[inline]
    pub fn is_in_group(&self) -> bool {
        self.files().is_some_and(|files| files.log.is_in_group())
    }

    /// Stores a message that [`Store::admit`] has made room for. `subject` is the result of [`Store::find_subject`].
    #[inline]
    pub fn append(
        &mut self,
        now: Timestamp,
        content: Content<'_>,
        subject: Option<SubjectId>,
    ) -> (StreamSeq, SubjectId) {
        let (seq, time) = self.next_place(now);
        (seq, self.place(seq, time, content, subject))
    }

    /// Stores a message with exactly this sequence and time. The sequence must be beyond the last one, and at most
    /// [`Store::PLACED_SEQ_MAX`].
    #[inline]
    pub fn append_at(
        &mut self,
        seq: StreamSeq,
        time: Timestamp,
        content: Content<'_>,
        subject: Option<SubjectId>,
    ) -> SubjectId {
        assert!(self.totals.last_seq < seq && seq <= Self::PLACED_SEQ_MAX, "the caller checks the sequence");
        self.place(seq, time, content, subject)
    }

    #[inline]
    pub(super) fn place(
        &mut self,
        seq: StreamSeq,
        time: Timestamp,
        content: Content<'_>,
        subject: Option<SubjectId>,
    ) -> SubjectId {
        self.record(|| Effect::Message { seq, time, content: content.clone() });
        if self.index.is_open_block_full() {
            self.close_block();
        }
        self.take_place(seq, time);
        // `admit` may have committed the removal of the subject's last message, which frees the subject's id.
        let subject_id = subject
            .filter(|&id| !self.subjects.text(id).is_empty())
            .unwrap_or_else(|| self.subjects.insert(content.subject));
        let previous = self.subjects.add_message(subject_id, seq);
        let stored = Stored { seq, time, subject_id, content };
        let offset = match &mut self.medium {
            Medium::Memory(memory) => memory.push(&mut self.index, &stored),
            Medium::Files(files) => files.log.push_message(&stored, self.index.open_entries().len()),
        };
        self.account_for(&stored, Entry::new(&stored, offset, previous), self.index.open_entries().len());
        subject_id
    }

    /// Indexes a message that recovery has read from the log. Its subject keeps the id that its record gives.
    pub(super) fn index_logged_message(
        &mut self,
        seq: StreamSeq,
        time: Timestamp,
        content: Content<'_>,
        slot: MessageSlot,
    ) {
        self.take_place(seq, time);
        let previous = self.subjects.add_message(slot.subject_id, seq);
        let stored = Stored { seq, time, subject_id: slot.subject_id, content };
        self.account_for(&stored, Entry::new(&stored, slot.offset, previous), slot.place);
    }

    /// Uses up a sequence for a message that is not kept. The message's id is remembered, unless it is empty.
    pub fn skip(&mut self, now: Timestamp, id: &[u8]) -> StreamSeq {
        let (seq, time) = self.next_place(now);
        if id.is_empty() {
            self.advance_to(seq, time);
        } else {
            self.keep_id(MessageId { time, seq, id });
        }
        seq
    }

    /// Uses up every sequence until `last`.
    pub fn skip_until(&mut self, last: StreamSeq) {
        if last > self.totals.last_seq {
            self.advance_to(last, self.totals.last_time);
        }
    }

    /// Sets the last sequence and its time without storing a message, and makes outputs wait for that. Does nothing if
    /// `last` is before the stream's last sequence or beyond [`Store::PLACED_SEQ_MAX`].
    pub fn set_last(&mut self, last: StreamSeq, time: Timestamp) {
        if (self.totals.last_seq..=Self::PLACED_SEQ_MAX).contains(&last) {
            self.advance_to(last, time);
        }
    }

    pub(super) fn advance_to(&mut self, seq: StreamSeq, time: Timestamp) {
        self.record(|| Effect::Advanced { seq, time });
        if seq > self.totals.last_seq {
            self.last_id.clear();
        }
        self.totals.last_seq = seq;
        self.totals.last_time = time;
        if let Some(log) = self.log_mut() {
            log.has_skipped = true;
            log.require();
        }
    }

    /// Remembers the id of a message that has no record. Also uses up its sequence, unless the message was stored and
    /// then erased.
    pub(super) fn keep_id(&mut self, id: MessageId<'_>) {
        self.record(|| Effect::IdKept(id));
        if id.seq > self.totals.last_seq {
            self.take_place(id.seq, id.time);
        }
        if id.seq == self.totals.last_seq {
            id.id.clone_into(&mut self.last_id);
        }
        self.ids.insert(id);
        if let Some(log) = self.log_mut() {
            log.push(Kind::Id, |body| id.write(body));
            log.has_skipped = true;
            log.require();
        }
    }

    pub(super) fn restore_id(&mut self, id: MessageId<'_>) {
        self.record(|| Effect::IdRestored(id));
        self.ids.insert(id);
    }

    pub(super) fn restore_last_id(&mut self, id: &[u8]) {
        self.record(|| Effect::LastIdRestored(id));
        self.last_id = id.into();
    }

    /// Forgets ids, oldest first, until `is_recent` holds for an id's sequence and time or the budget is spent.
    pub fn expire_ids(&mut self, is_recent: impl Fn(StreamSeq, Timestamp) -> bool) {
        let mut expired = None;
        while !self.is_spent()
            && let Some(seq) = self.ids.expire_one(|id| is_recent(id.seq, id.time))
        {
            expired = expired.max(Some(seq));
            self.charge(cost::REMOVAL);
        }
        if let Some(until) = expired {
            self.record(|| Effect::IdsExpired { until });
        }
    }

    /// Returns the next message's sequence and time. Times rise strictly, so that a time identifies a place in the
    /// stream. The exception is a clock that has been set back by more than a second: times then follow the clock, or
    /// else every message would be dated in the future until the clock had caught up.
    #[inline]
    fn next_place(&self, now: Timestamp) -> (StreamSeq, Timestamp) {
        let after_last = self.totals.last_time.saturating_add(Nanos(1));
        let time = if after_last.saturating_since(now) > SECOND { now } else { now.max(after_last) };
        (self.totals.last_seq.next(), time)
    }

    #[inline]
    fn take_place(&mut self, seq: StreamSeq, time: Timestamp) {
        (self.totals.last_seq, self.totals.last_time) = (seq, time);
        self.last_id.clear();
    }

    #[inline]
    fn account_for(&mut self, stored: &Stored<'_>, entry: Entry, place: usize) {
        self.totals.messages += 1;
        self.totals.bytes += self.size_of_entry(&entry);
        self.index.add(entry, place);
        self.remember(MessageId { time: stored.time, seq: stored.seq, id: stored.content.id() });
    }

    #[inline]
    fn remember(&mut self, seen: MessageId<'_>) {
        if !seen.id.is_empty() {
            self.ids.insert(seen);
            self.last_id.extend_from_slice(seen.id);
        }
    }

    /// Removes a message. The removal reaches the log with the next commit, but no output waits for it until
    /// [`Store::require`] is called.
    #[inline]
    pub fn remove(&mut self, found: &Found) {
        if let Some(recorder) = &mut self.recorder {
            recorder.record_removal(found.entry.seq);
        }
        self.remove_unrecorded(found);
    }

    /// Records the removal of a message that is already gone, so that a copy of the owner drops its notes about that
    /// message too. Nothing is logged.
    pub fn record_absence(&mut self, seq: StreamSeq) {
        self.record(|| Effect::Removed { first: seq, last: seq });
    }

    /// Removes a message without recording an effect. The caller records its own.
    #[inline]
    pub(super) fn remove_unrecorded(&mut self, found: &Found) {
        self.charge(cost::REMOVAL);
        self.forget(found);
        let is_flush_due = match &mut self.medium {
            Medium::Files(files) => files.replayed.is_none() && files.log.list_removed(found.entry.seq),
            Medium::Memory(memory) => {
                memory.tidy(&mut self.index, found.at.segment);
                true
            }
        };
        if is_flush_due || self.subjects.has_many_emptied() {
            self.flush_removed();
        }
    }

    #[inline]
    pub(super) fn forget(&mut self, found: &Found) {
        let entry = &found.entry;
        self.first.take_if(|first| first.0 == entry.seq);
        self.chain = None;
        if self.recount.is_some() || entry.subject == SubjectId::UNKNOWN {
            self.recount = Some(Box::default());
            self.known_counts.take();
        }
        if let filter_count @ 1.. = self.known_counts.get_mut().filter_count() {
            self.known_counts.get_mut().handle_removed(entry.seq, self.subjects.text(entry.subject));
            self.charge(filter_count as u32 * cost::MATCH);
        }
        self.totals.messages = self.totals.messages.saturating_sub(1);
        let bytes = self.totals.bytes.saturating_sub(self.size_of_entry(entry));
        self.totals.bytes = if self.totals.messages == 0 { 0 } else { bytes };
        if self.subjects.remove_message(entry.subject, entry.seq, entry.previous()) {
            self.charge(cost::SEEK);
        }
        self.index.kill(found);
    }

    /// Counts a message as lost to damage. The caller then removes it.
    pub fn report_lost(&mut self, found: &Found) {
        self.lost.add(Some(found.entry.seq), self.size_of_entry(&found.entry));
    }

    /// Removes every message, in a time that does not depend on how many there are.
    pub fn clear(&mut self) {
        self.record(|| Effect::Cleared);
        self.flush_skipped();
        self.flush_removed();
        if let Some(log) = self.log_mut() {
            log.push_twice(Kind::Cleared, |_| {});
        }
        let garbage = self.forget_all();
        self.requests.discard(garbage);
    }

    pub(super) fn forget_all(&mut self) -> impl Send + use<> {
        (self.totals.messages, self.totals.bytes) = (0, 0);
        (self.first, self.chain, self.recount) = (None, None, None);
        self.known_counts.take();
        let blocks = self.index.clear();
        let bytes = match &mut self.medium {
            Medium::Memory(memory) => Some((memory.clear(), std::mem::take(&mut self.index.emptied))),
            Medium::Files(_) => None,
        };
        (blocks, bytes, std::mem::take(&mut self.subjects))
    }

    /// Logs a change to the owner's state, after the removals so far, and records it as an `Effect::Note`.
    pub fn note(&mut self, write: impl Fn(&mut Vec<u8>)) {
        self.record_note(&write);
        self.log_note(write);
    }

    /// Records an `Effect::Note` without logging it. The log either does not need the note or has it in another form.
    pub fn record_note(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(recorder) = &mut self.recorder {
            let mut note = Vec::new();
            write(&mut note);
            recorder.record(&Effect::Note(&note));
        }
    }

    /// Logs a note without recording an effect, because the note is valid only in this store. Recovery hands it back.
    pub fn log_note(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.flush_skipped();
        self.flush_removed();
        if let Some(files) = self.files_mut().filter(|files| files.replayed.is_none()) {
            let span = files.log.push_twice(Kind::Note, write);
            files.maintenance.note_logged_note(span.len);
        }
    }
}
