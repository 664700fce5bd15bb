//! What a service, or JetStream's API, is told about whoever asks. A client cannot forge it: the header is replaced at
//! every service import, and on the way to the API. A leaf node cannot claim an account other than its link's.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde::ser::SerializeMap;
use smallvec::SmallVec;

use crate::base::ids::AccountId;
use crate::cluster::{Directory, LinkKind};
use crate::protocol::REQUEST_INFO_HEADER;
use crate::protocol::headers::{HeaderBlock, VERSION};
use crate::rings::Origin;
use crate::shard::conn::connections::Connections;
use crate::shard::peer::Login;
use crate::transport::ListenerKind;

/// nats-server's `ClientInfo`.
#[derive(Default, Serialize)]
pub struct Requester<'a> {
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_text")]
    start: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u64>,
    acc: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    svc: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    user: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    lang: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    ver: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rtt: Option<u64>,
    #[serde(skip_serializing_if = "str::is_empty")]
    server: &'a str,
    #[serde(flatten)]
    clusters: Option<Clusters>,
    /// The server that the requester is connected to, or the leaf node itself.
    #[serde(skip)]
    home: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    kind: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    client_type: &'a str,
}

/// This server's cluster, and those that it has gateways to.
struct Clusters(Arc<Directory>);

impl Serialize for Clusters {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Directory { cluster_name, gateways, .. }, mut fields) = (&*self.0, serializer.serialize_map(None)?);
        if !cluster_name.is_empty() {
            fields.serialize_entry("cluster", cluster_name)?;
        }
        let others: SmallVec<[&str; 8]> =
            gateways.iter().filter(|it| it.outbound.is_some()).map(|it| it.name.as_str()).collect();
        if !others.is_empty() {
            fields.serialize_entry("alts", &others[..])?;
        }
        fields.end()
    }
}

fn as_text<S: serde::Serializer>(time: &Option<Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&time.unwrap_or_default())
}

impl<'a> Requester<'a> {
    /// Describes a message's publisher. Without `is_detailed`, or for anybody but a client or a leaf node of this
    /// shard, the description holds little more than the account.
    pub fn of(connections: &'a Connections, origin: &Origin, is_detailed: bool) -> Self {
        let settings = &connections.settings;
        let acc = connections.accounts.name_of(origin.account);
        let conn = connections.table.find(origin.conn.conn(), origin.client);
        let conn = conn.filter(|conn| conn.peer.link().is_none_or(|link| link.kind == LinkKind::Leaf));
        let leaf = conn.and_then(|conn| conn.peer.link());
        let home = leaf.map_or(settings.info.server_name.as_str(), |leaf| leaf.remote.name.as_str());
        let rtt = conn.map(|conn| conn.stats.rtt().as_nanos() as u64).filter(|&rtt| rtt > 0);
        let Some(conn) = conn.filter(|_| is_detailed) else { return Self { acc, rtt, home, ..Self::default() } };
        let metadata = conn.peer.session().metadata();
        Self {
            start: Some(connections.shared.time_of(conn.stats.opened_at())),
            host: Some(conn.socket.address().ip().to_canonical()),
            id: Some(conn.client().0),
            acc,
            svc: "",
            user: conn
                .peer
                .login()
                .and_then(Login::user)
                .map_or("", |user| if user.name.is_empty() { "[REDACTED]" } else { &user.name }),
            name: if leaf.is_some_and(|leaf| leaf.dial.is_none()) { home } else { metadata.map_or("", |it| &it.name) },
            lang: metadata.map_or("", |it| &it.lang),
            ver: metadata.map_or("", |it| &it.version),
            rtt,
            server: home,
            clusters: Some(Clusters(connections.shared.cluster.directory())),
            home,
            kind: if leaf.is_some() { "Leafnode" } else { "Client" },
            client_type: match conn.socket.listener_kind() {
                _ if leaf.is_some() => "",
                ListenerKind::WebSocket => "websocket",
                _ => "nats",
            },
        }
    }

    /// `via` is the last account that a chain of services has led through.
    pub fn add_path(&mut self, connections: &'a Connections, via: Option<AccountId>, names_server: bool) {
        self.svc = via.map_or("", |via| connections.accounts.name_of(via));
        if names_server {
            self.server = self.home;
            self.clusters.get_or_insert_with(|| Clusters(connections.shared.cluster.directory()));
        }
    }
}

/// What a header line says of the requester, in any spelling that a client might accept.
fn claim_in(line: &[u8]) -> Option<&[u8]> {
    let mut parts = line.splitn(2, |&byte| byte == b':');
    parts.next()?.trim_ascii().eq_ignore_ascii_case(REQUEST_INFO_HEADER).then(|| parts.next().unwrap_or_default())
}

/// If the headers name a requester, puts them in `out` with this as its account, and returns true.
pub fn bind_requester(given: &[u8], account: &str, out: &mut Vec<u8>) -> bool {
    let Some(claim) = HeaderBlock(given).possible_lines().find_map(claim_in) else { return false };
    let mut requester: serde_json::Map<_, _> = serde_json::from_slice(claim).unwrap_or_default();
    // Go reads names in any case.
    requester.retain(|name, _| !name.eq_ignore_ascii_case("acc"));
    requester.insert("acc".into(), account.into());
    out.clear();
    write_headers(given, &requester, out);
    true
}

/// Appends a header block: `given`, with the requester in place of whatever claimed to be it.
///
/// Clients differ in what they take for the end of a line, so every such end becomes a CRLF.
pub fn write_headers(given: &[u8], requester: &impl Serialize, out: &mut Vec<u8>) {
    let mut lines = HeaderBlock(given).possible_lines().peekable();
    let first = lines.next_if(|line| line.starts_with(VERSION)).unwrap_or(VERSION);
    for line in [first].into_iter().chain(lines.filter(|line| claim_in(line).is_none())) {
        out.extend_from_slice(line);
        out.extend_from_slice(b"\r\n");
    }
    out.extend_from_slice(REQUEST_INFO_HEADER);
    out.extend_from_slice(b": ");
    serde_json::to_writer(&mut *out, requester).expect("it is plain data");
    out.extend_from_slice(b"\r\n\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_the_header_survives_and_all_others_do() {
        let requester = Requester { acc: "A\r\n", ..Requester::default() };
        let cases = [
            ("", "NATS/1.0\r\n"),
            ("NATS/1.0 100 Hi\r\nA: Nats-Request-Info: x\r\n\r\n", "NATS/1.0 100 Hi\r\nA: Nats-Request-Info: x\r\n"),
            ("NATS/1.0\r\nNats-Request-Info: x\r\n nats-request-info :y\r\nB: 1\r\n\r\n", "NATS/1.0\r\nB: 1\r\n"),
            ("NATS/1.0\nNats-Request-Info: x\r\n\r\nB: 1\rNATS-REQUEST-INFO: y", "NATS/1.0\r\nB: 1\r\n"),
            ("Nats-Request-Info: x\r\n\r\n", "NATS/1.0\r\n"),
        ];
        for (given, kept) in cases {
            let mut out = Vec::new();
            write_headers(given.as_bytes(), &requester, &mut out);
            assert_eq!(
                String::from_utf8(out).unwrap(),
                format!("{kept}Nats-Request-Info: {{\"acc\":\"A\\r\\n\"}}\r\n\r\n")
            );
        }
    }
}
