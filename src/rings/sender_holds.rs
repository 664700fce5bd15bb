//! Makes whoever floods a congested stream wait for it, whichever accounts, mappings and shards lie between the two.
//!
//! A client usually pauses long before this, when it sees the stream's congestion bit. A stream that republishes or
//! answers cannot see where its outputs end up, so the receiver counts what each sender adds and holds it from here.
//!
//! Waiting streams could form a cycle, in which none would ever go on. The sender that would close one is not made to
//! wait. If it then keeps sending to the receiver, it must shed the work that multiplies messages.

use std::sync::{Mutex, MutexGuard};

use hashbrown::{HashMap, HashSet};

use super::congestion::CongestionBoard;
use crate::base::ids::ConnAddr;

/// What one sender may send to a congested stream before it is held.
const ALLOWANCE_BYTES: usize = 2 << 20;
/// The same for a consumer's deliveries. Those stop by themselves, so their stream is not held for what is on its way.
const DELIVERY_ALLOWANCE_BYTES: usize = 16 << 20;
/// What a sender in a cycle may add before it must shed work.
const CYCLE_ALLOWANCE_BYTES: usize = 32 << 20;
/// Beyond this much from all senders together, each is held at its next message.
const SHARED_ALLOWANCE_BYTES: usize = 64 << 20;

/// What a held sender must do. Of several, the last in this order decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The sender is in a cycle, and goes on with its commands so that the others can.
    Proceed,
    /// The sender is in a cycle that may be making more messages than it stores. It must send no more than it takes in.
    Shed,
    /// The sender takes no input until this stream has caught up.
    WaitFor(ConnAddr),
}

pub struct SenderHolds {
    /// By shard, the senders that have an entry in `holds`. The lock is taken only for those.
    held: Box<[CongestionBoard]>,
    /// By sender, and then by receiver.
    holds: Mutex<HashMap<ConnAddr, HashMap<ConnAddr, Hold>>>,
}

impl SenderHolds {
    pub fn new(shards: usize) -> Self {
        Self { held: (0..shards).map(|_| CongestionBoard::default()).collect(), holds: Mutex::default() }
    }

    fn holds(&self) -> MutexGuard<'_, HashMap<ConnAddr, HashMap<ConnAddr, Hold>>> {
        self.holds.lock().expect("a panic aborts")
    }

    #[inline]
    pub fn is_held(&self, sender: ConnAddr) -> bool {
        self.held[sender.shard().index()].get(sender.conn())
    }

    #[inline]
    pub fn hold_on(&self, sender: ConnAddr) -> Option<Hold> {
        if self.is_held(sender) { self.strictest_hold(sender) } else { None }
    }

    #[cold]
    fn strictest_hold(&self, sender: ConnAddr) -> Option<Hold> {
        self.holds().get(&sender)?.values().copied().max()
    }

    /// `in_cycle` is what the sender must do if waiting would close one.
    #[cold]
    fn hold(&self, sender: ConnAddr, receiver: ConnAddr, in_cycle: Hold) -> Hold {
        let mut holds = self.holds();
        let (mut seen, mut next) = (HashSet::new(), vec![receiver]);
        while let Some(stream) = next.pop() {
            if seen.insert(stream) {
                let awaited = holds.get(&stream).into_iter().flatten().filter(|it| matches!(it.1, Hold::WaitFor(_)));
                next.extend(awaited.map(|(&other, _)| other));
            }
        }
        let hold = if seen.contains(&sender) { in_cycle } else { Hold::WaitFor(receiver) };
        holds.entry(sender).or_default().insert(receiver, hold);
        self.held[sender.shard().index()].set(sender.conn(), true);
        hold
    }

    #[cold]
    fn release(&self, sender: ConnAddr, receiver: ConnAddr) {
        let mut holds = self.holds();
        let Some(receivers) = holds.get_mut(&sender) else { return };
        receivers.remove(&receiver);
        if receivers.is_empty() {
            holds.remove(&sender);
            self.held[sender.shard().index()].set(sender.conn(), false);
        }
    }
}

