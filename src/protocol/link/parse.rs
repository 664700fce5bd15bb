//! Reads one operation of a link from the front of a buffer, in place, without allocating.
//!
//! The verdict on a prefix never contradicts the verdict on the whole, which is what lets input be split anywhere.

use super::{Dialect, Forwarding, Interest, LinkMessage, LinkOp};
use crate::protocol::parse::{
    Parsed, body_end, find_name, is_blank, parse_plain_arguments, parse_size, split, split_line, word_len,
};
use crate::protocol::{Message, ParseLimits, ProtocolError, Shape};

#[derive(Clone, Copy, PartialEq)]
enum Name {
    RMsg,
    LMsg,
    HMsg,
    RSub,
    RUnsub,
    LSub,
    LUnsub,
    AccountInterest,
    Ping,
    Pong,
    Connect,
    Info,
    Ok,
    Err,
}

/// Each name, and whether a blank must follow it.
const NAMES: [(&[u8], Name, bool); 15] = [
    (b"RMSG", Name::RMsg, true),
    (b"LMSG", Name::LMsg, true),
    (b"HMSG", Name::HMsg, true),
    (b"RS+", Name::RSub, true),
    (b"RS-", Name::RUnsub, true),
    (b"LS+", Name::LSub, true),
    (b"LS-", Name::LUnsub, true),
    (b"A+", Name::AccountInterest, true),
    (b"A-", Name::AccountInterest, true),
    (b"PING", Name::Ping, false),
    (b"PONG", Name::Pong, false),
    (b"CONNECT", Name::Connect, false),
    (b"INFO", Name::Info, false),
    (b"+OK", Name::Ok, false),
    (b"-ERR", Name::Err, true),
];

/// The way nearly every message arrives: no headers, groups or origin, and all of it at hand. Returns the account, the
/// message and the operation's length. `None` decides nothing.
#[inline(always)]
pub fn parse_plain<'a>(
    input: &'a [u8],
    dialect: Dialect,
    limits: &ParseLimits,
) -> Option<(&'a [u8], Message<'a>, usize)> {
    let arguments = input.strip_prefix(dialect.message_name())?;
    let (account, rest) = if dialect.names_account() {
        let (account, rest) = arguments.split_at(word_len(arguments)?);
        (account, rest.strip_prefix(b" ")?)
    } else {
        (&b""[..], arguments)
    };
    let (message, after) = parse_plain_arguments(rest, arguments.len() - rest.len(), limits)?;
    Some((account, message, input.len() - after.len()))
}

/// Any operation in any spelling. A message is rewritten into `scratch` unless a client would get its tail as it is.
pub fn parse<'a>(
    input: &'a [u8],
    dialect: Dialect,
    limits: &ParseLimits,
    scratch: &'a mut Vec<u8>,
) -> Result<Parsed<LinkOp<'a>>, ProtocolError> {
    let Some((name, name_len)) = find_name(input, &NAMES)? else { return Ok(Parsed::NeedsLine) };
    let is_spoken = match name {
        Name::RMsg | Name::RSub | Name::RUnsub | Name::AccountInterest => dialect != Dialect::Leaf,
        Name::LMsg | Name::LSub | Name::LUnsub => dialect != Dialect::Gateway,
        _ => true,
    };
    if !is_spoken {
        return Err(ProtocolError::UnknownOperation);
    }
    let Some((_, arguments, line_len)) = split_line(input, name_len, limits)? else { return Ok(Parsed::NeedsLine) };
    let op = match name {
        Name::RMsg | Name::LMsg | Name::HMsg => {
            let line = parse_message_line(input[0], arguments, dialect)?;
            if line.shape.body_len as usize > limits.payload_bytes_max {
                return Err(ProtocolError::PayloadTooLarge(line.shape.body_len));
            }
            return line.with_body(input, line_len, scratch);
        }
        Name::RSub | Name::RUnsub | Name::LSub | Name::LUnsub => {
            LinkOp::Interest(parse_interest(&input[..name_len], arguments, dialect)?)
        }
        Name::Ping => LinkOp::Ping,
        Name::Pong => LinkOp::Pong,
        Name::Connect => LinkOp::Connect(arguments),
        Name::Info => LinkOp::Info(arguments),
        Name::Ok | Name::AccountInterest => LinkOp::Ignored,
        Name::Err => LinkOp::Err(arguments),
    };
    Ok(Parsed::Complete(op, line_len))
}

/// The arguments that are left of a control line.
struct Words<'a>(&'a [u8]);

impl<'a> Words<'a> {
    fn separates(byte: u8) -> bool {
        is_blank(byte) || byte == b'\r'
    }

