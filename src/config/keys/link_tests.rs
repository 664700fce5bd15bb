//! What the keys of routes, gateways and leaf nodes become.

use std::time::Duration;

use crate::config::*;

const TLS: &str = "cert_file: c, key_file: k";

#[track_caller]
fn links(text: &str) -> Links {
    read_in_memory(text.as_bytes()).unwrap().links
}

#[track_caller]
fn error(text: &str) -> String {
    read_in_memory(text.as_bytes()).expect_err(text).to_string()
}

fn shown(urls: &[LinkUrl]) -> Vec<String> {
    urls.iter().map(ToString::to_string).collect()
}

fn auto(thresholds_ms: &[u64]) -> Compression {
    Compression::Auto(thresholds_ms.iter().copied().map(Duration::from_millis).collect())
}

#[test]
fn the_cluster_block_of_the_official_image_gets_the_defaults() {
    let text = "cluster {\n port: 6222\n authorization {\n user: ruser\n password: T0pS3cr3t\n timeout: 2\n }\n routes = []\n}";
    let cluster = links(text).cluster.unwrap();
    assert_eq!((cluster.listener.host.as_str(), cluster.listener.port), ("0.0.0.0", 6222));
    assert_eq!(cluster.listener.users[0].credential, Credential::Password(Secret("T0pS3cr3t".into())));
    assert_eq!((cluster.pool_size, cluster.compression), (Some(3), Compression::Accept));
    assert_eq!(cluster.pinned_accounts, ["$SYS"]);
}

#[test]
fn the_keys_of_a_cluster_reach_their_settings() {
    let found = links(&format!(
        r#"cluster {{ name: C, listen: "[::1]:-1", pool_size: -1, compression: on, ping_interval: "1m"
            routes: [nats-route://u:p@a:1, "nats://b", "nats://b"], tls {{ {TLS}, insecure: true }}
            authorization {{ permissions {{ import: x }} }}, permissions {{ import: i, export {{ deny: e }} }} }}"#
    ));
    let cluster = found.cluster.unwrap();
    assert_eq!((found.cluster_name.as_deref(), cluster.listener.port), (Some("C"), 0));
    assert_eq!(shown(&cluster.routes), ["a:1", "b:6222"]);
    assert_eq!((cluster.pool_size, cluster.pinned_accounts), (None, vec![]));
    assert_eq!(cluster.compression, Compression::Fixed(S2Level::Fast));
    assert_eq!((cluster.import.allow, cluster.export.deny), (Some(vec!["i".into()]), vec!["e".into()]));
    assert_eq!(cluster.timeouts.ping_interval, Some(Duration::from_secs(30)));
    assert!(cluster.listener.tls.is_some_and(|tls| tls.verify && tls.insecure));
}

#[test]
fn a_block_without_a_port_opens_nothing() {
    assert_eq!(links("cluster {}, gateway {}, leaf {}"), Links::default());
    assert_eq!(
        links("cluster { name: C }, jetstream {}"),
        Links { cluster_name: Some("C".into()), ..Links::default() }
    );
}

#[test]
fn a_gateway_names_the_cluster_and_sets_its_own_entry_apart() {
    let found = links("gateway { name: A, port: 1, gateways: [{name: A, url: 'a:1'}, {name: B, urls: [b], tls {}}] }");
    let gateway = found.gateway.unwrap();
    assert_eq!(found.cluster_name.as_deref(), Some("A"));
    assert_eq!(shown(&gateway.own_urls), ["a:1"]);
    assert!(matches!(&gateway.remotes[..], [it] if shown(&it.urls) == ["b:7222"] && it.tls.is_some()));
}

#[test]
fn the_keys_of_leaf_nodes_reach_their_settings() {
    let found = links(
        r#"accounts: [A], jetstream {}, leaf { port: 1, min_version: "v2.10.1-beta", dial_timeout: 4
            authorization { proxy_required: true, users: [{user: a, password: p, account: A}] }
            remotes: [
                { url: "tls://a", account: A, compression { rtt: ["0s", "5ms", "0s"] }, proxy { url: "http://p" } }
                { url: "ws://b:2/x", compression: off, deny_imports: "a.>", dial_timeout: 5 }
                { url: "nats://c", tls { handshake_first: auto } }
                { url: "nats://d", disabled: true, credentials: missing }
            ] }"#,
    )
    .leafnodes;
    assert_eq!((found.min_version, found.compression), (Some([2, 10, 1]), auto(&[10, 50, 100])));
    assert!(matches!(&found.listener.unwrap().users[..], [user] if user.account == "A" && user.proxy_required));
    let [a, b, c] = &found.remotes[..] else { panic!("the disabled remote should be left out") };
    assert_eq!(
        (shown(&a.urls), &a.tls, &a.compression),
        (vec!["a:7422".into()], &Some(Tls::default()), &auto(&[0, 5]))
    );
    assert_eq!(a.proxy, Some(HttpProxy { host: "p".into(), port: 80, login: None, timeout: Duration::from_secs(4) }));
    assert_eq!((b.account.as_str(), &b.tls, &b.compression), ("$G", &None, &Compression::Off));
    assert_eq!(b.dial_timeout, Duration::from_secs(5));
    assert_eq!(c.tls.as_ref().unwrap().handshake_first, HandshakeFirst::Always);
}

