//! What a store holds, in a form that tests can compare with another store's.

use std::collections::{BTreeMap, BTreeSet};

use super::index::subjects::SubjectId;
use super::{Access, Content, Disk, Store, Totals};
use crate::base::ids::StreamSeq;
use crate::base::time::{SECOND, SteadyTime, Timestamp};

#[derive(Debug, Clone, PartialEq)]
pub struct StoreContents {
    pub totals: Totals,
    /// The sequence of each message, or `None` where it is known only to an index that is not in memory.
    pub seqs: Vec<Option<StreamSeq>>,
    pub counts_by_subject: BTreeMap<String, u64>,
    pub ids: BTreeSet<(StreamSeq, Timestamp, String)>,
    pub last_id: String,
}

fn text(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

/// A checksum of everything in a message except its sequence.
pub fn digest(time: Timestamp, Content { subject, headers, payload, id }: &Content<'_>) -> u32 {
    let numbers = [time.0, subject.len() as i64, headers.len() as i64, id.start as i64, id.end as i64];
    let numbers = numbers.map(i64::to_le_bytes);
    [numbers.as_flattened(), subject, headers, payload].into_iter().fold(0, crc32c::crc32c_append)
}

impl Store {
    /// Describes the store without reading the disk or touching the caches, so the store's later behaviour is
    /// unaffected.
    pub fn contents(&self) -> StoreContents {
        let subjects = (0..self.subjects.slots()).map(SubjectId).filter(|&id| self.count_of(id) > 0);
        let mut ids = BTreeSet::new();
        for mut piece in self.ids.snapshot().pieces() {
            while let Some(id) = super::MessageId::read(piece) {
                piece = &piece[id.encoded_len()..];
                ids.insert((id.seq, id.time, text(id.id)));
            }
        }
        StoreContents {
            totals: self.totals,
            seqs: self.index.known_seqs(),
            counts_by_subject: subjects.map(|id| (text(self.subject(id)), self.count_of(id))).collect(),
            ids,
            last_id: text(&self.last_id),
        }
    }

    /// Reads every message, and gives the [`digest`] of each that is not damaged.
    pub fn digests(&mut self, disk: &dyn Disk, mut now: SteadyTime) -> BTreeMap<StreamSeq, u32> {
        let (mut digests, mut next) = (BTreeMap::new(), StreamSeq::NONE);
        loop {
            let read = self.first_from(next).and_then(|found| {
                let read = |found| Ok(self.read(&found, Access::InOrder)?.map(|it| digest(it.time, &it.content)));
                found.map(|found| read(found).map(|digest| (found.entry.seq, digest))).transpose()
            });
            match read {
                Ok(None) => return digests,
                Ok(Some((seq, digest))) => {
                    digests.extend(digest.map(|digest| (seq, digest)));
                    next = seq.next();
                }
                Err(super::Wait) => {
                    now += SECOND;
                    assert!(self.run_reads(disk, now, usize::MAX), "message {} waits for no read", next.0);
                }
            }
        }
    }
}
