//! What the `cluster`, `gateway` and `leafnodes` blocks have in common, and the checks that span them.

use std::collections::HashSet;
use std::time::Duration;

use super::authorization::Credentials;
use super::cluster::ClusterDraft;
use super::gateway::GatewayDraft;
use super::leafnodes::LeafnodesDraft;
use super::server;
use super::tls::TlsDraft;
use crate::config::error::quote;
use crate::config::reader::{Outcome, Reader};
use crate::config::settings::Config;
use crate::config::settings::access::{Access, Credential, GLOBAL_ACCOUNT, User};
use crate::config::settings::link_url::UrlParts;
use crate::config::settings::links::{LinkListener, LinkTimeouts, LinkUrl};
use crate::config::source::Source;
use crate::config::value::{Entry, Value};

/// Between servers, this stands for "no cluster".
const RESERVED_NAME: &str = "_";
const NAME_BYTES_MAX: usize = 1024;
/// `$JS.<domain>.API` would collide with JetStream's other subjects.
const RESERVED_DOMAINS: [&str; 4] = ["ACK", "FC", "SNAPSHOT", "EVENT"];

#[derive(Default)]
pub struct LinksDraft {
    pub cluster: ClusterDraft,
    pub gateway: GatewayDraft,
    pub leafnodes: LeafnodesDraft,
}

impl LinksDraft {
    /// The accounts must be in `config` already.
    pub fn finish(self, config: &mut Config, source: &dyn Source, reader: &mut Reader) {
        let links = &mut config.links;
        links.cluster_name = self.cluster.name.clone();
        links.cluster = self.cluster.finish(&config.access, reader);
        links.gateway = self.gateway.finish(reader);
        links.leafnodes = self.leafnodes.finish(&config.access, source, reader);
        if let Some(gateway) = &links.gateway {
            let name = links.cluster_name.get_or_insert_with(|| gateway.name.clone());
            if *name != gateway.name {
                let cause = format!("{} differs from the cluster's name, {}", quote(&gateway.name), quote(name));
                reader.blame("gateway", "name", &cause);
            }
            if links.leafnodes.listener.is_some() && config.access.system_account.is_none() {
                reader.blame("", "gateway", "together with a leaf node port, it needs a system account");
            }
        }
        if effective_cluster_name(config) == Some(RESERVED_NAME) {
            reader.blame("", "server_name", "\"_\" is reserved, since a leaf node's name stands in for its cluster's");
        }
        check_jetstream(config, reader);
        check_default_domains(config, reader);
    }
}

/// A leaf node that is in no cluster goes by its own name.
pub fn effective_cluster_name(config: &Config) -> Option<&str> {
    let links = &config.links;
    let is_lone_leaf = links.cluster.is_none() && !links.leafnodes.remotes.is_empty();
    links.cluster_name.as_deref().or(config.server_name.as_deref().filter(|_| is_lone_leaf))
}

fn check_jetstream(config: &Config, reader: &mut Reader) {
    const CAUSE: &str = "corelay does not support JetStream in a cluster or behind a gateway, since it does not \
                         replicate streams; run JetStream on a server that connects as a leaf node";
    if config.jetstream.is_none() {
        return;
    }
    if config.links.cluster.is_some() {
        let block = if reader.origin("flags", "cluster").is_some() { "flags" } else { "" };
        reader.blame(block, "cluster", CAUSE);
    }
    if config.links.gateway.is_some() {
        reader.blame("", "gateway", CAUSE);
    }
}

pub fn default_domains(reader: &mut Reader, config: &mut Config, entry: &Entry) -> Outcome {
    reader.each_entry(entry, |_, entry| {
        let domain = entry.value.text()?;
        let is_token = !domain.contains(|c: char| c.is_whitespace() || c.is_control() || matches!(c, '.' | '*' | '>'));
        if !is_token || RESERVED_DOMAINS.contains(&domain) {
            return Err(format!("{} is not a valid domain", quote(domain)).into());
        }
        config.links.default_js_domains.insert(entry.key.clone(), domain.into());
        Ok(())
    })
}

fn check_default_domains(config: &Config, reader: &mut Reader) {
    for (name, domain) in &config.links.default_js_domains {
        let cause = match config.access.accounts.iter().find(|account| account.name == *name) {
            None => "is not one of the accounts",
            Some(_) if config.access.system_account.as_ref() == Some(name) => "is the system account",
            Some(account) if account.jetstream.is_some() && !domain.is_empty() => "has JetStream of its own",
            Some(_) => continue,
        };
        reader.blame("", "default_js_domain", &format!("{} {cause}", quote(name)));
    }
}

