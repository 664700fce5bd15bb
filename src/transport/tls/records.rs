//! The TLS record layer, which encrypts and decrypts once the handshake is over. It copies once each way and allocates
//! nothing.
//!
//! rustls allocates for every record and keeps buffers for every connection. So rustls only does the handshake and
//! derives the keys, and this file does what kernel TLS would: RFC 8446 section 5, RFC 5288 and RFC 7905.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, ConnectionTrafficSecrets, ExtractedSecrets, ProtocolVersion};

use super::server_messages::{KeyUpdate, ServerMessages};
use crate::transport::pool::BufferPool;

pub const HEADER_BYTES: usize = 5;
pub const PLAIN_BYTES_MAX: usize = 16 << 10;
const BODY_BYTES_MAX: usize = PLAIN_BYTES_MAX + 2048;
const TAG_BYTES: usize = 16;
const EXPLICIT_NONCE_BYTES: usize = 8;
/// The key is updated after this many records. RFC 8446 section 5.5 allows an AES-GCM key a little more.
const RECORDS_PER_KEY_MAX: u64 = 1 << 24;
/// A key update costs far more than its bytes, and no client needs many in one read.
const KEY_UPDATES_PER_READ_MAX: u32 = 32;

const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
pub(super) const KEY_UPDATE: u8 = 24;
const WARNING: u8 = 1;
const FATAL: u8 = 2;

/// Why no more records will be opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The peer sent `close_notify`.
    Closed,
    /// The peer sent this error alert.
    Alerted(AlertDescription),
    /// The peer broke the protocol, and is sent this alert.
    Fault(AlertDescription),
}

pub struct Records {
    form: Form,
    incoming: Cipher,
    outgoing: Cipher,
    keys: Keys,
    /// The start of a record that straddles two reads.
    partial: Vec<u8>,
    owes_key_update: bool,
    end: Option<End>,
}

/// What derives the next keys, by the side that this end took in the handshake.
pub enum Keys {
    Server(KernelConnection<ServerConnectionData>),
    Client(KernelConnection<ClientConnectionData>, ServerMessages),
}

impl Keys {
    fn version(&self) -> ProtocolVersion {
        match self {
            Self::Server(keys) => keys.protocol_version(),
            Self::Client(keys, _) => keys.protocol_version(),
        }
    }

    fn next_incoming(&mut self) -> Cipher {
        let secret = match self {
            Self::Server(keys) => keys.update_rx_secret(),
            Self::Client(keys, _) => keys.update_rx_secret(),
        };
        Cipher::new(secret.expect("TLS 1.3 has key updates"))
    }

    fn next_outgoing(&mut self) -> Cipher {
        let secret = match self {
            Self::Server(keys) => keys.update_tx_secret(),
            Self::Client(keys, _) => keys.update_tx_secret(),
        };
        Cipher::new(secret.expect("TLS 1.3 has key updates"))
    }

    /// Reads a record of the handshake messages that TLS 1.3 allows after the handshake.
    fn read_messages(&mut self, content: &[u8]) -> Result<Option<KeyUpdate>, AlertDescription> {
        match self {
            Self::Server(_) => KeyUpdate::parse(content).map(Some),
            Self::Client(_, messages) => messages.read(content),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Tls13,
    Tls12Gcm,
    Tls12ChaCha,
}

struct Cipher {
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

impl Cipher {
    fn new((sequence, secrets): (u64, ConnectionTrafficSecrets)) -> Self {
        let (algorithm, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => unreachable!("no other cipher is offered"),
        };
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).expect("the key is of its cipher"));
        Self { key, iv: iv.as_ref().try_into().expect("these ciphers have one nonce length"), sequence }
    }

    /// Returns the sequence number and nonce of the next record. Neither is ever repeated.
    fn next(&mut self) -> (u64, [u8; NONCE_LEN]) {
        let (sequence, mut nonce) = (self.sequence, self.iv);
        self.sequence = sequence.checked_add(1).expect("no connection lives for 2^64 records");
        nonce[4..].iter_mut().zip(sequence.to_be_bytes()).for_each(|(byte, count)| *byte ^= count);
        (sequence, nonce)
    }
}

/// The whole length of the record that `bytes` begin with, once its header is there.
pub fn record_len(bytes: &[u8]) -> Result<Option<usize>, End> {
    let Some(&[kind, major, _, high, low]) = bytes.first_chunk() else { return Ok(None) };
    match usize::from(u16::from_be_bytes([high, low])) {
        _ if !(20..=APPLICATION_DATA).contains(&kind) || major != 3 => Err(End::Fault(AlertDescription::DecodeError)),
        len if len > BODY_BYTES_MAX => Err(End::Fault(AlertDescription::RecordOverflow)),
        len => Ok(Some(HEADER_BYTES + len)),
    }
}

fn header(kind: u8, len: usize) -> [u8; HEADER_BYTES] {
    [kind, 3, 3, (len >> 8) as u8, len as u8]
}

fn tls12_aad(sequence: u64, kind: u8, plain_len: usize) -> [u8; 13] {
    let mut aad = [0; 13];
    aad[..8].copy_from_slice(&sequence.to_be_bytes());
    aad[8..].copy_from_slice(&header(kind, plain_len));
    aad
}

impl Records {
    pub fn new(secrets: ExtractedSecrets, keys: Keys) -> Self {
        let form = match secrets.tx.1 {
            _ if keys.version() == ProtocolVersion::TLSv1_3 => Form::Tls13,
            ConnectionTrafficSecrets::Chacha20Poly1305 { .. } => Form::Tls12ChaCha,
            _ => Form::Tls12Gcm,
        };
        let (incoming, outgoing) = (Cipher::new(secrets.rx), Cipher::new(secrets.tx));
        Self { form, incoming, outgoing, keys, partial: Vec::new(), owes_key_update: false, end: None }
    }

