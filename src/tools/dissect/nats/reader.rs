//! Turns one direction's bytes into operations. From a known start, the result is the same however they are split.
//!
//! Operations are read where they lie, and only one that straddles segments is copied. A gap within a payload costs
//! that payload's end only. After any other gap, or without a known start, the reader seeks a line from which the rest
//! of the segment reads as operations of that side. A payload that imitates those up to its very end cannot be told
//! from them.

use std::mem::take;

use memchr::memchr;

use super::link::parse_line;
use crate::protocol::link::Dialect;
use crate::protocol::{ControlLine, ProtocolError, Sender, Verb};
use crate::tools::dissect::item::{Notice, Operation};
use crate::tools::dissect::pool::Pool;

/// INFO is the longest line, and a large cluster's list of addresses stays far below this.
const LINE_BYTES_MAX: usize = 1 << 20;
/// A longer message is listed with this much of its headers and payload.
const KEPT_BYTES_MAX: usize = 16 << 20;
/// What all connections may hold of unfinished operations before new ones are listed without their payloads.
pub const PAYLOADS_BUDGET_BYTES: usize = 20 << 20;
/// The same, before new ones are skipped.
const LINES_BUDGET_BYTES: usize = 28 << 20;

/// Where a reader's findings go.
pub trait Sink {
    /// `None` while it is not known which side this is.
    fn sender(&self) -> Option<Sender>;
    /// `None` unless the connection is known to be a link between servers.
    fn dialect(&self) -> Option<Dialect>;
    fn operation(&mut self, operation: &Operation<'_>);
    fn notice(&mut self, notice: Notice);
}

#[derive(Default)]
pub struct Reader {
    /// An unfinished line, or a line and what is kept of its body.
    held: Vec<u8>,
    state: State,
    /// Every byte since the connection's start has been seen.
    is_sure: bool,
    /// The message being read was found amid other bytes, and nothing but its own line speaks for it.
    is_guessing: bool,
    /// Since the last operation.
    skipped_len: u64,
}

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Seeking,
    Line,
    Body(Body),
}

#[derive(Clone, Copy)]
struct Body {
    line_len: u32,
    /// How long `held` may get.
    keep_len: u32,
    /// Still to come, with the final CRLF.
    left_len: u32,
    /// False for a message that a second look found, so that no byte is searched more than twice.
    may_look_again: bool,
    has_gap: bool,
    /// What its line was read in.
    dialect: Option<Dialect>,
}

enum Scan<'a> {
    Whole(Operation<'a>),
    NeedsLine,
    /// The line, and its length.
    NeedsBody(ControlLine<'a>, usize),
    /// The error, and the length of its line.
    Bad(ProtocolError, usize),
}

/// The common case: a plainly spelled message, with all of it at hand.
#[inline(always)]
fn scan_plain(input: &[u8]) -> Option<Operation<'_>> {
    let (line, line_len) = ControlLine::parse_plain(input)?;
    let (body, rest) = input[line_len..].split_at_checked(line.total_len as usize)?;
    rest.starts_with(b"\r\n").then_some(Operation { line, body, wire_len: line_len + body.len() + 2, has_gap: false })
}

fn scan(input: &[u8], dialect: Option<Dialect>) -> Scan<'_> {
    let Some(newline) = memchr(b'\n', input) else {
        let is_hopeless = !Verb::could_begin(input);
        return if is_hopeless { Scan::Bad(ProtocolError::UnknownOperation, input.len()) } else { Scan::NeedsLine };
    };
    let line_len = newline + 1;
    let line = match parse_line(&input[..line_len], dialect) {
        Ok(line) => line,
        Err(error) => return Scan::Bad(error, line_len),
    };
    if !line.verb.has_body() {
        return Scan::Whole(Operation { line, body: b"", wire_len: line_len, has_gap: false });
    }
    let end = line_len + line.total_len as usize;
    match input.get(end..) {
        Some([b'\r', b'\n', ..]) => {
            Scan::Whole(Operation { line, body: &input[line_len..end], wire_len: end + 2, has_gap: false })
        }
        None | Some([] | [b'\r']) => Scan::NeedsBody(line, line_len),
        Some(_) => Scan::Bad(ProtocolError::UnterminatedPayload, line_len),
    }
}

