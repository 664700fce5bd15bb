//! A blocking connection that has passed the handshake. No call waits on a silent server for longer than its timeout.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::{Credentials, ServerUrl, Session, Tls};
use crate::base::text::printable;
use crate::protocol::headers::HeaderBlock;
use crate::protocol::server_op::{Message, ProtocolError, ServerOp, parse_op};

/// Room for what TLS may have left over, and for a read.
const RECORDS_BYTES: usize = 96 << 10;

const READ_BYTES: usize = 64 << 10;

/// What tools need from a server's INFO.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    pub server_id: String,
    pub client_id: u64,
    /// Of nats-server. corelay gives the one that it is compatible with, since clients choose features by it.
    pub version: String,
    corelay_version: Option<String>,
    /// The version of Go that built nats-server.
    go: String,
    pub max_payload: Option<usize>,
    pub tls_required: bool,
    pub tls_available: bool,
    pub nonce: String,
    pub headers: bool,
    pub jetstream: bool,
}

impl ServerInfo {
    /// The program and its own version, as its `-v` prints them.
    pub fn product(&self) -> String {
        let product = match &self.corelay_version {
            Some(version) => format!("corelay: v{version}"),
            None if self.go.starts_with("go") => format!("nats-server: v{}", self.version),
            None => format!("a NATS server that calls its version {:?}", self.version),
        };
        printable(product.as_bytes())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("it did not answer within {0:?}")]
    Timeout(Duration),
    #[error("it closed the connection")]
    Closed,
    #[error("the connection failed: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error("it did not open with a valid INFO, so it is not a NATS server")]
    NoInfo,
    #[error("it does not offer TLS")]
    NoTls,
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("it refused the login: {0}")]
    Login(String),
    #[error("it reported an error: {0}")]
    Server(String),
    #[error("nothing is listening on the subject")]
    NoResponders,
    #[error("it answered with the status {0}")]
    Status(String),
    #[error("it refused: {description} ({code})")]
    Refused { code: u32, description: String },
    #[error("it gave an answer that cannot be read: {0}")]
    Answer(String),
}

pub struct Connection {
    stream: TcpStream,
    session: Option<Box<Session>>,
    /// Bytes read, which from `parsed` on are at most one operation and one read.
    input: Vec<u8>,
    parsed: usize,
    timeout: Duration,
    info: ServerInfo,
}

impl Connection {
    /// Connects and logs in under the client name `name`. If TLS was asked for, no credentials are sent without it.
    pub fn open(url: &ServerUrl, tls: &Tls, name: &str, timeout: Duration) -> Result<Self, ClientError> {
        let mut connection = Self::open_raw(url, timeout)?;
        if tls.is_first {
            connection.shake_hands(tls.begin(&url.host)?)?;
        }
        connection.info = connection.next_op(|op| match op {
            ServerOp::Info(json) => serde_json::from_slice(json).map_err(|_| ClientError::NoInfo),
            ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
            _ => Err(ClientError::NoInfo),
        })?;
        let ServerInfo { tls_required, tls_available, .. } = connection.info;
        if !tls.is_first && (tls_required || url.demands_tls || tls.is_asked_for()) {
            if !(tls_required || tls_available) {
                return Err(ClientError::NoTls);
            }
            connection.shake_hands(tls.begin(&url.host)?)?;
        }
        match connection.round_trip(connect_line(&url.credentials, name, &connection.info).as_bytes()) {
            Err(ClientError::Server(text)) if text.to_ascii_lowercase().starts_with("auth") => {
                Err(ClientError::Login(text))
            }
            outcome => outcome.map(|()| connection),
        }
    }

