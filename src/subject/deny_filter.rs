//! Which of the messages that match a subscription its subscriber may see.

use std::sync::Arc;

use super::filter_matches;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct DenyFilter {
    /// `None` lets through whatever is not denied.
    pub allow: Option<Vec<Box<[u8]>>>,
    pub deny: Vec<Box<[u8]>>,
    /// Denials for the subject that a forwarded message shows, such as the one that a stream stored it under.
    pub deny_stored: Option<Arc<[Box<[u8]>]>>,
}

impl DenyFilter {
    /// Whether the subscriber may see a message that shows `subject`. If the broker has forwarded the message, as a
    /// consumer does, the lists apply to the subject that it was forwarded to.
    pub fn admits(&self, subject: &[u8], forwarded_to: Option<&[u8]>) -> bool {
        let covers = |filters: &[Box<[u8]>], subject| filters.iter().any(|filter| filter_matches(filter, subject));
        let is_open =
            |subject| self.allow.as_deref().is_none_or(|allow| covers(allow, subject)) && !covers(&self.deny, subject);
        match forwarded_to {
            None => is_open(subject),
            Some(destination) => {
                is_open(destination) && self.deny_stored.as_deref().is_none_or(|deny| !covers(deny, subject))
            }
        }
    }
}
