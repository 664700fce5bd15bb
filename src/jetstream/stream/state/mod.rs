//! [`StreamState`] is all of a stream that outlives a restart, and every change to it is an [`Effect`].
//!
//! A state that [applies](StreamState::apply) another's effects in order becomes what the other would be after a restart.
//! It does not share what a leader only keeps while it serves: cursors, pulls, open batches and unsent outputs.
//!
//! | Part | Changed through | Its effects |
//! | --- | --- | --- |
//! | Messages and ids | [`Store`], which records each change itself | All but [`Effect::Note`] |
//! | Config, TTLs, schedules, rollups, sweeps | [`StreamState::change`] | A note for each [`Change`] |
//! | Consumers | The consumers themselves | A note for all that one has done since its last: see `consumers.rs` |
//! | Positions of sources | The methods in `positions.rs` | A note for each position |
//!
//! The state decides nothing. Limits, guards and the clock are the business of the `Stream` that holds it.

mod ages;
mod change;
mod consumers;
#[cfg(test)]
mod contents;
mod deadlines;
mod note_kind;
mod positions;
mod provenance;
pub mod source_history;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use self::ages::Ages;
pub use self::ages::ClockStep;
pub use self::change::{Change, OwedRollup, OwedSweep, RollupScope, StreamDefinition};
pub use self::consumers::{consumer_in, consumer_note};
#[cfg(test)]
pub use self::contents::{Contents, Unlogged};
use self::deadlines::Deadlines;
pub use self::deadlines::Due;
pub use self::provenance::Provenance;
use self::source_history::History;
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::{Compression, Retention, StreamConfig};
use crate::jetstream::consumer::OwnedConsumerTable;
use crate::store::{ApplyError, Effect, Folder, Found, Owner, Reader, Store, SubjectId, Wait, cost};

/// The deadline of a message that never expires.
pub const NEVER: Timestamp = Timestamp::MAX;
/// The time of a schedule that came from an archive, until its message has been read.
pub const UNPLANNED: Timestamp = Timestamp::MIN;
/// About what a deadline takes in a checkpoint.
const DEADLINE_BYTES: usize = 8;

/// All of a stream that outlives a restart. It lends two of its parts for writing, because the paths that every message
/// takes call them directly.
///
/// **The store**, through [`StreamState::store_mut`]. Each method of [`Store`] that changes messages, ids or the last
/// sequence records its own effect, so a borrower cannot make such a change unseen. The others only search, drive the
/// disk, or count the damage to this copy, which is no effect. Two kinds of call are left to the state: notes, and
/// the removal of single messages, whose deadlines must go with them.
///
/// **The consumers**, through [`StreamState::consumers_mut`]. A borrower cannot add, replace or remove one. A consumer
/// that changes its progress has the table mark it, and [`StreamState::log_progress`] notes all that are marked. Only
/// after a pause, a reset or a rewind must the borrower call [`StreamState::log_consumer`].
pub struct StreamState {
    store: Store,
    definition: StreamDefinition,
    /// The stream has issued all its sequences itself, unlike a mirror and a stream that was restored or imported.
    began_empty: bool,
    completeness: Completeness,
    provenance: Option<Provenance>,
    consumers: OwnedConsumerTable,
    /// An imported stream logs its consumers with `mem_storage` too, until a broker serves it.
    logs_memory_consumers: bool,
    ttls: Deadlines,
    schedules: Deadlines,
    ages: Ages,
    /// No message before this can expire by `max_age`.
    aged_from: StreamSeq,
    /// Two for each message of a batch at most, since they are finished before the next command.
    rollups: VecDeque<OwedRollup>,
    sweeps: Vec<OwedSweep>,
    positions: History,
}

/// Whether a restore or an import has filled the stream. A restart removes one that is unfinished.
#[derive(Clone, Copy, PartialEq)]
enum Completeness {
    Unfinished,
    /// Only the checkpoint that says so is missing.
    Finishing {
        has_asked: bool,
    },
    Whole,
}

impl Owner for StreamState {
    fn new(store: Store) -> Self {
        Self {
            store,
            definition: StreamDefinition::default(),
            began_empty: false,
            completeness: Completeness::Whole,
            provenance: None,
            consumers: OwnedConsumerTable::default(),
            logs_memory_consumers: false,
            ttls: Deadlines::default(),
            schedules: Deadlines::default(),
            ages: Ages::default(),
            aged_from: StreamSeq::NONE,
            rollups: VecDeque::new(),
            sweeps: Vec::new(),
            positions: History::default(),
        }
    }

