//! What differs between two configs, and whether a running broker can follow. No secret is ever part of the answer.
//!
//! What nats-server refuses to reload is refused here too. Each struct is taken apart in full, so that a new setting does
//! not compile until it has been placed on one side or the other.

use std::fmt::Debug;

use crate::config::{
    Access, BatchLimits, Cluster, Config, Gateway, JetStream, JetStreamLimits, Leafnodes, Limits, LinkListener, Links,
    Listeners, Logging, Login, Runtime, Tuning, WebSocket,
};

#[derive(Debug, Default, PartialEq)]
pub struct ConfigChanges {
    /// The names of changed settings that only a restart can change.
    pub refused: Vec<&'static str>,
    /// The other changes, as the log gives them.
    pub accepted: Vec<String>,
}

impl ConfigChanges {
    /// `port` is the one that the broker listens on.
    pub fn between(old: &Config, new: &Config, port: u16) -> Self {
        let Config {
            host,
            port: new_port,
            server_name,
            client_advertise,
            pid_file,
            limits,
            jetstream,
            runtime: Runtime { shards, cpus, io, spin, tuning: Tuning { read_budget, l1_size, generation_stripes } },
            logging,
            access,
            listeners,
            links,
            lame_duck_duration,
            lame_duck_grace_period,
            ports_file_dir,
            server_tags,
            server_metadata,
            file: _,
            warnings: _,
        } = new;
        let mut changes = Self::default();
        changes.fixed("host", &old.host, host);
        changes.refuse_if("port", ![0, port].contains(new_port));
        changes.fixed("server_name", &old.server_name, server_name);
        changes.fixed("shards", &old.runtime.shards, shards);
        changes.fixed("cpus", &old.runtime.cpus, cpus);
        changes.fixed("io", &old.runtime.io, io);
        changes.fixed("spin", &old.runtime.spin, spin);
        changes.shown("read_budget", &old.runtime.tuning.read_budget, read_budget);
        changes.fixed("l1_size", &old.runtime.tuning.l1_size, l1_size);
        changes.fixed("generation_stripes", &old.runtime.tuning.generation_stripes, generation_stripes);
        changes.fixed("lame_duck_duration", &old.lame_duck_duration, lame_duck_duration);
        changes.fixed("lame_duck_grace_period", &old.lame_duck_grace_period, lame_duck_grace_period);
        changes.named("client_advertise", &old.client_advertise, client_advertise);
        changes.optional("pid_file", &old.pid_file, pid_file);
        changes.optional("ports_file_dir", &old.ports_file_dir, ports_file_dir);
        changes.named("server_tags", &old.server_tags, server_tags);
        changes.named("server_metadata", &old.server_metadata, server_metadata);
        changes.limits(&old.limits, limits);
        changes.logging(&old.logging, logging);
        changes.access(&old.access, access);
        changes.listeners(&old.listeners, listeners);
        changes.links(&old.links, links);
        changes.jetstream(old.jetstream.as_ref(), jetstream.as_ref());
        changes
    }

    fn limits(&mut self, old: &Limits, new: &Limits) {
        let Limits {
            max_payload,
            max_control_line,
            max_pending,
            write_deadline,
            max_connections,
            max_subscriptions,
            max_subscription_tokens,
            ping_interval,
            ping_max,
            no_header_support,
            no_fast_producer_stall,
            write_timeout,
        } = new;
        self.shown("max_payload", &old.max_payload, max_payload);
        self.shown("max_control_line", &old.max_control_line, max_control_line);
        self.shown("write_deadline", &old.write_deadline, write_deadline);
        self.shown("max_connections", &old.max_connections, max_connections);
        self.shown("ping_interval", &old.ping_interval, ping_interval);
        self.shown("ping_max", &old.ping_max, ping_max);
        self.shown("no_fast_producer_stall", &old.no_fast_producer_stall, no_fast_producer_stall);
        self.fixed("max_pending", &old.max_pending, max_pending);
        self.fixed("max_subscriptions", &old.max_subscriptions, max_subscriptions);
        self.fixed("max_subscription_tokens", &old.max_subscription_tokens, max_subscription_tokens);
        self.fixed("no_header_support", &old.no_header_support, no_header_support);
        self.fixed("write_timeout", &old.write_timeout, write_timeout);
    }

