//! Finds and watches for the subscribers of a stream's push consumers: in the stream's account, and in the accounts that
//! import their deliver subjects.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::base::ids::{AccountId, ConnAddr};
use crate::jetstream::address::Address;
use crate::jetstream::context::Context;
use crate::jetstream::host::Host;
use crate::jetstream::outbound_import::OutboundImport;

pub struct DeliverSubjects {
    /// The stream's.
    address: Address,
    /// The imports that the watches were set up for.
    imports: Arc<[OutboundImport]>,
    /// The deliver subjects behind each subject that is watched in another account.
    by_alias: HashMap<Vec<u8>, Vec<String>>,
}

impl DeliverSubjects {
    pub fn new(address: Address) -> Self {
        Self { address, imports: Arc::default(), by_alias: HashMap::new() }
    }

    pub fn imports(&self) -> &[OutboundImport] {
        &self.imports
    }

    /// Every watch must be stopped before this, and started again after it.
    pub fn set_imports(&mut self, imports: Arc<[OutboundImport]>) {
        self.imports = imports;
    }

    /// Starts or stops the notices of subscriptions to a deliver subject.
    pub fn set_watch(&mut self, host: &dyn Host, subject: &str, is_on: bool) {
        host.set_watch(self.address.account, subject.as_bytes(), self.address, is_on);
        for (account, alias) in self.aliases(host, subject).collect::<Vec<_>>() {
            host.set_watch(account, &alias, self.address, is_on);
            let subjects = self.by_alias.entry(alias.clone()).or_default();
            if is_on {
                subjects.push(subject.into());
            } else if let Some(position) = subjects.iter().position(|other| other == subject) {
                subjects.swap_remove(position);
            }
            if subjects.is_empty() {
                self.by_alias.remove(&alias);
            }
        }
    }

    /// The accounts that import `subject`, each with the name that the subject has there.
    fn aliases(&self, host: &dyn Host, subject: &str) -> impl Iterator<Item = (AccountId, Vec<u8>)> {
        self.imports.iter().filter_map(|import| import.alias(subject.as_bytes(), |name| host.find_account(name)))
    }

    /// The deliver subjects that a subscription to `subject`, in some account, may be for.
    pub fn affected_by<'a>(&'a self, subject: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.by_alias.get(subject).into_iter().flatten().map(String::as_bytes).chain([subject])
    }

    /// A connection that subscribes to exactly `subject`, or to what an import makes of it: in the queue `group`, or in no
    /// group if that is empty.
    pub fn find_subscriber(&self, cx: &Context, subject: &str, group: &str) -> Option<ConnAddr> {
        let find = |account, subject: &[u8]| cx.host.find_subscriber(cx.shard(), account, subject, group.as_bytes());
        let is_service = || group.is_empty() && self.imports.iter().any(|import| import.is_service_on(subject));
        find(self.address.account, subject.as_bytes())
            .or_else(|| self.aliases(&*cx.host, subject).find_map(|(account, alias)| find(account, &alias)))
            .or_else(|| is_service().then(|| self.address.conn()))
    }
}
