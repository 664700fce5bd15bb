//! Restores and snapshots. [`Restore`] and [`Snapshot`] do the work, and the stream gives each its slice of the turn.

mod imported_memory;
mod loading;
mod restore;
mod snapshot;

use std::sync::Arc;

pub(super) use self::loading::{Loader, MessageIds};
pub(super) use self::restore::Restore;
use self::restore::{RestoreLimits, RestoreStatus};
use self::snapshot::{CommandStatus, Snapshot, SnapshotEnd, SnapshotStop};
use super::error::{CommandError, refuse_if};
use super::query::{rough_state_info, state_info};
use super::state::{Change, StreamDefinition, StreamState};
use super::{Role, Stream};
use crate::base::ids::ClientId;
use crate::base::time::{SteadyTime, Timestamp};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::Client;
use crate::jetstream::api::stream::transfer::{SnapshotBegun, SnapshotRequest};
use crate::jetstream::api::{ApiError, Storage, StreamConfig};
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::context::{Answer, Command, Context, Subscribers};
use crate::jetstream::host::Host;
use crate::store::{Condition, Folder, Store, Wait};

/// The snapshots that one stream sends at once.
const SNAPSHOTS_MAX: usize = 8;

#[derive(Default)]
pub struct Transfers {
    snapshots: Vec<Snapshot>,
    /// The store that an imported memory stream was read from, until the stream is served.
    import_files: Option<Box<Store>>,
}

impl Transfers {
    pub(super) fn with_import_files(import_files: Option<Box<Store>>) -> Self {
        Self { import_files, snapshots: Vec::new() }
    }
}

impl Stream {
    /// A stream that waits for the chunks of this client's archive.
    pub fn to_restore(
        host: &dyn Host,
        place: Place,
        (config, client): (Arc<StreamConfig>, ClientId),
        created: Timestamp,
        (folder, seed): (Folder, u64),
    ) -> Self {
        let account = place.js_account.name.to_string();
        let mut state = StreamState::in_memory(StreamDefinition { account, created, config: Arc::clone(&config) });
        state.change(Change::Unfinished);
        if config.storage == Storage::File {
            state.create_files(folder, seed);
        }
        let restore = Restore::new(host, &config.name, client, created);
        Self::new(host, place, state, Role::Restoring(Box::new(restore)))
    }

    #[inline]
    pub(super) fn transfer_deadline(&self) -> Option<SteadyTime> {
        let restore = if let Role::Restoring(restore) = &self.role { restore.deadline() } else { None };
        self.transfers.snapshots.iter().filter_map(Snapshot::deadline).chain(restore).min()
    }

    /// Does a slice of a restore or of the snapshots, and returns whether more can be done at once.
    #[inline]
    pub(super) fn run_transfers(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        is_stopping: bool,
    ) -> bool {
        // What an import has left on the disk for memory goes once the stream is served or deleted.
        if (self.state.logs_memory_consumers() || self.transfers.import_files.is_some())
            && !(self.role.is_dormant() && *self.state.store().condition() == Condition::Ready)
        {
            imported_memory::release(&mut self.state, self.transfers.import_files.take());
        }
        if !self.role.is_restoring() && self.transfers.snapshots.is_empty() {
            return false;
        }
        self.state.store().reset_budget();
        self.run_restore(cx, is_stopping);
        self.run_snapshots(cx, subscribers, is_stopping);
        self.state.store().is_spent()
    }

    /// Takes every command while the stream is being restored.
    #[cold]
    pub(super) fn attempt_restoring(&mut self, cx: &mut Context, command: &Command<'_>) -> Result<(), Wait> {
        if !matches!(self.state.store().condition(), Condition::Ready | Condition::Failed(_)) {
            return Err(Wait);
        }
        if command.kind != CommandKind::Request {
            return self.role.restore_mut().expect("the stream is being restored").handle_chunk(cx, command);
        }
        let mut restore = self.role.take_restore().expect("the stream is being restored");
        restore.handle_request(cx, &self.access(), command);
        self.role = Role::Restoring(restore);
        Ok(())
    }

