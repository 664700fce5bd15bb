//! The broker as a whole: `/varz`, and its short form `STATSZ`.

use std::time::Duration;

use serde_json::{Value, json};

use super::link_settings::link_settings;
use super::links::link_stats;
use super::{jetstream, joined, nanos, sparse, stamped};
use crate::cluster::LinkKind;
use crate::config::{Config, Tls, WebSocket, WriteTimeout};
use crate::metrics::LinkTotals;
use crate::monitor::clock::{Time, uptime};
use crate::monitor::observer::Totals;
use crate::monitor::{Observer, process};
use crate::protocol::NATS_VERSION;
use crate::shard::Settings;
use crate::transport::{ListenerKind, Security, Transports};

pub fn varz(observer: &Observer) -> Value {
    // Read first: whoever sees a new load time must see that reload's settings.
    let loaded_at = observer.loaded_at();
    let (settings, totals) = (observer.settings(), observer.totals());
    let (usage, [slow, stale]) = (totals.usage(), cut_off(&totals));
    let identity = json!({
        "server_name": settings.info.server_name,
        "version": NATS_VERSION,
        "corelay_version": env!("CARGO_PKG_VERSION"),
        "proto": 1,
        "go": "none",
        "host": settings.info.host,
        "port": settings.info.port,
        "start": observer.started.time,
        "uptime": uptime(observer.started.instant.elapsed()),
        "config_load_time": loaded_at,
        "mem": process::resident_bytes(),
        "cores": observer.cores,
        "gomaxprocs": totals.0.len(),
        "shards": totals.0.len(),
        "cpu": observer.cpu.percent(),
        "jetstream": jetstream::summary(observer, true).unwrap_or_else(|| json!({})),
    });
    let traffic = json!({
        "connections": usage.connections,
        "total_connections": totals.accepted(),
        "routes": totals.links(LinkKind::Route).open,
        "remotes": observer.directory().servers.len(),
        "leafnodes": usage.leaf_links,
        "in_msgs": usage.all_received().msgs,
        "in_bytes": usage.all_received().bytes,
        "in_client_msgs": usage.received.msgs,
        "in_client_bytes": usage.received.bytes,
        "out_msgs": usage.all_sent().msgs,
        "out_bytes": usage.all_sent().bytes,
        "out_client_msgs": usage.delivered.msgs,
        "out_client_bytes": usage.delivered.bytes,
        "slow_consumers": slow.0,
        "slow_consumer_stats": slow.1,
        "stale_connections": stale.0,
        "stale_connection_stats": stale.1,
        "stalled_clients": usage.stalls,
        "subscriptions": usage.subscriptions(),
        "http_req_stats": observer.http_requests(),
    });
    let parts = [traffic, configured(observer, &settings), link_settings(&settings, &observer.directory())];
    stamped(observer, parts.into_iter().fold(identity, joined))
}

fn configured(observer: &Observer, Settings { config, transports, .. }: &Settings) -> Value {
    let Config { limits, access, listeners, .. } = config;
    let (monitoring, tls) = (&listeners.monitoring, listeners.tls.as_ref());
    let port = observer.http_address.map_or(0, |address| address.port());
    let login_default = tls.map_or(Duration::from_secs(2), |tls| tls.timeout + Duration::from_secs(1));
    let always = json!({
        "max_connections": limits.max_connections,
        "ping_interval": nanos(limits.ping_interval),
        "ping_max": limits.ping_max,
        "http_host": monitoring.host.as_ref().unwrap_or(&config.host),
        "http_port": if monitoring.is_secure { 0 } else { port },
        "https_port": if monitoring.is_secure { port } else { 0 },
        "http_base_path": monitoring.base_path,
        "auth_timeout": seconds(access.login.timeout.unwrap_or(login_default)),
        "tls_timeout": seconds(tls.map_or(Tls::default().timeout, |tls| tls.timeout)),
        "max_control_line": limits.max_control_line,
        "max_payload": limits.max_payload,
        "max_pending": limits.max_pending,
        "write_deadline": nanos(limits.write_deadline),
        "config_digest": config.file.as_ref().map_or("", |file| &file.digest),
        "websocket": listeners.websocket.as_ref().map_or_else(|| json!({}), |it| websocket(observer, it, transports)),
        "mqtt": {},
    });
    let proxies: Vec<_> = access.trusted_proxies.iter().map(|key| json!({"key": key})).collect();
    let if_set = json!({
        "auth_required": access.login.user.is_some() || access.login.token.is_some() || !access.users.is_empty(),
        "tls_required": tls.is_some() && !listeners.allow_non_tls,
        "tls_verify": Security::of(ListenerKind::Tcp, config).is_some_and(|security| security.verifies()),
        "tls_ocsp_peer_verify": tls.is_some_and(|tls| tls.ocsp_peer.is_some()),
        "tls_cert_not_after": transports.not_after(ListenerKind::Tcp).map(Time),
        "max_subscriptions": limits.max_subscriptions,
        "write_timeout": write_timeout(limits.write_timeout),
        "tags": config.server_tags,
        "metadata": config.server_metadata,
        "system_account": access.system_account,
        "proxies": sparse(json!({"trusted": proxies})),
    });
    joined(always, sparse(if_set))
}

