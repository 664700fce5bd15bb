//! Stores that share a journal, on a simulated disk whose requests the tests carry out in the order that they choose.

use std::path::Path;

use fastrand::Rng;

use super::{Journal, Writer};
use crate::base::ids::StreamSeq;
use crate::base::time::{MILLISECOND, Nanos, SteadyTime};
use crate::sim::disk::{Image, SimDisk};
use crate::store::disk::{AppendError, FileId, PAGE_BYTES};
use crate::store::fuzz::Recovered;
use crate::store::recovery::replay::JournalDamage;
use crate::store::{
    CommitId, Completion, Condition, Content, Disk, Folder, JobResult, JournalId, Request, SegmentId, Store,
    Unreplayed, open_root, recover,
};

/// On a disk of this size, a journal cannot grow.
const SMALL_DISK_BYTES: usize = 8 << 20;

struct Shard {
    disk: SimDisk,
    journal: Journal,
    stores: Vec<Store>,
    /// Each with the store that made it.
    requests: Vec<(Option<usize>, Request)>,
    now: SteadyTime,
}

impl Shard {
    /// Each stream has one message in its segment, and the journal is empty.
    fn new(streams: u64) -> Self {
        let disk = SimDisk::new(Image::of_size(SMALL_DISK_BYTES), 0);
        open_root(&disk).unwrap();
        let stores = (0..streams).map(|number| Store::create(Folder(number), number, Vec::new())).collect();
        let mut shard = Self { disk, journal: Journal::new(1, 7), stores, requests: Vec::new(), now: SteadyTime::ZERO };
        shard.journal.stop();
        shard.settle();
        shard.journal = Journal::new(1, 7);
        (0..streams as usize).for_each(|stream| _ = shard.publish(stream, 10).unwrap());
        shard.settle();
        shard
    }

    /// Returns the message's sequence and its commit, unless the store has no room yet.
    fn publish(&mut self, stream: usize, len: usize) -> Option<(StreamSeq, CommitId)> {
        let store = &mut self.stores[stream];
        store.admit(self.now, len + 1).ok()?.ok()?;
        let content = Content { subject: b"s", payload: &vec![b'x'; len], ..Content::default() };
        Some((store.append(self.now.time_of_day(Nanos::ZERO), content, store.find_subject(b"s")).0, store.required()))
    }

    fn turn(&mut self) {
        self.now += MILLISECOND;
        for (index, store) in self.stores.iter_mut().enumerate() {
            store.reset_budget();
            store.look_at_journal(&self.journal);
            if store.wants_checkpoint() {
                store.checkpoint(self.now, Vec::new());
            }
            store.advance(self.now);
            store.write_journal(self.now, &mut self.journal, Writer(index as u16));
            self.requests.extend(std::iter::from_fn(|| Some((Some(index), store.poll_request()?))));
        }
        self.journal.advance(self.now);
        self.requests.extend(std::iter::from_fn(|| Some((None, self.journal.poll_request()?))));
        self.pass_on_notices();
    }

    fn pass_on_notices(&mut self) {
        while let Some((Writer(index), notice)) = self.journal.poll_notice() {
            self.stores.get_mut(usize::from(index)).into_iter().for_each(|store| store.handle_notice(notice));
        }
    }

    fn run(&mut self, position: usize) {
        let (store, request) = self.requests.remove(position);
        match (store, request.run(&self.disk)) {
            (Some(index), Some(completion)) => self.stores[index].handle_completion(self.now, completion),
            (_, Some(Completion::Job(JobResult::Journal(done)))) => self.journal.handle_completion(self.now, done),
            _ => {}
        }
        self.pass_on_notices();
    }

    fn settle(&mut self) {
        loop {
            (0..2).for_each(|_| self.turn());
            if self.requests.is_empty() {
                return;
            }
            (0..self.requests.len()).for_each(|_| self.run(0));
        }
    }

