//! Writes messages into the output of this shard's links.

use super::{Link, OpenLink};
use crate::base::ids::{AccountId, ConnId, LinkId, Via};
use crate::base::short_bytes;
use crate::protocol::link::{Forwarding, ReplyRoute, write_message_line};
use crate::protocol::{Message, Run, Shape};
use crate::rings::{Envelope, Origin, OriginKind, SHARED_BYTES_MIN};
use crate::shard::conn::connections::Connections;
use crate::shard::peer::delivery::Delivery;
use crate::shard::peer::protocol_trace;

/// A stream's delivery crosses under its deliver subject, with its stored subject after `@` in this kind of reply.
pub const ACK_PREFIX: &[u8] = b"$JS.ACK.";

/// Writes `[name][account ]<subject><tail>`, and returns the room that is left.
#[inline(always)]
fn write_plain<'a>(room: &'a mut [u8], name: &[u8; 5], account: &[u8], subject: &[u8], tail: &[u8]) -> &'a mut [u8] {
    let (name_room, mut room) = room.split_at_mut(name.len());
    name_room.copy_from_slice(name);
    if !account.is_empty() {
        short_bytes::copy(&mut room[..account.len()], account);
        room[account.len()] = b' ';
        room = &mut room[account.len() + 1..];
    }
    let (subject_room, room) = room.split_at_mut(subject.len());
    short_bytes::copy(subject_room, subject);
    let (tail_room, room) = room.split_at_mut(tail.len());
    short_bytes::copy(tail_room, tail);
    room
}

#[inline(always)]
fn prefix_len(account: &[u8]) -> usize {
    "RMSG ".len() + account.len() + usize::from(!account.is_empty())
}

impl OpenLink {
    #[inline(always)]
    pub fn leads_back_to(&self, leaf_origin: &[u8]) -> bool {
        !leaf_origin.is_empty() && *self.origin == *leaf_origin
    }

    #[inline(always)]
    pub fn takes(&self, subject: &[u8], forwarding: Forwarding<'_>) -> bool {
        !self.leads_back_to(forwarding.origin) && (!forwarding.groups.is_empty() || self.rules.may_send(subject))
    }
}

impl Connections {
    /// The connection of an open link that takes output.
    #[inline(always)]
    pub fn find_link(&self, link: LinkId) -> Option<ConnId> {
        let (id, conn) = self.table.in_slot(link.conn.conn().index())?;
        (conn.client().0 as u32 == link.serial && conn.socket.takes_output()).then_some(id)
    }

    /// Sends a message over a link of this shard, unless the link's rules keep it back.
    #[inline]
    pub fn forward(&mut self, link: LinkId, forwarding: Forwarding<'_>, envelope: &Envelope<'_>) -> Delivery {
        self.announce_changes();
        let Some(id) = self.find_link(link) else { return Delivery::Gone };
        let (conn, Envelope { message, destination, origin, .. }) = (&mut self.table[id], envelope);
        let Some(Link { kind, dialect, open: Some(open), .. }) = conn.peer.link() else { return Delivery::Gone };
        if !open.takes(destination, forwarding) {
            return Delivery::Gone;
        }
        self.probe.note_delivery(id);
        conn.stats.note_delivered(1, message.shape.body_len as usize);
        self.totals.of_mut(origin.account).sent_on_links[*kind as usize].add(1, message.shape.body_len as usize);
        let is_reply_plain = message.shape.reply_len == 0
            || !(origin.kind.is_forwarded()
                || open.via == Via::Gateway
                || open.rules.opens_replies()
                || self.shared.cluster.replies.has_any(self.now));
        let is_plain = is_reply_plain
            && forwarding.groups.is_empty()
            && (forwarding.origin.is_empty() || !dialect.is_route())
            && !(message.has_headers() | (message.tail.len() >= SHARED_BYTES_MIN) | self.is_tracing);
        let account = if dialect.names_account() { self.accounts.name_of(origin.account).as_bytes() } else { b"" };
        let len = prefix_len(account) + destination.len() + message.tail.len();
        // A connection that has a chunk with room already has a flush due, or a socket that is full.
        if is_plain && let Some(room) = conn.socket.output.try_extend(len) {
            write_plain(room, dialect.message_name(), account, destination, message.tail);
            self.work.add(len);
            if conn.socket.output.len() <= self.congested_above_bytes {
                return Delivery::Taken;
            }
        } else {
            self.write_link_message(id, forwarding, envelope);
        }
        self.after_output(id)
    }

