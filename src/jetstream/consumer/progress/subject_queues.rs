//! Keeps each subject's pending messages within a limit, while other subjects go on.
//!
//! The consumer's cursor passes over a message whose subject is at the limit, and that subject's queue holds it back. A
//! queue keeps a position and a count, however many it holds. Queues with room are served before the cursor moves, so
//! there are about as many queues as pending messages at most. Only the positions are logged: the rest is found again by
//! a recount.

use std::collections::{BTreeSet, VecDeque};

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use crate::base::ids::StreamSeq;
use crate::store::{Filter, Found, Put, Reader, Store, Wait, cost};

type Subject = SmallVec<[u8; 32]>;
type QueueId = usize;

#[derive(Default)]
struct SubjectQueue {
    subject: Subject,
    /// The subject's pending messages, in stream order.
    pending: VecDeque<StreamSeq>,
    /// None of the subject's messages from here on has been delivered. The first held one may lie further on.
    held_from: Option<StreamSeq>,
    /// How many of those messages the cursor has passed, and a bound on the last of them.
    held_count: u64,
    held_until: StreamSeq,
    /// How far a walk back along the subject's chain has come. `NONE` once that has proved broken.
    walk: Option<StreamSeq>,
    /// The log lacks the queue's position, so the queue stays even if it is empty.
    is_changed: bool,
}

#[derive(Default)]
pub struct SubjectQueues {
    /// `None` for a consumer that has no limit any more, and only works off what it holds.
    limit: Option<usize>,
    queues: Slab<SubjectQueue>,
    by_subject: HashMap<Subject, QueueId>,
    by_pending: HashMap<StreamSeq, QueueId>,
    /// The queues that hold messages, by position, and those of them that have room.
    holding: BTreeSet<(StreamSeq, QueueId)>,
    ready: BTreeSet<(StreamSeq, QueueId)>,
    held_count: u64,
    changed: Vec<QueueId>,
}

impl SubjectQueues {
    pub fn held_count(&self) -> u64 {
        self.held_count
    }

    /// Nothing that is held lies before this.
    pub fn held_from(&self) -> Option<StreamSeq> {
        self.holding.first().map(|&(from, _)| from)
    }

    pub fn holds(&self, subject: &[u8], seq: StreamSeq) -> bool {
        self.by_subject.get(subject).and_then(|&id| self.queues[id].held_from).is_some_and(|from| from <= seq)
    }

    /// Whether there is no limit and nothing is left, so that the consumer can drop the queues.
    pub fn is_spent(&self) -> bool {
        self.limit.is_none() && self.queues.is_empty()
    }

    fn open(&mut self, subject: &[u8]) -> QueueId {
        self.by_subject.get(subject).copied().unwrap_or_else(|| {
            let id = self.queues.insert(SubjectQueue { subject: subject.into(), ..SubjectQueue::default() });
            self.by_subject.insert(subject.into(), id);
            id
        })
    }

    /// Every change to a queue's position or pending messages goes through here.
    fn change(&mut self, id: QueueId, change: impl FnOnce(&mut SubjectQueue)) {
        let queue = &mut self.queues[id];
        let (was_from, was_count) = (queue.held_from, queue.held_count);
        change(queue);
        self.held_count = self.held_count - was_count + queue.held_count;
        if let Some(from) = was_from {
            self.ready.remove(&(from, id));
        }
        if self.limit.is_none_or(|limit| queue.pending.len() < limit) {
            self.ready.extend(queue.held_from.map(|from| (from, id)));
        }
        if queue.held_from != was_from {
            if let Some(from) = was_from {
                self.holding.remove(&(from, id));
            }
            self.holding.extend(queue.held_from.map(|from| (from, id)));
            if !std::mem::replace(&mut queue.is_changed, true) {
                self.changed.push(id);
            }
        }
        if queue.pending.is_empty() && queue.held_from.is_none() && !queue.is_changed {
            self.by_subject.remove(&self.queues.remove(id).subject);
        }
    }

