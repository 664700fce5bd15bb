//! The `INFO` line.

use std::net::IpAddr;

use serde::Serialize;

use super::{ProtocolError, connect};
use crate::base::ids::ClientId;

/// The nats-server release whose client protocol corelay speaks. Clients read it to decide which features to use.
pub const NATS_VERSION: &str = "2.15.1";
/// The highest of nats-server's JetStream API levels whose features all work.
pub const API_LEVEL: u32 = 4;

/// What every client is told about this broker.
#[derive(Debug, Clone, Default, Serialize)]
pub struct ServerInfo {
    pub server_id: String,
    pub server_name: String,
    pub host: String,
    pub port: u16,
    pub headers: bool,
    pub max_payload: usize,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub jetstream: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
}

/// What one client is told besides.
#[derive(Debug, Default, Serialize)]
pub struct Greeting<'a> {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auth_required: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tls_required: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tls_verify: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub tls_available: bool,
    /// The address is still a proxy's.
    #[serde(skip)]
    pub hides_client_ip: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nonce: Option<&'a str>,
    /// Given in the update that follows the client's first `PONG`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_account: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub acc_is_sys: bool,
    /// The broker is in lame duck mode.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ldm: bool,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub cluster: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cluster_dynamic: bool,
    /// The servers that the client may turn to.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub connect_urls: &'a [String],
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    server: &'a ServerInfo,
    version: &'static str,
    corelay_version: &'static str,
    proto: u8,
    api_lvl: u32,
    /// The Go release that built the server. Some clients insist on the field.
    go: &'static str,
    client_id: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    client_ip: Option<IpAddr>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    connect_info: bool,
    #[serde(flatten)]
    greeting: &'a Greeting<'a>,
}

impl ServerInfo {
    pub fn write_line(&self, client: ClientId, client_ip: IpAddr, greeting: &Greeting<'_>, out: &mut Vec<u8>) {
        let line = Line {
            server: self,
            version: NATS_VERSION,
            corelay_version: env!("CARGO_PKG_VERSION"),
            proto: 1,
            api_lvl: API_LEVEL,
            go: "none",
            client_id: client.0,
            client_ip: (!greeting.hides_client_ip).then(|| client_ip.to_canonical()),
            connect_info: greeting.remote_account.is_some(),
            greeting,
        };
        out.extend_from_slice(b"INFO ");
        serde_json::to_writer(&mut *out, &line).expect("strings and numbers serialize");
        out.extend_from_slice(b" \r\n");
    }

    /// An `INFO` from a client means nothing, but must be well formed.
    pub fn check_from_client(json: &[u8]) -> Result<(), ProtocolError> {
        connect::fields(json).map(drop).ok_or(ProtocolError::BadJson("INFO"))
    }
}
