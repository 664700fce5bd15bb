//! A connection is a socket and a [`Peer`]. This module has the socket's side: input, output, flow control and timers.
//! It treats every kind of peer alike, and leaves what the bytes mean to [`super::peer`].

pub mod buffers;
pub mod connections;
mod flow_control;
mod input;
mod input_order;
mod keepalive;
pub mod output;
mod reading;
mod send_state;
mod socket;
mod table;
mod timers;
mod transport;

use std::fmt;
use std::time::Instant;

pub use self::input::Pause;
use self::socket::SocketState;
use super::observe::totals::ConnStats;
use super::peer::Peer;
use crate::base::ids::ClientId;
use crate::cluster::LinkKind;

pub struct Connection {
    pub socket: SocketState,
    pub peer: Peer,
    /// What monitoring reports about the two.
    pub stats: ConnStats,
}

impl Connection {
    #[inline(always)]
    pub fn client(&self) -> ClientId {
        self.socket.client()
    }

    /// Whether reports of connections show it. As in nats-server, they have open clients and leaf links.
    pub fn is_listed(&self) -> bool {
        self.stats.is_counted()
            || self.peer.link().is_some_and(|link| link.kind == LinkKind::Leaf && link.open.is_some())
    }

    /// Whether this is a client that the broker still listens to.
    pub fn is_open_client(&self) -> bool {
        self.socket.takes_input() && self.peer.is_client()
    }

    /// The next time that something is due.
    fn deadline(&self) -> Option<Instant> {
        self.socket.deadline(self.peer.login_deadline())
    }
}

/// How the log names a connection, as in `10.0.0.7:4711 - cid:5 - "v1.2:go:billing" - "ORDERS/user:ann"`.
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.socket, self.peer)
    }
}
