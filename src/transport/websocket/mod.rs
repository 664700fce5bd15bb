//! Both sides of RFC 6455. It carries a plain stream of bytes, since frame boundaries mean nothing to the NATS
//! protocol.

mod deflate;
mod frame;
pub(super) mod reader;
mod request;
pub(super) mod upgrade;

pub use self::deflate::Deflate;
pub use self::frame::Masking;
use self::frame::{OpenFrame, push_frame};
use self::reader::Reader;
pub use self::reader::{End, InflateLimits};
pub use self::request::UpgradeRequest;
pub use self::upgrade::WebFacts;
use crate::protocol::CloseReason;

const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const FINAL: u8 = 0x80;
const COMPRESSED: u8 = 0x40;

const CONTROL_BYTES_MAX: usize = 125;
/// nats-server sends browsers no larger frame.
const BROWSER_FRAME_BYTES_MAX: usize = 4096;
/// Less than this gains nothing from compression.
const COMPRESSED_BYTES_MIN: usize = 65;
/// The most that one connection compresses in a turn. That takes up to a millisecond.
const COMPRESSED_BYTES_MAX: usize = 64 << 10;

pub struct WebSocket {
    pub facts: WebFacts,
    reader: Reader,
    masking: Masking,
    /// Received frames that have not been decoded yet. The driver soon stops reading, so this holds at most a few
    /// reads.
    backlog: Vec<u8>,
    end: Option<End>,
}

impl WebSocket {
    /// `backlog` holds the bytes that followed the upgrade request.
    pub fn new(facts: WebFacts, backlog: Vec<u8>) -> Self {
        let reader = Reader::new(facts.is_compressed, facts.allows_unmasked, Masking::Off);
        Self { facts, reader, masking: Masking::Off, backlog, end: None }
    }

    /// The client's side. `backlog` holds the bytes that followed the server's response.
    pub fn dialled(facts: WebFacts, backlog: Vec<u8>) -> Self {
        let masking = if facts.allows_unmasked { Masking::Off } else { Masking::On };
        Self { reader: Reader::new(facts.is_compressed, true, masking), facts, masking, backlog, end: None }
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Keeps frames for a later `read`.
    pub fn hold(&mut self, input: &[u8]) {
        if self.end.is_none() {
            self.backlog.extend_from_slice(input);
        }
    }

    /// Decodes the backlog and `input`, and appends their payload to `plain`. Compressed input beyond one turn's share
    /// stays in the backlog.
    pub fn read(
        &mut self,
        input: &[u8],
        plain: &mut Vec<u8>,
        deflate: &mut Deflate,
        inflate_limits: InflateLimits,
    ) -> Result<(), &End> {
        if self.end.is_none() {
            let mut backlog = std::mem::take(&mut self.backlog);
            let mut rest = input;
            if !backlog.is_empty() {
                backlog.extend_from_slice(input);
                rest = &backlog;
            }
            self.end = self.reader.read(&mut rest, plain, deflate, inflate_limits).err();
            self.hold(rest);
        }
        self.end.as_ref().map_or(Ok(()), Err)
    }

    pub fn owes_pong(&self) -> bool {
        !self.reader.pongs.is_empty()
    }

    pub fn forget_pongs(&mut self) {
        self.reader.pongs = Vec::new();
    }

    /// How much of `wanted` one `write` should carry.
    pub fn batch_len(&self, wanted: usize) -> usize {
        if self.facts.is_compressed { wanted.min(COMPRESSED_BYTES_MAX) } else { wanted }
    }

    /// Appends frames to `wire`: the answers to pings, and then `pieces`, which are `len` bytes in all.
    pub fn write<'a>(
        &mut self,
        pieces: impl Iterator<Item = &'a [u8]>,
        len: usize,
        wire: &mut Vec<u8>,
        deflate: &mut Deflate,
    ) {
        wire.append(&mut std::mem::take(&mut self.reader.pongs));
        let frame_len_max = if self.facts.is_browser { BROWSER_FRAME_BYTES_MAX } else { usize::MAX };
        if self.facts.is_compressed && len >= COMPRESSED_BYTES_MIN {
            // Safari fails on a compressed message in fragments.
            let mut fragments =
                deflate.compress(pieces).chunks(if self.facts.is_safari { usize::MAX } else { frame_len_max });
            let mut first = COMPRESSED | BINARY;
            while let Some(fragment) = fragments.next() {
                push_frame(if fragments.len() == 0 { first | FINAL } else { first }, fragment, self.masking, wire);
                first = CONTINUATION;
            }
            return;
        }
        let (mut unframed, mut room) = (len, 0);
        let mut frame = None;
        for mut piece in pieces {
            while !piece.is_empty() {
                if room == 0 {
                    room = unframed.min(frame_len_max);
                    unframed -= room;
                    frame = Some(OpenFrame::begin(FINAL | BINARY, room, self.masking, wire));
                }
                let fits = piece.split_off(..room.min(piece.len())).expect("it is no longer");
                wire.extend_from_slice(fits);
                room -= fits.len();
                if let Some(full) = frame.take_if(|_| room == 0) {
                    full.finish(wire);
                }
            }
        }
    }

    /// Appends the close frame.
    pub fn write_close(&self, close_reason: CloseReason, wire: &mut Vec<u8>) {
        let payload = match &self.end {
            Some(End::Closed(answer)) if close_reason == CloseReason::ClientClosed => answer.clone(),
            Some(End::Violation(words)) if close_reason == CloseReason::ProtocolViolation => close_payload(1002, words),
            _ => close_payload(close_code(close_reason), &close_reason.to_string()),
        };
        push_frame(FINAL | CLOSE, &payload, self.masking, wire);
    }
}

fn close_code(close_reason: CloseReason) -> u16 {
    use CloseReason::*;
    match close_reason {
        ClientClosed => 1000,
        WriteError | Stale | ServerShutdown => 1001,
        ParseError | ProtocolViolation | BadProtocolLevel => 1002,
        AuthenticationTimeout
        | AuthenticationFailure
        | SlowConsumerPendingBytes
        | SlowConsumerWriteDeadline
        | TooManyAccountConnections
        | TooManyConnections
        | ControlLineTooLong
        | TooManySubscriptions => 1008,
        PayloadTooLarge => 1009,
        TlsHandshakeFailure => 1015,
        _ => 1011,
    }
}

fn close_payload(code: u16, reason: &str) -> Vec<u8> {
    code.to_be_bytes().into_iter().chain(reason.bytes()).take(CONTROL_BYTES_MAX).collect()
}
