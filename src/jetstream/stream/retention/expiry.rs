//! Removes messages whose time is up, by `max_age` or by their own TTL, before any client could see them.
//!
//! A subject's last message goes in one group with the marker that takes its place, so no crash loses or doubles one.
//! Markers may use the disk's reserve. Once that is spent a message goes without one, or its space could never be freed.

use super::Removal;
use super::agenda::NEVER;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, Timestamp};
use crate::jetstream::api::message::directives::{self, MARKER_REASON, Ttl};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{Discard, GoDuration};
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::ingest::{Draft, Effects, Origin};
use crate::store::{Access, Found, Wait, cost};

/// While a marker cannot be written, and removing its message would not cure that.
const RETRY_AFTER: Nanos = SECOND;
const MARKER_COST: u32 = 1_000;

/// A Key-Value purge says as much as a marker does.
fn is_marker(block: &[u8]) -> bool {
    headers::find(block, MARKER_REASON.as_bytes()).is_some() || headers::find(block, b"KV-Operation") == Some(b"PURGE")
}

impl Stream {
    #[inline]
    pub(super) fn remove_expired(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while self.next_expiry(cx.time_of_day())?.is_some_and(|at| at <= cx.time_of_day()) {
            self.store.spend(0)?;
            self.expire_one(cx)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn next_expiry(&mut self, time_of_day: Timestamp) -> Result<Option<Timestamp>, Wait> {
        let config = &self.config;
        // A sealed stream can take no marker.
        if config.max_age == Nanos::ZERO && self.agenda.ttls.is_empty() || config.sealed && self.leaves_markers() {
            return Ok(None);
        }
        let by_age = self.first_to_age(time_of_day)?.map_or(NEVER, |(_, at)| at);
        let soonest = by_age.min(self.agenda.ttls.soonest().unwrap_or(NEVER));
        Ok((soonest != NEVER).then(|| soonest.max(self.agenda.stalled_until)))
    }

    /// A counter stream holds only totals.
    #[inline]
    fn leaves_markers(&self) -> bool {
        self.config.subject_delete_marker_ttl.is_positive() && !self.config.allow_msg_counter
    }

    /// The next message that `max_age` will remove, and when.
    #[inline]
    fn first_to_age(&mut self, time_of_day: Timestamp) -> Result<Option<(StreamSeq, Timestamp)>, Wait> {
        let max_age = self.config.max_age;
        let mut first = if max_age.is_positive() { self.store.first()? } else { None };
        while let Some((seq, _)) = first
            && !self.agenda.ttls.is_empty()
            && self.agenda.ttls.get(seq) == Some(NEVER)
        {
            if seq >= self.agenda.aged_from {
                self.store.spend(cost::REMOVAL)?;
                self.agenda.aged_from = seq.next();
            }
            first = self.store.first_from(self.agenda.aged_from)?.map(|found| (found.entry.seq, found.entry.time));
        }
        Ok(first.map(|first| (first.0, self.start_of_age(first, time_of_day).saturating_add(max_age))))
    }

    /// The time of day from which the age of the oldest message, or of the oldest id, counts.
    #[inline]
    pub(super) fn start_of_age(&mut self, oldest: (StreamSeq, Timestamp), time_of_day: Timestamp) -> Timestamp {
        self.agenda.ages.check_oldest(oldest, self.store.totals().last_seq, time_of_day);
        self.agenda.ages.start(oldest.0, oldest.1)
    }

    fn expire_one(&mut self, cx: &mut Context) -> Result<(), Wait> {
        let aged =
            self.first_to_age(cx.time_of_day())?.filter(|&(_, at)| at <= cx.time_of_day()).map(|(seq, at)| (at, seq));
        let timed = self.agenda.ttls.first_due(cx.time_of_day()).map(|due| (due.at, due.seq));
        let Some((_, seq)) = aged.into_iter().chain(timed).min() else { return Ok(()) };
        self.store.charge(if timed.is_some() { 3 * cost::REMOVAL } else { 1 });
        let Some(found) = self.store.find(seq)? else {
            self.agenda.forget(seq);
            return Ok(());
        };
        if !self.leaves_markers() || self.store.count_of(found.entry.subject) != 1 {
            self.evict(cx, &found);
            return Ok(());
        }
        if found.entry.has_headers() {
            match self.store.read(&found, Access::InOrder)?.map(|stored| is_marker(stored.content.headers)) {
                Some(false) => {}
                Some(true) => {
                    self.evict(cx, &found);
                    return Ok(());
                }
                None => {
                    self.lose(cx, &found);
                    return Ok(());
                }
            }
        }
        self.replace_with_marker(cx, &found)
    }

    fn replace_with_marker(&mut self, cx: &mut Context, found: &Found) -> Result<(), Wait> {
        self.pace_republishing(cx)?;
        let (seq, marker) = (found.entry.seq, self.draft_marker(found));
        let bytes = self.store.totals().bytes + self.store.size_of(marker.content().len(), true);
        // Under `discard: new`, no other message may give way to it.
        if self.config.discard == Discard::New
            && bytes.saturating_sub(self.store.size_of_entry(&found.entry)) > self.bytes_max
        {
            self.evict(cx, found);
            return Ok(());
        }
        let has_room = self.store.admit_marker(cx.now, marker.log_len())?;
        if !has_room && !self.store.only_lacks_space() {
            self.agenda.stalled_until = cx.time_of_day() + RETRY_AFTER;
            return Ok(());
        }
        // Making room may have moved its segment in the catalog.
        let Some(found) = self.store.find(seq)? else { return Ok(()) };
        if !has_room {
            self.evict(cx, &found);
            return Ok(());
        }
        self.store.begin_group();
        self.remove(cx, &found, Removal::Silent);
        self.apply_message(cx, &marker);
        self.store.end_group();
        self.store.charge(MARKER_COST);
        Ok(())
    }

    fn draft_marker(&self, replaced: &Found) -> Draft<'static> {
        let (subject, seconds) =
            (self.store.subject(replaced.entry.subject), self.config.subject_delete_marker_ttl.as_secs());
        let mut block = Vec::new();
        headers::reopen(&mut block, b"");
        headers::write_field(&mut block, MARKER_REASON, b"MaxAge");
        headers::write_field(
            &mut block,
            directives::TTL,
            GoDuration(Nanos::from_secs(seconds).0).to_string().as_bytes(),
        );
        headers::write_field(&mut block, directives::ROLLUP, b"sub");
        block.extend_from_slice(headers::LINE_END);
        let follows = self.republishes(subject).then_some(replaced.entry.seq);
        Draft {
            origin: Origin::Stream,
            subject: subject.to_vec().into(),
            headers: block.into(),
            payload: Default::default(),
            id: 0..0,
            effects: Effects { ttl: Some(Ttl::Seconds(seconds as u64)), follows, ..Effects::default() },
        }
    }
}
