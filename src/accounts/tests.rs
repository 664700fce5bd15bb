//! The table under single changes, as the trie and a shard's copy see them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::base::ids::{AccountId, EntryKind, ImportId, ShardId};
use crate::config::{self, Config, read_in_memory};
use crate::sublist::{Resolver, Sublist};

const EXPORTER: &str = "E: {exports: [{stream: news}, {service: ask}]}";
const IMPORTER: &str = "I: {imports: [{stream: {account: E, subject: news}}, {service: {account: E, subject: ask}}]}";

fn config(accounts: &[&str]) -> Config {
    read_in_memory(format!("accounts {{\n{}\n}}", accounts.join("\n")).as_bytes()).unwrap()
}

fn account(config: &Config, name: &str) -> config::Account {
    config.access.accounts.iter().find(|account| account.name == name).unwrap().clone()
}

struct Broker {
    accounts: Accounts,
    sublist: Arc<Sublist>,
    /// One shard's copy.
    copy: AccountTable,
}

impl Broker {
    fn new(config: &Config) -> Self {
        let sublist = Arc::new(Sublist::new(1));
        let accounts = Accounts::new(config, Arc::clone(&sublist));
        Self { copy: accounts.table().clone(), accounts, sublist }
    }

    fn id(&self, name: &str) -> AccountId {
        self.sublist.account_id(name)
    }

    fn change(&mut self, change: impl FnOnce(&mut Accounts)) -> AccountChanges {
        change(&mut self.accounts);
        let changes = self.accounts.take_changes();
        self.copy.apply(&changes);
        changes
    }

    fn insert(&mut self, account: &config::Account) -> AccountChanges {
        self.change(|accounts| accounts.insert([account]))
    }

    fn remove(&mut self, name: &str) -> AccountChanges {
        let id = self.id(name);
        self.change(|accounts| accounts.remove(id))
    }

    /// The imports that the trie has for a subject. The copy must have each of them.
    fn imports(&self, account: &str, subject: &str) -> Vec<ImportId> {
        let mut resolver = Resolver::new(ShardId(0), Arc::clone(&self.sublist));
        let entries = resolver.resolve(self.id(account), subject.as_bytes()).plain().iter();
        let ids: Vec<_> =
            entries.filter_map(|it| if let EntryKind::Import(id) = it.sub.kind() { Some(id) } else { None }).collect();
        assert!(ids.iter().all(|&id| self.copy.import(id).is_some()));
        ids
    }

    fn shared_between_e_and_i(&self) -> Vec<ImportId> {
        [self.imports("E", "news"), self.imports("I", "ask")].concat()
    }
}

#[test]
fn an_import_is_in_force_only_while_its_exporter_exists_and_allows_it() {
    let both = config(&[EXPORTER, IMPORTER]);
    let mut broker = Broker::new(&config(&["X: {}"]));
    broker.insert(&account(&both, "I"));
    assert_eq!(broker.shared_between_e_and_i(), []);

    let mut exporter = account(&both, "E");
    broker.insert(&exporter);
    let [news, ask] = broker.shared_between_e_and_i()[..] else { panic!("both imports should have begun") };

    exporter.exports[1].accounts = vec!["X".into()];
    broker.insert(&exporter);
    assert_eq!(broker.shared_between_e_and_i(), [news]);
    assert!(broker.copy.import(ask).is_none());

    broker.remove("E");
    assert_eq!(broker.shared_between_e_and_i(), []);
    broker.insert(&account(&both, "E"));
    let again = broker.shared_between_e_and_i();
    assert!(again.len() == 2 && !again.contains(&news) && !again.contains(&ask), "an id is never reused");
}

#[test]
fn an_import_that_stays_keeps_its_id_and_takes_the_new_settings_of_its_export() {
    let both = config(&[EXPORTER, IMPORTER]);
    let (mut broker, mut exporter) = (Broker::new(&both), account(&both, "E"));
    let before = broker.shared_between_e_and_i();
    exporter.exports[1].response_threshold = Some(Duration::from_secs(7));
    let changes = broker.insert(&exporter);
    assert_eq!(broker.shared_between_e_and_i(), before);
    let service = broker.copy.import(before[1]).unwrap().service.as_ref().unwrap();
    assert_eq!(service.response_threshold, Duration::from_secs(7));
    assert!(!changes.affect_any_connection());
}

