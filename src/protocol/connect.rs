//! The options in a client's `CONNECT`.

use serde_json::{Map, Value};

use super::ProtocolError;

pub const SECRET_FIELDS: [&str; 6] = ["pass", "auth_token", "jwt", "sig", "proxy_sig", "nkey"];

/// The defaults apply to a client that sends no `CONNECT` too, such as a person at a terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnectOptions {
    pub verbose: bool,
    pub pedantic: bool,
    pub echo: bool,
    pub headers: bool,
    pub no_responders: bool,
    /// Protocol level 1: the client understands an `INFO` at any time.
    pub takes_info_updates: bool,
}

/// What a client says of itself, for monitoring.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClientMetadata {
    pub name: Box<str>,
    pub lang: Box<str>,
    pub version: Box<str>,
}

/// What a client shows to log in. What it leaves out is empty.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub user: String,
    pub password: String,
    pub token: String,
    pub nkey: String,
    pub signature: String,
    pub proxy_signature: String,
}

impl Credentials {
    pub fn names_nobody(&self) -> bool {
        [&self.user, &self.password, &self.token, &self.nkey].iter().all(|given| given.is_empty())
    }

    /// For the log. Anything but a user's public key may be a seed in the wrong place.
    pub fn shown_nkey(&self) -> &str {
        let is_public = self.nkey.starts_with('U') && self.nkey.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if is_public { &self.nkey } else { "[REDACTED]" }
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            verbose: true,
            pedantic: true,
            echo: true,
            headers: false,
            no_responders: false,
            takes_info_updates: false,
        }
    }
}

impl ConnectOptions {
    /// Applies a `CONNECT` over these options, the metadata and the credentials. As in nats-server, names ignore
    /// case and `null` changes nothing.
    pub fn updated(
        mut self,
        json: &[u8],
        server_has_headers: bool,
        (metadata, credentials): (&mut ClientMetadata, &mut Credentials),
    ) -> Result<Self, ProtocolError> {
        const BAD: ProtocolError = ProtocolError::BadJson("CONNECT");
        let mut level = i64::from(self.takes_info_updates);
        let mut chooses_account = false;
        for (name, value) in fields(json).ok_or(BAD)?.iter().filter(|(_, value)| !value.is_null()) {
            let (flag, text) = (value.as_bool().ok_or(BAD), value.as_str().ok_or(BAD));
            match name.to_ascii_lowercase().as_str() {
                "verbose" => self.verbose = flag?,
                "pedantic" => self.pedantic = flag?,
                "echo" => self.echo = flag?,
                "headers" => self.headers = flag? && server_has_headers,
                "no_responders" => self.no_responders = flag?,
                "protocol" => level = value.as_i64().ok_or(BAD)?,
                "account" => chooses_account |= !text?.is_empty(),
                "new_account" => chooses_account |= flag?,
                "tls_required" => _ = flag?,
                "name" => metadata.name = text?.into(),
                "lang" => metadata.lang = text?.into(),
                "version" => metadata.version = text?.into(),
                "user" => credentials.user = text?.into(),
                "pass" => credentials.password = text?.into(),
                "auth_token" => credentials.token = text?.into(),
                "nkey" => credentials.nkey = text?.into(),
                "sig" => credentials.signature = text?.into(),
                "proxy_sig" => credentials.proxy_signature = text?.into(),
                "jwt" => _ = text?,
                _ => {}
            }
        }
        self.takes_info_updates = level == 1;
        if chooses_account {
            Err(ProtocolError::AccountChosen)
        } else if !matches!(level, 0 | 1) {
            Err(ProtocolError::BadProtocolLevel)
        } else if self.no_responders && !self.headers {
            Err(ProtocolError::NoRespondersNeedsHeaders)
        } else {
            Ok(self)
        }
    }
}

/// A `CONNECT`'s JSON without its secrets, for the log.
pub fn redact_connect(json: &[u8]) -> String {
    let Some(mut fields) = fields(json) else { return "(not a JSON object)".into() };
    for (name, value) in &mut fields {
        if SECRET_FIELDS.iter().any(|secret| name.eq_ignore_ascii_case(secret)) {
            *value = "[REDACTED]".into();
        }
    }
    Value::Object(fields).to_string()
}

/// Bytes that are not UTF-8, as in a client's name, are no reason to refuse it.
pub(super) fn fields(json: &[u8]) -> Option<Map<String, Value>> {
    serde_json::from_str::<Option<_>>(&String::from_utf8_lossy(json)).ok().map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(json: &str) -> Result<ConnectOptions, ProtocolError> {
        ConnectOptions::default().updated(json.as_bytes(), true, (&mut Default::default(), &mut Default::default()))
    }

    #[test]
    fn names_ignore_case_and_null_keeps_the_default() {
        let options = connect(r#"{"Verbose":false,"echo":null,"later":[1]}"#).unwrap();
        assert_eq!(options, ConnectOptions { verbose: false, ..ConnectOptions::default() });
    }

    #[test]
    fn wrong_types_and_contradictions_are_errors() {
        for json in [r#"{"verbose":1}"#, r#"{"name":5}"#, "[]", "", r#"{"protocol":0.5}"#] {
            assert_eq!(connect(json), Err(ProtocolError::BadJson("CONNECT")), "{json}");
        }
        assert_eq!(connect(r#"{"protocol":2}"#), Err(ProtocolError::BadProtocolLevel));
        assert_eq!(connect(r#"{"no_responders":true}"#), Err(ProtocolError::NoRespondersNeedsHeaders));
        assert_eq!(connect(r#"{"account":"A"}"#), Err(ProtocolError::AccountChosen));
    }

    #[test]
    fn secrets_never_reach_the_log_even_from_broken_json() {
        assert_eq!(redact_connect(br#"{"PASS":"hush","user":"ann"}"#), r#"{"PASS":"[REDACTED]","user":"ann"}"#);
        assert!(!redact_connect(br#"{"pass":"hush""#).contains("hush"));
    }
}
