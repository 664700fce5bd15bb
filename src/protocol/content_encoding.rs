//! Compresses a report as its request's `Accept-Encoding` asks. Message traces and the system account both use it.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContentEncoding {
    /// The request has no `Accept-Encoding`, so the reply has no `Content-Encoding`.
    Unspecified,
    /// The request names no encoding that the broker knows.
    Identity,
    Gzip,
    Snappy,
}

impl ContentEncoding {
    /// Chooses by the value of `Accept-Encoding`. Snappy goes before gzip, in whatever order they are named.
    pub fn negotiate(accepted: Option<&[u8]>) -> Self {
        match accepted.map(|names| String::from_utf8_lossy(names).to_ascii_lowercase()) {
            None => Self::Unspecified,
            Some(names) if names.contains("snappy") || names.contains("s2") => Self::Snappy,
            Some(names) if names.contains("gzip") => Self::Gzip,
            Some(_) => Self::Identity,
        }
    }

    /// Returns the header block, which may be empty, and the payload. To bound the time that this takes, gzip frames a
    /// body of more than `deflated_bytes_max` without compressing it.
    pub fn encode(self, body: Vec<u8>, deflated_bytes_max: usize) -> (String, Vec<u8>) {
        let (name, payload) = match self {
            Self::Unspecified => return (String::new(), body),
            Self::Identity => ("identity", body),
            Self::Gzip if body.len() > deflated_bytes_max => ("gzip", gzip(&body, Compression::none())),
            Self::Gzip => ("gzip", gzip(&body, Compression::fast())),
            Self::Snappy => ("snappy", snappy(&body)),
        };
        (format!("NATS/1.0\r\nContent-Encoding: {name}\r\n\r\n"), payload)
    }
}

fn gzip(bytes: &[u8], level: Compression) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), level);
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes every write")
}

fn snappy(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = snap::write::FrameEncoder::new(Vec::new());
    encoder.write_all(bytes).ok().and_then(|()| encoder.into_inner().ok()).expect("a vector takes every write")
}

#[cfg(test)]
mod tests {
    use super::ContentEncoding::{self, Gzip, Identity, Snappy, Unspecified};

    #[test]
    fn snappy_is_preferred_and_case_is_ignored() {
        let chosen = ["gzip, S2", "GZIP", "br"].map(|names| ContentEncoding::negotiate(Some(names.as_bytes())));
        assert_eq!(chosen, [Snappy, Gzip, Identity]);
        assert_eq!(ContentEncoding::negotiate(None), Unspecified);
    }

    #[test]
    fn gzip_only_frames_a_body_beyond_the_limit() {
        let len = |deflated_bytes_max| Gzip.encode(vec![0; 1000], deflated_bytes_max).1.len();
        assert!(len(1000) < 1000 && len(999) > 1000);
    }
}
