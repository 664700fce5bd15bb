//! What the dissector finds. An `Item` is the only way to an operation for filters and output, and it masks secrets.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::nats::headers::Headers;
use super::nats::options::{self, Options};
use super::nats::secrets;
use crate::protocol::{ControlLine, ProtocolError, Sender, Verb};
use crate::transport::s2::S2Error;

/// A frame's number, from 1, and its time since the epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    pub frame: u64,
    pub time_ns: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.ip, self.port).fmt(formatter)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub stamp: Stamp,
    /// Counts all TCP connections from 0, in the order of their first frames.
    pub connection: u64,
    pub source: Endpoint,
    pub destination: Endpoint,
    pub sender: Sender,
}

impl Place {
    pub fn direction(&self) -> &'static str {
        match self.sender {
            Sender::Client => "client->server",
            Sender::Server => "server->client",
        }
    }
}

pub struct Operation<'a> {
    pub line: ControlLine<'a>,
    /// Headers and payload, as far as they were captured without a gap and could be kept.
    pub body: &'a [u8],
    pub wire_len: usize,
    pub has_gap: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum GapCause {
    #[error("missing from the capture")]
    NotCaptured,
    #[error("cut off by the snap length")]
    SnapLength,
}

/// None of these quotes the traffic, which may hold secrets.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Notice {
    #[error("gap of {0} bytes, {1}")]
    Gap(u64, GapCause),
    #[error("skipped {0} bytes that are not a whole operation")]
    Skipped(u64),
    #[error("malformed operation: {0}")]
    Malformed(ProtocolError),
    #[error("cannot decompress: {0}")]
    BadCompression(S2Error),
    #[error("the data ends within an operation")]
    Unfinished,
    #[error("too many connections are within an operation at once; this one is skipped")]
    NoRoom,
    #[error("the connection is encrypted with TLS, and is skipped")]
    Encrypted,
    #[error("the connection is {0}, and is skipped")]
    OtherProtocol(&'static str),
}

pub trait Observer {
    fn operation(&mut self, place: &Place, operation: &Operation<'_>);
    fn notice(&mut self, place: &Place, notice: Notice);
}

pub struct Item<'a> {
    pub place: &'a Place,
    /// Since the capture's first frame.
    pub elapsed_ns: i64,
    /// What this message answers.
    pub request: Option<Stamp>,
    operation: &'a Operation<'a>,
    shows_secrets: bool,
    options: OnceCell<Option<Options<'a>>>,
}

impl<'a> Item<'a> {
    #[inline]
    pub fn new(place: &'a Place, operation: &'a Operation<'a>, shows_secrets: bool) -> Self {
        Self { place, elapsed_ns: 0, request: None, operation, shows_secrets, options: OnceCell::new() }
    }

    pub fn verb(&self) -> Verb {
        self.operation.line.verb
    }

    pub fn wire_len(&self) -> usize {
        self.operation.wire_len
    }

