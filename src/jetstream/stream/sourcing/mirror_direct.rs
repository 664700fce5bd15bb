//! `mirror_direct`: a mirror answers the direct gets for its origin while its account has no stream of that name.
//!
//! An origin that is there answers for itself, so a client reads what it has written.

use std::sync::atomic::Ordering::Relaxed;

use super::link::Link;
use super::next_tick;
use crate::base::time::SteadyTime;
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::message::{direct, status};
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::access::StreamAccess;
use crate::protocol::Message;

/// A mirror starts to answer once it is this close to its origin.
const LAG_MAX: u64 = 10;

#[derive(Default)]
pub struct MirrorDirect {
    /// The origin whose direct gets the mirror has claimed and subscribed to.
    origin: Option<String>,
}

impl MirrorDirect {
    /// Starts or stops answering for the origin of `link`. Returns when to look again, if the mirror cannot start yet.
    pub fn review(&mut self, cx: &Context, stream: &mut StreamAccess<'_>, link: &Link) -> Option<SteadyTime> {
        if stream.state.config().mirror.is_none() || !stream.state.config().mirror_direct {
            return None;
        }
        let (account, origin) = (stream.address.account, &link.source.name);
        if cx.host.stream_config(account, origin).is_some() {
            self.stop(&*cx.host, stream);
        } else if self.origin.is_none() {
            let has_copied = link.is_connected() || stream.state.store().totals().last_seq.0 > 0;
            if !(has_copied && link.gauge.lag.load(Relaxed) < LAG_MAX && cx.host.claim_direct_gets(account, origin)) {
                return Some(next_tick(cx.now));
            }
            for filter in direct::filters(origin) {
                stream.subscriptions.open(&*cx.host, filter, CommandKind::Copy);
            }
            self.origin = Some(origin.clone());
        }
        None
    }

    pub fn stop(&mut self, host: &dyn Host, stream: &mut StreamAccess<'_>) {
        if let Some(origin) = self.origin.take() {
            for filter in direct::filters(&origin) {
                stream.subscriptions.close_one(host, &filter, CommandKind::Copy);
            }
            host.release_direct_gets(stream.address.account, origin);
        }
    }

    /// Takes a message that is for no link, and returns whether the stream is to answer it as a direct get. The message
    /// may also be for a link that has disconnected. A get that `is_midway` is always finished.
    pub fn handle_message(
        &mut self,
        cx: &mut Context,
        stream: &mut StreamAccess<'_>,
        message: &Message<'_>,
        is_midway: bool,
    ) -> bool {
        let Some(origin) = self.origin.as_ref().filter(|_| message.subject.starts_with(b"$JS.API.DIRECT.GET.")) else {
            return false;
        };
        let Some(config) = cx.host.stream_config(stream.address.account, origin).filter(|_| !is_midway) else {
            return true;
        };
        // The origin is back. It has had this request too, if it takes any.
        if !config.allow_direct {
            let parts = Parts { destination: message.reply(), headers: status::UNAVAILABLE, ..Parts::default() };
            cx.outputs.push(OutputKind::Publish, parts);
        }
        self.stop(&*cx.host, stream);
        false
    }
}