    /// Holds back the cursor's next message if its subject is at the limit, and returns whether it did.
    pub fn hold_back(&mut self, subject: &[u8], seq: StreamSeq) -> bool {
        let Some(&id) = self.by_subject.get(subject) else { return false };
        let queue = &self.queues[id];
        if queue.held_from.is_none() {
            if self.limit.is_none_or(|limit| queue.pending.len() < limit) {
                return false;
            }
            self.change(id, |queue| (queue.held_from, queue.walk) = (Some(seq), None));
        }
        self.count_in(id, seq);
        true
    }

    fn count_in(&mut self, id: QueueId, seq: StreamSeq) {
        let queue = &mut self.queues[id];
        queue.held_count += 1;
        queue.held_until = seq;
        self.held_count += 1;
    }

    /// The oldest held message whose subject has room for it.
    pub fn next_ready(&mut self, store: &Store) -> Result<Option<Found>, Wait> {
        self.first_of(store, |queues| &queues.ready)
    }

    /// Makes `held_from` exact.
    pub fn tighten(&mut self, store: &Store) -> Result<(), Wait> {
        self.first_of(store, |queues| &queues.holding).map(drop)
    }

    fn first_of(
        &mut self,
        store: &Store,
        among: fn(&Self) -> &BTreeSet<(StreamSeq, QueueId)>,
    ) -> Result<Option<Found>, Wait> {
        while let Some(&(_, id)) = among(self).first() {
            store.spend(cost::BLOCK)?;
            let mut found = Ok(None);
            self.change(id, |queue| found = queue.seek(store));
            if let Some(found) = found?.filter(|found| among(self).first() == Some(&(found.entry.seq, id))) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// A message has had its first delivery, or is found to be pending by a recount.
    pub fn add_pending(&mut self, subject: &[u8], seq: StreamSeq) {
        if self.limit.is_none() && !self.by_subject.contains_key(subject) {
            return;
        }
        let id = self.open(subject);
        self.by_pending.insert(seq, id);
        let is_counting = self.limit.is_some();
        self.change(id, |queue| {
            queue.pending.push_back(seq);
            if queue.held_from.is_some_and(|from| from <= seq) {
                (queue.held_from, queue.walk) = (Some(seq.next()), None);
                queue.count_out();
            }
        });
        // Without a limit, a busy subject would keep its queue for ever.
        if !is_counting {
            self.remove_pending(seq);
        }
    }

    /// Returns the pending message that this has brought within the limit, if its subject was beyond that.
    pub fn remove_pending(&mut self, seq: StreamSeq) -> Option<StreamSeq> {
        let (id, limit, mut next) = (self.by_pending.remove(&seq)?, self.limit, None);
        self.change(id, |queue| {
            queue.pending.binary_search(&seq).into_iter().for_each(|place| _ = queue.pending.remove(place));
            next = limit.and_then(|limit| queue.pending.get(limit - 1).copied());
        });
        next
    }

    /// Whether a pending message must not be delivered again yet. Only a limit that was set or lowered later has that effect.
    pub fn is_beyond_limit(&self, seq: StreamSeq) -> bool {
        let first_beyond = self.by_pending.get(&seq).and_then(|&id| self.queues[id].pending.get(self.limit?));
        first_beyond.is_some_and(|&first| first <= seq)
    }

    pub fn handle_removed(&mut self, subject: &[u8], seq: StreamSeq) {
        let is_counted =
            |queue: &SubjectQueue| queue.held_from.is_some_and(|from| (from..=queue.held_until).contains(&seq));
        if let Some(&id) = self.by_subject.get(subject).filter(|&&id| is_counted(&self.queues[id])) {
            self.change(id, SubjectQueue::count_out);
        }
    }

    fn change_all(&mut self, change: impl Fn(&mut SubjectQueue)) {
        self.queues.iter().map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.change(id, &change));
    }

    pub fn forget_pending(&mut self) {
        self.by_pending.clear();
        self.change_all(|queue| queue.pending.clear());
    }

    /// Forgets all but the positions. `add_pending` must follow for each pending message, and then `recount`.
    pub fn begin_recount(&mut self, limit: Option<usize>, filter: &Filter) {
        self.limit = limit;
        self.forget_pending();
        self.change_all(|queue| {
            (queue.held_count, queue.held_until, queue.walk) = (0, StreamSeq::NONE, None);
            queue.held_from.take_if(|_| !filter.matches(&queue.subject));
        });
    }

    /// Counts what is held from `next`, which moves on, up to `until`. The new cursor comes upon the rest.
    pub fn recount(&mut self, store: &Store, next: &mut StreamSeq, until: StreamSeq) -> Result<(), Wait> {
        *next = self.held_from().unwrap_or(StreamSeq::MAX).max(*next);
        while *next <= until
            && let Some(Found { entry, .. }) = store.first_from(*next)?.filter(|found| found.entry.seq <= until)
        {
            store.spend(2 * cost::MATCH)?;
            let holds = |&id: &QueueId| self.queues[id].held_from.is_some_and(|from| from <= entry.seq);
            if let Some(id) = self.by_subject.get(store.subject(entry.subject)).copied().filter(holds) {
                self.count_in(id, entry.seq);
            }
            *next = entry.seq.next();
        }
        self.change_all(|queue| _ = queue.held_from.take_if(|_| queue.held_count == 0));
        Ok(())
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn mark_logged(&mut self) {
        while let Some(id) = self.changed.pop() {
            self.change(id, |queue| queue.is_changed = false);
        }
    }

    /// Appends all positions, or else those that have changed since `mark_logged`.
    pub fn write(&self, out: &mut Vec<u8>, is_whole: bool) {
        let all = self.holding.iter().map(|&(_, id)| id);
        let ids = if is_whole { &all.collect() } else { &self.changed };
        out.put(ids.len() as u64);
        for queue in ids.iter().map(|&id| &self.queues[id]) {
            out.put_bytes(&queue.subject);
            out.put(queue.held_from.unwrap_or(StreamSeq::NONE).0);
        }
    }

    /// Applies what `write` wrote.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        for _ in 0..note.number()? {
            let (subject, from) = (note.bytes()?, StreamSeq(note.number()?));
            let id = self.open(subject);
            self.change(id, |queue| queue.held_from = (from != StreamSeq::NONE).then_some(from));
        }
        Some(())
    }
}

