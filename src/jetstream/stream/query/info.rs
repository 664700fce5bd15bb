//! The `state` of a stream's info, and the lists of subjects and of deleted messages that a request may add to it.

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::StreamQuery;
use crate::jetstream::api::response::{Lost, Page, SUBJECTS_MAX, StateInfo, StreamDetails, StreamInfo};
use crate::jetstream::stream::state::StreamState;
use crate::store::{Filter, Store, SubjectListing, Wait, cost};

/// The most gaps that `deleted_details` lists; `num_deleted` counts them all.
const DELETED_LISTED_MAX: usize = 1 << 20;

pub fn state_info(state: &mut StreamState) -> Result<StateInfo, Wait> {
    state.store_mut().first().map(|first| state_from(state, first))
}

/// Stands in for [`state_info`] while the first message's block is being read.
pub fn rough_state_info(state: &StreamState) -> StateInfo {
    state_from(state, state.store().first_roughly())
}

fn state_from(state: &StreamState, first: Option<(StreamSeq, Timestamp)>) -> StateInfo {
    let (totals, lost) = (state.store().totals(), state.store().lost());
    let end = if totals.last_seq == StreamSeq::NONE { StreamSeq::NONE } else { totals.last_seq.next() };
    let (first_seq, first_time) = first.unwrap_or((end, Timestamp::ZERO));
    StateInfo {
        messages: totals.messages,
        bytes: totals.bytes,
        first_seq: first_seq.0,
        first_ts: first_time,
        last_seq: totals.last_seq.0,
        last_ts: totals.last_time,
        num_subjects: state.store().subject_count(),
        num_deleted: (end - first_seq).saturating_sub(totals.messages),
        lost: (lost.count > 0).then(|| Lost { msgs: lost.seqs.iter().map(|seq| seq.0).collect(), bytes: lost.bytes }),
        consumer_count: state.consumers().listed_len(),
        ..StateInfo::default()
    }
}

/// The lists that a request for a stream's info has asked for, as far as they have been made.
pub struct DetailListing {
    subjects: Option<SubjectListing>,
    /// Where the search for deleted messages goes on.
    next: StreamSeq,
    deleted: Vec<u64>,
}

impl DetailListing {
    pub fn new(store: &Store, query: &StreamQuery, state: &StateInfo) -> Self {
        let list = |filter| SubjectListing::new(store, Filter::new([filter]), query.offset, SUBJECTS_MAX);
        Self {
            subjects: query.subjects_filter.as_ref().map(list),
            next: StreamSeq(state.first_seq),
            deleted: Vec::new(),
        }
    }

    /// Goes on with the lists, and adds them to `info` once they are whole.
    pub fn complete(
        &mut self,
        store: &Store,
        query: &StreamQuery,
        mut info: StreamInfo,
    ) -> Result<StreamDetails, Wait> {
        if let Some(subjects) = &mut self.subjects {
            subjects.go_on(store)?;
        }
        if query.deleted_details {
            self.list_deleted(store, &info.state)?;
        }
        let (total, counts) = self.subjects.take().map(SubjectListing::finish).unwrap_or_default();
        let page = if total == 0 { Page::default() } else { Page::new(total, query.offset, SUBJECTS_MAX) };
        info.state.subjects = counts;
        info.state.deleted = std::mem::take(&mut self.deleted);
        Ok(StreamDetails { page, info })
    }

    fn list_deleted(&mut self, store: &Store, state: &StateInfo) -> Result<(), Wait> {
        while self.deleted.len() < DELETED_LISTED_MAX.min(state.num_deleted as usize) {
            store.spend(cost::MATCH)?;
            let live = store.first_from(self.next)?.map_or(StreamSeq(state.last_seq).next(), |found| found.entry.seq);
            self.deleted.extend((self.next.0..live.0).take(DELETED_LISTED_MAX - self.deleted.len()));
            if std::mem::replace(&mut self.next, live.next()) > live {
                break;
            }
        }
        Ok(())
    }
}
