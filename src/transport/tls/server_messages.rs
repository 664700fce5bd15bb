//! The handshake messages that follow a TLS 1.3 handshake (RFC 8446 section 4.6).
//!
//! No session is resumed, so a server's tickets are skipped without being buffered, however its records divide them.

use rustls::AlertDescription;

use super::records::KEY_UPDATE;

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE_BYTES: usize = 5;

#[derive(Debug, PartialEq, Eq)]
pub struct KeyUpdate {
    /// The peer asks this end to update its key too.
    pub wants_ours: bool,
}

impl KeyUpdate {
    pub fn parse(message: &[u8]) -> Result<Self, AlertDescription> {
        match *message {
            [KEY_UPDATE, 0, 0, 1, request @ (0 | 1)] => Ok(Self { wants_ours: request == 1 }),
            _ => Err(AlertDescription::UnexpectedMessage),
        }
    }
}

#[derive(Default)]
pub struct ServerMessages {
    /// The start of the current message.
    start: [u8; KEY_UPDATE_BYTES],
    start_len: usize,
    /// The bytes of a ticket that are still to come.
    ticket_len: usize,
}

impl ServerMessages {
    /// Reads one record's content. A key update must end its record, since the next key applies to what follows.
    pub fn read(&mut self, mut content: &[u8]) -> Result<Option<KeyUpdate>, AlertDescription> {
        if content.is_empty() {
            return Err(AlertDescription::UnexpectedMessage);
        }
        loop {
            let skipped_len = self.ticket_len.min(content.len());
            self.ticket_len -= skipped_len;
            let Some((&byte, rest)) = content[skipped_len..].split_first() else { return Ok(None) };
            content = rest;
            self.start[self.start_len] = byte;
            self.start_len += 1;
            if let [NEW_SESSION_TICKET, high, middle, low] = self.start[..self.start_len] {
                self.ticket_len = u32::from_be_bytes([0, high, middle, low]) as usize;
                self.start_len = 0;
            } else if self.start_len == KEY_UPDATE_BYTES {
                self.start_len = 0;
                let update = KeyUpdate::parse(&self.start)?;
                return if content.is_empty() { Ok(Some(update)) } else { Err(AlertDescription::UnexpectedMessage) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_are_skipped_however_they_are_divided() {
        let content = b"\x04\0\0\x03\x18\x18\x18\x04\0\0\x01x\x18\0\0\x01\x01";
        for len in 1..=content.len() {
            let mut messages = ServerMessages::default();
            let updates: Vec<_> = content.chunks(len).filter_map(|record| messages.read(record).unwrap()).collect();
            assert_eq!(updates, [KeyUpdate { wants_ours: true }]);
        }
    }

    #[test]
    fn other_messages_and_bytes_after_a_key_update_are_refused() {
        for content in [&b""[..], b"\x0d\0\0\x01\0", b"\x18\0\0\x01\x02", b"\x18\0\0\x01\0\x04"] {
            assert_eq!(ServerMessages::default().read(content), Err(AlertDescription::UnexpectedMessage));
        }
    }
}