fn websocket(observer: &Observer, settings: &WebSocket, transports: &Transports) -> Value {
    let origins = settings.allowed_origins.iter().map(|origin| {
        let (scheme, default_port) = if origin.is_https { ("https", 443) } else { ("http", 80) };
        format!("{scheme}://{}", authority(&origin.host, Some(origin.port).filter(|&port| port != default_port)))
    });
    let pins = settings.tls.iter().flat_map(|tls| &tls.pinned_certs);
    sparse(json!({
        "host": settings.host,
        "port": observer.websocket_port,
        "tls_cert_not_after": transports.not_after(ListenerKind::WebSocket).map(Time),
        "advertise": settings.advertise.as_ref().map(|(host, port)| authority(host, *port)),
        "no_auth_user": settings.login.no_auth_user,
        "handshake_timeout": settings.handshake_timeout.map(nanos),
        "auth_timeout": settings.login.timeout.map(seconds),
        "no_tls": settings.no_tls,
        "tls_map": settings.tls.as_ref().is_some_and(|tls| tls.verify_and_map),
        "tls_pinned_certs": pins.map(|pin| super::hex(pin)).collect::<Vec<_>>(),
        "same_origin": settings.same_origin,
        "allowed_origins": origins.collect::<Vec<_>>(),
        "compression": settings.compression,
    }))
}

pub(super) fn write_timeout(policy: WriteTimeout) -> &'static str {
    match policy {
        WriteTimeout::Default => "",
        WriteTimeout::Close => "close",
        WriteTimeout::Retry => "retry",
    }
}

pub(super) fn authority(host: &str, port: Option<u16>) -> String {
    let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
    port.map_or(host.clone(), |port| format!("{host}:{port}"))
}

/// Without a fraction if it has none, as Go writes a float.
pub(super) fn seconds(duration: Duration) -> Value {
    if duration.subsec_nanos() == 0 { duration.as_secs().into() } else { duration.as_secs_f64().into() }
}

/// The connections that were too slow, and those that were stale: how many, and how many of each kind.
fn cut_off(totals: &Totals) -> [(u64, Value); 2] {
    let by_kind = |clients: u64, read: fn(&LinkTotals) -> u64| {
        let [routes, leafs, gateways] = LinkKind::ALL.map(|kind| read(&totals.links(kind)));
        (
            clients + routes + leafs + gateways,
            json!({"clients": clients, "routes": routes, "gateways": gateways, "leafs": leafs}),
        )
    };
    let usage = totals.usage();
    [by_kind(usage.slow_consumers, |it| it.slow_consumers), by_kind(usage.stale_connections, |it| it.stale_connections)]
}

/// `other_servers` are those that the system account has heard from.
pub fn statsz(observer: &Observer, other_servers: usize) -> Value {
    let totals = observer.totals();
    let (usage, [slow, stale]) = (totals.usage(), cut_off(&totals));
    let accounts = observer.accounts().into_iter().map(|(id, _)| id);
    // The broker's own client keeps the system account active.
    let active = accounts.filter(|&id| totals.of(id).connections > 0 || Some(id) == observer.system_account());
    let always = json!({
        "start": observer.started.time,
        "mem": process::resident_bytes(),
        "cores": observer.cores,
        "gomaxprocs": totals.0.len(),
        "cpu": observer.cpu.percent(),
        "connections": usage.connections,
        "total_connections": totals.accepted(),
        "active_accounts": active.count(),
        "active_servers": 1 + other_servers.max(observer.directory().servers.len()),
        "subscriptions": usage.subscriptions(),
        "sent": usage.all_sent(),
        "sent_to_clients": usage.delivered,
        "received": usage.all_received(),
        "received_from_clients": usage.received,
        "slow_consumers": slow.0,
    });
    let if_any = json!({
        "slow_consumer_stats": (slow.0 > 0).then_some(slow.1),
        "stale_connections": stale.0,
        "stale_connection_stats": (stale.0 > 0).then_some(stale.1),
        "stalled_clients": usage.stalls,
        "jetstream": jetstream::summary(observer, false),
    });
    joined(always, sparse(joined(if_any, link_stats(observer))))
}
