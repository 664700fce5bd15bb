//! The `corelay` binary as an operator meets it: output, exit statuses, files and signals.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A `corelay` process in a directory of its own, where its output goes to the files `stdout` and `stderr`.
struct Process {
    child: Child,
    directory: TempDir,
}

impl Process {
    fn start(flags: &str, files: &[(&str, &str)], variables: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let child = Command::new(env!("CARGO_BIN_EXE_corelay"))
            .args(["-a", "127.0.0.1", "-p", "-1"])
            .args(flags.split_whitespace())
            .env_clear()
            .env("CORELAY_SHARDS", "1")
            .envs(variables.iter().copied())
            .current_dir(&directory)
            .stdout(File::create(directory.path().join("stdout")).unwrap())
            .stderr(File::create(directory.path().join("stderr")).unwrap())
            .spawn()
            .unwrap();
        Self { child, directory }
    }

    /// Starts a broker and waits until it handles signals, which it does before it writes its pid file.
    fn serve(flags: &str, files: &[(&str, &str)], variables: &[(&str, &str)]) -> Self {
        let process = Self::start(&format!("-P pid {flags}"), files, variables);
        eventually(|| (process.file("pid") == process.child.id().to_string()).then_some(()));
        process
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap_or_default()
    }

    fn await_text(&self, name: &str, text: &str) {
        eventually(|| self.file(name).contains(text).then_some(()));
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn status(&mut self) -> Option<i32> {
        eventually(|| self.child.try_wait().unwrap()).code()
    }

    fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.status(), Some(0));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn the_version_and_the_help_go_to_standard_output() {
    let version = format!("corelay: v{}\n", env!("CARGO_PKG_VERSION"));
    for (spellings, text) in [(["-v", "-version", "VERSION"], &*version), (["-h", "--help", "help"], "--shards <N>")] {
        for flags in spellings {
            let mut process = Process::start(flags, &[], &[]);
            assert_eq!(process.status(), Some(0), "{flags}");
            assert!(process.file("stdout").contains(text) && process.file("stderr").is_empty(), "{flags}");
        }
    }
}

#[test]
fn a_good_file_passes_the_check_and_creates_nothing() {
    let files = [("c", "\u{feff}pid_file: p\r\ninclude more\r\n"), ("more", "log_file: l, max_payload: $SIZE")];
    let mut process = Process::start("-t -c c", &files, &[("SIZE", "4KB")]);
    assert_eq!(process.status(), Some(0));
    assert_eq!(process.file("stderr"), "corelay: configuration file c is valid\n");
    assert_eq!(fs::read_dir(&process.directory).unwrap().count(), files.len() + 2);
}

#[test]
fn every_problem_has_a_line_with_or_without_the_check() {
    for flags in ["-c c --cluster r", "-t -c c --cluster r"] {
        let mut process = Process::start(flags, &[("c", "prot: 1\nmqtt {\n}\n")], &[("CORELAY_SPIN", "-1s")]);
        assert_eq!(process.status(), Some(1));
        let expected = [
            "corelay: c:1: unknown key \"prot\"; did you mean \"port\"?",
            "corelay: c:2: mqtt: corelay does not support MQTT",
            "corelay: environment variable CORELAY_SPIN: \"-1s\" is negative",
            "corelay: flag --cluster: expected a URL with a port, like nats://0.0.0.0:6222",
        ];
        assert_eq!(process.file("stderr").lines().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn what_cannot_be_read_or_written_is_one_line_and_status_1() {
    for (flags, cause) in [
        ("--bogus", "unknown flag"),
        ("bogus", "unknown command"),
        ("-c missing", "missing: cannot read the file: No such file"),
        ("-c .", "Is a directory"),
        ("-c /dev/zero", "larger than 64 MiB"),
        ("-c ./loop", "form a loop"),
        ("-l missing/log", "cannot open the log file"),
        ("-P missing/pid", "cannot write the pid file"),
    ] {
        let mut process = Process::start(flags, &[("loop", "include loop")], &[]);
        assert_eq!(process.status(), Some(1), "{flags}");
        let errors = process.file("stderr");
        assert!(errors.contains(cause) && errors.lines().count() == 1, "{flags}: {errors}");
    }
}

#[test]
fn a_port_in_use_is_one_line_and_leaves_the_pid_file_to_its_owner() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let mut process = Process::start(&format!("-p {port} -l log -P pid"), &[("pid", "123")], &[]);
    assert_eq!(process.status(), Some(1));
    let errors = process.file("stderr");
    assert!(errors.contains(&port) && errors.lines().count() == 1, "{errors}");
    assert!(process.file("log").ends_with(&errors.replace("corelay:", "[FTL]")));
    assert_eq!(process.file("pid"), "123");

    let mut process = Process::start(&format!("-p {port} -P pid"), &[], &[]);
    assert_eq!(process.status(), Some(1));
    assert_eq!(process.file("stderr").matches("in use").count(), 1);
    assert!(!process.directory.path().join("pid").exists());
}

#[test]
fn sigint_and_sigterm_flush_the_log_and_exit_with_0() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut process = Process::serve("-T=false", &[("pid", "left over from an earlier run\n")], &[]);
        process.signal(signal);
        assert_eq!(process.status(), Some(0));
        assert!(process.file("stderr").ends_with(&format!("[{}] [INF] Server exiting\n", process.child.id())));
    }
}

#[test]
fn signals_that_have_nothing_to_act_on_are_logged_and_survived() {
    let mut process = Process::serve("", &[], &[]);
    for (signal, text) in [(Signal::HUP, "there is no config file"), (Signal::USR1, "Ignoring SIGUSR1")] {
        process.signal(signal);
        process.await_text("stderr", text);
    }
    process.stop();
}

#[test]
fn the_log_file_is_appended_to_and_reopened_on_sigusr1() {
    let mut process = Process::serve("-l log", &[("log", "earlier\n")], &[]);
    process.await_text("log", "Server is ready");
    fs::rename(process.directory.path().join("log"), process.directory.path().join("log.1")).unwrap();
    process.signal(Signal::USR1);
    process.await_text("log", "reopened");
    process.stop();
    assert!(process.file("log.1").starts_with("earlier\n") && !process.file("log.1").contains("exiting"));
    assert!(process.file("log").ends_with("Server exiting\n") && process.file("stderr").is_empty());
}

#[test]
fn the_time_is_local_unless_utc_is_asked_for() {
    for (flags, hours_ahead) in [("", 9), ("--logtime_utc", 0)] {
        let mut process = Process::serve(flags, &[], &[("TZ", "JST-9")]);
        process.stop();
        let log = process.file("stderr");
        let time = log.lines().last().unwrap().split(['[', ']']).nth(2).unwrap().trim();
        let time = jiff::civil::DateTime::strptime("%Y/%m/%d %H:%M:%S%.f", time).unwrap();
        let ahead = time.duration_since(jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()));
        assert_eq!((ahead.as_mins() + 30) / 60, hours_ahead, "{log}");
    }
}
