//! Makes one page of the subjects that match a filter, in the order of their texts.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::store::index::subjects::{SubjectId, SubjectPass};
use crate::store::{Filter, Store, Wait, cost};

/// The cost of copying a subject's text and sorting it in.
const COST_EACH: u32 = 4 * cost::REMOVAL;

pub struct SubjectListing {
    filter: Filter,
    /// The page's positions among all the matches.
    page: Range<usize>,
    strategy: Strategy,
    total: usize,
    counts: BTreeMap<String, u64>,
}

enum Strategy {
    /// The matches are contiguous in the index, and these ranks of the page are left. No other page is visited.
    Ranks(Range<usize>),
    /// Visits all matches, and keeps the first ones up to the end of the page. Then drops those before the page's
    /// start.
    Pass(SubjectPass),
}

impl SubjectListing {
    pub fn new(store: &Store, filter: Filter, offset: usize, len_max: usize) -> Self {
        let page = offset..offset.saturating_add(len_max);
        let Some(ranks) = store.subjects.ranks_of(&filter) else {
            return Self {
                filter,
                page,
                strategy: Strategy::Pass(SubjectPass::default()),
                total: 0,
                counts: BTreeMap::new(),
            };
        };
        let rank = |place: usize| ranks.start + place.min(ranks.len());
        Self {
            filter,
            strategy: Strategy::Ranks(rank(page.start)..rank(page.end)),
            page,
            total: ranks.len(),
            counts: BTreeMap::new(),
        }
    }

    /// Continues the listing. The store must not change until this has succeeded.
    pub fn go_on(&mut self, store: &Store) -> Result<(), Wait> {
        let add = |counts: &mut BTreeMap<String, u64>, id: SubjectId| {
            counts.insert(String::from_utf8_lossy(store.subject(id)).into(), store.count_of(id));
            store.charge(COST_EACH + cost::of_match(store.subject(id)));
        };
        match &mut self.strategy {
            Strategy::Ranks(ranks) => {
                while ranks.start < ranks.end {
                    store.spend(0)?;
                    store.subjects.id_at(ranks.start).into_iter().for_each(|id| add(&mut self.counts, id));
                    ranks.start += 1;
                }
            }
            Strategy::Pass(pass) => {
                while let Some(id) = store.next_subject(pass, &self.filter)? {
                    add(&mut self.counts, id);
                    if self.counts.len() > self.page.end {
                        self.counts.pop_last();
                    }
                    self.total += 1;
                    pass.advance();
                }
                while self.page.start > 0 && !self.counts.is_empty() {
                    store.spend(cost::REMOVAL)?;
                    self.counts.pop_first();
                    self.page.start -= 1;
                }
            }
        }
        Ok(())
    }

    /// Returns the number of matching subjects, and the message count of each subject on the page.
    pub fn finish(self) -> (usize, BTreeMap<String, u64>) {
        (self.total, self.counts)
    }
}
