//! How far each source has come. The log has a position exactly when it has the messages up to it, and a checkpoint
//! carries it on, so neither removing those messages nor a crash changes where a source resumes.
//!
//! A run of messages and the positions that it moves make one group.

use hashbrown::HashMap;

use super::Sourcing;
use super::link::Link;
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::message::source_wire::{Label, LastCopied, OriginIdentity, SourceKey};
use crate::jetstream::api::{ApiError, SourcingMode};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::state::source_history::{REMEMBERED_MAX, Span};
use crate::store::{Access, Wait};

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
    /// The links that have moved in it.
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
    pub(super) fn handle_new_config(&mut self) {
        self.is_up_to_date = false;
    }
}

impl Sourcing {
    #[inline]
    pub(super) fn note_moved(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_unlogged, true) {
            self.positions.moved.push(index);
        }
    }
}

impl Stream {
    /// Sees to it that a group is open, and has room for a message.
    #[inline]
    pub(super) fn reserve_in_group(
        &mut self,
        now: SteadyTime,
        sourcing: &mut Sourcing,
        content_len: usize,
    ) -> Result<(), CommandError> {
        let len = content_len + MESSAGE_OVERHEAD_BYTES;
        if let Some(left) = sourcing.positions.group_bytes.as_mut().filter(|left| **left >= len) {
            *left -= len;
            return Ok(());
        }
        self.close_group(sourcing);
        self.state.store_mut().admit_group(now, 1, len + GROUP_BYTES, 0)?.map_err(ApiError::store_failed)?;
        self.state.store_mut().begin_group();
        sourcing.positions.group_bytes = Some(GROUP_BYTES);
        Ok(())
    }

    #[inline]
    pub(super) fn close_group(&mut self, sourcing: &mut Sourcing) {
        if sourcing.positions.group_bytes.take().is_some() {
            while let Some(index) = sourcing.positions.moved.pop() {
                self.log_position(&mut sourcing.links[index]);
            }
            self.state.store_mut().end_group();
        }
    }

    pub(super) fn log_position(&mut self, link: &mut Link) {
        link.is_unlogged = false;
        self.state.set_position(link.key, &link.position);
    }

    /// Has a source go through another origin of that name from its start, passing over what it has copied before.
    pub(super) fn start_again(&mut self, positions: &mut Positions, link: &mut Link, origin: &OriginIdentity<'_>) {
        let (stream, name) = (&self.state.config().name, &link.source.name);
        tracing::info!("Stream '{stream}' starts again on '{name}', which has been restored or made anew");
        let mut span = link.position.span;
        if let Some(created) = origin.created.filter(|_| link.position.identity != origin.identity) {
            span.end_before(created);
        }
        span.date(positions.undated_until.unwrap_or(Timestamp::MAX));
        self.state.restart_source(link.key, span, origin.identity);
        link.resume(self.state.positions());
    }

    /// For a mirror that is being promoted, so that a source of the same origin goes on after it.
    pub(super) fn log_end_of_mirror(&mut self, links: &[Link]) {
        let totals = *self.state.store().totals();
        let mut span = Span::undated(totals.last_seq.0);
        span.date(totals.last_time);
        self.state.add_positions(links.iter().map(|link| (link.key, &link.label, span)));
    }

    /// What an origin must have had, for the link to go on after it.
    pub(super) fn last_copied(&self, role: SourcingMode, link: &Link) -> Result<Option<LastCopied>, Wait> {
        if role == SourcingMode::Source {
            return Ok(link.position.span.last_copied());
        }
        let totals = self.state.store().totals();
        let times = match self.state.store().find(totals.last_seq)? {
            Some(last) => last.entry.time..=last.entry.time,
            None if totals.last_time == Timestamp::ZERO => Timestamp::MIN..=Timestamp::MAX,
            // The last sequence may be one that the mirror passed over, and then this is only a bound.
            None => Timestamp::MIN..=totals.last_time,
        };
        let has_begun = totals.last_seq.0 >= link.source.opt_start_seq.max(1);
        Ok(has_begun.then_some(LastCopied { seq: totals.last_seq.0, times }))
    }

    /// Logs which sources have come and gone, and gives each new link its position.
    pub(super) fn find_positions(&mut self, now: Timestamp, sourcing: &mut Sourcing) -> Result<(), Wait> {
        let Sourcing { role: SourcingMode::Source, links, positions, .. } = sourcing else { return Ok(()) };
        if positions.is_up_to_date {
            return Ok(());
        }
        let needs_search = self.state.positions().is_empty() && !links.is_empty();
        let found = if needs_search { self.search_positions(&mut positions.search)? } else { HashMap::new() };
        let listed: Vec<_> = links.iter().map(|link| (link.key, &link.label)).collect();
        self.state.store_mut().begin_group();
        if needs_search {
            self.state.add_positions(found.iter().map(|(&key, (label, seq))| (key, label, Span::undated(*seq))));
        }
        self.state.follow_sources(&listed, now);
        self.state.store_mut().end_group();
        links.iter_mut().for_each(|link| link.resume(self.state.positions()));
        let last_time = self.state.store().totals().last_time;
        positions.undated_until.get_or_insert(if last_time == Timestamp::ZERO { now } else { last_time });
        positions.is_up_to_date = true;
        Ok(())
    }

    /// A stream that was imported or restored without positions may yet have sourced messages, so their headers are read.
    fn search_positions(&self, search: &mut Search) -> Result<HashMap<SourceKey, (Label, u64)>, Wait> {
        let Search { from, found } = search;
        while let Some(next) = self.state.store().first_from(*from)? {
            self.state.store().spend(SEARCH_COST)?;
            let stored = if next.entry.has_headers() { self.state.store().read(&next, Access::InOrder)? } else { None };
            let source = stored.and_then(|stored| Label::parse(stored.content.headers)).map(|it| (it.0.key(), it));
            found.extend(source.filter(|(key, _)| found.len() < REMEMBERED_MAX || found.contains_key(key)));
            *from = next.entry.seq.next();
        }
        Ok(std::mem::take(search).found)
    }
}
