//! What a stream lends to its parts.

use super::state::StreamState;
use super::subscriptions::Subscriptions;
use crate::jetstream::address::Address;
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::consumer::{Consumer, ConsumerContext, ConsumerId, ConsumerTable, StreamView};
use crate::jetstream::context::Context;
use crate::jetstream::output::{Outbox, OutputKind, Parts};

/// A part that has this can change the stream's state, send and subscribe. It cannot reach the role, the inbox or
/// another part, and it returns to the stream each message that is to be stored or removed.
pub struct StreamAccess<'a> {
    pub address: Address,
    pub account: &'a JetStreamAccount,
    pub state: &'a mut StreamState,
    pub outbox: &'a mut Outbox,
    pub subscriptions: &'a mut Subscriptions,
}

impl StreamAccess<'_> {
    #[inline]
    pub fn name(&self) -> &str {
        &self.state.config().name
    }

    /// Sends an output once everything that it may have observed is durable.
    #[inline]
    pub fn send(&mut self, cx: &mut Context, kind: OutputKind, parts: Parts<'_>) {
        self.outbox.push(&mut cx.outputs, self.state.store().required(), kind, parts);
    }

    pub fn advise(&mut self, cx: &mut Context, advisory: &Advisory<'_>) {
        cx.advise(self.outbox, self.state.store().required(), advisory);
    }

    /// Splits the stream into its consumers and the context that they act in.
    #[inline]
    pub fn lend_to_consumers<'a>(&'a mut self, cx: &'a mut Context) -> (&'a mut ConsumerTable, ConsumerContext<'a>) {
        let (consumers, store, config) = self.state.split_consumers();
        let view = StreamView {
            config,
            account: self.address.account,
            account_name: &self.account.name,
            store,
            deliver_subjects: self.subscriptions.deliver_subjects(),
        };
        (consumers, ConsumerContext::new(view, cx, self.outbox))
    }

    /// Has one consumer handle an event.
    #[inline]
    pub fn with_consumer<T>(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        handle: impl FnOnce(&mut Consumer, &mut ConsumerContext<'_>) -> T,
    ) -> T {
        let (consumers, mut cx) = self.lend_to_consumers(cx);
        consumers.drive(&mut cx, id, handle)
    }
}
