//! The `remotes` of the `leafnodes` block.

use std::time::Duration;

use super::links::{self, UrlList};
use super::tls::{self, Purpose, TlsDraft};
use super::{compression, credentials_file};
use crate::config::reader::{Block, Located, Outcome, Reader, block, idle, key, nest, refused};
use crate::config::settings::access::{Access, GLOBAL_ACCOUNT, Secret};
use crate::config::settings::link_url::UrlParts;
use crate::config::settings::links::{Compression, HttpProxy, LeafRemote, LinkScheme, LinkUrl};
use crate::config::settings::listeners::Tls;
use crate::config::source::Source;
use crate::config::units;
use crate::config::unsupported::HTTPS_PROXIES;
use crate::config::value::{Entry, Value};

/// For WebSocket URLs too.
const USUAL_PORT: u16 = 7422;
const USUAL_PROXY_PORT: u16 = 80;
const USUAL_DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const USUAL_FIRST_INFO_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RemoteDraft {
    urls: UrlList,
    account: Option<String>,
    nkey_seed: Option<Secret>,
    credentials_path: Option<Secret>,
    tls: Option<TlsDraft>,
    is_hub: bool,
    deny_imports: Vec<String>,
    deny_exports: Vec<String>,
    compression: Option<Compression>,
    no_randomize: bool,
    ignore_discovered_servers: bool,
    ws_compression: bool,
    ws_no_masking: bool,
    dial_timeout: Option<Duration>,
    first_info_timeout: Option<Duration>,
    isolate: bool,
    request_isolation: bool,
    proxy: ProxyDraft,
    is_disabled: bool,
}

#[rustfmt::skip]
pub static BLOCK: Block<RemoteDraft> = block("leafnodes.remotes", &[
    nest(&["url", "urls"], |r, d, e| d.urls.read(r, e, USUAL_PORT)),
    key(&["account", "local"], |d, v| v.name().map(|name| d.account = name)),
    key(&["nkey", "seed"], |d, v| credentials_file::user_seed(&v.secret()?.0).map(|seed| d.nkey_seed = Some(seed))),
    key(&["credentials", "creds"], |d, v| v.name().map(|path| d.credentials_path = path.map(Secret))),
    nest(&["tls"], |r, d, e| tls::read_for(r, e, Purpose::LeafRemote).map(|tls| d.tls = Some(tls))),
    key(&["hub"], |d, v| v.boolean().map(|on| d.is_hub = on)),
    key(&["deny_imports", "deny_import"], |d, v| subjects(v).map(|list| d.deny_imports = list)),
    key(&["deny_exports", "deny_export"], |d, v| subjects(v).map(|list| d.deny_exports = list)),
    nest(&["compression"], |r, d, e| compression::of_leaves(r, e).map(|mode| d.compression = Some(mode))),
    key(&["no_randomize", "dont_randomize"], |d, v| v.boolean().map(|on| d.no_randomize = on)),
    key(&["ignore_discovered_servers"], |d, v| v.boolean().map(|on| d.ignore_discovered_servers = on)),
    key(&["ws_compression", "ws_compress", "websocket_compression", "websocket_compress"], |d, v| {
        v.boolean().map(|on| d.ws_compression = on)
    }),
    key(&["ws_no_masking", "websocket_no_masking"], |d, v| v.boolean().map(|on| d.ws_no_masking = on)),
    key(&["dial_timeout"], |d, v| v.timeout().map(|time| d.dial_timeout = time)),
    key(&["first_info_timeout"], |d, v| v.timeout().map(|time| d.first_info_timeout = time)),
    key(&["isolate_leafnode_interest", "isolate"], |d, v| v.boolean().map(|on| d.isolate = on)),
    key(&["request_isolation"], |d, v| v.boolean().map(|on| d.request_isolation = on)),
    nest(&["proxy"], |r, d, e| r.fill(&PROXY, &mut d.proxy, e)),
    key(&["disabled"], |d, v| v.boolean().map(|on| d.is_disabled = on)),
    idle(&["jetstream_cluster_migrate", "js_cluster_migrate"], |v| match v {
        Value::Bool(_) | Value::Map(_) => Ok(()),
        _ => Err(v.mismatch("true, false or a map")),
    }),
]);

fn subjects(value: &Value) -> Result<Vec<String>, String> {
    value.texts()?.into_iter().map(units::filter).collect()
}

