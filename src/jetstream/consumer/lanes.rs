//! Keeps each subject's pending messages within a limit, while other subjects go on.
//!
//! The consumer's cursor passes over a message whose subject is at the limit, and that subject's lane holds it back. A
//! lane keeps a position and a count, however many it holds. Lanes with room are served before the cursor moves, so there
//! are about as many lanes as pending messages at most. Only the positions are logged: the rest is found again by a
//! recount.

use std::collections::{BTreeSet, VecDeque};

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use crate::base::ids::StreamSeq;
use crate::store::{Filter, Found, Put, Reader, Store, Wait, cost};

type Subject = SmallVec<[u8; 32]>;
type LaneId = usize;

#[derive(Default)]
struct Lane {
    subject: Subject,
    /// In stream order.
    pending: VecDeque<StreamSeq>,
    /// None of the subject's messages from here on has been delivered. Its first may lie further on.
    held_from: Option<StreamSeq>,
    /// Those of them that the cursor has passed, and a bound on the last.
    held_count: u64,
    held_until: StreamSeq,
    /// How far a walk back along the subject's chain has come. `NONE` once that has proved broken.
    walk: Option<StreamSeq>,
    /// The log lacks its position, so it stays even if it is empty.
    is_changed: bool,
}

#[derive(Default)]
pub struct Lanes {
    /// `None` for a consumer that has no limit any more, and only works off what it holds.
    limit: Option<usize>,
    lanes: Slab<Lane>,
    by_subject: HashMap<Subject, LaneId>,
    by_pending: HashMap<StreamSeq, LaneId>,
    /// The lanes that hold messages, by position, and those of them that have room.
    holding: BTreeSet<(StreamSeq, LaneId)>,
    ready: BTreeSet<(StreamSeq, LaneId)>,
    held_count: u64,
    changed: Vec<LaneId>,
}

impl Lanes {
    pub fn held_count(&self) -> u64 {
        self.held_count
    }

    /// Nothing that is held lies before this.
    pub fn held_from(&self) -> Option<StreamSeq> {
        self.holding.first().map(|&(from, _)| from)
    }

    pub fn holds(&self, subject: &[u8], seq: StreamSeq) -> bool {
        self.by_subject.get(subject).and_then(|&id| self.lanes[id].held_from).is_some_and(|from| from <= seq)
    }

    /// Whether the consumer can do without it.
    pub fn is_spent(&self) -> bool {
        self.limit.is_none() && self.lanes.is_empty()
    }

    fn open(&mut self, subject: &[u8]) -> LaneId {
        self.by_subject.get(subject).copied().unwrap_or_else(|| {
            let id = self.lanes.insert(Lane { subject: subject.into(), ..Lane::default() });
            self.by_subject.insert(subject.into(), id);
            id
        })
    }

    /// Every change to a lane's position or pending messages goes through here.
    fn change(&mut self, id: LaneId, change: impl FnOnce(&mut Lane)) {
        let lane = &mut self.lanes[id];
        let (was_from, was_count) = (lane.held_from, lane.held_count);
        change(lane);
        self.held_count = self.held_count - was_count + lane.held_count;
        was_from.inspect(|&from| _ = self.ready.remove(&(from, id)));
        if self.limit.is_none_or(|limit| lane.pending.len() < limit) {
            self.ready.extend(lane.held_from.map(|from| (from, id)));
        }
        if lane.held_from != was_from {
            was_from.inspect(|&from| _ = self.holding.remove(&(from, id)));
            self.holding.extend(lane.held_from.map(|from| (from, id)));
            if !std::mem::replace(&mut lane.is_changed, true) {
                self.changed.push(id);
            }
        }
        if lane.pending.is_empty() && lane.held_from.is_none() && !lane.is_changed {
            self.by_subject.remove(&self.lanes.remove(id).subject);
        }
    }

    /// Takes the cursor's next message, if that must wait.
    pub fn hold_back(&mut self, subject: &[u8], seq: StreamSeq) -> bool {
        let Some(&id) = self.by_subject.get(subject) else { return false };
        let lane = &self.lanes[id];
        if lane.held_from.is_none() {
            if self.limit.is_none_or(|limit| lane.pending.len() < limit) {
                return false;
            }
            self.change(id, |lane| (lane.held_from, lane.walk) = (Some(seq), None));
        }
        self.count_in(id, seq);
        true
    }

    fn count_in(&mut self, id: LaneId, seq: StreamSeq) {
        let lane = &mut self.lanes[id];
        (lane.held_count, lane.held_until) = (lane.held_count + 1, seq);
        self.held_count += 1;
    }

    /// The oldest held message whose subject has room for it.
    pub fn next_ready(&mut self, store: &Store) -> Result<Option<Found>, Wait> {
        self.first_of(store, |lanes| &lanes.ready)
    }

    /// Makes `held_from` exact.
    pub fn tighten(&mut self, store: &Store) -> Result<(), Wait> {
        self.first_of(store, |lanes| &lanes.holding).map(drop)
    }

