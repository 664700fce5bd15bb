//! Reports on the way that one message took, when its headers ask for that.
//!
//! A traced message reaches those that it would otherwise, in the same order with its publisher's others; a dry run
//! reaches nobody and changes nothing. A report shows nothing beyond an import that does not allow tracing.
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

use self::report::{Event, Report, Waiting};
use self::request::{DESTINATION, TraceRequest};
use self::tracer::Tracer;
use super::imports::ImportPath;
use super::{Backpressure, Dispatcher};
use crate::accounts::Mapped;
use crate::base::ids::AccountId;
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
}

impl Default for Traces {
    fn default() -> Self {
        Self { destination_header: Box::new(Finder::new(DESTINATION)), waiting: Waiting::default() }
    }
}

impl Dispatcher {
    /// False for nearly all messages that are not to be traced.
    #[inline]
    pub fn may_trace(&self, message: &Message<'_>, account: AccountId) -> bool {
        self.traces.destination_header.find(message.headers()).is_some()
            || self.connections.accounts.get(account).message_trace.is_some()
    }

    /// Does all that there is to do with a client's message, or returns false if it is to be published untraced.
    #[inline(never)]
    pub fn trace(
        &mut self,
        resolver: &mut Resolver,
        message: &Message<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> bool {
        let (connections, id) = (&mut self.connections, origin.conn.conn());
        let by_account = connections.accounts.get(origin.account).message_trace.as_ref();
        let Some(request) = TraceRequest::read(message.headers(), by_account, &mut self.rng) else { return false };
        let (conn, destination) = (&connections.table[id], &request.destination[..]);
        if !is_subject(destination) || destination.len() > connections.limits.max_control_line {
            let start = String::from_utf8_lossy(&destination[..destination.len().min(LOGGED_BYTES_MAX)]);
            error!("{conn} - Cannot trace a message: {start:?} is not a subject to send the report to");
            if request.is_dry_run {
                connections.acknowledge(id);
            }
            return request.is_dry_run;
        }
        if operations::is_under(destination, &RESERVED_SUBJECTS)
            || conn
                .peer
                .permissions()
                .is_some_and(|permissions| !permissions.may_publish(destination, &mut connections.walk))
        {
            connections.refuse(id, Refusal::Publish(destination));
            return true;
        }
        let mut report = Report::new(self.traces.waiting.next_id(), request, message, origin.account);
        self.admit(resolver, message, origin, &mut report, backpressure);
        if report.is_complete() {
            self.send_report(resolver, report, backpressure);
        } else {
            self.traces.waiting.insert(report);
            self.shed_reports(resolver, backpressure);
        }
        true
    }

    /// Maps and authorizes the message as for any other publish, and then walks it.
    fn admit(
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
        let error = if mapped == Mapped::Dropped {
            connections.acknowledge(id);
            Some("Not delivered because its mapping drops a share of messages".into())
        } else {
            operations::authorize_publish(connections, id, &admitted).err().map(|refusal| refusal.to_string())
        };
        let (is_refused, conn) = (error.is_some(), &connections.table[id]);
        let (name, acc) = (calls::name_of(conn), connections.accounts.get(origin.account).name.clone());
        let subj = text(message.subject);
        report.add(
            connections.now,
            Event::Ingress { kind: report::CLIENT, cid: conn.client().0, name, acc, subj, error },
        );
        if mapped == Mapped::Renamed {
            report.add(connections.now, Event::Mapping { to: text(&renamed) });
        }
        if !is_refused
            && !Tracer::walk(
                self,
                resolver,
                (&Envelope::new(admitted, *origin), ImportPath::default()),
                None,
                report,
                backpressure,
            )
            && origin.wants_status
            && !message.reply().is_empty()
        {
            self.tell_requester(resolver, &admitted, origin);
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
