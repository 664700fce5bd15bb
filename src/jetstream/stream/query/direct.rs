//! Answers direct gets, each from one state of the stream. The last message of a subject costs no allocation.

use std::collections::BTreeSet;

use super::lookup::stored_message;
use crate::base::ids::StreamSeq;
use crate::jetstream::api::message::direct::{self, Batch, Position, RESULTS_MAX, Selection};
use crate::jetstream::api::message::status;
use crate::jetstream::context::Context;
use crate::jetstream::output::{Outbox, OutputKind, Parts};
use crate::jetstream::stream::state::StreamState;
use crate::store::{Access, AsOfSearch, Cursor, CursorBuilder, Filter, Found, Store, SubjectPass, Wait, cost};

/// What an answer is charged, besides a unit for every four bytes.
const ANSWER_COST: u32 = 300;

/// Sends an answer to a direct get. The answer waits for every change so far, since it may show a removal.
pub struct Responder<'a> {
    state: &'a mut StreamState,
    outbox: &'a mut Outbox,
    inbox: &'a [u8],
}

impl<'a> Responder<'a> {
    #[inline]
    pub fn new(state: &'a mut StreamState, outbox: &'a mut Outbox, inbox: &'a [u8]) -> Self {
        Self { state, outbox, inbox }
    }

    pub fn send_status(self, cx: &mut Context, headers: &[u8]) {
        self.state.store_mut().require();
        let parts = Parts { destination: self.inbox, headers, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Publish, parts);
    }

    /// Sends a message that has just been read, and returns the bytes of the answer. `at` is its place in a batch.
    #[inline]
    pub fn send_message(self, cx: &mut Context, found: &Found, no_headers: bool, at: Option<Position>) -> usize {
        self.state.store_mut().require();
        let store = self.state.store();
        let (message, headers) = (stored_message(store, found, no_headers), &mut cx.scratch[0]);
        headers.clear();
        if !no_headers {
            direct::write_headers(headers, &self.state.config().name, &message, at);
        }
        let parts = Parts { destination: self.inbox, headers, payload: message.payload, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, store.required(), OutputKind::Publish, parts);
        store.charge(ANSWER_COST + message.payload.len() as u32 / 4);
        self.inbox.len() + headers.len() + message.payload.len()
    }
}

/// A direct get for several messages that is being answered.
pub struct BatchGet {
    /// The request, whose `count` goes down with each message that is sent.
    batch: Batch,
    filter: Filter,
    step: Step,
    position: Position,
    sent_bytes: u64,
    /// The bytes of the answers so far, with the headers that they add.
    output_bytes: usize,
    output_bytes_enough: usize,
}

enum Step {
    Counting(CursorBuilder),
    Reading(Cursor),
    /// Finding each subject's last message; `search` is that of the current subject.
    Gathering {
        pass: SubjectPass,
        search: AsOfSearch,
        seqs: BTreeSet<StreamSeq>,
    },
    Listing(BTreeSet<StreamSeq>),
}

/// What has become of a batch's next message.
pub enum NextInBatch {
    Sent,
    /// The batch has passed over the message, and the stream must remove it.
    Damaged(Found),
    None,
}

/// A limit on bytes may end a page long before its count does.
fn likely_page_len(store: &Store, batch: &Batch, output_bytes_enough: usize) -> u64 {
    let totals = store.totals();
    let mean_bytes = (totals.bytes / totals.messages.max(1)).max(1);
    batch.count.min(batch.bytes_max.min(output_bytes_enough as u64) / mean_bytes + 1)
}

