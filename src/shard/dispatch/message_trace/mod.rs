//! Reports on the way that one message took, when its headers ask for that.
//!
//! A traced message reaches those that it would otherwise, in the same order with its publisher's others; a dry run
//! reaches nobody and changes nothing. A report shows nothing beyond an import that does not allow tracing.
//! Each server on the way sends a report of its own, and the hops that they name join them into a tree.
//!
//! A traced message takes the same walk as any other, with a [`Tracer`] as its visitor, which allocates. Other messages
//! pay only for [`Dispatcher::may_trace`], and only if they have headers.

mod calls;
mod export;
mod report;
mod request;
mod tracer;

use memchr::memmem::Finder;
use tracing::error;

pub use self::report::Report;
use self::report::{Event, Party, Waiting};
use self::request::{DESTINATION, NoTrace, TraceRequest};
use self::tracer::Tracer;
use super::imports::ImportPath;
use super::{Backpressure, Dispatcher};
use crate::accounts::Mapped;
use crate::base::ids::{AccountId, LinkId, Via};
use crate::base::log_throttle::LogThrottle;
use crate::protocol::link::{Forwarding, ReplyRoute};
use crate::protocol::{Message, Refusal};
use crate::rings::{Envelope, Origin, OriginKind};
use crate::shard::peer::operations::{self, RESERVED_SUBJECTS};
use crate::subject;
use crate::sublist::Resolver;

/// Deflating a larger report would hold up the shard. Snappy needs no limit: it is about as fast as writing the JSON.
const DEFLATED_BYTES_MAX: usize = 64 << 10;
/// How much of an invalid destination the log shows.
const LOGGED_BYTES_MAX: usize = 128;

pub struct Traces {
    destination_header: Box<Finder<'static>>,
    waiting: Waiting,
    /// For the traces that links ask for and do not get.
    refusals: LogThrottle,
}

impl Default for Traces {
    fn default() -> Self {
        Self {
            destination_header: Box::new(Finder::new(DESTINATION)),
            waiting: Waiting::default(),
            refusals: LogThrottle::default(),
        }
    }
}

/// What becomes of a message whose headers may ask for a trace.
pub enum Screened<'a> {
    /// The message goes on like any other, in this form.
    Untraced(Message<'a>),
    /// The report has its first event. It must be given to [`Dispatcher::finish_trace`].
    Traced(Report),
    Dropped,
}

impl Dispatcher {
    /// False for nearly all messages that are not to be traced.
    #[inline]
    pub fn may_trace(&self, message: &Message<'_>, account: AccountId) -> bool {
        self.traces.destination_header.find(message.headers()).is_some()
            || self.connections.accounts.get(account).message_trace.is_some()
    }

