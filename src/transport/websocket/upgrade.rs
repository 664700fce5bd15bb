//! Checks the HTTP request that opens a WebSocket. The result is the same however the request's bytes are split.

use std::fmt::Write;
use std::net::IpAddr;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::config::{WebOrigin, WebSocket};
use crate::transport::http_head::{HEAD_BYTES_MAX, due_for_parsing};

pub(super) const HEADERS_MAX: usize = 128;
pub(super) const LEAF_PATH: &str = "/leafnode";
pub(super) const DEFLATE_TERMS: &str = "permessage-deflate; server_no_context_takeover; client_no_context_takeover";
const KEY_SUFFIX: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

const BAD_REQUEST: &str = "400 Bad Request";
const TOO_LARGE: &str = "431 Request Header Fields Too Large";

/// What the upgrade request has negotiated.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WebFacts {
    /// The request was for `/leafnode`, so the other end is a server.
    pub is_leaf: bool,
    pub is_compressed: bool,
    pub allows_unmasked: bool,
    pub is_browser: bool,
    pub is_safari: bool,
    /// The client's address according to `X-Forwarded-For`. Anyone can send that header, so it is only for the log.
    pub forwarded_for: Option<IpAddr>,
    pub cookies: Cookies,
}

/// The credentials in the cookies that the config names.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Cookies {
    pub user: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
}

impl std::fmt::Debug for Cookies {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cookies").finish_non_exhaustive()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Upgrade {
    pub request_len: usize,
    pub response: String,
    pub facts: WebFacts,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Rejection {
    status: &'static str,
    /// The reason, for the log.
    pub reason: &'static str,
}

impl Rejection {
    pub fn response(&self) -> String {
        let (status, body) = (self.status, &self.status["400 ".len()..]);
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nSec-Websocket-Version: 13\r\n\
             X-Content-Type-Options: nosniff\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}\n",
            body.len() + 1
        )
    }
}

fn require(holds: bool, status: &'static str, reason: &'static str) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(Rejection { status, reason }) }
}

/// Returns `None` if the request is not complete yet. `judged_len` is the length of `bytes` at the last call.
pub fn judge(bytes: &[u8], judged_len: usize, settings: &WebSocket) -> Result<Option<Upgrade>, Rejection> {
    require(bytes.first().is_none_or(u8::is_ascii_alphabetic), BAD_REQUEST, "the client does not speak HTTP")?;
    if let Some(head) = due_for_parsing(bytes, judged_len) {
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(head) {
            Ok(httparse::Status::Complete(len)) => return Request(request).answer(len, settings).map(Some),
            Ok(httparse::Status::Partial) => {}
            Err(httparse::Error::TooManyHeaders) => require(false, TOO_LARGE, "too many headers")?,
            Err(_) => require(false, BAD_REQUEST, "malformed request")?,
        }
    }
    require(bytes.len() < HEAD_BYTES_MAX, TOO_LARGE, "the request is too long").map(|()| None)
}

struct Request<'a, 'b>(httparse::Request<'a, 'b>);

