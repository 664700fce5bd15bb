//! Answers direct gets, each from one state of the stream. The last message of a subject costs no allocation.

use std::collections::BTreeSet;

use super::lookup::stored_message;
use crate::base::ids::StreamSeq;
use crate::jetstream::api::message::direct::{self, Batch, DirectGet, Position, RESULTS_MAX, Selection};
use crate::jetstream::api::message::status;
use crate::jetstream::context::Context;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::{Stage, Stream};
use crate::protocol::Message;
use crate::rings::Hold;
use crate::store::{Access, AsOfSearch, Cursor, CursorBuilder, Filter, Found, SubjectPass, Wait, cost};

/// What an answer is charged, besides a unit for every four bytes.
const ANSWER_COST: u32 = 300;

/// A request for several messages that is being answered.
pub struct Serving {
    batch: Batch,
    filter: Filter,
    step: Step,
    position: Position,
    sent_bytes: u64,
    /// With the headers that the answers add.
    output_bytes: usize,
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

impl Stream {
    pub(in crate::jetstream::stream) fn get_directly(
        &mut self,
        cx: &mut Context,
        request: &Message<'_>,
    ) -> Result<(), Wait> {
        let destination = request.reply();
        if destination.is_empty() {
            return Ok(());
        }
        if !matches!(self.stage, Stage::Serving(_)) {
            let (found, no_headers) = match direct::parse(request.subject, request.headers(), request.payload()) {
                Ok(DirectGet::Last(subject)) => (self.look_up_last(cx, subject)?, false),
                Ok(DirectGet::One(get)) => (self.look_up(cx, &get.lookup)?, get.no_headers),
                Ok(DirectGet::Many(batch)) => return self.begin_batch(cx, destination, batch),
                Err(refusal) => return self.conclude(cx, destination, refusal),
            };
            let Some(found) = found else { return self.conclude(cx, destination, status::MESSAGE_NOT_FOUND) };
            self.send_stored(cx, destination, &found, no_headers, None);
            return Ok(());
        }
        self.serve_batch(cx, destination)
    }

    fn conclude(&mut self, cx: &mut Context, destination: &[u8], status: &[u8]) -> Result<(), Wait> {
        self.state.store_mut().require();
        self.send_status(cx, destination, status);
        Ok(())
    }

    /// Sends a message that has just been read, and returns the bytes of the answer.
    #[inline]
    fn send_stored(
        &mut self,
        cx: &mut Context,
        destination: &[u8],
        found: &Found,
        is_bare: bool,
        at: Option<Position>,
    ) -> usize {
        self.state.store_mut().require();
        let (message, headers) = (stored_message(self.state.store(), found, is_bare), &mut cx.scratch[0]);
        headers.clear();
        if !is_bare {
            direct::write_headers(headers, &self.state.config().name, &message, at);
        }
        let parts = Parts { destination, headers, payload: message.payload, ..Parts::default() };
        self.outbox.push(&mut cx.outputs, self.state.store().required(), OutputKind::Publish, parts);
        self.state.store().charge(ANSWER_COST + message.payload.len() as u32 / 4);
        destination.len() + headers.len() + message.payload.len()
    }

    #[cold]
    fn begin_batch(&mut self, cx: &mut Context, destination: &[u8], batch: Batch) -> Result<(), Wait> {
        let mut position = Position::default();
        let page_len = self.likely_page_len(cx, &batch);
        let step = match batch.selection {
            Selection::From(seq) => Step::Counting(CursorBuilder::of_page(StreamSeq(seq), page_len)),
            Selection::Since(time) => {
                Step::Counting(CursorBuilder::of_page(self.state.store().seq_from_time(time)?, page_len))
            }
            Selection::Latest { up_to_seq, up_to_time, .. } => {
                let until = match (up_to_time, up_to_seq) {
                    (Some(time), _) => self.state.store().seq_from_time(time)?.previous(),
                    (None, 0) => self.state.store().totals().last_seq,
                    (None, seq) => StreamSeq(seq),
                };
                position.up_to_seq = Some(until.0);
                Step::Gathering { pass: SubjectPass::default(), search: AsOfSearch::default(), seqs: BTreeSet::new() }
            }
        };
        self.state.store().charge(batch.filters.len() as u32 * cost::BLOCK);
        let filter = Filter::new(&batch.filters);
        self.stage =
            Stage::Serving(Box::new(Serving { batch, filter, step, position, sent_bytes: 0, output_bytes: 0 }));
        self.serve_batch(cx, destination)
    }

