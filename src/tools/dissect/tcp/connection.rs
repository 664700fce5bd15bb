//! One TCP connection: decides whether it carries NATS and which end is the server, and reads both directions.

use super::packet::Segment;
use super::reassembly::{Piece, Reassembly};
use crate::protocol::link::Dialect;
use crate::protocol::{Sender, Verb};
use crate::tools::dissect::item::{Endpoint, Notice, Observer, Operation, Place, Stamp};
use crate::tools::dissect::nats::direction::Direction;
use crate::tools::dissect::nats::link::Handshake;
use crate::tools::dissect::nats::reader::{Reader, Sink};
use crate::tools::dissect::pool::Pool;

/// Enough for a name, some blanks and a brace.
const FIRST_BYTES_MAX: usize = 14;
const TLS_HANDSHAKE: u8 = 0x16;

/// What all connections share.
pub struct Shared<O> {
    pub early: Pool,
    pub unfinished: Pool,
    pub observer: O,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It is on no NATS port, and its first bytes have not come.
    Undecided,
    Nats,
    Ignored,
}

/// Arrays are indexed by the end that sends.
pub struct Connection {
    reassemblies: [Reassembly; 2],
    session: Session,
    was_reset: bool,
    pub last_frame: u64,
}

struct Session {
    facts: Facts,
    readers: [Direction; 2],
    first_bytes: [FirstBytes; 2],
}

struct Facts {
    id: u64,
    ends: [Endpoint; 2],
    kind: Kind,
    server: usize,
    /// Otherwise `server` is a guess, until an operation shows it.
    knows_server: bool,
    /// An operation other than INFO was seen, so TLS can no longer begin.
    is_plain: bool,
    handshake: Handshake,
}

/// The first bytes of a direction, while they may yet spell INFO or CONNECT.
#[derive(Default, Clone, Copy)]
struct FirstBytes {
    bytes: [u8; FIRST_BYTES_MAX],
    len: u8,
    is_refuted: bool,
}

impl Connection {
    pub fn new(id: u64, first: &Segment<'_>, ports: &[u16]) -> Self {
        let ends = [first.source, first.destination];
        let is_listed = ends.map(|end| ports.contains(&end.port));
        let (server, knows_server) = match is_listed {
            _ if first.is_syn => (usize::from(first.ack.is_none()), true),
            [true, false] => (0, true),
            [false, true] => (1, true),
            _ => (usize::from(ends[1].port <= ends[0].port), false),
        };
        let kind = if is_listed[server] { Kind::Nats } else { Kind::Undecided };
        let facts = Facts { id, ends, kind, server, knows_server, is_plain: false, handshake: Handshake::default() };
        let session = Session { facts, readers: Default::default(), first_bytes: Default::default() };
        Self { reassemblies: Default::default(), session, was_reset: false, last_frame: 0 }
    }

    pub fn ends(&self) -> [Endpoint; 2] {
        self.session.facts.ends
    }

    fn is_closed(&self) -> bool {
        self.was_reset || self.reassemblies.iter().all(Reassembly::has_ended)
    }

    /// Whether forgetting it could cost operations.
    pub fn is_live_nats(&self) -> bool {
        self.session.facts.kind == Kind::Nats && !self.is_closed()
    }

    pub fn is_waiting(&self) -> bool {
        self.reassemblies.iter().any(Reassembly::is_waiting)
    }

    pub fn is_unsettled(&self, segment: &Segment<'_>) -> bool {
        self.reassemblies[self.end_of(segment)].is_unsettled()
    }

    fn end_of(&self, segment: &Segment<'_>) -> usize {
        usize::from(segment.source != self.session.facts.ends[0])
    }

    /// Whether the segment belongs to a later connection between the same ports.
    pub fn is_replaced_by(&self, segment: &Segment<'_>) -> bool {
        let is_followed = segment.is_syn || self.session.facts.kind != Kind::Ignored;
        (segment.is_syn && self.is_closed())
            || (is_followed && self.reassemblies[self.end_of(segment)].is_stranger(segment))
    }

