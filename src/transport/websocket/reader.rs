//! Turns a peer's frames into the bytes that they carry, giving the same result however the frames are split.
//!
//! Messages are never assembled, since the NATS parser accepts pieces. So a frame of any length costs no memory here.

use super::deflate::{Deflate, Inflation};
use super::frame::{MASKED, Masking, apply_mask, push_frame};
use super::{BINARY, CLOSE, COMPRESSED, CONTINUATION, CONTROL_BYTES_MAX, FINAL, PING, PONG, TEXT};

const HEADER_BYTES_MAX: usize = 14;
/// About the most that one compressed byte inflates to.
const GROWTH_MAX: usize = 1 << 10;
/// One call stops inflating after about this much output, so that a small read makes neither a long turn nor a large
/// buffer. Starting a message counts as `MESSAGE_COST` bytes, and each compressed byte as `INPUT_COST`.
const INFLATED_BYTES_ENOUGH: usize = 256 << 10;
const MESSAGE_COST: usize = 1 << 10;
const INPUT_COST: usize = 4;
/// Beyond this many bytes of unsent pongs the older ones are dropped, as RFC 6455 section 5.5.3 allows.
pub const PONG_BYTES_MAX: usize = 32 << 10;

/// How much may be inflated.
#[derive(Debug, Clone, Copy)]
pub struct InflateLimits {
    pub message_bytes_max: usize,
    /// Lowers `INFLATED_BYTES_ENOUGH` for one call. The call's last piece can yield as much again.
    pub call_bytes_enough: usize,
}

/// Why no more frames will be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum End {
    /// The client sent a close frame, and this is the payload of the answer.
    Closed(Vec<u8>),
    Violation(&'static str),
    /// A compressed message is corrupt.
    Undecodable,
    /// A compressed message is larger than any that is allowed.
    TooLarge,
}

#[derive(Default)]
pub struct Reader {
    allows_compression: bool,
    allows_unmasked: bool,
    pong_masking: Masking,
    header: [u8; HEADER_BYTES_MAX],
    header_len: usize,
    frame: Option<Frame>,
    /// A message has begun, and its final frame has not.
    is_in_message: bool,
    inflation: Option<Inflation>,
    control: Vec<u8>,
    /// Frames that answer the client's pings.
    pub pongs: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Frame {
    opcode: u8,
    left: u64,
    /// The masking key, rotated so that its first byte applies to the next byte of payload.
    mask: [u8; 4],
}

impl Reader {
    pub fn new(allows_compression: bool, allows_unmasked: bool, pong_masking: Masking) -> Self {
        Self { allows_compression, allows_unmasked, pong_masking, ..Self::default() }
    }

    /// Decodes frames from the front of `input`, and appends their payload to `plain`. It leaves some input only if it
    /// has inflated enough for one call.
    pub fn read(
        &mut self,
        input: &mut &[u8],
        plain: &mut Vec<u8>,
        deflate: &mut Deflate,
        inflate_limits: InflateLimits,
    ) -> Result<(), End> {
        let enough = inflate_limits.call_bytes_enough.clamp(GROWTH_MAX, INFLATED_BYTES_ENOUGH);
        let mut cost = 0;
        while !input.is_empty() && cost < enough {
            let Some(mut frame) =
                self.frame.take().map_or_else(|| self.begin(input, deflate), |frame| Ok(Some(frame)))?
            else {
                break;
            };
            let len = frame.left.min(input.len() as u64) as usize;
            if frame.opcode >= CLOSE {
                frame.take(input, len, &mut self.control);
            } else if let Some(inflation) = &mut self.inflation {
                let start = plain.len();
                let len = len.min(enough / GROWTH_MAX);
                frame.take(input, len, &mut deflate.piece);
                let is_last = frame.left == 0 && !self.is_in_message;
                deflate.inflate(inflation, is_last, plain, inflate_limits.message_bytes_max)?;
                cost += plain.len() - start + len * INPUT_COST;
                if let Some(finished) = self.inflation.take_if(|_| is_last) {
                    deflate.end_inflation(finished);
                    cost += MESSAGE_COST;
                }
            } else {
                frame.take(input, len, plain);
            }
            match frame.opcode {
                _ if frame.left > 0 => self.frame = Some(frame),
                CLOSE => return Err(answer_close(&self.control)),
                PING => self.answer_ping(),
                PONG => self.control.clear(),
                _ => {}
            }
        }
        Ok(())
    }

