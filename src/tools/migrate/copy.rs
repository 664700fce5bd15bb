//! Brings one stream's copy into line with the source, and verifies it.
//!
//! A round adds what is new and then removes what the source no longer has, so a copy never lacks a message below its
//! last sequence. Consumers are read before the messages, so none is ahead of them. A source that stood still through
//! a round must then have the copy's counts exactly. A copy that is replaced stays until the new one is durable.

use super::acks::{self, Acks};
use super::consumers::Plan;
use super::losses::{self, Loss};
use super::messages::Messages;
use super::report::{Notes, Outcome, Report};
use super::source::{ConsumerInfo, State, StreamInfo};
use super::{Failure, Progress, Source, ownership, settings};
use crate::base::ids::StreamSeq;
use crate::base::text::counted;
use crate::jetstream::standalone::{Creation, Provenance, StandaloneStore, StandaloneStream, Storage};

/// How often a stream that keeps changing is caught up with, in one run.
const ROUNDS_MAX: usize = 3;

/// A stream at the source, and its consumers a moment earlier.
pub struct SourceState {
    pub consumers: Vec<ConsumerInfo>,
    pub info: StreamInfo,
}

impl SourceState {
    pub fn take(source: &mut Source, name: &str) -> Result<Self, Failure> {
        let consumers = source.consumers(name)?;
        Ok(Self { consumers, info: source.info(name, false)? })
    }

    /// Whether nothing has changed since an earlier one, apart from the coming and going of short-lived consumers.
    fn is_as(&self, earlier: &Self) -> bool {
        let is_short_lived = |info: &ConsumerInfo| {
            settings::of_consumer(&info.config).is_ok_and(|(config, _)| losses::is_short_lived(&config))
        };
        let are_all_in =
            |these: &[ConsumerInfo], those| these.iter().all(|it| it.stands_still_in(those) || is_short_lived(it));
        self.info.state.is_as(&earlier.info.state)
            && are_all_in(&self.consumers, &earlier.consumers)
            && are_all_in(&earlier.consumers, &self.consumers)
    }

    /// Refuses a copy that catching up would harm. If the user `overwrites` it, this says what the source has lost.
    pub fn check(
        &self,
        source: &mut Source,
        copy: &mut StandaloneStream<'_>,
        overwrites: bool,
    ) -> Result<Option<Loss>, Failure> {
        match losses::of_stream(source, copy, &self.info, &self.consumers)? {
            Some(loss) if !overwrites => Err(Failure::Refused(loss.as_refusal())),
            Some(loss) if loss.needs_new_copy() => {
                ownership::check_disposable(copy).map_err(Failure::Refused)?;
                Ok(Some(loss))
            }
            loss => Ok(loss),
        }
    }
}

pub struct Job<'j, 'a> {
    pub source: &'j mut Source,
    pub standalone: &'j mut StandaloneStore<'a>,
    pub account: &'j str,
    pub name: &'j str,
    pub overwrites: bool,
    pub progress: &'j mut Progress,
}

/// Whether a copy holds anything from an earlier run, which the source may have lost since.
#[derive(Clone, Copy, PartialEq)]
enum Age {
    New,
    Earlier,
}

/// The last round of catching up, and what all rounds have done.
struct Rounds {
    /// An info from before the one that the last round went by.
    earlier: StreamInfo,
    last: SourceState,
    after: SourceState,
    added: u64,
    removed: u64,
}

enum Verdict {
    Copied(Report),
    /// The source stood still, and its counts are others.
    Different(String),
}

