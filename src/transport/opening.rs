//! The opening of a connection: a PROXY header, a TLS handshake and a WebSocket request, in that order, before the NATS
//! protocol begins.
//!
//! If TLS is required, no unencrypted byte reaches the protocol. Each stage has a deadline, and buffers about 64 KiB at
//! most beyond the read that it is given.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::codec::{Codec, EndOfInput, InflateMode, Workspace};
use super::proxy::{self, Verdict};
use super::tls::{self, Handshake, Outcome, Progress};
use super::websocket::{WebSocket, upgrade};
use super::{ListenerKind, Security, Transports};
use crate::config::{Config, HandshakeFirst};
use crate::protocol::CloseReason;

const PROXY_TIMEOUT: Duration = Duration::from_secs(5);
/// The default `handshake_timeout`. nats-server has none, and waits for ever.
const WEBSOCKET_TIMEOUT: Duration = Duration::from_secs(10);
const THROTTLED: &[u8] = b"-ERR 'Connection throttling is active. Please try again later.'\r\n";
const NOT_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n";

pub struct Opening {
    listener_kind: ListenerKind,
    stage: Stage,
    /// Received bytes that no stage has consumed yet.
    input: Vec<u8>,
    deadline: Instant,
    info: Info,
}

enum Stage {
    Proxy,
    /// It is not yet known whether TLS follows.
    Choice,
    Handshake(Handshake),
    /// Another thread is taking a step of the handshake.
    Computing,
    Computed(Progress),
    /// Holds the decrypted bytes of the WebSocket request so far.
    Request(Vec<u8>),
    Done,
}

/// When `INFO` is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Info {
    Now,
    /// At this time, unless the client has begun a handshake by then.
    At(Instant),
    WhenOpen,
    Sent,
}

/// What the shard must do next for an opening.
pub enum Step {
    Wait,
    /// Send `INFO` in the clear.
    Greet,
    /// Use this as the client's address. It comes from the PROXY header.
    Proxied(SocketAddr),
    /// Run a step of this handshake on another thread, and pass the result to [`Opening::handle_progress`].
    Compute(Handshake),
    /// The protocol begins. `rest` is for the codec to unwrap.
    Open {
        owes_info: bool,
        rest: Vec<u8>,
    },
}

/// The settings in force, and the time.
#[derive(Clone, Copy)]
pub struct OpeningContext<'a> {
    pub config: &'a Config,
    pub transports: &'a Transports,
    pub now: Instant,
}

impl Opening {
    /// Returns `None` if the connection needs no opening, so that the protocol begins at once.
    pub fn begin(listener_kind: ListenerKind, config: &Config, now: Instant) -> Option<Self> {
        let security = Security::of(listener_kind, config);
        let info = match security.map_or(HandshakeFirst::No, |security| security.first) {
            _ if listener_kind == ListenerKind::WebSocket => Info::WhenOpen,
            HandshakeFirst::No => Info::Now,
            HandshakeFirst::Always => Info::WhenOpen,
            HandshakeFirst::Within(delay) => Info::At(now + delay),
        };
        let (stage, timeout) = match listener_kind {
            // A leaf node's WebSocket has had its opening as any other.
            ListenerKind::Internal | ListenerKind::LeafWebSocket => return None,
            ListenerKind::WebSocket => {
                let timeout = config.listeners.websocket.as_ref().and_then(|websocket| websocket.handshake_timeout);
                (Stage::Choice, timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(WEBSOCKET_TIMEOUT))
            }
            _ if listener_kind.is_client_port() && config.listeners.proxy_protocol => (Stage::Proxy, PROXY_TIMEOUT),
            _ => (Stage::Choice, security?.tls.timeout),
        };
        let began = if let Info::At(at) = info { at } else { now };
        Some(Self { listener_kind, stage, input: Vec::new(), deadline: began + timeout, info })
    }

    /// Whether `INFO` is the first thing on the connection.
    pub fn greets_first(&self) -> bool {
        self.info == Info::Now
    }

    pub fn awaits_proxy(&self) -> bool {
        matches!(self.stage, Stage::Proxy)
    }