    fn logging(&mut self, old: &Logging, new: &Logging) {
        let Logging {
            debug,
            trace,
            trace_headers,
            max_traced_msg_len,
            logtime,
            logtime_utc,
            file,
            trace_verbose,
            file_bytes_max,
            files_max,
            syslog,
            remote_syslog,
            format,
        } = new;
        self.shown("debug", &old.debug, debug);
        self.shown("trace", &old.trace, trace);
        self.shown("trace_headers", &old.trace_headers, trace_headers);
        self.shown("trace_verbose", &old.trace_verbose, trace_verbose);
        self.optional("max_traced_msg_len", &old.max_traced_msg_len, max_traced_msg_len);
        self.shown("logtime", &old.logtime, logtime);
        self.shown("logtime_utc", &old.logtime_utc, logtime_utc);
        self.optional("log_file", &old.file, file);
        self.shown("syslog", &old.syslog, syslog);
        self.named("remote_syslog", &old.remote_syslog, remote_syslog);
        self.named("log_format", &old.format, format);
        self.fixed("logfile_size_limit", &old.file_bytes_max, file_bytes_max);
        self.fixed("logfile_max_num", &old.files_max, files_max);
    }

    fn access(&mut self, old: &Access, new: &Access) {
        let Access {
            login: Login { user, token, timeout, no_auth_user },
            has_authorization_block: _,
            users,
            accounts,
            system_account,
            trusted_proxies,
            proxy_required,
        } = new;
        self.named("authorization user", &old.login.user, user);
        self.named("authorization token", &old.login.token, token);
        self.optional("authorization timeout", &old.login.timeout, timeout);
        self.named("authorization users", &old.users, users);
        self.named("accounts", &old.accounts, accounts);
        self.named("proxies", &old.trusted_proxies, trusted_proxies);
        self.fixed("proxy_required", &old.proxy_required, proxy_required);
        self.fixed("system_account", &old.system_account, system_account);
        match (&old.login.no_auth_user, no_auth_user) {
            (Some(name), None) if users.iter().all(|user| user.name != *name) => {
                self.accepted.push("no_auth_user".into())
            }
            (old, new) => self.fixed("no_auth_user", old, new),
        }
    }

    fn listeners(&mut self, old: &Listeners, new: &Listeners) {
        let Listeners { tls, allow_non_tls, websocket, unix_socket, proxy_protocol, monitoring, ocsp, ocsp_cache } =
            new;
        self.named("tls", &old.tls, tls);
        self.named("ocsp", &old.ocsp, ocsp);
        self.named("ocsp_cache", &old.ocsp_cache, ocsp_cache);
        self.fixed("allow_non_tls", &old.allow_non_tls, allow_non_tls);
        self.fixed("unix_socket", &old.unix_socket, unix_socket);
        self.fixed("proxy_protocol", &old.proxy_protocol, proxy_protocol);
        let was = &old.monitoring;
        self.fixed(
            "http",
            &(&was.host, was.port, was.is_secure),
            &(&monitoring.host, monitoring.port, monitoring.is_secure),
        );
        self.named("latency_sampling", &was.latency_sampling, &monitoring.latency_sampling);
        self.fixed("http_base_path", &was.base_path, &monitoring.base_path);
        self.fixed("max_closed_clients", &was.max_closed_clients, &monitoring.max_closed_clients);
        match (&old.websocket, websocket) {
            (Some(old), Some(new)) => {
                // Beside `no_tls`, a dropped block would turn the port into plaintext.
                if old.tls.is_some() == new.tls.is_some() {
                    self.named("websocket tls", &old.tls, &new.tls);
                } else {
                    self.refused.push("websocket tls");
                }
                self.fixed("websocket", old, &WebSocket { tls: old.tls.clone(), ..new.clone() });
            }
            (old, new) => self.fixed("websocket", old, new),
        }
    }

    fn links(&mut self, old: &Links, new: &Links) {
        let Links {
            cluster_name,
            cluster,
            leafnodes,
            gateway,
            connect_error_reports,
            reconnect_error_reports,
            default_js_domains,
        } = new;
        self.optional("cluster name", &old.cluster_name, cluster_name);
        self.shown("connect_error_reports", &old.connect_error_reports, connect_error_reports);
        self.shown("reconnect_error_reports", &old.reconnect_error_reports, reconnect_error_reports);
        self.named("default_js_domain", &old.default_js_domains, default_js_domains);
        match (&old.cluster, cluster) {
            (Some(old), Some(new)) => self.cluster(old, new),
            (old, new) => self.fixed("cluster port", old, new),
        }
        match (&old.gateway, gateway) {
            (Some(old), Some(new)) => self.gateway(old, new),
            (old, new) => self.fixed("gateway port", old, new),
        }
        self.leafnodes(&old.leafnodes, leafnodes);
    }

    fn cluster(&mut self, old: &Cluster, new: &Cluster) {
        let Cluster { listener, routes, pool_size, pinned_accounts, compression, import, export, retries, timeouts } =
            new;
        self.link_listener("cluster", ["cluster host", "cluster port"], &old.listener, listener);
        self.named("cluster routes", &old.routes, routes);
        self.named("cluster pool_size", &old.pool_size, pool_size);
        self.named("cluster accounts", &old.pinned_accounts, pinned_accounts);
        self.named("cluster compression", &old.compression, compression);
        self.named("cluster permissions", &(&old.import, &old.export), &(import, export));
        self.named("cluster retries", &old.retries, retries);
        self.named("cluster timeouts", &old.timeouts, timeouts);
    }

