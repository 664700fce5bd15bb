//! TCP, and finding operations in what it carries.

use super::*;
use crate::tools::dissect::fuzz::{CONVERSATION, assert_delivery_does_not_matter};

const RST: u8 = 0x04;
const INFO: &str = "INFO {}\r\n";

fn opened(wire: &mut Wire, sent: &[(usize, &[u8])]) -> Vec<Vec<u8>> {
    [wire.handshake(), sent.iter().map(|&(end, data)| wire.send(end, data)).collect()].concat()
}

fn from_client(wire: &mut Wire, sent: &[&str]) -> Vec<Vec<u8>> {
    sent.iter().map(|data| wire.send(CLIENT, data)).collect()
}

#[test]
fn splits_reordering_retransmission_and_wrapping_change_nothing() {
    let stream = CONVERSATION.map(|sent| sent.1).concat();
    for seed in 0..60 {
        let mut stream = stream.clone().into_bytes();
        let at = fastrand::Rng::with_seed(seed).usize(..stream.len());
        stream[at] ^= u8::from(seed % 2 == 1) << (seed % 7);
        assert_delivery_does_not_matter(&stream, seed);
    }
}

#[test]
fn frames_seen_twice_and_keep_alives_are_listed_once() {
    let mut wire = wire();
    let mut packets = opened(&mut wire, &[(CLIENT, b"PING\r\n")]);
    packets.push(wire.packet(CLIENT, wire.seqs[CLIENT] - 1, ACK, b"\0"));
    packets.push(wire.send(CLIENT, "PONG\r\n"));
    packets.extend([CLIENT, SERVER].map(|end| wire.packet(end, wire.seqs[end], ACK | FIN, b"")));
    packets.push(packets[3].clone());
    let doubled: Vec<_> = packets.iter().flat_map(|packet| [packet.clone(), packet.clone()]).collect();
    assert_lists(&doubled, &["PING", "PONG"], &[]);
}

#[test]
fn reused_ports_are_a_new_connection() {
    for (close, next_seq) in [(FIN, 1000), (RST, 1000), (ACK, 900), (ACK, 1 << 31)] {
        let mut first = wire();
        let mut packets = opened(&mut first, &[(CLIENT, b"PING\r\nPUB a 5\r\nhe")]);
        packets.extend([CLIENT, SERVER].map(|end| first.packet(end, first.seqs[end], ACK | close, b"")));
        packets.extend(opened(&mut Wire { seqs: [next_seq, 77], ..wire() }, &[(CLIENT, b"PONG\r\n")]));
        assert_lists(&packets, &["PING", "PONG"], &["the data ends within an operation"]);
        assert_eq!(objects(&pcap(RAW_IP, WHOLE, &packets)).0[1]["tcp.stream"], 1);
    }
}

#[test]
fn data_on_a_syn_is_read() {
    assert_lists(&[wire().packet(CLIENT, 999, SYN, b"PING\r\n")], &["PING"], &[]);
}

#[test]
fn a_connection_is_picked_up_at_any_byte() {
    let sent =
        ["HPUB a 12 14\r\nNATS/1.0\r\n\r\nhi\r\n", "PUB b 27\r\nx\r\nPUB fake 2\r\nhi\r\nSUB f 1\n\r\n", "PING\r\n"];
    let (stream, all) = (sent.concat(), ["HPUB a headers=12 bytes=2", "PUB b bytes=27", "PING"]);
    for start in 0..=stream.len() - 6 {
        let whole = [0, sent[0].len()].iter().filter(|&&at| at < start).count();
        let capture = pcap(RAW_IP, WHOLE, &from_client(&mut wire(), &[&stream[start..]]));
        assert_eq!(brief(&capture).0, all[whole..], "from {start}");
    }
}

#[test]
fn picking_up_passes_over_the_other_sides_operations_and_false_sizes() {
    let packets = from_client(&mut wire(), &["xx\r\nMSG a 1 2\r\nhi\r\n", "PU", "B a 0\r\n\r\n"]);
    assert_lists(&packets, &["PUB a bytes=0"], &["skipped 19 bytes that are not a whole operation"]);
    let packets = from_client(&mut wire(), &["PUB fake 9\r\n", "\r\nPING\r\nPONG\r\n"]);
    assert_eq!(brief(&pcap(RAW_IP, WHOLE, &packets)).0, ["PING", "PONG"]);
}