    fn first_of(
        &mut self,
        store: &Store,
        among: fn(&Self) -> &BTreeSet<(StreamSeq, LaneId)>,
    ) -> Result<Option<Found>, Wait> {
        while let Some(&(_, id)) = among(self).first() {
            store.spend(cost::BLOCK)?;
            let mut found = Ok(None);
            self.change(id, |lane| found = lane.seek(store));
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
        self.change(id, |lane| {
            lane.pending.push_back(seq);
            if lane.held_from.is_some_and(|from| from <= seq) {
                (lane.held_from, lane.walk) = (Some(seq.next()), None);
                lane.count_out();
            }
        });
        // Without a limit, a busy subject would keep its lane for ever.
        if !is_counting {
            self.remove_pending(seq);
        }
    }

    /// Returns the pending message that this has brought within the limit, if its subject was beyond that.
    pub fn remove_pending(&mut self, seq: StreamSeq) -> Option<StreamSeq> {
        let (id, limit, mut next) = (self.by_pending.remove(&seq)?, self.limit, None);
        self.change(id, |lane| {
            lane.pending.binary_search(&seq).into_iter().for_each(|place| _ = lane.pending.remove(place));
            next = limit.and_then(|limit| lane.pending.get(limit - 1).copied());
        });
        next
    }

    /// Whether a pending message must not be delivered again yet. Only a limit that was set or lowered later has that effect.
    pub fn is_beyond_limit(&self, seq: StreamSeq) -> bool {
        let first_beyond = self.by_pending.get(&seq).and_then(|&id| self.lanes[id].pending.get(self.limit?));
        first_beyond.is_some_and(|&first| first <= seq)
    }

    pub fn handle_removed(&mut self, subject: &[u8], seq: StreamSeq) {
        let is_counted = |lane: &Lane| lane.held_from.is_some_and(|from| (from..=lane.held_until).contains(&seq));
        if let Some(&id) = self.by_subject.get(subject).filter(|&&id| is_counted(&self.lanes[id])) {
            self.change(id, Lane::count_out);
        }
    }

    fn change_all(&mut self, change: impl Fn(&mut Lane)) {
        self.lanes.iter().map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.change(id, &change));
    }

    pub fn forget_pending(&mut self) {
        self.by_pending.clear();
        self.change_all(|lane| lane.pending.clear());
    }

    /// Forgets all but the positions. `add_pending` must follow for each pending message, and then `recount`.
    pub fn begin_recount(&mut self, limit: Option<usize>, filter: &Filter) {
        self.limit = limit;
        self.forget_pending();
        self.change_all(|lane| {
            (lane.held_count, lane.held_until, lane.walk) = (0, StreamSeq::NONE, None);
            lane.held_from.take_if(|_| !filter.matches(&lane.subject));
        });
    }

    /// Counts what is held from `next`, which moves on, up to `until`. The new cursor comes upon the rest.
    pub fn recount(&mut self, store: &Store, next: &mut StreamSeq, until: StreamSeq) -> Result<(), Wait> {
        *next = self.held_from().unwrap_or(StreamSeq::MAX).max(*next);
        while *next <= until
            && let Some(Found { entry, .. }) = store.first_from(*next)?.filter(|found| found.entry.seq <= until)
        {
            store.spend(2 * cost::MATCH)?;
            let holds = |&id: &LaneId| self.lanes[id].held_from.is_some_and(|from| from <= entry.seq);
            if let Some(id) = self.by_subject.get(store.subject(entry.subject)).copied().filter(holds) {
                self.count_in(id, entry.seq);
            }
            *next = entry.seq.next();
        }
        self.change_all(|lane| _ = lane.held_from.take_if(|_| lane.held_count == 0));
        Ok(())
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn mark_logged(&mut self) {
        while let Some(id) = self.changed.pop() {
            self.change(id, |lane| lane.is_changed = false);
        }
    }

    /// Appends all positions, or else those that have changed since `mark_logged`.
    pub fn write(&self, out: &mut Vec<u8>, is_whole: bool) {
        let all = self.holding.iter().map(|&(_, id)| id);
        let ids = if is_whole { &all.collect() } else { &self.changed };
        out.put(ids.len() as u64);
        for lane in ids.iter().map(|&id| &self.lanes[id]) {
            out.put_bytes(&lane.subject);
            out.put(lane.held_from.unwrap_or(StreamSeq::NONE).0);
        }
    }

    /// Applies what `write` wrote.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        for _ in 0..note.number()? {
            let (subject, from) = (note.bytes()?, StreamSeq(note.number()?));
            let id = self.open(subject);
            self.change(id, |lane| lane.held_from = (from != StreamSeq::NONE).then_some(from));
        }
        Some(())
    }
}

impl Lane {
    fn count_out(&mut self) {
        self.held_count = self.held_count.saturating_sub(1);
        self.held_from.take_if(|_| self.held_count == 0);
    }

    /// Moves its position up to its first held message, or as far as the search came.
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
