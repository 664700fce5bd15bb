//! Reads the control line of any operation, from either side, in place and without its payload.
//!
//! A client's line is read by the broker's own parser, so what is accepted here is what the broker accepts, apart from
//! its configured limits.

use super::parse::{
    Name, is_blank, parse_name, parse_pub_line, parse_size, parse_sub, size_and_line_end, split, word_len,
};
use super::{Op, ParseLimits, ProtocolError};

/// Above the 64 MiB that NATS servers can be configured to carry.
pub const MESSAGE_BYTES_MAX: usize = 128 << 20;
const LIMITS: ParseLimits =
    ParseLimits { control_line_bytes_max: usize::MAX, payload_bytes_max: MESSAGE_BYTES_MAX, run_bytes_max: 0 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Client,
    Server,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Info,
    Connect,
    Pub,
    HPub,
    Sub,
    Unsub,
    Msg,
    HMsg,
    Ping,
    Pong,
    Ok,
    Err,
    /// This and the rest pass only between servers, which share `HMsg` with clients.
    RMsg,
    LMsg,
    RSub,
    RUnsub,
    LSub,
    LUnsub,
    AccountSub,
    AccountUnsub,
}

impl Verb {
    pub const ALL: [Self; 20] = {
        use Verb::*;
        [
            Info,
            Connect,
            Pub,
            HPub,
            Sub,
            Unsub,
            Msg,
            HMsg,
            Ping,
            Pong,
            Ok,
            Err,
            RMsg,
            LMsg,
            RSub,
            RUnsub,
            LSub,
            LUnsub,
            AccountSub,
            AccountUnsub,
        ]
    };

    #[inline]
    pub fn name(self) -> &'static str {
        [
            "INFO", "CONNECT", "PUB", "HPUB", "SUB", "UNSUB", "MSG", "HMSG", "PING", "PONG", "+OK", "-ERR", "RMSG",
            "LMSG", "RS+", "RS-", "LS+", "LS-", "A+", "A-",
        ][self as usize]
    }

    /// `None` for what both sides send.
    pub fn sender(self) -> Option<Sender> {
        match self {
            Self::Connect | Self::Pub | Self::HPub | Self::Sub | Self::Unsub => Some(Sender::Client),
            Self::Info | Self::Msg | Self::HMsg | Self::Ok | Self::Err => Some(Sender::Server),
            _ => None,
        }
    }

    pub fn is_only_between_servers(self) -> bool {
        self as usize >= Self::RMsg as usize
    }

    #[inline]
    pub fn has_body(self) -> bool {
        matches!(self, Self::Pub | Self::HPub | Self::Msg | Self::HMsg | Self::RMsg | Self::LMsg)
    }

    #[inline]
    pub fn has_headers(self) -> bool {
        matches!(self, Self::HPub | Self::HMsg)
    }

    /// Whether some operation begins with these bytes.
    pub fn could_begin(bytes: &[u8]) -> bool {
        let agrees = |name: &str| name.bytes().zip(bytes).all(|(wanted, byte)| wanted == byte.to_ascii_uppercase());
        Self::ALL.iter().any(|verb| agrees(verb.name()))
    }
}

/// What an operation does not have is empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ControlLine<'a> {
    pub verb: Verb,
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    pub sid: &'a [u8],
    /// The JSON of INFO and CONNECT, the queue group of SUB, the count of UNSUB, the unquoted message of -ERR, or
    /// whatever follows PING, PONG or +OK. Between servers, it is also the queue groups of a message or an interest.
    pub text: &'a [u8],
    pub headers_len: u32,
    /// Headers and payload together.
    pub total_len: u32,
    /// These three are given only between servers. The origin is a leaf node's cluster, and the weight a group's.
    pub account: &'a [u8],
    pub origin: &'a [u8],
    pub weight: u32,
}

