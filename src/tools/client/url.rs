//! Server addresses, as NATS clients write them. Neither an address nor its errors ever print a secret.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::Credentials;
use crate::base::text::printable;

const DEFAULT_PORT: u16 = 4222;

/// `[nats:// | tls://][USER:PASSWORD@ | TOKEN@ | SEED@]HOST[:PORT]`
#[derive(Clone, PartialEq, Eq)]
pub struct ServerUrl {
    pub host: String,
    pub port: u16,
    pub credentials: Credentials,
    pub demands_tls: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("bad server URL: the scheme `{0}` is not supported; use nats://HOST:PORT or tls://HOST:PORT")]
    Scheme(String),
    #[error("bad server URL: the host is missing or malformed; use nats://HOST:PORT, with an IPv6 address in brackets")]
    Host,
    #[error("bad server URL: the port must be a number from 1 to 65535, with nothing after it")]
    Port,
    #[error("bad server URL: the credentials are not UTF-8 once their percent escapes are decoded")]
    Credentials,
}

impl ServerUrl {
    pub fn loopback(port: u16) -> Self {
        Self { host: "127.0.0.1".into(), port, credentials: Credentials::None, demands_tls: false }
    }
}

impl FromStr for ServerUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let text = text.trim();
        let (rest, demands_tls) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("nats") => (rest, false),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tls") => (rest, true),
            Some((scheme, _)) if !scheme.contains([':', '@']) => {
                return Err(UrlError::Scheme(printable(scheme.as_bytes())));
            }
            _ => (text, false),
        };
        let (credentials, address) = match rest.rsplit_once('@') {
            Some((secret, address)) => (parse_credentials(secret)?, address),
            None => (Credentials::None, rest),
        };
        let (host, port) = parse_address(address.strip_suffix('/').unwrap_or(address))?;
        Ok(Self { host: host.into(), port, credentials, demands_tls })
    }
}

fn parse_credentials(text: &str) -> Result<Credentials, UrlError> {
    let decode = |part| percent_decode_str(part).decode_utf8().map(String::from).map_err(|_| UrlError::Credentials);
    Ok(match text.split_once(':') {
        Some((user, password)) => Credentials::Password { user: decode(user)?, password: decode(password)? },
        None => Credentials::token_or_seed(decode(text)?),
    })
}

fn parse_address(text: &str) -> Result<(&str, u16), UrlError> {
    let (host, rest) = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').ok_or(UrlError::Host)?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:%".contains(c)) {
        return Err(UrlError::Host);
    }
    if rest.is_empty() {
        return Ok((host, DEFAULT_PORT));
    }
    let port = rest.strip_prefix(':').and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    Ok((host, port.ok_or(UrlError::Port)?))
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        let scheme = if self.demands_tls { "tls" } else { "nats" };
        if host.contains(':') { write!(f, "{scheme}://[{host}]:{port}") } else { write!(f, "{scheme}://{host}:{port}") }
    }
}

impl fmt::Debug for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ServerUrl, UrlError> {
        text.parse()
    }

    #[test]
    fn scheme_and_port_are_optional() {
        for (text, shown) in [
            ("localhost", "nats://localhost:4222"),
            (" NATS://10.0.0.1:5222/ ", "nats://10.0.0.1:5222"),
            ("TLS://ann:pw@host", "tls://host:4222"),
            ("[::1]:7", "nats://[::1]:7"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let url = parse("nats://ann:p%40ss:w@rd@host").unwrap();
        assert!(url.credentials == Credentials::Password { user: "ann".into(), password: "p@ss:w@rd".into() });
        assert_eq!(format!("{url} {url:?}"), "nats://host:4222 nats://host:4222");
        assert!(parse("s3cret@host").unwrap().credentials == Credentials::Token("s3cret".into()));
    }

    #[test]
    fn each_mistake_is_named() {
        assert_eq!(parse("http://host"), Err(UrlError::Scheme("http".into())));
        for text in ["", "nats://", "nats://:4222", "[::1", "a b", "::1"] {
            assert_eq!(parse(text), Err(UrlError::Host), "{text}");
        }
        for text in ["host:", "host:0", "host:70000", "host:4222/path", "ann:secret"] {
            assert_eq!(parse(text), Err(UrlError::Port), "{text}");
        }
        assert_eq!(parse("%ff@host"), Err(UrlError::Credentials));
    }
}