    /// Publishes these many messages to the first stream, each in a write of its own.
    fn with_journaled(count: usize) -> Self {
        let mut shard = Self::new(2);
        for _ in 0..count {
            shard.publish(0, 10).unwrap();
            shard.settle();
        }
        shard
    }

    fn journal_id(&self) -> JournalId {
        self.journal.view().file.unwrap()
    }

    fn crashed_disk(&self, seed: u64) -> SimDisk {
        let mut image = self.disk.device().now.clone();
        image.cut_power(&mut Rng::with_seed(seed));
        SimDisk::new(image, seed)
    }
}

/// Each stream's last sequence after a start, which must find no damage.
fn reopen(disk: &SimDisk) -> Vec<u64> {
    assert_eq!(Unreplayed::read(disk).unwrap().damage, []);
    let last_seq = |folder| {
        let store = recover::<Recovered>(disk, folder).unwrap().store;
        assert_eq!((store.lost().count, store.totals().messages), (0, store.totals().last_seq.0));
        store.totals().last_seq.0
    };
    open_root(disk).unwrap().into_iter().map(last_seq).collect()
}

fn spoil(disk: &SimDisk, id: JournalId, page: usize, byte: u8) {
    disk.open(&id.path()).unwrap().write((page * PAGE_BYTES) as u64, &[byte; PAGE_BYTES]).unwrap();
}

#[test]
fn one_write_makes_the_commits_of_all_streams_durable() {
    let mut shard = Shard::new(40);
    let commits: Vec<_> = (0..40).map(|stream| shard.publish(stream, 100).unwrap().1).collect();
    shard.turn();
    assert!(matches!(shard.requests[..], [(None, Request::Journal(_))]));
    assert!(shard.stores.iter().zip(&commits).all(|(store, &commit)| store.committed() < commit));
    shard.run(0);
    assert!(shard.stores.iter().zip(&commits).all(|(store, &commit)| store.committed() == commit));
    assert_eq!(reopen(&shard.crashed_disk(0)), [2; 40]);
}

#[test]
fn a_large_commit_is_written_only_to_its_segment() {
    let mut shard = Shard::new(1);
    while shard.publish(0, 200_000).is_none() {
        shard.settle();
    }
    let written_bytes = shard.disk.open(&shard.journal_id().path()).unwrap().read_vec(0, 1 << 20).unwrap();
    shard.settle();
    assert!(shard.disk.open(&shard.journal_id().path()).unwrap().read_vec(0, 1 << 20).unwrap() == written_bytes);
    assert_eq!(reopen(&shard.crashed_disk(0)), [2]);
}

#[test]
fn a_write_starts_before_the_last_has_ended_and_counts_only_after_it() {
    let mut shard = Shard::new(1);
    let [_, (_, second)] = [(); 2].map(|()| shard.publish(0, 100).inspect(|_| shard.turn()).unwrap());
    let before = shard.stores[0].committed();
    assert_eq!(shard.requests.len(), 2);
    shard.run(1);
    assert_eq!((shard.stores[0].committed(), reopen(&shard.crashed_disk(0))), (before, vec![1]));
    shard.run(0);
    assert_eq!((shard.stores[0].committed(), reopen(&shard.crashed_disk(0))), (second, vec![3]));
}

#[test]
fn after_a_failed_write_the_streams_sync_their_own_commits_and_the_file_goes() {
    let mut shard = Shard::with_journaled(2);
    let (id, (_, commit)) = (shard.journal_id(), shard.publish(1, 10).unwrap());
    shard.turn();
    shard.disk.device().failure_in = Some(1);
    shard.settle();
    assert!(shard.stores[1].committed() >= commit && shard.disk.open(&id.path()).is_err());
    assert_eq!(reopen(&shard.crashed_disk(0)), [3, 2]);
}

