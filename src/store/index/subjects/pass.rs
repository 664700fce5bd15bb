//! Visits each subject that has messages and matches a filter. It visits each once, in no particular order and in short
//! steps.

use super::Subjects;
use super::slots::SubjectId;
use super::walk::{Step, Walk, literal_prefix, prefix_of_all};
use crate::store::budget::cost;
use crate::store::filter::Filter;

/// A pattern is broad if one subject in this many matches it. Trying all subjects in id order is then quicker, since
/// that is roughly the order of their memory and of their messages.
const BROAD_SHARE: usize = 4;
/// The cost of a pass is not estimated for a filter with more patterns than this.
const PATTERNS_ESTIMATED_MAX: usize = 16;

/// The progress of a pass. Subjects may be removed meanwhile, but may be added only if the filter matches everything.
#[derive(Debug, Default)]
pub struct SubjectPass {
    current: Option<SubjectId>,
    /// The index of the current pattern; the earlier ones are done. A subject is visited under the first pattern that
    /// it matches.
    pattern: usize,
    strategy: Strategy,
    /// The steps that the pass's walks have taken so far.
    steps: u64,
}

#[derive(Debug, Default)]
enum Strategy {
    #[default]
    Undecided,
    Walk(Box<Walk>),
    /// Tries every subject from this id on, against all the remaining patterns.
    ById(SubjectId),
}

impl SubjectPass {
    /// The subject that the pass is at.
    pub(in crate::store) fn current(&self) -> Option<SubjectId> {
        self.current
    }

    /// Moves beyond the subject that [`Store::next_subject`](crate::store::Store::next_subject) gave.
    pub fn advance(&mut self) {
        self.current = None;
    }

    /// Takes one step, which may set the current subject. Returns the step's cost, or `None` at the end of the pass.
    pub(in crate::store) fn step(&mut self, subjects: &Subjects, filter: &Filter) -> Option<u32> {
        let (all, first) = (subjects.slots.all(), self.pattern);
        match &mut self.strategy {
            Strategy::Undecided => self.begin_pattern(subjects, filter),
            Strategy::ById(next) if next.0 >= all.slots() => None,
            Strategy::ById(next) => {
                let id = std::mem::replace(next, all.skip_vacant(SubjectId(next.0 + 1)));
                let is_left = |text| filter.first_match(text).is_some_and(|pattern| pattern >= first);
                self.current = (filter.is_everything() || is_left(all.text(id))).then_some(id);
                Some(cost::of_match(all.text(id)))
            }
            Strategy::Walk(walk) => {
                self.steps += 1;
                let pattern = &filter.patterns()[first];
                match subjects.index.as_ref().map_or(Step::Ended, |index| walk.step(index, all, pattern)) {
                    Step::Candidate(id) => {
                        self.current = (filter.first_match(all.text(id)) == Some(first)).then_some(id);
                        return Some(3 * cost::of_match(all.text(id)));
                    }
                    Step::Missed => return Some(2 * cost::of_match(pattern)),
                    Step::Fetched => {}
                    Step::Ended => self.end_pattern(),
                }
                Some(cost::SEEK)
            }
        }
    }

    fn begin_pattern(&mut self, subjects: &Subjects, filter: &Filter) -> Option<u32> {
        if filter.is_everything() {
            self.strategy = Strategy::ById(SubjectId(0));
            return Some(0);
        }
        let pattern = filter.patterns().get(self.pattern)?;
        if filter.is_literal() || literal_prefix(pattern).len() == pattern.len() {
            let is_own = filter.is_literal() || filter.first_match(pattern) == Some(self.pattern);
            self.current = subjects.find(pattern).filter(|_| is_own);
            self.end_pattern();
            return Some(cost::BLOCK);
        }
        // Patterns that overlap could otherwise walk over the same subjects again and again.
        let has_walked_all = self.steps > subjects.count();
        let is_broad = |count: usize| count * BROAD_SHARE >= subjects.slots() as usize;
        let ranks = prefix_of_all(pattern).and_then(|prefix| subjects.ranks_under(prefix));
        self.strategy =
            if subjects.index.is_none() || has_walked_all || ranks.is_some_and(|ranks| is_broad(ranks.len())) {
                Strategy::ById(SubjectId(0))
            } else {
                Strategy::Walk(Box::new(Walk::new(pattern)))
            };
        Some(cost::SEEK)
    }

    fn end_pattern(&mut self) {
        self.pattern += 1;
        self.strategy = Strategy::Undecided;
    }

    /// Estimates an upper bound on the number of subjects that a pass would look at.
    pub(in crate::store) fn len_max(subjects: &Subjects, filter: &Filter) -> u64 {
        let of_pattern = |pattern: &[u8]| match (literal_prefix(pattern), &subjects.index) {
            (prefix, _) if prefix.len() == pattern.len() => 1,
            (_, None) => subjects.count(),
            (prefix, Some(index)) => {
                index.ranks_under(subjects.slots.all(), prefix).len().min(index.shortest_list(pattern).1) as u64
            }
        };
        match filter.patterns() {
            patterns if filter.is_literal() => patterns.len() as u64,
            patterns if (1..=PATTERNS_ESTIMATED_MAX).contains(&patterns.len()) => {
                patterns.iter().map(|pattern| of_pattern(pattern)).sum()
            }
            _ => subjects.count(),
        }
    }
}
