//! Fills a new store from a damaged one. A sound stream is copied as it is. Any other is written anew from what can be
//! read of it, under the same sequences, and never issues a sequence that the old one may have issued.

use std::io;
use std::sync::Arc;

use super::{StandaloneError, StandaloneStore, StandaloneStream};
use crate::base::ids::StreamSeq;
use crate::base::time::SteadyTime;
use crate::base::time::Timestamp;
use crate::jetstream::api::message::directives::{Directives, Rollup};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::message::source_wire::SOURCE_HEADER;
use crate::jetstream::api::{StreamConfig, StreamDefaults};
use crate::jetstream::archive::Entry;
use crate::jetstream::catalog::{Identity, NameIndex};
use crate::jetstream::stream::RecoveredStream;
use crate::jetstream::stream::backup::MessageIds;
use crate::jetstream::stream::state::{Change, StreamDefinition, StreamState};
use crate::store::Effect;
use crate::store::recovery::salvage::{self, Note, Outcome, Salvage};
use crate::store::{Disk, Folder, Reader, RootError, Store};

/// The sequences that a stream leaves out when the end of its log is lost. A segment holds under 2 million messages.
const SKIPPED_SEQS: u64 = 1_000_000_000;
/// How a stream's config starts in its note, and the most that comes before that: a length, an account and a time.
const CONFIG_START: &[u8] = br#"{"name":""#;
const BEFORE_CONFIG_BYTES_MAX: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Write(#[from] StandaloneError),
}

/// Where the config of a salvaged stream came from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ConfigSource {
    /// A checkpoint or a log, under a valid checksum.
    Store,
    DamagedCheckpoint,
    User,
    /// The config was lost, so the stream has one with no limits.
    Placeholder,
}

/// What has become of a damaged stream.
pub struct Salvaged {
    pub account: String,
    pub config: Arc<StreamConfig>,
    pub config_source: ConfigSource,
    /// Whether another stream has its name or its subjects, so that it has a config with neither.
    pub was_renamed: bool,
    pub messages: u64,
    pub last_seq: StreamSeq,
    pub consumers: Vec<String>,
    pub unreadable_notes: u64,
    /// The last of its messages that the old stream may have removed.
    pub may_have_returned_until: Option<StreamSeq>,
    pub outcome: Outcome,
}

pub struct Repair<'a> {
    old: &'a dyn Disk,
    old_names: NameIndex,
    standalone: StandaloneStore<'a>,
    /// The directory, the account and the config of each stream in the new store.
    streams: Vec<(Folder, String, Arc<StreamConfig>)>,
}

impl<'a> Repair<'a> {
    /// `new` is empty.
    pub fn new(old: &'a dyn Disk, new: &'a dyn Disk, clock: fn() -> Timestamp) -> Result<Self, RootError> {
        Ok(Self {
            old,
            old_names: NameIndex::read(old),
            standalone: StandaloneStore::open(new, clock)?.0,
            streams: Vec::new(),
        })
    }

    /// Sound streams come first, so that they keep their names and subjects.
    pub fn copy(&mut self, folder: Folder, account: String, config: Arc<StreamConfig>) -> io::Result<()> {
        self.streams.push((folder, account, config));
        salvage::copy_stream(self.old, self.standalone.disk, folder)
    }

    /// `given` has been checked, and takes the place of the stream's config. The stream goes to `account` if its own is
    /// not known. There is none if the files are only those of an interrupted restore.
    pub fn salvage(
        &mut self,
        folder: Folder,
        given: Option<StreamConfig>,
        account: &str,
    ) -> Result<Option<Salvaged>, RepairError> {
        let mut settings = Settings::new(folder);
        let mut salvage = Salvage::begin(self.old, folder, |note| settings.take(note))?;
        let Settings { saved, source, unreadable_notes } = settings;
        let Some(mut saved) = saved.unless_unfinished(self.old) else { return Ok(None) };
        let mut definition = saved.state.definition().clone();
        let mut identity = Identity::new(&definition.account, &definition.config);
        if definition.account.is_empty() {
            identity =
                self.old_names.get(folder).cloned().unwrap_or_else(|| Identity::new(account, &definition.config));
            definition.account.clone_from(&identity.account);
            definition.created = (self.standalone.clock)();
        }
        let (config, config_source) = match (given, source) {
            (Some(given), _) => (given, ConfigSource::User),
            (None, ConfigSource::Placeholder) => (placeholder(identity, folder), source),
            (None, _) => ((*definition.config).clone(), source),
        };
        let was_renamed = self.clashes(folder, &definition.account, &config);
        definition.config = Arc::new(if was_renamed { renamed(config, folder) } else { config });
        let (account, config) = (definition.account.clone(), Arc::clone(&definition.config));
        self.streams.push((folder, account.clone(), Arc::clone(&config)));

        let configured = Change::Configured(definition);
        let store = Store::create(folder, fastrand::u64(..), vec![configured.to_note()]);
        saved.state.change(configured);
        saved.state.replace_store(store);
        let mut stream = self.standalone.take(saved);
        stream.step()?;
        let owed: Vec<_> = stream.state.rollups().iter().map(|it| it.before).collect();
        stream.forget_stale_notes(salvage.outcome.doubtful_until.is_some() || !salvage.outcome.has_checkpoint);
        let may_have_returned_until = stream.load_salvage(self.old, &mut salvage, &owed)?;
        stream.save()?;
        Ok(Some(Salvaged {
            account,
            config,
            config_source,
            was_renamed,
            messages: stream.totals().messages,
            last_seq: stream.totals().last_seq,
            consumers: stream.state.consumers().iter().map(|consumer| consumer.config().name.clone()).collect(),
            unreadable_notes,
            may_have_returned_until,
            outcome: salvage.outcome,
        }))
    }

