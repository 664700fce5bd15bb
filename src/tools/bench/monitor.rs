//! Asks a server's monitoring port for JSON, before and after a run and never during one. Each answer is bounded in
//! size, and each wait in time.

use std::fmt;
use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::text::printable;

const DEFAULT_PORT: u16 = 8222;
/// Several times the largest page of samples.
const ANSWER_BYTES_MAX: u64 = 64 << 20;
const NO_CONNECTION: [ErrorKind; 3] =
    [ErrorKind::ConnectionRefused, ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];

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

    pub fn port(&self) -> &str {
        self.authority.rsplit_once(':').expect("an authority has a port").1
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
        let (status, body) = self.fetch(target).map_err(|error| match error {
            ureq::Error::Io(error) if NO_CONNECTION.contains(&error.kind()) => MonitorError::Connect(error),
            ureq::Error::Protocol(_) => unreadable("the answer is not HTTP".into()),
            ureq::Error::Timeout(_) => unreadable(format!("it took over {:?}", self.timeout)),
            ureq::Error::BodyExceedsLimit(_) => unreadable(format!("it is longer than {ANSWER_BYTES_MAX} bytes")),
            error => unreadable(error.into_io().to_string()),
        })?;
        match status {
            200 => serde_json::from_slice(&body).map_err(|error| unreadable(printable(error.to_string().as_bytes()))),
            404 => Err(MonitorError::NotFound(path())),
            status => Err(unreadable(format!("status {status}, {}", printable(&body)))),
        }
    }

    /// The status and the body. No proxy is used and no redirect followed, so no other server is asked.
    fn fetch(&self, target: &str) -> Result<(u16, Vec<u8>), ureq::Error> {
        let config = ureq::Agent::config_builder()
            .timeout_global(Some(self.timeout))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false);
        let mut response = config.build().new_agent().get(format!("{self}{target}")).call()?;
        let body = response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec()?;
        Ok((response.status().as_u16(), body))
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
