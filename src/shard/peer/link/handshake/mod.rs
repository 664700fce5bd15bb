//! Takes a link from its first `INFO` to its first message. The steps that all kinds share are here.
//!
//! | Kind | The server that was dialled | The server that dials |
//! | --- | --- | --- |
//! | Route | `INFO` | `CONNECT` at once, and `INFO` after the other's |
//! | Leaf | `INFO`, and another in answer to `CONNECT` | `CONNECT` |
//! | Gateway | `INFO` | `CONNECT` and `INFO` |
//!
//! To compress, the server that dials answers the first `INFO` with its own. All after those two is an S2 stream, in
//! which the other server begins again with its `INFO`.

mod gateway;
mod leaf;
mod route;

use super::compression::Input;
use super::{HANDSHAKE_TIMEOUT, Link, Stage};
use crate::base::ids::ConnId;
use crate::cluster::{LinkKind, LinkRefusal};
use crate::config::{Compression, LinkUrl};
use crate::protocol::link::{LinkConnect, LinkInfo, LinkOp};
use crate::protocol::{CloseReason, ProtocolError};
use crate::shard::conn::connections::Connections;

type Outcome = Result<(), LinkRefusal>;

/// The `CONNECT` of a route or a gateway, without what is particular to its kind.
fn connect_for(url: &LinkUrl, server_id: &str, is_tls: bool) -> LinkConnect {
    let (user, pass) =
        url.login.clone().map(|(user, pass)| (user.0, pass.map(|it| it.0).unwrap_or_default())).unwrap_or_default();
    LinkConnect { name: server_id.into(), user, pass, tls_required: is_tls, ..LinkConnect::default() }
}

impl Connections {
    /// Starts the time for the handshake.
    pub fn await_handshake(&mut self, id: ConnId) {
        self.link_mut(id).deadline = Some(self.now + HANDSHAKE_TIMEOUT);
    }

    /// Writes what this server says first, if it speaks first.
    pub fn greet_link(&mut self, id: ConnId) {
        match self.link(id) {
            Link { dial: None, .. } => self.write_link_info(id, |_| {}),
            Link { kind: LinkKind::Route, .. } => self.write_route_connect(id),
            _ => {}
        }
    }

    /// This server's setting for the link's compression.
    fn own_compression(&self, id: ConnId) -> Compression {
        let (link, links) = (self.link(id), &self.settings.config.links);
        let is_deflated = self.table[id].socket.transport.websocket().is_some_and(|facts| facts.is_compressed);
        match link.kind {
            LinkKind::Route => links.cluster.as_ref().map_or(Compression::Off, |cluster| cluster.compression.clone()),
            LinkKind::Leaf if is_deflated => Compression::Off,
            LinkKind::Leaf => link.remote_settings().map_or(&links.leafnodes.compression, |it| &it.compression).clone(),
            LinkKind::Gateway => Compression::NotSupported,
        }
    }

    fn write_link_info(&mut self, id: ConnId, complete: impl FnOnce(&mut LinkInfo)) {
        let (link, socket) = (self.link(id), &self.table[id].socket);
        let mut info = self.shared.cluster.read(|topology| topology.info(link.kind));
        info.compression = link.compression.offer(&self.own_compression(id)).into();
        if link.kind == LinkKind::Leaf {
            info.client_id = socket.client().0;
            info.nonce = self.settings.logins.nonce(socket.client());
            // A WebSocket has its own TLS, or none.
            info.tls_required &= socket.transport.websocket().is_none();
        }
        complete(&mut info);
        self.write(id, &info.line());
    }

