//! One config's users and accounts, in the form in which shards consult them.

use crate::config::Config;
use crate::ids::AccountId;
use crate::routing::Router;

/// Whom a connection has logged in as.
pub struct User {
    /// A name or a public nkey; empty for a token.
    pub name: String,
    pub account: AccountId,
    pub permissions: Option<crate::config::Permissions>,
}

pub struct Policy {
    pub system_account: Option<AccountId>,
}

impl Policy {
    pub fn new(config: &Config, router: &Router) -> Self {
        config.access.accounts.iter().for_each(|account| _ = router.account_id(&account.name));
        Self { system_account: config.access.system_account.as_deref().map(|name| router.account_id(name)) }
    }
}
