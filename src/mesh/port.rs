//! One shard's end of the mesh. Its work per turn follows the rings in use, not the number of shards.

use std::collections::VecDeque;
use std::sync::Arc;

use super::doorbell::Senders;
use super::{Batch, Letter, Mesh, Recipient};
use crate::ids::{ConnAddr, ConnId, ShardId, SubId};
use crate::metrics::Timesheet;
use crate::protocol::Run;

/// Emptied batches kept for reuse; the rest are freed.
const SPARE_BATCHES_MAX: usize = 256;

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
    mesh: Arc<Mesh>,
    links: Box<[Link]>,
    /// The receivers of batches that have not come back.
    busy: Vec<ShardId>,
    #[expect(clippy::vec_box, reason = "batches move through the rings as pointers")]
    spare: Vec<Box<Batch>>,
    /// Numbers batches across all links, in the order they were opened.
    last_batch: u64,
    last_letter: u64,
    senders: Senders,
    /// Where the next search of `senders` starts, so that each gets its turn.
    next_sender: u8,
    to_wake: Vec<ShardId>,
}

/// The sending side of one ring.
#[derive(Default)]
struct Link {
    open: Option<Box<Batch>>,
    /// Full batches that the ring has no room for. Their sources pause, so each adds at most one message.
    backlog: VecDeque<Box<Batch>>,
    /// The serial of each batch that is open, in the backlog or in the ring; oldest first.
    unreturned: VecDeque<u64>,
    ring_batches: usize,
    ring_bytes: usize,
    last_letter: u64,
}

impl Port {
    pub fn new(id: ShardId, mesh: Arc<Mesh>) -> Self {
        Self {
            id,
            links: (0..mesh.shards()).map(|_| Link::default()).collect(),
            busy: Vec::with_capacity(mesh.shards()),
            spare: Vec::with_capacity(SPARE_BATCHES_MAX),
            last_batch: 0,
            last_letter: 0,
            senders: Senders::default(),
            next_sender: 0,
            to_wake: Vec::with_capacity(mesh.shards()),
            mesh,
        }
    }

    /// Starts a letter or a run. Until the next call, only that one may be sent, and it is copied once per shard.
    #[inline]
    pub fn begin_letter(&mut self) {
        self.last_letter += 1;
    }

    pub fn last_letter(&self) -> u64 {
        self.last_letter
    }

    /// Sends the timesheet along to each shard that has had a letter since `letter_before`.
    pub(crate) fn attach(&mut self, letter_before: u64, sheet: &Timesheet) {
        for to in &self.busy {
            let link = &mut self.links[to.index()];
            link.open.iter_mut().filter(|_| link.last_letter > letter_before).for_each(|open| open.attach(sheet));
        }
    }

    /// Never refuses. A source that can pause should check `is_backed_up` afterwards.
    #[inline]
    pub fn send(&mut self, to: ShardId, letter: &Letter<'_>, recipient: Recipient<'_>) {
        self.batch_holding(to, |batch| batch.push_letter(letter)).push_recipient(recipient);
    }

    pub fn send_run(&mut self, to: ShardId, run: Run<'_>, sub: SubId) {
        self.batch_holding(to, |batch| batch.push_run(run)).push_recipient(Recipient::Plain(sub));
    }

    /// The batch that ends with the current letter, which `push` adds if it is not there yet.
    #[inline(always)]
    fn batch_holding(&mut self, to: ShardId, push: impl FnOnce(&mut Batch)) -> &mut Batch {
        let link = &self.links[to.index()];
        let is_new = link.last_letter != self.last_letter;
        if is_new && link.open.as_ref().is_none_or(|open| open.weight_bytes >= self.mesh.limits.batch_bytes_max) {
            self.open_batch(to);
        }
        let link = &mut self.links[to.index()];
        let open = link.open.as_mut().expect("a batch stays open for the whole of a letter");
        if is_new {
            link.last_letter = self.last_letter;
            push(open);
        }
        open
    }

