//! Where reports get their facts: the shards, the settings in force and the process.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::clock::{Clock, Moment, Time};
use super::latency::LatencyHistory;
use super::process::{self, CpuMeter};
use crate::base::ids::AccountId;
use crate::cluster::{Directory, LinkKind};
use crate::config;
use crate::driver::{Remote, stopwatch};
use crate::metrics::{LinkTotals, ShardTotals, Usage};
use crate::shard::observe::links::{self, LinkFacts};
use crate::shard::observe::survey::Findings;
use crate::shard::{Settings, Shard};

pub struct Observer {
    pub remote: Remote,
    pub http_address: Option<SocketAddr>,
    pub websocket_port: Option<u16>,
    pub clock: Clock,
    pub started: Moment,
    pub cpu: CpuMeter,
    pub cores: usize,
    pub latency: LatencyHistory,
    loaded_at: Mutex<Time>,
    is_lame_duck: AtomicBool,
    /// By path.
    http_requests: Mutex<BTreeMap<&'static str, u64>>,
}

/// Every shard's counters, in the shards' order.
pub struct Totals(pub Vec<ShardTotals>);

impl Totals {
    pub fn usage(&self) -> Usage {
        self.0.iter().map(ShardTotals::usage).sum()
    }

    pub fn of(&self, account: AccountId) -> Usage {
        self.0.iter().filter_map(|shard| shard.accounts.get(account.index()).copied()).sum()
    }

    pub fn links(&self, kind: LinkKind) -> LinkTotals {
        let sum = |read: fn(&LinkTotals) -> u64| self.0.iter().map(|shard| read(&shard.links[kind as usize])).sum();
        LinkTotals {
            open: sum(|it| it.open),
            slow_consumers: sum(|it| it.slow_consumers),
            stale_connections: sum(|it| it.stale_connections),
        }
    }

    pub fn accepted(&self) -> u64 {
        self.0.iter().map(|shard| shard.accepted).sum()
    }
}

impl Observer {
    pub fn new(remote: Remote, http_address: Option<SocketAddr>, websocket_port: Option<u16>) -> Self {
        let clock = Clock::new();
        let started = clock.now();
        Self {
            latency: LatencyHistory::new(remote.shared.rings.shards(), stopwatch().ns_of(started.instant)),
            remote,
            http_address,
            websocket_port,
            clock,
            started,
            cpu: CpuMeter::new(),
            cores: process::cores(),
            loaded_at: Mutex::new(started.time),
            is_lame_duck: AtomicBool::new(false),
            http_requests: Mutex::default(),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.remote.shared.settings()
    }

    pub fn totals(&self) -> Totals {
        Totals(self.survey(|| |shard: &Shard| Some(shard.totals())))
    }

    /// Runs a survey on every shard, and waits for them all.
    pub fn survey<T, Step>(&self, begin: impl Fn() -> Step) -> Vec<T>
    where
        T: Send + 'static,
        Step: FnMut(&Shard) -> Option<T> + Send + 'static,
    {
        self.remote.ask(|_| {
            let mut step = begin();
            move |shard: &mut Shard, _| step(shard)
        })
    }

    /// The open links of one kind or of all, oldest first.
    pub fn links(&self, kind: Option<LinkKind>, with_interest: bool) -> Vec<LinkFacts> {
        if !self.settings().config.links.has_any() {
            return Vec::new();
        }
        let found = self.survey(|| links::links(kind, with_interest));
        let mut all: Vec<_> = found.into_iter().flat_map(Findings::into_kept).collect();
        all.sort_unstable_by_key(|link| link.conn.client.0);
        all
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.remote.shared.cluster.directory()
    }

    pub fn system_account(&self) -> Option<AccountId> {
        self.remote.shared.system_account
    }

    /// The ids and names of the accounts that exist, in the order in which reports list them.
    pub fn accounts(&self) -> Vec<(AccountId, String)> {
        self.remote.shared.read_accounts(|accounts| {
            accounts.list().into_iter().map(|(id, account)| (id, account.name.clone())).collect()
        })
    }

    /// Returns `None` unless the account exists.
    pub fn account_config(&self, name: &str) -> Option<(AccountId, config::Account)> {
        let id = self.find_account(name)?;
        self.remote.shared.read_accounts(|accounts| Some((id, accounts.config_of(id)?.clone())))
    }

    /// This also finds an account that has been removed since the broker started.
    pub fn find_account(&self, name: &str) -> Option<AccountId> {
        self.remote.shared.sublist.find_account(name)
    }

    pub fn account_name(&self, id: AccountId) -> Arc<str> {
        self.remote.shared.sublist.account_name(id)
    }

    /// What the next connection to the monitoring port uses, if that speaks HTTPS.
    pub fn https(&self) -> io::Result<Option<Arc<rustls::ServerConfig>>> {
        let settings = self.settings();
        let config = || settings.transports.https().ok_or_else(|| io::Error::other("there is no certificate"));
        settings.config.listeners.monitoring.is_secure.then(config).transpose()
    }

    pub fn note_reload(&self) {
        *self.loaded_at.lock().expect("a panic aborts") = self.clock.now().time;
    }

    pub fn loaded_at(&self) -> Time {
        *self.loaded_at.lock().expect("a panic aborts")
    }

    pub fn note_lame_duck(&self) {
        self.is_lame_duck.store(true, Ordering::SeqCst);
    }

    pub fn is_lame_duck(&self) -> bool {
        self.is_lame_duck.load(Ordering::SeqCst)
    }

    pub fn count_http_request(&self, path: &'static str) {
        *self.http_requests.lock().expect("a panic aborts").entry(path).or_default() += 1;
    }

    pub fn http_requests(&self) -> BTreeMap<&'static str, u64> {
        self.http_requests.lock().expect("a panic aborts").clone()
    }
}