#[test]
fn a_change_to_one_account_rebuilds_no_other() {
    let others: Vec<_> = (0..200).map(|number| IMPORTER.replacen('I', &format!("I{number}"), 1)).collect();
    let mut config = config(&[EXPORTER, IMPORTER, &others.join("\n")]);
    let mut broker = Broker::new(&config);
    assert_eq!(broker.change(|accounts| accounts.configure(&config)).len(), 0);

    let (before, changed, other) = (broker.copy.clone(), broker.id("I"), broker.id("I7"));
    config.access.accounts.iter_mut().find(|account| account.name == "I").unwrap().limits.max_connections = Some(1);
    let changes = broker.change(|accounts| accounts.configure(&config));
    assert_eq!(changes.len(), 1);
    assert!(changes.affect_connections_of(changed) && !changes.affect_connections_of(other));
    assert!(std::ptr::eq(before.get(other), broker.copy.get(other)));

    // The account, its own two imports and the system account's four.
    assert_eq!(broker.remove("I").len(), 7);
    assert_eq!(broker.imports("E", "news").len(), 200);
}

#[test]
fn connections_stay_counted_while_their_account_is_replaced_or_absent() {
    let limited = config(&["A: {limits: {max_conn: 1}}"]);
    let mut broker = Broker::new(&limited);
    let id = broker.id("A");
    let permit = broker.copy.get(id).take_permit().unwrap();
    assert!(broker.remove("A").affect_connections_of(id));
    assert!(!broker.copy.get(id).exists);
    broker.insert(&account(&limited, "A"));
    assert!(broker.copy.get(id).take_permit().is_none());
    drop(permit);
    assert!(broker.copy.get(id).take_permit().is_some());
}

#[test]
fn any_history_of_changes_ends_where_a_fresh_start_would() {
    const NAMES: [&str; 4] = ["A", "B", "C", "D"];
    const SUBJECTS: [&str; 4] = ["news", "ask", "x.news", "$SYS.REQ.USER.INFO"];
    let both = config(&[EXPORTER, IMPORTER]);
    let (exports, imports) = (account(&both, "E").exports, account(&both, "I").imports);
    // Where each subject leads from each account, and which export it passes.
    let paths = |broker: &Broker| {
        let (mut paths, mut indexes) = (BTreeSet::new(), BTreeSet::new());
        for (name, subject) in NAMES.iter().flat_map(|name| SUBJECTS.map(|subject| (name, subject))) {
            for import in broker.imports(name, subject).into_iter().map(|id| broker.copy.import(id).unwrap()) {
                let service = import.service.as_ref();
                assert!(service.is_none_or(|service| indexes.insert(service.index)), "two imports share an index");
                let to = broker.copy.name_of(import.to).to_owned();
                assert!(paths.insert((name, subject, to, service.map(|service| service.export.place))));
            }
        }
        paths
    };
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut config = Config::default();
        let mut broker = Broker::new(&config);
        for _ in 0..30 {
            let mut new = config::Account::named(rng.choice(NAMES).unwrap());
            config.access.accounts.retain(|account| account.name != new.name);
            if rng.u8(..4) == 0 {
                broker.remove(&new.name);
            } else {
                new.exports = exports.iter().filter(|_| rng.bool()).cloned().collect();
                for (name, import) in NAMES.iter().flat_map(|name| imports.iter().map(move |import| (name, import))) {
                    new.imports
                        .extend(rng.bool().then(|| config::Import { account: (*name).into(), ..import.clone() }));
                }
                broker.insert(&new);
                config.access.accounts.push(new);
            }
            assert_eq!(paths(&broker), paths(&Broker::new(&config)), "seed {seed}");
        }
    }
}

#[test]
fn accounts_are_listed_in_the_configs_order_and_then_as_they_were_added() {
    let listed = |broker: &Broker| {
        let names = broker.accounts.list().into_iter().map(|(_, account)| account.name.as_str());
        names.filter(|name| !name.starts_with('$')).collect::<String>()
    };
    let first = config(&["A: {}", "B: {}", "C: {}"]);
    let mut broker = Broker::new(&first);
    broker.remove("A");
    assert_eq!(listed(&broker), "BC");
    broker.insert(&account(&first, "A"));
    broker.insert(&account(&config(&["B: {limits: {max_connections: 1}}"]), "B"));
    assert_eq!(listed(&broker), "BCA");
    broker.change(|accounts| accounts.configure(&config(&["C: {}", "A: {}", "B: {}"])));
    assert_eq!(listed(&broker), "CAB");
}

#[test]
fn a_change_affects_the_accounts_at_both_ends_of_its_imports_and_no_other() {
    let mut broker = Broker::new(&config(&[EXPORTER, IMPORTER, "X: {}"]));
    let [exporter, importer, other] = ["E", "I", "X"].map(|name| broker.id(name));
    let leaving = |broker: &Broker, id| -> Vec<_> {
        broker.accounts.imports_leaving(id).iter().map(|(name, import)| format!("{name} {}", import.subject)).collect()
    };
    assert_eq!([leaving(&broker, exporter), leaving(&broker, importer)], [["I news"], ["I ask"]]);
    let affected: Vec<_> = broker.remove("E").affected().collect();
    assert!(affected.contains(&exporter) && affected.contains(&importer) && !affected.contains(&other));
    assert!(leaving(&broker, exporter).is_empty() && leaving(&broker, importer).is_empty());
}
