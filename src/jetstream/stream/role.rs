//! What a stream is doing with its state. Whether its store can be used is a separate matter: see `store::Condition`.
//!
//! ```text
//! created, or read at start-up ─┐
//!            Restoring ─────────┼─> Dormant <─> Leader ─> Deleting ─> Leaving ─> Gone
//!              Offline ─────────┘
//! ```
//!
//! A dormant or an offline stream can be deleted too, and a restore that fails goes straight to `Leaving`.

use super::backup::Restore;
use crate::jetstream::catalog::Proposal;

pub enum Role {
    /// The stream takes commands, delivers, expires messages and fires schedules. Its changes are its own decisions.
    Leader {
        /// The advisory of its creation has gone out, or none is due.
        is_announced: bool,
    },
    /// The account has no JetStream, so nothing reaches the stream, and nothing in it expires or is delivered. Commands
    /// that were on their way are still carried out, and what it owes the disk is still written.
    Dormant { is_announced: bool },
    /// An archive is filling the stream, which is in no list and answers as if it were not there.
    Restoring(Box<Restore>),
    /// The files could not be opened. The stream keeps its name and subjects, and refuses all but its deletion.
    Offline,
    /// The stream has given up its subjects, and its files are being removed. A removal that fails leaves it so.
    Deleting,
    /// The stream has no files, and waits for the catalog to free its name before it answers anybody.
    Leaving {
        removal: Proposal,
        /// The restore that has failed, if that is why the stream leaves.
        restore: Option<Box<Restore>>,
    },
    /// The stream has left the catalog, and has no request under way.
    Gone,
}

impl Role {
    /// The role of a stream that exists already, until it has followed its account.
    pub const OPENED: Self = Self::Dormant { is_announced: true };
    /// The same for a stream that a client has just asked for.
    pub const CREATED: Self = Self::Dormant { is_announced: false };

    #[inline]
    pub fn is_dormant(&self) -> bool {
        matches!(self, Self::Dormant { .. })
    }

    #[inline]
    pub fn is_leader(&self) -> bool {
        matches!(self, Self::Leader { .. })
    }

    #[inline]
    pub fn is_restoring(&self) -> bool {
        matches!(self, Self::Restoring(_))
    }

    #[inline]
    pub fn is_leaving(&self) -> bool {
        matches!(self, Self::Leaving { .. })
    }

    /// Whether the stream subscribes to the subjects of its config while its account has JetStream.
    pub fn captures_subjects(&self) -> bool {
        !matches!(self, Self::Deleting | Self::Leaving { .. } | Self::Gone)
    }

    /// Only a leader and a dormant stream change their role with their account.
    pub fn follow_account(&mut self, has_jetstream: bool) {
        if let Self::Leader { is_announced } | Self::Dormant { is_announced } = *self {
            *self = if has_jetstream { Self::Leader { is_announced } } else { Self::Dormant { is_announced } };
        }
    }

    /// Whether the stream is to announce its creation now. It is true once at most.
    #[inline]
    pub fn poll_announcement(&mut self) -> bool {
        match self {
            Self::Leader { is_announced } | Self::Dormant { is_announced } => !std::mem::replace(is_announced, true),
            Self::Restoring(_) | Self::Offline | Self::Deleting | Self::Leaving { .. } | Self::Gone => false,
        }
    }

    /// Takes the restore out for a step of its work, and leaves the role that the stream has if that completes it.
    pub fn take_restore(&mut self) -> Option<Box<Restore>> {
        match std::mem::replace(self, Self::OPENED) {
            Self::Restoring(restore) => Some(restore),
            other => {
                *self = other;
                None
            }
        }
    }

    pub fn restore_mut(&mut self) -> Option<&mut Restore> {
        if let Self::Restoring(restore) = self { Some(restore) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_stream_is_announced_once_whatever_its_account_does() {
        let mut role = Role::CREATED;
        [true, false].into_iter().for_each(|has_jetstream| role.follow_account(has_jetstream));
        assert!(role.poll_announcement());
        role.follow_account(true);
        assert!(role.is_leader() && !role.poll_announcement());
    }

    #[test]
    fn a_reload_revives_no_stream_that_is_offline_or_being_deleted() {
        for mut role in [Role::Offline, Role::Deleting, Role::Gone] {
            role.follow_account(true);
            assert!(!role.is_leader() && role.take_restore().is_none() && !role.is_dormant());
        }
    }
}
