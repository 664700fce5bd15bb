//! Checks for fuzzers and seeded tests. For any input, no parser here may panic, and each must give the same result
//! however the input is split.

use super::proxy::{self, Verdict};
#[cfg(feature = "fuzzing")]
pub use super::s2::fuzz::assert_s2_streams_are_read_soundly;
#[cfg(feature = "fuzzing")]
pub use super::tls::fuzz::{assert_only_authentic_records_count, assert_only_signed_answers_count};
use super::websocket::reader::{PONG_BYTES_MAX, Reader};
use super::websocket::{Deflate, End, InflateLimits, Masking, upgrade};
use crate::config::{WebOrigin, WebSocket};

const INFLATED_BYTES_MAX: usize = 100_000;

/// Returns random offsets at which to split `len` bytes. The last offset is `len`.
pub(super) fn cuts(len: usize, seed: u64) -> impl Iterator<Item = usize> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let longest = 1 << rng.u32(0..10);
    std::iter::successors(Some(0), move |&at| (at < len).then(|| len.min(at + rng.usize(1..=longest))))
}

/// Checks the PROXY header that `input` may begin with.
pub fn assert_proxy_headers_ignore_cuts(input: &[u8], seed: u64) {
    let whole = proxy::parse(input);
    let mut verdicts = cuts(input.len(), seed).map(|end| proxy::parse(&input[..end]));
    assert_eq!(verdicts.find(|verdict| *verdict != Ok(Verdict::Incomplete)).unwrap_or(Ok(Verdict::Incomplete)), whole);
    if let Ok(Verdict::Header { len, .. }) = whole {
        assert_eq!((proxy::parse(&input[..len]), proxy::parse(&input[..len - 1])), (whole, Ok(Verdict::Incomplete)));
    }
}

/// Checks `input` as the request that opens a WebSocket. No part of the request may be copied into the response.
pub fn assert_upgrades_ignore_cuts(input: &[u8], seed: u64) {
    let origin = WebOrigin { is_https: false, host: "a".into(), port: 80 };
    let settings = WebSocket {
        same_origin: seed & 1 != 0,
        allowed_origins: (seed & 2 != 0).then_some(origin).into_iter().collect(),
        compression: true,
        user_cookie: Some("u".into()),
        ..WebSocket::default()
    };
    let whole = upgrade::judge(input, 0, &settings);
    let mut judged_len = 0;
    let mut verdicts = cuts(input.len(), seed)
        .map(|end| upgrade::judge(&input[..end], std::mem::replace(&mut judged_len, end), &settings));
    assert_eq!(verdicts.find(|verdict| *verdict != Ok(None)).unwrap_or(Ok(None)), whole);
    if let Ok(Some(upgrade)) = whole {
        let lines = 5 + usize::from(upgrade.facts.is_compressed) + usize::from(upgrade.facts.allows_unmasked);
        assert_eq!(upgrade.response.lines().count(), lines);
        assert!(input[..upgrade.request_len].ends_with(b"\n"));
    }
}

/// Checks `input` as a client's frames.
pub fn assert_frames_ignore_cuts(input: &[u8], seed: u64) {
    let (whole, split) = (read_frames(input, [input.len()], seed), read_frames(input, cuts(input.len(), seed), seed));
    // How much comes out before an inflater fails, and which of two faults it meets first, depends on its buffers.
    let has_failed = |end: &Option<End>| matches!(end, Some(End::Undecodable | End::TooLarge));
    if has_failed(&whole.2) || has_failed(&split.2) {
        assert!(has_failed(&whole.2) && has_failed(&split.2), "{:?} and {:?}", whole.2, split.2);
        assert!(whole.0.starts_with(&split.0) || split.0.starts_with(&whole.0));
    } else {
        assert!(whole == split, "{:?} and {:?}", whole.2, split.2);
    }
}

