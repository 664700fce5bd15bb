//! Works out, from the surviving records, which messages a stream should hold and what cannot be known.

use super::extent::message_in;
use super::seq_set::SeqSet;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::codec::Reader;
use crate::store::disk::SegmentId;
use crate::store::index::dedup::MessageId;
use crate::store::log::mark::Mark;
use crate::store::record::{HEADER_BYTES, Kind, Record};
use crate::store::{Lost, Store};

/// A longer run of sequences that damage has hidden counts as lost at once, whatever removals follow.
const HIDDEN_RUN_MAX: u64 = 1 << 24;

/// What is missing between the last record that had a sequence and the next one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    #[default]
    None,
    /// One damaged record. A removal or a note has a second copy, so only a message can be lost with it.
    Record,
    /// Records of any kind were lost.
    Records,
    /// Segments are missing. They may simply have been freed once their messages were gone.
    Segments,
}

impl Gap {
    /// Classifies an unreadable stretch. It is a single record if either the length or the body's checksum in its
    /// header fits.
    pub fn of_damage(bytes: &[u8]) -> Self {
        let Some((header, body)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return Self::Record };
        let is_one =
            header[8..12] == (body.len() as u32).to_le_bytes() || header[4..8] == crc32c::crc32c(body).to_le_bytes();
        if is_one { Self::Record } else { Self::Records }
    }
}

#[derive(Default)]
pub struct LiveMessages {
    /// The messages that were stored and not removed, whether or not they can be read.
    pub live: SeqSet,
    /// The messages that were lost and are not in `live`.
    pub lost: Lost,
    pub last_seq: StreamSeq,
    pub last_time: Timestamp,
    pub last_id: Vec<u8>,
    /// The log that is known to come next.
    pub successor: Option<SegmentId>,
    /// Removals and notes may have been lost while the stream's last sequence was this or lower.
    doubtful_until: Option<StreamSeq>,
    gap: Gap,
    /// The stream was cleared after a gap, so only the next known sequence will show how much that removed.
    is_clear_pending: bool,
}

impl LiveMessages {
    pub fn handle_gap(&mut self, gap: Gap) {
        self.gap = self.gap.max(gap);
    }

    /// Call with each record of the logs, in order. Notes are ignored.
    pub fn handle_record(&mut self, record: &Record<'_>) {
        let mut body = Reader(record.body);
        match record.kind {
            Kind::Message | Kind::Erased => {
                let Some(stored) = message_in(record) else { return self.handle_gap(Gap::Record) };
                self.reach(stored.seq.previous());
                self.advance(stored.seq, stored.time, stored.content.id());
                if record.kind == Kind::Message {
                    self.live.insert(stored.seq);
                } else {
                    self.live.remove(stored.seq);
                }
            }
            Kind::Mark => {
                let mark = Mark::read(record);
                if let Some(Mark { last_seq: seq, last_time: time, .. }) = mark
                    && seq <= Store::PLACED_SEQ_MAX
                {
                    self.reach(seq);
                    self.advance(seq, time, b"");
                }
                self.successor = mark.and_then(|mark| Some(mark.successor?.id));
            }
            Kind::Removed => {
                let mut last = 0_u64;
                while let (Some(distance), Some(len)) = (body.signed(), body.number()) {
                    let first = last.wrapping_add_signed(distance);
                    last = first.saturating_add(len);
                    self.live.remove_run(first..=last);
                }
            }
            Kind::Cleared if self.gap == Gap::None => self.live.remove_run(0..=self.last_seq.0),
            Kind::Cleared => self.is_clear_pending = true,
            Kind::Id => {
                if let Some(seen) =
                    MessageId::read(record.body).filter(|it| it.seq > self.last_seq && it.seq <= Store::PLACED_SEQ_MAX)
                {
                    self.reach(seen.seq.previous());
                    self.advance(seen.seq, seen.time, seen.id);
                }
            }
            Kind::Index | Kind::Note | Kind::Padding | Kind::Copy => {}
        }
    }

    pub fn advance(&mut self, seq: StreamSeq, time: Timestamp, id: &[u8]) {
        if seq > self.last_seq {
            (self.last_seq, self.last_time) = (seq, time);
            id.clone_into(&mut self.last_id);
        }
    }

    /// Ends any gap, given that the stream had reached `seq` by its end.
    fn reach(&mut self, seq: StreamSeq) {
        let gap = std::mem::take(&mut self.gap);
        if gap >= Gap::Records {
            self.doubtful_until = self.doubtful_until.max(Some(seq));
        }
        if std::mem::take(&mut self.is_clear_pending) {
            self.live.remove_run(0..=seq.0);
        } else if matches!(gap, Gap::Record | Gap::Records) && seq > self.last_seq {
            match seq - self.last_seq {
                ..=HIDDEN_RUN_MAX => {
                    (self.last_seq.0 + 1..=seq.0).for_each(|hidden| self.live.insert(StreamSeq(hidden)))
                }
                _ => self.lost.add_run(self.last_seq.next(), seq.next()),
            }
        }
    }

    /// Call after the last record. If removals and notes may have been lost, returns the last sequence that they could
    /// have concerned.
    pub fn finish(&mut self) -> Option<StreamSeq> {
        self.reach(self.last_seq);
        self.doubtful_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::codec::Put;
    use crate::store::index::subjects::SubjectId;
    use crate::store::record::{Content, Stored};

    fn take(live_messages: &mut LiveMessages, kind: Kind, body: &[u8]) {
        live_messages.handle_record(&Record { kind, place: 0, is_bound: false, body });
    }

    fn store(live_messages: &mut LiveMessages, seq: u64) {
        let (content, mut bytes) = (Content { subject: b"a", ..Content::default() }, Vec::new());
        Stored { seq: StreamSeq(seq), time: Timestamp(1), subject_id: SubjectId(0), content }.write(&mut bytes);
        take(live_messages, Kind::Message, &bytes[HEADER_BYTES..]);
    }

    fn live(live_messages: &LiveMessages) -> Vec<u64> {
        live_messages.live.iter().map(|seq| seq.0).collect()
    }

    #[test]
    fn damage_hides_messages_that_count_until_they_are_removed_and_freed_segments_hide_none() {
        let (mut live_messages, mut removal) = (LiveMessages::default(), Vec::new());
        store(&mut live_messages, 1);
        live_messages.handle_gap(Gap::Record);
        store(&mut live_messages, 4);
        removal.put_signed(2);
        removal.put(0);
        take(&mut live_messages, Kind::Removed, &removal);
        assert_eq!((live(&live_messages), live_messages.finish()), (vec![1, 3, 4], None));
        live_messages.handle_gap(Gap::Segments);
        store(&mut live_messages, 9);
        assert_eq!((live(&live_messages), live_messages.finish()), (vec![1, 3, 4, 9], Some(StreamSeq(8))));
    }

    #[test]
    fn a_purge_that_follows_a_gap_takes_the_packed_messages_before_it_and_none_after_it() {
        let mut live_messages = LiveMessages::default();
        [5, 20].into_iter().for_each(|seq| live_messages.live.insert(StreamSeq(seq)));
        live_messages.handle_gap(Gap::Segments);
        take(&mut live_messages, Kind::Cleared, b"");
        store(&mut live_messages, 10);
        assert_eq!(live(&live_messages), [10, 20]);
    }
}
