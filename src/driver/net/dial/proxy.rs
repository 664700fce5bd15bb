//! Opens a tunnel through an HTTP proxy with `CONNECT`. The proxy looks the target's name up.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::addresses;
use super::connection::Connection;
use crate::config::{HttpProxy, LinkUrl};

const HEADERS_MAX: usize = 128;

pub fn open_tunnel(proxy: &HttpProxy, target: &LinkUrl) -> Result<Connection, String> {
    let mut connection = addresses::connect_to_any(addresses::look_up(&proxy.host, proxy.port)?, proxy.timeout)?;
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some((user, password)) = &proxy.login {
        request += &format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(format!("{user}:{}", password.0)));
    }
    request += "\r\n";
    match connection.ask(request.as_bytes(), proxy.timeout, read_status)? {
        200..300 => Ok(connection),
        status => Err(format!("the response has the status {status}")),
    }
}

fn read_status(bytes: &[u8]) -> Result<Option<(u16, usize)>, String> {
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut response = httparse::Response::new(&mut headers);
    match response.parse(bytes).map_err(|error| format!("the response is not HTTP: {error}"))? {
        httparse::Status::Complete(len) => Ok(response.code.map(|status| (status, len))),
        httparse::Status::Partial => Ok(None),
    }
}
