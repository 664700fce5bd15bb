//! Takes a connection from its greeting into its account, or turns it away.
//!
//! Until it is in, nothing that it sends is carried out but `CONNECT`, and it holds one control line at most. While a
//! slow check runs on another thread it is paused, and costs its shard nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::error;

use crate::auth::{Attempt, Check, Rejection, User, Verdict};
use crate::base::ids::{AccountId, ClientId, ConnId};
use crate::protocol::{CloseReason, Credentials, Greeting, ProtocolError};
use crate::shard::conn::connections::Connections;
use crate::shard::conn::{Connection, Handshake, Pause};
use crate::shard::{Cost, Job, Shard, ShardTask};
use crate::transport::ListenerKind;

/// How long credentials that came in time may wait for their check.
const CHECK_PATIENCE: Duration = Duration::from_secs(30);
/// The same once the client has closed its side, so that clients that have given up do not keep the others waiting.
const LEFT_PATIENCE: Duration = Duration::from_secs(1);

impl Connection {
    /// Its account, if it has logged in or need not.
    pub fn membership(&self) -> Option<AccountId> {
        (self.handshake != Handshake::Arrived && self.login_deadline.is_none()).then_some(self.account)
    }

    pub fn note_input_end(&mut self) {
        self.input.has_ended = true;
        self.attempt.iter().for_each(|attempt| attempt.has_left.store(true, Relaxed));
    }
}

impl Connections {
    /// Sends the first `INFO`, and starts the time that the client has to log in.
    pub fn greet(&mut self, id: ConnId) {
        self.await_login(id);
        self.write_info(id);
    }

    pub fn await_login(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        conn.handshake = Handshake::Greeted;
        conn.login_deadline = self.settings.logins.timeout(conn.listener_kind).map(|timeout| self.now + timeout);
        self.reschedule(id);
    }

    /// Tells a client what is true of the server, and of its account once it has had its first `PONG`.
    pub fn write_info(&mut self, id: ConnId) {
        self.write_composed(id, |connections, line| {
            let (conn, logins) = (&connections.table[id.index()], &connections.settings.logins);
            let nonce =
                (conn.handshake == Handshake::Greeted && logins.need_nonce()).then(|| logins.nonce(conn.client));
            let is_confirmed = conn.handshake == Handshake::Confirmed;
            let mut greeting = Greeting {
                auth_required: logins.need_credentials(conn.listener_kind),
                nonce: nonce.as_deref(),
                remote_account: is_confirmed.then(|| connections.accounts.name_of(conn.account)),
                acc_is_sys: is_confirmed && connections.accounts.system_account() == Some(conn.account),
                ldm: connections.is_lame_duck,
                ..Greeting::default()
            };
            let mut info = connections.settings.info.clone();
            info.max_payload = connections.payload_bytes_max(id);
            connections.describe_listener(conn, &mut info, &mut greeting);
            info.write_line(conn.client, conn.peer.ip(), &greeting, line);
        });
    }

    #[inline]
    pub fn payload_bytes_max(&self, id: ConnId) -> usize {
        let conn = &self.table[id.index()];
        if conn.listener_kind == ListenerKind::Internal {
            return crate::shard::INTERNAL_BYTES_MAX;
        }
        let limits = &self.accounts.get(conn.account).limits;
        limits.max_payload.map_or(self.limits.max_payload, |max| max.min(self.limits.max_payload))
    }

    #[inline]
    pub fn control_line_bytes_max(&self, id: ConnId) -> usize {
        let is_internal = self.table[id.index()].listener_kind == ListenerKind::Internal;
        if is_internal { crate::shard::INTERNAL_BYTES_MAX } else { self.limits.max_control_line }
    }

    /// Call before a connection's input is parsed. Returns whether it may be.
    #[inline]
    pub fn lets_in(&mut self, id: ConnId, input: &[u8]) -> bool {
        let conn = &self.table[id.index()];
        assert!(conn.handshake != Handshake::Arrived, "a connection is greeted before its input is parsed");
        conn.login_deadline.is_none() || self.lets_stranger_in(id, input)
    }

    /// A client that does not begin with `CONNECT` is judged as one without credentials.
    #[cold]
    fn lets_stranger_in(&mut self, id: ConnId, input: &[u8]) -> bool {
        let conn = &mut self.table[id.index()];
        if conn.input.decoder.idle_buffer().is_none() || matches!(input, [] | [b'C' | b'c', ..]) {
            return true;
        }
        match self.settings.logins.judge(&Attempt::default(), conn.listener_kind) {
            Verdict::Admit(user) => self.admit(id, user),
            Verdict::Reject(rejection) => self.reject(id, rejection),
            Verdict::Wait(_) => self.reject(id, Rejection::Credentials),
        }
        self.table[id.index()].takes_input()
    }

    /// What earlier `CONNECT`s gave, for a later one to change.
    pub fn take_credentials(&mut self, id: ConnId) -> Credentials {
        self.table[id.index()].attempt.take().map(|attempt| attempt.credentials).unwrap_or_default()
    }

