//! One non-blocking socket, with the bytes that it has yet to take and those that do not yet make an operation.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use crate::tools::client::{ClientError, Session};

/// The most that one read takes: large enough to make system calls rare, and small enough to stay in the L2 cache.
const READ_BYTES: usize = 256 << 10;
/// A longer unfinished operation stays where it is, since moving it for every read would be quadratic.
const MOVED_BYTES_MAX: usize = 32 << 10;

/// The buffers that all of a thread's connections read into.
pub struct Scratch {
    plain: Box<[u8]>,
    /// Empty until a connection has TLS.
    records: Vec<u8>,
}

impl Scratch {
    pub fn new() -> Self {
        Self { plain: vec![1; MOVED_BYTES_MAX + READ_BYTES].into(), records: Vec::new() }
    }
}

/// The receiving half.
pub struct Input {
    /// The start of an operation, which the parser's limits bound.
    unfinished: Vec<u8>,
}

impl Input {
    pub fn new(unfinished: Vec<u8>) -> Self {
        Self { unfinished }
    }

    /// Reads once and offers all unparsed bytes to `parse`, which returns how many it used. Returns the bytes read, and
    /// whether they filled the buffer, in which case the socket may hold more.
    pub fn read<E: From<ClientError>>(
        &mut self,
        output: &mut Output,
        scratch: &mut Scratch,
        parse: impl FnOnce(&[u8], &mut Output) -> Result<usize, E>,
    ) -> Result<(usize, bool), E> {
        let (read, len, is_full) = if output.session.is_some() {
            output.read_records(scratch)?
        } else {
            let len = read_some(&output.stream, &mut scratch.plain[MOVED_BYTES_MAX..])?;
            (len, len, len == READ_BYTES)
        };
        let end = MOVED_BYTES_MAX + len;
        if let Some(start) = MOVED_BYTES_MAX.checked_sub(self.unfinished.len()) {
            scratch.plain[start..MOVED_BYTES_MAX].copy_from_slice(&self.unfinished);
            let used = parse(&scratch.plain[start..end], output)?;
            self.unfinished.clear();
            self.unfinished.extend_from_slice(&scratch.plain[start + used..end]);
        } else {
            self.unfinished.extend_from_slice(&scratch.plain[MOVED_BYTES_MAX..end]);
            let used = parse(&self.unfinished, output)?;
            self.unfinished.drain(..used);
        }
        Ok((read, is_full))
    }
}

/// The sending half. Operations go out whole and in order.
pub struct Output {
    pub stream: TcpStream,
    session: Option<Box<Session>>,
    /// What the socket had no room for. Senders wait for it to drain, or for replies, so it holds about one batch.
    waiting: Vec<u8>,
    waiting_from: usize,
}

impl Output {
    pub fn new(stream: TcpStream, session: Option<Box<Session>>) -> Self {
        Self { stream, session, waiting: Vec::new(), waiting_from: 0 }
    }

    pub fn is_drained(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<(), ClientError> {
        if let Some(session) = &mut self.session {
            let was_drained = self.waiting.is_empty();
            session.seal(bytes, &mut self.waiting)?;
            return if was_drained { self.flush().map(drop) } else { Ok(()) };
        }
        let written = if self.is_drained() { write_some(&self.stream, bytes)? } else { 0 };
        self.waiting.extend_from_slice(&bytes[written..]);
        Ok(())
    }

    /// Sends what waits, as far as the socket takes it, and returns whether it took anything.
    pub fn flush(&mut self) -> Result<bool, ClientError> {
        let written = write_some(&self.stream, &self.waiting[self.waiting_from..])?;
        self.waiting_from += written;
        if self.waiting_from == self.waiting.len() {
            self.waiting.clear();
            self.waiting_from = 0;
        }
        Ok(written > 0)
    }

    /// Reads and decrypts. Returns the bytes read, the bytes that they held, and whether they filled the buffer.
    fn read_records(&mut self, Scratch { plain, records }: &mut Scratch) -> Result<(usize, usize, bool), ClientError> {
        let (session, plain) = (self.session.as_mut().expect("it has TLS"), &mut plain[MOVED_BYTES_MAX..]);
        records.resize(READ_BYTES, 0);
        let start = session.resume(records);
        let read = read_some(&self.stream, &mut records[start..])?;
        let (mut len, was_drained) = (0, self.waiting.is_empty());
        session.open(&mut records[..start + read], &mut self.waiting, |bytes| {
            plain[len..][..bytes.len()].copy_from_slice(bytes);
            len += bytes.len();
        })?;
        if was_drained {
            self.flush()?;
        }
        Ok((read, len, start + read == READ_BYTES))
    }
}

/// Returns 0 if the socket holds nothing.
#[inline]
fn read_some(mut stream: &TcpStream, buffer: &mut [u8]) -> Result<usize, ClientError> {
    loop {
        match stream.read(buffer) {
            Ok(0) => return Err(ClientError::Closed),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(0),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => return Ok(read?),
        }
    }
}

/// Writes until the socket is full, which is what makes the kernel report when it has room again.
fn write_some(mut stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    let mut written = 0;
    while written < bytes.len() {
        match stream.write(&bytes[written..]) {
            Ok(len) => written += len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(written)
}
