//! Warnings about settings that work, but leave a broker less safe than its operator may think.

use std::net::SocketAddr;

use tracing::warn;

use super::listener::Addresses;
use crate::auth::{Attempt, Logins, Verdict};
use crate::config::{Config, Credential, Secret, Tls};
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
    let listed = access.users.iter().filter_map(|user| match &user.credential {
        Credential::Password(password) => Some(password),
        Credential::Nkey => None,
    });
    let has_plaintext = single.chain(listed).any(is_plaintext);
    exposed.chain(has_plaintext.then(|| "Plaintext passwords detected, use nkeys or bcrypt".into())).collect()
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
    fn a_plaintext_password_is_pointed_out() {
        for text in ["authorization { user: a, password: p }", "authorization { users: [{user: a, password: p}] }"] {
            assert_eq!(advice(text, "::"), ["Plaintext"], "{text}");
        }
    }
}
