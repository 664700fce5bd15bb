//! What follows from how fast a client reads: pausing its publishers, or cutting it off.
//!
//! A subscriber above 75% of `max_pending` that still reads is marked congested, and its publishers pause. One that
//! has taken nothing for `FROZEN_AFTER` slows nobody, and goes at `max_pending` or `write_deadline`.
//!
//! With `write_timeout: close`, what waits when a socket fills must all leave within `write_deadline`. With `retry`,
//! each such period in which it takes anything earns another.

use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::connections::Connections;
use super::{Blocked, Linger, Period, Phase};
use crate::base::ids::{ConnAddr, ConnId};
use crate::config::WriteTimeout;
use crate::protocol::CloseReason;
use crate::shard::Sent;

const FROZEN_AFTER: Duration = Duration::from_millis(100);
/// The kernel calls a socket writable only once a third of its buffer is free, which can take a steady reader longer
/// than `FROZEN_AFTER`. Trying a send now and then tells such a reader from one that has stopped.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const FROZEN_RETRY_AFTER: Duration = Duration::from_millis(250);
/// A closing connection that takes nothing for this long is given up, so that it cannot hold up a shutdown.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

/// How often a lingering connection is looked at, and so the least that it waits for the client to close too.
const LINGER_CHECK: Duration = Duration::from_millis(250);

impl Connections {
    /// Call after adding to an open connection's output.
    pub fn output_grew(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        if conn.output.len() > self.limits.max_pending {
            conn.close_reason.get_or_insert(CloseReason::SlowConsumerPendingBytes);
            info!("{conn} - Slow Consumer Detected: MaxPending of {} Exceeded", self.limits.max_pending);
            return self.enter(id, Phase::Closed);
        }
        if conn.blocked.is_none() {
            self.flush_soon(id);
        }
        self.update_congestion(id);
    }

    pub fn flush_soon(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        if !conn.is_flush_due && conn.has_unsent() {
            conn.is_flush_due = true;
            self.flush_due.push(id);
        }
    }

    pub fn handle_sent(&mut self, id: ConnId, sent: Sent) {
        self.count_delivered(id);
        let conn = &mut self.table[id.index()];
        if let Sent::All(len) | Sent::Full(len) = sent {
            match &mut conn.link {
                None => conn.output.consume(len, &mut self.buffers),
                Some(link) => link.consume(len, &mut self.workspace),
            }
            self.probe.note_send(len);
            if !conn.timesheets.is_empty() {
                self.finish_timesheets(id);
            }
        }
        let conn = &mut self.table[id.index()];
        match sent {
            Sent::All(len) => {
                // One send may offer only part of what waits, as a link's always does, so the debt can outlast it.
                let keeps_periods = self.limits.write_timeout != WriteTimeout::Default;
                let period =
                    conn.blocked.filter(|_| keeps_periods && conn.has_unsent()).and_then(|it| it.period.after(len));
                conn.blocked = period.map(|period| Blocked {
                    since: self.now,
                    retry_at: self.now + RETRY_AFTER,
                    is_frozen: false,
                    period,
                });
                self.flush_soon(id);
                self.finish_if_flushed(id);
            }
            Sent::Full(len) => self.handle_full_socket(id, len),
            Sent::Failed(error) => {
                debug!("{conn} - Error sending: {error}");
                conn.close_reason.get_or_insert(CloseReason::WriteError);
                let phase = if conn.takes_input() { Phase::Unreachable } else { Phase::Closed };
                self.enter(id, phase);
            }
        }
        self.update_congestion(id);
    }

