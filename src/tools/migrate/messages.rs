//! Adds to a copy the messages that are new at the source, and removes those that the source no longer has.
//!
//! Since equal counts can hide one message too many and one too few, nothing is removed on a guess.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::source::State;
use super::{Failure, Progress, Source};
use crate::base::ids::StreamSeq;
use crate::jetstream::standalone::{Provenance, StandaloneStream};

/// An interruption loses the work of about this long, or of a few megabytes.
const WRITE_EVERY: Duration = Duration::from_millis(200);

pub struct Messages<'a> {
    pub source: &'a mut Source,
    pub name: &'a str,
    pub progress: &'a mut Progress,
}

impl Messages<'_> {
    /// Returns how many.
    pub fn add_new(&mut self, stream: &mut StandaloneStream<'_>, state: &State) -> Result<u64, Failure> {
        let (before, mut written_at) = (stream.totals(), Instant::now());
        let first = state.first_seq.max(before.last_seq.next().0);
        let count = state.messages.min(state.last_seq.saturating_add(1).saturating_sub(first));
        if count > 0 {
            self.progress.begin(self.name, "copying", count);
            self.source.fetch(self.name, (first..=state.last_seq, count), |message| {
                if message.may_be_altered() {
                    note_altered_subject(stream);
                }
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
    pub fn remove_gone(&mut self, stream: &mut StandaloneStream<'_>, state: &State) -> Result<bool, Failure> {
        let may_lack = stream.provenance().is_some_and(|provenance| provenance.may_lack);
        let is_settled = |stream: &StandaloneStream<'_>| !may_lack && stream.totals().messages <= state.messages;
        let end = StreamSeq(state.last_seq).next();
        stream.remove_between(StreamSeq::NONE, if state.messages == 0 { end } else { StreamSeq(state.first_seq) })?;
        if state.num_deleted == 0 {
            return Ok(false);
        }
        // Even if the counts agree: a source that cannot read a message for a moment says that it has none.
        if state.can_list_gaps() {
            let State { first_seq, deleted, .. } = self.source.info_of_copy(stream, true)?.state;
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
}

fn note_altered_subject(stream: &mut StandaloneStream<'_>) {
    if let Some(provenance) = stream.provenance().filter(|it| !it.may_have_altered_subjects) {
        stream.set_provenance(Provenance { may_have_altered_subjects: true, ..provenance.clone() });
    }
}
