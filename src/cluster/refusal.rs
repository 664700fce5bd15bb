//! Why a link is turned away or ended. The texts are nats-server's, since servers act on some of them.

use std::time::Duration;

use crate::protocol::CloseReason;

/// How long a leaf node waits after an error that only a change of config can mend.
const MISCONFIGURED_WAIT: Duration = Duration::from_secs(30);
const OLD_VERSION_WAIT: Duration = Duration::from_secs(5);
const LOOP: &str = "Loop detected";
const SAME_CLUSTER: &str = "remote leafnode has same cluster name";
const OLD_VERSION: &str = "connection rejected since minimum version required is";

#[derive(Debug, Clone, PartialEq)]
pub struct LinkRefusal {
    pub reason: CloseReason,
    /// For the log and the other server. It is empty where nothing is wrong, as with a route too many.
    pub text: String,
}

impl LinkRefusal {
    pub fn new(reason: CloseReason, text: impl Into<String>) -> Self {
        Self { reason, text: text.into() }
    }

    pub fn quiet(reason: CloseReason) -> Self {
        Self::new(reason, "")
    }

    pub fn violation(text: impl Into<String>) -> Self {
        Self::new(CloseReason::ProtocolViolation, text)
    }

    pub fn unknown_account(name: &str) -> Self {
        Self::new(CloseReason::MissingAccount, format!("Unable to lookup account {name:?}: account missing"))
    }

    pub fn of_loop(account: &str) -> Self {
        let wait = MISCONFIGURED_WAIT;
        Self::violation(format!("{LOOP} for leafnode account={account:?}. Delaying attempt to reconnect for {wait:?}"))
    }

    pub fn same_cluster() -> Self {
        Self::new(CloseReason::ClusterNamesIdentical, SAME_CLUSTER)
    }

    pub fn old_version([major, minor, patch]: [u32; 3]) -> Self {
        Self::new(CloseReason::MinimumVersionRequired, format!("{OLD_VERSION} \"{major}.{minor}.{patch}\""))
    }

    /// How long a leaf node should wait before it dials again, after either side has given this text.
    pub fn wait_after(text: &str) -> Duration {
        let waits = [(LOOP, MISCONFIGURED_WAIT), (SAME_CLUSTER, MISCONFIGURED_WAIT), (OLD_VERSION, OLD_VERSION_WAIT)];
        waits.into_iter().find(|(words, _)| text.contains(words)).map_or(Duration::ZERO, |(_, wait)| wait)
    }
}
