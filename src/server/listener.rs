//! Opens the socket that clients connect to.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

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
