//! Messages as a workload sees them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem;
use serde_json::Value;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Msg {
    pub subject: String,
    pub reply: String,
    /// The whole block, or nothing.
    pub headers: String,
    pub payload: Vec<u8>,
}

pub fn header<'a>(block: &'a str, name: &str) -> Option<&'a str> {
    block.lines().skip(1).find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

impl Msg {
    /// Takes the first whole message, and its subscription's id, off the front of `input`.
    pub(super) fn read(input: &mut &[u8]) -> Option<(usize, Self)> {
        loop {
            let (line, rest) = input.split_at(memchr::memchr(b'\n', input)? + 1);
            let line = str::from_utf8(line).unwrap().trim_end();
            let (subject, sid, reply, headers_len, len) = match line.split(' ').collect::<Vec<_>>()[..] {
                ["MSG", subject, sid, len] => (subject, sid, "", "0", len),
                ["MSG", subject, sid, reply, len] => (subject, sid, reply, "0", len),
                ["HMSG", subject, sid, headers_len, len] => (subject, sid, "", headers_len, len),
                ["HMSG", subject, sid, reply, headers_len, len] => (subject, sid, reply, headers_len, len),
                ["INFO", ..] | ["PING"] => {
                    *input = rest;
                    continue;
                }
                _ => panic!("the broker said {line:?}"),
            };
            let (body, rest) = rest.split_at_checked(len.parse::<usize>().unwrap() + 2)?;
            let (headers, payload) = body[..body.len() - 2].split_at(headers_len.parse().unwrap());
            let headers = String::from_utf8_lossy(headers).into();
            *input = rest;
            let msg = Self { subject: subject.into(), reply: reply.into(), headers, payload: payload.into() };
            return Some((sid.parse().unwrap(), msg));
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }

    pub fn status(&self) -> Option<u16> {
        self.headers.strip_prefix("NATS/1.0 ")?.get(..3)?.parse().ok()
    }

    /// Whether it refuses a request, or says that nobody serves it.
    pub fn is_error(&self) -> bool {
        let is_api_error = memmem::find(&self.payload, br#""err_code":"#).is_some()
            && serde_json::from_slice(&self.payload).is_ok_and(|json: Value| json.get("error").is_some());
        is_api_error || self.payload.starts_with(b"-ERR") || self.status() == Some(503)
    }

    pub fn is_out_of_space(&self) -> bool {
        self.is_error() && memmem::find(&self.payload, b"No space left").is_some()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.payload).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }
}

/// A message in a stream.
#[derive(Debug, Clone, PartialEq)]
pub struct Stored {
    pub seq: u64,
    pub time: String,
    pub subject: String,
    pub headers: String,
    pub payload: Vec<u8>,
}

impl Stored {
    pub(super) fn from_json(message: &Value) -> Self {
        let text = |key: &str| message[key].as_str().unwrap_or_default();
        let decoded = |key| BASE64_STANDARD.decode(text(key)).unwrap();
        Self {
            seq: message["seq"].as_u64().unwrap(),
            time: text("time").into(),
            subject: text("subject").into(),
            headers: String::from_utf8(decoded("hdrs")).unwrap(),
            payload: decoded("data"),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }
}
