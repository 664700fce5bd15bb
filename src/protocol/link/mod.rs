//! nats-server's protocols between servers: routes, leaf nodes and gateways.
//!
//! The three share their grammar. A [`Dialect`] says which names and which arguments one connection uses.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod handshake;
mod hashes;
mod parse;
#[cfg(test)]
mod tests;
mod write;

use std::ops::ControlFlow;

pub use self::handshake::{GatewayCommand, GossipMode, LINK_PROTOCOL, LinkConnect, LinkInfo, WireRules};
pub use self::hashes::{NameHash, ROUTED_REPLY_PREFIX, ReplyRoute, pool_index};
pub use self::parse::{MessageLine, parse_interest, parse_message_line};
pub(super) use self::parse::{parse, parse_plain};
pub use self::write::{write_interest, write_message_line};
use super::{Message, Run};

/// In `LS+` on a route, it stands for a leaf node that is in no cluster.
pub const NO_ORIGIN: &[u8] = b"_";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// A connection that is pinned to an account does not name it. A server before 2.10.21 gives `LS-` no origin.
    Route {
        is_pinned: bool,
        unsubs_have_origin: bool,
    },
    Leaf,
    Gateway,
}

impl Dialect {
    #[inline(always)]
    pub fn names_account(self) -> bool {
        matches!(self, Self::Route { is_pinned: false, .. } | Self::Gateway)
    }

    /// What a message without headers or an origin starts with.
    #[inline(always)]
    pub fn message_name(self) -> &'static [u8; 5] {
        if self == Self::Leaf { b"LMSG " } else { b"RMSG " }
    }

    pub fn is_route(self) -> bool {
        matches!(self, Self::Route { .. })
    }
}

/// What a server says about a message that it passes on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Forwarding<'a> {
    /// The cluster of the leaf node that the message came from, or empty.
    pub origin: &'a [u8],
    /// The queue groups for which the receiver must choose a member, with blanks between them.
    pub groups: &'a [u8],
    /// The plain subscriptions have had the message already. Only corelay understands this.
    pub is_for_groups_only: bool,
}

impl Forwarding<'_> {
    pub fn names_group(&self, name: &[u8]) -> bool {
        self.groups.split(u8::is_ascii_whitespace).any(|group| group == name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkMessage<'a> {
    /// Empty where the dialect names none.
    pub account: &'a [u8],
    pub message: Message<'a>,
    pub forwarding: Forwarding<'a>,
}

/// A server's present interest in one filter, or in one queue group on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Interest<'a> {
    /// Empty where the dialect names none.
    pub account: &'a [u8],
    pub filter: &'a [u8],
    pub group: Option<&'a [u8]>,
    /// Given on a route for a leaf node's interest. It is empty in an `LS-` that does not say whose.
    pub origin: Option<&'a [u8]>,
    /// 0 ends the interest. Otherwise it is the number of a group's members, or 1.
    pub weight: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkOp<'a> {
    Message(LinkMessage<'a>),
    Interest(Interest<'a>),
    Connect(&'a [u8]),
    Info(&'a [u8]),
    Ping,
    Pong,
    Err(&'a [u8]),
    /// `+OK`, and a gateway's `A+` and `A-`, which mean nothing where only interest draws messages.
    Ignored,
}

/// Whoever carries out a link's operations. Breaking stops the decoder after the current one.
pub trait LinkHandler {
    fn handle(&mut self, op: LinkOp<'_>) -> ControlFlow<()>;

    /// Must do what `handle` does with a message that has no headers, groups or origin.
    #[inline]
    fn handle_plain(&mut self, account: &[u8], message: &Message<'_>) -> ControlFlow<()> {
        self.handle(LinkOp::Message(LinkMessage { account, message: *message, forwarding: Forwarding::default() }))
    }

    /// Handles at least one message from the start of the run, and returns how many bytes those take.
    #[inline]
    fn handle_run(&mut self, account: &[u8], run: Run<'_>) -> (usize, ControlFlow<()>) {
        self.handle_singly(account, run)
    }

    #[inline(never)]
    fn handle_singly(&mut self, account: &[u8], run: Run<'_>) -> (usize, ControlFlow<()>) {
        let mut taken = 0;
        let flow = run.messages().try_for_each(|(message, len)| {
            taken += len;
            self.handle_plain(account, &message)
        });
        (taken, flow)
    }
}

impl<F: FnMut(LinkOp<'_>) -> ControlFlow<()>> LinkHandler for F {
    #[inline]
    fn handle(&mut self, op: LinkOp<'_>) -> ControlFlow<()> {
        self(op)
    }
}