    /// Reads what a message from a client or a link asks for. `tail` holds the message if its headers must change.
    #[inline(never)]
    pub fn screen_for_trace<'a>(
        &mut self,
        message: &Message<'a>,
        origin: &Origin,
        tail: &'a mut Vec<u8>,
    ) -> Screened<'a> {
        let (id, is_first_server) = (origin.conn.conn(), origin.via == Via::Local);
        let by_account = self.connections.accounts.get(origin.account).message_trace.as_ref();
        let request = match TraceRequest::read(message.headers(), by_account, is_first_server, &mut self.rng) {
            Ok(request) => request,
            Err(NoTrace::NotAsked) => return Screened::Untraced(*message),
            Err(NoTrace::NotSampled) => return Screened::Untraced(self.disarmed(message, tail)),
            Err(NoTrace::NamesOriginAccount { is_dry_run }) => {
                let message = self.disarmed(message, tail);
                return self.decline_trace(message, origin, is_dry_run, "it names an origin account");
            }
        };
        let (connections, destination) = (&mut self.connections, &request.destination[..]);
        if !is_subject(destination) || destination.len() > connections.limits.max_control_line {
            let start = String::from_utf8_lossy(&destination[..destination.len().min(LOGGED_BYTES_MAX)]);
            let reason = format!("{start:?} is not a subject to send the report to");
            return self.decline_trace(*message, origin, request.is_dry_run, &reason);
        }
        let conn = &connections.table[id];
        let is_allowed = match conn.peer.link().and_then(|link| link.open.as_ref()) {
            Some(open) => open.rules.may_receive(destination, &mut connections.walk),
            None => conn.peer.permissions().is_none_or(|it| it.may_publish(destination, &mut connections.walk)),
        };
        if !is_allowed || operations::is_under(destination, &RESERVED_SUBJECTS) {
            if is_first_server {
                connections.refuse(id, Refusal::Publish(destination));
            } else if self.traces.refusals.allows(connections.now) {
                error!("{conn} - Publish Violation on {:?}", text(destination));
            }
            return Screened::Dropped;
        }
        let mut report = Report::new(self.traces.waiting.next_id(), request, message, origin.account);
        report.hop = request::hop(message.headers()).filter(|_| !is_first_server);
        let (acc, subj) = (connections.accounts.name_of(origin.account).into(), text(message.subject));
        report.add(connections.now, Event::Ingress { from: Party::of(conn), acc, subj, error: None });
        Screened::Traced(report)
    }

    fn decline_trace<'a>(
        &mut self,
        message: Message<'a>,
        origin: &Origin,
        is_dry_run: bool,
        reason: &str,
    ) -> Screened<'a> {
        let (id, is_from_client) = (origin.conn.conn(), origin.via == Via::Local);
        if is_from_client || self.traces.refusals.allows(self.connections.now) {
            error!("{} - Cannot trace a message: {reason}", self.connections.table[id]);
        }
        if is_dry_run && is_from_client {
            self.connections.acknowledge(id);
        }
        if is_dry_run { Screened::Dropped } else { Screened::Untraced(message) }
    }

    /// Whether its headers name a destination for a report, as another server would read them.
    #[inline(never)]
    pub(super) fn asks_for_trace(&mut self, message: &Message<'_>) -> bool {
        self.traces.destination_header.find(message.headers()).is_some()
            && TraceRequest::read(message.headers(), None, false, &mut self.rng) != Err(NoTrace::NotAsked)
    }

    /// Another server takes a trace's destination on trust. So only a trace that has been checked, for the account that the
    /// message is now in, may cross a link. This is for all else, such as a header that an import has made readable.
    #[cold]
    pub(super) fn send_disarmed(
        &mut self,
        link: LinkId,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let mut tail = Vec::new();
        let envelope = envelope.with_message(self.disarmed(&envelope.message, &mut tail));
        self.port.begin_message();
        let is_taken = self.send_to_link_as_is(link, forwarding, &envelope, backpressure);
        self.port.begin_message();
        is_taken
    }

    /// Copies the message with headers that start no new trace.
    fn disarmed<'a>(&mut self, message: &Message<'a>, tail: &'a mut Vec<u8>) -> Message<'a> {
        let mut headers = self.connections.buffers.take_vec();
        request::write_disarmed(message.headers(), &mut headers);
        let copy = Message::compose(message.subject, message.reply(), &headers, message.payload(), tail);
        self.connections.buffers.give_vec(headers);
        self.connections.work.add(copy.tail.len());
        copy
    }

    /// Maps and authorizes a client's message as for any other publish, and then walks it.
    pub fn publish_traced(
        &mut self,
        resolver: &mut Resolver,
        message: &Message<'_>,
        origin: &Origin,
        report: &mut Report,
        backpressure: &mut Backpressure,
    ) {
        let (connections, id, mut renamed) = (&mut self.connections, origin.conn.conn(), Vec::new());
        if connections.table[id].peer.session().options().pedantic && !subject::is_valid_literal(message.subject) {
            connections.refuse(id, Refusal::InvalidPublishSubject);
        }
        let mappings = &connections.accounts.get(origin.account).mappings;
        let mapped = mappings.apply(message.subject, &mut connections.walk, &mut self.rng, &mut renamed);
        let admitted =
            Message { subject: if mapped == Mapped::Renamed { &renamed } else { message.subject }, ..*message };
        report.note_mapping(connections.now, mapped, &renamed);
        if mapped == Mapped::Dropped {
            return connections.acknowledge(id);
        } else if let Err(refusal) = operations::authorize_publish(connections, id, &admitted) {
            return report.set_ingress_error(refusal.to_string());
        }
        let envelope = Envelope::new(admitted, *origin);
        let is_heard = Tracer::new(report, backpressure).walk(self, resolver, &envelope, ImportPath::default());
        if !is_heard && origin.wants_status && !message.reply().is_empty() {
            self.tell_requester(resolver, &admitted, origin);
        }
    }

    /// Walks a message from another server, which has been mapped and authorized. `route` is what its subject had.
    pub fn relay_traced(
        &mut self,
        resolver: &mut Resolver,
        route: Option<ReplyRoute>,
        envelope: &Envelope<'_>,
        report: &mut Report,
        backpressure: &mut Backpressure,
    ) {
        let mut tracer = Tracer::new(report, backpressure);
        match route {
            Some(route) => self.receive_routed_reply(resolver, route, envelope, &mut tracer),
            None => _ = tracer.walk(self, resolver, envelope, ImportPath::default()),
        }
    }

    /// Sends the report, or keeps it until other shards and streams have answered.
    pub fn finish_trace(&mut self, resolver: &mut Resolver, report: Report, backpressure: &mut Backpressure) {
        if report.is_complete() {
            self.send_report(resolver, report, backpressure);
        } else {
            self.traces.waiting.insert(report);
            self.shed_reports(resolver, backpressure);
        }
    }

    /// Sends the oldest reports as they are, while too many wait.
    fn shed_reports(&mut self, resolver: &mut Resolver, backpressure: &mut Backpressure) {
        while let Some(report) = self.traces.waiting.poll_excess() {
            self.send_report(resolver, report, backpressure);
        }
    }

    fn send_report(&mut self, resolver: &mut Resolver, report: Report, backpressure: &mut Backpressure) {
        let json = report.to_json(&self.connections);
        self.connections.work.add(json.len());
        let ((headers, payload), mut tail) = (report.request.encoding.encode(json, DEFLATED_BYTES_MAX), Vec::new());
        let message = Message::compose(&report.request.destination, b"", headers.as_bytes(), &payload, &mut tail);
        let origin = self.connections.own_origin(OriginKind::TraceReport, report.account);
        self.deliver_all(resolver, &Envelope::new(message, origin), ImportPath::default(), backpressure);
    }
}

/// Unlike a subject from a control line, one from a header may hold blanks and line ends.
fn is_subject(subject: &[u8]) -> bool {
    subject::is_valid_literal(subject) && !subject.iter().any(u8::is_ascii_whitespace)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
