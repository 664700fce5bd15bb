//! Reads one operation from the front of a buffer, in place, without allocating.
//!
//! The verdict on a prefix never contradicts the verdict on the whole, which is what lets input be split anywhere.

use memchr::memchr;

use super::{Message, ProtocolError, Shape};

/// How far a line may exceed `max_control_line`, which counts only arguments: room for the name and spare blanks.
const LINE_SLACK_BYTES: usize = 128;
/// The longest operation name, and the blank after it.
pub(super) const NAME_BYTES_MAX: usize = 8;
const SIZE_DIGITS_MAX: usize = 9;

/// What a client asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op<'a> {
    Pub(Message<'a>),
    /// Its message has no headers if their size was given as 0.
    HPub(Message<'a>),
    Sub {
        filter: &'a [u8],
        queue: Option<&'a [u8]>,
        sid: &'a [u8],
    },
    /// `max` is 0 where it is missing or no number: the subscription then ends at once.
    Unsub {
        sid: &'a [u8],
        max: u32,
    },
    Ping,
    Pong,
    Connect(&'a [u8]),
    Info(&'a [u8]),
    Ok,
    Err(&'a [u8]),
}

#[derive(Debug, Clone, Copy)]
pub struct ParseLimits {
    pub control_line_bytes_max: usize,
    pub payload_bytes_max: usize,
    /// The most that may be handed over as one run, and so without a chance to pause.
    pub run_bytes_max: usize,
}

impl ParseLimits {
    #[inline(always)]
    pub(super) fn allow(&self, arguments_len: usize, body_len: usize) -> bool {
        arguments_len <= self.control_line_bytes_max && body_len <= self.payload_bytes_max
    }
}

pub(super) enum Parsed<T> {
    /// An operation and the bytes that it took.
    Complete(T, usize),
    /// The control line has not ended.
    NeedsLine,
    /// The control line announced an operation of this many bytes in all.
    NeedsBytes(usize),
}

impl<T> Parsed<T> {
    pub fn map<U>(self, handle: impl FnOnce(T) -> U) -> Parsed<U> {
        match self {
            Self::Complete(op, len) => Parsed::Complete(handle(op), len),
            Self::NeedsLine => Parsed::NeedsLine,
            Self::NeedsBytes(len) => Parsed::NeedsBytes(len),
        }
    }
}

/// The way nearly every message arrives: `PUB`, single spaces, CRLF, and all of it at hand. `None` decides nothing.
#[inline(always)]
pub(super) fn parse_plain_pub<'a>(input: &'a [u8], limits: &ParseLimits) -> Option<(Message<'a>, usize)> {
    let (message, after) = parse_plain_arguments(input.strip_prefix(b"PUB ")?, 0, limits)?;
    Some((message, input.len() - after.len()))
}

/// Reads such a message from its subject on, and returns what follows it. Its line has `earlier_len` bytes of other
/// arguments before that.
#[inline(always)]
pub(super) fn parse_plain_arguments<'a>(
    arguments: &'a [u8],
    earlier_len: usize,
    limits: &ParseLimits,
) -> Option<(Message<'a>, &'a [u8])> {
    let (subject, tail) = arguments.split_at(word_len(arguments)?);
    let mut rest = tail.strip_prefix(b" ")?;
    let mut reply_len = 0;
    let (body_len, body) = match size_and_line_end(rest) {
        Some(found) => found,
        None => {
            reply_len = word_len(rest)?;
            rest = rest[reply_len..].strip_prefix(b" ")?;
            size_and_line_end(rest)?
        }
    };
    let after = body.get(body_len..)?.strip_prefix(b"\r\n")?;
    if !limits.allow(earlier_len + arguments.len() - body.len() - 2, body_len) {
        return None;
    }
    let shape = Shape { reply_len: reply_len as u32, header_len: 0, body_len: body_len as u32 };
    Some((Message { subject, tail: &tail[..tail.len() - after.len()], shape }, after))
}

/// The same for an `HPUB` that has headers.
#[inline(never)]
pub(super) fn parse_plain_hpub<'a>(input: &'a [u8], limits: &ParseLimits) -> Option<(Message<'a>, usize)> {
    let arguments = input.strip_prefix(b"HPUB ")?;
    let (subject, tail) = arguments.split_at(word_len(arguments)?);
    let sizes = |input: &'a [u8]| {
        let (header_len, rest) = leading_size(input)?;
        Some((header_len, size_and_line_end(rest.strip_prefix(b" ")?)?))
    };
    let rest = tail.strip_prefix(b" ")?;
    let mut reply_len = 0;
    let (header_len, (body_len, body)) = sizes(rest).or_else(|| {
        reply_len = word_len(rest)?;
        sizes(rest[reply_len..].strip_prefix(b" ")?)
    })?;
    let after = body.get(body_len..)?.strip_prefix(b"\r\n")?;
    if !(1..=body_len).contains(&header_len) || !limits.allow(arguments.len() - body.len() - 2, body_len) {
        return None;
    }
    let shape = Shape { reply_len: reply_len as u32, header_len: header_len as u32, body_len: body_len as u32 };
    Some((Message { subject, tail: &tail[..tail.len() - after.len()], shape }, input.len() - after.len()))
}

