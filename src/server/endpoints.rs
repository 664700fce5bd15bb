//! The addresses that this server gives to others, for their clients and for themselves.

use std::net::{IpAddr, SocketAddr};

use super::listener::{Addresses, host_and_port};
use crate::cluster::{Endpoints, LinkKind};
use crate::config::Config;

pub fn endpoints(config: &Config, addresses: &Addresses) -> Endpoints {
    let websocket = config.listeners.websocket.as_ref().zip(addresses.websocket);
    let link = |kind: LinkKind| {
        let (listener, address) = kind.listener(&config.links).zip(addresses.links[kind as usize])?;
        let url = urls(listener.advertise.as_ref(), &listener.host, address).into_iter().next();
        Some((address.port(), url.unwrap_or_else(|| host_and_port("127.0.0.1", address.port()))))
    };
    Endpoints {
        client_urls: urls(config.client_advertise.as_ref(), &config.host, addresses.tcp),
        websocket_urls: websocket.map_or_else(Vec::new, |(it, address)| urls(it.advertise.as_ref(), &it.host, address)),
        links: LinkKind::ALL.map(link),
    }
}

/// A listener on every address stands for those that another machine could reach.
fn urls(advertise: Option<&(String, Option<u16>)>, host: &str, address: SocketAddr) -> Vec<String> {
    if let Some((host, port)) = advertise {
        return vec![host_and_port(host, port.unwrap_or(address.port()))];
    } else if !address.ip().is_unspecified() {
        return vec![host_and_port(host, address.port())];
    }
    // A sandbox may forbid the question.
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let reachable =
        interfaces.iter().filter(|it| !it.is_loopback() && !it.is_link_local()).map(if_addrs::Interface::ip);
    let mut hosts: Vec<IpAddr> = reachable.filter(|ip| ip.is_ipv4() || address.is_ipv6()).collect();
    hosts.sort_by_key(IpAddr::is_ipv6);
    hosts.into_iter().map(|host| SocketAddr::new(host, address.port()).to_string()).collect()
}
