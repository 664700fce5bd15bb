//! Sends events to a syslog daemon, in the two forms that nats-server sends. A daemon that restarts is found again.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::net::ToSocketAddrs;
use std::path::Path;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket, Type};

use super::line::{Line, Severity, Style};
use crate::config::RemoteSyslog;
use crate::server::program_name;

const LOCAL_PATHS: [&str; 3] = ["/dev/log", "/var/run/syslog", "/var/run/log"];
const FACILITY_DAEMON: u8 = 3 << 3;
/// A longer message is cut, so that it fits in a datagram.
const MESSAGE_BYTES_MAX: usize = 60 << 10;
const TIMEOUT: Duration = Duration::from_secs(2);
/// After a failure to connect, lines are dropped for this long.
const REDIAL_AFTER: Duration = Duration::from_secs(1);

pub struct Syslog {
    target: RemoteSyslog,
    facility: u8,
    /// What stands between the time and the message.
    origin: String,
    socket: Option<Socket>,
    redial_at: Instant,
}

impl Syslog {
    pub fn local() -> Result<Self, String> {
        Self::first_of(&LOCAL_PATHS.map(Path::new))
    }

    fn first_of(paths: &[&Path]) -> Result<Self, String> {
        let connect = |path: &&Path| Self::connect(&RemoteSyslog::Unix(path.into()), FACILITY_DAEMON);
        paths[1..].iter().fold(connect(&paths[0]), |first, path| first.or_else(|cause| connect(path).or(Err(cause))))
    }

    /// nats-server names no facility here, and daemons' rules may count on that.
    pub fn remote(target: &RemoteSyslog) -> Result<Self, String> {
        Self::connect(target, 0)
    }

    fn connect(target: &RemoteSyslog, facility: u8) -> Result<Self, String> {
        let (place, host) = match target {
            RemoteSyslog::Unix(path) => (path.display().to_string(), String::new()),
            RemoteSyslog::Udp(address) | RemoteSyslog::Tcp(address) => {
                (address.clone(), format!("{} ", rustix::system::uname().nodename().to_string_lossy()))
            }
        };
        let socket = dial(target).map_err(|error| format!("cannot connect to syslog at {place}: {error}"))?;
        let origin = format!("{host}{}[{}]", program_name().to_string_lossy().escape_debug(), std::process::id());
        Ok(Self { target: target.clone(), facility, origin, socket: Some(socket), redial_at: Instant::now() })
    }

    pub fn compose(&self, style: &Style, line: &Line, out: &mut String) {
        let severity = match line.severity {
            Severity::Fatal => 2,
            Severity::Error => 3,
            Severity::Warning => 4,
            Severity::Info | Severity::Trace => 5,
            Severity::Debug => 7,
        };
        let is_local = matches!(self.target, RemoteSyslog::Unix(_));
        let time = line.time.to_zoned_datetime(style.zone.clone());
        let time = time.strftime(if is_local { "%b %e %H:%M:%S" } else { "%Y-%m-%dT%H:%M:%S%:z" });
        let start = out.len();
        _ = write!(out, "<{}>{time} {}: ", self.facility | severity, self.origin);
        style.write_body(line, out);
        if out.len() - start > MESSAGE_BYTES_MAX {
            out.truncate((start..=start + MESSAGE_BYTES_MAX).rfind(|&end| out.is_char_boundary(end)).unwrap_or(start));
            out.push_str("...");
        }
        out.push('\n');
    }

    /// Sends each of the composed lines by itself.
    pub fn write(&mut self, lines: &str) -> io::Result<()> {
        lines.split_inclusive('\n').try_for_each(|line| self.send(line.as_bytes()))
    }

    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        if self.socket.as_mut().is_some_and(|socket| socket.write_all(message).is_ok()) {
            return Ok(());
        }
        self.socket = None;
        if Instant::now() < self.redial_at {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let socket = dial(&self.target).inspect_err(|_| self.redial_at = Instant::now() + REDIAL_AFTER)?;
        self.socket.insert(socket).write_all(message)
    }
}

fn dial(target: &RemoteSyslog) -> io::Result<Socket> {
    let connect = |address: &SockAddr, kind| {
        let socket = Socket::new(address.domain(), kind, None)?;
        // On Linux this bounds connecting too.
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.connect(address).map(|()| socket)
    };
    let (address, kind) = match target {
        RemoteSyslog::Udp(address) => (address, Type::DGRAM),
        RemoteSyslog::Tcp(address) => (address, Type::STREAM),
        RemoteSyslog::Unix(path) => {
            let address = SockAddr::unix(path)?;
            return connect(&address, Type::DGRAM).or_else(|_| connect(&address, Type::STREAM));
        }
    };
    // A datagram socket connects whether or not anything listens, so the likelier family comes first.
    let mut addresses: Vec<_> = address.to_socket_addrs()?.collect();
    addresses.sort_by_key(|address| address.is_ipv6());
    let none = Err(io::Error::other("the name has no address"));
    addresses.into_iter().fold(none, |earlier, address| earlier.or_else(|_| connect(&address.into(), kind)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::config::Logging;

    #[test]
    fn the_local_daemon_is_found_again_after_a_restart_and_a_long_message_is_cut() {
        let directory = tempfile::tempdir().unwrap();
        let (missing, path) = (directory.path().join("missing"), directory.path().join("log"));
        assert!(Syslog::first_of(&[&missing, &path]).is_err_and(|cause| cause.contains("missing")));
        let daemon = UnixDatagram::bind(&path).unwrap();
        let mut syslog = Syslog::first_of(&[&missing, &path]).unwrap();
        let mut relayed = |daemon: UnixDatagram, text: String| {
            let time = "2026-01-02T03:04:05Z".parse().unwrap();
            let (mut out, style) = (String::new(), Style::new(&Logging { logtime_utc: true, ..Logging::default() }));
            syslog.compose(&style, &Line { time, severity: Severity::Warning, text }, &mut out);
            syslog.write(&out).unwrap();
            let mut message = vec![0; 1 << 16];
            let len = daemon.recv(&mut message).unwrap();
            String::from_utf8(message[..len].into()).unwrap()
        };
        let origin = format!("{}[{}]", program_name().display(), std::process::id());
        assert_eq!(relayed(daemon, "a\nb".into()), format!("<28>Jan  2 03:04:05 {origin}: a\\nb\n"));
        std::fs::remove_file(&path).unwrap();
        assert!(relayed(UnixDatagram::bind(&path).unwrap(), "€".repeat(30_000)).ends_with("€...\n"));
    }
}
