//! One message's report, in nats-server's JSON, and the reports that wait to hear from other shards or from streams.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::export::Export;
use super::request::{self, TraceRequest};
use super::text;
use crate::accounts::Mapped;
use crate::base::ids::AccountId;
use crate::cluster::LinkKind;
use crate::jetstream::StreamTrace;
use crate::protocol::{Message, NATS_VERSION, Refusal};
use crate::shard::conn::Connection;
use crate::shard::conn::connections::Connections;

/// nats-server's numbers for the kinds of connection.
const CLIENT: u8 = 0;
const ROUTE: u8 = 1;
const GATEWAY: u8 = 2;
const LEAF: u8 = 4;

/// Beyond this, a report takes no further event and says that it is incomplete.
const REPORT_BYTES_MAX: usize = 4 << 20;
/// Beyond this on a shard, the oldest reports leave incomplete.
const WAITING_BYTES_MAX: usize = 64 << 20;
/// What a report and a step are charged, besides their texts.
const REPORT_BYTES: usize = 512;
const STEP_BYTES: usize = 256;

/// The connection that a message comes in on, or leaves by.
#[derive(Serialize, Deserialize)]
pub struct Party {
    kind: u8,
    cid: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

impl Party {
    pub fn of(conn: &Connection) -> Self {
        let kind = match conn.peer.link().map(|link| link.kind) {
            None => CLIENT,
            Some(LinkKind::Route) => ROUTE,
            Some(LinkKind::Gateway) => GATEWAY,
            Some(LinkKind::Leaf) => LEAF,
        };
        let name = match conn.peer.link() {
            Some(link) => Some(link.remote.name.clone()),
            None => conn.peer.session().metadata().map(|it| it.name.to_string()),
        };
        Self { kind, cid: conn.client().0, name: name.filter(|name| !name.is_empty()) }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Event {
    #[serde(rename = "in")]
    Ingress {
        #[serde(flatten)]
        from: Party,
        acc: String,
        subj: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    #[serde(rename = "sm")]
    Mapping { to: String },
    #[serde(rename = "se")]
    StreamExport { acc: String, to: String },
    #[serde(rename = "si")]
    ServiceImport { acc: String, from: String, to: String },
    #[serde(rename = "js")]
    JetStream(StreamTrace),
    #[serde(rename = "eg")]
    Egress {
        #[serde(flatten)]
        to: Party,
        /// What the server behind a link gets as `Nats-Trace-Hop`.
        #[serde(skip_serializing_if = "Option::is_none")]
        hop: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        acc: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        sub: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        queue: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
}

impl Event {
    fn text_bytes(&self) -> usize {
        let len = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        match self {
            Self::Ingress { from, acc, subj, error } => len(&from.name) + acc.len() + subj.len() + len(error),
            Self::Mapping { to } => to.len(),
            Self::StreamExport { acc, to } => acc.len() + to.len(),
            Self::ServiceImport { acc, from, to } => acc.len() + from.len() + to.len(),
            Self::JetStream(StreamTrace { stream, subject, error, .. }) => stream.len() + len(subject) + len(error),
            Self::Egress { to, hop, acc, sub, queue, error } => {
                len(&to.name) + len(hop) + len(acc) + len(sub) + len(queue) + len(error)
            }
        }
    }
}

/// How a message came to a subscriber or a stream.
#[derive(Default)]
pub struct DeliveryPath {
    /// `None` in the publisher's own.
    pub account: Option<String>,
    pub export: Option<Export>,
}

enum Step {
    Awaited(Arc<DeliveryPath>),
    /// An event, after the export that led to it.
    Known(Instant, Option<Box<Event>>, Event),
    /// The subscriber had gone, or is the broker's own.
    Blank,
}

pub struct Report {
    pub id: u64,
    pub request: TraceRequest,
    pub account: AccountId,
    /// The hop that brought the message here. `None` on the publisher's server.
    pub hop: Option<String>,
    hops_begun: u32,
    headers: Vec<u8>,
    message_bytes: u32,
    steps: Vec<Step>,
    awaited: usize,
    bytes: usize,
    has_gaps: bool,
}

#[derive(Serialize)]
struct TimedEvent<'a> {
    #[serde(flatten)]
    event: &'a Event,
    ts: String,
}

#[derive(Serialize)]
struct ReportJson<'a> {
    server: Value,
    request: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    hops: Option<NonZeroUsize>,
    events: Vec<TimedEvent<'a>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    incomplete: bool,
}

impl Report {
    pub fn new(id: u64, request: TraceRequest, message: &Message<'_>, account: AccountId) -> Self {
        let (headers, message_bytes) = (message.headers().to_vec(), message.shape.body_len);
        Self {
            id,
            request,
            account,
            hop: None,
            hops_begun: 0,
            headers,
            message_bytes,
            steps: Vec::new(),
            awaited: 0,
            bytes: 0,
            has_gaps: false,
        }
    }

    /// Says in the first event why the message goes nowhere.
    pub fn set_ingress_error(&mut self, reason: String) {
        if let Some(Step::Known(_, _, Event::Ingress { error, .. })) = self.steps.first_mut() {
            self.bytes += reason.len();
            *error = Some(reason);
        }
    }

    pub fn note_denial(&mut self, subject: &[u8]) {
        self.set_ingress_error(Refusal::Publish(subject).to_string());
    }

    /// `subject` is what the account's mappings have made of the message's own.
    pub fn note_mapping(&mut self, now: Instant, mapped: Mapped, subject: &[u8]) {
        match mapped {
            Mapped::No => {}
            Mapped::Renamed => self.add(now, Event::Mapping { to: text(subject) }),
            Mapped::Dropped => {
                self.set_ingress_error("Not delivered because its mapping drops a share of messages".into());
            }
        }
    }

    /// Names the next link that the message crosses.
    pub fn begin_hop(&mut self) -> String {
        self.hops_begun += 1;
        match &self.hop {
            Some(earlier) => format!("{earlier}.{}", self.hops_begun),
            None => self.hops_begun.to_string(),
        }
    }

    pub fn hops_begun(&self) -> u32 {
        self.hops_begun
    }

    pub fn is_complete(&self) -> bool {
        self.awaited == 0
    }

    fn weight_bytes(&self) -> usize {
        REPORT_BYTES + self.request.destination.len() + self.headers.len() + self.bytes
    }

    fn charge(&mut self, bytes: usize) -> bool {
        let fits = self.bytes + bytes <= REPORT_BYTES_MAX;
        self.bytes += if fits { bytes } else { 0 };
        self.has_gaps |= !fits;
        fits
    }

    pub fn add(&mut self, now: Instant, event: Event) {
        if self.charge(STEP_BYTES + event.text_bytes()) {
            self.steps.push(Step::Known(now, None, event));
        }
    }

    /// Keeps a place for an event, which must then be given to `fill`. Half of the room stays free for the texts.
    pub fn reserve(&mut self, delivery_path: &Arc<DeliveryPath>) -> u32 {
        if self.steps.len() * STEP_BYTES >= REPORT_BYTES_MAX / 2 || !self.charge(STEP_BYTES) {
            self.has_gaps = true;
            return u32::MAX;
        }
        self.awaited += 1;
        self.steps.push(Step::Awaited(Arc::clone(delivery_path)));
        self.steps.len() as u32 - 1
    }

    pub fn fill(&mut self, now: Instant, place: u32, event: Option<Event>) {
        let Some(step @ Step::Awaited(_)) = self.steps.get_mut(place as usize) else { return };
        self.awaited -= 1;
        let (Step::Awaited(delivery_path), Some(mut event)) = (std::mem::replace(step, Step::Blank), event) else {
            return;
        };
        let export = delivery_path.export.as_ref();
        if let Event::Egress { to: Party { kind: CLIENT | LEAF, .. }, acc, sub, .. } = &mut event {
            acc.clone_from(&delivery_path.account);
            if let Some((export, sub)) = export.zip(sub.as_mut()) {
                *sub = export.narrowed_to(sub);
            }
        }
        let export = export.map(|it| Box::new(Event::StreamExport { acc: it.account.clone(), to: it.to.clone() }));
        if self.charge(event.text_bytes() + export.as_ref().map_or(0, |export| export.text_bytes())) {
            self.steps[place as usize] = Step::Known(now, export, event);
        }
    }

    pub fn to_json(&self, connections: &Connections) -> Vec<u8> {
        let (info, config) = (&connections.settings.info, &connections.settings.config);
        let time = |at| connections.shared.time_of(at).to_string();
        let directory = connections.shared.cluster.directory();
        let mut server = json!({
            "name": info.server_name,
            "host": info.host,
            "id": info.server_id,
            "cluster": Some(&directory.cluster_name).filter(|name| !name.is_empty()),
            "domain": info.domain,
            "ver": NATS_VERSION,
            "tags": Some(&config.server_tags).filter(|tags| !tags.is_empty()),
            "metadata": Some(&config.server_metadata).filter(|metadata| !metadata.is_empty()),
            "jetstream": info.jetstream,
            "flags": u8::from(info.jetstream),
            "seq": self.id * connections.shared.rings.shards() as u64 + u64::from(connections.id.0),
            "time": time(connections.now),
        });
        server.as_object_mut().expect("it was just made").retain(|_, value| !value.is_null());
        let mut events = Vec::new();
        for step in &self.steps {
            if let Step::Known(at, export, event) = step {
                events.extend(
                    export.as_deref().into_iter().chain([event]).map(|event| TimedEvent { event, ts: time(*at) }),
                );
            }
        }
        let request = json!({"header": request::by_name(&self.headers), "msgsize": self.message_bytes});
        let hops = events.iter().filter(|it| matches!(it.event, Event::Egress { hop: Some(_), .. })).count();
        let hops = NonZeroUsize::new(hops);
        let whole = ReportJson { server, request, hops, events, incomplete: self.has_gaps || !self.is_complete() };
        serde_json::to_vec(&whole).expect("it is plain data")
    }
}

#[derive(Default)]
pub struct Waiting {
    reports: BTreeMap<u64, Report>,
    bytes: usize,
    last_id: u64,
}

impl Waiting {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn insert(&mut self, report: Report) {
        self.bytes += report.weight_bytes();
        self.reports.insert(report.id, report);
    }

    pub fn remove(&mut self, id: u64) -> Option<Report> {
        self.reports.remove(&id).inspect(|report| self.bytes -= report.weight_bytes())
    }

    /// The oldest, if too many wait.
    pub fn poll_excess(&mut self) -> Option<Report> {
        let oldest = *self.reports.keys().next().filter(|_| self.bytes > WAITING_BYTES_MAX)?;
        self.remove(oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ContentEncoding;

    fn report(id: u64, header_bytes: usize) -> Report {
        let request =
            TraceRequest { destination: b"t".into(), is_dry_run: false, encoding: ContentEncoding::Unspecified };
        let mut tail = Vec::new();
        Report::new(
            id,
            request,
            &Message::compose(b"a", b"", &vec![0; header_bytes], b"", &mut tail),
            AccountId::GLOBAL,
        )
    }

    #[test]
    fn a_report_stops_growing_at_its_limit_and_still_completes() {
        let (mut report, delivery_path, now) = (report(1, 0), Arc::default(), Instant::now());
        let places: Vec<_> = (0..20_000).map(|_| report.reserve(&delivery_path)).collect();
        assert!(!report.is_complete());
        places.into_iter().for_each(|place| report.fill(now, place, Some(Event::Mapping { to: "x".repeat(1000) })));
        assert!(report.is_complete() && report.has_gaps);
        assert!((REPORT_BYTES_MAX - 1000..=REPORT_BYTES_MAX).contains(&report.bytes));
    }

    #[test]
    fn the_oldest_reports_give_way() {
        let mut waiting = Waiting::default();
        (1..=5).for_each(|id| waiting.insert(report(id, WAITING_BYTES_MAX / 4)));
        let shed: Vec<_> = std::iter::from_fn(|| waiting.poll_excess()).map(|report| report.id).collect();
        assert_eq!(shed, [1, 2]);
        (3..=5).for_each(|id| assert!(waiting.remove(id).is_some()));
        assert_eq!(waiting.bytes, 0);
    }
}
