//! A cursor reads the messages that match a filter in order, and knows exactly how many are left.
//!
//! A [`CursorBuilder`] counts them from the table of subjects if it can. Otherwise it scans the shortest range that
//! will do: from the start, from the end, or from a remembered count. If the matches are sparse, it lists them by
//! following each subject's chain of previous messages, so that the cursor never scans the gaps.

mod count;
mod known;
mod matches;

use std::collections::BTreeSet;

use self::count::Count;
use self::known::Known;
pub use self::known::KnownCounts;
pub use self::matches::MatchScan;
use super::search::AsOfSearch;
use crate::base::ids::StreamSeq;
use crate::store::index::messages::Found;
use crate::store::index::subjects::{Subject, SubjectId, SubjectPass};
use crate::store::{Filter, Store, Totals, Wait, cost};

/// The most sparse messages that a cursor lists.
const LISTED_MAX: u64 = 1 << 16;
/// Messages are sparse if at least this many others lie between two, on average.
const SPARSE_GAP_MIN: u64 = 256;
/// This many messages are quicker to scan than to count by subject.
const SCANNED_ANYWAY: u64 = 4096;
/// A count that took fewer steps than this is not worth remembering.
const REMEMBERED_STEPS_MIN: u64 = 512;

/// The cursor's owner must report each matching message that is added or removed.
#[derive(Debug, Default)]
pub struct Cursor {
    /// No message that the cursor has yet to return lies before this.
    next: StreamSeq,
    left: u64,
    /// Up to `listed_until`, the cursor returns these messages and no others.
    listed: BTreeSet<StreamSeq>,
    listed_until: StreamSeq,
}

impl Cursor {
    pub fn left(&self) -> u64 {
        self.left
    }

    #[inline]
    pub fn handle_added(&mut self, seq: StreamSeq) {
        if seq >= self.next {
            if self.left == 0 {
                self.next = seq;
            }
            self.left += 1;
        }
    }

    #[inline]
    pub fn handle_removed(&mut self, seq: StreamSeq) {
        if seq >= self.next && (seq > self.listed_until || self.listed.remove(&seq)) {
            self.left = self.left.saturating_sub(1);
        }
    }

    /// Moves past the message that [`Store::peek`] returned.
    #[inline]
    pub fn pass(&mut self, seq: StreamSeq) {
        self.handle_removed(seq);
        self.next = seq.next();
    }

    /// Whether the cursor will skip this message, which matches its filter and lies ahead of it.
    pub fn skips(&self, seq: StreamSeq) -> bool {
        seq <= self.listed_until && !self.listed.contains(&seq)
    }

    /// Whether the cursor's next messages are listed and far apart.
    #[inline]
    pub fn is_listed(&self) -> bool {
        self.listed
            .first()
            .zip(self.listed.last())
            .is_some_and(|(first, last)| *last - *first >= 16 * self.listed.len() as u64)
    }

    pub fn first_listed(&self) -> Option<StreamSeq> {
        self.listed.first().copied()
    }
}

/// Builds a [`Cursor`] over one or more turns. The store must not change until that is finished.
#[derive(Debug)]
pub struct CursorBuilder {
    /// The first sequence that has yet to be counted.
    from: StreamSeq,
    /// About how many messages will be read from the cursor.
    likely_reads: u64,
    stage: Stage,
    pass: SubjectPass,
    /// The quickest scan found so far that yields the count.
    count: Count,
    /// No match from `from` on lies before this.
    first: StreamSeq,
    /// How many subjects have been tallied and messages listed.
    steps: u64,
    /// The store's totals when the count began.
    totals: Option<Totals>,
    cursor: Cursor,
}

#[derive(Debug)]
enum Stage {
    /// Lists the last message of each subject, as of this sequence.
    ListLatest(StreamSeq, AsOfSearch),
    Plan,
    Tally(Tally),
    List(Listing),
    Count,
}

#[derive(Debug)]
struct Tally {
    all: Sum,
    /// Leaves out the subjects that end before the builder's start. The others may have messages before the start too.
    reaching: Sum,
    /// With more subjects than this, scanning is quicker.
    subjects_max: u64,
}

/// The number of messages on some subjects, and bounds on their sequences.
#[derive(Debug, Clone, Copy)]
struct Sum {
    count: u64,
    first: StreamSeq,
    last: StreamSeq,
}

impl Sum {
    const EMPTY: Self = Self { count: 0, first: StreamSeq::MAX, last: StreamSeq::NONE };

    fn add(&mut self, subject: &Subject) {
        self.count = self.count.saturating_add(subject.count);
        self.first = self.first.min(subject.first);
        self.last = self.last.max(subject.last);
    }
}

#[derive(Debug, Default)]
struct Listing {
    len: u64,
    /// With more messages than this, scanning is quicker.
    len_max: u64,
    /// The position reached in the current subject's chain.
    chain: Option<StreamSeq>,
}

