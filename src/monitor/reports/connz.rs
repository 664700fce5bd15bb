//! `/connz`: open and lately closed connections, filtered, sorted and paged.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::subsz::SubDetail;
use super::{Page, Stamp, is_default, nanos, text};
use crate::base::ids::{AccountId, ClientId};
use crate::cluster::LinkKind;
use crate::jetstream::GoDuration;
use crate::monitor::Observer;
use crate::monitor::clock::{Moment, Time, uptime};
use crate::shard::observe::survey::{self, Findings, Scope, SubQuery, Subjects};
use crate::shard::{ClosedConnection, ConnFacts, SubFacts};
use crate::transport::{ListenerKind, PeerCertificate, TlsFacts};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConnzOptions {
    pub sort: String,
    /// Shows users and accounts.
    pub auth: bool,
    pub subscriptions: bool,
    pub subscriptions_detail: bool,
    pub offset: i64,
    pub limit: i64,
    pub cid: u64,
    pub mqtt_client: String,
    pub state: State,
    pub user: String,
    pub acc: String,
    /// Keeps the open connections with a subscription that overlaps this.
    pub filter_subject: String,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
pub enum State {
    #[default]
    Open,
    Closed,
    All,
}

impl TryFrom<i64> for State {
    type Error = &'static str;

    fn try_from(number: i64) -> Result<Self, Self::Error> {
        [Self::Open, Self::Closed, Self::All].get(number as usize).copied().ok_or("state must be 0, 1 or 2")
    }
}

#[derive(Serialize)]
pub struct Connz {
    #[serde(flatten)]
    stamp: Stamp,
    num_connections: usize,
    /// As in nats-server, only the state and the account narrow this.
    total: usize,
    #[serde(flatten)]
    page: Page,
    connections: Vec<ConnInfo>,
}

#[derive(Serialize)]
struct ConnInfo {
    cid: u64,
    kind: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    r#type: &'static str,
    shard: u8,
    ip: String,
    port: u16,
    start: Time,
    last_activity: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    rtt: String,
    uptime: String,
    idle: String,
    pending_bytes: usize,
    in_msgs: u64,
    out_msgs: u64,
    in_bytes: u64,
    out_bytes: u64,
    #[serde(skip_serializing_if = "is_default")]
    stalls: u32,
    subscriptions: usize,
    #[serde(skip_serializing_if = "is_default")]
    name: Box<str>,
    #[serde(skip_serializing_if = "is_default")]
    lang: Box<str>,
    #[serde(skip_serializing_if = "is_default")]
    version: Box<str>,
    #[serde(flatten)]
    tls: Option<TlsInfo>,
    #[serde(skip_serializing_if = "is_default")]
    authorized_user: String,
    #[serde(skip_serializing_if = "is_default")]
    account: String,
    #[serde(skip_serializing_if = "is_default")]
    name_tag: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subscriptions_list: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subscriptions_list_detail: Vec<SubDetail>,
}

#[derive(Serialize)]
struct TlsInfo {
    tls_version: &'static str,
    tls_cipher_suite: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tls_peer_certs: Vec<PeerCert>,
    #[serde(skip_serializing_if = "is_default")]
    tls_first: bool,
}

#[derive(Serialize)]
struct PeerCert {
    subject: String,
    spki_sha256: String,
    cert_sha256: String,
}

impl TlsInfo {
    fn new(tls: &TlsFacts, shows_users: bool) -> Self {
        let describe = |certificate: &PeerCertificate| PeerCert {
            subject: certificate.subject.clone(),
            spki_sha256: super::hex(&certificate.spki_sha256),
            cert_sha256: super::hex(&certificate.cert_sha256),
        };
        let chain = tls.client.iter().filter(|_| shows_users).flat_map(|client| &client.chain);
        Self {
            tls_version: tls.version,
            tls_cipher_suite: tls.cipher_suite,
            tls_peer_certs: chain.map(describe).collect(),
            tls_first: tls.is_first,
        }
    }
}

enum Row {
    Open(Box<ConnFacts>),
    Closed(Arc<ClosedConnection>),
}

impl Row {
    fn conn(&self) -> &ConnFacts {
        match self {
            Self::Open(conn) => conn,
            Self::Closed(closed) => &closed.conn,
        }
    }

    fn closed(&self) -> Option<&ClosedConnection> {
        if let Self::Closed(closed) = self { Some(closed) } else { None }
    }

    /// `now`, unless it has closed.
    fn end(&self, now: Instant) -> Instant {
        self.closed().map_or(now, |closed| closed.at)
    }

    fn lifetime(&self, now: Instant) -> Duration {
        self.end(now) - self.conn().opened_at
    }
}

type Order = fn(&Row, &Row, Instant) -> Ordering;

fn order(ConnzOptions { sort, state, .. }: &ConnzOptions) -> Result<Order, String> {
    Ok(match sort.as_str() {
        "stop" | "reason" if *state != State::Closed => {
            return Err(format!("sort by {sort} only valid on closed connections"));
        }
        "" | "cid" | "start" => |_, _, _| Ordering::Equal,
        "subs" => |a, b, _| b.conn().subscriptions.cmp(&a.conn().subscriptions),
        "pending" => |a, b, _| b.conn().pending_bytes.cmp(&a.conn().pending_bytes),
        "msgs_to" => |a, b, _| b.conn().delivered.msgs.cmp(&a.conn().delivered.msgs),
        "msgs_from" => |a, b, _| b.conn().received.msgs.cmp(&a.conn().received.msgs),
        "bytes_to" => |a, b, _| b.conn().delivered.bytes.cmp(&a.conn().delivered.bytes),
        "bytes_from" => |a, b, _| b.conn().received.bytes.cmp(&a.conn().received.bytes),
        "last" => |a, b, _| b.conn().active_at.cmp(&a.conn().active_at),
        "idle" => |a, b, _| a.conn().active_at.cmp(&b.conn().active_at),
        "rtt" => |a, b, _| b.conn().rtt.cmp(&a.conn().rtt),
        "uptime" => |a, b, now| a.lifetime(now).cmp(&b.lifetime(now)),
        "stop" => |a, b, now| b.end(now).cmp(&a.end(now)),
        "reason" => |a, b, _| {
            let reason = |row: &Row| row.closed().map(|closed| closed.reason.to_string());
            reason(a).cmp(&reason(b))
        },
        _ => return Err(format!("invalid sorting option: {sort}")),
    })
}

pub fn connz(observer: &Observer, options: &ConnzOptions) -> Result<Connz, String> {
    let order = order(options)?;
    let filter = Some(options.filter_subject.as_bytes()).filter(|filter| !matches!(*filter, [] | b">"));
    if filter.is_some() && options.acc.is_empty() {
        return Err("filter by subject only valid with account filtering".into());
    }
    let account = observer.find_account(&options.acc);
    let (mut rows, total) = match account {
        None if !options.acc.is_empty() => (Vec::new(), 0),
        _ => gather(observer, options, account, filter),
    };
    rows.retain(|row| options.mqtt_client.is_empty() && ["", &*row.conn().user].contains(&&*options.user));
    let now = observer.clock.now();
    rows.sort_unstable_by(|a, b| order(a, b, now.instant).then(a.conn().client.0.cmp(&b.conn().client.0)));

    let page = Page::new(options.offset, if options.cid == 0 { options.limit } else { 1 });
    let rows: Vec<_> = page.of(rows).collect();
    let wants_subs = options.subscriptions || options.subscriptions_detail;
    let open_subs = if wants_subs { subscriptions_of(observer, &rows) } else { HashMap::new() };
    let describe = |row: &Row| {
        let open_subs = || open_subs.get(&row.conn().client).map_or(&[][..], Vec::as_slice);
        describe(observer, row, row.closed().map_or_else(open_subs, |closed| &closed.subs), options, now)
    };
    let connections = rows.iter().map(describe).collect();
    Ok(Connz { stamp: Stamp::new(observer), num_connections: rows.len(), total, page, connections })
}

/// The connections that the shards can tell apart, and the total.
fn gather(
    observer: &Observer,
    options: &ConnzOptions,
    account: Option<AccountId>,
    filter: Option<&[u8]>,
) -> (Vec<Row>, usize) {
    let scope = Scope { account, clients: (options.cid != 0).then(|| Arc::new([ClientId(options.cid)].into())) };
    let (mut rows, mut total) = (Vec::new(), 0);
    if options.state != State::Closed {
        let mut scope = scope.clone();
        if let Some(filter) = filter {
            let subjects = Subjects::Overlapping(filter.into());
            let query = SubQuery { scope, subjects, group: None, kept_max: usize::MAX, is_one_each: true };
            let subs =
                observer.survey(|| survey::subscriptions(query.clone())).into_iter().flat_map(Findings::into_kept);
            scope = Scope { account, clients: Some(Arc::new(subs.map(|sub| sub.client).collect())) };
        }
        for found in observer.survey(|| survey::connections(scope.clone())) {
            total += found.count;
            rows.extend(found.into_kept().map(Box::new).map(Row::Open));
        }
    }
    if options.state != State::Open {
        // One that closed between the two surveys is listed once.
        let open: HashSet<_> = rows.iter().map(|row| row.conn().client).collect();
        for found in observer.survey(|| survey::closed_connections(scope.clone())) {
            total += found.count;
            rows.extend(found.into_kept().filter(|closed| !open.contains(&closed.conn.client)).map(Row::Closed));
        }
    }
    (rows, total)
}

fn subscriptions_of(observer: &Observer, rows: &[Row]) -> HashMap<ClientId, Vec<SubFacts>> {
    let open = rows.iter().filter(|row| row.closed().is_none()).map(|row| row.conn().client);
    let scope = Scope { account: None, clients: Some(Arc::new(open.collect())) };
    let query = SubQuery { scope, kept_max: usize::MAX, ..SubQuery::default() };
    let mut by_client = HashMap::<_, Vec<_>>::new();
    for sub in observer.survey(|| survey::subscriptions(query.clone())).into_iter().flat_map(Findings::into_kept) {
        by_client.entry(sub.client).or_default().push(sub);
    }
    by_client
}

fn describe(observer: &Observer, row: &Row, subs: &[SubFacts], options: &ConnzOptions, now: Moment) -> ConnInfo {
    let (conn, closed) = (row.conn(), row.closed());
    let (ip, port) = ip_and_port(conn);
    let account = if options.auth { observer.account_name(conn.account).to_string() } else { String::new() };
    let (listed, detailed) = match (options.subscriptions, options.subscriptions_detail) {
        (_, true) => (&[][..], subs),
        (true, false) => (subs, &[][..]),
        (false, false) => Default::default(),
    };
    ConnInfo {
        cid: conn.client.0,
        kind: kind_name(conn),
        r#type: protocol_name(conn),
        shard: conn.shard.0,
        ip,
        port,
        start: now.time_of(conn.opened_at),
        last_activity: now.time_of(conn.active_at),
        stop: closed.map(|closed| now.time_of(closed.at)),
        reason: closed.map(|closed| closed.reason.to_string()),
        rtt: round_trip(conn),
        uptime: uptime(row.lifetime(now.instant)),
        idle: uptime(row.end(now.instant) - conn.active_at),
        pending_bytes: conn.pending_bytes,
        in_msgs: conn.received.msgs,
        out_msgs: conn.delivered.msgs,
        in_bytes: conn.received.bytes,
        out_bytes: conn.delivered.bytes,
        stalls: conn.stalls,
        subscriptions: conn.subscriptions,
        name: conn.metadata.name.clone(),
        lang: conn.metadata.lang.clone(),
        version: conn.metadata.version.clone(),
        tls: conn.tls.as_ref().map(|tls| TlsInfo::new(tls, options.auth)),
        authorized_user: if options.auth { conn.user.to_string() } else { String::new() },
        account: if conn.account == AccountId::GLOBAL { String::new() } else { account.clone() },
        name_tag: account,
        proxy: conn.proxy.as_ref().map(|key| serde_json::json!({"key": key})),
        subscriptions_list: listed.iter().map(|sub| text(&sub.filter)).collect(),
        subscriptions_list_detail: detailed.iter().map(|sub| SubDetail::new(sub, None)).collect(),
    }
}

/// One open connection, as the report shows it by default.
pub fn conn_info(observer: &Observer, conn: &ConnFacts) -> serde_json::Value {
    let row = Row::Open(Box::new(conn.clone()));
    serde_json::json!(describe(observer, &row, &[], &ConnzOptions::default(), observer.clock.now()))
}

pub fn round_trip(conn: &ConnFacts) -> String {
    GoDuration(nanos(conn.rtt)).to_string()
}

/// Empty and 0 for a Unix socket.
pub fn ip_and_port(conn: &ConnFacts) -> (String, u16) {
    if conn.listener_kind == ListenerKind::Unix {
        return Default::default();
    }
    (conn.address.ip().to_canonical().to_string(), conn.address.port())
}

pub fn kind_name(conn: &ConnFacts) -> &'static str {
    LinkKind::of(conn.listener_kind).map_or("Client", LinkKind::title)
}

/// Empty for a link.
pub fn protocol_name(conn: &ConnFacts) -> &'static str {
    match conn.listener_kind {
        ListenerKind::WebSocket => "websocket",
        kind if LinkKind::of(kind).is_some() => "",
        _ => "nats",
    }
}
