//! Keeps the room that is reserved for a stream's next checkpoint ahead of the data that the checkpoint would hold.
//!
//! It asks for more when half of its headroom is used, so a publish seldom waits, and gives back what it no longer needs.

use std::io;

use super::refusal::{REFUSAL_LASTS, Refusal};
use crate::base::time::SteadyTime;
use crate::store::disk::reserve::SpaceRequest;

/// Every request asks for this much more than the stream holds.
const STEP_BYTES: u64 = 1 << 10;
const HEADROOM_BYTES_MIN: u64 = 4 << 10;
/// Less than this is not worth giving back.
const SURPLUS_BYTES_MIN: u64 = 64 << 10;

#[derive(Default)]
pub struct CheckpointRoom {
    covered_bytes: u64,
    /// The next request is due when the size of the data leaves this range.
    settled: std::ops::Range<u64>,
    /// The room that a waiting message needs, or 0.
    needed_bytes: u64,
    /// The request that is under way.
    asked: Option<SpaceRequest>,
    answered_at: SteadyTime,
    refusal: Option<Refusal>,
}

fn headroom_for(held_bytes: u64) -> u64 {
    HEADROOM_BYTES_MIN.max(held_bytes / 4)
}

impl CheckpointRoom {
    #[inline]
    pub fn covers(&self, data_bytes: u64) -> bool {
        data_bytes <= self.covered_bytes
    }

    /// The refusal of the last request, if it was refused.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub fn note_freed(&mut self) {
        self.refusal.iter_mut().for_each(Refusal::lapse);
    }

    pub fn ask_for(&mut self, data_bytes: u64) {
        self.needed_bytes = self.needed_bytes.max(data_bytes);
    }

    /// Asks for room again, unless the last answer is recent.
    pub fn renew(&mut self, now: SteadyTime, held_bytes: u64) {
        if now >= self.answered_at + REFUSAL_LASTS {
            self.ask_for(held_bytes);
        }
    }

    /// Gives back the room that a stream with `held_bytes` of checkpoint data does not need.
    pub fn trim(&mut self, held_bytes: u64) {
        if self.covered_bytes > held_bytes + headroom_for(held_bytes) + SURPLUS_BYTES_MIN {
            self.ask_for(held_bytes);
        }
    }

    #[inline]
    pub fn poll_space_request(&mut self, held_bytes: u64) -> Option<SpaceRequest> {
        if self.asked.is_some() || self.needed_bytes == 0 && self.settled.contains(&held_bytes) {
            return None;
        }
        let needed_bytes = std::mem::take(&mut self.needed_bytes).max(held_bytes) + STEP_BYTES;
        self.asked = Some(SpaceRequest { held_bytes, needed_bytes, headroom_bytes: headroom_for(held_bytes) });
        self.asked
    }

    pub fn handle_answer(&mut self, now: SteadyTime, covered_bytes: io::Result<u64>) {
        let SpaceRequest { held_bytes, .. } = self.asked.take().expect("an answer follows a request");
        let ask_at = match covered_bytes {
            Ok(covered_bytes) => {
                self.covered_bytes = covered_bytes;
                self.refusal = None;
                held_bytes.midpoint(covered_bytes)
            }
            Err(error) => {
                self.refusal = Some(Refusal::after(self.refusal.as_ref(), now, &error));
                held_bytes + headroom_for(held_bytes) / 4
            }
        };
        self.settled = (held_bytes / 2).saturating_sub(SURPLUS_BYTES_MIN)..ask_at;
        self.answered_at = now;
        // A message that still waits asks again.
        self.needed_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Grants any request in full, and returns whether there was one.
    fn follow(room: &mut CheckpointRoom, held_bytes: u64) -> bool {
        let Some(request) = room.poll_space_request(held_bytes) else { return false };
        room.handle_answer(SteadyTime::ZERO, Ok(request.needed_bytes + request.headroom_bytes));
        true
    }

    #[test]
    fn it_stays_ahead_of_growth_with_few_requests_and_gives_back_after_a_purge() {
        let (mut room, mut requests) = (CheckpointRoom::default(), 0);
        for held_bytes in (1000..100_000_000).step_by(1000) {
            requests += u32::from(follow(&mut room, held_bytes));
            assert!(room.covers(held_bytes + 1000));
        }
        assert!(requests < 100, "{requests}");
        assert!(follow(&mut room, 1000) && !room.covers(10_000));
    }

    #[test]
    fn a_refusal_leaves_the_last_grant_and_is_not_repeated_unasked() {
        let mut room = CheckpointRoom::default();
        follow(&mut room, 100_000);
        room.poll_space_request(120_000).unwrap();
        room.handle_answer(SteadyTime::ZERO, Err(io::ErrorKind::StorageFull.into()));
        assert!(room.covers(125_000) && room.refusal().is_some() && room.poll_space_request(120_000).is_none());
        room.ask_for(130_000);
        assert!(follow(&mut room, 120_000) && room.covers(130_000) && room.refusal().is_none());
    }
}
