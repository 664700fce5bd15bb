//! One connection's TLS and WebSocket layers, and the compression of its output. The codec unwraps the bytes from the
//! socket, and wraps the bytes that the protocol sends.
//!
//! It wraps more output only when the socket has taken all that it wrapped before. So a slow client's backlog stays in
//! the connection's output, where `max_pending` counts it, and an idle codec holds no buffer.

use super::pool::BufferPool;
use super::s2::{BlockEncoder, CompressedFrames, Compressor};
use super::tls::{self, Records, Session, TlsFacts};
use super::websocket::{self, Deflate, InflateLimits, WebFacts, WebSocket};
use crate::config::{Limits, S2Level};
use crate::protocol::CloseReason;

/// A batch's buffer has room for framing: this much, plus a 128th of the batch's length.
const FRAMING_BYTES: usize = 64;
/// Room for an operation's name and line ends.
const OPERATION_BYTES: usize = 128;

/// Working memory that all of a shard's codecs share.
#[derive(Default)]
pub struct Workspace {
    pub(super) pool: BufferPool,
    deflate: Deflate,
    /// WebSocket frames on their way into or out of S2 or TLS.
    frames: Vec<u8>,
    block_encoder: BlockEncoder,
    /// S2 chunks on their way into or out of TLS.
    chunks: Vec<u8>,
}

#[derive(Default)]
pub struct Codec {
    pub(super) tls: Option<(Box<Records>, TlsFacts)>,
    pub(super) websocket: Option<Box<WebSocket>>,
    compressor: Option<Compressor>,
    /// The input of a compressed WebSocket. Any other link decompresses its own, as it parses.
    compressed_frames: Option<Box<CompressedFrames>>,
    /// The wrapped output. The socket has taken `sent_len` bytes of it.
    wire: Vec<u8>,
    sent_len: usize,
    /// The reason to send in a close frame or TLS alert, once all the output is wrapped.
    pending_close: Option<CloseReason>,
}

/// How much a codec may inflate now. The rest stays compressed in its backlog.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InflateMode {
    Paused,
    /// Inflates about one control line at a time, because what follows `CONNECT` is buffered while the login is
    /// checked.
    BeforeLogin,
    Full,
}

/// Why a codec yields no more input.
#[derive(Debug, PartialEq, Eq)]
pub struct EndOfInput {
    pub close_reason: CloseReason,
    /// What the client did wrong, for the log.
    pub fault: Option<String>,
}

impl EndOfInput {
    pub(super) fn fault(close_reason: CloseReason, fault: String) -> Self {
        Self { close_reason, fault: Some(fault) }
    }
}

impl From<tls::End> for EndOfInput {
    fn from(end: tls::End) -> Self {
        match end {
            tls::End::Closed => Self { close_reason: CloseReason::ClientClosed, fault: None },
            tls::End::Alerted(alert) => {
                Self::fault(CloseReason::ClientClosed, format!("TLS alert received: {alert:?}"))
            }
            tls::End::Fault(alert) => Self::fault(CloseReason::ProtocolViolation, format!("TLS error: {alert:?}")),
        }
    }
}

impl From<&websocket::End> for EndOfInput {
    fn from(end: &websocket::End) -> Self {
        let (close_reason, fault) = match *end {
            websocket::End::Closed(_) => return Self { close_reason: CloseReason::ClientClosed, fault: None },
            websocket::End::Violation(words) => (CloseReason::ProtocolViolation, words),
            websocket::End::Undecodable => (CloseReason::ProtocolViolation, "a compressed message is corrupt"),
            websocket::End::TooLarge => {
                (CloseReason::PayloadTooLarge, "a compressed message exceeds the maximum payload")
            }
        };
        Self::fault(close_reason, format!("websocket error: {fault}"))
    }
}

/// What output passes after WebSocket: S2, and then TLS.
struct OuterLayers<'a> {
    compression: Option<(&'a mut Compressor, &'a mut BlockEncoder, &'a mut Vec<u8>)>,
    records: Option<&'a mut Records>,
    wire: &'a mut Vec<u8>,
}

