//! What streams have to say. It leaves each stream in order, and none of it before the commit that it waits for.

use std::collections::VecDeque;

use super::address::Address;
use crate::base::ids::{AccountId, ConnAddr};
use crate::metrics::Timesheet;
use crate::protocol::{Message, Shape};
use crate::store::Ticket;

/// A bag takes no further output once it holds this much.
const BAG_BYTES_ENOUGH: usize = 60 << 10;
const SPARE_BAGS_MAX: usize = 64;
const FIELDS_BYTES: usize = 25;

/// How an output travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Publish,
    /// The same, but if its commit fails the requester is told so.
    Answer,
    /// A request for a stream that has gone, which goes to the API again.
    Resubmit,
    /// What became of a traced message. Its route is that message's label.
    Verdict,
    /// A publish whose reply subject gets the status 503 if nobody hears it.
    Request,
    /// The same from a copy to the API of its origin's account, which nothing else hears.
    ToOrigin,
}

pub struct Output<'a> {
    pub way: Way,
    /// The subject that it is routed by. A delivery shows another: the one that it was stored under.
    pub route: &'a [u8],
    pub message: Message<'a>,
}

/// An output before it is put together. Without a `subject`, it shows its route.
#[derive(Clone, Copy, Default)]
pub struct Parts<'a> {
    pub route: &'a [u8],
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

/// Outputs, end to end.
#[derive(Default)]
pub struct Bag {
    /// Where all of them are published.
    pub account: AccountId,
    /// The stream that sends them, or the API.
    pub sender: ConnAddr,
    bytes: Vec<u8>,
    /// Of the sampled commands that some answer: where the answer ends, and how long the command was in the inbox.
    timesheets: Vec<(usize, Timesheet, u64)>,
}

impl Bag {
    #[inline]
    fn push(&mut self, way: Way, Parts { route, subject, reply, headers, payload }: Parts<'_>) -> usize {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; FIELDS_BYTES]);
        self.bytes.extend_from_slice(route);
        self.bytes.extend_from_slice(subject);
        let tail_start = self.bytes.len();
        let Shape { reply_len, header_len, body_len } = Message::append_tail(reply, headers, payload, &mut self.bytes);
        let lens = [route.len(), subject.len(), self.bytes.len() - tail_start].map(|len| len as u32);
        let fields = &mut self.bytes[start..start + FIELDS_BYTES];
        for (room, len) in fields.chunks_exact_mut(4).zip(lens.into_iter().chain([reply_len, header_len, body_len])) {
            room.copy_from_slice(&len.to_ne_bytes());
        }
        fields[FIELDS_BYTES - 1] = way as u8;
        self.bytes.len() - start
    }

    /// The timesheet of the command that this output answers, if that was sampled, and its time in the inbox.
    #[inline]
    pub fn timesheet(&self, output: &Output<'_>) -> Option<(&Timesheet, u64)> {
        let end = output.message.tail.as_ptr_range().end.addr() - self.bytes.as_ptr().addr();
        let index = self.timesheets.binary_search_by_key(&end, |&(end, ..)| end).ok()?;
        Some((&self.timesheets[index].1, self.timesheets[index].2))
    }

    #[inline]
    pub fn outputs(&self) -> impl Iterator<Item = Output<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (fields, way) = rest.split_off(..FIELDS_BYTES)?.as_chunks();
            let [route_len, subject_len, tail_len, reply_len, header_len, body_len] =
                std::array::from_fn(|index| u32::from_ne_bytes(fields[index]));
            let mut take = |len: u32| rest.split_off(..len as usize);
            let (route, subject, tail) = (take(route_len)?, take(subject_len)?, take(tail_len)?);
            let subject = if subject.is_empty() { route } else { subject };
            let message = Message { subject, tail, shape: Shape { reply_len, header_len, body_len } };
            Some(Output {
                way: [Way::Publish, Way::Answer, Way::Resubmit, Way::Verdict, Way::Request, Way::ToOrigin]
                    [usize::from(way[0])],
                route,
                message,
            })
        })
    }
}

/// One shard's outputs that wait for nothing but their turn.
#[derive(Default)]
pub struct Post {
    /// That of the stream or the request being handled, and so of whatever is posted.
    pub account: AccountId,
    sender: ConnAddr,
    ready: VecDeque<Bag>,
    ready_bytes: usize,
    /// Deliveries that all the shard's streams hold back for a commit.
    held_delivery_bytes: usize,
    spare: Vec<Bag>,
}