/// How many bytes come before the first blank or control character, looking at eight at a time. `None` if there are
/// none, or if the input ends too soon to tell.
#[inline(always)]
pub(super) fn word_len(input: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let mut len = 0;
    loop {
        let eight = u64::from_le_bytes(*input.get(len..)?.first_chunk()?);
        let low = eight.wrapping_sub(ONES * 0x21) & !eight & (ONES * 0x80);
        if low != 0 {
            return Some(len + low.trailing_zeros() as usize / 8).filter(|&len| len > 0);
        }
        len += 8;
    }
}

/// Reads `<digits>\r\n`, and returns the number and what follows.
#[inline(always)]
pub(super) fn size_and_line_end(input: &[u8]) -> Option<(usize, &[u8])> {
    let (size, rest) = leading_size(input)?;
    Some((size, rest.strip_prefix(b"\r\n")?))
}

/// Reads the digits at the start, and returns the number and what follows.
#[inline(always)]
fn leading_size(input: &[u8]) -> Option<(usize, &[u8])> {
    let (mut size, mut digits) = (0, 0);
    while let digit @ b'0'..=b'9' = *input.get(digits)? {
        if digits == SIZE_DIGITS_MAX {
            return None;
        }
        size = size * 10 + usize::from(digit - b'0');
        digits += 1;
    }
    (digits > 0).then(|| (size, &input[digits..]))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Name {
    Pub,
    HPub,
    Sub,
    Unsub,
    Ping,
    Pong,
    Connect,
    Info,
    Ok,
    Err,
}

/// Each name, and whether a blank must follow it.
const NAMES: [(&[u8], Name, bool); 10] = [
    (b"PUB", Name::Pub, true),
    (b"HPUB", Name::HPub, true),
    (b"SUB", Name::Sub, true),
    (b"UNSUB", Name::Unsub, true),
    (b"PING", Name::Ping, false),
    (b"PONG", Name::Pong, false),
    (b"CONNECT", Name::Connect, false),
    (b"INFO", Name::Info, false),
    (b"+OK", Name::Ok, false),
    (b"-ERR", Name::Err, true),
];

/// Any operation in any spelling. A message that is spelled unusually is rewritten into `scratch`.
pub(super) fn parse<'a>(
    input: &'a [u8],
    limits: &ParseLimits,
    scratch: &'a mut Vec<u8>,
) -> Result<Parsed<Op<'a>>, ProtocolError> {
    let Some((name, name_len)) = parse_name(input)? else { return Ok(Parsed::NeedsLine) };
    let Some((start, arguments, line_len)) = split_line(input, name_len, limits)? else { return Ok(Parsed::NeedsLine) };
    let op = match name {
        Name::Pub | Name::HPub => {
            let announced = parse_pub_line(arguments, name == Name::HPub, limits)?;
            return announced.with_body(input, start, line_len, scratch);
        }
        Name::Sub => parse_sub(arguments)?,
        Name::Unsub => parse_unsub(arguments)?,
        Name::Ping => Op::Ping,
        Name::Pong => Op::Pong,
        Name::Connect => Op::Connect(arguments),
        Name::Info => Op::Info(arguments),
        Name::Ok => Op::Ok,
        Name::Err => Op::Err(arguments),
    };
    Ok(Parsed::Complete(op, line_len))
}

/// Where the arguments start, the arguments, and the length of the whole line.
type Line<'a> = (usize, &'a [u8], usize);

