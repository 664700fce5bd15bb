//! Checks every search against a model that tries each message, and checks that a narrow search costs in proportion to
//! its matches.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::base::time::{Nanos, SECOND, Timestamp};
use crate::store::fuzz::Recovered;
use crate::store::fuzz::{FOLDER, Writer};
use crate::store::{Content, Cursor, CursorBuilder, recover};
use crate::subject::matches_naively;

/// A store, and the subject of each message that it should hold.
struct Trial {
    writer: Writer,
    model: BTreeMap<StreamSeq, String>,
    /// The total budget that searches have used.
    budget_used: u64,
    /// The budget that a search gets in a turn.
    slice: u32,
}

impl Trial {
    fn new(is_in_memory: bool, slice: u32) -> Self {
        let mut writer = Writer::new(Vec::new());
        if is_in_memory {
            writer.store = Store::in_memory();
        }
        Self { writer, model: BTreeMap::new(), budget_used: 0, slice }
    }

    fn append(&mut self, subject: String) {
        let content = Content { subject: subject.as_bytes(), headers: b"", payload: b"", id: 0..0 };
        while self.writer.store.admit(self.writer.now, content.len()) != Ok(Ok(())) {
            self.writer.pass(SECOND);
        }
        let store = &mut self.writer.store;
        let (seq, _) = store.append(Timestamp(1), content, store.find_subject(subject.as_bytes()));
        self.model.insert(seq, subject);
    }

    fn remove(&mut self, seq: StreamSeq) {
        let found = self.finish(|store| store.find(seq));
        assert_eq!(found.is_some(), self.model.remove(&seq).is_some());
        found.inspect(|found| self.writer.store.remove(found));
    }

    fn reopen(&mut self) {
        while !self.writer.store.sync_all(self.writer.now) {
            self.writer.pass(SECOND);
        }
        self.writer.store = recover::<Recovered>(&self.writer.disk, FOLDER).unwrap().store;
    }

    fn finish<T>(&mut self, mut search: impl FnMut(&mut Store) -> Result<T, Wait>) -> T {
        for _ in 0..1_000_000 {
            self.writer.store.budget.set(self.slice);
            let outcome = search(&mut self.writer.store);
            self.budget_used += u64::from(self.slice - self.writer.store.budget.get());
            match outcome {
                Ok(found) => return found,
                Err(Wait) if self.writer.store.is_spent() => {}
                Err(Wait) => self.writer.pass(Nanos(1)),
            }
        }
        panic!("a search never ends");
    }

    fn subjects(&mut self, filter: &Filter) -> Vec<String> {
        let (mut pass, mut subjects) = (SubjectPass::default(), Vec::new());
        while let Some(id) = self.finish(|store| store.next_subject(&mut pass, filter)) {
            subjects.push(String::from_utf8(self.writer.store.subject(id).into()).unwrap());
            pass.advance();
        }
        subjects.sort();
        subjects
    }

    fn last(&mut self, filter: &Filter) -> Option<StreamSeq> {
        let mut search = LastSearch::default();
        self.finish(|store| store.last_matching(&mut search, filter)).map(|found| found.entry.seq)
    }

    fn next(&mut self, filter: &Filter, from: StreamSeq) -> Option<StreamSeq> {
        let mut search = NextSearch::new(from);
        self.finish(|store| search.go_on(store, filter)).map(|found| found.entry.seq)
    }

    fn as_of(&mut self, subject: &str, as_of: StreamSeq) -> Option<StreamSeq> {
        let (id, mut search) = (self.writer.store.find_subject(subject.as_bytes())?, AsOfSearch::default());
        self.finish(|store| store.last_as_of(&mut search, id, as_of)).map(|found| found.entry.seq)
    }

    /// Returns the cursor's count, and its first `len_max` messages.
    fn read(&mut self, filter: &Filter, mut builder: CursorBuilder, len_max: usize) -> (u64, Vec<StreamSeq>) {
        let mut cursor: Cursor = self.finish(|store| store.build_cursor(&mut builder, filter));
        let (count, mut seqs) = (cursor.left(), Vec::new());
        while seqs.len() < len_max
            && let Some(found) = self.finish(|store| store.peek(&mut cursor, filter))
        {
            seqs.push(found.entry.seq);
            cursor.pass(found.entry.seq);
        }
        (count, seqs)
    }

