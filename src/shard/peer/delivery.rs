//! Writes messages and control lines into the output of this shard's clients.

use std::io::Write;

use bytes::Bytes;
use tracing::{debug, error};

use super::encoder::{self, write_msg};
use super::protocol_trace;
use crate::base::ids::{ConnId, SubId};
use crate::protocol::{Message, OK, Refusal, Run};
use crate::rings::SHARED_BYTES_MIN;
use crate::shard::conn::connections::Connections;

/// Behind this much output, a message is unlikely to leave in this turn, so it is copied at once.
const BACKLOG_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Taken,
    /// Taken, by a subscriber whose publishers should pause.
    Congested,
    /// The subscription or its connection has ended, or may not have the message.
    Gone,
}

impl Connections {
    /// Delivers to one subscription. The arguments are those of an [`Envelope`](crate::rings::Envelope), apart, so that a
    /// fast path can keep them in registers.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        sub_id: SubId,
        (message, forwarded_to): (&Message<'_>, Option<&[u8]>),
        shared_tail: Option<&Bytes>,
    ) -> Delivery {
        let Some(mut sub) = self.subs.get_mut(sub_id) else { return Delivery::Gone };
        if sub.is_restricted() {
            if !self.permit_delivery(sub_id, message, forwarded_to) {
                return Delivery::Gone;
            }
            sub = self.subs.get_mut(sub_id).expect("it was just there");
        }
        let id = sub.conn;
        let conn = &mut self.table[id];
        if !conn.socket.takes_output() {
            return Delivery::Gone;
        }
        self.probe.note_delivery(id);
        sub.delivered += 1;
        conn.stats.note_delivered(1, message.shape.body_len as usize);
        let is_last = sub.delivered == u64::from(sub.delivered_max);
        let (subject, (sid, sid_len)) = (message.subject, sub.sid.spaced());
        let len = "MSG ".len() + subject.len() + sid_len + message.tail.len();
        // Only a large message has a shared tail, or may be lent.
        let is_large = message.tail.len() >= SHARED_BYTES_MIN;
        let is_ordinary = !(message.has_headers() | is_large | self.is_tracing) & (sid_len <= sid.len());
        // A connection that has a chunk with room already has a flush due, or a socket that is full.
        if is_ordinary && let Some(room) = conn.socket.output.try_extend(len) {
            write_msg(room, subject, (sid, sid_len), message.tail);
            self.work.add(len);
            if !is_last && conn.socket.output.len() <= self.congested_above_bytes {
                return Delivery::Taken;
            }
        } else {
            self.write_message(sub_id, message, shared_tail);
        }
        self.after_delivery(id, sub_id, is_last)
    }

    /// Does what `deliver` would for each message of the run.
    pub fn deliver_run(&mut self, sub_id: SubId, run: Run<'_>) -> Delivery {
        let Some(sub) = self.subs.get_mut(sub_id) else { return Delivery::Gone };
        let (id, subject, (&sid, sid_len)) = (sub.conn, run.subject(), sub.sid.spaced());
        let conn = &mut self.table[id];
        if sub.delivered_max != 0 || sid_len > sid.len() || self.is_tracing || !conn.socket.takes_output() {
            return run.messages().fold(Delivery::Gone, |_, (message, _)| self.deliver(sub_id, (&message, None), None));
        } else if sub.deny_filter().is_some_and(|deny_filter| !deny_filter.admits(subject, None)) {
            return Delivery::Gone;
        }
        sub.delivered += run.frame_lens.len() as u64;
        conn.stats.note_delivered(run.frame_lens.len(), run.payload_bytes);
        let len = run.len_with_prefix("MSG ".len() + sid_len);
        let mut room = conn.socket.output.extend(len, &mut self.buffers);
        for tail in run.tails() {
            room = write_msg(room, subject, (&sid, sid_len), tail);
        }
        self.work.add(len);
        self.after_delivery(id, sub_id, false)
    }