/// Finds the control line that starts with a name of this length. Returns `None` if it has not ended.
pub(super) fn split_line<'a>(
    input: &'a [u8],
    name_len: usize,
    limits: &ParseLimits,
) -> Result<Option<Line<'a>>, ProtocolError> {
    let line_bytes_max = limits.control_line_bytes_max + LINE_SLACK_BYTES;
    let window = &input[..input.len().min(line_bytes_max + 1)];
    let newline = memchr(b'\n', window);
    let line = &window[..newline.unwrap_or(window.len())];
    let start = name_len + line[name_len..].iter().take_while(|&&byte| is_blank(byte)).count();
    let arguments = line[start..].strip_suffix(b"\r").unwrap_or(&line[start..]);
    if line.len() > line_bytes_max || arguments.len() > limits.control_line_bytes_max {
        return Err(ProtocolError::ControlLineTooLong);
    }
    Ok(newline.map(|newline| (start, arguments, newline + 1)))
}

/// Where the body of a message that takes `len` bytes in all ends. Returns `None` if it has not all come.
pub(super) fn body_end(input: &[u8], len: usize) -> Result<Option<usize>, ProtocolError> {
    match input.get(len - 2..) {
        Some([b'\r', b'\n', ..]) => Ok(Some(len - 2)),
        None | Some([] | [b'\r']) => Ok(None),
        Some(_) => Err(ProtocolError::UnterminatedPayload),
    }
}

pub(super) fn parse_name(input: &[u8]) -> Result<Option<(Name, usize)>, ProtocolError> {
    find_name(input, &NAMES)
}

/// Fails at the first byte that no name has, so that a stray HTTP or TLS client is not kept waiting.
#[inline(always)]
pub(super) fn find_name<N: Copy>(
    input: &[u8],
    names: &[(&[u8], N, bool)],
) -> Result<Option<(N, usize)>, ProtocolError> {
    for &(text, name, needs_blank) in names {
        if !text.iter().zip(input).all(|(wanted, byte)| *wanted == byte.to_ascii_uppercase()) {
            continue;
        }
        return match input.get(text.len()) {
            None => Ok(None),
            Some(&next) if needs_blank && !is_blank(next) => break,
            Some(_) => Ok(Some((name, text.len()))),
        };
    }
    Err(ProtocolError::UnknownOperation)
}

/// What the control line of a `PUB` or `HPUB` says.
pub(super) struct PubLine<'a> {
    is_hpub: bool,
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    pub shape: Shape,
    /// The length of the arguments, if they are spelled as a delivery spells them.
    plain_len: Option<usize>,
}

pub(super) fn parse_pub_line<'a>(
    arguments: &'a [u8],
    is_hpub: bool,
    limits: &ParseLimits,
) -> Result<PubLine<'a>, ProtocolError> {
    let name = if is_hpub { "HPUB" } else { "PUB" };
    let (words, count) = split::<4>(arguments, is_blank);
    let (subject, reply, header_size, size): (_, &[u8], &[u8], _) = match (is_hpub, count) {
        (false, 2) => (words[0], b"", b"0", words[1]),
        (false, 3) => (words[0], words[1], b"0", words[2]),
        (true, 3) => (words[0], b"", words[1], words[2]),
        (true, 4) => (words[0], words[1], words[2], words[3]),
        _ => return Err(ProtocolError::WrongArguments(name)),
    };
    let sizes = parse_size(header_size).zip(parse_size(size)).filter(|(header, body)| header <= body);
    let (header_len, body_len) = sizes.ok_or(ProtocolError::BadSize(name))?;
    if body_len as usize > limits.payload_bytes_max {
        return Err(ProtocolError::PayloadTooLarge(body_len));
    }
    let is_plain = words.iter().map(|word| word.len()).sum::<usize>() + count - 1 == arguments.len()
        && !arguments.contains(&b'\t')
        && is_hpub == (header_len != 0);
    let shape = Shape { reply_len: reply.len() as u32, header_len, body_len };
    Ok(PubLine { is_hpub, subject, reply, shape, plain_len: is_plain.then_some(arguments.len()) })
}

impl<'a> PubLine<'a> {
    fn with_body(
        self,
        input: &'a [u8],
        arguments_at: usize,
        body_at: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Parsed<Op<'a>>, ProtocolError> {
        let end = body_at + self.shape.body_len as usize + 2;
        let Some(body_end) = body_end(input, end)? else { return Ok(Parsed::NeedsBytes(end)) };
        let message = if self.plain_len.is_some_and(|len| arguments_at + len + 2 == body_at) {
            Message { subject: self.subject, tail: &input[arguments_at + self.subject.len()..end], shape: self.shape }
        } else {
            let (headers, payload) = input[body_at..body_end].split_at(self.shape.header_len as usize);
            Message::compose(self.subject, self.reply, headers, payload, scratch)
        };
        Ok(Parsed::Complete(if self.is_hpub { Op::HPub(message) } else { Op::Pub(message) }, end))
    }
}

