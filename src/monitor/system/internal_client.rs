//! The broker's own connection to the system account. If a shard cuts it off, it is made again.
//!
//! A shard never waits for it, and its reader never writes, so the two cannot deadlock. Shards send it no `PING`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use serde::Deserialize;
use tracing::warn;

use crate::driver::Remote;
use crate::protocol::ContentEncoding;
use crate::protocol::headers::HeaderBlock;
use crate::protocol::server_op::{Message, ServerOp, parse_op};

/// Far more than any options need. A longer request is cut there, and so refused as bad JSON.
const BODY_BYTES_MAX: usize = 64 << 10;
const READ_BYTES: usize = 4 << 10;
/// How long a shutdown waits for a shard to read the last events.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_millis(100);

pub struct Request {
    pub subject: String,
    pub reply: Option<Vec<u8>>,
    pub encoding: ContentEncoding,
    /// Who asked, if the request came through an import.
    pub origin: Option<Origin>,
    pub body: Vec<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub user: String,
    pub acc: String,
    /// The account that passed the request on, if it went through more than one import.
    pub svc: String,
}

impl From<Message<'_>> for Request {
    fn from(message: Message<'_>) -> Self {
        let header = |name: &str| {
            let mut fields = HeaderBlock(message.headers).lenient_fields();
            fields.find(|&(other, _)| other == name.as_bytes()).map(|(_, value)| value)
        };
        let encodings = header("Accept-Encoding").filter(|names| !names.is_empty());
        Self {
            subject: String::from_utf8_lossy(message.subject).into(),
            reply: message.reply.map(Vec::from),
            encoding: ContentEncoding::negotiate(encodings.map(|names| &names[..names.len().min(256)])),
            origin: header("Nats-Request-Info").map(|json| serde_json::from_slice(json).unwrap_or_default()),
            body: message.payload[..message.payload.len().min(BODY_BYTES_MAX)].into(),
        }
    }
}

pub struct InternalClient {
    remote: Remote,
    filters: Vec<String>,
    writer: Mutex<UnixStream>,
    is_closing: AtomicBool,
    /// Whether the shard has answered the `PING` that follows the last message.
    is_flushed: (Mutex<bool>, Condvar),
}

impl InternalClient {
    /// It is subscribed when this returns. The socket is for [`InternalClient::read`].
    pub fn open(remote: Remote, filters: Vec<String>) -> io::Result<(Self, UnixStream)> {
        let (reader, writer) = connect(&remote, &filters)?;
        Ok((
            Self { remote, filters, writer: writer.into(), is_closing: false.into(), is_flushed: Default::default() },
            reader,
        ))
    }

    /// Whether it still takes requests.
    pub fn is_open(&self) -> bool {
        !self.is_closing.load(SeqCst)
    }

    /// `headers` is a whole header block, or empty. A message that meets a broken connection is lost.
    pub fn publish(&self, subject: &[u8], headers: &str, payload: &[u8]) {
        // An account's name may have a space, and a subject may not.
        if subject.iter().any(u8::is_ascii_whitespace) {
            return;
        }
        let (name, rest) = match headers.len() {
            0 => ("PUB ", format!(" {}\r\n", payload.len())),
            len => ("HPUB ", format!(" {len} {}\r\n{headers}", len + payload.len())),
        };
        self.write(&[name.as_bytes(), subject, rest.as_bytes(), payload, b"\r\n"].concat());
    }

    fn write(&self, bytes: &[u8]) {
        let mut writer = self.writer.lock().expect("a panic aborts");
        if writer.write_all(bytes).is_err() {
            // Half a message must not be followed by another.
            _ = writer.shutdown(Shutdown::Both);
        }
    }

    /// Hands over each request, until [`InternalClient::close`].
    pub fn read(&self, mut socket: UnixStream, take: impl Fn(Request)) {
        loop {
            _ = self.read_to_end(&mut socket, &take);
            _ = socket.shutdown(Shutdown::Both);
            if self.is_open() {
                std::thread::sleep(RECONNECT_AFTER);
            }
            // Under the lock, so that `close` shuts the newest socket.
            let mut writer = self.writer.lock().expect("a panic aborts");
            if !self.is_open() {
                return self.note_flushed();
            }
            if let Ok(ends) = connect(&self.remote, &self.filters) {
                warn!("The system account's connection was cut off, and some requests or events may be lost");
                (socket, *writer) = ends;
            }
        }
    }

    fn read_to_end(&self, socket: &mut UnixStream, take: &impl Fn(Request)) -> io::Result<()> {
        let (mut input, mut buffer) = (Vec::new(), [0; READ_BYTES]);
        loop {
            match socket.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => input.extend_from_slice(&buffer[..outcome?]),
            }
            let mut taken = 0;
            while let Some((op, len)) = parse_op(&input[taken..]).map_err(io::Error::other)? {
                match op {
                    ServerOp::Message(message) => take(message.into()),
                    ServerOp::Pong => self.note_flushed(),
                    _ => {}
                }
                taken += len;
            }
            if taken > 0 {
                input.drain(..taken);
                input.shrink_to(2 * READ_BYTES);
            }
        }
    }

    fn note_flushed(&self) {
        *self.is_flushed.0.lock().expect("a panic aborts") = true;
        self.is_flushed.1.notify_all();
    }

    /// Begins a shutdown: requests that still wait are dropped.
    pub fn hurry(&self) {
        self.is_closing.store(true, SeqCst);
    }

    /// Waits until what was published has reached its subscribers' output.
    pub fn close(&self) {
        self.write(b"PING\r\n");
        let is_flushed = self.is_flushed.0.lock().expect("a panic aborts");
        drop(self.is_flushed.1.wait_timeout_while(is_flushed, CLOSING_TIMEOUT, |is_flushed| !*is_flushed));
        _ = self.writer.lock().expect("a panic aborts").shutdown(Shutdown::Both);
    }
}

/// The same socket twice, for reading and for writing.
fn connect(remote: &Remote, filters: &[String]) -> io::Result<(UnixStream, UnixStream)> {
    let socket = remote.connect_internally()?;
    remote.ask(|_| {
        let filters = filters.to_vec();
        move |shard, now| {
            shard.subscribe_internal(now, &filters);
            Some(())
        }
    });
    Ok((socket.try_clone()?, socket))
}
