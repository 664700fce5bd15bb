//! Reads each report's options from a query string, with nats-server's names. An error is the text of a 400.

use std::str::FromStr;

use super::request::Request;
use crate::monitor::latency::{LatencyOptions, SampleOptions};
use crate::monitor::reports::{ConnzOptions, HealthOptions, JszOptions, LinkOptions, State, SubszOptions};

pub fn flag(request: &Request, name: &str) -> Result<bool, String> {
    match &*request.parameter(name) {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        other => Err(format!("Error decoding boolean for '{name}': {other:?} is neither true nor false")),
    }
}

fn number<T: FromStr + Default>(request: &Request, name: &str, kind: &str) -> Result<T, String> {
    match &*request.parameter(name) {
        "" => Ok(T::default()),
        text => text.parse().map_err(|_| format!("Error decoding {kind} for '{name}': {text:?} is not such a number")),
    }
}

/// Whether subscriptions are wanted as a list, and whether in detail.
fn subs(request: &Request) -> Result<(bool, bool), String> {
    let in_detail = request.parameter("subs").eq_ignore_ascii_case("detail");
    Ok((!in_detail && flag(request, "subs")?, in_detail))
}

pub fn connz(request: &Request) -> Result<ConnzOptions, String> {
    let (subscriptions, subscriptions_detail) = subs(request)?;
    let state = request.parameter("state");
    Ok(ConnzOptions {
        sort: request.parameter("sort").into(),
        auth: flag(request, "auth")?,
        subscriptions,
        subscriptions_detail,
        offset: number(request, "offset", "int")?,
        limit: number(request, "limit", "int")?,
        cid: number(request, "cid", "uint64")?,
        mqtt_client: request.parameter("mqtt_client").into(),
        state: match &*state.to_ascii_lowercase() {
            "" | "open" => State::Open,
            "closed" => State::Closed,
            "any" | "all" => State::All,
            _ => return Err(format!("Error decoding state for {state}")),
        },
        user: request.parameter("user").into(),
        acc: request.parameter("acc").into(),
        filter_subject: String::new(),
    })
}

pub fn links(request: &Request) -> Result<LinkOptions, String> {
    let (subscriptions, subscriptions_detail) = subs(request)?;
    Ok(LinkOptions {
        subscriptions,
        subscriptions_detail,
        // `/leafz` has the first name, and `/gatewayz` the second.
        account: [request.parameter("acc"), request.parameter("acc_name")].concat(),
        accounts: flag(request, "accs")?,
        name: request.parameter("gw_name").into(),
    })
}

pub fn subsz(request: &Request) -> Result<SubszOptions, String> {
    Ok(SubszOptions {
        subscriptions: flag(request, "subs")?,
        offset: number(request, "offset", "int")?,
        limit: number(request, "limit", "int")?,
        account: request.parameter("acc").into(),
        test: request.parameter("test").into(),
    })
}

pub fn jsz(request: &Request) -> Result<JszOptions, String> {
    // These choose among a cluster's servers, or among consumers that only mirrors have.
    for name in ["direct-consumers", "stream-leader-only"] {
        flag(request, name)?;
    }
    Ok(JszOptions {
        account: request.parameter("acc").into(),
        accounts: flag(request, "accounts")?,
        streams: flag(request, "streams")?,
        consumer: flag(request, "consumers")?,
        config: flag(request, "config")?,
        leader_only: flag(request, "leader-only")?,
        raft: flag(request, "raft")?,
        offset: number(request, "offset", "int")?,
        limit: number(request, "limit", "int")?,
    })
}

pub fn healthz(request: &Request) -> Result<HealthOptions, String> {
    flag(request, "js-meta-only")?;
    Ok(HealthOptions {
        js_enabled: flag(request, "js-enabled")?,
        js_enabled_only: flag(request, "js-enabled-only")?,
        js_server_only: flag(request, "js-server-only")?,
        account: request.parameter("account").into(),
        stream: request.parameter("stream").into(),
        consumer: request.parameter("consumer").into(),
        details: flag(request, "details")?,
    })
}

pub fn latencyz(request: &Request) -> Result<LatencyOptions, String> {
    let is_given = !request.parameter("slowest").is_empty();
    Ok(LatencyOptions {
        since: request.parameter("since").into(),
        buckets: flag(request, "buckets")?,
        slowest: is_given.then(|| number(request, "slowest", "uint")).transpose()?,
    })
}

pub fn samples(request: &Request) -> Result<SampleOptions, String> {
    Ok(SampleOptions {
        shard: number(request, "shard", "uint")?,
        cursor: number(request, "cursor", "uint64")?,
        limit: number(request, "limit", "uint")?,
    })
}

/// For fuzzers.
#[cfg(any(test, feature = "fuzzing"))]
pub fn read_every_option(request: &Request) {
    _ = (connz(request), subsz(request), jsz(request), healthz(request), latencyz(request), samples(request));
}
