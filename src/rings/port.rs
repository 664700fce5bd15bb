//! One shard's end of the rings. Its work per turn follows the rings in use, not the number of shards.

use std::collections::VecDeque;
use std::sync::Arc;

use super::doorbell::Senders;
use super::sequencer::ReorderBuffer;
use super::{Batch, BatchSeq, Envelope, Recipient, RingLimits, Rings};
use crate::base::ids::{AccountId, ConnAddr, ConnId, ShardId};
use crate::metrics::Timing;
use crate::protocol::Run;

/// Emptied batches kept for reuse; the rest are freed.
const SPARE_BATCHES_MAX: usize = 256;
/// Each turn closes its batches, however little they hold. So that a receiver's short absence pauses nobody, a receiver may
/// have this many batches for each slot of its ring.
const BATCHES_PER_SLOT_MAX: usize = 4;

/// A point in this shard's sending. It has passed once the receivers have delivered everything before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Barrier {
    /// The receivers that matter, modulo 64. Sharing a bit only makes a barrier wait for more than it must.
    receivers: u64,
    /// The newest batch that matters.
    serial: u64,
}

pub struct Port {
    id: ShardId,
    rings: Arc<Rings>,
    outbounds: Box<[Outbound]>,
    /// The receivers of batches that have not come back.
    busy: Vec<ShardId>,
    #[expect(clippy::vec_box, reason = "batches move through the rings as pointers")]
    spare: Vec<Box<Batch>>,
    /// Numbers batches across all receivers, in the order they were opened.
    last_batch: u64,
    last_message: u64,
    arrived: ReorderBuffer<(ShardId, Box<Batch>)>,
    to_wake: Vec<ShardId>,
}

/// The sending side of one ring.
#[derive(Default)]
struct Outbound {
    open: Option<Box<Batch>>,
    /// Closed batches that are not in the ring yet.
    backlog: VecDeque<Box<Batch>>,
    /// How many of those, from the oldest, have their number.
    numbered: usize,
    /// The serial of each batch that is open, in the backlog or in the ring; oldest first.
    unreturned: VecDeque<u64>,
    ring_batches: usize,
    /// The weight of the backlog and the ring.
    closed_bytes: usize,
    /// Whoever sends to this receiver pauses, and so adds at most one more message.
    is_backed_up: bool,
    last_message: u64,
}

impl Outbound {
    fn close_batch(&mut self, limits: &RingLimits) {
        if let Some(batch) = self.open.take() {
            self.closed_bytes += batch.weight_bytes;
            self.backlog.push_back(batch);
            self.measure(limits);
        }
    }

    fn measure(&mut self, limits: &RingLimits) {
        self.is_backed_up = self.closed_bytes >= limits.bytes_max + limits.batch_bytes_max
            || self.ring_batches + self.backlog.len() >= limits.batches_max * BATCHES_PER_SLOT_MAX;
    }
}

impl Port {
    pub fn new(id: ShardId, rings: Arc<Rings>) -> Self {
        Self {
            id,
            outbounds: (0..rings.shards()).map(|_| Outbound::default()).collect(),
            busy: Vec::with_capacity(rings.shards()),
            spare: Vec::with_capacity(SPARE_BATCHES_MAX),
            last_batch: 0,
            last_message: 0,
            arrived: ReorderBuffer::with_capacity(rings.limits.batches_max),
            to_wake: Vec::with_capacity(rings.shards()),
            rings,
        }
    }

    /// Starts a message or a run. Until the next call, only that one may be sent, and it is copied once per shard.
    #[inline]
    pub fn begin_message(&mut self) {
        self.last_message += 1;
    }

    pub fn last_message(&self) -> u64 {
        self.last_message
    }

    /// Sends the timing along to each shard that has had a message since `message_before`.
    pub(crate) fn attach(&mut self, message_before: u64, timing: &Timing) {
        for to in &self.busy {
            let outbound = &mut self.outbounds[to.index()];
            outbound
                .open
                .iter_mut()
                .filter(|_| outbound.last_message > message_before)
                .for_each(|open| open.attach(timing));
        }
    }

    /// Never refuses. A source that can pause should check `is_backed_up` afterwards.
    #[inline]
    pub fn send(&mut self, to: ShardId, envelope: &Envelope<'_>, recipient: Recipient<'_>) {
        self.batch_holding(to, |batch| batch.push_message(envelope)).push_recipient(recipient);
    }

