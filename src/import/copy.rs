//! Brings one stream's copy into line with the source, and verifies it.
//!
//! A round adds what is new and then removes what the source no longer has, so a copy never lacks a message below its
//! last sequence. Consumers are read before the messages, so none is ahead of them. A source that stood still through
//! a round must then have the copy's counts exactly. Since equal counts can hide one message too many and one too few,
//! nothing is removed on a guess.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::source::{State, StreamInfo};
use super::{Failure, Progress, Source, Tally, consumers, counted, ownership, settings};
use crate::ids::StreamSeq;
use crate::jetstream::offline::{Depot, Offline, Provenance};

/// How often a stream that keeps changing is caught up with, in one run.
const ROUNDS_MAX: usize = 3;
/// A server lists its gaps in one answer, which must stay well within what it lets wait for a client.
const GAPS_LISTED_MAX: u64 = 500_000;
/// An interruption loses the work of about this long, or of a few megabytes.
const WRITE_EVERY: Duration = Duration::from_millis(200);

pub struct Job<'j, 'a> {
    pub source: &'j mut Source,
    pub depot: &'j mut Depot<'a>,
    pub account: &'j str,
    pub name: &'j str,
    pub progress: &'j mut Progress,
    pub tally: &'j mut Tally,
}

/// What this run has done to a stream.
#[derive(Default)]
struct Changes {
    added: u64,
    removed: u64,
    notes: Vec<String>,
}

enum Verdict {
    Same,
    /// The source changed meanwhile.
    Behind,
    /// The source stood still, and its counts are others.
    Different(String),
}

fn refused(cause: impl Into<String>) -> Failure {
    Failure::Refused(cause.into())
}

