//! Reads from a stream without a consumer: single messages, and its state.

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::response::{Lost, Page, SUBJECTS_MAX, StateInfo, StoredMessage, StreamDetails, StreamInfo};
use crate::jetstream::api::{Lookup, StreamQuery};
use crate::jetstream::context::Context;
use crate::jetstream::stream::{Stage, Stream};
use crate::store::{Access, Filter, Found, NextSearch, Store, SubjectListing, Wait, cost};
use crate::subject;

/// The most gaps that `deleted_details` lists; `num_deleted` counts them all.
const DELETED_LISTED_MAX: usize = 1 << 20;

/// A message that [`Stream::look_up`] has just found, and so is whole and in memory.
pub(in crate::jetstream::stream) fn stored_message<'a>(
    store: &'a Store,
    found: &Found,
    no_headers: bool,
) -> StoredMessage<'a> {
    let stored = store.read(found, Access::Single).ok().flatten().expect("it was just read");
    let (content, time) = (stored.content, stored.time);
    let headers = if no_headers { b"" } else { content.headers };
    StoredMessage { subject: content.subject, seq: stored.seq.0, headers, payload: content.payload, time }
}

impl Stream {
    /// Finds a message and reads it. A damaged one is lost, and the search starts again without it.
    pub(in crate::jetstream::stream) fn look_up(
        &mut self,
        cx: &mut Context,
        lookup: &Lookup,
    ) -> Result<Option<Found>, Wait> {
        self.read_found(cx, |stream| stream.search(lookup))
    }

    /// The same for the last message of one subject.
    #[inline]
    pub(super) fn look_up_last(&mut self, cx: &mut Context, subject: &[u8]) -> Result<Option<Found>, Wait> {
        self.read_found(cx, |stream| {
            stream.state.store().find_subject(subject).map_or(Ok(None), |id| stream.state.store_mut().last_of(id))
        })
    }

    #[inline]
    fn read_found(
        &mut self,
        cx: &mut Context,
        search: impl Fn(&mut Self) -> Result<Option<Found>, Wait>,
    ) -> Result<Option<Found>, Wait> {
        loop {
            let Some(found) = search(self)? else { return Ok(None) };
            if self.state.store().read(&found, Access::Single)?.is_some() {
                return Ok(Some(found));
            }
            self.stage = Stage::Start;
            self.remove_damaged(cx, &found);
        }
    }

    fn search(&mut self, lookup: &Lookup) -> Result<Option<Found>, Wait> {
        let (from, filter) = match lookup {
            Lookup::Malformed => return Ok(None),
            Lookup::Seq(seq) => return self.state.store().find(StreamSeq(*seq)),
            Lookup::Last { filter } if subject::is_valid_literal(filter.as_bytes()) => {
                return self
                    .state
                    .store()
                    .find_subject(filter.as_bytes())
                    .map_or(Ok(None), |id| self.state.store_mut().last_of(id));
            }
            Lookup::Last { filter } => {
                return self.last_matching(&Filter::new([filter])).and_then(|it| self.state.store().find(it));
            }
            Lookup::Next { seq, filter } => (StreamSeq(*seq), Some(filter)),
            Lookup::Since { time, filter } => (self.state.store().seq_from_time(*time)?, filter.as_ref()),
        };
        let filter = Filter::new(filter);
        if !self.is_midway() {
            self.stage = Stage::Seeking(NextSearch::new(from));
        }
        let Stage::Seeking(search) = &mut self.stage else { unreachable!("a get has one stage") };
        search.go_on(self.state.store_mut(), &filter)
    }

    pub(in crate::jetstream::stream) fn state_info(&mut self) -> Result<StateInfo, Wait> {
        self.state.store_mut().first().map(|first| self.state_from(first))
    }

    /// For a list, while the first message's block is being read.
    pub(in crate::jetstream::stream) fn rough_state_info(&self) -> StateInfo {
        self.state_from(self.state.store().first_roughly())
    }

    fn state_from(&self, first: Option<(StreamSeq, Timestamp)>) -> StateInfo {
        let (totals, lost) = (self.state.store().totals(), self.state.store().lost());
        let end = if totals.last_seq == StreamSeq::NONE { StreamSeq::NONE } else { totals.last_seq.next() };
        let (first_seq, first_time) = first.unwrap_or((end, Timestamp::ZERO));
        StateInfo {
            messages: totals.messages,
            bytes: totals.bytes,
            first_seq: first_seq.0,
            first_ts: first_time,
            last_seq: totals.last_seq.0,
            last_ts: totals.last_time,
            num_subjects: self.state.store().subject_count(),
            num_deleted: (end - first_seq).saturating_sub(totals.messages),
            lost: (lost.count > 0)
                .then(|| Lost { msgs: lost.seqs.iter().map(|seq| seq.0).collect(), bytes: lost.bytes }),
            consumer_count: self.state.consumers().listed_len(),
            ..StateInfo::default()
        }
    }

    pub(in crate::jetstream::stream) fn info(&mut self, cx: &Context) -> Result<StreamInfo, Wait> {
        let (state, domain) = (self.state_info()?, cx.host.domain().into());
        let origins = self.gauges().read(self.state.config(), cx.time_of_day());
        Ok(StreamInfo {
            config: (**self.state.config()).clone(),
            created: self.state.created(),
            state,
            domain,
            origins,
            ts: cx.time_of_day(),
        })
    }

    pub(in crate::jetstream::stream) fn describe(
        &mut self,
        cx: &Context,
        query: &StreamQuery,
    ) -> Result<StreamDetails, Wait> {
        let mut info = self.info(cx)?;
        if !self.is_midway() {
            let list =
                |filter| SubjectListing::new(self.state.store(), Filter::new([filter]), query.offset, SUBJECTS_MAX);
            let subjects = query.subjects_filter.as_ref().map(list);
            self.stage = Stage::Describing { subjects, next: StreamSeq(info.state.first_seq), deleted: Vec::new() };
        }
        let Stage::Describing { subjects, next, deleted } = &mut self.stage else { unreachable!("it was set") };
        if let Some(subjects) = subjects {
            subjects.go_on(self.state.store())?;
        }
        while query.deleted_details && deleted.len() < DELETED_LISTED_MAX.min(info.state.num_deleted as usize) {
            self.state.store().spend(cost::MATCH)?;
            let live = self
                .state
                .store()
                .first_from(*next)?
                .map_or(StreamSeq(info.state.last_seq).next(), |found| found.entry.seq);
            deleted.extend((next.0..live.0).take(DELETED_LISTED_MAX - deleted.len()));
            if std::mem::replace(next, live.next()) > live {
                break;
            }
        }
        let (total, counts) = subjects.take().map(SubjectListing::finish).unwrap_or_default();
        let page = if total == 0 { Page::default() } else { Page::new(total, query.offset, SUBJECTS_MAX) };
        info.state.subjects = counts;
        info.state.deleted = std::mem::take(deleted);
        Ok(StreamDetails { page, info })
    }
}