impl Post {
    /// What is posted from now on comes from this stream, or from the API in this account.
    #[inline]
    pub fn speak_for(&mut self, sender: Address) {
        self.account = sender.account;
        self.sender = sender.conn();
    }

    #[inline]
    pub fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    #[inline]
    pub fn held_delivery_bytes(&self) -> usize {
        self.held_delivery_bytes
    }

    /// Without a route there is nobody to tell.
    pub fn push(&mut self, way: Way, parts: Parts<'_>) {
        if parts.route.is_empty() {
            return;
        }
        let is_own = |bag: &Bag| bag.account == self.account && bag.sender == self.sender;
        if self.ready.back().is_none_or(|bag| bag.bytes.len() >= BAG_BYTES_ENOUGH || !is_own(bag)) {
            let bag = self.empty_bag();
            self.ready.push_back(bag);
        }
        self.ready_bytes += self.ready.back_mut().expect("it has room").push(way, parts);
    }

    fn empty_bag(&mut self) -> Bag {
        Bag { account: self.account, sender: self.sender, ..self.spare.pop().unwrap_or_default() }
    }

    /// It should come back through `recycle`.
    pub fn poll(&mut self) -> Option<Bag> {
        self.ready.pop_front().inspect(|bag| self.ready_bytes -= bag.bytes.len())
    }

    pub fn recycle(&mut self, mut bag: Bag) {
        if self.spare.len() < SPARE_BAGS_MAX && bag.bytes.capacity() <= 4 * BAG_BYTES_ENOUGH {
            bag.bytes.clear();
            bag.timesheets.clear();
            self.spare.push(bag);
        }
    }
}

struct Held {
    ticket: Ticket,
    bag: Bag,
    delivery_bytes: usize,
}

/// One stream's outputs. The stream takes no further command while it holds too many.
#[derive(Default)]
pub struct Outbox {
    held: VecDeque<Held>,
    bytes: usize,
}

impl Outbox {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Without a route there is nobody to tell.
    #[inline]
    pub fn push(&mut self, post: &mut Post, ticket: Ticket, way: Way, parts: Parts<'_>) {
        if parts.route.is_empty() {
            return;
        }
        if self.held.back().is_none_or(|last| last.ticket != ticket || last.bag.bytes.len() >= BAG_BYTES_ENOUGH) {
            self.held.push_back(Held { ticket, bag: post.empty_bag(), delivery_bytes: 0 });
        }
        let last = self.held.back_mut().expect("it has room");
        let len = last.bag.push(way, parts);
        self.bytes += len;
        if !parts.subject.is_empty() {
            last.delivery_bytes += len;
            post.held_delivery_bytes += len;
        }
    }

    /// Gives the timesheet to the last output, if there has been one since it held `bytes_before`.
    pub fn attach(&mut self, bytes_before: usize, sheet: &Timesheet, queued_ns: u64) {
        if let Some(Held { bag, .. }) = self.held.back_mut().filter(|_| self.bytes > bytes_before) {
            bag.timesheets.push((bag.bytes.len(), *sheet, queued_ns));
        }
    }

    fn pop_until(&mut self, post: &mut Post, durable: Option<Ticket>) -> Option<Bag> {
        self.held.front().filter(|first| durable.is_none_or(|durable| first.ticket <= durable))?;
        let Held { bag, delivery_bytes, .. } = self.held.pop_front()?;
        self.bytes -= bag.bytes.len();
        post.held_delivery_bytes -= delivery_bytes;
        Some(bag)
    }

    pub fn release(&mut self, post: &mut Post, durable: Ticket) {
        while let Some(bag) = self.pop_until(post, Some(durable)) {
            post.ready_bytes += bag.bytes.len();
            post.ready.push_back(bag);
        }
    }

    /// Drops what waits for a commit that will never come. Whoever awaits an answer gets `refusal` in its place.
    pub fn abandon(&mut self, post: &mut Post, refusal: &[u8]) {
        while let Some(bag) = self.pop_until(post, None) {
            for Output { way, route, message } in bag.outputs() {
                match way {
                    Way::Answer => post.push(Way::Publish, Parts { route, payload: refusal, ..Parts::default() }),
                    Way::Verdict => post.retract_verdict(route, message.payload()),
                    Way::Publish | Way::Resubmit | Way::Request | Way::ToOrigin => {}
                }
            }
        }
    }
}
