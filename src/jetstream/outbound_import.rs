//! The imports that take messages out of an account, as far as a push consumer needs them to find its subscriber.

use crate::base::ids::AccountId;
use crate::config::{ExportKind, Import};
use crate::subject::{Transform, filter_matches};

/// An import, seen from the account that messages leave.
#[derive(Debug, Clone, PartialEq)]
pub enum OutboundImport {
    Stream {
        filter: String,
        importer: String,
        rename: Option<Transform>,
    },
    /// As in nats-server, a service import counts as a subscriber to its filter.
    Service {
        filter: String,
    },
}

impl OutboundImport {
    pub fn new(importer: &str, import: &Import) -> Self {
        match import.kind {
            ExportKind::Service => Self::Service { filter: import.local_subject.clone() },
            ExportKind::Stream => Self::Stream {
                filter: import.subject.clone(),
                importer: importer.into(),
                rename: import.rename.clone(),
            },
        }
    }

    pub fn is_service_on(&self, subject: &str) -> bool {
        matches!(self, Self::Service { filter } if filter == subject)
    }

    /// The account that a message to `subject` is streamed to, and its subject there.
    pub fn alias(&self, subject: &[u8], id_of: impl FnOnce(&str) -> Option<AccountId>) -> Option<(AccountId, Vec<u8>)> {
        let Self::Stream { filter, importer, rename } = self else { return None };
        if !filter_matches(filter.as_bytes(), subject) {
            return None;
        }
        let mut alias = Vec::new();
        match rename {
            // An import's renaming can be reversed, so it draws no random number.
            Some(rename) => rename.apply(subject, &mut fastrand::Rng::with_seed(0), &mut alias),
            None => alias.extend_from_slice(subject),
        }
        Some((id_of(importer)?, alias))
    }
}
