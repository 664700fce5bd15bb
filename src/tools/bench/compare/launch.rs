//! Starts a server, pinned, on free loopback ports. It ends when its handle is dropped, or when the rig dies.
//!
//! Readiness is read from /proc rather than probed, so the load's connections are the first that the server sees, and
//! are sure to reach this server and no other.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::host::Cpus;
use crate::tools::client::ServerUrl;

const START_TIMEOUT: Duration = Duration::from_secs(20);
/// Short, since it is part of the time that a restart is found to take.
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// How long a server that broke off is given to finish dying.
const EXIT_GRACE: Duration = Duration::from_millis(200);
/// Another program can take a free port before the server binds it.
const START_ATTEMPTS: usize = 3;
/// How much of the end of a server's output is searched for its last line.
const TAIL_BYTES: u64 = 4096;

/// A child process, and what it has printed.
struct Spawned {
    child: Child,
    output: File,
}

/// Which ports a server needs beside the one for clients.
#[derive(Clone, Copy)]
pub struct Listeners {
    pub monitoring: bool,
    pub links: bool,
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub clients: u16,
    pub monitoring: Option<u16>,
    pub links: Option<u16>,
}

impl Ports {
    fn find_free(listeners: Listeners) -> io::Result<Self> {
        // All are held at once, so that they differ.
        let mut held = Vec::new();
        let mut find = || -> io::Result<u16> {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let port = listener.local_addr()?.port();
            held.push(listener);
            Ok(port)
        };
        Ok(Self {
            clients: find()?,
            monitoring: listeners.monitoring.then(&mut find).transpose()?,
            links: listeners.links.then(&mut find).transpose()?,
        })
    }

    fn all(self) -> impl Iterator<Item = u16> {
        [Some(self.clients), self.monitoring, self.links].into_iter().flatten()
    }
}

/// Makes the command that starts a server on the given ports.
pub type MakeCommand<'a> = &'a dyn Fn(Ports) -> Result<Command, BenchError>;

pub struct Running {
    pub ports: Ports,
    spawned: Spawned,
}

impl Running {
    pub fn start(command: MakeCommand, listeners: Listeners, cpus: &Cpus) -> Result<Self, String> {
        for _ in 1..START_ATTEMPTS {
            if let Ok(running) = Self::attempt(command, listeners, cpus)? {
                return Ok(running);
            }
        }
        Self::start_once(command, listeners, cpus)
    }

    pub fn start_once(command: MakeCommand, listeners: Listeners, cpus: &Cpus) -> Result<Self, String> {
        Self::attempt(command, listeners, cpus)?
    }

    /// The inner error is a server that ended, which another attempt may cure.
    fn attempt(command: MakeCommand, listeners: Listeners, cpus: &Cpus) -> Result<Result<Self, String>, String> {
        let ports = Ports::find_free(listeners).map_err(|error| error.to_string())?;
        let command = command(ports).map_err(|error| error.to_string())?;
        let mut spawned = Spawned::new(command, Some(cpus)).map_err(|error| error.to_string())?;
        let pid = spawned.child.id();
        match spawned.wait_until(START_TIMEOUT, || ports.all().all(|port| listens(pid, port).unwrap_or(false))) {
            Wait::Done => Ok(Ok(Self { ports, spawned })),
            Wait::Exited(status) => Ok(Err(spawned.describe_exit(status))),
            Wait::TimedOut => Err(format!("its process did not listen on the port within {START_TIMEOUT:?}")),
        }
    }

    pub fn url(&self) -> ServerUrl {
        ServerUrl::loopback(self.ports.clients)
    }

    pub fn pid(&self) -> u32 {
        self.spawned.child.id()
    }

    /// How the server ended, if it has.
    pub fn describe_exit(&mut self) -> Option<String> {
        match self.spawned.wait_until(EXIT_GRACE, || false) {
            Wait::Exited(status) => Some(self.spawned.describe_exit(status)),
            Wait::Done | Wait::TimedOut => None,
        }
    }
}

/// What the binary prints for `-v`.
pub fn version(mut command: Command) -> Result<String, String> {
    command.arg("-v");
    let mut spawned = Spawned::new(command, None).map_err(|error| error.to_string())?;
    match spawned.wait_until(START_TIMEOUT, || false) {
        Wait::Exited(status) if status.success() => Ok(spawned.last_line()),
        Wait::Exited(status) => Err(format!("asked for its version with -v, {}", spawned.describe_exit(status))),
        Wait::Done | Wait::TimedOut => Err("asked for its version with -v, it kept running".into()),
    }
}

enum Wait {
    Done,
    Exited(ExitStatus),
    TimedOut,
}

impl Spawned {
    #[allow(unsafe_code, reason = "the affinity must be set between fork and exec")]
    fn new(mut command: Command, cpus: Option<&Cpus>) -> io::Result<Self> {
        let output = File::from(memfd_create("server output", MemfdFlags::CLOEXEC)?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let mask = cpus.map(Cpus::mask);
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(mask.as_ref().map_or(Ok(()), |mask| rustix::thread::sched_setaffinity(None, mask))?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { child, output })
    }

    fn wait_until(&mut self, timeout: Duration, is_done: impl Fn() -> bool) -> Wait {
        let deadline = Instant::now() + timeout;
        loop {
            if let Ok(Some(status)) = self.child.try_wait() {
                return Wait::Exited(status);
            } else if is_done() {
                return Wait::Done;
            } else if Instant::now() > deadline {
                return Wait::TimedOut;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn last_line(&self) -> String {
        let len = self.output.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = [0; TAIL_BYTES as usize];
        let read = self.output.read_at(&mut tail, len.saturating_sub(TAIL_BYTES)).unwrap_or(0);
        // Rust ends a panic with a hint that says nothing of its cause.
        let mut lines = tail[..read].trim_ascii().rsplit(|&byte| byte == b'\n');
        printable(lines.find(|line| !line.starts_with(b"note: ")).unwrap_or_default())
    }

    fn describe_exit(&self, status: ExitStatus) -> String {
        match self.last_line().as_str() {
            "" => format!("it ended with {status}"),
            line => format!("it ended with {status} after printing: {line}"),
        }
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        // Both fail only if the child has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Whether the process holds a socket that listens on the port.
fn listens(pid: u32, port: u16) -> io::Result<bool> {
    const LISTENING: &str = "0A";
    let port_suffix = format!(":{port:04X}");
    for line in BufReader::new(File::open(format!("/proc/{pid}/net/tcp"))?).lines().skip(1) {
        let line = line?;
        let fields: Vec<_> = line.split_whitespace().collect();
        // The kernel lists listeners first.
        let [_, address, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
        if address.ends_with(&port_suffix) {
            let socket = format!("socket:[{inode}]");
            let mut files = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
            if files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == &*socket)) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
