//! Warnings about settings that work, but leave a broker less safe than its operator may think.

use std::net::{IpAddr, SocketAddr};

use tracing::warn;

use super::listener::Addresses;
use crate::auth::{Attempt, Logins, Verdict};
use crate::config::{Config, Credential, LOOPBACK_HOST, Links, Secret, Tls};
use crate::shard::Settings;
use crate::transport::ListenerKind;

pub fn log(Settings { config, logins, .. }: &Settings, addresses: &Addresses) {
    let own = warnings(config, logins, addresses.tcp, addresses.websocket);
    config.warnings.iter().chain(&own).for_each(|warning| warn!("{warning}"));
}

fn warnings(config: &Config, logins: &Logins, tcp: SocketAddr, websocket: Option<SocketAddr>) -> Vec<String> {
    let (access, listeners) = (&config.access, &config.listeners);
    let web = listeners.websocket.as_ref();
    let verifies = |tls: Option<&Tls>| tls.is_some_and(|tls| tls.verify || tls.verify_and_map);
    let ports = [
        ("Client", ListenerKind::Tcp, Some(tcp), verifies(listeners.tls.as_ref()) && !listeners.allow_non_tls),
        ("WebSocket", ListenerKind::WebSocket, websocket, verifies(web.and_then(|web| web.tls.as_ref()))),
    ];
    let exposed = ports.into_iter().filter_map(|(kind, listener_kind, address, needs_certificate)| {
        let admits_anyone = matches!(logins.judge(&Attempt::default(), listener_kind), Verdict::Admit(_));
        let address = address.filter(|_| admits_anyone && !needs_certificate);
        let port = address.filter(|address| !address.ip().to_canonical().is_loopback())?.port();
        Some(format!("{kind} port {port} is open beyond loopback with no authentication: whoever reaches it is let in"))
    });

    let blocks = [Some(&access.login), web.map(|web| &web.login)].into_iter().flatten();
    let single = blocks.filter_map(|login| login.user.as_ref().map(|(_, password)| password));
    // A server logs in to the routes and gateways that it discovers with its own password, so that cannot be a hash.
    let leaf_users = config.links.leafnodes.listener.iter().flat_map(|listener| &listener.users);
    let listed = access.users.iter().chain(leaf_users).filter_map(|user| match &user.credential {
        Credential::Password(password) => Some(password),
        Credential::Nkey => None,
    });
    let has_plaintext = single.chain(listed).any(is_plaintext);
    let plaintext = has_plaintext.then(|| "Plaintext passwords detected, use nkeys or bcrypt".into());
    exposed
        .chain(exposed_links(config, logins, websocket))
        .chain(unverified_links(&config.links))
        .chain(plaintext)
        .collect()
}

fn exposed_links(config: &Config, logins: &Logins, websocket: Option<SocketAddr>) -> Vec<String> {
    let links = &config.links;
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    let verifies = |tls: &Option<Tls>| tls.as_ref().is_some_and(|tls| tls.verify);
    let ports = [
        ("Route port", ListenerKind::Route, links.cluster.as_ref().map(|cluster| &cluster.listener)),
        ("Gateway port", ListenerKind::Gateway, links.gateway.as_ref().map(|gateway| &gateway.listener)),
        ("Leaf node port", ListenerKind::Leaf, links.leafnodes.listener.as_ref()),
    ];
    let reachable = ports.into_iter().filter_map(|(name, kind, listener)| {
        let listener = listener?;
        let is_local = listener.host == LOOPBACK_HOST || listener.host.parse().is_ok_and(is_loopback);
        (!is_local && !verifies(&listener.tls)).then_some((name, kind))
    });
    // The WebSocket port's own user or token does not bind leaf nodes.
    let web = config.listeners.websocket.as_ref().zip(websocket);
    let web = web.filter(|(web, address)| !is_loopback(address.ip()) && !verifies(&web.tls));
    reachable
        .chain(web.map(|_| ("Leaf node path of the WebSocket port", ListenerKind::LeafWebSocket)))
        .filter(|&(_, kind)| matches!(logins.judge(&Attempt::default(), kind), Verdict::Admit(_)))
        .map(|(name, _)| format!("{name} is open beyond loopback with no authentication: whoever reaches it is let in"))
        .collect()
}

fn unverified_links(links: &Links) -> Vec<String> {
    let is_insecure = |tls: &Option<Tls>| tls.as_ref().is_some_and(|tls| tls.insecure);
    let routes = links.cluster.iter().any(|cluster| is_insecure(&cluster.listener.tls));
    let gateways = links.gateway.iter().any(|gateway| {
        is_insecure(&gateway.listener.tls) || gateway.remotes.iter().any(|remote| is_insecure(&remote.tls))
    });
    let leaves = links.leafnodes.remotes.iter().any(|remote| is_insecure(&remote.tls));
    [("routes", routes), ("gateways", gateways), ("leaf node remotes", leaves)]
        .into_iter()
        .filter(|&(_, is_insecure)| is_insecure)
        .map(|(kind, _)| format!("Insecure TLS: this server accepts any certificate from the {kind} that it dials"))
        .collect()
}

fn is_plaintext(Secret(password): &Secret) -> bool {
    let is_hash = matches!(password.as_bytes(), [b'$', b'2', b'a' | b'b' | b'x' | b'y', b'$', _, _, b'$', ..]);
    !password.is_empty() && !is_hash
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::read_in_memory;

    fn advice(text: &str, host: &str) -> Vec<String> {
        let config = read_in_memory(text.as_bytes()).unwrap();
        let address = SocketAddr::new(host.parse().unwrap(), 7);
        let logins = Logins::new(&config, &crate::sublist::Sublist::new(1), None);
        let all = warnings(&config, &logins, address, config.listeners.websocket.as_ref().map(|_| address));
        all.iter().map(|warning| warning.split(' ').next().unwrap().into()).collect()
    }

    #[test]
    fn a_port_beyond_loopback_needs_authentication() {
        for host in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
            assert_eq!(advice("", host), [""; 0]);
        }
        for (text, expected) in [
            ("", &["Client"][..]),
            ("authorization { timeout: 3 }", &["Client"]),
            ("authorization { token: t }", &[]),
            ("accounts { A { users: [{user: a, password: '$2a$11$x'}] } }", &[]),
            ("accounts { $SYS { users: [{user: a, password: '$2a$11$x'}] } }", &["Client"]),
            ("websocket { port: 1, no_tls: true }", &["Client", "WebSocket"]),
            ("websocket { port: 1, no_tls: true, authorization { token: t } }", &["Client"]),
        ] {
            assert_eq!(advice(text, "::"), expected, "{text}");
        }
    }

    #[test]
    fn an_open_or_unverified_link_is_pointed_out() {
        for (text, expected) in [
            ("cluster { port: 1 }, authorization { token: t }", &["Route"][..]),
            ("cluster { listen: '127.0.0.1:1' }", &[]),
            ("cluster { port: 1, authorization { user: a, password: p } }", &[]),
            ("gateway { name: a, port: 1 }, leaf { port: 2 }", &["Gateway", "Leaf"]),
            ("leaf { port: 1 }, authorization { token: t }", &[]),
            ("leaf { remotes: [{url: a, tls { insecure: true }}] }", &["Insecure"]),
        ] {
            assert_eq!(advice(text, "::1"), expected, "{text}");
        }
    }

    #[test]
    fn a_plaintext_password_is_pointed_out() {
        for text in ["authorization { user: a, password: p }", "authorization { users: [{user: a, password: p}] }"] {
            assert_eq!(advice(text, "::"), ["Plaintext"], "{text}");
        }
    }
}