#[test]
fn one_bad_page_loses_nothing() {
    let shard = Shard::with_journaled(3);
    for (page, byte) in (0..6).flat_map(|page| [(page, 0), (page, 0xff)]) {
        let disk = shard.crashed_disk(0);
        spoil(&disk, shard.journal_id(), page, byte);
        assert_eq!(reopen(&disk), [4, 1]);
    }
}

#[test]
fn a_write_that_has_lost_both_copies_is_reported_and_later_ones_are_kept() {
    let shard = Shard::with_journaled(3);
    let (disk, id) = (shard.crashed_disk(0), shard.journal_id());
    [2, 3].into_iter().for_each(|page| spoil(&disk, id, page, 0));
    assert_eq!(Unreplayed::read(&disk).unwrap().damage, [JournalDamage::Lost(id, 1)]);
    open_root(&disk).unwrap();
    let store = recover::<Recovered>(&disk, Folder(0)).unwrap().store;
    assert_eq!((&store.lost().seqs[..], store.totals().last_seq), (&[StreamSeq(3)][..], StreamSeq(4)));
}

#[test]
fn a_journal_that_is_cut_short_is_reported() {
    let shard = Shard::with_journaled(3);
    for len in [0, 30, 2 * PAGE_BYTES as u64] {
        let (disk, id) = (shard.crashed_disk(0), shard.journal_id());
        disk.open(&id.path()).unwrap().truncate(len).unwrap();
        assert_eq!(Unreplayed::read(&disk).unwrap().damage, [JournalDamage::Short(id, len)]);
    }
}

#[test]
fn a_stream_whose_segment_is_away_at_a_start_gets_its_commits_when_that_is_back() {
    let disk = Shard::with_journaled(3).crashed_disk(0);
    let segment = FileId { folder: Folder(0), segment: SegmentId::log(1) }.path();
    disk.rename(&segment, &segment.with_extension("away")).unwrap();
    for _ in 0..2 {
        open_root(&disk).unwrap();
        assert!(recover::<Recovered>(&disk, Folder(0)).is_err() && recover::<Recovered>(&disk, Folder(1)).is_ok());
    }
    disk.rename(&segment.with_extension("away"), &segment).unwrap();
    assert_eq!(recover::<Recovered>(&disk, Folder(0)).unwrap().store.totals().messages, 4);
    assert!(!disk.device().now.has_file("redo-00000000"));
}

#[test]
fn a_stop_leaves_no_journal() {
    let mut shard = Shard::with_journaled(3);
    let id = shard.journal_id();
    shard.journal.stop();
    assert!(!shard.journal.has_stopped());
    shard.settle();
    assert!(shard.journal.has_stopped() && shard.disk.open(&id.path()).is_err());
    assert_eq!(reopen(&shard.crashed_disk(0)), [4, 1]);
}

#[test]
fn what_was_committed_survives_a_power_cut_at_any_moment_while_the_ring_turns() {
    for seed in crate::sim::seeds(4) {
        let (mut shard, mut rng) = (Shard::new(5), Rng::with_seed(seed));
        let (mut published, mut laps) = (vec![Vec::new(); 5], 0);
        for step in 0..2500 {
            let (stream, len) =
                (rng.usize(..5), if rng.u8(..40) == 0 { rng.usize(..40_000) } else { rng.usize(..600) });
            published[stream].extend(rng.bool().then(|| shard.publish(stream, len)).flatten());
            shard.turn();
            let committed = |(store, published): (&Store, &Vec<(StreamSeq, CommitId)>)| {
                published.iter().rfind(|(_, commit)| *commit <= store.committed()).map_or(1, |(seq, _)| seq.0)
            };
            if shard.requests.is_empty() || rng.u8(..3) == 0 {
                continue;
            }
            let (position, promised) = (rng.usize(..shard.requests.len()), shard.stores.iter().zip(&published));
            let promised: Vec<_> = promised.map(committed).collect();
            laps += usize::from(matches!(&shard.requests[position].1, Request::Journal(write) if write.offset == 0));
            shard.disk.device().crash_in = (rng.u8(..20) == 0).then(|| rng.u32(..3));
            shard.run(position);
            let crashed = shard.disk.device().crashed.take();
            if let Some(mut image) = crashed {
                image.cut_power(&mut rng);
                let found = reopen(&SimDisk::new(image, seed));
                assert!(
                    found.iter().zip(&promised).all(|(found, promised)| found >= promised),
                    "seed {seed}, step {step}"
                );
            }
        }
        assert!(laps > 5, "seed {seed}: {laps} laps");
    }
}

