//! The servers of a comparison: their command lines, their names, and the settings on which each one runs.

use std::path::Path;
use std::process::Command;

use super::{Options, launch};
use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::results::{ServerEntry, ServerKind, Spin};
use crate::tools::bench::scenario::{Measure, Scenario};

const RELAY_LABEL: &str = "bare relay";

#[derive(Clone)]
pub struct Server {
    pub label: String,
    kind: ServerKind,
    line: CommandLine,
    /// What `-v` prints.
    version: String,
    /// The scenarios that it runs, if not all.
    only: Option<Vec<String>>,
}

/// `[LABEL:] [NAME=VALUE...] BINARY [ARGUMENT...]`, quoted as in a shell, though no shell runs it.
#[derive(Debug, Clone, Default, PartialEq)]
struct CommandLine {
    label: Option<String>,
    env: Vec<(String, String)>,
    binary: String,
    args: Vec<String>,
}

impl CommandLine {
    fn parse(text: &str) -> Option<Self> {
        if Path::new(text).is_file() {
            return Some(Self { binary: text.into(), ..Self::default() });
        }
        let mut words = shlex::split(text)?.into_iter().peekable();
        let label = words.next_if(|word| word.len() > 1 && word.ends_with(':'));
        let label = label.map(|word| printable(&word.as_bytes()[..word.len() - 1]));
        let is_name = |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let mut env = Vec::new();
        while let Some((name, value)) = words.peek()?.split_once('=').filter(|(name, _)| is_name(name)) {
            env.push((name.into(), value.into()));
            words.next();
        }
        Some(Self { label, env, binary: words.next()?, args: words.collect() })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.envs(self.env.iter().map(|(name, value)| (name, value)));
        command
    }
}

/// The servers, then the peer, then the first server again as its own control, then the bare relay.
pub fn from_options(options: &Options, scenarios: &[Scenario]) -> Result<Vec<Server>, BenchError> {
    // Targets are for default settings, so a grid has no subject to judge.
    let has_subject = options.grid.is_empty();
    let kinds = has_subject.then_some(ServerKind::Subject).into_iter().chain(std::iter::repeat(ServerKind::Other));
    let given = options.servers.iter().zip(kinds).chain(options.peer.iter().map(|text| (text, ServerKind::Peer)));
    let mut servers: Vec<Server> = Vec::new();
    for (text, kind) in given {
        let mut server = Server::new(text, kind)?;
        if server.label == RELAY_LABEL || servers.iter().any(|earlier| earlier.label == server.label) {
            server.label = format!("{} #{}", server.label, servers.len() + 1);
        }
        servers.push(server);
    }
    for only in &options.only {
        restrict(&mut servers, only, scenarios)?;
    }
    for scenario in scenarios.iter().filter(|scenario| scenario.needs_config()) {
        servers.iter().try_for_each(|server| server.check_leaves_config_to_rig(scenario))?;
    }
    if let Some(subject) =
        servers.first().filter(|_| has_subject && scenarios.iter().any(|load| load.target.kept.is_some()))
    {
        let label = format!("{} unsecured", subject.label);
        servers.push(Server { label, kind: ServerKind::Control, ..subject.clone() });
    }
    if options.baselines && scenarios.iter().flat_map(Scenario::points).any(|load| load.suits_relay()) {
        servers.push(Server::relay()?);
    }
    Ok(servers)
}

fn restrict(servers: &mut [Server], only: &str, scenarios: &[Scenario]) -> Result<(), BenchError> {
    let refuse = |problem: &str| BenchError::Input(format!("--only {}: {problem}", printable(only.as_bytes())));
    let (label, names) = only.split_once('=').ok_or_else(|| refuse("write LABEL=SCENARIO,SCENARIO"))?;
    let server = servers.iter_mut().find(|server| server.label == label);
    let server = server.ok_or_else(|| refuse("no server has that label; give one as in --server 'LABEL: BINARY'"))?;
    for name in names.split(',').map(str::trim) {
        if !scenarios
            .iter()
            .cloned()
            .chain(crate::tools::bench::scenario::all())
            .any(|s| s.name.eq_ignore_ascii_case(name))
        {
            return Err(refuse(&format!("there is no scenario {name:?}")));
        }
        server.only.get_or_insert_default().push(name.into());
    }
    Ok(())
}

impl Server {
    fn new(text: &str, kind: ServerKind) -> Result<Self, BenchError> {
        // With a quote left open, there is no telling where a secret ends.
        let words = shlex::split(text).unwrap_or_else(|| text.split_whitespace().take(1).map(Into::into).collect());
        let failed = |reason: String| BenchError::Launch { command: redacted(&words), reason };
        let line =
            CommandLine::parse(text).ok_or_else(|| failed("it names no binary, or leaves a quote open".into()))?;
        let version = launch::version(line.command()).map_err(failed)?;
        let file_name = Path::new(&line.binary).file_name().unwrap_or_default();
        let label = line.label.clone().unwrap_or_else(|| printable(file_name.as_encoded_bytes()));
        Ok(Self { label, kind, line, version, only: None })
    }

    fn relay() -> Result<Self, BenchError> {
        let binary = std::env::current_exe().map_err(BenchError::system("find the rig's own binary"))?;
        Ok(Self {
            label: RELAY_LABEL.into(),
            kind: ServerKind::Baseline,
            line: CommandLine { binary: binary.to_string_lossy().into(), ..CommandLine::default() },
            version: "copies bytes between sockets and parses nothing".into(),
            only: None,
        })
    }