impl<'a> ControlLine<'a> {
    /// The way nearly every message's line is spelled: upper case, single spaces and CRLF. Returns the line at the
    /// front of `input` and its length. `None` decides nothing.
    #[inline(always)]
    pub fn parse_plain(input: &'a [u8]) -> Option<(Self, usize)> {
        let (verb, rest) = match input {
            [b'P', b'U', b'B', b' ', rest @ ..] => (Verb::Pub, rest),
            [b'M', b'S', b'G', b' ', rest @ ..] => (Verb::Msg, rest),
            [b'H', b'P', b'U', b'B', b' ', rest @ ..] => (Verb::HPub, rest),
            [b'H', b'M', b'S', b'G', b' ', rest @ ..] => (Verb::HMsg, rest),
            _ => return None,
        };
        let (subject, rest) = word_and_space(rest)?;
        let (sid, rest) = if matches!(verb, Verb::Msg | Verb::HMsg) { word_and_space(rest)? } else { (&b""[..], rest) };
        let (reply, (headers_len, total_len, body)) = match sizes_and_line_end(rest, verb) {
            Some(sizes) => (&b""[..], sizes),
            None => {
                let (reply, rest) = word_and_space(rest)?;
                (reply, sizes_and_line_end(rest, verb)?)
            }
        };
        Some((Self { subject, reply, sid, headers_len, total_len, ..Self::bare(verb) }, input.len() - body.len()))
    }

    /// Reads a line of a client's connection, in any spelling. It includes its line feed.
    pub fn parse(line: &'a [u8]) -> Result<Self, ProtocolError> {
        let starts_with = |name: &[u8]| {
            line.get(name.len()).is_some_and(|&next| is_blank(next)) && line[..name.len()].eq_ignore_ascii_case(name)
        };
        if starts_with(b"MSG") {
            return Self::delivery(Verb::Msg, &line[4..]);
        } else if starts_with(b"HMSG") {
            return Self::delivery(Verb::HMsg, &line[5..]);
        }
        let (name, name_len) = parse_name(line)?.ok_or(ProtocolError::UnknownOperation)?;
        let arguments = line[name_len..].trim_ascii();
        let with_text = |verb, text| Self { text, ..Self::bare(verb) };
        Ok(match name {
            Name::Pub | Name::HPub => {
                let found = parse_pub_line(arguments, name == Name::HPub, &LIMITS)?;
                let (headers_len, total_len) = (found.shape.header_len, found.shape.body_len);
                let verb = if name == Name::HPub { Verb::HPub } else { Verb::Pub };
                Self { subject: found.subject, reply: found.reply, headers_len, total_len, ..Self::bare(verb) }
            }
            Name::Sub => match parse_sub(arguments)? {
                Op::Sub { filter, queue, sid } => {
                    Self { subject: filter, sid, ..with_text(Verb::Sub, queue.unwrap_or_default()) }
                }
                _ => unreachable!("a SUB is read as one"),
            },
            Name::Unsub => match split(arguments, is_blank) {
                ([sid, max], 1 | 2) => Self { sid, ..with_text(Verb::Unsub, max) },
                _ => return Err(ProtocolError::WrongArguments("UNSUB")),
            },
            Name::Ping => with_text(Verb::Ping, arguments),
            Name::Pong => with_text(Verb::Pong, arguments),
            Name::Connect => with_text(Verb::Connect, arguments),
            Name::Info => with_text(Verb::Info, arguments),
            Name::Ok => with_text(Verb::Ok, arguments),
            Name::Err => {
                let unquoted = arguments.strip_prefix(b"'").and_then(|text| text.strip_suffix(b"'"));
                with_text(Verb::Err, unquoted.unwrap_or(arguments))
            }
        })
    }

    #[inline]
    pub fn bare(verb: Verb) -> Self {
        Self {
            verb,
            subject: b"",
            reply: b"",
            sid: b"",
            text: b"",
            headers_len: 0,
            total_len: 0,
            account: b"",
            origin: b"",
            weight: 0,
        }
    }

    #[inline]
    fn delivery(verb: Verb, arguments: &'a [u8]) -> Result<Self, ProtocolError> {
        let DeliveryLine { subject, sid, reply, headers_len, total_len } =
            DeliveryLine::parse(arguments, verb.has_headers()).ok_or(ProtocolError::WrongArguments(verb.name()))?;
        let (reply, headers_len, total_len) = (reply.unwrap_or_default(), headers_len as u32, total_len as u32);
        Ok(Self { subject, reply, sid, headers_len, total_len, ..Self::bare(verb) })
    }
}