    fn rest(&self) -> &'a [u8] {
        let start = self.0.iter().position(|&byte| !Self::separates(byte)).unwrap_or(self.0.len());
        let end = self.0.iter().rposition(|&byte| !Self::separates(byte)).map_or(start, |last| last + 1);
        &self.0[start..end]
    }

    fn first(&mut self) -> Option<&'a [u8]> {
        let rest = self.rest();
        let word;
        (word, self.0) = rest.split_at(rest.iter().position(|&byte| Self::separates(byte)).unwrap_or(rest.len()));
        (!word.is_empty()).then_some(word)
    }

    fn first_if(&mut self, is_there: bool) -> Option<&'a [u8]> {
        if is_there { self.first() } else { Some(b"") }
    }

    fn last(&mut self) -> Option<&'a [u8]> {
        let rest = self.rest();
        let word;
        (self.0, word) = rest.split_at(rest.iter().rposition(|&byte| Self::separates(byte)).map_or(0, |at| at + 1));
        (!word.is_empty()).then_some(word)
    }
}

/// What the control line of a message says.
pub struct MessageLine<'a> {
    pub account: &'a [u8],
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    pub forwarding: Forwarding<'a>,
    pub shape: Shape,
}

/// `initial` is the first letter of `RMSG`, `LMSG` or `HMSG`.
pub fn parse_message_line(initial: u8, arguments: &[u8], dialect: Dialect) -> Result<MessageLine<'_>, ProtocolError> {
    let (name, has_origin) = match initial.to_ascii_uppercase() {
        b'H' => ("HMSG", false),
        b'L' => ("LMSG", dialect.is_route()),
        _ => ("RMSG", false),
    };
    let (mut words, wrong) = (Words(arguments), ProtocolError::WrongArguments(name));
    let origin = words.first_if(has_origin).ok_or(wrong)?;
    let account = words.first_if(dialect.names_account()).ok_or(wrong)?;
    let subject = words.first().ok_or(wrong)?;
    let size = words.last().ok_or(wrong)?;
    let header_size = if has_origin || name == "HMSG" { words.last().ok_or(wrong)? } else { b"0" };
    let sizes = parse_size(header_size).zip(parse_size(size)).filter(|(header, body)| header <= body);
    let (header_len, body_len) = sizes.ok_or(ProtocolError::BadSize(name))?;
    let (reply, is_for_groups_only) = match (words.first().unwrap_or_default(), words.rest()) {
        (reply, []) => (reply, false),
        (indicator @ (b"+" | b"&"), _) => (words.first().ok_or(wrong)?, indicator == b"&"),
        (indicator @ (b"|" | b"!"), _) => (&b""[..], indicator == b"!"),
        _ => return Err(wrong),
    };
    let forwarding = Forwarding { origin, groups: words.rest(), is_for_groups_only };
    let shape = Shape { reply_len: reply.len() as u32, header_len, body_len };
    Ok(MessageLine { account, subject, reply, forwarding, shape })
}

impl<'a> MessageLine<'a> {
    fn with_body(
        self,
        input: &'a [u8],
        body_at: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Parsed<LinkOp<'a>>, ProtocolError> {
        let Self { account, subject, reply, forwarding, shape } = self;
        let end = body_at + shape.body_len as usize + 2;
        let Some(body_end) = body_end(input, end)? else { return Ok(Parsed::NeedsBytes(end)) };
        let tail_at = subject.as_ptr_range().end.addr() - input.as_ptr().addr();
        scratch.clear();
        Message::append_line_end(reply, shape, scratch);
        let tail = if input[tail_at..body_at] == **scratch {
            &input[tail_at..end]
        } else {
            scratch.extend_from_slice(&input[body_at..body_end + 2]);
            scratch
        };
        let message = Message { subject, tail, shape };
        Ok(Parsed::Complete(LinkOp::Message(LinkMessage { account, message, forwarding }), end))
    }
}

/// `name` is `RS+`, `RS-`, `LS+` or `LS-`, in either case.
pub fn parse_interest<'a>(name: &[u8], arguments: &'a [u8], dialect: Dialect) -> Result<Interest<'a>, ProtocolError> {
    let (is_of_leaf, begins) = (name[0].eq_ignore_ascii_case(&b'L'), name[2] == b'+');
    let wrong =
        ProtocolError::WrongArguments([["RS-", "RS+"], ["LS-", "LS+"]][usize::from(is_of_leaf)][usize::from(begins)]);
    let mut words = Words(arguments);
    let origin = match dialect {
        Dialect::Route { unsubs_have_origin, .. } if is_of_leaf => {
            Some(words.first_if(begins || unsubs_have_origin).ok_or(wrong)?)
        }
        _ => None,
    };
    let account = words.first_if(dialect.names_account()).ok_or(wrong)?;
    let (filter, group, weight) = match split::<3>(words.0, Words::separates) {
        ([filter, ..], 1) => (filter, None, u32::from(begins)),
        ([filter, group, _], 2) if !begins => (filter, Some(group), 0),
        // A gateway gives no weight that can be relied on.
        ([filter, group, weight], 3) if begins => (filter, Some(group), parse_size(weight).unwrap_or(1).max(1)),
        _ => return Err(wrong),
    };
    Ok(Interest { account, filter, group, origin, weight })
}
