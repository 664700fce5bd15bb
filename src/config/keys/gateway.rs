//! The `gateway` block.

use std::time::Duration;

use super::authorization::Credentials;
use super::links::{self, ListenerDraft, UrlList};
use super::tls::{self, Purpose, TlsDraft};
use super::{is_boolean, server};
use crate::config::error::quote;
use crate::config::reader::{Block, Outcome, Reader, block, idle, key, nest};
use crate::config::settings::links::{Gateway, GatewayRemote, LinkTimeouts, Retries};
use crate::config::value::Entry;

const USUAL_PORT: u16 = 7222;
const PING_INTERVAL_MAX: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct GatewayDraft {
    name: Option<String>,
    listener: ListenerDraft,
    remotes: Vec<GatewayRemote>,
    reject_unknown: bool,
    retries: Retries,
    timeouts: LinkTimeouts,
}

#[rustfmt::skip]
pub static BLOCK: Block<GatewayDraft> = block("gateway", &[
    key(&["name"], |d, v| links::name(v).map(|name| d.name = name)),
    key(&["listen"], |d, v| d.listener.listen(v)),
    key(&["host", "net"], |d, v| v.text().map(|host| d.listener.host = host.into())),
    key(&["port"], |d, v| d.listener.set_port(v.integer()?)),
    key(&["advertise"], |d, v| server::advertised(v).map(|address| d.listener.advertise = address)),
    nest(&["tls"], |r, d, e| tls::read_for(r, e, Purpose::Mutual).map(|tls| d.listener.tls = Some(tls))),
    nest(&["authorization"], |r, d, e| {
        d.listener.login = r.read(&AUTHORIZATION, e)?;
        Ok(links::check_login(&d.listener.login)?)
    }),
    nest(&["gateways"], |r, d, e| r.each_member(e, |reader, member| add_remote(reader, &mut d.remotes, member))),
    key(&["reject_unknown_cluster", "reject_unknown"], |d, v| v.boolean().map(|on| d.reject_unknown = on)),
    key(&["connect_retries"], |d, v| links::retries(v).map(|n| d.retries.connect_retries = n)),
    key(&["connect_backoff"], |d, v| v.boolean().map(|on| d.retries.connect_backoff = on)),
    nest(&["ping_interval"], |r, d, e| links::ping_interval(r, &mut d.timeouts, e, PING_INTERVAL_MAX)),
    key(&["ping_max"], |d, v| server::positive(v).map(|n| d.timeouts.ping_max = n)),
    key(&["write_deadline"], |d, v| v.timeout().map(|time| d.timeouts.write_deadline = time)),
    key(&["write_timeout"], |d, v| server::link_write_timeout(v).map(|policy| d.timeouts.write_timeout = policy)),
]);

#[rustfmt::skip]
pub static AUTHORIZATION: Block<Credentials> = Block {
    name: "gateway.authorization",
    hint: links::single_user_hint,
    keys: &[
        key(&["user", "username"], |login, v| v.secret().map(|name| login.user = name.0)),
        key(&["password", "pass"], |login, v| v.secret().map(|password| login.password = password)),
        key(&["timeout"], |login, v| v.timeout().map(|time| login.timeout = time)),
        idle(&["permissions", "default_permissions", "default_permission"], |v| v.map().map(drop)),
        idle(&["proxy_required"], is_boolean),
    ],
};

#[derive(Default)]
pub struct RemoteDraft {
    name: Option<String>,
    urls: UrlList,
    tls: Option<TlsDraft>,
}

#[rustfmt::skip]
pub static REMOTE: Block<RemoteDraft> = block("gateway.gateways", &[
    key(&["name"], |d, v| links::name(v).map(|name| d.name = name)),
    nest(&["url", "urls"], |r, d, e| d.urls.read(r, e, USUAL_PORT)),
    nest(&["tls"], |r, d, e| tls::read_for(r, e, Purpose::Mutual).map(|tls| d.tls = Some(tls))),
]);

fn add_remote(reader: &mut Reader, remotes: &mut Vec<GatewayRemote>, entry: &Entry) -> Outcome {
    let RemoteDraft { name, urls: UrlList { urls, .. }, tls } = reader.read(&REMOTE, entry)?;
    let name = name.ok_or("an entry needs a name")?;
    if urls.is_empty() {
        return Err(format!("{} needs a url", quote(&name)).into());
    }
    if let Some(index) = remotes.iter().position(|earlier| earlier.name == name) {
        reader.warn(entry, &format!("{} is listed twice, and only its last entry counts", quote(&name)));
        remotes.remove(index);
    }
    remotes.push(GatewayRemote { name, urls, tls: tls.map(|tls| tls.finish_for_dialling(reader)) });
    Ok(())
}

impl GatewayDraft {
    pub fn finish(mut self, reader: &mut Reader) -> Option<Gateway> {
        match (self.name, self.listener.finish(reader)) {
            (Some(name), Some(listener)) => {
                let own = self.remotes.iter().position(|remote| remote.name == name);
                let own_urls = own.map(|index| self.remotes.remove(index).urls).unwrap_or_default();
                let Self { remotes, reject_unknown, retries, timeouts, .. } = self;
                return Some(Gateway { name, listener, remotes, own_urls, reject_unknown, retries, timeouts });
            }
            (Some(_), None) => reader.blame("", "gateway", "it needs a port; -1 takes a free one"),
            (None, Some(_)) => reader.blame("", "gateway", "it needs a name"),
            (None, None) if reader.origin("", "gateway").is_some() => {
                reader.idle.insert("gateway without a name and a port".into());
            }
            (None, None) => {}
        }
        None
    }
}
