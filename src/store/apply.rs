//! Applies an [`Effect`] to a store. Recovery, a restore and a follower all go through [`Store::apply`].
//!
//! If `apply` returns [`ApplyError::Wait`], it is safe to apply the same effect again.

use super::effect::Effect;
use super::index::block::place_from;
use super::index::messages::Found;
use super::index::subjects::SubjectId;
use super::record::Content;
use super::{Store, Wait};
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};

/// Why an effect has not been applied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ApplyError {
    /// Apply the effect again after a completion, or in the next turn if [`Store::is_spent`].
    Wait,
    /// The disk cannot take the effect for now, for the reason given.
    Refused(String),
    /// The effect is malformed, or does not fit the effects before it.
    Invalid,
}

impl From<Wait> for ApplyError {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

impl Store {
    /// Applies the effect, and logs it unless recovery has just read it from the log. Never blocks.
    pub fn apply(&mut self, now: SteadyTime, effect: &Effect<'_>) -> Result<(), ApplyError> {
        match *effect {
            Effect::Message { seq, time, ref content } => self.apply_message(now, seq, time, content.clone())?,
            Effect::Advanced { seq, .. } if seq < self.totals.last_seq => return Err(ApplyError::Invalid),
            Effect::Advanced { seq, time } => self.advance_to(seq, time),
            Effect::IdKept(id) => self.keep_id(id),
            Effect::Removed { first, last } => self.remove_run(first, last)?,
            Effect::Erased { seq, id } => self.apply_erasure(now, seq, id)?,
            Effect::Cleared => self.clear(),
            Effect::IdsExpired { until } => {
                self.expire_ids(|seq, _| seq > until);
                if self.oldest_id().is_some_and(|(seq, _)| seq <= until) {
                    return Err(ApplyError::Wait);
                }
            }
            Effect::IdRestored(id) => self.restore_id(id),
            Effect::LastIdRestored(id) => self.restore_last_id(id),
            Effect::GroupBegan { messages, bytes } => {
                if messages > 0 {
                    self.admit_group(now, messages as usize, bytes as usize, 0)?.map_err(ApplyError::Refused)?;
                }
                self.begin_group();
            }
            Effect::GroupEnded => self.end_group(),
            Effect::Note(note) => self.note(|out| out.extend_from_slice(note)),
        }
        Ok(())
    }

    fn apply_message(
        &mut self,
        now: SteadyTime,
        seq: StreamSeq,
        time: Timestamp,
        content: Content<'_>,
    ) -> Result<(), ApplyError> {
        if !(self.totals.last_seq.next()..StreamSeq::MAX).contains(&seq) || content.subject.is_empty() {
            return Err(ApplyError::Invalid);
        }
        if let Some(slot) = self.files().and_then(|files| files.replayed) {
            self.index_logged_message(seq, time, content, slot);
            return Ok(());
        }
        let subject = self.find_subject(content.subject);
        if subject.is_none() && self.subject_count() >= SubjectId::COUNT_MAX.into() {
            return Err(ApplyError::Invalid);
        }
        self.admit(now, content.len())?.map_err(ApplyError::Refused)?;
        self.place(seq, time, content, subject);
        Ok(())
    }

    /// Removes the messages from `first` to `last`. Only the indexes of blocks within that range are read.
    fn remove_run(&mut self, first: StreamSeq, last: StreamSeq) -> Result<(), Wait> {
        let mut next = first;
        while next <= last.min(self.totals.last_seq)
            && let Some(at) = self.index.block_from(next).filter(|&at| self.index.block(at).first_seq <= last)
        {
            let (block, entries) = (self.index.block(at), self.index.entries(at)?);
            let Some(place) = block.live_from(place_from(entries, next)).next() else {
                next = block.last_seq.next();
                continue;
            };
            let found = Found { entry: entries[place], at, place };
            next = found.entry.seq.next();
            if found.entry.seq <= last {
                self.spend(0)?;
                self.remove(&found);
            }
        }
        Ok(())
    }

    /// The first call removes the message. Later calls wait until its bytes have been overwritten.
    fn apply_erasure(&mut self, now: SteadyTime, seq: StreamSeq, id: &[u8]) -> Result<(), ApplyError> {
        let refusal = |error: std::io::Error| ApplyError::Refused(error.to_string());
        if !self.is_erasing() {
            let Some(found) = self.find(seq)? else { return Ok(()) };
            self.prepare_erasure(seq)?.map_err(refusal)?;
            self.erase(now, &found, id);
        }
        self.erasure()?.map_err(refusal)
    }
}
