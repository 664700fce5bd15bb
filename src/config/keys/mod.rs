//! Every key of nats-server 2.15.1 and of corelay: its names, and how its value becomes a setting.
//!
//! This file has the top of a config, and the others a block or a family of blocks each. The ranges of settings that
//! can also be made in code are checked by `validate`.

mod accounts;
mod authorization;
mod cluster;
mod compression;
mod credentials_file;
mod gateway;
mod import_checks;
mod jetstream;
mod leaf_remotes;
mod leafnodes;
#[cfg(test)]
mod link_tests;
mod links;
#[cfg(test)]
mod manual_tests;
mod mappings;
mod monitoring;
mod own;
mod permissions;
mod server;
mod sharing;
#[cfg(test)]
mod tests;
mod tls;
mod websocket;

use super::reader::{Block, Reader, block, idle, key, nest, refused};
use super::settings::Config;
use super::settings::links::Links;
use super::source::Source;
use super::unsupported::{MQTT, OPERATOR_JWTS};
use super::value::Value;
pub(super) use own::VARIABLES;
use server::{limit, positive};

/// The settings so far, and what cannot become one until every key and flag is read.
#[derive(Default)]
pub(super) struct Draft {
    config: Config,
    /// What a key or a flag says.
    host: Option<String>,
    /// What `CORELAY_DEFAULT_HOST` says.
    default_host: Option<String>,
    has_jetstream: bool,
    authorization: authorization::Authorization,
    accounts: accounts::Accounts,
    tls: Option<tls::TlsDraft>,
    monitoring: monitoring::Ports,
    websocket: Option<websocket::WebSocketDraft>,
    links: links::LinksDraft,
}

impl Draft {
    pub fn config(&mut self) -> &mut Config {
        &mut self.config
    }

    /// Judges what must agree within the file, though flags may combine it.
    pub fn check_file(&self, reader: &mut Reader) {
        self.authorization.check_file(self.accounts.has_users(), reader);
    }

    pub fn finish(self, source: &dyn Source, reader: &mut Reader) -> Config {
        let mut config = self.config;
        config.jetstream = self.has_jetstream.then(|| config.jetstream.take().unwrap_or_default());
        // What could not be read would be missed here, and be reported again under other keys.
        if reader.problems.is_empty() {
            let mut users = self.accounts.finish(&mut config, reader);
            self.authorization.finish(&mut config.access, &mut users, reader);
            config.listeners.tls = self.tls.and_then(|tls| tls.finish(reader));
            config.listeners.websocket = self.websocket.and_then(|web| web.finish(&config.access, reader));
            self.monitoring.finish(&mut config.listeners, reader);
            self.links.finish(&mut config, source, reader);
            let cluster = links::effective_cluster_name(&config).map(String::from);
            for mapping in config.access.accounts.iter_mut().flat_map(|account| &mut account.mappings) {
                mappings::keep_for_cluster(mapping, cluster.as_deref());
            }
        }
        config.host = self.host.unwrap_or_else(|| server::default_host(&config, self.default_host));
        config
    }
}

/// Where the keys are that flags and variables stand for.
pub(super) static FOR_ARGUMENTS: [&Block<Draft>; 3] = [&FLAGS, &TOP, &own::BLOCK];
/// The names of the blocks whose keys `validate` speaks of.
pub(super) const VALIDATED: [&str; 4] = ["", "corelay", "jetstream", "jetstream.limits"];

