//! `corelay dissect`: lists the NATS operations in a capture.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::SIGINT;

use crate::subject::is_valid_filter;
use crate::tools::dissect::{self, DissectError, Filter, Form, Settings, one_line};

/// How long a pipe is still read after Ctrl-C, which reaches `tcpdump` too and makes it write what it holds.
const INTERRUPT_GRACE: Duration = Duration::from_millis(500);
/// Bounds the wait if the signal comes just before the poll.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const INTERRUPTED_STATUS: u8 = 130;

/// Lists the NATS operations in a packet capture
#[derive(Parser)]
#[command(name = "corelay dissect", no_binary_name = true, bin_name = "corelay dissect")]
struct Dissect {
    /// A pcap or pcapng file, which may be gzipped, or - for standard input
    file: PathBuf,
    /// Show each operation's fields, headers and payload as a tree
    #[arg(short = 'V', long, conflicts_with = "stats")]
    verbose: bool,
    /// Select operations with a Wireshark display filter, such as 'nats.header.name == "LUNCH"'
    #[arg(short = 'Y', long, value_name = "FILTER", alias = "display-filter")]
    filter: Option<String>,
    /// Select operations by subject, with NATS wildcards; may be repeated
    #[arg(long, value_name = "SUBJECT")]
    subject: Vec<OsString>,
    /// Read this port as NATS, beside 4222 and connections that open with INFO; may be repeated
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    port: Vec<u16>,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Sum up by operation, subject and connection, instead of listing
    #[arg(long)]
    stats: bool,
    /// How many subjects and connections --stats shows; 0 for all
    #[arg(long, value_name = "N", default_value_t = 100, requires = "stats")]
    top: usize,
    /// Show passwords, tokens and other credentials
    #[arg(long)]
    show_secrets: bool,
    /// Show times as UTC, instead of seconds since the first frame
    #[arg(long)]
    utc: bool,
}

pub(super) fn command() -> clap::Command {
    <Dissect as clap::CommandFactory>::command().name("dissect")
}

/// Runs `corelay dissect`, given the arguments after `dissect`.
pub(super) fn main(arguments: Vec<OsString>) -> ExitCode {
    run(Dissect::parse_from(arguments)).unwrap_or_else(|problem| super::report(&problem, ExitCode::FAILURE))
}

fn run(flags: Dissect) -> Result<ExitCode, String> {
    let is_stdin = flags.file.as_os_str() == "-";
    let name = if is_stdin { "standard input".into() } else { one_line(flags.file.as_os_str().as_bytes()) };
    let cannot_read = |error: &dyn std::error::Error| format!("cannot read {name}: {error}");
    let cannot_write = |error: io::Error| format!("cannot write the output: {error}");
    let path = flags.file.clone();
    let settings = flags.into_settings()?;
    // Without the standard streams' own buffers, a read takes what has come and a write is not cut into lines.
    let file = if is_stdin { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
    let file = file.map_err(|error| cannot_read(&error))?;
    if file.is_terminal() {
        return Err(format!("{name} is a terminal; pipe a capture in, as from `tcpdump -U -w -`"));
    }
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(cannot_write)?);
    let input = Interruptible::new(file).map_err(|error| cannot_read(&error))?;
    let interrupted = Arc::clone(&input.interrupted);
    match dissect::run(&settings, Box::new(input), &mut output, &mut io::stderr()) {
        Err(DissectError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        Err(DissectError::Output(error)) => Err(cannot_write(error)),
        _ if interrupted.load(Ordering::Relaxed) => Ok(ExitCode::from(INTERRUPTED_STATUS)),
        Err(DissectError::Input(error)) => Err(cannot_read(&error)),
        Ok(()) => Ok(ExitCode::SUCCESS),
    }
}

impl Dissect {
    fn into_settings(self) -> Result<Settings, String> {
        let filter = self.filter.as_deref().map(Filter::parse).transpose();
        let filter = filter.map_err(|error| format!("bad filter: {error}"))?;
        let subjects: Vec<_> = self.subject.into_iter().map(OsString::into_vec).collect();
        if let Some(bad) = subjects.iter().find(|it| !is_valid_filter(it) || it.iter().any(u8::is_ascii_whitespace)) {
            let rule = "it may have no blank and no empty token, and `>` only at its end";
            return Err(format!("bad subject `{}`: {rule}", one_line(bad)));
        }
        let form = match (self.stats, self.json, self.verbose) {
            (true, as_json, _) => Form::Stats { top: self.top, as_json },
            (_, true, _) => Form::Json,
            (_, _, true) => Form::Tree,
            _ => Form::Summary,
        };
        Ok(Settings { ports: self.port, filter, subjects, form, shows_secrets: self.show_secrets, shows_utc: self.utc })
    }
}

/// Input that ends at Ctrl-C, so that what waits is still listed and summed up. A second one ends the process.
struct Interruptible {
    file: File,
    is_regular: bool,
    interrupted: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Interruptible {
    fn new(file: File) -> io::Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&interrupted))?;
        signal_hook::flag::register(SIGINT, Arc::clone(&interrupted))?;
        Ok(Self { is_regular: file.metadata()?.is_file(), file, interrupted, deadline: None })
    }
}

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.interrupted.load(Ordering::Relaxed) {
                let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + INTERRUPT_GRACE);
                if self.is_regular || Instant::now() >= deadline {
                    return Ok(0);
                }
            }
            if self.is_regular {
                return self.file.read(buffer);
            }
            match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&POLL_INTERVAL)) {
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                Ok(_) => return self.file.read(buffer),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
