//! Removes messages whose time is up, by `max_age` or by their own TTL, before any client could see them.
//!
//! A subject's last message goes in one group with the marker that takes its place, so no crash loses or doubles one.
//! Markers may use the disk's reserve. Once that is spent a message goes without one, or its space could never be freed.

use super::Removal;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, Timestamp};
use crate::jetstream::api::message::directives::{self, MARKER_REASON, Ttl};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{Discard, GoDuration};
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::ingest::{Consequences, Draft, Producer};
use crate::jetstream::stream::state::{Change, NEVER};
use crate::store::{Access, Found, Wait, cost};

/// How long expiry waits if a marker cannot be written, and removing its message would not cure that.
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
            self.state.store().spend(0)?;
            self.expire_one(cx)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn next_expiry(&mut self, time_of_day: Timestamp) -> Result<Option<Timestamp>, Wait> {
        let config = self.state.config();
        // A sealed stream can take no marker.
        if config.max_age == Nanos::ZERO && self.state.ttls().is_empty() || config.sealed && self.leaves_markers() {
            return Ok(None);
        }
        let by_age = self.first_to_age(time_of_day)?.map_or(NEVER, |(_, at)| at);
        let soonest = by_age.min(self.state.ttls().soonest().unwrap_or(NEVER));
        Ok((soonest != NEVER).then(|| soonest.max(self.cleanup.stalled_until)))
    }

    /// A counter stream holds only totals.
    #[inline]
    fn leaves_markers(&self) -> bool {
        self.state.config().subject_delete_marker_ttl.is_positive() && !self.state.config().allow_msg_counter
    }

    /// The next message that `max_age` will remove, and when.
    #[inline]
    fn first_to_age(&mut self, time_of_day: Timestamp) -> Result<Option<(StreamSeq, Timestamp)>, Wait> {
        let max_age = self.state.config().max_age;
        let mut first = if max_age.is_positive() { self.state.store_mut().first()? } else { None };
        while let Some((seq, _)) = first
            && !self.state.ttls().is_empty()
            && self.state.ttls().get(seq) == Some(NEVER)
        {
            if seq >= self.state.aged_from() {
                self.state.store().spend(cost::REMOVAL)?;
                self.state.change(Change::AgedFrom(seq.next()));
            }
            first =
                self.state.store().first_from(self.state.aged_from())?.map(|found| (found.entry.seq, found.entry.time));
        }
        Ok(first.map(|first| (first.0, self.state.age_start_of_oldest(first, time_of_day).saturating_add(max_age))))
    }

    fn expire_one(&mut self, cx: &mut Context) -> Result<(), Wait> {
        let aged =
            self.first_to_age(cx.time_of_day())?.filter(|&(_, at)| at <= cx.time_of_day()).map(|(seq, at)| (at, seq));
        let timed = self.state.ttls().first_due(cx.time_of_day()).map(|due| (due.at, due.seq));
        let Some((_, seq)) = aged.into_iter().chain(timed).min() else { return Ok(()) };
        self.state.store().charge(if timed.is_some() { 3 * cost::REMOVAL } else { 1 });
        let Some(found) = self.state.store().find(seq)? else {
            self.state.forget_absent(seq);
            return Ok(());
        };
        if !self.leaves_markers() || self.state.store().count_of(found.entry.subject) != 1 {
            self.evict(cx, &found);
            return Ok(());
        }
        if found.entry.has_headers() {
            match self.state.store().read(&found, Access::InOrder)?.map(|stored| is_marker(stored.content.headers)) {
                Some(false) => {}
                Some(true) => {
                    self.evict(cx, &found);
                    return Ok(());
                }
                None => {
                    self.remove_damaged(cx, &found);
                    return Ok(());
                }
            }
        }
        self.replace_with_marker(cx, &found)
    }

    fn replace_with_marker(&mut self, cx: &mut Context, found: &Found) -> Result<(), Wait> {
        self.pace_republishing(cx)?;
        let (seq, marker) = (found.entry.seq, self.draft_marker(found));
        let bytes = self.state.store().totals().bytes + self.state.store().size_of(marker.content().len(), true);
        // Under `discard: new`, no other message may give way to it.
        if self.state.config().discard == Discard::New
            && bytes.saturating_sub(self.state.store().size_of_entry(&found.entry)) > self.ingest.bytes_max
        {
            self.evict(cx, found);
            return Ok(());
        }
        let has_room = self.state.store_mut().admit_marker(cx.now, marker.log_len())?;
        if !has_room && !self.state.store().only_lacks_space() {
            self.cleanup.stalled_until = cx.time_of_day() + RETRY_AFTER;
            return Ok(());
        }
        // Making room may have moved its segment in the catalog.
        let Some(found) = self.state.store().find(seq)? else { return Ok(()) };
        if !has_room {
            self.evict(cx, &found);
            return Ok(());
        }
        self.state.store_mut().begin_group();
        self.remove(cx, &found, Removal::Silent);
        self.apply_message(cx, &marker);
        self.state.store_mut().end_group();
        self.state.store().charge(MARKER_COST);
        Ok(())
    }

    fn draft_marker(&self, replaced: &Found) -> Draft<'static> {
        let (subject, seconds) = (
            self.state.store().subject(replaced.entry.subject),
            self.state.config().subject_delete_marker_ttl.as_secs(),
        );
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
            producer: Producer::Stream,
            subject: subject.to_vec().into(),
            headers: block.into(),
            payload: Default::default(),
            id: 0..0,
            consequences: Consequences { ttl: Some(Ttl::Seconds(seconds as u64)), follows, ..Consequences::default() },
        }
    }
}
