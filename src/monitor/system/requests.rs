//! What each subject under `$SYS.REQ` does. A request about an account learns of that account only, whatever its body says.

use std::sync::mpsc::TrySendError;
use std::time::Instant;

use base64::Engine;
use serde::Deserialize;
use serde_json::json;

use super::SystemContext;
use super::internal_client::Request;
use super::reply::Refusal;
use crate::base::ids::{AccountId, ClientId, ConnId};
use crate::monitor::reports::{self, ConnzOptions, JszOptions, LinkOptions, StatzOptions, SubszOptions};
use crate::shard::Shard;
use crate::shard::observe::survey::{self, Scope, SubQuery, Subjects};
use crate::subject;

/// Each can be asked of all servers or of one.
const SERVER_REPORTS: [&str; 14] = [
    "IDZ",
    "STATSZ",
    "VARZ",
    "SUBSZ",
    "CONNZ",
    "ROUTEZ",
    "GATEWAYZ",
    "LEAFZ",
    "ACCOUNTZ",
    "JSZ",
    "HEALTHZ",
    "IPQUEUESZ",
    "RAFTZ",
    "PROFILEZ",
];
const SERVER_ORDERS: [&str; 3] = ["KICK", "LDM", "RELOAD"];
const ACCOUNT_REPORTS: [&str; 7] = ["SUBSZ", "CONNZ", "LEAFZ", "JSZ", "INFO", "STATZ", "CONNS"];
/// What other servers publish, and this one takes note of.
const NEWS: [&str; 3] = ["$SYS.SERVER.*.STATSZ", "$SYS.SERVER.*.SHUTDOWN", "$SYS.ACCOUNT.*.SERVER.CONNS"];

pub fn is_news(message: &Request) -> bool {
    NEWS.iter().any(|filter| subject::filter_matches(filter.as_bytes(), message.subject.as_bytes()))
}

