//! The way into a stream for any message, whoever sends it and whatever it asks for.
//!
//! A check may wait or refuse, and changes nothing. It gives a [`Draft`], which is then stored without fail, together
//! with all that it leaves the stream to do: after a crash there is both or neither.

pub mod batches;
mod counter;
mod firing;
pub mod lookahead;
pub mod publish;
mod republish;
pub mod schedules;
mod zones;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use self::counter::Total;
use self::publish::{Candidate, Displacement, PublishOutcome, Room, check_size, range_in};
use self::republish::Republisher;
pub use self::zones::Zones;
use super::Stream;
use super::state::{Change, Due, OwedRollup, RollupScope};
use crate::jetstream::host::Host;
use crate::jetstream::stream::error::{CommandError, refuse_if};

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::message::directives::{self, Directives, Rollup, Ttl};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, PublishHeaders, Renaming, StreamConfig};
use crate::jetstream::context::Context;
use crate::store::{Access, Content, LastSearch, Store};

/// The most that the notes of one message take in the log.
const NOTES_BYTES_MAX: usize = 512;

/// Messages with a TTL in one stream, and likewise schedules. A publish of one more is refused.
const TIMED_MAX: usize = 1 << 26;

/// A message from another stream is never refused for its TTL. As in nats-server, `never` holds even where others do not.
pub fn ttl_of_copy(config: &StreamConfig, directives: &Directives<'_>) -> Option<Ttl> {
    directives.ttl.and_then(Ttl::parse).filter(|&ttl| config.allow_msg_ttl || ttl == Ttl::Never)
}

/// Where a message comes from. Only a publisher's is held to its guards, or refused for a header.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Producer {
    Publisher,
    /// The stream itself: a marker, or the firing of a schedule.
    Stream,
    /// Another stream. Its id may make it a duplicate.
    Source,
    /// Another stream, whose sequence and time it keeps.
    Mirror(StreamSeq, Timestamp),
}

impl Producer {
    fn place(self) -> Option<(StreamSeq, Timestamp)> {
        if let Self::Mirror(seq, time) = self { Some((seq, time)) } else { None }
    }
}

/// What a stream's config means for the messages that come in.
pub struct Ingest {
    /// A message whose headers ask for nothing needs nothing of this module.
    pub is_plain: bool,
    /// The lower of `max_bytes` and the server's cap.
    pub bytes_max: u64,
    renaming: Option<Renaming>,
    pub republisher: Option<Republisher>,
    pub zones: Zones,
    pub rng: fastrand::Rng,
    pub displacement: Displacement,
    /// A buffer for a renamed subject, kept so that renaming allocates nothing.
    spare_subject: Vec<u8>,
}

impl Ingest {
    pub fn new(host: &dyn Host, config: &StreamConfig, seed: u64) -> Self {
        let renaming = config.subject_transform.as_ref().and_then(|transform| transform.compile());
        let republisher = config.republish.as_ref().and_then(Republisher::new);
        let is_special = config.sealed || config.allow_msg_counter || config.allow_msg_schedules;
        let is_plain = !is_special && renaming.is_none() && republisher.is_none();
        let (zones, rng) = (Zones::default(), fastrand::Rng::with_seed(seed));
        Self {
            is_plain,
            bytes_max: config.bytes_max(&host.startup_settings().into()).unwrap_or(u64::MAX),
            renaming,
            republisher,
            zones,
            rng,
            displacement: Displacement::default(),
            spare_subject: Vec::new(),
        }
    }

    /// The subject that a message is stored under.
    pub fn rename<'a>(&mut self, subject: &'a [u8]) -> Cow<'a, [u8]> {
        match &self.renaming {
            Some(renaming) if renaming.apply(subject, &mut self.rng, &mut self.spare_subject) => {
                std::mem::take(&mut self.spare_subject).into()
            }
            _ => subject.into(),
        }
    }
}

