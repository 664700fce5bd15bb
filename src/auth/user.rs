//! Whom a connection has logged in as.

use super::permissions::Permissions;
use crate::base::ids::AccountId;

pub struct User {
    /// A name or a public nkey; empty for a token, and for a leaf node that needed no login.
    pub name: String,
    /// How the log names the user, such as `ORDERS/user:ann`. It holds no secret.
    pub label: String,
    pub account: AccountId,
    pub permissions: Option<Permissions>,
}
