//! The log, in nats-server's format. Logging never waits for the output, and one event is always one line.
//!
//! Lines that the output cannot take in time are dropped, and a later line says how many. The caller formats its
//! message and pushes it on a lock-free queue; a thread of its own escapes, dates and writes it.

use std::fmt::{self, Write as _};
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::config::Logging;

/// With this many lines or bytes waiting, further lines are dropped and counted.
const QUEUE_LINES_MAX: usize = 64 << 10;
const QUEUE_BYTES_MAX: usize = 32 << 20;
/// A longer message is cut, and ends in `...`.
const MESSAGE_BYTES_MAX: usize = 8 << 20;
/// Lines are gathered into writes of about this size.
const WRITE_BYTES: usize = 64 << 10;
/// How long an output that nobody reads can delay the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The running log.
pub(super) struct Log {
    sender: Sender,
    /// Disconnects when the writer has ended.
    ended: mpsc::Receiver<()>,
}

impl Log {
    /// Opens the output and makes this the process's `tracing` subscriber.
    pub fn install(settings: &Logging) -> Result<Self, String> {
        let output = match &settings.file {
            Some(path) => open(path)?,
            None => Box::new(io::stderr()),
        };
        let log = Self::start(settings, output).map_err(|error| format!("cannot start the log's thread: {error}"))?;
        tracing::subscriber::set_global_default(log.sender.clone()).map_err(|error| error.to_string())?;
        Ok(log)
    }

    fn start(settings: &Logging, output: Output) -> io::Result<Self> {
        let queue = Arc::new(Queue::default());
        let writer = Writer {
            queue: queue.clone(),
            output,
            path: settings.file.clone(),
            pid: std::process::id(),
            zone: settings.logtime.then(|| if settings.logtime_utc { TimeZone::UTC } else { TimeZone::system() }),
            batch: String::new(),
            batch_events: 0,
        };
        let (alive, ended) = mpsc::channel();
        let thread = thread::Builder::new().name("log".into()).spawn(move || {
            writer.run();
            drop(alive);
        })?;
        let sender = Sender { queue, writer: thread.thread().clone(), debug: settings.debug, trace: settings.trace };
        Ok(Self { sender, ended })
    }

    /// Logs why the process is about to exit with an error.
    pub fn fatal(&self, cause: &str) {
        self.sender.send("FTL", cause.into());
    }

    /// Opens the log file again, after it has been rotated.
    pub fn reopen(&self) {
        self.sender.queue.reopen.store(true, Ordering::Release);
        self.sender.writer.unpark();
    }

    /// Writes what is queued. Nothing logged afterwards appears.
    pub fn finish(self) {
        self.sender.queue.finish.store(true, Ordering::Release);
        self.sender.writer.unpark();
        let _ = self.ended.recv_timeout(FLUSH_TIMEOUT);
    }
}

type Output = Box<dyn Write + Send>;

fn open(path: &Path) -> Result<Output, String> {
    // Traces hold clients' messages, so the file is not for everyone to read.
    match OpenOptions::new().append(true).create(true).mode(0o640).open(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => Err(format!("cannot open the log file {path:?}: {error}")),
    }
}

struct Line {
    time: Timestamp,
    label: &'static str,
    text: String,
}

#[derive(Default)]
struct Queue {
    lines: SegQueue<Line>,
    queued_lines: AtomicUsize,
    queued_bytes: AtomicUsize,
    dropped_lines: AtomicUsize,
    reopen: AtomicBool,
    finish: AtomicBool,
}

impl Queue {
    fn push(&self, line: Line) {
        let bytes = line.text.capacity();
        let lines_before = self.queued_lines.fetch_add(1, Ordering::Relaxed);
        let bytes_before = self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        if lines_before < QUEUE_LINES_MAX && bytes_before + bytes <= QUEUE_BYTES_MAX {
            self.lines.push(line);
        } else {
            self.release(&line);
            self.dropped_lines.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn pop(&self) -> Option<Line> {
        self.lines.pop().inspect(|line| self.release(line))
    }

    fn release(&self, line: &Line) {
        self.queued_lines.fetch_sub(1, Ordering::Relaxed);
        self.queued_bytes.fetch_sub(line.text.capacity(), Ordering::Relaxed);
    }
}

/// The callers' end of the queue.
#[derive(Clone)]
struct Sender {
    queue: Arc<Queue>,
    writer: Thread,
    debug: bool,
    trace: bool,
}

impl Sender {
    fn send(&self, label: &'static str, text: String) {
        self.queue.push(Line { time: Timestamp::now(), label, text });
        self.writer.unpark();
    }
}

impl Subscriber for Sender {
    /// `tracing` asks once for each place that logs and caches the answer, so a disabled one costs a load and a branch.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_wanted = match *metadata.level() {
            Level::DEBUG => self.debug,
            Level::TRACE => self.trace,
            _ => true,
        };
        is_wanted && !metadata.is_span() && metadata.target().starts_with("corelay")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(match (self.trace, self.debug) {
            (true, _) => LevelFilter::TRACE,
            (false, true) => LevelFilter::DEBUG,
            (false, false) => LevelFilter::INFO,
        })
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = Message::default();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let gap = if message.text.is_empty() { "" } else { " " };
            let _ = match field.name() {
                "message" => write!(message, "{gap}{value:?}"),
                name => write!(message, "{gap}{name}={value:?}"),
            };
        });
        let label = match *event.metadata().level() {
            Level::ERROR => "ERR",
            Level::WARN => "WRN",
            Level::INFO => "INF",
            Level::DEBUG => "DBG",
            Level::TRACE => "TRC",
        };
        self.send(label, message.text);
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Text that stops growing at `MESSAGE_BYTES_MAX`.
#[derive(Default)]
struct Message {
    text: String,
    is_cut: bool,
}

