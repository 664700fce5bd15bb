//! The features of nats-server 2.15.1 that corelay lacks. A key or flag that asks for one is refused by name.

use super::value::Value;

#[derive(Clone, Copy)]
pub(super) struct Unsupported(&'static str);

pub(super) const HTTPS_PROXIES: Unsupported = Unsupported("HTTPS proxies");
pub(super) const MQTT: Unsupported = Unsupported("MQTT");
pub(super) const OPERATOR_JWTS: Unsupported = Unsupported("operator JWTs");
pub(super) const AUTH_CALLOUT: Unsupported = Unsupported("auth callout");
pub(super) const ENCRYPTION: Unsupported = Unsupported("encrypted streams");
pub(super) const CERTIFICATE_STORE: Unsupported = Unsupported("the certificate store of Windows");

impl Unsupported {
    /// An empty string asks for nothing. The refusal never repeats the value, which may be a secret.
    pub fn check(self, value: &Value) -> Result<(), String> {
        if value.text() == Ok("") { Ok(()) } else { Err(format!("corelay does not support {}", self.0)) }
    }
}
