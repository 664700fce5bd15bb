//! Fills a dormant stream with another's messages and consumers, as they are: for a restore, and for an import.
//!
//! Nothing is taken on trust, so whatever is loaded could have come from a client. The stream's own limits wait until it
//! is served.

use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::{
    ApiError, ConsumerAction, ConsumerConfig, ConsumerDefaults, PublishHeaders, Retention, Siblings,
};
use crate::jetstream::archive::Entry;
use crate::jetstream::consumer::Consumer;
use crate::jetstream::context::Context;
use crate::jetstream::stream::ingest::publish::{Halt, check_size, range_in, refuse_if};
use crate::jetstream::stream::sourcing::POSITION;
use crate::jetstream::stream::{Stream, notes};
use crate::store::{Content, Found, Reader, Store, SubjectId, Wait};

/// What a message is charged, besides its bytes.
const MESSAGE_COST: u32 = 300;
const CONSUMER_COST: u32 = 10_000;
/// Loading waits while this much has yet to be written.
const UNWRITTEN_BYTES_ENOUGH: usize = 4 << 20;

/// Why a client could not have published it.
fn flaw_of(content: &Content<'_>) -> Option<&'static str> {
    if content.subject.is_empty() || content.subject.iter().any(|byte| matches!(byte, b' ' | b'\t' | b'\n')) {
        return Some("its subject is not valid");
    }
    check_size(content, -1).is_err().then_some("it is too large")
}

impl Stream {
    /// Its id is remembered if `keeps_id`.
    pub(in crate::jetstream::stream) fn load_message(
        &mut self,
        cx: &mut Context,
        entry: &Entry<'_>,
        keeps_id: bool,
    ) -> Result<(), Halt> {
        let (Entry { seq, time, content }, totals) = (entry, *self.store.totals());
        let refusal = |flaw: &str| ApiError::store_failed(format_args!("message {} cannot be stored: {flaw}", seq.0));
        flaw_of(content).map_or(Ok(()), |flaw| Err(refusal(flaw)))?;
        refuse_if(*seq <= totals.last_seq || *seq > Store::PLACED_SEQ_MAX, || refusal("its sequence is out of order"))?;
        refuse_if(!is_plausible(*time), || refusal("its time is not valid"))?;
        let subject = self.store.find_subject(content.subject);
        let is_one_too_many = subject.is_none() && self.store.subject_count() >= SubjectId::COUNT_MAX.into();
        refuse_if(is_one_too_many, || refusal("there are too many subjects"))?;
        if self.store.unwritten_bytes() > UNWRITTEN_BYTES_ENOUGH && self.store.is_writing() {
            return Err(Halt::Wait);
        }
        self.store.spend(MESSAGE_COST)?;
        self.store.admit(cx.now, content.len())?.map_err(|cause| refusal(&cause))?;
        self.store.charge(content.len() as u32 / 4);
        let takes_short_id = cx.limits.takes_short_ids;
        let id = keeps_id.then(|| PublishHeaders::scan(content.headers, takes_short_id).msg_id).flatten();
        let content = Content { id: id.map_or(0..0, |id| range_in(content.headers, id)), ..content.clone() };
        self.store.begin_group();
        self.agenda.track_archived(&mut self.store, &self.config, *seq, *time, content.headers);
        self.store.append_at(*seq, *time, content, subject);
        self.store.end_group();
        self.store.expire_ids(|_, time| time > cx.time_of_day() - self.config.duplicate_window);
        Ok(())
    }

    /// Removes a message with no effect on the consumers, whose progress is loaded afterwards.
    pub(in crate::jetstream::stream) fn unload_message(&mut self, found: &Found) {
        self.agenda.forget(found.entry.seq);
        self.store.remove(found);
    }

    /// Uses up the sequences of the last messages, which are gone. A `time` of 0 is not known.
    pub(in crate::jetstream::stream) fn load_last(&mut self, seq: StreamSeq, time: Timestamp) {
        let totals = *self.store.totals();
        if seq > totals.last_seq {
            self.store
                .set_last(seq, if time != Timestamp::ZERO && is_plausible(time) { time } else { totals.last_time });
        }
    }

    /// Adds a consumer with its progress, in place of any of its name.
    pub(in crate::jetstream::stream) fn load_consumer(
        &mut self,
        mut consumer: Consumer,
        defaults: &ConsumerDefaults,
    ) -> Result<(), ApiError> {
        self.store.charge(CONSUMER_COST);
        // A mirror or a source makes its hidden consumer again when it needs one.
        if consumer.config().direct {
            return Ok(());
        }
        let config =
            ConsumerConfig { num_replicas: consumer.config().num_replicas.min(1), ..consumer.config().clone() };
        let config = config.checked(&self.config, defaults, false)?;
        if !config.feeds_a_copy() {
            let siblings = self.consumers.siblings_of(&config, self.config.retention == Retention::WorkQueue);
            let count = siblings.count.saturating_sub(siblings.namesake.is_some().into());
            let others = Siblings { namesake: None, count, ..siblings };
            config.admit(ConsumerAction::Create, &self.config, defaults, others, false)?;
        }
        let progress = consumer.progress();
        let is_sound = !config.name.is_empty()
            && progress.delivered.consumer_seq.0 <= Store::PLACED_SEQ_MAX.0
            && [consumer.created(), progress.delivered.active_at, progress.floor.active_at]
                .into_iter()
                .all(is_plausible)
            && progress.pending().first_from(progress.delivered.seq.next()).is_none()
            && progress.pending().iter_from(StreamSeq::NONE).all(|unacked| is_plausible(unacked.since));
        if !is_sound {
            return Err(ApiError::consumer_create_failed("its name or its progress is impossible"));
        }
        if config != *consumer.config() {
            let mut given = consumer;
            consumer = given.successor(&self.config.name, config);
            consumer.take_over(&mut given, None);
        }
        if !consumer.config().mem_storage {
            self.store.note(|note| notes::write_consumer(note, &consumer));
        }
        consumer.mark_logged();
        self.find_consumer(consumer.name()).into_iter().for_each(|id| _ = self.consumers.remove(id));
        self.listing.consumers().insert(consumer.config().name.clone());
        self.consumers.insert(consumer);
        Ok(())
    }

    /// Of a stream's own notes, a snapshot holds the positions of its sources. The rest follows from its messages.
    pub(super) fn load_note(&mut self, note: &[u8]) -> Result<(), ApiError> {
        let mut note = Reader(note);
        let position = note.number().filter(|&kind| kind == POSITION).and_then(|_| self.load_position_note(&mut note));
        position
            .ok_or_else(|| ApiError::restore_failed("the archive has a note that this version of corelay cannot read"))
    }

    /// Waits until all that was loaded is in a durable checkpoint. `has_asked` starts as false.
    pub(in crate::jetstream::stream) fn save_loaded(&mut self, has_asked: &mut bool) -> Result<(), Halt> {
        self.store.first()?;
        let is_saved: Result<bool, Wait> = self.store.insist_on_checkpoint(has_asked);
        refuse_if(!is_saved?, || ApiError::store_failed("the disk is full, or cannot be written to"))
    }
}

fn is_plausible(time: Timestamp) -> bool {
    Store::LOADED_TIMES.contains(&time)
}
