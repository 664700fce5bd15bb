//! An archive reads back as it was written, or not at all.

use super::frames::{self, Channel, Frame};
use super::fuzz::{assert_archives_are_read_soundly, read};
use super::*;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::response::StateInfo;
use crate::sim::disk::{Image, SimDisk};
use crate::store::Store;

type Message = (u64, Vec<u8>);

fn archive_of(messages: &[Message]) -> Vec<u8> {
    let mut store = Store::in_memory();
    for (seq, payload) in messages {
        let content = Content { subject: b"s", headers: b"NATS/1.0\r\nNats-Msg-Id: a\r\n\r\n", payload, id: 23..24 };
        store.append_at(StreamSeq(*seq), Timestamp(1), content, store.find_subject(b"s"));
    }
    let state = StateInfo { first_seq: 1, last_seq: store.totals().last_seq.0, ..StateInfo::default() };
    let mut writer = Writer::new("S".into(), state, vec![vec![99]], store.freeze(SteadyTime(1)).unwrap(), Timestamp(1));
    let (disk, mut archive) = (SimDisk::new(Image::blank(), 1), Vec::new());
    while !writer.is_done() {
        archive.extend(writer.step(&disk).unwrap());
    }
    archive
}

fn framed(entries: &[u8]) -> Vec<u8> {
    let mut archive = frames::START.to_vec();
    frames::write(&mut archive, Channel::Entries, entries);
    archive
}

#[test]
fn an_archive_reads_back_however_it_is_cut_into_chunks() {
    let payload =
        |seq: u64| format!("{seq:x}").repeat(if seq == 70 { 100_000 } else { seq as usize % 90 }).into_bytes();
    let messages: Vec<_> = (1..2000).map(|count| (count * 7, payload(count * 7))).collect();
    let archive = archive_of(&messages);
    for chunk_bytes in [7, 4096, usize::MAX] {
        assert_eq!(read(&archive, chunk_bytes).as_ref(), Ok(&messages));
    }
}

#[test]
fn no_cut_and_no_flipped_bit_changes_what_is_read() {
    let messages = [(1, b"one".repeat(9)), (5, Vec::new())];
    let archive = archive_of(&messages);
    for at in 0..archive.len() {
        assert_eq!(read(&archive[..at], 64), Err(Fault::Cut), "cut at {at}");
        for bit in 0..8 {
            let mut flipped = archive.clone();
            flipped[at] ^= 1 << bit;
            assert!(read(&flipped, 64).ok().is_none_or(|read| read == messages), "bit {bit} of byte {at}");
        }
    }
}

#[test]
fn another_format_is_named() {
    let tar = [&b"meta.inf"[..], &[0; 249], b"ustar", &[0; 250]].concat();
    assert_eq!(read(&framed(&tar), 100), Err(Fault::Tar));
    assert_eq!(read(&framed(b"NATSARC2"), 100), Err(Fault::Newer("NATSARC2".into())));
    for archive in [&b"\x1f\x8b\x08"[..], &framed(b"text"), &framed(&[7; 500])] {
        assert_eq!(read(archive, 100), Err(Fault::Foreign));
    }
}

#[test]
fn impossible_entries_under_valid_checksums_are_refused() {
    let with = |state: &str, seqs: &[u64], last: &[u8]| {
        let mut entries = MAGIC.to_vec();
        let content = Content { subject: STATE_NAME, payload: state.as_bytes(), ..Content::default() };
        Entry { content: content.clone(), ..Entry::default() }.write(&mut entries);
        seqs.iter().for_each(|&seq| {
            Entry { seq: StreamSeq(seq), time: Timestamp(1), content: content.clone() }.write(&mut entries)
        });
        read(&framed(&[&entries, last].concat()), 9).map(|messages| messages.len()).map_err(|fault| fault.to_string())
    };
    let (state, end) = (r#"{"first_seq":2,"last_seq":9}"#, &[0; 5][..]);
    assert_eq!(with(state, &[2, 9], end), Ok(2));
    for (refusal, cause) in [
        (with(state, &[1], end), "sequence 1 is out of order"),
        (with(state, &[3, 3], end), "sequence 3 is out of order"),
        (with(state, &[], &[0; 10]), "something follows its end"),
        (with(state, &[], &[1, 2, 3, 0, 0xff, 0xff, 0xff, 0x7f]), "message 3 of the archive exceeds max_payload"),
        (with(state, &[], &[0xff; 60]), "an entry cannot be read"),
        (with(r#"{"first_seq":5}"#, &[], end), "first and last sequence are impossible"),
        (with(r#"{"consumer_count":1}"#, &[], end), "a consumer is missing"),
        (with("[", &[], end), "its state"),
    ] {
        assert!(refusal.as_ref().is_err_and(|text| text.contains(cause)), "{refusal:?}");
    }
}

#[test]
fn forged_archives_are_refused_or_read_in_order() {
    let archive = archive_of(&[(1, b"one".repeat(9)), (5, Vec::new()), (300, b"three".into())]);
    let (mut rest, mut pieces) = (&archive[frames::START.len()..], Vec::new());
    while let Some(frame) = Frame::read(rest) {
        let (channel, mut bytes) = (frame.channel().unwrap().unwrap(), Vec::new());
        frame.unpack(&mut bytes).unwrap();
        pieces.extend(bytes.chunks(255).map(|piece| (channel as u8, piece.to_vec())));
        rest = &rest[frame.len..];
    }
    for seed in 0..1000 {
        let (mut rng, mut pieces) = (fastrand::Rng::with_seed(seed), pieces.clone());
        // Without corelay's frames, no checksum covers the whole.
        pieces.retain(|(kind, _)| seed % 2 == 0 || *kind == Channel::Entries as u8);
        for _ in 0..rng.u8(1..3) {
            let index = rng.usize(..pieces.len());
            let (kind, bytes) = &mut pieces[index];
            let at = rng.usize(..bytes.len());
            match rng.u8(..8) {
                0 => *kind = rng.u8(..),
                1 => bytes.truncate(at + 1),
                2 => bytes[at..].iter_mut().take(9).for_each(|byte| *byte = 0xff),
                _ => bytes[at] = rng.u8(..),
            }
        }
        let input: Vec<_> =
            pieces.iter().flat_map(|(kind, bytes)| [&[*kind, bytes.len() as u8], &bytes[..]].concat()).collect();
        println!("seed {seed}");
        assert_archives_are_read_soundly(&input);
    }
}

#[test]
fn a_frame_of_notes_holds_no_more_than_corelay_writes() {
    for (len, is_taken) in [(64 << 10, true), ((64 << 10) + 1, false)] {
        let block = vec![0; len];
        let checksum = crc32c::crc32c(&block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let body = [&b"corelay"[..], &checksum, &snap::raw::Encoder::new().compress_vec(&block).unwrap()].concat();
        let frame = [&(0xc0 | (body.len() as u32) << 8).to_le_bytes()[..], &body].concat();
        assert_eq!(Frame::read(&frame).unwrap().unpack(&mut Vec::new()).is_ok(), is_taken);
    }
}
