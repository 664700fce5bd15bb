//! Tests of groups, chosen sequences and compression, on a disk in memory that the tests truncate and damage.

use std::path::PathBuf;

use super::disk::{Image, MemoryDisk, used_len};
use super::sample::{Messages, SAMPLES, SEED, Writer};
use super::{FOLDER, assert_damage_is_contained, assert_forgery_is_survived, open, segments, wait_for};
use crate::base::ids::StreamSeq;
use crate::base::time::{MILLISECOND, SECOND, Timestamp};
use crate::store::disk::{FileId, SegmentId};
use crate::store::fuzz::Recovered;
use crate::store::log::header::Seed;
use crate::store::log::segment::{self};
use crate::store::{Access, Content, Finding, recover};

fn files_ending<'a>(image: &'a Image, extension: &'a str) -> impl Iterator<Item = &'a PathBuf> {
    image.keys().filter(move |path| path.extension().is_some_and(|it| it == extension))
}

fn served(image: &Image) -> Messages {
    open(&MemoryDisk::holding(image.clone())).unwrap().served
}

fn text(payload: &[u8]) -> Content<'_> {
    Content { subject: b"s", payload, ..Content::default() }
}

#[test]
fn the_samples_are_sound_and_have_every_kind_of_file() {
    for (sample, extension, logs) in [(&SAMPLES[0], "pack", 3), (&SAMPLES[1], "zpack", 1)] {
        let opened = open(&MemoryDisk::holding(sample.image.clone())).unwrap();
        assert!(opened.served == sample.held && opened.inspection.findings.is_empty(), "{:?}", opened.inspection);
        let mut image = sample.image.clone();
        let with_records = segments(&mut image).filter(|(salt, bytes)| segment::records(bytes, *salt, 0).count() > 0);
        assert!(with_records.count() >= logs);
        assert!(files_ending(&image, extension).count() > 0);
    }
}

#[test]
fn a_forged_journal_is_survived() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let input: Vec<_> = (0..200).map(|_| if rng.bool() { rng.u8(..8) } else { rng.u8(..) }).collect();
        super::assert_journals_are_survived(&input);
    }
}

#[test]
fn one_bad_byte_is_contained() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        assert_damage_is_contained(&[rng.u8(..), 0, rng.u8(..), rng.u8(..), 0, rng.u8(1..)]);
    }
}

#[test]
fn one_bad_page_of_a_log_brings_back_no_message_and_loses_no_note() {
    let sample = &SAMPLES[0];
    for log in files_ending(&sample.image, "log") {
        for (page, byte) in (0..used_len(&sample.image[log])).step_by(4096).flat_map(|at| [(at, 0), (at, 0xff)]) {
            let mut image = sample.image.clone();
            image.get_mut(log).unwrap()[page..][..4096].fill(byte);
            let opened = open(&MemoryDisk::holding(image)).unwrap();
            let is_held = |(seq, whole)| sample.held.get(seq) == Some(whole);
            assert!(opened.served.iter().all(is_held) && opened.notes == sample.notes, "{log:?} at {page}");
            assert!(opened.served.len() == sample.held.len() || opened.inspection.is_damaged(), "{log:?} at {page}");
        }
    }
}

#[test]
fn a_newest_segment_that_is_cut_anywhere_in_its_log_is_refused_and_reported() {
    let (writer, log, group) = with_group();
    for len in (0..group.end + 16).step_by(97).chain((0..=group.end).step_by(4096)) {
        let disk = MemoryDisk::holding(writer.disk.image().clone());
        disk.image().get_mut(&log).unwrap().truncate(len);
        let mut inspection = crate::store::Inspection::new(FOLDER);
        inspection.log(&disk, |_| {}).unwrap();
        assert!(
            matches!(inspection.findings[..], [Finding::Short(_, at)] if at == len as u64),
            "{len}: {inspection:?}"
        );
        let before = disk.image().clone();
        assert!(
            recover::<Recovered>(&disk, FOLDER).is_err_and(|error| error.to_string().contains("cut short")),
            "{len}"
        );
        assert!(*disk.image() == before);
    }
}

#[test]
fn a_forged_table_or_frame_is_survived() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        assert_forgery_is_survived(&[0x83, 0, rng.u8(32..80), 2, rng.u8(..), rng.u8(..)]);
    }
}

