//! The stream's side of its mirror or its sources: it gives [`Sourcing`] its turn, and stores the copies.

use super::sourcing::{Delivery, Received, Sourcing};
use super::{COMMAND_COST, Stream};
use crate::base::time::SteadyTime;
use crate::jetstream::api::StreamConfig;
use crate::jetstream::catalog::lineage::SourceStatuses;
use crate::jetstream::context::{Command, Context};
use crate::jetstream::host::Host;
use crate::store::Wait;

impl Stream {
    /// Lends the links to `act`, if the stream has ever had an origin.
    #[inline]
    fn with_sourcing<T>(&mut self, act: impl FnOnce(&mut Self, &mut Sourcing) -> T) -> Option<T> {
        let mut sourcing = self.sourcing.take()?;
        let outcome = act(self, &mut sourcing);
        self.sourcing = Some(sourcing);
        Some(outcome)
    }

    /// Takes a message that has come on one of the subjects of the links.
    pub(super) fn receive_copy(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        let is_midway = self.is_midway();
        let receive = |stream: &mut Self, sourcing: &mut Sourcing| {
            match sourcing.receive(cx, &mut stream.access(), command, is_midway) {
                Received::Nothing => {}
                Received::DirectGet(get) => stream.get_directly(cx, &get)?,
                Received::Delivery(delivery) => {
                    let is_done = stream.store_copy(cx, sourcing, &delivery)?;
                    sourcing.finish_delivery(cx, &delivery, is_done);
                }
            }
            Ok(())
        };
        self.with_sourcing(receive).unwrap_or(Ok(()))
    }

    /// Returns whether the delivery needs nothing more.
    #[inline]
    fn store_copy(&mut self, cx: &mut Context, sourcing: &mut Sourcing, delivery: &Delivery<'_>) -> Result<bool, Wait> {
        let outcome = match sourcing.prepare_copy(&mut self.state, &mut self.ingest, cx.now, delivery) {
            Ok(Some((content, producer))) => self.store_message(cx, content, producer).map(drop),
            other => other.map(drop),
        };
        sourcing.handle_outcome(&self.state.config().name, delivery, outcome)
    }

    /// Does what is due, if the stream `is_ready`: caught up, with no command midway. Returns whether it still is.
    #[inline]
    pub(super) fn run_sourcing(&mut self, cx: &mut Context, is_ready: bool) -> bool {
        let run = |stream: &mut Self, sourcing: &mut Sourcing| {
            if !is_ready {
                sourcing.postpone(cx.now);
                return false;
            }
            stream.store_held(cx, sourcing);
            sourcing.run(cx, &mut stream.access());
            stream.catch_up(cx).is_ok()
        };
        self.with_sourcing(run).unwrap_or(is_ready)
    }

    /// Tries the deliveries again that the stream could not take when they came.
    fn store_held(&mut self, cx: &mut Context, sourcing: &mut Sourcing) {
        sourcing.for_each_held(|sourcing, mut held| {
            while let Some(delivery) = sourcing.first_of(&held)
                && self.state.store().spend(COMMAND_COST).and_then(|()| self.catch_up(cx)).is_ok()
                && matches!(self.store_copy(cx, sourcing, &delivery), Ok(true))
            {
                held.pop();
            }
            sourcing.return_held(cx, &mut self.access(), held);
        });
    }

    /// Must come before anything but a mirror or a source touches the store, and before the end of a turn.
    #[inline]
    pub(super) fn pause_sourcing(&mut self) {
        if let Some(sourcing) = &mut self.sourcing {
            sourcing.close_group(&mut self.state);
        }
    }

    /// Logs how far a mirror has come, if `new` promotes it. Call it before `new` is logged: if a crash kept that config
    /// without the position, a source of the same origin would copy every message again.
    pub(super) fn prepare_promotion(&mut self, new: &StreamConfig) {
        let is_promotion = self.state.config().mirror.is_some() && new.mirror.is_none();
        if let Some(sourcing) = self.sourcing.as_ref().filter(|_| is_promotion) {
            sourcing.log_end_of_mirror(&mut self.state);
        }
    }

    /// Brings the links into line with the config.
    pub(super) fn follow_origins(&mut self, host: &dyn Host) {
        if !self.state.config().origins().is_empty() || !self.state.positions().is_empty() {
            self.sourcing.get_or_insert_with(Sourcing::new);
        }
        self.with_sourcing(|stream, sourcing| sourcing.follow_config(host, &mut stream.access()));
    }

    /// A stream that has been dormant has missed whatever its origins sent, so it asks them again.
    pub(super) fn reconnect_origins(&mut self, host: &dyn Host) {
        // A restore may have brought positions.
        self.follow_origins(host);
        self.with_sourcing(|stream, sourcing| sourcing.reconnect(host, &mut stream.access()));
    }

    pub(super) fn end_sourcing(&mut self, cx: &mut Context) {
        self.with_sourcing(|stream, sourcing| sourcing.end(cx, &mut stream.access()));
    }

    pub(super) fn sourcing_deadline(&self) -> Option<SteadyTime> {
        self.sourcing.as_ref()?.deadline()
    }

    pub(super) fn gauges(&self) -> SourceStatuses {
        self.sourcing.as_deref().map(Sourcing::gauges).unwrap_or_default()
    }
}