/// Returns the bytes that the frames carry, the answers to pings, and why reading ended.
pub(super) fn read_frames(
    input: &[u8],
    cuts: impl IntoIterator<Item = usize>,
    seed: u64,
) -> (Vec<u8>, Vec<u8>, Option<End>) {
    let (mut reader, mut deflate) = (Reader::new(seed & 1 == 0, seed & 2 == 0, Masking::Off), Deflate::default());
    let call_bytes_enough = if seed & 4 == 0 { usize::MAX } else { 4096 };
    let inflate_limits = InflateLimits { message_bytes_max: INFLATED_BYTES_MAX, call_bytes_enough };
    let (mut plain, mut start) = (Vec::new(), 0);
    let outcome = cuts.into_iter().try_for_each(|end| {
        let mut piece = &input[std::mem::replace(&mut start, end)..end];
        while !piece.is_empty() {
            let before = plain.len();
            reader.read(&mut piece, &mut plain, &mut deflate, inflate_limits)?;
            assert!(plain.len() - before <= input.len() + (1 << 20) && reader.pongs.len() < PONG_BYTES_MAX + 128);
        }
        Ok(())
    });
    (plain, reader.pongs, outcome.err())
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::config::Limits;
    use crate::transport::websocket::{self, WebFacts};
    use crate::transport::{Codec, InflateMode, Workspace};

    const REQUEST: &str = "GET /x?y HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
        Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\nOrigin: http://a\r\n\
        Cookie: u=\"ann\"; v=1\r\nSec-WebSocket-Extensions: permessage-deflate\r\nX-Forwarded-For: ::1\r\n\r\nmore";

    fn damaged(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..rng.usize(..3) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => bytes[at] ^= 1 << rng.u8(..8),
                1 => bytes.insert(at, rng.choice(*b"\r\n :\0\xff").unwrap()),
                _ => _ = bytes.remove(at),
            }
        }
        bytes
    }

    /// Returns frames as this server writes them, with pings between them, and the bytes that they carry.
    fn conversation(rng: &mut Rng) -> (Vec<u8>, Vec<u8>) {
        let facts = WebFacts { is_compressed: rng.bool(), is_browser: rng.bool(), ..WebFacts::default() };
        let (mut writer, mut deflate) = (websocket::WebSocket::new(facts, Vec::new()), Deflate::default());
        let (mut frames, mut plain) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            let (bits, top) = (rng.u32(0..17), rng.u8(..));
            let data: Vec<_> = (0..rng.usize(..=1 << bits)).map(|_| rng.u8(..=top)).collect();
            writer.write(data.chunks(rng.usize(1..5000)), data.len(), &mut frames, &mut deflate);
            frames.extend_from_slice(b"\x89\x81\x01\x02\x03\x04\x01\x82\x85\x01\x02\x03\x04\0\0\0\0\0");
            plain.extend(data.into_iter().chain([1, 2, 3, 4, 1]));
        }
        (frames, plain)
    }

    #[test]
    fn frames_carry_what_was_written_and_cuts_do_not_matter_even_after_damage() {
        for seed in 0..60 {
            let mut rng = Rng::with_seed(seed);
            let (frames, plain) = conversation(&mut rng);
            let read = read_frames(&frames, cuts(frames.len(), seed), 0);
            assert!(read == (plain, b"\x8a\x01\0".repeat(4), None), "seed {seed}");
            assert_frames_ignore_cuts(&damaged(&frames, &mut rng), seed * 4);
        }
    }

    #[test]
    fn before_login_a_link_inflates_about_a_control_line_at_a_time_and_loses_nothing() {
        let facts = || WebFacts { is_compressed: true, allows_unmasked: true, ..WebFacts::default() };
        let (data, mut frames) = (vec![b'x'; 900_000], Vec::new());
        let mut writer = websocket::WebSocket::new(facts(), Vec::new());
        writer.write([&data[..]].into_iter(), data.len(), &mut frames, &mut Deflate::default());
        let (mut codec, limits) = (Codec::default(), Limits::default());
        codec.websocket = Some(Box::new(websocket::WebSocket::new(facts(), frames)));
        let (mut plain, mut workspace) = (Vec::new(), Workspace::default());
        while codec.backlog_len() > 0 {
            let before = plain.len();
            codec.unwrap(&[], (&limits, InflateMode::BeforeLogin), &mut plain, &mut workspace).unwrap();
            assert!(plain.len() - before < 3 * limits.max_control_line);
        }
        assert!(plain == data);
    }

    #[test]
    fn only_a_leaf_may_send_a_compressed_message_beyond_the_payload_limit() {
        let data = vec![b'x'; 3 << 20];
        for is_leaf in [false, true] {
            let facts = || WebFacts { is_leaf, is_compressed: true, ..WebFacts::default() };
            let mut frames = Vec::new();
            let mut writer = websocket::WebSocket::dialled(facts(), Vec::new());
            writer.write([&data[..]].into_iter(), data.len(), &mut frames, &mut Deflate::default());
            let mut codec = Codec::default();
            codec.websocket = Some(Box::new(websocket::WebSocket::new(facts(), frames)));
            let (mut plain, mut workspace) = (Vec::new(), Workspace::default());
            while codec.backlog_len() > 0 {
                let before = plain.len();
                _ = codec.unwrap(&[], (&Limits::default(), InflateMode::Full), &mut plain, &mut workspace);
                assert!(plain.len() - before < 1 << 20);
            }
            assert_eq!(plain == data, is_leaf);
        }
    }

    #[test]
    fn the_request_of_rfc_6455_gets_its_answer() {
        let upgrade = upgrade::judge(REQUEST.as_bytes(), 0, &WebSocket::default()).unwrap().unwrap();
        assert!(upgrade.response.contains("Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"));
        assert_eq!(&REQUEST[upgrade.request_len..], "more");
    }

    #[test]
    fn cuts_do_not_matter_to_requests_and_proxy_headers() {
        let headers: [&[u8]; 3] = [
            b"PROXY TCP4 192.0.2.7 192.0.2.1 5555 4222\r\nPING",
            b"PROXY TCP6 2001:db8::7 ::1 5555 4222\r\n",
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0d\xc0\0\x02\x07\xc0\0\x02\x01\x15\xb3\x10\x7e\0PING",
        ];
        for seed in 0..1500 {
            let mut rng = Rng::with_seed(seed);
            assert_upgrades_ignore_cuts(&damaged(REQUEST.as_bytes(), &mut rng), seed);
            assert_proxy_headers_ignore_cuts(&damaged(headers[seed as usize % 3], &mut rng), seed);
        }
    }
}
