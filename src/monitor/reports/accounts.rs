//! Accounts and their users: `/accountz`, `/accstatz`, and what a user may learn of itself.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::subsz::SublistStats;
use super::{jetstream, joined, nanos, sparse, stamped};
use crate::config::{Account, Export, ExportKind, Import, Mapping, Permissions, ResponseType, SubjectRules};
use crate::metrics::{Usage, Volume};
use crate::monitor::Observer;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StatzOptions {
    /// Empty for all.
    pub accounts: Vec<String>,
    /// Includes those without connections.
    pub include_unused: bool,
}

/// The names of all accounts, or the details of one.
pub fn accountz(observer: &Observer, name: &str) -> Result<Value, String> {
    let report = match name {
        "" => json!({"accounts": observer.accounts().into_iter().map(|(_, name)| name).collect::<Vec<_>>()}),
        _ => json!({"account_detail": account_detail(observer, name)?}),
    };
    let system_account = observer.system_account().map(|id| observer.account_name(id));
    Ok(stamped(observer, joined(report, sparse(json!({"system_account": system_account.as_deref()})))))
}

pub fn account_detail(observer: &Observer, name: &str) -> Result<Value, String> {
    let found = observer.account_config(name);
    let (id, Account { mappings, exports, imports, .. }) = found.ok_or(format!("Account {name} does not exist"))?;
    let totals = observer.totals();
    let always = json!({
        "account_name": name,
        "name_tag": name,
        "update_time": observer.loaded_at(),
        "expired": false,
        "complete": true,
        "jetstream_enabled": jetstream::is_enabled_for(observer, name),
        "leafnode_connections": totals.of(id).leaf_links,
        "client_connections": totals.of(id).connections,
        "subscriptions": totals.of(id).subscriptions(),
        "sublist_stats": SublistStats::new(&totals, Some(id)),
    });
    let if_any = json!({
        "is_system": observer.system_account() == Some(id),
        "mappings": mappings.iter().map(mapping).collect::<Map<_, _>>(),
        "exports": exports.iter().map(export).collect::<Vec<_>>(),
        "imports": imports.iter().map(import).collect::<Vec<_>>(),
    });
    Ok(joined(always, sparse(if_any)))
}

fn mapping(Mapping { source, destinations }: &Mapping) -> (String, Value) {
    let destinations = destinations.iter().map(|it| json!({"subject": it.subject, "weight": it.weight_percent}));
    (source.clone(), destinations.collect())
}

fn kind_name(kind: ExportKind) -> &'static str {
    if kind == ExportKind::Stream { "stream" } else { "service" }
}

fn export(export: &Export) -> Value {
    let latency = export.latency.as_ref().map(|latency| {
        let sampling = if latency.percent == 0 { json!("headers") } else { json!(latency.percent) };
        json!({"sampling": sampling, "results": latency.subject})
    });
    sparse(json!({
        "subject": export.subject,
        "type": kind_name(export.kind),
        "response_type": (export.kind == ExportKind::Service).then_some(match export.response_type {
            ResponseType::Singleton => "Singleton",
            ResponseType::Stream => "Streamed",
            ResponseType::Chunked => "Chunked",
        }),
        "service_latency": latency,
        "approved_accounts": export.accounts,
    }))
}

fn import(import: &Import) -> Value {
    let always = json!({
        "subject": import.subject,
        "account": import.account,
        "local_subject": import.local_subject,
        "type": kind_name(import.kind),
        "invalid": false,
        "share": import.share,
        "tracking": false,
    });
    joined(always, sparse(json!({"to": (import.kind == ExportKind::Service).then_some(&import.local_subject)})))
}

pub fn accstatz(observer: &Observer, StatzOptions { accounts, include_unused }: &StatzOptions) -> Value {
    let totals = observer.totals();
    let wanted = observer.accounts().into_iter().filter(|(_, name)| accounts.is_empty() || accounts.contains(name));
    let stats = wanted.filter_map(|(id, name)| {
        let usage = totals.of(id);
        (*include_unused || usage.connections + usage.leaf_links > 0).then(|| account_stat(&name, usage))
    });
    stamped(observer, json!({"account_statz": stats.collect::<Vec<_>>()}))
}

pub fn account_stat(name: &str, usage: Usage) -> Value {
    let traffic = |all: Volume, [routes, leafs, gateways]: [Volume; 3]| {
        joined(json!(all), json!({"gateways": gateways, "routes": routes, "leafs": leafs}))
    };
    json!({
        "acc": name,
        "name": name,
        "conns": usage.connections,
        "leafnodes": usage.leaf_links,
        "total_conns": usage.connections + usage.leaf_links,
        "num_subscriptions": usage.subscriptions(),
        "sent": traffic(usage.all_sent(), usage.sent_on_links),
        "received": traffic(usage.all_received(), usage.received_on_links),
        "slow_consumers": usage.slow_consumers,
    })
}

pub fn user_info(observer: &Observer, account: &str, name: &str) -> Value {
    let settings = observer.settings();
    let user = settings.config.access.users.iter().find(|user| user.name == name && user.account == account);
    let permissions = user.and_then(|user| user.permissions.as_ref()).map(permissions);
    joined(
        json!({"user": name, "account": account, "account_name": account}),
        sparse(json!({"permissions": permissions})),
    )
}

fn permissions(Permissions { publish, subscribe, responses }: &Permissions) -> Value {
    let rules = |rules: &SubjectRules| sparse(json!({"allow": rules.allow, "deny": rules.deny}));
    let responses = responses
        .map(|it| json!({"max": it.messages_max.map_or(-1, i64::from), "ttl": it.expires_after.map_or(-1, nanos)}));
    joined(json!({"publish": rules(publish), "subscribe": rules(subscribe)}), sparse(json!({"responses": responses})))
}