    /// A limit on bytes may end a page long before its count does.
    fn likely_page_len(&self, cx: &Context, batch: &Batch) -> u64 {
        let totals = self.state.store().totals();
        let mean_bytes = (totals.bytes / totals.messages.max(1)).max(1);
        let bytes_max = batch.bytes_max.min(cx.limits.direct_batch_bytes_enough as u64);
        batch.count.min(bytes_max / mean_bytes + 1)
    }

    fn serve_batch(&mut self, cx: &mut Context, destination: &[u8]) -> Result<(), Wait> {
        let Stage::Serving(mut serving) = std::mem::take(&mut self.stage) else { unreachable!("it was begun") };
        match self.send_batch(cx, destination, &mut serving) {
            Ok(Some(refusal)) => self.conclude(cx, destination, refusal),
            Ok(None) => self.conclude(cx, destination, &direct::end_of_batch(serving.position)),
            Err(Wait) => {
                self.stage = Stage::Serving(serving);
                Err(Wait)
            }
        }
    }

    /// Returns the status that takes the place of the batch, if it is refused or empty.
    fn send_batch(
        &mut self,
        cx: &mut Context,
        destination: &[u8],
        serving: &mut Serving,
    ) -> Result<Option<&'static [u8]>, Wait> {
        if let Step::Counting(builder) = &mut serving.step {
            serving.step = Step::Reading(self.state.store().build_cursor(builder, &serving.filter)?);
        }
        if let Some(refusal) = self.gather(serving)? {
            return Ok(Some(refusal));
        }
        while serving.batch.count > 0
            && serving.sent_bytes < serving.batch.bytes_max
            && serving.output_bytes < cx.limits.direct_batch_bytes_enough
        {
            self.state.store().spend(0)?;
            self.wait_for_output_room(cx)?;
            if self.hold(cx) == Some(Hold::Shed) && serving.position.last_seq > 0 {
                break;
            }
            let (next, left) = match &mut serving.step {
                Step::Reading(cursor) => (self.state.store().peek(cursor, &serving.filter)?, cursor.left()),
                Step::Listing(seqs) => {
                    (seqs.first().map_or(Ok(None), |&seq| self.state.store().find(seq))?, seqs.len() as u64)
                }
                Step::Counting(_) | Step::Gathering { .. } => unreachable!("its messages are known"),
            };
            let Some(found) = next else { break };
            let is_dense = matches!(&serving.step, Step::Reading(cursor) if !cursor.is_listed());
            let access = if is_dense { Access::InOrder } else { Access::Single };
            let size = self.state.store().read(&found, access)?.map(|stored| stored.content.len() as u64);
            match &mut serving.step {
                Step::Reading(cursor) => cursor.pass(found.entry.seq),
                Step::Listing(seqs) => _ = seqs.pop_first(),
                Step::Counting(_) | Step::Gathering { .. } => {}
            }
            serving.position.pending = left - 1;
            let Some(size) = size else {
                self.remove_damaged(cx, &found);
                continue;
            };
            serving.output_bytes +=
                self.send_stored(cx, destination, &found, serving.batch.no_headers, Some(serving.position));
            (serving.position.last_seq, serving.batch.count) = (found.entry.seq.0, serving.batch.count - 1);
            serving.sent_bytes += size;
        }
        let is_empty = serving.position.last_seq == 0 && serving.position.up_to_seq.is_none();
        Ok(is_empty.then_some(status::MESSAGE_NOT_FOUND))
    }

    fn gather(&mut self, serving: &mut Serving) -> Result<Option<&'static [u8]>, Wait> {
        let (Step::Gathering { pass, search, seqs }, Selection::Latest { from, .. }, Some(up_to_seq)) =
            (&mut serving.step, serving.batch.selection, serving.position.up_to_seq)
        else {
            return Ok(None);
        };
        while let Some(id) = self.state.store().next_subject(pass, &serving.filter)? {
            seqs.extend(self.state.store().last_as_of(search, id, StreamSeq(up_to_seq))?.map(|found| found.entry.seq));
            self.state.store().charge(cost::REMOVAL);
            if seqs.len() > RESULTS_MAX {
                return Ok(Some(status::TOO_MANY_RESULTS));
            }
            *search = AsOfSearch::default();
            pass.advance();
        }
        if seqs.is_empty() {
            return Ok(Some(status::NO_RESULTS));
        }
        serving.step = Step::Listing(seqs.split_off(&StreamSeq(from)));
        Ok(None)
    }
}
