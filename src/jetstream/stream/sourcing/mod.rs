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
mod history;
mod link;
mod positions;
mod receiving;
mod standing_in;

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use self::link::Link;
pub use self::positions::{POSITION, Positions};
use super::Stream;
use crate::jetstream::Service;
use crate::jetstream::api::message::source_wire::Asker;
use crate::jetstream::api::{Role, StreamConfig};
use crate::jetstream::catalog::lineage::Gauges;
use crate::jetstream::context::Context;
use crate::store::{MILLISECOND, Nanos, SECOND};

/// What is due while the stream is busy, or waits for the disk, is looked at again after this.
const BUSY_RETRY: Nanos = 10 * MILLISECOND;

/// The first whole second after `time`. Idle copies and origins act on those, so that a shard wakes once for all.
fn next_tick(time: Nanos) -> Nanos {
    (time / SECOND + 1) * SECOND
}

pub struct Copying {
    role: Role,
    /// In the order of the config's origins.
    links: Vec<Link>,
    gauges: Gauges,
    /// The links that listen to each subject. Only named consumers can share one.
    routes: HashMap<Box<[u8]>, Vec<usize>>,
    /// What the reply subjects of its requests start with; empty until it makes one.
    inbox: String,
    /// Links that hold messages or owe an answer. Each is in it once.
    busy: Vec<usize>,
    held_bytes: usize,
    positions: Positions,
    /// Subjects that delete the consumers which it no longer needs.
    farewells: Vec<String>,
    /// No link has anything to do before this, unless a message comes.
    due_at: Option<Nanos>,
    /// The origin whose direct gets it answers.
    stands_in_for: Option<String>,
    /// Room for the subject and the headers of a copy.
    scratch: [Vec<u8>; 2],
}

impl Copying {
    fn new() -> Box<Self> {
        Box::new(Self {
            role: Role::Source,
            links: Vec::new(),
            gauges: Gauges::default(),
            routes: HashMap::new(),
            inbox: String::new(),
            busy: Vec::new(),
            held_bytes: 0,
            positions: Positions::default(),
            farewells: Vec::new(),
            due_at: None,
            stands_in_for: None,
            scratch: Default::default(),
        })
    }

    fn wake_by(&mut self, at: Nanos) {
        self.due_at = Some(self.due_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn mark_busy(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_busy, true) {
            self.busy.push(index);
        }
    }
}

fn asker<'a>(config: &'a StreamConfig, account: &'a str, service: &'a Service) -> Asker<'a> {
    Asker { role: config.role(), stream: &config.name, account, domain: service.domain() }
}

impl Stream {
    /// Lends the copying to `act`, if the stream has ever had an origin.
    #[inline]
    fn with_copying<T>(&mut self, act: impl FnOnce(&mut Self, &mut Copying) -> T) -> Option<T> {
        let mut copying = self.copying.take()?;
        let outcome = act(self, &mut copying);
        self.copying = Some(copying);
        Some(outcome)
    }

    /// Brings the links into line with the config. Those that stay go on undisturbed.
    pub(super) fn follow_origins(&mut self, service: &Service) {
        if !self.config.origins().is_empty() {
            self.copying.get_or_insert_with(Copying::new);
        }
        let (config, tenant) = (Arc::clone(&self.config), Arc::clone(&self.tenant));
        self.with_copying(|stream, copying| {
            if copying.role == Role::Mirror && config.mirror.is_none() {
                stream.log_end_of_mirror(copying);
            }
            let names = asker(&config, &tenant.name, service).consumer_names(config.origins());
            let links = config.origins().iter().zip(names).map(|(source, name)| Link::new(source, name));
            stream.replace_links(service, copying, links.collect());
            copying.role = config.role();
            if config.mirror.is_none() || !config.mirror_direct {
                stream.stop_standing_in(service, copying);
            }
        });
    }

    fn replace_links(&mut self, service: &Service, copying: &mut Copying, mut links: Vec<Link>) {
        copying.positions.handle_new_config(&copying.links);
        let places: HashMap<_, _> = links.iter().enumerate().map(|(index, link)| (link.key, index)).collect();
        let durables: HashSet<_> = links.iter().filter_map(Link::deletion_of_durable).collect();
        // A source may be added again before the request that deletes its consumer has gone out.
        copying.farewells.retain(|farewell| !durables.contains(farewell));
        let mut kept = Vec::new();
        for index in 0..copying.links.len() {
            let old = &copying.links[index];
            let place = places.get(&old.key).copied().filter(|&place| links[place].is_same_as(old));
            if place.is_none() {
                // A source whose filter has changed goes on with the same durable consumer.
                copying.farewells.extend(old.deletion_of_durable().filter(|it| !durables.contains(it)));
                self.hang_up(service, copying, index);
            }
            kept.push(place);
        }
        for (old, place) in copying.links.drain(..).zip(&kept) {
            place.inspect(|&place| links[place] = old);
        }
        let renumber = |indexes: &mut Vec<usize>| indexes.retain_mut(|it| kept[*it].map(|place| *it = place).is_some());
        copying.routes.values_mut().for_each(renumber);
        renumber(&mut copying.busy);
        copying.held_bytes = links.iter().map(|link| link.held.bytes()).sum();
        copying.gauges = Gauges(Some(links.iter().map(|link| Arc::clone(&link.gauge)).collect()));
        copying.links = links;
        copying.wake_by(0);
    }

    /// Does what is due, if the stream `is_ready`: caught up, with no command midway. Returns whether it still is.
    #[inline]
    pub(super) fn run_copying(&mut self, cx: &mut Context, is_ready: bool) -> bool {
        let run = |stream: &mut Self, copying: &mut Copying| {
            if !is_ready {
                copying.due_at = copying.due_at.map(|at| at.max(cx.now + BUSY_RETRY));
                return false;
            }
            stream.store_held(cx, copying);
            stream.close_group(copying);
            stream.answer_origins(cx, copying);
            if copying.due_at.take_if(|at| *at <= cx.now).is_some() {
                stream.tend_links(cx, copying);
                stream.review_standing_in(cx, copying);
            }
            stream.catch_up(cx).is_ok()
        };
        self.with_copying(run).unwrap_or(is_ready)
    }

    /// Must come before anything but copying touches the store, and before the end of a turn.
    #[inline]
    pub(super) fn pause_copying(&mut self) {
        self.with_copying(Self::close_group);
    }

    /// For a stream that has been dormant, and so has missed whatever its origins sent.
    pub(super) fn reconnect_origins(&mut self, service: &Service) {
        // The names of its consumers depend on its account, which a stream has only once its restore has begun.
        self.follow_origins(service);
        self.with_copying(|stream, copying| {
            (0..copying.links.len()).for_each(|index| stream.hang_up(service, copying, index));
            copying.wake_by(0);
        });
    }

    /// For a stream that is being deleted.
    pub(super) fn end_copying(&mut self, cx: &mut Context) {
        self.with_copying(|stream, copying| {
            stream.replace_links(&cx.service, copying, Vec::new());
            stream.send_farewells(cx, copying);
            stream.stop_standing_in(&cx.service, copying);
        });
    }

    pub(super) fn copying_deadline(&self) -> Option<Nanos> {
        self.copying.as_ref()?.due_at
    }

    pub(super) fn gauges(&self) -> Gauges {
        self.copying.as_ref().map(|copying| copying.gauges.clone()).unwrap_or_default()
    }
}
