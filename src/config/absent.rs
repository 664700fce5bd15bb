//! Every key and flag of nats-server 2.15.1 that corelay lacks. Each is refused by name, unless its value only
//! switches the feature off. A name leaves this table when `keys` or the command line gains it.

use super::value::Value;

/// Names that belong to one missing feature and are switched off in the same way.
pub(crate) struct Absent {
    feature: &'static str,
    off: Off,
    keys: &'static [&'static str],
    pub flags: &'static [&'static str],
}

/// The value that asks for nothing.
#[derive(Clone, Copy, PartialEq)]
enum Off {
    Never,
    False,
    Zero,
    Empty,
    /// `true` switches the feature off and `false` is the same as no key.
    Boolean,
}

type Names = &'static [&'static str];

const fn absent(feature: &'static str, off: Off, keys: Names, flags: Names) -> Absent {
    Absent { feature, off, keys, flags }
}

#[rustfmt::skip]
pub(crate) const ABSENT: &[Absent] = &[
    absent("JetStream domains", Off::Never, &["default_js_domain"], &[]),
    absent("authentication", Off::Never, &["authorization", "no_auth_user"], &["user", "pass", "auth"]),
    absent("accounts", Off::Never, &["accounts", "system_account", "system"], &[]),
    absent("accounts", Off::Boolean, &["no_system_account", "no_system", "no_sys_acc"], &[]),
    absent("subject mappings", Off::Never, &["mappings", "maps"], &[]),
    absent("TLS", Off::Never, &["tls"], &["tlscert", "tlskey", "tlscacert"]),
    absent("TLS", Off::False, &["allow_non_tls", "ocsp", "ocsp_cache"], &["tls", "tlsverify", "help_tls"]),
    absent("WebSocket", Off::Never, &["websocket", "ws"], &[]),
    absent("MQTT", Off::Never, &["mqtt"], &[]),
    absent("proxies", Off::Never, &["proxies"], &[]),
    absent("proxies", Off::False, &["proxy_protocol"], &[]),
    absent("monitoring", Off::Zero,
        &["http", "https", "http_port", "monitor_port", "https_port", "max_closed_clients"],
        &["http_port", "m", "https_port", "ms"]),
    absent("monitoring", Off::Empty, &["http_base_path"], &[]),
    absent("server tags and metadata", Off::Never, &["server_tags", "server_metadata"], &[]),
    absent("profiling", Off::Zero, &["prof_port", "prof_block_rate"], &["profile"]),
    absent("syslog", Off::False, &["syslog"], &["syslog", "s"]),
    absent("syslog", Off::Empty, &["remote_syslog"], &["remote_syslog", "r"]),
    absent("log rotation by size", Off::Zero,
        &["logfile_size_limit", "log_size_limit", "logfile_max_num", "log_max_num"], &["log_size_limit"]),
    absent("a ports file", Off::Empty, &["ports_file_dir"], &["ports_file_dir"]),
    absent("signalling another process", Off::Empty, &[], &["signal", "sl"]),
    absent("lame duck mode", Off::Never, &["lame_duck_duration", "lame_duck_grace_period"], &[]),
    absent("a write timeout policy", Off::Never, &["write_timeout"], &[]),
    absent("turning the subject cache off", Off::False, &["disable_sublist_cache", "no_sublist_cache"], &[]),
    absent("feature flags", Off::Never, &["feature_flags"], &[]),
    absent("clustering", Off::Never, &["cluster"], &[]),
    absent("clustering", Off::Empty, &[],
        &["cluster", "cluster_listen", "cluster_advertise", "cluster_name", "routes"]),
    absent("clustering", Off::False, &[], &["no_advertise"]),
    absent("clustering", Off::Zero, &["connect_error_reports", "reconnect_error_reports"], &["connect_retries"]),
    absent("gateways", Off::Never, &["gateway"], &[]),
    absent("leaf nodes", Off::Never, &["leafnodes", "leaf"], &[]),
    absent("operator JWTs", Off::Never,
        &["operator", "operators", "root", "roots", "root_operator", "root_operators", "trusted", "trusted_keys",
          "resolver", "account_resolver", "accounts_resolver", "resolver_tls", "resolver_preload",
          "resolver_pinned_accounts", "default_sentinel"],
        &[]),
];

/// The same for the keys of the `jetstream` block.
pub(super) const IN_JETSTREAM: &[Absent] = &[
    absent("JetStream domains", Off::Empty, &["domain", "extension_hint"], &[]),
    absent("encrypted streams", Off::Empty, &["key", "ek", "encryption_key"], &[]),
    absent("encrypted streams", Off::Empty, &["prev_key", "prev_ek", "prev_encryption_key"], &[]),
    absent("encrypted streams", Off::Never, &["cipher", "tpm"], &[]),
    absent("clustering", Off::Empty, &["unique_tag"], &[]),
];

pub(super) const IN_JETSTREAM_LIMITS: &[Absent] = &[absent("atomic batches", Off::Never, &["batch"], &[])];

impl Absent {
    /// Whether its flags stand alone, as `-tls` does, or take a value.
    pub fn is_switch(&self) -> bool {
        matches!(self.off, Off::False | Off::Boolean)
    }

    /// The refusal never repeats the value, which may be a secret.
    pub(super) fn check(&self, value: &Value) -> Result<(), String> {
        let is_off = match self.off {
            Off::Never => false,
            Off::False => value.boolean() == Ok(false),
            Off::Zero => value.integer() == Ok(0),
            Off::Empty => value.text() == Ok(""),
            Off::Boolean => return value.boolean().map(drop),
        };
        if is_off { Ok(()) } else { Err(format!("corelay does not support {}", self.feature)) }
    }
}

pub(super) fn find_key(table: &'static [Absent], name: &str) -> Option<&'static Absent> {
    table.iter().find(|absent| absent.keys.contains(&name))
}

pub(super) fn key_names(table: &'static [Absent]) -> impl Iterator<Item = &'static str> {
    table.iter().flat_map(|absent| absent.keys).copied()
}
