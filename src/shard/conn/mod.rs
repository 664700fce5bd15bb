//! The state of one client's connection.

mod buffers;
pub mod connections;
mod flow_control;
mod input;
mod input_order;
mod output;
mod timers;
mod transport;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::input_order::InputOrder;
use self::output::Output;
use super::NewConnection;
use super::observe::probe::{HeldReads, Queue};
use super::observe::totals::Tally;
use super::subscriptions::Sids;
use crate::accounts::ConnectionPermit;
use crate::auth::{Attempt, OpenReplies, Permissions, User};
use crate::base::ids::{AccountId, ClientId, ConnAddr};
use crate::metrics::Volume;
use crate::protocol::{ClientMetadata, CloseReason, ConnectOptions, Decoder};
use crate::rings::{Barrier, BatchSeq};
use crate::transport::{Link, ListenerKind, Opening};

/// A connection only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// Sending failed. What the client sent before it went away is still carried out.
    Unreachable,
    /// Input is over; what waits is being sent, until the deadline at the latest.
    Flushing {
        deadline: Instant,
    },
    /// All is sent and the sending side is shut. Input is discarded until the client closes too, because closing a
    /// socket with unread input resets it and destroys what the kernel has yet to deliver.
    Lingering(Linger),
    /// The slot is freed once the subscriptions are out of the trie.
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Linger {
    pub deadline: Instant,
    /// `None` while the driver is counting.
    pub check_at: Option<Instant>,
    /// What the kernel held at the last check, and when that last fell.
    pub unacknowledged_bytes: usize,
    pub progress_at: Instant,
}

/// Why a connection's input is not being parsed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// It has had its share of this turn.
    Turn,
    /// A ring that it sends to is full.
    Room,
    /// A `PING` awaits the delivery of earlier publishes.
    Barrier,
    /// Its input may be an effect of the batches before this one, which its shard has yet to deliver.
    Causes(BatchSeq),
    /// This subscriber is falling behind.
    Stall { subscriber: ConnAddr, until: Instant },
    /// This stream has too much to do.
    Stream(ConnAddr),
    /// Its credentials are being checked. Until that ends, it is not in the shard's list of paused connections.
    Login,
    /// A step of its TLS handshake is being taken, on the same terms.
    Handshake,
}

pub struct Connection {
    pub client: ClientId,
    pub peer: SocketAddr,
    pub listener_kind: ListenerKind,
    /// False beyond `max_connections`.
    pub is_admitted: bool,
    /// Its transport; `None` where the socket carries the protocol's own bytes.
    pub link: Option<Box<Link>>,
    /// Set until the protocol begins. It comes with a link.
    pub opening: Option<Box<Opening>>,
    pub opened_at: Instant,
    pub account: AccountId,
    /// `None` until it has logged in, and where no login is needed.
    pub user: Option<Arc<User>>,
    /// Set while it has yet to log in.
    pub login_deadline: Option<Instant>,
    /// `None` if it has shown no credentials.
    pub attempt: Option<Box<Attempt>>,
    /// Counts its `CONNECT`s.
    pub logins: u32,
    pub permit: Option<ConnectionPermit>,
    /// As in nats-server, denials apply to the subjects of streams' messages once a wildcard has overlapped one.
    pub hides_stored: bool,
    pub open_replies: Option<Box<OpenReplies>>,
    pub metadata: Option<Box<ClientMetadata>>,
    /// The first reason that it had to end.
    pub close_reason: Option<CloseReason>,
    pub received: Volume,
    pub delivered: Volume,
    pub tally: Tally,
    pub options: ConnectOptions,
    pub handshake: Handshake,
    pub phase: Phase,
    pub sids: Sids,
    /// Sets of subscriptions that have ended and are still in the trie.
    pub orphan_sets: u32,

    pub input: Input,
    /// Covers everything that this connection has sent to other shards.
    pub barrier: Barrier,

    pub output: Output,
    /// Of the sampled messages in it.
    pub timesheets: Queue,
    /// It is in the list of connections to flush.
    pub is_flush_due: bool,
    /// Set while the socket is full, and with a `write_timeout` until what waited then has left.
    pub blocked: Option<Blocked>,
    /// Its publishers have been asked to pause.
    pub is_congested: bool,
    /// Consumers have been asked to wait with their deliveries to it.
    pub is_backlogged: bool,

