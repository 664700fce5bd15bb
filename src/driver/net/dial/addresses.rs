//! Finds a host's addresses, and connects to one of them.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::connection::Connection;

/// One dial tries no more addresses than this. The next dial draws its own.
const TRIED_ADDRESSES_MAX: usize = 8;

/// Returns at least one address.
pub fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
    let found = (host, port).to_socket_addrs().map_err(|error| format!("cannot look up {host}: {error}"))?;
    let found: Vec<_> = found.collect();
    if found.is_empty() { Err(format!("{host} has no address")) } else { Ok(found) }
}

/// Tries the addresses in random order, each for `timeout`. The error is the last one's.
pub fn connect_to_any(mut addresses: Vec<SocketAddr>, timeout: Duration) -> Result<Connection, String> {
    fastrand::shuffle(&mut addresses);
    let mut failure = String::from("there is no address");
    for address in addresses.into_iter().take(TRIED_ADDRESSES_MAX) {
        match connect(address, timeout) {
            Ok(socket) => return Ok(Connection::new(socket, address)),
            Err(error) => failure = format!("{address}: {error}"),
        }
    }
    Err(failure)
}

fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, timeout)?;
    // If nothing listens on a local port, the kernel may choose that port as the source, and the socket meets itself.
    if socket.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    socket.set_nodelay(true)?;
    Ok(socket)
}
