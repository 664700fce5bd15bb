//! The links' grammar, against lines that nats-server writes.

use std::ops::ControlFlow;

use super::fuzz::{DIALECTS, assert_links_are_read_soundly, read_all};
use super::*;
use crate::protocol::{Decoder, ParseLimits, ProtocolError, Scratch};

const LIMITS: ParseLimits = ParseLimits { control_line_bytes_max: 100, payload_bytes_max: 100, run_bytes_max: 500 };
const POOLED: Dialect = DIALECTS[0];
const PINNED: Dialect = DIALECTS[1];

const SAMPLES: [(Dialect, &str); 20] = [
    (POOLED, "RMSG $G orders.new 2\r\nhi\r\n"),
    (POOLED, "RMSG $G a inbox 2\r\nhi\r\n"),
    (POOLED, "RMSG $G a + inbox q1 q2 2\r\nhi\r\n"),
    (POOLED, "RMSG $G a ! q1 0\r\n\r\n"),
    (POOLED, "HMSG $G a | q 12 14\r\nNATS/1.0\r\n\r\nhi\r\n"),
    (POOLED, "LMSG EDGE $G a inbox 0 2\r\nhi\r\n"),
    (POOLED, "RS+ $G a.*\r\n"),
    (POOLED, "RS+ $G a q 3\r\n"),
    (POOLED, "RS- $G a q\r\n"),
    (POOLED, "LS- EDGE $G a\r\n"),
    (DIALECTS[2], "LS- $G a q\r\n"),
    (PINNED, "RMSG a 2\r\nhi\r\n"),
    (PINNED, "LMSG EDGE a & inbox q 0 2\r\nhi\r\n"),
    (PINNED, "LS+ _ a q 1\r\n"),
    (Dialect::Leaf, "LMSG a inbox 2\r\nhi\r\n"),
    (Dialect::Leaf, "HMSG a 12 12\r\nNATS/1.0\r\n\r\n\r\n"),
    (Dialect::Leaf, "LS+ a q 2\r\n"),
    (Dialect::Leaf, "LS- a\r\n"),
    (Dialect::Gateway, "RMSG APP a + _GR_.abcdef.ghijkl.inbox q 2\r\nhi\r\n"),
    (Dialect::Gateway, "RS- APP a\r\n"),
];

#[test]
fn each_kind_of_line_is_written_as_it_was_read() {
    for (dialect, text) in SAMPLES {
        let thrice = text.repeat(3);
        assert_eq!(read_all([thrice.as_bytes()].into_iter(), dialect, &LIMITS), (vec![text.into(); 3], None), "{text}");
    }
}

#[test]
fn a_message_for_groups_has_the_tail_that_a_client_gets() {
    let mut count = 0;
    let mut check = |op: LinkOp<'_>| {
        let LinkOp::Message(LinkMessage { account, message, forwarding }) = op else { panic!("{op:?}") };
        assert_eq!((account, message.tail), (&b"APP"[..], &b" inbox 2\r\nhi\r\n"[..]));
        assert!(forwarding.origin == b"EDGE" && forwarding.names_group(b"two") && !forwarding.names_group(b"inbox"));
        count += 1;
        ControlFlow::Continue(())
    };
    let input = b"lmsg EDGE  APP a + inbox one two  0 2\nhi\r\n";
    Decoder::default().feed_link(input, POOLED, &LIMITS, &mut Scratch::default(), &mut check).unwrap();
    assert_eq!(count, 1);
}

#[test]
fn bad_lines_are_refused() {
    use ProtocolError::*;
    for (dialect, text, expected) in [
        (POOLED, "PUB a 1\r\n", UnknownOperation),
        (Dialect::Leaf, "RS+ a\r\n", UnknownOperation),
        (Dialect::Gateway, "LMSG a 1\r\n", UnknownOperation),
        (POOLED, "RS+\t\r\n", WrongArguments("RS+")),
        (Dialect::Leaf, "LS+ a b\r\n", WrongArguments("LS+")),
        (POOLED, "RMSG $G a b c 1\r\n", WrongArguments("RMSG")),
        (POOLED, "RMSG $G a minus\r\n", BadSize("RMSG")),
        (POOLED, "HMSG $G a 9 2\r\nhi\r\n", BadSize("HMSG")),
        (POOLED, "RMSG $G a 101\r\n", PayloadTooLarge(101)),
        (POOLED, "RMSG $G a 1\r\ntoo long\r\n", UnterminatedPayload),
    ] {
        assert_eq!(read_all([text.as_bytes()].into_iter(), dialect, &LIMITS).1, Some(expected), "{text}");
    }
}

#[test]
fn cuts_and_damage_make_no_difference_to_how_input_is_read() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let (dialect, text) = SAMPLES[rng.usize(..SAMPLES.len())];
        let mut bytes = text.repeat(3).into_bytes();
        let at = rng.usize(..bytes.len());
        bytes[at] = *rng.choice(b" \t\r\n|+0a").unwrap();
        let index = DIALECTS.iter().position(|&it| it == dialect).unwrap();
        assert_links_are_read_soundly(&[&[index as u8, rng.u8(..)], &bytes[..]].concat());
    }
}

#[test]
fn the_hashes_are_those_of_nats_server() {
    // FNV-1a of "a" is 0xe40c292c, and SHA-256 of "abc" starts with ba 78 16 bf 8f 01.
    assert_eq!(pool_index("a", 1000), 0xe40c_292c % 1000);
    let (route, mut subject) = (ReplyRoute { cluster: NameHash::of("abc"), server: NameHash::of("abc") }, Vec::new());
    route.write(&mut subject);
    subject.extend_from_slice(b"inbox");
    assert_eq!(subject, b"_GR_.0wM5J1.0wM5J1.inbox");
    assert_eq!(ReplyRoute::split(&subject), Some((route, &b"inbox"[..])));
}

#[test]
fn null_is_as_good_as_nothing_in_an_info() {
    let info = LinkInfo::read(br#"{"server_id":"A","connect_urls":null,"import":{"allow":null},"go":"1"}"#).unwrap();
    assert_eq!(info.line(), b"INFO {\"server_id\":\"A\",\"import\":{}}\r\n");
}
