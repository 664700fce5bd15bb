//! The JSON of `INFO` and `CONNECT` between servers. What a server leaves out is empty, false or 0.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::protocol::{Credentials, ProtocolError};

/// The level at which servers pass message traces on.
pub const LINK_PROTOCOL: i64 = 3;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Defines a struct whose fields are all left out where they have their default.
macro_rules! sparse_json {
    ($(#[$outer:meta])* $name:ident { $($(#[$inner:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$outer])*
        #[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$inner])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    };
}

sparse_json! {
    /// The subjects that may pass in one direction.
    #[derive(Debug)]
    WireRules {
        allow: Option<Vec<String>>,
        deny: Option<Vec<String>>,
    }
}

sparse_json! {
    #[derive(Debug)]
    LinkInfo {
        server_id: String,
        server_name: String,
        version: String,
        corelay_version: String,
        proto: i64,
        host: String,
        port: u16,
        /// Where other servers should dial this one: a URL for a route, and `host:port` for a leaf node.
        ip: String,
        headers: bool,
        auth_required: bool,
        tls_required: bool,
        tls_verify: bool,
        max_payload: i64,
        jetstream: bool,
        api_lvl: u32,
        domain: String,
        client_id: u64,
        nonce: String,
        cluster: String,
        cluster_dynamic: bool,
        connect_urls: Vec<String>,
        ws_connect_urls: Vec<String>,
        /// The server is a lame duck.
        ldm: bool,
        compression: String,
        import: Option<WireRules>,
        export: Option<WireRules>,
        /// These three say that a route gives leaf nodes' origins: in `LMSG` and `LS+`, in `LS-`, and where there is none.
        lnoc: bool,
        lnocu: bool,
        ln: bool,
        route_pool_size: i64,
        route_pool_idx: i64,
        route_account: String,
        /// Asks for `route_account` to be pinned, and is sent back once it is.
        route_acc_add_reqid: String,
        gossip_mode: u8,
        leafnode_urls: Vec<String>,
        /// A hub will answer `CONNECT` with an `INFO` that has `connect_info`.
        info_on_connect: bool,
        connect_info: bool,
        remote_account: String,
        acc_is_sys: bool,
        gateway: String,
        gateway_url: String,
        gateway_urls: Vec<String>,
        gateway_cmd: u8,
        gateway_cmd_payload: String,
        /// The gateway understands `_GR_.` replies.
        gateway_nrp: bool,
        /// The gateway tells all its interest, and wants no other message.
        gateway_iom: bool,
    }
}

sparse_json! {
    LinkConnect {
        /// A route's or a gateway's server id, and a leaf node's server name.
        name: String,
        server_id: String,
        version: String,
        corelay_version: String,
        /// Only a client gives this.
        lang: String,
        protocol: i64,
        user: String,
        pass: String,
        auth_token: String,
        nkey: String,
        jwt: String,
        sig: String,
        proxy_sig: String,
        /// nats-server takes these two as true where they are left out.
        verbose: Option<bool>,
        pedantic: Option<bool>,
        tls_required: bool,
        headers: bool,
        cluster: String,
        cluster_dynamic: bool,
        lnoc: bool,
        ln: bool,
        gateway: String,
        domain: String,
        jetstream: bool,
        is_hub: bool,
        deny_pub: Vec<String>,
        isolate: bool,
        compress_mode: String,
        remote_account: String,
    }
}

/// Whether the receiver of a route's `INFO` should pass it on to its other routes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum GossipMode {
    /// Unless the receiver has dialled because of gossip.
    #[default]
    Default = 0,
    Disabled = 1,
    Override = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GatewayCommand {
    /// The `INFO` is about another gateway.
    Gossip = 1,
    /// From now on the gateway tells all of one account's interest.
    AllSubsStart = 2,
    AllSubsComplete = 3,
}

/// Go writes `null` for an empty list.
fn read<T: DeserializeOwned>(json: &[u8], name: &'static str) -> Result<T, ProtocolError> {
    let mut fields: Map<String, Value> = serde_json::from_slice(json).map_err(|_| ProtocolError::BadJson(name))?;
    fields.retain(|_, value| !value.is_null());
    serde_json::from_value(fields.into()).map_err(|_| ProtocolError::BadJson(name))
}

fn line(name: &str, json: &impl Serialize) -> Vec<u8> {
    format!("{name} {}\r\n", serde_json::to_string(json).expect("it is plain data")).into_bytes()
}

impl LinkInfo {
    pub fn read(json: &[u8]) -> Result<Self, ProtocolError> {
        read(json, "INFO")
    }

    pub fn line(&self) -> Vec<u8> {
        line("INFO", self)
    }

    pub fn gossip_mode(&self) -> GossipMode {
        let modes = [GossipMode::Disabled, GossipMode::Override];
        modes.into_iter().find(|&mode| mode as u8 == self.gossip_mode).unwrap_or_default()
    }

    pub fn is_gateway_gossip(&self) -> bool {
        self.gateway_cmd == GatewayCommand::Gossip as u8
    }

    pub fn of_account_command(gateway: &str, command: GatewayCommand, account: &str) -> Self {
        let gateway_cmd_payload = BASE64_STANDARD.encode(account);
        Self { gateway: gateway.into(), gateway_cmd: command as u8, gateway_cmd_payload, ..Self::default() }
    }
}

impl LinkConnect {
    pub fn read(json: &[u8]) -> Result<Self, ProtocolError> {
        read(json, "CONNECT")
    }

    pub fn line(self) -> Vec<u8> {
        line("CONNECT", &Self { verbose: Some(false), pedantic: Some(false), ..self })
    }

    pub fn take_credentials(&mut self) -> Credentials {
        use std::mem::take;
        Credentials {
            user: take(&mut self.user),
            password: take(&mut self.pass),
            token: take(&mut self.auth_token),
            nkey: take(&mut self.nkey),
            signature: take(&mut self.sig),
            proxy_signature: take(&mut self.proxy_sig),
        }
    }
}
