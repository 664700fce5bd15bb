//! The values of keys at the top of a file: addresses, limits, logging and lame duck mode.

use std::collections::HashSet;
use std::time::Duration;

use super::Draft;
use crate::config::settings::{ANY_HOST, Config, LOOPBACK_HOST, Limits, Logging, RemoteSyslog, WriteTimeout};
use crate::config::units;
use crate::config::value::Value;

const LAME_DUCK_DURATION_MIN: Duration = Duration::from_secs(30);

/// Sets a limit for which zero means the default.
pub fn limit<T: Copy + Default + PartialEq>(draft: &mut Draft, value: T, field: fn(&mut Limits) -> &mut T) {
    *field(&mut draft.config.limits) = if value == T::default() { *field(&mut Limits::default()) } else { value };
}

pub fn positive<T: TryFrom<i64>>(value: &Value) -> Result<Option<T>, String> {
    if value.integer()? > 0 { value.count().map(Some) } else { Ok(None) }
}

pub fn max_subscriptions(draft: &mut Draft, value: &Value) -> Result<(), String> {
    draft.config.limits.max_subscriptions =
        if matches!(value.integer()?, -1 | 0) { None } else { Some(value.count()?) };
    Ok(())
}

pub fn host(text: &str) -> String {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    if bare.is_empty() { ANY_HOST } else { bare }.into()
}

/// The host when no key or flag names one. A broker that has neither a file nor a login is not for the network, unless
/// `CORELAY_DEFAULT_HOST` says so.
pub fn default_host(config: &Config, from_environment: Option<String>) -> String {
    let login = &config.access.login;
    let needs_certificate = config.listeners.tls.as_ref().is_some_and(|tls| tls.verify);
    if config.file.is_some() || login.user.is_some() || login.token.is_some() || needs_certificate {
        return ANY_HOST.into();
    }
    from_environment.unwrap_or_else(|| LOOPBACK_HOST.into())
}

/// The port to bind, where 0 takes a free one. `None` is what a config writes as 0.
pub fn port(number: i64) -> Result<Option<u16>, String> {
    match (number, u16::try_from(number)) {
        (-1, _) => Ok(Some(0)),
        (0, _) => Ok(None),
        (_, Ok(port)) => Ok(Some(port)),
        _ => Err(format!("{number} is not a port (1 to 65535, or -1 for a free one)")),
    }
}

pub fn client_port(number: i64) -> Result<u16, String> {
    port(number).map(|port| port.unwrap_or(Config::default().port))
}

/// A port, or a host and a port. The host may be empty.
pub fn address(value: &Value) -> Result<(&str, i64), String> {
    let address = match value {
        Value::Integer(number) | Value::Size(number, _) => ("", Some(*number)),
        Value::Text(text) => units::host_and_port(text)?,
        _ => ("", None),
    };
    let (name, Some(number)) = address else { return Err(value.mismatch("host:port or a port number")) };
    Ok((name, number))
}

pub fn listen(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let (name, number) = address(value)?;
    draft.config.port = client_port(number)?;
    draft.host = Some(host(name));
    Ok(())
}

pub fn advertised(value: &Value) -> Result<Option<(String, Option<u16>)>, String> {
    Ok(match units::host_and_port(value.text()?)? {
        ("", None) => None,
        (name, None | Some(-1)) => Some((name.into(), None)),
        (name, Some(number)) => Some((name.into(), port(number)?)),
    })
}

pub fn tags(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let mut seen = HashSet::new();
    let tags = value.texts()?.into_iter().map(|tag| tag.trim().to_lowercase());
    draft.config.server_tags = tags.filter(|tag| !tag.is_empty() && seen.insert(tag.clone())).collect();
    Ok(())
}

pub fn metadata(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let pairs = value.map()?.iter().map(|entry| Ok((entry.key.clone(), entry.value.text()?.into())));
    pairs.collect::<Result<_, _>>().map(|pairs| draft.config.server_metadata = pairs)
}

pub fn lame_duck_duration(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let duration = value.duration_with_unit()?;
    if duration < LAME_DUCK_DURATION_MIN {
        return Err(format!("{duration:?} is less than the minimum of {LAME_DUCK_DURATION_MIN:?}"));
    }
    draft.config.lame_duck_duration = duration;
    Ok(())
}

pub fn lame_duck_grace_period(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let period = value.duration_with_unit()?;
    draft.config.lame_duck_grace_period =
        if period.is_zero() { Config::default().lame_duck_grace_period } else { period };
    Ok(())
}

pub fn write_timeout(value: &Value) -> Result<WriteTimeout, String> {
    value.choice(&[("default", WriteTimeout::Default), ("close", WriteTimeout::Close), ("retry", WriteTimeout::Retry)])
}

/// `None` leaves the choice to the kind of link.
pub fn link_write_timeout(value: &Value) -> Result<Option<WriteTimeout>, String> {
    write_timeout(value).map(|policy| Some(policy).filter(|&policy| policy != WriteTimeout::Default))
}

/// How often failed attempts to connect are logged; 0 or less means `default`.
pub fn error_reports(value: &Value, default: u32) -> Result<u32, String> {
    positive(value).map(|count| count.unwrap_or(default))
}

/// Sets a kind of tracing, and tracing itself with it.
pub fn trace(draft: &mut Draft, value: &Value, kind: fn(&mut Logging) -> &mut bool) -> Result<(), String> {
    let logging = &mut draft.config.logging;
    logging.trace = value.boolean()?;
    *kind(logging) = logging.trace;
    Ok(())
}

pub fn remote_syslog(draft: &mut Draft, value: &Value) -> Result<(), String> {
    let malformed = || "expected udp://HOST:PORT, tcp://HOST:PORT or unix:///PATH".to_owned();
    let address = |rest: &str| {
        let authority = rest.split('/').next().unwrap_or_default();
        let is_whole = !authority.contains('@') && matches!(units::host_and_port(authority), Ok((_, Some(1..=65535))));
        if is_whole { Ok(authority.to_owned()) } else { Err(malformed()) }
    };
    let text = value.text()?;
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    draft.config.logging.remote_syslog = match scheme.to_ascii_lowercase().as_str() {
        _ if text.is_empty() => None,
        "udp" => Some(RemoteSyslog::Udp(address(rest)?)),
        "tcp" => Some(RemoteSyslog::Tcp(address(rest)?)),
        "unix" if rest.starts_with('/') => Some(RemoteSyslog::Unix(rest.into())),
        _ => return Err(malformed()),
    };
    Ok(())
}
