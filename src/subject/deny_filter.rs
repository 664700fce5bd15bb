//! Which of the messages that match a subscription its subscriber may see.

use std::sync::Arc;

use super::filter_matches;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct DenyFilter {
    /// `None` lets through whatever is not denied.
    pub allow: Option<Vec<Box<[u8]>>>,
    pub deny: Vec<Box<[u8]>>,
    /// For the subjects under which a stream's messages were stored.
    pub deny_stored: Option<Arc<[Box<[u8]>]>>,
}

impl DenyFilter {
    /// A stream's message keeps its subject and is `destination` another. For any other
    /// message `destination` is empty.
    pub fn admits(&self, subject: &[u8], destination: &[u8]) -> bool {
        let covers = |filters: &[Box<[u8]>], subject| filters.iter().any(|filter| filter_matches(filter, subject));
        let route = if destination.is_empty() { subject } else { destination };
        self.allow.as_deref().is_none_or(|allow| covers(allow, route))
            && !covers(&self.deny, route)
            && (destination.is_empty() || self.deny_stored.as_deref().is_none_or(|deny| !covers(deny, subject)))
    }
}