    /// When to call `step` again if no input arrives.
    pub fn deadline(&self) -> Instant {
        if let Info::At(at) = self.info { at.min(self.deadline) } else { self.deadline }
    }

    pub fn hold(&mut self, input: &[u8]) {
        self.input.extend_from_slice(input);
    }

    pub fn held_len(&self) -> usize {
        self.input.len()
    }

    pub fn handle_progress(&mut self, progress: Progress) {
        self.stage = Stage::Computed(progress);
    }

    /// Advances the opening. Call it until it returns `Wait`, `Open` or an error.
    pub fn step(
        &mut self,
        codec: &mut Codec,
        cx: OpeningContext<'_>,
        workspace: &mut Workspace,
    ) -> Result<Step, EndOfInput> {
        if self.info == Info::Now || matches!(self.info, Info::At(at) if at <= cx.now && !self.has_chosen()) {
            self.info = Info::Sent;
            return Ok(Step::Greet);
        }
        loop {
            let step = match std::mem::replace(&mut self.stage, Stage::Done) {
                Stage::Proxy => self.read_proxy_header(cx)?,
                Stage::Choice => self.choose(codec, cx)?,
                Stage::Handshake(handshake) => Some(self.gather_record(handshake, codec)?),
                Stage::Computing => self.wait_in(Stage::Computing),
                Stage::Computed(progress) => self.take_progress(progress, codec, cx).map(|()| None)?,
                Stage::Request(request) => self.read_request(request, codec, cx, workspace)?,
                Stage::Done => {
                    Some(Step::Open { owes_info: self.info != Info::Sent, rest: std::mem::take(&mut self.input) })
                }
            };
            match step {
                Some(Step::Wait) if cx.now >= self.deadline => return Err(self.timeout()),
                Some(step) => return Ok(step),
                None => {}
            }
        }
    }

    fn has_chosen(&self) -> bool {
        matches!(self.stage, Stage::Choice) && !self.input.is_empty()
    }

    fn wait_in(&mut self, stage: Stage) -> Option<Step> {
        self.stage = stage;
        Some(Step::Wait)
    }

    /// Health checks connect and send nothing, so only an unfinished PROXY header is logged as a fault.
    fn timeout(&self) -> EndOfInput {
        match self.stage {
            Stage::Proxy if !self.input.is_empty() => proxy_fault("it did not end in time"),
            Stage::Proxy | Stage::Request(_) => {
                EndOfInput { close_reason: CloseReason::ProtocolViolation, fault: None }
            }
            _ => EndOfInput { close_reason: CloseReason::TlsHandshakeFailure, fault: None },
        }
    }

    fn read_proxy_header(&mut self, cx: OpeningContext<'_>) -> Result<Option<Step>, EndOfInput> {
        let (len, client) = match proxy::parse(&self.input).map_err(proxy_fault)? {
            Verdict::Incomplete => return Ok(self.wait_in(Stage::Proxy)),
            Verdict::Absent => (0, None),
            Verdict::Header { len, client } => (len, client),
        };
        self.input = self.input.split_off(len);
        self.stage = Stage::Choice;
        if let Some(security) = Security::of(self.listener_kind, cx.config) {
            self.deadline = if let Info::At(at) = self.info { at } else { cx.now } + security.tls.timeout;
        }
        Ok(client.map(Step::Proxied))
    }

    fn choose(&mut self, codec: &mut Codec, cx: OpeningContext<'_>) -> Result<Option<Step>, EndOfInput> {
        let endpoint = cx.transports.endpoint(self.listener_kind);
        let Some((security, endpoint)) = Security::of(self.listener_kind, cx.config).zip(endpoint) else {
            self.stage = self.after_tls();
            return Ok(None);
        };
        if let Info::At(_) = self.info {
            if self.input.is_empty() {
                return Ok(self.wait_in(Stage::Choice));
            }
            self.info = Info::WhenOpen;
        }
        if security.is_optional && self.info == Info::Sent {
            match self.input.first() {
                Some(&tls::HANDSHAKE) => self.deadline = cx.now + security.tls.timeout,
                None if cx.now < self.deadline => return Ok(self.wait_in(Stage::Choice)),
                _ => return Ok(None),
            }
        }
        let limit = security.tls.connection_rate_limit.filter(|_| self.listener_kind.is_client_port());
        if limit.is_some_and(|limit| !endpoint.admits(limit, cx.now)) {
            codec.send_now(THROTTLED);
            return Err(EndOfInput { close_reason: CloseReason::TooManyConnections, fault: None });
        }
        self.stage = Stage::Handshake(Handshake::new(endpoint.config.clone()));
        Ok(None)
    }

