//! Whether a stream has asked its publishers to pause, and what each has sent since.

use crate::base::ids::ConnAddr;
use crate::jetstream::address::Address;
use crate::jetstream::context::Context;
use crate::rings::Senders;

/// Senders are counted only while the stream is congested, and none is held once it is not.
#[derive(Default)]
pub struct Congestion {
    is_congested: bool,
    senders: Senders,
}

impl Congestion {
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Tells the host of a change.
    #[inline]
    pub fn set(&mut self, cx: &Context, stream: Address, is_congested: bool) {
        if std::mem::replace(&mut self.is_congested, is_congested) != is_congested {
            cx.host.set_congested(stream, is_congested);
            self.senders.release(&cx.limits.rings.sender_holds, stream.conn());
        }
    }

    /// Counts a command that has come all the same. Its sender is held if it has sent too much.
    pub fn count(&mut self, cx: &Context, stream: Address, sender: ConnAddr, bytes: usize, is_delivery: bool) {
        self.senders.add(&cx.limits.rings.sender_holds, sender, stream.conn(), bytes, is_delivery);
    }
}