/// Writes two messages, and then a group with two more, a removal and a note. Also returns the log's path and the
/// group's byte range in it.
fn with_group() -> (Writer, PathBuf, std::ops::Range<usize>) {
    let mut writer = Writer::new(Vec::new());
    (1..=2).for_each(|number| writer.publish(number, 10));
    let end = |writer: &Writer| writer.store.files().unwrap().log.end() as usize;
    let start = end(&writer);
    assert_eq!(writer.store.admit_group(writer.now, 2, 100, 0), Ok(Ok(())));
    writer.store.begin_group();
    writer.publish(3, 10);
    writer.remove(1, false);
    writer.store.note(|note| note.push(7));
    writer.pass(5 * SECOND);
    assert_eq!(served(&writer.disk.image()).len(), 2, "nothing is written while a group is open");
    writer.publish(4, 10);
    writer.store.end_group();
    writer.pass(MILLISECOND);
    let group = start..end(&writer);
    (writer, FOLDER.path().join(SegmentId::log(1).name()), group)
}

/// The offsets in this range of a log, without most of those in padding.
fn within(writer: &Writer, log: &PathBuf, range: std::ops::Range<usize>) -> impl Iterator<Item = usize> + use<> {
    let bytes = writer.disk.image()[log].clone();
    range.filter(move |&at| at % 500 == 0 || bytes[at - 2..=at] != [0x55; 3])
}

#[test]
fn a_group_that_is_cut_anywhere_is_kept_whole_or_not_at_all() {
    let (writer, log, group) = with_group();
    let mut outcomes = Vec::new();
    for cut in within(&writer, &log, group.clone()).chain([group.end]) {
        let mut image = writer.disk.image().clone();
        image.get_mut(&log).unwrap()[cut..group.end].fill(0);
        let opened = open(&MemoryDisk::holding(image)).unwrap();
        assert!(!opened.inspection.is_damaged());
        outcomes.push((opened.served.keys().map(|seq| seq.0).collect::<Vec<_>>(), opened.notes.len()));
    }
    outcomes.dedup();
    assert_eq!(outcomes, [(vec![1, 2], 0), (vec![2, 3, 4], 1)]);
}

#[test]
fn one_bad_byte_in_the_last_group_costs_one_message_at_most() {
    let (writer, log, group) = with_group();
    for at in within(&writer, &log, group) {
        let mut image = writer.disk.image().clone();
        image.get_mut(&log).unwrap()[at] ^= 0x10;
        let opened = open(&MemoryDisk::holding(image)).unwrap();
        let seqs: Vec<_> = opened.served.keys().map(|seq| seq.0).collect();
        assert!(matches!(seqs[..], [2, 3, 4] | [2, 3] | [2, 4]) && opened.notes.len() == 1, "byte {at}: {seqs:?}");
    }
}

#[test]
fn placed_messages_keep_their_sequences_and_times() {
    let mut writer = Writer::new(Vec::new());
    let time_of = |number: u64| Timestamp(if number == 5 { 900 } else { 100 - number as i64 % 7 });
    for number in 1..=1100 {
        while writer.store.admit(writer.now, 1) != Ok(Ok(())) {
            writer.pass(MILLISECOND);
        }
        writer.store.append_at(StreamSeq(number << 33), time_of(number), text(b""), writer.store.find_subject(b"s"));
    }
    let last = StreamSeq(2000 << 33);
    for (seq, time) in [(last, 7), (last, 6), (last.previous(), 5)] {
        writer.store.set_last(seq, Timestamp(time));
        writer.pass(MILLISECOND);
    }
    let mut store = recover::<Recovered>(&writer.disk, FOLDER).unwrap().store;
    assert_eq!((store.totals().last_seq, store.totals().last_time, store.lost().count), (last, Timestamp(6), 0));
    for number in 1..=1100 {
        let found = wait_for(&mut store, &writer.disk, |store| store.find(StreamSeq(number << 33)));
        assert_eq!(found.unwrap().entry.time, time_of(number));
    }
    for (time, seq) in [(0, StreamSeq(1 << 33)), (101, StreamSeq(5 << 33)), (901, last.next())] {
        assert_eq!(wait_for(&mut store, &writer.disk, |store| store.seq_from_time(Timestamp(time))), seq);
    }
}

/// An idle stream of 100 messages of 4,000 bytes, each random in its first `random_len`.
fn compressed(random_len: usize) -> Writer {
    let (mut writer, mut rng) = (Writer::new(Vec::new()), fastrand::Rng::with_seed(3));
    writer.is_pausing = false;
    for _ in 0..100 {
        let mut payload = vec![b'-'; 4000];
        rng.fill(&mut payload[..random_len]);
        writer.store_message(text(&payload));
    }
    writer.is_pausing = true;
    writer.store.set_compression(true);
    writer.rest();
    writer
}

