//! The `leafnodes` block, apart from its remotes.

use std::collections::HashSet;
use std::time::Duration;

use super::authorization::{Credentials, public_nkey};
use super::leaf_remotes::{self, RemoteDraft};
use super::links::{self, ListenerDraft};
use super::{compression, server, tls};
use crate::config::error::quote;
use crate::config::reader::{Block, Located, Outcome, Reader, block, key, nest};
use crate::config::settings::access::{Access, Credential, GLOBAL_ACCOUNT, User};
use crate::config::settings::links::{Compression, Leafnodes, LinkListener};
use crate::config::source::Source;
use crate::config::value::{Entry, Value};

/// Older leaf nodes do not say what their version is.
const MIN_VERSION_MIN: [u32; 3] = [2, 8, 0];

#[derive(Default)]
pub struct LeafnodesDraft {
    settings: Leafnodes,
    listener: ListenerDraft,
    authorization: LoginDraft,
    compression: Option<Compression>,
    remotes: Vec<Located<RemoteDraft>>,
    dial_timeout: Option<Duration>,
}

#[rustfmt::skip]
pub static BLOCK: Block<LeafnodesDraft> = block("leafnodes", &[
    key(&["listen"], |d, v| d.listener.listen(v)),
    key(&["host", "net"], |d, v| v.text().map(|host| d.listener.host = host.into())),
    key(&["port"], |d, v| d.listener.set_port(v.integer()?)),
    key(&["advertise", "leafnode_advertise"], |d, v| server::advertised(v).map(|address| d.listener.advertise = address)),
    key(&["no_advertise"], |d, v| v.boolean().map(|on| d.listener.no_advertise = on)),
    nest(&["tls"], |r, d, e| tls::read(r, e).map(|tls| d.listener.tls = Some(tls))),
    nest(&["authorization"], authorization),
    key(&["min_version", "minimum_version"], |d, v| min_version(v).map(|version| d.settings.min_version = Some(version))),
    nest(&["compression"], |r, d, e| compression::of_leaves(r, e).map(|mode| d.compression = Some(mode))),
    key(&["isolate_leafnode_interest", "isolate"], |d, v| v.boolean().map(|on| d.settings.isolate = on)),
    nest(&["remotes"], |r, d, e| leaf_remotes::read(r, e).map(|remotes| d.remotes = remotes)),
    key(&["reconnect", "reconnect_delay", "reconnect_interval"], |d, v| {
        v.timeout().map(|time| d.settings.reconnect_interval = time)
    }),
    key(&["dial_timeout"], |d, v| v.timeout().map(|time| d.dial_timeout = time)),
    key(&["ping_interval"], |d, v| v.timeout().map(|time| d.settings.timeouts.ping_interval = time)),
    key(&["ping_max"], |d, v| server::positive(v).map(|n| d.settings.timeouts.ping_max = n)),
    key(&["write_deadline"], |d, v| v.timeout().map(|time| d.settings.timeouts.write_deadline = time)),
    key(&["write_timeout"], |d, v| server::link_write_timeout(v).map(|policy| d.settings.timeouts.write_timeout = policy)),
]);

/// The `authorization` block, or one of its users.
#[derive(Default)]
pub struct LoginDraft {
    login: Credentials,
    nkey: Option<String>,
    account: Option<String>,
    proxy_required: bool,
    users: Vec<Located<User>>,
}

#[rustfmt::skip]
pub static AUTHORIZATION: Block<LoginDraft> = block("leafnodes.authorization", &[
    key(&["user", "username"], |d, v| v.secret().map(|name| d.login.user = name.0)),
    key(&["password", "pass"], |d, v| v.secret().map(|password| d.login.password = password)),
    key(&["nkey"], |d, v| public_nkey(v, "U").map(|key| d.nkey = Some(key))),
    key(&["account"], |d, v| v.name().map(|name| d.account = name)),
    nest(&["users"], users),
    key(&["timeout"], |d, v| v.timeout().map(|time| d.login.timeout = time)),
    key(&["proxy_required"], |d, v| v.boolean().map(|on| d.proxy_required = on)),
]);

#[rustfmt::skip]
pub static USER: Block<LoginDraft> = block("leafnodes.authorization.users", &[
    key(&["user", "username"], |d, v| v.secret().map(|name| d.login.user = name.0)),
    key(&["password", "pass"], |d, v| v.secret().map(|password| d.login.password = password)),
    key(&["account"], |d, v| v.name().map(|name| d.account = name)),
    key(&["proxy_required"], |d, v| v.boolean().map(|on| d.proxy_required = on)),
]);

