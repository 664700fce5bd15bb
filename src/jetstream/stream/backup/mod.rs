//! What a stream keeps of its way in and out: the restore or the import that fills it, and the snapshots under way.

mod loading;
mod restore;
mod snapshot;
mod volatile;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tracing::warn;

use self::restore::Restore;
use self::snapshot::Backup;
use self::volatile::Volatile;
use super::{Saved, Stream};
use crate::base::time::SteadyTime;
use crate::jetstream::api::advisory::{Advisory, Client};
use crate::jetstream::api::stream::transfer::{Event, Transfer};
use crate::jetstream::context::{Context, Subscribers};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Condition, Disk, Put, Reader, Totals};

/// A stream whose checkpoint has this note is no stream yet. It is never in the log, so no lost record can leave it
/// standing.
pub const UNRESTORED: u64 = 50;
pub const IMPORTED: u64 = 51;

/// Where an imported stream came from, so that a later import changes nothing that is not its own.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// The server's address, and the account there.
    pub source: String,
    /// The last sequence and the number of messages as the import left them. `None` while only an import has written.
    pub left_with: Option<(u64, u64)>,
    /// Messages have been removed here that the source may still have.
    pub may_lack: bool,
    /// When each consumer that was imported had been created, in nanoseconds since the Unix epoch.
    pub consumers: Vec<i64>,
    /// How many deliveries each of them had made at the source, by its name.
    pub deliveries: BTreeMap<String, u64>,
    /// A subject held the character that the source's API puts in place of bytes that are not UTF-8.
    pub may_have_altered_subjects: bool,
    /// The number of the folder that held the copy before this one.
    pub replaces: Option<u64>,
}

impl Provenance {
    pub fn close(&mut self, totals: &Totals) {
        self.left_with = Some((totals.last_seq.0, totals.messages));
    }

    pub(super) fn write(&self, note: &mut Vec<u8>) {
        note.put(IMPORTED);
        note.put_bytes(&serde_json::to_vec(self).expect("it serializes"));
    }
}

/// What notes say of a stream's way in.
#[derive(Default)]
pub struct Arrival {
    is_unrestored: bool,
    pub provenance: Option<Provenance>,
    volatile: Option<Volatile>,
}

impl Arrival {
    pub fn apply(&mut self, kind: u64, note: &mut Reader<'_>) -> Option<()> {
        match kind {
            UNRESTORED => self.is_unrestored = true,
            _ => self.provenance = Some(serde_json::from_slice(note.bytes()?).ok()?),
        }
        Some(())
    }
}

#[derive(Default)]
pub struct Transfers {
    pub(super) restore: Option<Box<Restore>>,
    pub(super) backups: Vec<Backup>,
    pub(super) provenance: Option<Provenance>,
    /// An import is filling it, to replace another. Until then it is no stream.
    pub(super) is_draft: bool,
    volatile: Option<Volatile>,
}

impl From<Arrival> for Transfers {
    fn from(Arrival { provenance, volatile, .. }: Arrival) -> Self {
        let volatile = volatile.or(provenance.is_some().then_some(Volatile::Consumers));
        Self { provenance, volatile, ..Self::default() }
    }
}

impl Transfers {
    pub(super) fn of_import(provenance: Provenance, is_draft: bool) -> Self {
        Self { provenance: Some(provenance), is_draft, volatile: Some(Volatile::Consumers), ..Self::default() }
    }

    /// Whether a checkpoint must hold the consumers with `mem_storage` too.
    pub(super) fn stores_memory_consumers(&self) -> bool {
        self.volatile.is_some()
    }

    /// If so the stream is dormant and in no list, and answers as if it were not there.
    #[inline]
    pub fn is_restoring(&self) -> bool {
        self.restore.is_some()
    }

    #[inline]
    pub fn deadline(&self) -> Option<SteadyTime> {
        self.backups.iter().filter_map(Backup::deadline).chain(self.restore.as_ref().and_then(|it| it.deadline())).min()
    }

    pub fn notes(&self) -> impl Iterator<Item = Vec<u8>> {
        let of_import = self.provenance.iter().map(|provenance| {
            let mut note = Vec::new();
            provenance.write(&mut note);
            note
        });
        let is_unfinished = self.is_draft || self.restore.as_ref().is_some_and(|it| !it.is_whole());
        of_import.chain(is_unfinished.then(unrestored_note))
    }
}

pub fn unrestored_note() -> Vec<u8> {
    let mut note = Vec::new();
    note.put(UNRESTORED);
    note
}

impl Saved {
    /// Removes the files of a stream whose restore never ended, and hands back any other.
    pub fn unless_unrestored(mut self, disk: &dyn Disk) -> Option<Self> {
        if !self.arrival.is_unrestored {
            return Some(self);
        }
        warn!("Removing what was left of an interrupted restore or import of stream '{}'", self.config.name);
        self.store.destroy_now(disk);
        None
    }

    /// Notes where an interrupted import had come to, ahead of anything that the broker adds.
    pub fn close_import(&mut self) {
        if let Some(provenance) = self.arrival.provenance.as_mut().filter(|it| it.left_with.is_none()) {
            warn!("The import of stream '{}' was interrupted; stop the broker and run it again", self.config.name);
            provenance.close(self.store.totals());
            self.store.note(|note| provenance.write(note));
        }
    }
}

impl Stream {
    /// Does a slice of a restore or of the snapshots, and returns whether more can be done at once.
    #[inline]
    pub(super) fn run_transfers(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        is_stopping: bool,
    ) -> bool {
        if self.transfers.volatile.is_some() {
            self.release_volatile();
        }
        if !self.transfers.is_restoring() && self.transfers.backups.is_empty() {
            return false;
        }
        self.store.refuel();
        self.run_restore(cx, is_stopping);
        self.run_backups(cx, subscribers, is_stopping);
        self.store.is_spent()
    }

    /// It follows the stream's earlier outputs, unless those will never leave.
    pub(super) fn send_or_post(&mut self, cx: &mut Context, parts: Parts<'_>) {
        match self.store.condition() {
            Condition::Ready if !self.transfers.is_restoring() => self.send(cx, OutputKind::Publish, parts),
            _ => cx.outputs.push(OutputKind::Publish, parts),
        }
    }

    pub(super) fn advise_of_transfer(&mut self, cx: &mut Context, client: &Client, event: Event<'_>) {
        let stream = self.config.name.clone();
        let advisory = Advisory::Transfer(Transfer { stream: &stream, event, client });
        match self.store.condition() {
            Condition::Ready if !self.transfers.is_restoring() => self.advise(cx, &advisory),
            _ => cx.compose(&advisory, |outputs, parts| outputs.push(OutputKind::Publish, parts)),
        }
    }
}
