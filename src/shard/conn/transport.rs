//! Puts TLS, WebSocket or a proxy's header between a socket and its peer's protocol. A plain connection has none.
//!
//! Input is unwrapped as it arrives, so pauses and held bytes work on the protocol's own bytes. Output is wrapped just
//! before it is sent, so limits and flow control do too.

use std::time::Instant;

use tracing::{debug, error};

use super::Connection;
use super::connections::Connections;
use super::input::Pause;
use super::socket::{Phase, SocketState};
use crate::base::ids::{ClientId, ConnId};
use crate::cluster::LinkKind;
use crate::config::S2Level;
use crate::protocol::{CloseReason, Credentials, Greeting, ProtocolError, ServerInfo};
use crate::shard::peer::Peer;
use crate::shard::{Cost, Job, Shard, ShardTask};
use crate::transport::{
    Codec, EndOfInput, Handshake, InflateMode, ListenerKind, Opening, OpeningContext, Progress, Security, Step,
    TlsFacts, WebFacts, Workspace,
};

/// What a turn wraps for all its connections together, and the least and the most for one.
const WRAPPED_BYTES_PER_TURN: usize = 8 << 20;
const WRAPPED_BYTES_MIN: usize = 16 << 10;
const WRAPPED_BYTES_MAX: usize = 1 << 20;

pub struct Transport {
    /// `None` where the socket carries the protocol's own bytes.
    codec: Option<Box<Codec>>,
    /// The handshakes that come before the protocol, until they are over. An opening always has a codec.
    opening: Option<Box<Opening>>,
    /// False beyond `max_connections`. The peer is told so as soon as it can be.
    is_admitted: bool,
}

impl Transport {
    pub(super) fn new(is_admitted: bool) -> Self {
        Self { codec: None, opening: None, is_admitted }
    }

    pub(super) fn adopt(&mut self, codec: Option<Box<Codec>>) {
        self.codec = codec;
    }

