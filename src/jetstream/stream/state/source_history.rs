//! What each source of a stream has copied, including the sources that have been removed. With it, no message is copied
//! twice when a source takes the place of another, or when its origin is restored.
//!
//! Sources that are listed together stay independent: each copies all that it matches.
//!
//! A message is known by its sequence together with its time. A restore keeps both, while a sequence that is issued
//! again comes with a later time.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};

use super::note_kind::POSITION;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::SOURCES_MAX;
use crate::jetstream::api::message::source_wire::{self, Label, LastCopied, SourceKey};
use crate::store::{Put, Reader};
use crate::subject::{self, Trie, Walk};

/// Beyond this many sources, those that were removed first are forgotten.
pub const REMEMBERED_MAX: usize = 2 * SOURCES_MAX;
/// The earlier origins of its name that a source remembers. Beyond that, it forgets the oldest.
const EARLIER_SPANS_MAX: usize = 64;

/// The messages that a source has dealt with in one origin: those up to a sequence, and between two times.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Span {
    last_seq: u64,
    /// The earliest and the latest. A position from an import, or from format 2, comes without them.
    times: Option<(Timestamp, Timestamp)>,
}

impl Span {
    pub fn undated(last_seq: u64) -> Self {
        Self { last_seq, times: None }
    }

    #[inline]
    pub fn last_seq(&self) -> u64 {
        self.last_seq
    }

    #[inline]
    pub fn extend(&mut self, seq: u64, time: Timestamp) {
        let (earliest, latest) = self.times.unwrap_or((time, time));
        *self = Self { last_seq: seq, times: Some((earliest.min(time), latest.max(time))) };
    }

    /// If it has no times, takes its messages to be no later than `latest`.
    pub fn date(&mut self, latest: Timestamp) {
        if self.last_seq > 0 {
            self.times.get_or_insert((Timestamp::MIN, latest));
        }
    }

    /// Comes when a new origin was `created`. Copies of the old one's messages that look later than that were stamped
    /// by a clock that has since stepped back. Those may be copied twice, since otherwise the new origin's own messages
    /// would pass for copied.
    pub fn end_before(&mut self, created: Timestamp) {
        if let Some((earliest, latest)) = &mut self.times
            && Timestamp::MIN < *earliest
            && *earliest < created
        {
            *latest = (*latest).min(created - Nanos(1));
        }
    }

    pub fn last_copied(&self) -> Option<LastCopied> {
        let (earliest, latest) = self.times.unwrap_or((Timestamp::MIN, Timestamp::MAX));
        (self.last_seq > 0).then_some(LastCopied { seq: self.last_seq, times: earliest..=latest })
    }

    fn contains(&self, seq: u64, time: Timestamp) -> bool {
        seq <= self.last_seq && self.times.is_some_and(|(earliest, latest)| (earliest..=latest).contains(&time))
    }

    fn includes(&self, other: &Self) -> bool {
        other
            .times
            .is_none_or(|(earliest, latest)| [earliest, latest].iter().all(|&it| self.contains(other.last_seq, it)))
    }

    fn latest(&self) -> Option<Timestamp> {
        self.times.map(|(_, latest)| latest)
    }

    fn write_times(&self, note: &mut Vec<u8>) {
        note.put(self.times.is_some().into());
        if let Some((earliest, latest)) = self.times {
            note.put_signed(earliest.0);
            note.put_signed(latest.0);
        }
    }

    fn read_times(last_seq: u64, note: &mut Reader<'_>) -> Option<Self> {
        let times =
            if note.number()? == 0 { None } else { Some((Timestamp(note.signed()?), Timestamp(note.signed()?))) };
        Some(Self { last_seq, times })
    }
}

/// Where a source resumes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Position {
    pub span: Span,
    /// Which origin of that name the span is of. It is empty until an origin has said so.
    pub identity: String,
}

/// Each change to the list of sources has a higher revision than those before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Listing {
    RemovedIn(u64),
    AddedIn(u64),
}

/// What is logged of a source only when it changes.
#[derive(Debug, PartialEq)]
struct Details {
    origin: String,
    filters: Vec<String>,
    listing: Listing,
    /// What it copied from earlier origins of that name, oldest first.
    earlier: Vec<Span>,
}

impl Details {
    fn new(label: &Label, listing: Listing) -> Self {
        let filters = label.filters().map(String::from).collect();
        Self { origin: label.stream().into(), filters, listing, earlier: Vec::new() }
    }

    fn revision(&self) -> u64 {
        let (Listing::RemovedIn(revision) | Listing::AddedIn(revision)) = self.listing;
        revision
    }

