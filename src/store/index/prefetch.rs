//! Prefetches into the CPU's cache what is about to be looked up. This has no visible effect.
//!
//! Finding a subject's last message follows five pointers, and in a large stream each is a cache miss. Taking one step for
//! many subjects at a time lets those misses overlap.

use std::hint::black_box;

use super::block::place_from;
use super::messages::Found;
use crate::store::{Access, Store};

/// About as many cache misses as a core can have in flight.
pub const WARMED_AT_ONCE: usize = 16;
const CACHE_LINE_BYTES: usize = 64;
/// The hardware fetches the rest of a longer message by itself.
const CONTENT_BYTES_ENOUGH: usize = 256;
const COST_EACH: u32 = 400;

/// Follows one more pointer for each lookup that has not failed yet.
#[inline(always)]
fn step<T: Copy, U>(all: [Option<T>; WARMED_AT_ONCE], next: impl Fn(T) -> Option<U>) -> [Option<U>; WARMED_AT_ONCE] {
    black_box(all.map(|one| next(one?)))
}

impl Store {
    /// Prefetches the entry of each subject's last message, and also its record if the flag is set. Requests a read for
    /// whatever is only on disk.
    pub fn warm(&self, wanted: [Option<(&[u8], bool)>; WARMED_AT_ONCE]) {
        self.charge(wanted.iter().flatten().count() as u32 * COST_EACH);
        let hashed = step(wanted, |(text, is_read)| Some((self.subjects.hash(text), is_read)));
        let subjects = step(hashed, |(hash, is_read)| Some((self.subjects.guess(hash)?, is_read)));
        let lasts = step(subjects, |(subject, is_read)| Some((subject.last, subject.text.as_slice(), is_read)));
        step(lasts, |(_, text, _)| Some(text.first()? ^ text.last()?));
        let blocks = step(lasts, |(seq, _, is_read)| {
            let at = self.index.block_from(seq)?;
            Some((seq, at, self.index.entries(at).ok()?, is_read))
        });
        let found = step(blocks, |(seq, at, entries, is_read)| {
            let place = place_from(entries, seq);
            let entry = *entries.get(place)?;
            (self.index.block(at).is_live(place) && is_read).then_some(Found { entry, at, place })
        });
        let records = step(found, |found| self.unchecked_record(&found, Access::Single).ok());
        step(records, |(bytes, _)| {
            let lines = bytes[..bytes.len().min(CONTENT_BYTES_ENOUGH)].iter().step_by(CACHE_LINE_BYTES);
            Some(lines.fold(*bytes.last()?, |sum, byte| sum ^ byte))
        });
    }
}