#[test]
fn false_sizes_within_false_sizes_are_searched_only_twice() {
    let levels = 3000;
    let mut nested: String = (1..=levels).rev().map(|level| format!("PUB a {:09}\r\n", (level - 1) * 18)).collect();
    nested += &"\r".repeat(levels);
    let packets = opened(&mut wire(), &[(CLIENT, nested.as_bytes()), (CLIENT, b"\r\nPING\r\n")]);
    let (operations, warnings) = brief(&pcap(RAW_IP, WHOLE, &packets));
    assert!(operations == ["PING"] && warnings.len() < 6, "{warnings:?}");
}

#[test]
fn a_size_that_was_guessed_and_never_met_hides_nothing() {
    let packets = from_client(&mut wire(), &["xx\r\nPUB fake 99999\r\nyy\r\n", "SUB a 1\r\n", "PING\r\n"]);
    assert_eq!(brief(&pcap(RAW_IP, WHOLE, &packets)).0, ["SUB a sid=1", "PING"]);
    let cut_short = from_client(&mut wire(), &["PUB a 99\r\nPING\r\n"]);
    assert_lists(&cut_short, &[], &["the data ends within an operation"]);
}

#[test]
fn the_first_segments_may_come_in_any_order_with_or_without_their_handshake() {
    for seed in 0..100 {
        let mut wire = Wire::new("10.0.0.1:50000", ["10.0.0.2:4222", "10.0.0.2:9000"][seed % 2]);
        let mut packets = if seed % 4 < 2 { wire.handshake() } else { Vec::new() };
        let sent = ["IN", "FO {}\r\nMSG a 1 7\r\nx\r\n", "PING\r\nPO", "NG\r\n"];
        packets.extend(sent.map(|data| wire.send(SERVER, data)));
        packets.extend(packets.clone());
        fastrand::Rng::with_seed(seed as u64).shuffle(&mut packets);
        packets.push(wire.send(CLIENT, "PING\r\n"));
        assert_lists(&packets, &["INFO", "MSG a sid=1 bytes=7", "PONG", "PING"], &[]);
    }
}

#[test]
fn segments_from_before_those_already_listed_are_read_or_reported() {
    let mut wire = wire();
    let [first, second, third] = ["SUB a 1\r\n", "SUB b 2\r\n", "SUB c 3\r\n"].map(|data| wire.send(CLIENT, data));
    let packets = [third, wire.send(SERVER, "PING\r\n"), first, second.clone(), second];
    assert_lists(
        &packets,
        &["SUB c sid=3", "PING", "SUB b sid=2"],
        &["skipped 9 bytes that are not a whole operation"],
    );
}

#[test]
fn a_hole_that_the_receiver_lacks_too_outwaits_a_slow_retransmission() {
    let mut wire = wire();
    let (handshake, lacking) = (wire.handshake(), wire.packet(SERVER, wire.seqs[SERVER], ACK, b""));
    let [first, second] = ["PING\r\n", "PONG\r\n"].map(|data| wire.send(CLIENT, data));
    assert_lists(&[handshake, vec![second], vec![lacking; 31_000], vec![first]].concat(), &["PING", "PONG"], &[]);
}