fn stored_bytes(writer: &Writer) -> usize {
    let image = writer.disk.image();
    image.iter().filter(|(path, _)| path.starts_with(FOLDER.path())).map(|(_, bytes)| used_len(bytes)).sum()
}

#[test]
fn an_idle_stream_shrinks_and_random_bytes_hardly_grow() {
    for (random_len, bytes_max) in [(100, 72_000), (4000, 445_000)] {
        let writer = compressed(random_len);
        assert!(stored_bytes(&writer) < bytes_max, "{}", stored_bytes(&writer));
        assert_eq!(served(&writer.disk.image()), writer.sample.held);
    }
}

#[test]
fn a_bad_page_in_each_stripe_costs_nothing_and_two_cost_their_frames() {
    let writer = compressed(4000);
    let sound = writer.disk.image().clone();
    let pack = files_ending(&sound, "zpack").max_by_key(|path| sound[*path].len()).unwrap();
    let spoil = |pages: &[usize]| {
        let mut image = sound.clone();
        pages.iter().for_each(|page| image.get_mut(pack).unwrap()[page * 4096..][..4096].fill(0));
        open(&MemoryDisk::holding(image)).unwrap()
    };
    for pages in [[0, 33], [1, 32], [31, sound[pack].len() / 4096 - 1]] {
        let opened = spoil(&pages);
        assert_eq!(opened.served, writer.sample.held);
        assert!(matches!(opened.inspection.findings[..], [Finding::Page(..), Finding::Page(..)]));
    }
    let opened = spoil(&[36, 37]);
    assert!((1..=18).contains(&opened.inspection.lost.count), "{:?}", opened.inspection.lost);
    assert_eq!(opened.served.len() + opened.inspection.lost.count as usize, 100);
}

#[test]
fn a_pack_that_has_used_its_parity_is_written_again() {
    let mut writer = compressed(100);
    let pack = files_ending(&writer.disk.image(), "zpack").next().unwrap().clone();
    writer.disk.image().get_mut(&pack).unwrap()[4200] ^= 1;
    writer.store.trim_cache(0);
    let found = wait_for(&mut writer.store, &writer.disk, |store| store.find(StreamSeq(1))).unwrap();
    assert!(wait_for(&mut writer.store, &writer.disk, |store| Ok(store.read(&found, Access::Single)?.is_some())));
    writer.rest();
    let opened = open(&writer.disk).unwrap();
    assert!(opened.served == writer.sample.held && opened.inspection.findings.is_empty(), "{:?}", opened.inspection);
}

#[test]
fn erasing_takes_a_message_out_of_its_frames() {
    let mut writer = compressed(100);
    let holds = |writer: &Writer, bytes: &[u8]| {
        let names = crate::store::Disk::list(&writer.disk, &FOLDER.path()).unwrap();
        names.iter().filter_map(|name| SegmentId::from_name(name)).any(|segment| {
            let file = segment::open(&writer.disk, FileId { folder: FOLDER, segment }, Seed(SEED)).unwrap();
            memchr::memmem::find(&file.read_vec(0, file.len().unwrap()).unwrap(), bytes).is_some()
        })
    };
    // The ninth message spans two frames.
    for seq in [9, 100] {
        let secret = writer.sample.held[&StreamSeq(seq)][..50].to_vec();
        assert!(holds(&writer, &secret));
        writer.remove(seq, true);
        assert!(writer.store.erasure().unwrap().is_ok() && !holds(&writer, &secret));
    }
    let opened = open(&writer.disk).unwrap();
    assert!(opened.served == writer.sample.held && opened.inspection.findings.is_empty(), "{:?}", opened.inspection);
}

#[test]
fn compaction_writes_plain_packs_once_compression_is_off() {
    let mut writer = compressed(100);
    writer.store.set_compression(false);
    (1..=100).filter(|seq| seq % 10 != 0).for_each(|seq| writer.remove(seq, false));
    writer.rest();
    let image = writer.disk.image().clone();
    assert_eq!((files_ending(&image, "zpack").count(), served(&image)), (0, writer.sample.held));
}