    fn listing(&mut self, filter: Filter, offset: usize, len_max: usize) -> (usize, BTreeMap<String, u64>) {
        let mut listing = SubjectListing::new(&self.writer.store, filter, offset, len_max);
        self.finish(|store| listing.go_on(store));
        listing.finish()
    }

    fn assert_agrees_with_model(&mut self, rng: &mut Rng, patterns: &[String], context: &str) {
        let (filter, last_seq) = (Filter::new(patterns), self.writer.store.totals().last_seq.0);
        let mut verdicts = BTreeMap::new();
        let matches = |subject: &str| patterns.iter().any(|it| matches_naively(it.as_bytes(), subject.as_bytes()));
        let matching = self.model.iter().filter(|(_, it)| *verdicts.entry(*it).or_insert_with(|| matches(it)));
        let matching: Vec<(StreamSeq, String)> = matching.map(|(seq, subject)| (*seq, subject.clone())).collect();
        let mut counts = BTreeMap::new();
        matching.iter().for_each(|(_, subject)| *counts.entry(subject.clone()).or_insert(0) += 1);

        assert_eq!(self.subjects(&filter), counts.keys().cloned().collect::<Vec<_>>(), "{context}");
        assert_eq!(self.last(&filter), matching.last().map(|(seq, _)| *seq), "{context}");
        let offset = rng.usize(..counts.len() + 2);
        let page = counts.clone().into_iter().skip(offset).take(9).collect();
        assert_eq!(self.listing(Filter::new(patterns), offset, 9), (counts.len(), page), "{context}");

        for _ in 0..2 {
            let [from, until] = [(); 2].map(|()| StreamSeq(rng.u64(..last_seq + 3) * u64::from(rng.u8(..5) > 0)));
            let until = until.min(StreamSeq(last_seq));
            let latest: BTreeMap<_, _> = matching.iter().filter(|it| it.0 <= until).map(|it| (&it.1, it.0)).collect();
            if let Some(subject) = counts.keys().nth(offset) {
                assert_eq!(self.as_of(subject, until), latest.get(subject).copied(), "{context} as of {until:?}");
            }
            let rest = matching.iter().map(|(seq, _)| *seq).filter(|&seq| seq >= from);
            assert_eq!(self.next(&filter, from), rest.clone().next(), "{context} from {from:?}");
            let expected = (rest.clone().count() as u64, rest.clone().take(3).collect());
            assert_eq!(self.read(&filter, CursorBuilder::of_page(from, 3), 3), expected, "{context} from {from:?}");
            let latest: BTreeSet<_> = latest.into_values().collect();
            let watched = rest.filter(|seq| *seq > until || latest.contains(seq));
            let expected = (watched.clone().count() as u64, watched.take(40).collect());
            assert_eq!(
                self.read(&filter, CursorBuilder::new(from, until), 40),
                expected,
                "{context} {from:?} {until:?}"
            );
        }
    }
}

/// Some of these sort before the dot and some after it, and one is a prefix of others.
const TOKENS: [&str; 9] = ["a", "a", "a", "b", "ab", "a-", "a/", "*", "a-token-too-long-for-a-slot"];

fn any_subject(rng: &mut Rng) -> String {
    let token = |rng: &mut Rng| match rng.u8(..8) {
        0 => rng.u8(..40).to_string(),
        _ => rng.choice(TOKENS).unwrap().to_string(),
    };
    let depth = rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 6, 15, 16]).unwrap();
    (0..depth).map(|_| token(rng)).collect::<Vec<_>>().join(".")
}

fn pattern_like(rng: &mut Rng, subject: &str) -> String {
    let mut tokens: Vec<_> = subject.split('.').map(|token| if rng.u8(..5) < 2 { "*" } else { token }).collect();
    if rng.u8(..3) == 0 {
        tokens.truncate(rng.usize(..=tokens.len()));
        tokens.push(">");
    }
    tokens.join(".")
}

