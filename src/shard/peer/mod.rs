//! What is at the other end of a connection, and what is spoken with it.
//!
//! A [`Peer`] owns all the state that depends on the protocol: its decoder, its session and its login. The socket's side
//! of a connection asks it only what this file offers, and each method here matches on every kind of peer.
//! A client's operations are carried out in `operations.rs`, and another server's in [`link`].

mod admission;
pub mod delivery;
mod encoder;
pub mod link;
mod login;
pub mod operations;
mod permissions;
mod protocol_trace;
mod session;

use std::fmt;
use std::time::Instant;

use self::link::Link;
pub use self::login::Login;
pub use self::session::Session;
use super::conn::connections::Connections;
use super::dispatch::Dispatcher;
use crate::auth::Permissions;
use crate::base::ids::{AccountId, ConnId};
use crate::cluster::{DialPlan, LinkKind};
use crate::protocol::{ClientMetadata, Decoder, ProtocolError, Scratch};
use crate::sublist::Resolver;

pub enum Peer {
    /// A NATS client.
    Client { session: Session, login: Login },
    /// The broker's own client in the system account. It speaks the client protocol, but it does not log in, no limit
    /// for clients applies to it, and monitoring leaves it out.
    Internal { session: Session, account: AccountId },
    /// Another server. Of its session it uses only the decoder, and it logs in only if it has dialled.
    Link { session: Session, login: Login, link: Box<Link> },
}

impl Peer {
    pub fn client() -> Self {
        Self::Client { session: Session::default(), login: Login::default() }
    }

    pub fn internal(system_account: AccountId) -> Self {
        Self::Internal { session: Session::default(), account: system_account }
    }

    /// `dial` is `None` if the other server has dialled.
    pub fn server(kind: LinkKind, dial: Option<Box<DialPlan>>) -> Self {
        Self::Link { session: Session::quiet(), login: Login::default(), link: Box::new(Link::new(kind, dial)) }
    }

    #[inline(always)]
    pub fn link(&self) -> Option<&Link> {
        if let Self::Link { link, .. } = self { Some(link) } else { None }
    }

    #[inline(always)]
    pub fn link_mut(&mut self) -> Option<&mut Link> {
        if let Self::Link { link, .. } = self { Some(link) } else { None }
    }

    /// Whether the limits for clients apply to the peer, and monitoring counts it as one.
    #[inline]
    pub fn is_client(&self) -> bool {
        match self {
            Self::Client { .. } => true,
            Self::Internal { .. } | Self::Link { .. } => false,
        }
    }

    /// A link may change its encoding during the handshake, so it gets no `PING` until that is over.
    pub fn answers_pings(&self) -> bool {
        match self {
            Self::Link { link, .. } => link.open.is_some(),
            Self::Client { .. } => true,
            Self::Internal { .. } => false,
        }
    }

    #[inline(always)]
    pub fn session(&self) -> &Session {
        match self {
            Self::Client { session, .. } | Self::Internal { session, .. } | Self::Link { session, .. } => session,
        }
    }

    #[inline(always)]
    pub fn session_mut(&mut self) -> &mut Session {
        match self {
            Self::Client { session, .. } | Self::Internal { session, .. } | Self::Link { session, .. } => session,
        }
    }

    /// `None` for a peer that does not log in.
    #[inline]
    pub fn login(&self) -> Option<&Login> {
        match self {
            Self::Client { login, .. } | Self::Link { login, .. } => Some(login),
            Self::Internal { .. } => None,
        }
    }

    #[inline]
    pub fn login_mut(&mut self) -> Option<&mut Login> {
        match self {
            Self::Client { login, .. } | Self::Link { login, .. } => Some(login),
            Self::Internal { .. } => None,
        }
    }

    /// The account that the peer publishes and subscribes in. It is `$G` for a client that has yet to log in.
    #[inline]
    pub fn account(&self) -> AccountId {
        match self {
            Self::Client { login, .. } => login.account(),
            Self::Internal { account, .. } => *account,
            Self::Link { login, link, .. } => link.account().unwrap_or(login.account()),
        }
    }

