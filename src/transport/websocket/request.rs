//! The HTTP request with which a leaf node opens a WebSocket, and the check of the hub's response.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::frame::random_bytes;
use super::upgrade::{DEFLATE_TERMS, HEADERS_MAX, LEAF_PATH, WebFacts, proof};
use crate::config::{LeafRemote, LinkUrl};

/// What would end a request's path.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'?').add(b'#');

pub struct UpgradeRequest {
    key: String,
    offers_compression: bool,
    offers_no_masking: bool,
}

impl UpgradeRequest {
    pub fn new(remote: &LeafRemote) -> Self {
        let key = STANDARD.encode(random_bytes::<16>());
        Self { key, offers_compression: remote.ws_compression, offers_no_masking: remote.ws_no_masking }
    }

    pub fn text(&self, url: &LinkUrl) -> String {
        let (path, key) = (utf8_percent_encode(&url.path, ESCAPED), &self.key);
        let mut text = format!(
            "GET {path}{LEAF_PATH} HTTP/1.1\r\nHost: {url}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Key: {key}\r\nSec-WebSocket-Version: 13\r\n"
        );
        if self.offers_compression {
            text += &format!("Sec-WebSocket-Extensions: {DEFLATE_TERMS}\r\n");
        }
        if self.offers_no_masking {
            text += "Nats-No-Masking: true\r\n";
        }
        text + "\r\n"
    }

    /// Returns what was agreed and the length of the response, or `None` if `bytes` do not hold all of it.
    pub fn judge(&self, bytes: &[u8]) -> Result<Option<(WebFacts, usize)>, String> {
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut response = httparse::Response::new(&mut headers);
        let status = response.parse(bytes).map_err(|error| format!("the response is not HTTP: {error}"))?;
        let httparse::Status::Complete(len) = status else { return Ok(None) };
        if let Some(code) = response.code.filter(|&code| code != 101) {
            return Err(format!("the response has the status {code}"));
        }
        let items = |name: &str| -> Vec<&str> {
            let headers = response.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            let values = headers.map(|header| str::from_utf8(header.value).unwrap_or("\u{fffd}"));
            values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty()).collect()
        };
        let lists = |name, token| items(name).iter().any(|item| item.eq_ignore_ascii_case(token));
        if !lists("Upgrade", "websocket") || !lists("Connection", "Upgrade") {
            return Err("the response is no upgrade to WebSocket".into());
        }
        if items("Sec-WebSocket-Accept") != [proof(&self.key)] {
            return Err("the response does not match the request's key".into());
        }
        let is_compressed = match items("Sec-WebSocket-Extensions")[..] {
            [] => false,
            [terms] if self.offers_compression && are_as_offered(terms) => true,
            _ => return Err("the response has an extension that was not offered".into()),
        };
        let allows_unmasked = self.offers_no_masking && lists("Nats-No-Masking", "true");
        Ok(Some((WebFacts { is_leaf: true, is_compressed, allows_unmasked, ..WebFacts::default() }, len)))
    }
}

/// The server must compress each message on its own, and leave the client the largest window.
fn are_as_offered(terms: &str) -> bool {
    let terms = terms.to_ascii_lowercase();
    let words: Vec<_> = terms.split(';').map(str::trim).collect();
    let is_harmless =
        |word: &&str| word.ends_with("_no_context_takeover") || word.starts_with("server_max_window_bits");
    words[0] == "permessage-deflate"
        && words.contains(&"server_no_context_takeover")
        && words[1..].iter().all(is_harmless)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_must_prove_the_key_and_keep_to_the_offer() {
        let request = UpgradeRequest { key: "k".into(), offers_compression: true, offers_no_masking: false };
        let judge = |key: &str, more: &str| {
            let head = "HTTP/1.1 101 OK\r\nupgrade: WebSocket\r\nConnection: upgrade\r\nSec-Websocket-Accept";
            let response = format!("{head}: {}\r\n{more}\r\n", proof(key));
            assert_eq!(request.judge(&response.as_bytes()[..response.len() - 1]), Ok(None));
            request.judge(response.as_bytes()).map(|agreed| agreed.unwrap().0)
        };
        assert!(!judge("k", "Nats-No-Masking: true\r\n").unwrap().allows_unmasked);
        assert!(judge("k", &format!("Sec-WebSocket-Extensions: {DEFLATE_TERMS}\r\n")).unwrap().is_compressed);
        assert!(judge("k", "Sec-WebSocket-Extensions: permessage-deflate\r\n").is_err());
        assert!(judge("other", "").is_err());
        assert_eq!(request.judge(b"HTTP/1.1 404 Not Found\r\n\r\n").unwrap_err(), "the response has the status 404");
    }
}