pub fn check_account(access: &Access, name: &str) -> Result<(), String> {
    let is_known = access.accounts.iter().any(|account| account.name == name);
    if is_known { Ok(()) } else { Err(format!("{} is not one of the accounts", quote(name))) }
}

#[derive(Default)]
pub struct ListenerDraft {
    pub host: String,
    pub port: Option<u16>,
    pub advertise: Option<(String, Option<u16>)>,
    pub no_advertise: bool,
    pub tls: Option<TlsDraft>,
    pub login: Credentials,
}

impl ListenerDraft {
    pub fn listen(&mut self, value: &Value) -> Result<(), String> {
        let (host, number) = server::address(value)?;
        self.host = host.into();
        self.set_port(number)
    }

    pub fn set_port(&mut self, number: i64) -> Result<(), String> {
        server::port(number).map(|port| self.port = port)
    }

    /// Without a port there is no listener.
    pub fn finish(self, reader: &mut Reader) -> Option<LinkListener> {
        let port = self.port?;
        let Credentials { user, password, timeout, .. } = self.login;
        let user = (!user.is_empty()).then(|| link_user(user, Credential::Password(password)));
        Some(LinkListener {
            host: server::host(&self.host),
            port,
            advertise: self.advertise,
            no_advertise: self.no_advertise,
            tls: self.tls.and_then(|tls| tls.finish(reader)),
            users: user.into_iter().collect(),
            auth_timeout: timeout,
        })
    }
}

/// A user of `$G` without restrictions.
pub fn link_user(name: String, credential: Credential) -> User {
    let account = GLOBAL_ACCOUNT.into();
    User { name, credential, account, permissions: None, connection_types: Vec::new(), proxy_required: false }
}

pub fn check_login(login: &Credentials) -> Result<(), &'static str> {
    if login.is_password_alone() { Err("a password needs a user") } else { Ok(()) }
}

/// Advice on the keys that the `authorization` block of clients takes, and that of routes or gateways does not.
pub fn single_user_hint(key: &str) -> &'static str {
    match key {
        "users" | "token" | "auth_callout" | "auth_hook" => "; other servers log in with one user and password",
        _ => "",
    }
}

/// A cluster's or a gateway's name; an empty one means none.
pub fn name(value: &Value) -> Result<Option<String>, String> {
    match value.text()? {
        RESERVED_NAME => Err("the name \"_\" is reserved".into()),
        name if name.len() > NAME_BYTES_MAX => Err(format!("the name is longer than {NAME_BYTES_MAX} bytes")),
        name if name.contains(|c: char| c.is_whitespace() || c.is_control()) => {
            Err(format!("{} cannot contain spaces or control characters", quote(name)))
        }
        _ => value.name(),
    }
}

#[derive(Default)]
pub struct UrlList {
    pub urls: Vec<LinkUrl>,
    /// One of them has the scheme `tls` or `wss`.
    pub needs_tls: bool,
}

impl UrlList {
    /// Adds one URL or an array of them.
    pub fn read(&mut self, reader: &mut Reader, entry: &Entry, default_port: u16) -> Outcome {
        self.add(entry.value.texts()?, default_port, reader, entry)
    }

    pub fn add(&mut self, texts: Vec<&str>, default_port: u16, reader: &mut Reader, entry: &Entry) -> Outcome {
        let mut seen = HashSet::new();
        for (text, place) in texts.into_iter().zip(1..) {
            let at_place = |cause: String| format!("URL {place}: {cause}");
            let parts = UrlParts::of(text).map_err(at_place)?;
            self.needs_tls |= matches!(parts.scheme.as_str(), "tls" | "wss");
            let url = parts.into_url(Some(default_port)).map_err(at_place)?;
            if seen.insert(text.trim()) {
                self.urls.push(url);
            } else {
                reader.warn(entry, &format!("{url} is listed twice"));
            }
        }
        Ok(())
    }
}

/// Sets `ping_interval`, which may not exceed `longest`.
pub fn ping_interval(reader: &mut Reader, timeouts: &mut LinkTimeouts, entry: &Entry, longest: Duration) -> Outcome {
    let interval = entry.value.timeout()?;
    if interval.is_some_and(|interval| interval > longest) {
        reader.warn(entry, &format!("it is lowered to {longest:?}, the most for this kind of link"));
    }
    timeouts.ping_interval = interval.map(|interval| interval.min(longest));
    Ok(())
}

/// A negative count means none.
pub fn retries(value: &Value) -> Result<u32, String> {
    server::positive(value).map(Option::unwrap_or_default)
}
