//! Reads the URLs of other servers, from a config or from a peer. No error repeats the text, which may hold a password.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

use super::access::Secret;
use super::links::{LinkScheme, LinkUrl};

/// The longest name that DNS allows, with a dot at its end.
const HOST_BYTES_MAX: usize = 254;

/// A URL taken apart. Whatever is empty was not given.
pub(in crate::config) struct UrlParts<'a> {
    /// In lower case.
    pub scheme: String,
    pub login: Option<(Secret, Option<Secret>)>,
    pub host: String,
    pub port: Option<i64>,
    pub path: &'a str,
}

impl<'a> UrlParts<'a> {
    pub fn of(text: &'a str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains(|c: char| c.is_whitespace() || c.is_control()) {
            return Err("a URL cannot contain spaces or control characters".into());
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        if !scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)) {
            return Err("the URL's scheme is not valid".into());
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // The start of such a login would otherwise pass for the host, and be logged.
        if tail.contains('@') {
            return Err("a URL's login must write '/', '?' and '#' as %2F, %3F and %23".into());
        }
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (host, port) = host_and_port(address)?;
        let path = tail.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
        Ok(Self { scheme: scheme.to_ascii_lowercase(), login: decode_login(login)?, host, port, path })
    }

    pub fn into_url(self, default_port: Option<u16>) -> Result<LinkUrl, String> {
        if self.host.is_empty() {
            return Err("the URL has no host".into());
        }
        let port = self.port.or(default_port.map(i64::from)).ok_or("the URL has no port")?;
        let port = u16::try_from(port).ok().filter(|&port| port != 0).ok_or(BAD_PORT)?;
        let scheme = match self.scheme.as_str() {
            "ws" => LinkScheme::Ws,
            "wss" => LinkScheme::Wss,
            _ => LinkScheme::Nats,
        };
        Ok(LinkUrl { scheme, host: self.host, port, login: self.login, path: self.path.into() })
    }
}

const BAD_PORT: &str = "the URL's port is not a number from 1 to 65535";

fn host_and_port(address: &str) -> Result<(String, Option<i64>), &'static str> {
    const BAD_HOST: &str = "the URL's host is not a name, an IPv4 address or an IPv6 address in brackets";
    let is_name = |name: &str| {
        name.len() <= HOST_BYTES_MAX && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let (host, rest) = match address.strip_prefix('[') {
        Some(bracketed) => {
            let (host, rest) = bracketed.split_once(']').ok_or(BAD_HOST)?;
            let (ip, zone) = host.split_once('%').unwrap_or((host, ""));
            if ip.parse::<Ipv6Addr>().is_err() || !is_name(zone) {
                return Err(BAD_HOST);
            }
            (host.replacen("%25", "%", 1), rest)
        }
        None => {
            let (host, rest) = address.split_at(address.find(':').unwrap_or(address.len()));
            if !is_name(host) {
                return Err(BAD_HOST);
            }
            (host.to_owned(), rest)
        }
    };
    match rest {
        "" | ":" => Ok((host, None)),
        _ => rest.strip_prefix(':').and_then(|port| port.parse().ok()).map(|port| (host, Some(port))).ok_or(BAD_PORT),
    }
}

fn decode_login(login: &str) -> Result<Option<(Secret, Option<Secret>)>, &'static str> {
    let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
        Ok(text) => Ok(Secret(text.into())),
        Err(_) => Err("the URL's login is not UTF-8"),
    };
    match login.split_once(':') {
        Some((user, password)) => Ok(Some((decode(user)?, Some(decode(password)?)))),
        None if login.is_empty() => Ok(None),
        None => Ok(Some((decode(login)?, None))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_url_is_taken_apart() {
        let login = Some((Secret("a@b".into()), Some(Secret("p:/@é".into()))));
        let expected = LinkUrl { scheme: LinkScheme::Wss, host: "::1".into(), port: 9, login, path: "/x/y".into() };
        assert_eq!(LinkUrl::parse(" WSS://a%40b:p:%2F@%C3%A9@[::1]:9/x/y/?q#f ", None), Ok(expected));
        assert_eq!(LinkUrl::parse("nats://token@h:1", None).unwrap().login, Some((Secret("token".into()), None)));
    }

    #[test]
    fn the_scheme_and_the_port_may_be_left_out() {
        for (text, shown) in [
            ("10.0.0.1:6222", "10.0.0.1:6222"),
            ("nats-route://a_b.example:1/", "a_b.example:1"),
            ("tls://h", "h:7"),
            ("[::1]", "[::1]:7"),
            ("nats://[fe80::1%25eth0]:2", "[fe80::1%eth0]:2"),
        ] {
            assert_eq!(LinkUrl::parse(text, Some(7)).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        let bad = ["", "h", ":1", "h:0", "h:-1", "h:65536", "::1:2", "[h]:1", "[::1]2", "[::1", "h:1\r\nx", "%ff@h:1"];
        let with_logins = ["nats://u:7777/x@h:1", "nats://u:x7777", "u:7777@://h:1", "nats://u:7777@:1"];
        for text in bad.into_iter().chain(with_logins) {
            assert!(!LinkUrl::parse(text, None).expect_err(text).contains("7777"));
        }
    }

    proptest! {
        #[test]
        fn whatever_is_accepted_reads_back_as_it_is_shown(text in r"(ws://)?[a1é:@/%\[\].?-]{0,12}") {
            if let Ok(url) = LinkUrl::parse(&text, Some(7)) {
                let again = LinkUrl::parse(&url.to_string(), None).unwrap();
                prop_assert_eq!((again.host, again.port), (url.host, url.port));
            }
        }
    }
}
