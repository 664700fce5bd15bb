//! Reads the control lines of routes, leaf links and gateways, and learns from a handshake which of them it sees.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use memchr::memmem;

use crate::protocol::link::{Dialect, Interest, LinkInfo, MessageLine, parse_interest, parse_message_line};
use crate::protocol::{ControlLine, MESSAGE_BYTES_MAX, ProtocolError, Verb};

const POOLED: Dialect = Dialect::Route { is_pinned: false, unsubs_have_origin: true };
const PINNED: Dialect = Dialect::Route { is_pinned: true, unsubs_have_origin: true };
/// A server's first INFO has one of these on a link, and none for a client.
const LINK_OPTIONS: [&[u8]; 3] = [b"\"lnoc\"", b"\"gateway\"", b"\"info_on_connect\""];

/// What the INFOs of one connection have said about it.
#[derive(Default)]
pub struct Handshake {
    dialect: Option<Dialect>,
    /// A hash of the server's id at each end of a route. INFOs with other ids are gossip about other routes.
    servers: [Option<u64>; 2],
}

impl Handshake {
    /// `None` for a client's connection, and for a link whose handshake was not seen.
    #[inline]
    pub fn dialect(&self) -> Option<Dialect> {
        self.dialect
    }

    pub fn handle_info(&mut self, end: usize, json: &[u8]) {
        let is_of_link = || LINK_OPTIONS.iter().any(|option| memmem::find(json, option).is_some());
        if !self.dialect.map_or_else(is_of_link, Dialect::is_route) {
            return;
        }
        let Ok(info) = LinkInfo::read(json) else { return };
        if info.gateway_cmd != 0 || !info.route_acc_add_reqid.is_empty() {
            return;
        } else if self.dialect.is_none() {
            self.dialect = match info {
                LinkInfo { lnoc: true, .. } => Some(POOLED),
                LinkInfo { info_on_connect: true, .. } => Some(Dialect::Leaf),
                _ => (!info.gateway.is_empty()).then_some(Dialect::Gateway),
            };
        }
        let server = FixedState::default().hash_one(&info.server_id);
        if let Some(Dialect::Route { is_pinned, unsubs_have_origin }) = &mut self.dialect
            && *self.servers[end].get_or_insert(server) == server
        {
            *is_pinned |= !info.route_account.is_empty();
            *unsubs_have_origin &= !info.lnoc || info.lnocu || info.ln;
        }
    }
}

/// Reads any line, with its line feed. Without a dialect, it takes the likeliest in which the line makes sense.
pub fn parse_line(line: &[u8], dialect: Option<Dialect>) -> Result<ControlLine<'_>, ProtocolError> {
    let Some((verb, arguments)) = split_link_verb(line) else { return ControlLine::parse(line) };
    let read = |dialect| parse_arguments(verb, arguments, dialect);
    match (dialect, verb) {
        (Some(dialect), _) => read(dialect),
        (None, Verb::HMsg) => ControlLine::parse(line),
        (None, Verb::LMsg | Verb::LSub | Verb::LUnsub) => read(Dialect::Leaf).or_else(|_| read(POOLED)),
        (None, _) => read(POOLED).or_else(|_| read(PINNED)),
    }
}

/// `None` unless the operation is one that a link spells in its own way.
fn split_link_verb(line: &[u8]) -> Option<(Verb, &[u8])> {
    if !matches!(line.first()?.to_ascii_uppercase(), b'A' | b'H' | b'L' | b'R') {
        return None;
    }
    let (name, arguments) = line.split_at(memchr::memchr2(b' ', b'\t', line)?);
    let mut verbs = Verb::ALL.into_iter().filter(|&verb| verb.is_only_between_servers() || verb == Verb::HMsg);
    verbs.find(|verb| name.eq_ignore_ascii_case(verb.name().as_bytes())).map(|verb| (verb, arguments.trim_ascii()))
}

fn parse_arguments(verb: Verb, arguments: &[u8], dialect: Dialect) -> Result<ControlLine<'_>, ProtocolError> {
    let (name, bare) = (verb.name().as_bytes(), ControlLine::bare(verb));
    if matches!(verb, Verb::AccountSub | Verb::AccountUnsub) {
        let is_one_word = !arguments.is_empty() && !arguments.iter().any(u8::is_ascii_whitespace);
        let line = ControlLine { account: arguments, ..bare };
        return is_one_word.then_some(line).ok_or(ProtocolError::WrongArguments(verb.name()));
    } else if !verb.has_body() {
        let Interest { account, filter, group, origin, weight } = parse_interest(name, arguments, dialect)?;
        let (text, weight) = group.map_or((&b""[..], 0), |group| (group, weight));
        return Ok(ControlLine { account, origin: origin.unwrap_or_default(), subject: filter, text, weight, ..bare });
    }
    let MessageLine { account, subject, reply, forwarding, shape } = parse_message_line(name[0], arguments, dialect)?;
    if shape.body_len as usize > MESSAGE_BYTES_MAX {
        return Err(ProtocolError::PayloadTooLarge(shape.body_len));
    }
    let (origin, text, headers_len, total_len) =
        (forwarding.origin, forwarding.groups, shape.header_len, shape.body_len);
    Ok(ControlLine { account, origin, subject, reply, text, headers_len, total_len, ..bare })
}