#[rustfmt::skip]
pub(super) static TOP: Block<Draft> = Block {
    name: "",
    hint: |name| match name {
        _ if own::BLOCK.find(name).is_some() => "; it belongs in a corelay { } block",
        _ if jetstream::BLOCK.find(name).is_some() => "; it belongs in a jetstream { } block",
        _ if authorization::BLOCK.find(name).is_some() => "; it belongs in an authorization { } block",
        _ => "",
    },
    keys: &[
        key(&["listen"], server::listen),
        key(&["host", "net"], |d, v| v.text().map(|text| d.host = Some(server::host(text)))),
        key(&["port"], |d, v| server::client_port(v.integer()?).map(|port| d.config.port = port)),
        key(&["server_name"], |d, v| v.name().map(|name| d.config.server_name = name)),
        key(&["server_tags"], server::tags),
        key(&["server_metadata"], server::metadata),
        key(&["client_advertise"], |d, v| server::advertised(v).map(|address| d.config.client_advertise = address)),
        key(&["pid_file", "pidfile"], |d, v| v.path().map(|path| d.config.pid_file = path)),
        key(&["ports_file_dir"], |d, v| v.path().map(|path| d.config.ports_file_dir = path)),
        key(&["lame_duck_duration"], server::lame_duck_duration),
        key(&["lame_duck_grace_period"], server::lame_duck_grace_period),

        key(&["max_payload"], |d, v| v.count().map(|n| limit(d, n, |limits| &mut limits.max_payload))),
        key(&["max_control_line"], |d, v| v.count().map(|n| limit(d, n, |limits| &mut limits.max_control_line))),
        key(&["max_pending"], |d, v| v.count().map(|n| limit(d, n, |limits| &mut limits.max_pending))),
        key(&["write_deadline"], |d, v| v.duration().map(|time| limit(d, time, |limits| &mut limits.write_deadline))),
        key(&["write_timeout"], |d, v| server::write_timeout(v).map(|policy| d.config.limits.write_timeout = policy)),
        key(&["ping_interval"], |d, v| v.duration().map(|time| limit(d, time, |limits| &mut limits.ping_interval))),
        key(&["ping_max"], |d, v| v.count().map(|n| limit(d, n, |limits| &mut limits.ping_max))),
        key(&["max_connections", "max_conn"], |d, v| {
            positive(v).map(|n| d.config.limits.max_connections = n.unwrap_or(0))
        }),
        key(&["max_subscriptions", "max_subs"], server::max_subscriptions),
        key(&["max_subscription_tokens", "max_sub_tokens"], |d, v| {
            v.count().map(|n| d.config.limits.max_subscription_tokens = Some(n))
        }),
        key(&["no_header_support"], |d, v| v.boolean().map(|on| d.config.limits.no_header_support = on)),
        key(&["no_fast_producer_stall"], |d, v| v.boolean().map(|on| d.config.limits.no_fast_producer_stall = on)),

        key(&["debug"], |d, v| v.boolean().map(|on| d.config.logging.debug = on)),
        key(&["trace"], |d, v| v.boolean().map(|on| d.config.logging.trace = on)),
        key(&["trace_verbose"], |d, v| server::trace(d, v, |logging| &mut logging.trace_verbose)),
        key(&["trace_headers"], |d, v| server::trace(d, v, |logging| &mut logging.trace_headers)),
        key(&["max_traced_msg_len"], |d, v| positive(v).map(|n| d.config.logging.max_traced_msg_len = n)),
        key(&["logtime"], |d, v| v.boolean().map(|on| d.config.logging.logtime = on)),
        key(&["logtime_utc"], |d, v| v.boolean().map(|on| d.config.logging.logtime_utc = on)),
        key(&["log_file", "logfile"], |d, v| v.path().map(|path| d.config.logging.file = path)),
        key(&["log_size_limit", "logfile_size_limit"], |d, v| positive(v).map(|n| d.config.logging.file_bytes_max = n)),
        key(&["log_max_num", "logfile_max_num"], |d, v| positive(v).map(|n| d.config.logging.files_max = n)),
        key(&["syslog"], |d, v| v.boolean().map(|on| d.config.logging.syslog = on)),
        key(&["remote_syslog"], server::remote_syslog),

        nest(&["authorization"], authorization::read),
        key(&["no_auth_user"], |d, v| v.name().map(|name| d.config.access.login.no_auth_user = name)),
        nest(&["accounts"], |r, d, e| d.accounts.read(r, e)),
        key(&["system_account", "system"], |d, v| v.name().map(|name| d.accounts.system = name)),
        key(&["no_system_account", "no_system", "no_sys_acc"], |d, v| v.boolean().map(|on| d.accounts.no_system = on)),
        nest(&["mappings", "maps"], |r, d, e| mappings::read(r, &mut d.accounts.global_mappings, e)),
        nest(&["proxies"], |r, d, e| r.fill(&authorization::PROXIES, &mut d.config.access.trusted_proxies, e)),
        key(&["proxy_protocol"], |d, v| v.boolean().map(|on| d.config.listeners.proxy_protocol = on)),

        nest(&["tls"], |r, d, e| tls::read(r, e).map(|tls| d.tls = Some(tls))),
        key(&["allow_non_tls"], |d, v| v.boolean().map(|on| d.config.listeners.allow_non_tls = on)),
        nest(&["ocsp"], |r, d, e| tls::ocsp(r, e).map(|ocsp| d.config.listeners.ocsp = ocsp)),
        nest(&["ocsp_cache"], |r, d, e| tls::ocsp_cache(r, e).map(|cache| d.config.listeners.ocsp_cache = cache)),
        nest(&["websocket", "ws"], |r, d, e| r.read(&websocket::BLOCK, e).map(|web| d.websocket = Some(web))),

        key(&["http"], |d, v| monitoring::address(d, v).map(|port| d.monitoring.http = port)),
        key(&["https"], |d, v| monitoring::address(d, v).map(|port| d.monitoring.https = port)),
        key(&["http_port", "monitor_port"], |d, v| server::port(v.integer()?).map(|port| d.monitoring.http = port)),
        key(&["https_port"], |d, v| server::port(v.integer()?).map(|port| d.monitoring.https = port)),
        key(&["http_base_path"], monitoring::base_path),
        key(&["max_closed_clients"], monitoring::max_closed_clients),

        nest(&["cluster"], |r, d, e| r.fill(&cluster::BLOCK, &mut d.links.cluster, e)),
        nest(&["gateway"], |r, d, e| r.fill(&gateway::BLOCK, &mut d.links.gateway, e)),
        nest(&["leafnodes", "leaf"], |r, d, e| r.fill(&leafnodes::BLOCK, &mut d.links.leafnodes, e)),
        key(&["connect_error_reports"], |d, v| {
            let count = server::error_reports(v, Links::default().connect_error_reports);
            count.map(|n| d.config.links.connect_error_reports = n)
        }),
        key(&["reconnect_error_reports"], |d, v| {
            let count = server::error_reports(v, Links::default().reconnect_error_reports);
            count.map(|n| d.config.links.reconnect_error_reports = n)
        }),
        nest(&["default_js_domain"], |r, d, e| links::default_domains(r, &mut d.config, e)),

        nest(&["jetstream"], jetstream::read),
        key(&["store_dir", "storedir"], jetstream::store_dir),
        nest(&["corelay"], |r, d, e| r.fill(&own::BLOCK, d, e)),

        idle(&["prof_port"], is_integer),
        idle(&["prof_block_rate"], is_integer),
        idle(&["no_sublist_cache", "disable_sublist_cache"], is_boolean),
        idle(&["feature_flags"], |v| v.map()?.iter().try_for_each(|entry| is_boolean(&entry.value))),

        refused(&["mqtt"], MQTT),
        refused(&["operator", "operators", "root", "roots", "root_operator", "root_operators"], OPERATOR_JWTS),
        refused(&["trusted", "trusted_keys"], OPERATOR_JWTS),
        refused(&["resolver", "account_resolver", "accounts_resolver"], OPERATOR_JWTS),
        refused(&["resolver_tls"], OPERATOR_JWTS),
        refused(&["resolver_preload"], OPERATOR_JWTS),
        refused(&["resolver_pinned_accounts"], OPERATOR_JWTS),
        refused(&["default_sentinel"], OPERATOR_JWTS),
    ],
};

