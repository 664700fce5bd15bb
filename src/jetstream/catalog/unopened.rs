//! No client can make anew a stream that is on the disk and could not be opened, so no sequence is issued twice.
//!
//! Such a stream is offline: it keeps its name and subjects, and answers with the cause until it is opened or deleted.
//! If not even its name is known, any name may be the one, and no stream is created until its directory opens or goes.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;
use tracing::{error, info};

use super::{Identity, NameIndex};
use crate::jetstream::address::Address;
use crate::jetstream::catalog::listing::Outage;
use crate::jetstream::stream::{RecoveredStream, Stream};
use crate::jetstream::{HealthProblem, Service};
use crate::store::{Disk, Folder, Inspection};

/// A stream's directory that could not be opened.
pub struct Unopened {
    folder: Folder,
    pub cause: String,
    identity: Option<Identity>,
}

impl Unopened {
    /// Finds out whose directory it is.
    pub fn identify(disk: &dyn Disk, folder: Folder, cause: &io::Error, index: &NameIndex) -> Self {
        let (mut inspection, mut logged) = (Inspection::new(folder), None);
        let outcome = inspection.log(disk, |note| logged = Identity::in_note(note).or(logged.take()));
        let is_whole = outcome.is_ok() && !inspection.is_damaged();
        let identity = match (logged, index.get(folder)) {
            // The part of the log that could not be read may have changed its subjects.
            (Some(logged), Some(indexed)) if !is_whole && indexed.is_named_as(&logged) => Some(indexed.clone()),
            (logged, indexed) => logged.or_else(|| indexed.cloned()),
        };
        Self { folder, cause: cause.to_string(), identity }
    }
}

impl From<Unopened> for HealthProblem {
    fn from(Unopened { folder, cause, identity }: Unopened) -> Self {
        match identity {
            Some(it) => Self::Offline { account: it.account, stream: it.name, cause: describe(folder, &cause) },
            None => Self::Unopened { directory: folder.path().display().to_string(), cause },
        }
    }
}

fn describe(folder: Folder, cause: &str) -> String {
    format!("cannot open {}: {cause}", folder.path().display())
}

#[derive(Clone, PartialEq)]
enum UnopenedState {
    /// The registry has it under its name.
    Offline(Address),
    /// With the cause.
    Nameless(String),
    /// The registry cannot take it, for this cause, which only a restart can end.
    Refused(String),
}

/// The directories whose streams are not in service.
#[derive(Default)]
pub struct UnopenedStreams(Mutex<BTreeMap<Folder, UnopenedState>>);

impl UnopenedStreams {
    fn states(&self) -> MutexGuard<'_, BTreeMap<Folder, UnopenedState>> {
        self.0.lock().expect("a panic aborts")
    }

    /// Of those that are in no account's list.
    pub fn ailments(&self) -> Vec<HealthProblem> {
        let problem = |(folder, state): (&Folder, &UnopenedState)| match state {
            UnopenedState::Offline(_) => None,
            UnopenedState::Nameless(cause) | UnopenedState::Refused(cause) => {
                Some(HealthProblem::Unopened { directory: folder.path().display().to_string(), cause: cause.clone() })
            }
        };
        self.states().iter().filter_map(problem).collect()
    }
}

impl Service {
    /// Registers what start-up found, which is sorted newest first. Of two streams with one name, the newer gets it.
    pub(in crate::jetstream) fn register_all(&self, streams: Vec<RecoveredStream>, unopened: Vec<Unopened>) {
        let names = unopened.iter().rev().filter_map(|it| Some((it.identity.as_ref()?, it.folder)));
        let newest: HashMap<_, _> = names.map(|(it, folder)| ((&*it.account, &*it.name), folder)).collect();
        for saved in streams {
            if newest
                .get(&(saved.state.account(), &*saved.state.config().name))
                .is_some_and(|&other| other > saved.folder)
            {
                self.set_state(saved.folder, Some(UnopenedState::Refused(name_taken(&saved.state.config().name))));
            } else {
                self.register_saved(saved);
            }
        }
        drop(newest);
        // They come last, since what is known of their subjects may be out of date and must give way.
        unopened.into_iter().for_each(|unopened| self.register_unopened(unopened));
    }

    fn register_saved(&self, saved: RecoveredStream) {
        let folder = saved.folder;
        let refusal = self.check_room_for(saved.state.account(), &saved.state.config().name).err();
        if refusal.is_none() {
            self.restore(saved);
        }
        self.set_state(folder, refusal.map(UnopenedState::Refused));
    }

