//! Gives each segment to its connection, in a table of bounded size.
//!
//! A closed connection stays until its place is needed, so that a late retransmission is not listed twice.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::{HashSet, HashTable};
use slab::Slab;

use super::connection::{Connection, Shared};
use super::packet::Segment;
use crate::tools::dissect::item::{Endpoint, Observer, Stamp};
use crate::tools::dissect::pool::Pool;

/// At the limit an eighth is forgotten: first those that are closed or not NATS, and then those silent for longest.
const CONNECTIONS_MAX: usize = 50_000;
/// Holes in silent connections are looked at once this much capture time and this many frames per hole have passed.
const SWEEP_INTERVAL_NS: i64 = 250_000_000;

pub struct Flows<O> {
    ports: Vec<u16>,
    connections: Slab<Connection>,
    slots: HashTable<u32>,
    hasher: RandomState,
    /// The slots of connections that have, or lately had, a hole.
    waiting: HashSet<u32>,
    /// The slot and sender of the one direction that may be unsettled. It is settled before any other is read, so its
    /// wait changes no order.
    unsettled: Option<(u32, Endpoint)>,
    swept: Stamp,
    next_id: u64,
    /// Open NATS connections that were forgotten for lack of room.
    pub forgotten_count: u64,
    pub shared: Shared<O>,
}

impl<O: Observer> Flows<O> {
    pub fn new(ports: Vec<u16>, observer: O) -> Self {
        Self {
            ports,
            connections: Slab::new(),
            slots: HashTable::new(),
            hasher: RandomState::default(),
            waiting: HashSet::new(),
            unsettled: None,
            swept: Stamp::default(),
            next_id: 0,
            forgotten_count: 0,
            shared: Shared { early: Pool::default(), unfinished: Pool::default(), observer },
        }
    }

    pub fn handle_segment(&mut self, segment: &Segment<'_>, stamp: Stamp) {
        let slot = self.slot_of(segment);
        if self.unsettled.is_some_and(|direction| direction != (slot, segment.source)) && !segment.is_empty() {
            self.settle();
        }
        let connection = &mut self.connections[slot as usize];
        connection.handle_segment(segment, stamp, &mut self.shared);
        if connection.is_unsettled(segment) {
            self.unsettled = Some((slot, segment.source));
        }
        if connection.is_waiting() {
            self.waiting.insert(slot);
        }
        if !self.waiting.is_empty()
            && (stamp.time_ns - self.swept.time_ns).abs() >= SWEEP_INTERVAL_NS
            && stamp.frame - self.swept.frame >= self.waiting.len() as u64
        {
            self.sweep(stamp);
        }
    }

    /// Stops waiting for segments from before the first that a direction showed.
    pub fn settle(&mut self) {
        if let Some((slot, _)) = self.unsettled.take()
            && let Some(connection) = self.connections.get_mut(slot as usize)
        {
            connection.settle(&mut self.shared);
            self.waiting.extend(connection.is_waiting().then_some(slot));
        }
    }

    /// Ends every connection, in the order of their last frames.
    pub fn finish(&mut self) {
        self.settle();
        let mut order: Vec<_> = self.connections.iter().map(|(slot, it)| (it.last_frame, slot)).collect();
        order.sort_unstable();
        for (_, slot) in order {
            self.connections[slot].finish(&mut self.shared);
        }
        debug_assert_eq!(self.shared.early.lent_bytes() + self.shared.unfinished.lent_bytes(), 0);
    }

    fn slot_of(&mut self, segment: &Segment<'_>) -> u32 {
        let (source, destination) = (segment.source, segment.destination);
        let hash = hash_of(&self.hasher, [source, destination]);
        let found = self.slots.find(hash, |&slot| {
            let ends = self.connections[slot as usize].ends();
            ends == [source, destination] || ends == [destination, source]
        });
        let found = found.copied();
        if let Some(slot) = found.filter(|&slot| !self.connections[slot as usize].is_replaced_by(segment)) {
            return slot;
        }
        let fresh = Connection::new(self.next_id, segment, &self.ports);
        self.next_id += 1;
        if let Some(slot) = found {
            std::mem::replace(&mut self.connections[slot as usize], fresh).finish(&mut self.shared);
            return slot;
        } else if self.connections.len() == CONNECTIONS_MAX {
            self.make_room();
        }
        let slot = self.connections.insert(fresh) as u32;
        self.slots.insert_unique(hash, slot, |&slot| hash_of(&self.hasher, self.connections[slot as usize].ends()));
        slot
    }

    #[cold]
    fn make_room(&mut self) {
        let rank = |(slot, it): (usize, &Connection)| (it.is_live_nats(), it.last_frame, slot as u32);
        let mut ranked: Vec<_> = self.connections.iter().map(rank).collect();
        let (least, ..) = ranked.select_nth_unstable(CONNECTIONS_MAX / 8);
        least.sort_unstable();
        for &mut (is_live_nats, _, slot) in least {
            let mut connection = self.connections.remove(slot as usize);
            let hash = hash_of(&self.hasher, connection.ends());
            self.slots.find_entry(hash, |&other| other == slot).expect("it is in the table").remove();
            self.waiting.remove(&slot);
            self.forgotten_count += u64::from(is_live_nats);
            connection.finish(&mut self.shared);
        }
    }

    #[cold]
    fn sweep(&mut self, now: Stamp) {
        self.swept = now;
        self.settle();
        let mut slots: Vec<_> = std::mem::take(&mut self.waiting).into_iter().collect();
        slots.sort_unstable();
        for slot in slots {
            let connection = &mut self.connections[slot as usize];
            connection.handle_time(now.time_ns, 0, &mut self.shared);
            self.waiting.extend(connection.is_waiting().then_some(slot));
        }
    }
}

/// The same for both directions.
fn hash_of(hasher: &RandomState, ends: [Endpoint; 2]) -> u64 {
    hasher.hash_one(ends[0]).wrapping_add(hasher.hash_one(ends[1]))
}
