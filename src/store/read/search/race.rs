//! Alternates between two strategies for one search, so that it costs about twice what the better one does.
//!
//! Going by subject is quick if few subjects match, and scanning the messages is quick if many do. Only trying shows
//! which is the case.

use std::borrow::Borrow;

use crate::store::{Store, Wait};

/// The budget that one side may use before the other has its turn.
const SHARE: u32 = 2_000;
/// A scan looks at this many messages at a time, so that it keeps to its share.
pub const SCAN_STEP: usize = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Side {
    #[default]
    Subjects,
    Scan,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Race {
    side: Side,
    /// A read costs more than a share, so the side that waited for one gets only one more step.
    has_waited_for_read: bool,
}

impl Race {
    /// `go_on` must keep each side's progress when it returns [`Wait`].
    pub fn run<S: Borrow<Store>, T>(
        &mut self,
        store: &mut S,
        mut go_on: impl FnMut(&mut S, Side) -> Result<T, Wait>,
    ) -> Result<T, Wait> {
        loop {
            let before: &Store = (*store).borrow();
            before.spend(0)?;
            let withheld = before.withhold_beyond(if self.has_waited_for_read { 1 } else { SHARE });
            let outcome = go_on(store, self.side);
            let after: &Store = (*store).borrow();
            self.has_waited_for_read = outcome.is_err() && !after.is_spent();
            after.grant(withheld);
            if outcome.is_ok() || self.has_waited_for_read {
                return outcome;
            }
            self.side = if self.side == Side::Subjects { Side::Scan } else { Side::Subjects };
        }
    }
}
