//! Publishes what happens to clients and to the broker, and heartbeats for as long as anybody could hear them.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::SystemContext;
use super::internal_client::Request;
use crate::base::ids::AccountId;
use crate::metrics::Usage;
use crate::monitor::clock::Moment;
use crate::monitor::reports::{self, joined, sparse};
use crate::shard::{ClosedConnection, ConnFacts, Event};

const STATSZ_EVERY: Duration = Duration::from_secs(10);
/// Heartbeats begin at this interval, and slow down by halves.
const STATSZ_FIRST_AFTER: Duration = Duration::from_secs(1);
/// Long enough for a new link to bring its interest, and for one heartbeat to greet many servers.
const GREETING_AFTER: Duration = Duration::from_millis(250);
const CONNS_EVERY: Duration = Duration::from_secs(30);
/// While events keep coming, accounts' connection counts are published only this often.
const CONNS_DELAY_MAX: Duration = Duration::from_millis(250);

pub struct EventPublisher<'a> {
    context: &'a SystemContext,
    /// `None` while nobody listens.
    heartbeats: Option<Heartbeats>,
    /// Accounts whose number of connections has changed since it was last published, which was at `counted_at`.
    changed: HashSet<AccountId>,
    counted_at: Instant,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AccountCounts {
    server: Sender,
    acc: String,
    conns: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sender {
    id: String,
}

struct Heartbeats {
    statsz_at: Instant,
    conns_at: Instant,
}

impl<'a> EventPublisher<'a> {
    pub fn new(context: &'a SystemContext) -> Self {
        Self { context, heartbeats: None, changed: HashSet::new(), counted_at: Instant::now() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.heartbeats.as_ref().map(|due| due.statsz_at.min(due.conns_at))
    }

    pub fn tell(&mut self, event: &Event) {
        let (context, now) = (self.context, self.context.observer.clock.now());
        match event {
            Event::Connected(conn) => {
                let account = context.observer.account_name(conn.account);
                let body = json!({"client": client(conn, &account, now)});
                context.publish(format!("$SYS.ACCOUNT.{account}.CONNECT"), &context.advisory("client_connect", body));
                self.changed.insert(conn.account);
            }
            Event::Disconnected(closed) => {
                let account = context.observer.account_name(closed.conn.account);
                let advisory = || context.advisory("client_disconnect", disconnect_event(closed, &account, now));
                context.publish(format!("$SYS.ACCOUNT.{account}.DISCONNECT"), &advisory());
                if closed.reason.is_failed_login() {
                    context.publish(self.server_subject("CLIENT.AUTH.ERR"), &advisory());
                }
                self.changed.insert(closed.conn.account);
            }
            Event::LinksChanged(leaf_account) => {
                self.changed.extend(leaf_account);
                if leaf_account.is_none_or(|account| context.observer.system_account() == Some(account)) {
                    context.count_other_servers();
                    self.greet();
                }
            }
        }
    }

    /// Takes note of another server's heartbeat, shutdown, or count of an account's connections.
    pub fn hear(&mut self, news: &Request) {
        let (observer, tokens) = (&self.context.observer, news.subject.split('.').collect::<Vec<_>>());
        let counts: AccountCounts =
            if tokens[1] == "ACCOUNT" { news.options().unwrap_or_default() } else { Default::default() };
        let id = if tokens[1] == "ACCOUNT" { &counts.server.id } else { tokens[2] };
        if id.is_empty() || id == observer.settings().info.server_id {
            return;
        }
        let is_routed = observer.directory().servers.iter().any(|server| server.id == id);
        let is_new = self.context.change_roster(|roster| {
            if tokens[3] == "SHUTDOWN" {
                roster.forget(id);
                return false;
            }
            let is_new = roster.note_sign_of_life(Instant::now(), id, is_routed);
            observer.find_account(&counts.acc).inspect(|&account| roster.note_connections(id, account, counts.conns));
            is_new
        });
        if is_new {
            self.greet();
        }
    }

    /// Brings the next heartbeats forward, for a server that may not know this one.
    fn greet(&mut self) {
        let soon = Instant::now() + GREETING_AFTER;
        let due = self.heartbeats.get_or_insert(Heartbeats { statsz_at: soon, conns_at: soon });
        (due.statsz_at, due.conns_at) = (due.statsz_at.min(soon), due.conns_at.min(soon));
    }

    /// `what` is `LAMEDUCK` or `SHUTDOWN`.
    pub fn tell_of_server(&self, what: &str) {
        if self.has_audience() {
            self.context.publish(self.server_subject(what), &self.context.server());
        }
    }

    /// Publishes what is due. `is_idle` says that no event waits.
    pub fn keep_time(&mut self, now: Instant, is_idle: bool) {
        if !self.has_audience() {
            self.heartbeats = None;
            return self.changed.clear();
        }
        let observer = &self.context.observer;
        // As in nats-server, a broker that has just started is heard from sooner.
        let statsz_at = now + (now - observer.started.instant).clamp(STATSZ_FIRST_AFTER, STATSZ_EVERY);
        let due = self.heartbeats.get_or_insert(Heartbeats { statsz_at, conns_at: now + CONNS_EVERY });
        if due.statsz_at <= now {
            due.statsz_at = statsz_at;
            self.context.publish_statsz(None);
        }
        let is_heartbeat = due.conns_at <= now;
        if is_heartbeat {
            due.conns_at = now + CONNS_EVERY;
        }
        self.changed.remove(&AccountId::GLOBAL);
        if is_heartbeat || !self.changed.is_empty() && (is_idle || self.counted_at + CONNS_DELAY_MAX <= now) {
            self.tell_counts(is_heartbeat);
            self.counted_at = now;
        }
    }

    fn tell_counts(&mut self, is_heartbeat: bool) {
        let observer = &self.context.observer;
        let totals = observer.totals();
        if is_heartbeat {
            let known = totals.0.iter().map(|shard| shard.accounts.len()).max().unwrap_or(0);
            let accounts = (0..known as u32).map(AccountId).filter(|&id| id != AccountId::GLOBAL);
            self.changed.extend(accounts.filter(|&id| totals.of(id).connections + totals.of(id).leaf_links > 0));
        }
        for id in self.changed.drain() {
            let name = observer.account_name(id);
            for subject in [format!("$SYS.SERVER.ACCOUNT.{name}.CONNS"), format!("$SYS.ACCOUNT.{name}.SERVER.CONNS")] {
                self.context.publish(subject, &self.context.account_connections(&name, totals.of(id)));
            }
        }
    }

    fn has_audience(&self) -> bool {
        self.context.observer.remote.shared.event_sink.has_audience()
    }

    fn server_subject(&self, what: &str) -> String {
        format!("$SYS.SERVER.{}.{what}", self.context.observer.settings().info.server_id)
    }
}

impl SystemContext {
    pub(super) fn account_connections(&self, name: &str, usage: Usage) -> Value {
        self.advisory("account_connections", reports::account_stat(name, usage))
    }

    fn advisory(&self, kind: &str, body: Value) -> Value {
        let head = json!({
            "type": format!("io.nats.server.advisory.v1.{kind}"),
            "id": std::iter::repeat_with(fastrand::alphanumeric).take(22).collect::<String>(),
            "timestamp": self.observer.clock.now().time,
            "server": self.server(),
        });
        joined(head, body)
    }
}

fn client(conn: &ConnFacts, account: &str, now: Moment) -> Value {
    sparse(json!({
        "start": now.time_of(conn.opened_at),
        "host": reports::ip_and_port(conn).0,
        "id": conn.client.0,
        "acc": account,
        "name_tag": account,
        "user": conn.user,
        "name": conn.metadata.name,
        "lang": conn.metadata.lang,
        "ver": conn.metadata.version,
        "kind": reports::kind_name(conn),
        "client_type": reports::protocol_name(conn),
    }))
}

/// Its `sent` and `received` are from the client's side.
fn disconnect_event(ClosedConnection { conn, at, reason, .. }: &ClosedConnection, account: &str, now: Moment) -> Value {
    let end = sparse(json!({"stop": now.time_of(*at), "rtt": conn.rtt.as_nanos() as u64}));
    json!({
        "client": joined(client(conn, account, now), end),
        "sent": conn.received,
        "received": conn.delivered,
        "reason": reason.to_string(),
    })
}
