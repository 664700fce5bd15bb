//! A TLS client that can send any record. rustls encrypts and decrypts its records, so it shares no code with
//! [`Records`].

use std::sync::{Arc, LazyLock};

use rustls::client::{ClientConnectionData, Resumption, UnbufferedClientConnection};
use rustls::crypto::CryptoProvider;
use rustls::crypto::cipher::{AeadKey, InboundOpaqueMessage, Iv, OutboundPlainMessage};
use rustls::crypto::cipher::{MessageDecrypter, MessageEncrypter};
use rustls::kernel::KernelConnection;
use rustls::pki_types::PrivateKeyDer;
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ClientConfig, ConnectionTrafficSecrets, ContentType, ProtocolVersion, RootCertStore};
use rustls::{ServerConfig, SupportedCipherSuite};

use crate::transport::tls::{HEADER_BYTES, Handshake, Outcome, Records, SUITES, default_provider, suite_name};

/// A client and a server that agree on one suite.
struct Pair {
    suite: SupportedCipherSuite,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

static PAIRS: LazyLock<Vec<Pair>> = LazyLock::new(|| {
    let identity = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
    let pair = |suite: SupportedCipherSuite| {
        let kx_groups = vec![rustls::crypto::aws_lc_rs::kx_group::X25519];
        let provider = Arc::new(CryptoProvider { cipher_suites: vec![suite], kx_groups, ..default_provider() });
        let mut roots = RootCertStore::empty();
        roots.add(identity.cert.der().clone()).unwrap();
        let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[suite.version()]);
        let mut client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
        client.enable_secret_extraction = true;
        client.resumption = Resumption::disabled();

        let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
        let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[suite.version()]);
        let chain = vec![identity.cert.der().clone()];
        let mut server = server.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        server.enable_secret_extraction = true;
        server.send_tls13_tickets = 0;
        Pair { suite, client: client.into(), server: server.into() }
    };
    SUITES.into_iter().filter(|&suite| !suite_name(suite).contains("RSA")).map(pair).collect()
});

pub struct Client {
    suite: SupportedCipherSuite,
    keys: KernelConnection<ClientConnectionData>,
    /// The ciphers of both directions, each with the sequence number of its next record.
    outgoing: (u64, Box<dyn MessageEncrypter>),
    incoming: (u64, Box<dyn MessageDecrypter>),
}

impl Client {
    /// Completes a handshake on the suite that `choice` picks, and returns the server's end too.
    pub fn connect(choice: u8) -> (Self, Box<Records>) {
        let Pair { suite, client, server } = &PAIRS[usize::from(choice) % PAIRS.len()];
        let mut connection = UnbufferedClientConnection::new(client.clone(), "a".try_into().unwrap()).unwrap();
        let mut handshake = Handshake::new(server.clone());
        let mut flight = answer(&mut connection, Vec::new());
        let records = loop {
            handshake.input.extend(flight);
            let progress = handshake.step();
            flight = answer(&mut connection, progress.output);
            match progress.outcome.unwrap() {
                Outcome::Unfinished(unfinished) => handshake = unfinished,
                Outcome::Finished { records, .. } => break records,
            }
        };
        let (secrets, keys) = connection.dangerous_into_kernel_connection().unwrap();
        let (outgoing, incoming) = (encrypter(*suite, secrets.tx), decrypter(*suite, secrets.rx));
        (Self { suite: *suite, keys, outgoing, incoming }, records)
    }

    pub fn is_tls13(&self) -> bool {
        self.suite.tls13().is_some()
    }

    /// Encrypts the next record. Only TLS 1.3 has padding.
    pub fn seal(&mut self, mut typ: ContentType, content: &[u8], padding_len: usize) -> Vec<u8> {
        let mut content = content.to_vec();
        if self.is_tls13() && padding_len > 0 {
            // rustls appends the type, so a type of zero is the padding's last byte.
            content.push(typ.into());
            content.resize(content.len() + padding_len - 1, 0);
            typ = ContentType::Unknown(0);
        }
        let message = OutboundPlainMessage { typ, version: ProtocolVersion::TLSv1_2, payload: content[..].into() };
        let (sequence, cipher) = &mut self.outgoing;
        let record = cipher.encrypt(message, *sequence).unwrap().encode();
        *sequence += 1;
        record
    }

