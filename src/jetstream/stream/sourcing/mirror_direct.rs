//! `mirror_direct`: a mirror answers the direct gets for its origin while its account has no stream of that name.
//!
//! An origin that is there answers for itself, so a client reads what it has written.

use std::sync::atomic::Ordering::Relaxed;

use super::{Sourcing, next_tick};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::message::{direct, status};
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::Stream;
use crate::protocol::Message;
use crate::store::Wait;

/// A mirror starts to answer once it is this close to its origin.
const LAG_MAX: u64 = 10;

impl Stream {
    pub(super) fn review_mirror_direct(&mut self, cx: &Context, sourcing: &mut Sourcing) {
        let Some(link) = sourcing
            .links
            .first()
            .filter(|_| self.state.config().mirror.is_some() && self.state.config().mirror_direct)
        else {
            return;
        };
        let (account, origin) = (self.address.account, &link.source.name);
        let has_copied = link.is_connected() || self.state.store().totals().last_seq.0 > 0;
        if cx.host.stream_config(account, origin).is_some() {
            return self.stop_mirror_direct(&*cx.host, sourcing);
        } else if sourcing.answers_gets_for.is_some() {
            return;
        }
        if has_copied && link.gauge.lag.load(Relaxed) < LAG_MAX && cx.host.claim_direct_gets(account, origin) {
            direct::filters(origin)
                .into_iter()
                .for_each(|filter| self.subscriptions.open(&*cx.host, filter, CommandKind::Copy));
            sourcing.answers_gets_for = Some(origin.clone());
        } else {
            sourcing.wake_by(next_tick(cx.now));
        }
    }

    pub(super) fn stop_mirror_direct(&mut self, host: &dyn Host, sourcing: &mut Sourcing) {
        if let Some(origin) = sourcing.answers_gets_for.take() {
            direct::filters(&origin)
                .iter()
                .for_each(|filter| self.subscriptions.close_one(host, filter, CommandKind::Copy));
            host.release_direct_gets(self.address.account, origin);
        }
    }

    /// Takes whatever is for no link. That may also be for one that has hung up.
    pub(super) fn answer_get_for_origin(
        &mut self,
        cx: &mut Context,
        sourcing: &mut Sourcing,
        get: &Message<'_>,
    ) -> Result<(), Wait> {
        let Some(origin) =
            sourcing.answers_gets_for.as_ref().filter(|_| get.subject.starts_with(b"$JS.API.DIRECT.GET."))
        else {
            return Ok(());
        };
        let Some(config) = cx.host.stream_config(self.address.account, origin).filter(|_| !self.is_midway()) else {
            return self.get_directly(cx, get);
        };
        // The origin is back. It has had this request too, if it takes any.
        if !config.allow_direct {
            cx.outputs.push(
                OutputKind::Publish,
                Parts { destination: get.reply(), headers: status::UNAVAILABLE, ..Parts::default() },
            );
        }
        self.stop_mirror_direct(&*cx.host, sourcing);
        Ok(())
    }
}