impl Request<'_, '_> {
    fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    }

    /// Returns a header's first value. One that is not UTF-8 counts as present, but equals no expected value.
    fn first(&self, name: &str) -> Option<&str> {
        let value = self.all(name).next().filter(|value| !value.is_empty());
        value.map(|value| str::from_utf8(value).unwrap_or("\u{fffd}"))
    }

    fn items(&self, name: &str, separator: u8) -> impl Iterator<Item = &str> {
        let items = self.all(name).flat_map(move |value| value.split(move |&byte| byte == separator));
        items.filter_map(|item| str::from_utf8(item.trim_ascii()).ok())
    }

    fn lists(&self, name: &str, token: &str) -> bool {
        self.items(name, b',').any(|item| item.eq_ignore_ascii_case(token))
    }

    fn answer(&self, request_len: usize, settings: &WebSocket) -> Result<Upgrade, Rejection> {
        let path = self.0.path.and_then(|target| target.split('?').next()).unwrap_or_default();
        require(!path.ends_with("/mqtt"), "404 Not Found", "MQTT is not available")?;
        require(self.0.method == Some("GET"), "405 Method Not Allowed", "request method must be GET")?;
        let host = self.first("Host").filter(|_| self.all("Host").count() == 1);
        require(host.is_some(), BAD_REQUEST, "'Host' missing in request")?;
        require(self.lists("Upgrade", "websocket"), BAD_REQUEST, "invalid value for header 'Upgrade'")?;
        require(self.lists("Connection", "Upgrade"), BAD_REQUEST, "invalid value for header 'Connection'")?;
        let key = self.first("Sec-WebSocket-Key").unwrap_or_default();
        require(STANDARD.decode(key).is_ok_and(|key| key.len() == 16), BAD_REQUEST, "key missing or invalid")?;
        require(self.lists("Sec-WebSocket-Version", "13"), BAD_REQUEST, "invalid version")?;
        // Only browsers send an origin, and only their users need the protection.
        if let Some(origin) = self.first("Origin").or_else(|| self.first("Sec-WebSocket-Origin")) {
            let (origin, own) = (parse_origin(origin), host.and_then(|host| locate(settings.tls.is_some(), host)));
            let is_same = !settings.same_origin || origin.is_some() && origin == own;
            require(is_same, "403 Forbidden", "origin not allowed: not same origin")?;
            let allowed = &settings.allowed_origins;
            let is_listed = allowed.is_empty() || origin.is_some_and(|origin| allowed.contains(&origin));
            require(is_listed, "403 Forbidden", "origin not allowed: not in the allowed list")?;
        }
        let facts = self.facts(path.ends_with(LEAF_PATH), settings);
        Ok(Upgrade { request_len, response: acceptance(key, &facts, settings), facts })
    }

    fn facts(&self, is_leaf: bool, settings: &WebSocket) -> WebFacts {
        let agent = self.first("User-Agent").unwrap_or_default();
        let cookie = |wanted: &Option<String>| {
            let cookies = self.items("Cookie", b';').filter_map(|cookie| cookie.split_once('='));
            let (_, value) = cookies.filter(|(name, _)| Some(name.trim_end()) == wanted.as_deref()).last()?;
            Some(value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value).to_owned())
        };
        WebFacts {
            is_leaf,
            is_compressed: settings.compression && self.items("Sec-WebSocket-Extensions", b',').any(offers_deflate),
            allows_unmasked: self.first("Nats-No-Masking") == Some("true"),
            is_browser: !is_leaf && agent.starts_with("Mozilla/"),
            // Other browsers also send `Safari/`, but not `Version/`.
            is_safari: agent.contains("Version/") && agent.contains("Safari/"),
            forwarded_for: self.items("X-Forwarded-For", b',').next().and_then(|address| address.parse().ok()),
            cookies: Cookies {
                user: cookie(&settings.user_cookie),
                password: cookie(&settings.pass_cookie),
                token: cookie(&settings.token_cookie),
            },
        }
    }
}

/// An offer that asks for a smaller window is declined: the compressor has only the largest.
fn offers_deflate(offer: &str) -> bool {
    let mut words = offer.split(';').map(str::trim);
    let shrinks_window = |word: &str| {
        word.split_once('=').is_some_and(|(name, bits)| {
            name.trim().eq_ignore_ascii_case("server_max_window_bits") && bits.trim_matches([' ', '"']) != "15"
        })
    };
    words.next().is_some_and(|name| name.eq_ignore_ascii_case("permessage-deflate")) && !words.any(shrinks_window)
}

/// The value of `Sec-WebSocket-Accept` that answers `key`.
pub(super) fn proof(key: &str) -> String {
    STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{key}{KEY_SUFFIX}").as_bytes()))
}

fn acceptance(key: &str, facts: &WebFacts, settings: &WebSocket) -> String {
    let mut response = String::from("HTTP/1.1 101 Switching Protocols\r\n");
    let mut add = |name: &str, value: &str| write!(response, "{name}: {value}\r\n").expect("a string takes all");
    add("Upgrade", "websocket");
    add("Connection", "Upgrade");
    add("Sec-WebSocket-Accept", &proof(key));
    if facts.is_compressed {
        add("Sec-WebSocket-Extensions", DEFLATE_TERMS);
    }
    if facts.allows_unmasked {
        add("Nats-No-Masking", "true");
    }
    settings.headers.iter().for_each(|(name, value)| add(name, value));
    response + "\r\n"
}

fn parse_origin(origin: &str) -> Option<WebOrigin> {
    let (scheme, rest) = origin.split_once("://")?;
    let is_https = scheme.eq_ignore_ascii_case("https");
    let authority = rest.split(['/', '?']).next().filter(|_| is_https || scheme.eq_ignore_ascii_case("http"))?;
    locate(is_https, authority)
}

fn locate(is_https: bool, authority: &str) -> Option<WebOrigin> {
    let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (authority, if is_https { 443 } else { 80 }),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    Some(WebOrigin { is_https, host: host.to_ascii_lowercase(), port })
}