/// The result of a stage.
enum Outcome {
    Next(Stage),
    Counted(u64),
}

impl CursorBuilder {
    /// Rebuilds a cursor for which [`Store::should_list`] holds, with its messages listed.
    pub fn to_list(cursor: &Cursor) -> Self {
        let stage = Stage::List(Listing { len_max: u64::MAX, ..Listing::default() });
        Self { stage, ..Self::new(cursor.next.max(cursor.listed_until.next()), StreamSeq::NONE) }
    }

    /// Builds a cursor that starts at `from`. Up to `latest_until`, it returns only the last message of each subject.
    pub fn new(from: StreamSeq, latest_until: StreamSeq) -> Self {
        let has_latest = latest_until >= from && latest_until != StreamSeq::NONE;
        Self {
            from,
            likely_reads: u64::MAX,
            stage: if has_latest { Stage::ListLatest(latest_until, AsOfSearch::default()) } else { Stage::Plan },
            pass: SubjectPass::default(),
            count: Count::default(),
            first: from,
            steps: 0,
            totals: None,
            cursor: Cursor { next: from, ..Cursor::default() },
        }
    }

    /// Builds a cursor from which about `len` messages will be read. `len` is only a hint: the cursor still has all the
    /// matches.
    pub fn of_page(from: StreamSeq, len: u64) -> Self {
        Self { likely_reads: len, ..Self::new(from, StreamSeq::NONE) }
    }

    fn go_on(&mut self, store: &Store, filter: &Filter) -> Result<Cursor, Wait> {
        loop {
            let outcome = match self.stage {
                Stage::ListLatest(..) => self.list_latest(store, filter)?,
                Stage::Plan => self.plan(store, filter),
                Stage::Tally(_) => self.tally(store, filter)?,
                Stage::List(_) => self.list(store, filter)?,
                Stage::Count => Outcome::Counted(self.count.go_on(store, filter)?),
            };
            match outcome {
                Outcome::Next(stage) => self.stage = stage,
                Outcome::Counted(count) => return Ok(self.finish(store, filter, count)),
            }
            self.pass = SubjectPass::default();
        }
    }

    fn list_latest(&mut self, store: &Store, filter: &Filter) -> Result<Outcome, Wait> {
        let Stage::ListLatest(until, search) = &mut self.stage else { unreachable!("it is the stage") };
        while let Some(id) = store.next_subject(&mut self.pass, filter)? {
            let seq = match store.only_seq_of(id) {
                Some(only) => Some(only),
                None => store.last_as_of(search, id, *until)?.map(|found| found.entry.seq),
            };
            self.cursor.listed.extend(seq.filter(|seq| (self.from..=*until).contains(seq)));
            store.charge(cost::REMOVAL);
            *search = AsOfSearch::default();
            self.pass.advance();
        }
        self.cursor.left = self.cursor.listed.len() as u64;
        self.cursor.listed_until = *until;
        self.from = until.next();
        Ok(Outcome::Next(Stage::Plan))
    }

    fn plan(&mut self, store: &Store, filter: &Filter) -> Outcome {
        let end = store.totals.last_seq.next();
        let floor = store.first_roughly().map_or(end, |(first, _)| first);
        let seqs = self.from.max(floor)..end;
        if seqs.is_empty() {
            return Outcome::Counted(0);
        }
        self.totals = Some(store.totals);
        self.count = Count::default().plus(seqs.clone());
        let mut read_span = seqs.end - seqs.start;
        if let Some(known) = store.known_counts.borrow_mut().nearest(filter, &seqs, floor) {
            self.count.prefer(known.adjusted_to(&seqs, floor));
            read_span = self.share_read(read_span, known.count);
            if known.seqs.start <= seqs.start {
                self.first = self.first.max(known.first);
            }
        }
        if filter.is_everything() {
            self.count.prefer(Count::starting_at(store.totals.messages).minus(floor..seqs.start));
            return Outcome::Next(Stage::Count);
        }
        let subjects_max = self.count.span().saturating_add(read_span);
        Outcome::Next(Stage::Tally(Tally { all: Sum::EMPTY, reaching: Sum::EMPTY, subjects_max }))
    }

    /// Estimates how much of a span the reads will cover, if its `count` matches are evenly spread.
    fn share_read(&self, span: u64, count: u64) -> u64 {
        (u128::from(span) * u128::from(self.likely_reads.min(count)) / u128::from(count.max(1))) as u64
    }