    pub fn subject(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.subject)
    }

    pub fn reply(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.reply)
    }

    pub fn sid(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.sid)
    }

    fn text_of(&self, verb: Verb) -> Option<&'a [u8]> {
        (self.verb() == verb).then_some(self.operation.line.text)
    }

    pub fn group(&self) -> Option<&'a [u8]> {
        let is_interest = matches!(self.verb(), Verb::Sub | Verb::RSub | Verb::RUnsub | Verb::LSub | Verb::LUnsub);
        filled(self.operation.line.text).filter(|_| is_interest)
    }

    /// The queue groups that a message between servers is for, with blanks between them.
    pub fn queues(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.text).filter(|_| self.verb().has_body())
    }

    pub fn weight(&self) -> Option<u64> {
        Some(u64::from(self.operation.line.weight)).filter(|&weight| weight > 0)
    }

    pub fn account(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.account)
    }

    pub fn origin(&self) -> Option<&'a [u8]> {
        filled(self.operation.line.origin)
    }

    #[inline]
    pub fn max_msgs(&self) -> Option<u64> {
        str::from_utf8(self.text_of(Verb::Unsub)?).ok()?.parse().ok()
    }

    pub fn error(&self) -> Option<&'a [u8]> {
        self.text_of(Verb::Err)
    }

    pub fn total_len(&self) -> Option<u64> {
        self.verb().has_body().then_some(self.operation.line.total_len.into())
    }

    pub fn headers_len(&self) -> Option<u64> {
        let len = self.operation.line.headers_len;
        (self.verb().has_headers() || len > 0).then_some(len.into())
    }

    pub fn payload_len(&self) -> Option<u64> {
        Some(self.total_len()? - u64::from(self.operation.line.headers_len))
    }

    /// How much of the end of the headers and payload is not at hand.
    pub fn missing_len(&self) -> Option<u64> {
        Some(self.total_len()? - self.operation.body.len() as u64).filter(|&len| len > 0)
    }

    /// Whether what is missing was lost in the capture, and not for lack of memory.
    pub fn has_gap(&self) -> bool {
        self.operation.has_gap
    }

    pub fn latency_ns(&self) -> Option<i64> {
        self.request.map(|request| self.place.stamp.time_ns - request.time_ns)
    }

    #[inline]
    pub fn headers(&self) -> Option<Headers<'a>> {
        let Operation { line, body, .. } = self.operation;
        let block = body.get(..line.headers_len as usize).unwrap_or_else(|| {
            // Half a line would pass for a shorter value.
            &body[..memchr::memrchr(b'\n', body).unwrap_or(0)]
        });
        filled(block).map(|block| Headers::new(block, self.shows_secrets))
    }

    #[inline]
    pub fn payload(&self) -> Option<&'a [u8]> {
        let Operation { line, body, .. } = self.operation;
        let is_masked = !self.shows_secrets && secrets::has_secret_payload(line);
        let payload = body.get(line.headers_len as usize..).unwrap_or_default();
        line.verb.has_body().then_some(if is_masked { secrets::MASK.as_bytes() } else { payload })
    }

    fn json(&self) -> Option<&'a [u8]> {
        self.text_of(Verb::Info).or(self.text_of(Verb::Connect))
    }

    /// Those of INFO or CONNECT, if they are a JSON object. They are parsed only when asked for.
    pub fn options(&self) -> Option<&Options<'a>> {
        let parse = || {
            let mut options = options::parse(self.json()?)?;
            if !self.shows_secrets {
                secrets::mask_token_as_user(&mut options);
                options.iter_mut().for_each(|(name, value)| secrets::mask(name, value));
            }
            Some(options)
        };
        self.options.get_or_init(parse).as_ref()
    }

    /// What stands in the place of options that are no JSON object. Nobody can tell which part of it is secret.
    pub fn unreadable_options(&self) -> Option<&'a [u8]> {
        let json = self.json().filter(|_| self.options().is_none())?;
        Some(if self.shows_secrets { json } else { secrets::MASK.as_bytes() })
    }

    /// The few options that say who is speaking, without the cost of `options`.
    pub fn introduction(&self) -> Option<PeerInfo<'a>> {
        let mut it: PeerInfo<'a> = serde_json::from_slice(self.json().filter(|json| json.starts_with(b"{"))?).ok()?;
        for text in [&mut it.server_name, &mut it.name, &mut it.lang, &mut it.version] {
            if let Some(masked) = secrets::without_login(text).filter(|_| !self.shows_secrets) {
                *text = masked.into();
            }
        }
        Some(it)
    }
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct PeerInfo<'a> {
    #[serde(borrow)]
    pub server_name: Cow<'a, str>,
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub lang: Cow<'a, str>,
    #[serde(borrow)]
    pub version: Cow<'a, str>,
}

fn filled(bytes: &[u8]) -> Option<&[u8]> {
    (!bytes.is_empty()).then_some(bytes)
}
