//! Goes once through the messages that match a filter, for an owner that has no use for their count.

use super::{Cursor, Survey};
use crate::base::ids::StreamSeq;
use crate::store::{Filter, Found, Store, Wait};

/// Messages may go meanwhile, but none may come.
pub struct MatchScan {
    filter: Filter,
    /// Until it has made the cursor.
    survey: Option<Survey>,
    cursor: Cursor,
}

impl MatchScan {
    pub fn new(filter: Filter) -> Self {
        Self { filter, survey: Some(Survey::new(StreamSeq::NONE, StreamSeq::NONE)), cursor: Cursor::default() }
    }

    /// The next message, oldest first. It moves beyond that.
    pub fn next(&mut self, store: &Store) -> Result<Option<Found>, Wait> {
        if let Some(survey) = &mut self.survey {
            self.cursor = store.survey(survey, &self.filter)?;
            self.survey = None;
        }
        let found = store.peek(&mut self.cursor, &self.filter)?;
        if let Some(found) = &found {
            self.cursor.pass(found.entry.seq);
        }
        Ok(found)
    }
}
