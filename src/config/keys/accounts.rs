//! The `accounts` block, and the choice of the system account.

use std::collections::HashSet;

use super::server::positive;
use super::sharing::{self, Sharing};
use super::{authorization, import_checks, jetstream, mappings, permissions};
use crate::config::error::quote;
use crate::config::reader::{Block, Located, Outcome, Reader, block, idle, key, nest};
use crate::config::settings::Config;
use crate::config::settings::access::{
    Account, AccountJetStream, AccountLimits, DEFAULT_SYSTEM_ACCOUNT, GLOBAL_ACCOUNT, Mapping, Permissions,
    SampledReports, User,
};
use crate::config::units;
use crate::config::value::{Entry, Value};

/// A name is part of the subjects of the account's events, and of its directory's name.
const NAME_BYTES_MAX: usize = 255;

#[derive(Default)]
pub struct Accounts {
    pub system: Option<String>,
    pub no_system: bool,
    pub global_mappings: Vec<Mapping>,
    listed: Vec<Located<AccountDraft>>,
}

#[derive(Default)]
pub struct AccountDraft {
    account: Account,
    users: Vec<Located<User>>,
    default_permissions: Option<Permissions>,
    sharing: Sharing,
}

impl Accounts {
    pub fn has_users(&self) -> bool {
        self.listed.iter().any(|draft| !draft.value.users.is_empty())
    }

    /// Reads a map of accounts, or an array of their names.
    pub fn read(&mut self, reader: &mut Reader, entry: &Entry) -> Outcome {
        let mut seen = HashSet::new();
        let mut add = |name: &str, mut draft: AccountDraft, entry: &Entry| {
            if name == GLOBAL_ACCOUNT {
                return Err("this name is kept for the global account".into());
            } else if !(1..=NAME_BYTES_MAX).contains(&name.len()) || name.contains(char::is_control) {
                return Err(format!("a name has 1 to {NAME_BYTES_MAX} bytes, and no control characters").into());
            } else if !seen.insert(name.to_owned()) {
                return Err(format!("{} is listed twice", quote(name)).into());
            }
            draft.account.name = name.into();
            self.listed.push(entry.place(draft));
            Ok(())
        };
        if let Value::Array(_) = *entry.value {
            return reader.each_member(entry, |_, member| add(member.value.text()?, AccountDraft::default(), member));
        }
        reader.each_entry(entry, |reader, entry| match entry.is_variable {
            true => Ok(()),
            false => add(&entry.key, reader.read(&ACCOUNT, entry)?, entry),
        })
    }

    /// Gives the accounts' users.
    pub fn finish(self, config: &mut Config, reader: &mut Reader) -> Vec<Located<User>> {
        let mut accounts = vec![Account { mappings: self.global_mappings, ..Account::named(GLOBAL_ACCOUNT) }];
        let (mut all_users, mut all_sharing) = (Vec::new(), vec![Sharing::default()]);
        let is_listed = |name: &str| self.listed.iter().any(|draft| draft.value.account.name == name);
        let has_default = is_listed(DEFAULT_SYSTEM_ACCOUNT);
        if let Some(name) = self.system.as_ref().filter(|&name| name != GLOBAL_ACCOUNT && !is_listed(name)) {
            reader.blame("", "system_account", &format!("{} is not one of the accounts", quote(name)));
        }
        // JetStream brings the system account back, as in nats-server.
        let wants_default = has_default || !self.no_system || config.jetstream.is_some();
        let system = self.system.or_else(|| wants_default.then(|| DEFAULT_SYSTEM_ACCOUNT.into()));
        for Located { value: AccountDraft { account, mut users, default_permissions, sharing }, origin } in self.listed
        {
            if config.jetstream.is_some() && account.jetstream.is_some() && system.as_ref() == Some(&account.name) {
                reader.problems.push(origin.about("accounts", "the system account cannot have JetStream"));
            }
            permissions::apply_default(&mut users, default_permissions.as_ref(), reader);
            users.iter_mut().for_each(|user| user.value.account.clone_from(&account.name));
            all_users.append(&mut users);
            all_sharing.push(sharing);
            accounts.push(account);
        }
        import_checks::connect(&mut accounts, all_sharing, system.is_some(), reader);
        if !has_default && system.as_deref() == Some(DEFAULT_SYSTEM_ACCOUNT) {
            accounts.push(Account::named(DEFAULT_SYSTEM_ACCOUNT));
        }
        (config.access.accounts, config.access.system_account) = (accounts, system);
        all_users
    }
}

