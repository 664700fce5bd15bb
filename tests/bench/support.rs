//! Servers, mocks and a faulty proxy for the rig's tests, all on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use memchr::memmem::find;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

pub fn server_binary() -> String {
    std::env::var("SERVER_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_corelay").into())
}

pub fn path_in(directory: &tempfile::TempDir, name: &str) -> String {
    directory.path().join(name).to_str().unwrap().into()
}

/// `corelay bench` with these space-separated arguments.
pub fn bench(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_corelay"));
    command.arg("bench").args(args.split_whitespace());
    command
}

pub fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The error of a command that must fail with one line and no results.
pub fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), error.lines().count(), output.stdout.len()),
        (Some(1), 1, 0),
        "{command:?}: {error}"
    );
    error
}

/// A port that refuses connections, and that nobody else is given, while the socket lives. A server can still bind it.
pub fn reserved_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// Generators poll without sleeping, so tests take turns rather than starve each other's servers.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Server {
    child: Child,
    pub port: u16,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(args: &[&str]) -> Self {
        Self::spawn(args, Some(take_turn()))
    }

    /// Another server, which shares this one's turn.
    pub fn start_beside(&self, args: &[&str]) -> Self {
        Self::spawn(args, None)
    }

    fn spawn(args: &[&str], turn: Option<MutexGuard<'static, ()>>) -> Self {
        let (_reservation, port) = reserved_port();
        let mut command = Command::new(server_binary());
        command.args(["-a", "127.0.0.1", "-p", &port.to_string()]).args(args);
        let child = command.stderr(Stdio::null()).spawn().unwrap();
        let mut server = Self { child, port, _turn: turn };
        let deadline = Instant::now() + Duration::from_secs(60);
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(
                server.child.try_wait().unwrap().is_none() && Instant::now() < deadline,
                "the server did not start"
            );
            thread::sleep(Duration::from_millis(10));
        }
        server
    }

    pub fn flags(&self) -> [String; 2] {
        [format!("--server=nats://127.0.0.1:{}", self.port), format!("--pid={}", self.child.id())]
    }

    /// Stops the server for this long, once it has relayed 100 messages of a run.
    pub fn freeze_during<T: Send>(&self, time: Duration, run: impl FnOnce() -> T + Send) -> T {
        let mut watcher = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        watcher.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        watcher.write_all(b"CONNECT {\"verbose\":false}\r\nSUB bench.0 1\r\nUNSUB 1 100\r\n").unwrap();
        thread::scope(|scope| {
            let run = scope.spawn(run);
            let lines = BufReader::new(&watcher).split(b'\n').map(Result::unwrap);
            assert_eq!(lines.filter(|line| line.starts_with(b"MSG bench.0 ")).take(100).count(), 100);
            self.signal(Signal::STOP);
            thread::sleep(time);
            self.signal(Signal::CONT);
            run.join().unwrap()
        })
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Serves each connection on a thread of its own until the tests end, and returns the address.
fn serve(handle: impl Fn(TcpStream) -> io::Result<()> + Copy + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || handle(client));
        }
    });
    address
}

/// A monitoring port that gives each of these paths its JSON, and knows no other.
pub fn mock_monitor(pages: &'static [(&str, &str)]) -> String {
    serve(move |mut client| {
        let head: Vec<_> =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        match pages.iter().find(|(path, _)| head[0].starts_with(&format!("GET {path}"))) {
            Some((_, json)) => write!(client, "HTTP/1.0 200 OK\r\n\r\n{json}"),
            None => client.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n"),
        }
    })
}

/// A server that says `script` and then only listens.
pub fn mock(script: &'static str) -> String {
    serve(move |mut client| {
        client.write_all(script.as_bytes())?;
        io::copy(&mut client, &mut io::sink()).map(drop)
    })
}

#[derive(Debug, Clone, Copy)]
pub enum Tamper {
    Drop,
    Duplicate,
    /// Holds the message until the next one has passed.
    Delay,
    Damage,
    /// Replaces the first text with the second, which is as long.
    Rewrite(&'static str, &'static str),
}

/// A proxy that tampers with message number `at` of each connection, and passes everything else on.
pub fn tampering_proxy(server_port: u16, tamper: Tamper, at: usize) -> String {
    selective_proxy(server_port, "", tamper, at)
}

/// As [`tampering_proxy`], counting only the messages that hold `marker` in their control line or payload.
pub fn selective_proxy(server_port: u16, marker: &'static str, tamper: Tamper, at: usize) -> String {
    serve(move |mut client| {
        let server = TcpStream::connect(("127.0.0.1", server_port))?;
        let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || {
            let _ = io::copy(&mut from_client, &mut to_server);
            to_server.shutdown(Shutdown::Both)
        });
        let (mut server, mut seen, mut held) = (BufReader::new(server), 0, Vec::new());
        loop {
            let mut line = String::new();
            if server.read_line(&mut line)? == 0 {
                return Ok(());
            }
            let mut frame = line.clone().into_bytes();
            if line.starts_with("MSG ") {
                let size: usize = line.split_whitespace().last().unwrap().parse().unwrap();
                frame.resize(line.len() + size + 2, 0);
                server.read_exact(&mut frame[line.len()..])?;
            }
            if line.starts_with("MSG ") && find(&frame, marker.as_bytes()).is_some() {
                match tamper {
                    _ if seen != at => frame.append(&mut held),
                    Tamper::Drop => frame.clear(),
                    Tamper::Duplicate => frame = frame.repeat(2),
                    Tamper::Delay => held = std::mem::take(&mut frame),
                    Tamper::Damage => frame[line.len()] ^= 1,
                    Tamper::Rewrite(from, to) => {
                        let start = find(&frame, from.as_bytes()).unwrap();
                        frame[start..][..from.len()].copy_from_slice(to.as_bytes());
                    }
                }
                seen += 1;
            }
            client.write_all(&frame)?;
        }
    })
}
