//! Properties for the fuzzers, which the seeded tests check too. Each panics where its property does not hold.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::Value;

use super::synthetic::{ACK, CLIENT, FIN, RAW_IP, SERVER, SYN, Wire, pcap};
use super::{Filter, Form, Settings, run};

const SNAP_BYTES: usize = 1 << 18;

/// The output and the warnings. An error counts as a warning.
pub(super) fn dissect(capture: &[u8], settings: &Settings) -> (String, String) {
    let (mut output, mut warnings) = (Vec::new(), Vec::new());
    if let Err(error) = run(settings, Box::new(capture), &mut output, &mut warnings) {
        warnings.extend(format!("error: {error}\n").bytes());
    }
    let [output, warnings] = [output, warnings].map(|bytes| String::from_utf8(bytes).expect("UTF-8"));
    assert!(output.chars().chain(warnings.chars()).all(|it| it == '\n' || !it.is_control()));
    (output, warnings)
}

pub(super) fn objects(capture: &[u8]) -> (Vec<BTreeMap<String, Value>>, String) {
    let (output, warnings) = dissect(capture, &Settings { form: Form::Json, ..Settings::default() });
    (output.lines().map(|line| serde_json::from_str(line).expect("a JSON object")).collect(), warnings)
}

/// Any bytes are read without a panic, as a file and as a script of TCP segments, into clean lines and valid JSON.
pub fn assert_captures_are_survived(input: &[u8]) {
    for capture in [input, &scripted(input)] {
        let listed = dissect(capture, &Settings::default()).0.lines().count();
        assert_eq!(objects(capture).0.len(), listed);
        dissect(capture, &Settings { form: Form::Tree, ..Settings::default() });
        dissect(capture, &Settings { form: Form::Stats { top: 2, as_json: false }, ..Settings::default() });
    }
}

/// Each segment is three bytes, for its flags, its distance from the expected place and its length, and then its data.
fn scripted(mut script: &[u8]) -> Vec<u8> {
    let mut wires = [Wire::new("10.0.0.1:50000", "10.0.0.2:4222"), Wire::new("[::1]:50000", "[::1]:9000")];
    let mut packets = Vec::new();
    while let Some((&[flags, distance, len], rest)) = script.split_first_chunk() {
        let data;
        (data, script) = rest.split_at(rest.len().min(len.into()));
        let (wire, end) = (&mut wires[usize::from(flags >> 7)], usize::from(flags >> 6 & 1));
        let seq = wire.seqs[end].wrapping_add_signed((distance as i8).into());
        let mut packet = wire.packet(end, seq.wrapping_sub((flags & SYN != 0).into()), flags & 0x1f, data);
        packet.truncate(packet.len() - if flags & 0x20 == 0 { 0 } else { data.len() / 2 });
        packets.push(packet);
        wire.seqs[end] = seq.wrapping_add(data.len() as u32);
    }
    pcap(RAW_IP, SNAP_BYTES, &packets)
}