/// What each sender has sent to one stream since that became congested.
#[derive(Default)]
pub struct Senders {
    /// At most one entry for each connection and stream.
    added: HashMap<ConnAddr, (usize, Option<Hold>)>,
    bytes: usize,
}

impl Senders {
    /// Counts a message, and holds its sender if that has used up its allowance.
    pub fn add(
        &mut self,
        sender_holds: &SenderHolds,
        sender: ConnAddr,
        receiver: ConnAddr,
        bytes: usize,
        is_delivery: bool,
    ) {
        let (added, hold) = self.added.entry(sender).or_default();
        *added += bytes;
        self.bytes += bytes;
        let allowance_bytes = if is_delivery { DELIVERY_ALLOWANCE_BYTES } else { ALLOWANCE_BYTES };
        let is_beyond = *added > allowance_bytes || self.bytes > SHARED_ALLOWANCE_BYTES;
        if is_beyond && !matches!(hold, Some(Hold::WaitFor(_))) {
            let in_cycle = if *added > CYCLE_ALLOWANCE_BYTES { Hold::Shed } else { Hold::Proceed };
            *hold = Some(sender_holds.hold(sender, receiver, in_cycle));
        }
    }

    /// Call once the stream is no longer congested.
    #[inline]
    pub fn release(&mut self, sender_holds: &SenderHolds, receiver: ConnAddr) {
        if self.bytes > 0 {
            let held = std::mem::take(self).added.into_iter().filter(|(_, (_, hold))| hold.is_some());
            held.for_each(|(sender, _)| sender_holds.release(sender, receiver));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{ConnId, ShardId};

    fn streams<const N: usize>() -> [ConnAddr; N] {
        std::array::from_fn(|slot| ConnAddr::new(ShardId(0), ConnId::of_stream(slot as u16)))
    }

    #[test]
    fn a_sender_waits_once_it_has_used_its_allowance_and_until_every_receiver_has_caught_up() {
        let (sender_holds, [sender, light, one, other]) = (SenderHolds::new(1), streams());
        let (mut of_one, mut of_other) = (Senders::default(), Senders::default());
        of_one.add(&sender_holds, sender, one, ALLOWANCE_BYTES, false);
        assert_eq!(sender_holds.hold_on(sender), None);
        of_one.add(&sender_holds, sender, one, 1, false);
        of_one.add(&sender_holds, light, one, ALLOWANCE_BYTES + 1, true);
        assert_eq!([sender, light].map(|it| sender_holds.hold_on(it)), [Some(Hold::WaitFor(one)), None]);
        of_other.add(&sender_holds, sender, other, ALLOWANCE_BYTES + 1, false);
        of_one.release(&sender_holds, one);
        assert_eq!(sender_holds.hold_on(sender), Some(Hold::WaitFor(other)));
        of_other.release(&sender_holds, other);
        assert!(!sender_holds.is_held(sender));
    }

    #[test]
    fn the_sender_that_closes_a_cycle_goes_on_and_then_sheds_work() {
        let (sender_holds, [a, b, c]) = (SenderHolds::new(1), streams());
        let [mut of_a, mut of_b, mut of_c] = std::array::from_fn(|_| Senders::default());
        of_b.add(&sender_holds, a, b, CYCLE_ALLOWANCE_BYTES, false);
        of_c.add(&sender_holds, b, c, CYCLE_ALLOWANCE_BYTES, false);
        of_a.add(&sender_holds, c, a, CYCLE_ALLOWANCE_BYTES, false);
        assert_eq!(sender_holds.hold_on(c), Some(Hold::Proceed));
        of_a.add(&sender_holds, c, a, 1, false);
        assert_eq!(sender_holds.hold_on(c), Some(Hold::Shed));
        of_c.release(&sender_holds, c);
        of_a.add(&sender_holds, c, a, 1, false);
        assert_eq!(sender_holds.hold_on(c), Some(Hold::WaitFor(a)));
    }
}
