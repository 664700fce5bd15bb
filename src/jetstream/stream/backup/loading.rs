//! Fills a dormant stream with another's messages and consumers, as they are: for a restore, and for an import.
//!
//! Nothing is taken on trust, so whatever is loaded could have come from a client. The stream's own limits wait until it
//! is served. What passes the checks becomes an [`Effect`], which the state applies as it would one from its log.

use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, Timestamp};
use crate::jetstream::api::message::directives::Directives;
use crate::jetstream::api::{
    ApiError, ConsumerAction, ConsumerConfig, ConsumerDefaults, ExistingConsumers, PublishHeaders, Retention,
};
use crate::jetstream::archive::Entry;
use crate::jetstream::consumer::Consumer;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::ingest::publish::{check_size, range_in};
use crate::jetstream::stream::ingest::ttl_of_copy;
use crate::jetstream::stream::state::source_history::REMEMBERED_MAX;
use crate::jetstream::stream::state::{self, Change, Due, StreamState, UNPLANNED};
use crate::store::{ApplyError, Content, Effect, MessageId, Store, SubjectId, Wait, cost};

/// What a message is charged, besides its bytes.
const MESSAGE_COST: u32 = 300;
const CONSUMER_COST: u32 = 10_000;
/// Loading waits while this much has yet to be written.
const UNWRITTEN_BYTES_ENOUGH: usize = 4 << 20;

/// An archive that gives more positions of sources than this loses the rest.
const POSITIONS_MAX: usize = 2 * REMEMBERED_MAX;

/// Why a client could not have published this message.
fn problem_with(content: &Content<'_>) -> Option<&'static str> {
    if content.subject.is_empty() || content.subject.iter().any(|byte| matches!(byte, b' ' | b'\t' | b'\n')) {
        return Some("its subject is not valid");
    }
    check_size(content, -1).is_err().then_some("it is too large")
}

/// Loads into a state for one slice of a turn.
pub struct Loader<'a> {
    state: &'a mut StreamState,
    clock: Clock,
    /// Room for the note of a message's TTL or schedule.
    note: Vec<u8>,
}

/// Which ids of loaded messages count in the search for duplicates.
#[derive(Clone, Copy, PartialEq)]
pub enum MessageIds {
    /// The ids are loaded apart from the messages.
    Ignored,
    FromHeaders {
        takes_short_ids: bool,
    },
}

impl<'a> Loader<'a> {
    pub fn new(state: &'a mut StreamState, clock: Clock) -> Self {
        Self { state, clock, note: Vec::new() }
    }

    pub fn state(&self) -> &StreamState {
        self.state
    }

    /// Stores a message under its own sequence and time.
    pub fn load_message(&mut self, entry: &Entry<'_>, ids: MessageIds) -> Result<(), CommandError> {
        let (Entry { seq, time, content }, totals) = (entry, *self.state.store().totals());
        let refusal =
            |problem: &str| ApiError::store_failed(format_args!("message {} cannot be stored: {problem}", seq.0));
        problem_with(content).map_or(Ok(()), |problem| Err(refusal(problem)))?;
        refuse_if(*seq <= totals.last_seq || *seq > Store::PLACED_SEQ_MAX, || refusal("its sequence is out of order"))?;
        refuse_if(!is_plausible(*time), || refusal("its time is not valid"))?;
        let subject = self.state.store().find_subject(content.subject);
        let is_one_too_many = subject.is_none() && self.state.store().subject_count() >= SubjectId::COUNT_MAX.into();
        refuse_if(is_one_too_many, || refusal("there are too many subjects"))?;
        if self.state.store().unwritten_bytes() > UNWRITTEN_BYTES_ENOUGH && self.state.store().is_writing() {
            return Err(CommandError::Wait);
        }
        self.state.store().spend(MESSAGE_COST)?;
        let group = Effect::GroupBegan { messages: 1, bytes: content.len() as u32 };
        self.state.apply(self.clock.now, &group).map_err(|error| command_error(error, refusal))?;
        self.state.store().charge(content.len() as u32 / 4);
        let id = match ids {
            MessageIds::Ignored => None,
            MessageIds::FromHeaders { takes_short_ids } => {
                PublishHeaders::scan(content.headers, takes_short_ids).msg_id
            }
        };
        let content = Content { id: id.map_or(0..0, |id| range_in(content.headers, id)), ..content.clone() };
        for change in self.changes_asked_by(*seq, *time, content.headers) {
            self.note.clear();
            change.write(&mut self.note);
            self.state.apply(self.clock.now, &Effect::Note(&self.note)).expect("the note has just been written");
        }
        self.load(&Effect::Message { seq: *seq, time: *time, content });
        self.load(&Effect::GroupEnded);
        let expired_until = self.clock.time_of_day - self.state.config().duplicate_window;
        self.state.store_mut().expire_ids(|_, time| time > expired_until);
        Ok(())
    }