/// A stream gives the same operations however its segments are ordered, repeated and overlapped, wherever its sequence
/// numbers start. If it is well formed, it also gives the same however it is cut.
pub fn assert_delivery_does_not_matter(stream: &[u8], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut wire = Wire::new("10.0.0.1:50000", "10.0.0.2:4222");
    wire.seqs[CLIENT] = if rng.bool() { rng.u32(..) } else { u32::MAX - rng.u32(..=stream.len() as u32) };
    let segment = |(start, end): (usize, usize)| {
        let flags = if end == stream.len() { ACK | FIN } else { ACK };
        wire.packet(CLIENT, wire.seqs[CLIENT].wrapping_add(start as u32), flags, &stream[start..end])
    };
    let list = |ranges: &[(usize, usize)]| {
        let packets = [wire.handshake(), ranges.iter().copied().map(segment).collect()].concat();
        let (mut objects, warnings) = objects(&pcap(RAW_IP, SNAP_BYTES, &packets));
        objects.iter_mut().for_each(|object| object.retain(|key, _| !key.starts_with("frame.")));
        assert!(!warnings.contains("gap of"), "seed {seed}: {warnings}");
        (objects, warnings)
    };
    let cut = |len_max: usize, rng: &mut Rng| {
        let mut start = 0;
        let next = || {
            let end = stream.len().min(start + rng.usize(len_max.div_ceil(8)..=len_max));
            (start < end).then(|| (std::mem::replace(&mut start, end), end))
        };
        std::iter::from_fn(next).collect::<Vec<_>>()
    };
    let (expected, warnings) = list(&cut(60_000, &mut rng));
    let mut ranges = cut((1 << rng.u8(..8)).max(stream.len() / 100).min(60_000), &mut rng);
    let in_order = list(&ranges).0;
    ranges.extend(ranges.clone().into_iter().filter(|_| rng.u8(..4) == 0));
    rng.shuffle(&mut ranges);
    assert_eq!(list(&ranges).0, in_order, "seed {seed}");
    if warnings.is_empty() {
        ranges.extend(cut((stream.len() / 8).clamp(1, 60_000), &mut rng));
        rng.shuffle(&mut ranges);
        assert_eq!(list(&ranges), (expected, warnings), "seed {seed}");
    }
}

/// Any text is a filter or gets a one-line error, and a filter and its negation share the operations between them.
pub fn assert_filters_are_read_soundly(text: &str) {
    let count = |filter| dissect(&sample(), &Settings { filter, ..Settings::default() }).0.lines().count();
    match (Filter::parse(text), Filter::parse(&format!("not ({text})"))) {
        (Err(error), _) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        (Ok(filter), Ok(negation)) => assert_eq!(count(Some(filter)) + count(Some(negation)), count(None), "{text}"),
        (Ok(_), Err(error)) => assert!(text.trim().is_empty() || error.to_string().contains("nests"), "{error}"),
    }
}

/// A conversation with all twelve operations, one in each frame from the fourth.
pub(super) const CONVERSATION: [(usize, &str); 13] = [
    (
        SERVER,
        "INFO {\"server_name\":\"one\",\"max_payload\":1048576,\"headers\":true,\"connect_urls\":[\"a:1\",\"b:2\"]}\r\n",
    ),
    (
        CLIENT,
        "CONNECT {\"verbose\":false,\"user\":\"ann\",\"pass\":\"hunter2\",\"lang\":\"go\",\"more\":{\"ratio\":0.5}}\r\n",
    ),
    (CLIENT, "PING\r\n"),
    (SERVER, "PONG\r\n"),
    (CLIENT, "SUB orders.* workers 7\r\n"),
    (SERVER, "+OK\r\n"),
    (CLIENT, "PUB orders.eu.created _INBOX.1 5\r\nhello\r\n"),
    (CLIENT, "HPUB menu 45 46\r\nNATS/1.0\r\nBREAKFAST: donut\r\nLUNCH: burger\r\n\r\n!\r\n"),
    (SERVER, "MSG _INBOX.1 9 6\r\nPING\r\n\r\n"),
    (SERVER, "HMSG _INBOX.2 9 32 32\r\nNATS/1.0 408 Request Timeout\r\n\r\n\r\n"),
    (CLIENT, "UNSUB 7 10\r\n"),
    (CLIENT, "pub\ta\\b  0\r\n\r\n"),
    (SERVER, "-ERR 'Stale Connection'\r\n"),
];

pub(super) fn conversation(mut wire: Wire) -> Vec<Vec<u8>> {
    [wire.handshake(), CONVERSATION.map(|(end, text)| wire.send(end, text)).into()].concat()
}

pub(super) fn sample() -> Vec<u8> {
    pcap(RAW_IP, SNAP_BYTES, &conversation(Wire::new("10.0.0.1:50000", "10.0.0.2:4222")))
}
