//! How far each source has come. The log has a position exactly when it has the messages up to it, and a checkpoint
//! carries it on, so neither removing those messages nor a crash changes where a source resumes.
//!
//! A run of messages and the positions that it moves make one group.

use hashbrown::HashMap;

use super::link::Link;
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::ApiError;
use crate::jetstream::api::message::source_wire::{Label, OriginIdentity, SourceKey};
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::state::StreamState;
use crate::jetstream::stream::state::source_history::{REMEMBERED_MAX, Span};
use crate::store::{Access, Store, Wait};

/// The room that a group reserves beyond its first message.
const GROUP_BYTES: usize = 16 << 10;
/// What a message takes in the log besides its content, with its share of an index and of the notes.
const MESSAGE_OVERHEAD_BYTES: usize = 160;

/// What reading the source of a stored message is charged.
const SEARCH_COST: u32 = 1000;

#[derive(Default)]
pub struct Positions {
    /// Whether the state knows which sources the config lists, and their links know their positions.
    is_up_to_date: bool,
    /// The time of the stream's last message when it was first served. Positions that came without times end by then.
    undated_until: Option<Timestamp>,
    /// The room that is left in the open group.
    group_bytes: Option<usize>,
    /// The links that have moved in the open group.
    moved: Vec<usize>,
    search: Search,
}

/// How far the reading of the stored messages' headers has come.
#[derive(Default)]
struct Search {
    from: StreamSeq,
    /// The last sequence of each source in the messages before that.
    found: HashMap<SourceKey, (Label, u64)>,
}

impl Positions {
    pub fn handle_new_config(&mut self) {
        self.is_up_to_date = false;
    }

    /// Sees to it that a group is open, and has room for a message.
    #[inline]
    pub fn reserve_in_group(
        &mut self,
        state: &mut StreamState,
        links: &mut [Link],
        now: SteadyTime,
        content_len: usize,
    ) -> Result<(), CommandError> {
        let len = content_len + MESSAGE_OVERHEAD_BYTES;
        if let Some(left) = self.group_bytes.as_mut().filter(|left| **left >= len) {
            *left -= len;
            return Ok(());
        }
        self.close_group(state, links);
        state.store_mut().admit_group(now, 1, len + GROUP_BYTES, 0)?.map_err(ApiError::store_failed)?;
        state.store_mut().begin_group();
        self.group_bytes = Some(GROUP_BYTES);
        Ok(())
    }

    /// Has the open group log the position of the link at `index`.
    #[inline]
    pub fn note_moved(&mut self, links: &mut [Link], index: usize) {
        if !std::mem::replace(&mut links[index].is_unlogged, true) {
            self.moved.push(index);
        }
    }

    #[inline]
    pub fn close_group(&mut self, state: &mut StreamState, links: &mut [Link]) {
        if self.group_bytes.take().is_some() {
            while let Some(index) = self.moved.pop() {
                log_position(state, &mut links[index]);
            }
            state.store_mut().end_group();
        }
    }

    /// Logs what a source learns of the origin that has given it a consumer with these `filters`.
    pub fn accept_origin(
        &self,
        state: &mut StreamState,
        now: Timestamp,
        link: &mut Link,
        origin: &OriginIdentity<'_>,
        filters: Vec<String>,
    ) {
        let mut position = link.position.clone();
        if !position.identity.is_empty() && position.identity != origin.identity {
            self.start_again(state, link, origin);
        } else {
            position.identity = origin.identity.into();
            position.span.date(now);
            if position != link.position {
                link.position = position;
                log_position(state, link);
            }
        }
        if link.source.consumer.is_some() {
            state.set_source_filters(link.key, filters);
        }
    }

    /// Has a source go through another origin of that name from its start, passing over what it has copied before.
    pub fn start_again(&self, state: &mut StreamState, link: &mut Link, origin: &OriginIdentity<'_>) {
        let (stream, name) = (&state.config().name, &link.source.name);
        tracing::info!("Stream '{stream}' starts again on '{name}', which has been restored or made anew");
        let mut span = link.position.span;
        if let Some(created) = origin.created.filter(|_| link.position.identity != origin.identity) {
            span.end_before(created);
        }
        span.date(self.undated_until.unwrap_or(Timestamp::MAX));
        state.restart_source(link.key, span, origin.identity);
        link.resume(state.positions());
    }

    /// Logs which sources have come and gone, and gives each new link its position.
    pub fn find(&mut self, state: &mut StreamState, links: &mut [Link], now: Timestamp) -> Result<(), Wait> {
        if self.is_up_to_date {
            return Ok(());
        }
        let needs_search = state.positions().is_empty() && !links.is_empty();
        let found = if needs_search { self.search.finish(state.store())? } else { HashMap::new() };
        let listed: Vec<_> = links.iter().map(|link| (link.key, &link.label)).collect();
        state.store_mut().begin_group();
        if needs_search {
            state.add_positions(found.iter().map(|(&key, (label, seq))| (key, label, Span::undated(*seq))));
        }
        state.follow_sources(&listed, now);
        state.store_mut().end_group();
        links.iter_mut().for_each(|link| link.resume(state.positions()));
        let last_time = state.store().totals().last_time;
        self.undated_until.get_or_insert(if last_time == Timestamp::ZERO { now } else { last_time });
        self.is_up_to_date = true;
        Ok(())
    }
}

fn log_position(state: &mut StreamState, link: &mut Link) {
    link.is_unlogged = false;
    state.set_position(link.key, &link.position);
}

impl Search {
    /// A stream that was imported or restored without positions may yet have sourced messages, so their headers are read.
    fn finish(&mut self, store: &Store) -> Result<HashMap<SourceKey, (Label, u64)>, Wait> {
        let Self { from, found } = self;
        while let Some(next) = store.first_from(*from)? {
            store.spend(SEARCH_COST)?;
            let stored = if next.entry.has_headers() { store.read(&next, Access::InOrder)? } else { None };
            let source = stored.and_then(|stored| Label::parse(stored.content.headers)).map(|it| (it.0.key(), it));
            found.extend(source.filter(|(key, _)| found.len() < REMEMBERED_MAX || found.contains_key(key)));
            *from = next.entry.seq.next();
        }
        Ok(std::mem::take(self).found)
    }
}
