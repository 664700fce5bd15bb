//! The steps of dialling a leaf remote, in the order that its settings and its first `INFO` ask for.

use serde::Deserialize;

use super::connection::Connection;
use super::{Dialled, connect_directly, find_connector, outdated, proxy};
use crate::cluster::{DialError, DialPlan};
use crate::config::{Config, HandshakeFirst, LeafRemote, LinkScheme};
use crate::transport::{ListenerKind, Transports, UpgradeRequest};

/// How much of an unexpected first line is logged.
const QUOTED_BYTES_MAX: usize = 80;

pub fn dial(
    plan: &DialPlan,
    remote: &LeafRemote,
    config: &Config,
    transports: &Transports,
) -> Result<Dialled, DialError> {
    let is_same = |it: &LeafRemote| it.account == remote.account && it.urls == remote.urls && it.tls == remote.tls;
    if !config.links.leafnodes.remotes.iter().any(is_same) {
        return Err(outdated());
    }
    let configured = find_connector(transports, ListenerKind::Leaf, remote.tls.as_ref())?;
    let connection = match &remote.proxy {
        Some(proxy) => {
            proxy::open_tunnel(proxy, &plan.url).map_err(|cause| DialError::Failed(format!("proxy error: {cause}")))?
        }
        None => connect_directly(plan, remote.dial_timeout)?,
    };
    let start_tls = |connection: &mut Connection| {
        connection.start_tls(configured.map_or_else(|| transports.connectors.implicit(config), Ok)?, plan)
    };
    open(connection, plan, remote, start_tls).map_err(DialError::Failed)
}

fn open(
    mut connection: Connection,
    plan: &DialPlan,
    remote: &LeafRemote,
    start_tls: impl FnOnce(&mut Connection) -> Result<(), String>,
) -> Result<Dialled, String> {
    // A URL that the hub has named has no scheme of its own, and is reached in the way of the configured ones.
    let has_scheme = |scheme| plan.url.scheme == scheme || remote.urls.iter().any(|url| url.scheme == scheme);
    if has_scheme(LinkScheme::Ws) || has_scheme(LinkScheme::Wss) {
        if remote.tls.is_some() || has_scheme(LinkScheme::Wss) {
            start_tls(&mut connection)?;
        }
        let request = UpgradeRequest::new(remote);
        connection
            .start_websocket(&request, &request.text(&plan.url), remote.first_info_timeout)
            .map_err(|cause| format!("websocket handshake error: {cause}"))?;
    } else if remote.tls.as_ref().is_some_and(|tls| tls.handshake_first != HandshakeFirst::No) {
        start_tls(&mut connection)?;
    } else {
        let info = connection.read_info(remote.first_info_timeout).and_then(FirstInfo::parse);
        let info = info.map_err(|cause| format!("cannot read the first INFO: {cause}"))?;
        if info.tls_required || remote.tls.is_some() {
            start_tls(&mut connection)?;
        }
    }
    connection.finish()
}

#[derive(Deserialize)]
struct FirstInfo {
    #[serde(default)]
    tls_required: bool,
}

impl FirstInfo {
    fn parse(line: &[u8]) -> Result<Self, String> {
        match line.split_at_checked("INFO".len()) {
            Some((name, json)) if name.eq_ignore_ascii_case(b"INFO") => {
                serde_json::from_slice(json).map_err(|error| error.to_string())
            }
            _ => Err(format!("the server sent \"{}\"", line[..line.len().min(QUOTED_BYTES_MAX)].escape_ascii())),
        }
    }
}
