//! The server's side of a TLS handshake, in steps that any thread can run. It consumes no byte beyond the handshake's
//! own.

use std::sync::Arc;

use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};
use rustls::{CommonState, ProtocolVersion, ServerConfig};

use super::hello::HelloFilter;
use super::records::{Keys, Records, record_len};
use super::x509::identity::Identity;

/// The most that a client may send in a handshake. A long chain of certificates takes a quarter of it.
const RECEIVED_BYTES_MAX: usize = 64 << 10;

/// What a handshake has negotiated.
#[derive(Debug, Clone)]
pub struct TlsFacts {
    /// `1.2` or `1.3`.
    pub version: &'static str,
    /// The suite's IANA name.
    pub cipher_suite: &'static str,
    /// The handshake came before `INFO`.
    pub is_first: bool,
    /// What the client's certificate says, if it was asked for one. On a link that this server has dialled, it is the
    /// other server's certificate.
    pub client: Option<Arc<Identity>>,
}

impl TlsFacts {
    pub(super) fn of(connection: &CommonState) -> Result<Self, &'static str> {
        let suite = connection.negotiated_cipher_suite().ok_or("no cipher suite was agreed")?;
        Ok(Self {
            version: if connection.protocol_version() == Some(ProtocolVersion::TLSv1_3) { "1.3" } else { "1.2" },
            cipher_suite: super::suite_name(suite),
            is_first: false,
            client: connection.peer_certificates().map(Identity::of).transpose()?.map(Arc::new),
        })
    }
}

pub struct Handshake {
    config: Arc<ServerConfig>,
    /// The first step creates the connection, so that a client that sends nothing costs nothing.
    connection: Option<Box<UnbufferedServerConnection>>,
    /// Received bytes that no step has consumed yet.
    pub input: Vec<u8>,
    filter: HelloFilter,
    /// Bytes that rustls has seen and still needs. rustls leaves a message here until all of its records have arrived.
    offered: Vec<u8>,
    received_len: usize,
}

/// The result of one step.
pub struct Progress {
    /// Bytes to send to the client, even if the step failed.
    pub output: Vec<u8>,
    pub outcome: Result<Outcome, String>,
}

pub enum Outcome {
    Unfinished(Handshake),
    Finished { records: Box<Records>, facts: TlsFacts, rest: Vec<u8> },
}

impl Handshake {
    pub fn new(config: Arc<ServerConfig>) -> Self {
        let filter = HelloFilter::default();
        Self { config, connection: None, input: Vec::new(), filter, offered: Vec::new(), received_len: 0 }
    }

    pub fn has_begun(&self) -> bool {
        self.connection.is_some()
    }

    /// The length of the next record, if all of it has arrived.
    pub fn next_record_len(&self) -> Result<Option<usize>, &'static str> {
        self.first_record_len(&self.input)
    }

    fn first_record_len(&self, unseen: &[u8]) -> Result<Option<usize>, &'static str> {
        match record_len(unseen).map_err(|_| "the client does not speak TLS")? {
            Some(len) if self.received_len + len > RECEIVED_BYTES_MAX => Err("the handshake is too long"),
            len => Ok(len.filter(|&len| len <= unseen.len())),
        }
    }

    /// Answers the records that have arrived. This signs and verifies, which is too slow for a shard to do.
    pub fn step(self) -> Progress {
        let mut output = Vec::new();
        let outcome = self.answer(&mut output).map_err(|cause| cause.to_string());
        Progress { output, outcome }
    }

    fn answer(mut self, output: &mut Vec<u8>) -> Result<Outcome, Box<dyn std::error::Error>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Box::new(UnbufferedServerConnection::new(Arc::clone(&self.config))?),
        };
        let input = std::mem::take(&mut self.input);
        let mut unseen = &input[..];
        while connection.is_handshaking() {
            let Some(len) = self.first_record_len(unseen)? else {
                self.connection = Some(connection);
                self.input = unseen.to_vec();
                self.offered.shrink_to_fit();
                return Ok(Outcome::Unfinished(self));
            };
            self.filter.pass(&unseen[..len], connection.protocol_version(), &mut self.offered)?;
            unseen = &unseen[len..];
            self.received_len += len;
            if let Err(cause) = self.process(&mut connection, output, |_| true) {
                // rustls may have an alert to send.
                _ = self.process(&mut connection, output, |connection| connection.wants_write());
                return Err(cause);
            }
        }
        let facts = TlsFacts::of(&connection)?;
        let (secrets, keys) = connection.dangerous_into_kernel_connection()?;
        let records = Box::new(Records::new(secrets, Keys::Server(keys)));
        Ok(Outcome::Finished { records, facts, rest: unseen.to_vec() })
    }

    fn process(
        &mut self,
        connection: &mut UnbufferedServerConnection,
        output: &mut Vec<u8>,
        goes_on: impl Fn(&UnbufferedServerConnection) -> bool,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let mut is_waiting = false;
        while !is_waiting && goes_on(connection) {
            let UnbufferedStatus { discard, state } = connection.process_tls_records(&mut self.offered);
            match state? {
                ConnectionState::EncodeTlsData(data) => encode(data, output)?,
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => is_waiting = true,
                _ => return Err("the client broke off".into()),
            }
            self.offered.drain(..discard);
        }
        Ok(())
    }
}

/// Appends a record that rustls wants sent.
pub(super) fn encode<Side>(mut data: EncodeTlsData<'_, Side>, output: &mut Vec<u8>) -> Result<(), EncodeError> {
    if let Err(EncodeError::InsufficientSize(need)) = data.encode(&mut []) {
        let start = output.len();
        output.resize(start + need.required_size, 0);
        data.encode(&mut output[start..])?;
    }
    Ok(())
}
