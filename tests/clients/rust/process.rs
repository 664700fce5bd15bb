//! How the async-nats tests run a broker. `SERVER_BIN` names another binary to test, such as nats-server.

use std::env;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};

pub fn command(address: SocketAddr) -> Command {
    let mut command = Command::new(env::var_os("SERVER_BIN").unwrap_or(env!("CARGO_BIN_EXE_corelay").into()));
    command.args(["-a", "127.0.0.1", "-p", &address.port().to_string()]);
    command.env("CORELAY_SHARDS", env::var_os("CORELAY_SHARDS").unwrap_or("4".into())).stderr(Stdio::null());
    command
}

/// Leaves a port in TIME_WAIT, where the kernel gives it to nobody else but a listener may bind it.
pub fn reserve_address() -> SocketAddr {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let _caller = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    // A child that another test forks meanwhile holds the listener until its exec, and would pass for the broker.
    socket2::SockRef::from(&listener).shutdown(Shutdown::Both).unwrap();
    address
}