impl OuterLayers<'_> {
    #[inline]
    fn write<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        match (&mut self.compression, &mut self.records) {
            (None, None) => pieces.for_each(|piece| self.wire.extend_from_slice(piece)),
            (None, Some(records)) => records.seal(pieces, self.wire),
            (Some((compressor, encoder, _)), None) => compressor.write(pieces, self.wire, encoder),
            (Some((compressor, encoder, chunks)), Some(records)) => {
                chunks.clear();
                compressor.write(pieces, chunks, encoder);
                records.seal([&chunks[..]], self.wire);
            }
        }
    }
}

impl Codec {
    /// Takes over the session of a handshake that this server began.
    pub fn start_tls(&mut self, Session { records, facts }: Session) {
        self.tls = Some((records, facts));
    }

    /// Takes the client's side of a WebSocket. `backlog` holds the bytes that followed the server's response.
    pub fn start_dialled_websocket(&mut self, facts: WebFacts, backlog: Vec<u8>) {
        self.websocket = Some(Box::new(WebSocket::dialled(facts, backlog)));
    }

    /// Lets the next `plain_len` bytes of output go out as they are, and makes all after them an S2 stream. So is a
    /// WebSocket's input from now on.
    pub fn start_compression(&mut self, plain_len: usize, level: S2Level) {
        self.compressor = Some(Compressor::new(plain_len, level));
        self.compressed_frames = self.websocket.as_ref().map(|_| Box::default());
    }

    /// This has no effect before `start_compression`.
    pub fn set_compression_level(&mut self, level: S2Level) {
        if let Some(compressor) = &mut self.compressor {
            compressor.set_level(level);
        }
    }

    pub fn tls(&self) -> Option<&TlsFacts> {
        self.tls.as_ref().map(|(_, facts)| facts)
    }

    pub fn websocket(&self) -> Option<&WebFacts> {
        self.websocket.as_ref().map(|websocket| &websocket.facts)
    }

    /// Whether the codec has nothing left to do, so that the connection can drop it.
    pub fn is_needless(&self) -> bool {
        self.tls.is_none() && self.websocket.is_none() && self.compressor.is_none() && self.wire.is_empty()
    }

    /// Unwraps `input`, and appends the protocol's bytes to `plain`. It may append bytes and also return
    /// [`EndOfInput`], which takes effect after those bytes and the backlog.
    pub fn unwrap(
        &mut self,
        input: &[u8],
        (limits, inflate_mode): (&Limits, InflateMode),
        plain: &mut Vec<u8>,
        Workspace { pool, deflate, frames, chunks, .. }: &mut Workspace,
    ) -> Result<(), EndOfInput> {
        let Some(websocket) = &mut self.websocket else {
            match &mut self.tls {
                Some((records, _)) => records.open(input, plain, pool)?,
                None => plain.extend_from_slice(input),
            }
            return Ok(());
        };
        frames.clear();
        chunks.clear();
        let (opened, mut input) = match &mut self.tls {
            Some((records, _)) => (records.open(input, chunks, pool), &chunks[..]),
            None => (Ok(()), input),
        };
        if let Some(compressed) = &mut self.compressed_frames {
            let fault = |error| EndOfInput::fault(CloseReason::ProtocolViolation, format!("{error}"));
            compressed.read(input, inflate_mode, frames).map_err(fault)?;
            input = frames;
        }
        if inflate_mode == InflateMode::Paused && (websocket.facts.is_compressed || websocket.backlog_len() > 0) {
            websocket.hold(input);
        } else {
            let inflate_limits = InflateLimits {
                // A server puts any number of operations in one message. The limit on a call still bounds memory.
                message_bytes_max: if websocket.facts.is_leaf {
                    usize::MAX
                } else {
                    limits.max_payload + limits.max_control_line + OPERATION_BYTES
                },
                call_bytes_enough: if inflate_mode == InflateMode::BeforeLogin {
                    limits.max_control_line
                } else {
                    usize::MAX
                },
            };
            websocket.read(input, plain, deflate, inflate_limits)?;
        }
        Ok(opened?)
    }

