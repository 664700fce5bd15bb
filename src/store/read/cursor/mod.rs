//! Reads the messages that match a filter in order, and knows exactly how many are left.
//!
//! A `CursorBuilder` counts them from the table of subjects where it can, and otherwise over the shortest stretch of the stream
//! that will do: from the start, from the end, or from a count that is known. If they are few and far between, it lists
//! them by following each subject's chain, so that the cursor never scans the stretches between.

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

/// The most messages that are listed for being sparse.
const LISTED_MAX: u64 = 1 << 16;
/// Messages are sparse if at least this many others lie between two, on average.
const SPARSE_GAP_MIN: u64 = 256;
/// This many messages are quicker to scan than to count by subject.
const SCANNED_ANYWAY: u64 = 4096;
/// A count that took fewer steps is made again when it is next needed.
const REMEMBERED_STEPS_MIN: u64 = 512;

/// Its owner reports each matching message that is added or removed.
#[derive(Debug, Default)]
pub struct Cursor {
    /// Nothing that it wants lies before this.
    next: StreamSeq,
    left: u64,
    /// Up to `listed_until` it wants these and no others.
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

    /// Moves beyond the message that [`Store::peek`] gave.
    #[inline]
    pub fn pass(&mut self, seq: StreamSeq) {
        self.handle_removed(seq);
        self.next = seq.next();
    }

    /// Whether it will pass over this message, which matches its filter and lies ahead of it.
    pub fn skips(&self, seq: StreamSeq) -> bool {
        seq <= self.listed_until && !self.listed.contains(&seq)
    }

    /// Whether its next messages are far apart.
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

/// The making of a cursor. The store must not change until it is over.
#[derive(Debug)]
pub struct CursorBuilder {
    /// Where the messages start that it has yet to count.
    from: StreamSeq,
    /// About how many messages will be read from the cursor.
    likely_reads: u64,
    stage: Stage,
    pass: SubjectPass,
    /// The quickest way so far to count by scanning.
    count: Count,
    /// No match from `from` on lies before this.
    first: StreamSeq,
    /// The subjects that it has tallied and the messages that it has listed.
    steps: u64,
    /// The store's, when the count began.
    totals: Option<Totals>,
    cursor: Cursor,
}

#[derive(Debug)]
enum Stage {
    /// Up to this sequence, only the last message of each subject is wanted.
    ListLatest(StreamSeq, AsOfSearch),
    Plan,
    Tally(Tally),
    List(Listing),
    Count,
}

#[derive(Debug)]
struct Tally {
    all: Sum,
    /// Without the subjects that end before the builder's start. The others may have messages before it too.
    reaching: Sum,
    /// With more, to scan is quicker.
    subjects_max: u64,
}

/// The messages of some subjects, and bounds on their sequences.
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
    /// With more, to scan is quicker.
    len_max: u64,
    /// How far down the current subject's chain it has come.
    chain: Option<StreamSeq>,
}

/// What a stage ends with.
enum Outcome {
    Next(Stage),
    Counted(u64),
}

impl CursorBuilder {
    /// For a cursor of which [`Store::should_list`] holds.
    pub fn to_list(cursor: &Cursor) -> Self {
        let stage = Stage::List(Listing { len_max: u64::MAX, ..Listing::default() });
        Self { stage, ..Self::new(cursor.next.max(cursor.listed_until.next()), StreamSeq::NONE) }
    }

    /// Up to `latest_until`, only the last message of each subject is wanted.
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

    /// For a cursor of which about `len` messages will be read. That only makes it quicker: it has all the others too.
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

    /// How much of a span the reads will go through, if its `count` matches lie evenly.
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
        // If some of the tally lie before the start, only trying shows how few are left.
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
        // Damage may have cost messages while it counted.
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
    /// The next message down a subject's chain, unless that is before `from`.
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
    /// Whether so much has come since the cursor was made, and so little of it matches, that to list beats to scan.
    #[inline]
    pub fn should_list(&self, cursor: &Cursor, filter: &Filter) -> bool {
        let distance = self.totals.last_seq - cursor.next;
        (1..=LISTED_MAX).contains(&cursor.left)
            && distance >= (cursor.left * SPARSE_GAP_MIN).max(SCANNED_ANYWAY)
            && !filter.is_everything()
            && cursor.listed.is_empty()
            && distance >= 2 * SubjectPass::len_max(&self.subjects, filter)
    }

    /// The cursor's next message.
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
        // Only a message that was lost together with its index can have been counted and not be there.
        cursor.left = if found.is_some() { cursor.left } else { 0 };
        Ok(found)
    }

    pub fn build_cursor(&self, builder: &mut CursorBuilder, filter: &Filter) -> Result<Cursor, Wait> {
        builder.go_on(self, filter)
    }
}