    fn write(&self, note: &mut Vec<u8>) {
        note.put_bytes(self.origin.as_bytes());
        note.put(self.filters.len() as u64);
        self.filters.iter().for_each(|filter| note.put_bytes(filter.as_bytes()));
        note.put(matches!(self.listing, Listing::AddedIn(_)).into());
        note.put(self.revision());
        for span in &self.earlier {
            note.put(span.last_seq);
            span.write_times(note);
        }
    }

    fn read(note: &mut Reader<'_>) -> Option<Self> {
        let origin = read_text(note)?;
        let filters = (0..note.number()?).map(|_| read_text(note)).collect::<Option<_>>()?;
        let listing = if note.number()? == 0 { Listing::RemovedIn } else { Listing::AddedIn }(note.number()?);
        let mut earlier = Vec::new();
        while !note.is_empty() && earlier.len() < EARLIER_SPANS_MAX {
            earlier.push(Span::read_times(note.number()?, note)?);
        }
        Some(Self { origin, filters, listing, earlier })
    }
}

fn read_text(note: &mut Reader<'_>) -> Option<String> {
    str::from_utf8(note.bytes()?).ok().map(String::from)
}

#[derive(Debug, Default, PartialEq)]
struct Record {
    position: Position,
    /// A position from an import, or from format 2, has none until the config shows whose it is.
    details: Option<Details>,
}

impl Record {
    fn write_position(&self, key: SourceKey, note: &mut Vec<u8>) {
        note.put(POSITION);
        note.put(key.0);
        note.put(self.position.span.last_seq);
        note.put_bytes(self.position.identity.as_bytes());
        self.position.span.write_times(note);
    }

    fn to_note(&self, key: SourceKey) -> Vec<u8> {
        let mut note = Vec::new();
        self.write_position(key, &mut note);
        self.details.iter().for_each(|details| details.write(&mut note));
        note
    }

    fn listing(&self) -> Option<Listing> {
        self.details.as_ref().map(|details| details.listing)
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.details.iter().flat_map(|details| &details.earlier).chain([&self.position.span])
    }
}

/// The sources of one origin that have been removed.
#[derive(Default)]
struct Removed {
    by_filter: Trie<Vec<SourceKey>>,
    /// The latest time of all the messages that the removed sources copied.
    latest: Option<Timestamp>,
}

#[derive(Default)]
pub struct History {
    records: BTreeMap<SourceKey, Record>,
    /// The removed sources of each origin, as of the last call of [`History::follow`].
    removed: HashMap<String, Removed>,
    walk: Walk,
}

