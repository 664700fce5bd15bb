//! Stores what origins deliver. A message that the stream refuses is never skipped: it waits, with those behind it.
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
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::ingest::Producer;
use crate::jetstream::stream::ingest::publish::check_size;
use crate::jetstream::stream::{COMMAND_COST, Stream};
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

impl Stream {
    /// The command's subject is the route, and for a stream's output a space and the subject that it shows.
    pub(in super::super) fn receive_copy(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let both = command.message.subject;
        let (destination, subject) =
            memchr::memchr(b' ', both).map_or((both, both), |at| (&both[..at], &both[at + 1..]));
        let command = Command { message: Message { subject, ..command.message }, ..*command };
        self.with_sourcing(|stream, sourcing| stream.dispatch_copy(cx, sourcing, destination, &command))
            .unwrap_or(Ok(()))
    }

    #[inline]
    fn dispatch_copy(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        destination: &[u8],
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let (message, reply) = (&command.message, command.message.reply());
        let Some(listeners) = sourcing.links_by_subject.get(destination) else {
            return self.answer_get_for_origin(cx, sourcing, &Message { subject: destination, ..*message });
        };
        if sourcing.links[listeners[0]].reply_subject.as_bytes() == destination {
            self.receive_grant(cx, sourcing, listeners[0], message);
            return Ok(());
        }
        let connected = || listeners.iter().copied().filter(|&index| sourcing.links[index].is_connected());
        if let Some(index) = connected().find(|&index| reply.starts_with(sourcing.links[index].ack_prefix.as_bytes())) {
            return self.receive_delivery(cx, sourcing, index, command);
        }
        let is_shared = listeners.len() > 1;
        for index in connected().collect::<smallvec::SmallVec<[_; 2]>>() {
            self.receive_status(cx, sourcing, index, message, is_shared);
        }
        Ok(())
    }

    #[inline]
    fn receive_delivery(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        index: usize,
        command: &Command<'_>,
    ) -> Result<(), Wait> {
        let link = &sourcing.links[index];
        let about = AckSubject::parse(&command.message.reply()[link.ack_prefix.len()..]);
        let is_next = |it: &AckSubject| Some(it.consumer_seq) == link.received.checked_add(1);
        let Some(about) = about.filter(|it| is_next(it) && it.stream_seq <= Store::PLACED_SEQ_MAX.0) else {
            self.drop_link(cx, sourcing, index, None);
            return Ok(());
        };
        let is_first_in_line = link.held.is_empty() && matches!(link.phase, Phase::Up);
        if !(is_first_in_line && self.try_to_store(cx, sourcing, index, &command.message, &about)?) {
            sourcing.hold(index, command);
            sourcing.wake_by(next_tick(cx.now));
        }
        let link = &mut sourcing.links[index];
        (link.received, link.pending) = (about.consumer_seq, about.pending);
        link.hear(cx.clock());
        link.show_lag();
        Ok(())
    }

    /// Returns whether the message needs nothing more.
    #[inline]
    fn try_to_store(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        index: usize,
        message: &Message<'_>,
        about: &AckSubject,
    ) -> Result<bool, Wait> {
        let last_seq =
            sourcing.role.pick(self.state.store().totals().last_seq.0, sourcing.links[index].position.span.last_seq());
        // A durable consumer starts again from the last ack that it remembers.
        let outcome =
            if about.stream_seq > last_seq { self.store_copy(cx, sourcing, index, message, about) } else { Ok(()) };
        let link = &mut sourcing.links[index];
        match outcome {
            Ok(()) => {
                link.done = Delivered { consumer_seq: about.consumer_seq, stream_seq: about.stream_seq };
                link.set_error(&self.state.config().name, None);
                Ok(true)
            }
            Err(CommandError::Refused(error)) => {
                link.set_error(&self.state.config().name, Some(error).filter(|error| !is_full(error)));
                Ok(false)
            }
            Err(CommandError::Wait) => Err(Wait),
        }
    }

    #[inline]
    fn store_copy(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        index: usize,
        message: &Message<'_>,
        &AckSubject { stream_seq: seq, time, .. }: &AckSubject,
    ) -> Result<(), CommandError> {
        if sourcing.role == SourcingMode::Mirror {
            self.draft_copy(sourcing, index, message, seq)?;
            let content = sourcing.drafted(message);
            return self.store_message(cx, content, Producer::Mirror(StreamSeq(seq), time)).map(drop);
        }
        let link = &sourcing.links[index];
        let may_be_known = link.copied_until.is_some_and(|until| time <= until);
        if may_be_known && self.state.was_copied(link.key, message.subject, seq, time) {
            self.reserve_in_group(cx.now, sourcing, 0)?;
        } else {
            self.draft_copy(sourcing, index, message, seq)?;
            let content_len = sourcing.drafted(message).len();
            self.reserve_in_group(cx.now, sourcing, content_len)?;
            self.store_message(cx, sourcing.drafted(message), Producer::Source)?;
        }
        let link = &mut sourcing.links[index];
        link.position.span.extend(seq, time);
        link.gauge.seq.store(seq, Relaxed);
        sourcing.note_moved(index);
        Ok(())
    }

