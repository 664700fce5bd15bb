//! `/subsz`: how many subscriptions clients have, and on request which.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Page, Stamp, is_default, text};
use crate::base::ids::AccountId;
use crate::monitor::observer::{Observer, Totals};
use crate::shard::SubFacts;
use crate::shard::observe::survey::{self, Findings, Scope, SubQuery, Subjects};
use crate::subject;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SubszOptions {
    pub offset: i64,
    pub limit: i64,
    pub subscriptions: bool,
    pub account: String,
    /// Lists only those that a message to this subject would reach.
    pub test: String,
}

#[derive(Serialize)]
pub struct Subsz {
    #[serde(flatten)]
    stamp: Stamp,
    #[serde(flatten)]
    stats: SublistStats,
    total: usize,
    #[serde(flatten)]
    page: Page,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subscriptions_list: Vec<SubDetail>,
}

/// `num_cache` and the fan-outs describe nats-server's cache, and stay 0.
#[derive(Default, Serialize)]
pub struct SublistStats {
    num_subscriptions: u64,
    num_cache: u64,
    num_inserts: u64,
    num_removes: u64,
    num_matches: u64,
    cache_hit_rate: f64,
    max_fanout: u64,
    avg_fanout: u64,
}

impl SublistStats {
    /// Accounts share the caches, so the hit rate is always the whole broker's.
    pub fn new(totals: &Totals, account: Option<AccountId>) -> Self {
        let (all, walks) = (totals.usage(), totals.0.iter().map(|shard| shard.trie_walks).sum());
        let usage = account.map_or(all, |account| totals.of(account));
        Self {
            num_subscriptions: usage.subscriptions(),
            num_inserts: usage.subscribes,
            num_removes: usage.unsubscribes,
            num_matches: usage.received.msgs,
            cache_hit_rate: all.received.msgs.saturating_sub(walks) as f64 / all.received.msgs.max(1) as f64,
            ..Self::default()
        }
    }
}

#[derive(Serialize)]
pub struct SubDetail {
    #[serde(skip_serializing_if = "is_default")]
    account: String,
    #[serde(skip_serializing_if = "is_default")]
    account_tag: String,
    subject: String,
    #[serde(skip_serializing_if = "is_default")]
    qgroup: String,
    sid: String,
    msgs: u64,
    #[serde(skip_serializing_if = "is_default")]
    max: u32,
    cid: u64,
}

impl SubDetail {
    pub fn new(sub: &SubFacts, account: Option<Arc<str>>) -> Self {
        let account = account.as_deref().unwrap_or_default();
        Self {
            account: account.into(),
            account_tag: account.into(),
            subject: text(&sub.filter),
            qgroup: text(&sub.group),
            sid: text(&sub.sid),
            msgs: sub.delivered,
            max: sub.delivered_max,
            cid: sub.client.0,
        }
    }
}

pub fn subsz(observer: &Observer, options: &SubszOptions) -> Result<Subsz, String> {
    let subjects = match options.test.as_bytes() {
        [] => Subjects::Any,
        test if subject::is_valid_literal(test) => Subjects::Matching(test.into()),
        _ => return Err(format!("invalid test subject, must be valid publish subject: {}", options.test)),
    };
    let (stamp, page) = (Stamp::new(observer), Page::new(options.offset, options.limit));
    let mut report = Subsz { stamp, stats: SublistStats::default(), total: 0, page, subscriptions_list: Vec::new() };
    let account = observer.find_account(&options.account);
    if account.is_none() && !options.account.is_empty() {
        return Ok(report);
    }
    report.stats = SublistStats::new(&observer.totals(), account);
    if options.subscriptions {
        let (scope, kept_max) = (Scope { account, clients: None }, page.offset.saturating_add(page.limit));
        let query = SubQuery { scope, subjects, kept_max, ..SubQuery::default() };
        let findings = observer.survey(|| survey::subscriptions(query.clone()));
        report.total = findings.iter().map(|found| found.count).sum();
        let subs = page.of(findings.into_iter().flat_map(Findings::into_kept));
        report.subscriptions_list =
            subs.map(|sub| SubDetail::new(&sub, Some(observer.account_name(sub.account)))).collect();
    }
    Ok(report)
}