    fn store_mut(&mut self) -> &mut Store {
        Self::store_mut(self)
    }

    fn apply(&mut self, now: SteadyTime, effect: &Effect<'_>) -> Result<(), ApplyError> {
        Self::apply(self, now, effect)
    }
}

impl StreamState {
    /// An empty stream in memory.
    pub fn in_memory(definition: StreamDefinition) -> Self {
        Self { definition, ..Self::new(Store::in_memory()) }
    }

    /// Moves a stream that has no messages yet to a new directory, whose first checkpoint has all of its state.
    pub fn create_files(&mut self, folder: Folder, seed: u64) {
        self.store = Store::create_after(self.store.totals().last_seq, folder, seed, self.notes());
    }

    /// The new store must hold the same messages on another medium, or be about to. Returns the old one.
    pub fn replace_store(&mut self, store: Store) -> Store {
        std::mem::replace(&mut self.store, store)
    }

    /// Makes a change that has been decided elsewhere: by the log that recovery reads, by an archive, or by a leader.
    ///
    /// It never blocks. After [`ApplyError::Wait`], drive the store and apply the same effect again.
    pub fn apply(&mut self, now: SteadyTime, effect: &Effect<'_>) -> Result<(), ApplyError> {
        let (first, last) = match *effect {
            Effect::Note(note) => return self.apply_note(note),
            Effect::Removed { first, last } => (first, last),
            Effect::Erased { seq, .. } => (seq, seq),
            Effect::Cleared => (StreamSeq::NONE, self.store.totals().last_seq),
            _ => return self.store.apply(now, effect),
        };
        self.store.apply(now, effect)?;
        Ok(self.forget_deadlines_between(first, last)?)
    }

    fn apply_note(&mut self, note: &[u8]) -> Result<(), ApplyError> {
        let mut body = Reader(note);
        let applied = match body.number().ok_or(ApplyError::Invalid)? {
            note_kind::CONSUMER | note_kind::EXTENDED_CONSUMER => self.apply_consumer(note),
            note_kind::PROGRESS | note_kind::EXTENDED_PROGRESS => self.apply_progress(note, body),
            note_kind::DELETION => self.apply_deletion(body),
            note_kind::POSITION => self.apply_position(note, body),
            note_kind::FINISHED => return self.finish(),
            _ => Change::read(note, &self.store).map(|change| self.change(change)),
        };
        applied.ok_or(ApplyError::Invalid)
    }

    /// Waits until a checkpoint says that the stream is whole.
    fn finish(&mut self) -> Result<(), ApplyError> {
        if self.completeness == Completeness::Unfinished {
            self.change(Change::Finished);
        }
        if let Completeness::Finishing { has_asked } = &mut self.completeness {
            self.store.first()?;
            if !self.store.force_checkpoint(has_asked)? {
                return Err(ApplyError::Refused("the disk is full, or cannot be written to".into()));
            }
            self.completeness = Completeness::Whole;
        }
        Ok(())
    }

    /// Makes a change, logs it, and records it as an effect. The leader calls it directly, and others through `apply`.
    pub fn change(&mut self, change: Change) {
        self.log(&change);
        match change {
            Change::Configured(definition) => self.definition = definition,
            Change::BeganEmpty => self.began_empty = true,
            Change::Unfinished => self.completeness = Completeness::Unfinished,
            Change::Finished => self.completeness = Completeness::Finishing { has_asked: false },
            Change::Imported(provenance) => {
                self.provenance = Some(*provenance);
                self.logs_memory_consumers = true;
            }
            Change::TtlsSet(entries) => entries.into_iter().for_each(|due| self.ttls.set(due)),
            Change::FiringsPlanned(entries) => entries.into_iter().for_each(|due| self.schedules.set(due)),
            Change::FiringPostponed(due) => self.schedules.set(due),
            Change::Unscheduled(seq) => self.schedules.remove(seq),
            Change::ClockStepped(step) => {
                self.ages.handle_step(step);
                self.ttls.shift(step.size);
            }
            Change::AgedFrom(seq) => self.aged_from = seq,
            Change::RollupOwed { rollup, are_earlier_done } => {
                if are_earlier_done {
                    self.rollups.clear();
                }
                self.rollups.extend(Some(rollup).filter(|it| it.scope != RollupScope::Subject(SubjectId::UNKNOWN)));
            }
            Change::SweepOwed(sweep) => self.sweeps.push(sweep),
            Change::SweepsFinished => self.sweeps.clear(),
        }
    }