    /// Works out the subject and the headers of a copy. What a broker has added never makes a message too large: it does
    /// not count against `max_msg_size`, and a copy that could not be stored with its source's header goes without.
    #[inline]
    fn draft_copy(
        &mut self,
        sourcing: &mut Sourcing,
        index: usize,
        message: &Message<'_>,
        seq: u64,
    ) -> Result<(), CommandError> {
        let is_beyond = |max| source_wire::published_len(message.headers()) + message.payload().len() > max;
        refuse_if(usize::try_from(self.state.config().max_msg_size).is_ok_and(is_beyond), ApiError::message_too_large)?;
        let (link, [renamed, block]) = (&sourcing.links[index], &mut sourcing.scratch);
        if !link.renamings.iter().any(|renaming| renaming.apply(message.subject, &mut self.ingest.rng, renamed)) {
            message.subject.clone_into(renamed);
        }
        let identity = &link.position.identity;
        let own = SourceHeader::Own(Provenance { label: &link.label, seq, subject: message.subject, identity });
        source_wire::write_copied_headers(block, message.headers(), sourcing.role.pick(SourceHeader::Kept, own));
        let content = sourcing.drafted(message);
        let fits = check_size(&content, -1).is_ok()
            && self.state.store().size_of(content.len(), true) <= self.ingest.bytes_max;
        if !fits && sourcing.role == SourcingMode::Source {
            source_wire::write_copied_headers(&mut sourcing.scratch[1], message.headers(), SourceHeader::Dropped);
        }
        Ok(())
    }

    /// Tries the messages that wait.
    pub(super) fn store_held(&mut self, cx: &mut Context, sourcing: &mut Sourcing) {
        for place in 0..sourcing.busy.len() {
            let index = sourcing.busy[place];
            let mut held = std::mem::take(&mut sourcing.links[index].held);
            sourcing.held_bytes -= held.bytes();
            while let Some(Command { message, .. }) = held.front()
                && let Some(about) = AckSubject::parse(&message.reply()[sourcing.links[index].ack_prefix.len()..])
                && self.state.store().spend(COMMAND_COST).and_then(|()| self.catch_up(cx)).is_ok()
                && matches!(self.try_to_store(cx, sourcing, index, &message, &about), Ok(true))
            {
                held.pop();
            }
            sourcing.held_bytes += held.bytes();
            let link = &mut sourcing.links[index];
            link.show_lag();
            if !held.is_empty() {
                link.held = held;
            } else if link.has_dropped_some() && sourcing.held_bytes < HELD_BYTES_MAX {
                self.drop_link(cx, sourcing, index, None);
            }
        }
        // The others get their turn at the room that comes next.
        if sourcing.busy.len() > 1 {
            sourcing.busy.rotate_left(1);
        }
    }

    /// A status on a subject that several consumers share may be another's.
    fn receive_status(
        &mut self,
        cx: &Context,
        sourcing: &mut Sourcing,
        index: usize,
        it: &Message<'_>,
        is_shared: bool,
    ) {
        let (link, block) = (&mut sourcing.links[index], it.headers());
        let is_heartbeat = block.starts_with(b"NATS/1.0 100 ") && it.reply().is_empty();
        let has_missed_some = is_heartbeat && Delivered::read(block).consumer_seq != link.received;
        if !is_shared && (has_missed_some || block == status::CONSUMER_DELETED) {
            // There is nothing left to delete, or the consumer will soon go by itself.
            link.phase = Phase::Down { retry_at: SteadyTime::ZERO };
            return self.drop_link(cx, sourcing, index, None);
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
                sourcing.mark_busy(index);
            }
            None => {
                link.pending = 0;
                link.hear(cx.clock());
                link.show_lag();
                if !link.is_behind() {
                    link.set_error(&self.state.config().name, None);
                }
            }
            Some(_) => {}
        }
    }

    /// Each answer waits for the commit that covers what it confirms.
    pub(super) fn answer_origins(&mut self, cx: &mut Context, sourcing: &mut Sourcing) {
        let Sourcing { busy, links, scratch: [block, _], .. } = sourcing;
        busy.retain(|&index| {
            let link = &mut links[index];
            let has_news = link.takes_acks && link.done != link.confirmed;
            if link.owes_answer && (!link.is_behind() || has_news) {
                block.clear();
                link.done.write(block);
                self.state.store_mut().require();
                self.send(
                    cx,
                    OutputKind::Publish,
                    Parts { destination: &link.flow_request, headers: block, ..Parts::default() },
                );
                (link.confirmed, link.owes_answer, link.answers) = (link.done, false, link.answers.saturating_add(1));
                if link.answers > ANSWERS_MAX {
                    link.set_error(&self.state.config().name, Some(ApiError::copying_stalled()));
                }
            }
            link.is_busy = link.is_behind();
            link.is_busy
        });
    }
}

impl Sourcing {
    /// The copy of the message that [`Stream::draft_copy`] was given last.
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