    /// Takes the first record off `wire`, and returns its type and content.
    pub fn open(&mut self, wire: &mut &[u8]) -> (ContentType, Vec<u8>) {
        let head = wire.split_off(..HEADER_BYTES).expect("a whole header");
        let len = usize::from(u16::from_be_bytes([head[3], head[4]]));
        let mut body = wire.split_off(..len).expect("a whole record").to_vec();
        let message =
            InboundOpaqueMessage::new(head[0].into(), u16::from_be_bytes([head[1], head[2]]).into(), &mut body);
        let (sequence, cipher) = &mut self.incoming;
        let plain = cipher.decrypt(message, *sequence).expect("an authentic record");
        *sequence += 1;
        (plain.typ, plain.payload.to_vec())
    }

    pub fn update_outgoing_key(&mut self) {
        self.outgoing = encrypter(self.suite, self.keys.update_tx_secret().unwrap());
    }

    pub fn update_incoming_key(&mut self) {
        self.incoming = decrypter(self.suite, self.keys.update_rx_secret().unwrap());
    }
}

/// What the client sends once it has received a flight of the server's.
fn answer(connection: &mut UnbufferedClientConnection, mut received: Vec<u8>) -> Vec<u8> {
    let (mut sent, mut is_waiting) = (Vec::new(), false);
    while !is_waiting {
        let UnbufferedStatus { discard, state } = connection.process_tls_records(&mut received);
        match state.unwrap() {
            ConnectionState::EncodeTlsData(mut data) => {
                let mut record = [0; 1024];
                let len = data.encode(&mut record).unwrap();
                sent.extend_from_slice(&record[..len]);
            }
            ConnectionState::TransmitTlsData(data) => data.done(),
            _ => is_waiting = true,
        }
        received.drain(..discard);
    }
    sent
}

/// Returns the key, the whole nonce, and how many bytes of the nonce TLS 1.2 leaves out of its records.
fn parts(secrets: ConnectionTrafficSecrets) -> (AeadKey, Iv, usize) {
    match secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } | ConnectionTrafficSecrets::Aes256Gcm { key, iv } => {
            (key, iv, 4)
        }
        ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (key, iv, 12),
        _ => unreachable!("no other cipher is offered"),
    }
}

fn encrypter(
    suite: SupportedCipherSuite,
    secrets: (u64, ConnectionTrafficSecrets),
) -> (u64, Box<dyn MessageEncrypter>) {
    let (key, iv, implicit_len) = parts(secrets.1);
    let (implicit, explicit) = iv.as_ref().split_at(implicit_len);
    let mut cipher = match suite {
        SupportedCipherSuite::Tls12(suite) => suite.aead_alg.encrypter(key, implicit, explicit),
        SupportedCipherSuite::Tls13(suite) => suite.aead_alg.encrypter(key, iv),
    };
    // AWS-LC checks that nonces count up from that of record 0, and in TLS 1.2 the handshake has used that one.
    for sequence in 0..secrets.0 {
        let (typ, version) = (ContentType::Handshake, ProtocolVersion::TLSv1_2);
        cipher.encrypt(OutboundPlainMessage { typ, version, payload: [][..].into() }, sequence).unwrap();
    }
    (secrets.0, cipher)
}

fn decrypter(
    suite: SupportedCipherSuite,
    secrets: (u64, ConnectionTrafficSecrets),
) -> (u64, Box<dyn MessageDecrypter>) {
    let (key, iv, implicit_len) = parts(secrets.1);
    match suite {
        SupportedCipherSuite::Tls12(suite) => (secrets.0, suite.aead_alg.decrypter(key, &iv.as_ref()[..implicit_len])),
        SupportedCipherSuite::Tls13(suite) => (secrets.0, suite.aead_alg.decrypter(key, iv)),
    }
}