/// What only a flag or a variable can say, or a flag says otherwise than the key of its name.
#[rustfmt::skip]
static FLAGS: Block<Draft> = block("flags", &[
    key(&["default_host"], |d, v| v.text().map(|text| d.default_host = Some(server::host(text)))),
    key(&["user"], |d, v| v.secret().map(|name| d.authorization.login.user = name.0)),
    key(&["pass"], |d, v| v.secret().map(|password| d.authorization.login.password = password)),
    key(&["auth"], |d, v| v.secret().map(|token| d.authorization.login.token = token)),
    nest(&["tlscert"], |r, d, e| r.file(e).map(|path| tls::by_flag(d, e, path, |tls, path| tls.cert_file = Some(path)))),
    nest(&["tlskey"], |r, d, e| r.file(e).map(|path| tls::by_flag(d, e, path, |tls, path| tls.key_file = Some(path)))),
    nest(&["tlscacert"], |r, d, e| {
        r.file(e).map(|path| tls::by_flag(d, e, path, |draft, path| draft.tls.ca_file = Some(path)))
    }),
    nest(&["tlsverify"], tls::verify_flag),
    nest(&["tls"], tls::switch_flag),
    nest(&["cluster"], |r, d, e| d.links.cluster.listen_flag(r, e)),
    nest(&["routes"], |r, d, e| d.links.cluster.routes_flag(r, e)),
    key(&["cluster_name"], |d, v| links::name(v).map(|name| d.links.cluster.name = name)),
    key(&["cluster_advertise"], |d, v| server::advertised(v).map(|to| d.links.cluster.listener.advertise = to)),
    key(&["no_advertise"], |d, v| v.boolean().map(|on| d.links.cluster.listener.no_advertise = on)),
    key(&["connect_retries"], |d, v| links::retries(v).map(|n| d.links.cluster.retries.connect_retries = n)),
]);

fn is_integer(value: &Value) -> Result<(), String> {
    value.integer().map(drop)
}

fn is_boolean(value: &Value) -> Result<(), String> {
    value.boolean().map(drop)
}

fn is_text(value: &Value) -> Result<(), String> {
    value.text().map(drop)
}