    pub fn speaks_nats(&self) -> bool {
        self.kind != ServerKind::Baseline
    }

    pub fn is_corelay(&self) -> bool {
        self.version.starts_with("corelay")
    }

    /// The peer keeps its own settings even if it is corelay, so that ratios are to one thing.
    pub fn follows_grid(&self) -> bool {
        self.is_corelay() && self.kind != ServerKind::Peer
    }

    /// The spin settings on which it runs this load; none if it does not run the load.
    pub fn spins(&self, load: &Scenario) -> &'static [Spin] {
        let chosen = self.only.as_ref().is_none_or(|names| names.iter().any(|n| n.eq_ignore_ascii_case(&load.name)));
        let is_needed = self.kind != ServerKind::Control || load.target.kept.is_some();
        if !chosen || !is_needed || !(self.speaks_nats() || load.suits_relay()) {
            return &[];
        }
        let can_spin = match load.measure() {
            Measure::Latency => self.is_corelay() || !self.speaks_nats(),
            Measure::Throughput => self.is_corelay(),
            Measure::Footprint | Measure::Stream | Measure::Restart => false,
        };
        if can_spin { &[Spin::Default, Spin::Off] } else { &[Spin::Default] }
    }

    /// The load as this server runs it.
    pub fn variant_of(&self, load: &Scenario) -> Scenario {
        if self.kind == ServerKind::Control { load.unsecured() } else { load.clone() }
    }

    /// A config file or a store of the command's own would silently replace the scenario's.
    fn check_leaves_config_to_rig(&self, load: &Scenario) -> Result<(), BenchError> {
        let names_store = |arg: &&String| match flag_name(arg) {
            Some("c" | "config") => true,
            Some("sd" | "store_dir") => load.kind.is_jetstream(),
            _ => false,
        };
        match self.line.args.iter().find(names_store).filter(|_| !self.spins(load).is_empty()) {
            Some(flag) => Err(BenchError::Input(format!(
                "{}: the rig writes the config file and chooses the store, so {} cannot have {}",
                load.name,
                self.label,
                printable(flag.as_bytes())
            ))),
            None => Ok(()),
        }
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

    /// How the report names it. Settings that it inherits from the rig's environment are part of its command.
    pub fn entry(&self) -> ServerEntry {
        let CommandLine { env, binary, args, .. } = &self.line;
        let inherited = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
            .filter(|(name, _)| {
                if self.is_corelay() { name.starts_with("CORELAY_") } else { GO_SETTINGS.contains(&name.as_str()) }
            });
        let settings = inherited.chain(env.iter().cloned()).map(|(name, value)| format!("{name}={value}"));
        // Reports get published, and a directory says nothing about the measurement.
        let binary = Path::new(binary).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let words: Vec<_> = settings.chain([binary]).chain(args.iter().cloned()).collect();
        ServerEntry {
            label: self.label.clone(),
            kind: self.kind,
            version: self.version.clone(),
            command: self.speaks_nats().then(|| redacted(&words)),
        }
    }
}

fn flag_name(word: &str) -> Option<&str> {
    word.strip_prefix('-')?.trim_start_matches('-').split('=').next()
}

/// The words as a line, less the values of flags and variables whose names suggest a secret.
fn redacted(words: &[String]) -> String {
    let names_secret = |name: &str| {
        ["pass", "pwd", "auth", "token", "secret", "seed"].iter().any(|hint| name.to_ascii_lowercase().contains(hint))
    };
    let mut is_secret = false;
    let shown = words.iter().map(|word| match word.split_once('=') {
        _ if std::mem::take(&mut is_secret) => "[REDACTED]".into(),
        Some((name, _)) if names_secret(name) => format!("{name}=[REDACTED]"),
        Some(_) => word.clone(),
        None => {
            is_secret = flag_name(word).is_some_and(names_secret);
            word.clone()
        }
    });
    printable(shown.collect::<Vec<_>>().join(" ").as_bytes())
}

/// What tunes nats-server from the environment.
const GO_SETTINGS: [&str; 3] = ["GOGC", "GOMAXPROCS", "GOMEMLIMIT"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_shows_no_secret_of_a_command() {
        let words = shlex::split("NATS_TOKEN=a corelay --user ann -pass 'b c' --auth=d -p 1").unwrap();
        assert_eq!(
            redacted(&words),
            "NATS_TOKEN=[REDACTED] corelay --user ann -pass [REDACTED] --auth=[REDACTED] -p 1"
        );
    }

    #[test]
    fn a_command_line_has_a_label_settings_and_arguments() {
        let expected = CommandLine {
            label: Some("epoll".into()),
            env: vec![("CORELAY_IO".into(), "epoll".into())],
            binary: "my builds/a=b".into(),
            args: vec!["-c".into(), "x=$HOME".into()],
        };
        assert_eq!(CommandLine::parse("epoll: CORELAY_IO=epoll 'my builds/a=b' -c x=$HOME"), Some(expected));
        for text in ["", "label:", "A=b", "'open"] {
            assert_eq!(CommandLine::parse(text), None, "{text}");
        }
    }
}
