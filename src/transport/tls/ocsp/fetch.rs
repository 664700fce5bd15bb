//! Gets one response from an OCSP responder over HTTP, within a time and a size. It follows no redirect.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::transport::tls::{default_provider, pem};

/// Many times a response that comes with its signer's chain.
pub const RESPONSE_BYTES_MAX: usize = 256 << 10;
const HEADERS_MAX: usize = 128;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// The first response that any of `urls` gives. Each has `timeout`, once its name is resolved.
pub fn fetch(urls: &[String], request: &[u8], timeout: Duration) -> Result<Vec<u8>, String> {
    let mut failure = "no responder is named".to_owned();
    for url in urls {
        match ask(url, request, Instant::now() + timeout) {
            Ok(response) => return Ok(response),
            Err(cause) => failure = format!("the responder failed: {cause}"),
        }
    }
    Err(failure)
}

struct Responder<'a> {
    is_https: bool,
    authority: &'a str,
    deadline: Instant,
}

/// GET is what caches in front of a responder serve, and some responders take only POST.
fn ask(url: &str, request: &[u8], deadline: Instant) -> Outcome<Vec<u8>> {
    let is_clean = url.bytes().all(|byte| byte.is_ascii_graphic());
    let (scheme, rest) = url.split_once("://").filter(|_| is_clean).ok_or("its URL is malformed")?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let responder = Responder { is_https: scheme.eq_ignore_ascii_case("https"), authority, deadline };
    let encoded = utf8_percent_encode(&STANDARD.encode(request), NON_ALPHANUMERIC).to_string();
    let common = format!("HTTP/1.0\r\nHost: {authority}\r\nAccept: application/ocsp-response\r\n");
    let get = format!("GET {}/{encoded} {common}\r\n", path.trim_end_matches('/'));
    if let (200, body) = responder.exchange(get.as_bytes())? {
        return Ok(body);
    }
    let (path, len) = (if path.is_empty() { "/" } else { path }, request.len());
    let post = format!("POST {path} {common}Content-Type: application/ocsp-request\r\nContent-Length: {len}\r\n\r\n");
    match responder.exchange(&[post.as_bytes(), request].concat())? {
        (200, body) => Ok(body),
        (status, _) => Err(format!("HTTP status {status}").into()),
    }
}

impl Responder<'_> {
    fn exchange(&self, request: &[u8]) -> Outcome<(u16, Vec<u8>)> {
        let (host, port) = match self.authority.rsplit_once(':').filter(|_| !self.authority.ends_with(']')) {
            Some((host, port)) => (host, port.parse()?),
            None => (self.authority, if self.is_https { 443 } else { 80 }),
        };
        let host = host.trim_matches(['[', ']']);
        let mut socket = Err(ErrorKind::NotFound.into());
        for address in (host, port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, time_left(self.deadline)?));
        }
        let socket = Timed(socket?, self.deadline);
        if !self.is_https {
            return converse(socket, request);
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(pem::authorities(None)?);
        let config =
            ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let config = Arc::new(config?.with_root_certificates(roots).with_no_client_auth());
        converse(StreamOwned::new(ClientConnection::new(config, host.to_owned().try_into()?)?, socket), request)
    }
}

/// An answer to HTTP/1.0 is never chunked.
fn converse(mut stream: impl Read + Write, request: &[u8]) -> Outcome<(u16, Vec<u8>)> {
    stream.write_all(request)?;
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    while bytes.len() <= RESPONSE_BYTES_MAX {
        let len = match stream.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err("it did not answer in time".into()),
            // The response's own length and signature show whether it is whole.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
            len => len?,
        };
        bytes.extend_from_slice(&buffer[..len]);
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut response = httparse::Response::new(&mut headers);
        if let httparse::Status::Complete(head_len) = response.parse(&bytes)? {
            let stated = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("Content-Length"));
            let stated = stated.and_then(|header| str::from_utf8(header.value).ok()?.parse::<usize>().ok());
            if len == 0 || stated.is_some_and(|stated| stated <= bytes.len() - head_len) {
                return Ok((response.code.unwrap_or_default(), bytes[head_len..].to_vec()));
            }
        } else if len == 0 {
            return Err("it closed the connection".into());
        }
    }
    Err("its answer is too long".into())
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut.into())
}

/// A socket with one deadline for all that is done on it.
struct Timed(TcpStream, Instant);

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(time_left(self.1)?))?;
        self.0.read(buffer)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(Some(time_left(self.1)?))?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
