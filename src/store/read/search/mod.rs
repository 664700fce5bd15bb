//! Finds single messages. Each search may return [`Wait`], and keeps its progress for the next call.

mod listing;
mod next;
mod race;
#[cfg(test)]
mod tests;

pub use self::listing::SubjectListing;
pub use self::next::NextSearch;
use self::race::{Race, SCAN_STEP, Side};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::index::block::{Entry, place_from};
use crate::store::index::messages::Found;
use crate::store::index::subjects::{SubjectId, SubjectPass};
use crate::store::{Filter, Store, Wait, cost};

/// The progress of a walk back along a subject's chain to its first message. Any removal cancels the walk.
#[derive(Debug, Clone, Copy)]
pub struct Chain {
    subject: SubjectId,
    at: StreamSeq,
    steps_left: u64,
}

/// The progress of a search for the last message that matches a filter.
#[derive(Debug, Default)]
pub struct LastSearch {
    race: Race,
    pass: SubjectPass,
    /// The last match among the subjects so far.
    best: StreamSeq,
    /// The scan has found no match after this.
    until: Option<StreamSeq>,
}

/// The progress of a search for a subject's last message as of some sequence.
#[derive(Debug, Default)]
pub struct AsOfSearch {
    race: Race,
    /// Two searches race. `chain` follows the subject's chain back from its last message, and `scan` goes back from the
    /// sequence.
    chain: Option<StreamSeq>,
    scan: Option<StreamSeq>,
}

impl Store {
    #[inline]
    pub fn find(&self, seq: StreamSeq) -> Result<Option<Found>, Wait> {
        self.index.find(seq)
    }

    /// The first message at or after `from`.
    #[inline]
    pub fn first_from(&self, mut from: StreamSeq) -> Result<Option<Found>, Wait> {
        self.scan(&mut from, 0, |_| true)
    }