    fn log(&mut self, change: &Change) {
        if self.store.is_recording() {
            let effect = change.to_effect(&self.store);
            self.store.record_note(|note| note.extend(effect));
        }
        if change.is_logged() {
            self.store.log_note(|note| change.write(note));
        }
    }

    /// Starts the checkpoint that the store wants, if it wants one, and has the store follow the config.
    pub fn maintain(&mut self, now: SteadyTime) {
        if self.store.wants_checkpoint() {
            self.log_progress();
            let (notes, message_notes) = (self.notes(), self.message_notes());
            self.store.checkpoint_with(now, notes, message_notes);
        }
        let config = &self.definition.config;
        self.store.set_compression(config.compression == Compression::S2);
        self.store.expect_readers(self.consumers.len() > 0 || config.allow_direct || config.allow_msg_counter);
    }

    /// Notes that add up to all but the messages and what is noted of single ones. The config comes first.
    pub fn notes(&self) -> Vec<Vec<u8>> {
        let first = [Change::Configured(self.definition.clone())].into_iter();
        let first = first.chain(self.began_empty.then_some(Change::BeganEmpty));
        let consumers = self.consumers.iter().filter(|it| self.logs(it)).map(consumer_note);
        let imported = self.provenance.clone().map(|provenance| Change::Imported(Box::new(provenance)));
        let last = imported.into_iter().chain(self.is_unfinished().then_some(Change::Unfinished));
        (first.map(|change| change.to_note()).chain(consumers))
            .chain(self.sweeps.iter().map(|sweep| Change::SweepOwed(sweep.clone()).to_note()))
            .chain(self.positions.notes())
            .chain(last.map(|change| change.to_note()))
            .collect()
    }

    /// The notes about single messages, which may be millions: about their bytes, and the means to write them on
    /// another thread.
    fn message_notes(&self) -> (usize, impl FnOnce() -> Vec<Vec<u8>> + Send + use<>) {
        let (rollups, ttls, schedules) = (self.rollups.clone(), self.ttls.snapshot(), self.schedules.snapshot());
        let steps: Vec<_> = self.ages.steps().collect();
        let aged_from = Some(self.aged_from).filter(|&seq| seq != StreamSeq::NONE);
        let filter_len = |it: &OwedRollup| if let RollupScope::Matching(filter) = &it.scope { filter.len() } else { 0 };
        let bytes =
            (self.ttls.len() + self.schedules.len()) * DEADLINE_BYTES + rollups.iter().map(filter_len).sum::<usize>();
        let write = move || {
            // The steps come first, since each moves the TTLs that are known when it is read.
            (steps.into_iter().map(Change::ClockStepped))
                .chain(rollups.into_iter().map(|rollup| Change::RollupOwed { rollup, are_earlier_done: false }))
                .chain(ttls.iter().map(|chunk| Change::TtlsSet(chunk[..].into())))
                .chain(schedules.iter().map(|chunk| Change::FiringsPlanned(chunk[..].into())))
                .chain(aged_from.map(Change::AgedFrom))
                .map(|change| change.to_note())
                .collect()
        };
        (bytes, write)
    }

    #[inline]
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Remove a message through [`StreamState::remove`] or [`StreamState::erase`], and write no note here.
    #[inline]
    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    pub fn definition(&self) -> &StreamDefinition {
        &self.definition
    }

    #[inline]
    pub fn config(&self) -> &Arc<StreamConfig> {
        &self.definition.config
    }

    /// Whether messages stay only for as long as consumers need them.
    #[inline]
    pub fn keeps_for_consumers(&self) -> bool {
        self.config().retention != Retention::Limits
    }

    /// Replaces the config, and nothing else.
    pub fn set_config(&mut self, config: Arc<StreamConfig>) {
        self.change(Change::Configured(StreamDefinition { config, ..self.definition.clone() }));
    }

    pub fn account(&self) -> &str {
        &self.definition.account
    }

    pub fn created(&self) -> Timestamp {
        self.definition.created
    }

    pub fn began_empty(&self) -> bool {
        self.began_empty
    }

    pub fn is_unfinished(&self) -> bool {
        self.completeness == Completeness::Unfinished
    }

    /// `None` unless the stream was imported.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    #[inline]
    pub fn ttls(&self) -> &Deadlines {
        &self.ttls
    }

    /// When each schedule fires next.
    #[inline]
    pub fn schedules(&self) -> &Deadlines {
        &self.schedules
    }

