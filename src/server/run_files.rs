//! The files that tell other programs about this process: its id, and the addresses that it listens on.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use tracing::warn;

use super::broker::Broker;
use super::program_name;
use crate::cluster::LinkKind;
use crate::config::Config;

/// The most of an earlier pid file that is kept to be put back.
const PID_FILE_BYTES_MAX: u64 = 4096;

/// Unless it is kept, dropping it restores what was there: a start often fails because a broker is already running,
/// and the file is that broker's.
pub struct PidFile<'a> {
    path: &'a Path,
    /// `None` once kept.
    earlier: Option<io::Result<Vec<u8>>>,
}

impl<'a> PidFile<'a> {
    pub fn write(path: &'a Path) -> Result<Self, String> {
        let earlier = fs::metadata(path).and_then(|metadata| {
            let is_plain = metadata.is_file() && metadata.len() <= PID_FILE_BYTES_MAX;
            if is_plain { fs::read(path) } else { Err(io::ErrorKind::InvalidData.into()) }
        });
        fs::write(path, std::process::id().to_string())
            .map_err(|error| format!("cannot write the pid file {path:?}: {error}"))?;
        Ok(Self { path, earlier: Some(earlier) })
    }

    pub fn keep(mut self) {
        self.earlier = None;
    }
}

impl Drop for PidFile<'_> {
    fn drop(&mut self) {
        let result = match self.earlier.take() {
            Some(Ok(bytes)) => fs::write(self.path, bytes),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => fs::remove_file(self.path),
            _ => Ok(()),
        };
        if let Err(error) = result {
            warn!("Cannot restore the pid file {:?}: {error}", self.path);
        }
    }
}

/// It appears whole, and dropping it removes it.
pub struct PortsFile {
    path: PathBuf,
}

#[derive(Serialize)]
struct Ports {
    nats: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    monitoring: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cluster: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    websocket: Vec<String>,
}

impl PortsFile {
    pub fn write(directory: &Path, config: &Config, broker: &Broker) -> Result<Self, String> {
        let listeners = &config.listeners;
        let needs_tls = listeners.tls.is_some() && !listeners.allow_non_tls;
        let has_web_tls = listeners.websocket.as_ref().is_some_and(|web| web.tls.is_some());
        let has_route_tls = config.links.cluster.as_ref().is_some_and(|cluster| cluster.listener.tls.is_some());
        let ports = Ports {
            nats: urls(if needs_tls { "tls" } else { "nats" }, Some(broker.addresses.tcp)),
            monitoring: urls(if listeners.monitoring.is_secure { "https" } else { "http" }, broker.monitor_addr()),
            cluster: urls(if has_route_tls { "tls" } else { "nats" }, broker.addresses.links[LinkKind::Route as usize]),
            websocket: urls(if has_web_tls { "wss" } else { "ws" }, broker.addresses.websocket),
        };
        let (mut name, pid) = (program_name(), std::process::id());
        name.push(format!("_{pid}.ports"));
        let (path, draft) = (directory.join(name), directory.join(format!(".{pid}.draft")));
        let json = serde_json::to_vec(&ports).expect("strings serialize");
        fs::write(&draft, json).and_then(|()| fs::rename(&draft, &path)).map_err(|error| {
            _ = fs::remove_file(&draft);
            format!("cannot write the ports file {path:?}: {error}")
        })?;
        Ok(Self { path })
    }
}

impl Drop for PortsFile {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.path) {
            warn!("Cannot remove the ports file {:?}: {error}", self.path);
        }
    }
}

/// An unspecified address stands for all of the machine's, loopback first.
fn urls(scheme: &str, address: Option<SocketAddr>) -> Vec<String> {
    let Some(address) = address else { return Vec::new() };
    let mut hosts = vec![address.ip()];
    if address.ip().is_unspecified() {
        // A sandbox may forbid the question.
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let loopback = IpAddr::V4(Ipv4Addr::LOCALHOST);
        let others = interfaces.iter().map(if_addrs::Interface::ip).filter(|&ip| ip != loopback);
        hosts = [loopback].into_iter().chain(others.filter(|ip| ip.is_ipv4() || address.is_ipv6())).collect();
    }
    hosts.into_iter().map(|host| format!("{scheme}://{}", SocketAddr::new(host, address.port()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unspecified_address_is_spelled_out() {
        assert_eq!(urls("ws", "[::1]:7".parse().ok()), ["ws://[::1]:7"]);
        let all = urls("nats", "0.0.0.0:7".parse().ok());
        assert!(
            all[0] == "nats://127.0.0.1:7" && all.iter().all(|url| !url.contains('[') && !url.contains("/0.0.0.0"))
        );
    }
}