    pub fn send_run(&mut self, to: ShardId, run: Run<'_>, account: AccountId, recipient: Recipient<'_>) {
        self.batch_holding(to, |batch| batch.push_run(run, account)).push_recipient(recipient);
    }

    /// The batch that ends with the current message, which `push` adds if it is not there yet.
    #[inline(always)]
    fn batch_holding(&mut self, to: ShardId, push: impl FnOnce(&mut Batch)) -> &mut Batch {
        let outbound = &self.outbounds[to.index()];
        let is_new = outbound.last_message != self.last_message;
        if is_new && outbound.open.as_ref().is_none_or(|open| open.weight_bytes >= self.rings.limits.batch_bytes_max) {
            self.open_batch(to);
        }
        let outbound = &mut self.outbounds[to.index()];
        let open = outbound.open.as_mut().expect("a batch stays open for the whole of a message");
        if is_new {
            outbound.last_message = self.last_message;
            push(open);
        }
        open
    }

    #[cold]
    fn open_batch(&mut self, to: ShardId) {
        let outbound = &mut self.outbounds[to.index()];
        if outbound.unreturned.is_empty() {
            self.busy.push(to);
        }
        self.last_batch += 1;
        outbound.unreturned.push_back(self.last_batch);
        let mut batch = self.spare.pop().unwrap_or_default();
        batch.depth = outbound.unreturned.len();
        outbound.close_batch(&self.rings.limits);
        outbound.open = Some(batch);
    }

    /// Whether a `flush` is due as soon as the message at hand has been dispatched.
    #[inline]
    pub fn has_full_batch(&self, to: ShardId) -> bool {
        self.outbounds[to.index()]
            .open
            .as_ref()
            .is_some_and(|open| open.weight_bytes >= self.rings.limits.batch_bytes_max)
    }

    #[inline]
    pub fn is_backed_up(&self, to: ShardId) -> bool {
        self.outbounds[to.index()].is_backed_up
    }

    /// Moves `barrier` behind what has just been sent to `to`.
    #[inline]
    pub fn extend_barrier(&self, barrier: &mut Barrier, to: ShardId) {
        *barrier = Barrier { receivers: barrier.receivers | 1 << (to.0 % 64), serial: self.last_batch };
    }

    pub fn has_passed(&self, barrier: Barrier) -> bool {
        self.busy_receivers(barrier).all(|to| self.outbounds[to.index()].unreturned[0] > barrier.serial)
    }

    /// Whether none of the rings that `barrier` depends on is backed up.
    pub fn has_room(&self, barrier: Barrier) -> bool {
        !self.busy_receivers(barrier).any(|to| self.is_backed_up(to))
    }

    fn busy_receivers(&self, barrier: Barrier) -> impl Iterator<Item = ShardId> {
        self.busy.iter().copied().filter(move |to| barrier.receivers >> (to.0 % 64) & 1 != 0)
    }

    /// Whether everything that was sent has been delivered.
    pub fn is_drained(&self) -> bool {
        self.busy.is_empty()
    }

    /// Takes back emptied batches, and returns whether there were any.
    pub fn reclaim(&mut self) -> bool {
        let mut any = false;
        self.busy.retain(|&to| {
            let outbound = &mut self.outbounds[to.index()];
            while let Some(mut batch) = self.rings.ring(self.id, to).emptied.pop() {
                any = true;
                outbound.unreturned.pop_front();
                outbound.ring_batches -= 1;
                outbound.closed_bytes -= std::mem::take(&mut batch.weight_bytes);
                outbound.measure(&self.rings.limits);
                if self.spare.len() < SPARE_BATCHES_MAX {
                    self.spare.push(batch);
                }
            }
            !outbound.unreturned.is_empty()
        });
        any
    }

    /// Closes and numbers every batch, and then puts whatever the rings have room for into them.
    ///
    /// Call it before any output goes to a socket, and never while a message has reached only some of its recipients.
    pub fn flush(&mut self) {
        for to in &self.busy {
            let outbound = &mut self.outbounds[to.index()];
            outbound.close_batch(&self.rings.limits);
            for batch in outbound.backlog.range_mut(outbound.numbered..) {
                batch.seq = self.rings.sequencers[to.index()].take();
            }
            outbound.numbered = outbound.backlog.len();
        }
        for index in 0..self.busy.len() {
            self.push_batches(self.busy[index]);
        }
    }

