//! Sums up the selected operations by kind, subject and connection, as tables or as one JSON object per row.

use hdrhistogram::Histogram;

use super::out::Out;
use super::tally::{Counts, Tally};
use crate::protocol::{Sender, Verb};
use crate::tools::dissect::item::{Endpoint, Item, Notice};

/// Longer latencies count as this: an hour.
const LATENCY_NS_MAX: u64 = 3_600_000_000_000;

pub struct Stats {
    operations: [Counts; Verb::ALL.len()],
    subjects: Tally<()>,
    /// Labelled with the client and the server.
    connections: Tally<[Endpoint; 2]>,
    latencies_ns: Histogram<u64>,
    gaps: u64,
    gap_bytes: u64,
    encrypted: u64,
}

impl Default for Stats {
    fn default() -> Self {
        let (operations, subjects, connections) = Default::default();
        let latencies_ns = Histogram::new_with_max(LATENCY_NS_MAX, 3).expect("the bounds are valid");
        Self { operations, subjects, connections, latencies_ns, gaps: 0, gap_bytes: 0, encrypted: 0 }
    }
}

/// A table's name, and its column headings: the key, the two counts and the bytes.
struct Table(&'static str, [&'static str; 4]);

const OPERATIONS: Table = Table("operation", ["Operation", "From clients", "From servers", "Wire bytes"]);
const SUBJECTS: Table = Table("subject", ["Subject", "Published", "Delivered", "Message bytes"]);
const CONNECTIONS: Table = Table("connection", ["Connection", "From client", "From server", "Wire bytes"]);

enum Key<'a> {
    Text(&'static str, &'a [u8]),
    Connection(u64, [Endpoint; 2]),
    /// `total` or `others`.
    Sum(&'static str),
}

impl Stats {
    #[inline]
    pub fn count(&mut self, item: &Item<'_>) {
        let place = item.place;
        let is_from_client = place.sender == Sender::Client;
        let (from_clients, from_servers) = (is_from_client.into(), (!is_from_client).into());
        let counts = Counts { from_clients, from_servers, bytes: item.wire_len() as u64 };
        self.operations[item.verb() as usize].add(counts);
        self.connections.add(&place.connection.to_be_bytes(), counts, || {
            if is_from_client { [place.source, place.destination] } else { [place.destination, place.source] }
        });
        if let Some((subject, bytes)) = item.subject().zip(item.total_len()) {
            self.subjects.add(subject, Counts { bytes, ..counts }, || ());
        }
        if let Some(latency_ns) = item.latency_ns() {
            self.latencies_ns.saturating_record(latency_ns.max(0) as u64);
        }
    }

    pub fn count_notice(&mut self, notice: &Notice) {
        match notice {
            Notice::Gap(len, _) => (self.gaps, self.gap_bytes) = (self.gaps + 1, self.gap_bytes + len),
            Notice::Encrypted => self.encrypted += 1,
            _ => {}
        }
    }

    pub fn print(&self, out: &mut Out<'_>, top: usize, as_json: bool) {
        let mut total = Counts::default();
        self.operations.iter().for_each(|counts| total.add(*counts));
        let rows = Verb::ALL.map(|it| (Key::Text("nats.op", it.name().as_bytes()), self.operations[it as usize]));
        OPERATIONS.print(out, rows.into_iter().chain([(Key::Sum("total"), total)]), as_json);

        let (rows, rest) = self.subjects.ranking(top);
        let rows = rows.into_iter().map(|(subject, (), counts)| (Key::Text("nats.subject", subject), counts));
        SUBJECTS.print(out, rows.chain([(Key::Sum("others"), rest)]), as_json);

        let (rows, rest) = self.connections.ranking(top);
        let id = |key: &[u8]| u64::from_be_bytes(key.try_into().expect("the key is an id"));
        let rows = rows.into_iter().map(|(key, ends, counts)| (Key::Connection(id(key), ends), counts));
        CONNECTIONS.print(out, rows.chain([(Key::Sum("others"), rest)]), as_json);

        self.print_footer(out, as_json);
    }

    fn print_footer(&self, out: &mut Out<'_>, as_json: bool) {
        let Self { latencies_ns, gaps, gap_bytes, encrypted, .. } = self;
        let replies = latencies_ns.len();
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| latencies_ns.value_at_quantile(quantile) as f64 / 1e9);
        if replies > 0 {
            out.raw(match as_json {
                true => {
                    format!(r#"{{"table":"latency","replies":{replies},"p50":{p50:.9},"p99":{p99:.9},"max":{max:.9}}}"#)
                }
                false => format!("Replies: {replies}, with latency p50 {p50:.6} s, p99 {p99:.6} s, max {max:.6} s"),
            });
            out.raw("\n");
        }
        if as_json {
            out.raw(format!(r#"{{"table":"unread","gaps":{gaps},"gap_bytes":{gap_bytes},"encrypted":{encrypted}}}"#));
            out.raw("\n");
            return;
        }
        if *gaps > 0 {
            out.raw(format!("Gaps: {gaps}, of {gap_bytes} bytes in all\n"));
        }
        if *encrypted > 0 {
            out.raw(format!("Connections skipped as encrypted: {encrypted}\n"));
        }
    }
}

impl Table {
    /// Rows that count nothing are left out.
    fn print<'a>(&self, out: &mut Out<'_>, rows: impl Iterator<Item = (Key<'a>, Counts)>, as_json: bool) {
        const KEY_WIDTH_MAX: usize = 100;
        let rows = rows.filter(|row| row.1.operations() > 0 || matches!(row.0, Key::Sum("total")));
        if as_json {
            return rows.for_each(|(key, counts)| self.print_json(out, &key, counts));
        }
        let rows: Vec<_> = rows.map(|(key, counts)| (key.to_text(), counts)).collect();
        let [heading, first, second, bytes] = self.1;
        let width = rows.iter().map(|row| row.0.chars().count()).fold(heading.len(), usize::max).min(KEY_WIDTH_MAX);
        out.raw(format!("{heading:width$} {:>12} {first:>13} {second:>13} {bytes:>15}\n", "Count"));
        for (key, counts @ Counts { from_clients, from_servers, bytes }) in rows {
            let count = counts.operations();
            out.raw(format!("{key:width$} {count:>12} {from_clients:>13} {from_servers:>13} {bytes:>15}\n")).spill();
        }
        out.raw("\n");
    }

    fn print_json(&self, out: &mut Out<'_>, key: &Key<'_>, counts: Counts) {
        out.raw(r#"{"table":""#).raw(self.0).raw("\",");
        match key {
            Key::Text(field, text) => out.raw(format!("\"{field}\":\"")).json_text(text).raw("\""),
            Key::Connection(id, [client, server]) => {
                out.raw(format!(r#""tcp.stream":{id},"client":"{client}","server":"{server}""#))
            }
            Key::Sum(name) => out.raw(format!("\"{name}\":true")),
        };
        out.raw(r#","count":"#).number(counts.operations()).raw(r#","from_clients":"#).number(counts.from_clients);
        out.raw(r#","from_servers":"#).number(counts.from_servers).raw(r#","bytes":"#).number(counts.bytes);
        out.raw("}\n").spill();
    }
}

impl Key<'_> {
    fn to_text(&self) -> String {
        match self {
            Self::Text(_, text) => super::one_line(text),
            Self::Connection(id, [client, server]) => format!("{client} -> {server} (stream {id})"),
            Self::Sum(name) => format!("({name})"),
        }
    }
}