impl fmt::Write for Message {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        if self.is_cut {
            return Ok(());
        }
        let room = MESSAGE_BYTES_MAX - self.text.len();
        if part.len() <= room {
            self.text.push_str(part);
        } else {
            let end = (0..=room).rfind(|&end| part.is_char_boundary(end)).unwrap_or(0);
            self.text.extend([&part[..end], "..."]);
            self.is_cut = true;
        }
        Ok(())
    }
}

struct Writer {
    queue: Arc<Queue>,
    output: Output,
    path: Option<PathBuf>,
    pid: u32,
    /// `None` leaves the time out.
    zone: Option<TimeZone>,
    batch: String,
    /// The events that are lost if `batch` cannot be written.
    batch_events: usize,
}

impl Writer {
    fn run(mut self) {
        loop {
            // Read before the queue, so that every line sent before `finish` is seen.
            let is_last_round = self.queue.finish.load(Ordering::Acquire);
            if self.queue.reopen.swap(false, Ordering::Acquire) {
                self.reopen();
            }
            let mut is_drained = false;
            while !is_drained && self.batch.len() < WRITE_BYTES {
                match self.queue.pop() {
                    Some(line) => self.append(&line, 1),
                    None => is_drained = true,
                }
            }
            self.write_batch();
            match (is_drained, is_last_round) {
                (true, true) => return,
                (true, false) => thread::park(),
                (false, _) => {}
            }
        }
    }

    fn reopen(&mut self) {
        let (label, text) = match self.path.as_deref().map(open) {
            None => ("INF", "Ignoring SIGUSR1: there is no log file to reopen".into()),
            Some(Err(cause)) => ("ERR", format!("Keeping the old log file: {cause}")),
            Some(Ok(output)) => {
                self.output = output;
                ("INF", "Log file reopened".into())
            }
        };
        self.append(&Line { time: Timestamp::now(), label, text }, 1);
    }

