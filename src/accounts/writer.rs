//! Adds, replaces and removes accounts, one at a time and in any order.
//!
//! An import is in force exactly while both its accounts exist and the exporter allows it. So an importer may come
//! before its exporter, and withdrawing an export ends the imports of it. Nothing here looks for cycles of imports:
//! reading a config does, and the walk of a message ends at an export that it has passed.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use slab::Slab;

use super::account::Account;
use super::imports::{Candidate, ImportKey};
use super::table::{AccountChanges, AccountTable, TableChange};
use crate::base::ids::{AccountId, ImportId, SubId};
use crate::config::{self, Config, ExportKind, GLOBAL_ACCOUNT};
use crate::sublist::announced::StreamImport;
use crate::sublist::{Sublist, Target};

pub struct Accounts {
    table: AccountTable,
    /// What the shards' copies of the table have yet to be given.
    changes: AccountChanges,
    sublist: Arc<Sublist>,
    /// The JetStream domain.
    domain: Option<String>,
    /// By account, the domain that serves one without JetStream of its own.
    default_domains: BTreeMap<String, String>,
    /// What each account that exists was made from.
    configs: BTreeMap<AccountId, config::Account>,
    /// Orders the accounts that exist: as the last config had them, and then as they were added.
    ranks: HashMap<AccountId, usize>,
    next_rank: usize,
    /// By exporter and then by importer, so that the imports from one account are found together.
    sharing: BTreeMap<(AccountId, AccountId), Sharing>,
    /// The ids of the imports in force, by their indexes.
    import_ids: Slab<ImportId>,
    last_import_id: ImportId,
}

/// What one account imports from one other.
#[derive(Default)]
struct Sharing {
    wanted: Vec<config::Import>,
    /// The indexes of those that the exporter allows.
    in_force: HashMap<ImportKey, usize>,
}

impl Accounts {
    /// Starts with the config's accounts. The system account cannot change afterwards.
    pub fn new(config: &Config, sublist: Arc<Sublist>) -> Self {
        config.access.accounts.iter().for_each(|account| _ = sublist.account_id(&account.name));
        let mut default_domains = config.links.default_js_domains.clone();
        default_domains
            .retain(|name, domain| !(domain.is_empty() || name == GLOBAL_ACCOUNT && config.jetstream.is_some()));
        let mut accounts = Self {
            table: AccountTable::new(config.access.system_account.as_deref().map(|name| sublist.account_id(name))),
            changes: AccountChanges::default(),
            sublist,
            domain: None,
            default_domains,
            configs: BTreeMap::new(),
            ranks: HashMap::new(),
            next_rank: 0,
            sharing: BTreeMap::new(),
            import_ids: Slab::new(),
            last_import_id: ImportId(0),
        };
        accounts.configure(config);
        accounts.take_changes();
        accounts
    }

    /// A shard starts with a copy of this.
    pub fn table(&self) -> &AccountTable {
        &self.table
    }

