//! Fetches one response from an OCSP responder over HTTP, with limits on time and size. It follows no redirect.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};

use super::message::is_successful;
use crate::transport::tls::default_provider;
use crate::transport::tls::x509::pem;

/// This is many times the size of a response that includes its signer's chain.
pub const RESPONSE_BYTES_MAX: usize = 256 << 10;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Tries `urls` in order, each for up to `timeout`, and returns the first response.
pub fn fetch(urls: &[String], request: &[u8], timeout: Duration) -> Result<Vec<u8>, String> {
    let mut failure = "no responder is named".to_owned();
    for url in urls {
        match ask(url, request, timeout) {
            Ok(response) => return Ok(response),
            Err(cause) => failure = format!("the responder failed: {cause}"),
        }
    }
    Err(failure)
}

/// Tries GET first, since caches in front of a responder serve that, and then POST. A responder that takes only POST
/// may refuse GET in any way: with an HTTP status, an OCSP status, a web page or a closed connection.
fn ask(url: &str, request: &[u8], timeout: Duration) -> Outcome<Vec<u8>> {
    let began = Instant::now();
    let agent = agent(&url.parse()?, timeout)?;
    let encoded = utf8_percent_encode(&STANDARD.encode(request), NON_ALPHANUMERIC).to_string();
    let by_get = body_of(agent.get(format!("{}/{encoded}", url.trim_end_matches('/'))).call());
    let time_left = timeout.saturating_sub(began.elapsed());
    if time_left.is_zero() || by_get.as_deref().is_ok_and(is_successful) {
        return by_get;
    }
    let post = agent.post(url).content_type("application/ocsp-request");
    let by_post = body_of(post.config().timeout_global(Some(time_left)).build().send(request));
    // Prefer a refusal to an error: it shows that the responder was reached, which matters to
    // `allow_when_ca_unreachable`.
    by_post.or_else(|cause| by_get.map_err(|_| cause))
}

fn agent(url: &Uri, timeout: Duration) -> Outcome<Agent> {
    let authorities = if url.scheme_str() == Some("https") { pem::authorities(None)? } else { Vec::new() };
    let tls = TlsConfig::builder()
        .root_certs(authorities.iter().map(|der| Certificate::from_der(der).to_owned()).into())
        .unversioned_rustls_crypto_provider(Arc::new(default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(timeout))
        .proxy(None)
        .max_redirects(0)
        .max_idle_connections(0)
        .accept("application/ocsp-response");
    Ok(config.build().into())
}

fn body_of(response: Result<Response<Body>, ureq::Error>) -> Outcome<Vec<u8>> {
    let response = response?;
    if response.status() != StatusCode::OK {
        return Err(format!("HTTP status {}", response.status().as_u16()).into());
    }
    Ok(response.into_body().into_with_config().limit(RESPONSE_BYTES_MAX as u64).read_to_vec()?)
}
