//! Dials listeners on loopback: this server's own openings, rustls's server, and scripts.

mod fixtures;

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use self::fixtures::*;
use super::*;
use crate::config::{Gateway, GatewayRemote, HandshakeFirst, HttpProxy, LinkScheme, Secret, TlsVersion, WebSocket};

fn failure(plan: &DialPlan, config: &Config) -> String {
    dial(plan, config, &Transports::load(config).unwrap()).err().expect("it fails").to_string()
}

/// Dials an opening of `kind`, and has it echo data.
fn assert_link_works(
    kind: ListenerKind,
    hub: &Config,
    own: impl FnOnce(u16) -> (DialPlan, Config),
) -> Option<Box<Codec>> {
    let (port, server) = echo_server(kind, hub);
    let (plan, config) = own(port);
    let mut end = End::from(dial(&plan, &config, &Transports::load(&config).unwrap()).unwrap());
    assert_eq!(end.read(INFO.len()), INFO);
    let was_plain = end.codec.is_needless();
    let data: Vec<_> = (0..300_000u32).map(|at| (at % 251) as u8).collect();
    data.chunks(100_000).for_each(|batch| end.write(batch));
    assert!(end.read(data.len()) == data);
    drop(end.socket);
    server.join().unwrap();
    (!was_plain).then_some(end.codec)
}

#[test]
fn a_route_is_plain_or_has_mutual_tls_first_and_never_a_proxy_header() {
    let identity = Identity::new("127.0.0.1");
    for tls in [None, Some(identity.tls())] {
        let mut config = route_config(tls.clone());
        config.listeners.proxy_protocol = true;
        let codec = assert_link_works(ListenerKind::Route, &config, |port| (route_plan(port), config.clone()));
        assert_eq!(codec.is_some_and(|codec| codec.tls().unwrap().client.is_some()), tls.is_some());
    }
}

#[test]
fn a_route_that_shows_no_certificate_is_refused() {
    let identity = Identity::new("127.0.0.1");
    let (port, server) = echo_server(ListenerKind::Route, &route_config(Some(identity.tls())));
    let tls = Tls { certificates: vec![], handshake_first: HandshakeFirst::Always, ..identity.tls() };
    let (plan, config) = leaf(remote(port, LinkScheme::Nats, Some(tls)));
    let _dialled = dial(&plan, &config, &Transports::load(&config).unwrap());
    assert!(server.join().unwrap().unwrap().contains("no certificates"));
}

#[test]
fn a_dialled_link_knows_the_names_in_the_servers_certificate() {
    let identity = Identity::new("*.hub.test");
    let config = route_config(Some(identity.tls()));
    let own = |port| (DialPlan { tls_name: Some("a.hub.test".into()), ..route_plan(port) }, config.clone());
    let codec = assert_link_works(ListenerKind::Route, &config, own).unwrap();
    let server = codec.tls().unwrap().client.as_ref().unwrap();
    assert_eq!(["B.hub.test", "hub.test", "a.b.hub.test"].map(|host| server.is_for_host(host)), [true, false, false]);
}

#[test]
fn a_gateway_dials_with_its_remotes_tls() {
    let (own, other) = (Identity::new("127.0.0.1"), Identity::new("127.0.0.1"));
    let config = |tls, remotes| {
        let mut config = Config::default();
        let (retries, timeouts) = Default::default();
        let (name, listener) = ("a".into(), listener(Some(tls)));
        config.links.gateway =
            Some(Gateway { name, listener, remotes, own_urls: vec![], reject_unknown: false, retries, timeouts });
        config
    };
    assert_link_works(ListenerKind::Gateway, &config(other.tls(), vec![]), |port| {
        let remote = GatewayRemote { name: "b".into(), urls: vec![], tls: Some(other.tls()) };
        (DialPlan { purpose: DialPurpose::Gateway("b".into()), ..route_plan(port) }, config(own.tls(), vec![remote]))
    });
}

