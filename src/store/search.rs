//! Finds single messages. Each search may return [`Wait`], and keeps its progress for the next call.

use super::block::{Entry, place_from};
use super::catalog::Found;
use super::subjects::SubjectId;
use super::{Filter, Nanos, Store, Wait, cost};
use crate::ids::StreamSeq;

/// How far a walk back to a subject's first message has come. Any removal ends it.
#[derive(Debug, Clone, Copy)]
pub struct Chain {
    subject: SubjectId,
    at: StreamSeq,
    steps_left: u64,
}

/// How far a pass over the subjects that match a filter has come.
#[derive(Debug, Clone, Copy, Default)]
pub struct SubjectPass(u32);

impl SubjectPass {
    /// Moves beyond the subject that [`Store::next_subject`] gave.
    pub fn advance(&mut self) {
        self.0 += 1;
    }
}

/// How far a search for the last message that matches a filter has come.
#[derive(Debug, Clone, Copy, Default)]
pub struct LastSearch {
    pass: SubjectPass,
    best: StreamSeq,
}

impl Store {
    #[inline]
    pub fn find(&self, seq: StreamSeq) -> Result<Option<Found>, Wait> {
        self.catalog.find(seq)
    }

    /// The first message at or after `from`.
    #[inline]
    pub fn first_from(&self, mut from: StreamSeq) -> Result<Option<Found>, Wait> {
        self.scan(&mut from, 0, |_| true)
    }

    /// The first message at or after `from` that is wanted. `from` moves up to it, or as far as the search came.
    #[inline]
    pub fn scan(
        &self,
        from: &mut StreamSeq,
        cost_each: u32,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Found>, Wait> {
        while let Some(at) = self.catalog.block_from(*from) {
            let (block, entries) = (self.catalog.block(at), self.catalog.entries(at)?);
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

    /// Where the messages stored at or after `time` begin. Earlier ones may follow, where times step back.
    pub fn seq_from_time(&self, time: Nanos) -> Result<StreamSeq, Wait> {
        let Some(at) = self.catalog.block_from_time(time) else { return Ok(self.totals.last_seq.next()) };
        let entries = self.catalog.entries(at)?;
        let found = entries.iter().find(|entry| entry.time >= time);
        Ok(found.map_or(self.catalog.block(at).last_seq.next(), |entry| entry.seq))
    }

    /// The subject's last message at or before `until`, which moves down as the search goes on.
    ///
    /// Each entry bounds its subject's previous message, so this reads only the blocks that hold the subject, except
    /// where removals have broken that chain.
    pub(super) fn last_until(&self, id: SubjectId, until: &mut StreamSeq) -> Result<Option<Found>, Wait> {
        let floor = self.subjects.get(id).map_or(StreamSeq::MAX, |subject| subject.first);
        while let Some(at) = self.catalog.block_until(*until).filter(|_| *until >= floor) {
            let (block, entries) = (self.catalog.block(at), self.catalog.entries(at)?);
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

    /// The same from wherever `until` is, which may be far beyond the subject's last message.
    pub fn last_of_until(&self, id: SubjectId, until: &mut StreamSeq) -> Result<Option<Found>, Wait> {
        *until = self.subjects.get(id).map_or(StreamSeq::NONE, |subject| subject.last.min(*until));
        self.last_until(id, until)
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

    /// Gives up where the chain is broken.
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

    /// The next subject that has messages and matches. The pass stays on it.
    pub fn next_subject(&self, pass: &mut SubjectPass, filter: &Filter) -> Result<Option<SubjectId>, Wait> {
        loop {
            let id = if filter.is_literal() {
                let Some(text) = filter.patterns().get(pass.0 as usize) else { return Ok(None) };
                self.subjects.find(text)
            } else if pass.0 < self.subjects.slots() {
                self.spend(cost::MATCH)?;
                Some(SubjectId(pass.0)).filter(|&id| filter.matches(self.subjects.text(id)))
            } else {
                return Ok(None);
            };
            if let Some(id) = id.filter(|&id| self.count_of(id) > 0) {
                return Ok(Some(id));
            }
            pass.advance();
        }
    }

    /// The store must not change between the calls of one search.
    pub fn last_matching(&mut self, search: &mut LastSearch, filter: &Filter) -> Result<Option<Found>, Wait> {
        if filter.is_everything()
            && let Some(last) = self.find(self.totals.last_seq)?
        {
            return Ok(Some(last));
        }
        while let Some(id) = self.next_subject(&mut search.pass, filter)? {
            if self.subjects.get(id).is_some_and(|subject| subject.last > search.best) {
                search.best = search.best.max(self.last_of(id)?.map_or(StreamSeq::NONE, |last| last.entry.seq));
            }
            search.pass.advance();
        }
        self.find(search.best)
    }
}