    #[cold]
    fn open_batch(&mut self, to: ShardId) {
        let link = &mut self.links[to.index()];
        if link.unreturned.is_empty() {
            self.busy.push(to);
        }
        self.last_batch += 1;
        link.unreturned.push_back(self.last_batch);
        let mut batch = self.spare.pop().unwrap_or_default();
        batch.depth = link.unreturned.len();
        link.backlog.extend(link.open.replace(batch));
        self.push_batches(to, false);
    }

    #[inline]
    pub fn is_backed_up(&self, to: ShardId) -> bool {
        !self.links[to.index()].backlog.is_empty()
    }

    /// Moves `barrier` behind what has just been sent to `to`.
    #[inline]
    pub fn extend_barrier(&self, barrier: &mut Barrier, to: ShardId) {
        *barrier = Barrier { receivers: barrier.receivers | 1 << (to.0 % 64), serial: self.last_batch };
    }

    pub fn has_passed(&self, barrier: Barrier) -> bool {
        self.busy_receivers(barrier).all(|to| self.links[to.index()].unreturned[0] > barrier.serial)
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
            let link = &mut self.links[to.index()];
            while let Some(mut batch) = self.mesh.ring(self.id, to).emptied.pop() {
                any = true;
                link.unreturned.pop_front();
                link.ring_batches -= 1;
                link.ring_bytes -= std::mem::take(&mut batch.weight_bytes);
                if self.spare.len() < SPARE_BATCHES_MAX {
                    self.spare.push(batch);
                }
            }
            !link.unreturned.is_empty()
        });
        any
    }

    /// Puts whatever the rings have room for into them, batches that are not full included.
    pub fn flush(&mut self) {
        for index in 0..self.busy.len() {
            self.push_batches(self.busy[index], true);
        }
    }

    fn push_batches(&mut self, to: ShardId, open_too: bool) {
        let (link, limits) = (&mut self.links[to.index()], self.mesh.limits);
        let before = link.ring_batches;
        while link.ring_batches < limits.batches_max && link.ring_bytes < limits.bytes_max {
            let Some(batch) = link.backlog.pop_front().or_else(|| link.open.take_if(|_| open_too)) else { break };
            link.ring_batches += 1;
            link.ring_bytes += batch.weight_bytes;
            assert!(self.mesh.ring(self.id, to).full.push(batch).is_ok(), "the sender counts the ring's slots");
        }
        if link.ring_batches > before && self.mesh.doorbells[to.index()].announce_batch(self.id.index()) {
            self.to_wake.push(to);
        }
    }

    /// Notes which rings have news. Once per turn, so that a busy sender cannot prolong the turn for ever.
    pub fn check_mail(&mut self) {
        self.mesh.doorbells[self.id.index()].take_senders(&mut self.senders);
    }

    /// The next batch from another shard. It must be given to `send_back`.
    pub fn receive(&mut self) -> Option<(ShardId, Box<Batch>)> {
        while let Some(from) = first_from(&self.senders, self.next_sender) {
            self.next_sender = from.0.wrapping_add(1);
            if let Some(batch) = self.mesh.ring(from, self.id).full.pop() {
                return Some((from, batch));
            }
            self.senders[from.index() / 64] &= !(1 << (from.0 % 64));
        }
        None
    }

    /// Tells the sender that the batch's messages are in their subscribers' output.
    pub fn send_back(&mut self, to: ShardId, mut batch: Box<Batch>) {
        batch.clear();
        assert!(self.mesh.ring(to, self.id).emptied.push(batch).is_ok(), "both rings have as many slots");
        if self.mesh.doorbells[to.index()].announce_return() {
            self.to_wake.push(to);
        }
    }

    /// A sleeping shard that the driver must wake.
    pub fn poll_wake(&mut self) -> Option<ShardId> {
        self.to_wake.pop()
    }

    /// Whether this shard may sleep until it is woken. Call `mark_awake` afterwards.
    pub fn try_sleep(&self, awaits_delivery: bool) -> bool {
        let has_unsent = |to: &ShardId| self.links[to.index()].open.is_some() || self.is_backed_up(*to);
        let awaits_returns = awaits_delivery || self.busy.iter().any(has_unsent);
        let has_returns = || self.busy.iter().any(|&to| !self.mesh.ring(self.id, to).emptied.is_empty());
        self.senders == Senders::default()
            && self.mesh.doorbells[self.id.index()].try_sleep(awaits_returns.then_some(has_returns))
    }

    pub fn mark_awake(&self) {
        self.mesh.doorbells[self.id.index()].mark_awake();
    }
}