/// What storing a message brings about.
#[derive(Default)]
pub struct Consequences {
    pub rollup: Option<Rollup>,
    pub ttl: Option<Ttl>,
    /// When the message first fires, if it is a schedule.
    pub fires_at: Option<Timestamp>,
    /// The schedule on its subject, which it stops.
    pub stops: Option<StreamSeq>,
    /// The subject of a schedule that it removes.
    pub purges: Option<Vec<u8>>,
    pub total: Option<Total>,
    /// The previous message on its subject, if the message is to be republished.
    pub follows: Option<StreamSeq>,
}

/// A message as it is to be stored. Nothing else may change the stream before that, but for its group's earlier drafts.
pub struct Draft<'a> {
    pub(super) producer: Producer,
    pub(super) subject: Cow<'a, [u8]>,
    pub(super) headers: Cow<'a, [u8]>,
    pub(super) payload: Cow<'a, [u8]>,
    pub(super) id: Range<usize>,
    pub(super) consequences: Consequences,
}

impl Draft<'_> {
    pub fn content(&self) -> Content<'_> {
        Content { subject: &self.subject, headers: &self.headers, payload: &self.payload, id: self.id.clone() }
    }

    /// The content that the store must admit for it, its notes included.
    pub fn log_len(&self) -> usize {
        // A note is logged twice.
        let filter_bytes = if self.consequences.rollup == Some(Rollup::Matching) { 2 * self.subject.len() } else { 0 };
        self.content().len()
            + filter_bytes
            + if self.headers.is_empty() && self.consequences.stops.is_none() { 0 } else { NOTES_BYTES_MAX }
    }

    pub fn into_owned(self) -> Draft<'static> {
        let Self { producer, subject, headers, payload, id, consequences } = self;
        let [subject, headers, payload] = [subject, headers, payload].map(|part| Cow::Owned(part.into_owned()));
        Draft { producer, subject, headers, payload, id, consequences }
    }

    pub(super) fn set_header(&mut self, name: &str, value: &[u8]) {
        let mut block = Vec::new();
        headers::write_with(&mut block, &self.headers, name, value);
        self.headers = block.into();
    }
}

#[expect(clippy::large_enum_variant, reason = "it is only ever returned, and a box would allocate")]
pub enum Checked<'a> {
    Draft(Draft<'a>),
    /// The message repeats the one with this sequence.
    Duplicate(StreamSeq),
}

/// The drafts that are to be stored ahead of a message, in one group with it.
#[derive(Default)]
pub struct EarlierDrafts {
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// The bytes of the stored messages that the drafts are known to remove.
    pub(super) replaced_bytes: u64,
    pub(super) has_rolled_up_others: bool,
    pub(super) subjects: HashMap<Vec<u8>, EarlierOnSubject>,
    ids: HashSet<Vec<u8>>,
    /// The search for the guard of the message that is being checked.
    pub(super) search: LastSearch,
}

#[derive(Default)]
pub(super) struct EarlierOnSubject {
    pub messages: u64,
    pub last: StreamSeq,
    pub is_schedule: bool,
    pub total: Option<Total>,
}

impl EarlierDrafts {
    fn add(&mut self, store: &Store, draft: &Draft<'_>, replaced_bytes: u64) {
        let content = draft.content();
        self.messages += 1;
        self.replaced_bytes += replaced_bytes;
        self.has_rolled_up_others |= matches!(draft.consequences.rollup, Some(Rollup::All | Rollup::Matching));
        self.bytes += store.size_of(content.len(), !content.headers.is_empty());
        self.ids.extend(Some(content.id().to_vec()).filter(|id| !id.is_empty()));
        self.search = LastSearch::default();
        let subject = self.subjects.entry(content.subject.into()).or_default();
        *subject = EarlierOnSubject {
            messages: subject.messages + 1,
            last: store.totals().last_seq.plus(self.messages),
            is_schedule: draft.consequences.fires_at.is_some(),
            total: draft.consequences.total.clone(),
        };
    }
}