    /// A connection that may become someone else must have no subscriptions. Unless it is admitted at once, it closes or pauses.
    pub fn log_in(&mut self, id: ConnId, mut credentials: Credentials) {
        let conn = &mut self.table[id.index()];
        conn.add_cookies(&mut credentials);
        conn.attempt = (credentials != Credentials::default()).then(|| Box::new(Attempt::new(credentials)));
        (conn.permit, conn.open_replies, conn.login_deadline) = (None, None, Some(self.now + CHECK_PATIENCE));
        (conn.logins, conn.hides_stored) = (conn.logins.wrapping_add(1), false);
        if !self.judge(id) {
            self.table[id.index()].input.pause = Some(Pause::Login);
            self.reschedule(id);
        }
    }

    /// Judges a connection that is logging in, or again after a reload. Returns false if a check must run first.
    pub fn judge(&mut self, id: ConnId) -> bool {
        let certificate_user = self.certificate_user(id);
        let conn = &mut self.table[id.index()];
        if certificate_user.is_some() || conn.attempt.is_some() {
            conn.attempt.get_or_insert_default().certificate_user = certificate_user;
        }
        let logins = &self.settings.logins;
        match logins.judge(conn.attempt.as_deref().unwrap_or(&Attempt::default()), conn.listener_kind) {
            Verdict::Admit(user) if conn.login_deadline.is_none() => self.readmit(id, user),
            Verdict::Admit(user) => {
                self.admit(id, user);
                self.acknowledge(id);
            }
            // A library gives up at an error, but reconnects after silence, perhaps with other credentials.
            Verdict::Reject(_) if conn.login_deadline.is_none() && logins.has_lost(conn.user.as_deref()) => {
                self.close(id, CloseReason::ClientClosed);
            }
            Verdict::Reject(rejection) => self.reject(id, rejection),
            Verdict::Wait(check) => {
                self.start_check(id, check);
                return false;
            }
        }
        true
    }

    /// The user that the connection's certificate names.
    fn certificate_user(&self, id: ConnId) -> Option<String> {
        let conn = &self.table[id.index()];
        self.settings.logins.certificate_user(conn.tls()?.client.as_ref()?, conn.listener_kind).map(str::to_owned)
    }

    fn start_check(&mut self, id: ConnId, check: Check) {
        let conn = &mut self.table[id.index()];
        let (has_left, wanted_until) =
            (Arc::clone(&conn.attempt.get_or_insert_default().has_left), self.now + LEFT_PATIENCE);
        let (login, nonce) = ((conn.client, conn.logins), self.settings.logins.nonce(conn.client));
        let cost = if matches!(check, Check::Password { .. }) { Cost::Large } else { Cost::Small };
        let run = move || -> ShardTask {
            let is_wanted = !has_left.load(Relaxed) || Instant::now() < wanted_until;
            let mut finding = is_wanted.then(|| check.run(&nonce));
            Box::new(move |shard, now| {
                shard.finish_check(now, id, login, finding.take());
                true
            })
        };
        // A connection that is already in stays until its check has run, so that check must not be dropped.
        self.jobs.push_back(Job { cost, deadline: conn.login_deadline, run: Box::new(run) });
    }

    fn admit(&mut self, id: ConnId, user: Option<Arc<User>>) {
        let conn = &mut self.table[id.index()];
        if conn.listener_kind == ListenerKind::Internal {
            conn.login_deadline = None;
            return;
        }
        let account = user.as_ref().map_or(AccountId::GLOBAL, |user| user.account);
        if !self.accounts.get(account).exists {
            return self.reject(id, Rejection::Credentials);
        }
        conn.login_deadline = None;
        (conn.account, conn.user, conn.permit) = (account, user, self.accounts.get(account).take_permit());
        if conn.permit.is_none() {
            return self.fail(id, ProtocolError::TooManyAccountConnections);
        }
        self.count_login(id);
    }

    fn reject(&mut self, id: ConnId, rejection: Rejection) {
        let conn = &mut self.table[id.index()];
        let close_reason = match rejection {
            Rejection::Credentials => CloseReason::AuthenticationFailure,
            Rejection::ProxyNotTrusted => CloseReason::ProxyNotTrusted,
            Rejection::ProxyRequired => CloseReason::ProxyRequired,
        };
        match conn.attempt.as_ref().map(|attempt| &attempt.credentials) {
            Some(given) if !given.nkey.is_empty() => {
                error!("{conn} - authentication error - Nkey {}", given.shown_nkey())
            }
            Some(given) if !given.user.is_empty() => error!("{conn} - authentication error - User {:?}", given.user),
            Some(given) if !given.token.is_empty() => error!("{conn} - authentication error - Token \"[REDACTED]\""),
            _ => error!("{conn} - authentication error"),
        }
        self.write(id, ProtocolError::Unauthorized.last_words());
        self.close(id, close_reason);
    }
}

impl Shard {
    /// `login` tells the attempt that was checked from a later one in the same slot. No finding means no check.
    fn finish_check(
        &mut self,
        now: Instant,
        id: ConnId,
        login: (ClientId, u32),
        finding: Option<impl FnOnce(&mut Attempt)>,
    ) {
        let connections = self.connections_at(now);
        let Some(conn) = connections.table.get_mut(id.index()) else { return };
        if (conn.client, conn.logins) != login || !conn.takes_input() {
            return;
        }
        let Some(finding) = finding else { return connections.fail(id, ProtocolError::LoginTimeout) };
        finding(conn.attempt.get_or_insert_default());
        if connections.judge(id)
            && let Some(pause @ Pause::Login) = &mut connections.table[id.index()].input.pause
        {
            *pause = Pause::Turn;
            self.paused.push(id);
        }
    }
}
