//! Which of the messages that match a subscription its subscriber may see.

use std::sync::Arc;

use super::filter_matches;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Sieve {
    /// `None` lets through whatever is not denied.
    pub allow: Option<Vec<Box<[u8]>>>,
    pub deny: Vec<Box<[u8]>>,
    /// For the subjects under which a stream's messages were stored.
    pub deny_stored: Option<Arc<[Box<[u8]>]>>,
}

impl Sieve {
    /// A stream's message keeps its subject and is `routed_by` another. For any other
    /// message `routed_by` is empty.
    pub fn admits(&self, subject: &[u8], routed_by: &[u8]) -> bool {
        let covers = |filters: &[Box<[u8]>], subject| filters.iter().any(|filter| filter_matches(filter, subject));
        let route = if routed_by.is_empty() { subject } else { routed_by };
        self.allow.as_deref().is_none_or(|allow| covers(allow, route))
            && !covers(&self.deny, route)
            && (routed_by.is_empty() || self.deny_stored.as_deref().is_none_or(|deny| !covers(deny, subject)))
    }
}
