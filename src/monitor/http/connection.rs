//! One HTTP connection. It holds one request's head or one answer, and each only until a deadline.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::request::Request;
use super::response::Response;
use super::stream::Stream;
use crate::transport::http_head::{HEAD_BYTES_MAX, due_for_parsing};

/// For the TLS handshake and the first request together, and for each later request once it has begun.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than any usual interval between scrapes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(150);
/// For the client to take any more of its answer.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(1);
const READ_BYTES: usize = 4 << 10;

enum Phase {
    Reading,
    /// A worker has its request.
    Waiting,
    Sending {
        bytes: Vec<u8>,
        sent: usize,
        is_last: bool,
    },
    /// Input is discarded, because closing a socket with unread input would destroy the answer.
    Lingering,
}

pub enum Step {
    /// Nothing more can happen until the socket or a worker has news.
    Blocked,
    Again,
    Asked(Request),
    Over,
}

pub struct HttpConnection {
    pub stream: Stream,
    /// `None` while it waits for a worker.
    pub deadline: Option<Instant>,
    /// When its phase began.
    pub since: Instant,
    phase: Phase,
    /// At most `HEAD_BYTES_MAX`.
    input: Vec<u8>,
    /// How much of `input` is known to hold no whole request.
    seen_len: usize,
}

impl HttpConnection {
    pub fn new(stream: Stream, now: Instant) -> Self {
        let deadline = Some(now + HEAD_TIMEOUT);
        Self { stream, deadline, since: now, phase: Phase::Reading, input: Vec::new(), seen_len: 0 }
    }

    pub fn answer_bytes(&self) -> usize {
        if let Phase::Sending { bytes, .. } = &self.phase { bytes.len() } else { 0 }
    }

    pub fn answer(&mut self, bytes: Vec<u8>, is_last: bool, now: Instant) {
        self.enter(Phase::Sending { bytes, sent: 0, is_last }, now, Some(SEND_TIMEOUT));
    }

    /// Does about one read or write.
    pub fn step(&mut self, now: Instant) -> Step {
        self.try_step(now).unwrap_or_else(|error| match error.kind() {
            ErrorKind::WouldBlock => Step::Blocked,
            ErrorKind::Interrupted => Step::Again,
            _ => Step::Over,
        })
    }

    fn try_step(&mut self, now: Instant) -> io::Result<Step> {
        match &mut self.phase {
            Phase::Reading => return self.read_request(now),
            Phase::Waiting => return Ok(Step::Blocked),
            Phase::Sending { bytes, sent, .. } if *sent < bytes.len() => {
                *sent += self.stream.write(&bytes[*sent..])?;
                self.deadline = Some(now + SEND_TIMEOUT);
            }
            Phase::Sending { is_last: true, .. } => {
                self.stream.flush()?;
                self.stream.end_output();
                self.enter(Phase::Lingering, now, Some(LINGER));
            }
            Phase::Sending { .. } => {
                self.stream.flush()?;
                self.input.shrink_to_fit();
                self.enter(Phase::Reading, now, Some(if self.input.is_empty() { IDLE_TIMEOUT } else { HEAD_TIMEOUT }));
            }
            Phase::Lingering if self.stream.read(&mut [0; READ_BYTES])? == 0 => return Ok(Step::Over),
            Phase::Lingering => {}
        }
        Ok(Step::Again)
    }

    fn read_request(&mut self, now: Instant) -> io::Result<Step> {
        // Blank lines may come before a request.
        let blank_len = self.input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        self.input.drain(..blank_len);
        match due_for_parsing(&self.input, self.seen_len).map_or(Ok(None), Request::parse) {
            Ok(Some((request, len))) => {
                self.input.drain(..len);
                self.seen_len = 0;
                self.enter(Phase::Waiting, now, None);
                return Ok(Step::Asked(request));
            }
            Ok(None) => {
                self.seen_len = self.input.len();
                let mut buffer = [0; READ_BYTES];
                let len = self.stream.read(&mut buffer[..READ_BYTES.min(HEAD_BYTES_MAX - self.input.len())])?;
                if len == 0 {
                    return Ok(Step::Over);
                }
                self.deadline = self.deadline.min(Some(now + HEAD_TIMEOUT));
                self.input.extend_from_slice(&buffer[..len]);
            }
            Err(status) => self.answer(Response::refusal(status).into_bytes(false, true), true, now),
        }
        Ok(Step::Again)
    }

    fn enter(&mut self, phase: Phase, now: Instant, patience: Option<Duration>) {
        (self.phase, self.since, self.deadline) = (phase, now, patience.map(|patience| now + patience));
    }
}
