//! Takes a link's bytes through its S2 stream, if it has one, to its decoder.

use super::compression::Input;
use super::inbound::LinkOperations;
use super::{Link, Stage};
use crate::base::ids::ConnId;
use crate::cluster::{LinkKind, LinkRefusal};
use crate::protocol::{ParseLimits, Scratch};
use crate::shard::conn::Pause;
use crate::shard::conn::connections::Connections;
use crate::shard::dispatch::Dispatcher;
use crate::shard::work::WorkBudget;
use crate::sublist::Resolver;
use crate::transport::{Decompressor, READ_BLOCK_BYTES_MAX};

/// The longest line, and the largest S2 block, of a link that is not open yet. It may send no message.
const HANDSHAKE_BYTES_MAX: usize = 64 << 10;
const CONTROL_LINE_BYTES_MAX: usize = 1 << 20;
/// Half of what nats-server takes by default, so that a leaf's line still fits when it is passed on with more in it.
const LEAF_LINE_BYTES_MAX: usize = 32 << 10;
/// The most that a NATS server can be configured to carry. Routes and gateways take it whatever `max_payload` says.
const MESSAGE_BYTES_MAX: usize = 64 << 20;
/// Room for the headers that servers add to a message of the largest size.
const ADDED_HEADER_BYTES_MAX: usize = 64 << 10;

impl Connections {
    pub(super) fn link_mut(&mut self, id: ConnId) -> &mut Link {
        self.table[id].peer.link_mut().expect("the connection is a link")
    }

    pub(super) fn link(&self, id: ConnId) -> &Link {
        self.table[id].peer.link().expect("the connection is a link")
    }

    fn link_parse_limits(&self, id: ConnId) -> ParseLimits {
        let (link, run_bytes_max) = (self.link(id), self.limits.max_pending / 64);
        if !matches!(link.stage, Stage::Open) {
            return ParseLimits { control_line_bytes_max: HANDSHAKE_BYTES_MAX, payload_bytes_max: 0, run_bytes_max };
        }
        let (line_bytes_max, message_bytes_max) = match link.kind {
            LinkKind::Leaf => {
                (LEAF_LINE_BYTES_MAX.max(self.limits.max_control_line * 8), self.leaf_payload_bytes_max(id))
            }
            _ => (CONTROL_LINE_BYTES_MAX.max(self.limits.max_control_line * 16), MESSAGE_BYTES_MAX),
        };
        ParseLimits {
            control_line_bytes_max: line_bytes_max,
            payload_bytes_max: message_bytes_max + ADDED_HEADER_BYTES_MAX,
            run_bytes_max,
        }
    }

    pub(super) fn leaf_payload_bytes_max(&self, id: ConnId) -> usize {
        let of_account = self.link(id).account().and_then(|account| self.accounts.get(account).limits.max_payload);
        of_account.unwrap_or(usize::MAX).min(self.limits.max_payload)
    }
}

/// Parses a link's bytes and carries out their operations. Returns how many bytes it took.
pub fn feed(
    dispatcher: &mut Dispatcher,
    resolver: &mut Resolver,
    scratch: &mut Scratch,
    id: ConnId,
    bytes: &[u8],
) -> usize {
    let mut reading =
        Reading { budget: WorkBudget::begin(dispatcher.connections.work), dispatcher, resolver, scratch, id };
    let mut rest = bytes;
    loop {
        let connections = &mut reading.dispatcher.connections;
        let socket = &mut connections.table[id].socket;
        if !socket.takes_input() {
            return bytes.len();
        } else if rest.is_empty() || socket.input.pause().is_some() {
            return bytes.len() - rest.len();
        } else if reading.budget.is_spent(connections.work, connections.flush_due.len()) {
            socket.input.set_pause(Pause::Turn);
            continue;
        }
        let taken = match std::mem::take(&mut connections.link_mut(id).compression.input) {
            Input::Plain => reading.parse(rest),
            Input::Awaited if rest.starts_with(b"-") => reading.parse(rest),
            Input::Awaited => reading.decompress(Box::default(), rest),
            Input::Compressed(decompressor) => reading.decompress(decompressor, rest),
        };
        rest = &rest[taken..];
    }
}

struct Reading<'a> {
    dispatcher: &'a mut Dispatcher,
    resolver: &'a mut Resolver,
    scratch: &'a mut Scratch,
    id: ConnId,
    budget: WorkBudget,
}

impl Reading<'_> {
    /// Decodes a block, or goes on with one, and returns how many bytes it is done with. The last byte of a block counts
    /// only once all of the block has been parsed. So a link that pauses within one has input left, and is resumed.
    fn decompress(&mut self, mut decompressor: Box<Decompressor>, bytes: &[u8]) -> usize {
        let (connections, mut len) = (&mut self.dispatcher.connections, 1);
        if decompressor.unread().is_empty() {
            let is_open = matches!(connections.link(self.id).stage, Stage::Open);
            match decompressor.fill(bytes, if is_open { READ_BLOCK_BYTES_MAX } else { HANDSHAKE_BYTES_MAX }) {
                Ok(taken) => len = taken,
                Err(error) => connections.refuse_link(self.id, &LinkRefusal::violation(error.to_string())),
            }
            connections.work.add(decompressor.unread().len() / 4);
        }
        if !decompressor.unread().is_empty() {
            decompressor.consume(self.parse(decompressor.unread()));
            len -= usize::from(!decompressor.unread().is_empty());
        }
        self.dispatcher.connections.link_mut(self.id).compression.input = Input::Compressed(decompressor);
        len
    }

    /// It stops after each operation of the handshake, since that may change how the next is read.
    fn parse(&mut self, bytes: &[u8]) -> usize {
        let (connections, id) = (&mut self.dispatcher.connections, self.id);
        let (limits, dialect) = (connections.link_parse_limits(id), connections.link(id).dialect);
        let mut decoder = connections.take_decoder(id);
        let mut operations = LinkOperations::begin(self.dispatcher, self.resolver, id);
        let outcome = decoder.feed_link(bytes, dialect, &limits, self.scratch, &mut operations);
        operations.end();
        self.dispatcher.connections.return_decoder(id, decoder, outcome).unwrap_or(bytes.len())
    }
}
