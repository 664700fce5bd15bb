//! The headers that every message of a scenario carries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Below the 64 KiB that a stream takes, with room for what the rig and the server add.
const FIELDS_BYTES_MAX: usize = 60 << 10;
/// A server acts on headers whose names start with this, and the rig could not tell what should arrive.
const RESERVED_PREFIX: &str = "nats-";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Headers(BTreeMap<String, String>);

impl Headers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The lines of a header block, between its first line and its empty last one.
    pub fn fields(&self) -> String {
        self.0.iter().map(|(name, value)| format!("{name}: {}\r\n", value.trim())).collect()
    }

    /// The rule that they break, if any.
    pub(super) fn check(&self) -> Result<(), String> {
        for (name, value) in &self.0 {
            if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':') {
                return Err(format!("must have ASCII names without spaces or colons, not {name:?}"));
            }
            if name.to_ascii_lowercase().starts_with(RESERVED_PREFIX) {
                return Err(format!("cannot have {name}, since a server acts on Nats- headers; for ids, set `ids`"));
            }
            if value.contains(char::is_control) {
                return Err(format!("cannot have a line break or another control character in {name}"));
            }
        }
        match self.fields().len() {
            ..=FIELDS_BYTES_MAX => Ok(()),
            len => Err(format!("must take at most {FIELDS_BYTES_MAX} bytes, not {len}")),
        }
    }
}

impl Extend<(String, String)> for Headers {
    fn extend<I: IntoIterator<Item = (String, String)>>(&mut self, fields: I) {
        self.0.extend(fields);
    }
}
