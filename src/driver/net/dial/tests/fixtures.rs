//! Settings, certificates and servers to dial.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rcgen::PublicKeyData;

use crate::cluster::{DialPlan, DialPurpose};
use crate::config::{Cluster, Config, LeafRemote, Limits, LinkListener, LinkScheme, LinkUrl, Tls};
use crate::driver::net::dial::Dialled;
use crate::transport::{Codec, InflateMode, ListenerKind, Opening, OpeningContext, Step, Transports, Workspace};

pub const INFO: &[u8] = b"INFO {}\r\n";
pub const PATIENCE: Duration = Duration::from_secs(20);

/// A certificate that is its own authority.
pub struct Identity {
    folder: tempfile::TempDir,
    certified: rcgen::CertifiedKey<rcgen::KeyPair>,
    pub pin: [u8; 32],
}

impl Identity {
    pub fn new(name: &str) -> Self {
        let certified = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let pem = certified.cert.pem() + &certified.signing_key.serialize_pem();
        std::fs::write(folder.path().join("both.pem"), pem).unwrap();
        let hash =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &certified.signing_key.subject_public_key_info());
        Self { folder, certified, pin: hash.as_ref().try_into().unwrap() }
    }

    pub fn tls(&self) -> Tls {
        let file = self.folder.path().join("both.pem");
        Tls {
            certificates: vec![(file.clone(), file.clone())],
            ca_file: Some(file),
            timeout: PATIENCE,
            ..Tls::default()
        }
    }

    /// It sends tickets, in small records.
    pub fn rustls_server(&self, version: &str) -> Arc<rustls::ServerConfig> {
        let version = if version == "1.3" { &rustls::version::TLS13 } else { &rustls::version::TLS12 };
        let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_protocol_versions(&[version]).unwrap().with_no_client_auth();
        let key = self.certified.signing_key.serialize_der().try_into().unwrap();
        let mut config = builder.with_single_cert(vec![self.certified.cert.der().clone()], key).unwrap();
        config.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new().unwrap();
        config.max_fragment_size = Some(64);
        config.into()
    }
}

pub fn listener(tls: Option<Tls>) -> LinkListener {
    let host = "127.0.0.1".into();
    LinkListener { host, port: 0, advertise: None, no_advertise: false, tls, users: vec![], auth_timeout: None }
}

pub fn route_config(tls: Option<Tls>) -> Config {
    let mut config = Config::default();
    let (routes, pool_size, pinned_accounts, compression, import, export, retries, timeouts) = Default::default();
    let listener = listener(tls);
    config.links.cluster =
        Some(Cluster { listener, routes, pool_size, pinned_accounts, compression, import, export, retries, timeouts });
    config
}

fn url(port: u16, scheme: LinkScheme) -> LinkUrl {
    LinkUrl { scheme, host: "127.0.0.1".into(), port, login: None, path: "/a b".into() }
}

pub fn route_plan(port: u16) -> DialPlan {
    let purpose = DialPurpose::Route { account: None, is_configured: true, gossip_mode: Default::default() };
    let url = url(port, LinkScheme::Nats);
    DialPlan { id: Default::default(), url, address: None, own_addresses: vec![], tls_name: None, purpose }
}

pub fn remote(port: u16, scheme: LinkScheme, tls: Option<Tls>) -> LeafRemote {
    LeafRemote {
        urls: vec![url(port, scheme)],
        account: "$G".into(),
        dial_timeout: std::time::Duration::from_secs(2),
        nkey_seed: None,
        credentials: None,
        tls,
        is_hub: false,
        deny_imports: vec![],
        deny_exports: vec![],
        compression: Default::default(),
        no_randomize: false,
        ignore_discovered_servers: false,
        ws_compression: false,
        ws_no_masking: false,
        first_info_timeout: PATIENCE,
        isolate: false,
        request_isolation: false,
        proxy: None,
    }
}

pub fn leaf(remote: LeafRemote) -> (DialPlan, Config) {
    let mut config = Config::default();
    config.links.leafnodes.remotes.push(remote.clone());
    (DialPlan { url: remote.urls[0].clone(), purpose: DialPurpose::Leaf(remote.into()), ..route_plan(0) }, config)
}

