//! What a load's messages hold: their headers, and a payload whose size follows from the message's number. So a
//! receiver knows what each message must look like.

use std::io::Write;

use super::Fault;
use crate::protocol::headers::HeaderBlock;
use crate::protocol::server_op::Message;
use crate::tools::bench::scenario::Scenario;

/// A spread of sizes repeats after this many messages. It is prime, so that no rotation of subjects falls in step.
const SPREAD_SIZES: usize = 1021;

pub struct Body {
    /// A whole header block, or empty.
    headers: Vec<u8>,
    /// One payload size, or `SPREAD_SIZES` of them.
    sizes: Box<[u32]>,
}

impl Body {
    pub fn of(scenario: &Scenario) -> Self {
        let (least, most) = (scenario.size.0, scenario.largest_size());
        let body = if most > least { Self::spread(least, most, scenario.seed) } else { Self::plain(least) };
        body.with_fields(scenario.headers.fields().as_bytes())
    }

    /// Payloads of one size, without headers.
    pub fn plain(size: usize) -> Self {
        Self { headers: Vec::new(), sizes: [size as u32].into() }
    }

    /// Even steps on a logarithmic scale, so that every seed has the same sizes, in another order.
    pub fn spread(least: usize, most: usize, seed: u64) -> Self {
        let size =
            |step: usize| least as f64 * (most as f64 / least as f64).powf(step as f64 / (SPREAD_SIZES - 1) as f64);
        let mut sizes: Box<[u32]> = (0..SPREAD_SIZES).map(|step| size(step).round() as u32).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut sizes);
        Self { headers: Vec::new(), sizes }
    }

    /// The same with these header lines last.
    pub fn with_fields(&self, fields: &[u8]) -> Self {
        let start = self.headers.strip_suffix(b"\r\n").unwrap_or(b"NATS/1.0\r\n");
        let headers = if fields.is_empty() { self.headers.clone() } else { [start, fields, b"\r\n"].concat() };
        Self { headers, sizes: self.sizes.clone() }
    }

    #[inline(always)]
    pub fn headers(&self) -> &[u8] {
        &self.headers
    }

    #[inline(always)]
    pub fn size(&self, seq: u64) -> usize {
        self.fixed_size().unwrap_or_else(|| self.sizes[(seq % SPREAD_SIZES as u64) as usize] as usize)
    }

    /// The size of every payload, unless they are spread.
    #[inline(always)]
    pub fn fixed_size(&self) -> Option<usize> {
        if let [size] = *self.sizes { Some(size as usize) } else { None }
    }

    /// The mean of what follows a control line: the headers, the payload and a line end.
    pub fn mean_len(&self) -> usize {
        self.headers.len() + self.sizes.iter().map(|&size| size as usize).sum::<usize>() / self.sizes.len() + 2
    }

    /// What stands before `PUB` or `MSG`.
    pub fn op_prefix(&self) -> &'static str {
        if self.headers.is_empty() { "" } else { "H" }
    }

    /// Ends a control line with the lengths of a message whose payload has this size.
    #[inline]
    pub fn push_lengths(&self, line: &mut Vec<u8>, size: usize) {
        let mut digits = itoa::Buffer::new();
        if !self.headers.is_empty() {
            line.push(b' ');
            line.extend_from_slice(digits.format(self.headers.len()).as_bytes());
        }
        line.push(b' ');
        line.extend_from_slice(digits.format(self.headers.len() + size).as_bytes());
        line.extend_from_slice(b"\r\n");
    }

    /// The line that delivers the first message.
    pub fn push_delivery_line(&self, line: &mut Vec<u8>, subject: &[u8], sid: usize) {
        line.extend([self.op_prefix().as_bytes(), b"MSG ", subject].into_iter().flatten());
        write!(line, " {sid}").expect("a Vec takes every write");
        self.push_lengths(line, self.size(0));
    }

    /// Checks the size and the headers of message `seq`. A server may add headers of its own.
    #[inline]
    pub fn check(&self, seq: u64, message: &Message) -> Result<(), Fault> {
        Fault::check_part(message.payload.len() == self.size(seq), seq, "size")?;
        let has_every_field = || {
            HeaderBlock(&self.headers).lines().all(|own| HeaderBlock(message.headers).lines().any(|line| line == own))
        };
        Fault::check_part(
            self.headers.is_empty() || message.headers == self.headers || has_every_field(),
            seq,
            "headers",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::units::Bytes;

    #[test]
    fn a_spread_gives_each_doubling_the_same_share_in_an_order_that_follows_the_seed() {
        let scenario = |seed| Scenario { size: Bytes(64), size_max: Some(Bytes(1024)), seed, ..Scenario::default() };
        let sizes = Body::of(&scenario(1)).sizes;
        assert_eq!((sizes.iter().min(), sizes.iter().max()), (Some(&64), Some(&1024)));
        for least in [64, 128, 256, 512] {
            let count = sizes.iter().filter(|&size| (least..2 * least).contains(size)).count();
            assert!(count.abs_diff(SPREAD_SIZES / 4) <= 3, "{count} from {least}");
        }
        assert!(sizes == Body::of(&scenario(1)).sizes && sizes != Body::of(&scenario(2)).sizes);
        assert!(Body::of(&scenario(1)).mean_len().abs_diff(scenario(1).mean_size()) <= 3);
    }

    #[test]
    fn a_message_may_gain_headers_and_must_not_lose_any() {
        let body = Body::plain(2).with_fields(b"A: 1\r\n").with_fields(b"B: 2\r\n");
        assert_eq!(body.headers(), b"NATS/1.0\r\nA: 1\r\nB: 2\r\n\r\n");
        let is_accepted = |headers: &[u8], payload: &[u8]| {
            body.check(0, &Message { subject: b"s", sid: b"1", reply: None, headers, payload }).is_ok()
        };
        assert!(is_accepted(body.headers(), b"..") && is_accepted(b"NATS/1.0\r\nB: 2\r\nC: 3\r\nA: 1\r\n\r\n", b".."));
        assert!(!is_accepted(b"NATS/1.0\r\nA: 1\r\nB: 3\r\n\r\n", b"..") && !is_accepted(b"", b".."));
        assert!(!is_accepted(body.headers(), b"."));
    }
}