    /// The length of the buffered input. A later `unwrap` continues with it, even if given no new input.
    pub fn backlog_len(&self) -> usize {
        self.websocket.as_ref().map_or(0, |websocket| websocket.backlog_len())
            + self.compressed_frames.as_ref().map_or(0, |compressed| compressed.backlog_len())
    }

    /// Wraps up to `len_max` of the `len` bytes in `output`, and returns how many it took.
    pub fn wrap<'a>(
        &mut self,
        output: impl Iterator<Item = &'a [u8]>,
        (len, len_max): (usize, usize),
        Workspace { pool, deflate, frames, block_encoder, chunks }: &mut Workspace,
    ) -> usize {
        if !self.wire.is_empty() || len == 0 && !self.has_unsent() {
            return 0;
        }
        let len_max = self.compressor.as_ref().map_or(len_max, |compressor| compressor.batch_len(len_max));
        let taken = len.min(self.websocket.as_ref().map_or(len_max, |websocket| websocket.batch_len(len_max)));
        let plain_len = self.compressor.as_mut().and_then(|compressor| compressor.pass_plain(taken));
        let (taken, compressor) =
            (plain_len.unwrap_or(taken), self.compressor.as_mut().filter(|_| plain_len.is_none()));
        let pending_close = self.pending_close.take_if(|_| taken == len);
        let pieces = output.scan(taken, |left, piece| {
            let piece = &piece[..piece.len().min(*left)];
            *left -= piece.len();
            (!piece.is_empty()).then_some(piece)
        });
        self.wire = pool.take(taken + taken / 128 + FRAMING_BYTES);
        let mut outer = OuterLayers {
            compression: compressor.map(|compressor| (compressor, block_encoder, chunks)),
            records: self.tls.as_mut().map(|(records, _)| &mut **records),
            wire: &mut self.wire,
        };
        match &mut self.websocket {
            Some(websocket) => {
                frames.clear();
                let is_outermost = outer.compression.is_none() && outer.records.is_none();
                let to = if is_outermost { &mut *outer.wire } else { &mut *frames };
                websocket.write(pieces, taken, to, deflate);
                pending_close.inspect(|&close_reason| websocket.write_close(close_reason, to));
                outer.write([&frames[..]].into_iter());
            }
            None => outer.write(pieces),
        }
        if let Some(((records, _), _)) = self.tls.as_mut().zip(pending_close) {
            records.seal_close_notify(&mut self.wire);
        }
        if self.wire.is_empty() {
            pool.give(&mut self.wire);
        }
        taken
    }

    /// Queues bytes of the opening for the socket, encrypted if TLS is already set up.
    pub fn send_now(&mut self, bytes: &[u8]) {
        match &mut self.tls {
            Some((records, _)) => records.seal([bytes], &mut self.wire),
            None => self.wire.extend_from_slice(bytes),
        }
    }

    /// The wrapped bytes that the socket has yet to take.
    pub fn wire(&self) -> &[u8] {
        &self.wire[self.sent_len..]
    }

    pub fn consume(&mut self, len: usize, workspace: &mut Workspace) {
        self.sent_len += len;
        if self.sent_len == self.wire.len() {
            self.sent_len = 0;
            workspace.pool.give(&mut self.wire);
        }
    }

    /// Whether the codec has something to send, even if the protocol has no output.
    pub fn has_unsent(&self) -> bool {
        !self.wire.is_empty()
            || self.pending_close.is_some()
            || self.websocket.as_ref().is_some_and(|websocket| websocket.owes_pong())
    }

    /// Arranges for a WebSocket close frame and a TLS alert to follow the remaining output.
    pub fn close(&mut self, close_reason: CloseReason) {
        self.pending_close = Some(close_reason).filter(|_| self.tls.is_some() || self.websocket.is_some());
    }

    /// Drops all unsent bytes, for a socket that has failed.
    pub fn abandon(&mut self, workspace: &mut Workspace) {
        self.pending_close = None;
        self.websocket.iter_mut().for_each(|websocket| websocket.forget_pongs());
        self.consume(self.wire().len(), workspace);
    }
}
