//! The options of an INFO or CONNECT, in the order sent. A name that is sent twice is there twice.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

/// Parsed, an object takes over a hundred times its shortest spelling. Real options have a handful.
const BRACKETS_MAX: usize = 10_000;

pub type Options<'a> = Vec<(Cow<'a, str>, Value)>;

/// `None` unless it is a JSON object. As for a server, bytes that are not UTF-8 are no reason to refuse it.
pub fn parse(json: &[u8]) -> Option<Options<'_>> {
    if json.len() > BRACKETS_MAX && memchr::memchr2_iter(b'{', b'[', json).count() > BRACKETS_MAX {
        return None;
    }
    match str::from_utf8(json) {
        Ok(text) => parse_text(text),
        Err(_) => {
            let text = String::from_utf8_lossy(json);
            Some(parse_text(&text)?.into_iter().map(|(name, value)| (name.into_owned().into(), value)).collect())
        }
    }
}

fn parse_text(text: &str) -> Option<Options<'_>> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.deserialize_map(Members).ok().filter(|_| parser.end().is_ok())
}

struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Options<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut members: M) -> Result<Self::Value, M::Error> {
        const USUAL_COUNT: usize = 16;
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
        let mut options = Vec::with_capacity(USUAL_COUNT);
        while let Some((Name(name), value)) = members.next_entry()? {
            options.push((name, value));
        }
        Ok(options)
    }
}
