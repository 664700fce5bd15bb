//! A blocking connection that has passed the handshake. No call waits on a silent server for longer than its timeout.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::url::Credentials;
use super::{ProtocolError, ServerOp, ServerUrl, parse_op, printable};

/// What tools need from a server's INFO.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    pub version: String,
    pub max_payload: Option<usize>,
    pub tls_required: bool,
    pub headers: bool,
    pub jetstream: bool,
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
    #[error("it requires TLS, which this client does not speak")]
    TlsRequired,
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
    /// Bytes read and not yet parsed: at most one operation and one read.
    input: Vec<u8>,
    timeout: Duration,
    info: ServerInfo,
}

impl Connection {
    /// Connects and logs in under the client name `name`.
    pub fn open(url: &ServerUrl, name: &str, timeout: Duration) -> Result<Self, ClientError> {
        let mut connection = Self::open_raw(url, timeout)?;
        connection.info = connection.next_op(|op| match op {
            ServerOp::Info(json) => serde_json::from_slice(json).map_err(|_| ClientError::NoInfo),
            ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
            _ => Err(ClientError::NoInfo),
        })?;
        if connection.info.tls_required {
            return Err(ClientError::TlsRequired);
        }
        match connection.round_trip(connect_line(&url.credentials, name, connection.info.headers).as_bytes()) {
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
        Ok(Self { stream, input: Vec::new(), timeout, info: ServerInfo::default() })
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
        let sent = self.stream.write_all(&[operations, b"PING\r\n"].concat());
        loop {
            let (is_ping, is_pong) = self.next_op(|op| match op {
                ServerOp::Err(text) => Err(ClientError::Server(printable(text))),
                op => Ok((op == ServerOp::Ping, op == ServerOp::Pong)),
            })?;
            if is_pong {
                return Ok(sent?);
            }
            if is_ping && sent.is_ok() {
                self.stream.write_all(b"PONG\r\n")?;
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
        self.stream.write_all(
            &[op.as_bytes(), subject, b" ", reply, lengths.as_bytes(), headers, payload, b"\r\n"].concat(),
        )?;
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
                self.stream.write_all(b"PONG\r\n")?;
            }
        }
    }

    /// The socket, and the bytes already read from it that belong to later operations.
    pub fn into_parts(self) -> (TcpStream, Vec<u8>) {
        (self.stream, self.input)
    }

    fn next_op<T>(&mut self, handle: impl FnOnce(ServerOp) -> Result<T, ClientError>) -> Result<T, ClientError> {
        let mut chunk = [0; 4096];
        loop {
            if let Some((op, len)) = parse_op(&self.input)? {
                let handled = handle(op);
                self.input.drain(..len);
                return handled;
            }
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(ClientError::Closed),
                Ok(len) => self.input.extend_from_slice(&chunk[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(ClientError::Timeout(self.timeout));
                }
                Err(error) => return Err(error.into()),
            }
        }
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

fn connect_line(credentials: &Credentials, name: &str, headers: bool) -> String {
    let mut options = json!({
        "verbose": false,
        "pedantic": false,
        "protocol": 1,
        "lang": "rust",
        "version": env!("CARGO_PKG_VERSION"),
        "name": name,
        "headers": headers,
        "no_responders": headers,
    });
    match credentials {
        Credentials::None => {}
        Credentials::Token(token) => options["auth_token"] = json!(token),
        Credentials::Password { user, password } => {
            options["user"] = json!(user);
            options["pass"] = json!(password);
        }
    }
    format!("CONNECT {options}\r\n")
}
