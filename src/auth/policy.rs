//! One config's users and accounts, in the form in which shards consult them.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::login::Logins;
use super::permissions::Permissions;
use crate::accounts::account::Account;
use crate::accounts::imports::Imports;
use crate::base::ids::{AccountId, ClientId, SubId};
use crate::config::Config;
use crate::sublist::{Sublist, Target};

/// As many as nats-server sends.
const NONCE_BYTES: usize = 11;

/// Whom a connection has logged in as.
pub struct User {
    /// A name or a public nkey; empty for a token.
    pub name: String,
    /// How the log names it, such as `ORDERS/user:ann`. It holds no secret.
    pub label: String,
    pub account: AccountId,
    pub permissions: Option<Permissions>,
}

pub struct Policy {
    pub system_account: Option<AccountId>,
    pub logins: Logins,
    pub imports: Imports,
    /// Starts every reply subject that stands in for another account's.
    pub response_prefix: String,
    /// By id. One that a reload has removed stays, with no user and no import.
    accounts: Vec<Account>,
    nonce_key: hmac::Key,
}

impl Policy {
    /// It changes no route: [`Policy::subscribe`] does.
    pub fn new(config: &Config, sublist: &Sublist, before: Option<&Self>) -> Self {
        let access = &config.access;
        let domain = config.jetstream.as_ref().and_then(|jetstream| jetstream.domain.as_deref());
        let settings: hashbrown::HashMap<_, _> =
            access.accounts.iter().map(|account| (sublist.account_id(&account.name), account)).collect();
        let account = |id: AccountId| {
            let (removed, before) = (crate::config::Account::named(&sublist.account_name(id)), before);
            let before = before.and_then(|before| before.accounts.get(id.index()));
            Account::new(settings.get(&id).copied().unwrap_or(&removed), domain, before)
        };
        let count = settings.keys().map(|id| id.index() + 1).chain(before.map(|it| it.accounts.len())).max();
        let new_prefix =
            || format!("_R_.{}.", std::iter::repeat_with(fastrand::alphanumeric).take(6).collect::<String>());
        Self {
            system_account: access.system_account.as_deref().map(|name| sublist.account_id(name)),
            logins: Logins::new(config, sublist, before.map(|before| &before.logins)),
            imports: Imports::new(access, sublist, before.map_or(&Imports::default(), |before| &before.imports)),
            response_prefix: before.map_or_else(new_prefix, |before| before.response_prefix.clone()),
            accounts: (0..count.unwrap_or(1) as u32).map(AccountId).map(account).collect(),
            nonce_key: before.map_or_else(new_nonce_key, |before| before.nonce_key.clone()),
        }
    }

    /// Makes the trie hold this policy's crossings in place of those `before`.
    pub fn subscribe(&self, sublist: &Sublist, before: Option<&Self>) {
        let responses = format!("{}*", self.response_prefix);
        for index in before.map_or(0, |before| before.accounts.len())..self.accounts.len() {
            sublist.subscribe(AccountId(index as u32), responses.as_bytes(), Target::of_account(SubId::RESPONSES));
        }
        self.imports.subscribe(sublist, before.map_or(&Imports::default(), |before| &before.imports));
    }

    /// `None` for one that only the store names, or that is newer than this policy.
    #[inline]
    pub fn find_account(&self, id: AccountId) -> Option<&Account> {
        self.accounts.get(id.index())
    }

    /// Empty for an account that `find_account` does not find.
    pub fn name_of(&self, id: AccountId) -> &str {
        self.find_account(id).map_or("", |account| &account.name)
    }

    /// The id must come from this policy or an earlier one, as a connection's does.
    #[inline]
    pub fn account(&self, id: AccountId) -> &Account {
        &self.accounts[id.index()]
    }

    /// What a client signs to prove its nkey. Nobody can foresee it, and no other connection gets the same.
    pub fn nonce(&self, client: ClientId) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(&hmac::sign(&self.nonce_key, &client.0.to_le_bytes()).as_ref()[..NONCE_BYTES])
    }
}

/// It comes straight from the kernel, because AWS-LC's generator takes tens of milliseconds to seed at its first use.
fn new_nonce_key() -> hmac::Key {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).expect("Linux has getrandom");
    hmac::Key::new(hmac::HMAC_SHA256, &secret)
}