#[test]
fn a_leaf_has_tls_after_info_or_before_it() {
    use HandshakeFirst::{Always, No, Within};
    let identity = Identity::new("127.0.0.1");
    let (soon, late) = (Within(Duration::from_millis(10)), Within(PATIENCE));
    for (accepts, dials) in [(No, No), (Always, Always), (soon, No), (late, Always)] {
        let mut hub = Config::default();
        hub.links.leafnodes.listener = Some(listener(Some(Tls { handshake_first: accepts, ..identity.tls() })));
        let tls = Tls { handshake_first: dials, ..identity.tls() };
        let codec = assert_link_works(ListenerKind::Leaf, &hub, |port| leaf(remote(port, LinkScheme::Nats, Some(tls))));
        assert_eq!(codec.unwrap().tls().unwrap().is_first, dials == Always);
    }
}

#[test]
fn a_leaf_opens_a_websocket_on_the_terms_that_both_sides_allow() {
    let identity = Identity::new("127.0.0.1");
    for case in 0..16 {
        let [has_tls, offers_deflate, allows_deflate, is_unmasked] = [1, 2, 4, 8].map(|bit| case & bit != 0);
        let tls = has_tls.then(|| identity.tls());
        let mut hub = Config::default();
        hub.listeners.websocket =
            Some(WebSocket { tls: tls.clone(), compression: allows_deflate, ..WebSocket::default() });
        let codec = assert_link_works(ListenerKind::WebSocket, &hub, |port| {
            let mut remote = remote(port, LinkScheme::Ws, tls);
            remote.ws_compression = offers_deflate;
            remote.ws_no_masking = is_unmasked;
            leaf(remote)
        });
        let facts = codec.as_ref().unwrap().websocket().unwrap();
        assert_eq!((facts.is_compressed, facts.allows_unmasked), (offers_deflate && allows_deflate, is_unmasked));
    }
}

#[test]
fn a_certificate_needs_a_trusted_chain_the_name_and_the_pin() {
    let (named, stranger) = (Identity::new("hub.test"), Identity::new("hub.test"));
    let insecure = Tls { insecure: true, ..stranger.tls() };
    let cases = [
        (named.tls(), Some("hub.test"), None),
        (named.tls(), None, Some("not valid for name")),
        (named.tls(), Some("other.test"), Some("not valid for name")),
        (stranger.tls(), Some("hub.test"), Some("invalid peer certificate")),
        (insecure.clone(), None, None),
        (Tls { pinned_certs: vec![named.pin], ..insecure.clone() }, None, None),
        (Tls { pinned_certs: vec![stranger.pin], ..insecure }, None, Some("not pinned")),
    ];
    for (tls, tls_name, expected) in cases {
        let mut hub = Config::default();
        hub.links.leafnodes.listener = Some(listener(Some(named.tls())));
        let (port, server) = echo_server(ListenerKind::Leaf, &hub);
        let (mut plan, config) = leaf(remote(port, LinkScheme::Nats, Some(tls)));
        plan.tls_name = tls_name.map(String::from);
        let error = dial(&plan, &config, &Transports::load(&config).unwrap()).err().map(|error| error.to_string());
        assert!(error.as_ref().map_or(expected.is_none(), |it| it.contains(expected.unwrap())), "{error:?}");
        server.join().unwrap();
    }
}

#[test]
fn tickets_key_updates_and_tls_1_2_pass_the_record_layer() {
    let identity = Identity::new("127.0.0.1");
    for (version, min_version) in [("1.3", TlsVersion::V1_2), ("1.2", TlsVersion::V1_2), ("1.2", TlsVersion::V1_3)] {
        let server_config = identity.rustls_server(version);
        let (port, server) = serve(move |socket| {
            let mut tls = rustls::StreamOwned::new(rustls::ServerConnection::new(server_config).unwrap(), socket);
            let mut word = [0; 4];
            while tls.read_exact(&mut word).is_ok() {
                if version == "1.3" {
                    tls.conn.refresh_traffic_keys().unwrap();
                }
                tls.write_all(&word).unwrap();
            }
        });
        let config = route_config(Some(Tls { min_version, ..identity.tls() }));
        if min_version == TlsVersion::V1_3 {
            assert!(failure(&route_plan(port), &config).contains("ProtocolVersion"));
        } else {
            let mut end = End::from(dial(&route_plan(port), &config, &Transports::load(&config).unwrap()).unwrap());
            assert_eq!(end.codec.tls().unwrap().version, version);
            for word in [b"PING", b"PONG", b"PING"] {
                end.write(word);
                assert_eq!(end.read(4), word);
            }
        }
        server.join().unwrap();
    }
}