impl Shard {
    /// Adds a stream with one message, which only the journal has.
    fn create_with_message(&mut self) -> Folder {
        let (index, folder) = (self.stores.len(), Folder(self.stores.len() as u64));
        self.stores.push(Store::create(folder, 1, Vec::new()));
        self.settle();
        let (_, commit) = self.publish(index, 10).unwrap();
        self.settle();
        assert!(self.stores[index].committed() >= commit && !self.has_directory(&folder.path()));
        folder
    }

    fn has_directory(&self, path: &Path) -> bool {
        self.disk.list(path).is_ok()
    }

    fn pass_time(&mut self, millis: i64) {
        self.now += Nanos::from_millis(millis);
        self.settle();
    }
}

#[test]
fn a_stream_is_created_with_one_write_and_its_directory_is_finished_soon_after() {
    let mut shard = Shard::new(1);
    shard.stores.push(Store::create(Folder(1), 1, Vec::new()));
    shard.turn();
    shard.run(0);
    shard.turn();
    assert!(matches!(shard.requests[..], [(None, Request::Journal(_))]));
    assert_eq!((shard.stores[1].condition(), reopen(&shard.crashed_disk(0))), (&Condition::Creating, vec![1]));
    shard.run(0);
    assert_eq!((shard.stores[1].condition(), reopen(&shard.crashed_disk(0))), (&Condition::Ready, vec![1, 0]));
    shard.pass_time(100);
    assert_eq!(shard.disk.list(Folder::PARENT.as_ref()).unwrap(), ["00000000", "00000001"]);
}

#[test]
fn a_new_stream_keeps_its_commits_wherever_they_went() {
    let mut shard = Shard::new(1);
    let folder = shard.create_with_message();
    (0..20).for_each(|seed| assert_eq!(reopen(&shard.crashed_disk(seed)), [1, 1]));
    while shard.publish(1, 200_000).is_none() {
        shard.settle();
    }
    shard.settle();
    assert!(shard.has_directory(&folder.path()));
    (0..20).for_each(|seed| assert_eq!(reopen(&shard.crashed_disk(seed)), [1, 2]));
}

#[test]
fn a_deleted_stream_is_not_made_again_from_the_journal() {
    for finish_after_millis in [0, 100] {
        let mut shard = Shard::new(1);
        let folder = shard.create_with_message();
        shard.pass_time(finish_after_millis);
        shard.stores[1].destroy();
        shard.settle();
        assert_eq!(*shard.stores[1].condition(), Condition::Destroyed);
        shard.stores.pop().unwrap().leave_journal(shard.now, &mut shard.journal, Writer(1));
        (0..20).for_each(|seed| assert_eq!(reopen(&shard.crashed_disk(seed)), [1]));
        assert_eq!(shard.disk.list(&folder.removed_path()).unwrap(), [""; 0]);
        shard.pass_time(1000);
        assert_eq!(shard.disk.list(Folder::PARENT.as_ref()).unwrap(), ["00000000"]);
        (0..20).for_each(|seed| assert_eq!(reopen(&shard.crashed_disk(seed)), [1]));
    }
}

