//! Remembers counts that were expensive to make, and keeps them exact. The count for a reader's next page can then
//! start from the previous page's.
//!
//! An append costs nothing here, since each count records the range that it covers. A removal costs one match per
//! filter.

use std::ops::Range;

use super::count::Count;
use crate::base::ids::StreamSeq;
use crate::store::Filter;

/// Beyond this many filters, the least recently used one is forgotten.
const FILTERS_MAX: usize = 256;
/// Several readers may page through one filter. Beyond this many counts, one of the two closest is forgotten.
const COUNTS_PER_FILTER_MAX: usize = 32;
/// The counts of a longer filter are not kept.
const FILTER_BYTES_MAX: usize = 1024;
/// A filter that is unused for this many removals is forgotten, so that it stops slowing them down.
const REMOVALS_UNUSED_MAX: u32 = 1 << 16;

#[derive(Debug, Clone)]
pub struct Known {
    pub seqs: Range<StreamSeq>,
    /// The number of matching messages in `seqs`.
    pub count: u64,
    /// No matching message in `seqs` lies before this.
    pub first: StreamSeq,
}

impl Known {
    /// Returns a [`Count`] of `wanted` that starts from this known one. The store has no message before `floor`.
    pub fn adjusted_to(&self, wanted: &Range<StreamSeq>, floor: StreamSeq) -> Count {
        let (start, end) = (self.seqs.start.max(floor), self.seqs.end.max(floor));
        Count::starting_at(self.count).plus(wanted.start..start).minus(start..wanted.start).plus(end..wanted.end)
    }
}

struct OfFilter {
    filter: Filter,
    /// The filter's counts, sorted by where their ranges start.
    counts: Vec<Known>,
    removals_unused: u32,
}

/// The known counts of each filter. The most recently used filter comes last.
#[derive(Default)]
pub struct KnownCounts(Vec<OfFilter>);

impl KnownCounts {
    /// Returns the known count from which `wanted` can be counted most quickly.
    pub fn nearest(&mut self, filter: &Filter, wanted: &Range<StreamSeq>, floor: StreamSeq) -> Option<Known> {
        self.touch(filter)?.counts.iter().min_by_key(|known| known.adjusted_to(wanted, floor).span()).cloned()
    }

    fn touch(&mut self, filter: &Filter) -> Option<&mut OfFilter> {
        let place = self.0.iter().rposition(|it| it.filter.patterns() == filter.patterns())?;
        self.0[place].removals_unused = 0;
        self.0[place..].rotate_left(1);
        self.0.last_mut()
    }

    pub fn remember(&mut self, filter: &Filter, known: Known) {
        let Some(OfFilter { counts, .. }) = self.touch(filter) else { return self.add_filter(filter, known) };
        counts.retain(|other| other.seqs.start != known.seqs.start);
        let place = counts.partition_point(|other| other.seqs.start < known.seqs.start);
        counts.insert(place, known);
        if counts.len() > COUNTS_PER_FILTER_MAX {
            let distance = |&lower: &usize| counts[lower + 1].seqs.start - counts[lower].seqs.start;
            let lower = (0..COUNTS_PER_FILTER_MAX).min_by_key(distance).unwrap_or_default();
            counts.remove(lower + usize::from(lower == place));
        }
    }

    fn add_filter(&mut self, filter: &Filter, known: Known) {
        if filter.patterns().iter().map(|pattern| pattern.len()).sum::<usize>() > FILTER_BYTES_MAX {
            return;
        }
        if self.0.len() == FILTERS_MAX {
            self.0.remove(0);
        }
        self.0.push(OfFilter { filter: Filter::new(filter.patterns()), counts: vec![known], removals_unused: 0 });
    }

    #[inline]
    pub fn filter_count(&self) -> usize {
        self.0.len()
    }

    pub fn handle_removed(&mut self, seq: StreamSeq, subject: &[u8]) {
        self.0.retain_mut(|OfFilter { filter, counts, removals_unused }| {
            if counts.first().is_some_and(|first| first.seqs.start <= seq) && filter.matches(subject) {
                for known in counts.iter_mut().filter(|known| known.seqs.contains(&seq)) {
                    known.count = known.count.saturating_sub(1);
                }
            }
            *removals_unused += 1;
            *removals_unused < REMOVALS_UNUSED_MAX
        });
    }
}
