//! The handshake of a leaf link, as the server that dials and as the one that is dialled.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::Outcome;
use crate::base::ids::{AccountId, ConnId, Via};
use crate::cluster::{DialPurpose, LeafKey, LinkKind, LinkRefusal};
use crate::config::{Config, LeafRemote, Permissions, SubjectRules};
use crate::protocol::link::{
    Dialect, Interest, LINK_PROTOCOL, LinkConnect, LinkInfo, NO_ORIGIN, WireRules, write_interest,
};
use crate::protocol::{CloseReason, NATS_VERSION};
use crate::shard::conn::connections::Connections;
use crate::shard::peer::link::inbound::ORIGIN_BYTES_MAX;
use crate::shard::peer::link::lifecycle::Terms;
use crate::shard::peer::link::rules::LinkRules;
use crate::shard::peer::link::scope::Scope;
use crate::shard::peer::link::{Link, RemoteServer, Stage};
use crate::sublist::announced::LOOP_DETECTION_PREFIX;

/// Each side of a leaf link has its own JetStream, and a domain's prefix picks the other's.
const LOCAL_JETSTREAM: [&str; 3] = ["$JS.API.>", "$KV.>", "$OBJ.>"];
/// What nats-server's own JetStream says in the system account.
const JETSTREAM_CLUSTERING: [&str; 2] = ["$JSC.>", "$NRG.>"];

impl Link {
    /// The remote that this server has dialled.
    pub fn remote_settings(&self) -> Option<&Arc<LeafRemote>> {
        if let DialPurpose::Leaf(settings) = &self.dial.as_ref()?.purpose { Some(settings) } else { None }
    }
}

/// The rules that a hub has given, with a remote's own denials. Filters that this server cannot read are left out.
fn rules_of(given: Option<&WireRules>, own_denials: &[String]) -> SubjectRules {
    let WireRules { allow, deny } = given.cloned().unwrap_or_default();
    let allow = allow.filter(|allow| !allow.is_empty()).map(readable);
    SubjectRules { allow, deny: [&readable(deny.unwrap_or_default()), own_denials].concat() }
}

fn readable(mut entries: Vec<String>) -> Vec<String> {
    let is_valid = |filter: &str| crate::subject::is_valid_filter(filter.as_bytes());
    entries.retain(|entry| entry.split_ascii_whitespace().next().is_some_and(is_valid));
    entries
}

fn keep_jetstream_local(config: &Config, (account, is_system): (&str, bool), permissions: &mut Permissions) {
    if !is_system && config.links.default_js_domains.get(account).is_some_and(String::is_empty) {
        return;
    }
    let denied =
        LOCAL_JETSTREAM.iter().chain(JETSTREAM_CLUSTERING.iter().filter(|_| is_system)).map(ToString::to_string);
    permissions.publish.deny.extend(denied.clone());
    permissions.subscribe.deny.extend(denied);
    let domain = config.jetstream.as_ref().and_then(|jetstream| jetstream.domain.as_ref());
    permissions.subscribe.deny.extend(domain.map(|domain| format!("$JS.{domain}.API.>")));
}

fn check_cluster_name(name: &str) -> Outcome {
    let text = match name.as_bytes() {
        NO_ORIGIN => "cluster name is reserved",
        bytes if bytes.iter().any(|byte| *byte <= b' ') => "cluster name cannot contain spaces",
        bytes if bytes.len() > ORIGIN_BYTES_MAX => "cluster name is too long",
        _ => return Ok(()),
    };
    Err(LinkRefusal::violation(text))
}

fn version_of(text: &str) -> [u32; 3] {
    let mut numbers = text.trim_start_matches('v').split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    [(); 3].map(|()| numbers.next().unwrap_or(0))
}

impl Connections {
    /// The subject that this server alone subscribes to in an account, over all its leaf links.
    fn loop_subject(&self, account: AccountId) -> Vec<u8> {
        [LOOP_DETECTION_PREFIX, format!("{}{}", self.settings.info.server_id, account.0).as_bytes()].concat()
    }

