//! Reads the messages that match a filter in order, and knows exactly how many are left.
//!
//! A survey counts them, from the table of subjects where it can. If they are few and far between, it lists them by
//! following each subject's chain, so that the cursor never scans the stretches between.

use std::collections::BTreeSet;

use super::block::place_from;
use super::catalog::Found;
use super::search::SubjectPass;
use super::subjects::SubjectId;
use super::{Filter, Store, Wait, cost};
use crate::ids::StreamSeq;

/// The most messages that are listed for being sparse.
const LISTED_MAX: u64 = 1 << 16;
/// Messages are sparse if at least this many others lie between two, on average.
const SPARSE_GAP_MIN: u64 = 256;
/// This many messages are quicker to scan than to survey.
const SCANNED_ANYWAY: u64 = 4096;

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
pub struct Survey {
    from: StreamSeq,
    /// Up to here, only the last message of each subject is wanted.
    latest_until: StreamSeq,
    stage: Stage,
    pass: SubjectPass,
    /// How far down the current subject's chain it has come.
    chain: Option<StreamSeq>,
    cursor: Cursor,
}

#[derive(Debug, Clone, Copy)]
enum Stage {
    /// Adding up the subjects that have messages from `from` on, which is exact unless one has earlier messages too.
    Tally {
        count: u64,
        first: StreamSeq,
        last: StreamSeq,
        is_exact: bool,
    },
    ListAll,
    ListLatest,
    /// Counting the matching messages from here on, block by block.
    Count(StreamSeq),
    Done,
}

impl Survey {
    /// For a cursor of which [`Store::should_list`] holds.
    pub fn to_list(cursor: &Cursor, store: &Store) -> Self {
        let mut survey = Self { stage: Stage::ListAll, ..Self::new(cursor.next, StreamSeq::NONE) };
        survey.cursor.listed_until = store.totals.last_seq;
        survey
    }

    pub fn new(from: StreamSeq, latest_until: StreamSeq) -> Self {
        let tally = Stage::Tally { count: 0, first: StreamSeq::MAX, last: StreamSeq::NONE, is_exact: true };
        let stage = if latest_until >= from && latest_until != StreamSeq::NONE { Stage::ListLatest } else { tally };
        let cursor = Cursor { next: from, ..Cursor::default() };
        Self { from, latest_until, stage, pass: SubjectPass::default(), chain: None, cursor }
    }
}

impl Store {
    /// A cursor for finding one message. It has not counted them.
    pub fn seek(&self, from: StreamSeq, filter: &Filter) -> Cursor {
        let subjects = filter.patterns().iter().filter_map(|text| self.subjects.get(self.subjects.find(text)?));
        let first = subjects.filter(|it| it.count > 0 && it.last >= from).map(|subject| subject.first).min();
        let first = if filter.is_literal() { first } else { Some(from) };
        Cursor { next: from.max(first.unwrap_or(from)), left: first.is_some().into(), ..Cursor::default() }
    }

