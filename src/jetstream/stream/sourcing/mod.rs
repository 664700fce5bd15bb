//! Mirrors and sources. Each message of an origin is copied once and in order, whatever crashes.
//!
//! What the origin removes before it is copied is missed, unless the origin keeps messages for its consumers. A mirror
//! whose origin issues sequences again cannot hold both messages, so it stops and says why.
//!
//! A stream reads each origin through a push consumer with flow control, which it asks the API for as a client would,
//! so one way serves every shard and account. A mirror's position is its last sequence. A source's is logged in one
//! group with the messages that moved it. Flow control is answered, and so acknowledges, only once both are durable.
//!
//! [`Sourcing`] stores no message itself. It hands each [`Delivery`] to the stream, whose side is in `origins.rs`.

mod connecting;
mod link;
mod mirror_direct;
mod positions;
mod receiving;

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use self::link::Link;
use self::mirror_direct::MirrorDirect;
use self::positions::Positions;
pub use self::receiving::{Delivery, Received};
use super::access::StreamAccess;
use super::state::StreamState;
use super::state::source_history::Span;
use crate::base::time::{Nanos, SECOND, SteadyTime};
use crate::jetstream::api::message::source_wire::SourcingStream;
use crate::jetstream::api::{SourcingMode, StreamConfig};
use crate::jetstream::catalog::lineage::SourceStatuses;
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;

/// What is due while the stream is busy, or waits for the disk, is looked at again after this.
const BUSY_RETRY: Nanos = Nanos::from_millis(10);

/// The first whole second after `time`. Idle copies and origins act on those, so that a shard wakes once for all.
fn next_tick(time: SteadyTime) -> SteadyTime {
    time.round_down(SECOND) + SECOND
}

/// A stream's links to its origins.
pub struct Sourcing {
    role: SourcingMode,
    /// One link for each of the config's origins, in their order.
    links: Vec<Link>,
    gauges: SourceStatuses,
    /// The links that listen to each subject. Only named consumers can share one.
    links_by_subject: HashMap<Box<[u8]>, Vec<usize>>,
    /// What the reply subjects of the requests to origins start with. It is empty until the first request.
    inbox: String,
    /// The links that hold messages or owe an answer, each listed once.
    busy: Vec<usize>,
    held_bytes: usize,
    positions: Positions,
    /// The subjects of the requests that delete consumers which no link needs any more.
    consumer_deletions: Vec<String>,
    /// No link has anything to do before this, unless a message comes.
    due_at: Option<SteadyTime>,
    mirror_direct: MirrorDirect,
    /// Room for the subject and the headers of a copy.
    scratch: [Vec<u8>; 2],
}

impl Sourcing {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            role: SourcingMode::Source,
            links: Vec::new(),
            gauges: SourceStatuses::default(),
            links_by_subject: HashMap::new(),
            inbox: String::new(),
            busy: Vec::new(),
            held_bytes: 0,
            positions: Positions::default(),
            consumer_deletions: Vec::new(),
            due_at: None,
            mirror_direct: MirrorDirect::default(),
            scratch: Default::default(),
        })
    }

    pub fn gauges(&self) -> SourceStatuses {
        self.gauges.clone()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.due_at
    }

    /// Brings the links into line with the config. Those that stay go on undisturbed.
    pub fn follow_config(&mut self, host: &dyn Host, stream: &mut StreamAccess<'_>) {
        let config = Arc::clone(stream.state.config());
        let names = sourcing_stream(&config, &stream.account.name, host).consumer_names(config.origins());
        let links = config.origins().iter().zip(names).map(|(source, name)| Link::new(source, name));
        self.replace_links(host, stream, links.collect());
        self.role = config.role();
        if config.mirror.is_none() || !config.mirror_direct {
            self.mirror_direct.stop(host, stream);
        }
    }

    fn replace_links(&mut self, host: &dyn Host, stream: &mut StreamAccess<'_>, mut links: Vec<Link>) {
        self.links.iter().for_each(|link| stream.state.identify_source(link.key, &link.label));
        self.positions.handle_new_config();
        let places: HashMap<_, _> = links.iter().enumerate().map(|(index, link)| (link.key, index)).collect();
        let durables: HashSet<_> = links.iter().filter_map(Link::deletion_of_durable).collect();
        // A source may be added again before the request that deletes its consumer has gone out.
        self.consumer_deletions.retain(|deletion| !durables.contains(deletion));
        let mut kept = Vec::new();
        for index in 0..self.links.len() {
            let old = &self.links[index];
            let place = places.get(&old.key).copied().filter(|&place| links[place].is_same_as(old));
            if place.is_none() {
                // A source whose filter has changed goes on with the same durable consumer.
                self.consumer_deletions.extend(old.deletion_of_durable().filter(|it| !durables.contains(it)));
                self.disconnect(host, stream, index);
            }
            kept.push(place);
        }
        for (old, place) in self.links.drain(..).zip(&kept) {
            place.inspect(|&place| links[place] = old);
        }
        let renumber = |indexes: &mut Vec<usize>| indexes.retain_mut(|it| kept[*it].map(|place| *it = place).is_some());
        self.links_by_subject.values_mut().for_each(renumber);
        renumber(&mut self.busy);
        self.held_bytes = links.iter().map(|link| link.held.bytes()).sum();
        self.gauges = SourceStatuses(Some(links.iter().map(|link| Arc::clone(&link.gauge)).collect()));
        self.links = links;
        self.wake_by(SteadyTime::ZERO);
    }

    /// Answers flow control, and does what else is due. The stream must be caught up, with no command midway.
    #[inline]
    pub fn run(&mut self, cx: &mut Context, stream: &mut StreamAccess<'_>) {
        self.close_group(stream.state);
        self.answer_origins(cx, stream);
        if self.due_at.take_if(|at| *at <= cx.now).is_some() {
            self.review_links(cx, stream);
            if let Some(at) = self.links.first().and_then(|link| self.mirror_direct.review(cx, stream, link)) {
                self.wake_by(at);
            }
        }
    }

    /// Takes the place of [`Sourcing::run`] while the stream is busy.
    pub fn postpone(&mut self, now: SteadyTime) {
        self.due_at = self.due_at.map(|at| at.max(now + BUSY_RETRY));
    }

    /// Logs the positions that the last copies have moved, and ends their group.
    #[inline]
    pub fn close_group(&mut self, state: &mut StreamState) {
        self.positions.close_group(state, &mut self.links);
    }

    /// Logs how far a mirror has come that is being promoted, so that a source of the same origin goes on after it.
    pub fn log_end_of_mirror(&self, state: &mut StreamState) {
        let totals = *state.store().totals();
        let mut span = Span::undated(totals.last_seq.0);
        span.date(totals.last_time);
        state.add_positions(self.links.iter().map(|link| (link.key, &link.label, span)));
    }

    /// Has every link ask for a consumer again.
    pub fn reconnect(&mut self, host: &dyn Host, stream: &mut StreamAccess<'_>) {
        (0..self.links.len()).for_each(|index| self.disconnect(host, stream, index));
        self.wake_by(SteadyTime::ZERO);
    }

    /// Gives up all links and their consumers, because the stream is being deleted.
    pub fn end(&mut self, cx: &mut Context, stream: &mut StreamAccess<'_>) {
        self.replace_links(&*cx.host, stream, Vec::new());
        self.send_consumer_deletions(cx, stream);
        self.mirror_direct.stop(&*cx.host, stream);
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
