//! What a stream listens to, and where it watches for its push consumers' readers: in its account, and in those that
//! import their subjects.
//!
//! A stream whose account has no JetStream is dormant: nothing reaches it, and nothing in it expires or is delivered.
//! Commands that were already on their way are still carried out, and what it owes the disk is still written.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::Stream;
use crate::base::ids::{AccountId, ConnAddr};
use crate::base::time::SteadyTime;
use crate::jetstream::address::{Address, CommandKind};
use crate::jetstream::api::message::direct;
use crate::jetstream::api::{ConsumerConfig, StreamConfig};
use crate::jetstream::consumer::Consumer;
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::outlet::Outlet;

pub struct Subscriptions {
    address: Address,
    is_dormant: bool,
    /// Those that its watches were set up for.
    outlets: Arc<[Outlet]>,
    /// The deliver subjects behind each subject that it watches in another account.
    by_alias: HashMap<Vec<u8>, Vec<String>>,
    /// The filters behind its private doors.
    private: Vec<(String, CommandKind)>,
}

impl Subscriptions {
    /// It is dormant until its stream has followed its account.
    pub fn new(address: Address) -> Self {
        Self { address, is_dormant: true, outlets: Arc::default(), by_alias: HashMap::new(), private: Vec::new() }
    }

    #[inline]
    pub fn is_dormant(&self) -> bool {
        self.is_dormant
    }

    /// Goes from one config's subscriptions to another's. A subject that both capture is never missed or taken twice,
    /// unless it moves from one filter to another.
    pub fn listen(&self, host: &dyn Host, old: Option<&StreamConfig>, new: Option<&StreamConfig>) {
        let kinds = |config: Option<&StreamConfig>| -> Vec<(String, CommandKind)> {
            let config = config.filter(|_| !self.is_dormant);
            let subjects =
                config.iter().flat_map(|it| it.subjects.clone()).map(|subject| (subject, CommandKind::Publish));
            let gets = config.iter().filter(|it| it.allow_direct).flat_map(|it| direct::filters(&it.name));
            subjects.chain(gets.map(|filter| (filter, CommandKind::DirectGet))).collect()
        };
        let (old, new) = (kinds(old), kinds(new));
        for (these, others, is_on) in [(&old, &new, false), (&new, &old, true)] {
            let others: HashSet<_> = others.iter().map(|(filter, kind)| (filter, *kind as u8)).collect();
            for (filter, kind) in these.iter().filter(|(filter, kind)| !others.contains(&(filter, *kind as u8))) {
                host.set_subscription(filter, self.address, *kind, is_on);
            }
        }
    }

    /// What matches `filter` in the stream's account comes as a command at `kind`, until that is closed or the stream
    /// goes. Anybody who may publish there can send it.
    pub fn open(&mut self, host: &dyn Host, filter: String, kind: CommandKind) {
        if !self.is_dormant {
            host.set_subscription(&filter, self.address, kind, true);
        }
        self.private.push((filter, kind));
    }

    /// Opens a door under a prefix that nobody can guess, and returns that. It ends in a dot, and a reply subject adds
    /// one token or more.
    pub fn open_inbox(&mut self, cx: &mut Context, kind: CommandKind) -> String {
        let prefix = format!("$JSC.R.{}.", cx.random_name(16));
        self.open(&*cx.host, format!("{prefix}>"), kind);
        prefix
    }

    /// Closes the private doors whose filters start with `prefix`. Commands that are on their way still come.
    pub fn close(&mut self, host: &dyn Host, prefix: &str) {
        for (filter, kind) in self.private.extract_if(.., |(filter, _)| filter.starts_with(prefix)) {
            if !self.is_dormant {
                host.set_subscription(&filter, self.address, kind, false);
            }
        }
    }

    /// The same for the door with just this filter.
    pub fn close_one(&mut self, host: &dyn Host, filter: &str, kind: CommandKind) {
        let position = self.private.iter().position(|it| it.0 == filter && it.1 == kind);
        if position.map(|position| self.private.swap_remove(position)).is_some() && !self.is_dormant {
            host.set_subscription(filter, self.address, kind, false);
        }
    }

