//! Opens the sockets that clients and other servers connect to: all of them or none.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};
use tracing::{info, warn};

use super::StartError;
use crate::cluster::LinkKind;
use crate::config::{Config, LOOPBACK_HOST};
use crate::driver::Listener;
use crate::transport::ListenerKind;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;
/// A port that IPv4 has free may be taken in IPv6, so the search for one that both have may need another try.
const FREE_PORT_TRIES_MAX: usize = 16;

/// Where a broker listens. Dropping it removes the Unix socket's file.
pub struct Addresses {
    pub tcp: SocketAddr,
    pub websocket: Option<SocketAddr>,
    /// By [`LinkKind`].
    pub links: [Option<SocketAddr>; 3],
    unix: Option<SocketFile>,
}

impl Addresses {
    pub fn open(config: &Config) -> Result<(Self, Vec<Listener>), StartError> {
        let mut listeners = Vec::new();
        let mut open = |host: &str, port, listener_kind| {
            let cannot = |error| StartError::Listen(host_and_port(host, port), error);
            let sockets = listen(host, port).map_err(cannot)?;
            let address = sockets[0].local_addr().map_err(cannot)?;
            listeners.extend(sockets.into_iter().map(|socket| Listener { socket: socket.into(), listener_kind }));
            Ok::<_, StartError>(address)
        };
        let tcp = open(&config.host, config.port, ListenerKind::Tcp)?;
        let websocket = config.listeners.websocket.as_ref();
        let websocket = websocket.map(|web| open(&web.host, web.port, ListenerKind::WebSocket)).transpose()?;
        let mut links = [None; 3];
        for (kind, address) in LinkKind::ALL.into_iter().zip(&mut links) {
            *address =
                kind.listener(&config.links).map(|it| open(&it.host, it.port, kind.listener_kind())).transpose()?;
        }
        let mut unix = None;
        if let Some(path) = &config.listeners.unix_socket {
            let (socket, file) =
                listen_on_path(path).map_err(|error| StartError::Listen(path.display().to_string(), error))?;
            listeners.push(Listener { socket, listener_kind: ListenerKind::Unix });
            unix = Some(file);
        }
        Ok((Self { tcp, websocket, links, unix }, listeners))
    }

    pub fn log(&self, config: &Config) {
        if let Some((web, address)) = config.listeners.websocket.as_ref().zip(self.websocket) {
            let scheme = if web.tls.is_some() { "wss" } else { "ws" };
            info!("Listening for websocket clients on {scheme}://{}", host_and_port(&web.host, address.port()));
            if web.tls.is_none() {
                warn!("Websocket not configured with TLS: its traffic can be read on the way");
            }
        }
        for (kind, address) in LinkKind::ALL.into_iter().zip(self.links) {
            if let Some((listener, address)) = kind.listener(&config.links).zip(address) {
                info!("Listening for {kind} connections on {}", host_and_port(&listener.host, address.port()));
            }
        }
        if let Some(file) = &self.unix {
            info!("Listening for local clients on {}", file.path.display());
        }
        info!("Listening for client connections on {}", host_and_port(&config.host, self.tcp.port()));
        if config.host == LOOPBACK_HOST {
            info!("Only this machine can connect, over loopback; -a 0.0.0.0 opens the broker to the network");
        }
        if config.listeners.tls.is_some() {
            let need = if config.listeners.allow_non_tls { "available" } else { "required" };
            info!("TLS {need} for client connections");
        }
    }
}

/// There is no socket if monitoring is off.
pub fn open_monitor_port(config: &Config) -> Result<Vec<TcpListener>, StartError> {
    let monitoring = &config.listeners.monitoring;
    let host = monitoring.host.as_ref().unwrap_or(&config.host);
    let open = |port| listen(host, port).map_err(|error| StartError::Listen(host_and_port(host, port), error));
    monitoring.port.map_or(Ok(Vec::new()), open)
}

pub fn log_monitor_port(config: &Config, port: u16) {
    let monitoring = &config.listeners.monitoring;
    let scheme = if monitoring.is_secure { "https" } else { "http" };
    info!("Starting {scheme} monitor on {}", host_and_port(monitoring.host.as_ref().unwrap_or(&config.host), port));
}

pub fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{}]:{port}", host.trim_matches(['[', ']'])) } else { format!("{host}:{port}") }
}

/// One socket or more, all on the same port.
fn listen(host: &str, port: u16) -> io::Result<Vec<TcpListener>> {
    if host == LOOPBACK_HOST { listen_on_loopback(port) } else { listen_on_host(host, port).map(|socket| vec![socket]) }
}

/// A machine without IPv6 has only the first socket. A port that is taken in IPv6 alone is an error, because clients
/// that dial `localhost` would reach its owner.
fn listen_on_loopback(port: u16) -> io::Result<Vec<TcpListener>> {
    let mut tries_left = if port == 0 { FREE_PORT_TRIES_MAX } else { 1 };
    loop {
        tries_left -= 1;
        let ipv4 = bind((Ipv4Addr::LOCALHOST, port).into())?;
        match bind((Ipv6Addr::LOCALHOST, ipv4.local_addr()?.port()).into()) {
            Ok(ipv6) => return Ok(vec![ipv4, ipv6]),
            Err(error) if error.kind() != ErrorKind::AddrInUse => return Ok(vec![ipv4]),
            Err(error) if tries_left == 0 => return Err(error),
            Err(_) => {}
        }
    }
}

/// As in nats-server, the unspecified address of either family means both, and a name prefers IPv4.
fn listen_on_host(host: &str, port: u16) -> io::Result<TcpListener> {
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