    /// Of two streams with one name that both open, a broker serves the later one, and so must the new store.
    fn clashes(&self, folder: Folder, account: &str, config: &StreamConfig) -> bool {
        self.streams.iter().filter(|(_, other, _)| other == account).any(|(other_folder, _, other)| {
            if other.name == config.name {
                *other_folder > folder || RecoveredStream::read(self.old, folder).is_err()
            } else {
                config.subjects.iter().any(|subject| other.overlaps(subject))
            }
        })
    }
}

fn recovered_name(folder: Folder) -> String {
    format!("RECOVERED_{}", folder.0)
}

/// A config that removes nothing. The name is empty if that is lost too.
fn placeholder(Identity { name, subjects, .. }: Identity, folder: Folder) -> StreamConfig {
    let checked = |name, subjects| {
        StreamConfig { name, subjects, ..StreamConfig::default() }.checked(&StreamDefaults::default(), false)
    };
    checked(name, subjects)
        .or_else(|_| checked(recovered_name(folder), Vec::new()))
        .expect("a config needs only a name")
}

/// The same config for a stream that takes nothing away from another.
fn renamed(config: StreamConfig, folder: Folder) -> StreamConfig {
    let name = recovered_name(folder);
    let subjects = vec![name.clone()];
    let (mirror, sources, mirror_direct, republish, subject_transform) = Default::default();
    StreamConfig { name, subjects, mirror, sources, mirror_direct, republish, subject_transform, ..config }
}

/// Returns whether the note could be read. The state is in memory, so nothing waits.
fn apply_note(state: &mut StreamState, note: &[u8]) -> bool {
    state.apply(SteadyTime::ZERO, &Effect::Note(note)).is_ok()
}

/// What a stream's notes add up to.
struct Settings {
    saved: RecoveredStream,
    source: ConfigSource,
    unreadable_notes: u64,
}

impl Settings {
    fn new(folder: Folder) -> Self {
        Self {
            saved: RecoveredStream::new(folder, StreamState::in_memory(StreamDefinition::default())),
            source: ConfigSource::Placeholder,
            unreadable_notes: 0,
        }
    }

    fn take(&mut self, note: Note<'_>) {
        match note {
            Note::Whole(note) => {
                self.unreadable_notes += u64::from(!apply_note(&mut self.saved.state, note));
                if StreamDefinition::in_note(note).is_some() {
                    self.source = ConfigSource::Store;
                }
            }
            Note::Remains(bytes) if self.saved.state.account().is_empty() => self.take_remains(bytes),
            Note::Remains(_) => {}
        }
    }

    /// Takes the notes of the copy that has the most, up to the first on which the copies disagree.
    fn take_remains(&mut self, bytes: &[u8]) {
        let starts = memchr::memmem::find_iter(bytes, CONFIG_START);
        let copies: Vec<_> = starts.filter_map(|at| notes_around(bytes, at)).take(2).collect();
        let Some(longest) = copies.iter().max_by_key(|notes| notes.len()) else { return };
        let is_agreed =
            |&(index, note): &(usize, &&[u8])| copies.iter().all(|it| it.get(index).is_none_or(|other| other == note));
        for (_, note) in longest.iter().enumerate().take_while(is_agreed) {
            self.source = ConfigSource::DamagedCheckpoint;
            apply_note(&mut self.saved.state, note);
        }
        // Either config may have a wrong limit, but the name, the account and the subjects are safe to keep where they agree.
        if self.source == ConfigSource::Placeholder
            && copies.iter().all(|it| Identity::in_note(it[0]) == Identity::in_note(longest[0]))
        {
            apply_note(&mut self.saved.state, longest[0]);
        }
    }
}