    pub fn listen_for(&mut self, host: &dyn Host, stream: &str, consumer: &Consumer, is_on: bool) {
        if !self.is_dormant {
            consumer.listen(host, stream, self.address, is_on);
            self.watch(host, &consumer.config, is_on);
        }
    }

    /// Asks to hear of subscriptions to a push consumer's subject.
    pub fn watch(&mut self, host: &dyn Host, config: &ConsumerConfig, is_on: bool) {
        if self.is_dormant || !config.is_push() {
            return;
        }
        let (subject, watcher) = (&config.deliver_subject, self.address);
        host.set_watch(self.address.account, subject.as_bytes(), watcher, is_on);
        for (account, alias) in self.aliases(host, subject).collect::<Vec<_>>() {
            host.set_watch(account, &alias, watcher, is_on);
            let subjects = self.by_alias.entry(alias.clone()).or_default();
            if is_on {
                subjects.push(subject.clone());
            } else if let Some(position) = subjects.iter().position(|other| other == subject) {
                subjects.swap_remove(position);
            }
            if subjects.is_empty() {
                self.by_alias.remove(&alias);
            }
        }
    }

    fn aliases(&self, host: &dyn Host, subject: &str) -> impl Iterator<Item = (AccountId, Vec<u8>)> {
        self.outlets.iter().filter_map(|it| it.alias(subject.as_bytes(), |name| host.find_account(name)))
    }

    /// The deliver subjects that a subscription to this one, in some account, may be for.
    pub fn subjects_behind<'a>(&'a self, subject: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.by_alias.get(subject).into_iter().flatten().map(String::as_bytes).chain([subject])
    }

    /// Somebody who subscribes to exactly a push consumer's subject, or to what an import makes of it.
    pub fn reader(&self, cx: &Context, config: &ConsumerConfig) -> Option<ConnAddr> {
        let (subject, group) = (&config.deliver_subject, config.deliver_group.as_bytes());
        let find = |account, subject: &[u8]| cx.host.find_subscriber(cx.shard(), account, subject, group);
        let own = find(self.address.account, subject.as_bytes());
        let any = own.or_else(|| self.aliases(&*cx.host, subject).find_map(|(account, alias)| find(account, &alias)));
        let is_served = || group.is_empty() && self.outlets.iter().any(|outlet| outlet.is_service_on(subject));
        any.or_else(|| is_served().then(|| self.address.conn()))
    }
}

impl Stream {
    /// Enters or leaves the trie, and moves its watches, as its account now requires.
    pub fn follow_account(&mut self, host: &dyn Host) {
        let (is_served, outlets) =
            (self.js_account.is_served() && !self.transfers.is_restoring(), self.js_account.outlets());
        if is_served == self.subscriptions.is_dormant {
            self.set_dormant(host, !is_served);
        }
        if outlets != self.subscriptions.outlets {
            self.consumers.iter().for_each(|consumer| self.subscriptions.watch(host, &consumer.config, false));
            self.subscriptions.outlets = outlets;
            self.consumers.iter().for_each(|consumer| self.subscriptions.watch(host, &consumer.config, true));
            self.restart_consumers();
        }
    }

    fn set_dormant(&mut self, host: &dyn Host, is_dormant: bool) {
        self.subscriptions.is_dormant = false;
        let config = Some(&*self.config).filter(|_| !self.is_unsubscribed);
        self.subscriptions.listen(host, config.filter(|_| is_dormant), config.filter(|_| !is_dormant));
        self.consumers.iter().for_each(|it| self.subscriptions.listen_for(host, &self.config.name, it, !is_dormant));
        self.subscriptions
            .private
            .iter()
            .for_each(|(filter, kind)| host.set_subscription(filter, self.address, *kind, !is_dormant));
        self.subscriptions.is_dormant = is_dormant;
        if !is_dormant {
            self.reconnect_origins(host);
        }
        self.restart_consumers();
    }

    /// Each looks for its reader again, and gives one the usual time to come.
    fn restart_consumers(&mut self) {
        for id in self.consumers.ids().collect::<Vec<_>>() {
            self.consumers[id].active_at = SteadyTime::ZERO;
            self.consumers.wake_by(id, SteadyTime::ZERO);
        }
    }
}
