//! An HTTP answer. No header holds anything that a client chose.

use std::io::Write;

use serde::Serialize;

pub const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

pub struct Response {
    pub status: u16,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Response {
    pub fn json(report: &impl Serialize) -> Self {
        Self { status: 200, content_type: JSON, body: serde_json::to_vec_pretty(report).expect("reports serialize") }
    }

    /// For what only programs read.
    pub fn compact_json(report: &impl Serialize) -> Self {
        Self { status: 200, content_type: JSON, body: serde_json::to_vec(report).expect("reports serialize") }
    }

    pub fn text(status: u16, text: impl Into<String>) -> Self {
        Self { status, content_type: TEXT, body: text.into().into_bytes() }
    }

    pub fn refusal(status: u16) -> Self {
        Self::text(status, format!("{status} {}\n", reason(status)))
    }

    pub fn into_bytes(self, is_head: bool, is_last: bool) -> Vec<u8> {
        let Self { status, content_type, body } = self;
        let date = jiff::Timestamp::now().strftime("%a, %d %b %Y %H:%M:%S GMT");
        let cors = if content_type == JSON { "Access-Control-Allow-Origin: *\r\n" } else { "" };
        let close = if is_last { "Connection: close\r\n" } else { "" };
        let (reason, len, body) = (reason(status), body.len(), if is_head { &[] } else { &body[..] });
        let mut bytes = Vec::with_capacity(256 + body.len());
        write!(
            bytes,
            "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\nX-Content-Type-Options: nosniff\r\n\
             Date: {date}\r\nContent-Length: {len}\r\n{cors}{close}\r\n"
        )
        .expect("a vector takes every write");
        bytes.extend_from_slice(body);
        bytes
    }
}

fn reason(status: u16) -> &'static str {
    match status {
        200 => "OK",
        400 => "Bad Request",
        404 => "Not Found",
        431 => "Request Header Fields Too Large",
        503 => "Service Unavailable",
        _ => "Internal Server Error",
    }
}
