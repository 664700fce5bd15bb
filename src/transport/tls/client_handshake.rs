//! The client's side of a TLS handshake with another server. It consumes no byte beyond the handshake's own.

use std::error::Error;

use rustls::client::UnbufferedClientConnection;
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};

use super::connector::Connector;
use super::handshake::{TlsFacts, encode};
use super::records::{Keys, Records, record_len};
use super::server_messages::ServerMessages;

/// The most that a server may send in a handshake: its chain, and the names of the authorities that it trusts.
const RECEIVED_BYTES_MAX: usize = 128 << 10;

/// What a finished handshake leaves for a codec.
pub struct Session {
    pub records: Box<Records>,
    pub facts: TlsFacts,
}

pub struct ClientHandshake {
    connection: UnbufferedClientConnection,
    /// Bytes that rustls has seen and still needs.
    offered: Vec<u8>,
    received_len: usize,
}

impl ClientHandshake {
    /// The server's certificate must be for `host`. If that is an IP address, it may be for `tls_name` instead.
    pub fn new(connector: &Connector, host: &str, tls_name: Option<&str>) -> Result<Self, String> {
        Ok(Self { connection: connector.connect(host, tls_name)?, offered: Vec::new(), received_len: 0 })
    }

    /// Takes whole records off the front of `input`, and returns whether the handshake is over. `output` gets the bytes
    /// to send, even if the step fails. This may wait for an OCSP responder.
    pub fn step(&mut self, input: &mut Vec<u8>, output: &mut Vec<u8>) -> Result<bool, String> {
        self.answer(input, output).map_err(|cause| {
            // rustls may have an alert to send.
            _ = self.process(output, |connection| connection.wants_write());
            cause.to_string()
        })
    }

    pub fn finish(self) -> Result<Session, String> {
        let facts = TlsFacts::of(&self.connection)?;
        let (secrets, keys) = self.connection.dangerous_into_kernel_connection().map_err(|error| error.to_string())?;
        Ok(Session { records: Box::new(Records::new(secrets, Keys::Client(keys, ServerMessages::default()))), facts })
    }

    fn answer(&mut self, input: &mut Vec<u8>, output: &mut Vec<u8>) -> Result<bool, Box<dyn Error>> {
        self.process(output, |_| true)?;
        while self.connection.is_handshaking() {
            let len = record_len(input).map_err(|_| "the server does not speak TLS")?;
            let Some(len) = len.filter(|&len| len <= input.len()) else { return Ok(false) };
            self.received_len += len;
            if self.received_len > RECEIVED_BYTES_MAX {
                return Err("the handshake is too long".into());
            }
            self.offered.extend(input.drain(..len));
            self.process(output, |_| true)?;
        }
        Ok(true)
    }

    fn process(
        &mut self,
        output: &mut Vec<u8>,
        goes_on: impl Fn(&UnbufferedClientConnection) -> bool,
    ) -> Result<(), Box<dyn Error>> {
        let mut is_waiting = false;
        while !is_waiting && goes_on(&self.connection) {
            let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut self.offered);
            match state? {
                ConnectionState::EncodeTlsData(data) => encode(data, output)?,
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => is_waiting = true,
                _ => return Err("the server broke off".into()),
            }
            self.offered.drain(..discard);
        }
        Ok(())
    }
}
