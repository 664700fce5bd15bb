//! Asks a server's monitoring port for JSON, before and after a run and never during one. Each answer is bounded in
//! size, and each wait in time.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::text::printable;

const DEFAULT_PORT: u16 = 8222;
/// Several times the largest page of samples.
const ANSWER_BYTES_MAX: usize = 64 << 20;
const HEADERS_MAX: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Monitor {
    /// `HOST:PORT`
    authority: String,
    /// The server's `http_base_path`.
    base: String,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum MonitorError {
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("there is no {0}")]
    NotFound(String),
    #[error("{path} cannot be read: {problem}")]
    Unreadable { path: String, problem: String },
}

/// How the shards' L1 caches have done since the server started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheCounts {
    pub l1_hits: u64,
    pub l1_misses: u64,
}

impl CacheCounts {
    pub fn hit_rate(self) -> Option<f64> {
        let lookups = self.l1_hits as f64 + self.l1_misses as f64;
        (lookups > 0.0).then(|| self.l1_hits as f64 / lookups)
    }
}

impl Monitor {
    pub fn at(host: &str, port: u16, timeout: Duration) -> Self {
        let authority = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Self { authority, base: String::new(), timeout }
    }

    /// Reads `PORT` or `[http://]HOST[:PORT][/PATH]`. What is left out is `server_host` and the usual port.
    pub fn parse(text: Option<&str>, server_host: &str, timeout: Duration) -> Result<Self, String> {
        let Some(text) = text.map(str::trim) else { return Ok(Self::at(server_host, DEFAULT_PORT, timeout)) };
        if let Ok(port @ 1..) = text.parse() {
            return Ok(Self::at(server_host, port, timeout));
        }
        let rest = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => return Err("--monitor takes only http://; give the server a plain port with -m".into()),
            None => text,
        };
        let (address, base) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port > 0)),
            None => (address, Some(DEFAULT_PORT)),
        };
        let is_plain = rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"@?#".contains(&byte));
        // A number alone is a port that is out of range, though a resolver would take it for an address.
        match port.filter(|_| is_plain && !host.bytes().all(|byte| byte.is_ascii_digit())) {
            Some(port) => {
                let base = base.trim_end_matches('/').into();
                Ok(Self { base, ..Self::at(host.trim_matches(['[', ']']), port, timeout) })
            }
            None => Err("--monitor takes a port from 1 to 65535, or http://HOST[:PORT][/PATH]".into()),
        }
    }

    pub fn server_id(&self) -> Result<String, MonitorError> {
        #[derive(Deserialize)]
        struct Varz {
            server_id: String,
        }
        self.get("/varz").map(|Varz { server_id }| server_id)
    }

    pub fn cache_counts(&self) -> Result<CacheCounts, MonitorError> {
        #[derive(Deserialize)]
        struct Latencyz {
            all: Shards,
        }
        #[derive(Deserialize)]
        struct Shards {
            counters: CacheCounts,
        }
        self.get("/latencyz").map(|Latencyz { all }| all.counters)
    }

    /// `target` is a path, with or without a query.
    pub fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T, MonitorError> {
        let path = || target.split('?').next().unwrap_or_default().to_owned();
        let unreadable = |problem: String| MonitorError::Unreadable { path: path(), problem };
        let stream = self.connect().map_err(MonitorError::Connect)?;
        let answer = self.exchange(stream, target).map_err(|error| unreadable(error.to_string()))?;
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut head = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(body_at)) = head.parse(&answer) else {
            return Err(unreadable("the answer is not HTTP".into()));
        };
        match head.code.unwrap_or_default() {
            200 => serde_json::from_slice(&answer[body_at..])
                .map_err(|error| unreadable(printable(error.to_string().as_bytes()))),
            404 => Err(MonitorError::NotFound(path())),
            status => Err(unreadable(format!("status {status}, {}", printable(&answer[body_at..])))),
        }
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let mut connected = Err(io::Error::other("the name has no address"));
        for address in self.authority.to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, self.timeout));
        }
        connected
    }

    /// In HTTP/1.0 a body is never chunked, and ends with the connection.
    fn exchange(&self, mut stream: TcpStream, target: &str) -> io::Result<Vec<u8>> {
        let Self { authority, base, timeout } = self;
        let (deadline, late) = (Instant::now() + *timeout, || io::Error::other(format!("it took over {timeout:?}")));
        stream.set_read_timeout(Some(*timeout))?;
        stream.write_all(format!("GET {base}{target} HTTP/1.0\r\nHost: {authority}\r\n\r\n").as_bytes())?;
        let (mut answer, mut piece) = (Vec::new(), vec![0; 64 << 10]);
        while answer.len() <= ANSWER_BYTES_MAX {
            match stream.read(&mut piece) {
                Ok(0) => return Ok(answer),
                Ok(_) if Instant::now() > deadline => return Err(late()),
                Ok(len) => answer.extend_from_slice(&piece[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(late()),
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!("it is longer than {ANSWER_BYTES_MAX} bytes")))
    }
}

impl fmt::Display for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}{}", self.authority, self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_completed_from_the_server() {
        let parse = |text| Monitor::parse(text, "::1", Duration::ZERO).map(|monitor| monitor.to_string());
        assert_eq!(parse(None).unwrap(), "http://[::1]:8222");
        for (text, expected) in [
            (" 9000", "http://[::1]:9000"),
            ("broker", "http://broker:8222"),
            ("[::2]", "http://[::2]:8222"),
            ("HTTP://[::2]:1/nats/", "http://[::2]:1/nats"),
        ] {
            assert_eq!(parse(Some(text)).unwrap(), expected);
        }
        for text in ["", "0", "70000", "a:0", ":80", "a:b", "https://a", "ann:s3cret@a:1", "a/b c", "a/?x"] {
            let error = parse(Some(text)).unwrap_err();
            assert!(error.starts_with("--monitor takes") && !error.contains("s3cret"), "{text}: {error}");
        }
    }
}