    /// Whether so much has come since the cursor was made, and so little of it matches, that to list beats to scan.
    #[inline]
    pub fn should_list(&self, cursor: &Cursor, filter: &Filter) -> bool {
        let distance = self.totals.last_seq - cursor.next;
        let subjects = if filter.is_literal() { filter.patterns().len() as u64 } else { self.subjects.slots().into() };
        (1..=LISTED_MAX).contains(&cursor.left)
            && distance >= (cursor.left * SPARSE_GAP_MIN).max(2 * subjects).max(SCANNED_ANYWAY)
            && !filter.is_everything()
            && cursor.listed.is_empty()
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
        } else if let ([only], true) = (filter.patterns(), filter.is_literal()) {
            let id = self.subjects.find(only);
            self.scan(&mut cursor.next, 2, |entry| Some(entry.subject) == id)?
        } else {
            self.scan(&mut cursor.next, cost::MATCH, |entry| filter.matches(self.subjects.text(entry.subject)))?
        };
        // Only a message that was lost together with its index can have been counted and not be there.
        cursor.left = if found.is_some() { cursor.left } else { 0 };
        Ok(found)
    }

    pub fn survey(&self, survey: &mut Survey, filter: &Filter) -> Result<Cursor, Wait> {
        loop {
            survey.stage = match survey.stage {
                Stage::Tally { .. } if survey.from > self.totals.last_seq => Stage::Done,
                Stage::Tally { .. } if filter.is_everything() => Stage::Count(survey.from),
                Stage::Tally { count, first, last, is_exact } => match self.next_subject(&mut survey.pass, filter)? {
                    Some(id) => {
                        survey.pass.advance();
                        let Some(subject) = self.subjects.get(id).filter(|it| it.last >= survey.from) else { continue };
                        let (first, last) = (first.min(subject.first), last.max(subject.last));
                        let is_exact = is_exact && subject.first >= survey.from;
                        Stage::Tally { count: count + subject.count, first, last, is_exact }
                    }
                    None if count == 0 => Stage::Done,
                    None if count <= LISTED_MAX && count * SPARSE_GAP_MIN <= last - first => {
                        (survey.pass, survey.cursor.listed_until) = (SubjectPass::default(), self.totals.last_seq);
                        Stage::ListAll
                    }
                    None if is_exact => {
                        (survey.cursor.next, survey.cursor.left) = (first, count);
                        Stage::Done
                    }
                    None => Stage::Count(survey.from),
                },
                Stage::ListAll => {
                    while let Some(id) = self.next_subject(&mut survey.pass, filter)? {
                        while self.list_one(survey, id, StreamSeq::MAX)? {}
                        survey.chain = None;
                        survey.pass.advance();
                    }
                    Stage::Done
                }
                Stage::ListLatest => {
                    while let Some(id) = self.next_subject(&mut survey.pass, filter)? {
                        self.list_one(survey, id, survey.latest_until)?;
                        survey.chain = None;
                        survey.pass.advance();
                    }
                    survey.cursor.listed_until = survey.latest_until;
                    Stage::Count(survey.latest_until.next())
                }
                Stage::Count(from) => self.count_block(from, filter, &mut survey.cursor.left)?,
                Stage::Done => return Ok(std::mem::take(&mut survey.cursor)),
            };
        }
    }

    /// Lists the next message down a subject's chain, and returns whether there was one.
    fn list_one(&self, survey: &mut Survey, id: SubjectId, until: StreamSeq) -> Result<bool, Wait> {
        self.spend(cost::BLOCK)?;
        let Some(subject) = self.subjects.get(id) else { return Ok(false) };
        let chain = survey.chain.get_or_insert(subject.last.min(until));
        if *chain < survey.from {
            return Ok(false);
        }
        // Bounds that meet name the one message, so its block need not be read.
        let (seq, previous) = if subject.first == subject.last && *chain == subject.last {
            (subject.last, StreamSeq::NONE)
        } else {
            let Some(found) = self.last_until(id, chain)? else { return Ok(false) };
            (found.entry.seq, found.entry.previous())
        };
        *chain = previous;
        survey.cursor.left += u64::from(seq >= survey.from && survey.cursor.listed.insert(seq));
        Ok(previous != StreamSeq::NONE)
    }

    fn count_block(&self, from: StreamSeq, filter: &Filter, count: &mut u64) -> Result<Stage, Wait> {
        let Some(at) = self.catalog.block_from(from) else { return Ok(Stage::Done) };
        let block = self.catalog.block(at);
        if filter.is_everything() && from <= block.first_seq {
            if (at.segment, at.block, *count) == (0, 0, 0) {
                *count = self.totals.messages;
                return Ok(Stage::Done);
            }
            self.spend(cost::BLOCK)?;
            *count += u64::from(block.live_count);
        } else {
            let entries = self.catalog.entries(at)?;
            self.spend(cost::BLOCK + u32::from(block.live_count) * cost::MATCH)?;
            let matches = |&place: &usize| filter.matches(self.subjects.text(entries[place].subject));
            *count += block.live_from(place_from(entries, from)).filter(matches).count() as u64;
        }
        Ok(Stage::Count(block.last_seq.next()))
    }
}