#[test]
fn an_idle_stream_compresses_a_segment_whose_sealing_was_slow() {
    let mut writer = Writer::new(Vec::new());
    writer.store_message(text(&vec![b'-'; 100_000]));
    writer.store.checkpoint(writer.now, Vec::new());
    writer.rest();
    writer.store.set_compression(true);
    for _ in 0..3 {
        (0..2).for_each(|_| writer.store.advance(writer.now));
        while let Some(request) = writer.store.poll_request() {
            request.run(&writer.disk).into_iter().for_each(|done| writer.store.handle_completion(writer.now, done));
        }
    }
    writer.rest();
    assert_eq!(files_ending(&writer.disk.image(), "zpack").count(), 1);
}

#[test]
fn space_that_a_message_asked_for_and_never_took_is_given_up_once() {
    let Writer { mut store, disk, mut now, .. } = Writer::new(Vec::new());
    store.set_compression(true);
    assert!(store.admit(now, 200_000).is_err());
    let mut has_work = true;
    for _ in 0..20 {
        now += SECOND;
        if store.wants_checkpoint() {
            store.checkpoint(now, Vec::new());
        }
        store.advance(now);
        has_work = store.run_requests(&disk, now) || store.wants_checkpoint();
    }
    assert!(!has_work && store.deadline().is_none());
    assert_eq!(files_ending(&disk.image(), "log").count(), 1);
}

/// A stream of several sealed segments, with the path of its first.
fn with_sealed_segments() -> (Writer, PathBuf) {
    let mut writer = Writer::new(Vec::new());
    writer.publish_together(1..=200, |_| 4000);
    writer.store.checkpoint(writer.now, Vec::new());
    writer.rest();
    writer.store.trim_cache(0);
    (writer, FOLDER.path().join(SegmentId::log(1).name()))
}

#[test]
fn a_segment_that_cannot_be_read_does_not_hold_up_the_compression_of_later_ones() {
    let (mut writer, first) = with_sealed_segments();
    let bytes = writer.disk.image().remove(&first).unwrap();
    writer.store.set_compression(true);
    writer.rest();
    let is_log = |segment: &&crate::store::Segment| segment.id.form == crate::store::disk::Form::Log;
    let logs = |writer: &Writer| writer.store.index.segments.iter().filter(is_log).count();
    assert!(logs(&writer) == 2 && files_ending(&writer.disk.image(), "zpack").count() > 0);
    writer.disk.image().insert(first, bytes);
    writer.pass(60 * SECOND);
    writer.rest();
    assert_eq!((logs(&writer), served(&writer.disk.image())), (1, writer.sample.held));
}

#[test]
fn a_loss_that_was_found_is_in_the_log_before_any_checkpoint_has_it() {
    // Recovery reads the first segment in any case.
    let (mut writer, _) = with_sealed_segments();
    let second = writer.store.index.segments[1].clone();
    writer.disk.image().get_mut(&FOLDER.path().join(second.id.name())).unwrap().clear();
    assert!(wait_for(&mut writer.store, &writer.disk, |store| store.find(second.first_seq)).is_none());
    let (messages, checkpoint) = (writer.store.totals().messages, FOLDER.path().join("checkpoint"));
    let before = writer.disk.image()[&checkpoint].clone();
    writer.store.require();
    assert!(messages < 200 && writer.store.required() > writer.store.committed());
    writer.pass(MILLISECOND);
    assert!(writer.disk.image()[&checkpoint] == before);
    assert_eq!(recover::<Recovered>(&writer.disk, FOLDER).unwrap().store.totals().messages, messages);
}

#[test]
fn a_successor_that_was_never_written_stays_while_a_mark_names_it() {
    let mut writer = Writer::new(Vec::new());
    let active = |writer: &Writer| writer.store.index.active().id;
    while active(&writer) == SegmentId::log(1) {
        writer.publish(1, 3000);
    }
    let successor = FileId { folder: FOLDER, segment: active(&writer) }.path();
    writer.disk.image().get_mut(&successor).unwrap().fill(0);
    // The first start goes on in the earlier segment, so the second finds later marks there.
    writer.store = recover::<Recovered>(&writer.disk, FOLDER).unwrap().store;
    writer.store.log_note(|note| note.push(1));
    writer.store.require();
    writer.store.advance(writer.now);
    while let Some(request) = writer.store.poll_request() {
        if matches!(request, crate::store::Request::Append(_)) {
            request.run(&writer.disk);
        }
    }
    recover::<Recovered>(&writer.disk, FOLDER).unwrap();
    assert!(writer.disk.image().contains_key(&successor));
}
