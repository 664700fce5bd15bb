//! What is at the other end of a connection, and what is spoken with it.
//!
//! A [`Peer`] owns all the state that depends on the protocol: its decoder, its session and its login. The socket's side
//! of a connection asks it only what this file offers, and each method here matches on every kind of peer. So a new kind,
//! such as a route, a leaf node or a gateway, is a variant here and a handler beside `operations.rs`.

mod admission;
pub mod delivery;
mod encoder;
mod login;
pub mod operations;
mod permissions;
mod protocol_trace;
mod session;

use std::fmt;
use std::time::Instant;

pub use self::login::Login;
pub use self::session::Session;
use super::dispatch::Dispatcher;
use crate::auth::Permissions;
use crate::base::ids::{AccountId, ConnId};
use crate::protocol::{ClientMetadata, Scratch};
use crate::sublist::Resolver;

pub enum Peer {
    /// A NATS client.
    Client { session: Session, login: Login },
    /// The broker's own client in the system account. It speaks the client protocol, but it does not log in, no limit
    /// for clients applies to it, and monitoring leaves it out.
    Internal { session: Session, account: AccountId },
}

impl Peer {
    pub fn client() -> Self {
        Self::Client { session: Session::default(), login: Login::default() }
    }

    pub fn internal(system_account: AccountId) -> Self {
        Self::Internal { session: Session::default(), account: system_account }
    }

    /// Whether the limits for clients apply to the peer, and monitoring counts it as one.
    #[inline]
    pub fn is_client(&self) -> bool {
        match self {
            Self::Client { .. } => true,
            Self::Internal { .. } => false,
        }
    }

    pub fn answers_pings(&self) -> bool {
        match self {
            Self::Client { .. } => true,
            Self::Internal { .. } => false,
        }
    }

    #[inline(always)]
    pub fn session(&self) -> &Session {
        match self {
            Self::Client { session, .. } | Self::Internal { session, .. } => session,
        }
    }

    #[inline(always)]
    pub fn session_mut(&mut self) -> &mut Session {
        match self {
            Self::Client { session, .. } | Self::Internal { session, .. } => session,
        }
    }

    /// `None` for a peer that does not log in.
    #[inline]
    pub fn login(&self) -> Option<&Login> {
        match self {
            Self::Client { login, .. } => Some(login),
            Self::Internal { .. } => None,
        }
    }

    #[inline]
    pub fn login_mut(&mut self) -> Option<&mut Login> {
        match self {
            Self::Client { login, .. } => Some(login),
            Self::Internal { .. } => None,
        }
    }

    /// The account that the peer publishes and subscribes in. It is `$G` for a client that has yet to log in.
    #[inline]
    pub fn account(&self) -> AccountId {
        match self {
            Self::Client { login, .. } => login.account(),
            Self::Internal { account, .. } => *account,
        }
    }

    /// The peer's account, once it has logged in or if it need not.
    pub fn membership(&self) -> Option<AccountId> {
        (self.session().is_greeted() && self.login_deadline().is_none()).then_some(self.account())
    }

    /// `None` if the peer may do anything.
    #[inline]
    pub fn permissions(&self) -> Option<&Permissions> {
        self.login()?.permissions()
    }

    /// Set while the peer has yet to log in.
    #[inline]
    pub fn login_deadline(&self) -> Option<Instant> {
        self.login()?.deadline()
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
        };
        if may_parse { operations::feed(self, resolver, scratch, id, bytes) } else { bytes.len() }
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
        match self.login().and_then(Login::admitted_user) {
            Some(user) => write!(f, " - {:?}", user.label),
            None => Ok(()),
        }
    }
}