    fn gateway(&mut self, old: &Gateway, new: &Gateway) {
        let Gateway { name, listener, remotes, own_urls, reject_unknown, retries, timeouts } = new;
        self.fixed("gateway name", &old.name, name);
        self.link_listener("gateway", ["gateway host", "gateway port"], &old.listener, listener);
        self.named("gateway gateways", &(&old.remotes, &old.own_urls), &(remotes, own_urls));
        self.shown("gateway reject_unknown_cluster", &old.reject_unknown, reject_unknown);
        self.named("gateway retries", &old.retries, retries);
        self.named("gateway timeouts", &old.timeouts, timeouts);
    }

    fn leafnodes(&mut self, old: &Leafnodes, new: &Leafnodes) {
        let Leafnodes {
            listener,
            default_account,
            compression,
            min_version,
            isolate,
            remotes,
            reconnect_interval,
            timeouts,
        } = new;
        match (&old.listener, listener) {
            (Some(old), Some(new)) => self.link_listener("leafnodes", ["leafnodes host", "leafnodes port"], old, new),
            (old, new) => self.fixed("leafnodes port", old, new),
        }
        self.optional("leafnodes account", &old.default_account, default_account);
        self.named("leafnodes compression", &old.compression, compression);
        self.named("leafnodes min_version", &old.min_version, min_version);
        self.shown("leafnodes isolate_leafnode_interest", &old.isolate, isolate);
        self.named("leafnodes remotes", &old.remotes, remotes);
        self.optional("leafnodes reconnect", &old.reconnect_interval, reconnect_interval);
        self.named("leafnodes timeouts", &old.timeouts, timeouts);
    }

