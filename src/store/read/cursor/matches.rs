//! Iterates once over the messages that match a filter, for a caller that does not need their count.

use super::{Cursor, CursorBuilder};
use crate::base::ids::StreamSeq;
use crate::store::{Filter, Found, Store, Wait};

/// Messages may be removed during the scan, but none may be added.
pub struct MatchScan {
    filter: Filter,
    /// `None` once the cursor has been built.
    builder: Option<CursorBuilder>,
    cursor: Cursor,
}

impl MatchScan {
    pub fn new(filter: Filter) -> Self {
        Self { filter, builder: Some(CursorBuilder::new(StreamSeq::NONE, StreamSeq::NONE)), cursor: Cursor::default() }
    }

    /// Returns the next message, oldest first, and moves past it.
    pub fn next(&mut self, store: &Store) -> Result<Option<Found>, Wait> {
        if let Some(builder) = &mut self.builder {
            self.cursor = store.build_cursor(builder, &self.filter)?;
            self.builder = None;
        }
        let found = store.peek(&mut self.cursor, &self.filter)?;
        if let Some(found) = &found {
            self.cursor.pass(found.entry.seq);
        }
        Ok(found)
    }
}