    fn tally(&mut self, store: &Store, filter: &Filter) -> Result<Outcome, Wait> {
        let Stage::Tally(tally) = &mut self.stage else { unreachable!("it is the stage") };
        while let Some(id) = store.next_subject(&mut self.pass, filter)? {
            self.steps += 1;
            if self.steps > tally.subjects_max {
                return Ok(Outcome::Next(Stage::Count));
            }
            let subject = store.subjects.get(id).expect("it has messages");
            tally.all.add(subject);
            if subject.last >= self.from {
                tally.reaching.add(subject);
            }
            self.pass.advance();
        }
        let Tally { all, reaching: Sum { count, first, last }, .. } = *tally;
        if count == 0 {
            return Ok(Outcome::Counted(0));
        }
        self.first = self.first.max(self.from).max(first);
        self.count.prefer(Count::default().plus(self.first..last.next()));
        self.count.prefer(Count::starting_at(all.count).minus(all.first..self.from));
        if first >= self.from {
            self.count = Count::starting_at(count);
        }
        let scan_span = self.count.span().saturating_add(self.share_read(last - self.first, count));
        let len_max = (scan_span / SPARSE_GAP_MIN).min(LISTED_MAX);
        // If some of the tallied messages lie before the start, only listing can show how few are left.
        let is_sparse = count <= len_max || first < self.from && len_max > 0;
        Ok(Outcome::Next(if is_sparse { Stage::List(Listing { len_max, ..Listing::default() }) } else { Stage::Count }))
    }

    fn list(&mut self, store: &Store, filter: &Filter) -> Result<Outcome, Wait> {
        let Stage::List(listing) = &mut self.stage else { unreachable!("it is the stage") };
        while let Some(id) = store.next_subject(&mut self.pass, filter)? {
            while let Some(seq) = listing.step_down(store, id, self.from)? {
                listing.len += 1;
                self.steps += 1;
                if listing.len > listing.len_max {
                    drop(self.cursor.listed.split_off(&self.from));
                    return Ok(Outcome::Next(Stage::Count));
                }
                self.cursor.listed.insert(seq);
            }
            listing.chain = None;
            self.pass.advance();
        }
        self.cursor.listed_until = store.totals.last_seq;
        Ok(Outcome::Counted(listing.len))
    }

    fn finish(&mut self, store: &Store, filter: &Filter, count: u64) -> Cursor {
        // Messages may have been lost to damage during the count.
        let is_exact = self.totals == Some(store.totals) && store.recount.is_none();
        if is_exact && self.steps + self.count.steps() >= REMEMBERED_STEPS_MIN {
            let known = Known { seqs: self.from..store.totals.last_seq.next(), count, first: self.first };
            store.known_counts.borrow_mut().remember(filter, known);
        }
        if self.cursor.listed.is_empty() && count > 0 {
            self.cursor.next = self.cursor.next.max(self.first);
        }
        self.cursor.left += count;
        std::mem::take(&mut self.cursor)
    }
}

impl Listing {
    /// Returns the next older message in a subject's chain, unless that is before `from`.
    fn step_down(&mut self, store: &Store, id: SubjectId, from: StreamSeq) -> Result<Option<StreamSeq>, Wait> {
        store.spend(cost::BLOCK)?;
        let chain = self.chain.get_or_insert_with(|| store.subjects.get(id).map_or(StreamSeq::NONE, |it| it.last));
        if *chain < from || *chain == StreamSeq::NONE {
            return Ok(None);
        }
        if let Some(only) = store.only_seq_of(id) {
            *chain = StreamSeq::NONE;
            return Ok(Some(only));
        }
        let Some(found) = store.last_until(id, chain)? else { return Ok(None) };
        *chain = found.entry.previous();
        Ok(Some(found.entry.seq).filter(|&seq| seq >= from))
    }
}

impl Store {
    /// Whether so many messages have arrived since the cursor was built, and so few match, that listing them is quicker
    /// than scanning.
    #[inline]
    pub fn should_list(&self, cursor: &Cursor, filter: &Filter) -> bool {
        let distance = self.totals.last_seq - cursor.next;
        (1..=LISTED_MAX).contains(&cursor.left)
            && distance >= (cursor.left * SPARSE_GAP_MIN).max(SCANNED_ANYWAY)
            && !filter.is_everything()
            && cursor.listed.is_empty()
            && distance >= 2 * SubjectPass::len_max(&self.subjects, filter)
    }

    /// Returns the cursor's next message, without moving past it.
    #[inline]
    pub fn peek(&self, cursor: &mut Cursor, filter: &Filter) -> Result<Option<Found>, Wait> {
        if cursor.left == 0 {
            return Ok(None);
        }
        while let Some(&seq) = cursor.listed.first() {
            match self.find(seq)? {
                None => cursor.pass(seq),
                found => return Ok(found),
            }
        }
        cursor.next = cursor.next.max(cursor.listed_until.next());
        let found = if filter.is_everything() {
            self.scan(&mut cursor.next, 0, |_| true)?
        } else {
            let (cost_each, matches) = self.matcher(filter);
            self.scan(&mut cursor.next, cost_each, matches)?
        };
        // A counted message can be missing only if it was lost together with its index.
        cursor.left = if found.is_some() { cursor.left } else { 0 };
        Ok(found)
    }

    pub fn build_cursor(&self, builder: &mut CursorBuilder, filter: &Filter) -> Result<Cursor, Wait> {
        builder.go_on(self, filter)
    }
}
