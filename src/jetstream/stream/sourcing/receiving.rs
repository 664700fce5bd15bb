//! Takes what origins deliver. A message that the stream refuses is never skipped: it waits, with those behind it.
//!
//! They wait apart from the stream's commands, since it takes a command to make room. Flow control goes unanswered
//! meanwhile, which stops the origin.

use std::sync::atomic::Ordering::Relaxed;

use super::link::Phase;
use super::{Sourcing, next_tick};
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::jetstream::api::message::source_wire::{self, Delivered, Provenance, SourceHeader};
use crate::jetstream::api::message::{headers, status};
use crate::jetstream::api::{AckSubject, ApiError, SourcingMode};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::access::StreamAccess;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::flow_control::inbox::Inbox;
use crate::jetstream::stream::ingest::publish::check_size;
use crate::jetstream::stream::ingest::{Ingest, Producer};
use crate::jetstream::stream::state::StreamState;
use crate::protocol::Message;
use crate::store::{Content, Store, Wait};

/// With this much waiting in one stream, a link drops what comes, and later asks for it again.
const HELD_BYTES_ENOUGH: usize = 8 << 20;
/// With this much, a link does not even keep the one message that would show when there is room again.
const HELD_BYTES_MAX: usize = 32 << 20;
/// So many answers to one flow-control request show that none reaches the origin.
const ANSWERS_MAX: u32 = 3;

/// Whether the stream is only as full as its config wants it to get.
fn is_full(error: &ApiError) -> bool {
    let limits = [ApiError::max_msgs_reached, ApiError::max_bytes_reached, ApiError::max_msgs_per_subject_reached];
    limits.iter().any(|limit| limit() == *error)
}

/// What a command of the kind `Copy` leaves for the stream to do.
pub enum Received<'a> {
    Nothing,
    /// The stream tries to store the message, and then calls [`Sourcing::finish_delivery`].
    Delivery(Delivery<'a>),
    /// The stream answers this direct get in its origin's place.
    DirectGet(Message<'a>),
}

/// A message from an origin that is next in line on its link.
pub struct Delivery<'a> {
    link: usize,
    command: Command<'a>,
    about: AckSubject,
}

/// The deliveries that one link holds, while the stream tries them again.
pub struct Held {
    link: usize,
    deliveries: Inbox,
}

impl Held {
    /// Drops the first delivery, which needs nothing more.
    pub fn pop(&mut self) {
        self.deliveries.pop();
    }
}