    pub fn set_compression_level(&mut self, level: S2Level) {
        self.codec.iter_mut().for_each(|codec| codec.set_compression_level(level));
    }

    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.codec.is_none()
    }

    pub(super) fn is_opening(&self) -> bool {
        self.opening.is_some()
    }

    pub(super) fn opening_deadline(&self) -> Option<Instant> {
        self.opening.as_ref().map(|opening| opening.deadline())
    }

    /// `None` unless a TLS handshake has finished.
    pub fn tls(&self) -> Option<&TlsFacts> {
        self.codec.as_ref()?.tls()
    }

    /// `None` unless the connection has been upgraded to WebSocket.
    pub fn websocket(&self) -> Option<&WebFacts> {
        self.codec.as_ref()?.websocket()
    }

    /// The bytes that have been wrapped and not yet sent; `None` for a plain connection.
    #[inline]
    pub fn wire(&self) -> Option<&[u8]> {
        self.codec.as_ref().map(|codec| codec.wire())
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.codec.as_ref().is_some_and(|codec| codec.has_unsent())
    }

    /// Forgets the wrapped bytes that a send has taken.
    pub(super) fn consume(&mut self, len: usize, workspace: &mut Workspace) {
        if let Some(codec) = &mut self.codec {
            codec.consume(len, workspace);
        }
    }

    /// Fills in from a WebSocket's cookies the credentials that `CONNECT` has left out.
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
    pub(super) fn welcome(&mut self, id: ConnId) {
        let socket = &mut self.table[id].socket;
        let listener_kind = socket.listener_kind();
        match Opening::begin(listener_kind, &self.settings.config, self.now) {
            // A browser can be told that there is no room only once its WebSocket is open.
            Some(opening) if socket.transport.is_admitted || listener_kind == ListenerKind::WebSocket => {
                socket.transport.opening = Some(Box::new(opening));
                socket.transport.codec = Some(Box::default());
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
        if !self.table[id].socket.transport.is_admitted {
            self.fail(id, ProtocolError::TooManyConnections);
        }
    }

    /// Compresses all output after that which is waiting.
    pub fn start_compression(&mut self, id: ConnId, level: S2Level) {
        let SocketState { transport, output, .. } = &mut self.table[id].socket;
        transport.codec.get_or_insert_default().start_compression(output.len(), level);
    }

    /// Makes a link of a WebSocket that has asked to be one.
    fn become_leaf_link(&mut self, id: ConnId) {
        self.uncount_client(id);
        let Connection { socket, peer, .. } = &mut self.table[id];
        socket.release_permit();
        socket.set_listener_kind(ListenerKind::LeafWebSocket);
        socket.transport.is_admitted = true;
        *peer = Peer::server(LinkKind::Leaf, None);
    }

    /// Adds what depends on the listener to an `INFO`.
    pub fn describe_listener(&self, id: ConnId, info: &mut ServerInfo, greeting: &mut Greeting<'_>) {
        let (socket, listeners) = (&self.table[id].socket, &self.settings.config.listeners);
        let websocket = listeners.websocket.as_ref().filter(|_| socket.listener_kind() == ListenerKind::WebSocket);
        if let Some(websocket) = websocket {
            info.host.clone_from(&websocket.host);
            info.port = self.shared.websocket_port.get().copied().unwrap_or(websocket.port);
        }
        if let Some(security) = Security::of(socket.listener_kind(), &self.settings.config) {
            greeting.tls_required = !security.is_optional || socket.transport.tls().is_some_and(|tls| tls.is_first);
            greeting.tls_available = security.is_optional || listeners.allow_non_tls || websocket.is_some();
            greeting.tls_verify = security.verifies();
        }
        greeting.hides_client_ip = socket.transport.opening.as_ref().is_some_and(|opening| opening.awaits_proxy());
    }

    /// Closes a connection whose certificate a reload has unpinned.
    pub fn check_pin(&mut self, id: ConnId) {
        let conn = &self.table[id];
        let (listener_kind, transport) = (conn.socket.listener_kind(), &conn.socket.transport);
        if !transport.is_opening() && !Security::allows(listener_kind, &self.settings.config, transport.tls()) {
            debug!("{conn} - Its certificate is not pinned");
            self.close(id, CloseReason::TlsHandshakeFailure);
        }
    }

    /// Appends the protocol's bytes in `input`, and in what the transport has withheld, to `plain`.
    pub(super) fn unwrap(&mut self, id: ConnId, input: &[u8], plain: &mut Vec<u8>) {
        let socket = &mut self.table[id].socket;
        let mut rest = None;
        if let Some(opening) = &mut socket.transport.opening {
            opening.hold(input);
            if socket.input.pause().is_some() {
                return socket.input.set_withheld_len(opening.held_len());
            }
            socket.input.set_withheld_len(0);
            rest = self.advance_opening(id);
        }
        let (conn, input) = (&mut self.table[id], rest.as_deref().unwrap_or(input));
        let socket = &mut conn.socket;
        if socket.transport.is_opening() || !socket.takes_input() {
            return;
        }
        let Some(codec) = &mut socket.transport.codec else { return plain.extend_from_slice(input) };
        let inflate_mode = match (socket.input.pause(), conn.peer.login_deadline()) {
            (Some(_), _) => InflateMode::Paused,
            (None, Some(_)) => InflateMode::BeforeLogin,
            (None, None) => InflateMode::Full,
        };
        let outcome = codec.unwrap(input, (&self.limits, inflate_mode), plain, &mut self.workspace);
        socket.input.set_withheld_len(codec.backlog_len());
        let owes_answer = codec.has_unsent() && !socket.sending.is_blocked() && socket.takes_output();
        if let Err(end_of_input) = outcome
            && socket.input.note_transport_end(end_of_input.close_reason)
        {
            log_fault(conn, &end_of_input);
        }
        if owes_answer {
            self.flush_soon(id);
        }
    }

    /// Takes an opening as far as it will go. If it is over, returns the input that followed it.
    #[cold]
    pub(super) fn advance_opening(&mut self, id: ConnId) -> Option<Vec<u8>> {
        let mut rest = None;
        loop {
            let conn = &mut self.table[id];
            let Transport { opening: Some(opening), codec: Some(codec), .. } = &mut conn.socket.transport else {
                break;
            };
            let cx =
                OpeningContext { config: &self.settings.config, transports: &self.settings.transports, now: self.now };
            match opening.step(codec, cx, &mut self.workspace) {
                Ok(Step::Wait) => break,
                Ok(Step::Greet) => self.greet_in_the_clear(id),
                Ok(Step::Proxied(address)) => conn.socket.set_proxied_address(address),
                Ok(Step::Compute(handshake)) => self.start_handshake_step(id, handshake),
                Ok(Step::Open { owes_info, rest: input }) => {
                    self.finish_opening(id, owes_info);
                    rest = Some(input);
                }
                Err(end_of_input) => {
                    log_fault(conn, &end_of_input);
                    self.close(id, end_of_input.close_reason);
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
        let Connection { socket, peer, .. } = &mut self.table[id];
        peer.await_transport();
        if let Some(codec) = &mut socket.transport.codec {
            socket.output.slices().for_each(|line| codec.send_now(line));
            socket.output.clear(&mut self.buffers);
        }
    }

    fn start_handshake_step(&mut self, id: ConnId, handshake: Handshake) {
        let socket = &mut self.table[id].socket;
        socket.input.set_pause(Pause::Handshake);
        let (client, deadline) = (socket.client(), socket.transport.opening_deadline());
        let security = Security::of(socket.listener_kind(), &self.settings.config);
        let may_ask_responder = handshake.has_begun() && security.is_some_and(|it| it.tls.ocsp_peer.is_some());
        let cost = if may_ask_responder { Cost::Waiting } else { Cost::Small };
        let run = move || -> ShardTask {
            let mut progress = Some(handshake.step());
            Box::new(move |shard, _| {
                if let Some(progress) = progress.take() {
                    shard.handle_progress(id, client, progress);
                }
                true
            })
        };
        self.jobs.push_back(Job { cost, deadline, run: Box::new(run) });
    }

    fn finish_opening(&mut self, id: ConnId, owes_info: bool) {
        let ping_interval = self.ping_interval(id);
        let conn = &mut self.table[id];
        if !Security::may_begin_protocol(
            conn.socket.listener_kind(),
            &self.settings.config,
            conn.socket.transport.tls(),
        ) {
            error!("{conn} - TLS handshake error: a reload has asked for a certificate that it did not show");
            return self.close(id, CloseReason::TlsHandshakeFailure);
        }
        conn.socket.transport.opening = None;
        conn.socket.transport.codec.take_if(|codec| codec.is_needless());
        conn.socket.keepalive.schedule_check(self.now + ping_interval);
        if let Some(tls) = conn.socket.transport.tls() {
            debug!("{conn} - TLS handshake complete: version {}, cipher suite {}", tls.version, tls.cipher_suite);
        }
        if conn.socket.transport.websocket().is_some_and(|facts| facts.is_leaf) {
            if self.settings.config.links.leafnodes.listener.is_none() {
                error!("{conn} - Not configured to accept leaf node connections");
                return self.close(id, CloseReason::WrongPort);
            }
            self.become_leaf_link(id);
        }
        if owes_info {
            self.greet(id);
        } else {
            self.await_login(id);
        }
        self.turn_away_if_unadmitted(id);
    }

    /// Makes a transport's next send ready, and returns whether there is one. `due_count` connections send in this turn.
    pub(super) fn wrap(&mut self, id: ConnId, due_count: usize) -> bool {
        let SocketState { transport, output, sending, .. } = &mut self.table[id].socket;
        let Some(codec) = &mut transport.codec else { return false };
        let len = if transport.opening.is_some() { 0 } else { output.len() };
        // What is wrapped counts against no limit, like what the kernel holds, so it stays a small part.
        let portion = (WRAPPED_BYTES_PER_TURN / due_count).min(self.limits.max_pending / 4);
        let len_max = portion.clamp(WRAPPED_BYTES_MIN, WRAPPED_BYTES_MAX);
        let taken = codec.wrap(output.slices(), (len, len_max), &mut self.workspace);
        if taken > 0 {
            output.consume(taken, &mut self.buffers);
            sending.note_wrapped(taken, codec.wire().len());
        }
        if codec.wire().is_empty() {
            self.finish_if_flushed(id);
            return false;
        }
        true
    }

    /// Call when a connection has entered a later phase.
    pub(super) fn wind_down_transport(&mut self, id: ConnId) {
        let socket = &mut self.table[id].socket;
        if !socket.takes_input() {
            socket.input.set_withheld_len(0);
            if socket.transport.opening.take().is_some() {
                socket.output.clear(&mut self.buffers);
            }
        }
        let (phase, reason) = (socket.phase(), socket.close_reason());
        let Some(codec) = &mut socket.transport.codec else { return };
        match phase {
            Phase::Flushing { .. } => {
                codec.close(reason.unwrap_or(CloseReason::ServerShutdown));
                self.flush_soon(id);
            }
            Phase::Unreachable | Phase::Closed => codec.abandon(&mut self.workspace),
            Phase::Open | Phase::Lingering(_) => {}
        }
    }
}

impl Shard {
    fn handle_progress(&mut self, id: ConnId, client: ClientId, progress: Progress) {
        let conn = self.dispatcher.connections.table.find_mut(id, client);
        if let Some(opening) = conn.and_then(|conn| conn.socket.transport.opening.as_mut()) {
            opening.handle_progress(progress);
            self.resume_after_job(id);
        }
    }
}

fn log_fault(conn: &Connection, end_of_input: &EndOfInput) {
    if let Some(fault) = &end_of_input.fault {
        error!("{conn} - {fault}");
    }
}