#[inline(always)]
fn word_and_space(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (word, rest) = input.split_at(word_len(input)?);
    Some((word, rest.strip_prefix(b" ")?))
}

/// The size of the headers, that of the whole message, and what follows the line.
#[inline(always)]
fn sizes_and_line_end(input: &[u8], verb: Verb) -> Option<(u32, u32, &[u8])> {
    let (headers_len, rest) = if verb.has_headers() {
        let (digits, rest) = word_and_space(input)?;
        (parse_size(digits)?, rest)
    } else {
        (0, input)
    };
    let (total_len, body) = size_and_line_end(rest)?;
    (headers_len as usize..=MESSAGE_BYTES_MAX).contains(&total_len).then_some((headers_len, total_len as u32, body))
}

/// The arguments of a MSG or HMSG line.
pub struct DeliveryLine<'a> {
    pub subject: &'a [u8],
    pub sid: &'a [u8],
    pub reply: Option<&'a [u8]>,
    pub headers_len: usize,
    pub total_len: usize,
}

impl<'a> DeliveryLine<'a> {
    #[inline]
    pub fn parse(arguments: &'a [u8], has_headers: bool) -> Option<Self> {
        let mut fields = arguments.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        let (subject, sid) = (fields.next()?, fields.next()?);
        let total_len = parse_len(fields.next_back()?)?;
        let headers_len = if has_headers { parse_len(fields.next_back()?)? } else { 0 };
        let reply = fields.next();
        let is_sound = fields.next().is_none() && headers_len <= total_len;
        is_sound.then_some(Self { subject, sid, reply, headers_len, total_len })
    }
}

#[inline]
fn parse_len(digits: &[u8]) -> Option<usize> {
    digits.iter().try_fold(0, |len: usize, &digit| {
        digit.is_ascii_digit().then(|| len * 10 + usize::from(digit - b'0')).filter(|&len| len <= MESSAGE_BYTES_MAX)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operation_is_read_in_any_case_and_with_any_blanks() {
        let arguments = ["{}", "{}", "a r 2", "a 1 2", "a q 1", "1 5", "a 1 r 2", "a 1 1 2", "", "", "", "'No'"];
        for (verb, arguments) in Verb::ALL.into_iter().zip(arguments) {
            let plain = format!("{} {arguments}\r\n", verb.name());
            let odd = format!("{}\t {}\n", verb.name().to_lowercase(), arguments.replace(' ', " \t"));
            assert_eq!(ControlLine::parse(plain.as_bytes()).unwrap().verb, verb);
            assert_eq!(ControlLine::parse(odd.as_bytes()), ControlLine::parse(plain.as_bytes()));
            assert!((0..odd.len()).all(|len| Verb::could_begin(&odd.as_bytes()[..len])));
        }
    }

    #[test]
    fn the_quick_reading_never_disagrees_with_the_general_one() {
        let words = ["a.b", "_INBOX.abcdefgh", "0", "7", "12", "999999999", "0000000001", "", "\t", "\r", "é\x01"];
        let (mut rng, mut quick_count) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut line = String::from(rng.choice(["PUB", "HPUB", "MSG", "HMSG"]).unwrap());
            (0..rng.u8(1..7)).for_each(|_| line.extend([" ", rng.choice(words).unwrap()]));
            line += "\r\n";
            if let Some((quick, len)) = ControlLine::parse_plain(format!("{line}and more").as_bytes()) {
                assert_eq!((Ok(quick), len), (ControlLine::parse(line.as_bytes()), line.len()), "{line:?}");
                quick_count += 1;
            }
        }
        assert!(quick_count > 100);
    }

    #[test]
    fn a_line_that_is_no_operation_is_refused() {
        for line in ["\n", "MSGS a 1 2\n", "MSG a 2\n", "HMSG a 1 3 2\n", "PUB a\n", "PUB a 999999999\n", "UNSUB \n"] {
            assert!(ControlLine::parse(line.as_bytes()).is_err(), "{line:?}");
        }
    }
}
