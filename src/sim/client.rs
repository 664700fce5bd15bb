//! The client's end of a virtual socket.

use std::collections::VecDeque;

use crate::base::ids::{ConnId, ShardId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Msg { subject: String, sid: String, reply: Option<String>, body: String },
    Line(String),
}

pub struct Client {
    pub(super) shard: ShardId,
    /// `None` once the broker has closed the socket.
    pub(super) conn: Option<ConnId>,
    /// Sent by the client and not yet read by the broker.
    pub unread: VecDeque<u8>,
    pub(super) has_hung_up: bool,
    pub(super) hang_up_is_known: bool,
    /// How many more bytes the socket will take from the broker.
    pub room: usize,
    pub(super) awaits_writable: bool,
    pub(super) received: Vec<u8>,
}

impl Client {
    pub(super) fn new(shard: ShardId, conn: ConnId) -> Self {
        Self {
            shard,
            conn: Some(conn),
            unread: VecDeque::new(),
            has_hung_up: false,
            hang_up_is_known: false,
            room: usize::MAX / 2,
            awaits_writable: false,
            received: Vec::new(),
        }
    }

    pub fn send(&mut self, text: &str) {
        self.unread.extend(text.as_bytes());
    }

    pub fn publish(&mut self, subject_and_reply: &str, body: &str) {
        self.send(&format!("PUB {subject_and_reply} {}\r\n{body}\r\n", body.len()));
    }

    pub fn hang_up(&mut self) {
        self.has_hung_up = true;
    }

    pub fn is_closed(&self) -> bool {
        self.conn.is_none()
    }

    /// Everything whole that has arrived, but for `INFO`.
    pub fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        let mut rest = std::str::from_utf8(&self.received).unwrap();
        while let Some((line, mut after)) = rest.split_once("\r\n") {
            let words: Vec<_> = line.split(' ').collect();
            if let ["MSG" | "HMSG", subject, sid, ..] = words[..] {
                let len = words.last().unwrap().parse().unwrap();
                let Some((body, end)) = after.split_at_checked(len).filter(|(_, end)| end.len() >= 2) else { break };
                after = end.strip_prefix("\r\n").unwrap();
                let reply = (words.len() == 5 + usize::from(words[0] == "HMSG")).then(|| words[3].into());
                events.push(Event::Msg { subject: subject.into(), sid: sid.into(), reply, body: body.into() });
            } else if words[0] != "INFO" {
                events.push(Event::Line(line.into()));
            }
            rest = after;
        }
        self.received.drain(..self.received.len() - rest.len());
        events
    }
}
