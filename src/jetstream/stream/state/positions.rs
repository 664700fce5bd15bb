//! Changes to the positions of a stream's sources, each noted as it is made.

use super::StreamState;
use super::note_kind::POSITION;
use super::source_history::{History, Position, Span};
use crate::base::time::Timestamp;
use crate::jetstream::api::message::source_wire::{Label, SourceKey};
use crate::store::Reader;

impl StreamState {
    #[inline]
    pub fn positions(&self) -> &History {
        &self.positions
    }

    pub fn is_position_note(note: &[u8]) -> bool {
        Reader(note).number() == Some(POSITION)
    }

    /// See [`History::was_copied`].
    pub fn was_copied(&mut self, key: SourceKey, subject: &[u8], seq: u64, time: Timestamp) -> bool {
        self.positions.was_copied(key, subject, seq, time)
    }

    /// Call it in one group with the messages that have moved the source.
    pub fn set_position(&mut self, key: SourceKey, position: &Position) {
        self.store.note(self.positions.set_position(key, position));
    }

    /// See [`History::start_again`].
    pub fn restart_source(&mut self, key: SourceKey, span: Span, identity: &str) {
        let note = self.positions.start_again(key, span, identity);
        self.log_positions([note]);
    }

    /// See [`History::set_filters`].
    pub fn set_source_filters(&mut self, key: SourceKey, filters: Vec<String>) {
        let note = self.positions.set_filters(key, filters);
        self.log_positions(note);
    }

    /// Takes the sources that the config lists now.
    pub fn follow_sources(&mut self, listed: &[(SourceKey, &Label)], now: Timestamp) {
        let notes = self.positions.follow(listed, now);
        self.log_positions(notes);
    }

    /// Takes positions that were worked out from the stream's messages, under origins whose identity is not known.
    pub fn add_positions<'a>(&mut self, found: impl IntoIterator<Item = (SourceKey, &'a Label, Span)>) {
        for (key, label, span) in found {
            self.positions.insert(key, span);
            self.positions.identify(key, label);
        }
        let notes: Vec<_> = self.positions.notes().collect();
        self.log_positions(notes);
    }

    /// See [`History::identify`]. It is no effect: the label follows from the config, and the source's next note has it.
    pub fn identify_source(&mut self, key: SourceKey, label: &Label) {
        self.positions.identify(key, label);
    }

    /// Replaces all positions, for an import, which has no follower. Only a checkpoint makes it durable.
    pub fn import_positions(&mut self, positions: impl IntoIterator<Item = (SourceKey, u64)>) {
        self.positions = History::default();
        positions.into_iter().for_each(|(key, seq)| self.positions.insert(key, Span::undated(seq)));
    }

    pub(super) fn apply_position(&mut self, whole: &[u8], mut body: Reader<'_>) -> Option<()> {
        self.positions.read(&mut body)?;
        self.store.note(|note| note.extend_from_slice(whole));
        Some(())
    }

    fn log_positions(&mut self, notes: impl IntoIterator<Item = Vec<u8>>) {
        notes.into_iter().for_each(|whole| self.store.note(|note| note.extend_from_slice(&whole)));
    }
}
