//! A client's TLS: whom it trusts, and the records of one connection. The server's certificate is always verified.
//!
//! Records are decrypted in the buffer that they were read into, so a read can be as large as the caller likes.

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic};
use rustls::{CipherSuite, ClientConfig, RootCertStore};

use super::{ClientError, printable};

const PEM_BYTES_MAX: u64 = 16 << 20;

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
        let mut roots = if authorities.is_some() { RootCertStore::empty() } else { system_roots() };
        if let Some(path) = authorities {
            certificates(path)?.into_iter().try_for_each(|root| roots.add(root)).map_err(|error| blame(path, error))?;
        }
        let config = match identity {
            None => builder(roots).with_no_client_auth(),
            Some((chain, key_file)) => {
                let key = PrivateKeyDer::from_pem_slice(&read_pem(key_file)?);
                let key = key.map_err(|error| unreadable(key_file, "unencrypted private key", &error))?;
                builder(roots)
                    .with_client_auth_cert(certificates(chain)?, key)
                    .map_err(|error| blame(key_file, error))?
            }
        };
        Ok(Self { config: Some(finish(config)), is_first })
    }

    /// Whether its user has asked for TLS, so that nothing may be sent without it.
    pub fn is_asked_for(&self) -> bool {
        self.config.is_some() || self.is_first
    }

    pub(super) fn begin(&self, host: &str) -> Result<Box<Session>, ClientError> {
        static DEFAULT: LazyLock<Arc<ClientConfig>> =
            LazyLock::new(|| finish(builder(system_roots()).with_no_client_auth()));
        let config = self.config.clone().unwrap_or_else(|| Arc::clone(&DEFAULT));
        let name = ServerName::try_from(host.to_owned()).map_err(failed)?;
        let connection = UnbufferedClientConnection::new(config, name).map_err(failed)?;
        Ok(Box::new(Session { connection, unopened: Vec::new() }))
    }
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

fn builder(roots: RootCertStore) -> rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let mut provider = rustls::crypto::ring::default_provider();
    // Go's servers choose this suite whatever the order, so servers that follow the client must get it too.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    let builder = ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
    builder.expect("ring has suites for both versions").with_root_certificates(roots)
}

fn finish(mut config: ClientConfig) -> Arc<ClientConfig> {
    // Each connection stands for a client of its own, which has no session to resume.
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(PEM_BYTES_MAX).read_to_end(&mut bytes));
    read.map_err(|error| blame(path, error))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
        .map_err(|error| unreadable(path, "certificate", &error))
}

/// The parser's own words can quote the file, which may hold a key.
fn unreadable(path: &Path, expected: &str, error: &pem::Error) -> String {
    match error {
        pem::Error::NoItemsFound => blame(path, format!("it holds no {expected} in PEM form")),
        _ => blame(path, "its PEM text is damaged"),
    }
}

fn blame(path: &Path, cause: impl std::fmt::Display) -> String {
    format!("{}: {cause}", printable(path.as_os_str().as_encoded_bytes()))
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