#[test]
fn a_mistake_is_named() {
    for (text, problem) in [
        ("cluster { name: 'a b' }", "cannot contain spaces"),
        ("cluster { name: _ }", "is reserved"),
        ("cluster { compression: zip }", "expected on, off"),
        ("cluster { compression { mode: auto, rtt: ['2ms', '1ms'] } }", "ascending"),
        ("cluster { authorization { token: t } }", "one user and password"),
        ("cluster { authorization { password: p } }", "a password needs a user"),
        ("cluster { permissions { export: 'a q' } }", "no queue"),
        ("cluster { permissions { allow_responses: true } }", "no allow_responses"),
        ("cluster { port: 1, pool_size: -1, accounts: ['$G'] }", "cannot be pinned"),
        ("cluster { accounts: [A, A] }", "listed twice"),
        ("cluster { port: 1, tls {} }", "TLS needs both"),
        ("cluster { port: 1 }, jetstream {}", "does not support JetStream in a cluster"),
        ("gateway { name: A, port: 1 }, jetstream {}", "does not support JetStream in a cluster"),
        ("cluster { name: B }, gateway { name: A, port: 1 }", "differs from the cluster's name"),
        ("gateway { port: 1 }", "needs a name"),
        ("gateway { name: A }", "needs a port"),
        ("gateway { gateways: [{name: B}] }", "needs a url"),
        ("gateway { name: A, port: 1 }, leaf { port: 2 }, no_sys_acc: true", "needs a system account"),
        ("leaf { min_version: '2.7.9' }", "2.8.0"),
        ("leaf { tls { verify_cert_and_check_known_urls: true } }", "for routes and gateways"),
        ("leaf { authorization { user: a, account: X } }", "not one of the accounts"),
        ("leaf { authorization { users: [{user: a, account: X}] } }", "not one of the accounts"),
        ("leaf { authorization { user: a, users: [{user: b}] } }", "cannot be combined"),
        ("leaf { authorization { users: [{user: a}, {user: a}] } }", "a user twice"),
        ("leaf { remotes: [{url: a, account: X}] }", "not one of the accounts"),
        ("leaf { remotes: [{urls: [a, 'ws://b']}] }", "cannot mix"),
        ("leaf { remotes: [{url: a}, {url: a, account: '$G'}] }", "repeats another"),
        ("leaf { remotes: [{url: a, tls { cert_file: c }}] }", "TLS needs both"),
        ("leaf { remotes: [{url: a, credentials: missing}] }", "cannot read"),
        ("leaf { remotes: [{url: a, proxy { url: 'https://p' }}] }", "does not support HTTPS proxies"),
        ("leaf { remotes: [{url: a}] }, server_name: _", "is reserved"),
        ("default_js_domain { X: hub }", "not one of the accounts"),
        ("default_js_domain { '$SYS': hub }", "is the system account"),
        ("default_js_domain { '$G': 'a.b' }", "not a valid domain"),
    ] {
        let found = error(text);
        assert!(found.starts_with("main:1: ") && found.contains(problem), "{text}: {found}");
    }
}

#[test]
fn no_secret_of_a_link_is_shown() {
    for text in [
        "cluster { routes: ['nats://u:7777@h:x'] }",
        "cluster { authorization { user: u, password: 7777 } }",
        "gateway { gateways: ['nats://u:7777@h:1'] }",
        "leaf { remotes: [{url: a, nkey: SU7777}] }",
        "leaf { remotes: [{url: 'nats://7777@a'}, {url: 'nats://7777@a'}] }",
        "leaf { remotes: [{url: a, proxy { url: 'http://u:7777@p' }}] }",
    ] {
        assert!(!error(text).contains("7777"), "{text}");
    }
    let config = read_in_memory(b"cluster { port: 1, routes: ['nats://u:7777@h', 'nats://u:7777@h'] }").unwrap();
    assert!(!format!("{:?} {:?}", config.links, config.warnings).contains("7777"));
}

#[test]
fn a_mapping_takes_the_destinations_of_its_cluster_or_else_those_of_none() {
    let destinations = |rest: &str| {
        let text = format!("mappings {{ a: [{{dest: b, weight: 70}}, {{dest: c, weight: 80, cluster: x}}] }}, {rest}");
        let mapping = read_in_memory(text.as_bytes()).unwrap().access.accounts.remove(0).mappings.remove(0);
        Vec::from_iter(mapping.destinations.into_iter().map(|to| to.subject))
    };
    assert_eq!(destinations("cluster { name: x }"), ["c"]);
    assert_eq!(destinations("gateway { name: x, port: 1 }"), ["c"]);
    assert_eq!(destinations("server_name: x, leaf { remotes: [{url: a}] }"), ["c"]);
    assert_eq!(destinations("cluster { name: y }"), ["b"]);
    assert_eq!(destinations("server_name: x"), ["b"]);
}
