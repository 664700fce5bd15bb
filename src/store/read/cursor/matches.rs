//! Goes once through the messages that match a filter, for an owner that has no use for their count.

use super::{Cursor, CursorBuilder};
use crate::base::ids::StreamSeq;
use crate::store::{Filter, Found, Store, Wait};

/// Messages may go meanwhile, but none may come.
pub struct MatchScan {
    filter: Filter,
    /// Until it has made the cursor.
    builder: Option<CursorBuilder>,
    cursor: Cursor,
}

impl MatchScan {
    pub fn new(filter: Filter) -> Self {
        Self { filter, builder: Some(CursorBuilder::new(StreamSeq::NONE, StreamSeq::NONE)), cursor: Cursor::default() }
    }

    /// The next message, oldest first. It moves beyond that.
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
