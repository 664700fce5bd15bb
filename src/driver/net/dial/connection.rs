//! A blocking socket to another server, with the layers that have been set up on it so far.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::Dialled;
use crate::cluster::DialPlan;
use crate::config::Limits;
use crate::transport::{ClientHandshake, Codec, Connector, InflateMode, UpgradeRequest, Workspace};

/// The longest HTTP response or first `INFO`.
const HEAD_BYTES_MAX: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;
/// The most that the frames which arrive with a WebSocket's response may inflate to.
const EARLY_BYTES_MAX: usize = 1 << 20;

const CLOSED: &str = "the connection was closed";
const TIMED_OUT: &str = "timed out";

pub struct Connection {
    socket: TcpStream,
    address: SocketAddr,
    codec: Box<Codec>,
    workspace: Workspace,
    /// Bytes that have passed the layers so far, and that no step has consumed.
    input: Vec<u8>,
    /// The first `INFO`, if it has been read. It alone may precede TLS.
    info: Vec<u8>,
}

impl Connection {
    pub fn new(socket: TcpStream, address: SocketAddr) -> Self {
        let (codec, workspace) = Default::default();
        Self { socket, address, codec, workspace, input: Vec::new(), info: Vec::new() }
    }

    /// Sends `request`, and reads until `judge` returns a verdict and the length of the answer, which is consumed.
    pub fn ask<T>(
        &mut self,
        request: &[u8],
        timeout: Duration,
        mut judge: impl FnMut(&[u8]) -> Result<Option<(T, usize)>, String>,
    ) -> Result<T, String> {
        let deadline = Instant::now() + timeout;
        self.codec.send_now(request);
        self.flush(deadline)?;
        loop {
            if let Some((verdict, len)) = judge(&self.input[..self.input.len().min(HEAD_BYTES_MAX)])? {
                self.input.drain(..len);
                return Ok(verdict);
            }
            if self.input.len() >= HEAD_BYTES_MAX {
                return Err("it is too long".into());
            }
            self.receive(deadline)?;
        }
    }

    /// Reads the first line, which the protocol gets later.
    pub fn read_info(&mut self, timeout: Duration) -> Result<&[u8], String> {
        let find_line = |bytes: &[u8]| Ok(memchr::memchr(b'\n', bytes).map(|end| (bytes[..=end].to_vec(), end + 1)));
        self.info = self.ask(&[], timeout, find_line)?;
        Ok(&self.info)
    }

    pub fn start_tls(&mut self, connector: &Connector, plan: &DialPlan) -> Result<(), String> {
        self.shake_hands(connector, plan).map_err(|cause| format!("TLS handshake error: {cause}"))
    }

    fn shake_hands(&mut self, connector: &Connector, plan: &DialPlan) -> Result<(), String> {
        if !self.input.is_empty() {
            return Err("the server has sent more in the clear".into());
        }
        let deadline = Instant::now() + connector.timeout;
        let mut handshake = ClientHandshake::new(connector, &plan.url.host, plan.tls_name.as_deref())?;
        loop {
            let mut output = Vec::new();
            let outcome = handshake.step(&mut self.input, &mut output);
            self.codec.send_now(&output);
            let flushed = self.flush(deadline);
            let is_over = outcome?;
            flushed?;
            if is_over {
                break;
            }
            self.receive(deadline)?;
        }
        let mut session = handshake.finish()?;
        session.facts.is_first = self.info.is_empty();
        self.codec.start_tls(session);
        let records = std::mem::take(&mut self.input);
        self.unwrap(&records)
    }

    pub fn start_websocket(&mut self, request: &UpgradeRequest, text: &str, timeout: Duration) -> Result<(), String> {
        let facts = self.ask(text.as_bytes(), timeout, |bytes| request.judge(bytes))?;
        self.codec.start_dialled_websocket(facts, std::mem::take(&mut self.input));
        while self.codec.backlog_len() > 0 {
            self.unwrap(&[])?;
            if self.input.len() > EARLY_BYTES_MAX {
                return Err("the server has sent too much".into());
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Dialled, String> {
        let Self { socket, address, codec, input, info, .. } = self;
        socket.set_read_timeout(None).map_err(describe)?;
        socket.set_write_timeout(None).map_err(describe)?;
        socket.set_nonblocking(true).map_err(describe)?;
        let codec = Some(codec).filter(|codec| !codec.is_needless());
        Ok(Dialled { socket, address, codec, input: [info, input].concat() })
    }

    fn flush(&mut self, deadline: Instant) -> Result<(), String> {
        while !self.codec.wire().is_empty() {
            self.socket.set_write_timeout(Some(time_left(deadline)?)).map_err(describe)?;
            match self.socket.write(self.codec.wire()) {
                Ok(len) => self.codec.consume(len, &mut self.workspace),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(describe(error)),
            }
        }
        Ok(())
    }

    /// Reads once at most.
    fn receive(&mut self, deadline: Instant) -> Result<(), String> {
        let mut buffer = [0; READ_BYTES];
        self.socket.set_read_timeout(Some(time_left(deadline)?)).map_err(describe)?;
        match self.socket.read(&mut buffer) {
            Ok(0) => Err(CLOSED.into()),
            Ok(len) => self.unwrap(&buffer[..len]),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
            Err(error) => Err(describe(error)),
        }
    }

    fn unwrap(&mut self, bytes: &[u8]) -> Result<(), String> {
        let known_len = self.input.len();
        match self.codec.unwrap(bytes, (&Limits::default(), InflateMode::Full), &mut self.input, &mut self.workspace) {
            // The codec reports an end again at its next call, so the bytes before the end can be used first.
            Err(end) if self.input.len() == known_len => Err(end.fault.unwrap_or_else(|| CLOSED.into())),
            _ => Ok(()),
        }
    }
}

fn time_left(deadline: Instant) -> Result<Duration, String> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()).ok_or_else(|| TIMED_OUT.into())
}

fn describe(error: io::Error) -> String {
    if error.kind() == ErrorKind::WouldBlock { TIMED_OUT.into() } else { error.to_string() }
}
