//! Turns a connection's bytes into operations, giving the same result however the bytes are split.
//!
//! Operations are read where they lie. Only one that straddles two reads is copied, and only that one.

use std::ops::ControlFlow;

use memchr::memchr;

use super::link::{self, Dialect, LinkHandler};
use super::parse::{NAME_BYTES_MAX, Parsed, parse, parse_plain_hpub, parse_plain_pub};
use super::run::RUN_MESSAGES_MAX;
use super::{Message, Op, ParseLimits, ProtocolError, Run};

/// The unfinished operation of one connection: at most a control line and a payload.
#[derive(Default)]
pub struct Decoder {
    partial: Vec<u8>,
    /// The operation's full length, once its control line has told it.
    expected_len: Option<usize>,
}

/// Working memory that all of a shard's decoders share.
pub struct Scratch {
    /// Where a message that is spelled unusually is rewritten.
    respelled: Vec<u8>,
    frame_lens: [u16; RUN_MESSAGES_MAX],
}

impl Default for Scratch {
    fn default() -> Self {
        Self { respelled: Vec::new(), frame_lens: [0; RUN_MESSAGES_MAX] }
    }
}

impl Decoder {
    /// Hands each operation in `input` to `handler` until that breaks, and returns how many bytes were taken.
    #[inline(always)]
    pub fn feed(
        &mut self,
        input: &[u8],
        limits: &ParseLimits,
        scratch: &mut Scratch,
        handler: &mut impl Handler,
    ) -> Result<usize, ProtocolError> {
        let mut rest = input;
        let mut flow = ControlFlow::Continue(());
        if !self.partial.is_empty() {
            flow = self.finish_partial(&mut rest, limits, |whole| {
                Ok(parse(whole, limits, &mut scratch.respelled)?.map(|op| handler.handle(op)))
            })?;
        }
        while flow.is_continue() && !rest.is_empty() {
            if let Some((message, len)) = parse_plain_pub(rest, limits) {
                let taken;
                (taken, flow) = match Run::gather(rest, (&message, len), limits, &mut scratch.frame_lens) {
                    Some(run) => handler.handle_run(run),
                    None => (len, handler.handle_pub(&message)),
                };
                rest = &rest[taken..];
                continue;
            }
            if let Some((message, len)) = parse_plain_hpub(rest, limits) {
                rest = &rest[len..];
                flow = handler.handle(Op::HPub(message));
                continue;
            }
            self.expected_len = match parse(rest, limits, &mut scratch.respelled)? {
                Parsed::Complete(op, len) => {
                    rest = &rest[len..];
                    flow = handler.handle(op);
                    continue;
                }
                Parsed::NeedsLine => None,
                Parsed::NeedsBytes(len) => Some(len),
            };
            self.partial.extend_from_slice(std::mem::take(&mut rest));
        }
        Ok(input.len() - rest.len())
    }

    /// Does the same for a link's operations.
    #[inline(always)]
    pub fn feed_link(
        &mut self,
        input: &[u8],
        dialect: Dialect,
        limits: &ParseLimits,
        scratch: &mut Scratch,
        handler: &mut impl LinkHandler,
    ) -> Result<usize, ProtocolError> {
        let mut rest = input;
        let mut flow = ControlFlow::Continue(());
        if !self.partial.is_empty() {
            flow = self.finish_partial(&mut rest, limits, |whole| {
                Ok(link::parse(whole, dialect, limits, &mut scratch.respelled)?.map(|op| handler.handle(op)))
            })?;
        }
        while flow.is_continue() && !rest.is_empty() {
            let taken;
            (taken, flow) = match link::parse_plain(rest, dialect, limits) {
                Some((account, message, len)) => {
                    match Run::gather(rest, (&message, len), limits, &mut scratch.frame_lens) {
                        Some(run) => handler.handle_run(account, run),
                        None => (len, handler.handle_plain(account, &message)),
                    }
                }
                None => match link::parse(rest, dialect, limits, &mut scratch.respelled)? {
                    Parsed::Complete(op, len) => (len, handler.handle(op)),
                    Parsed::NeedsLine => self.keep(rest, None),
                    Parsed::NeedsBytes(len) => self.keep(rest, Some(len)),
                },
            };
            rest = &rest[taken..];
        }
        Ok(input.len() - rest.len())
    }

    /// Takes the start of an operation.
    fn keep(&mut self, start: &[u8], expected_len: Option<usize>) -> (usize, ControlFlow<()>) {
        self.partial.extend_from_slice(start);
        self.expected_len = expected_len;
        (start.len(), ControlFlow::Continue(()))
    }

    /// `carry_out` parses what has come of the operation, and handles it if it is whole.
    fn finish_partial(
        &mut self,
        rest: &mut &[u8],
        limits: &ParseLimits,
        mut carry_out: impl FnMut(&[u8]) -> Result<Parsed<ControlFlow<()>>, ProtocolError>,
    ) -> Result<ControlFlow<()>, ProtocolError> {
        while !rest.is_empty() {
            let before = self.partial.len();
            let wanted = match self.expected_len {
                Some(len) => len - before,
                None => memchr(b'\n', rest).map_or(rest.len(), |newline| newline + 1),
            };
            let (taken, left) = rest.split_at(wanted.min(rest.len()));
            self.partial.extend_from_slice(taken);
            *rest = left;
            // Parsing again only when the verdict can change keeps a line that trickles in from costing its square.
            let len = self.partial.len();
            let can_change = match self.expected_len {
                Some(expected_len) => len + 1 >= expected_len,
                None => taken.ends_with(b"\n") || before < NAME_BYTES_MAX || len > limits.control_line_bytes_max,
            };
            if !can_change {
                continue;
            }
            match carry_out(&self.partial)? {
                Parsed::Complete(flow, _) => {
                    self.partial.clear();
                    return Ok(flow);
                }
                Parsed::NeedsLine => {}
                Parsed::NeedsBytes(len) => self.expected_len = Some(len),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// How much it holds of the unfinished operation.
    pub fn partial_len(&self) -> usize {
        self.partial.len()
    }

    /// The buffer, while it holds nothing, so that its owner can lend one or take it back.
    pub fn idle_buffer(&mut self) -> Option<&mut Vec<u8>> {
        self.partial.is_empty().then_some(&mut self.partial)
    }
}

/// Whoever carries out operations. Breaking stops the decoder after the current one.
pub trait Handler {
    fn handle(&mut self, op: Op<'_>) -> ControlFlow<()>;

    /// Must do what `handle` does with `Op::Pub`. It exists so that the common case can be inlined alone.
    #[inline]
    fn handle_pub(&mut self, message: &Message<'_>) -> ControlFlow<()> {
        self.handle(Op::Pub(*message))
    }

    /// Handles at least one message from the start of the run, and returns how many bytes those take.
    #[inline]
    fn handle_run(&mut self, run: Run<'_>) -> (usize, ControlFlow<()>) {
        self.handle_singly(run)
    }

    #[inline(never)]
    fn handle_singly(&mut self, run: Run<'_>) -> (usize, ControlFlow<()>) {
        let mut taken = 0;
        let flow = run.messages().try_for_each(|(message, len)| {
            taken += len;
            self.handle_pub(&message)
        });
        (taken, flow)
    }
}

impl<F: FnMut(Op<'_>) -> ControlFlow<()>> Handler for F {
    #[inline]
    fn handle(&mut self, op: Op<'_>) -> ControlFlow<()> {
        self(op)
    }
}