    #[inline(never)]
    fn write_link_message(&mut self, id: ConnId, forwarding: Forwarding<'_>, envelope: &Envelope<'_>) {
        let Envelope { message, destination, origin, shared_tail, .. } = *envelope;
        let mut reply = self.buffers.take_vec();
        if message.shape.reply_len != 0 {
            self.reply_route_for(id, &origin, message.reply()).into_iter().for_each(|route| route.write(&mut reply));
            reply.extend_from_slice(message.reply());
        }
        // A subject that was stored before this server had links may hold a CR, which would break the line.
        if message.subject != ReplyRoute::strip(destination)
            && message.reply().starts_with(ACK_PREFIX)
            && !message.subject.contains(&b'\r')
        {
            reply.extend(b"@".iter().chain(message.subject));
        }
        let conn = &mut self.table[id];
        if let Some(login) = conn.peer.login_mut().filter(|_| !reply.is_empty()) {
            login.note_request(message.reply(), self.now, &mut self.walk);
        }
        let Link { dialect, remote, .. } = conn.peer.link().expect("the caller found it");
        let body = if remote.has_headers { message.body() } else { message.payload() };
        let header_len = if remote.has_headers { message.shape.header_len } else { 0 };
        let shape = Shape { header_len, body_len: body.len() as u32, ..message.shape };
        let (line, account) = (&mut self.scratch, self.accounts.name_of(origin.account).as_bytes());
        line.clear();
        write_message_line(*dialect, [account, destination, &reply], forwarding, shape, line);
        if self.is_tracing {
            protocol_trace::control_line(conn, line);
        }
        conn.socket.output.push(line, &mut self.buffers);
        let body_at = message.tail.len() - body.len() - 2;
        match shared_tail {
            Some(tail) => conn.socket.output.push_shared(tail.slice(body_at..)),
            None => conn.socket.output.push(&message.tail[body_at..], &mut self.buffers),
        }
        self.work.add(line.len() + body.len());
        self.buffers.give_vec(reply);
    }

    /// A request from another cluster keeps its route. One from here gets this server's, if it may outrun the interest
    /// in its reply subject.
    fn reply_route_for(&mut self, id: ConnId, origin: &Origin, reply: &[u8]) -> Option<ReplyRoute> {
        self.shared.cluster.replies.find(self.now, origin.account, reply).or_else(|| {
            let announcer = &self.table[id].peer.link()?.open.as_ref()?.announcer;
            announcer.may_outrun_interest(origin.account, self.now).then(|| self.directory().reply_route)?
        })
    }

    /// Does what `forward` would for each message of the run.
    pub fn forward_run(&mut self, link: LinkId, account: AccountId, leaf_origin: &[u8], run: Run<'_>) -> Delivery {
        self.announce_changes();
        let Some(id) = self.find_link(link) else { return Delivery::Gone };
        let (conn, forwarding) = (&mut self.table[id], Forwarding { origin: leaf_origin, ..Forwarding::default() });
        let Some(Link { kind, dialect, open: Some(open), .. }) = conn.peer.link() else { return Delivery::Gone };
        if !open.takes(run.subject(), forwarding) {
            return Delivery::Gone;
        } else if self.is_tracing || dialect.is_route() && !leaf_origin.is_empty() {
            let origin = self.own_origin(OriginKind::Client, account);
            let forward =
                |_, (message, _): (Message<'_>, _)| self.forward(link, forwarding, &Envelope::new(message, origin));
            return run.messages().fold(Delivery::Gone, forward);
        }
        conn.stats.note_delivered(run.frame_lens.len(), run.payload_bytes);
        self.totals.of_mut(account).sent_on_links[*kind as usize].add(run.frame_lens.len(), run.payload_bytes);
        let account = if dialect.names_account() { self.accounts.name_of(account).as_bytes() } else { b"" };
        let len = run.len_with_prefix(prefix_len(account));
        let mut room = conn.socket.output.extend(len, &mut self.buffers);
        for tail in run.tails() {
            room = write_plain(room, dialect.message_name(), account, run.subject(), tail);
        }
        self.work.add(len);
        self.after_output(id)
    }
}