    pub(in crate::shard::peer::link) fn is_own_loop_subject(
        &self,
        id: ConnId,
        account: AccountId,
        filter: &[u8],
    ) -> bool {
        filter.starts_with(LOOP_DETECTION_PREFIX)
            && self.link(id).kind == LinkKind::Leaf
            && filter == self.loop_subject(account)
    }

    fn open_leaf_link(
        &mut self,
        id: ConnId,
        (via, account): (Via, AccountId),
        mut permissions: Permissions,
        is_isolated: bool,
    ) {
        let (config, is_system) = (&self.settings.config, self.accounts.system_account() == Some(account));
        keep_jetstream_local(config, (self.accounts.name_of(account), is_system), &mut permissions);
        let remote = &self.link(id).remote;
        let origin = match (&*remote.cluster, via) {
            ("", Via::Hub) if check_cluster_name(&remote.id).is_ok() && !remote.id.is_empty() => {
                remote.id.as_bytes().into()
            }
            ("", _) => format!("{}~{}", self.settings.info.server_id, self.table[id].client()).as_bytes().into(),
            (cluster, _) => cluster.as_bytes().into(),
        };
        let (rules, is_isolated) =
            (LinkRules::new(LinkKind::Leaf, &permissions), is_isolated || config.links.leafnodes.isolate);
        let (own_subject, mut lines) = (self.loop_subject(account), Vec::new());
        for filter in [&own_subject[..]].into_iter().chain(config.links.gateway.as_ref().map(|_| &b"_GR_.>"[..])) {
            write_interest(Dialect::Leaf, &Interest { filter, weight: 1, ..Interest::default() }, &mut lines);
        }
        self.write(id, &lines);
        self.open_link(id, Terms { via, origin, scope: Scope::One(account), rules, is_isolated });
    }

    /// For a leaf node that has dialled in, and has logged in.
    pub(super) fn admit_leaf(&mut self, id: ConnId, connect: &LinkConnect) -> Outcome {
        check_cluster_name(&connect.cluster)?;
        if !connect.cluster.is_empty() && connect.cluster == self.directory().cluster_name {
            return Err(LinkRefusal::same_cluster());
        } else if let Some(min) =
            self.settings.config.links.leafnodes.min_version.filter(|&it| version_of(&connect.version) < it)
        {
            return Err(LinkRefusal::old_version(min));
        }
        let (peer, link_id) = (&self.table[id].peer, self.link_id(id));
        let (account, of_user) = (peer.account(), peer.permissions().map(|it| it.settings.clone()));
        let LinkConnect { name, cluster, remote_account, .. } = connect;
        let key = LeafKey {
            account,
            server_name: name.clone(),
            cluster: cluster.clone(),
            remote_account: remote_account.clone(),
        };
        let max = self.accounts.find(account).and_then(|account| account.limits.max_leafnodes);
        self.shared.cluster.change(|topology| topology.admit_leaf(link_id, key, max))?;
        let link = self.link_mut(id);
        link.compression.forgo(&connect.compress_mode);
        link.remote = RemoteServer {
            id: connect.server_id.clone(),
            name: name.clone(),
            cluster: cluster.clone(),
            account: remote_account.clone(),
            has_headers: connect.headers,
            protocol: connect.protocol,
            is_corelay: !connect.corelay_version.is_empty(),
        };
        let (account_name, is_system) =
            (self.accounts.name_of(account).into(), self.accounts.system_account() == Some(account));
        self.write_link_info(id, |info| {
            info.connect_info = true;
            info.remote_account = account_name;
            info.acc_is_sys = is_system;
            info.export = of_user.as_ref().map(|it| (&it.publish).into());
            info.import = of_user.as_ref().map(|it| (&it.subscribe).into());
        });
        let mut permissions = of_user.unwrap_or_default();
        permissions.subscribe.deny.extend(readable(connect.deny_pub.clone()));
        self.open_leaf_link(
            id,
            (if connect.is_hub { Via::Hub } else { Via::Leaf }, account),
            permissions,
            connect.isolate,
        );
        Ok(())
    }

