//! Whether every stream is in service, for `/healthz`. It asks no shard anything.

use super::listing::Outage;
use crate::jetstream::Service;

/// Narrows a check to one account, one of its streams, and one of that stream's consumers. An empty name is all.
#[derive(Debug, Clone, Copy, Default)]
pub struct HealthScope<'a> {
    pub account: &'a str,
    pub stream: &'a str,
    pub consumer: &'a str,
}

/// Where nats-server has the same trouble, the text is its own.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum HealthProblem {
    /// It is named by its directory, since its own name may be what cannot be read.
    #[error("JetStream stream in {directory} could not be recovered: {cause}")]
    Unopened { directory: String, cause: String },
    #[error("JetStream stream '{account} > {stream}' could not be recovered: {cause}")]
    Offline { account: String, stream: String, cause: String },
    #[error("JetStream stream '{account} > {stream}' write error: {cause}")]
    Stopped { account: String, stream: String, cause: String },
    #[error("JetStream account {account:?} not found")]
    NoAccount { account: String },
    #[error("JetStream stream {stream:?} not found on account {account:?}")]
    NoStream { account: String, stream: String },
    #[error("JetStream consumer {consumer:?} not found for stream {stream:?} on account {account:?}")]
    NoConsumer { account: String, stream: String, consumer: String },
}

impl Service {
    /// Empty if all is well. Streams of accounts without JetStream are not expected to be in service.
    pub fn health(&self, scope: HealthScope<'_>) -> Vec<HealthProblem> {
        let is_in = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let mut ailments = if scope.account.is_empty() && self.is_on() { self.unopened.ailments() } else { Vec::new() };
        let (mut has_account, mut has_stream, mut has_consumer) = (false, false, false);
        let js_accounts = self.registry.js_accounts().into_iter();
        for (id, js_account) in
            js_accounts.filter(|(_, js_account)| js_account.is_served() && is_in(scope.account, &js_account.name))
        {
            has_account = true;
            for (_, listing) in self.registry.listings(id) {
                let Some(summary) = listing.summary().filter(|summary| is_in(scope.stream, &summary.config.name))
                else {
                    continue;
                };
                has_stream = true;
                has_consumer |= listing.consumers().contains(scope.consumer);
                ailments.extend(listing.outage().map(|outage| {
                    let (account, stream) = (js_account.name.to_string(), summary.config.name.clone());
                    match outage {
                        Outage::Offline(cause) => HealthProblem::Offline { account, stream, cause },
                        Outage::Stopped(cause) => HealthProblem::Stopped { account, stream, cause },
                    }
                }));
            }
        }
        let [account, stream, consumer] = [scope.account, scope.stream, scope.consumer].map(String::from);
        if !account.is_empty() && !has_account {
            ailments.push(HealthProblem::NoAccount { account });
        } else if !stream.is_empty() && !has_stream {
            ailments.push(HealthProblem::NoStream { account, stream });
        } else if !consumer.is_empty() && !has_consumer {
            ailments.push(HealthProblem::NoConsumer { account, stream, consumer });
        }
        ailments
    }
}
