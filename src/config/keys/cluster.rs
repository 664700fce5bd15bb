//! The `cluster` block, and the flags that override it.

use std::collections::HashSet;
use std::time::Duration;

use super::authorization::Credentials;
use super::links::{self, ListenerDraft, UrlList};
use super::tls::{self, Purpose};
use super::{compression, is_boolean, permissions, server};
use crate::config::error::quote;
use crate::config::reader::{Block, Outcome, Reader, block, idle, key, nest};
use crate::config::settings::access::{Access, Permissions};
use crate::config::settings::link_url::UrlParts;
use crate::config::settings::links::{Cluster, Compression, LinkTimeouts, Retries};
use crate::config::value::{Entry, Value};

const USUAL_PORT: u16 = 6222;
const USUAL_POOL_SIZE: usize = 3;
/// Each place in the pool is a connection to every other server.
const POOL_SIZE_MAX: i64 = 1024;
const PING_INTERVAL_MAX: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ClusterDraft {
    pub name: Option<String>,
    pub listener: ListenerDraft,
    pub retries: Retries,
    routes: UrlList,
    /// 0 is the default, and less than that switches pooling off.
    pool_size: i64,
    pinned_accounts: Vec<String>,
    compression: Compression,
    permissions: Option<Permissions>,
    /// Those in `authorization`, which count only without the others.
    login_permissions: Option<Permissions>,
    timeouts: LinkTimeouts,
}

#[rustfmt::skip]
pub static BLOCK: Block<ClusterDraft> = block("cluster", &[
    key(&["name"], |d, v| links::name(v).map(|name| d.name = name)),
    key(&["listen"], |d, v| d.listener.listen(v)),
    key(&["host", "net"], |d, v| v.text().map(|host| d.listener.host = host.into())),
    key(&["port"], |d, v| d.listener.set_port(v.integer()?)),
    key(&["advertise", "cluster_advertise"], |d, v| server::advertised(v).map(|address| d.listener.advertise = address)),
    key(&["no_advertise"], |d, v| v.boolean().map(|on| d.listener.no_advertise = on)),
    nest(&["tls"], |r, d, e| tls::read_for(r, e, Purpose::Mutual).map(|tls| d.listener.tls = Some(tls))),
    nest(&["authorization"], authorization),
    nest(&["routes"], |r, d, e| d.routes.read(r, e, USUAL_PORT)),
    key(&["connect_retries"], |d, v| links::retries(v).map(|n| d.retries.connect_retries = n)),
    key(&["connect_backoff"], |d, v| v.boolean().map(|on| d.retries.connect_backoff = on)),
    nest(&["permissions"], |r, d, e| route_permissions(r, e).map(|given| d.permissions = Some(given))),
    key(&["pool_size"], pool_size),
    key(&["accounts"], pinned_accounts),
    nest(&["compression"], |r, d, e| compression::of_routes(r, e).map(|mode| d.compression = mode)),
    nest(&["ping_interval"], |r, d, e| links::ping_interval(r, &mut d.timeouts, e, PING_INTERVAL_MAX)),
    key(&["ping_max"], |d, v| server::positive(v).map(|n| d.timeouts.ping_max = n)),
    key(&["write_deadline"], |d, v| v.timeout().map(|time| d.timeouts.write_deadline = time)),
    key(&["write_timeout"], |d, v| server::link_write_timeout(v).map(|policy| d.timeouts.write_timeout = policy)),
]);

#[rustfmt::skip]
pub static AUTHORIZATION: Block<(Credentials, Option<Permissions>)> = Block {
    name: "cluster.authorization",
    hint: links::single_user_hint,
    keys: &[
        key(&["user", "username"], |(login, _), v| v.secret().map(|name| login.user = name.0)),
        key(&["password", "pass"], |(login, _), v| v.secret().map(|password| login.password = password)),
        key(&["timeout"], |(login, _), v| v.timeout().map(|time| login.timeout = time)),
        nest(&["permissions", "default_permissions", "default_permission"], |r, (_, permissions), e| {
            r.warn(e, "this place is deprecated; move them up into the cluster block");
            route_permissions(r, e).map(|given| *permissions = Some(given))
        }),
        idle(&["proxy_required"], is_boolean),
    ],
};

fn authorization(reader: &mut Reader, draft: &mut ClusterDraft, entry: &Entry) -> Outcome {
    (draft.listener.login, draft.login_permissions) = reader.read(&AUTHORIZATION, entry)?;
    Ok(links::check_login(&draft.listener.login)?)
}

