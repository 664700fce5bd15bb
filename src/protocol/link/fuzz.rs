//! The fuzz harness of the links' parser.

use std::ops::ControlFlow;

use super::{Dialect, LinkConnect, LinkInfo, LinkMessage, LinkOp, write_interest, write_message_line};
use crate::protocol::{Decoder, ParseLimits, ProtocolError, Scratch};

pub const DIALECTS: [Dialect; 5] = [
    Dialect::Route { is_pinned: false, unsubs_have_origin: true },
    Dialect::Route { is_pinned: true, unsubs_have_origin: true },
    Dialect::Route { is_pinned: false, unsubs_have_origin: false },
    Dialect::Leaf,
    Dialect::Gateway,
];
const LIMITS: ParseLimits = ParseLimits { control_line_bytes_max: 200, payload_bytes_max: 300, run_bytes_max: 500 };

/// How the broker would pass a message or an interest on. Other operations are described.
fn respell(op: LinkOp<'_>, dialect: Dialect) -> Vec<u8> {
    let mut out = Vec::new();
    match op {
        LinkOp::Message(LinkMessage { account, message, forwarding }) => {
            write_message_line(
                dialect,
                [account, message.subject, message.reply()],
                forwarding,
                message.shape,
                &mut out,
            );
            out.extend_from_slice(&[message.body(), b"\r\n"].concat());
        }
        LinkOp::Interest(interest) => write_interest(dialect, &interest, &mut out),
        LinkOp::Info(json) => out = format!("#{:?}", LinkInfo::read(json)).into(),
        LinkOp::Connect(json) => {
            out = [b"#", &*LinkConnect::read(json).map(LinkConnect::line).unwrap_or_default()].concat()
        }
        other => out = format!("#{other:?}").into(),
    }
    out
}

pub fn read_all<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
    dialect: Dialect,
    limits: &ParseLimits,
) -> (Vec<Vec<u8>>, Option<ProtocolError>) {
    let (mut decoder, mut scratch, mut ops) = (Decoder::default(), Scratch::default(), Vec::new());
    let mut collect = |op: LinkOp<'_>| {
        ops.push(respell(op, dialect));
        ControlFlow::Continue(())
    };
    let mut outcomes = pieces.map(|piece| decoder.feed_link(piece, dialect, limits, &mut scratch, &mut collect));
    let error = outcomes.find_map(Result::err);
    (ops, error)
}

/// The first byte picks a dialect, and the second the length of the pieces.
///
/// Asserts that the rest yields the same operations however it is cut, and that each message and interest reads back
/// the same once the broker has written it.
pub fn assert_links_are_read_soundly(input: &[u8]) {
    let &[dialect, piece_len, ref bytes @ ..] = input else { return };
    let dialect = DIALECTS[usize::from(dialect) % DIALECTS.len()];
    let whole = read_all([bytes].into_iter(), dialect, &LIMITS);
    assert_eq!(whole, read_all(bytes.chunks(1 + usize::from(piece_len % 40)), dialect, &LIMITS));
    let roomier = ParseLimits { control_line_bytes_max: 300, ..LIMITS };
    for op in whole.0.into_iter().filter(|op| !op.starts_with(b"#")) {
        assert_eq!(read_all([&op[..]].into_iter(), dialect, &roomier), (vec![op.clone()], None));
    }
}
