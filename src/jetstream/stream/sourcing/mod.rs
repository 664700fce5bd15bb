//! Mirrors and sources. Each message of an origin is copied once and in order, whatever crashes.
//!
//! What the origin removes before it is copied is missed, unless the origin keeps messages for its consumers. A mirror
//! whose origin issues sequences again cannot hold both messages, so it stops and says why.
//!
//! A stream reads each origin through a push consumer with flow control, which it asks the API for as a client would,
//! so one way serves every shard and account. A mirror's position is its last sequence. A source's is logged in one
//! group with the messages that moved it. Flow control is answered, and so acknowledges, only once both are durable.

mod connecting;
mod feeding;
mod mirror_direct;

mod link;
mod positions;
mod receiving;

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use self::link::Link;
use self::positions::Positions;
use super::Stream;
use crate::base::time::{Nanos, SECOND, SteadyTime};
use crate::jetstream::api::message::source_wire::SourcingStream;
use crate::jetstream::api::{SourcingMode, StreamConfig};
use crate::jetstream::catalog::lineage::Gauges;
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;

/// What is due while the stream is busy, or waits for the disk, is looked at again after this.
const BUSY_RETRY: Nanos = Nanos::from_millis(10);

/// The first whole second after `time`. Idle copies and origins act on those, so that a shard wakes once for all.
fn next_tick(time: SteadyTime) -> SteadyTime {
    time.round_down(SECOND) + SECOND
}

pub struct Sourcing {
    role: SourcingMode,
    /// In the order of the config's origins.
    links: Vec<Link>,
    gauges: Gauges,
    /// The links that listen to each subject. Only named consumers can share one.
    links_by_subject: HashMap<Box<[u8]>, Vec<usize>>,
    /// What the reply subjects of its requests start with; empty until it makes one.
    inbox: String,
    /// Links that hold messages or owe an answer. Each is in it once.
    busy: Vec<usize>,
    held_bytes: usize,
    positions: Positions,
    /// Subjects that delete the consumers which it no longer needs.
    consumer_deletions: Vec<String>,
    /// No link has anything to do before this, unless a message comes.
    due_at: Option<SteadyTime>,
    /// The origin whose direct gets it answers.
    answers_gets_for: Option<String>,
    /// Room for the subject and the headers of a copy.
    scratch: [Vec<u8>; 2],
}

impl Sourcing {
    fn new() -> Box<Self> {
        Box::new(Self {
            role: SourcingMode::Source,
            links: Vec::new(),
            gauges: Gauges::default(),
            links_by_subject: HashMap::new(),
            inbox: String::new(),
            busy: Vec::new(),
            held_bytes: 0,
            positions: Positions::default(),
            consumer_deletions: Vec::new(),
            due_at: None,
            answers_gets_for: None,
            scratch: Default::default(),
        })
    }

    pub fn gauges(&self) -> Gauges {
        self.gauges.clone()
    }

    fn wake_by(&mut self, at: SteadyTime) {
        self.due_at = Some(self.due_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn mark_busy(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_busy, true) {
            self.busy.push(index);
        }
    }
}

fn sourcing_stream<'a>(config: &'a StreamConfig, account: &'a str, host: &'a dyn Host) -> SourcingStream<'a> {
    SourcingStream { role: config.role(), stream: &config.name, account, domain: host.domain() }
}

impl Stream {
    /// Lends the links to `act`, if the stream has ever had an origin.
    #[inline]
    fn with_sourcing<T>(&mut self, act: impl FnOnce(&mut Self, &mut Sourcing) -> T) -> Option<T> {
        let mut sourcing = self.sourcing.take()?;
        let outcome = act(self, &mut sourcing);
        self.sourcing = Some(sourcing);
        Some(outcome)
    }

    /// Logs how far a mirror has come, if `new` promotes it. Call it before `new` is logged: if a crash kept that config
    /// without the position, a source of the same origin would copy every message again.
    pub(super) fn prepare_promotion(&mut self, new: &StreamConfig) {
        if self.state.config().mirror.is_some() && new.mirror.is_none() {
            self.with_sourcing(|stream, sourcing| stream.log_end_of_mirror(&sourcing.links));
        }
    }

