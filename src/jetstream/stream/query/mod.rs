//! Reads a stream without a consumer: gets, direct gets and the stream's info.
//!
//! The submodules only read. A message that they find damaged goes back to the stream, which removes it and asks again.

mod direct;
mod info;
mod lookup;

pub use self::direct::BatchGet;
use self::direct::{NextInBatch, Responder};
pub use self::info::{DetailListing, rough_state_info, state_info};
pub use self::lookup::stored_message;
use super::{Stage, Stream};
use crate::jetstream::api::message::direct::{self as wire, DirectGet};
use crate::jetstream::api::message::status;
use crate::jetstream::api::response::{StreamDetails, StreamInfo};
use crate::jetstream::api::{Lookup, StreamQuery};
use crate::jetstream::context::Context;
use crate::protocol::Message;
use crate::rings::Hold;
use crate::store::{Access, Found, Store, Wait};

impl Stream {
    /// Finds a message and reads it, for [`stored_message`].
    pub(super) fn look_up(&mut self, cx: &mut Context, lookup: &Lookup) -> Result<Option<Found>, Wait> {
        self.find_whole(cx, |store, stage| lookup::search(store, stage, lookup))
    }

    /// A damaged message is lost, and the search starts again without it.
    #[inline]
    fn find_whole(
        &mut self,
        cx: &mut Context,
        search: impl Fn(&mut Store, &mut Stage) -> Result<Option<Found>, Wait>,
    ) -> Result<Option<Found>, Wait> {
        while let Some(found) = search(self.state.store_mut(), &mut self.stage)? {
            if self.state.store().read(&found, Access::Single)?.is_some() {
                return Ok(Some(found));
            }
            self.stage = Stage::Start;
            self.remove_damaged(cx, &found);
        }
        Ok(None)
    }

    pub(super) fn get_directly(&mut self, cx: &mut Context, request: &Message<'_>) -> Result<(), Wait> {
        let inbox = request.reply();
        if inbox.is_empty() {
            return Ok(());
        }
        if matches!(self.stage, Stage::Serving(_)) {
            return self.serve_batch(cx, inbox);
        }
        let (found, no_headers) = match wire::parse(request.subject, request.headers(), request.payload()) {
            Ok(DirectGet::Last(subject)) => (self.find_whole(cx, |store, _| lookup::last_on(store, subject))?, false),
            Ok(DirectGet::One(get)) => (self.look_up(cx, &get.lookup)?, get.no_headers),
            Ok(DirectGet::Many(batch)) => {
                let batch = BatchGet::new(self.state.store(), batch, cx.limits.direct_batch_bytes_enough)?;
                self.stage = Stage::Serving(Box::new(batch));
                return self.serve_batch(cx, inbox);
            }
            Err(refusal) => {
                self.responder(inbox).send_status(cx, refusal);
                return Ok(());
            }
        };
        match found {
            Some(found) => _ = self.responder(inbox).send_message(cx, &found, no_headers, None),
            None => self.responder(inbox).send_status(cx, status::MESSAGE_NOT_FOUND),
        }
        Ok(())
    }

    #[inline]
    fn responder<'a>(&'a mut self, inbox: &'a [u8]) -> Responder<'a> {
        Responder::new(&mut self.state, &mut self.outbox, inbox)
    }

    fn serve_batch(&mut self, cx: &mut Context, inbox: &[u8]) -> Result<(), Wait> {
        let Stage::Serving(mut batch) = std::mem::take(&mut self.stage) else { unreachable!("the batch has begun") };
        let outcome = self.send_batch(cx, inbox, &mut batch);
        if outcome.is_err() {
            self.stage = Stage::Serving(batch);
        }
        outcome
    }

    /// Sends a batch no faster than the stream's outputs leave.
    fn send_batch(&mut self, cx: &mut Context, inbox: &[u8], batch: &mut BatchGet) -> Result<(), Wait> {
        if let Some(refusal) = batch.select(self.state.store())? {
            self.responder(inbox).send_status(cx, refusal);
            return Ok(());
        }
        while batch.has_room() {
            self.state.store().spend(0)?;
            self.wait_for_output_room(cx)?;
            if self.hold(cx) == Some(Hold::Shed) && batch.has_sent_any() {
                break;
            }
            match batch.send_next(cx, self.responder(inbox))? {
                NextInBatch::Sent => {}
                NextInBatch::Damaged(found) => self.remove_damaged(cx, &found),
                NextInBatch::None => break,
            }
        }
        batch.send_end(cx, self.responder(inbox));
        Ok(())
    }

    pub(super) fn info(&mut self, cx: &Context) -> Result<StreamInfo, Wait> {
        Ok(StreamInfo {
            state: state_info(&mut self.state)?,
            config: (**self.state.config()).clone(),
            created: self.state.created(),
            domain: cx.host.domain().into(),
            origins: self.gauges().read(self.state.config(), cx.time_of_day()),
            ts: cx.time_of_day(),
        })
    }

    pub(super) fn describe(&mut self, cx: &Context, query: &StreamQuery) -> Result<StreamDetails, Wait> {
        let info = self.info(cx)?;
        if !self.is_midway() {
            self.stage = Stage::Describing(DetailListing::new(self.state.store(), query, &info.state));
        }
        let Stage::Describing(listing) = &mut self.stage else { unreachable!("the request has one stage") };
        listing.complete(self.state.store(), query, info)
    }
}
