//! Messages on their way from one shard to another, each once, with all its recipients there.

use bytes::Bytes;

use super::BatchSeq;
use crate::base::ids::{AccountId, ClientId, ConnAddr, SubId};
use crate::metrics::Timesheet;
use crate::protocol::{Message, Run, Shape};

/// Who published a message: what another shard needs to know if the queue member or responder has gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub client: ClientId,
    pub conn: ConnAddr,
    pub account: AccountId,
    pub echo: bool,
    /// The publisher wants a no-responders status if this message reaches nobody.
    pub wants_status: bool,
}

/// A message with its origin.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub message: Message<'a>,
    /// The message's tail again, if it is large and has been shared.
    pub shared_tail: Option<&'a Bytes>,
    pub origin: Origin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recipient<'a> {
    Plain(SubId),
    /// A plain subscriber, of a message that was routed by another subject than its own.
    Routed {
        sub: SubId,
        destination: &'a [u8],
    },
    Member {
        sub: SubId,
        group: &'a [u8],
        /// For a stream's output, the subject that it was routed by; empty otherwise.
        destination: &'a [u8],
    },
    /// The publisher itself, whose request found its only responder gone.
    Requester,
}

impl<'a> Recipient<'a> {
    /// `destination` is empty for a message that was routed by its own subject.
    #[inline(always)]
    pub fn plain(sub: SubId, destination: &'a [u8]) -> Self {
        if destination.is_empty() { Self::Plain(sub) } else { Self::Routed { sub, destination } }
    }

    /// Its subscription and `destination`.
    #[inline(always)]
    pub fn parts(self) -> Option<(SubId, &'a [u8])> {
        match self {
            Self::Plain(sub) => Some((sub, b"")),
            Self::Routed { sub, destination } | Self::Member { sub, destination, .. } => Some((sub, destination)),
            Self::Requester => None,
        }
    }
}

/// What a batch holds for one recipient.
pub enum BatchItem<'a> {
    Message(&'a Envelope<'a>, Recipient<'a>),
    Run(Run<'a>, SubId),
}

struct Record {
    contents: Contents,
    subject_len: u32,
    recipients_end: u32,
    bytes_end: u32,
}

enum Contents {
    /// `tail_len` is 0 if the tail is the next one in `shared_tails`.
    Message {
        origin: Origin,
        shape: Shape,
        tail_len: u32,
    },
    Run {
        count: usize,
        payload_bytes: usize,
    },
}

#[derive(Clone, Copy)]
struct Address {
    sub: SubId,
    /// 0 for a plain subscriber, and `REQUESTER` for the publisher.
    group_len: u32,
    destination_len: u32,
}

impl Address {
    /// A member's group is at the start of `groups`, and is taken off it.
    #[inline(always)]
    fn recipient<'a>(self, groups: &mut &'a [u8]) -> Recipient<'a> {
        match self.group_len {
            0 if self.destination_len == 0 => Recipient::Plain(self.sub),
            0 => {
                let destination = groups.split_off(..self.destination_len as usize).expect("it was pushed");
                Recipient::Routed { sub: self.sub, destination }
            }
            REQUESTER => Recipient::Requester,
            len => {
                let [group, destination] =
                    [len, self.destination_len].map(|len| groups.split_off(..len as usize).expect("it was pushed"));
                Recipient::Member { sub: self.sub, group, destination }
            }
        }
    }
}

const REQUESTER: u32 = u32::MAX;
/// A batch becomes at most this many times its weight in output, however many recipients its messages have.
const EXPANSION_MAX: usize = 8;

/// Emptying a batch keeps its memory, so a warm one never allocates.
#[derive(Default)]
pub struct Batch {
    records: Vec<Record>,
    addresses: Vec<Address>,
    /// For a message: its subject, its tail unless that is shared, and its queue groups' names. For a run: its frames.
    bytes: Vec<u8>,
    frame_lens: Vec<u16>,
    shared_tails: Vec<Bytes>,
    runs: usize,
    /// Of the sampled messages, each with its message's number.
    timesheets: Vec<(usize, Timesheet)>,
    pub(super) depth: usize,
    pub(super) seq: BatchSeq,
    /// What each recipient of the last message adds to the weight.
    recipient_weight_bytes: usize,
    /// The memory that the contents take, and a part of the output that they will become. It survives `clear`, for the sender's books.
    pub(super) weight_bytes: usize,
}

impl Batch {
    #[inline]
    pub(super) fn push_message(&mut self, envelope: &Envelope<'_>) {
        let Message { subject, tail, shape } = envelope.message;
        self.bytes.extend_from_slice(subject);
        let tail_len = if let Some(shared) = envelope.shared_tail {
            self.shared_tails.push(shared.clone());
            0
        } else {
            self.bytes.extend_from_slice(tail);
            tail.len() as u32
        };
        self.push_record(
            Contents::Message { origin: envelope.origin, shape, tail_len },
            subject,
            subject.len() + tail.len(),
        );
    }