    /// Sets when a schedule fires next, or stops it.
    pub fn plan_firing(&mut self, seq: StreamSeq, next: Option<Timestamp>) {
        self.change(next.map_or(Change::Unscheduled(seq), |at| Change::FiringsPlanned([Due { seq, at }].into())));
    }

    pub fn aged_from(&self) -> StreamSeq {
        self.aged_from
    }

    /// The time of day from which the age of a message, or of its id, counts.
    #[inline]
    pub fn age_start(&self, seq: StreamSeq, time: Timestamp) -> Timestamp {
        self.ages.start(seq, time)
    }

    /// The start of the oldest message's or id's age. This notices one from the future, as a restart would do again.
    #[inline]
    pub fn age_start_of_oldest(&mut self, oldest: (StreamSeq, Timestamp), time_of_day: Timestamp) -> Timestamp {
        self.ages.check_oldest(oldest, self.store.totals().last_seq, time_of_day);
        self.ages.start(oldest.0, oldest.1)
    }

    /// Forgets the ids that have left the duplicate window.
    pub fn expire_ids(&mut self, time_of_day: Timestamp) {
        let expired_until = time_of_day - self.definition.config.duplicate_window;
        self.store.expire_ids(|seq, time| self.ages.start(seq, time) > expired_until);
    }

    /// The rollups that may still have messages to remove, oldest first.
    #[inline]
    pub fn rollups(&self) -> &VecDeque<OwedRollup> {
        &self.rollups
    }

    /// Call it in one group with the message that asks for the rollup.
    pub fn owe_rollup(&mut self, rollup: OwedRollup) {
        self.change(Change::RollupOwed { rollup, are_earlier_done: self.rollups.is_empty() });
    }

    /// Forgets the oldest rollup, which has nothing left to remove. That is no effect: doing it again changes nothing.
    pub fn drop_finished_rollup(&mut self) {
        self.rollups.pop_front();
    }

    /// The sweeps that a restart would carry out.
    pub fn sweeps(&self) -> &[OwedSweep] {
        &self.sweeps
    }

    /// Call it before the change that calls for the sweep. Without that change, a sweep finds every message needed.
    pub fn owe_sweep(&mut self, sweep: OwedSweep) {
        // After a crash, the stream could not tell what the consumers in memory had needed.
        if !self.consumers.has_any_in_memory() {
            self.change(Change::SweepOwed(sweep));
        }
    }

    /// Removes a message, with its TTL or its schedule.
    #[inline]
    pub fn remove(&mut self, found: &Found) {
        self.forget_deadlines(found.entry.seq);
        self.store.remove(found);
    }

    /// Removes a message like [`StreamState::remove`], and has its record overwritten.
    pub fn erase(&mut self, now: SteadyTime, found: &Found, id: &[u8]) {
        self.forget_deadlines(found.entry.seq);
        self.store.erase(now, found, id);
    }

    /// Forgets a deadline that has come, and whose message a purge or damage has taken.
    pub fn forget_absent(&mut self, seq: StreamSeq) {
        self.forget_deadlines(seq);
        self.store.record_absence(seq);
    }

    #[inline]
    fn forget_deadlines(&mut self, seq: StreamSeq) {
        for deadlines in [&mut self.ttls, &mut self.schedules] {
            if !deadlines.is_empty() {
                deadlines.remove(seq);
            }
        }
    }

    /// Forgets the deadlines of the messages that went all at once. The effect that cleared them says the same to others.
    #[inline]
    pub fn forget_deadlines_of_cleared(&mut self) -> Result<(), Wait> {
        if self.ttls.is_empty() && self.schedules.is_empty() {
            return Ok(());
        }
        let first = self.store.first_roughly().map_or(StreamSeq::MAX, |(first, _)| first);
        self.forget_deadlines_between(StreamSeq::NONE, first.previous())
    }

    fn forget_deadlines_between(&mut self, first: StreamSeq, last: StreamSeq) -> Result<(), Wait> {
        for deadlines in [&mut self.ttls, &mut self.schedules] {
            while let Some(seq) = deadlines.first_from(first).filter(|&seq| seq <= last) {
                self.store.spend(4 * cost::REMOVAL)?;
                deadlines.remove(seq);
            }
        }
        Ok(())
    }

    /// Prepares for a salvage, whose messages bring their TTLs, schedules and rollups again. Only a checkpoint makes it
    /// durable.
    pub fn forget_message_notes(&mut self) {
        self.ttls = Deadlines::default();
        self.schedules = Deadlines::default();
        self.aged_from = StreamSeq::NONE;
        self.rollups.clear();
    }
}