    /// Finds the first wanted message at or after `from`. Moves `from` up to that message, or as far as the search got.
    #[inline]
    pub fn scan(
        &self,
        from: &mut StreamSeq,
        cost_each: u32,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Found>, Wait> {
        while let Some(at) = self.index.block_from(*from) {
            let (block, entries) = (self.index.block(at), self.index.entries(at)?);
            let start = place_from(entries, *from);
            if let Some(place) = block.live_from(start).find(|&place| is_wanted(&entries[place])) {
                self.charge((place - start) as u32 * cost_each);
                *from = entries[place].seq;
                return Ok(Some(Found { entry: entries[place], at, place }));
            }
            *from = block.last_seq.next();
            if cost_each > 0 {
                self.spend(cost::BLOCK + (entries.len() - start) as u32 * cost_each)?;
            }
        }
        *from = self.totals.last_seq.next().max(*from);
        Ok(None)
    }

    /// Returns the first sequence whose time is at or after `time`. Where times step back, later messages may still
    /// have earlier times.
    pub fn seq_from_time(&self, time: Timestamp) -> Result<StreamSeq, Wait> {
        let Some(at) = self.index.block_from_time(time) else { return Ok(self.totals.last_seq.next()) };
        let entries = self.index.entries(at)?;
        let found = entries.iter().find(|entry| entry.time >= time);
        Ok(found.map_or(self.index.block(at).last_seq.next(), |entry| entry.seq))
    }

    /// Finds the subject's last message at or before `until`, and moves `until` down as the search proceeds.
    ///
    /// Each entry bounds its subject's previous message, so this reads only the blocks that hold the subject, except
    /// where removals have broken that chain.
    pub(super) fn last_until(&self, id: SubjectId, until: &mut StreamSeq) -> Result<Option<Found>, Wait> {
        let floor = self.subjects.get(id).map_or(StreamSeq::MAX, |subject| subject.first);
        while let Some(at) = self.index.block_until(*until).filter(|_| *until >= floor) {
            let (block, entries) = (self.index.block(at), self.index.entries(at)?);
            let end = place_from(entries, *until);
            let end = end + usize::from(entries.get(end).is_some_and(|entry| entry.seq == *until));
            let place = entries[..end].iter().rposition(|entry| entry.subject == id);
            match place.map(|place| Found { entry: entries[place], at, place }) {
                Some(found) if block.is_live(found.place) => {
                    *until = found.entry.seq;
                    return Ok(Some(found));
                }
                Some(found) => *until = found.entry.previous(),
                None => *until = block.first_seq.previous(),
            }
            self.spend(cost::BLOCK + (end - place.unwrap_or(0)) as u32)?;
        }
        Ok(None)
    }

    /// Like `last_until`, for an `until` that may start far beyond the subject's last message.
    pub fn last_of_until(&self, id: SubjectId, until: &mut StreamSeq) -> Result<Option<Found>, Wait> {
        *until = self.subjects.get(id).map_or(StreamSeq::NONE, |subject| subject.last.min(*until));
        self.last_until(id, until)
    }

    /// Finds the subject's last message at or before `as_of`, which may be any sequence.
    pub fn last_as_of(&self, search: &mut AsOfSearch, id: SubjectId, as_of: StreamSeq) -> Result<Option<Found>, Wait> {
        let Some(subject) = self.subjects.get(id).filter(|subject| subject.first <= as_of) else { return Ok(None) };
        let AsOfSearch { race, chain, scan } = search;
        let chain = chain.get_or_insert(subject.last);
        if *chain <= as_of {
            return self.last_until(id, chain);
        }
        race.run(&mut &*self, |_, side| {
            if side == Side::Scan {
                return self.last_until(id, scan.get_or_insert(as_of));
            }
            loop {
                match self.last_until(id, chain)? {
                    Some(found) if found.entry.seq > as_of => *chain = found.entry.previous(),
                    found => return Ok(found),
                }
                self.spend(cost::REMOVAL)?;
            }
        })
    }

    /// If a subject's bounds are equal, returns the sequence of its only message. That saves reading its block.
    pub(super) fn only_seq_of(&self, id: SubjectId) -> Option<StreamSeq> {
        self.subjects.get(id).filter(|subject| subject.first == subject.last).map(|subject| subject.last)
    }

    pub fn last_of(&mut self, id: SubjectId) -> Result<Option<Found>, Wait> {
        let Some(before) = self.subjects.get(id).filter(|subject| subject.count > 0).map(|subject| subject.last) else {
            return Ok(None);
        };
        let mut last = before;
        let found = self.last_until(id, &mut last);
        if matches!(found, Ok(None)) {
            self.subjects.correct_count(id, 0);
        } else if last != before {
            self.subjects.get_mut(id).expect("it was just seen").last = last;
        }
        found
    }

    pub fn first_of(&mut self, id: SubjectId) -> Result<Option<Found>, Wait> {
        let Some(subject) = self.subjects.get(id).filter(|subject| subject.count > 0) else { return Ok(None) };
        let (count, mut first) = (subject.count, subject.first);
        let is_sparse = (subject.last - first) / count > count * u64::from(cost::BLOCK);
        if is_sparse && let Some(found) = self.first_by_chain(id, count)? {
            return Ok(Some(found));
        }
        let found = self.scan(&mut first, 1, |entry| entry.subject == id);
        if matches!(found, Ok(None)) {
            self.subjects.correct_count(id, 0);
        } else {
            self.subjects.get_mut(id).expect("it was just seen").first = first;
        }
        found
    }

    /// Finds a subject's first message by following its chain back. Returns `None` if removals have broken the chain.
    fn first_by_chain(&mut self, subject: SubjectId, count: u64) -> Result<Option<Found>, Wait> {
        let mut chain = match self.chain.filter(|chain| chain.subject == subject) {
            Some(chain) => chain,
            None => Chain {
                subject,
                at: self.last_of(subject)?.map_or(StreamSeq::NONE, |it| it.entry.seq),
                steps_left: count - 1,
            },
        };
        loop {
            self.chain = Some(chain);
            match self.find(chain.at)?.filter(|found| found.entry.subject == subject) {
                Some(found) if chain.steps_left > 0 => {
                    self.spend(cost::BLOCK)?;
                    chain = Chain { at: found.entry.previous(), steps_left: chain.steps_left - 1, ..chain };
                }
                found => return Ok(found),
            }
        }
    }

    /// Returns the next matching subject that has messages. The pass stays on that subject until it is advanced.
    pub fn next_subject(&self, pass: &mut SubjectPass, filter: &Filter) -> Result<Option<SubjectId>, Wait> {
        loop {
            if let Some(id) = pass.current().filter(|&id| self.count_of(id) > 0) {
                return Ok(Some(id));
            }
            pass.advance();
            self.spend(0)?;
            let Some(cost) = pass.step(&self.subjects, filter) else { return Ok(None) };
            self.charge(cost);
        }
    }

    /// Returns the cost of testing whether an entry's subject matches, and the test.
    #[inline]
    pub(super) fn matcher(&self, filter: &Filter) -> (u32, impl Fn(&Entry) -> bool) {
        let only = match filter.patterns() {
            [only] if filter.is_literal() => Some(self.subjects.find(only)),
            _ => None,
        };
        let matches = move |entry: &Entry| match only {
            Some(id) => Some(entry.subject) == id,
            None => filter.is_everything() || filter.matches(self.subjects.text(entry.subject)),
        };
        (if only.is_some() || filter.is_everything() { 2 } else { cost::MATCH }, matches)
    }

    /// Finds the last message that matches. The store must not change between the calls of one search.
    pub fn last_matching(&mut self, search: &mut LastSearch, filter: &Filter) -> Result<Option<Found>, Wait> {
        let LastSearch { race, pass, best, until } = search;
        let until = until.get_or_insert(self.totals.last_seq);
        if filter.is_everything() {
            return self.scan_back(until, filter);
        }
        let seq = race.run(self, |store, side| match side {
            Side::Subjects => store.last_by_subject(pass, best, filter),
            Side::Scan => Ok(store.scan_back(until, filter)?.map_or(StreamSeq::NONE, |found| found.entry.seq)),
        })?;
        self.find(seq)
    }

    fn last_by_subject(
        &mut self,
        pass: &mut SubjectPass,
        best: &mut StreamSeq,
        filter: &Filter,
    ) -> Result<StreamSeq, Wait> {
        while let Some(id) = self.next_subject(pass, filter)? {
            if self.subjects.get(id).is_some_and(|subject| subject.last > *best) {
                *best = self.last_of(id)?.map_or(*best, |last| last.entry.seq.max(*best));
            }
            pass.advance();
        }
        Ok(*best)
    }

    /// Finds the last match at or before `until`. Moves `until` down to that message, or as far as the search got.
    fn scan_back(&self, until: &mut StreamSeq, filter: &Filter) -> Result<Option<Found>, Wait> {
        let (cost_each, matches) = self.matcher(filter);
        while let Some(at) = self.index.block_until(*until) {
            let (block, entries) = (self.index.block(at), self.index.entries(at)?);
            let end = entries.partition_point(|entry| entry.seq <= *until);
            // The placeholders for lost records repeat the sequence before them, so a step must not end among them.
            let start = entries.get(end.saturating_sub(SCAN_STEP)).map_or(0, |entry| place_from(entries, entry.seq));
            if let Some(place) = (start..end).rfind(|&place| block.is_live(place) && matches(&entries[place])) {
                *until = entries[place].seq;
                return Ok(Some(Found { entry: entries[place], at, place }));
            }
            *until = if start == 0 { block.first_seq } else { entries[start].seq }.previous();
            self.spend(cost::BLOCK + (end - start) as u32 * cost_each)?;
        }
        Ok(None)
    }
}
