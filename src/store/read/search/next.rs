//! Finds the first message from some sequence on that matches a filter. Unlike a cursor, it does not count the later
//! matches.

use super::race::{Race, SCAN_STEP, Side};
use crate::base::ids::StreamSeq;
use crate::store::index::subjects::{SubjectId, SubjectPass};
use crate::store::{Filter, Found, Store, Wait, cost};

#[derive(Debug)]
pub struct NextSearch {
    /// No message before this matches. The scan moves it forward.
    from: StreamSeq,
    race: Race,
    pass: SubjectPass,
    /// The position reached in the current subject's chain.
    chain: Option<StreamSeq>,
    /// The first match among the subjects so far.
    best: StreamSeq,
}

impl NextSearch {
    pub fn new(from: StreamSeq) -> Self {
        Self { from, race: Race::default(), pass: SubjectPass::default(), chain: None, best: StreamSeq::MAX }
    }

    /// Continues the search. The store must not change between the calls of one search.
    pub fn go_on(&mut self, store: &mut Store, filter: &Filter) -> Result<Option<Found>, Wait> {
        if filter.is_everything() {
            return store.first_from(self.from);
        }
        let mut race = self.race;
        let seq = race.run(store, |store, side| match side {
            Side::Subjects => self.by_subject(store, filter),
            Side::Scan => self.by_scan(store, filter),
        });
        self.race = race;
        store.find(seq?)
    }

    fn by_subject(&mut self, store: &mut Store, filter: &Filter) -> Result<StreamSeq, Wait> {
        while let Some(id) = store.next_subject(&mut self.pass, filter)? {
            self.try_subject(store, id)?;
            self.chain = None;
            self.pass.advance();
        }
        Ok(self.best)
    }

    fn try_subject(&mut self, store: &mut Store, id: SubjectId) -> Result<(), Wait> {
        let Some(subject) = store.subjects.get(id).filter(|subject| subject.first < self.best) else { return Ok(()) };
        if subject.first >= self.from {
            let first = match store.only_seq_of(id) {
                Some(only) => Some(only),
                None => seq_of(store.first_of(id)?),
            };
            self.best = first.map_or(self.best, |first| first.min(self.best));
            return Ok(());
        }
        let until = self.chain.get_or_insert(subject.last);
        while *until >= self.from
            && let Some(found) = store.last_until(id, until)?.filter(|found| found.entry.seq >= self.from)
        {
            self.best = self.best.min(found.entry.seq);
            *until = found.entry.previous();
            store.spend(cost::REMOVAL)?;
        }
        Ok(())
    }

    fn by_scan(&mut self, store: &Store, filter: &Filter) -> Result<StreamSeq, Wait> {
        let (cost_each, matches) = store.matcher(filter);
        loop {
            let step_end = self.from.plus(SCAN_STEP as u64);
            match store.scan(&mut self.from, cost_each, |entry| entry.seq >= step_end || matches(entry))? {
                Some(found) if !matches(&found.entry) => store.spend(cost::BLOCK)?,
                found => return Ok(seq_of(found).unwrap_or(StreamSeq::MAX)),
            }
        }
    }
}

fn seq_of(found: Option<Found>) -> Option<StreamSeq> {
    found.map(|found| found.entry.seq)
}
