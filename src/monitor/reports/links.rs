//! The links to other servers: `/routez`, `/leafz` and `/gatewayz`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::connz::{conn_info, round_trip};
use super::{ip_and_port, joined, sparse, stamped, text};
use crate::base::ids::{AccountId, Via};
use crate::cluster::LinkKind;
use crate::config::SubjectRules;
use crate::metrics::Volume;
use crate::monitor::Observer;
use crate::monitor::clock::uptime;
use crate::shard::observe::facts::ConnFacts;
use crate::shard::observe::links::LinkFacts;
use crate::sublist::announced::split_key;
use crate::transport::ListenerKind;

/// The options of all three reports. Each reads those that nats-server does.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LinkOptions {
    pub subscriptions: bool,
    pub subscriptions_detail: bool,
    /// Keeps the leaf links of one account, or shows one account of each gateway.
    #[serde(alias = "account_name")]
    pub account: String,
    /// Shows every account of each gateway.
    pub accounts: bool,
    /// Keeps one gateway.
    pub name: String,
}

type Interest = (AccountId, Arc<[u8]>);

impl LinkOptions {
    fn wants_interest(&self) -> bool {
        self.subscriptions || self.subscriptions_detail
    }

    fn list(&self, observer: &Observer, conn: &ConnFacts, interest: impl Iterator<Item = Interest>) -> Value {
        let in_detail = |(account, key): Interest| {
            let ((filter, group), account) = (split_key(&key), observer.account_name(account));
            let sid = format!("{account} {}", text(&key));
            let always = json!({"subject": text(filter), "sid": sid, "msgs": 0, "cid": conn.client.0});
            joined(always, sparse(json!({"account": &*account, "qgroup": group.map(text)})))
        };
        let filter = |(_, key): Interest| text(split_key(&key).0);
        match (self.subscriptions, self.subscriptions_detail) {
            (_, true) => sparse(json!({"subscriptions_list_detail": interest.map(in_detail).collect::<Vec<_>>()})),
            (true, false) => sparse(json!({"subscriptions_list": interest.map(filter).collect::<Vec<_>>()})),
            (false, false) => json!({}),
        }
    }
}

/// What routes and leaf links both show.
fn traffic(observer: &Observer, options: &LinkOptions, link: LinkFacts) -> Value {
    let (conn, (ip, port)) = (&link.conn, ip_and_port(&link.conn));
    let always = json!({
        "ip": ip,
        "port": port,
        "rtt": round_trip(conn),
        "in_msgs": conn.received.msgs,
        "out_msgs": conn.delivered.msgs,
        "in_bytes": conn.received.bytes,
        "out_bytes": conn.delivered.bytes,
        "subscriptions": conn.subscriptions,
        "compression": link.compression,
    });
    joined(always, options.list(observer, conn, link.interest.into_kept()))
}

fn rules(rules: &SubjectRules) -> Value {
    sparse(json!({"allow": rules.allow, "deny": rules.deny}))
}

pub fn routez(observer: &Observer, options: &LinkOptions) -> Value {
    let links = observer.links(Some(LinkKind::Route), options.wants_interest());
    let (settings, directory, now) = (observer.settings(), observer.directory(), observer.clock.now());
    let permissions = settings.config.links.cluster.as_ref().map_or_else(
        || json!({}),
        |cluster| sparse(json!({"import": rules(&cluster.import), "export": rules(&cluster.export)})),
    );
    let describe = |link: LinkFacts| {
        let (conn, server) = (&link.conn, directory.servers.iter().find(|server| server.id == link.remote.id));
        let always = json!({
            "rid": conn.client.0,
            "remote_id": link.remote.id,
            "remote_name": link.remote.name,
            "did_solicit": link.is_dialled || server.is_some_and(|server| server.is_solicited),
            "is_configured": server.is_some_and(|server| server.is_configured),
            "start": now.time_of(conn.opened_at),
            "last_activity": now.time_of(conn.active_at),
            "uptime": uptime(now.instant - conn.opened_at),
            "idle": uptime(now.instant - conn.active_at),
            "pending_size": conn.pending_bytes,
        });
        let account = sparse(json!({"account": link.account.map(|id| observer.account_name(id).to_string())}));
        [account, permissions.clone(), traffic(observer, options, link)].into_iter().fold(always, joined)
    };
    let routes: Vec<_> = links.into_iter().map(describe).collect();
    let report = json!({"server_name": settings.info.server_name, "num_routes": routes.len(), "routes": routes});
    stamped(observer, joined(report, permissions))
}

