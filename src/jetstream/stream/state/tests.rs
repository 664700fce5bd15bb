//! A state and its follower, with no stream around them. The crash simulator compares the two under real workloads.

use super::*;
use crate::base::time::{Nanos, SECOND};
use crate::sim::disk::{Image, SimDisk};
use crate::store::{self, Condition, Content, EffectBatch};

const FOLDER: Folder = Folder(1);
const TIME: Timestamp = Timestamp(1 << 60);

/// A state with its own disk and clock.
struct Replica {
    state: StreamState,
    disk: SimDisk,
    now: SteadyTime,
}

impl Replica {
    fn in_memory() -> Self {
        let config = Arc::new(StreamConfig { name: "S".into(), ..StreamConfig::default() });
        let state = StreamState::in_memory(StreamDefinition { account: "A".into(), created: TIME, config });
        Self { state, disk: SimDisk::new(Image::blank(), 0), now: SteadyTime::ZERO + SECOND }
    }

    fn in_files() -> Self {
        let mut replica = Self::in_memory();
        store::open_root(&replica.disk).unwrap();
        replica.state.create_files(FOLDER, 7);
        replica.drive();
        assert_eq!(*replica.state.store.condition(), Condition::Ready);
        replica
    }

    fn recording(mut self) -> Self {
        self.state.store.record_effects();
        self
    }

    /// Does all that the store asks for.
    fn drive(&mut self) {
        self.now += Nanos::from_millis(60);
        loop {
            self.state.store.reset_budget();
            self.state.store.write_soon();
            self.state.store.advance(self.now);
            self.state.maintain(self.now);
            if !self.state.store.run_requests(&self.disk, self.now) {
                return;
            }
        }
    }

    /// Returns how often the effect had to wait.
    fn apply(&mut self, effect: &Effect<'_>) -> usize {
        for waits in 0..100 {
            match self.state.apply(self.now, effect) {
                Err(ApplyError::Wait) => self.drive(),
                outcome => return outcome.map(|()| waits).unwrap(),
            }
        }
        panic!("{effect:?} never stops waiting");
    }

    fn publish(&mut self, subject: &str, payload_len: usize) -> StreamSeq {
        let seq = self.state.store.totals().last_seq.next();
        let (headers, payload) = (seq.0.to_string().into_bytes(), &vec![7; payload_len]);
        let content = Content { subject: subject.as_bytes(), headers: &headers, payload, id: 0..headers.len() };
        self.apply(&Effect::Message { seq, time: TIME, content });
        seq
    }

    /// Commits what has been done, and takes and confirms its effects.
    fn batches(&mut self) -> Vec<EffectBatch> {
        self.drive();
        let batches: Vec<_> = std::iter::from_fn(|| self.state.store.poll_effects()).collect();
        self.state.store.confirm_effects(u64::MAX);
        batches
    }

    fn follow(&mut self, leader: &mut Self) {
        leader.batches().iter().flat_map(EffectBatch::effects).for_each(|effect| _ = self.apply(&effect));
        self.drive();
    }

    fn reopened(&self) -> StreamState {
        store::recover(&SimDisk::new(self.disk.device().now.clone(), 0), FOLDER).unwrap()
    }
}

#[test]
fn a_rollup_means_the_same_subject_to_a_follower_that_numbers_it_otherwise() {
    let (mut leader, mut follower) = (Replica::in_memory(), Replica::in_files());
    // Only the leader has had a message on `gone`, whose number stays taken for now.
    leader.publish("gone", 1);
    let found = leader.state.store.find(StreamSeq(1)).unwrap().unwrap();
    let mut leader = leader.recording();
    let before = ["a", "a"].map(|subject| leader.publish(subject, 1))[1];
    let id = leader.state.store.find_subject(b"a").unwrap();
    leader.state.owe_rollup(OwedRollup { scope: RollupScope::Subject(id), before });
    leader.state.remove(&found);
    follower.follow(&mut leader);
    for state in [&follower.state, &follower.reopened()] {
        let own = state.store.find_subject(b"a").unwrap();
        assert_ne!(own, id);
        assert_eq!(state.rollups, [OwedRollup { scope: RollupScope::Subject(own), before }]);
    }
}

