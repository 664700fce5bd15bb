//! Messages on their way from one shard to another, each once, with all its recipients there.

use bytes::Bytes;

use super::{BatchSeq, Envelope, Origin};
use crate::base::ids::{AccountId, ConnAddr, LinkId, SubId};
use crate::metrics::Timing;
use crate::protocol::link::Forwarding;
use crate::protocol::{Message, Run, Shape};

/// Whom a message is for on the shard that receives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recipient<'a> {
    /// A subscription in no queue group.
    Subscription(SubId),
    /// The member of a queue group that the sender has chosen.
    Member { sub: SubId, group: &'a [u8] },
    /// Another server. The origin has 65,535 bytes at most.
    Link(LinkId, Forwarding<'a>),
    /// A stream or one of its consumers.
    JetStream(SubId),
    /// The request to an imported service that the message answers.
    Response(RequestKey),
    /// The same request, if it is being timed. The payload says who answers it.
    Responder(RequestKey),
    /// The publisher itself, whose request has found its only responder gone.
    Requester,
    /// A message trace, which alone reads these bytes.
    Trace(&'a [u8]),
}

/// Finds a request to an imported service on the shard that remembers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestKey {
    pub slot: u32,
    pub secret: u32,
}

/// What a batch holds for one recipient.
pub enum BatchItem<'a> {
    Message(&'a Envelope<'a>, Recipient<'a>),
    Run(Run<'a>, SubId),
    /// With the run's account, and the leaf cluster that it has come from.
    RunToLink(Run<'a>, LinkId, AccountId, &'a [u8]),
}

struct Record {
    contents: Contents,
    subject_len: u32,
    /// Only a forwarded message has its destination stored.
    destination_len: u32,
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
        account: AccountId,
        count: u32,
        prefix_len: u32,
        frames_len: u32,
        payload_bytes: u32,
    },
}

/// A [`Recipient`] whose bytes are in the batch's buffer.
#[derive(Clone, Copy)]
enum Address {
    Subscription(SubId),
    Member { sub: SubId, group_len: u32 },
    Link { conn: ConnAddr, serial: u32, origin_len: u16, groups_len: u32, is_for_groups_only: bool },
    JetStream(SubId),
    Response(RequestKey),
    Responder(RequestKey),
    Requester,
    Trace { len: u32 },
}

// These sizes count towards a batch's weight, and so decide how many messages a ring holds.
const _: () = assert!(size_of::<Address>() == 16 && size_of::<Record>() == 56);

impl Address {
    /// Takes the recipient's bytes, if it has any, off the start of `bytes`.
    #[inline(always)]
    fn recipient<'a>(self, bytes: &mut &'a [u8]) -> Recipient<'a> {
        let mut take = |len: u32| bytes.split_off(..len as usize).expect("they were pushed");
        match self {
            Self::Subscription(sub) => Recipient::Subscription(sub),
            Self::Member { sub, group_len } => Recipient::Member { sub, group: take(group_len) },
            Self::Link { conn, serial, origin_len, groups_len, is_for_groups_only } => {
                let (origin, groups) = (take(origin_len.into()), take(groups_len));
                Recipient::Link(LinkId { conn, serial }, Forwarding { origin, groups, is_for_groups_only })
            }
            Self::JetStream(sub) => Recipient::JetStream(sub),
            Self::Response(key) => Recipient::Response(key),
            Self::Responder(key) => Recipient::Responder(key),
            Self::Requester => Recipient::Requester,
            Self::Trace { len } => Recipient::Trace(take(len)),
        }
    }
}

/// A batch becomes at most this many times its weight in output, however many recipients its messages have.
const EXPANSION_MAX: usize = 8;