    fn explicit_nonce_len(&self) -> usize {
        if self.form == Form::Tls12Gcm { EXPLICIT_NONCE_BYTES } else { 0 }
    }

    /// Decrypts each whole record, and appends its data to `plain`. After a closing alert or a fault, all further input
    /// is ignored.
    pub fn open(&mut self, input: &[u8], plain: &mut Vec<u8>, pool: &mut BufferPool) -> Result<(), End> {
        if self.end.is_none() {
            let mut partial = std::mem::take(&mut self.partial);
            self.end = self.open_all(input, &mut partial, plain, pool).err();
            if partial.is_empty() || self.end.is_some() {
                pool.give(&mut partial);
            }
            self.partial = partial;
        }
        self.end.map_or(Ok(()), Err)
    }

    fn open_all(
        &mut self,
        mut input: &[u8],
        partial: &mut Vec<u8>,
        plain: &mut Vec<u8>,
        pool: &mut BufferPool,
    ) -> Result<(), End> {
        let mut key_updates = 0;
        while !partial.is_empty() && !input.is_empty() {
            let wanted = record_len(partial)?.unwrap_or(HEADER_BYTES) - partial.len();
            partial.extend_from_slice(input.split_off(..wanted.min(input.len())).expect("it is no longer"));
            if record_len(partial)? == Some(partial.len()) {
                self.open_one(partial, plain, &mut key_updates)?;
                partial.clear();
            }
        }
        while let Some(record) = record_len(input)?.and_then(|len| input.split_off(..len)) {
            self.open_one(record, plain, &mut key_updates)?;
        }
        if !input.is_empty() && partial.capacity() == 0 {
            *partial = pool.take(HEADER_BYTES + BODY_BYTES_MAX);
        }
        partial.extend_from_slice(input);
        Ok(())
    }

    fn open_one(&mut self, record: &[u8], plain: &mut Vec<u8>, key_updates: &mut u32) -> Result<(), End> {
        let start = plain.len();
        let outcome = match self.decrypt(record, plain) {
            Ok(APPLICATION_DATA) => return Ok(()),
            Ok(kind) => self.handle_control_record(kind, &plain[start..], key_updates),
            Err(alert) => Err(End::Fault(alert)),
        };
        plain.truncate(start);
        outcome
    }

    /// Decrypts a record, appends its content to `plain`, and returns its type.
    fn decrypt(&mut self, record: &[u8], plain: &mut Vec<u8>) -> Result<u8, AlertDescription> {
        const FORGED: AlertDescription = AlertDescription::BadRecordMac;
        let (head, body) = record.split_at(HEADER_BYTES);
        let (explicit, sealed) = body.split_at_checked(self.explicit_nonce_len()).ok_or(FORGED)?;
        let mut len = sealed.len().checked_sub(TAG_BYTES).ok_or(FORGED)?;
        let (sequence, mut nonce) = self.incoming.next();
        nonce[NONCE_LEN - explicit.len()..].copy_from_slice(explicit);
        let (mut kind, start) = (head[0], plain.len());
        let older_aad = tls12_aad(sequence, kind, len);
        let aad = Aad::from(if self.form == Form::Tls13 { head } else { &older_aad });
        plain.extend_from_slice(sealed);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let content = self.incoming.key.open_in_place(nonce, aad, &mut plain[start..]).map_err(|_| FORGED)?;
        if self.form == Form::Tls13 {
            let end = content.iter().rposition(|&byte| byte != 0).filter(|_| kind == APPLICATION_DATA);
            len = end.ok_or(AlertDescription::UnexpectedMessage)?;
            kind = content[len];
        }
        plain.truncate(start + len);
        if len > PLAIN_BYTES_MAX { Err(AlertDescription::RecordOverflow) } else { Ok(kind) }
    }

