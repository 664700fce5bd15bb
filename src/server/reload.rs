//! Puts a running broker under another config, wholly or not at all.

use std::cmp::Reverse;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use tracing::info;

use super::advice;
use super::broker::{Broker, server_info};
use super::changes::{ConfigChanges, check_jetstream};
use super::endpoints::endpoints;
use super::storage::Storage;
use crate::config::{Config, ConfigError, JetStream};
use crate::jetstream::Service;
use crate::shard::DisconnectCause;
use crate::transport::Transports;

/// Why a reload changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReloadError {
    /// The settings contradict each other or are out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// These settings differ, and only a restart can change them.
    #[error("config reload not supported for {}; that needs a restart", .0.join(", "))]
    NeedsRestart(Vec<&'static str>),
    /// A certificate or key cannot be used, for the reason given.
    #[error("{0}")]
    Tls(String),
    /// The broker's present state rules the settings out, for the reason given.
    #[error("{0}")]
    Conflict(String),
}

/// A reload that has passed its checks and read its files. No other can begin until it is dropped.
pub(super) struct Prepared<'a> {
    broker: &'a Broker,
    config: &'a Config,
    transports: Transports,
    changes: Vec<String>,
    /// JetStream, if this reload is the first to switch it on.
    first_jetstream: Option<(Storage, Arc<Service>)>,
    _alone: MutexGuard<'a, ()>,
}

impl Broker {
    /// Puts `config` in force for every connection, and reads its certificates again. After an error, nothing has
    /// changed. The settings for the log's output and the pid file mean nothing to a broker inside another program.
    pub fn reload(&self, config: &Config) -> Result<(), ReloadError> {
        self.prepare_reload(config)?.commit(|| {})
    }

    pub(super) fn prepare_reload<'a>(&'a self, config: &'a Config) -> Result<Prepared<'a>, ReloadError> {
        let alone = self.reloading.lock().expect("a panic aborts");
        config.validate()?;
        let changes = ConfigChanges::between(&self.remote.shared.settings().config, config, self.local_addr().port());
        if !changes.refused.is_empty() {
            return Err(ReloadError::NeedsRestart(changes.refused));
        }
        let transports = Transports::load(config).map_err(ReloadError::Tls)?;
        let running = self.remote.shared.jetstream.get();
        let to_open = config.jetstream.as_ref().filter(|_| running.is_none());
        let first_jetstream = to_open.map(|settings| self.open_jetstream(settings, config)).transpose()?;
        if let Some(service) = running.or(first_jetstream.as_ref().map(|(_, service)| service)) {
            if let Some(settings) = &config.jetstream {
                check_jetstream(&service.last_settings(), settings).map_err(ReloadError::Conflict)?;
            }
            // `commit` checks this too, but by then the process has opened its files.
            service.prepare(config).map_err(ReloadError::Conflict)?;
        }
        Ok(Prepared { broker: self, config, transports, changes: changes.accepted, first_jetstream, _alone: alone })
    }

    /// No shard or client sees anything of it yet.
    fn open_jetstream(&self, settings: &JetStream, config: &Config) -> Result<(Storage, Arc<Service>), ReloadError> {
        let shared = &self.remote.shared;
        let found = Storage::open(settings, config, shared.rings.shards());
        let (storage, opened) = found.map_err(|error| ReloadError::Conflict(error.to_string()))?;
        let (name, network) =
            (shared.settings().info.server_name.clone(), (shared.sublist.clone(), shared.rings.clone()));
        let service = Service::switched_off((settings, config), name, network, storage.capacity, opened);
        Ok((storage, service))
    }

    /// Gives every shard its engine, so that the rest of the reload finds JetStream merely switched off.
    fn adopt_jetstream(&self, storage: Storage, service: Arc<Service>) -> Result<(), ReloadError> {
        let workers = Arc::clone(&storage.workers);
        let watcher = storage.watch(Arc::clone(&service), self.remote.clone());
        _ = self.watcher.set(watcher.map_err(|error| ReloadError::Conflict(error.to_string()))?);
        self.remote.add_jetstream(service, &workers);
        Ok(())
    }

    /// Closes the newest connections.
    fn close_excess(&self, connections_max: usize) {
        let mut clients = self.clients();
        clients.sort_unstable_by_key(|client| Reverse(client.client.0));
        let excess = &clients[..clients.len().saturating_sub(connections_max)];
        if !excess.is_empty() {
            self.disconnect(excess, DisconnectCause::Excess);
            info!("Closed {} connections to fall within max_connections", excess.len());
        }
    }
}

impl Prepared<'_> {
    /// `when_certain` runs once the reload cannot fail, and before it is logged.
    pub fn commit(self, when_certain: impl FnOnce()) -> Result<(), ReloadError> {
        let Self { broker, config, transports, changes, first_jetstream, _alone } = self;
        if let Some(((storage, service), settings)) = first_jetstream.zip(config.jetstream.as_ref()) {
            storage.log(settings);
            broker.adopt_jetstream(storage, service)?;
        }
        let old = broker.remote.shared.settings();
        let info = server_info(config, old.info.server_id.clone(), broker.local_addr().port());
        broker.remote.reload(config, info.clone(), transports).map_err(ReloadError::Conflict)?;
        let endpoints = endpoints(config, &broker.addresses);
        broker
            .remote
            .shared
            .cluster
            .change(|topology| topology.reload(Instant::now(), &config.links, &info, endpoints));
        when_certain();
        if config.limits.max_connections < old.config.limits.max_connections {
            broker.close_excess(config.limits.max_connections);
        }
        changes.iter().for_each(|change| info!("Reloaded: {change}"));
        advice::log(&broker.remote.shared.settings(), &broker.addresses);
        broker.monitor.note_reload();
        match &config.file {
            Some(file) => info!("Reloaded server configuration ({})", file.digest),
            None => info!("Reloaded server configuration"),
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "tools"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::IoMode;
    use crate::tools::client::{Connection, ServerUrl, Tls};

    #[test]
    fn a_broker_inside_a_program_takes_all_of_a_config_or_none() {
        let mut config = Config { host: "127.0.0.1".into(), port: 0, ..Config::default() };
        (config.runtime.shards, config.runtime.io) = (Some(1), IoMode::Epoll);
        let broker = Broker::start(&config).unwrap();
        let max_payload = || {
            let url = ServerUrl::loopback(broker.local_addr().port());
            Connection::open(&url, &Tls::default(), "test", Duration::from_secs(60)).unwrap().info().max_payload
        };
        config.limits.max_payload = 10;
        broker.reload(&config).unwrap();
        assert_eq!(max_payload(), Some(10));
        (config.limits.max_payload, config.server_name) = (20, Some("other".into()));
        assert!(matches!(broker.reload(&config), Err(ReloadError::NeedsRestart(names)) if names == ["server_name"]));
        assert_eq!(max_payload(), Some(10));
    }
}