impl SubjectQueue {
    fn count_out(&mut self) {
        self.held_count = self.held_count.saturating_sub(1);
        self.held_from.take_if(|_| self.held_count == 0);
    }

    /// Moves the queue's position up to its first held message, or as far as the search came.
    fn seek(&mut self, store: &Store) -> Result<Option<Found>, Wait> {
        let (Some(from), subject) = (&mut self.held_from, store.find_subject(&self.subject)) else { return Ok(None) };
        let is_own = |found: &Found| Some(found.entry.subject) == subject;
        // A few messages far apart are quicker to reach from the last, since each points to the one before it.
        let gap = (self.held_until - *from) / self.held_count.max(1);
        let is_sparse = gap > self.held_count * u64::from(cost::BLOCK);
        while is_sparse && *self.walk.get_or_insert(self.held_until) >= *from {
            store.spend(cost::BLOCK)?;
            match store.find(self.walk.unwrap_or_default())?.filter(is_own) {
                Some(found) if found.entry.previous() < *from => *from = found.entry.seq,
                Some(found) => {
                    self.walk = Some(found.entry.previous());
                    continue;
                }
                None => self.walk = Some(StreamSeq::NONE),
            }
            break;
        }
        let found = store.scan(from, 1, |entry| Some(entry.subject) == subject || entry.seq > self.held_until)?;
        let found = found.filter(|found| found.entry.seq <= self.held_until);
        // Only damage can have taken a message that was counted.
        if found.is_none() {
            (self.held_from, self.held_count) = (None, 0);
        }
        Ok(found)
    }
}
