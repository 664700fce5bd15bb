//! The header blocks of messages that carry a status and no payload.

use super::headers::{write_field, write_number};

pub const FLOW_CONTROL: &[u8] = b"NATS/1.0 100 FlowControl Request\r\n\r\n";
pub const REQUIRED_API_LEVEL: &[u8] = b"NATS/1.0 412 Required Api Level\r\n\r\n";

/// Whoever would have answered has gone, or has failed.
pub const UNAVAILABLE: &[u8] = b"NATS/1.0 503\r\n\r\n";

// Answers to pulls.
pub const NO_MESSAGES: &[u8] = b"NATS/1.0 404 No Messages\r\n\r\n";
/// Earlier pulls will take every message that this `no_wait` one could have had.
pub const REQUESTS_PENDING: &[u8] = b"NATS/1.0 408 Requests Pending\r\n\r\n";
pub const EXCEEDED_MAX_WAITING: &[u8] = b"NATS/1.0 409 Exceeded MaxWaiting\r\n\r\n";
pub const CONSUMER_DELETED: &[u8] = b"NATS/1.0 409 Consumer Deleted\r\n\r\n";

// Answers to direct gets.
pub const MESSAGE_NOT_FOUND: &[u8] = b"NATS/1.0 404 Message Not Found\r\n\r\n";
pub const EMPTY_REQUEST: &[u8] = b"NATS/1.0 408 Empty Request\r\n\r\n";
pub const MALFORMED_REQUEST: &[u8] = b"NATS/1.0 408 Malformed Request\r\n\r\n";
pub const BAD_REQUEST: &[u8] = b"NATS/1.0 408 Bad Request\r\n\r\n";
pub const NO_RESULTS: &[u8] = b"NATS/1.0 404 No Results\r\n\r\n";
pub const TOO_MANY_RESULTS: &[u8] = b"NATS/1.0 413 Too Many Results\r\n\r\n";

/// Why a pull ends with some of its allowance unused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullEnd {
    Timeout,
    /// The next message is larger than what is left of `max_bytes`.
    ExceedsMaxBytes,
    /// It has its messages, and some of `max_bytes` is left.
    BatchCompleted,
    /// Its client is not the pinned one any more.
    WrongPinId,
    ServerShutdown,
}

/// Clients count what they have asked for, so the end of a pull says how much of that will not come.
pub fn write_pull_end(out: &mut Vec<u8>, end: PullEnd, pending_msgs: u64, pending_bytes: u64) {
    out.extend_from_slice(match end {
        PullEnd::Timeout => b"NATS/1.0 408 Request Timeout\r\n",
        PullEnd::ExceedsMaxBytes => b"NATS/1.0 409 Message Size Exceeds MaxBytes\r\n",
        PullEnd::BatchCompleted => b"NATS/1.0 409 Batch Completed\r\n",
        PullEnd::WrongPinId => b"NATS/1.0 423 Nats-Wrong-Pin-Id\r\n",
        PullEnd::ServerShutdown => b"NATS/1.0 409 Server Shutdown\r\n",
    });
    write_number(out, "Nats-Pending-Messages", pending_msgs);
    write_number(out, "Nats-Pending-Bytes", pending_bytes);
    out.extend_from_slice(b"\r\n");
}

/// `stalled_on` is the reply subject of a flow-control request that has not been answered.
pub fn write_heartbeat(out: &mut Vec<u8>, last_consumer_seq: u64, last_stream_seq: u64, stalled_on: Option<&[u8]>) {
    out.extend_from_slice(b"NATS/1.0 100 Idle Heartbeat\r\n");
    write_number(out, "Nats-Last-Consumer", last_consumer_seq);
    write_number(out, "Nats-Last-Stream", last_stream_seq);
    if let Some(reply) = stalled_on {
        write_field(out, "Nats-Consumer-Stalled", reply);
    }
    out.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_carry_their_numbers() {
        let mut out = Vec::new();
        write_pull_end(&mut out, PullEnd::Timeout, 1, 0);
        assert_eq!(out, b"NATS/1.0 408 Request Timeout\r\nNats-Pending-Messages: 1\r\nNats-Pending-Bytes: 0\r\n\r\n");
        out.clear();
        write_heartbeat(&mut out, 1, 2, Some(b"fc"));
        let expected = "NATS/1.0 100 Idle Heartbeat\r\nNats-Last-Consumer: 1\r\nNats-Last-Stream: 2\r\n\
                        Nats-Consumer-Stalled: fc\r\n\r\n";
        assert_eq!(out, expected.as_bytes());
    }
}