    /// Consumes bytes of a header, and returns the frame once its header is complete.
    fn begin(&mut self, input: &mut &[u8], deflate: &mut Deflate) -> Result<Option<Frame>, End> {
        if !self.gather(input, 2) {
            return Ok(None);
        }
        let [first, second, ..] = self.header;
        self.check(first, second).map_err(End::Violation)?;
        let (short_len, is_masked) = (second & !MASKED, second & MASKED != 0);
        let mask_at = match short_len {
            126 => 4,
            127 => 10,
            _ => 2,
        };
        if !self.gather(input, mask_at + if is_masked { 4 } else { 0 }) {
            return Ok(None);
        }
        self.header_len = 0;
        let long_len = self.header[2..mask_at].iter().fold(0, |len, &byte| len << 8 | u64::from(byte));
        if long_len >> 63 != 0 {
            return Err(End::Violation("invalid 64-bit payload length"));
        }
        let opcode = first & 0x0f;
        if opcode < CLOSE {
            self.is_in_message = first & FINAL == 0;
        }
        if first & COMPRESSED != 0 {
            self.inflation = Some(deflate.begin_inflation());
        }
        let mask = self.header[mask_at..].first_chunk().filter(|_| is_masked).copied().unwrap_or_default();
        Ok(Some(Frame { opcode, left: if short_len < 126 { short_len.into() } else { long_len }, mask }))
    }

    fn gather(&mut self, input: &mut &[u8], len: usize) -> bool {
        let taken = input.split_off(..len.saturating_sub(self.header_len).min(input.len())).expect("it is no longer");
        self.header[self.header_len..][..taken.len()].copy_from_slice(taken);
        self.header_len += taken.len();
        self.header_len >= len
    }

    fn check(&self, first: u8, second: u8) -> Result<(), &'static str> {
        let is_compressed = first & COMPRESSED != 0;
        Err(match first & 0x0f {
            _ if first & 0x30 != 0 => "RSV2 and RSV3 must be clear",
            _ if is_compressed && !self.allows_compression => "compression was not negotiated",
            _ if second & MASKED == 0 && !self.allows_unmasked => "mask bit missing",
            CLOSE | PING | PONG if usize::from(second & !MASKED) > CONTROL_BYTES_MAX => {
                "control frame length bigger than maximum allowed of 125 bytes"
            }
            CLOSE | PING | PONG if first & FINAL == 0 => "control frame does not have final bit set",
            CLOSE | PING | PONG if is_compressed => "control frame must not be compressed",
            TEXT | BINARY if self.is_in_message => "new message started before final frame of the previous one",
            CONTINUATION if !self.is_in_message || is_compressed => "invalid continuation frame",
            CONTINUATION | TEXT | BINARY | CLOSE | PING | PONG => return Ok(()),
            _ => "unknown opcode",
        })
    }

    fn answer_ping(&mut self) {
        if self.pongs.len() >= PONG_BYTES_MAX {
            self.pongs.clear();
        }
        push_frame(FINAL | PONG, &self.control, self.pong_masking, &mut self.pongs);
        self.control.clear();
    }
}

impl Frame {
    /// Moves `len` bytes of payload from `input` to `to`, and unmasks them.
    fn take(&mut self, input: &mut &[u8], len: usize, to: &mut Vec<u8>) {
        let start = to.len();
        to.extend_from_slice(input.split_off(..len).expect("it is no longer"));
        apply_mask(&mut to[start..], self.mask);
        self.mask.rotate_left(len % 4);
        self.left -= len as u64;
    }
}

fn answer_close(payload: &[u8]) -> End {
    match payload {
        [] => End::Closed(Vec::new()),
        [_] => End::Violation("close frame payload cannot be 1 byte"),
        &[high, low, ref reason @ ..] => match u16::from_be_bytes([high, low]) {
            1000..=1003 | 1007..=1014 | 3000..=4999 if str::from_utf8(reason).is_ok() => End::Closed(payload.to_vec()),
            1000..=1003 | 1007..=1014 | 3000..=4999 => {
                End::Closed(super::close_payload(1007, "invalid utf8 body in close frame"))
            }
            _ => End::Violation("invalid close status code"),
        },
    }
}
