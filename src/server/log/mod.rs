//! The log, in nats-server's format or as JSON. Logging never waits for the output, and one event is always one line.
//!
//! Lines that the output cannot take in time are dropped, and a later line says how many. The caller formats its
//! message and pushes it on a lock-free queue; a thread of its own escapes, dates and writes it.

mod file;
mod line;
mod queue;
mod sink;
mod syslog;
mod writer;

use std::fmt::{self, Write as _};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use self::line::{Line, Severity};
use self::queue::Queue;
use self::sink::Sink;
use self::writer::Writer;
use crate::config::Logging;

/// A longer message is cut, and ends in `...`.
const MESSAGE_BYTES_MAX: usize = 8 << 20;
/// How long an output that nobody reads can delay the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// An output that is open, and the levels that go with it.
pub(super) struct Prepared {
    sink: Sink,
    debug: bool,
    trace: bool,
}

/// The running log.
pub(super) struct Log {
    sender: Sender,
    /// Disconnects when the writer has ended.
    ended: mpsc::Receiver<()>,
}

impl Log {
    /// Opens the output and makes this the process's `tracing` subscriber.
    pub fn install(settings: &Logging) -> Result<Self, String> {
        let log = Self::start(Self::prepare(settings)?);
        let log = log.map_err(|error| format!("cannot start the log's thread: {error}"))?;
        tracing::subscriber::set_global_default(log.sender.clone()).map_err(|error| error.to_string())?;
        Ok(log)
    }

    pub fn prepare(settings: &Logging) -> Result<Prepared, String> {
        Ok(Prepared { sink: Sink::open(settings)?, debug: settings.debug, trace: settings.trace })
    }

    fn start(Prepared { sink, debug, trace }: Prepared) -> io::Result<Self> {
        let queue = Arc::new(Queue::default());
        let writer = Writer::new(Arc::clone(&queue), sink);
        let (alive, ended) = mpsc::channel();
        let thread = thread::Builder::new().name("log".into()).spawn(move || {
            writer.run();
            drop(alive);
        })?;
        let levels = Arc::new(Levels { debug: debug.into(), trace: trace.into() });
        Ok(Self { sender: Sender { queue, writer: thread.thread().clone(), levels }, ended })
    }

    /// What is logged from now on goes to this output, at these levels.
    pub fn switch(&self, Prepared { sink, debug, trace }: Prepared) {
        self.sender.queue.switch(sink);
        self.sender.writer.unpark();
        self.sender.levels.debug.store(debug, Ordering::Relaxed);
        self.sender.levels.trace.store(trace, Ordering::Relaxed);
        tracing::callsite::rebuild_interest_cache();
    }

    /// Logs why the process is about to exit with an error.
    pub fn fatal(&self, cause: &str) {
        self.sender.send(Severity::Fatal, cause.into());
    }

    /// Opens the log file again, after it has been rotated. What was logged before still goes to the old file.
    pub fn reopen(&self) {
        self.sender.queue.reopen();
        self.sender.writer.unpark();
    }

    /// Writes what is queued. Nothing logged afterwards appears.
    pub fn finish(self) {
        self.sender.queue.finish.store(true, Ordering::Release);
        self.sender.writer.unpark();
        let _ = self.ended.recv_timeout(FLUSH_TIMEOUT);
    }
}

struct Levels {
    debug: AtomicBool,
    trace: AtomicBool,
}

/// The callers' end of the queue.
#[derive(Clone)]
struct Sender {
    queue: Arc<Queue>,
    writer: Thread,
    levels: Arc<Levels>,
}

impl Sender {
    fn send(&self, severity: Severity, text: String) {
        self.queue.push(Line::now(severity, text));
        self.writer.unpark();
    }
}