    fn write_batch(&mut self) {
        let dropped = self.queue.dropped_lines.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            let text = format!("Dropped {dropped} log lines that the output could not take");
            self.append(&Line { time: Timestamp::now(), label: "WRN", text }, dropped);
        }
        if self.output.write_all(self.batch.as_bytes()).is_err() {
            self.queue.dropped_lines.fetch_add(self.batch_events, Ordering::Relaxed);
        }
        self.batch_events = 0;
        self.batch.clear();
        self.batch.shrink_to(2 * WRITE_BYTES);
    }

    fn append(&mut self, line: &Line, events: usize) {
        let batch = &mut self.batch;
        let _ = write!(batch, "[{}] ", self.pid);
        if let Some(zone) = &self.zone {
            let _ = write!(batch, "{} ", zone.to_datetime(line.time).strftime("%Y/%m/%d %H:%M:%S%.6f"));
        }
        batch.extend(["[", line.label, "] "]);
        for c in line.text.chars() {
            // Besides control characters, Unicode's own line breaks and the marks that reorder text on a screen.
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                batch.extend(c.escape_default());
            } else {
                batch.push(c);
            }
        }
        batch.push('\n');
        self.batch_events += events;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use tracing::{debug, error, info, trace, warn};

    use super::*;

    /// Blocks while a test holds its lock, and fails its first `failures` writes.
    struct Capture {
        bytes: Arc<Mutex<Vec<u8>>>,
        failures: usize,
    }

    impl Write for Capture {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if self.failures > 0 {
                self.failures -= 1;
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.bytes.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// The lines, less the pid, that `events` logs while the output takes nothing.
    fn logged(settings: Logging, events: impl FnOnce()) -> Vec<String> {
        // `tracing` caches for the whole process which places are enabled.
        static ONE_SUBSCRIBER: Mutex<()> = Mutex::new(());
        let _alone = ONE_SUBSCRIBER.lock().unwrap();
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let log = Log::start(&settings, Box::new(Capture { bytes: bytes.clone(), failures: 0 })).unwrap();
        let stall = bytes.lock().unwrap();
        tracing::subscriber::with_default(log.sender.clone(), events);
        drop(stall);
        log.sender.queue.finish.store(true, Ordering::Release);
        log.sender.writer.unpark();
        log.ended.recv().unwrap_err();
        let text = String::from_utf8(bytes.lock().unwrap().clone()).unwrap();
        let pid = format!("[{}] ", std::process::id());
        text.lines().map(|line| line.strip_prefix(&pid).unwrap().into()).collect()
    }

    fn untimed() -> Logging {
        Logging { logtime: false, ..Logging::default() }
    }

    fn writer(capture: Capture, zone: Option<TimeZone>) -> Writer {
        let (queue, output) = (Arc::default(), Box::new(capture));
        Writer { queue, output, path: None, pid: 7, zone, batch: String::new(), batch_events: 0 }
    }

    #[test]
    fn a_line_has_the_pid_the_local_time_and_the_level() {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let mut writer = writer(Capture { bytes: Arc::default(), failures: 0 }, Some(zone));
        writer.append(&Line { time: "2026-01-02T03:04:05.06Z".parse().unwrap(), label: "INF", text: "hi".into() }, 1);
        assert_eq!(writer.batch, "[7] 2026/01/02 05:04:05.060000 [INF] hi\n");
    }

    #[test]
    fn debug_and_trace_are_independent_and_other_crates_are_silent() {
        let events = || {
            error!("e");
            warn!(cid = 5, "w");
            debug!("d");
            trace!("t");
            error!(target: "glommio", "foreign");
        };
        assert_eq!(logged(untimed(), events), ["[ERR] e", "[WRN] w cid=5"]);
        assert_eq!(logged(Logging { debug: true, ..untimed() }, events)[2..], ["[DBG] d"]);
        assert_eq!(logged(Logging { trace: true, ..untimed() }, events)[2..], ["[TRC] t"]);
    }

    #[test]
    fn a_clients_text_cannot_forge_a_line() {
        let lines = logged(untimed(), || info!("{}", "é\r\n[1] [ERR] \x1b[2J\u{85}\u{2028}\u{202e}"));
        assert_eq!(lines, [r"[INF] é\r\n[1] [ERR] \u{1b}[2J\u{85}\u{2028}\u{202e}"]);
    }

    #[test]
    fn an_endless_message_is_cut_between_characters() {
        let mut message = Message::default();
        write!(message, "{0}{0}", "€".repeat(MESSAGE_BYTES_MAX / 2)).unwrap();
        assert!(message.text.ends_with("€...") && message.text.len() <= MESSAGE_BYTES_MAX + 3);
    }

    #[test]
    fn a_stalled_output_blocks_nobody_and_every_dropped_line_is_counted() {
        let sent = QUEUE_LINES_MAX + WRITE_BYTES;
        let lines = logged(untimed(), || (0..sent).for_each(|_| info!("x")));
        let counts = lines.iter().filter_map(|line| line.strip_prefix("[WRN] Dropped ")?.split(' ').next());
        let dropped: usize = counts.map(|count| count.parse::<usize>().unwrap()).sum();
        assert!(dropped > 0);
        assert_eq!(lines.iter().filter(|line| *line == "[INF] x").count() + dropped, sent);
    }

    #[test]
    fn the_queue_is_bounded_in_bytes() {
        let queue = Queue::default();
        let line = || Line { time: Timestamp::UNIX_EPOCH, label: "TRC", text: String::with_capacity(1 << 20) };
        (0..40).for_each(|_| queue.push(line()));
        assert_eq!((queue.lines.len(), queue.dropped_lines.load(Ordering::Relaxed)), (32, 8));
        queue.pop();
        queue.push(line());
        assert_eq!(queue.lines.len(), 32);
    }

    #[test]
    fn lines_lost_to_a_full_disk_are_reported_when_space_returns() {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let mut writer = writer(Capture { bytes: bytes.clone(), failures: 2 }, None);
        for text in ["a", "b", "c"] {
            writer.append(&Line { time: Timestamp::UNIX_EPOCH, label: "INF", text: text.into() }, 1);
            writer.write_batch();
        }
        let expected = "[7] [INF] c\n[7] [WRN] Dropped 2 log lines that the output could not take\n";
        assert_eq!(*bytes.lock().unwrap(), expected.as_bytes());
    }
}
