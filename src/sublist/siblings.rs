//! One shard's cache for **siblings**: subjects that differ only in their last token, such as `orders.eu.<id>`.
//!
//! All siblings have the same matches, except for those whose last token some filter spells out. So one entry for their
//! **parent** holds those matches, and a Bloom filter of the tokens that it must not answer for.
//!
//! Only subjects that L1 has missed teach it, and it is asked first only while it keeps having the answer.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::generations::{Generation, Generations, Stripe};
use super::matches::Matches;
use crate::base::ids::AccountId;
use crate::base::short_bytes;

const SLOTS: usize = 1024;
const PARENT_BYTES_MAX: usize = 512;
const FILTER_BITS: usize = 2048;
/// A parent with more tokens that filters spell out answers for none, since its Bloom filter would be too full.
pub const TOKENS_MAX: usize = 512;
/// A parent gets an entry, or has its outdated one filled again, after this many misses. That pays for listing its tokens.
const MISSES_BEFORE_FILL: u8 = 64;
/// After this many subjects in a row that it had no answer for, the cache is no longer asked first.
const CREDIT_MAX: u8 = 8;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The entry's index plus one, or 0.
    entry: u16,
    /// A fingerprint of the parent that `misses` counts for.
    candidate: u8,
    misses: u8,
}

#[derive(Default)]
pub struct Entry {
    parent: SmallVec<[u8; 40]>,
    account: AccountId,
    stripe: Stripe,
    /// From before the tokens were listed. `matches` were read later still.
    generation: Generation,
    has_matches: bool,
    pub matches: Matches,
    tokens: [u64; FILTER_BITS / 64],
}

/// What the cache has for a subject.
pub enum Lookup {
    Hit(usize),
    /// This entry is to get the subject's matches, through [`Siblings::settle`].
    Unfilled(usize),
    /// The subject's parent has earned an entry, which [`Siblings::admit`] gives it.
    Earned,
    Miss,
}

pub struct Siblings {
    /// Empty when the cache is off.
    slots: Box<[Slot]>,
    entries: Vec<Entry>,
    credit: u8,
    hasher: RandomState,
}

/// A subject's parent and its last token.
#[inline(always)]
pub fn split(subject: &[u8]) -> Option<(&[u8], &[u8])> {
    let dot = subject.iter().rposition(|&byte| byte == b'.')?;
    (dot + 1 < subject.len() && dot <= PARENT_BYTES_MAX).then(|| (&subject[..dot], &subject[dot + 1..]))
}

/// A token's word in a Bloom filter, and its two bits there.
#[inline(always)]
fn bits_of(hasher: &RandomState, token: &[u8]) -> (usize, u64) {
    let mut hasher = hasher.build_hasher();
    hasher.write(token);
    let hash = hasher.finish();
    ((hash >> 32) as usize % (FILTER_BITS / 64), 1 << (hash % 64) | 1 << (hash >> 58))
}

impl Siblings {
    pub fn new(is_on: bool) -> Self {
        let slots = if is_on { SLOTS } else { 0 };
        let (entries, hasher) = (Vec::with_capacity(slots), RandomState::default());
        Self { slots: vec![Slot::default(); slots].into(), entries, credit: 0, hasher }
    }

    #[inline(always)]
    pub fn is_asked_first(&self) -> bool {
        self.credit > 0
    }

    #[inline(always)]
    fn hash(&self, account: AccountId, parent: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(parent);
        hasher.write_u32(account.0);
        hasher.finish()
    }

    #[inline(always)]
    pub fn find(&mut self, account: AccountId, subject: &[u8], generations: &Generations) -> Lookup {
        self.credit = self.credit.saturating_sub(1);
        let Some((parent, token)) = split(subject) else { return Lookup::Miss };
        let hash = self.hash(account, parent);
        let Some(slot) = self.slots.get_mut(hash as usize % SLOTS) else { return Lookup::Miss };
        let index = usize::from(slot.entry).wrapping_sub(1);
        if let Some(entry) = self.entries.get(index)
            && entry.account == account
            && short_bytes::equal(&entry.parent, parent)
            && entry.generation == generations.current(entry.stripe)
        {
            slot.misses = 0;
            let (word, bits) = bits_of(&self.hasher, token);
            if entry.tokens[word] & bits == bits {
                return Lookup::Miss;
            } else if !entry.has_matches {
                return Lookup::Unfilled(index);
            }
            self.credit = CREDIT_MAX;
            return Lookup::Hit(index);
        }
        let candidate = (hash >> 56) as u8;
        slot.misses = if std::mem::replace(&mut slot.candidate, candidate) == candidate { slot.misses + 1 } else { 1 };
        if slot.misses < MISSES_BEFORE_FILL {
            return Lookup::Miss;
        }
        slot.misses = 0;
        Lookup::Earned
    }

    /// Gives a parent the entry of its slot. `list_tokens` passes on each last token that a filter spells out under the
    /// parent, and returns false if there are over [`TOKENS_MAX`].
    #[cold]
    pub fn admit(
        &mut self,
        (account, parent): (AccountId, &[u8]),
        generations: &Generations,
        list_tokens: impl FnOnce(&mut dyn FnMut(&[u8])) -> bool,
    ) {
        let stripe = generations.stripe(account, parent);
        let generation = generations.current(stripe);
        let mut tokens = [0; FILTER_BITS / 64];
        if !list_tokens(&mut |token| {
            let (word, bits) = bits_of(&self.hasher, token);
            tokens[word] |= bits;
        }) {
            tokens.fill(u64::MAX);
        }
        let slot_index = self.hash(account, parent) as usize % SLOTS;
        let slot = &mut self.slots[slot_index];
        if slot.entry == 0 {
            self.entries.push(Entry::default());
            slot.entry = self.entries.len() as u16;
        }
        let entry = &mut self.entries[usize::from(slot.entry) - 1];
        let (mut text, matches) = (std::mem::take(&mut entry.parent), std::mem::take(&mut entry.matches));
        text.clear();
        text.extend_from_slice(parent);
        *entry = Entry { parent: text, account, stripe, generation, has_matches: false, matches, tokens };
    }

    /// Call after a walk into the matches of an entry that was unfilled. One that could not hold them answers for nothing.
    pub fn settle(&mut self, index: usize, holds_matches: bool) {
        let entry = &mut self.entries[index];
        entry.has_matches = holds_matches;
        if !holds_matches {
            entry.tokens.fill(u64::MAX);
        }
    }

    #[inline(always)]
    pub fn entry(&self, index: usize) -> &Entry {
        &self.entries[index]
    }

    pub fn entry_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }
}