    /// The peer's account, once it has logged in or if it need not.
    pub fn membership(&self) -> Option<AccountId> {
        (self.session().is_greeted() && self.login_deadline().is_none()).then_some(self.account())
    }

    /// A link may have, and yet be in its handshake.
    pub fn has_logged_in(&self) -> bool {
        self.session().is_greeted() && self.login().is_some_and(|login| login.deadline().is_none())
    }

    /// `None` if the peer may do anything.
    #[inline]
    pub fn permissions(&self) -> Option<&Permissions> {
        self.login()?.permissions()
    }

    /// Set while the peer has yet to log in, or to finish its handshake.
    #[inline]
    pub fn login_deadline(&self) -> Option<Instant> {
        match self {
            Self::Client { login, .. } => login.deadline(),
            Self::Internal { .. } => None,
            Self::Link { login, link, .. } => login.deadline().into_iter().chain(link.deadline()).min(),
        }
    }

    /// How many bytes of an unfinished operation the peer's decoder holds.
    pub fn partial_len(&self) -> usize {
        self.session().partial_len()
    }

    /// The greeting has gone out ahead of a TLS handshake. The protocol, and the time to log in, begin after that.
    pub fn await_transport(&mut self) {
        self.session_mut().await_transport();
        if let Some(login) = self.login_mut() {
            login.set_deadline(None);
        }
        self.link_mut().into_iter().for_each(Link::await_transport);
    }

    /// The peer has closed its sending side.
    pub fn note_input_end(&self) {
        if let Some(login) = self.login() {
            login.note_departure();
        }
    }
}

impl Dispatcher {
    /// Has a connection's peer parse these bytes and carry out their operations. Returns how many bytes it took, which is
    /// all of them unless the connection has paused or closed.
    #[inline]
    pub fn feed_peer(&mut self, resolver: &mut Resolver, scratch: &mut Scratch, id: ConnId, bytes: &[u8]) -> usize {
        let may_parse = match self.connections.table[id].peer {
            Peer::Client { .. } => self.connections.lets_in(id, bytes),
            Peer::Internal { .. } => true,
            Peer::Link { .. } => return link::feed(self, resolver, scratch, id, bytes),
        };
        if may_parse { operations::feed(self, resolver, scratch, id, bytes) } else { bytes.len() }
    }
}

impl Connections {
    /// Takes a peer's decoder for one read, and lends it a buffer.
    #[inline]
    fn take_decoder(&mut self, id: ConnId) -> Decoder {
        let mut decoder = std::mem::take(self.table[id].peer.session_mut().decoder());
        if let Some(buffer) = decoder.idle_buffer() {
            *buffer = self.buffers.take_vec();
        }
        decoder
    }

    /// Returns how many bytes the decoder has taken, or `None` if it has failed the connection.
    #[inline]
    fn return_decoder(
        &mut self,
        id: ConnId,
        mut decoder: Decoder,
        outcome: Result<usize, ProtocolError>,
    ) -> Option<usize> {
        if let Some(buffer) = decoder.idle_buffer() {
            self.buffers.give_vec(std::mem::take(buffer));
        }
        *self.table[id].peer.session_mut().decoder() = decoder;
        outcome.map_err(|error| self.fail(id, error)).ok()
    }
}

/// What the log adds to a connection's address: the client's own description, and its user.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ClientMetadata { name, lang, version }) = self.session().metadata() {
            let version = if version.is_empty() { String::new() } else { format!("v{version}") };
            let parts: Vec<&str> = [&*version, lang, name].into_iter().filter(|part| !part.is_empty()).collect();
            write!(f, " - {:?}", parts.join(":"))?;
        }
        if let Some(link) = self.link().filter(|link| !link.remote.name.is_empty()) {
            write!(f, " - {:?}", link.remote.name)?;
        }
        match self.login().and_then(Login::admitted_user) {
            Some(user) => write!(f, " - {:?}", user.label),
            None => Ok(()),
        }
    }
}