    fn push_batches(&mut self, to: ShardId) {
        let outbound = &mut self.outbounds[to.index()];
        let count = outbound.numbered.min(self.rings.limits.batches_max - outbound.ring_batches);
        if count == 0 {
            return;
        }
        outbound.numbered -= count;
        outbound.ring_batches += count;
        for batch in outbound.backlog.drain(..count) {
            assert!(self.rings.ring(self.id, to).full.push(batch).is_ok(), "the sender counts the ring's slots");
        }
        if self.rings.doorbells[to.index()].announce_batch(self.id.index()) {
            self.to_wake.push(to);
        }
    }

    /// Empties the rings that have news. That frees no slot, so a busy sender cannot prolong it.
    pub fn collect_batches(&mut self) {
        let mut senders = Senders::default();
        self.rings.doorbells[self.id.index()].take_senders(&mut senders);
        while let Some(from) = take_first(&mut senders) {
            while let Some(batch) = self.rings.ring(from, self.id).full.pop() {
                self.arrived.insert(batch.seq, (from, batch));
            }
        }
    }

    /// The next batch in order, if `collect_batches` has found it. It must be given to `send_back`.
    pub fn receive(&mut self) -> Option<(ShardId, Box<Batch>)> {
        self.arrived.pop()
    }

    /// The end of the batches that other shards have numbered for this one.
    #[inline]
    pub fn numbered_end(&self) -> BatchSeq {
        self.rings.sequencers[self.id.index()].end()
    }

    /// The end of the batches that `receive` has yielded.
    #[inline]
    pub fn delivered_end(&self) -> BatchSeq {
        self.arrived.next_seq()
    }

    /// Tells the sender that the batch's messages are in their subscribers' output.
    pub fn send_back(&mut self, to: ShardId, mut batch: Box<Batch>) {
        batch.clear();
        assert!(self.rings.ring(to, self.id).emptied.push(batch).is_ok(), "both rings have as many slots");
        if self.rings.doorbells[to.index()].announce_return() {
            self.to_wake.push(to);
        }
    }

    /// Has a shard take a turn soon, for work that has come to it by another way than its rings.
    pub fn wake(&mut self, shard: ShardId) {
        if self.rings.doorbells[shard.index()].announce_batch(self.id.index()) {
            self.to_wake.push(shard);
        }
    }

    /// A sleeping shard that the driver must wake.
    pub fn poll_wake(&mut self) -> Option<ShardId> {
        self.to_wake.pop()
    }

    /// Whether this shard may sleep until it is woken. Call `mark_awake` afterwards.
    pub fn try_sleep(&self, awaits_delivery: bool) -> bool {
        let needs_room =
            |outbound: &Outbound| outbound.open.is_some() || !outbound.backlog.is_empty() || outbound.is_backed_up;
        let awaits_returns = awaits_delivery || self.busy.iter().any(|to| needs_room(&self.outbounds[to.index()]));
        let has_returns = || self.busy.iter().any(|&to| !self.rings.ring(self.id, to).emptied.is_empty());
        !self.arrived.has_next()
            && self.rings.doorbells[self.id.index()].try_sleep(awaits_returns.then_some(has_returns))
    }

    pub fn mark_awake(&self) {
        self.rings.doorbells[self.id.index()].mark_awake();
    }
}

impl Rings {
    /// For the connection's own shard: asks its publishers, on every shard, to pause or to go on.
    pub fn set_congested(&self, shard: ShardId, conn: ConnId, congested: bool) {
        self.congestion[shard.index()].set(conn, congested);
    }

    #[inline]
    pub fn is_congested(&self, conn: ConnAddr) -> bool {
        self.congestion[conn.shard().index()].get(conn.conn())
    }

    /// For the connection's own shard: asks the consumers that deliver to it to wait or to go on.
    pub fn set_backlogged(&self, shard: ShardId, conn: ConnId, backlogged: bool) {
        self.backlogs[shard.index()].set(conn, backlogged);
    }

    #[inline]
    pub fn is_backlogged(&self, conn: ConnAddr) -> bool {
        self.backlogs[conn.shard().index()].get(conn.conn())
    }
}