    /// The accounts that exist, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (AccountId, &config::Account)> {
        self.configs.iter().map(|(&id, config)| (id, config))
    }

    /// The accounts that exist: in the last config's order, and then in the order in which they were added.
    pub fn list(&self) -> Vec<(AccountId, &config::Account)> {
        let mut accounts: Vec<_> = self.iter().collect();
        accounts.sort_by_key(|(id, _)| self.ranks[id]);
        accounts
    }

    /// Returns what the account was made from, or `None` if it does not exist.
    pub fn config_of(&self, id: AccountId) -> Option<&config::Account> {
        self.configs.get(&id)
    }

    /// The imports in force that take messages out of an account, each with its importer's name. They are the account's
    /// own imports of services, and every account's imports of its streams.
    pub fn imports_leaving(&self, id: AccountId) -> Vec<(&str, &config::Import)> {
        let Some(account) = self.config_of(id) else { return Vec::new() };
        let mut importers: Vec<_> = self.importers_from(id).chain([id]).collect();
        importers.sort_by_key(|importer| self.ranks[importer]);
        importers.dedup();
        let leaves = |importer: &str, import: &config::Import| match import.kind {
            ExportKind::Service => importer == account.name,
            ExportKind::Stream => import.account == account.name,
        };
        let imports = importers.into_iter().flat_map(|importer| {
            let imports = if importer == id { &account.imports } else { &self.sharing[&(id, importer)].wanted };
            let name = &*self.configs[&importer].name;
            imports.iter().map(move |import| (name, import))
        });
        imports.filter(|(importer, import)| leaves(importer, import) && self.is_in_force(importer, import)).collect()
    }

    fn importers_from(&self, exporter: AccountId) -> impl Iterator<Item = AccountId> {
        let pairs = self.sharing.range((exporter, AccountId(0))..=(exporter, AccountId(u32::MAX)));
        pairs.map(|(&(_, importer), _)| importer)
    }

    fn is_in_force(&self, importer: &str, import: &config::Import) -> bool {
        let exporter = self.sublist.find_account(&import.account).and_then(|id| self.config_of(id));
        exporter.is_some_and(|exporter| import.check_access(importer, &exporter.exports).is_ok())
    }

    /// The trie already reflects these changes. A shard that has yet to apply them ignores the new imports.
    pub fn take_changes(&mut self) -> AccountChanges {
        std::mem::take(&mut self.changes)
    }

    /// Makes the accounts those of the config. It leaves alone each one that is as it was.
    pub fn configure(&mut self, config: &Config) {
        let accounts = &config.access.accounts;
        let kept: HashSet<_> = accounts.iter().map(|account| self.sublist.account_id(&account.name)).collect();
        let gone: Vec<_> = self.configs.keys().copied().filter(|id| !kept.contains(id)).collect();
        gone.into_iter().for_each(|id| self.remove(id));
        self.set_domain(config.jetstream.as_ref().and_then(|jetstream| jetstream.domain.as_deref()));
        self.ranks.clear();
        self.insert(accounts);
    }

    /// Adds each of these accounts, or replaces the one with its name.
    pub fn insert<'a>(&mut self, configs: impl IntoIterator<Item = &'a config::Account>) {
        // Imports are followed in the order of their ids. With every exporter in place first, that is the config's order.
        let replaced: Vec<_> = configs.into_iter().filter_map(|config| self.replace(config)).collect();
        replaced.into_iter().for_each(|(id, before)| self.update_imports(id, before.as_ref()));
    }

    /// Puts an account in the table, without its imports. Returns its id and its earlier config, unless nothing has changed.
    fn replace(&mut self, config: &config::Account) -> Option<(AccountId, Option<config::Account>)> {
        let id = self.sublist.account_id(&config.name);
        self.ranks.entry(id).or_insert(self.next_rank);
        self.next_rank += 1;
        if self.configs.get(&id) == Some(config) {
            return None;
        }
        self.extend_table_to(id);
        let account = self.build(id, config);
        self.record(TableChange::SetAccount(id, Arc::new(account)));
        Some((id, self.configs.insert(id, config.clone())))
    }

    fn build(&self, id: AccountId, config: &config::Account) -> Account {
        let mut account = Account::new(config, self.domain.as_deref(), self.table.find(id));
        self.default_domains.get(&config.name).inspect(|domain| account.mappings.add_default_domain(domain));
        account
    }

    /// Removes an account, if it exists. Its imports end, and so do those from it.
    pub fn remove(&mut self, id: AccountId) {
        let Some(before) = self.configs.remove(&id) else { return };
        self.ranks.remove(&id);
        self.record(TableChange::SetAccount(id, Arc::new(Account::absent(&before.name, self.table.find(id)))));
        self.update_imports(id, Some(&before));
    }

    /// Every account has mappings for the domain, so this alone rebuilds them all.
    fn set_domain(&mut self, domain: Option<&str>) {
        if self.domain.as_deref() != domain {
            self.domain = domain.map(Into::into);
            let rebuilt = |(&id, config)| (id, Arc::new(self.build(id, config)));
            let accounts: Vec<_> = self.configs.iter().map(rebuilt).collect();
            accounts.into_iter().for_each(|(id, account)| self.record(TableChange::SetAccount(id, account)));
        }
    }

    fn record(&mut self, change: TableChange) {
        if let TableChange::SetAccount(id, account) = &change {
            let sources = |account: &Account, is_on| {
                account.mappings.for_each_source(|source| self.sublist.set_alias(*id, source, is_on));
            };
            sources(account, true);
            self.table.find(*id).into_iter().for_each(|before| sources(before, false));
        }
        self.table.record(change, &mut self.changes);
    }

    /// Gives every id up to this one a place in the table, and its entry for responses in the trie.
    fn extend_table_to(&mut self, last: AccountId) {
        let responses = format!("{}*", self.table.response_prefix());
        for id in (self.table.next_id().0..=last.0).map(AccountId) {
            self.record(TableChange::SetAccount(id, Arc::new(Account::absent(&self.sublist.account_name(id), None))));
            self.sublist.subscribe(id, responses.as_bytes(), Target::of_account(SubId::RESPONSES));
        }
    }

    /// Call when an account has come, changed or gone. Updates what it imports, and what others import from it.
    fn update_imports(&mut self, id: AccountId, before: Option<&config::Account>) {
        let config = self.configs.get(&id);
        let have_exports_changed = before.map(|before| &before.exports) != config.map(|config| &config.exports);
        let (before, mut wanted) = (self.imports_by_exporter(before), self.imports_by_exporter(config));
        self.changes.note_affected(id);
        for exporter in before.into_keys().filter(|exporter| !wanted.contains_key(exporter)) {
            if let Some(ended) = self.sharing.remove(&(exporter, id)) {
                self.changes.note_affected(exporter);
                self.end_imports(ended.in_force);
            }
        }
        wanted.retain(|&exporter, wanted| self.sharing.get(&(exporter, id)).is_none_or(|old| old.wanted != *wanted));
        let mut stale = Vec::new();
        for (exporter, wanted) in wanted {
            self.sharing.entry((exporter, id)).or_default().wanted = wanted;
            stale.push((exporter, id));
        }
        let imports = self.configs.get(&id).map_or(&[][..], |config| &config.imports);
        let mut first_imports = HashMap::new();
        for (position, import) in imports.iter().enumerate() {
            first_imports.entry(self.sublist.account_id(&import.account)).or_insert(position);
        }
        stale.sort_by_key(|(exporter, _)| first_imports.get(exporter).copied().unwrap_or(usize::MAX));
        if have_exports_changed {
            stale.extend(self.importers_from(id).map(|importer| (id, importer)));
        }
        stale.into_iter().for_each(|(exporter, importer)| self.rebuild_imports(exporter, importer));
    }

    /// An account that exists has an entry for the system account, whose built-in services it imports unasked.
    fn imports_by_exporter(&self, config: Option<&config::Account>) -> BTreeMap<AccountId, Vec<config::Import>> {
        let Some(config) = config else { return BTreeMap::new() };
        let mut imports = BTreeMap::from_iter(self.table.system_account().map(|system| (system, Vec::new())));
        for import in &config.imports {
            imports.entry(self.sublist.account_id(&import.account)).or_default().push(import.clone());
        }
        imports
    }

    /// Puts in force what the importer wants and the exporter allows. An import that stays keeps its id.
    fn rebuild_imports(&mut self, exporter: AccountId, importer: AccountId) {
        self.changes.note_affected(exporter);
        self.changes.note_affected(importer);
        let mut sharing = self.sharing.remove(&(exporter, importer)).unwrap_or_default();
        let mut before = std::mem::take(&mut sharing.in_force);
        for candidate in self.allowed_imports(exporter, importer, &sharing.wanted) {
            if sharing.in_force.contains_key(&candidate.key) {
                continue;
            }
            let index = before.remove(&candidate.key).unwrap_or_else(|| self.begin_import(&candidate.key));
            let id = self.import_ids[index];
            sharing.in_force.insert(candidate.key.clone(), index);
            if !candidate.key.is_service {
                let subjects = [&*candidate.key.filter, &candidate.key.filter_there];
                let import = StreamImport::new(exporter, subjects, candidate.transform());
                self.sublist.set_stream_import(importer, id, Some(import));
            }
            self.record(TableChange::SetImport(id, Arc::new(candidate.numbered(id, index))));
        }
        self.end_imports(before);
        self.sharing.insert((exporter, importer), sharing);
    }

    fn allowed_imports(&self, exporter: AccountId, importer: AccountId, wanted: &[config::Import]) -> Vec<Candidate> {
        let Some(config::Account { exports, .. }) = self.configs.get(&exporter) else { return Vec::new() };
        let name = self.table.name_of(importer);
        let allowed = wanted.iter().filter(|import| import.check_access(name, exports).is_ok());
        let mut candidates: Vec<_> =
            allowed.map(|import| Candidate::configured(import, exports, importer, exporter)).collect();
        if self.table.system_account() == Some(exporter) {
            candidates.extend(Candidate::from_system(name, importer, exporter));
        }
        candidates
    }

    /// Enters a new import in the trie, and returns its index.
    fn begin_import(&mut self, key: &ImportKey) -> usize {
        self.last_import_id.0 =
            self.last_import_id.0.checked_add(1).expect("a broker has under 2^32 imports in its life");
        let entry = Target::of_account(SubId::of_import(self.last_import_id));
        self.sublist.subscribe(key.from, key.filter.as_bytes(), entry);
        if key.is_service {
            self.sublist.set_alias(key.from, key.filter.as_bytes(), true);
        }
        self.import_ids.insert(self.last_import_id)
    }

    fn end_imports(&mut self, imports: HashMap<ImportKey, usize>) {
        for (key, index) in imports {
            let id = self.import_ids.remove(index);
            self.sublist.unsubscribe(key.from, key.filter.as_bytes(), Target::of_account(SubId::of_import(id)));
            match self.table.import(id) {
                Some(import) if !key.is_service => self.sublist.set_stream_import(import.to, id, None),
                _ => self.sublist.set_alias(key.from, key.filter.as_bytes(), false),
            }
            self.record(TableChange::RemoveImport(id));
        }
    }
}