#[test]
fn every_search_agrees_with_trying_each_message() {
    for seed in 0..4 {
        let rng = &mut Rng::with_seed(seed);
        let mut trial = Trial::new(seed % 2 == 0, [cost::SLICE, 60, 3000][seed as usize % 3]);
        let subjects: Vec<_> = (0..if seed == 0 { 100 } else { 900 }).map(|_| any_subject(rng)).collect();
        let any_patterns = |rng: &mut Rng| -> Vec<String> {
            let count = rng.choice([1, 1, 1, 2, 7]).unwrap();
            (0..count).map(|_| rng.choice(&subjects).map(|subject| pattern_like(rng, subject)).unwrap()).collect()
        };
        for round in 0..4 {
            for _ in 0..1100 {
                let favourites = rng.choice([3, subjects.len()]).unwrap();
                trial.append(subjects[rng.usize(..favourites)].clone());
            }
            let last_seq = trial.writer.store.totals().last_seq.0;
            let run_start = rng.u64(..last_seq);
            (run_start..run_start + rng.u64(..1200)).for_each(|seq| trial.remove(StreamSeq(seq)));
            (0..200).for_each(|_| trial.remove(StreamSeq(rng.u64(..=last_seq))));
            trial.writer.rest();
            if round == 2 && trial.writer.store.files().is_some() {
                trial.reopen();
            }
            // The first three filters recur in each round, so their known counts have to follow the changes.
            let lasting = [">", "a.>", &subjects[0]].map(|pattern| vec![pattern.to_string()]);
            for patterns in lasting.into_iter().chain((0..14).map(|_| any_patterns(rng)).collect::<Vec<_>>()) {
                trial.writer.store.trim_cache(0);
                trial.assert_agrees_with_model(rng, &patterns, &format!("seed {seed}, round {round}, {patterns:?}"));
            }
        }
    }
}

#[test]
fn a_narrow_search_is_charged_no_more_among_many_subjects_and_messages() {
    let fuel_among = |others: u32| {
        let mut trial = Trial::new(true, cost::SLICE);
        for number in 0..others {
            if number % (others / 3 + 1) == 1 {
                ["s.mine.rare", "s.mine.rare.deep.er", "s.alone"].into_iter().for_each(|it| trial.append(it.into()));
            }
            trial.append(format!("s.{number}.common"));
        }
        let patterns = ["s.mine.*", "s.mine.>", "s.*.rare", "*.mine.*", "*.*.rare.>", "s.*", "*.*.*.*.er", "s.alone"];
        let middle = StreamSeq(u64::from(others) / 2);
        patterns.map(|pattern| {
            let (filter, before) = (Filter::new([pattern]), trial.budget_used);
            assert!(trial.last(&filter).is_some() && trial.next(&filter, middle).is_some(), "{pattern}");
            assert!(trial.as_of("s.alone", middle).is_some() && trial.listing(Filter::new([pattern]), 0, 9).0 > 0);
            for builder in [CursorBuilder::new(middle, StreamSeq::NONE), CursorBuilder::new(StreamSeq::NONE, middle)] {
                assert!(trial.read(&filter, builder, 9).0 > 0, "{pattern}");
            }
            (pattern, trial.budget_used - before)
        })
    };
    for ((pattern, few), (_, many)) in fuel_among(3_000).into_iter().zip(fuel_among(30_000)) {
        assert!(many < 2 * few, "{pattern} is charged {few} among few and {many} among many");
    }
}

#[test]
fn paging_through_ten_times_the_messages_is_charged_ten_times_as_much() {
    let fuel_for = |len: u64, pattern: &str| {
        let mut trial = Trial::new(true, cost::SLICE);
        (0..len).for_each(|number| trial.append(format!("s.{}.{}", number % 2, number / 2 % (len / 8))));
        let (filter, step) = (Filter::new([pattern]), if pattern == ">" { 1 } else { 2 });
        // Two readers take turns, half of the stream apart.
        for from in (0..len / 2).step_by(50).flat_map(|done| [done + 1, len / 2 + done + 1]) {
            let (count, seqs) = trial.read(&filter, CursorBuilder::of_page(StreamSeq(from), 10), 10);
            assert_eq!((count, seqs[0].0), ((len + 1 - from) / step, from));
        }
        trial.budget_used
    };
    for pattern in [">", "s.0.*"] {
        let (short, long) = (fuel_for(4_000, pattern), fuel_for(40_000, pattern));
        assert!(long <= 12 * short, "{pattern} is charged {short} and {long}");
    }
}
