//! Gives each stream a follower: a second state that learns of nothing but the stream's effects.
//!
//! - Whenever a follower has had all of its leader's effects, the two must hold the same.
//! - Now and then a copy of the leader's log is cut back to a random earlier commit, in an earlier segment if there is
//!   one. It must reopen to what the follower held after that commit.
//! - The follower's own log must reopen to what the follower holds.
//!
//! A follower has a disk and a clock of its own, and next to no cache, so its segments and subject numbers differ from
//! its leader's and its effects often wait. The checks only read the leader and copy its disk.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Mutex;

use fastrand::Rng;

use super::stats::Stats;
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};
use crate::jetstream::{Address, Contents, EffectObserver, RecoveredStream, StreamSlot, StreamState, Unlogged};
use crate::sim::disk::SimDisk;
use crate::store::contents::digest;
use crate::store::{ApplyError, Condition, Effect, EffectBatch, Folder, Store};

pub const COMPARISON: &str = "comparisons of a stream with its follower";
pub const WAIT: &str = "effects that had to wait";
pub const CUT: &str = "logs cut back to an earlier commit";
pub const CUT_ACROSS_SEGMENTS: &str = "logs cut back across a segment boundary";

/// The commits of one stream that a cut chooses from.
const HISTORY_MAX: usize = 48;
/// One comparison in this many is followed by a cut. So is the first after each roll-over.
const CUT_ODDS: u8 = 16;
/// For one stream in one life. A cut reads every message, and a workload that fills a disk rolls over all the time.
const CUTS_MAX: u8 = 4;
const WAITS_MAX: usize = 1000;

pub struct Followers(Mutex<Cluster>);

struct Cluster {
    leaders_disk: SimDisk,
    /// It starts as a copy of the leaders' disk, and meets no fault.
    disk: SimDisk,
    streams: BTreeMap<(StreamSlot, u32), Follower>,
    counts: BTreeMap<&'static str, usize>,
    rng: Rng,
}

struct Follower {
    state: StreamState,
    now: SteadyTime,
    unlogged: Unlogged,
    /// Of each message that an effect has brought.
    digests: BTreeMap<StreamSeq, u32>,
    /// The latest batches that the leader's log could be cut back to, and what each left the follower with.
    history: VecDeque<(EffectBatch, Contents)>,
    /// The number of the leader's newest segment at the last cut.
    cut_in_segment: u64,
    cuts: u8,
}

/// A disk with the same files, plenty of space and no faults.
fn copy_of(disk: &SimDisk) -> SimDisk {
    SimDisk::new(disk.device().now.with_room(), 0)
}

impl Followers {
    /// Call once the streams on the disk have been recovered, and before they change.
    pub fn new(leaders_disk: &SimDisk, seed: u64) -> Self {
        let (disk, rng) = (copy_of(leaders_disk), Rng::with_seed(seed));
        Self(Mutex::new(Cluster {
            leaders_disk: leaders_disk.clone(),
            disk,
            streams: BTreeMap::new(),
            counts: BTreeMap::new(),
            rng,
        }))
    }

    pub fn count_checks(&self, stats: &mut Stats) {
        self.0.lock().unwrap().counts.iter().for_each(|(event, &times)| stats.count(event, times));
    }
}

impl EffectObserver for Followers {
    fn handle_start(&self, address: Address, leader: &StreamState) {
        let Cluster { disk, streams, rng, .. } = &mut *self.0.lock().unwrap();
        let state = match (leader.store().condition(), leader.store().folder()) {
            (Condition::Ready, Some(folder)) => RecoveredStream::read(disk, folder).expect("the leader opened").state,
            (Condition::Ready | Condition::Creating, folder) => empty_twin(leader, folder, rng.u64(..)),
            _ => return,
        };
        let (unlogged, digests, history) = Default::default();
        let mut follower =
            Follower { state, now: SteadyTime::ZERO, unlogged, digests, history, cut_in_segment: 0, cuts: 0 };
        follower.drive(disk);
        streams.insert((address.slot, address.generation), follower);
    }

    fn handle_batch(&self, address: Address, batch: EffectBatch) {
        let Cluster { disk, streams, counts, .. } = &mut *self.0.lock().unwrap();
        let follower = streams.get_mut(&(address.slot, address.generation)).expect("it has started");
        for effect in batch.effects() {
            if follower.apply(disk, &effect) {
                *counts.entry(WAIT).or_default() += 1;
            }
        }
        follower.drive(disk);
        if batch.log_end.is_some() {
            if follower.history.len() == HISTORY_MAX {
                follower.history.pop_front();
            }
            follower.history.push_back((batch, follower.state.contents()));
        }
    }

