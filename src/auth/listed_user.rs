//! A user of the config, in the form in which logins are judged.

use std::sync::Arc;

use super::password::Password;
use super::permissions::Permissions;
use super::user::User;
use crate::config::{self, Credential, Secret};
use crate::sublist::Sublist;

/// The ways in that a user's `allowed_connection_types` can close.
pub const CONNECTION_TYPES: [&str; 4] = ["STANDARD", "WEBSOCKET", "LEAFNODE", "LEAFNODE_WS"];

pub struct ListedUser {
    /// What the rest was made from.
    pub config: config::User,
    pub user: Arc<User>,
    /// `None` for an nkey.
    pub password: Option<Arc<Password>>,
    /// Which of `CONNECTION_TYPES` are open to the user.
    pub listeners: [bool; CONNECTION_TYPES.len()],
}

impl ListedUser {
    /// Returns `before` itself if nothing about the user has changed.
    pub fn new(config: &config::User, sublist: &Sublist, before: Option<&Arc<Self>>) -> Arc<Self> {
        if let Some(same) = before.filter(|before| before.config == *config) {
            return Arc::clone(same);
        }
        let (kind, password) = match &config.credential {
            Credential::Password(secret) => {
                ("user", Some(password(secret, before.and_then(|it| it.password.as_ref()))))
            }
            Credential::Nkey => ("nkey", None),
        };
        let user = User {
            name: config.name.clone(),
            label: format!("{}/{kind}:{}", config.account, config.name),
            account: sublist.account_id(&config.account),
            permissions: config.permissions.as_ref().map(Permissions::new),
        };
        let types = &config.connection_types;
        let listeners = CONNECTION_TYPES.map(|kind| types.is_empty() || types.iter().any(|it| it == kind));
        Arc::new(Self { config: config.clone(), user: Arc::new(user), password, listeners })
    }
}

/// A hash that a reload leaves alone keeps what is known about it.
pub fn password(secret: &Secret, before: Option<&Arc<Password>>) -> Arc<Password> {
    before.filter(|before| before.is_hash(secret)).cloned().unwrap_or_else(|| Arc::new(Password::new(secret)))
}