    fn after_tls(&self) -> Stage {
        if self.listener_kind == ListenerKind::WebSocket { Stage::Request(Vec::new()) } else { Stage::Done }
    }

    fn gather_record(&mut self, mut handshake: Handshake, codec: &mut Codec) -> Result<Step, EndOfInput> {
        handshake.input.append(&mut std::mem::take(&mut self.input));
        match handshake.next_record_len() {
            Ok(Some(_)) => {
                self.stage = Stage::Computing;
                Ok(Step::Compute(handshake))
            }
            Ok(None) => {
                self.stage = Stage::Handshake(handshake);
                Ok(Step::Wait)
            }
            Err(cause) => {
                if self.listener_kind == ListenerKind::WebSocket && handshake.input.starts_with(b"GET ") {
                    codec.send_now(NOT_HTTPS);
                }
                Err(handshake_fault(cause))
            }
        }
    }

    fn take_progress(
        &mut self,
        progress: Progress,
        codec: &mut Codec,
        cx: OpeningContext<'_>,
    ) -> Result<(), EndOfInput> {
        codec.send_now(&progress.output);
        match progress.outcome.map_err(|cause| handshake_fault(&cause))? {
            Outcome::Unfinished(handshake) => self.stage = Stage::Handshake(handshake),
            Outcome::Finished { records, mut facts, rest } => {
                facts.is_first = self.info != Info::Sent && self.listener_kind != ListenerKind::WebSocket;
                codec.tls = Some((records, facts));
                if !Security::allows(self.listener_kind, cx.config, codec.tls()) {
                    return Err(handshake_fault("certificate not pinned"));
                }
                self.input.splice(..0, rest);
                self.stage = self.after_tls();
            }
        }
        Ok(())
    }

    fn read_request(
        &mut self,
        mut request: Vec<u8>,
        codec: &mut Codec,
        cx: OpeningContext<'_>,
        workspace: &mut Workspace,
    ) -> Result<Option<Step>, EndOfInput> {
        let gone = EndOfInput { close_reason: CloseReason::ServerShutdown, fault: None };
        let settings = cx.config.listeners.websocket.as_ref().ok_or(gone)?;
        let judged_len = request.len();
        let input = std::mem::take(&mut self.input);
        // The codec reports the end of input again at its next call, so an end that follows a whole request is not
        // lost.
        let opened = codec.unwrap(&input, (&cx.config.limits, InflateMode::BeforeLogin), &mut request, workspace);
        match upgrade::judge(&request, judged_len, settings) {
            Ok(None) => opened.map(|()| self.wait_in(Stage::Request(request))),
            Ok(Some(upgrade)) => {
                codec.send_now(upgrade.response.as_bytes());
                codec.websocket = Some(Box::new(WebSocket::new(upgrade.facts, request.split_off(upgrade.request_len))));
                Ok(None)
            }
            Err(rejection) => {
                codec.send_now(rejection.response().as_bytes());
                let fault = format!("websocket handshake error: {}", rejection.reason);
                Err(EndOfInput::fault(CloseReason::ProtocolViolation, fault))
            }
        }
    }
}

fn proxy_fault(cause: &str) -> EndOfInput {
    EndOfInput::fault(CloseReason::ProtocolViolation, format!("Error reading PROXY protocol header: {cause}"))
}

fn handshake_fault(cause: &str) -> EndOfInput {
    EndOfInput::fault(CloseReason::TlsHandshakeFailure, format!("TLS handshake error: {cause}"))
}
