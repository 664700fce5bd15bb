//! Reads a stretch of a stream with many `STREAM.MSG.GET` under way. No consumer is made, so even a work queue stays as
//! it is.

use std::borrow::Cow;
use std::io::Write;
use std::ops::{ControlFlow, RangeInclusive};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, de};
use serde_json::json;

use super::prefetcher::Prefetcher;
use super::{Failure, Source};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::standalone::Entry;
use crate::store::Content;
use crate::tools::client::{ClientError, parse_answer};

const NO_MESSAGE_FOUND: u32 = 10037;
/// Half of what a server lets wait for a client by default. Its answers are a third larger than its messages.
const PENDING_BYTES_SAFE: usize = 32 << 20;

#[derive(Deserialize)]
struct Answer {
    message: Message,
}

#[derive(Deserialize)]
pub struct Message {
    pub seq: u64,
    pub time: Timestamp,
    subject: String,
    #[serde(default, deserialize_with = "from_base64")]
    hdrs: Vec<u8>,
    #[serde(default, deserialize_with = "from_base64")]
    data: Vec<u8>,
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    #[derive(Deserialize)]
    struct Text<'a>(#[serde(borrow)] Cow<'a, str>);
    STANDARD.decode(&*Text::deserialize(deserializer)?.0).map_err(de::Error::custom)
}

impl Message {
    /// JSON cannot hold a subject that is not UTF-8, so a server replaces the bytes that are not.
    pub fn may_be_altered(&self) -> bool {
        self.subject.contains(char::REPLACEMENT_CHARACTER)
    }

    pub fn entry(&self) -> Entry<'_> {
        let content = Content { subject: self.subject.as_bytes(), headers: &self.hdrs, payload: &self.data, id: 0..0 };
        Entry { seq: StreamSeq(self.seq), time: self.time, content }
    }
}

fn unless_missing(answer: Result<Answer, ClientError>) -> Result<Option<Message>, ClientError> {
    match answer {
        Err(ClientError::Refused { code: NO_MESSAGE_FOUND, .. }) => Ok(None),
        answer => answer.map(|answer| Some(answer.message)),
    }
}

impl Source {
    pub(super) fn message(&mut self, stream: &str, seq: StreamSeq) -> Result<Option<Message>, ClientError> {
        unless_missing(self.ask(&format!("STREAM.MSG.GET.{stream}"), &json!({"seq": seq.0})))
    }

    /// The last message that is not beyond `last`. It takes a request for each halving of the sequences at most.
    pub(super) fn last_message_until(&mut self, stream: &str, last: StreamSeq) -> Result<Option<Message>, ClientError> {
        if let Some(message) = self.message(stream, last)? {
            return Ok(Some(message));
        }
        let (mut unknown, mut best) = (1..last.0, None);
        while !unknown.is_empty() {
            let middle = unknown.start.midpoint(unknown.end);
            let answer = self.ask(&format!("STREAM.MSG.GET.{stream}"), &json!({"seq": middle, "next_by_subj": ">"}));
            match unless_missing(answer)?.filter(|message| (middle..unknown.end).contains(&message.seq)) {
                Some(message) => {
                    unknown.start = message.seq + 1;
                    best = Some(message);
                }
                None => unknown.end = middle,
            }
        }
        Ok(best)
    }

    /// Hands over the messages with these sequences in order, until `take` has had enough. There are about `count`.
    pub(super) fn fetch(
        &mut self,
        stream: &str,
        (seqs, count): (RangeInclusive<u64>, u64),
        mut take: impl FnMut(Message) -> Result<ControlFlow<()>, Failure>,
    ) -> Result<(), Failure> {
        let (mut prefetcher, mut reply, mut retries) =
            (Prefetcher::new(*seqs.start(), *seqs.end(), count), self.new_reply(), 0);
        while !prefetcher.is_done() {
            if let Err(error) = self.exchange(stream, &reply, &mut prefetcher) {
                self.recover(error, &mut retries)?;
                // A run of large messages after small ones may have been more than the server lets wait.
                prefetcher
                    .start_over(PENDING_BYTES_SAFE / self.connection.info().max_payload.unwrap_or(1 << 20).max(1));
                reply = self.new_reply();
                continue;
            }
            while let Some(message) = prefetcher.poll_message() {
                retries = 0;
                if take(message)?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Asks what there is to ask, and takes the answers that have come: one at least.
    fn exchange(&mut self, stream: &str, reply: &str, prefetcher: &mut Prefetcher<Message>) -> Result<(), ClientError> {
        let mut requests = Vec::new();
        while let Some(seq) = prefetcher.poll_request() {
            let body = format!(r#"{{"seq":{seq},"next_by_subj":">"}}"#);
            write!(requests, "PUB $JS.API.STREAM.MSG.GET.{stream} {reply}.{seq} {}\r\n{body}\r\n", body.len())?;
        }
        self.connection.send(&requests)?;
        self.connection.receive_messages(|message| {
            let asked = message.subject.strip_prefix(reply.as_bytes()).and_then(|rest| rest.strip_prefix(b"."));
            let Some(asked) = asked.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()) else { return Ok(()) };
            let json = message.answer()?;
            let found = unless_missing(serde_json::from_slice(json).or_else(|_| parse_answer(json)))?;
            prefetcher.handle_answer(asked, found.map(|message| (message.seq, message, json.len())));
            Ok(())
        })
    }
}
