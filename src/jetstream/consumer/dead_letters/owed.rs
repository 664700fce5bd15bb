//! The dead letters that a consumer owes: those that no stream has confirmed. Its stream keeps their messages.

use std::collections::BTreeMap;

use crate::base::ids::StreamSeq;
use crate::jetstream::api::consumer::dead_letter::Cause;
use crate::store::{Put, Reader};

/// A consumer that owes this many delivers nothing new.
pub const DEAD_LETTERS_MAX: usize = 1 << 20;
/// Once the reasons of terminations take this much, a new letter goes without its reason.
const DETAIL_BYTES_MAX: usize = 16 << 20;

/// How a note says what became of a letter.
const NOT_OWED: u64 = 0;
const MAX_DELIVER: u64 = 1;
const TERMINATED: u64 = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeadLetter {
    pub deliveries: u32,
    pub cause: Cause,
}

#[derive(Default)]
pub struct DeadLetters {
    owed: BTreeMap<StreamSeq, DeadLetter>,
    detail_bytes: usize,
    changed: Vec<StreamSeq>,
}

impl DeadLetters {
    pub fn len(&self) -> usize {
        self.owed.len()
    }

    pub fn get(&self, seq: StreamSeq) -> Option<&DeadLetter> {
        self.owed.get(&seq)
    }

    pub fn seqs_from(&self, seq: StreamSeq) -> impl Iterator<Item = StreamSeq> {
        self.owed.range(seq..).map(|(&seq, _)| seq)
    }

    pub fn insert(&mut self, seq: StreamSeq, mut letter: DeadLetter) {
        self.remove(seq);
        if self.detail_bytes + letter.cause.detail().len() > DETAIL_BYTES_MAX {
            letter.cause = Cause::terminated(b"");
        }
        self.detail_bytes += letter.cause.detail().len();
        self.owed.insert(seq, letter);
        self.changed.push(seq);
    }

    /// Returns whether a letter was owed for the message.
    pub fn remove(&mut self, seq: StreamSeq) -> bool {
        let Some(letter) = self.owed.remove(&seq) else { return false };
        self.detail_bytes -= letter.cause.detail().len();
        self.changed.push(seq);
        true
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn mark_logged(&mut self) {
        self.changed = Vec::new();
    }

    /// Appends all the letters, or else the changes since `mark_logged`.
    pub fn write(&self, out: &mut Vec<u8>, is_whole: bool) {
        let seqs = if is_whole { &self.owed.keys().copied().collect() } else { &self.changed };
        out.put(seqs.len() as u64);
        let mut last = StreamSeq::NONE;
        for &seq in seqs {
            out.put_signed(seq.0.wrapping_sub(std::mem::replace(&mut last, seq).0) as i64);
            let Some(DeadLetter { deliveries, cause }) = self.get(seq) else {
                out.put(NOT_OWED);
                continue;
            };
            out.put(if *cause == Cause::MaxDeliver { MAX_DELIVER } else { TERMINATED });
            out.put((*deliveries).into());
            if let Cause::Terminated(detail) = cause {
                out.put_bytes(detail.as_bytes());
            }
        }
    }

    /// Applies what `write` wrote.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        let mut seq = StreamSeq::NONE;
        for _ in 0..note.number()? {
            seq.0 = seq.0.wrapping_add_signed(note.signed()?);
            let (deliveries, cause) = match note.number()? {
                NOT_OWED => {
                    self.remove(seq);
                    continue;
                }
                MAX_DELIVER => (note.narrow()?, Cause::MaxDeliver),
                TERMINATED => (note.narrow()?, Cause::terminated(note.bytes()?)),
                _ => return None,
            };
            self.insert(seq, DeadLetter { deliveries, cause });
        }
        Some(())
    }
}