impl Stream {
    /// Checks and stores one message. [`Stream::catch_up`] must come before the next. The `id` of `content` is not used.
    pub(super) fn store_message(
        &mut self,
        cx: &mut Context,
        content: Content<'_>,
        producer: Producer,
    ) -> Result<PublishOutcome, CommandError> {
        let draft = match self.check_message(cx, content, producer, None)? {
            Checked::Draft(draft) => draft,
            Checked::Duplicate(original) => return Ok(PublishOutcome::Duplicate(original)),
        };
        self.state.store_mut().admit(cx.now, draft.log_len())?.map_err(ApiError::store_failed)?;
        let seq = self.apply_message(cx, &draft);
        if let Cow::Owned(buffer) = draft.subject {
            self.ingest.spare_subject = buffer;
        }
        Ok(draft
            .consequences
            .total
            .map_or(PublishOutcome::New(seq), |total| PublishOutcome::Counted(seq, total.text.into())))
    }

    /// With `ahead`, the message is the next of a group, and joins that unless it is refused. Its check uses no stage.
    pub(super) fn check_message<'a>(
        &mut self,
        cx: &mut Context,
        given: Content<'a>,
        producer: Producer,
        mut ahead: Option<&mut EarlierDrafts>,
    ) -> Result<Checked<'a>, CommandError> {
        // A copy or a firing has been held to `max_msg_size` already, without the headers that brokers have added.
        let size_max = if producer == Producer::Publisher { self.state.config().max_msg_size } else { -1 };
        refuse_if(self.state.config().sealed, ApiError::stream_sealed)?;
        check_size(&given, size_max)?;
        self.pace_republishing(cx)?;
        let is_misplaced = |(seq, _)| seq <= self.state.store().totals().last_seq || seq > Store::PLACED_SEQ_MAX;
        refuse_if(producer.place().is_some_and(is_misplaced), || ApiError::store_failed("sequence is out of order"))?;

        let takes_short_id = cx.limits.takes_short_ids;
        let guards = PublishHeaders::scan(given.headers, takes_short_id);
        let (headers, payload, consequences) = (given.headers.into(), given.payload.into(), Consequences::default());
        let subject = self.ingest.rename(given.subject);
        refuse_if(subject.is_empty(), || ApiError::store_failed("it has no subject"))?;
        let mut draft = Draft { producer, subject, headers, payload, id: 0..0, consequences };
        if guards.needs_rewrite {
            draft.headers = Vec::new().into();
            headers::write_stored(draft.headers.to_mut(), given.headers);
        }
        let asked = if guards.has_directives { Directives::scan(given.headers) } else { Directives::default() };
        if producer == Producer::Publisher {
            self.check_publisher(cx, &mut draft, &guards, &asked, ahead.as_deref_mut())?;
        }
        if let Some(id) = guards.msg_id.filter(|_| producer.place().is_none()) {
            refuse_if(ahead.as_ref().is_some_and(|it| it.ids.contains(id)), ApiError::id_repeated_in_batch)?;
            if let Some(original) = self.original_of(cx, id) {
                return Ok(Checked::Duplicate(original));
            }
        }
        if producer == Producer::Publisher {
            self.check_last_id(&guards)?;
        }
        self.plan_consequences(cx, &mut draft, &asked, ahead.as_deref())?;
        draft.id = match &draft.headers {
            Cow::Borrowed(block) => guards.msg_id.map(|id| range_in(block, id)),
            Cow::Owned(block) => PublishHeaders::scan(block, takes_short_id).msg_id.map(|id| range_in(block, id)),
        }
        .unwrap_or(0..0);

        check_size(&draft.content(), size_max)?;
        let room = match ahead.as_deref() {
            Some(ahead) => Room::After(ahead, draft.consequences.rollup.is_some()),
            None if draft.consequences.rollup.is_some() => Room::ForRollup,
            None => Room::Own,
        };
        let candidate =
            Candidate { content: &draft.content(), rollup: draft.consequences.rollup, ahead: ahead.as_deref() };
        let replaced_bytes = self.check_publish_quotas(cx, candidate)?;
        self.check_space(&draft.content(), room)?;
        let is_full = |count: usize| count as u64 + ahead.as_ref().map_or(0, |it| it.messages) >= TIMED_MAX as u64;
        let is_one_too_many = asked.ttl.is_some() && is_full(self.state.ttls().len())
            || asked.schedule.is_some() && is_full(self.state.schedules().len());
        refuse_if(is_one_too_many, || ApiError::store_failed("too many messages with a TTL or a schedule"))?;
        ahead.into_iter().for_each(|ahead| ahead.add(self.state.store(), &draft, replaced_bytes));
        Ok(Checked::Draft(draft))
    }

    /// Makes the checks that nats-server makes before it looks for a duplicate.
    fn check_publisher(
        &mut self,
        cx: &mut Context,
        draft: &mut Draft<'_>,
        guards: &PublishHeaders<'_>,
        asked: &Directives<'_>,
        mut ahead: Option<&mut EarlierDrafts>,
    ) -> Result<(), CommandError> {
        refuse_if(asked.batch_id.is_some() && ahead.is_none(), ApiError::atomic_disabled)?;
        counter::check_increment(self.state.config(), &draft.payload, guards, asked)?;
        guards.check_stream(&self.state.config().name)?;
        refuse_if(
            !self.state.config().allow_msg_ttl && asked.ttl.and_then(Ttl::parse).is_some(),
            ApiError::ttl_disabled,
        )?;
        self.check_sequences(&draft.subject, guards, ahead.as_deref_mut())?;
        schedules::check_schedule(&mut self.state, &mut self.ingest.zones, cx.time_of_day(), draft, asked)?;
        self.check_cancellation(cx, &draft.subject, asked, ahead.as_deref())?;
        refuse_if(asked.stream_source.is_some(), ApiError::source_header_not_allowed)
    }

    fn plan_consequences(
        &mut self,
        cx: &mut Context,
        draft: &mut Draft<'_>,
        asked: &Directives<'_>,
        ahead: Option<&EarlierDrafts>,
    ) -> Result<(), CommandError> {
        let (is_published, allows_rollups) =
            (draft.producer == Producer::Publisher, self.state.config().allows_rollups());
        let subject_ahead = ahead.and_then(|ahead| ahead.subjects.get(&*draft.subject));
        if let Some(value) = asked.rollup {
            refuse_if(is_published && !allows_rollups, || ApiError::rollup_failed("rollup not permitted"))?;
            // The rollup that a stream gave a marker or a schedule is about that one subject, in a copy too.
            let is_own = asked.schedule.is_some()
                || headers::find(&draft.headers, directives::MARKER_REASON.as_bytes()).is_some();
            let rollup = Rollup::parse(value).map(|rollup| if is_own { rollup } else { rollup.on(&draft.subject) });
            draft.consequences.rollup =
                if is_published { Some(rollup?) } else { rollup.ok().filter(|_| allows_rollups) };
        }
        match draft.consequences.rollup {
            Some(Rollup::Subject | Rollup::Matching) if subject_ahead.is_some() => {
                Err(ApiError::rollup_failed("batch rollup sub invalid"))
            }
            Some(Rollup::All) if ahead.is_some_and(|ahead| ahead.messages > 0) => {
                Err(ApiError::rollup_failed("batch rollup all invalid"))
            }
            _ => Ok(()),
        }?;
        draft.consequences.purges = asked.ended_schedule().filter(|_| allows_rollups).map(Vec::from);
        if self.state.config().allow_msg_counter {
            let increment = asked.increment.ok_or_else(ApiError::increment_missing)?;
            let earlier = subject_ahead.and_then(|it| it.total.clone());
            let total = earlier.map_or_else(|| self.total_of(cx, &draft.subject), Ok)?;
            total.add(self.state.store(), draft, increment, asked.stream_source)?;
        }
        self.plan_ttl(draft, asked)?;
        if asked.scheduler.is_none() && draft.consequences.rollup.is_none() {
            draft.consequences.stops = match subject_ahead {
                Some(earlier) => earlier.is_schedule.then_some(earlier.last),
                None => schedules::schedule_on(&mut self.state, &draft.subject)?,
            };
        }
        draft.consequences.follows = match subject_ahead {
            _ if !self.republishes(&draft.subject) => None,
            Some(earlier) => Some(earlier.last),
            None => Some(self.last_seq_of(&draft.subject)?),
        };
        Ok(())
    }

    /// The increment that finds a total damaged is refused, so that its sender knows. Later ones go on from the last good one.
    fn total_of(&mut self, cx: &mut Context, subject: &[u8]) -> Result<Total, CommandError> {
        let Some(found) = self.last_on(subject)? else { return Ok(Total::default()) };
        let Some(stored) = self.state.store().read(&found, Access::Single)? else {
            self.remove_damaged(cx, &found);
            return Err(ApiError::counter_broken().into());
        };
        Ok(Total::read(&stored.content)?)
    }

    fn plan_ttl(&self, draft: &mut Draft<'_>, asked: &Directives<'_>) -> Result<(), CommandError> {
        let mut ttl = ttl_of_copy(self.state.config(), asked);
        refuse_if(
            draft.producer == Producer::Publisher && asked.ttl.is_some() && ttl.is_none(),
            ApiError::ttl_invalid,
        )?;
        // A message that went before an older marker on its subject would not be the last, and would leave none.
        let seconds_min = self.state.config().subject_delete_marker_ttl.as_secs() as u64;
        if matches!(ttl, Some(Ttl::Seconds(seconds)) if seconds < seconds_min)
            && self.state.config().max_msgs_per_subject != 1
        {
            ttl = Some(Ttl::Seconds(seconds_min));
            draft.set_header(directives::TTL, itoa::Buffer::new().format(seconds_min).as_bytes());
        }
        draft.consequences.ttl = ttl;
        Ok(())
    }

    /// Stores a draft that the store has admitted. The removals that it calls for come with [`Stream::catch_up`].
    pub(super) fn apply_message(&mut self, cx: &mut Context, draft: &Draft<'_>) -> StreamSeq {
        let (content, consequences, place) = (draft.content(), &draft.consequences, draft.producer.place());
        self.state.consumers_mut().matching(content.subject, &mut self.matched);
        let is_kept = !self.is_unwanted();
        let subject = self.state.store().find_subject(content.subject);
        let with_earlier = subject.filter(|&id| self.state.store().count_of(id) > 0);
        let purged = consequences.purges.as_ref().and_then(|subject| self.state.store().find_subject(subject));

        self.state.store_mut().begin_group();
        match place {
            _ if is_kept => self.put(cx.time_of_day(), content.clone(), subject, place),
            Some((seq, time)) => self.state.store_mut().set_last(seq, time),
            None => _ = self.state.store_mut().skip(cx.time_of_day(), content.id()),
        }
        let (seq, time) = (self.state.store().totals().last_seq, self.state.store().totals().last_time);

        let rolled_up = consequences.rollup.and_then(|rollup| match rollup {
            Rollup::Subject => with_earlier.map(RollupScope::Subject),
            Rollup::Matching => Some(RollupScope::Matching(content.subject.into())),
            Rollup::All => Some(RollupScope::All),
        });
        for scope in rolled_up.into_iter().chain(purged.map(RollupScope::Subject)) {
            self.state.owe_rollup(OwedRollup { scope, before: seq });
        }
        if is_kept {
            if let Some(ttl) = consequences.ttl {
                self.state.change(Change::TtlsSet([Due { seq, at: ttl.deadline(time) }].into()));
            }
            if let Some(at) = consequences.fires_at {
                self.state.change(Change::FiringsPlanned([Due { seq, at }].into()));
            }
            if let Some(schedule) = consequences.stops {
                self.state.change(Change::Unscheduled(schedule));
            }
        }
        self.state.store_mut().end_group();
        if let Some(previous) = consequences.follows.filter(|_| is_kept) {
            self.republish(cx, &content, draft.producer, previous);
        }
        seq
    }
}
