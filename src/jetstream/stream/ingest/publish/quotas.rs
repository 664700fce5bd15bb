//! Holds a publish to the limits on the bytes of its account and of the server.
//!
//! A publish counts for what it adds, less what it removes through a rollup or the stream's own limits. One that leaves
//! its stream no larger is never refused, so a stream that has reached a limit goes on dropping its oldest messages.

use super::{EarlierDrafts, Stream};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::message::directives::Rollup;
use crate::jetstream::api::{ApiError, Discard, Storage};
use crate::jetstream::catalog::memory_limit::Pressure;
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::store::{Content, Filter, MatchScan, Store, SubjectId, Totals, Wait, cost};

/// The stored messages that a publish would remove.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Displaced {
    /// The stream's oldest, until both this many messages and this many bytes have gone.
    Oldest { messages: u64, bytes: u64 },
    /// All on one subject.
    Subject(SubjectId),
}

/// Adds up the bytes that a publish would remove. That may take several turns, and it goes on from where it stopped
/// while the question and the store stay the same.
#[derive(Default)]
pub struct Displacement {
    question: Option<(Displaced, Totals)>,
    next: StreamSeq,
    messages: u64,
    bytes: u64,
    /// Where the question is a rollup on a wildcard instead: that, the store's totals, and how far it has come.
    matching: Option<Box<(Vec<u8>, Totals, MatchScan)>>,
}

impl Displacement {
    /// As [`Displacement::measure`], for the messages that match a filter.
    fn measure_matching(&mut self, store: &Store, filter: &[u8], bytes_enough: u64) -> Result<u64, Wait> {
        let totals = *store.totals();
        if !self.matching.as_deref().is_some_and(|(asked, then, _)| asked == filter && *then == totals) {
            *self = Self::default();
        }
        let begin = || Box::new((filter.into(), totals, MatchScan::new(Filter::new([filter]))));
        let (.., matches) = &mut **self.matching.get_or_insert_with(begin);
        while self.bytes < bytes_enough {
            store.spend(cost::BLOCK)?;
            let Some(found) = matches.next(store)? else { break };
            self.bytes += store.size_of_entry(&found.entry);
        }
        Ok(self.bytes)
    }

    /// Returns the bytes of the displaced messages, and stops counting at `bytes_enough`.
    fn measure(&mut self, store: &Store, displaced: Displaced, bytes_enough: u64) -> Result<u64, Wait> {
        let question = Some((displaced, *store.totals()));
        if self.question != question {
            let next = if matches!(displaced, Displaced::Subject(_)) { StreamSeq::MAX } else { StreamSeq::NONE };
            *self = Self { question, next, ..Self::default() };
        }
        while self.bytes < bytes_enough {
            store.spend(cost::BLOCK)?;
            let found = match displaced {
                Displaced::Oldest { messages, bytes } if self.messages >= messages && self.bytes >= bytes => None,
                Displaced::Oldest { .. } => store.first_from(self.next)?,
                Displaced::Subject(id) => store.last_of_until(id, &mut self.next)?,
            };
            let Some(found) = found else { break };
            self.next = match displaced {
                Displaced::Oldest { .. } => found.entry.seq.next(),
                Displaced::Subject(_) => found.entry.previous(),
            };
            self.messages += 1;
            self.bytes += store.size_of_entry(&found.entry);
        }
        Ok(self.bytes)
    }
}

/// A message that is being checked.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub content: &'a Content<'a>,
    pub rollup: Option<Rollup>,
    /// The drafts before it in its group.
    pub ahead: Option<&'a EarlierDrafts>,
}

impl Stream {
    /// Returns the bytes that the message was found to remove from its subject, or by a rollup of all.
    #[inline(always)]
    pub(in crate::jetstream::stream) fn check_publish_quotas(
        &mut self,
        cx: &Context,
        candidate: Candidate<'_>,
    ) -> Result<u64, CommandError> {
        let Candidate { content, ahead, .. } = candidate;
        let (storage, reported, held) =
            (self.state.config().storage, self.reported.stored_bytes, self.state.store().totals().bytes);
        let added =
            ahead.map_or(0, |it| it.bytes) + self.state.store().size_of(content.len(), !content.headers.is_empty());
        let pressure = self.memory_pressure(cx, content);
        refuse_if(pressure == Pressure::Beyond, ApiError::insufficient_resources)?;
        // As in nats-server, the server takes the message that crosses its limit, and an account does not.
        let (bytes_max, refusal): (_, fn() -> ApiError) =
            if pressure == Pressure::AtLimit || cx.limits.quota.is_exceeded_by(storage, reported, held) {
                (held, ApiError::insufficient_resources)
            } else if self.js_account.quota.is_exceeded_by(storage, reported, held + added) {
                (held.max(self.js_account.quota.room_for(storage, reported)), ApiError::account_exceeded)
            } else {
                return Ok(0);
            };
        self.check_displacement(candidate, added, bytes_max, refusal)
    }

