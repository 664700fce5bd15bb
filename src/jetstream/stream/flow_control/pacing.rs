//! Keeps a stream from making outputs faster than they are taken, and from taking in more than it can work through.
//!
//! Nothing is dropped to that end. A stream whose outputs back up takes no command, so its own inbox fills and its
//! senders pause in their turn.

use super::inbox;
use crate::base::time::{MILLISECOND, Nanos};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::ApiError;
use crate::jetstream::context::{Command, Context};
use crate::jetstream::stream::Stream;
use crate::rings::Hold;
use crate::store::Wait;

/// Beyond either of these, the stream's publishers pause.
pub const UNWRITTEN_BYTES_ENOUGH: usize = 8 << 20;
const INBOX_BYTES_ENOUGH: usize = 1 << 20;
/// With this much unsent, the stream takes no further command.
const OUTPUT_BYTES_ENOUGH: usize = 16 << 20;
/// Nobody says when a reader has caught up or the catalog has decided, so whoever waits for that looks this often.
pub const PACING_POLL: Nanos = MILLISECOND;

impl Stream {
    /// Waits while its outputs have backed up, here or in a stream that captures them.
    #[inline]
    pub(in crate::jetstream::stream) fn wait_for_output_room(&mut self, cx: &Context) -> Result<(), Wait> {
        if self.outbox.bytes() + cx.outputs.ready_bytes() > OUTPUT_BYTES_ENOUGH {
            return Err(self.retry_soon(cx));
        }
        self.wait_for_receivers(cx)
    }

    #[inline]
    pub(in crate::jetstream::stream) fn wait_for_receivers(&mut self, cx: &Context) -> Result<(), Wait> {
        if matches!(self.hold(cx), Some(Hold::WaitFor(_))) { Err(self.retry_soon(cx)) } else { Ok(()) }
    }

    #[cold]
    pub(in crate::jetstream::stream) fn retry_soon(&mut self, cx: &Context) -> Wait {
        self.retry_at = Some(cx.now + PACING_POLL);
        Wait
    }

    #[inline]
    pub(in crate::jetstream::stream) fn hold(&self, cx: &Context) -> Option<Hold> {
        cx.limits.rings.sender_holds.hold_on(self.address.conn())
    }

    /// Refuses a request whose answer would feed a cycle of streams that has run away. Returns whether it did.
    #[inline]
    pub(in crate::jetstream::stream) fn refuse_in_runaway_cycle(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
    ) -> bool {
        let feeds_cycle = matches!(command.kind, CommandKind::DirectGet | CommandKind::Request)
            && self.hold(cx) == Some(Hold::Shed)
            && cx.host.is_captured(cx.shard(), self.address.account, command.message.reply());
        if !feeds_cycle {
            return false;
        }
        self.refuse_command(
            cx,
            command,
            &ApiError::store_failed("its outputs come back faster than it can store them"),
        );
        true
    }

    /// What waits to be carried out or to be written.
    pub fn backlog_bytes(&self) -> usize {
        self.inbox.bytes() + self.state.store().unwritten_bytes()
    }

    #[cold]
    pub fn refuse_overload(&self, cx: &mut Context, command: &Command<'_>) {
        if !command.message.reply().is_empty() {
            self.refuse_command(cx, command, &ApiError::too_many_requests());
        }
    }

    /// For a command that has come although the stream is congested. Its sender is held if it has sent too many.
    #[cold]
    pub(in crate::jetstream::stream) fn count_sender(&mut self, cx: &Context, command: &Command<'_>) {
        let is_delivery = command.kind == CommandKind::Copy || command.message.reply().starts_with(b"$JS.ACK.");
        self.congestion.count(cx, self.address, command.conn, inbox::bytes_of(command), is_delivery);
    }

    #[inline]
    pub(in crate::jetstream::stream) fn update_congestion(&mut self, cx: &Context) {
        let is_congested = self.inbox.bytes() > INBOX_BYTES_ENOUGH
            || self.state.store().unwritten_bytes() > UNWRITTEN_BYTES_ENOUGH && self.state.store().is_writing();
        self.congestion.set(cx, self.address, is_congested);
    }
}
