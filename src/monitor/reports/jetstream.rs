//! `/jsz`, and what other reports say of JetStream.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Stamp;
use crate::jetstream::{AccountDetail, Report, ReportOptions};
use crate::monitor::Observer;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JszOptions {
    pub account: String,
    pub accounts: bool,
    pub streams: bool,
    pub consumer: bool,
    pub config: bool,
    pub leader_only: bool,
    pub raft: bool,
    pub offset: i64,
    /// A negative one sets no limit.
    pub limit: i64,
}

#[derive(Serialize)]
pub struct Jsz {
    #[serde(flatten)]
    stamp: Stamp,
    #[serde(flatten)]
    report: Report,
}

fn report(observer: &Observer, options: &JszOptions) -> Report {
    observer.remote.jetstream_report(&ReportOptions {
        account: options.account.clone(),
        accounts: options.accounts,
        streams: options.streams,
        consumers: options.consumer,
        config: options.config,
        raft: options.raft,
        offset: options.offset.try_into().unwrap_or(0),
        limit: options.limit.try_into().unwrap_or(usize::MAX),
    })
}

/// `None` if only JetStream's leader was asked, and JetStream is off.
pub fn jsz(observer: &Observer, options: &JszOptions) -> Option<Jsz> {
    let report = report(observer, options);
    (!(options.leader_only && report.disabled)).then(|| Jsz { stamp: Stamp::new(observer), report })
}

pub fn account_jsz(observer: &Observer, options: &JszOptions) -> Result<AccountDetail, String> {
    let (report, name) = (report(observer, options), &options.account);
    if report.disabled {
        return Err("jetstream not enabled".into());
    }
    report.account_details.into_iter().find(|detail| detail.name == *name).ok_or_else(|| {
        let exists = observer.find_account(name).is_some();
        format!("account {name:?} {}", if exists { "not jetstream enabled" } else { "not found" })
    })
}

pub fn is_enabled_for(observer: &Observer, account: &str) -> bool {
    account_jsz(observer, &JszOptions { account: account.into(), ..JszOptions::default() }).is_ok()
}

/// `None` without JetStream.
pub fn summary(observer: &Observer, shows_directory: bool) -> Option<Value> {
    let mut report = report(observer, &JszOptions::default());
    if !shows_directory {
        report.config.store_dir.clear();
    }
    (!report.disabled).then(|| json!({"config": report.config, "stats": report.stats, "limits": report.limits}))
}
