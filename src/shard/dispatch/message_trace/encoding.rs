//! Puts a report in the encoding that its `Accept-Encoding` names.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

/// Compressing more would hold up the shard, so gzip only frames a larger report. Snappy is about as fast as
/// writing the JSON was.
const COMPRESSED_BYTES_MAX: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Unasked,
    /// None of those asked for is known.
    Identity,
    Gzip,
    Snappy,
}

impl Encoding {
    pub fn accepted(header: Option<&[u8]>) -> Self {
        match header.map(|names| super::text(names).to_ascii_lowercase()) {
            None => Self::Unasked,
            Some(names) if names.contains("snappy") || names.contains("s2") => Self::Snappy,
            Some(names) if names.contains("gzip") => Self::Gzip,
            Some(_) => Self::Identity,
        }
    }

    /// Returns the header block, which may be empty, and the payload.
    pub fn encode(self, json: Vec<u8>) -> (String, Vec<u8>) {
        let (name, payload) = match self {
            Self::Unasked => return (String::new(), json),
            Self::Identity => ("identity", json),
            Self::Gzip => ("gzip", gzip(&json)),
            Self::Snappy => ("snappy", snappy(&json)),
        };
        (format!("NATS/1.0\r\nContent-Encoding: {name}\r\n\r\n"), payload)
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let level = if bytes.len() > COMPRESSED_BYTES_MAX { Compression::none() } else { Compression::fast() };
    let mut encoder = GzEncoder::new(Vec::new(), level);
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes every write")
}

fn snappy(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = snap::write::FrameEncoder::new(Vec::new());
    encoder.write_all(bytes).ok().and_then(|()| encoder.into_inner().ok()).expect("a vector takes every write")
}
