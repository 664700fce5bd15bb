//! Puts a running broker under another config, wholly or not at all.

use std::cmp::Reverse;
use std::sync::MutexGuard;

use tracing::info;

use super::advice;
use super::broker::{Broker, server_info};
use super::changes::Changes;
use crate::config::{Config, ConfigError};
use crate::shard::Dismissal;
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
        let changes = Changes::between(&self.remote.shared.live().config, config, self.local_addr().port());
        if !changes.refused.is_empty() {
            return Err(ReloadError::NeedsRestart(changes.refused));
        }
        // `commit` checks this too, but by then the process has opened its files.
        match &self.remote.shared.jetstream {
            Some(service) => drop(service.prepare(config).map_err(ReloadError::Conflict)?),
            None if config.jetstream.is_some() => return Err(ReloadError::NeedsRestart(vec!["turning jetstream on"])),
            None => {}
        }
        let transports = Transports::load(config).map_err(ReloadError::Tls)?;
        Ok(Prepared { broker: self, config, transports, changes: changes.accepted, _alone: alone })
    }

    /// Closes the newest connections.
    fn close_excess(&self, connections_max: usize) {
        let mut attendees = self.attendees();
        attendees.sort_unstable_by_key(|attendee| Reverse(attendee.client.0));
        let excess = &attendees[..attendees.len().saturating_sub(connections_max)];
        if !excess.is_empty() {
            self.dismiss(excess, Dismissal::Excess);
            info!("Closed {} connections to fall within max_connections", excess.len());
        }
    }
}

impl Prepared<'_> {
    /// `when_certain` runs once the reload cannot fail, and before it is logged.
    pub fn commit(self, when_certain: impl FnOnce()) -> Result<(), ReloadError> {
        let Self { broker, config, transports, changes, _alone } = self;
        let old = broker.remote.shared.live();
        let info = server_info(config, old.info.server_id.clone(), broker.local_addr().port());
        broker.remote.reload(config, info, transports).map_err(ReloadError::Conflict)?;
        when_certain();
        if config.limits.max_connections < old.config.limits.max_connections {
            broker.close_excess(config.limits.max_connections);
        }
        changes.iter().for_each(|change| info!("Reloaded: {change}"));
        advice::log(&broker.remote.shared.live(), &broker.addresses);
        broker.monitor.note_reload();
        match &config.file {
            Some(file) => info!("Reloaded server configuration ({})", file.digest),
            None => info!("Reloaded server configuration"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::client::{Connection, ServerUrl, Tls};
    use crate::config::IoMode;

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