    #[inline]
    fn memory_pressure(&self, cx: &Context, content: &Content<'_>) -> Pressure {
        let store = self.state.store();
        let takes_memory = || !content.id().is_empty() || store.find_subject(content.subject).is_none();
        match self.state.config().storage {
            Storage::Memory => cx.limits.memory.pressure(self.reported.memory_bytes, store.memory_bytes()),
            // Memory streams stop growing at the limit, which leaves the margin to file streams.
            Storage::File if cx.limits.memory.is_beyond_margin() && takes_memory() => Pressure::Beyond,
            Storage::File => Pressure::Below,
        }
    }

    /// Refuses a message unless the stream will hold `bytes_max` at most, after `added` has come and removals are done.
    #[inline(never)]
    fn check_displacement(
        &mut self,
        candidate: Candidate<'_>,
        added: u64,
        bytes_max: u64,
        refusal: fn() -> ApiError,
    ) -> Result<u64, CommandError> {
        let drops_oldest = self.state.config().discard == Discard::Old;
        // A message beyond the stream's own limit would push out all others, and then itself.
        refuse_if(drops_oldest && added > self.ingest.bytes_max, refusal)?;
        if drops_oldest && self.ingest.bytes_max <= bytes_max {
            return Ok(0);
        }
        let totals = *self.state.store().totals();
        let excess = (totals.bytes + added).saturating_sub(bytes_max);
        let (messages_ahead, replaced_ahead) = candidate.ahead.map_or((0, 0), |it| (it.messages, it.replaced_bytes));
        let replaced = self.replaced_bytes(candidate, excess.saturating_sub(replaced_ahead))?;
        let mut removed = replaced_ahead + replaced;
        if removed == 0 && drops_oldest {
            let messages_max =
                u64::try_from(self.state.config().max_msgs).ok().filter(|&max| max > 0).unwrap_or(u64::MAX);
            let oldest = Displaced::Oldest {
                messages: (totals.messages + messages_ahead + 1).saturating_sub(messages_max),
                bytes: (totals.bytes + added).saturating_sub(self.ingest.bytes_max),
            };
            removed = self.ingest.displacement.measure(self.state.store(), oldest, excess)?;
        }
        refuse_if(removed < excess, refusal)?;
        Ok(replaced)
    }

    /// What a rollup or `max_msgs_per_subject` takes away for this message, counted up to `bytes_enough` at least.
    fn replaced_bytes(&mut self, candidate: Candidate<'_>, bytes_enough: u64) -> Result<u64, Wait> {
        let Candidate { content, rollup, ahead } = candidate;
        // An earlier draft may have been credited with the same messages.
        if ahead.is_some_and(|ahead| ahead.has_rolled_up_others || ahead.subjects.contains_key(content.subject)) {
            return Ok(0);
        }
        let per_subject_max = self.state.config().max_msgs_per_subject;
        match (rollup, self.state.store().find_subject(content.subject)) {
            (Some(Rollup::All), _) => Ok(self.state.store().totals().bytes),
            (Some(Rollup::Matching), _) if ahead.is_none_or(|ahead| ahead.messages == 0) => {
                self.ingest.displacement.measure_matching(self.state.store(), content.subject, bytes_enough)
            }
            (Some(Rollup::Subject), Some(id)) => {
                self.ingest.displacement.measure(self.state.store(), Displaced::Subject(id), bytes_enough)
            }
            (None, Some(id)) if per_subject_max > 0 && self.state.store().count_of(id) >= per_subject_max as u64 => {
                Ok(self
                    .state
                    .store_mut()
                    .first_of(id)?
                    .map_or(0, |oldest| self.state.store().size_of_entry(&oldest.entry)))
            }
            _ => Ok(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;

    /// Each message counts for 16 bytes, a subject of 1 and a payload of 3.
    fn store_of(subjects: impl Iterator<Item = &'static [u8]>) -> Store {
        let mut store = Store::in_memory();
        for subject in subjects {
            store.append(
                Timestamp(1),
                Content { subject, headers: b"", payload: b"abc", id: 0..0 },
                store.find_subject(subject),
            );
        }
        store
    }

    /// Also returns the number of turns that it took.
    fn measure(store: &Store, displaced: Displaced, bytes_enough: u64) -> (u64, usize) {
        let mut displacement = Displacement::default();
        let in_turn = |turn| {
            store.reset_budget();
            displacement.measure(store, displaced, bytes_enough).ok().map(|bytes| (bytes, turn))
        };
        (1..100).find_map(in_turn).expect("it makes progress")
    }

    #[test]
    fn the_oldest_go_until_both_limits_are_met() {
        let store = store_of([&b"a"[..]; 10].into_iter());
        let bytes_of = |messages, bytes| measure(&store, Displaced::Oldest { messages, bytes }, u64::MAX).0;
        assert_eq!([bytes_of(0, 0), bytes_of(1, 0), bytes_of(1, 41), bytes_of(99, 0)], [0, 20, 60, 200]);
    }

    #[test]
    fn a_long_subject_is_counted_over_several_turns_and_no_further_than_needed() {
        let store = store_of([&b"a"[..], b"b"].into_iter().cycle().take(10_000));
        let subject = Displaced::Subject(store.find_subject(b"a").unwrap());
        assert!(matches!(measure(&store, subject, u64::MAX), (100_000, 2..)));
        assert_eq!(measure(&store, subject, 30), (40, 1));
    }
}
