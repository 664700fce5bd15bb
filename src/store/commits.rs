//! How far a store's changes have come. Each belongs to a commit, which passes three stages.
//!
//! | Stage | Means | Reached by |
//! | --- | --- | --- |
//! | Staged | The change is in memory | [`Store::covering`] |
//! | Written | This store's disk has it, as far as its [`Durability`](super::Durability) asks | [`Store::written`] |
//! | Committed | It is written, and whoever takes the store's effects has confirmed them | [`Store::committed`] |
//!
//! Whatever cannot be taken back waits until its commit is committed: an output, a checkpoint with the segments that it
//! frees, and an erasure. A store whose effects nobody takes has nobody to wait for, so what it has written is committed.

use super::Store;
use super::effect::{Effect, EffectBatch};
use super::log::CommitId;
use super::recorder::Recorder;

impl Store {
    /// Makes [`Store::required`] cover every change so far. An append or a skip does so by itself.
    #[inline]
    pub fn require(&mut self) {
        if let Some(log) = self.log_mut() {
            log.require();
        }
    }

    /// Starts writing the changes so far soon, without making outputs wait for them.
    pub fn write_soon(&mut self) {
        if let Some(log) = self.log_mut() {
            log.write_soon();
        }
    }

    /// Whether the log has changes that no commit has taken yet.
    pub fn has_staged(&self) -> bool {
        self.files().is_some_and(|files| files.log.has_staged())
    }

    /// The commit that will cover every change so far.
    #[inline]
    pub fn covering(&self) -> CommitId {
        match self.files() {
            Some(files) => files.log.covering(),
            None => self.recorder.as_deref().map_or(CommitId::default(), Recorder::covering),
        }
    }

    /// The commit that an output which is made now must wait for.
    #[inline]
    pub fn required(&self) -> CommitId {
        self.files().map_or_else(|| self.covering(), |files| files.log.required())
    }

    /// The last commit that this store has written. Until it is committed, it may still be taken back.
    #[inline]
    pub fn written(&self) -> CommitId {
        match self.files() {
            Some(files) => files.log.written(),
            None => self.recorder.as_deref().map_or(CommitId::default(), Recorder::last_sealed),
        }
    }

    /// The last commit that will never be taken back, and so may be shown to clients.
    #[inline]
    pub fn committed(&self) -> CommitId {
        self.recorder.as_ref().map_or(self.written(), |recorder| recorder.committed(self.written()))
    }

    /// Starts recording effects. From now on [`Store::poll_effects`] returns every change, and a change is committed
    /// only after [`Store::confirm_effects`]. No group may be open.
    pub fn record_effects(&mut self) {
        self.recorder = Some(Box::default());
    }

    #[inline]
    pub fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// Returns the next batch of effects, possibly before this store has written it.
    #[inline]
    pub fn poll_effects(&mut self) -> Option<EffectBatch> {
        self.recorder.as_mut()?.poll_batch()
    }

    /// Tells the store that the batches up to `number` are safe with their receiver.
    pub fn confirm_effects(&mut self, number: u64) {
        if let Some(recorder) = &mut self.recorder {
            recorder.confirm(number);
        }
    }

    /// Whether the store has changed since its last batch of effects.
    pub fn has_unsealed_effects(&self) -> bool {
        self.recorder.as_deref().is_some_and(Recorder::has_open)
    }

    /// Records an effect. The closure is called only while the store is recording.
    #[inline]
    pub(super) fn record<'a>(&mut self, effect: impl FnOnce() -> Effect<'a>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.record(&effect());
        }
    }

    /// Closes a batch of the effects that no commit of the log will cover. These are all effects of a memory store, and
    /// those that a file store does not log.
    #[inline]
    pub(super) fn seal_unlogged_effects(&mut self) {
        if self.recorder.is_some() && !self.has_staged() {
            let commit = self.files().map_or(self.covering(), |files| files.log.staging());
            self.seal_effects(commit);
        }
    }

    pub(super) fn seal_effects(&mut self, commit: CommitId) {
        let log_end = self.files().map(|files| files.log.position());
        if let Some(recorder) = &mut self.recorder {
            recorder.seal(commit, log_end);
        }
    }
}