/// Removes the lowest shard from the set.
fn take_first(senders: &mut Senders) -> Option<ShardId> {
    let (index, word) = senders.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
    let bit = word.trailing_zeros();
    *word &= !(1 << bit);
    Some(ShardId((index * 64) as u8 + bit as u8))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{AccountId, ClientId, SubId, Via};
    use crate::protocol::Message;
    use crate::rings::{BatchItem, Origin, OriginKind};

    fn ports() -> [Port; 3] {
        let rings = Arc::new(Rings::new(3, RingLimits { batches_max: 2, bytes_max: 1 << 20, batch_bytes_max: 1 }));
        [0, 1, 2].map(|id| Port::new(ShardId(id), Arc::clone(&rings)))
    }

    fn send(port: &mut Port, to: u8, payload: u8, recipients: u32) -> Barrier {
        let (mut buffer, mut barrier) = (Vec::new(), Barrier::default());
        let conn = ConnAddr::new(port.id, ConnId(0));
        let origin = Origin {
            kind: OriginKind::Client,
            client: ClientId(1),
            conn,
            account: AccountId::GLOBAL,
            echo: true,
            wants_status: false,
            via: Via::default(),
        };
        let envelope = Envelope::new(Message::compose(b"a", b"", b"", &[payload], &mut buffer), origin);
        port.begin_message();
        (0..recipients)
            .for_each(|slot| port.send(ShardId(to), &envelope, Recipient::Subscription(SubId { slot, generation: 0 })));
        port.extend_barrier(&mut barrier, ShardId(to));
        barrier
    }

    /// Each recipient's payload, and where it lies.
    fn receive(port: &mut Port) -> Vec<(u8, *const u8)> {
        let mut payloads = Vec::new();
        port.collect_batches();
        while let Some((from, batch)) = port.receive() {
            batch.for_each(|item| {
                let BatchItem::Message(Envelope { message, .. }, _) = item else { panic!("no run was sent") };
                payloads.push((message.payload()[0], message.tail.as_ptr()));
            });
            port.send_back(from, batch);
        }
        payloads
    }

    #[test]
    fn what_a_full_ring_cannot_take_follows_in_order_and_holds_up_its_barrier_only() {
        let [mut sender, mut slow, mut quick] = ports();
        let barrier = (0..9).map(|payload| send(&mut sender, 1, payload, 1)).last().unwrap();
        let other = send(&mut sender, 2, 9, 1);
        assert!(sender.is_backed_up(ShardId(1)) && !sender.is_backed_up(ShardId(2)));
        let mut rounds = Vec::new();
        while !sender.has_passed(barrier) {
            sender.flush();
            rounds.push(receive(&mut slow).iter().map(|got| got.0).collect::<Vec<_>>());
            receive(&mut quick);
            sender.reclaim();
            assert!(sender.has_passed(other));
        }
        assert_eq!(rounds, [vec![0, 1], vec![2, 3], vec![4, 5], vec![6, 7], vec![8]]);
    }

    #[test]
    fn a_payload_is_copied_once_for_all_its_recipients() {
        let [mut sender, mut receiver, _] = ports();
        send(&mut sender, 1, 7, 50);
        sender.flush();
        let received = receive(&mut receiver);
        assert_eq!(received, [received[0]; 50]);
    }

    #[test]
    fn a_receiver_sleeps_until_a_cause_has_left_its_backlog_and_then_takes_it_before_the_effect() {
        let [mut reactor, mut observer, mut publisher] = ports();
        let payloads = |port: &mut Port| receive(port).iter().map(|got| got.0).collect::<Vec<_>>();
        (0..3).for_each(|payload| _ = send(&mut publisher, 1, payload, 1));
        send(&mut publisher, 0, 3, 1);
        publisher.flush();
        assert_eq!(payloads(&mut reactor), [3]);
        send(&mut reactor, 1, 4, 1);
        reactor.flush();
        assert_eq!(payloads(&mut observer), [0, 1]);
        assert!(observer.try_sleep(false) && !publisher.try_sleep(false));
        publisher.reclaim();
        publisher.flush();
        assert_eq!(publisher.poll_wake(), Some(ShardId(1)));
        assert_eq!(payloads(&mut observer), [2, 4]);
    }

    #[test]
    fn every_sender_is_found_once() {
        let mut senders = [1 << 3 | 1 << 40, 0, 1, 1 << 63];
        assert!(std::iter::from_fn(|| take_first(&mut senders)).eq([3, 40, 128, 255].map(ShardId)));
    }
}
