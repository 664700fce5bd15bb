//! Connects to another server, and sets up what comes before the NATS protocol: a proxy's tunnel, TLS and WebSocket.
//!
//! A link whose settings ask for TLS is never handed over without it. Every step has a deadline and buffers a bounded
//! amount, except that the name lookup takes as long as the system's resolver allows. All of it blocks, so no shard
//! calls it.

mod addresses;
mod connection;
mod leaf;
mod proxy;
#[cfg(test)]
mod tests;

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use self::connection::Connection;
use crate::cluster::{DialError, DialPlan, DialPurpose};
use crate::config::{Config, Tls};
use crate::transport::{Codec, Connector, ListenerKind, Transports};

/// For each address of a route's or a gateway's host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Dialled {
    /// It does not block, and has `TCP_NODELAY`.
    pub socket: TcpStream,
    /// The other end of the socket, which is the proxy if there is one.
    pub address: SocketAddr,
    /// `None` for plain TCP. It has no backlog.
    pub codec: Option<Box<Codec>>,
    /// The bytes of the protocol that have been read and unwrapped already.
    pub input: Vec<u8>,
}

pub fn dial(plan: &DialPlan, config: &Config, transports: &Transports) -> Result<Dialled, DialError> {
    // Another server may have named the host, which goes into HTTP requests.
    if !plan.url.host.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(DialError::Failed("the host's name is not valid".into()));
    }
    let (kind, tls) = match &plan.purpose {
        DialPurpose::Leaf(remote) => return leaf::dial(plan, remote, config, transports),
        DialPurpose::Route { .. } => {
            (ListenerKind::Route, config.links.cluster.as_ref().ok_or_else(outdated)?.listener.tls.as_ref())
        }
        DialPurpose::Gateway(name) => {
            let gateway = config.links.gateway.as_ref().ok_or_else(outdated)?;
            let remote = gateway.remotes.iter().find(|remote| remote.name == *name);
            (ListenerKind::Gateway, remote.and_then(|remote| remote.tls.as_ref()).or(gateway.listener.tls.as_ref()))
        }
    };
    let connector = find_connector(transports, kind, tls)?;
    let mut connection = connect_directly(plan, CONNECT_TIMEOUT)?;
    if let Some(connector) = connector {
        connection.start_tls(connector, plan).map_err(DialError::Failed)?;
    }
    connection.finish().map_err(DialError::Failed)
}

fn outdated() -> DialError {
    DialError::Failed("a reload has changed its settings".into())
}

fn find_connector<'a>(
    transports: &'a Transports,
    kind: ListenerKind,
    tls: Option<&Tls>,
) -> Result<Option<&'a Connector>, DialError> {
    tls.map(|tls| transports.connectors.find(kind, tls).ok_or_else(outdated)).transpose()
}

fn connect_directly(plan: &DialPlan, timeout: Duration) -> Result<Connection, DialError> {
    let mut found = match plan.address {
        Some(address) => vec![address],
        None => addresses::look_up(&plan.url.host, plan.url.port).map_err(DialError::Failed)?,
    };
    found.retain(|address| !plan.own_addresses.contains(address));
    if found.is_empty() {
        return Err(DialError::OwnAddress);
    }
    addresses::connect_to_any(found, timeout).map_err(DialError::Failed)
}