/// A full disk after a crash, on which the last stream has no directory and no draft.
fn full_disk_with_unmade_stream() -> (SimDisk, Folder) {
    let mut shard = Shard::new(1);
    let folder = shard.create_with_message();
    let disk = shard.crashed_disk(0);
    [&*folder.draft_path(), "reserve".as_ref()].into_iter().for_each(|path| _ = disk.remove(path));
    [Folder::PARENT, ""].into_iter().for_each(|path| disk.sync_dir(path.as_ref()).unwrap());
    disk.device().now.fill(0);
    (disk, folder)
}

#[test]
fn a_new_stream_opens_on_a_disk_that_has_no_space_for_its_directory() {
    let (disk, folder) = full_disk_with_unmade_stream();
    assert_eq!(reopen(&disk), [1, 1]);
    assert!(disk.list(&folder.path()).is_err());
    let roomy = SimDisk::new(disk.device().now.with_room(), 0);
    assert_eq!(reopen(&roomy), [1, 1]);
    assert!(roomy.list(&folder.path()).is_ok());
}

#[test]
fn such_a_stream_can_be_deleted_and_stays_so() {
    let (disk, folder) = full_disk_with_unmade_stream();
    open_root(&disk).unwrap();
    let mut store = recover::<Recovered>(&disk, folder).unwrap().store;
    _ = disk.remove(&folder.draft_path());
    disk.device().now.free();
    assert!(store.destroy_now(&disk));
    assert_eq!([reopen(&disk), reopen(&disk)], [[1]; 2]);
    assert_eq!(disk.list(Folder::PARENT.as_ref()).unwrap(), ["00000000"]);
}

#[test]
fn a_damaged_redo_file_that_may_be_all_of_a_stream_is_reported() {
    let disk = Shard::new(1).crashed_disk(0);
    disk.create("redo-00000005".as_ref()).unwrap().write(0, &[1; 2 * PAGE_BYTES]).unwrap();
    assert_eq!(open_root(&disk).unwrap(), [Folder(0), Folder(5)]);
    assert_eq!(recover::<Recovered>(&disk, Folder(5)).err().unwrap().to_string(), "redo-00000005 is damaged");
}

#[test]
fn the_draft_of_a_redo_file_is_gone_for_good_after_a_start() {
    let disk = SimDisk::new(Image::blank(), 0);
    open_root(&disk).unwrap();
    let draft = disk.create("redo-00000001.tmp".as_ref()).unwrap();
    draft.write(0, b"secret").and_then(|()| draft.sync()).unwrap();
    open_root(&disk).unwrap();
    assert!(!disk.device().now.holds(b"secret"));
}

#[test]
fn an_overwrite_that_fails_midway_stops_its_stream() {
    let file = FileId { folder: Folder(0), segment: SegmentId::log(1) };
    let mut stops = 0;
    for operation in 0..12 {
        let disk = Shard::new(1).crashed_disk(0);
        let read = || disk.open(&file.path()).unwrap().read_vec(0, 4096).unwrap();
        let before = read();
        disk.device().failure_in = Some(operation);
        match super::redo::overwrite(&disk, file, 100, &[7; 2000]) {
            Err(AppendError::Sync(_)) => stops += 1,
            _ => assert!(read() == before || read()[100..2100] == [7; 2000], "operation {operation}"),
        }
    }
    assert_eq!(stops, 2, "the write and its sync");
}

#[test]
fn an_overwrite_beyond_the_limit_on_a_file_is_refused_and_leaves_no_redo_file() {
    let file = FileId { folder: Folder(0), segment: SegmentId::log(1) };
    let disk = Shard::new(1).crashed_disk(0);
    disk.device().file_bytes_max = 8 * PAGE_BYTES as u64;
    let refused = super::redo::overwrite(&disk, file, 8 * PAGE_BYTES as u32, &[7; 100]);
    assert!(matches!(refused, Err(AppendError::Write(error)) if error.kind() == std::io::ErrorKind::FileTooLarge));
    assert_eq!(super::redo::read(&disk, file.folder).unwrap(), None);
}
