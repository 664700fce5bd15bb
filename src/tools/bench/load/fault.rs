//! Why a run fails.

use crate::tools::client::ClientError;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("message {expected} was lost or reordered: message {got} arrived in its place")]
    Gap { expected: u64, got: u64 },
    #[error("message {got} was duplicated: it arrived again when message {expected} was next")]
    Duplicate { expected: u64, got: u64 },
    #[error("message {seq} was reordered or duplicated: it arrived after message {by}")]
    Overtaken { seq: u64, by: u64 },
    #[error("message {expected} was lost, or the server has stalled: it did not arrive before the timeout")]
    Missing { expected: u64 },
    #[error("message {expected} arrived with the wrong {part}")]
    Damaged { expected: u64, part: &'static str },
    #[error("a message on `{0}` arrived that this run did not send there; is another client using the prefix?")]
    Stray(String),
    #[error("the server has stalled: it did not read or answer before the timeout")]
    Stalled,
    #[error("publish {expected} was not acknowledged as it should be: {problem}")]
    Ack { expected: u64, problem: String },
    #[error("publish {expected} was not acknowledged before the timeout")]
    Unacknowledged { expected: u64 },
    #[error(
        "{expected} publishes were acknowledged, of which {kept} should be left, but the stream holds {messages} \
         messages, up to sequence {last_seq}"
    )]
    Count { expected: u64, kept: u64, messages: u64, last_seq: u64 },
    #[error("{count} publishes were acknowledged, and not each with a sequence of its own from 1 to {count}")]
    Sequences { count: u64 },
    #[error("the id of message {seq} was sent again, and was not reported as its duplicate")]
    IdForgotten { seq: u64 },
    #[error("{expected} messages were received, but the consumer counts {got} deliveries")]
    Deliveries { expected: u64, got: u64 },
    #[error("{expected} messages were acknowledged, but the consumer's ack floor stays at {got}")]
    AckFloor { expected: u64, got: u64 },
    #[error("the get of `{key}` failed: {problem}")]
    Get { key: String, problem: String },
    #[error("cannot {action}: {source}")]
    Api { action: &'static str, source: ClientError },
    #[error("the server broke off: {0}")]
    Connection(#[from] ClientError),
}

impl Fault {
    /// `is_right` says whether this part of message `expected` arrived as it was sent.
    #[inline(always)]
    pub fn check_part(is_right: bool, expected: u64, part: &'static str) -> Result<(), Self> {
        if is_right { Ok(()) } else { Err(Self::Damaged { expected, part }) }
    }

    /// Checks that the message which arrived is the one that was next.
    pub fn check_order(expected: u64, got: Option<u64>) -> Result<(), Self> {
        match got {
            None => Err(Self::Damaged { expected, part: "payload" }),
            Some(got) if got > expected => Err(Self::Gap { expected, got }),
            Some(got) if got < expected => Err(Self::Duplicate { expected, got }),
            Some(_) => Ok(()),
        }
    }
}
