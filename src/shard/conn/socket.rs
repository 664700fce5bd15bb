//! What a shard knows about one socket. The driver has the socket itself.

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use super::input::Input;
use super::keepalive::Keepalive;
use super::output::Output;
use super::send_state::SendState;
use super::transport::Transport;
use crate::base::ids::ClientId;
use crate::base::permits::ConnectionPermit;
use crate::cluster::LinkKind;
use crate::protocol::CloseReason;
use crate::shard::NewConnection;
use crate::transport::ListenerKind;

/// A socket only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// Sending has failed. What the peer sent before it went away is still carried out.
    Unreachable,
    /// Input is over. The waiting output is being sent, until the deadline at the latest.
    Flushing {
        deadline: Instant,
    },
    /// All is sent and the sending side is shut. Input is discarded until the peer closes too, because closing a socket
    /// with unread input resets it and destroys what the kernel has yet to deliver.
    Lingering(Linger),
    /// The slot is freed once the subscriptions are out of the trie.
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Linger {
    pub deadline: Instant,
    /// `None` while the driver is counting the unacknowledged bytes.
    pub check_at: Option<Instant>,
    /// What the kernel held at the last check, and when that last fell.
    pub unacknowledged_bytes: usize,
    pub progress_at: Instant,
}

pub struct SocketState {
    pub transport: Transport,
    pub input: Input,
    pub output: Output,
    pub sending: SendState,
    pub keepalive: Keepalive,
    client: ClientId,
    address: SocketAddr,
    listener_kind: ListenerKind,
    /// Held for as long as the socket is open.
    permit: Option<ConnectionPermit>,
    phase: Phase,
    close_reason: Option<CloseReason>,
    /// When the connection's entry in the timer queue fires.
    timer: Option<Instant>,
}

impl SocketState {
    pub(super) fn new(new: NewConnection, first_ping_at: Instant) -> Self {
        Self {
            transport: Transport::new(new.permit.is_some()),
            input: Input::default(),
            output: Output::default(),
            sending: SendState::default(),
            keepalive: Keepalive::new(first_ping_at),
            client: new.client,
            address: new.address,
            listener_kind: new.listener_kind,
            permit: new.permit,
            phase: Phase::Open,
            close_reason: None,
            timer: None,
        }
    }

    #[inline(always)]
    pub fn client(&self) -> ClientId {
        self.client
    }

    /// The address of the other end, or the one that a proxy has given for it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn set_proxied_address(&mut self, address: SocketAddr) {
        self.address = address;
    }

    pub(super) fn set_listener_kind(&mut self, listener_kind: ListenerKind) {
        self.listener_kind = listener_kind;
    }

    pub fn listener_kind(&self) -> ListenerKind {
        self.listener_kind
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    /// Stops counting the connection against the server's `max_connections`.
    pub(super) fn release_permit(&mut self) {
        self.permit = None;
    }

    /// Returns the phase that the socket was in.
    pub(super) fn set_phase(&mut self, phase: Phase) -> Phase {
        std::mem::replace(&mut self.phase, phase)
    }

    #[inline(always)]
    pub fn takes_output(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    #[inline(always)]
    pub fn takes_input(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Unreachable)
    }

    /// The first reason that the connection had to end.
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.close_reason
    }

    /// Keeps an earlier reason, if there is one.
    pub(super) fn note_close_reason(&mut self, reason: CloseReason) {
        self.close_reason.get_or_insert(reason);
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.output.is_empty() || self.transport.has_unsent()
    }

    pub fn unsent_len(&self) -> usize {
        self.output.len() + self.transport.wire().map_or(0, <[u8]>::len)
    }

    /// The bytes that the next send should offer, in order.
    #[inline]
    pub fn sendable(&self) -> impl Iterator<Item = &[u8]> {
        let (mut wire, mut slices) = (self.transport.wire().map(Some), self.output.slices());
        std::iter::from_fn(move || wire.as_mut().map_or_else(|| slices.next(), Option::take))
    }

    /// The next time that something is due. `login_deadline` is the peer's.
    pub(super) fn deadline(&self, login_deadline: Option<Instant>) -> Option<Instant> {
        let by_phase = match self.phase {
            Phase::Open | Phase::Unreachable => self.transport.opening_deadline().unwrap_or_else(|| {
                login_deadline.map_or(self.keepalive.check_at(), |at| at.min(self.keepalive.check_at()))
            }),
            Phase::Flushing { deadline } => deadline,
            Phase::Lingering(linger) => linger.check_at?,
            Phase::Closed => return None,
        };
        Some(self.sending.retry_at().map_or(by_phase, |retry| retry.min(by_phase)))
    }

    pub(super) fn timer(&self) -> Option<Instant> {
        self.timer
    }

    /// Returns the time of the entry that the caller must take out of the timer queue.
    pub(super) fn replace_timer(&mut self, at: Option<Instant>) -> Option<Instant> {
        std::mem::replace(&mut self.timer, at)
    }
}

impl fmt::Display for SocketState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(address) = self.transport.websocket().and_then(|websocket| websocket.forwarded_for) {
            write!(f, "{address}/")?;
        }
        let letter = LinkKind::of(self.listener_kind).map_or('c', |kind| ['r', 'l', 'g'][kind as usize]);
        write!(f, "{} - {letter}id:{}", self.address, self.client)
    }
}