impl<'a> Job<'_, 'a> {
    /// `copy` is what an earlier import from this source made. It has stored no message since.
    pub fn run(mut self, copy: Option<StandaloneStream<'a>>, earlier: StreamInfo) -> Result<Report, Failure> {
        let at_source = SourceState::take(self.source, self.name)?;
        let mut notes = Notes::default();
        let Some(mut copy) = copy else { return self.make_new(None, earlier, at_source, notes) };
        if let Some(loss) = at_source.check(self.source, &mut copy, self.overwrites)? {
            notes.add(format!("overwritten, since {loss}"));
            if loss.needs_new_copy() {
                return self.make_new(Some(copy), earlier, at_source, notes);
            }
        }
        self.mark_as_open(&mut copy);
        match self.fill(&mut copy, Age::Earlier, earlier, at_source, notes)? {
            Verdict::Copied(report) => Ok(report),
            Verdict::Different(how) => self.replace_incomplete(copy, &how),
        }
    }

    /// For a copy that lacks messages which the source has, since they were removed on corelay.
    fn replace_incomplete(&mut self, copy: StandaloneStream<'a>, how: &str) -> Result<Report, Failure> {
        ownership::check_disposable(&copy).map_err(Failure::Refused)?;
        let earlier = self.source.info_of_copy(&copy, false)?;
        let at_source = SourceState::take(self.source, self.name)?;
        if !self.overwrites
            && let Some((name, loss)) = losses::of_consumers(&copy, &at_source.consumers).pop_first()
        {
            return Err(Failure::Refused(format!("{how}, and as for the consumer {name}, {}", loss.as_refusal())));
        }
        let mut notes = Notes::default();
        notes.add(format!("copied afresh, since {how}"));
        self.make_new(Some(copy), earlier, at_source, notes)
    }

    fn make_new(
        &mut self,
        old: Option<StandaloneStream<'a>>,
        earlier: StreamInfo,
        at_source: SourceState,
        notes: Notes,
    ) -> Result<Report, Failure> {
        let (config, _) = settings::of_stream(&at_source.info.config)?;
        let provenance = Provenance { source: self.source.identity().into(), ..Provenance::default() };
        let creation = if old.is_some() { Creation::Replacement } else { Creation::First };
        let mut stream =
            self.standalone.create(self.account, (config, at_source.info.created), provenance, creation)?;
        let report = match self.fill(&mut stream, Age::New, earlier, at_source, notes)? {
            Verdict::Copied(report) => report,
            Verdict::Different(how) => return Err(Failure::Refused(format!("its counts differ: {how}"))),
        };
        if let Some(old) = old {
            stream.replace(old)?;
        }
        Ok(report)
    }

    fn mark_as_open(&self, copy: &mut StandaloneStream<'_>) {
        let mut provenance = copy.provenance().cloned().unwrap_or_default();
        provenance.may_lack |= provenance.left_with.take().is_some_and(|(_, count)| count != copy.totals().messages);
        copy.set_provenance(Provenance { source: self.source.identity().into(), ..provenance });
    }

    fn fill(
        &mut self,
        stream: &mut StandaloneStream<'_>,
        age: Age,
        earlier: StreamInfo,
        at_source: SourceState,
        mut notes: Notes,
    ) -> Result<Verdict, Failure> {
        let rounds = self.catch_up(stream, age, earlier, at_source, &mut notes);
        let verdict = rounds.and_then(|rounds| self.conclude(stream, &rounds, notes));
        // What a failed round has copied is worth keeping too.
        let saved = stream.save();
        let verdict = verdict?;
        saved?;
        Ok(verdict)
    }

    fn catch_up(
        &mut self,
        stream: &mut StandaloneStream<'_>,
        age: Age,
        mut earlier: StreamInfo,
        mut at_source: SourceState,
        notes: &mut Notes,
    ) -> Result<Rounds, Failure> {
        let (mut count, mut added, mut removed) = (0, 0, 0);
        loop {
            let (config, _) = settings::of_stream(&at_source.info.config)?;
            if config != *stream.config() {
                stream.set_config(config);
                notes.add("its settings were updated");
            }
            let mut messages = Messages { source: self.source, name: self.name, progress: self.progress };
            added += messages.add_new(stream, &at_source.info.state)?;
            let before = stream.totals().messages;
            let has_read_all = messages.remove_gone(stream, &at_source.info.state)?;
            removed += before - stream.totals().messages;
            count += 1;
            let consumers = self.source.consumers(self.name)?;
            let after = SourceState { consumers, info: self.source.info_of_copy(stream, false)? };
            if after.is_as(&at_source) || has_read_all || count == ROUNDS_MAX {
                return Ok(Rounds { earlier, last: at_source, after, added, removed });
            }
            if age == Age::Earlier && !self.overwrites {
                after.check(self.source, stream, false)?;
            }
            earlier = std::mem::replace(&mut at_source, after).info;
        }
    }

    /// Verifies the messages, and copies the consumers and the sources' positions.
    fn conclude(
        &mut self,
        stream: &mut StandaloneStream<'_>,
        rounds: &Rounds,
        mut notes: Notes,
    ) -> Result<Verdict, Failure> {
        let Rounds { last: SourceState { consumers, info }, after, added, removed, .. } = rounds;
        let (totals, State { messages, last_seq, .. }) = (stream.totals(), &info.state);
        let has_still_messages = after.info.state.is_as(&info.state);
        if has_still_messages && (totals.messages, totals.last_seq.0) != (*messages, *last_seq) {
            close(stream, true);
            let (count, last) = (counted(totals.messages, "message"), totals.last_seq.0);
            let how = format!("the copy had {count} up to sequence {last}, and the source {messages} up to {last_seq}");
            return Ok(Verdict::Different(how));
        }
        settings::of_stream(&info.config)?.1.report("the stream", &mut notes);
        let acks = acks::read(self.source, self.name, consumers, &after.consumers)?;
        let is_still = after.is_as(&rounds.last) && !acks.iter().any(|acks| matches!(acks, Acks::Changing));
        let consumer_count =
            Plan::new(stream, consumers, self.overwrites).carry_out(stream, consumers, acks, &mut notes);
        // An info's positions are read after its last sequence, so in a changing stream they may be beyond that.
        let with_positions =
            if has_still_messages || rounds.earlier.created != info.created { info } else { &rounds.earlier };
        self.copy_positions(stream, with_positions, &mut notes)?;
        check_subjects(stream, &info.state, has_still_messages, &mut notes);
        close(stream, !has_still_messages && stream.provenance().is_some_and(|provenance| provenance.may_lack));

        let (outcome, verdict) = match (is_still, notes.has_omission()) {
            (true, false) => (Outcome::Verified, "verified"),
            (true, true) => (Outcome::Verified, "INCOMPLETE"),
            (false, false) => (Outcome::Changing, "still changing at the source"),
            (false, true) => (Outcome::Changing, "INCOMPLETE, and still changing at the source"),
        };
        let summary = format!(
            "{} ({added} added, {removed} removed), last sequence {}, {}; {verdict}",
            counted(totals.messages, "message"),
            totals.last_seq.0,
            counted(consumer_count, "consumer"),
        );
        Ok(Verdict::Copied(Report { outcome, summary, notes }))
    }

    fn copy_positions(
        &self,
        stream: &mut StandaloneStream<'_>,
        info: &StreamInfo,
        notes: &mut Notes,
    ) -> Result<(), Failure> {
        let reported = self.source.reports_positions().then_some((&info.sources[..], StreamSeq(info.state.last_seq)));
        for origin in stream.set_positions(reported)? {
            let cause = "nats-server before 2.15 does not give it, so messages that were removed may be copied again";
            notes.add_omission(&format!("its position in {origin}"), cause);
        }
        Ok(())
    }
}

/// Notes what the import leaves, so that the next run sees what has happened on corelay in between.
fn close(stream: &mut StandaloneStream<'_>, may_lack: bool) {
    let mut provenance = stream.provenance().cloned().unwrap_or_default();
    provenance.close(&stream.totals());
    stream.set_provenance(Provenance { may_lack, ..provenance });
}

/// A subject may really hold U+FFFD. Equal sizes show that, but a memory stream's size is counted in another way.
fn check_subjects(stream: &StandaloneStream<'_>, state: &State, has_still_messages: bool, notes: &mut Notes) {
    let differs =
        has_still_messages && (stream.config().storage == Storage::Memory || stream.totals().bytes != state.bytes);
    if differs && stream.provenance().is_some_and(|provenance| provenance.may_have_altered_subjects) {
        let cause = "the API gives U+FFFD in place of such bytes; move this stream with a backup";
        notes.add_omission("subjects that are not UTF-8", cause);
    }
}
