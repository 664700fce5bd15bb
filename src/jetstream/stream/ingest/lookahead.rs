//! Serves a large bucket's gets and puts from the inbox, where the next few keys can be seen and warmed together.

use crate::jetstream::address::CommandKind;
use crate::jetstream::api::message::direct;
use crate::jetstream::context::Command;
use crate::jetstream::stream::flow_control::inbox::Inbox;
use crate::jetstream::stream::state::StreamState;
use crate::store::{Condition, WARMED_AT_ONCE};

/// The tables of fewer subjects stay in the CPU's cache anyway.
const SUBJECTS_MIN: u64 = 4096;
/// Copying a larger message to the inbox would cost more than its misses.
const TAIL_BYTES_MAX: usize = 2048;

/// The subject whose last message the command will look up, and whether it will read it, if that is worth warming.
#[inline]
pub fn key_to_warm<'a>(state: &StreamState, Command { kind, message, .. }: &Command<'a>) -> Option<(&'a [u8], bool)> {
    match kind {
        _ if state.store().subject_count() < SUBJECTS_MIN || message.tail.len() > TAIL_BYTES_MAX => None,
        CommandKind::Publish if state.config().max_msgs_per_subject > 0 => Some((message.subject, false)),
        CommandKind::DirectGet => direct::appended_subject(message.subject).map(|subject| (subject, true)),
        _ => None,
    }
}

/// Call before each command.
#[inline]
pub fn look_ahead(state: &StreamState, inbox: &Inbox) {
    if state.store().subject_count() >= SUBJECTS_MIN
        && *state.store().condition() == Condition::Ready
        && let Some(mut commands) = inbox.unseen(WARMED_AT_ONCE)
    {
        state.store().warm(std::array::from_fn(|_| key_to_warm(state, &commands.next()?)));
    }
}
