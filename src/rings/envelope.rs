//! A message together with what dispatch needs to know about it: who sent it, and which subject it is matched by.

use bytes::Bytes;

use crate::base::ids::{AccountId, ClientId, ConnAddr, Via};
use crate::protocol::Message;
use crate::protocol::link::Forwarding;

/// Who chose the subject that a message is matched by. The rules of dispatch match on this exhaustively, so a new kind
/// does not compile until each rule has decided about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OriginKind {
    /// A client published the message, and its permissions allow the subject.
    Client,
    /// The report of a message trace. The client that asked for it may publish to its subject.
    TraceReport,
    /// A mirror or a source makes a request to the API of the account that it copies from.
    Sourcing,
    /// A stream or the JetStream API sends an ack, an answer, a delivery or an advisory.
    JetStream,
    /// A stream import has copied the message from another account.
    StreamImport,
    /// The response of an imported service has come back into the requester's account.
    Response,
    /// The broker reports the latency of an exported service.
    LatencyReport,
}

impl OriginKind {
    /// Whether the broker sends such a message to a subject that its publisher's permissions have not seen. The message
    /// may then show another subject than its destination, as a delivery shows the one that it was stored under.
    #[inline(always)]
    pub fn is_forwarded(self) -> bool {
        match self {
            Self::Client | Self::TraceReport | Self::Sourcing => false,
            Self::JetStream | Self::StreamImport | Self::Response | Self::LatencyReport => true,
        }
    }
}

/// Where a message comes from. Another shard needs this if the queue member or the responder has gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub kind: OriginKind,
    /// For a message from another server, `client` and `conn` are its link's.
    pub via: Via,
    pub client: ClientId,
    pub conn: ConnAddr,
    /// The account that the message is in now. An import changes it.
    pub account: AccountId,
    /// The publisher receives its own messages.
    pub echo: bool,
    /// The publisher wants a no-responders status if this message reaches nobody.
    pub wants_status: bool,
}

// Every message in a batch carries an origin.
const _: () = assert!(size_of::<Origin>() == 24);

#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub message: Message<'a>,
    /// The subject that subscriptions are matched against. Only a forwarded message can show another.
    pub destination: &'a [u8],
    /// The message's tail again, if it is large and its recipients share one copy.
    pub shared_tail: Option<&'a Bytes>,
    pub origin: Origin,
    /// The cluster that the message must not go back to over a leaf link, or empty. It does not cross a ring, and neither
    /// do the next two.
    pub leaf_origin: &'a [u8],
    /// `None` if every queue group that matches gets the message.
    pub groups: Option<&'a GroupFilter<'a>>,
    /// An import has brought the message into its present account.
    pub has_left_account: bool,
}

/// Which queue groups this server must serve, where others have been served elsewhere.
#[derive(Clone, Copy, Default)]
pub struct GroupFilter<'a> {
    /// What the server that chose this one has said of it.
    pub chosen: Option<Forwarding<'a>>,
    /// The groups that other servers serve for the exporter's account.
    pub served: Forwarding<'a>,
}

impl GroupFilter<'_> {
    /// For a message that has come for plain subscriptions alone.
    pub const NONE: Self = {
        let nothing = Forwarding { origin: b"", groups: b"", is_for_groups_only: false };
        Self { chosen: Some(nothing), served: nothing }
    };
}

impl<'a> Envelope<'a> {
    /// Addresses a message to its own subject.
    #[inline(always)]
    pub fn new(message: Message<'a>, origin: Origin) -> Self {
        let (destination, leaf_origin) = (message.subject, &[][..]);
        Self { message, destination, shared_tail: None, origin, leaf_origin, groups: None, has_left_account: false }
    }

    #[inline]
    pub fn is_for_group(&self, name: &[u8]) -> bool {
        self.groups
            .is_none_or(|it| it.chosen.is_none_or(|chosen| chosen.names_group(name)) && !it.served.names_group(name))
    }