impl<'a> Job<'_, 'a> {
    /// Returns the lines of its report. `copy` is what an earlier import from this source made, untouched since.
    pub fn run(mut self, mut copy: Option<Offline<'a>>) -> Result<Vec<String>, Failure> {
        let mut flaw = match &mut copy {
            Some(stream) => self.find_flaw(stream)?,
            None => None,
        };
        loop {
            let mut changes = Changes::default();
            if let Some(flaw) = flaw.take() {
                let stream = copy.take().expect("only a copy has a flaw");
                ownership::check_disposable(&stream).map_err(refused)?;
                stream.destroy()?;
                changes.notes.push(format!("copied afresh, since {flaw}"));
            }
            let is_new = copy.is_none();
            let opened = self.open(copy.take())?;
            let stream = copy.insert(opened);
            let outcome = self.catch_up(stream, &mut changes);
            // What a failed round has copied is worth keeping too.
            let saved = stream.save();
            match outcome.and_then(|outcome| Ok(saved.map(|()| outcome)?))? {
                (Verdict::Different(how), _) if is_new => return Err(refused(format!("its counts differ: {how}"))),
                (Verdict::Different(how), _) => flaw = Some(how),
                (verdict, consumers) => return Ok(self.describe(stream, &verdict, changes, consumers)),
            }
        }
    }

    fn info(&mut self, lists_gaps: bool) -> Result<StreamInfo, Failure> {
        self.source
            .stream_info(self.name, lists_gaps)?
            .ok_or_else(|| refused("the source removed it during the import"))
    }

    fn info_of(&mut self, stream: &Offline<'_>, lists_gaps: bool) -> Result<StreamInfo, Failure> {
        let info = self.info(lists_gaps)?;
        if info.created == stream.created() {
            Ok(info)
        } else {
            Err(refused("the source recreated it during the import"))
        }
    }

    /// Why the source's stream does not continue the copy.
    fn find_flaw(&mut self, stream: &mut Offline<'_>) -> Result<Option<String>, Failure> {
        let info = self.info(false)?;
        if info.created != stream.created() {
            return Ok(Some("the source has recreated it".into()));
        }
        // A server that loses its last messages in a crash gives their sequences to others.
        let is_reissued = match stream.last_message()? {
            Some((seq, time)) => self.source.message(self.name, seq)?.is_some_and(|there| there.time.0 != time),
            None => false,
        };
        let has_gone_back = is_reissued || info.state.last_seq < stream.totals().last_seq.0;
        Ok(has_gone_back.then(|| "the source has lost messages that it had".into()))
    }

    /// Marks the copy as being imported, or makes one.
    fn open(&mut self, copy: Option<Offline<'a>>) -> Result<Offline<'a>, Failure> {
        let source = self.source.identity().to_owned();
        let Some(mut stream) = copy else {
            let info = self.info(false)?;
            let (config, _) = settings::of_stream(&info.config)?;
            return Ok(self.depot.create(
                self.account,
                (config, info.created),
                Provenance { source, ..Default::default() },
            )?);
        };
        let mut provenance = stream.provenance().cloned().unwrap_or_default();
        provenance.may_lack |= provenance.left_with.take().is_some_and(|(_, count)| count != stream.totals().messages);
        stream.set_provenance(Provenance { source, ..provenance });
        Ok(stream)
    }

    fn catch_up(
        &mut self,
        stream: &mut Offline<'_>,
        changes: &mut Changes,
    ) -> Result<(Verdict, consumers::Outcome), Failure> {
        let mut rounds = 0;
        let (there, info, after) = loop {
            let (there, info) = (self.source.consumers(self.name)?, self.info_of(stream, false)?);
            let (config, _) = settings::of_stream(&info.config)?;
            if config != *stream.config() {
                stream.set_config(config);
                changes.notes.push("its settings were updated".into());
            }
            changes.added += self.add_new(stream, &info.state)?;
            let before = stream.totals().messages;
            let has_read_all = self.remove_gone(stream, &info.state)?;
            (changes.removed, rounds) = (changes.removed + before - stream.totals().messages, rounds + 1);
            let after = self.info_of(stream, false)?;
            if after.state.is_as(&info.state) || has_read_all || rounds == ROUNDS_MAX {
                break (there, info, after);
            }
        };
        changes.notes.extend(settings::of_stream(&info.config)?.1);
        let consumers = consumers::copy(stream, &there);
        let (totals, State { messages, bytes, last_seq, .. }) = (stream.totals(), &info.state);
        let verdict = match (totals.messages, totals.last_seq.0) {
            _ if !after.state.is_as(&info.state) => Verdict::Behind,
            here if here == (*messages, *last_seq) => Verdict::Same,
            (count, last) => Verdict::Different(format!(
                "the copy had {} up to sequence {last}, and the source {messages} up to {last_seq}",
                counted(count, "message")
            )),
        };
        let is_same = matches!(verdict, Verdict::Same);
        if is_same && totals.bytes != *bytes {
            changes
                .notes
                .push(format!("it takes {} bytes here and {bytes} there: a subject may not be UTF-8", totals.bytes));
        }
        // Where the source was still moving, its positions may be beyond the messages that were copied.
        stream.set_positions(if is_same { &info.sources } else { &[] });
        let mut provenance = stream.provenance().cloned().unwrap_or_default();
        provenance.close(&totals);
        let may_lack = matches!(verdict, Verdict::Different(_)) || provenance.may_lack && !is_same;
        stream.set_provenance(Provenance { may_lack, ..provenance });
        Ok((verdict, consumers))
    }

    /// Returns how many.
    fn add_new(&mut self, stream: &mut Offline<'_>, state: &State) -> Result<u64, Failure> {
        let (before, mut written_at) = (stream.totals(), Instant::now());
        let first = state.first_seq.max(before.last_seq.next().0);
        let count = state.messages.min(state.last_seq.saturating_add(1).saturating_sub(first));
        if count > 0 {
            self.progress.begin(self.name, "copying", count);
            self.source.fetch(self.name, (first..=state.last_seq, count), |message| {
                stream.add_message(&message.entry())?;
                self.progress.advance();
                if written_at.elapsed() >= WRITE_EVERY {
                    written_at = stream.step().map(|_| Instant::now())?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        stream.set_last(StreamSeq(state.last_seq), state.last_ts);
        Ok(stream.totals().messages - before.messages)
    }

    /// Returns whether it had to read the source's messages again.
    fn remove_gone(&mut self, stream: &mut Offline<'_>, state: &State) -> Result<bool, Failure> {
        let may_lack = stream.provenance().is_some_and(|provenance| provenance.may_lack);
        let is_settled = |stream: &Offline<'_>| !may_lack && stream.totals().messages <= state.messages;
        let end = StreamSeq(state.last_seq).next();
        stream.remove_between(StreamSeq::NONE, if state.messages == 0 { end } else { StreamSeq(state.first_seq) })?;
        if state.num_deleted == 0 {
            return Ok(false);
        }
        // Even if the counts agree: a source that cannot read a message for a moment says that it has none.
        if state.num_deleted <= GAPS_LISTED_MAX {
            let State { first_seq, deleted, .. } = self.info_of(stream, true)?.state;
            stream.remove_between(StreamSeq::NONE, StreamSeq(first_seq))?;
            for run in deleted.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
                stream.remove_between(StreamSeq(run[0]), StreamSeq(run[run.len() - 1]).next())?;
            }
            if stream.totals().messages <= state.messages {
                return Ok(false);
            }
        } else if !is_settled(stream) {
            stream.remove_superseded()?;
        }
        if is_settled(stream) {
            return Ok(false);
        }
        let mut next = StreamSeq(state.first_seq);
        self.progress.begin(self.name, "comparing", state.messages);
        self.source.fetch(self.name, (next.0..=state.last_seq, state.messages), |message| {
            stream.remove_between(next, StreamSeq(message.seq))?;
            next = StreamSeq(message.seq).next();
            self.progress.advance();
            Ok(if is_settled(stream) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        if !is_settled(stream) {
            stream.remove_between(next, end)?;
        }
        Ok(true)
    }

    fn describe(
        &mut self,
        stream: &Offline<'_>,
        verdict: &Verdict,
        changes: Changes,
        consumers: consumers::Outcome,
    ) -> Vec<String> {
        let (totals, Changes { added, removed, notes }) = (stream.totals(), changes);
        let (count, verdict) = match verdict {
            Verdict::Same => (&mut self.tally.verified, "verified"),
            _ => (&mut self.tally.changing, "still changing at the source"),
        };
        *count += 1;
        self.tally.failed += consumers.failed;
        let summary = format!(
            "{} ({added} added, {removed} removed), last sequence {}, {}; {verdict}",
            counted(totals.messages, "message"),
            totals.last_seq.0,
            counted(consumers.imported, "consumer"),
        );
        [summary].into_iter().chain(notes).chain(consumers.notes).collect()
    }
}
