//! The API level that corelay offers, and the `_nats.*` metadata that tells clients of it.

use std::collections::BTreeMap;

use super::decimal;
use super::errors::{ApiError, refuse_if};
use super::message::headers;
use crate::protocol::{API_LEVEL, NATS_VERSION};

const REQUIRED_LEVEL_KEY: &str = "_nats.req.level";
const LEVEL_KEY: &str = "_nats.level";
const VERSION_KEY: &str = "_nats.ver";

pub type Metadata = BTreeMap<String, String>;

/// Refuses a request whose headers ask for more than `API_LEVEL`.
pub fn check_required_level(headers: &[u8]) -> Result<(), ApiError> {
    let Some(required) = headers::find(headers, b"Nats-Required-Api-Level") else { return Ok(()) };
    refuse_if(decimal::number(required).is_none_or(|level| level > API_LEVEL.into()), ApiError::required_api_level)
}

/// Makes `metadata` fit to keep: it says what the config needs, and nothing of the server that happens to run it.
pub(super) fn prepare_to_store(metadata: &mut Metadata, required_level: u32) {
    metadata.remove(LEVEL_KEY);
    metadata.remove(VERSION_KEY);
    metadata.insert(REQUIRED_LEVEL_KEY.into(), required_level.to_string());
}

pub(super) fn prepare_to_report(metadata: &mut Metadata) {
    metadata.insert(LEVEL_KEY.into(), API_LEVEL.to_string());
    metadata.insert(VERSION_KEY.into(), NATS_VERSION.into());
}

pub(super) fn size(metadata: &Metadata) -> usize {
    metadata.iter().map(|(key, value)| key.len() + value.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_higher_or_unreadable_level_is_refused() {
        let check = |level: &str| {
            check_required_level(format!("NATS/1.0\r\nNats-Required-Api-Level: {level}\r\n\r\n").as_bytes())
        };
        assert_eq!((check_required_level(b""), check(&API_LEVEL.to_string())), (Ok(()), Ok(())));
        for level in [&(API_LEVEL + 1).to_string(), "x"] {
            assert_eq!(check(level).unwrap_err().err_code, 10185);
        }
    }
}