/// Other servers' news, and only the requests that are answered, so that any other finds no responders.
pub fn filters(server_id: &str) -> Vec<String> {
    let of_all = SERVER_REPORTS.iter().map(|name| format!("SERVER.PING.{name}"));
    let of_one = SERVER_REPORTS.iter().chain(&SERVER_ORDERS).map(|name| format!("SERVER.{server_id}.{name}"));
    let of_account = ACCOUNT_REPORTS.iter().map(|name| format!("ACCOUNT.*.{name}"));
    let others = ["SERVER.PING", "USER.*.INFO", "ACCOUNT.NSUBS"].map(String::from);
    of_all
        .chain(of_one)
        .chain(of_account)
        .chain(others)
        .map(|rest| format!("$SYS.REQ.{rest}"))
        .chain(["$SYS.DEBUG.SUBSCRIBERS"].into_iter().chain(NEWS).map(String::from))
        .collect()
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OneAccount {
    account: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OneClient {
    cid: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Subscribers {
    acc: String,
    subject: String,
    /// In base64.
    queue: Option<String>,
}

impl SystemContext {
    pub(super) fn answer(&self, request: Request) {
        let subject = request.subject.clone();
        let outcome = match subject.split('.').skip(2).collect::<Vec<_>>()[..] {
            ["SERVER", "PING"] | ["SERVER", _, "STATSZ"] => {
                self.check_filter(&request).map(|()| self.publish_statsz(request.reply.as_deref()))
            }
            _ if request.reply.is_none() => Ok(()),
            ["SERVER", _, "RELOAD"] => return self.reload(request),
            ["SERVER", _, name] => self.check_filter(&request).and_then(|()| self.about_server(name, &request)),
            ["ACCOUNT", "NSUBS"] => self.count_subscribers_of_any(&request),
            ["SUBSCRIBERS"] => self.count_own_subscribers(&request),
            ["ACCOUNT", account, name] => {
                self.check_filter(&request).and_then(|()| self.about_account(account, name, &request))
            }
            ["USER", account, _] => {
                let user = request.origin.as_ref().map_or("", |origin| &origin.user);
                self.report(&request, &reports::user_info(&self.observer, account, user))
            }
            _ => Ok(()),
        };
        if outcome.is_err() {
            self.confirm(&request, outcome);
        }
    }

    fn about_server(&self, name: &str, request: &Request) -> Result<(), Refusal> {
        let observer = &self.observer;
        match name {
            "IDZ" => {
                let info = &observer.settings().info;
                self.reply_bare(request, &json!({"name": info.server_name, "host": info.host, "id": info.server_id}))
            }
            "VARZ" => self.report(request, &reports::varz(observer)),
            "SUBSZ" => self.report(request, &reports::subsz(observer, &request.options()?)?),
            "CONNZ" => self.report(request, &reports::connz(observer, &request.options()?)?),
            "ROUTEZ" => self.report(request, &reports::routez(observer, &request.options()?)),
            "GATEWAYZ" => self.report(request, &reports::gatewayz(observer, &request.options()?)),
            "LEAFZ" => self.report(request, &reports::leafz(observer, &request.options()?)),
            "ACCOUNTZ" => {
                self.report(request, &reports::accountz(observer, &request.options::<OneAccount>()?.account)?)
            }
            "JSZ" => self.report(request, &reports::jsz(observer, &request.options()?).ok_or(Refusal::Silence)?),
            "HEALTHZ" => self.report(request, &reports::healthz(observer, &request.options()?)),
            "IPQUEUESZ" | "RAFTZ" => self.report(request, &json!({})),
            "KICK" => self.order(request, "no such client or leafnode id", |shard, now, id| {
                shard.kick(now, id);
                Ok(())
            }),
            "LDM" => self.order(request, "no such client id", |shard, now, id| {
                let refusal = "client does not support Lame Duck Mode or is not ready to receive the notification";
                shard.ask_to_leave(now, id).then_some(()).ok_or(refusal)
            }),
            _ => Err(Refusal::Failed("corelay has no Go runtime to profile".into())),
        }
    }

    fn about_account(&self, account: &str, name: &str, request: &Request) -> Result<(), Refusal> {
        let (observer, only) = (&self.observer, account.to_owned());
        match name {
            "SUBSZ" => {
                let options = SubszOptions { account: only, subscriptions: true, ..request.options()? };
                self.report(request, &reports::subsz(observer, &options)?)
            }
            "CONNZ" => {
                self.report(request, &reports::connz(observer, &ConnzOptions { acc: only, ..request.options()? })?)
            }
            "LEAFZ" => {
                self.report(request, &reports::leafz(observer, &LinkOptions { account: only, ..request.options()? }))
            }
            "JSZ" => {
                let options = JszOptions { account: only, ..request.options()? };
                self.report(request, &reports::account_jsz(observer, &options)?)
            }
            "INFO" => self.report(request, &reports::account_detail(observer, account)?),
            "STATZ" => {
                let mut options: StatzOptions = request.options()?;
                // An account may be named PING, and must not learn of the others by that.
                if account != "PING" || request.origin.is_some() && observer.find_account(account).is_some() {
                    options.accounts = vec![only];
                }
                let report = reports::accstatz(observer, &options);
                let is_silent = report["account_statz"] == json!([]) && !options.include_unused;
                if is_silent { Ok(()) } else { self.report(request, &report) }
            }
            _ => {
                let usage = observer.find_account(account).map(|id| observer.totals().of(id));
                let usage = usage.filter(|usage| usage.connections > 0).ok_or(Refusal::Silence)?;
                self.reply_bare(request, &self.account_connections(account, usage))
            }
        }
    }

    /// Has the shard of the client that the request names do something to it.
    fn order(
        &self,
        request: &Request,
        if_missing: &'static str,
        order: fn(&mut Shard, Instant, ConnId) -> Result<(), &'static str>,
    ) -> Result<(), Refusal> {
        let client = ClientId(request.options::<OneClient>()?.cid);
        let outcomes = self.observer.remote.ask(|_| {
            let mut locate = survey::locate(client);
            move |shard: &mut Shard, now| locate(shard).map(|found| found.map(|id| order(shard, now, id)))
        });
        self.confirm(request, outcomes.into_iter().flatten().next().unwrap_or(Err(if_missing)).map_err(String::from));
        Ok(())
    }

    fn reload(&self, request: Request) {
        if let refusal @ Err(_) = self.check_filter(&request) {
            return self.confirm(&request, refusal);
        }
        let reloads = self.reloads.lock().expect("a panic aborts").clone();
        let (request, cause) = match reloads {
            Some(reloads) => match reloads.try_send(request) {
                Ok(()) => return,
                Err(TrySendError::Full(request) | TrySendError::Disconnected(request)) => {
                    (request, "too many reloads wait")
                }
            },
            None => (request, "this broker was not started from a config file that it can read again"),
        };
        self.confirm(&request, Err(cause.to_owned()));
    }

    fn count_subscribers_of_any(&self, request: &Request) -> Result<(), Refusal> {
        let Subscribers { acc, subject, queue } = request.options()?;
        let account = self.observer.find_account(&acc).filter(|&id| self.observer.totals().of(id).connections > 0);
        let group = queue.map(|queue| base64::prelude::BASE64_STANDARD.decode(queue)).transpose();
        let group = group.map_err(|error| Refusal::Malformed(error.to_string()))?;
        self.count_subscribers(request, account, subject.as_bytes(), group.as_deref())
    }

    /// The body is a subject, and perhaps a space and a queue's name.
    fn count_own_subscribers(&self, request: &Request) -> Result<(), Refusal> {
        let account = match &request.origin {
            Some(origin) => self.observer.find_account(if origin.svc.is_empty() { &origin.acc } else { &origin.svc }),
            None => self.observer.system_account(),
        };
        let mut words = request.body.trim_ascii().split(|&byte| byte == b' ');
        self.count_subscribers(request, account, words.next().unwrap_or_default(), words.next())
    }

    fn count_subscribers(
        &self,
        request: &Request,
        account: Option<AccountId>,
        subject: &[u8],
        group: Option<&[u8]>,
    ) -> Result<(), Refusal> {
        let subjects = if subject::is_valid_literal(subject) { Subjects::Matching } else { Subjects::Within };
        let query = SubQuery {
            scope: Scope { account: Some(account.ok_or(Refusal::Silence)?), clients: None },
            subjects: subjects(subject.into()),
            group: group.map(Box::from),
            ..SubQuery::default()
        };
        let findings = self.observer.survey(|| survey::subscriptions(query.clone()));
        self.reply_bare(request, &json!(findings.iter().map(|found| found.count).sum::<usize>()))
    }

    /// Answers without the envelope.
    fn reply_bare(&self, request: &Request, answer: &serde_json::Value) -> Result<(), Refusal> {
        self.publish(request.reply.as_ref().ok_or(Refusal::Silence)?, answer);
        Ok(())
    }
}