/// Emptying a batch keeps its memory, so a warm one never allocates.
#[derive(Default)]
pub struct Batch {
    records: Vec<Record>,
    addresses: Vec<Address>,
    /// For a message: its subject, its tail unless that is shared, its destination if it is forwarded, and its
    /// recipients' bytes. For a run: its frames, and the same.
    bytes: Vec<u8>,
    frame_lens: Vec<u16>,
    shared_tails: Vec<Bytes>,
    runs: usize,
    /// The timings of the sampled messages, each with its message's number.
    timings: Vec<(usize, Timing)>,
    pub(super) depth: usize,
    pub(super) seq: BatchSeq,
    /// What each recipient of the last message adds to the weight.
    recipient_weight_bytes: usize,
    /// The memory that the contents take, and a part of the output that they will become. It survives `clear`,
    /// so that the sender can subtract it when the batch returns.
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
        let destination_len = envelope.forwarded_to().map_or(0, |destination| self.push_bytes(destination));
        let contents = Contents::Message { origin: envelope.origin, shape, tail_len };
        self.push_record(contents, (subject, destination_len), subject.len() + tail.len());
    }

    pub(super) fn push_run(&mut self, run: Run<'_>, account: AccountId) {
        self.runs += 1;
        self.bytes.extend_from_slice(run.frames);
        self.frame_lens.extend_from_slice(run.frame_lens);
        let [count, prefix_len, frames_len, payload_bytes] =
            [run.frame_lens.len(), run.prefix_len, run.frames.len(), run.payload_bytes].map(|len| len as u32);
        let contents = Contents::Run { account, count, prefix_len, frames_len, payload_bytes };
        self.push_record(contents, (run.subject(), 0), run.frames.len());
    }

    #[inline(always)]
    fn push_record(&mut self, contents: Contents, (subject, destination_len): (&[u8], u32), len: usize) {
        self.weight_bytes += size_of::<Record>() + len;
        self.recipient_weight_bytes = size_of::<Address>() + len / EXPANSION_MAX;
        self.records.push(Record {
            contents,
            subject_len: subject.len() as u32,
            destination_len,
            recipients_end: 0,
            bytes_end: 0,
        });
    }

    /// Returns their length.
    #[inline]
    fn push_bytes(&mut self, bytes: &[u8]) -> u32 {
        self.weight_bytes += bytes.len();
        self.bytes.extend_from_slice(bytes);
        bytes.len() as u32
    }

    /// Adds a recipient to the last message, which needs at least one.
    #[inline]
    pub(super) fn push_recipient(&mut self, recipient: Recipient<'_>) {
        self.weight_bytes += self.recipient_weight_bytes;
        let address = match recipient {
            Recipient::Subscription(sub) => Address::Subscription(sub),
            Recipient::Member { sub, group } => Address::Member { sub, group_len: self.push_bytes(group) },
            Recipient::Link(LinkId { conn, serial }, Forwarding { origin, groups, is_for_groups_only }) => {
                let (origin_len, groups_len) = (self.push_bytes(origin) as u16, self.push_bytes(groups));
                Address::Link { conn, serial, origin_len, groups_len, is_for_groups_only }
            }
            Recipient::JetStream(sub) => Address::JetStream(sub),
            Recipient::Response(key) => Address::Response(key),
            Recipient::Responder(key) => Address::Responder(key),
            Recipient::Requester => Address::Requester,
            Recipient::Trace(note) => Address::Trace { len: self.push_bytes(note) },
        };
        self.addresses.push(address);
        let record = self.records.last_mut().expect("a message comes before its recipients");
        record.recipients_end = self.addresses.len() as u32;
        record.bytes_end = self.bytes.len() as u32;
    }

    /// Gives the timing to the last message.
    pub(super) fn attach(&mut self, timing: &Timing) {
        self.timings.push((self.records.len() - 1, *timing));
    }

    #[inline]
    pub(crate) fn timings(&self) -> &[(usize, Timing)] {
        &self.timings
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
                Contents::Run { account, count, prefix_len, frames_len, payload_bytes } => {
                    let frame_lens = all_frame_lens.split_off(..count as usize).expect("the lengths were pushed");
                    let (frames, mut rest) = bytes.split_at(frames_len as usize);
                    let (prefix_len, payload_bytes) = (prefix_len as usize, payload_bytes as usize);
                    let run = Run { frames, frame_lens, prefix_len, subject_len, payload_bytes };
                    for address in addresses {
                        let item = match address.recipient(&mut rest) {
                            Recipient::Subscription(sub) => BatchItem::Run(run, sub),
                            Recipient::Link(link, forwarding) => {
                                BatchItem::RunToLink(run, link, account, forwarding.origin)
                            }
                            _ => unreachable!("a run goes to subscriptions and links only"),
                        };
                        visit(number, item);
                    }
                }
                Contents::Message { origin, shape, tail_len } => {
                    let (subject, bytes) = bytes.split_at(subject_len);
                    let (own_tail, bytes) = bytes.split_at(tail_len as usize);
                    let (destination, mut rest) = bytes.split_at(record.destination_len as usize);
                    let destination = if origin.kind.is_forwarded() { destination } else { subject };
                    let shared_tail = if own_tail.is_empty() { shared_tails.next() } else { None };
                    let message = Message { subject, tail: shared_tail.map_or(own_tail, |tail| tail), shape };
                    let envelope = Envelope { destination, shared_tail, ..Envelope::new(message, origin) };
                    addresses
                        .iter()
                        .for_each(|address| visit(number, BatchItem::Message(&envelope, address.recipient(&mut rest))));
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
        self.timings.clear();
        self.runs = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ClientId;
    use crate::rings::OriginKind;

    #[test]
    fn each_kind_of_recipient_gets_the_message_with_its_destination() {
        let (sub, key) = (SubId { slot: 1, generation: 2 }, RequestKey { slot: 3, secret: 4 });
        let link = LinkId { conn: ConnAddr::default(), serial: 5 };
        let recipients = [
            Recipient::Member { sub, group: b"workers" },
            Recipient::Subscription(sub),
            Recipient::Trace(b"note"),
            Recipient::Link(link, Forwarding { origin: b"edge", groups: b"q1 q2", is_for_groups_only: true }),
            Recipient::JetStream(sub),
            Recipient::Response(key),
            Recipient::Responder(key),
            Recipient::Requester,
        ];
        let (mut batch, mut tail, mut expected) = (Batch::default(), Vec::new(), Vec::new());
        let message = Message::compose(b"orders", b"reply", b"", b"body", &mut tail);
        for (kind, destination) in [(OriginKind::JetStream, &b"inbox"[..]), (OriginKind::Client, b"orders")] {
            let (client, conn, account) = (ClientId(1), ConnAddr::default(), AccountId::GLOBAL);
            let origin =
                Origin { kind, via: Default::default(), client, conn, account, echo: true, wants_status: false };
            batch.push_message(&Envelope { destination, ..Envelope::new(message, origin) });
            recipients.iter().for_each(|&recipient| batch.push_recipient(recipient));
            expected.extend(recipients.map(|recipient| (origin, destination, recipient)));
        }
        let mut expected = expected.into_iter();
        batch.for_each(|item| {
            let BatchItem::Message(envelope, recipient) = item else { panic!("no run was pushed") };
            assert_eq!(envelope.message, message);
            assert_eq!(Some((envelope.origin, envelope.destination, recipient)), expected.next());
        });
        assert_eq!(expected.next(), None);
    }
}
