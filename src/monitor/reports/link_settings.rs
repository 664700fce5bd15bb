//! The `cluster`, `gateway` and `leaf` blocks of `/varz`, and the cluster's addresses. No URL shows its login.

use std::time::Duration;

use serde_json::{Value, json};

use super::server::{authority, seconds, write_timeout};
use super::{joined, nanos, sparse};
use crate::cluster::{Directory, LinkKind};
use crate::config::{LeafRemote, LinkUrl, Tls};
use crate::monitor::clock::Time;
use crate::shard::Settings;

pub fn link_settings(settings: &Settings, directory: &Directory) -> Value {
    let (links, port) = (&settings.config.links, |kind| directory.endpoints.port(kind));
    let cluster = links.cluster.as_ref().map(|cluster| {
        json!({
            "name": directory.cluster_name,
            "addr": cluster.listener.host,
            "cluster_port": port(LinkKind::Route),
            "urls": urls(&cluster.routes),
            "pool_size": cluster.pool_size.map_or(-1, |size| size as i64),
        })
    });
    let gateway = links.gateway.as_ref().map(|gateway| {
        let remotes = gateway.remotes.iter().map(|it| json!({"name": it.name, "urls": urls(&it.urls)}));
        json!({
            "name": gateway.name,
            "host": gateway.listener.host,
            "port": port(LinkKind::Gateway),
            "advertise": gateway.listener.advertise.as_ref().map(|(host, port)| authority(host, *port)),
            "connect_retries": gateway.retries.connect_retries,
            "gateways": remotes.collect::<Vec<_>>(),
            "reject_unknown": gateway.reject_unknown,
        })
    });
    let leaf = links.has_leafnodes().then(|| {
        json!({
            "host": links.leafnodes.listener.as_ref().map(|listener| &listener.host),
            "port": port(LinkKind::Leaf),
            "remotes": links.leafnodes.remotes.iter().map(remote).collect::<Vec<_>>(),
        })
    });
    let block =
        |kind, own: Option<Value>| own.map_or_else(|| json!({}), |own| sparse(joined(own, common(settings, kind))));
    let blocks = json!({
        "cluster": block(LinkKind::Route, cluster),
        "gateway": block(LinkKind::Gateway, gateway),
        "leaf": block(LinkKind::Leaf, leaf),
    });
    joined(blocks, sparse(json!({"connect_urls": directory.client_urls, "ws_connect_urls": directory.websocket_urls})))
}

fn common(Settings { config, transports, .. }: &Settings, kind: LinkKind) -> Value {
    let (listener, timeouts) = (kind.listener(&config.links), kind.timeouts(&config.links));
    let tls = listener.and_then(|listener| listener.tls.as_ref());
    let login_default = tls.map_or(Duration::from_secs(2), |tls| tls.timeout + Duration::from_secs(1));
    json!({
        "auth_timeout": listener.map(|listener| seconds(listener.auth_timeout.unwrap_or(login_default))),
        "tls_timeout": listener.map(|_| seconds(tls.map_or(Tls::default().timeout, |tls| tls.timeout))),
        "tls_required": tls.is_some(),
        "tls_verify": tls.is_some_and(|tls| tls.verify || tls.verify_and_map || kind != LinkKind::Leaf),
        "tls_cert_not_after": transports.not_after(kind.listener_kind()).map(Time),
        "write_deadline": timeouts.write_deadline.map(nanos),
        "write_timeout": timeouts.write_timeout.map(write_timeout),
    })
}

fn remote(remote: &LeafRemote) -> Value {
    sparse(json!({
        "local_account": remote.account,
        "tls_timeout": remote.tls.as_ref().map(|tls| seconds(tls.timeout)),
        "urls": urls(&remote.urls),
        "deny": sparse(json!({"exports": remote.deny_exports, "imports": remote.deny_imports})),
    }))
}

fn urls(urls: &[LinkUrl]) -> Vec<String> {
    urls.iter().map(ToString::to_string).collect()
}
