//! Plays a script of records to the record layer, and compares what comes out with what the RFCs ask for.

use rustls::ContentType::{self, Alert, ApplicationData, Handshake};

use super::client::Client;
use super::{next_byte, next_u16};
use crate::transport::fuzz::cuts;
use crate::transport::pool::BufferPool;
use crate::transport::tls::records::{End, PLAIN_BYTES_MAX, Records};

/// With no more steps than this, no read holds more key updates than the record layer allows.
const STEPS_MAX: usize = 32;
const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];

/// Asserts that the output is exactly the data of the authentic records before the first fault or closing alert,
/// however the bytes are split. rustls must be able to read the echo of that data, and the alert that follows it.
pub fn assert_only_authentic_records_count(mut script: &[u8]) {
    let (client, mut records) = Client::connect(next_byte(&mut script));
    let seed = next_byte(&mut script).into();
    let mut session =
        Session { client, wire: Vec::new(), data: Vec::new(), wants_key_update: false, expected: Expected::Open };
    for _ in 0..STEPS_MAX {
        if !script.is_empty() {
            session.step(&mut script);
        }
    }

    let (mut plain, mut pool) = (Vec::new(), BufferPool::default());
    let (mut start, mut outcome) = (0, Ok(()));
    for end in cuts(session.wire.len(), seed) {
        outcome = records.open(&session.wire[start..end], &mut plain, &mut pool);
        start = end;
    }
    assert!(plain == session.data, "{} bytes came out, not {}", plain.len(), session.data.len());
    match (session.expected, outcome) {
        (Expected::Open, Ok(()))
        | (Expected::Closed, Err(End::Closed))
        | (Expected::Alerted, Err(End::Alerted(_)))
        | (Expected::Refused, Err(End::Fault(_)))
        | (Expected::TamperedWith, Ok(()) | Err(End::Fault(_))) => {}
        mismatch => panic!("{mismatch:?}"),
    }
    session.assert_echo_is_readable(&mut records, outcome, 1 + 80 * seed as usize);
}

/// The state that the connection must end in.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Expected {
    Open,
    Closed,
    Alerted,
    Refused,
    /// The connection is refused, unless the server is still waiting for the rest of a record.
    TamperedWith,
}

/// What the client has sent, and what the server must make of it.
struct Session {
    client: Client,
    wire: Vec<u8>,
    data: Vec<u8>,
    wants_key_update: bool,
    expected: Expected,
}

impl Session {
    fn step(&mut self, script: &mut &[u8]) {
        let (action, argument) = (next_byte(script), next_byte(script));
        let mut bytes = |len: u8| (0..len).map(|_| next_byte(script)).collect::<Vec<_>>();
        match action % 8 {
            0 => self.send(ApplicationData, &bytes(argument % 16), 0),
            1 => {
                // Lengths around the largest that a record may have.
                let len = PLAIN_BYTES_MAX - 200 + usize::from(argument);
                self.send(ApplicationData, &vec![action / 8; len], 0);
            }
            2 => self.send(ApplicationData, &bytes(action / 8), argument.into()),
            3 => self.send(Handshake, &[&KEY_UPDATE[..], &[argument % 3]].concat(), (action / 8).into()),
            4 => self.send(Alert, &bytes(2), (action / 8).into()),
            5 => self.send((20 + action / 8 % 5).into(), &bytes(argument % 8), 0),
            6 => self.tamper(action / 8, argument, next_u16(script)),
            _ => {
                self.wire.extend(bytes(argument.max(1)));
                self.end(Expected::TamperedWith);
            }
        }
    }

    fn send(&mut self, kind: ContentType, content: &[u8], padding_len: usize) {
        self.wire.extend(self.client.seal(kind, content, padding_len));
        if self.expected != Expected::Open {
            return;
        }
        let is_tls13 = self.client.is_tls13();
        match (kind, content) {
            (ApplicationData, _) if content.len() <= PLAIN_BYTES_MAX => self.data.extend(content),
            // close_notify; then user_canceled, and the warnings that only TLS 1.2 has.
            (Alert, [_, 0]) => self.end(Expected::Closed),
            (Alert, [_, 90]) => {}
            (Alert, [1, _]) if !is_tls13 => {}
            (Alert, [_, _]) => self.end(Expected::Alerted),
            (Handshake, [head @ .., request @ (0 | 1)]) if is_tls13 && head == KEY_UPDATE => {
                self.client.update_outgoing_key();
                self.wants_key_update |= *request == 1;
            }
            _ => self.end(Expected::Refused),
        }
    }

    /// Drops, repeats or alters one record, as an attacker on the path could.
    fn tamper(&mut self, how: u8, bit: u8, at: usize) {
        let content = b"tampered with";
        let mut record = self.client.seal(ApplicationData, content, 0);
        match how % 3 {
            0 => record.clear(),
            1 => {
                if self.expected == Expected::Open {
                    self.data.extend(content);
                }
                record = record.repeat(2);
            }
            _ => {
                // In TLS 1.2 the record layer ignores a header's minor version, and authenticates the agreed one.
                let at = Some(at % record.len()).filter(|&at| at != 2 || self.client.is_tls13()).unwrap_or(1);
                record[at] ^= 1 << (bit % 8);
            }
        }
        self.wire.extend(record);
        self.end(Expected::TamperedWith);
    }

    fn end(&mut self, expected: Expected) {
        if self.expected == Expected::Open {
            self.expected = expected;
        }
    }

    fn assert_echo_is_readable(mut self, records: &mut Records, outcome: Result<(), End>, piece_len: usize) {
        let mut wire = Vec::new();
        records.seal(self.data.chunks(piece_len), &mut wire);
        records.seal_close_notify(&mut wire);
        let (mut wire, mut echo, mut alert) = (&wire[..], Vec::new(), None);
        while !wire.is_empty() {
            assert_eq!(alert, None, "a record follows the alert");
            match self.client.open(&mut wire) {
                (ApplicationData, content) if !self.wants_key_update => echo.extend(content),
                (Handshake, content) if self.wants_key_update && content == [&KEY_UPDATE[..], &[0]].concat() => {
                    self.client.update_incoming_key();
                    self.wants_key_update = false;
                }
                (Alert, content) => alert = Some(content),
                (kind, _) => panic!("{kind:?} is out of place"),
            }
        }
        assert!(echo == self.data);
        let expected = match outcome {
            Ok(()) | Err(End::Closed) => Some(vec![1, 0]),
            Err(End::Fault(description)) => Some(vec![2, description.into()]),
            Err(End::Alerted(_)) => None,
        };
        assert_eq!(alert, expected);
    }
}
