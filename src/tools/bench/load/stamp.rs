//! What the rig writes into a payload.
//!
//! The sequence number stands at both ends, so that a payload spliced from two messages is noticed without comparing
//! every byte. A timed payload also carries when it was due and when it was sent.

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

/// A control line, a payload of `size` bytes that awaits its stamp, and the closing CRLF.
pub fn frame(line: &[u8], size: usize) -> Vec<u8> {
    [line, &vec![FILLER; size], b"\r\n"].concat()
}
