//! The only ways by which a message can leave its account.
//!
//! Each import subscribes in the account that messages leave, under an id that it keeps for as long as reloads keep
//! it. An id is never reused, so a route that was cached under one policy means the same, or nothing, under the next.

use std::time::Duration;

use hashbrown::HashMap;

use super::mappings::Rename;
use crate::base::ids::{AccountId, ImportId, SubId};
use crate::config::{self, Access, Flow, ResponseType, Sampled};
use crate::subject::is_subset;
use crate::sublist::{Sublist, Target};

const RESPONSE_THRESHOLD: Duration = Duration::from_secs(120);

pub struct Import {
    /// In the account that messages leave.
    pub filter: String,
    pub to: AccountId,
    pub rename: Rename,
    /// `None` for a stream.
    pub service: Option<ServiceImport>,
    pub allows_trace: bool,
}

pub struct ServiceImport {
    /// The import's.
    pub id: ImportId,
    /// Its place among the imports of this policy, from 0.
    pub index: usize,
    /// The same for all imports of one export, within this policy.
    pub export: u32,
    pub response_type: ResponseType,
    pub response_threshold: Duration,
    pub latency: Option<Sampled>,
    /// The service is told all about the requester, and not only its account.
    pub shares: bool,
}

/// What makes an import the same one after a reload.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    from: AccountId,
    filter: String,
    to: AccountId,
    filter_there: String,
    is_service: bool,
}

#[derive(Default)]
pub struct Imports {
    by_id: HashMap<u32, Import>,
    ids: HashMap<Key, u32>,
    last_id: u32,
    /// Numbers the exports that are imported, by account and subject.
    exports: HashMap<(AccountId, String), u32>,
}

/// An import that has no numbers yet.
struct Candidate<'a> {
    key: Key,
    import: Import,
    /// For a service, the subject of its export.
    export: &'a str,
}

impl Imports {
    pub fn new(access: &Access, sublist: &Sublist, before: &Self) -> Self {
        let mut imports = Self { last_id: before.last_id, ..Self::default() };
        let by_name: HashMap<_, _> = access.accounts.iter().map(|account| (account.name.as_str(), account)).collect();
        for account in &access.accounts {
            let importer = sublist.account_id(&account.name);
            for import in &account.imports {
                let exports = by_name.get(import.account.as_str()).map_or(&[][..], |exporter| &exporter.exports);
                imports.add(configured(import, exports, importer, sublist.account_id(&import.account)), before);
            }
            // Any other name would not come through as itself in a subject.
            let is_one_token = !account.name.contains(|c: char| c == '.' || c.is_whitespace());
            if let Some(system) =
                access.system_account.as_ref().filter(|system| **system != account.name && is_one_token)
            {
                let system = sublist.account_id(system);
                from_system(&account.name, importer, system).into_iter().for_each(|import| imports.add(import, before));
            }
        }
        imports
    }

    fn add(&mut self, Candidate { key, mut import, export }: Candidate<'_>, before: &Self) {
        let id = self.ids.get(&key).or(before.ids.get(&key)).copied().unwrap_or_else(|| {
            self.last_id += 1;
            self.last_id
        });
        self.ids.insert(key, id);
        if let Some(service) = &mut import.service {
            let next_export = self.exports.len() as u32;
            service.id = ImportId(id);
            service.index = self.by_id.len();
            service.export = *self.exports.entry((import.to, export.into())).or_insert(next_export);
        }
        self.by_id.entry(id).or_insert(import);
    }

    #[inline]
    pub fn get(&self, id: ImportId) -> Option<&Import> {
        self.by_id.get(&id.0)
    }

    /// Makes the trie hold these imports in place of those `before`.
    pub fn subscribe(&self, sublist: &Sublist, before: &Self) {
        for (key, &id) in before.ids.iter().filter(|(key, _)| !self.ids.contains_key(*key)) {
            sublist.unsubscribe(key.from, key.filter.as_bytes(), Target::of_account(SubId::of_import(ImportId(id))));
        }
        for (key, &id) in self.ids.iter().filter(|(key, _)| !before.ids.contains_key(*key)) {
            sublist.subscribe(key.from, key.filter.as_bytes(), Target::of_account(SubId::of_import(ImportId(id))));
        }
    }
}

fn configured<'a>(
    import: &'a config::Import,
    exports: &'a [config::Export],
    importer: AccountId,
    exporter: AccountId,
) -> Candidate<'a> {
    let rename = import.rename.clone().map_or(Rename::Same, Rename::Transform);
    let (here, there) = ((importer, import.local_subject.clone()), (exporter, import.subject.clone()));
    let is_service = import.flow == Flow::Service;
    let ((from, filter), (to, filter_there)) = if is_service { (here, there) } else { (there, here) };
    let covering = exports.iter().filter(|export| {
        export.flow == Flow::Service && is_subset(import.subject.as_bytes(), export.subject.as_bytes())
    });
    let export = covering.min_by_key(|export| export.subject != import.subject).filter(|_| is_service);
    let service = is_service.then(|| ServiceImport {
        id: ImportId(0),
        index: 0,
        export: 0,
        response_type: export.map_or_else(ResponseType::default, |export| export.response_type),
        response_threshold: export.and_then(|export| export.response_threshold).unwrap_or(RESPONSE_THRESHOLD),
        latency: export.and_then(|export| export.latency.clone()),
        shares: import.share,
    });
    let allows_trace = export.map_or(import.allow_trace, |export| export.allow_trace);
    Candidate {
        key: Key { from, filter: filter.clone(), to, filter_there, is_service },
        import: Import { filter, to, rename, service, allows_trace },
        export: export.map_or(&import.subject, |export| &export.subject),
    }
}

/// What every account may ask the system account about itself.
fn from_system(name: &str, from: AccountId, to: AccountId) -> [Candidate<'static>; 4] {
    [
        ("$SYS.REQ.ACCOUNT.PING.CONNZ", format!("$SYS.REQ.ACCOUNT.{name}.CONNZ"), false),
        ("$SYS.REQ.SERVER.PING.CONNZ", format!("$SYS.REQ.ACCOUNT.{name}.CONNZ"), false),
        ("$SYS.REQ.ACCOUNT.PING.STATZ", format!("$SYS.REQ.ACCOUNT.{name}.STATZ"), false),
        ("$SYS.REQ.USER.INFO", format!("$SYS.REQ.USER.{name}.INFO"), true),
    ]
    .map(|(subject, filter_there, shares)| {
        let rename = Rename::Prefix { old_len: subject.len(), new: filter_there.as_bytes().into() };
        let (response_type, response_threshold) = (ResponseType::Singleton, RESPONSE_THRESHOLD);
        let service = Some(ServiceImport {
            id: ImportId(0),
            index: 0,
            export: 0,
            response_type,
            response_threshold,
            latency: None,
            shares,
        });
        let key = Key { from, filter: subject.into(), to, filter_there, is_service: true };
        let import = Import { filter: subject.into(), to, rename, service, allows_trace: false };
        Candidate { key, import, export: subject }
    })
}
