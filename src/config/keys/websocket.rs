//! The `websocket` block.

use super::authorization::{Credentials, check_no_auth_user};
use super::server;
use super::tls::{self, TlsDraft};
use crate::config::error::quote;
use crate::config::reader::{Block, Outcome, Reader, block, key, nest, refused};
use crate::config::settings::access::Access;
use crate::config::settings::listeners::{WebOrigin, WebSocket};
use crate::config::units;
use crate::config::unsupported::OPERATOR_JWTS;
use crate::config::value::{Entry, Value};

/// The upgrade response sets these itself, and all that start with `Sec-WebSocket-`.
const RESERVED_HEADERS: [&str; 5] = ["host", "content-length", "connection", "upgrade", "nats-no-masking"];

#[derive(Default)]
pub struct WebSocketDraft {
    web: WebSocket,
    port: Option<u16>,
    tls: Option<TlsDraft>,
    login: Credentials,
}

#[rustfmt::skip]
pub static BLOCK: Block<WebSocketDraft> = block("websocket", &[
    key(&["listen"], listen),
    key(&["host", "net"], |d, v| v.text().map(|host| d.web.host = host.into())),
    key(&["port"], |d, v| server::port(v.integer()?).map(|port| d.port = port)),
    key(&["advertise"], |d, v| server::advertised(v).map(|address| d.web.advertise = address)),
    nest(&["tls"], |r, d, e| tls::read(r, e).map(|tls| d.tls = Some(tls))),
    key(&["no_tls"], |d, v| v.boolean().map(|on| d.web.no_tls = on)),
    key(&["same_origin"], |d, v| v.boolean().map(|on| d.web.same_origin = on)),
    key(&["allowed_origins", "allowed_origin", "allow_origins", "allow_origin", "origins", "origin"], |d, v| {
        v.texts()?.into_iter().map(origin).collect::<Result<_, _>>().map(|origins| d.web.allowed_origins = origins)
    }),
    key(&["handshake_timeout"], |d, v| v.timeout().map(|time| d.web.handshake_timeout = time)),
    key(&["compression", "compress"], |d, v| v.boolean().map(|on| d.web.compression = on)),
    key(&["ping_interval"], |d, v| v.timeout().map(|time| d.web.ping_interval = time)),
    nest(&["headers"], |r, d, e| r.each_entry(e, |_, entry| header(entry).map(|header| d.web.headers.push(header)))),
    nest(&["authorization", "authentication"], |r, d, e| r.read(&AUTHORIZATION, e).map(|login| d.login = login)),
    key(&["no_auth_user"], |d, v| v.name().map(|name| d.web.login.no_auth_user = name)),
    key(&["user_cookie"], |d, v| v.name().map(|name| d.web.user_cookie = name)),
    key(&["pass_cookie"], |d, v| v.name().map(|name| d.web.pass_cookie = name)),
    key(&["token_cookie"], |d, v| v.name().map(|name| d.web.token_cookie = name)),
    refused(&["jwt_cookie"], OPERATOR_JWTS),
]);

#[rustfmt::skip]
pub static AUTHORIZATION: Block<Credentials> = block("websocket.authorization", &[
    key(&["user", "username"], |c, v| v.secret().map(|name| c.user = name.0)),
    key(&["password", "pass"], |c, v| v.secret().map(|password| c.password = password)),
    key(&["token"], |c, v| v.secret().map(|token| c.token = token)),
    key(&["timeout"], |c, v| v.timeout().map(|time| c.timeout = time)),
]);

impl WebSocketDraft {
    /// Without a port there is no listener.
    pub fn finish(self, access: &Access, reader: &mut Reader) -> Option<WebSocket> {
        let Some(port) = self.port else {
            reader.idle.insert("websocket without a port".into());
            return None;
        };
        let tls = self.tls.and_then(|tls| tls.finish(reader));
        let mut web = WebSocket { host: server::host(&self.web.host), port, tls, ..self.web };
        if web.tls.is_none() && !web.no_tls {
            reader.blame("", "websocket", "it needs a tls block, or no_tls: true");
        }
        if self.login.is_shared_login() && !access.users.is_empty() {
            reader.blame("websocket", "authorization", "a user or token here cannot be combined with a list of users");
        } else if self.login.is_password_alone() {
            reader.blame("websocket.authorization", "password", "a password needs a user");
        }
        self.login.fill(&mut web.login);
        if let Err(cause) = check_no_auth_user(&web.login, access) {
            reader.blame("websocket", "no_auth_user", &cause);
        }
        Some(web)
    }
}

fn listen(draft: &mut WebSocketDraft, value: &Value) -> Result<(), String> {
    let (host, number) = server::address(value)?;
    (draft.web.host, draft.port) = (host.into(), server::port(number)?);
    Ok(())
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> Result<WebOrigin, String> {
    let malformed = || format!("{} is not an origin like https://example.com or http://localhost:8080", quote(url));
    let lower = url.to_lowercase();
    let (is_https, rest) = match lower.split_once("://") {
        Some(("https", rest)) => (true, rest),
        Some(("http", rest)) => (false, rest),
        _ => return Err(malformed()),
    };
    let authority = rest.split(['/', '?']).next().and_then(|part| part.rsplit('@').next()).unwrap_or_default();
    let (host, port) = units::host_and_port(authority).map_err(|_| malformed())?;
    let port = port.map_or(Ok(if is_https { 443 } else { 80 }), u16::try_from).map_err(|_| malformed())?;
    if host.is_empty() || authority.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(malformed());
    }
    Ok(WebOrigin { is_https, host: host.into(), port })
}

fn header(entry: &Entry) -> Outcome<(String, String)> {
    let (name, value) = (entry.key.to_ascii_lowercase(), entry.value.text()?);
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    if RESERVED_HEADERS.contains(&name.as_str()) || name.starts_with("sec-websocket-") {
        Err("the upgrade response sets this header itself".into())
    } else if name.is_empty() || !name.bytes().all(is_token) {
        Err("this is not a name that HTTP allows".into())
    } else if value.contains(|c: char| c.is_control() && c != '\t') {
        Err("a header cannot hold control characters".into())
    } else {
        Ok((entry.key.clone(), value.into()))
    }
}