    /// Acts on the other server's offer, if this is its first. Returns true if both begin again, in an S2 stream.
    fn agree_on_compression(
        &mut self,
        id: ConnId,
        theirs: &str,
        complete: impl FnOnce(&mut LinkInfo),
    ) -> Result<bool, LinkRefusal> {
        let (own, rtt) = (self.own_compression(id), self.now - self.table[id].stats.opened_at());
        let is_websocket = self.table[id].socket.transport.websocket().is_some();
        let link = self.link_mut(id);
        if link.compression.is_agreed() {
            return Ok(false);
        }
        let Some(level) = link.compression.agree(&own, theirs, rtt)? else { return Ok(false) };
        // A WebSocket's transport decompresses its input.
        link.compression.input = if is_websocket { Input::Plain } else { Input::Awaited };
        if link.dial.is_some() {
            self.write_link_info(id, complete);
            self.start_compression(id, level);
        } else {
            self.start_compression(id, level);
            self.write_link_info(id, |_| {});
        }
        Ok(true)
    }

    /// Takes an operation of a link that is not open.
    #[cold]
    pub(in crate::shard::peer::link) fn continue_handshake(&mut self, id: ConnId, op: LinkOp<'_>) {
        let link = self.link(id);
        let outcome = match (op, &link.stage) {
            (LinkOp::Connect(json), Stage::Connect) => {
                LinkConnect::read(json).map(|it| self.handle_link_connect(id, it))
            }
            (LinkOp::Info(json), Stage::Connect) if link.kind == LinkKind::Leaf => {
                LinkInfo::read(json).map(|info| self.agree_on_compression(id, &info.compression, |_| {}).map(drop))
            }
            (LinkOp::Info(json), Stage::Info | Stage::Confirmation) => {
                LinkInfo::read(json).map(|info| match self.link(id).kind {
                    LinkKind::Route => self.handle_route_info(id, &info),
                    LinkKind::Leaf => self.handle_hub_info(id, &info),
                    LinkKind::Gateway => self.handle_gateway_info(id, &info),
                })
            }
            (LinkOp::Err(_), _)
            | (LinkOp::Ping | LinkOp::Pong | LinkOp::Ignored, Stage::Info | Stage::Confirmation) => {
                return self.handle_control(id, op);
            }
            _ => Err(ProtocolError::Unauthorized),
        };
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(refusal)) => self.refuse_link(id, &refusal),
            Err(error) => self.fail(id, error),
        }
    }

    fn handle_link_connect(&mut self, id: ConnId, mut connect: LinkConnect) -> Outcome {
        let gateway = &connect.gateway;
        let (reason, text) = match (self.link(id).kind, connect.lang.is_empty(), gateway.is_empty()) {
            (LinkKind::Route, false, _) => (CloseReason::WrongPort, "attempted to connect to route port".into()),
            (LinkKind::Leaf, false, _) => (CloseReason::WrongPort, "attempted to connect to leaf node port".into()),
            (LinkKind::Gateway, _, true) => (CloseReason::WrongPort, "attempted to connect to gateway port".into()),
            (kind @ (LinkKind::Route | LinkKind::Leaf), _, false) => {
                (CloseReason::WrongGateway, format!("Rejecting connection from gateway {gateway:?} on the {kind} port"))
            }
            _ => {
                let credentials = connect.take_credentials();
                self.link_mut(id).stage = Stage::Login(Box::new(connect));
                self.log_in(id, credentials);
                return Ok(());
            }
        };
        Err(LinkRefusal::new(reason, text))
    }

    /// Call once the credentials of a link that has dialled in are accepted.
    pub fn finish_link_login(&mut self, id: ConnId) {
        let link = self.link_mut(id);
        let Stage::Login(connect) = std::mem::replace(&mut link.stage, Stage::Info) else { return };
        let outcome = match link.kind {
            LinkKind::Leaf => self.admit_leaf(id, &connect),
            // A server that will not take this one's cluster name sends nothing after its `CONNECT`.
            LinkKind::Route => {
                self.shared.cluster.change(|it| it.agree_on_name(&connect.cluster, connect.cluster_dynamic))
            }
            LinkKind::Gateway => Ok(()),
        };
        if let Err(refusal) = outcome {
            self.refuse_link(id, &refusal);
        }
    }
}