    /// The TTL and the schedule of a message that is stored as it is.
    fn changes_asked_by(
        &self,
        seq: StreamSeq,
        time: Timestamp,
        headers: &[u8],
    ) -> impl Iterator<Item = Change> + use<> {
        let (config, asked) = (self.state.config(), Directives::scan(headers));
        let expiry =
            ttl_of_copy(config, &asked).map(|ttl| Due { seq, at: ttl.deadline(self.state.age_start(seq, time)) });
        let firing = (config.allow_msg_schedules && asked.schedule.is_some()).then_some(Due { seq, at: UNPLANNED });
        let expiry = expiry.map(|due| Change::TtlsSet([due].into()));
        expiry.into_iter().chain(firing.map(|due| Change::FiringsPlanned([due].into())))
    }

    /// Applies an effect that has been checked, and that needs no room or has been given it.
    fn load(&mut self, effect: &Effect<'_>) {
        self.state.apply(self.clock.now, effect).expect("nothing can refuse it");
    }

    /// Takes ids from the front of `piece`, oldest first, and stops at what is no id.
    pub fn load_ids(&mut self, piece: &mut &[u8]) -> Result<(), Wait> {
        let expired_until = self.clock.time_of_day - self.state.config().duplicate_window;
        while let Some(id) = MessageId::read(piece).filter(|id| is_plausible(id.time)) {
            self.state.store().spend(cost::REMOVAL)?;
            if id.time > expired_until && !id.id.is_empty() {
                self.load(&Effect::IdRestored(id));
            }
            *piece = &piece[id.encoded_len()..];
        }
        Ok(())
    }

    pub fn load_last_id(&mut self, id: &[u8]) {
        self.load(&Effect::LastIdRestored(id));
    }

    /// Uses up the sequences of the last messages, which are gone. A `time` of zero is not known.
    pub fn load_last(&mut self, seq: StreamSeq, time: Timestamp) {
        let totals = *self.state.store().totals();
        if totals.last_seq < seq && seq <= Store::PLACED_SEQ_MAX {
            let time = if time != Timestamp::ZERO && is_plausible(time) { time } else { totals.last_time };
            self.load(&Effect::Advanced { seq, time });
        }
    }

    /// Adds a consumer with its progress, in place of any of its name. A hidden consumer is left out.
    pub fn load_consumer(&mut self, mut consumer: Consumer, defaults: &ConsumerDefaults) -> Result<(), ApiError> {
        self.state.store().charge(CONSUMER_COST);
        // A mirror or a source makes its hidden consumer again when it needs one.
        if consumer.config().direct {
            return Ok(());
        }
        let config =
            ConsumerConfig { num_replicas: consumer.config().num_replicas.min(1), ..consumer.config().clone() };
        let config = config.checked(self.state.config(), defaults, false)?;
        if !config.feeds_a_copy() {
            let existing_consumers =
                self.state.consumers().siblings_of(&config, self.state.config().retention == Retention::WorkQueue);
            let count = existing_consumers.count.saturating_sub(existing_consumers.same_name.is_some().into());
            let others = ExistingConsumers { same_name: None, count, ..existing_consumers };
            config.admit(ConsumerAction::Create, self.state.config(), defaults, others, false)?;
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
            consumer = given.successor(&self.state.config().name, config);
            consumer.take_over(&mut given, None);
        }
        let applied = self.state.apply(self.clock.now, &Effect::Note(&state::consumer_note(&consumer)));
        applied.map_err(|_| ApiError::consumer_create_failed("its name or its progress is impossible"))?;
        Ok(())
    }

