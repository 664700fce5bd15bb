//! The consumers in a snapshot of nats-server before 2.15, which is a tar file of the stream's directory in an S2 stream.
//!
//! It holds one frame and one consumer's file at most, however many messages it skips.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::Deserialize;

use super::consumers::{Pair, Pending, State};
use super::frames::{Channel, Frame};
use super::states::read_some;
use super::{Fault, RECORD_BYTES_MAX, damaged};
use crate::base::time::{SECOND, Timestamp};
use crate::jetstream::consumer::Progress;
use crate::store::{self};

/// A consumer's files are in a folder of its name under this one.
const CONSUMERS_FOLDER: &str = "obs/";
const CONFIG_FILE: &str = "meta.inf";
/// It follows the config.
const STATE_FILE: &str = "o.dat";
/// A magic number, and the only version that snapshots are written in.
const STATE_HEADER: &[u8] = &[22, 2];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    max_deliver: i64,
}

/// The bytes that an S2 stream holds.
struct Unpacked<R> {
    snapshot: R,
    input: Vec<u8>,
    block: io::Cursor<Vec<u8>>,
}

impl<R: Read> Unpacked<R> {
    /// Returns false at the end.
    fn unpack_frame(&mut self) -> Result<bool, Fault> {
        while Frame::read(&self.input).is_none() {
            if read_some(&mut self.snapshot, &mut self.input)? == 0 {
                return if self.input.is_empty() { Ok(false) } else { Err(Fault::Cut) };
            }
        }
        let frame = Frame::read(&self.input).expect("it is whole");
        let mut block = Vec::new();
        if frame.channel()? == Some(Channel::Entries) {
            frame.unpack(&mut block)?;
        }
        self.input.drain(..frame.len);
        self.block = io::Cursor::new(block);
        Ok(true)
    }
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.block.read(buffer)?;
            if len > 0 || buffer.is_empty() || !self.unpack_frame().map_err(io::Error::other)? {
                return Ok(len);
            }
        }
    }
}

/// Each consumer's progress, by its name.
pub fn read_progress(snapshot: impl Read, now: Timestamp) -> Result<BTreeMap<String, Progress>, Fault> {
    let as_fault = |error: io::Error| error.downcast::<Fault>().unwrap_or_else(damaged);
    let mut archive = tar::Archive::new(Unpacked { snapshot, input: Vec::new(), block: io::Cursor::default() });
    let mut by_name = BTreeMap::new();
    let mut config = Config::default();
    for entry in archive.entries().map_err(as_fault)? {
        let entry = entry.map_err(as_fault)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let Some((name, file)) = path.strip_prefix(CONSUMERS_FOLDER).and_then(|rest| rest.split_once('/')) else {
            continue;
        };
        let mut bytes = Vec::new();
        entry.take(RECORD_BYTES_MAX).read_to_end(&mut bytes).map_err(as_fault)?;
        let unreadable = || damaged(format_args!("consumer {name:?} cannot be read"));
        if file == CONFIG_FILE {
            config = serde_json::from_slice(&bytes).map_err(|_| unreadable())?;
        } else if file == STATE_FILE {
            let state = read_state(&bytes).ok_or_else(unreadable)?;
            by_name.insert(name.into(), state.into_progress(config.max_deliver, now));
        }
    }
    Ok(by_name)
}

/// Sequences are counted from the ack floor, and wrap around below it. Times are whole seconds before a common one.
fn read_state(bytes: &[u8]) -> Option<State> {
    let mut from = store::Reader(bytes.strip_prefix(STATE_HEADER)?);
    let mut pair = || Some(Pair { consumer_seq: from.number()?, stream_seq: from.number()? });
    let ack_floor = pair()?;
    let mut state = State { ack_floor, delivered: pair()?, ..State::default() };
    let pending_count = from.number()?;
    let base_seconds = if pending_count > 0 { from.signed()? } else { 0 };
    for _ in 0..pending_count {
        let seq = ack_floor.stream_seq.wrapping_add(from.number()?);
        let sequence = ack_floor.consumer_seq.wrapping_add(from.number()?);
        let timestamp = base_seconds.saturating_sub(from.signed()?).saturating_mul(SECOND.0);
        state.pending.insert(seq, Pending { sequence, timestamp });
    }
    for _ in 0..from.number()? {
        let seq = ack_floor.stream_seq.wrapping_add(from.number()?);
        state.redelivered.insert(seq, from.number()?);
    }
    Some(state)
}

#[cfg(test)]
mod tests {
    use super::super::frames;
    use super::super::states::{ConsumerStates, Format};
    use super::*;
    use crate::base::ids::StreamSeq;
    use crate::store::Put;

    /// Its floor is 5. Message 7 is pending after two deliveries, and message 3 is out of deliveries.
    fn snapshot() -> Vec<u8> {
        let mut state = STATE_HEADER.to_vec();
        [6, 5, 10, 8, 1].into_iter().for_each(|number| state.put(number));
        state.put_signed(100);
        [2, 2].into_iter().for_each(|number| state.put(number));
        state.put_signed(30);
        [2, 2, 1, u64::MAX - 1, 3].into_iter().for_each(|number| state.put(number));
        let messages: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(200_000).collect();
        let mut tar = tar::Builder::new(Vec::new());
        let files =
            [("msgs/1.blk", &messages[..]), ("obs/C/meta.inf", br#"{"max_deliver":3}"#), ("obs/C/o.dat", &state)];
        for (path, bytes) in files {
            let mut header = tar::Header::new_ustar();
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, path, bytes).unwrap();
        }
        let mut packed = frames::START.to_vec();
        frames::write(&mut packed, Channel::Entries, &tar.into_inner().unwrap());
        packed
    }

    #[test]
    fn pending_and_exhausted_messages_are_found_behind_the_message_blocks() {
        let states = ConsumerStates::read("S", &snapshot()[..], Timestamp::ZERO + 1000 * SECOND).unwrap();
        let progress = &states.by_name["C"];
        assert_eq!((states.format, progress.floor.seq.0, progress.delivered.seq.0), (Format::StoreFiles, 5, 8));
        let pending = progress.pending().iter_from(StreamSeq::NONE);
        let pending: Vec<_> = pending.map(|it| (it.seq.0, it.consumer_seq.0, it.deliveries, it.since)).collect();
        assert_eq!(pending, [(7, 8, 2, Timestamp::ZERO + 70 * SECOND)]);
        assert!(progress.exhausted().eq([StreamSeq(3)]));
    }

    #[test]
    fn a_snapshot_that_ends_within_a_frame_is_cut() {
        assert_eq!(ConsumerStates::read("S", &snapshot()[..150_000], Timestamp::ZERO).err(), Some(Fault::Cut));
    }
}