    pub fn handle_segment(&mut self, segment: &Segment<'_>, stamp: Stamp, shared: &mut Shared<impl Observer>) {
        let end = self.end_of(segment);
        self.last_frame = stamp.frame;
        if segment.is_syn {
            for (end, seq) in [(end, Some(segment.seq.wrapping_add(1))), (1 - end, segment.ack)] {
                if seq.is_some_and(|seq| self.reassemblies[end].start_at(seq)) {
                    self.session.readers[end] = Direction::at_start();
                }
            }
        }
        if segment.is_reset {
            self.was_reset = true;
            return self.finish(shared);
        } else if self.session.facts.kind == Kind::Ignored {
            // Its FINs are not followed, so one has to do.
            self.was_reset |= segment.is_fin;
            return;
        }
        if let Some(ack) = segment.ack {
            self.reassemblies[1 - end].handle_ack(ack);
        }
        let Shared { early, unfinished, observer } = shared;
        self.reassemblies[end].handle_segment(segment, stamp, early, &mut |stamp, piece| {
            self.session.handle_piece(end, stamp, piece, unfinished, observer)
        });
        if self.session.facts.kind == Kind::Ignored {
            self.finish(shared);
        } else if self.is_waiting() {
            self.handle_time(stamp.time_ns, 1, shared);
        }
    }

    pub fn settle(&mut self, shared: &mut Shared<impl Observer>) {
        let Shared { early, unfinished, observer } = shared;
        for (end, reassembly) in self.reassemblies.iter_mut().enumerate() {
            reassembly
                .settle(early, &mut |stamp, piece| self.session.handle_piece(end, stamp, piece, unfinished, observer));
        }
        if self.session.facts.kind == Kind::Ignored {
            self.finish(shared);
        }
    }

    pub fn handle_time(&mut self, now_ns: i64, packets: u8, shared: &mut Shared<impl Observer>) {
        let Shared { early, unfinished, observer } = shared;
        for (end, reassembly) in self.reassemblies.iter_mut().enumerate() {
            reassembly.handle_time(now_ns, packets, early, &mut |stamp, piece| {
                self.session.handle_piece(end, stamp, piece, unfinished, observer)
            });
        }
    }

    /// Lists what waits behind holes, reports what is unfinished, and gives back every buffer.
    pub fn finish(&mut self, shared: &mut Shared<impl Observer>) {
        let Shared { early, unfinished, observer } = shared;
        let first = usize::from(self.reassemblies[1].stamp() < self.reassemblies[0].stamp());
        for end in [first, 1 - first] {
            self.reassemblies[end].finish(early, &mut |stamp, piece| {
                self.session.handle_piece(end, stamp, piece, unfinished, observer);
            });
            self.session.readers[end].lose_place(0, unfinished);
        }
    }
}

impl Session {
    fn handle_piece(&mut self, end: usize, stamp: Stamp, piece: Piece<'_>, pool: &mut Pool, out: &mut impl Observer) {
        let opening = self.first_bytes[end];
        if self.facts.kind == Kind::Undecided {
            self.decide(end, &piece, pool);
        }
        if self.facts.kind != Kind::Nats {
            return;
        }
        let reader = &mut self.readers[end];
        let mut out = Reporter { place: self.facts.place(end, stamp), facts: &mut self.facts, end, observer: out };
        self.first_bytes[end] = FirstBytes::default();
        if !opening.is_refuted {
            reader.handle_bytes(&opening.bytes[..opening.len.into()], pool, &mut out);
        }
        match piece {
            Piece::Bytes(bytes) if !out.facts.is_plain && reader.is_idle() && is_tls(bytes, reader.is_sure()) => {
                out.notice(Notice::Encrypted);
            }
            Piece::Bytes(bytes) => reader.handle_bytes(bytes, pool, &mut out),
            Piece::Gap(len, cause) => {
                out.notice(Notice::Gap(len, cause));
                reader.handle_gap(len, pool, &mut out);
            }
            Piece::Earlier(bytes) => {
                let mut reader = Reader::default();
                reader.handle_bytes(bytes, pool, &mut out);
                reader.finish(pool, &mut out);
            }
            Piece::Stray(len) => out.notice(Notice::Skipped(len)),
            Piece::End => reader.finish(pool, &mut out),
        }
    }