impl History {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Reads what follows the kind of a note.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        let (key, last_seq) = (SourceKey(note.number()?), note.number()?);
        let identity = source_wire::read_identity(note.bytes()?)?.into();
        let span = if note.is_empty() { Span::undated(last_seq) } else { Span::read_times(last_seq, note)? };
        let details = if note.is_empty() { None } else { Some(Details::read(note)?) };
        let record = self.records.entry(key).or_default();
        record.position = Position { span, identity };
        record.details = details.or(record.details.take());
        Some(())
    }

    pub fn notes(&self) -> impl Iterator<Item = Vec<u8>> {
        self.records.iter().map(|(&key, record)| record.to_note(key))
    }

    /// Adds a position whose origin's identity is not known.
    pub fn insert(&mut self, key: SourceKey, span: Span) {
        self.records.entry(key).or_default().position = Position { span, ..Position::default() };
    }

    /// Says whose position one is, if that is not known yet. Such a source took the place of no other.
    pub fn identify(&mut self, key: SourceKey, label: &Label) {
        if let Some(record) = self.records.get_mut(&key) {
            record.details.get_or_insert_with(|| Details::new(label, Listing::AddedIn(0)));
        }
    }

    /// Takes the sources that the config lists now, and returns the notes to log.
    pub fn follow(&mut self, listed: &[(SourceKey, &Label)], now: Timestamp) -> Vec<Vec<u8>> {
        let last_revision = self.records.values().filter_map(|it| it.details.as_ref()).map(Details::revision).max();
        let revision = last_revision.unwrap_or(0).saturating_add(1);
        let keys: HashSet<_> = listed.iter().map(|&(key, _)| key).collect();
        let mut notes = Vec::new();
        for (&key, record) in self.records.iter_mut().filter(|(key, _)| !keys.contains(*key)) {
            if let Some(Details { listing: listing @ Listing::AddedIn(_), .. }) = &mut record.details {
                *listing = Listing::RemovedIn(revision);
                record.position.span.date(now);
                notes.push(record.to_note(key));
            }
        }
        for &(key, label) in listed {
            let record = self.records.entry(key).or_default();
            match &mut record.details {
                Some(Details { listing: Listing::AddedIn(_), .. }) => continue,
                Some(details) => details.listing = Listing::AddedIn(revision),
                None => record.details = Some(Details::new(label, Listing::AddedIn(revision))),
            }
            notes.push(record.to_note(key));
        }
        self.forget_oldest();
        self.index_removed();
        notes
    }

    fn forget_oldest(&mut self) {
        let excess = self.records.len().saturating_sub(REMEMBERED_MAX);
        if excess > 0 {
            // The listed sources sort last, and there are fewer of them than the limit.
            let mut oldest: Vec<_> = self.records.iter().map(|(&key, record)| (record.listing(), key)).collect();
            oldest.sort_unstable();
            oldest[..excess].iter().for_each(|(_, key)| _ = self.records.remove(key));
        }
    }

    fn index_removed(&mut self) {
        self.removed.clear();
        for (&key, record) in &self.records {
            let Some(Details { origin, filters, listing: Listing::RemovedIn(_), .. }) = &record.details else {
                continue;
            };
            let Some(latest) = record.spans().filter_map(Span::latest).max() else { continue };
            let removed = self.removed.entry_ref(origin.as_str()).or_default();
            removed.latest = removed.latest.max(Some(latest));
            for filter in filters.iter().map(String::as_bytes).filter(|it| subject::is_valid_filter(it)) {
                removed.by_filter.get_or_insert_with(filter, Vec::new).push(key);
            }
        }
    }

    pub fn position(&self, key: SourceKey) -> Position {
        self.records.get(&key).map(|record| record.position.clone()).unwrap_or_default()
    }

    /// Returns a function that writes the new position's note.
    pub fn set_position(&mut self, key: SourceKey, position: &Position) -> impl Fn(&mut Vec<u8>) {
        let record = self.records.entry(key).or_default();
        record.position.span = position.span;
        record.position.identity.clone_from(&position.identity);
        move |note| record.write_position(key, note)
    }

    /// Restarts a source whose origin is not the one that it has copied `span` from. Returns the note to log.
    pub fn start_again(&mut self, key: SourceKey, span: Span, identity: &str) -> Vec<u8> {
        let record = self.records.entry(key).or_default();
        record.position = Position { span: Span::default(), identity: identity.into() };
        if let Some(Details { earlier, .. }) = record.details.as_mut().filter(|_| span.last_seq > 0) {
            earlier.retain(|other| !span.includes(other));
            if earlier.len() == EARLIER_SPANS_MAX {
                earlier.remove(0);
            }
            earlier.push(span);
        }
        record.to_note(key)
    }

    /// Gives a source the filters of the user's consumer. Returns a note to log if they have changed.
    pub fn set_filters(&mut self, key: SourceKey, filters: Vec<String>) -> Option<Vec<u8>> {
        let record = self.records.get_mut(&key)?;
        let details = record.details.as_mut().filter(|details| details.filters != filters)?;
        details.filters = filters;
        Some(record.to_note(key))
    }

    /// [`History::was_copied`] is false for every message that is later than this.
    pub fn copied_until(&self, key: SourceKey) -> Option<Timestamp> {
        let details = self.records.get(&key)?.details.as_ref()?;
        let by_others = self.removed.get(&details.origin).and_then(|removed| removed.latest);
        details.earlier.iter().filter_map(Span::latest).chain(by_others).max()
    }

    /// Whether the source has copied this message from an earlier origin of its name, or one of the sources that were
    /// gone when it was added has.
    pub fn was_copied(&mut self, key: SourceKey, subject: &[u8], seq: u64, time: Timestamp) -> bool {
        let Some(details) = self.records.get(&key).and_then(|record| record.details.as_ref()) else { return false };
        let has_copied = |key: &SourceKey| {
            let other = &self.records[key];
            let was_gone = matches!(other.listing(), Some(Listing::RemovedIn(it)) if it <= details.revision());
            was_gone && other.spans().any(|span| span.contains(seq, time))
        };
        let mut was_copied = details.earlier.iter().any(|span| span.contains(seq, time));
        if let Some(Removed { by_filter, .. }) = self.removed.get(&details.origin) {
            by_filter.for_each_match(subject, &mut self.walk, |keys| was_copied |= keys.iter().any(has_copied));
        }
        was_copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jetstream::api::stream::source::Source;

    fn label(origin: &str, filter: &str) -> Label {
        Source { name: origin.into(), filter_subject: filter.into(), ..Source::default() }.label()
    }

    fn follow(history: &mut History, labels: &[&Label]) -> Vec<Vec<u8>> {
        history.follow(&Vec::from_iter(labels.iter().map(|&label| (label.key(), label))), Timestamp(1000))
    }

    /// Message `n` has the time `10 * n`.
    fn copy(history: &mut History, label: &Label, seqs: std::ops::RangeInclusive<u64>) -> Vec<u8> {
        let (mut position, mut note) = (history.position(label.key()), Vec::new());
        seqs.for_each(|seq| position.span.extend(seq, Timestamp(10 * seq as i64)));
        history.set_position(label.key(), &position)(&mut note);
        note
    }

    fn replayed(notes: impl IntoIterator<Item = Vec<u8>>) -> History {
        let mut history = History::default();
        notes.into_iter().for_each(|note| history.read(&mut Reader(&note[1..])).unwrap());
        history
    }

    #[test]
    fn a_new_source_passes_over_just_what_the_removed_ones_of_its_origin_copied() {
        let (narrow, wide, other) = (label("S", "s.a"), label("S", "s.*"), label("T", "s.*"));
        let mut history = History::default();
        let mut log = follow(&mut history, &[&narrow]);
        log.push(copy(&mut history, &narrow, 2..=5));
        log.extend(follow(&mut history, &[&wide, &other]));
        for mut history in [replayed(log), replayed(history.notes()), history] {
            assert!(follow(&mut history, &[&wide, &other]).is_empty());
            let messages = [("s.a", 5, 50), ("s.b", 3, 30), ("s.a", 6, 60), ("s.a", 1, 10), ("s.a", 5, 99)];
            let copied =
                messages.map(|(on, seq, time)| history.was_copied(wide.key(), on.as_bytes(), seq, Timestamp(time)));
            assert_eq!(copied, [true, false, false, false, false]);
            assert!(!history.was_copied(other.key(), b"s.a", 5, Timestamp(50)));
            assert_eq!([&wide, &other].map(|it| history.copied_until(it.key())), [Some(Timestamp(50)), None]);
        }
    }

    #[test]
    fn a_source_owes_nothing_to_one_that_was_listed_with_it() {
        let (ahead, behind) = (label("S", "s.a"), label("S", "s.*"));
        let mut history = History::default();
        follow(&mut history, &[&ahead, &behind]);
        copy(&mut history, &ahead, 1..=5);
        follow(&mut history, &[&behind]);
        assert!(!history.was_copied(behind.key(), b"s.a", 3, Timestamp(30)));
    }

    #[test]
    fn a_source_that_starts_again_tells_restored_messages_from_sequences_that_were_issued_again() {
        let (source, mut history) = (label("S", ""), History::default());
        follow(&mut history, &[&source]);
        for _ in 0..2 {
            copy(&mut history, &source, 1..=5);
            history.start_again(source.key(), history.position(source.key()).span, "new");
        }
        assert_eq!(history.records[&source.key()].spans().count(), 2, "the same span is kept once");
        assert_eq!(replayed(history.notes()).records, history.records);
        assert!(history.was_copied(source.key(), b"s.a", 3, Timestamp(30)));
        assert!(!history.was_copied(source.key(), b"s.a", 4, Timestamp(51)));
    }

    #[test]
    fn a_message_that_was_stamped_in_the_future_hides_none_of_a_new_origin() {
        let mut span = Span::default();
        [(1, 10), (2, 9000), (3, 30)].into_iter().for_each(|(seq, time)| span.extend(seq, Timestamp(time)));
        span.end_before(Timestamp(40));
        assert_eq!([span.contains(3, Timestamp(30)), span.contains(1, Timestamp(41))], [true, false]);
    }

    #[test]
    fn a_position_of_format_2_resumes_where_it_was_and_passes_to_a_wider_source() {
        let (narrow, wide) = (label("S", "s.a"), label("S", "s.*"));
        let mut note = vec![POSITION as u8];
        [narrow.key().0, 7].into_iter().for_each(|number| note.put(number));
        note.put_bytes(b"4kTq09Zb");
        let mut history = replayed([note]);
        assert_eq!(history.position(narrow.key()), Position { span: Span::undated(7), identity: "4kTq09Zb".into() });
        history.identify(narrow.key(), &narrow);
        follow(&mut history, &[&wide]);
        assert_eq!([7, 8].map(|seq| history.was_copied(wide.key(), b"s.a", seq, Timestamp(500))), [true, false]);
    }

    #[test]
    fn beyond_the_limit_the_sources_that_were_removed_first_are_forgotten() {
        let labels = Vec::from_iter((0..=REMEMBERED_MAX).map(|number| label(&number.to_string(), "")));
        let mut history = History::default();
        follow(&mut history, &[&labels[0]]);
        for listed in labels[1..].chunks(SOURCES_MAX) {
            follow(&mut history, &Vec::from_iter(listed));
        }
        assert_eq!(history.len(), REMEMBERED_MAX);
        assert!(!history.records.contains_key(&labels[0].key()));
    }
}