impl Subscriber for Sender {
    /// `tracing` asks once for each place that logs and caches the answer, so a disabled one costs a load and a branch.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_wanted = match *metadata.level() {
            Level::DEBUG => self.levels.debug.load(Ordering::Relaxed),
            Level::TRACE => self.levels.trace.load(Ordering::Relaxed),
            _ => true,
        };
        is_wanted && !metadata.is_span() && metadata.target().starts_with("corelay")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(match (self.levels.trace.load(Ordering::Relaxed), self.levels.debug.load(Ordering::Relaxed)) {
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
        let severity = match *event.metadata().level() {
            Level::ERROR => Severity::Error,
            Level::WARN => Severity::Warning,
            Level::INFO => Severity::Info,
            Level::DEBUG => Severity::Debug,
            Level::TRACE => Severity::Trace,
        };
        self.send(severity, message.text);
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

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Mutex;

    use tracing::{debug, error, info, trace, warn};

    use super::line::Style;
    use super::sink::{Output, WRITE_BYTES};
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
        let sink = sink(Capture { bytes: bytes.clone(), failures: 0 });
        let log = Log::start(Prepared { sink, debug: settings.debug, trace: settings.trace }).unwrap();
        let stall = bytes.lock().unwrap();
        tracing::subscriber::with_default(log.sender.clone(), events);
        drop(stall);
        log.sender.queue.finish.store(true, Ordering::Release);
        log.sender.writer.unpark();
        log.ended.recv().unwrap_err();
        let text = String::from_utf8(bytes.lock().unwrap().clone()).unwrap();
        text.lines().map(|line| line.strip_prefix("[7] ").unwrap().into()).collect()
    }

    fn untimed() -> Logging {
        Logging { logtime: false, ..Logging::default() }
    }

    fn sink(capture: Capture) -> Sink {
        Sink { output: Output::Stream(Box::new(capture)), style: Style { pid: 7, ..Style::new(&untimed()) } }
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
    fn an_endless_message_is_cut_between_characters() {
        let mut message = Message::default();
        write!(message, "{0}{0}", "€".repeat(MESSAGE_BYTES_MAX / 2)).unwrap();
        assert!(message.text.ends_with("€...") && message.text.len() <= MESSAGE_BYTES_MAX + 3);
    }

    #[test]
    fn a_stalled_output_blocks_nobody_and_every_dropped_line_is_counted() {
        let sent = queue::LINES_MAX + WRITE_BYTES;
        let lines = logged(untimed(), || (0..sent).for_each(|_| info!("x")));
        let counts = lines.iter().filter_map(|line| line.strip_prefix("[WRN] Dropped ")?.split(' ').next());
        let dropped: usize = counts.map(|count| count.parse::<usize>().unwrap()).sum();
        assert!(dropped > 0);
        assert_eq!(lines.iter().filter(|line| *line == "[INF] x").count() + dropped, sent);
    }

    #[test]
    fn lines_that_wait_when_the_file_is_reopened_go_to_the_rotated_one() {
        let folder = tempfile::tempdir().unwrap();
        let [path, rotated] = ["log", "log.1"].map(|name| folder.path().join(name));
        let sink = Sink::open(&Logging { file: Some(path.clone()), ..untimed() }).unwrap();
        let queue = Arc::new(Queue::default());
        queue.push(Line::now(Severity::Info, "before".into()));
        std::fs::rename(&path, &rotated).unwrap();
        queue.reopen();
        queue.push(Line::now(Severity::Info, "after".into()));
        queue.finish.store(true, Ordering::Release);
        Writer::new(queue, sink).run();
        let texts = |path| {
            let log = std::fs::read_to_string(path).unwrap();
            log.lines().map(|line| line.split_once("[INF] ").unwrap().1.to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(texts(rotated), ["before"]);
        assert_eq!(texts(path), ["Log file reopened", "after"]);
    }

    #[test]
    fn lines_lost_to_a_full_disk_are_reported_when_space_returns() {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let mut writer = Writer::new(Arc::default(), sink(Capture { bytes: bytes.clone(), failures: 2 }));
        for text in ["a", "b", "c"] {
            writer.append(&Line::now(Severity::Info, text.into()), 1);
            writer.write_batch();
        }
        let expected = "[7] [INF] c\n[7] [WRN] Dropped 2 log lines that the output could not take\n";
        assert_eq!(*bytes.lock().unwrap(), expected.as_bytes());
    }
}
