//! The property that tests and the fuzzer hold the decoder to: where the input is cut makes no difference.

use std::ops::ControlFlow;

use super::{Decoder, Op, ParseLimits, ProtocolError, Scratch};

/// Small, so that short inputs reach them.
const LIMITS: ParseLimits = ParseLimits { control_line_bytes_max: 40, payload_bytes_max: 64, run_bytes_max: 200 };

/// Panics unless `input` decodes alike whole, byte by byte, and cut and paused at places that `seed` chooses.
/// Returns how many operations it held.
pub fn assert_cuts_do_not_matter(input: &[u8], seed: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed);
    let whole = decode(input, || input.len(), false);
    assert_eq!(decode(input, || 1, false), whole, "byte by byte: {}", input.escape_ascii());
    assert_eq!(decode(input, || rng.usize(1..48), true), whole, "seed {seed}: {}", input.escape_ascii());
    whole.0.len()
}

fn decode(
    mut input: &[u8],
    mut piece_len: impl FnMut() -> usize,
    pauses: bool,
) -> (Vec<String>, Option<ProtocolError>) {
    let (mut decoder, mut scratch, mut ops) = (Decoder::default(), Scratch::default(), Vec::new());
    while !input.is_empty() {
        let mut record = |op: Op<'_>| {
            if let Op::Pub(message) | Op::HPub(message) = op {
                assert!(message.tail.ends_with(&[b"\r\n", message.body(), b"\r\n"].concat()));
            }
            ops.push(format!("{op:?}"));
            if pauses && ops.len() % 2 == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        match decoder.feed(&input[..piece_len().min(input.len())], &LIMITS, &mut scratch, &mut record) {
            Ok(taken) => input = &input[taken..],
            Err(error) => return (ops, Some(error)),
        }
    }
    (ops, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPS: [&str; 19] = [
        "PUB orders.new 2\r\nhi\r\n",
        "PUB orders.new 0\r\n\r\n",
        "PUB orders.new 1 1\r\nx\r\n",
        "PUB orders.new 5\r\nhello\r\n",
        "PUB a _INBOX.reply.to 0\r\n\r\n",
        "PUB a 7 012\r\nPING\r\nPONG\r\n\r\n",
        "pub\ta  r 2 \nhi\r\n",
        "PUB aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 1\r\nx\r\n",
        "HPUB a r 12 14\r\nNATS/1.0\r\n\r\nhi\r\n",
        "HPUB orders.new 12 12\r\nNATS/1.0\r\n\r\n\r\n",
        "HPUB a 7 012 13\r\nNATS/1.0\r\n\r\nx\r\n",
        "HPUB a 0 1\r\nx\r\n",
        "SUB a.* 1\r\n",
        "sub a q 2\n",
        "UNSUB 1 5\r\n",
        "PING\r\n",
        "pong\n",
        "CONNECT {\"verbose\":false}\r\n",
        "+OK\r\n",
    ];

    #[test]
    fn conversations_decode_alike_however_they_are_cut_or_damaged() {
        for seed in 0..1500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let count = rng.usize(1..8);
            let mut input: Vec<u8> = (0..count).flat_map(|_| OPS[rng.usize(..OPS.len())].bytes()).collect();
            assert_eq!(assert_cuts_do_not_matter(&input, seed), count, "seed {seed}");
            for _ in 0..3 {
                let (at, byte) = (rng.usize(..input.len()), *rng.choice(b" \t\r\n09ax\0\xff").unwrap());
                match rng.u8(..4) {
                    0 => input[at] = byte,
                    1 => _ = input.remove(at),
                    2 => input.insert(at, byte),
                    _ => _ = input.splice(at..at, vec![byte; rng.usize(..200)]),
                }
                assert_cuts_do_not_matter(&input, seed);
            }
        }
    }
}
