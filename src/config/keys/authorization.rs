//! The `authorization` block, lists of users, and trusted proxies.

use std::collections::HashSet;
use std::time::Duration;

use super::{Draft, permissions};
use crate::config::error::quote;
use crate::config::reader::{Block, Located, Outcome, Reader, block, key, nest, refused};
use crate::config::settings::access::{Access, Credential, GLOBAL_ACCOUNT, Login, Permissions, Secret, User};
use crate::config::unsupported::AUTH_CALLOUT;
use crate::config::value::{Entry, Value};

const CONNECTION_TYPES: [&str; 7] =
    ["STANDARD", "WEBSOCKET", "LEAFNODE", "LEAFNODE_WS", "MQTT", "MQTT_WS", "IN_PROCESS"];

/// A listener's single user or token. Whatever is empty was not given.
#[derive(Default)]
pub struct Credentials {
    pub user: String,
    pub password: Secret,
    pub token: Secret,
    pub timeout: Option<Duration>,
}

impl Credentials {
    pub fn is_shared_login(&self) -> bool {
        !self.user.is_empty() || !self.token.0.is_empty()
    }

    /// nats-server drops such a password, and lets everybody in if nothing else asks for a login.
    pub fn is_password_alone(&self) -> bool {
        !self.password.0.is_empty() && !self.is_shared_login()
    }

    pub fn fill(self, login: &mut Login) {
        login.user = (!self.user.is_empty()).then_some((self.user, self.password));
        login.token = (!self.token.0.is_empty()).then_some(self.token);
        login.timeout = self.timeout;
    }
}

#[derive(Default)]
pub struct Authorization {
    pub login: Credentials,
    is_given: bool,
    users: Option<Vec<Located<User>>>,
    default_permissions: Option<Permissions>,
    proxy_required: bool,
}

#[rustfmt::skip]
pub static BLOCK: Block<Authorization> = block("authorization", &[
    key(&["user", "username"], |a, v| v.secret().map(|name| a.login.user = name.0)),
    key(&["password", "pass"], |a, v| v.secret().map(|password| a.login.password = password)),
    key(&["token"], |a, v| v.secret().map(|token| a.login.token = token)),
    key(&["timeout"], |a, v| v.timeout().map(|time| a.login.timeout = time)),
    nest(&["users"], |r, a, e| users(r, e).map(|users| a.users = Some(users))),
    nest(&["default_permissions", "default_permission", "permissions"], |r, a, e| {
        permissions::read(r, e).map(|permissions| a.default_permissions = Some(permissions))
    }),
    key(&["proxy_required"], |a, v| v.boolean().map(|on| a.proxy_required = on)),
    refused(&["auth_callout", "auth_hook"], AUTH_CALLOUT),
]);

pub fn read(reader: &mut Reader, draft: &mut Draft, entry: &Entry) -> Outcome {
    draft.authorization = Authorization { is_given: true, ..reader.read(&BLOCK, entry)? };
    Ok(())
}

impl Authorization {
    pub fn check_file(&self, accounts_have_users: bool, reader: &mut Reader) {
        let (has_user, has_token) = (!self.login.user.is_empty(), !self.login.token.0.is_empty());
        if has_token && (has_user || !self.login.password.0.is_empty()) {
            reader.blame("authorization", "token", "a token cannot be combined with a user and password");
        } else if (has_user || has_token) && (self.users.is_some() || accounts_have_users) {
            let key = if has_user { "user" } else { "token" };
            reader.blame("authorization", key, "it cannot be combined with a list of users, here or in an account");
        }
    }

    /// Adds its users to those of the accounts.
    pub fn finish(self, access: &mut Access, users: &mut Vec<Located<User>>, reader: &mut Reader) {
        let mut own_users = self.users.unwrap_or_default();
        if own_users.is_empty() && self.default_permissions.is_some() {
            let origin = reader.origin("authorization", "default_permissions").expect("it was read");
            let text = "they bind nobody: as in nats-server, they apply only to the users listed in the same block";
            reader.warnings.push(origin.about("default_permissions", text));
        }
        permissions::apply_default(&mut own_users, self.default_permissions.as_ref(), reader);
        own_users.append(users);
        check_names(&own_users, reader);
        access.users = own_users.into_iter().map(|user| user.value).collect();
        if self.login.is_password_alone() {
            let is_flag = reader.origin("flags", "pass").is_some();
            let (block, key) = if is_flag { ("flags", "pass") } else { ("authorization", "password") };
            if access.users.is_empty() {
                reader.blame(block, key, "a password needs a user, or everybody would be let in");
            } else {
                reader.idle.insert("a password without a user".into());
            }
        }
        self.login.fill(&mut access.login);
        (access.has_authorization_block, access.proxy_required) = (self.is_given, self.proxy_required);
        if let Err(cause) = check_no_auth_user(&access.login, access) {
            reader.blame("", "no_auth_user", &cause);
        }
    }
}

