//! Which report each path gives.

use serde_json::json;

use super::request::Request;
use super::response::{JSON, Response};
use super::{page, query};
use crate::monitor::reports::{self, StatzOptions};
use crate::monitor::{Observer, latency, prometheus};

/// An error is the text of a 400.
type Handler = fn(&Observer, &Request) -> Result<Response, String>;

const HEALTH: &str = "/healthz";

/// Each path, what the front page says of it, and its handler.
const ENDPOINTS: &[(&str, &str, Handler)] = &[
    ("/", "", |observer, _| Ok(front_page(observer))),
    ("/varz", "Settings and totals", |observer, _| Ok(Response::json(&reports::varz(observer)))),
    ("/connz", "Connections", |observer, request| {
        Ok(Response::json(&reports::connz(observer, &query::connz(request)?)?))
    }),
    ("/subsz", "Subscriptions", subsz),
    ("/subscriptionsz", "", subsz),
    ("/jsz", "JetStream", |observer, request| {
        Ok(Response::json(&reports::jsz(observer, &query::jsz(request)?).ok_or("filtered response: not leader")?))
    }),
    ("/accountz", "Accounts", |observer, request| {
        Ok(Response::json(&reports::accountz(observer, &request.parameter("acc"))?))
    }),
    ("/accstatz", "Accounts' traffic", |observer, request| {
        let options = StatzOptions { accounts: Vec::new(), include_unused: query::flag(request, "unused")? };
        Ok(Response::json(&reports::accstatz(observer, &options)))
    }),
    ("/latencyz", "Latency", |observer, request| {
        Ok(Response::json(&latency::latencyz(observer, &query::latencyz(request)?)?))
    }),
    ("/latencyz/samples", "", |observer, request| {
        Ok(Response::compact_json(&latency::samples(observer, &query::samples(request)?)?))
    }),
    ("/latencyz/trace", "Trace for Perfetto", |observer, _| Ok(Response::compact_json(&latency::trace(observer)))),
    (HEALTH, "Health check", healthz),
    ("/metrics", "Prometheus metrics", |observer, _| {
        Ok(Response { status: 200, content_type: prometheus::CONTENT_TYPE, body: prometheus::scrape(observer).into() })
    }),
    ("/routez", "Routes", |observer, request| Ok(Response::json(&reports::routez(observer, &query::links(request)?)))),
    ("/leafz", "Leaf nodes", |observer, request| {
        Ok(Response::json(&reports::leafz(observer, &query::links(request)?)))
    }),
    ("/gatewayz", "Gateways", |observer, request| {
        Ok(Response::json(&reports::gatewayz(observer, &query::links(request)?)))
    }),
    ("/ipqueuesz", "", |_, request| query::flag(request, "all").map(|_| Response::json(&json!({})))),
    ("/raftz", "", |_, _| Ok(Response::text(404, "No Raft nodes registered"))),
];

/// Whether the answer needs no shard, and must not wait behind those that do.
pub fn is_urgent(observer: &Observer, request: &Request) -> bool {
    find_endpoint(observer, request).is_none_or(|(path, _)| path == HEALTH)
}

pub fn answer(observer: &Observer, request: &Request) -> Response {
    let Some((path, handler)) = find_endpoint(observer, request) else {
        return Response::text(404, "404 page not found\n");
    };
    observer.count_http_request(if path == "/subscriptionsz" { "/subsz" } else { path });
    handler(observer, request).unwrap_or_else(|complaint| Response::text(400, complaint))
}

fn find_endpoint(observer: &Observer, request: &Request) -> Option<(&'static str, Handler)> {
    let wanted = request.path.strip_prefix(&observer.settings().config.listeners.monitoring.base_path)?;
    let wanted = if wanted.is_empty() { "/" } else { wanted };
    ENDPOINTS.iter().find(|(path, ..)| *path == wanted).map(|&(path, _, handler)| (path, handler))
}

fn subsz(observer: &Observer, request: &Request) -> Result<Response, String> {
    Ok(Response::json(&reports::subsz(observer, &query::subsz(request)?)?))
}

fn healthz(observer: &Observer, request: &Request) -> Result<Response, String> {
    let mut health = reports::healthz(observer, &query::healthz(request)?);
    let status = health.status_code.take().unwrap_or(200);
    Ok(Response { status, content_type: JSON, body: serde_json::to_vec(&health).expect("reports serialize") })
}

fn front_page(observer: &Observer) -> Response {
    let links = ENDPOINTS.iter().filter(|(_, title, _)| !title.is_empty()).map(|&(path, title, _)| (path, title));
    let page = page::render(&observer.settings().config.listeners.monitoring.base_path, links);
    Response { status: 200, content_type: "text/html; charset=utf-8", body: page.into() }
}
