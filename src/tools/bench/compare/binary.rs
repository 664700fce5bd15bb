//! A server of a comparison that the rig starts: its command line, and the settings on which it runs.

use std::path::Path;
use std::process::Command;

use super::launch;
use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::results::Spin;
use crate::tools::bench::scenario::{Measure, Scenario};

/// What tunes nats-server from the environment.
const GO_SETTINGS: [&str; 3] = ["GOGC", "GOMAXPROCS", "GOMEMLIMIT"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CommandLine {
    env: Vec<(String, String)>,
    binary: String,
    args: Vec<String>,
}

impl CommandLine {
    pub fn of_binary(binary: &str) -> Self {
        Self { binary: binary.into(), ..Self::default() }
    }

    /// Reads `[LABEL:] [NAME=VALUE...] BINARY [ARGUMENT...]`, quoted as in a shell, though no shell runs it.
    pub fn parse(text: &str) -> Option<(Option<String>, Self)> {
        let mut words = shlex::split(text)?.into_iter().peekable();
        let label = words.next_if(|word| word.len() > 1 && word.ends_with(':'));
        let label = label.map(|word| printable(&word.as_bytes()[..word.len() - 1]));
        let is_name = |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let mut env = Vec::new();
        while let Some((name, value)) = words.peek()?.split_once('=').filter(|(name, _)| is_name(name)) {
            env.push((name.into(), value.into()));
            words.next();
        }
        Some((label, Self { env, binary: words.next()?, args: words.collect() }))
    }

    pub fn binary(&self) -> &str {
        &self.binary
    }

    pub fn file_name(&self) -> String {
        printable(Path::new(&self.binary).file_name().unwrap_or_default().as_encoded_bytes())
    }

    pub fn is_one_word(&self) -> bool {
        self.env.is_empty() && self.args.is_empty()
    }

    /// The line without its secrets, and with `binary` in place of its own.
    fn shown(&self, inherited: impl Iterator<Item = (String, String)>, binary: String) -> String {
        let settings = inherited.chain(self.env.iter().cloned()).map(|(name, value)| format!("{name}={value}"));
        redacted(&settings.chain([binary]).chain(self.args.iter().cloned()).collect::<Vec<_>>())
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.envs(self.env.iter().map(|(name, value)| (name, value)));
        command
    }
}

#[derive(Clone)]
pub struct Binary {
    line: CommandLine,
    /// What `-v` prints.
    version: String,
    /// False for the bare relay.
    speaks_nats: bool,
}

impl Binary {
    pub fn new(line: CommandLine) -> Result<Self, BenchError> {
        let failed = |reason| BenchError::Launch { command: line.shown([].into_iter(), line.binary.clone()), reason };
        let version = launch::version(line.command()).map_err(failed)?;
        Ok(Self { line, version, speaks_nats: true })
    }

    pub fn relay() -> Result<Self, BenchError> {
        let binary = std::env::current_exe().map_err(BenchError::system("find the rig's own binary"))?;
        Ok(Self {
            line: CommandLine::of_binary(&binary.to_string_lossy()),
            version: "copies bytes between sockets and parses nothing".into(),
            speaks_nats: false,
        })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn speaks_nats(&self) -> bool {
        self.speaks_nats
    }

    pub fn is_corelay(&self) -> bool {
        self.version.starts_with("corelay")
    }

    /// The spin settings on which it runs this load.
    pub fn spins(&self, load: &Scenario) -> &'static [Spin] {
        let can_spin = match load.measure() {
            Measure::Latency => self.is_corelay() || !self.speaks_nats(),
            Measure::Throughput => self.is_corelay(),
            Measure::Footprint | Measure::Stream | Measure::Restart => false,
        };
        if can_spin { &[Spin::Default, Spin::Off] } else { &[Spin::Default] }
    }

    /// An argument that would silently replace the config file or the store that the rig gives it for this load.
    pub fn own_config_flag(&self, load: &Scenario) -> Option<&str> {
        let names_store = |arg: &&String| match flag_name(arg) {
            Some("c" | "config") => true,
            Some("sd" | "store_dir") => load.kind.is_jetstream(),
            _ => false,
        };
        self.line.args.iter().find(names_store).map(String::as_str)
    }

    pub fn command(&self, port: u16, spin: Spin, load: &Scenario, config: Option<&Path>) -> Command {
        let mut command = self.line.command();
        if self.speaks_nats() {
            command.args(["-a", "127.0.0.1", "-p", &port.to_string()]);
            if let Some(config) = config {
                command.arg("-c").arg(config);
            }
            command.args(&self.line.args);
            command.envs((spin == Spin::Off).then_some(("CORELAY_SPIN", "0")));
        } else {
            command.args(["bench", "relay", "--port", &port.to_string(), "--sinks", &load.subscribers.to_string()]);
            command.args((spin == Spin::Default && load.measure() == Measure::Latency).then_some("--spin"));
        }
        command
    }

    /// How the report shows it. Settings that it inherits from the rig's environment are part of its command.
    pub fn shown_command(&self) -> Option<String> {
        let inherited = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
            .filter(|(name, _)| {
                if self.is_corelay() { name.starts_with("CORELAY_") } else { GO_SETTINGS.contains(&name.as_str()) }
            });
        // Reports get published, and a directory says nothing about the measurement.
        self.speaks_nats.then(|| self.line.shown(inherited, self.line.file_name()))
    }
}

fn flag_name(word: &str) -> Option<&str> {
    word.strip_prefix('-')?.trim_start_matches('-').split('=').next()
}

/// The words as a line, less the logins of URLs, and the values of flags and variables whose names suggest a secret.
pub fn redacted(words: &[String]) -> String {
    let names_secret = |name: &str| {
        ["pass", "pwd", "auth", "token", "secret", "seed"].iter().any(|hint| name.to_ascii_lowercase().contains(hint))
    };
    let mut is_secret = false;
    let shown = words.iter().map(|word| match word.split_once('=') {
        _ if std::mem::take(&mut is_secret) => "[REDACTED]".into(),
        Some((name, _)) if names_secret(name) => format!("{name}=[REDACTED]"),
        Some(_) => without_login(word),
        None => {
            is_secret = flag_name(word).is_some_and(names_secret);
            without_login(word)
        }
    });
    printable(shown.collect::<Vec<_>>().join(" ").as_bytes())
}

fn without_login(word: &str) -> String {
    match word.rsplit_once('@').filter(|(login, _)| login.contains(':')) {
        Some((login, host)) => format!("{}[REDACTED]@{host}", &login[..login.find("://").map_or(0, |at| at + 3)]),
        None => word.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_shows_no_secret_of_a_command() {
        let words = shlex::split("NATS_TOKEN=a corelay --user ann -pass 'b c' --auth=d -p 1 nats://ann:e@f").unwrap();
        assert_eq!(
            redacted(&words),
            "NATS_TOKEN=[REDACTED] corelay --user ann -pass [REDACTED] --auth=[REDACTED] -p 1 nats://[REDACTED]@f"
        );
    }

    #[test]
    fn a_command_line_has_a_label_settings_and_arguments() {
        let expected = CommandLine {
            env: vec![("CORELAY_IO".into(), "epoll".into())],
            binary: "my builds/a=b".into(),
            args: vec!["-c".into(), "x=$HOME".into()],
        };
        assert_eq!(
            CommandLine::parse("epoll: CORELAY_IO=epoll 'my builds/a=b' -c x=$HOME"),
            Some((Some("epoll".into()), expected))
        );
        for text in ["", "label:", "A=b", "'open"] {
            assert_eq!(CommandLine::parse(text), None, "{text}");
        }
    }
}
