//! How far each source has come. The log has a position exactly when it has the messages up to it, and a checkpoint
//! carries it on, so neither removing those messages nor a crash changes where a source resumes.
//!
//! A run of messages and the positions that it moves make one group.

use hashbrown::HashMap;

use super::Sourcing;
use super::history::{History, REMEMBERED_MAX, Span};
use super::link::Link;
use crate::base::ids::StreamSeq;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::api::message::source_wire::{Label, LastCopied, Respondent, SourceKey};
use crate::jetstream::api::{ApiError, Role};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::ingest::publish::Halt;
use crate::store::{Access, Reader, Wait};

/// The kind of its notes.
pub const POSITION: u64 = 20;
/// The room that a group reserves beyond its first message.
const GROUP_BYTES: usize = 16 << 10;
/// What a message takes in the log besides its content, with its share of an index and of the notes.
const MESSAGE_OVERHEAD_BYTES: usize = 160;
/// An archive or an import that gives more positions than this loses the rest.
const LOADED_MAX: usize = 2 * REMEMBERED_MAX;
/// What reading the source of a stored message is charged.
const SEARCH_COST: u32 = 1000;

#[derive(Default)]
pub struct Positions {
    /// As the log has them.
    pub(super) logged: History,
    /// Whether `logged` knows which sources the config lists, and their links know their positions.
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
    /// Reads what follows the kind of a note.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        self.logged.read(note)
    }

    /// Comes before these links are replaced.
    pub(super) fn handle_new_config(&mut self, old: &[Link]) {
        old.iter().for_each(|link| self.logged.identify(link.key, &link.label));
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
    /// For a stream from the disk.
    pub(in super::super) fn resume_sourcing(&mut self, positions: Positions) {
        if !positions.logged.is_empty() {
            self.sourcing.get_or_insert_with(Sourcing::new).positions = positions;
        }
    }

    /// For a stream that is being imported. Only a checkpoint makes it durable. Whichever stream has the origin's name
    /// counts as the same, unless it has not come that far.
    pub(in super::super) fn load_position(&mut self, key: SourceKey, seq: u64) {
        let logged = &mut self.sourcing.get_or_insert_with(Sourcing::new).positions.logged;
        if logged.len() < LOADED_MAX {
            logged.insert(key, Span::undated(seq));
        }
    }

    /// For a stream that is being restored. Reads what follows the kind of a note.
    pub(in super::super) fn load_position_note(&mut self, note: &mut Reader<'_>) -> Option<()> {
        let logged = &mut self.sourcing.get_or_insert_with(Sourcing::new).positions.logged;
        if logged.len() < LOADED_MAX { logged.read(note) } else { Some(()) }
    }

    /// Unless others are loaded, they will be read from the messages.
    pub(in super::super) fn forget_positions(&mut self) {
        self.sourcing.iter_mut().for_each(|sourcing| sourcing.positions.logged = History::default());
    }

    pub(in super::super) fn position_notes(&self) -> impl Iterator<Item = Vec<u8>> {
        self.sourcing.iter().flat_map(|sourcing| sourcing.positions.logged.notes())
    }

    /// Sees to it that a group is open, and has room for a message.
    #[inline]
    pub(super) fn reserve_in_group(
        &mut self,
        now: SteadyTime,
        sourcing: &mut Sourcing,
        content_len: usize,
    ) -> Result<(), Halt> {
        let len = content_len + MESSAGE_OVERHEAD_BYTES;
        if let Some(left) = sourcing.positions.group_bytes.as_mut().filter(|left| **left >= len) {
            *left -= len;
            return Ok(());
        }
        self.close_group(sourcing);
        self.store.admit_group(now, 1, len + GROUP_BYTES, 0)?.map_err(ApiError::store_failed)?;
        self.store.begin_group();
        sourcing.positions.group_bytes = Some(GROUP_BYTES);
        Ok(())
    }

    #[inline]
    pub(super) fn close_group(&mut self, sourcing: &mut Sourcing) {
        if sourcing.positions.group_bytes.take().is_some() {
            while let Some(index) = sourcing.positions.moved.pop() {
                self.log_position(&mut sourcing.positions, &mut sourcing.links[index]);
            }
            self.store.end_group();
        }
    }

    pub(super) fn log_position(&mut self, positions: &mut Positions, link: &mut Link) {
        link.is_unlogged = false;
        self.store.note(positions.logged.set_position(link.key, &link.position));
    }

    /// Has a source go through another origin of that name from its start, passing over what it has copied before.
    pub(super) fn start_again(&mut self, positions: &mut Positions, link: &mut Link, origin: &Respondent<'_>) {
        let (stream, name) = (&self.config.name, &link.source.name);
        tracing::info!("Stream '{stream}' starts again on '{name}', which has been restored or made anew");
        let mut span = link.position.span;
        if let Some(created) = origin.created.filter(|_| link.position.identity != origin.identity) {
            span.end_before(created);
        }
        span.date(positions.undated_until.unwrap_or(Timestamp::MAX));
        let whole = positions.logged.start_again(link.key, span, origin.identity);
        self.store.note(|note| note.extend(whole));
        link.resume(&positions.logged);
    }

    /// For a mirror that is being promoted, so that a source of the same origin goes on after it.
    pub(super) fn log_end_of_mirror(&mut self, Sourcing { links, positions, .. }: &mut Sourcing) {
        let totals = *self.store.totals();
        let mut span = Span::undated(totals.last_seq.0);
        span.date(totals.last_time);
        for link in links {
            positions.logged.insert(link.key, span);
            positions.logged.identify(link.key, &link.label);
        }
        positions.logged.notes().for_each(|whole| self.store.note(|note| note.extend(whole)));
    }

    /// What an origin must have had, for the link to go on after it.
    pub(super) fn last_copied(&self, role: Role, link: &Link) -> Result<Option<LastCopied>, Wait> {
        if role == Role::Source {
            return Ok(link.position.span.last_copied());
        }
        let totals = self.store.totals();
        let times = match self.store.find(totals.last_seq)? {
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
        let Sourcing { role: Role::Source, links, positions, .. } = sourcing else { return Ok(()) };
        if positions.is_up_to_date {
            return Ok(());
        }
        let mut notes = Vec::new();
        if positions.logged.is_empty() && !links.is_empty() {
            self.search_positions(positions)?;
            notes.extend(positions.logged.notes());
        }
        let listed: Vec<_> = links.iter().map(|link| (link.key, &link.label)).collect();
        notes.extend(positions.logged.follow(&listed, now));
        self.store.begin_group();
        notes.into_iter().for_each(|whole| self.store.note(|note| note.extend(whole)));
        self.store.end_group();
        links.iter_mut().for_each(|link| link.resume(&positions.logged));
        let last_time = self.store.totals().last_time;
        positions.undated_until.get_or_insert(if last_time == Timestamp::ZERO { now } else { last_time });
        positions.is_up_to_date = true;
        Ok(())
    }

    /// A stream that was imported or restored without positions may yet have sourced messages, so their headers are read.
    fn search_positions(&mut self, positions: &mut Positions) -> Result<(), Wait> {
        let Search { from, found } = &mut positions.search;
        while let Some(next) = self.store.first_from(*from)? {
            self.store.spend(SEARCH_COST)?;
            let stored = if next.entry.has_headers() { self.store.read(&next, Access::InOrder)? } else { None };
            let source = stored.and_then(|stored| Label::parse(stored.content.headers)).map(|it| (it.0.key(), it));
            found.extend(source.filter(|(key, _)| found.len() < REMEMBERED_MAX || found.contains_key(key)));
            *from = next.entry.seq.next();
        }
        for (key, (label, seq)) in std::mem::take(&mut positions.search).found {
            positions.logged.insert(key, Span::undated(seq));
            positions.logged.identify(key, &label);
        }
        Ok(())
    }
}