pub(super) fn parse_sub(arguments: &[u8]) -> Result<Op<'_>, ProtocolError> {
    match split(arguments, is_blank_or_return) {
        ([filter, sid, _], 2) => Ok(Op::Sub { filter, queue: None, sid }),
        ([filter, queue, sid], 3) => Ok(Op::Sub { filter, queue: Some(queue), sid }),
        _ => Err(ProtocolError::WrongArguments("SUB")),
    }
}

fn parse_unsub(arguments: &[u8]) -> Result<Op<'_>, ProtocolError> {
    match split(arguments, is_blank_or_return) {
        ([sid, max], 1 | 2) => Ok(Op::Unsub { sid, max: parse_size(max).unwrap_or(0) }),
        _ => Err(ProtocolError::WrongArguments("UNSUB")),
    }
}

/// The first `N` words, and how many there are in all.
pub(super) fn split<const N: usize>(arguments: &[u8], separates: impl Fn(u8) -> bool) -> ([&[u8]; N], usize) {
    let (mut words, mut count) = ([&b""[..]; N], 0);
    for word in arguments.split(|&byte| separates(byte)).filter(|word| !word.is_empty()) {
        if let Some(place) = words.get_mut(count) {
            *place = word;
        }
        count += 1;
    }
    (words, count)
}

pub(super) fn parse_size(digits: &[u8]) -> Option<u32> {
    if !(1..=SIZE_DIGITS_MAX).contains(&digits.len()) {
        return None;
    }
    digits.iter().try_fold(0, |size, digit| digit.is_ascii_digit().then(|| size * 10 + u32::from(digit - b'0')))
}

pub(super) fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

fn is_blank_or_return(byte: u8) -> bool {
    is_blank(byte) || byte == b'\r'
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: ParseLimits = ParseLimits { control_line_bytes_max: 32, payload_bytes_max: 10, run_bytes_max: 0 };

    fn tail(input: &str) -> String {
        match parse(input.as_bytes(), &LIMITS, &mut Vec::new()) {
            Ok(Parsed::Complete(Op::Pub(message) | Op::HPub(message), len)) if len == input.len() => {
                String::from_utf8(message.tail.to_vec()).unwrap()
            }
            _ => panic!("{input:?} is not one message"),
        }
    }

    fn error(input: &str) -> Option<ProtocolError> {
        parse(input.as_bytes(), &LIMITS, &mut Vec::new()).err()
    }

    #[test]
    fn every_spelling_of_a_message_gives_the_same_tail() {
        for line in
            ["PUB a r 2\r\n", "pub  a r 2\r\n", "PUB\ta\tr 2\r\n", "PUB a r 2 \n", "PUB a r 2\n", "HPUB a r 0 2\r\n"]
        {
            assert_eq!(tail(&format!("{line}hi\r\n")), " r 2\r\nhi\r\n", "{line:?}");
        }
        assert_eq!(tail("HPUB a  1 2\nhi\r\n"), " 1 2\r\nhi\r\n");
    }

    #[test]
    fn a_reply_made_of_digits_is_not_a_size() {
        let (message, _) = parse_plain_pub(b"PUB a 12 2\r\nhi\r\n", &LIMITS).unwrap();
        assert_eq!((message.reply(), message.payload()), (&b"12"[..], &b"hi"[..]));
    }

    #[test]
    fn errors_come_as_early_as_they_can_be_known() {
        assert_eq!(error("G"), Some(ProtocolError::UnknownOperation));
        assert_eq!(error("PUBL"), Some(ProtocolError::UnknownOperation));
        assert_eq!(error("PUB a 11\r\n"), Some(ProtocolError::PayloadTooLarge(11)));
        assert_eq!(error("PUB a 1\r\nxy"), Some(ProtocolError::UnterminatedPayload));
        assert_eq!(error(&format!("SUB {}\r", "a".repeat(32))), None);
        assert_eq!(error(&format!("SUB {}", "a".repeat(33))), Some(ProtocolError::ControlLineTooLong));
        assert_eq!(error(&format!("SUB{}", " ".repeat(200))), Some(ProtocolError::ControlLineTooLong));
    }
}
