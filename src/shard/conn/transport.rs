//! Puts a transport between a connection's socket and its protocol. A plain connection never comes here.
//!
//! Input is unwrapped as it arrives, so pauses and held bytes work on the protocol's own bytes. Output is wrapped just
//! before it is sent, so limits and flow control do too.

use tracing::{debug, error};

use super::connections::Connections;
use super::{Connection, Handshake, Pause, Phase};
use crate::base::ids::{ClientId, ConnId};
use crate::protocol::{CloseReason, Credentials, Greeting, ProtocolError, ServerInfo};
use crate::shard::{Cost, Job, NewConnection, Shard, ShardTask};
use crate::transport::{
    self, Ending, ListenerKind, Opening, Pace, Progress, Security, Step, Terms, TlsFacts, WebFacts,
};

/// What a turn wraps for all its connections together, and the least and the most for one.
const WRAPPED_BYTES_PER_TURN: usize = 8 << 20;
const WRAPPED_BYTES_MIN: usize = 16 << 10;
const WRAPPED_BYTES_MAX: usize = 1 << 20;

impl Connection {
    /// `None` unless it has finished a TLS handshake.
    pub fn tls(&self) -> Option<&TlsFacts> {
        self.link.as_ref()?.tls()
    }

    /// `None` unless it has been upgraded to WebSocket.
    pub fn websocket(&self) -> Option<&WebFacts> {
        self.link.as_ref()?.websocket()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.output.is_empty() || self.link.as_ref().is_some_and(|link| link.has_unsent())
    }

    pub fn unsent_len(&self) -> usize {
        self.output.len() + self.link.as_ref().map_or(0, |link| link.wire().len())
    }

    /// Cookies stand in for what `CONNECT` leaves out.
    pub fn add_cookies(&self, credentials: &mut Credentials) {
        let Some(WebFacts { cookies, .. }) = self.websocket() else { return };
        let Credentials { user, password, token, .. } = credentials;
        for (given, cookie) in [(user, &cookies.user), (password, &cookies.password), (token, &cookies.token)] {
            if let Some(cookie) = cookie.as_ref().filter(|_| given.is_empty()) {
                given.clone_from(cookie);
            }
        }
    }
}

impl Connections {
    /// Greets a new connection, or begins what must come before that.
    pub fn welcome(&mut self, id: ConnId, new_connection: NewConnection) {
        match Opening::begin(new_connection.listener_kind, &self.settings.config, self.now) {
            // A browser can be told that there is no room only once its WebSocket is open.
            Some(opening) if new_connection.is_admitted || new_connection.listener_kind == ListenerKind::WebSocket => {
                let conn = &mut self.table[id.index()];
                (conn.opening, conn.link) = (Some(Box::new(opening)), Some(Box::default()));
                self.advance_opening(id);
            }
            opening => {
                if opening.is_none_or(|opening| opening.greets_first()) {
                    self.greet(id);
                }
                self.turn_away_if_unadmitted(id);
            }
        }
    }

    fn turn_away_if_unadmitted(&mut self, id: ConnId) {
        if !self.table[id.index()].is_admitted {
            self.fail(id, ProtocolError::TooManyConnections);
        }
    }

    /// Adds what depends on the listener to an `INFO`.
    pub fn describe_listener(&self, conn: &Connection, info: &mut ServerInfo, greeting: &mut Greeting<'_>) {
        let listeners = &self.settings.config.listeners;
        let websocket = listeners.websocket.as_ref().filter(|_| conn.listener_kind == ListenerKind::WebSocket);
        if let Some(websocket) = websocket {
            info.host.clone_from(&websocket.host);
            info.port = self.shared.websocket_port.get().copied().unwrap_or(websocket.port);
        }
        if let Some(security) = Security::of(conn.listener_kind, &self.settings.config) {
            greeting.tls_required = !security.is_optional || conn.tls().is_some_and(|tls| tls.is_first);
            greeting.tls_available = security.is_optional || listeners.allow_non_tls || websocket.is_some();
            greeting.tls_verify = security.verifies();
        }
        greeting.hides_client_ip = conn.opening.as_ref().is_some_and(|opening| opening.awaits_proxy());
    }