    /// A client may speak before the server does, so only the server's first bytes can rule NATS out.
    fn decide(&mut self, end: usize, piece: &Piece<'_>, pool: &mut Pool) {
        let (facts, opening) = (&mut self.facts, &mut self.first_bytes[end]);
        let bytes = match piece {
            Piece::Bytes(bytes) => *bytes,
            Piece::Gap(..) => {
                opening.is_refuted = true;
                b""
            }
            Piece::Earlier(_) | Piece::Stray(_) | Piece::End => return,
        };
        match opening.extend(bytes) {
            Some(sender) => {
                facts.kind = Kind::Nats;
                facts.learn_role(end, sender);
                self.readers[end] = Direction::at_start();
            }
            None if opening.is_refuted => {
                self.readers[end].lose_place(bytes.len(), pool);
                if (facts.knows_server && facts.server == end) || self.first_bytes[1 - end].is_refuted {
                    facts.kind = Kind::Ignored;
                }
            }
            None => {}
        }
    }
}

impl FirstBytes {
    /// Who sends these bytes, once they are clearly NATS.
    fn extend(&mut self, bytes: &[u8]) -> Option<Sender> {
        if self.is_refuted {
            return None;
        }
        for (place, byte) in self.bytes[self.len.into()..].iter_mut().zip(bytes) {
            *place = byte.to_ascii_uppercase();
            self.len += 1;
        }
        let seen = &self.bytes[..self.len.into()];
        let mut could_match = false;
        for verb in [Verb::Info, Verb::Connect] {
            let name = verb.name().as_bytes();
            match seen.strip_prefix(name).map(|rest| rest.iter().find(|byte| !b" \t".contains(byte))) {
                Some(Some(b'{')) => return verb.sender(),
                Some(next) => could_match |= next.is_none() && seen.len() < FIRST_BYTES_MAX,
                None => could_match |= name.starts_with(seen),
            }
        }
        self.is_refuted = !could_match;
        None
    }
}

impl Facts {
    fn learn_role(&mut self, end: usize, sender: Sender) {
        if !self.knows_server {
            (self.server, self.knows_server) = (if sender == Sender::Server { end } else { 1 - end }, true);
        }
    }

    fn place(&self, end: usize, stamp: Stamp) -> Place {
        let sender = if end == self.server { Sender::Server } else { Sender::Client };
        Place { stamp, connection: self.id, source: self.ends[end], destination: self.ends[1 - end], sender }
    }
}

/// Whether a TLS record starts here. Where an operation is due, its first byte is enough.
fn is_tls(bytes: &[u8], operation_is_due: bool) -> bool {
    match *bytes {
        [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] if operation_is_due => true,
        [0x14..=0x17, 3, 0..=4, high, low, ..] => (1..=(1 << 14) + 2048).contains(&u16::from_be_bytes([high, low])),
        _ => false,
    }
}

struct Reporter<'a, O> {
    place: Place,
    facts: &'a mut Facts,
    end: usize,
    observer: &'a mut O,
}

impl<O: Observer> Sink for Reporter<'_, O> {
    fn sender(&self) -> Option<Sender> {
        self.facts.knows_server.then_some(self.place.sender)
    }

    #[inline]
    fn dialect(&self) -> Option<Dialect> {
        self.facts.handshake.dialect()
    }

    #[inline]
    fn operation(&mut self, operation: &Operation<'_>) {
        let verb = operation.line.verb;
        if self.facts.kind == Kind::Ignored {
            return;
        } else if !self.facts.knows_server
            && let Some(sender) = verb.sender()
        {
            self.facts.learn_role(self.end, sender);
            self.place.sender = sender;
        }
        if verb == Verb::Info {
            self.facts.handshake.handle_info(self.end, operation.line.text);
        } else {
            self.facts.is_plain = true;
        }
        self.observer.operation(&self.place, operation);
    }

    fn notice(&mut self, notice: Notice) {
        if self.facts.kind == Kind::Ignored {
            return;
        } else if matches!(notice, Notice::Encrypted | Notice::OtherProtocol(_)) {
            self.facts.kind = Kind::Ignored;
        }
        self.observer.notice(&self.place, notice);
    }
}