/// The notes of a damaged checkpoint for as long as they make sense, if the config in its first starts at `at`.
fn notes_around(bytes: &[u8], at: usize) -> Option<Vec<&[u8]>> {
    let holds_config = |&start: &usize| {
        let mut reader = Reader(&bytes[start..]);
        reader
            .bytes()
            .is_some_and(|note| bytes.len() - reader.0.len() > at && StreamDefinition::in_note(note).is_some())
    };
    // The earliest start is the right one: the last byte of a length can pass for a whole length.
    let start = (at.saturating_sub(BEFORE_CONFIG_BYTES_MAX).max(1)..at).find(holds_config)?;
    // The count of notes comes just before, and all its bytes but the last have their top bit set.
    let count_at = bytes[..start - 1].iter().rposition(|&byte| byte < 0x80).map_or(0, |before| before + 1);
    let count = Reader(&bytes[count_at..]).narrow().unwrap_or(1_usize).max(1);
    let (mut reader, mut trial) = (Reader(&bytes[start..]), StreamState::in_memory(StreamDefinition::default()));
    let notes = std::iter::from_fn(|| reader.bytes()).take(count);
    Some(notes.take_while(|note| apply_note(&mut trial, note)).collect())
}

impl StandaloneStream<'_> {
    /// Drops what notes said about messages by the old store's numbering. The messages themselves bring their TTLs
    /// and schedules.
    ///
    /// Progress is logged as changes, so where `some_are_lost` a message may look acknowledged and not be. Each consumer
    /// then goes back to its ack floor, and nothing is removed for want of a consumer that may be among the lost.
    fn forget_stale_notes(&mut self, some_are_lost: bool) {
        self.state.forget_message_notes();
        if !some_are_lost {
            return;
        }
        self.state.change(Change::SweepsFinished);
        self.state.rewind_consumers();
    }

    /// Returns the last message that the old stream may have removed. The rollups of the `owed` may be unfinished.
    fn load_salvage(
        &mut self,
        old: &dyn Disk,
        salvage: &mut Salvage,
        owed: &[StreamSeq],
    ) -> Result<Option<StreamSeq>, RepairError> {
        let (doubtful_until, mut last_doubtful) = (salvage.outcome.doubtful_until, None);
        salvage.show_messages(old, |seq, time, content| {
            let entry = Entry { seq, time, content };
            self.finish(|stream| stream.loader().load_message(&entry, MessageIds::Ignored))?;
            last_doubtful = Some(seq).filter(|_| Some(seq) <= doubtful_until).or(last_doubtful);
            // A copy may have been stored while the stream allowed no rollups, and then it has removed nothing.
            let is_copy = self.config().mirror.is_some()
                || headers::find(entry.content.headers, SOURCE_HEADER.as_bytes()).is_some();
            if owed.contains(&seq) || Some(seq) <= doubtful_until && !is_copy {
                self.roll_up(&entry)?;
            }
            Ok::<_, RepairError>(())
        })?;
        let expired_until = (self.clock)() - self.config().duplicate_window;
        salvage.show_ids(old, expired_until, |mut id| {
            Ok::<_, RepairError>(self.finish(|stream| Ok(stream.loader().load_ids(&mut id)?))?)
        })?;
        let mut last_seq = salvage.outcome.last_seq.max(StreamSeq(self.config().first_seq.saturating_sub(1)));
        // A mirror's sequences are its origin's, from which it copies the lost messages again.
        if !salvage.outcome.is_end_known && self.config().mirror.is_none() {
            last_seq = last_seq.plus(SKIPPED_SEQS).min(Store::PLACED_SEQ_MAX);
            salvage.last_id.clear();
        }
        self.loader().load_last(last_seq, salvage.last_time);
        self.loader().load_last_id(&salvage.last_id);
        Ok(last_doubtful)
    }

    /// A rollup says itself which messages it has removed, even if the record of that is lost.
    fn roll_up(&mut self, Entry { seq, content, .. }: &Entry<'_>) -> Result<(), StandaloneError> {
        let asked = Directives::scan(content.headers).rollup.filter(|_| self.config().allows_rollups());
        let Some(Ok(rollup)) = asked.map(Rollup::parse) else { return Ok(()) };
        self.finish(|Self { state, .. }| {
            loop {
                state.store().spend(0)?;
                let oldest = match (rollup, state.store().find_subject(content.subject)) {
                    (Rollup::All, _) => state.store().first_from(StreamSeq::NONE)?,
                    // A wildcard counts as a literal, since a broker of format 2 removed no other subject for it.
                    (Rollup::Subject | Rollup::Matching, Some(subject)) => state.store_mut().first_of(subject)?,
                    (Rollup::Subject | Rollup::Matching, None) => None,
                };
                let Some(found) = oldest.filter(|found| found.entry.seq < *seq) else { return Ok(()) };
                state.remove(&found);
            }
        })
    }
}
