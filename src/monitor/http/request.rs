//! Reads the head of an HTTP/1 request. Any bytes give a request, a status to refuse them with, or a wish for more, and
//! that wish ends at [`HEAD_BYTES_MAX`].

use std::borrow::Cow;

use crate::transport::http_head::HEAD_BYTES_MAX;

const HEADERS_MAX: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// With its escapes resolved.
    pub path: String,
    pub query: String,
    pub is_head: bool,
    /// The connection closes after the answer. No endpoint takes a body, so a request with one is the last.
    pub is_last: bool,
}

impl Request {
    /// The first request in `input` and its length, `None` while it is incomplete, or the status that refuses it.
    pub fn parse(input: &[u8]) -> Result<Option<(Self, usize)>, u16> {
        let input = &input[..input.len().min(HEAD_BYTES_MAX)];
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut head = httparse::Request::new(&mut headers);
        let len = match head.parse(input) {
            Ok(httparse::Status::Complete(len)) => len,
            Ok(httparse::Status::Partial) if input.len() < HEAD_BYTES_MAX => return Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(431),
            Err(_) => return Err(400),
        };
        let target = without_origin(head.path.ok_or(400_u16)?).ok_or(400_u16)?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = Self {
            path: percent_encoding::percent_decode_str(if path.is_empty() { "/" } else { path })
                .decode_utf8_lossy()
                .into(),
            query: query.into(),
            is_head: head.method == Some("HEAD"),
            is_last: head.version != Some(1) || head.headers.iter().any(ends_connection),
        };
        Ok(Some((request, len)))
    }

    /// The first value that the query gives this name; empty if there is none.
    pub fn parameter(&self, name: &str) -> Cow<'_, str> {
        let mut pairs = form_urlencoded::parse(self.query.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value).unwrap_or_default()
    }
}

/// A proxy may send a whole URL.
fn without_origin(target: &str) -> Option<&str> {
    if target.starts_with('/') {
        return Some(target);
    }
    let (_, rest) = target.split_once("://")?;
    Some(&rest[rest.find(['/', '?']).unwrap_or(rest.len())..])
}

fn ends_connection(header: &httparse::Header<'_>) -> bool {
    let is = |name: &str| header.name.eq_ignore_ascii_case(name);
    let mut words = header.value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    is("transfer-encoding")
        || is("content-length") && header.value != b"0"
        || is("connection") && words.any(|word| word.eq_ignore_ascii_case(b"close"))
}

/// For fuzzers: no prefix is judged differently from the whole, and no query upsets the options' readers.
#[cfg(any(test, feature = "fuzzing"))]
pub fn assert_requests_are_read_soundly(input: &[u8]) {
    let whole = Request::parse(input);
    assert!(whole != Ok(None) || input.len() < HEAD_BYTES_MAX, "it waits beyond the limit");
    for cut in (0..input.len()).step_by(1 + input.len() / 64) {
        match (Request::parse(&input[..cut]), &whole) {
            (Ok(None), Ok(Some((_, len)))) => assert!(cut < *len, "it overlooked a whole request"),
            (Ok(None), _) => {}
            (early, _) => assert_eq!(early, whole, "cut at {cut}"),
        }
    }
    if let Ok(Some((request, len))) = whole {
        assert!(len <= input.len().min(HEAD_BYTES_MAX) && request.path.starts_with('/'));
        super::query::read_every_option(&request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(head: &str) -> Request {
        Request::parse(format!("{head}\r\n\r\n").as_bytes()).unwrap().unwrap().0
    }

    #[test]
    fn escapes_are_resolved_and_the_first_value_counts() {
        let request = parse("HEAD http://host:1/conn%7A?acc=%24G+1&acc=B HTTP/1.1");
        assert_eq!((&*request.path, &*request.parameter("acc"), request.is_head), ("/connz", "$G 1", true));
        assert_eq!(request.parameter("user"), "");
    }

    #[test]
    fn a_body_is_never_taken_for_the_next_request() {
        assert!(!parse("GET / HTTP/1.1\r\nContent-Length: 0").is_last);
        for rest in
            ["1.0", "1.1\r\ncontent-length: 5", "1.1\r\nTransfer-Encoding: chunked", "1.1\r\nConnection: x, Close"]
        {
            assert!(parse(&format!("GET / HTTP/{rest}")).is_last, "{rest}");
        }
    }

    #[test]
    fn damaged_requests_are_judged_the_same_however_they_are_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut input = b"GET /connz?subs=1&limit=5&acc=%41 HTTP/1.1\r\nHost: a\r\n\r\nGET".to_vec();
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..);
            assert_requests_are_read_soundly(&input);
        }
        assert_eq!(Request::parse(format!("GET /{}", "a".repeat(HEAD_BYTES_MAX)).as_bytes()), Err(431));
    }
}
