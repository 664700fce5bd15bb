//! What all the shards of one broker have in common, and the part of it that a reload replaces.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use jiff::Timestamp;

use super::observe::events::EventSink;
use crate::auth::Policy;
use crate::config::Config;
use crate::jetstream::{Capacity, Opened, Service};
use crate::protocol::ServerInfo;
use crate::rings::{RingLimits, Rings};
use crate::sublist::Sublist;
use crate::transport::Transports;

pub struct Shared {
    settings: Mutex<Arc<Settings>>,
    /// One moment, by both clocks.
    started: (Instant, Timestamp),
    /// Set before the first connection arrives.
    pub(crate) websocket_port: OnceLock<u16>,
    pub(crate) sublist: Arc<Sublist>,
    pub(crate) rings: Arc<Rings>,
    pub(crate) event_sink: EventSink,
    /// Set once every shard has an engine for it. It stays when a reload switches JetStream off.
    pub(crate) jetstream: OnceLock<Arc<Service>>,
}

/// The settings in force. Each shard has its own reference, and reads them without a lock.
pub(crate) struct Settings {
    pub config: Config,
    pub info: ServerInfo,
    pub policy: Policy,
    pub transports: Transports,
}

impl Shared {
    pub fn new(config: &Config, info: ServerInfo, shards: usize, rings: RingLimits) -> Arc<Self> {
        Self::with_streams((config, info, Transports::default()), shards, rings, None)
    }

    /// JetStream is on if the config says so and there is a `store`.
    pub(crate) fn with_streams(
        (config, info, transports): (&Config, ServerInfo, Transports),
        shards: usize,
        rings: RingLimits,
        store: Option<(Opened, Capacity)>,
    ) -> Arc<Self> {
        let sublist = Arc::new(Sublist::with_caches(shards, config.runtime.tuning.caches()));
        let rings = Arc::new(Rings::new(shards, rings));
        let policy = Policy::new(config, &sublist, None);
        policy.subscribe(&sublist, None);
        let jetstream = config.jetstream.as_ref().zip(store).map(|(settings, (opened, capacity))| {
            let network = (Arc::clone(&sublist), Arc::clone(&rings));
            Service::new((settings, config), info.server_name.clone(), network, capacity, opened)
        });
        let settings = Mutex::new(Arc::new(Settings { config: config.clone(), info, policy, transports }));
        Arc::new(Self {
            settings,
            started: (Instant::now(), Timestamp::now()),
            websocket_port: OnceLock::new(),
            sublist,
            rings,
            event_sink: EventSink::default(),
            jetstream: jetstream.map(OnceLock::from).unwrap_or_default(),
        })
    }

    /// The time of day, for reports.
    pub(crate) fn time_of(&self, at: Instant) -> Timestamp {
        let (instant, time) = self.started;
        time.saturating_add(at.saturating_duration_since(instant)).unwrap_or(time)
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.lock().expect("a panic aborts"))
    }

    /// Replaces the settings, or changes nothing and says why. Each shard must then run the returned settings'
    /// [`Reload`](super::Reload), before this is called again.
    pub(crate) fn install(
        &self,
        config: &Config,
        info: ServerInfo,
        transports: Transports,
    ) -> Result<Arc<Settings>, String> {
        let account_config = self.jetstream.get().map(|service| service.prepare(config)).transpose()?;
        let before = self.settings();
        let policy = Policy::new(config, &self.sublist, Some(&before.policy));
        policy.subscribe(&self.sublist, Some(&before.policy));
        let settings = Arc::new(Settings { config: config.clone(), info, policy, transports });
        self.jetstream
            .get()
            .into_iter()
            .zip(account_config)
            .for_each(|(service, account_config)| service.apply(account_config));
        *self.settings.lock().expect("a panic aborts") = Arc::clone(&settings);
        Ok(settings)
    }
}
