//! The features of nats-server 2.15.1 that corelay lacks. A key or flag that asks for one is refused by name.

use super::value::Value;

#[derive(Clone, Copy)]
pub(super) struct Absent(&'static str);

pub(super) const CLUSTERING: Absent = Absent("clustering");
pub(super) const GATEWAYS: Absent = Absent("gateways");
pub(super) const LEAF_NODES: Absent = Absent("leaf nodes");
pub(super) const MQTT: Absent = Absent("MQTT");
pub(super) const OPERATOR_JWTS: Absent = Absent("operator JWTs");
pub(super) const AUTH_CALLOUT: Absent = Absent("auth callout");
pub(super) const ENCRYPTION: Absent = Absent("encrypted streams");
pub(super) const CERTIFICATE_STORE: Absent = Absent("the certificate store of Windows");

impl Absent {
    /// An empty string asks for nothing. The refusal never repeats the value, which may be a secret.
    pub fn check(self, value: &Value) -> Result<(), String> {
        if value.text() == Ok("") { Ok(()) } else { Err(format!("corelay does not support {}", self.0)) }
    }
}
