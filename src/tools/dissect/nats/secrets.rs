//! Says what counts as a credential. Applications' own payloads are not searched for any.

use serde_json::Value;

use super::options::Options;
use crate::protocol::{ControlLine, SECRET_FIELDS};

pub const MASK: &str = "[REDACTED]";

/// Beside the protocol's own names: a client that misnames an option has still sent its secret.
const SECRET_WORDS: [&str; 5] = ["pass", "token", "secret", "seed", "jwt"];
const SECRET_HEADERS: [&str; 6] =
    ["Authorization", "Proxy-Authorization", "Cookie", "Set-Cookie", "X-Api-Key", "X-Auth-Token"];

pub fn is_secret_header(name: &[u8]) -> bool {
    let name = name.trim_ascii();
    SECRET_HEADERS.iter().any(|secret| name.eq_ignore_ascii_case(secret.as_bytes()))
}

/// An auth callout carries the whole CONNECT of another client. On a link whose dialect was guessed, the subject may
/// have been taken for another word of the line.
pub fn has_secret_payload(line: &ControlLine<'_>) -> bool {
    [line.subject, line.account, line.sid, line.reply].into_iter().any(|word| word == b"$SYS.REQ.USER.AUTH")
}

/// A leaf node sends the token in its URL as a user's name too.
pub fn mask_token_as_user(options: &mut Options<'_>) {
    let token = options.iter().find(|(name, value)| name == "auth_token" && value != "").map(|it| it.1.clone());
    for (_, user) in options.iter_mut().filter(|(name, value)| name == "user" && Some(value) == token.as_ref()) {
        *user = MASK.into();
    }
}

fn is_secret_option(name: &str) -> bool {
    let has_word_at = |at: usize| {
        let is_word = |word: &str| {
            name.as_bytes()[at..].get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
        };
        SECRET_WORDS.into_iter().any(|word| word.as_bytes()[0] == name.as_bytes()[at] | 0x20 && is_word(word))
    };
    SECRET_FIELDS.iter().any(|secret| name.eq_ignore_ascii_case(secret)) || (0..name.len()).any(has_word_at)
}

/// Masks at any depth, which the JSON parser has bounded. That an option is empty is no secret.
pub fn mask(name: &str, value: &mut Value) {
    let is_blank = value.is_null() || value.is_boolean() || value.as_str() == Some("");
    if !is_blank && is_secret_option(name) { *value = MASK.into() } else { mask_within(value) }
}

fn mask_within(value: &mut Value) {
    match value {
        Value::Object(options) => options.iter_mut().for_each(|(name, value)| mask(name, value)),
        Value::Array(values) => values.iter_mut().for_each(mask_within),
        Value::String(text) => {
            if let Some(masked) = without_login(text) {
                *text = masked;
            }
        }
        _ => {}
    }
}

/// `None` unless the text is a URL with a login.
pub fn without_login(text: &str) -> Option<String> {
    let (before, host) = text.rsplit_once('@')?;
    Some(format!("{}://{MASK}@{host}", before.split_once("://")?.0))
}
