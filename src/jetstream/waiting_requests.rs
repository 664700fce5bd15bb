//! The API requests of one shard that wait for the catalog to create their streams.
//!
//! The queue has no limit of its own: its bytes count towards those at which the API's clients pause.

use std::collections::VecDeque;

use super::api::ApiError;
use super::catalog::Proposal;
use crate::protocol::{Message, Shape};
use crate::rings::Origin;

/// A copy of a request, as it came to the API.
pub struct WaitingRequest {
    pub origin: Origin,
    subject: Box<[u8]>,
    tail: Box<[u8]>,
    shape: Shape,
}

impl WaitingRequest {
    pub fn message(&self) -> Message<'_> {
        Message { subject: &self.subject, tail: &self.tail, shape: self.shape }
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.subject.len() + self.tail.len()
    }
}

#[derive(Default)]
pub struct WaitingRequests {
    /// In the order of the proposals, in which the catalog also decides them.
    queue: VecDeque<(Proposal, WaitingRequest)>,
    bytes: usize,
}

impl WaitingRequests {
    pub fn push(&mut self, proposal: Proposal, &Message { subject, tail, shape }: &Message<'_>, origin: Origin) {
        let request = WaitingRequest { origin, subject: subject.into(), tail: tail.into(), shape };
        self.bytes += request.bytes();
        self.queue.push_back((proposal, request));
    }

    /// The oldest request, with whether its stream now exists, once that has been decided.
    #[inline]
    pub fn poll_decided(&mut self) -> Option<(WaitingRequest, Result<(), ApiError>)> {
        let outcome = self.queue.front()?.0.outcome()?;
        let (_, request) = self.queue.pop_front()?;
        self.bytes -= request.bytes();
        Some((request, outcome.map(drop)))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