impl Reader {
    /// For a direction that is seen from its first byte. The default is for one that is not.
    pub fn at_start() -> Self {
        Self { state: State::Line, is_sure: true, ..Self::default() }
    }

    pub fn is_sure(&self) -> bool {
        self.is_sure
    }

    /// Whether it knows its place, and is within no payload.
    pub fn is_at_line(&self) -> bool {
        matches!(self.state, State::Line)
    }

    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    pub fn handle_bytes(&mut self, mut input: &[u8], pool: &mut Pool, out: &mut impl Sink) {
        while !input.is_empty() {
            input = match self.state {
                State::Line if self.held.is_empty() => self.read_in_place(input, pool, out),
                State::Seeking if self.held.is_empty() => self.seek(input, pool, out),
                State::Line | State::Seeking => self.continue_line(input, pool, out),
                State::Body(body) => self.continue_body(body, input, pool, out),
            };
        }
    }

    pub fn handle_gap(&mut self, len: u64, pool: &mut Pool, out: &mut impl Sink) {
        if let State::Body(body) = self.state {
            let body = Body { has_gap: true, ..body };
            let left_len = u64::from(body.left_len).checked_sub(len);
            if let Some(left_len @ 1..) = left_len {
                self.state = State::Body(Body { left_len: left_len as u32, keep_len: self.held.len() as u32, ..body });
                return;
            }
            self.complete(body, pool, out);
            if left_len.is_some() {
                return;
            }
        }
        self.lose_place(0, pool);
    }

    /// Passes over bytes without reading them.
    pub fn lose_place(&mut self, skipped_len: usize, pool: &mut Pool) {
        self.skipped_len += (self.held.len() + skipped_len) as u64;
        pool.give_back(take(&mut self.held));
        (self.state, self.is_sure, self.is_guessing) = (State::Seeking, false, false);
    }

    /// Reports what is left over. Anything that still comes is read as after a gap.
    pub fn finish(&mut self, pool: &mut Pool, out: &mut impl Sink) {
        if let State::Body(body) = self.state
            && self.is_guessing
        {
            self.reject_body(body, pool, out);
        }
        if !matches!(self.state, State::Seeking) && !self.held.is_empty() {
            self.held.clear();
            out.notice(Notice::Unfinished);
        }
        self.lose_place(0, pool);
        self.report_skipped(out);
    }

    fn report_skipped(&mut self, out: &mut impl Sink) {
        if self.skipped_len > 0 {
            out.notice(Notice::Skipped(take(&mut self.skipped_len)));
        }
    }

