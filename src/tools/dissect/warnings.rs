//! Reports what could not be listed, on a stream of its own, so that the output holds nothing but operations.

use std::fmt::Display;
use std::io::Write;
use std::mem::{Discriminant, discriminant};

use hashbrown::HashMap;

use super::item::{Notice, Place};

/// Further notices of a kind are only counted. A short snap length causes one for each packet.
const NOTICES_PER_KIND_MAX: u64 = 1000;

pub struct Warnings<'a> {
    sink: &'a mut dyn Write,
    counts: HashMap<Discriminant<Notice>, u64>,
}

impl<'a> Warnings<'a> {
    pub fn new(sink: &'a mut dyn Write) -> Self {
        Self { sink, counts: HashMap::new() }
    }

    /// Counts a notice, and says whether it is to be shown.
    pub fn admit(&mut self, notice: &Notice) -> bool {
        let count = self.counts.entry(discriminant(notice)).or_default();
        *count += 1;
        *count <= NOTICES_PER_KIND_MAX
    }

    pub fn show(&mut self, place: &Place, notice: &Notice) {
        self.warn(format_args!("frame {}, {} -> {}: {notice}", place.stamp.frame, place.source, place.destination));
    }

    pub fn warn(&mut self, text: impl Display) {
        // With nowhere to warn, the listing is still worth having.
        let _ = self.sink.write_all(format!("corelay: warning: {text}\n").as_bytes());
    }

    pub fn finish(&mut self) {
        let hidden: u64 = self.counts.values().map(|count| count.saturating_sub(NOTICES_PER_KIND_MAX)).sum();
        if hidden > 0 {
            self.warn(format_args!("{hidden} more warnings like these were not shown"));
        }
    }
}