    /// Connects with no handshake, to a peer that does not speak NATS.
    pub fn open_raw(url: &ServerUrl, timeout: Duration) -> Result<Self, ClientError> {
        let stream = connect(url, timeout).map_err(ClientError::Connect)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream, session: None, input: Vec::new(), parsed: 0, timeout, info: ServerInfo::default() })
    }

    pub fn info(&self) -> &ServerInfo {
        &self.info
    }

    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }

    /// Sends `operations` and returns once the server has carried them out. Messages that arrive meanwhile are dropped.
    pub fn round_trip(&mut self, operations: &[u8]) -> Result<(), ClientError> {
        // A server that refuses us says why and then closes, and its reason is worth more than the broken pipe.
        let sent = self.send(&[operations, b"PING\r\n"].concat());
        loop {
            let (is_ping, is_pong) = self.next_op(|op| match op {
                ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
                op => Ok((op == ServerOp::Ping, op == ServerOp::Pong)),
            })?;
            if is_pong {
                return sent;
            }
            if is_ping && sent.is_ok() {
                self.send(b"PONG\r\n")?;
            }
        }
    }

    /// Publishes a message, and returns the payload of the first one on `reply`, which the caller has subscribed to.
    /// `headers` is a whole header block, or empty. Other messages that arrive meanwhile are dropped.
    pub fn request(
        &mut self,
        subject: &[u8],
        reply: &[u8],
        headers: &[u8],
        payload: &[u8],
    ) -> Result<Vec<u8>, ClientError> {
        let (op, lengths) = match headers.len() {
            0 => ("PUB ", format!(" {}\r\n", payload.len())),
            len => ("HPUB ", format!(" {len} {}\r\n", len + payload.len())),
        };
        self.send(&[op.as_bytes(), subject, b" ", reply, lengths.as_bytes(), headers, payload, b"\r\n"].concat())?;
        loop {
            let (is_ping, answer) = self.next_op(|op| match op {
                ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
                ServerOp::Message(message) if message.subject == reply => Ok((false, Some(message.answer()?.to_vec()))),
                op => Ok((op == ServerOp::Ping, None)),
            })?;
            if let Some(answer) = answer {
                return Ok(answer);
            }
            if is_ping {
                self.send(b"PONG\r\n")?;
            }
        }
    }

    /// Waits for a message, and hands over that and all others that have arrived whole.
    pub fn receive_messages(
        &mut self,
        mut take: impl FnMut(Message<'_>) -> Result<(), ClientError>,
    ) -> Result<(), ClientError> {
        let mut has_taken = false;
        while !has_taken || parse_op(&self.input[self.parsed..])?.is_some() {
            let is_ping = self.next_op(|op| match op {
                ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
                ServerOp::Message(message) => {
                    has_taken = true;
                    take(message).map(|()| false)
                }
                op => Ok(op == ServerOp::Ping),
            })?;
            if is_ping {
                self.send(b"PONG\r\n")?;
            }
        }
        Ok(())
    }

    /// The socket, its TLS, and the bytes already read from it that belong to later operations.
    pub fn into_parts(mut self) -> (TcpStream, Option<Box<Session>>, Vec<u8>) {
        self.input.drain(..self.parsed);
        (self.stream, self.session, self.input)
    }

    fn shake_hands(&mut self, session: Box<Session>) -> Result<(), ClientError> {
        // What came in the clear must not pass for part of the session.
        (self.input, self.parsed) = (Vec::new(), 0);
        self.session = Some(session);
        let mut shake = || {
            self.send(b"")?;
            while self.session.as_ref().is_some_and(|session| session.is_handshaking()) {
                self.receive()?;
            }
            Ok(())
        };
        shake().map_err(|error| match error {
            ClientError::Tls(_) => error,
            _ => ClientError::Tls(error.to_string()),
        })
    }

    /// Sends whole operations.
    pub fn send(&mut self, bytes: &[u8]) -> Result<(), ClientError> {
        let Some(session) = &mut self.session else { return Ok(self.stream.write_all(bytes)?) };
        let mut records = Vec::new();
        session.seal(bytes, &mut records)?;
        Ok(self.stream.write_all(&records)?)
    }

    /// Reads once.
    fn receive(&mut self) -> Result<(), ClientError> {
        self.input.drain(..std::mem::take(&mut self.parsed));
        let Some(session) = &mut self.session else {
            let mut chunk = [0; READ_BYTES];
            let len = read(&self.stream, &mut chunk, self.timeout)?;
            self.input.extend_from_slice(&chunk[..len]);
            return Ok(());
        };
        let (mut records, mut outgoing) = (vec![0; RECORDS_BYTES], Vec::new());
        let start = session.resume(&mut records);
        let end = start + read(&self.stream, &mut records[start..], self.timeout)?;
        session.open(&mut records[..end], &mut outgoing, |bytes| self.input.extend_from_slice(bytes))?;
        Ok(self.stream.write_all(&outgoing)?)
    }

    fn next_op<T>(&mut self, handle: impl FnOnce(ServerOp) -> Result<T, ClientError>) -> Result<T, ClientError> {
        loop {
            if let Some((op, len)) = parse_op(&self.input[self.parsed..])? {
                let handled = handle(op);
                self.parsed += len;
                return handled;
            }
            self.receive()?;
        }
    }
}

fn read(mut stream: &TcpStream, buffer: &mut [u8], timeout: Duration) -> Result<usize, ClientError> {
    match stream.read(buffer) {
        Ok(0) => Err(ClientError::Closed),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(ClientError::Timeout(timeout)),
        read => Ok(read?),
    }
}

fn connect(url: &ServerUrl, timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the host has no address");
    for address in (url.host.as_str(), url.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn connect_line(credentials: &Credentials, name: &str, info: &ServerInfo) -> String {
    let mut options = json!({
        "verbose": false,
        "pedantic": false,
        "protocol": 1,
        "lang": "rust",
        "version": env!("CARGO_PKG_VERSION"),
        "name": name,
        "headers": info.headers,
        "no_responders": info.headers,
    });
    credentials.present(&info.nonce, &mut options);
    format!("CONNECT {options}\r\n")
}

impl<'a> Message<'a> {
    /// The payload of a reply, unless the server sent a status in its place.
    pub fn answer(&self) -> Result<&'a [u8], ClientError> {
        match HeaderBlock(self.headers).status() {
            None => Ok(self.payload),
            Some(b"503") => Err(ClientError::NoResponders),
            Some(status) => Err(ClientError::Status(printable(status))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_named_by_its_own_version() {
        let product = |json| serde_json::from_str::<ServerInfo>(json).unwrap().product();
        assert_eq!(product(r#"{"version":"2.15.1","go":"go1.26","corelay_version":"0.1.0"}"#), "corelay: v0.1.0");
        assert_eq!(product(r#"{"version":"2.15.3","go":"go1.26"}"#), "nats-server: v2.15.3");
        assert_eq!(product(r#"{"version":"7\n"}"#), r#"a NATS server that calls its version "7\n""#);
    }
}