impl BatchGet {
    #[cold]
    pub fn new(store: &Store, batch: Batch, output_bytes_enough: usize) -> Result<Self, Wait> {
        let mut position = Position::default();
        let page_len = likely_page_len(store, &batch, output_bytes_enough);
        let step = match batch.selection {
            Selection::From(seq) => Step::Counting(CursorBuilder::of_page(StreamSeq(seq), page_len)),
            Selection::Since(time) => Step::Counting(CursorBuilder::of_page(store.seq_from_time(time)?, page_len)),
            Selection::Latest { up_to_seq, up_to_time, .. } => {
                let until = match (up_to_time, up_to_seq) {
                    (Some(time), _) => store.seq_from_time(time)?.previous(),
                    (None, 0) => store.totals().last_seq,
                    (None, seq) => StreamSeq(seq),
                };
                position.up_to_seq = Some(until.0);
                Step::Gathering { pass: SubjectPass::default(), search: AsOfSearch::default(), seqs: BTreeSet::new() }
            }
        };
        store.charge(batch.filters.len() as u32 * cost::BLOCK);
        let filter = Filter::new(&batch.filters);
        Ok(Self { batch, filter, step, position, sent_bytes: 0, output_bytes: 0, output_bytes_enough })
    }

    /// Works out which messages the batch has, unless that is done. Returns the status that refuses the batch, if any.
    pub fn select(&mut self, store: &Store) -> Result<Option<&'static [u8]>, Wait> {
        if let Step::Counting(builder) = &mut self.step {
            self.step = Step::Reading(store.build_cursor(builder, &self.filter)?);
        }
        let (Step::Gathering { pass, search, seqs }, Selection::Latest { from, .. }, Some(up_to_seq)) =
            (&mut self.step, self.batch.selection, self.position.up_to_seq)
        else {
            return Ok(None);
        };
        while let Some(id) = store.next_subject(pass, &self.filter)? {
            seqs.extend(store.last_as_of(search, id, StreamSeq(up_to_seq))?.map(|found| found.entry.seq));
            store.charge(cost::REMOVAL);
            if seqs.len() > RESULTS_MAX {
                return Ok(Some(status::TOO_MANY_RESULTS));
            }
            *search = AsOfSearch::default();
            pass.advance();
        }
        if seqs.is_empty() {
            return Ok(Some(status::NO_RESULTS));
        }
        self.step = Step::Listing(seqs.split_off(&StreamSeq(from)));
        Ok(None)
    }

    /// Whether the request's limits and the server's allow another message.
    pub fn has_room(&self) -> bool {
        self.batch.count > 0 && self.sent_bytes < self.batch.bytes_max && self.output_bytes < self.output_bytes_enough
    }

    pub fn has_sent_any(&self) -> bool {
        self.position.last_seq > 0
    }

    /// Call after [`BatchGet::select`].
    pub fn send_next(&mut self, cx: &mut Context, responder: Responder<'_>) -> Result<NextInBatch, Wait> {
        let store = responder.state.store();
        let (next, left) = match &mut self.step {
            Step::Reading(cursor) => (store.peek(cursor, &self.filter)?, cursor.left()),
            Step::Listing(seqs) => (seqs.first().map_or(Ok(None), |&seq| store.find(seq))?, seqs.len() as u64),
            Step::Counting(_) | Step::Gathering { .. } => unreachable!("the messages have been selected"),
        };
        let Some(found) = next else { return Ok(NextInBatch::None) };
        let is_dense = matches!(&self.step, Step::Reading(cursor) if !cursor.is_listed());
        let access = if is_dense { Access::InOrder } else { Access::Single };
        let size = store.read(&found, access)?.map(|stored| stored.content.len() as u64);
        match &mut self.step {
            Step::Reading(cursor) => cursor.pass(found.entry.seq),
            Step::Listing(seqs) => _ = seqs.pop_first(),
            Step::Counting(_) | Step::Gathering { .. } => {}
        }
        self.position.pending = left - 1;
        let Some(size) = size else { return Ok(NextInBatch::Damaged(found)) };
        self.output_bytes += responder.send_message(cx, &found, self.batch.no_headers, Some(self.position));
        self.position.last_seq = found.entry.seq.0;
        self.batch.count -= 1;
        self.sent_bytes += size;
        Ok(NextInBatch::Sent)
    }

    /// Sends the status that ends the batch, or that says that it has no message.
    pub fn send_end(&self, cx: &mut Context, responder: Responder<'_>) {
        if self.has_sent_any() || self.position.up_to_seq.is_some() {
            responder.send_status(cx, &direct::end_of_batch(self.position));
        } else {
            responder.send_status(cx, status::MESSAGE_NOT_FOUND);
        }
    }
}
