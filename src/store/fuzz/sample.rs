//! Two small streams, written by the store itself. The first has a packed segment, a checkpoint, and a log of two segments
//! with a group and every kind of record but a purge. The second is the same with compression.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::disk::{Image, MemoryDisk};
use super::{FOLDER, wait_for};
use crate::base::ids::StreamSeq;
use crate::base::time::{MILLISECOND, Nanos, SECOND, SteadyTime};
use crate::store::{Content, Store};

pub const SEED: u64 = 0x5eed;

/// Each message's subject, headers and payload, concatenated.
pub type Messages = BTreeMap<StreamSeq, Vec<u8>>;

#[derive(Default)]
pub struct Sample {
    pub image: Image,
    pub published: Messages,
    pub held: Messages,
    pub notes: Vec<Vec<u8>>,
}

pub static SAMPLES: LazyLock<[Sample; 2]> = LazyLock::new(|| [false, true].map(sample));

fn sample(compresses: bool) -> Sample {
    let mut writer = Writer::new(vec![b"first".into()]);
    writer.store.set_compression(compresses);
    writer.publish_together(1..=40, |_| 1500);
    writer.is_pausing = false;
    (1..=40).filter(|seq| seq % 5 != 0).for_each(|seq| writer.remove(seq, false));
    writer.is_pausing = true;
    writer.pass(SECOND / 2);
    writer.pass(5 * SECOND);
    writer.publish_together(41..=70, |number| if number % 2 == 0 { 3000 } else { 10 });
    [(10, false), (15, true), (43, false), (45, true), (69, false)]
        .into_iter()
        .for_each(|it| writer.remove(it.0, it.1));
    writer.store.skip(writer.now.time_of_day(Nanos::ZERO), b"skipped");
    writer.store.begin_group();
    writer.store.note(|note| note.extend_from_slice(b"second"));
    writer.sample.notes.push(b"second".into());
    writer.publish(72, 10);
    writer.store.end_group();
    while !writer.store.sync_all(writer.now) {
        writer.pass(MILLISECOND);
    }
    Sample { image: writer.disk.image().clone(), ..writer.sample }
}

pub struct Writer {
    pub disk: MemoryDisk,
    pub store: Store,
    pub now: SteadyTime,
    pub sample: Sample,
    /// Each change is committed by itself, and so takes a page or more.
    pub is_pausing: bool,
}

impl Writer {
    /// An empty stream with these notes.
    pub fn new(notes: Vec<Vec<u8>>) -> Self {
        let (store, sample) = (Store::create(FOLDER, SEED, notes.clone()), Sample { notes, ..Sample::default() });
        let mut writer = Self { disk: MemoryDisk::default(), store, now: SteadyTime::ZERO, sample, is_pausing: true };
        writer.pass(1000 * SECOND);
        writer
    }

    /// Advances the clock, and does all the work that is then due.
    pub fn pass(&mut self, time: Nanos) {
        self.now += time;
        loop {
            self.store.reset_budget();
            self.store.advance(self.now);
            if self.store.wants_checkpoint() {
                self.store.checkpoint(self.now, self.sample.notes.clone());
            } else if let Some(request) = self.store.poll_request() {
                request.run(&self.disk).into_iter().for_each(|done| self.store.handle_completion(self.now, done));
            } else {
                return;
            }
        }
    }

    pub fn publish(&mut self, number: u8, payload_len: usize) {
        let (subject, headers) = (format!("s.{}", number % 7).into_bytes(), format!("Id: {number:03}").into_bytes());
        let payload = vec![number; payload_len];
        self.store_message(Content { subject: &subject, headers: &headers, payload: &payload, id: 4..7 });
    }

    /// Publishes in as few commits as the segments allow.
    pub fn publish_together(&mut self, numbers: RangeInclusive<u8>, payload_len: impl Fn(u8) -> usize) {
        self.is_pausing = false;
        numbers.for_each(|number| self.publish(number, payload_len(number)));
        self.is_pausing = true;
        self.pause(MILLISECOND);
    }

    fn pause(&mut self, time: Nanos) {
        if self.is_pausing { self.pass(time) } else { self.now += time }
    }

    /// Advances the clock far enough for the stream to finish its maintenance.
    #[cfg(test)]
    pub fn rest(&mut self) {
        (0..3).for_each(|_| self.pass(SECOND));
    }

    pub fn store_message(&mut self, content: Content<'_>) {
        let Content { subject, headers, payload, .. } = content;
        while self.store.admit(self.now, content.len()) != Ok(Ok(())) {
            self.pass(MILLISECOND);
        }
        let (seq, _) = self.store.append(self.now.time_of_day(Nanos::ZERO), content, self.store.find_subject(subject));
        let whole = [subject, headers, payload].concat();
        self.sample.published.insert(seq, whole.clone());
        self.sample.held.insert(seq, whole);
        self.pause(200 * MILLISECOND);
    }

    pub fn remove(&mut self, seq: u64, is_erased: bool) {
        let seq = StreamSeq(seq);
        while is_erased && self.store.prepare_erasure(seq).is_err() {
            self.pass(MILLISECOND);
        }
        let found = wait_for(&mut self.store, &self.disk, |store| store.find(seq)).expect("it was published");
        if is_erased {
            self.store.erase(self.now, &found, format!("{:03}", seq.0).as_bytes());
        } else {
            self.store.remove(&found);
            self.store.require();
        }
        self.sample.held.remove(&seq);
        self.pause(MILLISECOND);
    }
}
