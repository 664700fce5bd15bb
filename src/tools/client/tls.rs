//! A client's TLS: whom it trusts, and the records of one connection. The server's certificate is always verified.
//!
//! Records are decrypted in the buffer that they were read into, so a read can be as large as the caller likes.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::ClientConfig;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic};

use super::ClientError;
use crate::transport::client_config;

/// The default uses TLS where the URL or the server asks for it, and trusts the system's authorities.
#[derive(Clone, Default)]
pub struct Tls {
    config: Option<Arc<ClientConfig>>,
    /// The handshake comes before the server's INFO.
    pub is_first: bool,
}

impl Tls {
    /// `authorities` replace the system's. `identity` is a certificate file and its key file.
    pub fn load(authorities: Option<&Path>, identity: Option<(&Path, &Path)>, is_first: bool) -> Result<Self, String> {
        if authorities.is_none() && identity.is_none() {
            return Ok(Self { config: None, is_first });
        }
        Ok(Self { config: Some(Arc::new(client_config(authorities, identity)?)), is_first })
    }

    /// Whether its user has asked for TLS, so that nothing may be sent without it.
    pub fn is_asked_for(&self) -> bool {
        self.config.is_some() || self.is_first
    }

    pub(super) fn begin(&self, host: &str) -> Result<Box<Session>, ClientError> {
        static DEFAULT: LazyLock<Arc<ClientConfig>> =
            LazyLock::new(|| Arc::new(client_config(None, None).expect("it names no file")));
        let config = self.config.clone().unwrap_or_else(|| Arc::clone(&DEFAULT));
        let name = ServerName::try_from(host.to_owned()).map_err(failed)?;
        let connection = UnbufferedClientConnection::new(config, name).map_err(failed)?;
        Ok(Box::new(Session { connection, unopened: Vec::new() }))
    }
}

fn failed(cause: impl ToString) -> ClientError {
    ClientError::Tls(cause.to_string())
}

/// One connection's keys. Its user moves the bytes.
pub struct Session {
    connection: UnbufferedClientConnection,
    /// The start of a record or a handshake message, which TLS bounds at 64 KiB.
    unopened: Vec<u8>,
}

impl Session {
    pub(super) fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// Puts what earlier reads left over at the start of `records`, and returns its length. The next read follows it.
    pub fn resume(&self, records: &mut [u8]) -> usize {
        records[..self.unopened.len()].copy_from_slice(&self.unopened);
        self.unopened.len()
    }

    /// Gives `take` the contents of the whole records, which are shorter than they. What TLS itself has to send is
    /// appended to `outgoing`.
    pub fn open(
        &mut self,
        records: &mut [u8],
        outgoing: &mut Vec<u8>,
        take: impl FnMut(&[u8]),
    ) -> Result<(), ClientError> {
        let used = advance(&mut self.connection, records, outgoing, take, &[])?;
        self.unopened.clear();
        self.unopened.extend_from_slice(&records[used..]);
        Ok(())
    }

    /// Appends `bytes` to `outgoing` as records. Before the handshake is over, there must be none.
    pub fn seal(&mut self, bytes: &[u8], outgoing: &mut Vec<u8>) -> Result<(), ClientError> {
        let take = |_: &[u8]| unreachable!("whole records were opened when they were read");
        let used = advance(&mut self.connection, &mut self.unopened, outgoing, take, bytes)?;
        self.unopened.drain(..used);
        Ok(())
    }
}

/// Works through `records`, then seals `to_send`. Returns how many bytes of `records` are finished with.
fn advance(
    connection: &mut UnbufferedClientConnection,
    records: &mut [u8],
    outgoing: &mut Vec<u8>,
    mut take: impl FnMut(&[u8]),
    to_send: &[u8],
) -> Result<usize, ClientError> {
    let mut used = 0;
    loop {
        let UnbufferedStatus { discard, state } = connection.process_tls_records(&mut records[used..]);
        used += discard;
        match state.map_err(failed)? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose().map_err(failed)? {
                    used += record.discard;
                    take(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut data) => encode(&mut data, outgoing)?,
            ConnectionState::TransmitTlsData(data) => data.done(),
            // The end of the socket follows, after the server's last words have been read.
            ConnectionState::PeerClosed => {}
            _ if to_send.is_empty() => return Ok(used),
            ConnectionState::WriteTraffic(mut traffic) => {
                return encrypt(&mut traffic, to_send, outgoing).map(|()| used);
            }
            _ => return Err(ClientError::Closed),
        }
    }
}

fn encode<Side>(data: &mut EncodeTlsData<Side>, outgoing: &mut Vec<u8>) -> Result<(), ClientError> {
    let start = outgoing.len();
    loop {
        match data.encode(&mut outgoing[start..]) {
            Err(EncodeError::InsufficientSize(lack)) => outgoing.resize(start + lack.required_size, 0),
            encoded => return encoded.map(|len| outgoing.truncate(start + len)).map_err(failed),
        }
    }
}

fn encrypt<Side>(traffic: &mut WriteTraffic<Side>, bytes: &[u8], outgoing: &mut Vec<u8>) -> Result<(), ClientError> {
    let start = outgoing.len();
    loop {
        match traffic.encrypt(bytes, &mut outgoing[start..]) {
            Err(EncryptError::InsufficientSize(lack)) => outgoing.resize(start + lack.required_size, 0),
            encrypted => return encrypted.map(|len| outgoing.truncate(start + len)).map_err(failed),
        }
    }
}
