//! Follows how a socket takes its output, and decides when a reader that is too slow must be given up.
//!
//! By default that is a reader that takes nothing for `write_deadline`. With `write_timeout: close`, all that waits when
//! the socket fills must leave within `write_deadline`. With `retry`, each such period in which the socket takes
//! anything earns another.

use std::time::{Duration, Instant};

use crate::config::{Limits, WriteTimeout};

/// A reader that has taken nothing for this long no longer slows its publishers.
const FROZEN_AFTER: Duration = Duration::from_millis(100);
/// The kernel calls a socket writable only once a third of its buffer is free, which can take a steady reader longer
/// than `FROZEN_AFTER`. Trying a send now and then tells such a reader from one that has stopped.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const FROZEN_RETRY_AFTER: Duration = Duration::from_millis(250);
/// A closing connection that takes nothing for this long is given up, so that it cannot hold up a shutdown.
pub const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SendState {
    /// The connection is in the shard's list of those to flush.
    is_flush_due: bool,
    /// Set while the socket is full, and with a `write_timeout` until what waited then has left.
    blocked: Option<Blocked>,
    /// The connection's publishers have been asked to pause.
    is_congested: bool,
    /// Consumers have been asked to wait with their deliveries to the connection.
    is_backlogged: bool,
}

#[derive(Clone, Copy)]
struct Blocked {
    /// When the socket last took anything.
    since: Instant,
    retry_at: Instant,
    is_frozen: bool,
    period: Period,
}

/// One `write_deadline` of a full socket.
#[derive(Clone, Copy)]
struct Period {
    ends_at: Instant,
    /// How much of what waited when the period began is still unsent.
    owed_bytes: usize,
    has_taken_any: bool,
}

/// A send that found the socket full.
pub struct FullSend {
    pub taken_len: usize,
    pub unsent_len: usize,
    pub is_closing: bool,
}

/// What follows from a full socket.
#[derive(Debug, PartialEq, Eq)]
pub enum FullSocketAction {
    Wait,
    /// The reader has missed `write_deadline`, and has earned another period.
    Extended,
    GiveUp {
        waited: Duration,
    },
}

impl SendState {
    /// Returns whether the connection must be added to the list of those to flush.
    #[inline]
    pub fn begin_flush(&mut self) -> bool {
        !std::mem::replace(&mut self.is_flush_due, true)
    }

    #[inline]
    pub fn end_flush(&mut self) {
        self.is_flush_due = false;
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.blocked.as_ref().is_some_and(|blocked| blocked.is_frozen)
    }

    /// When to try a full socket again; `None` if it is not full, or is about to be tried anyway.
    pub fn retry_at(&self) -> Option<Instant> {
        self.blocked.filter(|_| !self.is_flush_due).map(|blocked| blocked.retry_at)
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Returns whether that is a change.
    #[inline]
    pub fn set_congested(&mut self, is_congested: bool) -> bool {
        std::mem::replace(&mut self.is_congested, is_congested) != is_congested
    }

    /// Returns whether that is a change.
    #[inline]
    pub fn set_backlogged(&mut self, is_backlogged: bool) -> bool {
        std::mem::replace(&mut self.is_backlogged, is_backlogged) != is_backlogged
    }

    /// Call when the waiting output has been discarded.
    pub fn unblock(&mut self) {
        self.blocked = None;
    }

    /// The socket has taken all `len` bytes that it was offered. One send may offer only part of what waits, as a
    /// transport's always does, so a period can outlast it.
    #[inline]
    pub fn handle_complete_send(&mut self, now: Instant, len: usize, has_unsent: bool, limits: &Limits) {
        if let Some(blocked) = self.blocked {
            let keeps_period = has_unsent && limits.write_timeout != WriteTimeout::Default;
            let period = blocked.period.after(len).filter(|_| keeps_period);
            self.blocked =
                period.map(|period| Blocked { since: now, retry_at: now + RETRY_AFTER, is_frozen: false, period });
        }
    }

    pub fn handle_full_send(&mut self, now: Instant, send: FullSend, limits: &Limits) -> FullSocketAction {
        let (FullSend { taken_len, unsent_len, is_closing }, deadline) = (send, limits.write_deadline);
        let since = self.blocked.filter(|_| taken_len == 0).map_or(now, |blocked| blocked.since);
        let fresh = Period { ends_at: now + deadline, owed_bytes: unsent_len, has_taken_any: taken_len > 0 };
        let mut period = self.blocked.and_then(|blocked| blocked.period.after(taken_len)).unwrap_or(fresh);
        let mut patience = FullSocketAction::Wait;
        let give_up_at = match limits.write_timeout {
            _ if is_closing => since + deadline.min(CLOSING_PATIENCE),
            WriteTimeout::Default => since + deadline,
            WriteTimeout::Retry if now >= period.ends_at && period.has_taken_any => {
                patience = FullSocketAction::Extended;
                period = Period { has_taken_any: false, ..fresh };
                period.ends_at
            }
            WriteTimeout::Close | WriteTimeout::Retry => period.ends_at,
        };
        if now >= give_up_at {
            return FullSocketAction::GiveUp { waited: if is_closing { give_up_at - since } else { deadline } };
        }
        let is_frozen = now >= since + FROZEN_AFTER;
        let retry_at = give_up_at.min(now + if is_frozen { FROZEN_RETRY_AFTER } else { RETRY_AFTER });
        self.blocked = Some(Blocked { since, retry_at, is_frozen, period });
        patience
    }

    /// A transport has made `wire_len` bytes of the next `plain_len`, and the socket counts the former.
    pub fn note_wrapped(&mut self, plain_len: usize, wire_len: usize) {
        if let Some(blocked) = &mut self.blocked {
            blocked.period.note_wrapped(plain_len, wire_len);
        }
    }
}

impl Period {
    fn note_wrapped(&mut self, plain_len: usize, wire_len: usize) {
        let owed_len = self.owed_bytes.min(plain_len);
        self.owed_bytes = self.owed_bytes - owed_len + (owed_len * wire_len).div_ceil(plain_len);
    }