    fn handle_caught_up(&self, address: Address, leader: &StreamState) {
        let Cluster { leaders_disk, disk, streams, counts, rng } = &mut *self.0.lock().unwrap();
        let follower = streams.get_mut(&(address.slot, address.generation)).expect("it has started");
        // Each replica finds such a loss for itself, if its own disk has it at all.
        if [leader, &follower.state].iter().any(|state| state.store().lost().with_index > 0) {
            return;
        }
        leader.contents().assert_matches_follower(follower.state.contents(), &follower.unlogged);
        *counts.entry(COMPARISON).or_default() += 1;
        for &event in follower.maybe_cut(leader.store(), leaders_disk, disk, rng) {
            *counts.entry(event).or_default() += 1;
        }
    }
}

/// What a server that is told to create the same stream would start from.
fn empty_twin(leader: &StreamState, folder: Option<Folder>, seed: u64) -> StreamState {
    let mut state = StreamState::in_memory(Default::default());
    state.store_mut().skip_until(leader.store().totals().last_seq);
    leader.notes().iter().for_each(|note| state.apply(SteadyTime::ZERO, &Effect::Note(note)).expect("it is a note"));
    if let Some(folder) = folder {
        state.create_files(folder, seed);
    }
    state
}

impl Follower {
    /// Does all that the store asks for, as a shard and its driver would.
    fn drive(&mut self, disk: &SimDisk) {
        self.now += Nanos::from_millis(70);
        loop {
            let store = self.state.store_mut();
            store.reset_budget();
            _ = store.recount();
            store.write_soon();
            store.advance(self.now);
            store.trim_cache(0);
            store.take_has_fetched();
            if *store.condition() == Condition::Ready {
                self.state.maintain(self.now);
            }
            if !self.state.store_mut().run_requests(disk, self.now) {
                return;
            }
        }
    }

    /// Returns whether the effect had to wait.
    fn apply(&mut self, disk: &SimDisk, effect: &Effect<'_>) -> bool {
        self.unlogged.handle_effect(effect);
        match effect {
            Effect::Message { seq, time, content } => _ = self.digests.insert(*seq, digest(*time, content)),
            // The leader has overwritten the message, so there is no way back.
            Effect::Erased { .. } => self.history.clear(),
            _ => {}
        }
        for waits in 0..WAITS_MAX {
            match self.state.apply(self.now, effect) {
                Ok(()) => return waits > 0,
                Err(ApplyError::Wait) => self.drive(disk),
                Err(error) => panic!("the follower cannot apply {effect:?}: {error:?}"),
            }
        }
        panic!("the follower never stops waiting to apply {effect:?}");
    }

    /// Returns the events to count.
    fn maybe_cut(
        &mut self,
        leader: &Store,
        leaders_disk: &SimDisk,
        disk: &SimDisk,
        rng: &mut Rng,
    ) -> &'static [&'static str] {
        if self.cuts == CUTS_MAX {
            return &[];
        }
        let written = self.history.iter().take_while(|(batch, _)| batch.commit <= leader.written());
        let segments: Vec<_> = written.filter_map(|(batch, _)| Some(batch.log_end?.segment.number)).collect();
        let (Some(folder), &[oldest, .., newest]) = (leader.folder(), &segments[..]) else { return &[] };
        let has_rolled = oldest < newest && std::mem::replace(&mut self.cut_in_segment, newest) < newest;
        // Damage costs a reopened log what it does not cost a follower.
        if !has_rolled && rng.u8(..CUT_ODDS) > 0 || leaders_disk.device().now.has_flipped_bit(folder) {
            return &[];
        }
        self.cuts += 1;
        let choices = if has_rolled { segments.partition_point(|&it| it < newest) } else { segments.len() - 1 };
        let chosen = rng.usize(..choices);
        let (batch, expected) = &self.history[chosen];
        if !disk.device().now.has_flipped_bit(folder) {
            self.assert_reopens_to(&copy_of(disk), folder, self.state.contents());
        }
        let copy = copy_of(leaders_disk);
        crate::store::open_root(&copy).expect("the journals replay");
        match Store::truncate_log(&copy, folder, batch.log_end.expect("it is in files")) {
            // The leader has written a later checkpoint.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return &[],
            cut => cut.expect("the copy has no faults"),
        }
        match self.assert_reopens_to(&copy, folder, expected.clone()) {
            false => &[],
            true if segments[chosen] < newest => &[CUT, CUT_ACROSS_SEGMENTS],
            true => &[CUT],
        }
    }

    /// Returns false if there is nothing to compare: the stream is an unfinished restore, or has lost an index.
    fn assert_reopens_to(&self, disk: &SimDisk, folder: Folder, expected: Contents) -> bool {
        let mut state = RecoveredStream::read(disk, folder).expect("the log reopens").state;
        let digests = state.store_mut().digests(disk, self.now);
        if state.is_unfinished() || state.store().lost().with_index > 0 {
            return false;
        }
        let are_all_read = digests.len() as u64 == state.store().totals().messages;
        assert!(are_all_read || disk.device().now.may_have_damage, "some messages cannot be read");
        for (seq, digest) in digests {
            assert!(self.digests.get(&seq).is_none_or(|&it| it == digest), "message {} differs", seq.0);
        }
        expected.assert_matches_reopened(state.contents(), &self.unlogged);
        true
    }
}