    #[inline(never)]
    fn write_message(&mut self, sub_id: SubId, message: &Message<'_>, mut shared_tail: Option<&Bytes>) {
        let sub = self.subs.get_mut(sub_id).expect("the caller found it");
        let conn = &mut self.table[sub.conn];
        let mut message = *message;
        if message.has_headers() && !conn.peer.session().options().headers {
            message = Message::compose(message.subject, message.reply(), b"", message.payload(), &mut self.scratch);
            shared_tail = None;
        }
        if self.is_tracing && protocol_trace::shows(conn, &self.settings.config.logging) {
            protocol_trace::delivery(conn, sub.sid.bytes(), &message);
        }
        let before = conn.socket.output.len();
        encoder::push_head(&mut conn.socket.output, &message, sub.sid.bytes(), &mut self.buffers);
        let may_leave_now = !conn.socket.sending.is_blocked() && before < BACKLOG_BYTES_MAX;
        let is_lent = self.lent_input.as_ptr_range().contains(&message.tail.as_ptr());
        match shared_tail {
            Some(tail) => conn.socket.output.push_shared(tail.clone()),
            None if message.tail.len() >= SHARED_BYTES_MIN && is_lent && may_leave_now => {
                conn.socket.output.push_lent(self.lent_input.slice_ref(message.tail));
            }
            None => conn.socket.output.push(message.tail, &mut self.buffers),
        }
        self.work.add(conn.socket.output.len() - before);
    }

    #[inline(never)]
    fn after_delivery(&mut self, id: ConnId, sub_id: SubId, is_last: bool) -> Delivery {
        if is_last {
            self.unsubscribe(id, sub_id);
        }
        self.after_output(id)
    }

    #[inline]
    pub(super) fn after_output(&mut self, id: ConnId) -> Delivery {
        self.output_grew(id);
        let conn = &self.table[id];
        match (conn.socket.takes_output(), conn.socket.sending.is_congested()) {
            (false, _) => Delivery::Gone,
            (true, true) => Delivery::Congested,
            (true, false) => Delivery::Taken,
        }
    }

    /// Tells a requester, through its subscription to the reply, that nobody listens to the request's subject.
    #[cold]
    pub fn deliver_no_responders(&mut self, sub: SubId, request: &Message<'_>) {
        self.probe.note_answer();
        let mut headers = self.buffers.take_vec();
        let mut tail = self.buffers.take_vec();
        for part in [b"NATS/1.0 503\r\nNats-Subject: ", request.subject, b"\r\n\r\n"] {
            headers.extend_from_slice(part);
        }
        self.deliver(sub, (&Message::compose(request.reply(), b"", &headers, b"", &mut tail), None), None);
        self.buffers.give_vec(tail);
        self.buffers.give_vec(headers);
    }

    /// Writes a control line.
    pub fn write(&mut self, id: ConnId, line: &[u8]) {
        let conn = &mut self.table[id];
        if conn.socket.takes_output() && !line.is_empty() {
            if self.is_tracing && protocol_trace::shows(conn, &self.settings.config.logging) {
                protocol_trace::control_line(conn, line);
            }
            conn.socket.output.push(line, &mut self.buffers);
            self.work.add(line.len());
            self.output_grew(id);
        }
    }

    /// Tells the client, and the operator too if the client has tried something that it may not do.
    #[cold]
    pub fn refuse(&mut self, id: ConnId, refusal: Refusal<'_>) {
        let conn = &self.table[id];
        match refusal.violation() {
            Some(violation) => error!("{conn} - {violation}"),
            None => debug!("{conn} - {refusal}"),
        }
        self.write_composed(id, |_, line| write!(line, "-ERR '{refusal}'\r\n").expect("a vector takes every write"));
    }

    pub fn acknowledge(&mut self, id: ConnId) {
        if self.table[id].peer.session().options().verbose {
            self.write(id, OK);
        }
    }

    pub fn write_composed(&mut self, id: ConnId, compose: impl FnOnce(&Self, &mut Vec<u8>)) {
        let mut line = std::mem::take(&mut self.scratch);
        line.clear();
        compose(self, &mut line);
        self.write(id, &line);
        self.scratch = line;
    }
}