    fn register_unopened(&self, Unopened { folder, cause, identity }: Unopened) {
        let Some(mut identity) = identity else { return self.set_state(folder, Some(UnopenedState::Nameless(cause))) };
        if let Err(refusal) = self.check_room_for(&identity.account, &identity.name) {
            return self.set_state(folder, Some(UnopenedState::Refused(format!("{cause}; {refusal}"))));
        }
        let (account, cause) = (self.enrol(&identity.account), describe(folder, &cause));
        error!("Stream '{} > {}' is offline, and its files are left alone: {cause}", identity.account, identity.name);
        identity.subjects.retain(|subject| !self.registry.is_subject_taken(account, subject));
        let config = Arc::new(identity.into_config());
        let make = |place| Stream::offline(self, place, config.clone(), folder, cause);
        let address = self.registry.restore(account, config.clone(), folder, make);
        self.set_state(folder, Some(UnopenedState::Offline(address)));
    }

    fn check_room_for(&self, account: &str, name: &str) -> Result<(), String> {
        if self.registry.find(self.enrol(account), name).is_some() {
            Err(name_taken(name))
        } else if self.registry.is_full() {
            Err(format!("there are too many streams for '{name}'"))
        } else {
            Ok(())
        }
    }

    /// `None` says that the directory is in service, or gone.
    fn set_state(&self, folder: Folder, state: Option<UnopenedState>) {
        let mut states = self.unopened.states();
        if states.get(&folder) == state.as_ref() {
            return;
        }
        let directory = folder.path().display().to_string();
        match &state {
            Some(UnopenedState::Refused(cause)) => {
                error!("Cannot open the stream in {directory}, and left its files alone: {cause}")
            }
            Some(UnopenedState::Nameless(cause)) => error!(
                "Cannot open the stream in {directory}, and left its files alone: {cause}. Its name is not known, so \
                 no stream can be created until it opens or that directory is moved out of the store"
            ),
            Some(UnopenedState::Offline(_)) | None => {}
        }
        let is_nameless = |state: &UnopenedState| matches!(state, UnopenedState::Nameless(_));
        let is_now_nameless = state.as_ref().is_some_and(is_nameless);
        let before = match state {
            Some(state) => states.insert(folder, state),
            None => states.remove(&folder),
        };
        if is_now_nameless || before.as_ref().is_some_and(is_nameless) {
            self.registry.suspend_creation(states.iter().find_map(|(&folder, state)| match state {
                UnopenedState::Nameless(cause) => Some(describe(folder, cause)),
                _ => None,
            }));
        }
    }

    /// The directories that are worth [`Service::reopen`].
    pub fn unopened_folders(&self) -> Vec<Folder> {
        let mut states = self.unopened.states();
        states.retain(|_, state| match state {
            UnopenedState::Offline(address) => self.registry.offline_listing(*address).is_some(),
            _ => true,
        });
        states.iter().filter(|(_, it)| !matches!(it, UnopenedState::Refused(_))).map(|(&folder, _)| folder).collect()
    }

    /// Tries a directory again, and blocks meanwhile. Every shard must then run `Engine::follow_accounts`, before this
    /// directory is tried once more.
    pub fn reopen(&self, disk: &dyn Disk, folder: Folder) {
        let state = self.unopened.states().get(&folder).cloned();
        match state {
            Some(UnopenedState::Offline(address)) => self.reopen_offline(disk, folder, address),
            Some(UnopenedState::Nameless(_)) => self.reopen_nameless(disk, folder),
            Some(UnopenedState::Refused(_)) | None => {}
        }
    }

    fn reopen_offline(&self, disk: &dyn Disk, folder: Folder, address: Address) {
        let Some(listing) = self.registry.offline_listing(address) else { return };
        let account = self.registry.js_account(address.account);
        let is_same = |saved: &RecoveredStream| {
            *saved.state.account() == *account.name
                && self.registry.find(address.account, &saved.state.config().name) == Some(address)
        };
        let cause = match RecoveredStream::read(disk, folder).map(|saved| saved.unless_unfinished(disk)) {
            Ok(Some(saved)) if is_same(&saved) => return self.registry.offer_reopened(address, saved),
            Ok(Some(_)) => "it now holds another stream, which a restart will open".into(),
            Ok(None) => "it held only an interrupted restore, so delete the stream".into(),
            Err(error) => error.to_string(),
        };
        listing.set_outage(Some(Outage::Offline(describe(folder, &cause))));
    }

    fn reopen_nameless(&self, disk: &dyn Disk, folder: Folder) {
        let is_not_found = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        match RecoveredStream::read(disk, folder).map(|saved| saved.unless_unfinished(disk)) {
            Ok(Some(saved)) => self.register_saved(saved),
            Err(error) if !is_not_found(&error) || !disk.list(&folder.path()).is_err_and(|it| is_not_found(&it)) => {
                self.register_unopened(Unopened::identify(disk, folder, &error, &NameIndex::default()));
            }
            Ok(None) | Err(_) => {
                info!("{} has gone from the store", folder.path().display());
                self.set_state(folder, None);
            }
        }
    }
}

fn name_taken(name: &str) -> String {
    format!("a newer stream is also named '{name}'")
}
