//! What a client asks of a stream and what it receives, apart from how either is written.

use std::rc::Rc;

use super::state::{Config, ConsumerConfig, Filter, Publish, SLOTS, SUBJECTS, Serial};

pub mod code {
    pub const CONSUMER_REFUSED: u64 = 10012;
    pub const NO_MESSAGE: u64 = 10037;
    pub const NO_SEQUENCE: u64 = 10043;
    pub const NOT_CREATED: u64 = 10049;
    pub const INVALID_CONFIG: u64 = 10052;
    pub const NOT_DELETED: u64 = 10057;
    pub const NO_STREAM: u64 = 10059;
    pub const WRONG_LAST_ID: u64 = 10070;
    pub const WRONG_LAST_SEQ: u64 = 10071;
    pub const NOT_STORED: u64 = 10077;
}

#[derive(Debug, Clone)]
pub enum Op {
    Create(Config),
    Update(Config),
    Delete,
    Info,
    Publish(Rc<Publish>),
    Get {
        lookup: Lookup,
        is_direct: bool,
    },
    Remove {
        seq: u64,
        erases: bool,
    },
    Purge {
        filter: Filter,
        extent: Extent,
    },
    /// Creates a consumer, or updates the one that is there.
    PutConsumer(usize, ConsumerConfig),
    DeleteConsumer(usize),
    Consumers,
    /// Subscribes to a push consumer's subject, and then lists the consumers so that there is an answer.
    Subscribe(usize),
    /// Ends that subscription in the same way. No delivery may follow the answer.
    Unsubscribe(usize),
    /// Without a time to wait, it ends as soon as there is nothing to deliver.
    Pull {
        slot: usize,
        batch: usize,
        wait_ms: Option<u64>,
    },
    Ack {
        slot: usize,
        seq: u64,
        kind: AckKind,
        is_confirmed: bool,
    },
}

impl Op {
    /// Whether it has no answer of its own. Any answer to a later request shows that it has been carried out.
    pub fn is_silent(&self) -> bool {
        matches!(self, Self::Pull { .. } | Self::Ack { is_confirmed: false, .. })
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Lookup {
    Seq(u64),
    Last(Filter),
    Next(u64, Filter),
}

#[derive(Debug, Clone, Copy)]
pub enum Extent {
    All,
    Before(u64),
    Keep(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AckKind {
    Ack,
    Nak,
    Term,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Done,
    Stored(u64),
    Duplicate(u64),
    Purged(usize),
    Message(Message),
    Stream(StreamView),
    Consumer(ConsumerView),
    Consumers([Option<ConsumerView>; SLOTS]),
    Refused(u64),
    /// A refusal that only trouble with the disk can explain, with its code and description.
    DiskError(u64, String),
    /// The stream has stopped after a disk error.
    Stopped,
    /// How a pull ended.
    Status(u16),
}

/// Its payload has been checked against its serial.
#[derive(Debug, Clone, PartialEq)]
pub struct Message {
    pub seq: u64,
    pub serial: Serial,
    pub subject: u8,
    pub headers: String,
    pub payload_len: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Delivery {
    pub message: Message,
    pub deliveries: u64,
    pub consumer_seq: u64,
    pub num_pending: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StreamView {
    pub version: Serial,
    pub last_seq: u64,
    pub bytes: usize,
    pub per_subject: [usize; SUBJECTS as usize],
    pub seqs: Vec<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ConsumerView {
    pub version: Serial,
    pub delivered_seq: u64,
    pub deliveries: u64,
    pub num_ack_pending: usize,
    pub num_redelivered: usize,
    pub num_pending: usize,
}

#[derive(Debug)]
pub enum Received {
    /// With the sequences that it reports as lost to damage.
    Answer(Serial, Answer, Vec<u64>),
    Delivery(usize, Delivery),
}
