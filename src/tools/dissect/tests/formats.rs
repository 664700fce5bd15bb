//! File formats and the layers below TCP.

use std::io::{Read, Write};

use super::*;
use crate::tools::dissect::fuzz::assert_captures_are_survived;
use crate::tools::dissect::synthetic::START_SECONDS;

fn ipv6_wire() -> Wire {
    Wire::new("[2001:db8::1]:50000", "[2001:db8::2]:4222")
}

fn framed(header: &[u8], packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    packets.iter().map(|packet| [header, packet].concat()).collect()
}

/// The names alone, for captures whose frames are numbered otherwise than the sample's.
#[track_caller]
fn assert_has_the_conversation(capture: &[u8]) {
    let names = |capture| {
        let (objects, warnings) = objects(capture);
        assert_eq!(warnings, "");
        objects.iter().map(|it| (it["nats.op"].clone(), it.get("nats.payload").cloned())).collect::<Vec<_>>()
    };
    assert_eq!(names(capture), names(&sample()));
}

#[test]
fn every_link_type_gives_the_same_operations() {
    for (wire, ether_type) in [(wire(), [8, 0]), (ipv6_wire(), [0x86, 0xdd])] {
        let (packets, tag) = (conversation(wire), [0x81, 0, 0, 7]);
        let links = [
            (1, [&[0; 12][..], &ether_type].concat()),
            (1, [&[0; 12][..], &tag, &ether_type].concat()),
            (1, [&[0; 12][..], &[0x88, 0xa8, 0, 1], &tag, &ether_type].concat()),
            (113, [&[0; 14][..], &ether_type].concat()),
            (113, [&[0; 14][..], &tag, &ether_type].concat()),
            (276, [&ether_type[..], &[0; 18]].concat()),
            (0, vec![2, 0, 0, 0]),
            (108, vec![0, 0, 0, 24]),
            (228, vec![]),
        ];
        for (link_type, header) in links {
            let padded: Vec<_> = framed(&header, &packets).iter().map(|frame| [frame, &[0; 10][..]].concat()).collect();
            assert_eq!(brief(&pcap(link_type, WHOLE, &padded)), brief(&sample()), "{link_type} {header:?}");
        }
    }
    let unknown = brief(&pcap(105, WHOLE, &conversation(wire()))).1;
    assert_eq!(unknown, ["skipped 16 frames of an unsupported link type, such as 105"]);
}

#[test]
fn a_length_of_zero_means_the_whole_frame() {
    for (wire, len_at) in [(wire(), 2), (ipv6_wire(), 4)] {
        let mut packets = conversation(wire);
        packets.iter_mut().for_each(|packet| packet[len_at..len_at + 2].fill(0));
        assert_eq!(brief(&pcap(RAW_IP, WHOLE, &packets)), brief(&sample()));
    }
}

#[test]
fn fragments_in_any_order_and_extension_headers_are_read() {
    let fragments = |packet: &Vec<u8>, is_ipv6: bool| -> Vec<Vec<u8>> {
        let (header, tcp) = packet.split_at(if is_ipv6 { 40 } else { 20 });
        let fragment = |(index, piece): (usize, &[u8])| {
            let (mut header, offset, has_more) = (header.to_vec(), index as u16 * 2, (index + 1) * 16 < tcp.len());
            if is_ipv6 {
                header[4..7].copy_from_slice(&[0, 16 + piece.len() as u8, 0]);
                header.extend([44, 0, 1, 4, 0, 0, 0, 0, 6, 0]);
                header.extend((offset << 3 | u16::from(has_more)).to_be_bytes().into_iter().chain([0, 0, 0, 9]));
            } else {
                header[3] = 20 + piece.len() as u8;
                header[6..8].copy_from_slice(&(offset | u16::from(has_more) << 13).to_be_bytes());
            }
            [&header, piece].concat()
        };
        tcp.chunks(16).enumerate().rev().map(fragment).collect()
    };
    for (wire, is_ipv6) in [(wire(), false), (ipv6_wire(), true)] {
        let packets: Vec<_> = conversation(wire).iter().flat_map(|packet| fragments(packet, is_ipv6)).collect();
        assert_has_the_conversation(&pcap(RAW_IP, WHOLE, &packets));
    }
}

#[derive(Clone, Copy)]
struct Order {
    is_big_endian: bool,
}

impl Order {
    fn bytes(self, number: u64, len: usize) -> Vec<u8> {
        if self.is_big_endian { number.to_be_bytes()[8 - len..].into() } else { number.to_le_bytes()[..len].into() }
    }

    fn words(self, words: &[u64]) -> Vec<u8> {
        words.iter().flat_map(|&word| self.bytes(word, 4)).collect()
    }

    fn block(self, kind: u64, parts: &[&[u8]]) -> Vec<u8> {
        let mut body = parts.concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let len = body.len() as u64 + 12;
        [self.words(&[kind, len]), body, self.words(&[len])].concat()
    }

    fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[&self.words(&[0x1a2b_3c4d]), &self.bytes(1, 2), &[0, 0], &[0xff; 8]])
    }

    fn interface(self, link_type: u64, resolution: u8, offset_seconds: u64) -> Vec<u8> {
        let [resolution_option, offset_option] =
            [[9, 1], [14, 8]].map(|it| it.map(|half| self.bytes(half, 2)).concat());
        let options = [resolution_option, vec![resolution, 0, 0, 0], offset_option, self.bytes(offset_seconds, 8)];
        self.block(1, &[&self.bytes(link_type, 2), &[0; 6], &options.concat(), &[0; 4]])
    }

    fn packet(self, interface: u64, ticks: u64, frame: &[u8]) -> Vec<u8> {
        let len = frame.len() as u64;
        self.block(6, &[&self.words(&[interface, ticks >> 32, ticks & 0xffff_ffff, len, len]), frame])
    }
}

const ORDERS: [Order; 2] = [Order { is_big_endian: false }, Order { is_big_endian: true }];

fn times(capture: &[u8]) -> Vec<String> {
    let (tree, warnings) = dissect(capture, &Settings { form: Form::Tree, ..Settings::default() });
    assert_eq!(warnings, "");
    tree.lines().filter_map(|line| line.strip_prefix("    frame.time_epoch: ")).map(String::from).collect()
}

#[test]
fn pcap_has_both_byte_orders_and_two_resolutions() {
    let packet = wire().send(CLIENT, "PING\r\n");
    for order in ORDERS {
        for (magic, time) in [(0xa1b2_c3d4, "7.000123000"), (0xa1b2_3c4d, "7.000000123")] {
            let header = [order.words(&[magic]), order.bytes(2, 2), order.bytes(4, 2), order.words(&[0, 0, 0, 101])];
            assert_eq!(times(&[header.concat(), order.words(&[7, 123, 46, 46]), packet.clone()].concat()), [time]);
        }
    }
}

fn pcapng() -> Vec<u8> {
    let mut wire = wire();
    let mut ping = || wire.send(CLIENT, "PING\r\n");
    let section = |order: Order| {
        let blocks = [
            order.section(),
            order.interface(101, 9, 0),
            order.interface(0, 0x80 | 10, 100),
            order.block(0xbad, &[b"of no interest"]),
            order.packet(0, u64::from(START_SECONDS) * 1_000_000_000 + 1, &ping()),
            order.packet(1, 1024 + 256, &[vec![2, 0, 0, 0], ping()].concat()),
            order.block(3, &[&order.words(&[46]), &ping()]),
        ];
        blocks.concat()
    };
    ORDERS.map(section).concat()
}

#[test]
fn pcapng_has_sections_and_interfaces_with_their_own_links_and_clocks() {
    assert_eq!(times(&pcapng()), ["1700000000.000000001", "101.250000000", "101.250000000"].repeat(2));
}

#[test]
fn gzip_is_read_and_so_is_input_that_trickles() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&sample()).unwrap();
    let gzipped = encoder.finish().unwrap();
    assert_eq!(brief(&gzipped), brief(&sample()));
    assert!(brief(&gzipped[..gzipped.len() - 20]).1.last().unwrap().starts_with("the capture is truncated"));

    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }
    for capture in [sample(), pcapng()] {
        let mut output = Vec::new();
        crate::tools::dissect::run(&Settings::default(), Box::new(Trickle(&capture)), &mut output, &mut Vec::new())
            .unwrap();
        assert_eq!(output, dissect(&capture, &Settings::default()).0.as_bytes());
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_frames_and_a_warning() {
    let (packets, capture) = (conversation(wire()), sample());
    let all = brief(&capture).0;
    let ends: Vec<_> = (0..=packets.len()).map(|count| pcap(RAW_IP, WHOLE, &packets[..count]).len()).collect();
    for len in (4..capture.len()).step_by(5).filter(|len| !ends.contains(len)) {
        let frames = ends.partition_point(|&end| end < len).saturating_sub(1);
        let (operations, warnings) = brief(&capture[..len]);
        assert_eq!(operations, all[..frames.saturating_sub(3)]);
        assert_eq!(warnings.last().unwrap(), &format!("the capture is truncated after frame {frames}"));
    }
}

#[test]
fn what_is_no_capture_or_is_damaged_is_an_error() {
    assert_eq!(brief(b"").1, ["error: it is empty, and no pcap or pcapng capture"]);
    assert_eq!(brief(b"PING\r\n").1, ["error: it is not a pcap or pcapng capture"]);
    assert!(brief(b"\x28\xb5\x2f\xfd").1[0].contains("zstd -dc"));
    let (operations, problems) = brief(&[sample(), vec![0xff; 16]].concat());
    assert_eq!(operations.len(), 13);
    assert_eq!(problems, ["error: the capture is damaged after frame 16: a record claims more than 8 MiB"]);
}

#[test]
fn damage_anywhere_is_survived() {
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut capture = if seed % 3 == 0 { pcapng() } else { sample() };
        for _ in 0..rng.u8(1..20) {
            let at = rng.usize(4..capture.len());
            capture[at] = if rng.bool() { rng.u8(..) } else { capture[at] ^ 1 };
        }
        assert_captures_are_survived(&capture);
    }
}