    /// Brings the links into line with the config. Those that stay go on undisturbed.
    pub(super) fn follow_origins(&mut self, host: &dyn Host) {
        if !self.state.config().origins().is_empty() || !self.state.positions().is_empty() {
            self.sourcing.get_or_insert_with(Sourcing::new);
        }
        let (config, js_account) = (Arc::clone(self.state.config()), Arc::clone(&self.js_account));
        self.with_sourcing(|stream, sourcing| {
            let names = sourcing_stream(&config, &js_account.name, host).consumer_names(config.origins());
            let links = config.origins().iter().zip(names).map(|(source, name)| Link::new(source, name));
            stream.replace_links(host, sourcing, links.collect());
            sourcing.role = config.role();
            if config.mirror.is_none() || !config.mirror_direct {
                stream.stop_mirror_direct(host, sourcing);
            }
        });
    }

    fn replace_links(&mut self, host: &dyn Host, sourcing: &mut Sourcing, mut links: Vec<Link>) {
        sourcing.links.iter().for_each(|link| self.state.identify_source(link.key, &link.label));
        sourcing.positions.handle_new_config();
        let places: HashMap<_, _> = links.iter().enumerate().map(|(index, link)| (link.key, index)).collect();
        let durables: HashSet<_> = links.iter().filter_map(Link::deletion_of_durable).collect();
        // A source may be added again before the request that deletes its consumer has gone out.
        sourcing.consumer_deletions.retain(|deletion| !durables.contains(deletion));
        let mut kept = Vec::new();
        for index in 0..sourcing.links.len() {
            let old = &sourcing.links[index];
            let place = places.get(&old.key).copied().filter(|&place| links[place].is_same_as(old));
            if place.is_none() {
                // A source whose filter has changed goes on with the same durable consumer.
                sourcing.consumer_deletions.extend(old.deletion_of_durable().filter(|it| !durables.contains(it)));
                self.disconnect(host, sourcing, index);
            }
            kept.push(place);
        }
        for (old, place) in sourcing.links.drain(..).zip(&kept) {
            place.inspect(|&place| links[place] = old);
        }
        let renumber = |indexes: &mut Vec<usize>| indexes.retain_mut(|it| kept[*it].map(|place| *it = place).is_some());
        sourcing.links_by_subject.values_mut().for_each(renumber);
        renumber(&mut sourcing.busy);
        sourcing.held_bytes = links.iter().map(|link| link.held.bytes()).sum();
        sourcing.gauges = Gauges(Some(links.iter().map(|link| Arc::clone(&link.gauge)).collect()));
        sourcing.links = links;
        sourcing.wake_by(SteadyTime::ZERO);
    }

    /// Does what is due, if the stream `is_ready`: caught up, with no command midway. Returns whether it still is.
    #[inline]
    pub(super) fn run_sourcing(&mut self, cx: &mut Context, is_ready: bool) -> bool {
        let run = |stream: &mut Self, sourcing: &mut Sourcing| {
            if !is_ready {
                sourcing.due_at = sourcing.due_at.map(|at| at.max(cx.now + BUSY_RETRY));
                return false;
            }
            stream.store_held(cx, sourcing);
            stream.close_group(sourcing);
            stream.answer_origins(cx, sourcing);
            if sourcing.due_at.take_if(|at| *at <= cx.now).is_some() {
                stream.review_links(cx, sourcing);
                stream.review_mirror_direct(cx, sourcing);
            }
            stream.catch_up(cx).is_ok()
        };
        self.with_sourcing(run).unwrap_or(is_ready)
    }

    /// Must come before anything but a mirror or a source touches the store, and before the end of a turn.
    #[inline]
    pub(super) fn pause_sourcing(&mut self) {
        self.with_sourcing(Self::close_group);
    }

    /// For a stream that has been dormant, and so has missed whatever its origins sent.
    pub(super) fn reconnect_origins(&mut self, host: &dyn Host) {
        // A restore may have brought positions.
        self.follow_origins(host);
        self.with_sourcing(|stream, sourcing| {
            (0..sourcing.links.len()).for_each(|index| stream.disconnect(host, sourcing, index));
            sourcing.wake_by(SteadyTime::ZERO);
        });
    }

    /// For a stream that is being deleted.
    pub(super) fn end_sourcing(&mut self, cx: &mut Context) {
        self.with_sourcing(|stream, sourcing| {
            stream.replace_links(&*cx.host, sourcing, Vec::new());
            stream.send_consumer_deletions(cx, sourcing);
            stream.stop_mirror_direct(&*cx.host, sourcing);
        });
    }

    pub(super) fn sourcing_deadline(&self) -> Option<SteadyTime> {
        self.sourcing.as_ref()?.due_at
    }

    pub(super) fn gauges(&self) -> Gauges {
        self.sourcing.as_deref().map(Sourcing::gauges).unwrap_or_default()
    }
}
