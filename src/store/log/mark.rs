//! The record that ends each commit.

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::codec::{Put, Reader};
use crate::store::disk::{SEGMENT_BYTES_MIN, SegmentId};
use crate::store::record::{Kind, Record};

/// The segment that follows a sealed one. With it, recovery notices a file that is missing or cut short.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Successor {
    pub id: SegmentId,
    pub allocated_bytes: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mark {
    /// How far the segment was durable when the commit was sealed.
    pub synced_until: u32,
    pub last_seq: StreamSeq,
    pub last_time: Timestamp,
    pub successor: Option<Successor>,
}

impl Mark {
    #[inline]
    pub fn write(&self, body: &mut Vec<u8>) {
        body.put(self.synced_until.into());
        body.put(self.last_seq.0);
        body.put_signed(self.last_time.0);
        body.put(self.successor.map_or(0, |it| it.id.number));
        body.put(self.successor.map_or(0, |it| it.allocated_bytes.into()));
    }

    /// Ignores what follows the fields, which is the place for a replicated commit's term and index.
    pub fn read(record: &Record<'_>) -> Option<Self> {
        let mut body = Reader(Some(record.body).filter(|_| record.kind == Kind::Mark)?);
        let (synced_until, last_seq, last_time) =
            (body.narrow()?, StreamSeq(body.number()?), Timestamp(body.signed()?));
        let id = body.number().filter(|&number| number > 0).map(SegmentId::log);
        let successor = id.map(|id| Successor { id, allocated_bytes: body.narrow().unwrap_or(SEGMENT_BYTES_MIN) });
        Some(Self { synced_until, last_seq, last_time, successor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_reads_back_with_a_term_and_an_index_after_it() {
        let successor = Some(Successor { id: SegmentId::log(4), allocated_bytes: 1 << 20 });
        for successor in [None, successor] {
            let mark = Mark { synced_until: 4096, last_seq: StreamSeq(9), last_time: Timestamp(-1), successor };
            let mut body = Vec::new();
            mark.write(&mut body);
            [3, 70_000].into_iter().for_each(|number| body.put(number));
            assert_eq!(Mark::read(&Record { kind: Kind::Mark, place: 0, is_bound: false, body: &body }), Some(mark));
        }
    }
}