    fn link_listener(
        &mut self,
        block: &str,
        [host_key, port_key]: [&'static str; 2],
        old: &LinkListener,
        new: &LinkListener,
    ) {
        let LinkListener { host, port, advertise, no_advertise, tls, users, auth_timeout } = new;
        self.fixed(host_key, &old.host, host);
        self.fixed(port_key, &old.port, port);
        self.named(&format!("{block} advertise"), &old.advertise, advertise);
        self.shown(&format!("{block} no_advertise"), &old.no_advertise, no_advertise);
        self.named(&format!("{block} tls"), &old.tls, tls);
        self.named(&format!("{block} authorization"), &(&old.users, &old.auth_timeout), &(users, auth_timeout));
    }

    /// Lists what has changed. [`check_jetstream`] does the refusing.
    fn jetstream(&mut self, old: Option<&JetStream>, new: Option<&JetStream>) {
        self.shown("jetstream", &old.is_some(), &new.is_some());
        let Some((old, new)) = old.zip(new) else { return };
        self.optional("max_memory_store", &old.max_memory_store, &new.max_memory_store);
        self.optional("max_file_store", &old.max_file_store, &new.max_file_store);
        self.named("JetStream limits", &old.limits, &new.limits);
    }

    fn refuse_if(&mut self, name: &'static str, is_refused: bool) {
        self.refused.extend(is_refused.then_some(name));
    }

    fn fixed<T: PartialEq>(&mut self, name: &'static str, old: &T, new: &T) {
        self.refuse_if(name, old != new);
    }

    /// For a value that is secret or long.
    fn named<T: PartialEq>(&mut self, name: &str, old: &T, new: &T) {
        self.accepted.extend((old != new).then(|| name.into()));
    }

    fn shown<T: PartialEq + Debug>(&mut self, name: &str, old: &T, new: &T) {
        self.accepted.extend((old != new).then(|| format!("{name} = {new:?}")));
    }

    fn optional<T: PartialEq + Debug>(&mut self, name: &str, old: &Option<T>, new: &Option<T>) {
        let value = || new.as_ref().map_or("unset".into(), |value| format!("{value:?}"));
        self.accepted.extend((old != new).then(|| format!("{name} = {}", value())));
    }
}

/// Says why JetStream cannot go from its `old` settings to `new` ones. The old ones need not be in the last config: the
/// store stays open while a reload has switched JetStream off, so the settings that it last had still bind.
pub fn check_jetstream(old: &JetStream, new: &JetStream) -> Result<(), String> {
    let JetStream {
        store_dir,
        domain,
        sync_interval,
        strict,
        cache_size,
        max_memory_stream_bytes,
        max_file_stream_bytes,
        max_dedup_pending,
        max_memory_store,
        max_file_store,
        limits,
    } = new;
    // A reload may change each of these.
    let JetStreamLimits {
        max_ack_pending: _,
        max_request_batch: _,
        duplicate_window: _,
        default_max_consumers: _,
        batch: BatchLimits { max_inflight_per_stream: _, max_inflight_total: _, max_msgs: _, timeout: _ },
    } = limits;
    let mut changes = ConfigChanges::default();
    changes.fixed("store_dir", &old.store_dir, store_dir);
    changes.fixed("domain", &old.domain, domain);
    changes.fixed("sync_interval", &old.sync_interval, sync_interval);
    changes.fixed("strict", &old.strict, strict);
    changes.fixed("cache_size", &old.cache_size, cache_size);
    changes.fixed("max_memory_stream_bytes", &old.max_memory_stream_bytes, max_memory_stream_bytes);
    changes.fixed("max_file_stream_bytes", &old.max_file_stream_bytes, max_file_stream_bytes);
    changes.fixed("max_dedup_pending", &old.max_dedup_pending, max_dedup_pending);
    if let Some(key) = changes.refused.first() {
        return Err(format!("config reload not supported for jetstream {key}"));
    }
    check_only_grows("max_memory_store", old.max_memory_store, *max_memory_store)?;
    check_only_grows("max_file_store", old.max_file_store, *max_file_store)
}

fn check_only_grows(key: &str, old: Option<u64>, new: Option<u64>) -> Result<(), String> {
    match (old, new) {
        _ if old == new => Ok(()),
        (Some(old), Some(new)) if new > old => Ok(()),
        (Some(_), Some(_)) => Err(format!("config reload not supported for decreasing jetstream {key}")),
        _ => Err(format!("config reload not supported for setting or removing jetstream {key}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Secret, read_in_memory};

    fn between(old: &str, new: &str) -> ConfigChanges {
        let [old, new] = [old, new].map(|text| read_in_memory(text.as_bytes()).unwrap());
        ConfigChanges::between(&old, &new, 7)
    }

    #[test]
    fn a_free_port_stays_the_one_that_was_taken() {
        assert_eq!(between("port: -1", "port: -1"), ConfigChanges::default());
        assert_eq!(between("port: -1", "port: 7"), ConfigChanges::default());
        assert_eq!(between("port: 7", "port: -1"), ConfigChanges::default());
        assert_eq!(between("port: 7", "port: 8, max_pending: 9MB").refused, ["port", "max_pending"]);
    }

    #[test]
    fn the_tls_of_websocket_may_change_but_neither_come_nor_go() {
        let [none, one, other] = ["", "tls { cert_file: a, key_file: b }", "tls { cert_file: c, key_file: d }"]
            .map(|tls| format!("port: 7, websocket {{ port: 8, no_tls: true\n{tls} }}"));
        assert_eq!(between(&one, &none).refused, ["websocket tls"]);
        assert_eq!(between(&none, &one).refused, ["websocket tls"]);
        assert_eq!(between(&one, &other), ConfigChanges { refused: vec![], accepted: vec!["websocket tls".into()] });
    }

    #[test]
    fn the_limits_of_jetstreams_store_may_only_grow() {
        let change = |old, new| {
            let [old, new] = [old, new].map(|max_file_store| JetStream { max_file_store, ..JetStream::default() });
            check_jetstream(&old, &new).is_ok()
        };
        assert!(change(Some(1), Some(2)) && change(None, None));
        assert!(!change(Some(2), Some(1)) && !change(None, Some(1)) && !change(Some(1), None));
    }

    #[test]
    fn the_ports_of_links_and_the_name_of_a_gateway_need_a_restart() {
        for (old, new, refused) in [
            ("", "cluster { port: 1 }", "cluster port"),
            ("cluster { port: 1 }", "cluster { port: 1, host: h }", "cluster host"),
            ("leaf { port: 1 }", "leaf { port: 2 }", "leafnodes port"),
            ("gateway { name: a, port: 1 }", "", "gateway port"),
            ("gateway { name: a, port: 1 }", "gateway { name: b, port: 1 }", "gateway name"),
        ] {
            assert_eq!(between(old, &format!("port: 7\n{new}")).refused, [refused]);
        }
    }

    #[test]
    fn the_rest_of_a_link_may_change_and_is_only_named() {
        let new = "port: 7, leaf { remotes: [{url: 'nats://u:hush@h'}] }
            cluster { port: -1, routes: ['nats://u:hush@h'], authorization { user: u, password: hush } }";
        let changes = between("cluster { port: -1 }", new);
        assert_eq!(changes.refused, [""; 0]);
        assert_eq!(changes.accepted, ["cluster authorization", "cluster routes", "leafnodes remotes"]);
    }

    #[test]
    fn a_changed_secret_is_only_named() {
        let (old, mut new) = (Config::default(), Config::default());
        new.access.login.token = Some(Secret("hush".into()));
        assert_eq!(ConfigChanges::between(&old, &new, old.port).accepted, ["authorization token"]);
    }
}
