//! Takes a snapshot of a stream at the source, for as long as it takes to read the consumers' progress out of it.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use serde::de::IgnoredAny;
use serde_json::json;

use super::Source;
use crate::base::time::Timestamp;
use crate::jetstream::standalone::ConsumerStates;
use crate::protocol::server_op::Message;
use crate::tools::client::{ClientError, Connection, parse_answer};

/// The inbox has subscription 1.
const SID: u32 = 2;
/// The most that the server sends before it waits for acks, and so the most that is sent in vain.
const WINDOW_BYTES: usize = 1 << 20;

/// The bytes of a snapshot, as they come.
struct Chunks<'a> {
    connection: &'a mut Connection,
    /// Where the request is answered. The answer and the first chunks may come in either order.
    reply: &'a str,
    subject: &'a str,
    unread: VecDeque<u8>,
    has_ended: bool,
    /// Why reading failed, which a reader of bytes cannot pass on.
    failure: Option<ClientError>,
}

impl Chunks<'_> {
    fn receive(&mut self) -> Result<(), ClientError> {
        let mut acks = Vec::new();
        self.connection.receive_messages(|message| {
            if message.subject == self.reply.as_bytes() {
                parse_answer::<IgnoredAny>(message.answer()?)?;
            } else if message.subject == self.subject.as_bytes() {
                check_status(&message)?;
                self.has_ended |= message.payload.is_empty();
                self.unread.write_all(message.payload)?;
                if let Some(reply) = message.reply {
                    acks.write_all(&[b"PUB ", reply, b" 0\r\n\r\n"].concat())?;
                }
            }
            Ok(())
        })?;
        self.connection.send(&acks)
    }
}

/// A snapshot that succeeds ends with the status 204, or with none.
fn check_status(message: &Message<'_>) -> Result<(), ClientError> {
    match message.answer() {
        Err(ClientError::Status(status)) if status.starts_with("204") => Ok(()),
        answer => answer.map(drop),
    }
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !self.has_ended {
            if let Err(error) = self.receive() {
                self.failure = Some(error);
                return Err(io::ErrorKind::Other.into());
            }
        }
        self.unread.read(buffer)
    }
}

impl Source {
    pub(in crate::tools::migrate) fn consumer_states(&mut self, stream: &str) -> Result<ConsumerStates, ClientError> {
        let mut retries = 0;
        loop {
            match self.consumer_states_once(stream) {
                Err(error) => self.recover(error, &mut retries)?,
                states => return states,
            }
        }
    }

    fn consumer_states_once(&mut self, stream: &str) -> Result<ConsumerStates, ClientError> {
        let reply = self.new_reply();
        // The inbox's wildcard must not match it, or the server would see a subscriber after this one has left.
        let subject = format!("{}-{}.snapshot", self.inbox, self.replies);
        let body = json!({"deliver_subject": subject, "window_size": WINDOW_BYTES}).to_string();
        let request = format!("PUB $JS.API.STREAM.SNAPSHOT.{stream} {reply} {}\r\n{body}\r\n", body.len());
        self.connection.round_trip(format!("SUB {subject} {SID}\r\n").as_bytes())?;
        self.connection.send(request.as_bytes())?;
        let connection = &mut self.connection;
        let mut chunks = Chunks {
            connection,
            reply: &reply,
            subject: &subject,
            unread: VecDeque::new(),
            has_ended: false,
            failure: None,
        };
        let states = ConsumerStates::read(stream, &mut chunks, Timestamp::now());
        let failure = chunks.failure;
        self.unsubscribe(SID);
        states.map_err(|fault| failure.unwrap_or_else(|| ClientError::Answer(fault.to_string())))
    }

    /// Also waits out the server's refusals of any acks, which a later request would take for its own.
    fn unsubscribe(&mut self, sid: u32) {
        // The next request replaces a connection that has failed.
        if let Err(ClientError::Server(_)) = self.connection.round_trip(format!("UNSUB {sid}\r\n").as_bytes()) {
            _ = self.reconnect();
        }
    }
}