    /// Of a stream's own notes, a snapshot holds the positions of its sources. The rest follows from its messages.
    pub fn load_note(&mut self, note: &[u8]) -> Result<(), ApiError> {
        let is_taken = StreamState::is_position_note(note)
            && (self.state.positions().len() >= POSITIONS_MAX
                || self.state.apply(self.clock.now, &Effect::Note(note)).is_ok());
        if is_taken {
            Ok(())
        } else {
            Err(ApiError::restore_failed("the archive has a note that this version of corelay cannot read"))
        }
    }

    /// Makes an unfinished stream count, and waits for the checkpoint that says so.
    pub fn finish(&mut self) -> Result<(), CommandError> {
        let applied = self.state.apply(self.clock.now, &Effect::Note(&Change::Finished.to_note()));
        applied.map_err(|error| command_error(error, |cause| ApiError::store_failed(cause)))
    }

    /// Waits until all that was loaded is in a durable checkpoint. `has_asked` starts as false.
    pub fn save(&mut self, has_asked: &mut bool) -> Result<(), CommandError> {
        self.state.store_mut().first()?;
        let is_saved: Result<bool, Wait> = self.state.store_mut().force_checkpoint(has_asked);
        refuse_if(!is_saved?, || ApiError::store_failed("the disk is full, or cannot be written to"))
    }
}

fn command_error(error: ApplyError, refusal: impl FnOnce(&str) -> ApiError) -> CommandError {
    match error {
        ApplyError::Wait => CommandError::Wait,
        ApplyError::Refused(cause) => refusal(&cause).into(),
        ApplyError::Invalid => refusal("it is not valid").into(),
    }
}

fn is_plausible(time: Timestamp) -> bool {
    Store::LOADED_TIMES.contains(&time)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::{SECOND, SteadyTime};
    use crate::jetstream::api::StreamConfig;
    use crate::jetstream::stream::state::StreamDefinition;

    const TIME: Timestamp = Timestamp(1 << 60);

    fn new_state() -> StreamState {
        let config = StreamConfig { allow_msg_ttl: true, duplicate_window: 60 * SECOND, ..StreamConfig::default() };
        StreamState::in_memory(StreamDefinition { config: config.into(), ..StreamDefinition::default() })
    }

    fn loader(state: &mut StreamState) -> Loader<'_> {
        state.store().reset_budget();
        Loader::new(state, Clock { now: SteadyTime::ZERO, time_of_day: TIME })
    }

    fn entry<'a>(seq: u64, subject: &'a str, headers: &'a str) -> Entry<'a> {
        let content = Content { subject: subject.as_bytes(), headers: headers.as_bytes(), payload: b"", id: 0..0 };
        Entry { seq: StreamSeq(seq), time: TIME, content }
    }

    #[test]
    fn each_message_brings_its_own_ttl() {
        let mut state = new_state();
        let mut loader = loader(&mut state);
        for (seq, headers) in [(3, "NATS/1.0\r\nNats-TTL: 5\r\n\r\n"), (7, "NATS/1.0\r\nNats-TTL: 9\r\n\r\n")] {
            assert!(loader.load_message(&entry(seq, "s", headers), MessageIds::Ignored).is_ok());
        }
        let deadlines = [3, 7].map(|seq| state.ttls().get(StreamSeq(seq)));
        assert_eq!(deadlines, [Some(TIME + 5 * SECOND), Some(TIME + 9 * SECOND)]);
    }

    #[test]
    fn an_id_is_remembered_only_if_the_ids_come_from_the_headers() {
        let from_headers = MessageIds::FromHeaders { takes_short_ids: false };
        for (ids, original) in [(MessageIds::Ignored, None), (from_headers, Some(StreamSeq(1)))] {
            let mut state = new_state();
            assert!(loader(&mut state).load_message(&entry(1, "s", "NATS/1.0\r\nNats-Msg-Id: x\r\n\r\n"), ids).is_ok());
            assert_eq!(state.store().seq_of_id(b"x", |_, _| true), original);
        }
    }

    #[test]
    fn what_no_client_could_have_published_is_refused() {
        let mut state = new_state();
        let mut loader = loader(&mut state);
        assert!(loader.load_message(&entry(5, "s", ""), MessageIds::Ignored).is_ok());
        for bad in [entry(5, "s", ""), entry(6, "a b", ""), Entry { time: Timestamp::MAX, ..entry(6, "s", "") }] {
            assert!(matches!(loader.load_message(&bad, MessageIds::Ignored), Err(CommandError::Refused(_))));
        }
        assert_eq!(state.store().totals().messages, 1);
    }
}