#[test]
fn a_gap_is_reported_and_costs_only_what_it_touches() {
    let with_gap = |sent: &[&str]| {
        let mut wire = wire();
        let mut packets = [wire.handshake(), from_client(&mut wire, sent)].concat();
        packets.remove(4);
        packets
    };
    let gap = |len| format!("gap of {len} bytes, missing from the capture");
    let in_payload = with_gap(&["PUB a 13\r\nab", "cde", "\r\nPONG\r\n\r\nPING\r\n"]);
    assert_lists(&in_payload, &["PUB a bytes=13 missing=11", "PING"], &[&gap(3)]);
    let across_lines = with_gap(&["PING\r\nSUB a", " 1\r\nPUB a 3\r\n", "abc\r\nPONG\r\n"]);
    assert_lists(&across_lines, &["PING", "PONG"], &[&gap(13), "skipped 10 bytes that are not a whole operation"]);

    let mut wire = wire();
    let mut at_the_end = opened(&mut wire, &[(CLIENT, b"PING\r\n"), (SERVER, b"PONG\r\n")]);
    at_the_end.remove(3);
    assert_lists(&at_the_end, &["PONG"], &[&gap(6)]);
}

#[test]
fn a_hole_holds_back_its_direction_for_a_bounded_time() {
    let mut wire = wire();
    let mut packets = opened(&mut wire, &[(CLIENT, b"PING\r\n"), (CLIENT, b"SUB a 1\r\n")]);
    packets.remove(3);
    let place_of_sub = |more: Vec<Vec<u8>>| {
        let listed = brief(&pcap(RAW_IP, WHOLE, &[packets.clone(), more].concat())).0;
        listed.iter().position(|line| line.starts_with("SUB")).unwrap()
    };
    let acknowledged = wire.packet(SERVER, wire.seqs[SERVER], ACK, b"");
    let mut other = Wire::new("10.0.0.3:50000", "10.0.0.2:4222");
    let elsewhere = [vec![acknowledged], from_client(&mut other, &["PING\r\n"; 1500])].concat();
    assert!((1000..1300).contains(&place_of_sub(elsewhere)));
    assert_eq!(place_of_sub((0..100).map(|_| wire.send(SERVER, "PONG\r\n")).collect()), 33);
}

#[test]
fn a_full_queue_gives_up_the_hole_and_loses_nothing_else() {
    let mut wire = wire();
    let mut packets = [wire.handshake(), from_client(&mut wire, &["PING\r\n"; 8300])].concat();
    packets[3..].rotate_left(1);
    let (operations, warnings) = brief(&pcap(RAW_IP, WHOLE, &packets));
    assert_eq!((operations.len(), warnings), (8299, vec!["gap of 6 bytes, missing from the capture".into()]));
}

#[test]
fn a_short_snap_length_still_lists_each_message() {
    let message = format!("HPUB a 26 126\r\nNATS/1.0\r\nA: 1\r\nB: 234\r\n\r\n{}\r\n", "x".repeat(100));
    let packets = opened(&mut wire(), &[(CLIENT, message.as_bytes()), (CLIENT, b"PING\r\n")]);
    let (objects, warnings) = objects(&pcap(RAW_IP, 40 + 35, &packets));
    assert_eq!((objects.len(), &objects[0]["nats.missing_length"]), (2, &106.into()));
    assert_eq!(objects[0]["nats.header.name"], serde_json::json!(["A"]));
    assert!(warnings.ends_with("gap of 108 bytes, cut off by the snap length\n"), "{warnings}");
    assert_eq!(brief(&pcap(RAW_IP, 30, &packets)).1[1], "skipped 5 frames of which the snap length left too little");
}

#[test]
fn payloads_beyond_the_budget_are_dropped_and_their_operations_kept() {
    let mut wires: Vec<_> = (1..=3).map(|it| Wire::new(&format!("10.0.0.1:{it}"), "10.0.0.2:4222")).collect();
    let mut packets: Vec<_> = wires.iter_mut().flat_map(|it| opened(it, &[(CLIENT, b"PUB a 8400000\r\n")])).collect();
    for wire in &mut wires {
        packets.extend((0..140).map(|_| wire.send(CLIENT, [b'x'; 60_000])));
        packets.push(wire.send(CLIENT, "\r\n"));
    }
    let filter = Some(crate::tools::dissect::Filter::parse("nats.missing_length == 8400000").unwrap());
    let (operations, warnings) =
        brief_with(&pcap(RAW_IP, WHOLE, &packets), &Settings { filter, ..Settings::default() });
    assert_eq!(operations, ["PUB a bytes=8400000"]);
    assert_eq!(warnings, ["to bound memory, 1 payloads were read in part or not at all"]);
}