impl Mesh {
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

/// The first shard in the set at or after `start`, wrapping round.
fn first_from(senders: &Senders, start: u8) -> Option<ShardId> {
    let (first_word, words) = (usize::from(start) / 64, senders.len());
    (0..=words).find_map(|step| {
        let word = (first_word + step) % words;
        let bits = if step == 0 { senders[word] & u64::MAX << (start % 64) } else { senders[word] };
        (bits != 0).then(|| ShardId((word * 64) as u8 + bits.trailing_zeros() as u8))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{AccountId, ClientId};
    use crate::mesh::{Origin, Parcel, RingLimits};
    use crate::protocol::Message;

    fn ports() -> [Port; 3] {
        let mesh = Arc::new(Mesh::new(3, RingLimits { batches_max: 2, bytes_max: 1 << 20, batch_bytes_max: 1 }));
        [0, 1, 2].map(|id| Port::new(ShardId(id), Arc::clone(&mesh)))
    }

    fn send(port: &mut Port, to: u8, payload: u8, recipients: u32) -> Barrier {
        let (mut buffer, mut barrier) = (Vec::new(), Barrier::default());
        let conn = ConnAddr::new(port.id, ConnId(0));
        let origin = Origin { client: ClientId(1), conn, account: AccountId::GLOBAL, echo: true, wants_status: false };
        let letter =
            Letter { message: Message::compose(b"a", b"", b"", &[payload], &mut buffer), shared_tail: None, origin };
        port.begin_letter();
        (0..recipients)
            .for_each(|slot| port.send(ShardId(to), &letter, Recipient::Plain(SubId { slot, generation: 0 })));
        port.extend_barrier(&mut barrier, ShardId(to));
        barrier
    }

    /// Each recipient's payload, and where it lies.
    fn receive(port: &mut Port) -> Vec<(u8, *const u8)> {
        let mut payloads = Vec::new();
        port.check_mail();
        while let Some((from, batch)) = port.receive() {
            batch.for_each(|parcel| {
                let Parcel::Letter(Letter { message, .. }, _) = parcel else { panic!("no run was sent") };
                payloads.push((message.payload()[0], message.tail.as_ptr()));
            });
            port.send_back(from, batch);
        }
        payloads
    }

    #[test]
    fn what_a_full_ring_cannot_take_follows_in_order_and_holds_up_its_barrier_only() {
        let [mut sender, mut slow, mut quick] = ports();
        let barrier = (0..5).map(|payload| send(&mut sender, 1, payload, 1)).last().unwrap();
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
        assert_eq!(rounds, [vec![0, 1], vec![2, 3], vec![4]]);
    }

    #[test]
    fn a_payload_crosses_once_for_all_its_recipients() {
        let [mut sender, mut receiver, _] = ports();
        send(&mut sender, 1, 7, 50);
        sender.flush();
        let received = receive(&mut receiver);
        assert_eq!(received, [received[0]; 50]);
    }

    #[test]
    fn senders_take_turns() {
        let senders = [1 << 3 | 1 << 40, 0, 1, 0];
        assert_eq!([0, 4, 41, 129].map(|start| first_from(&senders, start).unwrap().0), [3, 40, 128, 3]);
    }
}
