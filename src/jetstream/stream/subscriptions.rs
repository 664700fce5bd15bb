//! What a stream subscribes to: its subjects, its consumers' subjects, and private inboxes.
//!
//! While its account has no JetStream, or it is being restored, a stream has none of them in the trie.

use std::sync::Arc;

use hashbrown::HashSet;

use super::state::StreamState;
use crate::jetstream::address::{Address, CommandKind};
use crate::jetstream::api::message::direct;
use crate::jetstream::api::{ConsumerConfig, StreamConfig};
use crate::jetstream::consumer::{Consumer, ConsumerTable, DeliverSubjects};
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::outbound_import::OutboundImport;

pub struct Subscriptions {
    address: Address,
    is_suspended: bool,
    deliver_subjects: DeliverSubjects,
    /// The filters that follow from no config: inboxes, and the subjects of transfers and of origins.
    private: Vec<(String, CommandKind)>,
    /// Where receipts for dead letters come, once a consumer has asked for one.
    dead_letter_inbox: Option<Arc<str>>,
}

impl Subscriptions {
    /// The stream is suspended until it has followed its account.
    pub fn new(address: Address) -> Self {
        let deliver_subjects = DeliverSubjects::new(address);
        Self { address, is_suspended: true, deliver_subjects, private: Vec::new(), dead_letter_inbox: None }
    }

    #[inline]
    pub fn deliver_subjects(&self) -> &DeliverSubjects {
        &self.deliver_subjects
    }

    /// Goes from one config's subscriptions to another's. A subject that both capture is never missed or taken twice,
    /// unless it moves from one filter to another.
    pub fn listen(&self, host: &dyn Host, old: Option<&StreamConfig>, new: Option<&StreamConfig>) {
        let filters = |config: Option<&StreamConfig>| -> Vec<(String, CommandKind)> {
            let config = config.filter(|_| !self.is_suspended);
            let subjects =
                config.iter().flat_map(|it| it.subjects.clone()).map(|subject| (subject, CommandKind::Publish));
            let gets = config.iter().filter(|it| it.allow_direct).flat_map(|it| direct::filters(&it.name));
            subjects.chain(gets.map(|filter| (filter, CommandKind::DirectGet))).collect()
        };
        let (old, new) = (filters(old), filters(new));
        for (these, others, is_on) in [(&old, &new, false), (&new, &old, true)] {
            let others: HashSet<_> = others.iter().map(|(filter, kind)| (filter, *kind as u8)).collect();
            for (filter, kind) in these.iter().filter(|(filter, kind)| !others.contains(&(filter, *kind as u8))) {
                host.set_subscription(filter, self.address, *kind, is_on);
            }
        }
    }

    /// Opens a private subscription: what matches `filter` in the stream's account comes as a command of this kind, until
    /// that is closed or the stream goes. Anybody who may publish there can send such a command.
    pub fn open(&mut self, host: &dyn Host, filter: String, kind: CommandKind) {
        if !self.is_suspended {
            host.set_subscription(&filter, self.address, kind, true);
        }
        self.private.push((filter, kind));
    }

    /// Opens a private subscription under a prefix that nobody can guess, and returns the prefix. It ends in a dot, and a
    /// reply subject adds one token or more.
    pub fn open_inbox(&mut self, cx: &mut Context, kind: CommandKind) -> String {
        let prefix = format!("$JSC.R.{}.", cx.random_name(16));
        self.open(&*cx.host, format!("{prefix}>"), kind);
        prefix
    }

    /// The prefix of the inbox for receipts of dead letters. The first call opens it.
    pub fn dead_letter_inbox(&mut self, cx: &mut Context) -> Arc<str> {
        let prefix =
            self.dead_letter_inbox.take().unwrap_or_else(|| self.open_inbox(cx, CommandKind::DeadLetter).into());
        Arc::clone(self.dead_letter_inbox.insert(prefix))
    }

    /// Closes the private subscriptions whose filters start with `prefix`. Commands that are on their way still come.
    pub fn close(&mut self, host: &dyn Host, prefix: &str) {
        for (filter, kind) in self.private.extract_if(.., |(filter, _)| filter.starts_with(prefix)) {
            if !self.is_suspended {
                host.set_subscription(&filter, self.address, kind, false);
            }
        }
    }

    /// Closes the private subscription with exactly this filter.
    pub fn close_one(&mut self, host: &dyn Host, filter: &str, kind: CommandKind) {
        let position = self.private.iter().position(|it| it.0 == filter && it.1 == kind);
        if position.map(|position| self.private.swap_remove(position)).is_some() && !self.is_suspended {
            host.set_subscription(filter, self.address, kind, false);
        }
    }

    /// Starts or stops a consumer's subscriptions, and the watch on its deliver subject.
    pub fn set_for_consumer(&mut self, host: &dyn Host, stream: &str, consumer: &Consumer, is_on: bool) {
        if !self.is_suspended {
            for (filter, kind) in consumer.subscriptions(stream) {
                host.set_subscription(&filter, self.address, kind, is_on);
            }
            self.set_watch(host, consumer.config(), is_on);
        }
    }

    /// Starts or stops the notices of subscriptions to a push consumer's deliver subject.
    pub fn set_watch(&mut self, host: &dyn Host, config: &ConsumerConfig, is_on: bool) {
        if !self.is_suspended && config.is_push() {
            self.deliver_subjects.set_watch(host, &config.deliver_subject, is_on);
        }
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Takes all subscriptions out of the trie, or puts them back. Those of the config count if `captures_subjects`.
    pub fn set_suspended(&mut self, host: &dyn Host, state: &StreamState, captures_subjects: bool, is_suspended: bool) {
        // The calls below change nothing while the stream is suspended, so it is awake for them either way.
        self.is_suspended = false;
        let config = Some(&**state.config()).filter(|_| captures_subjects);
        self.listen(host, config.filter(|_| is_suspended), config.filter(|_| !is_suspended));
        for consumer in state.consumers().iter() {
            self.set_for_consumer(host, &state.config().name, consumer, !is_suspended);
        }
        for (filter, kind) in &self.private {
            host.set_subscription(filter, self.address, *kind, !is_suspended);
        }
        self.is_suspended = is_suspended;
    }

    /// Moves the watches on deliver subjects to the accounts that import them now. Returns whether those have changed.
    pub fn follow_imports(
        &mut self,
        host: &dyn Host,
        consumers: &ConsumerTable,
        imports: Arc<[OutboundImport]>,
    ) -> bool {
        if *imports == *self.deliver_subjects.imports() {
            return false;
        }
        consumers.iter().for_each(|consumer| self.set_watch(host, consumer.config(), false));
        self.deliver_subjects.set_imports(imports);
        consumers.iter().for_each(|consumer| self.set_watch(host, consumer.config(), true));
        true
    }
}
