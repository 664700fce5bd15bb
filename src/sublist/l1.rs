//! One shard's fixed-size cache of subjects. It decides which subjects have an entry; the resolver fills them.
//!
//! A subject gets an entry only when it comes a second time, and takes the place only of an entry that has gone unused
//! since the last attempt. A scan over subjects that never repeat therefore evicts nothing, and costs one cache line
//! per subject.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::CacheSizes;
use super::generations::{Generation, Stripe};
use super::l2::Handle;
use super::matches::Matches;
use crate::base::ids::AccountId;
use crate::base::short_bytes;

const WAYS: usize = 4;
/// Longer subjects are walked every time, which caps an entry's memory.
const SUBJECT_BYTES_MAX: usize = 512;
/// Each ack has a subject of its own. Its set has usually left the CPU's cache, and costs more to fetch than a walk does.
const NEVER_REPEATED: &[u8] = b"$JS.ACK.";

#[derive(Default)]
pub struct Entry {
    subject: SmallVec<[u8; 40]>,
    account: AccountId,
    pub stripe: Stripe,
    /// When the result was read. `None` until it has been.
    pub generation: Option<Generation>,
    /// Set if the result is a large one that is kept elsewhere.
    pub large: Option<Handle>,
    pub matches: Matches,
}

impl Entry {
    #[inline(always)]
    fn is_for(&self, account: AccountId, subject: &[u8]) -> bool {
        self.account == account && short_bytes::equal(&self.subject, subject)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Set {
    /// Fingerprints of the subjects that have entries; 0 marks a free way.
    tags: [u16; WAYS],
    entries: [u16; WAYS],
    /// Fingerprints of the latest subjects that were turned away.
    seen_once: [u16; WAYS],
    next_seen: u8,
    /// One bit per way, set by a hit.
    used: u8,
    hand: u8,
}

pub struct L1 {
    /// A power of two of them, or none when the cache is off.
    sets: Box<[Set]>,
    /// Grows to the cache's size as subjects are admitted, so that an idle shard pays for none.
    entries: Vec<Entry>,
    /// The entry that was found twice running. Publishers often repeat a subject, and a repeat needs no hashing.
    repeated: Option<usize>,
    last_found: usize,
    hasher: RandomState,
}

impl L1 {
    pub fn new(size: usize) -> Self {
        let is_valid = size == 0 || (size.is_power_of_two() && CacheSizes::L1_ENTRIES.contains(&size));
        assert!(is_valid, "the config is validated");
        Self {
            sets: vec![Set::default(); size / WAYS].into(),
            entries: Vec::with_capacity(size),
            repeated: None,
            last_found: 0,
            hasher: RandomState::default(),
        }
    }

    /// The place of the subject's entry, if it has one or has just earned one.
    #[inline(always)]
    pub fn find(&mut self, account: AccountId, subject: &[u8]) -> Option<usize> {
        if let Some(index) = self.repeated
            && self.entries[index].is_for(account, subject)
        {
            return Some(index);
        }
        self.repeated = None;
        if self.sets.is_empty() || subject.starts_with(NEVER_REPEATED) {
            return None;
        }
        let mut hasher = self.hasher.build_hasher();
        hasher.write(subject);
        hasher.write_u32(account.0);
        let hash = hasher.finish();
        let (set_index, tag) = (hash as usize & (self.sets.len() - 1), ((hash >> 48) as u16).max(1));
        let set = &mut self.sets[set_index];
        for way in 0..WAYS {
            if set.tags[way] == tag {
                let index = usize::from(set.entries[way]);
                if self.entries[index].is_for(account, subject) {
                    set.used |= 1 << way;
                    self.repeated = (std::mem::replace(&mut self.last_found, index) == index).then_some(index);
                    return Some(index);
                }
            }
        }
        if set.seen_once.contains(&tag) {
            return self.admit(set_index, tag, account, subject);
        }
        set.seen_once[usize::from(set.next_seen) % WAYS] = tag;
        set.next_seen = set.next_seen.wrapping_add(1);
        None
    }

    #[cold]
    fn admit(&mut self, set_index: usize, tag: u16, account: AccountId, subject: &[u8]) -> Option<usize> {
        if subject.len() > SUBJECT_BYTES_MAX {
            return None;
        }
        let set = &mut self.sets[set_index];
        let way = if let Some(free) = set.tags.iter().position(|&tag| tag == 0) {
            set.entries[free] = self.entries.len() as u16;
            self.entries.push(Entry::default());
            free
        } else {
            let way = usize::from(set.hand) % WAYS;
            set.hand = set.hand.wrapping_add(1);
            if set.used & (1 << way) != 0 {
                set.used &= !(1 << way);
                return None;
            }
            way
        };
        set.tags[way] = tag;
        set.used |= 1 << way;
        let index = usize::from(set.entries[way]);
        let entry = &mut self.entries[index];
        entry.subject.clear();
        entry.subject.extend_from_slice(subject);
        (entry.account, entry.generation) = (account, None);
        Some(index)
    }

    #[inline(always)]
    pub fn entry(&self, index: usize) -> &Entry {
        &self.entries[index]
    }

    pub fn entry_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }
}