pub fn leafz(observer: &Observer, options: &LinkOptions) -> Value {
    let describe = |link: LinkFacts| {
        let account = observer.account_name(link.account?);
        if !["", &account].contains(&&*options.account) {
            return None;
        }
        let (id, is_spoke) = (link.conn.client.0, link.via == Via::Hub);
        let always = json!({"id": id, "name": link.remote.name, "is_spoke": is_spoke, "account": &*account});
        let is_websocket = link.conn.listener_kind == ListenerKind::LeafWebSocket;
        let if_set = sparse(json!({"is_isolated": link.is_isolated, "websocket": is_websocket}));
        Some(joined(joined(always, if_set), traffic(observer, options, link)))
    };
    let links = observer.links(Some(LinkKind::Leaf), options.wants_interest());
    let leafs: Vec<_> = links.into_iter().filter_map(describe).collect();
    stamped(observer, json!({"leafnodes": leafs.len(), "leafs": leafs}))
}

pub fn gatewayz(observer: &Observer, options: &LinkOptions) -> Value {
    let shows_accounts = options.accounts || !options.account.is_empty();
    let (settings, directory) = (observer.settings(), observer.directory());
    let (mut outbound, mut inbound) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for link in observer.links(Some(LinkKind::Gateway), shows_accounts) {
        let (name, is_dialled) = (link.remote.cluster.clone(), link.is_dialled);
        if !["", &name].contains(&&*options.name) {
            continue;
        }
        let is_configured =
            is_dialled && directory.gateways.iter().any(|known| known.name == name && known.is_configured);
        let mut connection = conn_info(observer, &link.conn);
        connection["name"] = link.remote.id.clone().into();
        let mut entry = json!({"configured": is_configured, "connection": connection});
        if shows_accounts {
            entry = joined(entry, sparse(json!({"accounts": accounts_of(observer, options, link)})));
        }
        if is_dialled {
            outbound.insert(name, entry);
        } else {
            inbound.entry(name).or_default().push(entry);
        }
    }
    let own = settings.config.links.gateway.as_ref().map_or_else(
        || json!({}),
        |own| json!({"name": own.name, "host": own.listener.host, "port": directory.endpoints.port(LinkKind::Gateway)}),
    );
    stamped(observer, joined(own, json!({"outbound_gateways": outbound, "inbound_gateways": inbound})))
}

/// Every account is forwarded by interest alone, which only an outbound link knows.
fn accounts_of(observer: &Observer, options: &LinkOptions, link: LinkFacts) -> Vec<Value> {
    let mut by_account = BTreeMap::<_, Vec<_>>::new();
    link.interest.into_kept().for_each(|interest| by_account.entry(interest.0).or_default().push(interest));
    let accounts = observer.accounts().into_iter().filter(|(_, name)| ["", name].contains(&&*options.account));
    let describe = |(id, name)| {
        let interest = by_account.remove(&id).unwrap_or_default();
        let groups = interest.iter().filter(|(_, key)| split_key(key).1.is_some()).count();
        let counts = sparse(json!({"num_subs": interest.len(), "num_queue_subs": groups}));
        let always = json!({"name": name, "interest_mode": "Interest-Only"});
        joined(joined(always, counts), options.list(observer, &link.conn, interest.into_iter()))
    };
    accounts.map(describe).collect()
}

/// The routes and gateways in `STATSZ`.
pub(super) fn link_stats(observer: &Observer) -> Value {
    let route = |LinkFacts { conn, remote, .. }| json!({"rid": conn.client.0, "name": remote.name, "sent": conn.delivered, "received": conn.received, "pending": conn.pending_bytes});
    let routes: Vec<_> = observer.links(Some(LinkKind::Route), false).into_iter().map(route).collect();
    let (outbound, inbound): (Vec<_>, Vec<_>) =
        observer.links(Some(LinkKind::Gateway), false).into_iter().partition(|link| link.is_dialled);
    let gateway = |LinkFacts { conn, remote, .. }| {
        let its = inbound.iter().filter(|link| link.remote.cluster == remote.cluster);
        let received = its.clone().fold(Volume::default(), |sum, link| sum + link.conn.received);
        json!({
            "gwid": conn.client.0,
            "name": remote.cluster,
            "sent": conn.delivered,
            "received": received,
            "inbound_connections": its.count(),
        })
    };
    json!({"routes": routes, "gateways": outbound.into_iter().map(gateway).collect::<Vec<_>>()})
}