    /// For a leaf link that this server has dialled.
    pub(super) fn handle_hub_info(&mut self, id: ConnId, info: &LinkInfo) -> Outcome {
        let link = self.link(id);
        let (settings, dial) = link.remote_settings().cloned().zip(link.dial.clone()).expect("this server has dialled");
        let account = self.shared.sublist.find_account(&settings.account);
        let account = account.filter(|&account| self.accounts.find(account).is_some_and(|it| it.exists));
        let account = account.ok_or_else(|| LinkRefusal::unknown_account(&settings.account))?;
        if matches!(link.stage, Stage::Confirmation) {
            if info.connect_info {
                self.shared
                    .cluster
                    .change(|topology| topology.admit_remote(self.now, self.link_id(id), &dial, info))?;
                self.link_mut(id).remote.account.clone_from(&info.remote_account);
                let mut publish = rules_of(info.import.as_ref(), &settings.deny_imports);
                // The hub applies the denial of a single queue group.
                publish.deny.retain(|entry| entry.split_ascii_whitespace().count() == 1);
                let subscribe = rules_of(info.export.as_ref(), &settings.deny_exports);
                let permissions = Permissions { publish, subscribe, responses: None };
                let via = if settings.is_hub { Via::Leaf } else { Via::Hub };
                self.open_leaf_link(id, (via, account), permissions, settings.isolate);
            }
            return Ok(());
        }
        if info.client_id == 0 || !info.info_on_connect {
            return Err(LinkRefusal::new(CloseReason::WrongPort, "attempted to connect to wrong port"));
        } else if self.agree_on_compression(id, &info.compression, |_| {})? {
            return Ok(());
        }
        check_cluster_name(&info.cluster)?;
        let mut connect = self.leaf_connect(id, &settings);
        if let Some((user, password)) = dial.url.login {
            connect.auth_token = if password.is_none() { user.0.clone() } else { String::new() };
            connect.user = user.0;
            connect.pass = password.map(|it| it.0).unwrap_or_default();
        }
        sign(&settings, &info.nonce, &mut connect)
            .map_err(|error| LinkRefusal::violation(format!("Cannot sign the nonce: {error}")))?;
        let link = self.link_mut(id);
        link.remote = RemoteServer::of(info);
        link.stage = Stage::Confirmation;
        self.write(id, &connect.line());
        Ok(())
    }

    /// It lacks the credentials.
    fn leaf_connect(&mut self, id: ConnId, settings: &LeafRemote) -> LinkConnect {
        let (cluster, own) = (self.directory().cluster_name.clone(), &self.settings.info);
        LinkConnect {
            name: own.server_name.clone(),
            server_id: own.server_id.clone(),
            version: NATS_VERSION.into(),
            corelay_version: env!("CARGO_PKG_VERSION").into(),
            protocol: LINK_PROTOCOL,
            headers: own.headers,
            cluster,
            domain: own.domain.clone().unwrap_or_default(),
            jetstream: own.jetstream,
            is_hub: settings.is_hub,
            deny_pub: settings.deny_imports.clone(),
            isolate: settings.request_isolation,
            compress_mode: self.link(id).compression.mode().into(),
            remote_account: settings.account.clone(),
            ..LinkConnect::default()
        }
    }
}

/// A nonce that starts with `{` could be made to pass for a JWT's claims, so no client signs one.
fn sign(settings: &LeafRemote, nonce: &str, connect: &mut LinkConnect) -> Result<(), Box<dyn std::error::Error>> {
    let Some(seed) = settings.credentials.as_ref().map(|(_, seed)| seed).or(settings.nkey_seed.as_ref()) else {
        return Ok(());
    };
    if nonce.starts_with('{') {
        return Err("it is JSON".into());
    }
    let key = nkeys::KeyPair::from_seed(&seed.0)?;
    connect.sig = BASE64_URL_SAFE_NO_PAD.encode(key.sign(nonce.as_bytes())?);
    match &settings.credentials {
        Some((jwt, _)) => connect.jwt.clone_from(&jwt.0),
        None => connect.nkey = key.public_key(),
    }
    Ok(())
}
