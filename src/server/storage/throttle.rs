//! Keeps a repeated task whose cost follows the size of the store to a small share of one CPU.

use std::time::Instant;

/// A task rests for this many times as long as it ran.
const REST_PER_RUN: u32 = 50;

#[derive(Default)]
pub struct Throttle {
    rests_until: Option<Instant>,
}

impl Throttle {
    pub fn allows(&self, now: Instant) -> bool {
        self.rests_until.is_none_or(|until| now >= until)
    }

    pub fn note_run(&mut self, began: Instant, ended: Instant) {
        self.rests_until = Some(ended + (ended - began) * REST_PER_RUN);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_longer_run_means_a_longer_rest() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert!(throttle.allows(start));
        throttle.note_run(start, at(2));
        assert_eq!([throttle.allows(at(101)), throttle.allows(at(102))], [false, true]);
    }
}