    /// Closes a connection whose certificate a reload has unpinned.
    pub fn check_pin(&mut self, id: ConnId) {
        let conn = &self.table[id.index()];
        if conn.opening.is_none() && !Security::allows(conn.listener_kind, &self.settings.config, conn.tls()) {
            debug!("{conn} - Its certificate is not pinned");
            self.close(id, CloseReason::TlsHandshakeFailure);
        }
    }

    /// Appends the protocol's bytes in `input`, and in what the link has withheld, to `plain`.
    pub fn unwrap(&mut self, id: ConnId, input: &[u8], plain: &mut Vec<u8>) {
        let conn = &mut self.table[id.index()];
        let mut rest = None;
        if let Some(opening) = &mut conn.opening {
            opening.hold(input);
            if conn.input.pause.is_some() {
                return conn.input.withheld_len = opening.held_len();
            }
            conn.input.withheld_len = 0;
            rest = self.advance_opening(id);
        }
        let (conn, input) = (&mut self.table[id.index()], rest.as_deref().unwrap_or(input));
        if conn.opening.is_some() || !conn.takes_input() {
            return;
        }
        let Some(link) = &mut conn.link else { return plain.extend_from_slice(input) };
        let pace = match (conn.input.pause, conn.login_deadline) {
            (Some(_), _) => Pace::Paused,
            (None, Some(_)) => Pace::BeforeLogin,
            (None, None) => Pace::Full,
        };
        let outcome = link.unwrap(input, (&self.limits, pace), plain, &mut self.workspace);
        conn.input.withheld_len = link.backlog_len();
        let owes_answer = link.has_unsent() && conn.blocked.is_none() && conn.takes_output();
        if let Err(ending) = outcome
            && conn.input.close_reason.replace(ending.close_reason) != Some(ending.close_reason)
        {
            log_fault(conn, &ending);
        }
        if owes_answer {
            self.flush_soon(id);
        }
    }

    /// Takes an opening as far as it will go. If it is over, returns the input that followed it.
    #[cold]
    pub fn advance_opening(&mut self, id: ConnId) -> Option<Vec<u8>> {
        let mut rest = None;
        loop {
            let conn = &mut self.table[id.index()];
            let (Some(opening), Some(link)) = (&mut conn.opening, &mut conn.link) else { break };
            let terms = Terms { config: &self.settings.config, transports: &self.settings.transports, now: self.now };
            match opening.step(link, terms, &mut self.workspace) {
                Ok(Step::Wait) => break,
                Ok(Step::Greet) => self.greet_in_the_clear(id),
                Ok(Step::Proxied(client)) => conn.peer = client,
                Ok(Step::Compute(handshake)) => self.start_handshake_step(id, handshake),
                Ok(Step::Open { owes_info, rest: input }) => {
                    self.finish_opening(id, owes_info);
                    rest = Some(input);
                }
                Err(ending) => {
                    log_fault(conn, &ending);
                    self.close(id, ending.close_reason);
                }
            }
        }
        self.flush_soon(id);
        self.reschedule(id);
        rest
    }

    /// Nothing else of the protocol is sent, and the time to log in does not run, until the opening is over.
    fn greet_in_the_clear(&mut self, id: ConnId) {
        self.greet(id);
        let conn = &mut self.table[id.index()];
        (conn.handshake, conn.login_deadline) = (Handshake::Arrived, None);
        if let Some(link) = &mut conn.link {
            conn.output.slices().for_each(|line| link.send_now(line));
            conn.output.clear(&mut self.buffers);
        }
    }

