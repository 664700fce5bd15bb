//! How far the command at the head of a stream's inbox has come.
//!
//! A command that waits is tried again from its start, and a search that it has begun goes on from its [`Stage`]. While
//! a command is midway, nothing else touches the store, so the search stays valid.

use super::admin::update;
use super::ingest::batches::BatchCommit;
use super::query::{BatchGet, DetailListing};
use crate::base::ids::StreamSeq;
use crate::store::{Cursor, CursorBuilder, Filter, Found, LastSearch, NextSearch, Store, Wait};

#[derive(Default)]
pub enum Stage {
    #[default]
    Start,
    FindingLast(LastSearch),
    /// The search is over, and the command may still have to wait for something else.
    Found(StreamSeq),
    /// A cursor is being made from this sequence.
    BuildingCursor(StreamSeq, Box<CursorBuilder>),
    Seeking(NextSearch),
    Purging {
        cursor: Cursor,
        left: u64,
        purged: u64,
    },
    Describing(DetailListing),
    Serving(Box<BatchGet>),
    Committing(Box<BatchCommit>),
    Erasing,
    Updating(update::Progress),
}

impl Stage {
    #[inline]
    pub fn is_midway(&self) -> bool {
        !matches!(self, Self::Start)
    }

    /// The last message that matches, or `NONE`. The stage keeps the result for the command's later attempts.
    pub fn last_matching(&mut self, store: &mut Store, filter: &Filter) -> Result<StreamSeq, Wait> {
        if !self.is_midway() {
            *self = Self::FindingLast(LastSearch::default());
        }
        if let Self::FindingLast(search) = self {
            let found = store.last_matching(search, filter)?;
            *self = Self::Found(found.map_or(StreamSeq::NONE, |found| found.entry.seq));
        }
        let Self::Found(seq) = *self else { unreachable!("a command searches before its other stages") };
        Ok(seq)
    }

    /// The first message from `from` on that matches.
    pub fn next_matching(
        &mut self,
        store: &mut Store,
        from: StreamSeq,
        filter: &Filter,
    ) -> Result<Option<Found>, Wait> {
        if !self.is_midway() {
            *self = Self::Seeking(NextSearch::new(from));
        }
        let Self::Seeking(search) = self else { unreachable!("a get has one stage") };
        search.go_on(store, filter)
    }

    /// Makes a cursor, or goes on with the one that an earlier attempt began.
    pub fn build_cursor(
        &mut self,
        store: &Store,
        from: StreamSeq,
        latest_until: StreamSeq,
        filter: &Filter,
    ) -> Result<Cursor, Wait> {
        if self.cursor_start().is_none() {
            *self = Self::BuildingCursor(from, Box::new(CursorBuilder::new(from, latest_until)));
        }
        let Self::BuildingCursor(_, builder) = self else { unreachable!("the stage was just set") };
        store.build_cursor(builder, filter)
    }

    /// Where the cursor starts, if an earlier attempt has begun one.
    pub fn cursor_start(&self) -> Option<StreamSeq> {
        if let Self::BuildingCursor(from, _) = *self { Some(from) } else { None }
    }
}