#[test]
fn a_checkpoint_and_a_follower_have_every_note_but_those_of_removed_messages() {
    let (mut leader, mut follower) = (Replica::in_files().recording(), Replica::in_files());
    for at in [NEVER, Timestamp(7), UNPLANNED].into_iter().cycle().take(600) {
        let seq = leader.publish("a", 1);
        leader.state.change(Change::TtlsSet([Due { seq, at }].into()));
        leader.state.change(Change::FiringsPlanned([Due { seq, at: Timestamp(at.0 / 2) }].into()));
    }
    for scope in [RollupScope::All, RollupScope::Matching(b"a.*"[..].into())] {
        leader.state.owe_rollup(OwedRollup { scope, before: StreamSeq(6) });
    }
    leader
        .state
        .change(Change::SweepOwed(OwedSweep { from: StreamSeq(7), patterns: vec![b"a.*".into(), b"b".into()] }));
    leader.state.change(Change::ClockStepped(ClockStep { last_seq: StreamSeq(600), size: SECOND }));
    leader.state.change(Change::AgedFrom(StreamSeq(9)));
    let mut has_asked = false;
    while leader.state.store.force_checkpoint(&mut has_asked).is_err() {
        follower.follow(&mut leader);
    }
    leader.apply(&Effect::Removed { first: StreamSeq(200), last: StreamSeq(300) });
    follower.follow(&mut leader);
    assert_eq!((leader.state.ttls.len(), leader.state.schedules.len()), (499, 499));
    assert_eq!(leader.state.contents(), follower.state.contents());
    assert_eq!(leader.state.contents(), leader.reopened().contents());

    leader.apply(&Effect::Cleared);
    leader.state.change(Change::SweepsFinished);
    follower.follow(&mut leader);
    let reopened = follower.reopened();
    assert!(reopened.ttls.is_empty() && reopened.schedules.is_empty() && reopened.sweeps.is_empty());
}

#[test]
fn an_effect_waits_for_the_disk_and_goes_on_from_where_it_was() {
    let mut replica = Replica::in_files();
    (0..3000).for_each(|_| _ = replica.publish("a", 10));
    replica.drive();
    replica.state.store.trim_cache(0);
    assert!(replica.apply(&Effect::Removed { first: StreamSeq(2), last: StreamSeq(2999) }) > 1);
    assert!(replica.apply(&Effect::Erased { seq: StreamSeq(1), id: b"1" }) > 0);
    assert_eq!(replica.reopened().store.totals().messages, 1);
    let stale = Effect::Advanced { seq: StreamSeq(5), time: TIME };
    assert_eq!(replica.state.apply(replica.now, &stale), Err(ApplyError::Invalid));
}

#[test]
fn a_write_is_committed_only_once_its_effects_are_confirmed() {
    for mut replica in [Replica::in_memory(), Replica::in_files()].map(Replica::recording) {
        replica.publish("a", 1);
        replica.drive();
        let store = &mut replica.state.store;
        assert!(store.committed() < store.required() && store.required() <= store.written());
        let batch = store.poll_effects().unwrap();
        store.confirm_effects(batch.number);
        assert!(store.required() <= store.committed());
    }
}

#[test]
fn neither_a_checkpoint_nor_an_erasure_runs_ahead_of_what_is_committed() {
    for erases in [false, true] {
        let mut replica = Replica::in_files().recording();
        replica.publish("secret", 1);
        let end = replica.batches().pop().unwrap().log_end.unwrap();
        replica.publish("b", 1);
        let mut has_asked = false;
        let mut attempt = |Replica { state, now, .. }: &mut Replica| match erases {
            true => state.apply(*now, &Effect::Erased { seq: StreamSeq(1), id: b"" }).is_ok(),
            false => state.store.force_checkpoint(&mut has_asked).is_ok(),
        };
        for _ in 0..10 {
            assert!(!attempt(&mut replica));
            replica.drive();
        }
        let copy = SimDisk::new(replica.disk.device().now.clone(), 0);
        Store::truncate_log(&copy, FOLDER, end).unwrap();
        let mut cut: StreamState = store::recover(&copy, FOLDER).unwrap();
        assert_eq!(Vec::from_iter(cut.store.digests(&copy, replica.now).into_keys()), [StreamSeq(1)]);

        replica.batches();
        replica.drive();
        assert!(attempt(&mut replica));
        assert!(erases || Store::truncate_log(&replica.disk, FOLDER, end).is_err());
    }
}

#[test]
fn a_log_that_was_cut_across_segments_takes_new_messages() {
    let mut replica = Replica::in_files().recording();
    replica.publish("a", 1);
    let (end, expected) = (replica.batches().pop().unwrap().log_end.unwrap(), replica.state.contents());
    (0..40).for_each(|_| _ = replica.publish("b", 20_000));
    replica.drive();
    let last = std::iter::from_fn(|| replica.state.store.poll_effects()).last().unwrap();
    assert!(last.log_end.unwrap().segment.number > end.segment.number + 1);

    Store::truncate_log(&replica.disk, FOLDER, end).unwrap();
    replica.state = store::recover(&replica.disk, FOLDER).unwrap();
    assert_eq!(replica.state.contents(), expected);
    (0..40).for_each(|_| _ = replica.publish("c", 20_000));
    replica.drive();
    assert_eq!(replica.reopened().contents(), replica.state.contents());
}
