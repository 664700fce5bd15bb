//! Takes a client from its greeting into its account, or turns it away, and judges it again after a reload.
//!
//! Until a client is in, nothing that it sends is carried out but `CONNECT`, and it holds one control line at most. While
//! a slow check runs on another thread, the client is paused and costs its shard nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::error;

use super::login::{Login, account_of};
use crate::auth::{Attempt, Check, Rejection, User, Verdict};
use crate::base::ids::{ClientId, ConnId};
use crate::protocol::{CloseReason, Credentials, Greeting, ParseLimits, ProtocolError};
use crate::shard::conn::connections::Connections;
use crate::shard::conn::{Connection, Pause};
use crate::shard::{Cost, INTERNAL_BYTES_MAX, Job, Shard, ShardTask};
use crate::transport::ListenerKind;

/// How long credentials that came in time may wait for their check.
const CHECK_PATIENCE: Duration = Duration::from_secs(30);
/// The same once the client has closed its side, so that clients that have given up do not keep the others waiting.
const LEFT_PATIENCE: Duration = Duration::from_secs(1);

impl Connections {
    /// Sends the first `INFO`, and starts the time that the client has to log in.
    pub fn greet(&mut self, id: ConnId) {
        self.await_login(id);
        if self.table[id].peer.link().is_some() { self.greet_link(id) } else { self.write_info(id) }
    }

    pub fn await_login(&mut self, id: ConnId) {
        let Connection { socket, peer, .. } = &mut self.table[id];
        peer.session_mut().note_greeting();
        let (is_link, has_dialled) = peer.link().map_or((false, false), |link| (true, link.dial.is_some()));
        if let Some(login) = peer.login_mut().filter(|_| !has_dialled) {
            login.set_deadline(self.settings.logins.timeout(socket.listener_kind()).map(|timeout| self.now + timeout));
        }
        if is_link {
            self.await_handshake(id);
        }
        self.reschedule(id);
    }

    /// Tells a client what is true of the server, and of its account once it has had its first `PONG`.
    pub fn write_info(&mut self, id: ConnId) {
        let directory = self.directory();
        self.write_composed(id, |connections, line| {
            let Connection { socket, peer, .. } = &connections.table[id];
            let (logins, accounts, session) = (&connections.settings.logins, &connections.accounts, peer.session());
            let nonce = (session.awaits_connect() && logins.need_nonce()).then(|| logins.nonce(socket.client()));
            let mut greeting = Greeting {
                auth_required: peer.login().is_some() && logins.need_credentials(socket.listener_kind()),
                nonce: nonce.as_deref(),
                remote_account: session.is_confirmed().then(|| accounts.name_of(peer.account())),
                acc_is_sys: session.is_confirmed() && accounts.system_account() == Some(peer.account()),
                ldm: connections.is_lame_duck,
                cluster: &directory.cluster_name,
                cluster_dynamic: directory.is_name_dynamic,
                connect_urls: match socket.listener_kind() {
                    ListenerKind::WebSocket => &directory.websocket_urls,
                    _ => &directory.client_urls,
                },
                ..Greeting::default()
            };
            let mut info = connections.settings.info.clone();
            info.max_payload = connections.parse_limits(id).payload_bytes_max;
            connections.describe_listener(id, &mut info, &mut greeting);
            info.write_line(socket.client(), socket.address().ip(), &greeting, line);
        });
    }

    /// The limits on what this connection may send, under its present account.
    #[inline]
    pub(super) fn parse_limits(&self, id: ConnId) -> ParseLimits {
        let (peer, limits) = (&self.table[id].peer, &self.limits);
        let (control_line_bytes_max, payload_bytes_max) = if peer.is_client() {
            let of_account = self.accounts.get(peer.account()).limits.max_payload;
            (limits.max_control_line, of_account.map_or(limits.max_payload, |max| max.min(limits.max_payload)))
        } else {
            (INTERNAL_BYTES_MAX, INTERNAL_BYTES_MAX)
        };
        // A run is a small part of the room between a subscriber pausing its publishers and being cut off.
        ParseLimits { control_line_bytes_max, payload_bytes_max, run_bytes_max: limits.max_pending / 64 }
    }

    /// Call before a client's input is parsed. Returns whether it may be.
    #[inline]
    pub(super) fn lets_in(&mut self, id: ConnId, input: &[u8]) -> bool {
        let peer = &self.table[id].peer;
        assert!(peer.session().is_greeted(), "a connection is greeted before its input is parsed");
        peer.login_deadline().is_none() || self.lets_stranger_in(id, input)
    }

    /// A client that does not begin with `CONNECT` is judged as one without credentials.
    #[cold]
    fn lets_stranger_in(&mut self, id: ConnId, input: &[u8]) -> bool {
        let Connection { socket, peer, .. } = &mut self.table[id];
        if peer.session_mut().decoder().idle_buffer().is_none() || matches!(input, [] | [b'C' | b'c', ..]) {
            return true;
        }
        match self.settings.logins.judge(&Attempt::default(), socket.listener_kind()) {
            Verdict::Admit(user) => self.admit(id, user),
            Verdict::Reject(rejection) => self.reject(id, rejection),
            Verdict::Wait(_) => self.reject(id, Rejection::Credentials),
        }
        self.table[id].socket.takes_input()
    }

    /// Logs a client in. Unless it is admitted at once, it closes or pauses. A client that may become someone else must
    /// have no subscriptions.
    pub(super) fn log_in(&mut self, id: ConnId, mut credentials: Credentials) {
        let Connection { socket, peer, .. } = &mut self.table[id];
        let Some(login) = peer.login_mut() else { return };
        socket.transport.add_cookies(&mut credentials);
        login.begin(credentials, self.now + CHECK_PATIENCE);
        if !self.judge(id) {
            self.table[id].socket.input.set_pause(Pause::Login);
            self.reschedule(id);
        }
    }