    fn start_handshake_step(&mut self, id: ConnId, handshake: transport::Handshake) {
        let conn = &mut self.table[id.index()];
        conn.input.pause = Some(Pause::Handshake);
        let (client, deadline) = (conn.client, conn.opening.as_ref().map(|opening| opening.deadline()));
        let security = Security::of(conn.listener_kind, &self.settings.config);
        let may_ask_responder = handshake.has_begun() && security.is_some_and(|it| it.tls.ocsp_peer.is_some());
        let cost = if may_ask_responder { Cost::Waiting } else { Cost::Small };
        let run = move || -> ShardTask {
            let mut progress = Some(handshake.step());
            Box::new(move |shard, _| {
                progress.take().into_iter().for_each(|progress| shard.handle_progress(id, client, progress));
                true
            })
        };
        self.jobs.push_back(Job { cost, deadline, run: Box::new(run) });
    }

    fn finish_opening(&mut self, id: ConnId, owes_info: bool) {
        let ping_interval = self.ping_interval(id);
        let conn = &mut self.table[id.index()];
        if !Security::lets_begin(conn.listener_kind, &self.settings.config, conn.tls()) {
            error!("{conn} - TLS handshake error: a reload has asked for a certificate that it did not show");
            return self.close(id, CloseReason::TlsHandshakeFailure);
        }
        conn.opening = None;
        conn.link.take_if(|link| link.is_needless());
        conn.keepalive.check_at = self.now + ping_interval;
        if let Some(tls) = conn.tls() {
            debug!("{conn} - TLS handshake complete: version {}, cipher suite {}", tls.version, tls.cipher_suite);
        }
        if owes_info {
            self.greet(id);
        } else {
            self.await_login(id);
        }
        self.turn_away_if_unadmitted(id);
    }

    /// Makes a link's next send ready, and returns whether there is one. `due_count` connections send in this turn.
    pub fn wrap(&mut self, id: ConnId, due_count: usize) -> bool {
        let conn = &mut self.table[id.index()];
        let Some(link) = &mut conn.link else { return false };
        let len = if conn.opening.is_some() { 0 } else { conn.output.len() };
        // What is wrapped counts against no limit, like what the kernel holds, so it stays a small part.
        let share = (WRAPPED_BYTES_PER_TURN / due_count).min(self.limits.max_pending / 4);
        let len_max = share.clamp(WRAPPED_BYTES_MIN, WRAPPED_BYTES_MAX);
        let taken = link.wrap(conn.output.slices(), (len, len_max), &mut self.workspace);
        if taken > 0 {
            conn.output.consume(taken, &mut self.buffers);
            if let Some(blocked) = &mut conn.blocked {
                blocked.period.note_wrapped(taken, link.wire().len());
            }
        }
        if link.wire().is_empty() {
            self.finish_if_flushed(id);
            return false;
        }
        true
    }

    /// Call when a connection that has a link has entered a later phase.
    pub fn wind_down_link(&mut self, id: ConnId) {
        let conn = &mut self.table[id.index()];
        if !conn.takes_input() {
            conn.input.withheld_len = 0;
            if conn.opening.take().is_some() {
                conn.output.clear(&mut self.buffers);
            }
        }
        let Some(link) = &mut conn.link else { return };
        match conn.phase {
            Phase::Flushing { .. } => {
                link.close(conn.close_reason.unwrap_or(CloseReason::ServerShutdown));
                self.flush_soon(id);
            }
            Phase::Unreachable | Phase::Closed => link.abandon(&mut self.workspace),
            Phase::Open | Phase::Lingering(_) => {}
        }
    }
}

impl Shard {
    /// `client` tells the connection that asked from a later one in the same slot.
    fn handle_progress(&mut self, id: ConnId, client: ClientId, progress: Progress) {
        let conn = self.dispatcher.connections.table.get_mut(id.index()).filter(|conn| conn.client == client);
        if let Some(Connection { opening: Some(opening), input, .. }) = conn {
            opening.handle_progress(progress);
            input.pause = Some(Pause::Turn);
            self.paused.push(id);
        }
    }
}

fn log_fault(conn: &Connection, ending: &Ending) {
    if let Some(fault) = &ending.fault {
        error!("{conn} - {fault}");
    }
}
