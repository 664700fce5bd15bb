//! Opens the sockets that clients connect to: all of them or none.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};
use tracing::{info, warn};

use super::StartError;
use crate::config::Config;
use crate::driver::Listener;
use crate::transport::Entrance;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// Where a broker listens. Dropping it removes the Unix socket's file.
pub struct Addresses {
    pub tcp: SocketAddr,
    pub websocket: Option<SocketAddr>,
    unix: Option<SocketFile>,
}

impl Addresses {
    pub fn open(config: &Config) -> Result<(Self, Vec<Listener>), StartError> {
        let mut listeners = Vec::new();
        let mut open = |host: &str, port, entrance| {
            let cannot = |error| StartError::Listen(host_and_port(host, port), error);
            let listener = listen(host, port).map_err(cannot)?;
            let address = listener.local_addr().map_err(cannot)?;
            listeners.push(Listener { socket: listener.into(), entrance });
            Ok::<_, StartError>(address)
        };
        let tcp = open(&config.host, config.port, Entrance::Tcp)?;
        let websocket = config.listeners.websocket.as_ref();
        let websocket = websocket.map(|web| open(&web.host, web.port, Entrance::WebSocket)).transpose()?;
        let mut unix = None;
        if let Some(path) = &config.listeners.unix_socket {
            let (socket, file) =
                listen_on_path(path).map_err(|error| StartError::Listen(path.display().to_string(), error))?;
            listeners.push(Listener { socket, entrance: Entrance::Unix });
            unix = Some(file);
        }
        Ok((Self { tcp, websocket, unix }, listeners))
    }

    pub fn log(&self, config: &Config) {
        if let Some((web, address)) = config.listeners.websocket.as_ref().zip(self.websocket) {
            let scheme = if web.tls.is_some() { "wss" } else { "ws" };
            info!("Listening for websocket clients on {scheme}://{}", host_and_port(&web.host, address.port()));
            if web.tls.is_none() {
                warn!("Websocket not configured with TLS: its traffic can be read on the way");
            }
        }
        if let Some(file) = &self.unix {
            info!("Listening for local clients on {}", file.path.display());
        }
        info!("Listening for client connections on {}", host_and_port(&config.host, self.tcp.port()));
        if config.listeners.tls.is_some() {
            let need = if config.listeners.allow_non_tls { "available" } else { "required" };
            info!("TLS {need} for client connections");
        }
    }
}

pub fn open_monitor_port(config: &Config) -> Result<Option<TcpListener>, StartError> {
    let monitoring = &config.listeners.monitoring;
    let host = monitoring.host.as_ref().unwrap_or(&config.host);
    let open = |port| listen(host, port).map_err(|error| StartError::Listen(host_and_port(host, port), error));
    monitoring.port.map(open).transpose()
}

pub fn log_monitor_port(config: &Config, port: u16) {
    let monitoring = &config.listeners.monitoring;
    let scheme = if monitoring.is_secure { "https" } else { "http" };
    info!("Starting {scheme} monitor on {}", host_and_port(monitoring.host.as_ref().unwrap_or(&config.host), port));
}

pub fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{}]:{port}", host.trim_matches(['[', ']'])) } else { format!("{host}:{port}") }
}

/// As in nats-server, the unspecified address of either family means both, and a name prefers IPv4.
pub fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let addresses = (host.trim_start_matches('[').trim_end_matches(']'), port).to_socket_addrs()?;
    let address =
        addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("the name has no address"))?;
    if address.ip().is_unspecified() {
        match bind(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), port)) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            both_families => return both_families,
        }
    }
    bind(address)
}

/// Without `SO_REUSEPORT`, so that a second broker on the port fails instead of taking half the clients.
fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Drop it after its listener.
struct SocketFile {
    path: PathBuf,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // A successor may have taken the path while this broker was a lame duck.
        if is_stale(&self.path) {
            _ = std::fs::remove_file(&self.path);
        }
    }
}

fn listen_on_path(path: &Path) -> io::Result<(Socket, SocketFile)> {
    let (socket, address) = (Socket::new(Domain::UNIX, Type::STREAM, None)?, SockAddr::unix(path)?);
    if is_stale(path) {
        std::fs::remove_file(path)?;
    } else if path.symlink_metadata().is_ok_and(|metadata| !metadata.file_type().is_socket()) {
        return Err(io::Error::new(ErrorKind::AlreadyExists, "a file that is no socket is in the way"));
    }
    socket.bind(&address)?;
    socket.listen(BACKLOG)?;
    Ok((socket, SocketFile { path: path.to_owned() }))
}

/// Whether this is a socket that nobody listens on.
fn is_stale(path: &Path) -> bool {
    let probe = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&SockAddr::unix(path)?);
    path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
        && probe().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
