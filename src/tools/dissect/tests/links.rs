//! Routes, leaf links and gateways.

use super::*;
use crate::transport::s2::{COMPRESSED, START, checksum, head};

const ROUTE: &str = "INFO {\"server_id\":\"A\",\"lnoc\":true,\"lnocu\":true}\r\n";
const HUB: &str = "INFO {\"info_on_connect\":true}\r\n";

fn link() -> Wire {
    Wire::new("10.0.0.1:50000", "10.0.0.2:6222")
}

/// The accepting server sends `info`, and the other then sends `sent` in segments of this length.
fn packets(info: &str, sent: &[u8], segment_len: usize) -> Vec<Vec<u8>> {
    let mut wire = link();
    let mut packets = wire.handshake();
    packets.push(wire.send(SERVER, info));
    packets.extend(sent.chunks(segment_len).map(|segment| wire.send(CLIENT, segment)));
    packets
}

#[track_caller]
fn assert_link_lists(info: &str, sent: &[(&str, &str)]) {
    let stream: String = sent.iter().map(|(text, _)| format!("{text}\r\n")).collect();
    let stream = format!("CONNECT {{}}\r\n{stream}");
    let listed: Vec<_> = ["INFO", "CONNECT"].into_iter().chain(sent.iter().map(|it| it.1)).collect();
    for segment_len in [1, 7, 1000] {
        assert_lists(&packets(info, stream.as_bytes(), segment_len), &listed, &[]);
    }
}

fn chunk(text: &str) -> Vec<u8> {
    let block = snap::raw::Encoder::new().compress_vec(text.as_bytes()).unwrap();
    [&head(COMPRESSED, 4 + block.len())[..], &checksum(text.as_bytes()), &block].concat()
}

#[test]
fn a_pooled_route_names_accounts_whatever_its_gossip_says() {
    let sent = [
        ("INFO {\"server_id\":\"B\",\"lnoc\":true,\"lnocu\":true}", "INFO"),
        ("INFO {\"server_id\":\"C\",\"lnoc\":true,\"route_account\":\"SYS\"}", "INFO"),
        ("RS+ $G a.*", "RS+ a.* account=$G"),
        ("RS+ $G a q 3", "RS+ a group=q weight=3 account=$G"),
        ("rs- $G a q", "RS- a group=q account=$G"),
        ("LS+ edge $G b", "LS+ b account=$G origin=edge"),
        ("LS- edge $G b", "LS- b account=$G origin=edge"),
        ("RMSG $G a + r q p 6\r\nPING\r\n", "RMSG a reply=r account=$G queues=q p bytes=6"),
        ("HMSG $G a 12 13\r\nNATS/1.0\r\n\r\n!", "HMSG a account=$G headers=12 bytes=1"),
        ("LMSG edge $G a 12 13\r\nNATS/1.0\r\n\r\n!", "LMSG a account=$G origin=edge headers=12 bytes=1"),
    ];
    assert_link_lists(ROUTE, &sent);
}

#[test]
fn a_pinned_route_and_a_leaf_link_name_no_account() {
    let with_headers = ("HMSG a r 12 12\r\nNATS/1.0\r\n\r\n", "HMSG a reply=r headers=12 bytes=0");
    let pin = ("INFO {\"server_id\":\"B\",\"lnoc\":true,\"route_account\":\"SYS\"}", "INFO");
    assert_link_lists(ROUTE, &[pin, ("RS+ a", "RS+ a"), ("RMSG a r 1\r\n!", "RMSG a reply=r bytes=1"), with_headers]);
    assert_link_lists(
        HUB,
        &[("LS+ a q 2", "LS+ a group=q weight=2"), ("LMSG a | q 0\r\n", "LMSG a queues=q bytes=0"), with_headers],
    );
}

#[test]
fn a_gateway_tells_of_whole_accounts_too() {
    let sent = [("A+ X", "A+ account=X"), ("A- X", "A- account=X"), ("RMSG X a 1\r\n!", "RMSG a account=X bytes=1")];
    assert_link_lists("INFO {\"gateway\":\"east\"}\r\n", &sent);
}

#[test]
fn without_its_handshake_a_link_is_guessed_and_an_auth_callout_stays_hidden() {
    let sent = "RS+ $G a\r\nRS+ b\r\nLMSG c r 0\r\n\r\nRMSG $SYS.REQ.USER.AUTH r 7\r\nhunter2\r\n";
    let capture = pcap(RAW_IP, WHOLE, &[link().send(CLIENT, sent)]);
    let settings = Settings { ports: vec![6222], ..Settings::default() };
    assert_eq!(brief_with(&capture, &settings).0[..3], ["RS+ a account=$G", "RS+ b", "LMSG c reply=r bytes=0"]);
    let tree = dissect(&capture, &Settings { form: Form::Tree, ..settings }).0;
    assert!(tree.contains("nats.payload: [REDACTED]") && !tree.contains("hunter2"), "{tree}");
}

#[test]
fn compression_starts_in_mid_stream_wherever_segments_and_chunks_end() {
    let connect = "CONNECT {\"user\":\"hunter2\",\"auth_token\":\"hunter2\",\"cluster\":\"edge\"}\r\nLMSG a 5\r\nhe";
    let stream = [b"INFO {}\r\n", START, &chunk(connect), &chunk("llo\r\nPING\r\n")].concat();
    for segment_len in 1..=stream.len() {
        assert_lists(&packets(HUB, &stream, segment_len), &["INFO", "INFO", "CONNECT", "LMSG a bytes=5", "PING"], &[]);
    }
    let listed = objects(&pcap(RAW_IP, WHOLE, &packets(HUB, &stream, 1000))).0;
    let options = ["user", "auth_token", "cluster"].map(|name| listed[2][&format!("nats.connect.{name}")].clone());
    assert_eq!(options, ["[REDACTED]", "[REDACTED]", "edge"]);
    assert_eq!(listed[3]["nats.payload"], "hello");
}

#[test]
fn a_compressed_link_is_picked_up_after_a_lost_or_damaged_chunk() {
    let mut damaged = chunk("LS+ b\r\n");
    *damaged.last_mut().unwrap() ^= 1;
    for (is_lost, warning) in [(true, "gap of 17 bytes"), (false, "cannot decompress: an S2 chunk fails its checksum")]
    {
        let mut wire = link();
        let mut packets = wire.handshake();
        packets.push(wire.send(SERVER, HUB));
        packets.push(wire.send(CLIENT, [START, &chunk("LS+ a\r\n")].concat()));
        packets.extend(Some(wire.send(CLIENT, &damaged)).filter(|_| !is_lost));
        packets.push(wire.send(CLIENT, chunk("LS+ c\r\n")));
        let (operations, warnings) = brief(&pcap(RAW_IP, WHOLE, &packets));
        assert_eq!(operations, ["INFO", "LS+ a", "LS+ c"]);
        assert!(warnings[0].starts_with(warning), "{warnings:?}");
    }
}