#[rustfmt::skip]
pub static ACCOUNT: Block<AccountDraft> = block("accounts", &[
    nest(&["users"], |r, d, e| authorization::users(r, e).map(|users| d.users = users)),
    nest(&["default_permissions"], |r, d, e| permissions::read(r, e).map(|given| d.default_permissions = Some(given))),
    key(&["nkey"], |d, v| authorization::public_nkey(v, "A").map(|key| d.account.nkey = Some(key))),
    nest(&["exports"], |r, d, e| sharing::exports(r, e).map(|exports| d.sharing.exports = exports)),
    nest(&["imports"], |r, d, e| sharing::imports(r, e).map(|imports| d.sharing.imports = imports)),
    nest(&["mappings", "maps"], |r, d, e| mappings::read(r, &mut d.account.mappings, e)),
    nest(&["limits"], |r, d, e| r.fill(&LIMITS, &mut d.account.limits, e)),
    nest(&["jetstream"], account_jetstream),
    nest(&["msg_trace", "trace_dest"], message_trace),
]);

#[rustfmt::skip]
pub static LIMITS: Block<AccountLimits> = block("accounts.limits", &[
    key(&["max_connections", "max_conn"], |l, v| limit(v).map(|n| l.max_connections = n)),
    key(&["max_subscriptions", "max_subs"], |l, v| limit(v).map(|n| l.max_subscriptions = n)),
    key(&["max_payload", "max_pay"], |l, v| limit(v).map(|n| l.max_payload = n)),
    key(&["max_leafnodes", "max_leafs"], |l, v| limit(v).map(|n| l.max_leafnodes = n)),
]);

/// -1 is no limit, and 0 allows nothing.
fn limit(value: &Value) -> Result<Option<usize>, String> {
    if value.integer()? == -1 {
        return Ok(None);
    }
    value.count::<i32>()?;
    value.count().map(Some)
}

#[rustfmt::skip]
pub static JETSTREAM: Block<AccountJetStream> = block("accounts.jetstream", &[
    key(&["max_memory", "max_mem", "mem", "memory"], |j, v| jetstream::size(v).map(|n| j.max_memory = n)),
    key(&["max_store", "max_file", "max_disk", "store", "disk"], |j, v| jetstream::size(v).map(|n| j.max_store = n)),
    key(&["max_streams", "streams"], |j, v| positive(v).map(|n| j.max_streams = n)),
    key(&["max_consumers", "consumers"], |j, v| positive(v).map(|n| j.max_consumers = n)),
    key(&["max_ack_pending"], |j, v| positive(v).map(|n| j.max_ack_pending = n)),
    key(&["max_bytes_required", "max_stream_bytes", "max_bytes"], |j, v| v.boolean().map(|on| j.max_bytes_required = on)),
    key(&["memory_max_stream_bytes", "mem_max_stream_bytes"], |j, v| positive(v).map(|n| j.memory_max_stream_bytes = n)),
    key(&["store_max_stream_bytes", "disk_max_stream_bytes"], |j, v| positive(v).map(|n| j.store_max_stream_bytes = n)),
    idle(&["cluster_traffic"], |v| if v.text()?.is_empty() { Ok(()) } else { v.choice(&[("system", ()), ("owner", ())]) }),
]);

fn account_jetstream(reader: &mut Reader, draft: &mut AccountDraft, entry: &Entry) -> Outcome {
    draft.account.jetstream = match &*entry.value {
        Value::Map(_) => Some(reader.read(&JETSTREAM, entry)?),
        value => jetstream::is_enabled(value)?.then(AccountJetStream::default),
    };
    Ok(())
}

#[rustfmt::skip]
pub static MESSAGE_TRACE: Block<SampledReports> = block("msg_trace", &[
    key(&["dest"], |s, v| units::literal(v.text()?).map(|subject| s.subject = subject)),
    key(&["sampling"], |s, v| v.percent(1).map(|percent| s.percent = percent)),
]);

fn message_trace(reader: &mut Reader, draft: &mut AccountDraft, entry: &Entry) -> Outcome {
    draft.account.message_trace = sharing::sampled(reader, &MESSAGE_TRACE, entry)?;
    if draft.account.message_trace.is_none() {
        reader.idle.insert("msg_trace without a dest".into());
    }
    Ok(())
}