fn check_names(users: &[Located<User>], reader: &mut Reader) {
    let mut seen = HashSet::new();
    for user in users.iter().filter(|user| !seen.insert(&user.value.name)) {
        reader.problems.push(user.origin.about("users", &format!("{} is a user twice", quote(&user.value.name))));
    }
}

pub fn check_no_auth_user(login: &Login, access: &Access) -> Result<(), String> {
    match &login.no_auth_user {
        Some(name) if access.users.iter().all(|user| user.name != *name) => {
            Err(format!("{} is not in a list of users", quote(name)))
        }
        _ => Ok(()),
    }
}

#[derive(Default)]
pub struct UserDraft {
    name: String,
    password: Secret,
    nkey: Option<String>,
    permissions: Option<Permissions>,
    connection_types: Vec<String>,
    proxy_required: bool,
}

#[rustfmt::skip]
pub static USER: Block<UserDraft> = block("users", &[
    key(&["user", "username"], |u, v| v.secret().map(|name| u.name = name.0)),
    key(&["password", "pass"], |u, v| v.secret().map(|password| u.password = password)),
    key(&["nkey"], |u, v| match v.secret()?.0.is_empty() {
        true => Ok(()),
        false => public_nkey(v, "U").map(|key| u.nkey = Some(key)),
    }),
    nest(&["permissions", "permission", "authorization"], |r, u, e| {
        permissions::read(r, e).map(|permissions| u.permissions = Some(permissions))
    }),
    key(&["allowed_connection_types", "connection_types", "clients"], connection_types),
    key(&["proxy_required"], |u, v| v.boolean().map(|on| u.proxy_required = on)),
]);

/// Reads a list of users, who are in `$G` until they are moved.
pub fn users(reader: &mut Reader, entry: &Entry) -> Outcome<Vec<Located<User>>> {
    let mut users = Vec::new();
    reader.each_member(entry, |reader, member| {
        let UserDraft { name, password, nkey, permissions, connection_types, proxy_required } =
            reader.read(&USER, member)?;
        let (name, credential) = match nkey {
            None if name.is_empty() => return Err("an entry needs a user or an nkey".into()),
            None => (name, Credential::Password(password)),
            Some(nkey) if name.is_empty() && password.0.is_empty() => (nkey, Credential::Nkey),
            Some(_) => return Err("an entry with an nkey takes no user or password".into()),
        };
        let account = GLOBAL_ACCOUNT.into();
        users.push(member.place(User { name, credential, account, permissions, connection_types, proxy_required }));
        Ok(())
    })?;
    Ok(users)
}

fn connection_types(user: &mut UserDraft, value: &Value) -> Result<(), String> {
    let given = value.texts()?;
    if let Some(name) = given.iter().find(|name| !CONNECTION_TYPES.iter().any(|known| known.eq_ignore_ascii_case(name)))
    {
        return Err(format!("{} is not one of {}", quote(name), CONNECTION_TYPES.join(", ")));
    }
    let named = CONNECTION_TYPES.into_iter().filter(|known| given.iter().any(|name| known.eq_ignore_ascii_case(name)));
    user.connection_types = named.map(Into::into).collect();
    Ok(())
}

/// A public nkey that starts with `prefix`. What is refused is not repeated, for it may be the seed.
pub fn public_nkey(value: &Value, prefix: &str) -> Result<String, String> {
    let Secret(text) = value.secret()?;
    match nkeys::from_public_key(&text) {
        Ok(_) if text.starts_with(prefix) => Ok(text),
        Ok(_) => Err(format!("this public nkey is of another kind than those that start with {prefix}")),
        Err(_) if text.starts_with('S') => Err("this looks like a secret seed; give its public nkey".into()),
        Err(_) => Err("this is not a valid public nkey".into()),
    }
}

pub static PROXIES: Block<Vec<String>> = block("proxies", &[nest(&["trusted"], trusted_proxies)]);

pub static PROXY: Block<Option<String>> =
    block("proxies.trusted", &[key(&["key", "public_key"], |key, v| public_nkey(v, "").map(|text| *key = Some(text)))]);

fn trusted_proxies(reader: &mut Reader, keys: &mut Vec<String>, entry: &Entry) -> Outcome {
    reader.each_member(entry, |reader, member| {
        keys.push(reader.read(&PROXY, member)?.ok_or("an entry needs a key")?);
        Ok(())
    })
}
