//! Decides when a quiet peer is pinged, and when it counts as stale.

use std::time::Instant;

pub struct Keepalive {
    check_at: Instant,
    unanswered: u32,
    /// The peer has shown life, or has been paused, since the last check.
    was_active: bool,
    has_been_pinged: bool,
}

/// What a check has found.
#[derive(Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    NeedsPing,
    Stale,
}

impl Keepalive {
    pub fn new(check_at: Instant) -> Self {
        Self { check_at, unanswered: 0, was_active: false, has_been_pinged: false }
    }

    pub fn check_at(&self) -> Instant {
        self.check_at
    }

    pub fn schedule_check(&mut self, at: Instant) {
        self.check_at = at;
    }

    #[inline]
    pub fn note_activity(&mut self) {
        self.was_active = true;
    }

    /// A `PONG` is no activity, so a peer that sends nothing else is pinged at every check.
    pub fn note_pong(&mut self) {
        self.unanswered = 0;
        self.was_active = false;
    }

    /// The first check always asks for a ping, so that the round-trip time becomes known.
    pub fn check(&mut self, unanswered_max: u32) -> Liveness {
        if std::mem::take(&mut self.was_active) && self.has_been_pinged {
            return Liveness::Alive;
        } else if self.unanswered >= unanswered_max {
            return Liveness::Stale;
        }
        self.unanswered += 1;
        self.has_been_pinged = true;
        Liveness::NeedsPing
    }
}

#[cfg(test)]
mod tests {
    use super::Liveness::*;
    use super::*;

    #[test]
    fn a_busy_peer_is_pinged_only_once() {
        let mut keepalive = Keepalive::new(Instant::now());
        let found = [(); 3].map(|()| {
            keepalive.note_activity();
            keepalive.check(2)
        });
        assert_eq!(found, [NeedsPing, Alive, Alive]);
    }

    #[test]
    fn a_quiet_peer_is_stale_once_it_has_left_the_most_pings_unanswered() {
        let mut keepalive = Keepalive::new(Instant::now());
        assert_eq!([(); 2].map(|()| keepalive.check(2)), [NeedsPing, NeedsPing]);
        keepalive.note_activity();
        keepalive.note_pong();
        assert_eq!([(); 3].map(|()| keepalive.check(2)), [NeedsPing, NeedsPing, Stale]);
    }
}