    fn read_in_place<'a>(&mut self, mut input: &'a [u8], pool: &mut Pool, out: &mut impl Sink) -> &'a [u8] {
        while !input.is_empty() {
            if out.dialect().is_none()
                && let Some(operation) = scan_plain(input)
            {
                out.operation(&operation);
                input = &input[operation.wire_len..];
                continue;
            }
            match scan(input, out.dialect()) {
                Scan::Whole(operation) => {
                    out.operation(&operation);
                    input = &input[operation.wire_len..];
                }
                Scan::NeedsLine => {
                    self.hold_line(input, pool, out);
                    break;
                }
                Scan::NeedsBody(line, line_len) => {
                    self.begin_body(&line, &input[..line_len], pool, out);
                    return &input[line_len..];
                }
                Scan::Bad(error, line_len) => {
                    let other = other_protocol(input).filter(|_| self.is_sure);
                    out.notice(other.map_or(Notice::Malformed(error), Notice::OtherProtocol));
                    self.state = State::Seeking;
                    self.skipped_len += line_len as u64;
                    return if other.is_some() { b"" } else { &input[line_len..] };
                }
            }
        }
        b""
    }

    fn hold_line(&mut self, bytes: &[u8], pool: &mut Pool, out: &mut impl Sink) -> bool {
        let len = self.held.len() + bytes.len();
        let is_too_long = len > LINE_BYTES_MAX;
        if !is_too_long && pool.reserve(&mut self.held, len, LINES_BUDGET_BYTES) {
            self.held.extend_from_slice(bytes);
            return true;
        }
        if matches!(self.state, State::Line) {
            out.notice(if is_too_long { Notice::Malformed(ProtocolError::ControlLineTooLong) } else { Notice::NoRoom });
        }
        self.lose_place(bytes.len(), pool);
        false
    }

    fn continue_line<'a>(&mut self, input: &'a [u8], pool: &mut Pool, out: &mut impl Sink) -> &'a [u8] {
        let newline = memchr(b'\n', input);
        // A line that may be the start of an operation is judged with all that follows it.
        let len = newline.filter(|_| matches!(self.state, State::Line)).map_or(input.len(), |newline| newline + 1);
        if self.hold_line(&input[..len], pool, out) && newline.is_some() {
            let joined = take(&mut self.held);
            self.handle_bytes(&joined, pool, out);
            pool.give_back(joined);
        }
        &input[len..]
    }

    fn begin_body(&mut self, line: &ControlLine<'_>, text: &[u8], pool: &mut Pool, out: &mut impl Sink) {
        let (total_len, headers_len) = (line.total_len as usize, line.headers_len as usize);
        let choices = [
            (text.len() + total_len.min(KEPT_BYTES_MAX), PAYLOADS_BUDGET_BYTES),
            (text.len() + headers_len.min(LINE_BYTES_MAX), LINES_BUDGET_BYTES),
        ];
        let Some((keep_len, _)) = choices.into_iter().find(|&(len, budget)| pool.reserve(&mut self.held, len, budget))
        else {
            out.notice(Notice::NoRoom);
            return self.lose_place(text.len(), pool);
        };
        self.held.extend_from_slice(text);
        let (line_len, keep_len) = (text.len() as u32, keep_len as u32);
        self.state = State::Body(Body {
            line_len,
            keep_len,
            left_len: line.total_len + 2,
            may_look_again: true,
            has_gap: false,
            dialect: out.dialect(),
        });
    }

    fn continue_body<'a>(&mut self, mut body: Body, input: &'a [u8], pool: &mut Pool, out: &mut impl Sink) -> &'a [u8] {
        let (content, mut rest) = input.split_at(input.len().min(body.left_len.saturating_sub(2) as usize));
        self.held.extend_from_slice(&content[..content.len().min(body.keep_len as usize - self.held.len())]);
        body.left_len -= content.len() as u32;
        while let Some((&byte, after)) = rest.split_first().filter(|_| body.left_len > 0) {
            if byte != if body.left_len == 2 { b'\r' } else { b'\n' } {
                if !self.is_guessing {
                    out.notice(Notice::Malformed(ProtocolError::UnterminatedPayload));
                }
                self.reject_body(body, pool, out);
                return rest;
            }
            (body.left_len, rest) = (body.left_len - 1, after);
        }
        self.state = State::Body(body);
        if body.left_len == 0 {
            self.complete(body, pool, out);
        }
        rest
    }

    fn complete(&mut self, body: Body, pool: &mut Pool, out: &mut impl Sink) {
        let (text, kept) = self.held.split_at(body.line_len as usize);
        let line = parse_line(text, body.dialect).expect("it was read before");
        let wire_len = text.len() + line.total_len as usize + 2;
        out.operation(&Operation { line, body: kept, wire_len, has_gap: body.has_gap });
        pool.give_back(take(&mut self.held));
        (self.state, self.is_guessing) = (State::Line, false);
    }

    /// The size was wrong, so what was taken for the body may hold operations.
    #[cold]
    fn reject_body(&mut self, body: Body, pool: &mut Pool, out: &mut impl Sink) {
        let held = take(&mut self.held);
        let (text, kept) = held.split_at(body.line_len as usize);
        let total_len = parse_line(text, body.dialect).expect("it was read before").total_len as usize;
        let passed_len = total_len - body.left_len.saturating_sub(2) as usize;
        (self.state, self.is_guessing) = (State::Seeking, false);
        self.skipped_len += text.len() as u64;
        if body.may_look_again && kept.len() == passed_len {
            for bytes in [kept, &b"\r"[..usize::from(body.left_len == 1)]] {
                self.handle_bytes(bytes, pool, out);
                if let State::Body(found) = &mut self.state {
                    found.may_look_again = false;
                }
            }
        } else {
            self.lose_place(passed_len, pool);
        }
        pool.give_back(held);
    }

    fn seek<'a>(&mut self, input: &'a [u8], pool: &mut Pool, out: &mut impl Sink) -> &'a [u8] {
        // The operations from `start` to `at` agree so far.
        let (mut start, mut at) = (0, 0);
        while at < input.len() && !(self.is_sure && at > start) {
            let is_likely = |line: &ControlLine<'_>, text: &[u8]| {
                let sender = out.sender().filter(|_| out.dialect().is_none());
                line.verb.sender().zip(sender).is_none_or(|(usual, sender)| usual == sender)
                    && (self.is_sure || looks_genuine(line, text, at == 0))
            };
            let rest = &input[at..];
            at += match scan(rest, out.dialect()) {
                Scan::Whole(it) if is_likely(&it.line, &rest[..it.wire_len]) => {
                    at += it.wire_len;
                    continue;
                }
                Scan::NeedsBody(line, line_len) if is_likely(&line, &rest[..line_len]) => {
                    self.is_guessing = at == start && (start > 0 || self.skipped_len > 0);
                    break;
                }
                Scan::NeedsLine if at > start => break,
                Scan::NeedsLine => {
                    self.skipped_len += start as u64;
                    self.hold_line(rest, pool, out);
                    return b"";
                }
                Scan::Whole(it) if it.line.verb.has_body() => it.wire_len - it.body.len() - 2,
                Scan::Whole(Operation { wire_len: line_len, .. })
                | Scan::NeedsBody(_, line_len)
                | Scan::Bad(_, line_len) => line_len,
            };
            start = at;
        }
        self.skipped_len += start as u64;
        if start < input.len() {
            self.report_skipped(out);
            self.state = State::Line;
        }
        &input[start..]
    }
}

/// Stricter than a server is, since most lines that are met while seeking are parts of payloads.
fn looks_genuine(line: &ControlLine<'_>, text: &[u8], may_be_cut: bool) -> bool {
    let is_number = |word: &[u8]| word.iter().all(u8::is_ascii_digit);
    text.ends_with(b"\r\n")
        && match line.verb {
            Verb::Info | Verb::Connect => line.text.starts_with(b"{") && line.text.ends_with(b"}"),
            Verb::Ping | Verb::Pong | Verb::Ok => line.text.is_empty(),
            Verb::Unsub => is_number(line.text),
            // Without its H, an HPUB or HMSG reads as a message whose reply is the size of its headers.
            Verb::Pub | Verb::Msg => !may_be_cut || line.reply.is_empty() || !is_number(line.reply),
            // Likewise an UNSUB with a count, without its UN.
            Verb::Sub => !may_be_cut || !is_number(line.subject),
            _ => true,
        }
}

fn other_protocol(line: &[u8]) -> Option<&'static str> {
    (line.starts_with(b"GET /") || line.starts_with(b"HTTP/1.")).then_some("HTTP or WebSocket")
}