/// Serves one connection on a free port.
pub fn serve<T: Send + 'static>(work: impl FnOnce(TcpStream) -> T + Send + 'static) -> (u16, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (listener.local_addr().unwrap().port(), std::thread::spawn(move || work(listener.accept().unwrap().0)))
}

/// Sends `start`, and returns all that it receives.
pub fn script(start: &'static [u8]) -> (u16, JoinHandle<Vec<u8>>) {
    serve(move |mut socket| {
        let mut received = Vec::new();
        _ = socket.write_all(start);
        _ = socket.read_to_end(&mut received);
        received
    })
}

/// Runs the opening of a listener, sends `INFO` and echoes. Its thread returns the opening's fault.
pub fn echo_server(kind: ListenerKind, config: &Config) -> (u16, JoinHandle<Option<String>>) {
    let (config, transports) = (config.clone(), Transports::load(config).unwrap());
    serve(move |socket| {
        let mut end = End { socket, codec: Box::default(), input: Vec::new(), workspace: Workspace::default() };
        if let Err(fault) = end.open(kind, &config, &transports) {
            return fault;
        }
        assert!(end.codec.websocket().is_none_or(|facts| facts.is_leaf));
        while let Some(bytes) = end.read_raw() {
            end.unwrap(&bytes);
            let input = std::mem::take(&mut end.input);
            end.write(&input);
        }
        None
    })
}

/// One end of a link.
pub struct End {
    pub socket: TcpStream,
    pub codec: Box<Codec>,
    pub input: Vec<u8>,
    workspace: Workspace,
}

impl From<Dialled> for End {
    fn from(Dialled { socket, codec, input, .. }: Dialled) -> Self {
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, codec: codec.unwrap_or_default(), input, workspace: Workspace::default() }
    }
}

impl End {
    pub fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = &bytes[self.codec.wrap(bytes.chunks(1000), (bytes.len(), 1 << 20), &mut self.workspace)..];
            self.flush();
        }
    }

    pub fn read(&mut self, len: usize) -> Vec<u8> {
        while self.input.len() < len {
            self.receive();
        }
        self.input.drain(..len).collect()
    }

    pub fn receive(&mut self) {
        let bytes = self.read_raw().expect("more arrives");
        self.unwrap(&bytes);
    }

    fn flush(&mut self) {
        _ = self.socket.write_all(self.codec.wire());
        self.codec.consume(self.codec.wire().len(), &mut self.workspace);
    }

    fn read_raw(&mut self) -> Option<Vec<u8>> {
        let mut buffer = vec![0; 64 << 10];
        let len = self.socket.read(&mut buffer).ok().filter(|&len| len > 0)?;
        buffer.truncate(len);
        Some(buffer)
    }

    fn unwrap(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() || self.codec.backlog_len() > 0 {
            let limits = (&Limits::default(), InflateMode::Full);
            self.codec.unwrap(std::mem::take(&mut bytes), limits, &mut self.input, &mut self.workspace).unwrap();
        }
    }

    fn open(&mut self, kind: ListenerKind, config: &Config, transports: &Transports) -> Result<(), Option<String>> {
        let Some(mut opening) = Opening::begin(kind, config, Instant::now()) else {
            self.write(INFO);
            return Ok(());
        };
        loop {
            let cx = OpeningContext { config, transports, now: Instant::now() };
            let step = opening.step(&mut self.codec, cx, &mut self.workspace);
            self.flush();
            match step.map_err(|end| end.fault)? {
                Step::Greet => self.write(INFO),
                Step::Compute(handshake) => opening.handle_progress(handshake.step()),
                Step::Proxied(_) => panic!("a link has no PROXY header"),
                Step::Wait => {
                    self.socket.set_read_timeout(Some(opening.deadline() - cx.now)).unwrap();
                    opening.hold(&self.read_raw().unwrap_or_default());
                }
                Step::Open { owes_info, rest } => {
                    self.socket.set_read_timeout(Some(PATIENCE)).unwrap();
                    self.write(if owes_info { INFO } else { b"" });
                    self.unwrap(&rest);
                    let input = std::mem::take(&mut self.input);
                    self.write(&input);
                    return Ok(());
                }
            }
        }
    }
}