fn authorization(reader: &mut Reader, draft: &mut LeafnodesDraft, entry: &Entry) -> Outcome {
    let given = reader.read(&AUTHORIZATION, entry)?;
    links::check_login(&given.login)?;
    if !given.users.is_empty() && given.single_user().is_some() {
        return Err("a user or an nkey cannot be combined with a list of users".into());
    }
    draft.listener.login.timeout = given.login.timeout;
    draft.authorization = given;
    Ok(())
}

fn users(reader: &mut Reader, draft: &mut LoginDraft, entry: &Entry) -> Outcome {
    let mut seen = HashSet::new();
    reader.each_member(entry, |reader, member| {
        let user = reader.read(&USER, member)?.single_user().ok_or("an entry needs a user")?;
        if !seen.insert(user.name.clone()) {
            return Err(format!("{} is a user twice", quote(&user.name)).into());
        }
        draft.users.push(member.place(user));
        Ok(())
    })
}

impl LoginDraft {
    /// As in nats-server, a user hides an nkey.
    fn single_user(&self) -> Option<User> {
        let user = match self.login.user.as_str() {
            "" => links::link_user(self.nkey.clone()?, Credential::Nkey),
            name => links::link_user(name.into(), Credential::Password(self.login.password.clone())),
        };
        let account = self.account.as_deref().unwrap_or(GLOBAL_ACCOUNT).into();
        Some(User { account, proxy_required: self.proxy_required, ..user })
    }

    fn check_accounts(&self, access: &Access, reader: &mut Reader) {
        if let Some(cause) = self.account.as_ref().and_then(|name| links::check_account(access, name).err()) {
            reader.blame("leafnodes.authorization", "account", &cause);
        }
        for user in &self.users {
            if let Err(cause) = links::check_account(access, &user.value.account) {
                reader.problems.push(user.origin.about("account", &cause));
            }
        }
    }

    /// Gives the listener its users. Returns the account of leaf nodes that need no login.
    fn fill(self, listener: &mut LinkListener, reader: &mut Reader) -> Option<String> {
        if let Some(user) = self.single_user() {
            listener.users = vec![user];
            // A certificate only chooses from a list. It must still be valid.
            if let Some(tls) = listener.tls.as_mut().filter(|tls| tls.verify_and_map) {
                tls.verify_and_map = false;
                reader.idle.insert("leafnodes.tls.verify_and_map with a single user".into());
            }
            return None;
        }
        for Located { value: user, .. } in self.users {
            listener.users.push(User { proxy_required: user.proxy_required || self.proxy_required, ..user });
        }
        if listener.users.is_empty() && self.proxy_required {
            reader.idle.insert("leafnodes.authorization.proxy_required without a user".into());
        }
        self.account.filter(|_| listener.users.is_empty())
    }
}

fn min_version(value: &Value) -> Result<[u32; 3], String> {
    let text = value.text()?;
    let numbers = text.strip_prefix('v').unwrap_or(text).split(['-', '+']).next().unwrap_or_default();
    let numbers: Option<Vec<u32>> = numbers.split('.').map(|number| number.parse().ok()).collect();
    let version = numbers.and_then(|numbers| <[u32; 3]>::try_from(numbers).ok());
    version.filter(|version| *version >= MIN_VERSION_MIN).ok_or_else(|| value.mismatch("a version from \"2.8.0\" on"))
}

impl LeafnodesDraft {
    pub fn finish(self, access: &Access, source: &dyn Source, reader: &mut Reader) -> Leafnodes {
        let mut settings = self.settings;
        self.authorization.check_accounts(access, reader);
        settings.listener = self.listener.finish(reader);
        if let Some(listener) = &mut settings.listener {
            settings.default_account = self.authorization.fill(listener, reader);
            settings.compression = self.compression.unwrap_or_else(compression::usual_auto);
        } else if self.remotes.is_empty() && reader.origin("", "leafnodes").is_some() {
            reader.idle.insert("leafnodes without a port or remotes".into());
        }
        for Located { value: remote, origin } in self.remotes {
            match remote.finish(access, self.dial_timeout, source, reader) {
                Ok(remote) => settings.remotes.extend(remote),
                Err(cause) => reader.problems.push(origin.about("remotes", &cause)),
            }
        }
        settings
    }
}