fn route_permissions(reader: &mut Reader, entry: &Entry) -> Outcome<Permissions> {
    let given = permissions::read(reader, entry)?;
    let mut exported = given.subscribe.allow.iter().flatten().chain(&given.subscribe.deny);
    if given.responses.is_some() {
        Err("routes take no allow_responses".into())
    } else if let Some(subject) = exported.find(|subject| subject.contains(' ')) {
        Err(format!("{} is not a valid subject; routes take no queue", quote(subject)).into())
    } else {
        Ok(given)
    }
}

fn pool_size(draft: &mut ClusterDraft, value: &Value) -> Result<(), String> {
    draft.pool_size = value.integer()?;
    if draft.pool_size > POOL_SIZE_MAX { Err(value.mismatch(&format!("at most {POOL_SIZE_MAX}"))) } else { Ok(()) }
}

fn pinned_accounts(draft: &mut ClusterDraft, value: &Value) -> Result<(), String> {
    let names = value.texts()?;
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
        return Err(format!("{} is listed twice", quote(name)));
    }
    draft.pinned_accounts = names.into_iter().map(Into::into).collect();
    Ok(())
}

impl ClusterDraft {
    /// `--cluster` replaces the host, the port and the login. An empty one closes the port.
    pub fn listen_flag(&mut self, reader: &mut Reader, entry: &Entry) -> Outcome {
        let text = entry.value.secret()?.0;
        if text.is_empty() {
            self.listener.port = None;
            return Ok(());
        }
        let url = UrlParts::of(&text)?;
        let port = url.port.and_then(|number| server::port(number).ok());
        self.listener.port = port.ok_or("expected a URL with a port, like nats://0.0.0.0:6222")?;
        self.listener.host = url.host;
        let login = &mut self.listener.login;
        match url.login {
            Some((user, Some(password))) => {
                login.user = user.0;
                login.password = password;
            }
            Some((_, None)) => return Err("the URL's user needs a password".into()),
            None if login.user.is_empty() => {}
            None => {
                reader.warn(entry, "as in nats-server, a URL without a login drops the cluster block's login");
                *login = Credentials { timeout: login.timeout, ..Credentials::default() };
            }
        }
        Ok(links::check_login(login)?)
    }

    /// `--routes` replaces the list.
    pub fn routes_flag(&mut self, reader: &mut Reader, entry: &Entry) -> Outcome {
        let text = entry.value.secret()?.0;
        self.routes = UrlList::default();
        self.routes.add(text.split(',').filter(|url| !url.trim().is_empty()).collect(), USUAL_PORT, reader, entry)
    }

    /// Without a port there is no cluster, though its name still counts.
    pub fn finish(self, access: &Access, reader: &mut Reader) -> Option<Cluster> {
        let Some(listener) = self.listener.finish(reader) else {
            let has_routes = !self.routes.urls.is_empty();
            if has_routes && reader.origin("flags", "routes").is_some() {
                reader.blame("flags", "routes", "routes need a cluster port, from --cluster or a cluster block");
            } else if has_routes || self.name.is_none() && reader.origin("", "cluster").is_some() {
                reader.idle.insert("cluster without a port".into());
            }
            return None;
        };
        let pool_size = usize::try_from(self.pool_size).ok().map(|size| if size == 0 { USUAL_POOL_SIZE } else { size });
        let mut pinned_accounts = self.pinned_accounts;
        if pool_size.is_none() && !pinned_accounts.is_empty() {
            reader.blame("cluster", "accounts", "they cannot be pinned while pool_size is negative");
        }
        for cause in pinned_accounts.iter().filter_map(|name| links::check_account(access, name).err()) {
            let origin = reader.origin("cluster", "accounts").expect("they were read");
            reader.warnings.push(origin.about("accounts", &cause));
        }
        let system = access.system_account.clone();
        pinned_accounts.extend(system.filter(|name| pool_size.is_some() && !pinned_accounts.contains(name)));
        let permissions = self.permissions.or(self.login_permissions).unwrap_or_default();
        Some(Cluster {
            listener,
            routes: self.routes.urls,
            pool_size,
            pinned_accounts,
            compression: self.compression,
            import: permissions.publish,
            export: permissions.subscribe,
            retries: self.retries,
            timeouts: self.timeouts,
        })
    }
}
