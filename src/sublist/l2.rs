//! Match results that are costly to build, shared between shards and between subjects. Nobody ever waits for one.
//!
//! A result is known by the filters that it was built from and their versions, not by a subject. So a million subjects
//! under one wildcard share one result, and it outlives changes to filters that it does not include.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::interest::Interest;
use super::matches::Matches;

const SHARED_SLOTS: usize = 4096;
const HELD_SLOTS: usize = 1024;
/// Subscribers in all the results of one table. A table that would exceed it starts again from empty.
const SUBSCRIBERS_MAX: usize = 1 << 21;

/// Which filters matched, and in what state.
#[derive(Default)]
pub struct Signature {
    /// Depends on the filters alone, so that a result's next version takes its slot.
    place: u64,
    /// Depends on their versions.
    digest: u64,
    versions: Vec<u64>,
}

impl Signature {
    pub fn clear(&mut self) {
        (self.place, self.digest) = (0, 0);
        self.versions.clear();
    }

    pub fn add(&mut self, interest: &Interest) {
        let mix = |hash: u64, number: u64| (hash.rotate_left(23) ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (self.place, self.digest) = (mix(self.place, interest.id), mix(self.digest, interest.version));
        self.versions.push(interest.version);
    }

    /// The two tables use different bits, so that results which collide in one seldom collide in the other.
    fn shared_slot(&self) -> usize {
        (self.place >> 40) as usize % SHARED_SLOTS
    }

    fn held_slot(&self) -> usize {
        (self.place >> 54) as usize % HELD_SLOTS
    }
}

struct LargeMatches {
    versions: Box<[u64]>,
    matches: Matches,
}

/// The table that all shards share. A slot that another shard has locked counts as empty.
pub struct SharedMatches {
    slots: Box<[Mutex<Option<Arc<LargeMatches>>>]>,
    subscribers: AtomicUsize,
}

impl SharedMatches {
    pub fn new() -> Self {
        Self { slots: (0..SHARED_SLOTS).map(|_| Mutex::default()).collect(), subscribers: AtomicUsize::new(0) }
    }

    fn get(&self, signature: &Signature) -> Option<Arc<LargeMatches>> {
        let slot = self.slots[signature.shared_slot()].try_lock().ok()?;
        slot.as_ref().filter(|large| *large.versions == *signature.versions).cloned()
    }

    fn put(&self, signature: &Signature, large: Arc<LargeMatches>) {
        if self.subscribers.load(Ordering::Relaxed) > SUBSCRIBERS_MAX {
            (0..SHARED_SLOTS).for_each(|slot| self.replace(slot, None));
        }
        self.replace(signature.shared_slot(), Some(large));
    }

    fn replace(&self, slot: usize, large: Option<Arc<LargeMatches>>) {
        let Ok(mut slot) = self.slots[slot].try_lock() else { return };
        self.subscribers.fetch_add(weight(&large), Ordering::Relaxed);
        self.subscribers.fetch_sub(weight(&std::mem::replace(&mut *slot, large)), Ordering::Relaxed);
    }
}

fn weight(large: &Option<Arc<LargeMatches>>) -> usize {
    large.as_ref().map_or(0, |large| large.matches.weight())
}

/// Names a held result for as long as it is held.
#[derive(Clone, Copy)]
pub struct Handle {
    slot: u16,
    serial: u32,
}

#[derive(Default)]
struct HeldSlot {
    large: Option<Arc<LargeMatches>>,
    serial: u32,
    /// The digest of the last result that was built for this slot and not kept.
    built_once: u64,
}

/// One shard's references into L2. Using one touches no lock and no reference count, and because L1 entries only
/// point here, they cannot keep outdated results alive.
pub struct HeldMatches {
    slots: Box<[HeldSlot]>,
    subscribers: usize,
}

impl HeldMatches {
    pub fn new() -> Self {
        Self { slots: (0..HELD_SLOTS).map(|_| HeldSlot::default()).collect(), subscribers: 0 }
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&Matches> {
        let slot = &self.slots[usize::from(handle.slot)];
        slot.large.as_ref().filter(|_| slot.serial == handle.serial).map(|large| &large.matches)
    }

    /// The result with this signature, if this shard or the shared table has it.
    pub fn find(&mut self, signature: &Signature, shared: &SharedMatches) -> Option<Handle> {
        let index = signature.held_slot();
        let slot = &self.slots[index];
        if slot.large.as_ref().is_some_and(|large| *large.versions == *signature.versions) {
            return Some(Handle { slot: index as u16, serial: slot.serial });
        }
        shared.get(signature).map(|large| self.hold(index, large))
    }

    /// Keeps a copy of a result that has now been built twice running. Copying each one would allocate per message
    /// whenever subscribers change as fast as messages come.
    pub fn offer(&mut self, signature: &Signature, matches: &Matches, shared: &SharedMatches) -> Option<Handle> {
        let index = signature.held_slot();
        if std::mem::replace(&mut self.slots[index].built_once, signature.digest) != signature.digest {
            return None;
        }
        let large = Arc::new(LargeMatches { versions: signature.versions.as_slice().into(), matches: matches.clone() });
        shared.put(signature, Arc::clone(&large));
        Some(self.hold(index, large))
    }

    fn hold(&mut self, index: usize, large: Arc<LargeMatches>) -> Handle {
        if self.subscribers > SUBSCRIBERS_MAX {
            self.slots.iter_mut().for_each(|slot| slot.large = None);
            self.subscribers = 0;
        }
        let slot = &mut self.slots[index];
        self.subscribers += large.matches.weight();
        self.subscribers -= weight(&slot.large.replace(large));
        slot.serial = slot.serial.wrapping_add(1);
        Handle { slot: index as u16, serial: slot.serial }
    }
}
