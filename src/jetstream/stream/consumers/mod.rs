//! The stream's side of its consumers. What a consumer does is in [`crate::jetstream::consumer`].
//!
//! The stream routes each command to its consumer, shares its slice of the turn between consumers, logs their changes,
//! and carries out the removals that they return.

mod commands;
mod feeding;
mod manage;
mod serve;

use super::Stream;
use crate::jetstream::api::ApiError;
use crate::jetstream::consumer::{Consumer, ConsumerContext, ConsumerId, ConsumerTable, Removal, StreamView};
use crate::jetstream::context::Context;

impl Stream {
    pub(super) fn find_consumer(&self, name: &str) -> Result<ConsumerId, ApiError> {
        self.state.consumers().find(name.as_bytes()).ok_or_else(ApiError::consumer_not_found)
    }

    /// Splits the stream into its consumers and the context that they act in.
    #[inline]
    pub(super) fn lend_to_consumers<'a>(
        &'a mut self,
        cx: &'a mut Context,
    ) -> (&'a mut ConsumerTable, ConsumerContext<'a>) {
        let (consumers, store, config) = self.state.split_consumers();
        let view = StreamView {
            config,
            account: self.address.account,
            account_name: &self.js_account.name,
            store,
            deliver_subjects: self.subscriptions.deliver_subjects(),
        };
        (consumers, ConsumerContext::new(view, cx, &mut self.outbox))
    }

    /// Has one consumer handle an event.
    #[inline]
    pub(super) fn with_consumer<T>(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        handle: impl FnOnce(&mut Consumer, &mut ConsumerContext<'_>) -> T,
    ) -> T {
        let (consumers, mut cx) = self.lend_to_consumers(cx);
        consumers.drive(&mut cx, id, handle)
    }

    #[inline]
    fn remove_for_consumer(&mut self, cx: &mut Context, removal: Option<Removal>) {
        match removal {
            None => {}
            Some(Removal::Release(found)) => self.release_message(cx, &found),
            Some(Removal::Damaged(found)) => self.remove_damaged(cx, &found),
        }
    }
}