    #[cold]
    fn handle_control_record(&mut self, kind: u8, content: &[u8], key_updates: &mut u32) -> Result<(), End> {
        match (kind, content) {
            (ALERT, &[level, alert]) => match AlertDescription::from(alert) {
                AlertDescription::CloseNotify => Err(End::Closed),
                AlertDescription::UserCanceled => Ok(()),
                _ if level == WARNING && self.form != Form::Tls13 => Ok(()),
                alert => Err(End::Alerted(alert)),
            },
            (HANDSHAKE, _) if self.form == Form::Tls13 && *key_updates < KEY_UPDATES_PER_READ_MAX => {
                if let Some(update) = self.keys.read_messages(content).map_err(End::Fault)? {
                    *key_updates += 1;
                    self.incoming = self.keys.next_incoming();
                    // This end's own update is due only before its next data, so one update answers any number of
                    // requests.
                    self.owes_key_update |= update.wants_ours;
                }
                Ok(())
            }
            // This also refuses renegotiation.
            _ => Err(End::Fault(AlertDescription::UnexpectedMessage)),
        }
    }

    /// Encrypts `pieces`, and appends the records to `wire`. All but the last record are full.
    pub fn seal<'a>(&mut self, pieces: impl IntoIterator<Item = &'a [u8]>, wire: &mut Vec<u8>) {
        let (mut start, mut room) = (None, 0);
        for mut piece in pieces {
            while !piece.is_empty() {
                if room == 0 {
                    start.inspect(|&start| self.finish_record(APPLICATION_DATA, start, wire));
                    if self.owes_key_update || self.outgoing.sequence >= RECORDS_PER_KEY_MAX {
                        self.update_key(wire);
                    }
                    (start, room) = (Some(self.begin_record(wire)), PLAIN_BYTES_MAX);
                }
                let fits = piece.split_off(..room.min(piece.len())).expect("it is no longer");
                wire.extend_from_slice(fits);
                room -= fits.len();
            }
        }
        start.inspect(|&start| self.finish_record(APPLICATION_DATA, start, wire));
    }

    /// Appends the alert that ends the session, unless the peer has sent an error alert.
    pub fn seal_close_notify(&mut self, wire: &mut Vec<u8>) {
        let alert = match self.end {
            Some(End::Alerted(_)) => return,
            Some(End::Fault(alert)) => [FATAL, alert.into()],
            Some(End::Closed) | None => [WARNING, AlertDescription::CloseNotify.into()],
        };
        self.seal_message(ALERT, &alert, wire);
    }

    /// TLS 1.2 has no way to change keys, and carries on as it does in nats-server.
    #[cold]
    fn update_key(&mut self, wire: &mut Vec<u8>) {
        if self.form == Form::Tls13 {
            self.seal_message(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0], wire);
            self.outgoing = self.keys.next_outgoing();
            self.owes_key_update = false;
        }
    }

    fn seal_message(&mut self, kind: u8, content: &[u8], wire: &mut Vec<u8>) {
        let start = self.begin_record(wire);
        wire.extend_from_slice(content);
        self.finish_record(kind, start, wire);
    }

    fn begin_record(&self, wire: &mut Vec<u8>) -> usize {
        let start = wire.len();
        wire.resize(start + HEADER_BYTES + self.explicit_nonce_len(), 0);
        start
    }

    /// Encrypts in place the record that runs from `start` to the end.
    fn finish_record(&mut self, mut kind: u8, start: usize, wire: &mut Vec<u8>) {
        if self.form == Form::Tls13 {
            wire.push(std::mem::replace(&mut kind, APPLICATION_DATA));
        }
        let explicit_len = self.explicit_nonce_len();
        let (sequence, nonce) = self.outgoing.next();
        let (prefix, content) = wire[start..].split_at_mut(HEADER_BYTES + explicit_len);
        let (head, explicit) = prefix.split_at_mut(HEADER_BYTES);
        head.copy_from_slice(&header(kind, explicit_len + content.len() + TAG_BYTES));
        explicit.copy_from_slice(&nonce[NONCE_LEN - explicit_len..]);
        let older_aad = tls12_aad(sequence, kind, content.len());
        let aad = Aad::from(if self.form == Form::Tls13 { &*head } else { &older_aad });
        let tag = self.outgoing.key.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), aad, content);
        wire.extend_from_slice(tag.expect("a record is short enough").as_ref());
    }
}