    /// Judges a client that is logging in, or again after a reload. Returns false if a check must run first.
    pub fn judge(&mut self, id: ConnId) -> bool {
        let Connection { socket, peer, .. } = &mut self.table[id];
        let Some(login) = peer.login_mut() else { return true };
        let (logins, listener) = (&self.settings.logins, socket.listener_kind());
        let identity = socket.transport.tls().and_then(|tls| tls.client.as_ref());
        let certificate_user = identity.and_then(|identity| logins.certificate_user(identity, listener));
        let is_logged_in = login.deadline().is_none();
        match login.judge(logins, listener, certificate_user) {
            Verdict::Admit(user) if is_logged_in => self.readmit(id, user),
            Verdict::Admit(user) => {
                self.admit(id, user);
                self.acknowledge(id);
            }
            // A library gives up at an error, but reconnects after silence, perhaps with other credentials.
            Verdict::Reject(_) if is_logged_in && logins.has_lost(login.admitted_user()) => {
                self.close(id, CloseReason::ClientClosed);
            }
            Verdict::Reject(rejection) => self.reject(id, rejection),
            Verdict::Wait(check) => {
                let nonce = logins.nonce(socket.client());
                self.jobs.push_back(check_job((id, socket.client()), login, check, nonce, self.now));
                return false;
            }
        }
        true
    }

    fn admit(&mut self, id: ConnId, user: Option<Arc<User>>) {
        let is_link = self.table[id].peer.link().is_some();
        let Some(login) = self.table[id].peer.login_mut() else { return };
        let account = self.accounts.get(account_of(user.as_deref()));
        if !account.exists {
            self.reject(id, Rejection::Credentials);
        } else if is_link {
            login.admit_uncounted(user);
            self.finish_link_login(id);
        } else if login.admit(user, account) {
            self.count_login(id);
        } else {
            self.fail(id, ProtocolError::TooManyAccountConnections);
        }
    }

    /// Keeps a client that has been judged again, if it is still in the same account and within that account's limits.
    fn readmit(&mut self, id: ConnId, user: Option<Arc<User>>) {
        let Some(login) = self.table[id].peer.login_mut() else { return };
        if account_of(user.as_deref()) != login.account() {
            return self.close(id, CloseReason::ClientClosed);
        }
        let have_permissions_changed = login.replace_user(user);
        if have_permissions_changed && self.table[id].peer.link().is_some() {
            // A leaf node learns its permissions only in its handshake.
            self.close(id, CloseReason::ClientClosed);
        } else if self.enforce_account_limits(id) && have_permissions_changed {
            self.review_subscriptions(id);
        }
    }

    /// Closes a client whose account has gone or no longer has room for it. Returns whether the client stays.
    pub fn enforce_account_limits(&mut self, id: ConnId) -> bool {
        let peer = &mut self.table[id].peer;
        let account = self.accounts.get(peer.account());
        if !account.exists {
            self.close(id, CloseReason::ClientClosed);
        } else if peer.login_mut().is_some_and(|login| login.leave_if_excess(account)) {
            self.fail(id, ProtocolError::TooManyAccountConnections);
        } else if account.limits.max_subscriptions.is_some_and(|max| peer.session().sids.len() > max) {
            self.fail(id, ProtocolError::OverSubscribed);
        } else {
            return true;
        }
        false
    }

    fn reject(&mut self, id: ConnId, rejection: Rejection) {
        let conn = &self.table[id];
        let close_reason = match rejection {
            Rejection::Credentials => CloseReason::AuthenticationFailure,
            Rejection::ProxyNotTrusted => CloseReason::ProxyNotTrusted,
            Rejection::ProxyRequired => CloseReason::ProxyRequired,
        };
        match conn.peer.login().and_then(Login::credentials) {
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

/// The job that runs a slow check on a helper thread, and brings its finding back to the shard.
fn check_job((id, client): (ConnId, ClientId), login: &mut Login, check: Check, nonce: String, now: Instant) -> Job {
    let (has_left, serial) = (Arc::clone(&login.attempt_mut().has_left), login.serial());
    let cost = if matches!(check, Check::Password { .. }) { Cost::Large } else { Cost::Small };
    let run = move || -> ShardTask {
        let is_wanted = !has_left.load(Relaxed) || Instant::now() < now + LEFT_PATIENCE;
        let mut finding = is_wanted.then(|| check.run(&nonce));
        Box::new(move |shard, now| {
            shard.finish_check(now, (id, client), serial, finding.take());
            true
        })
    };
    // A client that is already in has no deadline. It stays until its check has run, so that check must not be dropped.
    Job { cost, deadline: login.deadline(), run: Box::new(run) }
}

impl Shard {
    /// `serial` tells the login that was checked from a later one. There is no finding if the check was not run.
    fn finish_check(
        &mut self,
        now: Instant,
        (id, client): (ConnId, ClientId),
        serial: u32,
        finding: Option<impl FnOnce(&mut Attempt)>,
    ) {
        let connections = self.connections_at(now);
        let conn = connections.table.find_mut(id, client).filter(|conn| conn.socket.takes_input());
        let Some(login) = conn.and_then(|conn| conn.peer.login_mut()).filter(|login| login.serial() == serial) else {
            return;
        };
        let Some(finding) = finding else { return connections.fail(id, ProtocolError::LoginTimeout) };
        finding(login.attempt_mut());
        if connections.judge(id) && connections.table[id].socket.input.pause() == Some(Pause::Login) {
            self.resume_after_job(id);
        }
    }
}
