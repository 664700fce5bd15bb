//! One event, and how it is spelled. Whatever its text holds, it takes one line and cannot steer a terminal.

use std::fmt::Write;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::config::{LogFormat, Logging};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Fatal,
    Error,
    Warning,
    Info,
    Debug,
    Trace,
}

impl Severity {
    /// In text and in JSON.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Fatal => ("FTL", "fatal"),
            Self::Error => ("ERR", "error"),
            Self::Warning => ("WRN", "warn"),
            Self::Info => ("INF", "info"),
            Self::Debug => ("DBG", "debug"),
            Self::Trace => ("TRC", "trace"),
        }
    }
}

pub struct Line {
    pub time: Timestamp,
    pub severity: Severity,
    pub text: String,
}

impl Line {
    pub fn now(severity: Severity, text: String) -> Self {
        Self { time: Timestamp::now(), severity, text }
    }
}

pub struct Style {
    pub pid: u32,
    pub zone: TimeZone,
    pub has_time: bool,
    pub format: LogFormat,
}

impl Style {
    pub fn new(settings: &Logging) -> Self {
        let zone = if settings.logtime_utc { TimeZone::UTC } else { TimeZone::system() };
        Self { pid: std::process::id(), zone, has_time: settings.logtime, format: settings.format }
    }

    /// Appends the whole line, with its end.
    pub fn write(&self, line: &Line, out: &mut String) {
        if self.format == LogFormat::Text {
            _ = write!(out, "[{}] ", self.pid);
            if self.has_time {
                _ = write!(out, "{} ", self.zone.to_datetime(line.time).strftime("%Y/%m/%d %H:%M:%S%.6f"));
            }
            out.extend(["[", line.severity.names().0, "] "]);
        }
        self.write_body(line, out);
        out.push('\n');
    }

    /// Appends what is left to say where something else gives the process, the time and the severity.
    pub fn write_body(&self, line: &Line, out: &mut String) {
        if self.format == LogFormat::Json {
            return self.write_json(line, out);
        }
        for c in line.text.chars() {
            if is_unruly(c) { out.extend(c.escape_default()) } else { out.push(c) }
        }
    }

    fn write_json(&self, line: &Line, out: &mut String) {
        out.push('{');
        if self.has_time {
            let time = line.time.to_zoned_datetime(self.zone.clone());
            _ = write!(out, r#""time":"{}","#, time.strftime("%Y-%m-%dT%H:%M:%S%.6f%:z"));
        }
        _ = write!(out, r#""level":"{}","pid":{},"msg":""#, line.severity.names().1, self.pid);
        for c in line.text.chars() {
            match c {
                '"' | '\\' => out.extend(['\\', c]),
                _ if is_unruly(c) => _ = write!(out, "\\u{:04x}", u32::from(c)),
                _ => out.push(c),
            }
        }
        out.push_str("\"}");
    }
}

/// Besides control characters, Unicode's own line breaks and the marks that reorder text on a screen.
fn is_unruly(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORGERY: &str = "é\r\n[1] [ERR] \"\\ \x1b[2J\u{85}\u{2028}\u{202e}";

    fn spelled(format: LogFormat, text: &str) -> String {
        let style = Style { pid: 7, zone: TimeZone::fixed(jiff::tz::offset(2)), has_time: true, format };
        let time = "2026-01-02T03:04:05.06Z".parse().unwrap();
        let mut out = String::new();
        style.write(&Line { time, severity: Severity::Info, text: text.into() }, &mut out);
        out
    }

    #[test]
    fn a_line_has_the_pid_the_local_time_and_the_level() {
        assert_eq!(spelled(LogFormat::Text, "hi"), "[7] 2026/01/02 05:04:05.060000 [INF] hi\n");
        let json = r#"{"time":"2026-01-02T05:04:05.060000+02:00","level":"info","pid":7,"msg":"hi"}"#;
        assert_eq!(spelled(LogFormat::Json, "hi"), format!("{json}\n"));
    }

    #[test]
    fn a_clients_text_cannot_forge_a_line() {
        let escaped = r#"[INF] é\r\n[1] [ERR] "\ \u{1b}[2J\u{85}\u{2028}\u{202e}"#;
        assert!(spelled(LogFormat::Text, FORGERY).ends_with(&format!("{escaped}\n")));
        let json = spelled(LogFormat::Json, FORGERY);
        assert_eq!(json.matches(is_unruly).collect::<String>(), "\n");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["msg"], FORGERY);
    }
}