pub fn read(reader: &mut Reader, entry: &Entry) -> Outcome<Vec<Located<RemoteDraft>>> {
    let mut remotes = Vec::<Located<RemoteDraft>>::new();
    reader.each_member(entry, |reader, member| {
        let remote = reader.read(&BLOCK, member)?;
        let urls = &remote.urls.urls;
        let first = urls.first().ok_or("an entry needs a url")?;
        let is_websocket = |url: &LinkUrl| url.scheme != LinkScheme::Nats;
        if urls.iter().any(|url| is_websocket(url) != is_websocket(first)) {
            return Err("an entry cannot mix WebSocket URLs with others".into());
        } else if remote.nkey_seed.is_some() && remote.credentials_path.is_some() {
            return Err("an entry cannot have both credentials and an nkey".into());
        } else if remotes.iter().any(|earlier| earlier.value.repeats(&remote)) {
            return Err(format!("the entry for {first} repeats another's URLs, account and login").into());
        }
        remotes.push(member.place(remote));
        Ok(())
    })?;
    Ok(remotes)
}

impl RemoteDraft {
    fn account(&self) -> &str {
        self.account.as_deref().unwrap_or(GLOBAL_ACCOUNT)
    }

    fn repeats(&self, other: &Self) -> bool {
        (&self.urls.urls, self.account(), &self.nkey_seed, &self.credentials_path)
            == (&other.urls.urls, other.account(), &other.nkey_seed, &other.credentials_path)
    }

    /// `None` if it is disabled. `dial_timeout` is that of the `leafnodes` block.
    pub fn finish(
        self,
        access: &Access,
        dial_timeout: Option<Duration>,
        source: &dyn Source,
        reader: &mut Reader,
    ) -> Result<Option<LeafRemote>, String> {
        let account = self.account().to_owned();
        links::check_account(access, &account)?;
        let dial_timeout = self.dial_timeout.or(dial_timeout).unwrap_or(USUAL_DIAL_TIMEOUT);
        let proxy = self.proxy.finish(dial_timeout)?;
        if self.is_disabled {
            return Ok(None);
        }
        let tls = self.tls.map(|tls| tls.finish_for_dialling(reader));
        Ok(Some(LeafRemote {
            urls: self.urls.urls,
            account,
            nkey_seed: self.nkey_seed,
            credentials: self.credentials_path.map(|path| credentials_file::read(&path, source)).transpose()?,
            tls: tls.or_else(|| self.urls.needs_tls.then(Tls::default)),
            is_hub: self.is_hub,
            deny_imports: self.deny_imports,
            deny_exports: self.deny_exports,
            compression: self.compression.unwrap_or_else(compression::usual_auto),
            no_randomize: self.no_randomize,
            ignore_discovered_servers: self.ignore_discovered_servers,
            ws_compression: self.ws_compression,
            ws_no_masking: self.ws_no_masking,
            dial_timeout,
            first_info_timeout: self.first_info_timeout.unwrap_or(USUAL_FIRST_INFO_TIMEOUT),
            isolate: self.isolate,
            request_isolation: self.request_isolation,
            proxy,
        }))
    }
}

#[derive(Default, PartialEq)]
pub struct ProxyDraft {
    url: Option<LinkUrl>,
    user: String,
    password: Secret,
    timeout: Option<Duration>,
}

#[rustfmt::skip]
pub static PROXY: Block<ProxyDraft> = block("leafnodes.remotes.proxy", &[
    key(&["url"], proxy_url),
    key(&["username"], |d, v| v.secret().map(|name| d.user = name.0)),
    key(&["password"], |d, v| v.secret().map(|password| d.password = password)),
    key(&["timeout"], |d, v| v.timeout().map(|time| d.timeout = time)),
    refused(&["tls"], HTTPS_PROXIES),
]);

fn proxy_url(draft: &mut ProxyDraft, value: &Value) -> Result<(), String> {
    let Secret(text) = value.secret()?;
    let parts = UrlParts::of(&text)?;
    match parts.scheme.as_str() {
        _ if text.is_empty() => Ok(()),
        "http" if parts.login.is_some() => Err("the proxy's login belongs in username and password".into()),
        "http" => parts.into_url(Some(USUAL_PROXY_PORT)).map(|url| draft.url = Some(url)),
        "https" => HTTPS_PROXIES.check(value),
        _ => Err("expected a URL like http://proxy:3128".into()),
    }
}

impl ProxyDraft {
    fn finish(self, dial_timeout: Duration) -> Result<Option<HttpProxy>, &'static str> {
        if self == Self::default() {
            return Ok(None);
        }
        let LinkUrl { host, port, .. } = self.url.ok_or("a proxy needs a url")?;
        if self.user.is_empty() != self.password.0.is_empty() {
            return Err("a proxy takes both a username and a password, or neither");
        }
        let login = (!self.user.is_empty()).then_some((self.user, self.password));
        Ok(Some(HttpProxy { host, port, login, timeout: self.timeout.unwrap_or(dial_timeout) }))
    }
}