    /// Whether the plain subscriptions have had the message already.
    #[inline]
    pub fn is_for_groups_only(&self) -> bool {
        self.groups.and_then(|groups| groups.chosen).is_some_and(|chosen| chosen.is_for_groups_only)
    }

    /// As in nats-server, a message that changes accounts may go back to its leaf node, and not to its hub.
    fn imported(self, message: Message<'a>, origin: Origin) -> Self {
        let leaf_origin = if origin.via == Via::Hub { self.leaf_origin } else { &[] };
        Self { leaf_origin, has_left_account: true, ..Self::new(message, origin) }
    }

    /// Returns the destination if the broker chose it; see [`OriginKind::is_forwarded`].
    #[inline(always)]
    pub fn forwarded_to(&self) -> Option<&'a [u8]> {
        self.origin.kind.is_forwarded().then_some(self.destination)
    }

    /// Replaces the message, and keeps the destination.
    #[inline]
    pub fn with_message(self, message: Message<'a>) -> Self {
        Self { message, shared_tail: None, ..self }
    }

    /// Replaces the subject that the message shows, and keeps the destination.
    #[inline]
    pub fn showing(self, subject: &'a [u8]) -> Self {
        Self { message: Message { subject, ..self.message }, ..self }
    }

    /// Moves the message into another account as a copy or a response. A stored message keeps the subject that it was
    /// stored under, and any other shows its new destination.
    pub fn forwarded(self, kind: OriginKind, account: AccountId, destination: &'a [u8]) -> Self {
        let subject = if self.destination == self.message.subject { destination } else { self.message.subject };
        // Only this server knows where a response belongs, so it may go over any link.
        let via = if kind == OriginKind::Response { Via::Local } else { self.origin.via };
        let origin = Origin { kind, via, account, wants_status: false, ..self.origin };
        Self { destination, ..self.imported(Message { subject, ..self.message }, origin) }
    }

    /// Moves the message into another account as a request. A service acts on the subject, so it sees only the one that
    /// the import has let through. The kind of origin stays, so a request gains no rights on the way.
    pub fn sent_to_service(self, account: AccountId, subject: &'a [u8]) -> Self {
        self.imported(Message { subject, ..self.message }, Origin { account, wants_status: false, ..self.origin })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OTHER: AccountId = AccountId(1);

    fn envelope<'a>(kind: OriginKind, subject: &'a [u8], destination: &'a [u8]) -> Envelope<'a> {
        let (client, conn) = (ClientId(1), ConnAddr::default());
        let origin =
            Origin { kind, via: Via::Local, client, conn, account: AccountId::GLOBAL, echo: true, wants_status: true };
        Envelope { destination, ..Envelope::new(Message { subject, tail: b"", shape: Default::default() }, origin) }
    }

    #[test]
    fn a_copy_shows_its_new_subject_unless_it_was_stored_under_another() {
        let published = envelope(OriginKind::Client, b"a", b"a").forwarded(OriginKind::StreamImport, OTHER, b"b");
        assert_eq!((published.message.subject, published.forwarded_to()), (&b"b"[..], Some(&b"b"[..])));
        let stored = envelope(OriginKind::JetStream, b"stored", b"a").forwarded(OriginKind::StreamImport, OTHER, b"b");
        assert_eq!((stored.message.subject, stored.forwarded_to()), (&b"stored"[..], Some(&b"b"[..])));
    }

    #[test]
    fn a_service_sees_only_the_imported_subject_and_a_forwarded_request_stays_forwarded() {
        let delivery = envelope(OriginKind::JetStream, b"stored", b"a").sent_to_service(OTHER, b"b");
        assert_eq!((delivery.message.subject, delivery.forwarded_to()), (&b"b"[..], Some(&b"b"[..])));
        assert_eq!(envelope(OriginKind::Client, b"a", b"a").sent_to_service(OTHER, b"b").forwarded_to(), None);
    }

    #[test]
    fn an_empty_destination_does_not_make_a_message_a_clients() {
        let copy = envelope(OriginKind::Client, b"a", b"a").forwarded(OriginKind::StreamImport, OTHER, b"");
        assert!(copy.forwarded_to().is_some());
    }
}