#[test]
fn a_bad_start_in_the_clear_fails_the_dial() {
    let identity = Identity::new("127.0.0.1");
    let cases: [(&[u8], _); 5] = [
        (b"INFO {}\r\nPING\r\n", "more in the clear"),
        (b"INFO {}\r\n", "TLS handshake error: timed out"),
        (b"INFO {", "first INFO: timed out"),
        (b"-ERR 'full'\r\n", "-ERR"),
        (&[b'x'; 70_000], "too long"),
    ];
    for (start, expected) in cases {
        let (port, server) = script(start);
        let timeout = if expected.contains("timed out") { Duration::from_millis(200) } else { PATIENCE };
        let mut remote = remote(port, LinkScheme::Nats, Some(Tls { timeout, ..identity.tls() }));
        if expected.starts_with("first") {
            remote.first_info_timeout = timeout;
        }
        let (plan, config) = leaf(remote);
        let error = failure(&plan, &config);
        assert!(error.contains(expected), "{error}");
        server.join().unwrap();
    }
}

#[test]
fn a_proxy_gets_the_target_and_the_login_and_what_follows_its_response_is_kept() {
    let through = |port| {
        let mut remote = remote(7422, LinkScheme::Nats, None);
        remote.urls[0].host = "hub.test".into();
        let login = Some(("a".into(), Secret("b".into())));
        remote.proxy = Some(HttpProxy { host: "127.0.0.1".into(), port, login, timeout: PATIENCE });
        leaf(remote)
    };
    let (port, server) = script(b"HTTP/1.1 200 OK\r\n\r\nINFO {}\r\nPING\r\n");
    let (plan, config) = through(port);
    let dialled = dial(&plan, &config, &Transports::load(&config).unwrap()).unwrap();
    assert!(dialled.codec.is_none() && dialled.input == b"INFO {}\r\nPING\r\n");
    drop(dialled);
    let request = "CONNECT hub.test:7422 HTTP/1.1\r\nHost: hub.test:7422\r\nProxy-Authorization: Basic YTpi\r\n\r\n";
    assert_eq!(server.join().unwrap(), request.as_bytes());

    let (port, server) = script(b"HTTP/1.1 407 No\r\n\r\n");
    let (plan, config) = through(port);
    assert_eq!(failure(&plan, &config), "proxy error: the response has the status 407");
    server.join().unwrap();
}

#[test]
fn own_addresses_and_outdated_plans_are_not_dialled() {
    let unused = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = unused.local_addr().unwrap();
    let plan = DialPlan { own_addresses: vec![address], ..route_plan(address.port()) };
    assert_eq!(dial(&plan, &route_config(None), &Transports::default()).err(), Some(DialError::OwnAddress));

    let identity = Identity::new("127.0.0.1");
    let plan = route_plan(address.port());
    assert_eq!(dial(&plan, &route_config(Some(identity.tls())), &Transports::default()).err(), Some(outdated()));
    let removed = DialPurpose::Leaf(Arc::new(remote(address.port(), LinkScheme::Nats, None)));
    for purpose in [plan.purpose.clone(), DialPurpose::Gateway("b".into()), removed] {
        assert_eq!(failure(&DialPlan { purpose, ..plan.clone() }, &Config::default()), outdated().to_string());
    }
}

#[test]
fn a_remotes_bad_file_fails_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let tls = Tls { ca_file: Some(folder.path().join("missing.pem")), ..Tls::default() };
    let (_, config) = leaf(remote(7422, LinkScheme::Nats, Some(tls)));
    assert!(Transports::check(&config).unwrap_err().starts_with("leafnodes remote tls: cannot read ca_file"));
}
