//! What a stream tells a message trace. Each traced message gets one [`StreamTrace`], even if its stream goes or
//! its disk fails.

use serde::{Deserialize, Serialize};

use super::api::ApiError;
use super::output::{OutputKind, OutputQueue, Parts};

const CONTENTS_BYTES: usize = 13;

/// Goes before a traced message's subject, and comes back as the destination of its [`StreamTrace`]. A label starts with
/// a blank, so it is never a subject.
#[derive(Clone, Copy)]
pub struct TraceLabel([u8; 2 + CONTENTS_BYTES]);

impl TraceLabel {
    pub fn new(is_dry_run: bool) -> Self {
        let mut bytes = [b' '; _];
        bytes[1] = is_dry_run.into();
        Self(bytes)
    }

    /// The label that these bytes start with, and the rest of them.
    pub fn split(bytes: &[u8]) -> (Self, &[u8]) {
        let (label, rest) = bytes.split_first_chunk().expect("a shard put it there");
        (Self(*label), rest)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_dry_run(self) -> bool {
        self.0[1] != 0
    }

    /// The shard's own bytes, which mean nothing to a stream.
    pub fn contents(self) -> [u8; CONTENTS_BYTES] {
        let [_, _, contents @ ..] = self.0;
        contents
    }

    pub fn contents_mut(&mut self) -> &mut [u8; CONTENTS_BYTES] {
        let [_, _, contents @ ..] = &mut self.0;
        contents
    }
}

/// What became of a traced message in one stream: nats-server's `js` event.
#[derive(Default, Serialize, Deserialize)]
pub struct StreamTrace {
    pub stream: String,
    /// `None` for a message that is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// An interest stream has no consumer for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nointerest: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl StreamTrace {
    pub(super) fn refused(stream: &str, error: &str) -> Self {
        Self { stream: stream.into(), error: Some(error.into()), ..Self::default() }
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }
}

impl OutputQueue {
    /// Reports a traced message that no stream will look at. `subject` starts with its label.
    pub(super) fn refuse_traced(&mut self, subject: &[u8], stream: &str, error: &ApiError) {
        let (label, payload) =
            (TraceLabel::split(subject).0, StreamTrace::refused(stream, &error.description).to_json());
        self.push(OutputKind::Trace, Parts { destination: label.bytes(), payload: &payload, ..Parts::default() });
    }

    /// Sends a refusal in place of a trace whose commit has failed.
    pub(super) fn retract_trace(&mut self, destination: &[u8], json: &[u8]) {
        let StreamTrace { stream, .. } = serde_json::from_slice(json).expect("a stream wrote it");
        self.refuse_traced(destination, &stream, &ApiError::store_failed("the stream has stopped after a disk error"));
    }
}