    pub keepalive: Keepalive,
    /// When its entry in the timer queue fires.
    pub timer: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handshake {
    /// It has not been sent `INFO` yet.
    Arrived,
    Greeted,
    Connected,
    /// It has had the first `PONG` after its `CONNECT`.
    Confirmed,
}

#[derive(Default)]
pub struct Input {
    pub decoder: Decoder,
    pub pause: Option<Pause>,
    pub order: InputOrder,
    /// The requester's shard has yet to pass on its last response, so any pause lasts until its barrier has passed.
    pub awaits_relay: bool,
    /// What arrived during a pause. The driver stops reading soon, so this is at most a few of its reads.
    pub held: Vec<u8>,
    pub held_taken: usize,
    /// When those bytes came, while messages are sampled.
    pub held_reads: Option<Box<HeldReads>>,
    /// The client has closed its sending side; this takes effect after the held bytes.
    pub has_ended: bool,
    /// What its link has taken in and not yet unwrapped. It comes after the held bytes.
    pub withheld_len: usize,
    /// Why its link yields no more; this takes effect after all those bytes.
    pub close_reason: Option<CloseReason>,
    /// What has come since the last check of a lingering connection.
    pub discarded_bytes: usize,
    /// What is left of the current read, and how much longer slow subscribers may hold that read up.
    pub read_bytes_left: usize,
    pub stall_left: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    /// When the socket last took anything.
    pub since: Instant,
    pub retry_at: Instant,
    /// It has taken nothing for so long that it no longer slows its publishers.
    pub is_frozen: bool,
    pub period: Period,
}

/// One `write_deadline` of a full socket, for `write_timeout` to judge.
#[derive(Debug, Clone, Copy)]
pub struct Period {
    pub ends_at: Instant,
    /// How much of what waited when it began is still unsent.
    pub owed_bytes: usize,
    pub has_taken_any: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Keepalive {
    pub check_at: Instant,
    pub unanswered: u32,
    /// It has shown life, or been paused, since the last check.
    pub was_active: bool,
    pub has_been_pinged: bool,
}

impl Connection {
    pub fn new(
        NewConnection { client, peer, listener_kind, is_admitted }: NewConnection,
        now: Instant,
        ping_interval: Duration,
    ) -> Self {
        let first_ping_at = now + ping_interval;
        Self {
            client,
            peer,
            listener_kind,
            is_admitted,
            link: None,
            opening: None,
            opened_at: now,
            account: AccountId::GLOBAL,
            user: None,
            login_deadline: None,
            attempt: None,
            logins: 0,
            permit: None,
            hides_stored: false,
            open_replies: None,
            metadata: None,
            close_reason: None,
            received: Volume::default(),
            delivered: Volume::default(),
            tally: Tally::new(now),
            options: ConnectOptions::default(),
            handshake: Handshake::Arrived,
            phase: Phase::Open,
            sids: Sids::default(),
            orphan_sets: 0,
            input: Input::default(),
            barrier: Barrier::default(),
            output: Output::default(),
            timesheets: Queue::default(),
            is_flush_due: false,
            blocked: None,
            is_congested: false,
            is_backlogged: false,
            keepalive: Keepalive { check_at: first_ping_at, unanswered: 0, was_active: false, has_been_pinged: false },
            timer: None,
        }
    }

    #[inline(always)]
    pub fn takes_output(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    #[inline(always)]
    pub fn takes_input(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Unreachable)
    }

    #[inline]
    pub fn permissions(&self) -> Option<&Permissions> {
        self.user.as_ref()?.permissions.as_ref()
    }

    /// The next time that something is due.
    pub fn deadline(&self) -> Option<Instant> {
        let by_phase = match self.phase {
            Phase::Open | Phase::Unreachable => match &self.opening {
                Some(opening) => opening.deadline(),
                None => self.login_deadline.map_or(self.keepalive.check_at, |at| at.min(self.keepalive.check_at)),
            },
            Phase::Flushing { deadline } => deadline,
            Phase::Lingering(linger) => linger.check_at?,
            Phase::Closed => return None,
        };
        let retry = self.blocked.filter(|_| !self.is_flush_due).map(|blocked| blocked.retry_at);
        Some(retry.map_or(by_phase, |retry| retry.min(by_phase)))
    }
}

impl Keepalive {
    /// The answer itself is no traffic: a client that sends nothing else is pinged at every check.
    pub fn answered(&mut self) {
        (self.unanswered, self.was_active) = (0, false);
    }
}

impl Input {
    pub fn held_len(&self) -> usize {
        self.held.len() - self.held_taken + self.withheld_len
    }
}

/// How the log names a connection, as in `10.0.0.7:4711 - cid:5 - "v1.2:go:billing" - "ORDERS/user:ann"`.
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(address) = self.websocket().and_then(|websocket| websocket.forwarded_for) {
            write!(f, "{address}/")?;
        }
        write!(f, "{} - cid:{}", self.peer, self.client)?;
        if let Some(ClientMetadata { name, lang, version }) = self.metadata.as_deref() {
            let version = if version.is_empty() { String::new() } else { format!("v{version}") };
            let parts: Vec<&str> = [&*version, lang, name].into_iter().filter(|part| !part.is_empty()).collect();
            write!(f, " - {:?}", parts.join(":"))?;
        }
        // While it logs in again, it is no longer the user that it was.
        match self.user.as_ref().filter(|_| self.login_deadline.is_none()) {
            Some(user) => write!(f, " - {:?}", user.label),
            None => Ok(()),
        }
    }
}
