//! Spells messages and interest for another server.

use super::{Dialect, Forwarding, Interest};
use crate::protocol::Shape;

/// The largest weight that nats-server reads.
const WEIGHT_MAX: u32 = 999_999_999;

fn push_word(word: &[u8], out: &mut Vec<u8>) {
    out.push(b' ');
    out.extend_from_slice(word);
}

fn push_number(number: u32, out: &mut Vec<u8>) {
    push_word(itoa::Buffer::new().format(number).as_bytes(), out);
}

/// Appends the control line of a message. Only a route is told the origin.
pub fn write_message_line(
    dialect: Dialect,
    [account, subject, reply]: [&[u8]; 3],
    Forwarding { origin, groups, is_for_groups_only }: Forwarding<'_>,
    Shape { header_len, body_len, .. }: Shape,
    out: &mut Vec<u8>,
) {
    let has_origin = dialect.is_route() && !origin.is_empty();
    if has_origin {
        out.extend_from_slice(b"LMSG");
        push_word(origin, out);
    } else {
        out.extend_from_slice(if header_len > 0 { b"HMSG" } else { &dialect.message_name()[..4] });
    }
    if dialect.names_account() {
        push_word(account, out);
    }
    push_word(subject, out);
    if !groups.is_empty() {
        push_word([[b"+", b"|"], [b"&", b"!"]][usize::from(is_for_groups_only)][usize::from(reply.is_empty())], out);
    }
    [reply, groups].into_iter().filter(|word| !word.is_empty()).for_each(|word| push_word(word, out));
    if has_origin || header_len > 0 {
        push_number(header_len, out);
    }
    push_number(body_len, out);
    out.extend_from_slice(b"\r\n");
}

/// Appends the line that tells of an interest, or of its end.
pub fn write_interest(dialect: Dialect, interest: &Interest<'_>, out: &mut Vec<u8>) {
    let &Interest { account, filter, group, origin, weight } = interest;
    out.extend_from_slice(if dialect == Dialect::Leaf || origin.is_some() { b"LS" } else { b"RS" });
    out.push(if weight > 0 { b'+' } else { b'-' });
    if let (Dialect::Route { unsubs_have_origin, .. }, Some(origin)) = (dialect, origin)
        && (weight > 0 || unsubs_have_origin)
    {
        push_word(origin, out);
    }
    if dialect.names_account() {
        push_word(account, out);
    }
    push_word(filter, out);
    if let Some(group) = group {
        push_word(group, out);
        if weight > 0 {
            push_number(weight.min(WEIGHT_MAX), out);
        }
    }
    out.extend_from_slice(b"\r\n");
}
