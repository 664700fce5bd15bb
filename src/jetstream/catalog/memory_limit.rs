//! Holds the memory that streams really take to the server's default limit, so that a publish is refused before the
//! kernel ends the broker. A file stream counts with its subjects and its ids.
//!
//! A limit that the config sets is about the messages' bytes alone, as in nats-server. Small messages take several times
//! their bytes, so that counting cannot guard a limit which stands for the machine's memory.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

/// Beyond the limit and this part of it more, even a publish that replaces a message is refused.
const MARGIN_DIVISOR: u64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pressure {
    Below,
    /// A stream may replace its messages, and may not grow.
    AtLimit,
    /// Streams that only replace have grown all the same, by their ids or by the gaps between their messages.
    Beyond,
}

pub struct MemoryLimit {
    bytes_max: Option<u64>,
    /// Each stream adds its change once per turn.
    used_bytes: CachePadded<AtomicU64>,
}

impl MemoryLimit {
    pub fn new(bytes_max: Option<u64>) -> Self {
        Self { bytes_max, used_bytes: CachePadded::default() }
    }

    /// What it would be if a stream that last reported `before` took `now`.
    #[inline]
    pub fn pressure(&self, before: u64, now: u64) -> Pressure {
        let Some(bytes_max) = self.bytes_max else { return Pressure::Below };
        let used_bytes = (self.used_bytes.load(Ordering::Relaxed) + now).saturating_sub(before);
        match used_bytes.saturating_sub(bytes_max) {
            0 => Pressure::Below,
            excess if excess <= bytes_max / MARGIN_DIVISOR => Pressure::AtLimit,
            _ => Pressure::Beyond,
        }
    }

    /// Goes by what the streams have reported.
    #[inline]
    pub fn is_beyond_margin(&self) -> bool {
        self.pressure(0, 0) == Pressure::Beyond
    }

    pub fn report(&self, before: u64, now: u64) {
        if before != now {
            self.used_bytes.fetch_add(now.wrapping_sub(before), Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_counts_with_the_others_and_in_place_of_its_last_report() {
        let limit = MemoryLimit::new(Some(800));
        limit.report(0, 500);
        limit.report(0, 400);
        limit.report(400, 200);
        let pressures = [300, 301, 400, 401].map(|now| limit.pressure(200, now));
        assert_eq!(pressures, [Pressure::Below, Pressure::AtLimit, Pressure::AtLimit, Pressure::Beyond]);
        assert_eq!(MemoryLimit::new(None).pressure(0, 1 << 60), Pressure::Below);
    }
}
