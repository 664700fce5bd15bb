//! The handshake of a gateway, in either direction.

use super::{Outcome, connect_for};
use crate::base::ids::{ConnId, Via};
use crate::cluster::{DialPurpose, LinkRefusal};
use crate::protocol::CloseReason;
use crate::protocol::link::{LinkConnect, LinkInfo};
use crate::shard::conn::connections::Connections;
use crate::shard::peer::link::RemoteServer;
use crate::shard::peer::link::lifecycle::Terms;
use crate::shard::peer::link::rules::LinkRules;
use crate::shard::peer::link::scope::Scope;

impl Connections {
    pub(super) fn handle_gateway_info(&mut self, id: ConnId, info: &LinkInfo) -> Outcome {
        let (own_name, dial) = (self.directory().cluster_name.clone(), self.link(id).dial.clone());
        let (own, theirs) = (&self.settings.info, &info.gateway);
        let refuse = |reason, text: String| Err(LinkRefusal::new(reason, text));
        match dial.as_ref().map(|dial| &dial.purpose) {
            _ if theirs.is_empty() => {
                return refuse(CloseReason::WrongPort, "Attempt to connect to gateway using wrong port".into());
            }
            Some(DialPurpose::Gateway(wanted)) if wanted != theirs => {
                let text = format!(
                    "Connection from {own_name:?} rejected, wanted to connect to {wanted:?}, this is {theirs:?}"
                );
                return refuse(CloseReason::WrongGateway, text);
            }
            _ if info.server_name == own.server_name => {
                let text = format!("Remote server has a duplicate name: {:?}", info.server_name);
                return refuse(CloseReason::DuplicateServerName, text);
            }
            _ if !info.gateway_iom => {
                return refuse(CloseReason::WrongGateway, format!("Gateway {theirs:?} needs nats-server 2.9 or later"));
            }
            _ => {}
        }
        let link_id = self.link_id(id);
        self.shared.cluster.change(|topology| topology.admit_gateway(self.now, link_id, dial.as_deref(), info))?;
        if let Some(dial) = dial {
            let is_tls = self.table[id].socket.transport.tls().is_some();
            self.write(id, &LinkConnect { gateway: own_name, ..connect_for(&dial.url, &own.server_id, is_tls) }.line());
            self.write_link_info(id, |_| {});
        }
        self.link_mut(id).remote = RemoteServer::of(info);
        self.open_link(id, Terms::new(Via::Gateway, Scope::All, LinkRules::default()));
        Ok(())
    }
}
