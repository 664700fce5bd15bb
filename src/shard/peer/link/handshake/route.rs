//! The handshake of a route.

use super::{Outcome, connect_for};
use crate::base::ids::{ConnId, Via};
use crate::cluster::{DialPurpose, Lane, LinkKind, LinkRefusal};
use crate::config::Permissions;
use crate::protocol::link::{Dialect, LinkConnect, LinkInfo};
use crate::shard::conn::connections::Connections;
use crate::shard::peer::link::RemoteServer;
use crate::shard::peer::link::lifecycle::Terms;
use crate::shard::peer::link::rules::LinkRules;
use crate::shard::peer::link::scope::Scope;

impl Connections {
    pub(super) fn write_route_connect(&mut self, id: ConnId) {
        let (directory, is_tls) = (self.directory(), self.table[id].socket.transport.tls().is_some());
        let Some(dial) = &self.link(id).dial else { return };
        let connect = LinkConnect {
            headers: self.settings.info.headers,
            cluster: directory.cluster_name.clone(),
            cluster_dynamic: directory.is_name_dynamic,
            lnoc: true,
            ln: true,
            ..connect_for(&dial.url, &self.settings.info.server_id, is_tls)
        };
        self.write(id, &connect.line());
    }

    pub(super) fn handle_route_info(&mut self, id: ConnId, info: &LinkInfo) -> Outcome {
        let (address, dial) = (self.table[id].socket.address(), self.link(id).dial.clone());
        self.shared.cluster.change(|topology| topology.check_route(dial.as_deref(), address, info))?;
        let (account, gossip_mode) = match dial.as_ref().map(|dial| &dial.purpose) {
            Some(DialPurpose::Route { account, gossip_mode, .. }) => {
                (account.clone().unwrap_or_default(), *gossip_mode as u8)
            }
            _ => (info.route_account.clone(), 0),
        };
        if self.agree_on_compression(id, &info.compression, |own| own.route_account.clone_from(&account))? {
            return Ok(());
        }
        let existing =
            self.shared.sublist.find_account(&account).filter(|&it| self.accounts.find(it).is_some_and(|it| it.exists));
        if existing.is_none() && !account.is_empty() {
            return Err(LinkRefusal::unknown_account(&account));
        }
        let connection = (self.link_id(id), dial.as_deref(), address);
        let (scope, index) =
            match self.shared.cluster.change(|topology| topology.admit_route(self.now, connection, info))? {
                Lane::Only => (Scope::All, 0),
                Lane::Pooled { index, size, pinned } => (Scope::Pooled { index, size, pinned }, index),
                Lane::Pinned(_) => (Scope::One(existing.expect("the account was found")), 0),
            };
        if dial.is_some() {
            self.write_link_info(id, |own| {
                own.route_account = account;
                own.route_pool_idx = index as i64;
                own.gossip_mode = gossip_mode;
            });
        }
        let link = self.link_mut(id);
        link.remote = RemoteServer::of(info);
        link.dialect = Dialect::Route { is_pinned: scope.only().is_some(), unsubs_have_origin: info.lnocu || info.ln };
        let cluster = self.settings.config.links.cluster.as_ref().expect("only a restart removes the cluster");
        let permissions =
            Permissions { publish: cluster.import.clone(), subscribe: cluster.export.clone(), responses: None };
        self.open_link(id, Terms::new(Via::Route, scope, LinkRules::new(LinkKind::Route, &permissions)));
        Ok(())
    }
}
