//! The digest of a config file, which is the one that nats-server gives for the same file.
//!
//! It is the SHA-256 of the file's tree as Go writes JSON: keys in order, no spaces, and a line feed at the end.

use std::fmt::{self, Write};

use aws_lc_rs::digest::{Context, SHA256};

use super::value::{Entry, Value};

pub(super) fn of(entries: &[Entry]) -> String {
    let mut hash = Hash(Context::new(&SHA256));
    hash.map(entries).and_then(|()| hash.write_char('\n')).expect("hashing cannot fail");
    hash.0.finish().as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

struct Hash(Context);

impl Write for Hash {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.update(text.as_bytes());
        Ok(())
    }
}

impl Hash {
    fn map(&mut self, entries: &[Entry]) -> fmt::Result {
        let mut entries: Vec<&Entry> = entries.iter().collect();
        entries.sort_by_key(|entry| &entry.key);
        self.write_char('{')?;
        for (index, entry) in entries.iter().enumerate() {
            self.write_str(if index == 0 { "" } else { "," })?;
            self.text(&entry.key)?;
            self.write_char(':')?;
            self.value(&entry.value)?;
        }
        self.write_char('}')
    }

    fn value(&mut self, value: &Value) -> fmt::Result {
        match value {
            Value::Bool(value) => write!(self, "{value}"),
            Value::Integer(value) | Value::Size(value, _) => write!(self, "{value}"),
            Value::Float(value) => write!(self, "{value}"),
            Value::Date(value) => write!(self, "\"{value}\""),
            Value::Text(text) => self.text(text),
            Value::Argument(text) => self.text(&text.to_string_lossy()),
            Value::Map(entries) => self.map(entries),
            Value::Array(members) => {
                self.write_char('[')?;
                for (index, member) in members.iter().enumerate() {
                    self.write_str(if index == 0 { "" } else { "," })?;
                    self.value(member)?;
                }
                self.write_char(']')
            }
        }
    }

    /// Go also escapes what could be taken for HTML, or for the end of a line in JavaScript.
    fn text(&mut self, text: &str) -> fmt::Result {
        const ESCAPED: [char; 5] = ['<', '>', '&', '\u{2028}', '\u{2029}'];
        let json = serde_json::Value::from(text).to_string();
        json.split_inclusive(ESCAPED).try_for_each(|piece| match piece.char_indices().next_back() {
            Some((end, last)) if ESCAPED.contains(&last) => write!(self, "{}\\u{:04x}", &piece[..end], u32::from(last)),
            _ => self.write_str(piece),
        })
    }
}