    /// Returns `None` once all that the period owed is sent.
    fn after(self, taken_len: usize) -> Option<Self> {
        let owed_bytes = self.owed_bytes.checked_sub(taken_len).filter(|&owed| owed > 0)?;
        Some(Self { owed_bytes, has_taken_any: self.has_taken_any || taken_len > 0, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::FullSocketAction::*;
    use super::*;

    const DEADLINE: Duration = Duration::from_secs(10);

    /// A full socket with 1,000 bytes waiting takes these many bytes, one send every half deadline.
    fn outcomes<const N: usize>(write_timeout: WriteTimeout, taken_lens: [usize; N]) -> [FullSocketAction; N] {
        let limits = Limits { write_deadline: DEADLINE, write_timeout, ..Limits::default() };
        let (mut state, mut now) = (SendState::default(), Instant::now());
        taken_lens.map(|taken_len| {
            now += DEADLINE / 2;
            state.handle_full_send(now, FullSend { taken_len, unsent_len: 1000, is_closing: false }, &limits)
        })
    }

    #[test]
    fn write_timeout_decides_what_a_trickle_earns() {
        let give_up = || GiveUp { waited: DEADLINE };
        assert_eq!(outcomes(WriteTimeout::Default, [1, 1, 1, 0, 0]), [Wait, Wait, Wait, Wait, give_up()]);
        assert_eq!(outcomes(WriteTimeout::Close, [1, 1, 1]), [Wait, Wait, give_up()]);
        assert_eq!(outcomes(WriteTimeout::Retry, [1, 1, 1, 0, 0]), [Wait, Wait, Extended, Wait, give_up()]);
    }

    #[test]
    fn a_reader_is_frozen_only_while_it_takes_nothing() {
        let (mut state, start) = (SendState::default(), Instant::now());
        let frozen = [(0, 0), (1, 0), (2, 1)].map(|(steps, taken_len)| {
            let send = FullSend { taken_len, unsent_len: 1000, is_closing: false };
            state.handle_full_send(start + FROZEN_AFTER * steps, send, &Limits::default());
            state.is_frozen()
        });
        assert_eq!(frozen, [false, true, false]);
    }

    #[test]
    fn a_debt_is_paid_in_the_bytes_that_it_was_wrapped_into() {
        for (owed_bytes, wire_len, expected) in [(3000, 100, 2100), (500, 100, 50), (1, 100, 1), (1000, 1022, 1022)] {
            let mut period = Period { ends_at: Instant::now(), owed_bytes, has_taken_any: false };
            period.note_wrapped(1000, wire_len);
            assert!(period.after(expected - 1).is_some() && period.after(expected).is_none());
        }
    }
}