    fn handle_full_socket(&mut self, id: ConnId, taken_len: usize) {
        let conn = &mut self.table[id.index()];
        let (deadline, pending) = (self.limits.write_deadline, conn.unsent_len());
        let since = conn.blocked.filter(|_| taken_len == 0).map_or(self.now, |blocked| blocked.since);
        let fresh = Period { ends_at: self.now + deadline, owed_bytes: pending, has_taken_any: taken_len > 0 };
        let mut period = conn.blocked.map_or(fresh, |blocked| blocked.period.after(taken_len).unwrap_or(fresh));
        let give_up_at = match self.limits.write_timeout {
            _ if !conn.takes_output() => since + deadline.min(CLOSING_PATIENCE),
            WriteTimeout::Default => since + deadline,
            WriteTimeout::Retry if self.now >= period.ends_at && period.has_taken_any => {
                info!(
                    "{conn} - Slow Consumer State: WriteDeadline of {deadline:?} exceeded with {pending} bytes waiting"
                );
                period = Period { has_taken_any: false, ..fresh };
                period.ends_at
            }
            WriteTimeout::Close | WriteTimeout::Retry => period.ends_at,
        };
        if self.now >= give_up_at {
            conn.close_reason.get_or_insert(CloseReason::SlowConsumerWriteDeadline);
            let waited = if conn.takes_output() { deadline } else { give_up_at - since };
            info!("{conn} - Slow Consumer Detected: WriteDeadline of {waited:?} exceeded with {pending} bytes waiting");
            return self.enter(id, Phase::Closed);
        }
        let is_frozen = self.now >= since + FROZEN_AFTER;
        let retry_at = give_up_at.min(self.now + if is_frozen { FROZEN_RETRY_AFTER } else { RETRY_AFTER });
        conn.blocked = Some(Blocked { since, retry_at, is_frozen, period });
        self.reschedule(id);
    }

    pub fn linger(&mut self, id: ConnId, deadline: Instant, unacknowledged_bytes: usize, progress_at: Instant) {
        self.table[id.index()].input.discarded_bytes = 0;
        let check_at = Some(self.now + LINGER_CHECK);
        self.enter(id, Phase::Lingering(Linger { deadline, check_at, unacknowledged_bytes, progress_at }));
    }

    /// Keeps a connection lingering for as long as its client is still taking what the kernel holds.
    pub fn handle_unacknowledged(&mut self, id: ConnId, bytes: usize) {
        let Phase::Lingering(linger) = self.table[id.index()].phase else { return };
        let progress_at = if bytes < linger.unacknowledged_bytes { self.now } else { linger.progress_at };
        if bytes == 0 || self.now >= linger.deadline.min(progress_at + CLOSING_PATIENCE) {
            self.enter(id, Phase::Closed);
        } else {
            self.linger(id, linger.deadline, bytes, progress_at);
        }
    }

    #[inline]
    pub fn update_congestion(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        let is_congested = conn.output.len() > self.congested_above_bytes
            && conn.takes_output()
            && !conn.blocked.is_some_and(|blocked| blocked.is_frozen)
            && !self.limits.no_fast_producer_stall;
        if conn.is_congested != is_congested {
            conn.is_congested = is_congested;
            self.shared.rings.set_congested(self.id, id, is_congested);
        }
        let is_backlogged =
            self.backlogged_above_bytes.is_some_and(|bytes| conn.output.len() > bytes || conn.blocked.is_some());
        if conn.is_backlogged != is_backlogged {
            conn.is_backlogged = is_backlogged;
            self.shared.rings.set_backlogged(self.id, id, is_backlogged);
        }
    }

    /// Whether consumers should wait before they deliver more to this connection, on any shard.
    #[inline]
    pub fn is_backlogged(&self, conn: ConnAddr) -> bool {
        self.shared.rings.is_backlogged(conn)
    }
}

impl Period {
    /// The next `plain_len` bytes have become `wire_len`, by framing or compression, and the socket counts those.
    pub fn note_wrapped(&mut self, plain_len: usize, wire_len: usize) {
        let owed_len = self.owed_bytes.min(plain_len);
        self.owed_bytes = self.owed_bytes - owed_len + (owed_len * wire_len).div_ceil(plain_len);
    }

    /// `None` once all that it owed is sent.
    fn after(self, taken_len: usize) -> Option<Self> {
        let owed_bytes = self.owed_bytes.checked_sub(taken_len).filter(|&owed| owed > 0)?;
        Some(Self { owed_bytes, has_taken_any: self.has_taken_any || taken_len > 0, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_in_the_bytes_that_it_was_wrapped_into() {
        for (owed_bytes, wire_len, expected) in [(3000, 100, 2100), (500, 100, 50), (1, 100, 1), (1000, 1022, 1022)] {
            let mut period = Period { ends_at: Instant::now(), owed_bytes, has_taken_any: false };
            period.note_wrapped(1000, wire_len);
            assert!(period.after(expected - 1).is_some() && period.after(expected).is_none());
        }
    }
}