    fn run_restore(&mut self, cx: &mut Context, is_stopping: bool) {
        let Some(mut restore) = self.role.take_restore() else { return };
        let obstacle = if is_stopping {
            Some("the server is shutting down")
        } else {
            (!self.js_account.is_served()).then_some("the account has lost JetStream")
        };
        restore.check_health(cx.now, !self.inbox.is_empty(), obstacle);
        let limits = RestoreLimits { bytes_max: self.ingest.bytes_max, reported: self.reported };
        let store_failure = self.failure();
        match restore.run(cx, &mut self.access(), limits, store_failure) {
            RestoreStatus::Complete => return self.finish_restore(cx, *restore),
            RestoreStatus::MadeRoom if !self.inbox.is_empty() => self.retry_at = Some(cx.now),
            RestoreStatus::MadeRoom | RestoreStatus::Waiting => {}
        }
        let is_over = restore.is_over();
        self.role = Role::Restoring(restore);
        // Files that cannot be removed now go at the next start.
        if self.state.store_mut().take_has_outlived_destroy() {
            self.unregister(cx);
        } else if is_over && matches!(self.state.store().condition(), Condition::Ready | Condition::Failed(_)) {
            self.state.store_mut().destroy();
        }
    }

    fn finish_restore(&mut self, cx: &mut Context, restore: Restore) {
        restore.unsubscribe(&*cx.host, &self.access());
        self.summaries.list_consumers(&self.state);
        self.follow_account(&*cx.host);
        let info = state_info(&mut self.state).unwrap_or_else(|Wait| rough_state_info(&self.state));
        self.show_at_once(&*cx.host);
        restore.finish(cx, &mut self.access(), info);
        self.retry_at = Some(cx.now);
    }

    /// Tells the client why its restore has failed. The stream has given up its files and its name by now.
    pub(super) fn report_failed_restore(&mut self, cx: &mut Context, restore: Box<Restore>) {
        let inbox = std::mem::take(&mut self.inbox);
        restore.report_failure(cx, &self.access(), inbox);
    }

    pub(super) fn begin_backup(
        &mut self,
        cx: &mut Context,
        response_type: &str,
        client: Client,
        request: SnapshotRequest,
    ) -> Result<Answer, CommandError> {
        request.check()?;
        refuse_if(self.transfers.snapshots.len() >= SNAPSHOTS_MAX, || {
            ApiError::snapshot_failed(format_args!("the stream has {SNAPSHOTS_MAX} snapshots under way"))
        })?;
        let info = state_info(&mut self.state)?;
        let snapshot = Snapshot::begin(cx, &mut self.access(), request, client, &info)?;
        self.transfers.snapshots.push(snapshot);
        Ok(Answer::new(response_type, &SnapshotBegun { config: self.state.config(), state: &info }))
    }

    pub(super) fn receive_chunk_ack(&mut self, command: &Command<'_>) {
        self.transfers.snapshots.iter_mut().for_each(|snapshot| snapshot.handle_ack(command.message.subject));
    }

    fn run_snapshots(&mut self, cx: &mut Context, subscribers: &mut impl Subscribers, is_stopping: bool) {
        if self.transfers.snapshots.is_empty() {
            return;
        }
        let obstacle = match self.state.store().condition() {
            Condition::Failed(_) => Some("the stream has stopped after a disk error"),
            Condition::Ready if is_stopping => Some("the server is shutting down"),
            Condition::Ready => self.role.is_dormant().then_some("the account has lost JetStream"),
            _ => Some("the stream was deleted"),
        };
        let mut snapshots = std::mem::take(&mut self.transfers.snapshots);
        // The snapshots take turns at being the first to use the slice.
        snapshots.rotate_left(1);
        for mut snapshot in snapshots {
            let end = obstacle.map(|cause| SnapshotEnd::Failed(cause.into()));
            match end.or_else(|| self.run_snapshot(cx, subscribers, &mut snapshot)) {
                Some(end) => snapshot.end(cx, &mut self.access(), end),
                None => self.transfers.snapshots.push(snapshot),
            }
        }
        if self.transfers.snapshots.is_empty() {
            self.state.store_mut().thaw();
        }
    }

    /// Returns how the snapshot has ended, if it has.
    fn run_snapshot(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        snapshot: &mut Snapshot,
    ) -> Option<SnapshotEnd> {
        let commands = CommandStatus { is_midway: self.is_midway(), are_waiting: !self.inbox.is_empty() };
        loop {
            match snapshot.run(cx, &mut self.access(), subscribers, commands) {
                SnapshotStop::Wait => return None,
                SnapshotStop::Damaged(found) => self.remove_damaged(cx, &found),
                SnapshotStop::Ended(end) => return Some(end),
            }
        }
    }
}