#[test]
fn a_flood_of_connections_does_not_displace_a_quiet_nats_one() {
    let mut nats = Wire::new("10.0.0.1:50000", "10.0.0.2:9000");
    let (mut packets, mut scan) =
        (opened(&mut nats, &[(SERVER, INFO.as_bytes())]), Wire::new("9.9.9.9:1", "9.9.9.8:1"));
    for port in 0..51_000 {
        scan.ends[SERVER].set_port(10_000 + port);
        packets.push(scan.packet(CLIENT, 0, SYN, b""));
    }
    packets.push(nats.send(CLIENT, "PING\r\n"));
    assert_lists(&packets, &["INFO", "PING"], &[]);
}

#[test]
fn a_malformed_operation_is_reported_and_the_next_is_read() {
    let packets = opened(&mut wire(), &[(CLIENT, b"HELLO\r\nPING\nPUB a 1\r\nxy\r\nPONG\r\n")]);
    let warnings = [
        "malformed operation: unknown protocol operation",
        "skipped 7 bytes that are not a whole operation",
        "malformed operation: a payload does not end in CRLF at its stated size",
        "skipped 13 bytes that are not a whole operation",
    ];
    assert_lists(&packets, &["PING", "PONG"], &warnings);
}

#[test]
fn other_ports_count_if_they_are_named_or_open_with_info() {
    let elsewhere = || Wire::new("10.0.0.1:3000", "10.0.0.2:9000");
    let sent: [(usize, &[u8]); 4] = [(SERVER, b"in"), (SERVER, b"fo "), (SERVER, b"{}\r\n"), (CLIENT, b"PING\r\n")];
    let packets = opened(&mut elsewhere(), &sent);
    assert_lists(&packets, &["INFO", "PING"], &[]);
    let late = objects(&pcap(RAW_IP, WHOLE, &packets[3..])).0;
    assert_eq!([&late[0]["nats.direction"], &late[1]["nats.direction"]], ["server->client", "client->server"]);
    let eager = opened(&mut elsewhere(), &[(CLIENT, b"CONNECT {}\r\n"), (SERVER, INFO.as_bytes())]);
    assert_lists(&eager, &["CONNECT", "INFO"], &[]);
    let crossed = opened(&mut elsewhere(), &[(CLIENT, b"CONN"), (SERVER, INFO.as_bytes()), (CLIENT, b"ECT {}\r\n")]);
    assert_lists(&crossed, &["INFO", "CONNECT"], &[]);

    let redis: [(usize, &[u8]); 3] = [(CLIENT, b"INFO\r\nPING\r\n"), (SERVER, b"+OK\r\n"), (SERVER, INFO.as_bytes())];
    let capture = pcap(RAW_IP, WHOLE, &opened(&mut elsewhere(), &redis));
    assert!(brief(&capture).0.is_empty() && brief(&capture).1[0].starts_with("found no NATS traffic"));
    assert_eq!(brief_with(&capture, &Settings { ports: vec![9000], ..Settings::default() }).0.len(), 4);
}

#[test]
fn tls_and_other_protocols_are_named_once_and_skipped() {
    let encrypted = ["the connection is encrypted with TLS, and is skipped"];
    let record: &[u8] = b"\x17\x03\x03\x00\x08\r\nPING\r\n";
    let tls: [(usize, &[u8]); 3] = [(CLIENT, b"\x16\x03\x01\x00\x01x"), (SERVER, record), (CLIENT, record)];
    assert_lists(&opened(&mut wire(), &[&[(SERVER, INFO.as_bytes())], &tls[..]].concat()), &["INFO"], &encrypted);
    assert_lists(&opened(&mut wire(), &tls), &[], &encrypted);
    assert_lists(&opened(&mut wire(), &tls)[4..], &[], &encrypted);
    let carried = opened(&mut wire(), &[(CLIENT, b"PUB a 13\r\n"), (CLIENT, record), (CLIENT, b"\r\n")]);
    assert_lists(&carried, &["PUB a bytes=13"], &[]);
}
