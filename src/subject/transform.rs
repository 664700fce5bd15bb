//! Rewrites the subjects that match one filter.

#[derive(Debug, Clone, PartialEq)]
pub struct Transform {
    destination: String,
}

impl Transform {
    /// Appends what `subject`, which must match the source filter, becomes.
    pub fn apply(&self, _subject: &[u8], _rng: &mut fastrand::Rng, out: &mut Vec<u8>) {
        out.extend_from_slice(self.destination.as_bytes());
    }
}