impl Sourcing {
    /// The command's subject is its destination, and for a stream's output also a space and the subject that it shows.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        command: &Command<'a>,
        is_midway: bool,
    ) -> Received<'a> {
        let both = command.message.subject;
        let (destination, subject) =
            memchr::memchr(b' ', both).map_or((both, both), |at| (&both[..at], &both[at + 1..]));
        let (message, reply) = (Message { subject, ..command.message }, command.message.reply());
        let Some(listeners) = self.links_by_subject.get(destination) else {
            let get = Message { subject: destination, ..message };
            let is_wanted = self.mirror_direct.handle_message(cx, stream, &get, is_midway);
            return if is_wanted { Received::DirectGet(get) } else { Received::Nothing };
        };
        if self.links[listeners[0]].reply_subject.as_bytes() == destination {
            self.receive_consumer(cx, stream, listeners[0], &message);
            return Received::Nothing;
        }
        let connected = || listeners.iter().copied().filter(|&index| self.links[index].is_connected());
        if let Some(index) = connected().find(|&index| reply.starts_with(self.links[index].ack_prefix.as_bytes())) {
            return self.receive_delivery(cx, stream, index, Command { message, ..*command });
        }
        let is_shared = listeners.len() > 1;
        for index in connected().collect::<smallvec::SmallVec<[_; 2]>>() {
            self.receive_status(cx, stream, index, &message, is_shared);
        }
        Received::Nothing
    }

    #[inline]
    fn receive_delivery<'a>(
        &mut self,
        cx: &Context,
        stream: &mut StreamAccess<'_>,
        index: usize,
        command: Command<'a>,
    ) -> Received<'a> {
        let link = &self.links[index];
        let about = AckSubject::parse(&command.message.reply()[link.ack_prefix.len()..]);
        let is_next = |it: &AckSubject| Some(it.consumer_seq) == link.received.checked_add(1);
        let Some(about) = about.filter(|it| is_next(it) && it.stream_seq <= Store::PLACED_SEQ_MAX.0) else {
            self.drop_link(cx, stream, index, None);
            return Received::Nothing;
        };
        let delivery = Delivery { link: index, command, about };
        if link.held.is_empty() && matches!(link.phase, Phase::Up) {
            return Received::Delivery(delivery);
        }
        self.finish_delivery(cx, &delivery, false);
        Received::Nothing
    }

    /// Counts a delivery that has just come as received, and holds it unless it `is_done`.
    #[inline]
    pub fn finish_delivery(&mut self, cx: &Context, delivery: &Delivery<'_>, is_done: bool) {
        if !is_done {
            self.hold(delivery.link, &delivery.command);
            self.wake_by(next_tick(cx.now));
        }
        let link = &mut self.links[delivery.link];
        link.received = delivery.about.consumer_seq;
        link.pending = delivery.about.pending;
        link.hear(cx.clock());
        link.show_lag();
    }

    /// Returns the copy to store, or `None` if the stream has had the message. [`Sourcing::handle_outcome`] must follow.
    #[inline]
    pub fn prepare_copy<'a>(
        &'a mut self,
        state: &mut StreamState,
        ingest: &mut Ingest,
        now: SteadyTime,
        delivery: &Delivery<'a>,
    ) -> Result<Option<(Content<'a>, Producer)>, CommandError> {
        let AckSubject { stream_seq: seq, time, .. } = delivery.about;
        let (link, message) = (&self.links[delivery.link], &delivery.command.message);
        // A durable consumer starts again from the last ack that it remembers.
        if seq <= self.role.pick(state.store().totals().last_seq.0, link.position.span.last_seq()) {
            return Ok(None);
        }
        if self.role == SourcingMode::Mirror {
            self.draft_copy(state, ingest, delivery.link, message, seq)?;
            return Ok(Some((self.drafted(message), Producer::Mirror(StreamSeq(seq), time))));
        }
        let may_be_known = link.copied_until.is_some_and(|until| time <= until);
        if may_be_known && state.was_copied(link.key, message.subject, seq, time) {
            self.positions.reserve_in_group(state, &mut self.links, now, 0)?;
            return Ok(None);
        }
        self.draft_copy(state, ingest, delivery.link, message, seq)?;
        let content_len = self.drafted(message).len();
        self.positions.reserve_in_group(state, &mut self.links, now, content_len)?;
        Ok(Some((self.drafted(message), Producer::Source)))
    }

    /// Takes the outcome of preparing and storing a copy. Returns whether the delivery needs nothing more.
    #[inline]
    pub fn handle_outcome(
        &mut self,
        stream: &str,
        delivery: &Delivery<'_>,
        outcome: Result<(), CommandError>,
    ) -> Result<bool, Wait> {
        let AckSubject { consumer_seq, stream_seq, time, .. } = delivery.about;
        let link = &mut self.links[delivery.link];
        match outcome {
            Ok(()) => {}
            Err(CommandError::Wait) => return Err(Wait),
            Err(CommandError::Refused(error)) => {
                link.set_error(stream, Some(error).filter(|error| !is_full(error)));
                return Ok(false);
            }
        }
        link.done = Delivered { consumer_seq, stream_seq };
        link.set_error(stream, None);
        if self.role == SourcingMode::Source && stream_seq > link.position.span.last_seq() {
            link.position.span.extend(stream_seq, time);
            link.gauge.seq.store(stream_seq, Relaxed);
            self.positions.note_moved(&mut self.links, delivery.link);
        }
        Ok(true)
    }

    /// Works out the subject and the headers of a copy. What a broker has added never makes a message too large: it does
    /// not count against `max_msg_size`, and a copy that could not be stored with its source's header goes without.
    #[inline]
    fn draft_copy(
        &mut self,
        state: &StreamState,
        ingest: &mut Ingest,
        index: usize,
        message: &Message<'_>,
        seq: u64,
    ) -> Result<(), CommandError> {
        let is_beyond = |max| source_wire::published_len(message.headers()) + message.payload().len() > max;
        refuse_if(usize::try_from(state.config().max_msg_size).is_ok_and(is_beyond), ApiError::message_too_large)?;
        let (link, [renamed, block]) = (&self.links[index], &mut self.scratch);
        if !link.renamings.iter().any(|renaming| renaming.apply(message.subject, &mut ingest.rng, renamed)) {
            message.subject.clone_into(renamed);
        }
        let identity = &link.position.identity;
        let own = SourceHeader::Own(Provenance { label: &link.label, seq, subject: message.subject, identity });
        source_wire::write_copied_headers(block, message.headers(), self.role.pick(SourceHeader::Kept, own));
        let content = self.drafted(message);
        let fits = check_size(&content, -1).is_ok() && state.store().size_of(content.len(), true) <= ingest.bytes_max;
        if !fits && self.role == SourcingMode::Source {
            source_wire::write_copied_headers(&mut self.scratch[1], message.headers(), SourceHeader::Dropped);
        }
        Ok(())
    }

    /// Has `try_all` work through the deliveries of each link that holds some. It returns them with
    /// [`Sourcing::return_held`].
    #[inline]
    pub fn for_each_held(&mut self, mut try_all: impl FnMut(&mut Self, Held)) {
        for place in 0..self.busy.len() {
            let link = self.busy[place];
            let deliveries = std::mem::take(&mut self.links[link].held);
            self.held_bytes -= deliveries.bytes();
            try_all(self, Held { link, deliveries });
        }
        // The other links get their turn at the room that comes next.
        if self.busy.len() > 1 {
            self.busy.rotate_left(1);
        }
    }

    pub fn first_of<'a>(&self, held: &'a Held) -> Option<Delivery<'a>> {
        let command = held.deliveries.front()?;
        let about = AckSubject::parse(&command.message.reply()[self.links[held.link].ack_prefix.len()..])?;
        Some(Delivery { link: held.link, command, about })
    }

    /// A link that has dropped deliveries asks for them again once it holds no others.
    pub fn return_held(&mut self, cx: &Context, stream: &mut StreamAccess<'_>, held: Held) {
        self.held_bytes += held.deliveries.bytes();
        let link = &mut self.links[held.link];
        link.show_lag();
        if !held.deliveries.is_empty() {
            link.held = held.deliveries;
        } else if link.has_dropped_some() && self.held_bytes < HELD_BYTES_MAX {
            self.drop_link(cx, stream, held.link, None);
        }
    }

    /// A status on a subject that several consumers share may be another's.
    fn receive_status(
        &mut self,
        cx: &Context,
        stream: &mut StreamAccess<'_>,
        index: usize,
        it: &Message<'_>,
        is_shared: bool,
    ) {
        let (link, block) = (&mut self.links[index], it.headers());
        let is_heartbeat = block.starts_with(b"NATS/1.0 100 ") && it.reply().is_empty();
        let has_missed_some = is_heartbeat && Delivered::read(block).consumer_seq != link.received;
        if !is_shared && (has_missed_some || block == status::CONSUMER_DELETED) {
            // There is nothing left to delete, or the consumer will soon go by itself.
            link.phase = Phase::Down { retry_at: SteadyTime::ZERO };
            return self.drop_link(cx, stream, index, None);
        }
        let flow_request = if is_heartbeat { headers::find(block, b"Nats-Consumer-Stalled") } else { Some(it.reply()) };
        match flow_request {
            // A link answers only on its own consumer's subjects, and nothing that would make that a wildcard.
            Some(flow_request)
                if flow_request
                    .strip_prefix(link.flow_prefix.as_bytes())
                    .is_some_and(|id| !id.is_empty() && id.iter().all(u8::is_ascii_alphanumeric)) =>
            {
                if link.flow_request != flow_request {
                    flow_request.clone_into(&mut link.flow_request);
                    link.answers = 0;
                }
                link.owes_answer = true;
                link.hear(cx.clock());
                self.mark_busy(index);
            }
            None => {
                link.pending = 0;
                link.hear(cx.clock());
                link.show_lag();
                if !link.is_behind() {
                    link.set_error(stream.name(), None);
                }
            }
            Some(_) => {}
        }
    }

    /// Each answer waits for the commit that covers what it confirms.
    pub(super) fn answer_origins(&mut self, cx: &mut Context, stream: &mut StreamAccess<'_>) {
        let Self { busy, links, scratch: [block, _], .. } = self;
        busy.retain(|&index| {
            let link = &mut links[index];
            let has_news = link.takes_acks && link.done != link.confirmed;
            if link.owes_answer && (!link.is_behind() || has_news) {
                block.clear();
                link.done.write(block);
                stream.state.store_mut().require();
                stream.send(
                    cx,
                    OutputKind::Publish,
                    Parts { destination: &link.flow_request, headers: block, ..Parts::default() },
                );
                (link.confirmed, link.owes_answer, link.answers) = (link.done, false, link.answers.saturating_add(1));
                if link.answers > ANSWERS_MAX {
                    link.set_error(stream.name(), Some(ApiError::copying_stalled()));
                }
            }
            link.is_busy = link.is_behind();
            link.is_busy
        });
    }

    /// The copy of the message that [`Sourcing::draft_copy`] was given last.
    #[inline]
    fn drafted<'a>(&'a self, message: &Message<'a>) -> Content<'a> {
        let [subject, headers] = &self.scratch;
        Content { subject, headers, payload: message.payload(), id: 0..0 }
    }

    #[cold]
    fn hold(&mut self, index: usize, command: &Command<'_>) {
        let link = &mut self.links[index];
        // Each link keeps one message, which shows when there is room again.
        if self.held_bytes >= if link.held.is_empty() { HELD_BYTES_MAX } else { HELD_BYTES_ENOUGH } {
            link.phase = Phase::Overrun;
        }
        if matches!(link.phase, Phase::Up) {
            self.held_bytes -= link.held.bytes();
            link.held.push(command);
            self.held_bytes += link.held.bytes();
        }
        self.mark_busy(index);
    }
}
