//! What the rig writes into a payload.
//!
//! The sequence number stands at both ends, so that a payload spliced from two messages is noticed without comparing
//! every byte. A timed payload also carries when it was due and when it was sent. A requester keeps those times
//! itself, and a reply says in their place who sent it.

/// The smallest payload: a sequence number at each end.
pub const STAMP_BYTES: usize = 16;
/// The smallest timed payload.
pub const TIMED_STAMP_BYTES: usize = 32;

/// What a payload holds between its stamps.
pub const FILLER: u8 = b'.';

const DUE_AT: usize = 8;
const SENT_AT: usize = 16;

#[inline(always)]
fn put(payload: &mut [u8], at: usize, value: u64) {
    payload[at..at + 8].copy_from_slice(&value.to_le_bytes());
}

#[inline(always)]
fn get(payload: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(payload[at..at + 8].try_into().expect("eight bytes"))
}

#[inline(always)]
pub fn put_seq(payload: &mut [u8], seq: u64) {
    put(payload, 0, seq);
    put(payload, payload.len() - 8, seq);
}

/// The sequence number, if both ends agree on it.
#[inline(always)]
pub fn seq(payload: &[u8]) -> Option<u64> {
    let seq = get(payload, 0);
    (seq == get(payload, payload.len() - 8)).then_some(seq)
}

/// As [`seq`], for a payload of any length.
#[inline(always)]
pub fn read_seq(payload: &[u8]) -> Option<u64> {
    if payload.len() < STAMP_BYTES { None } else { seq(payload) }
}

#[inline(always)]
pub fn put_times(payload: &mut [u8], due_ns: u64, sent_ns: u64) {
    put(payload, DUE_AT, due_ns);
    put(payload, SENT_AT, sent_ns);
}

/// When the message was due, and when it was sent.
#[inline(always)]
pub fn times(payload: &[u8]) -> (u64, u64) {
    (get(payload, DUE_AT), get(payload, SENT_AT))
}

pub fn put_responder(payload: &mut [u8], responder: u32, reply_seq: u64) {
    put_times(payload, responder.into(), reply_seq);
}

/// The responder's number, and the reply's among those that it has sent.
pub fn responder(payload: &[u8]) -> (u32, u64) {
    let (responder, reply_seq) = times(payload);
    (responder as u32, reply_seq)
}

/// Compares every byte with that of message `seq`, but for the times of a timed one.
pub fn is_whole(payload: &[u8], seq: u64, is_timed: bool) -> bool {
    let filler_at = if is_timed { SENT_AT + 8 } else { DUE_AT };
    read_seq(payload) == Some(seq)
        && payload.get(filler_at..payload.len() - 8).is_some_and(|filler| filler.iter().all(|&byte| byte == FILLER))
}