    pub(super) fn push_run(&mut self, run: Run<'_>) {
        self.runs += 1;
        self.bytes.extend_from_slice(run.frames);
        self.frame_lens.extend_from_slice(run.frame_lens);
        let contents = Contents::Run { count: run.frame_lens.len(), payload_bytes: run.payload_bytes };
        self.push_record(contents, run.subject(), run.frames.len());
    }

    #[inline(always)]
    fn push_record(&mut self, contents: Contents, subject: &[u8], len: usize) {
        self.weight_bytes += size_of::<Record>() + len;
        self.recipient_weight_bytes = size_of::<Address>() + len / EXPANSION_MAX;
        self.records.push(Record { contents, subject_len: subject.len() as u32, recipients_end: 0, bytes_end: 0 });
    }

    /// Adds a recipient to the last message, which needs at least one.
    #[inline]
    pub(super) fn push_recipient(&mut self, recipient: Recipient<'_>) {
        self.weight_bytes += self.recipient_weight_bytes;
        self.addresses.push(match recipient {
            Recipient::Plain(sub) => Address { sub, group_len: 0, destination_len: 0 },
            Recipient::Routed { sub, destination } => {
                self.weight_bytes += destination.len();
                self.bytes.extend_from_slice(destination);
                Address { sub, group_len: 0, destination_len: destination.len() as u32 }
            }
            Recipient::Member { sub, group, destination } => {
                self.weight_bytes += group.len() + destination.len();
                self.bytes.extend_from_slice(group);
                self.bytes.extend_from_slice(destination);
                Address { sub, group_len: group.len() as u32, destination_len: destination.len() as u32 }
            }
            Recipient::Requester => {
                Address { sub: SubId { slot: 0, generation: 0 }, group_len: REQUESTER, destination_len: 0 }
            }
        });
        let record = self.records.last_mut().expect("a letter comes before its recipients");
        (record.recipients_end, record.bytes_end) = (self.addresses.len() as u32, self.bytes.len() as u32);
    }

    /// Gives the timesheet to the last message.
    pub(super) fn attach(&mut self, sheet: &Timesheet) {
        self.timesheets.push((self.records.len() - 1, *sheet));
    }

    #[inline]
    pub(crate) fn timesheets(&self) -> &[(usize, Timesheet)] {
        &self.timesheets
    }

    pub fn messages(&self) -> usize {
        self.records.len() - self.runs + self.frame_lens.len()
    }

    /// The batches to the same shard that had not come back when this one was begun, and itself.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Visits every recipient of every message, in the order they were added.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(BatchItem<'_>)) {
        self.for_each_numbered(|_, item| visit(item));
    }

    /// The same, with the number of each one's message or run.
    #[inline]
    pub fn for_each_numbered(&self, mut visit: impl FnMut(usize, BatchItem<'_>)) {
        let (mut shared_tails, mut all_frame_lens) = (self.shared_tails.iter(), &self.frame_lens[..]);
        let (mut bytes_start, mut recipients_start) = (0, 0);
        for (number, record) in self.records.iter().enumerate() {
            let bytes = &self.bytes[bytes_start..record.bytes_end as usize];
            let addresses = &self.addresses[recipients_start..record.recipients_end as usize];
            (bytes_start, recipients_start) = (record.bytes_end as usize, record.recipients_end as usize);
            let subject_len = record.subject_len as usize;
            match record.contents {
                Contents::Run { count, payload_bytes } => {
                    let frame_lens = all_frame_lens.split_off(..count).expect("the lengths were pushed");
                    let run = Run { frames: bytes, frame_lens, subject_len, payload_bytes };
                    addresses.iter().for_each(|address| visit(number, BatchItem::Run(run, address.sub)));
                }
                Contents::Message { origin, shape, tail_len } => {
                    let (subject, bytes) = bytes.split_at(subject_len);
                    let (own_tail, mut groups) = bytes.split_at(tail_len as usize);
                    let shared_tail = if own_tail.is_empty() { shared_tails.next() } else { None };
                    let message = Message { subject, tail: shared_tail.map_or(own_tail, |tail| tail), shape };
                    let envelope = Envelope { message, shared_tail, origin };
                    addresses.iter().for_each(|address| {
                        visit(number, BatchItem::Message(&envelope, address.recipient(&mut groups)))
                    });
                }
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.records.clear();
        self.addresses.clear();
        self.bytes.clear();
        self.frame_lens.clear();
        self.shared_tails.clear();
        self.timesheets.clear();
        self.runs = 0;
    }
}
