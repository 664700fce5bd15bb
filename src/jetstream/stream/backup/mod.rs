//! What a stream keeps of its way in and out: the restore or the import that fills it, and the snapshots under way.

mod imported_memory;
mod loading;
mod restore;
mod snapshot;

pub(super) use self::restore::Restore;
use self::snapshot::Backup;

use super::{Role, Stream};
use crate::base::time::SteadyTime;
use crate::jetstream::api::advisory::{Advisory, Client};
use crate::jetstream::api::stream::transfer::{Event, Transfer};
use crate::jetstream::context::{Context, Subscribers};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Condition, Store};

#[derive(Default)]
pub struct Transfers {
    backups: Vec<Backup>,
    /// The store that an imported memory stream was read from, until the stream is served.
    import_files: Option<Box<Store>>,
}

impl Transfers {
    pub(super) fn with_import_files(import_files: Option<Box<Store>>) -> Self {
        Self { import_files, backups: Vec::new() }
    }
}

impl Stream {
    #[inline]
    pub(super) fn transfer_deadline(&self) -> Option<SteadyTime> {
        let restore = if let Role::Restoring(restore) = &self.role { restore.deadline() } else { None };
        self.transfers.backups.iter().filter_map(Backup::deadline).chain(restore).min()
    }

    /// Does a slice of a restore or of the snapshots, and returns whether more can be done at once.
    #[inline]
    pub(super) fn run_transfers(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        is_stopping: bool,
    ) -> bool {
        if self.state.logs_memory_consumers() || self.transfers.import_files.is_some() {
            self.release_imported_memory();
        }
        if !self.role.is_restoring() && self.transfers.backups.is_empty() {
            return false;
        }
        self.state.store().refuel();
        self.run_restore(cx, is_stopping);
        self.run_backups(cx, subscribers, is_stopping);
        self.state.store().is_spent()
    }

    /// Sends an output behind the stream's earlier ones, unless those will never leave.
    pub(super) fn send_for_transfer(&mut self, cx: &mut Context, parts: Parts<'_>) {
        match self.state.store().condition() {
            Condition::Ready if !self.role.is_restoring() => self.send(cx, OutputKind::Publish, parts),
            _ => cx.outputs.push(OutputKind::Publish, parts),
        }
    }

    pub(super) fn advise_of_transfer(&mut self, cx: &mut Context, client: &Client, event: Event<'_>) {
        let stream = self.state.config().name.clone();
        let advisory = Advisory::Transfer(Transfer { stream: &stream, event, client });
        match self.state.store().condition() {
            Condition::Ready if !self.role.is_restoring() => self.advise(cx, &advisory),
            _ => cx.compose(&advisory, |outputs, parts| outputs.push(OutputKind::Publish, parts)),
        }
    }
}
