//! The servers of a comparison: their names, their standing, where their figures come from, and what each one runs.

use super::Options;
use super::binary::Binary;
use super::external::External;
use super::spec::{Spec, Target};
use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::results::{Origin, Saved, ServerEntry, ServerKind};
use crate::tools::bench::scenario::{self, Scenario};

const RELAY_LABEL: &str = "bare relay";

pub struct Server {
    pub label: String,
    kind: ServerKind,
    pub source: Source,
    /// The scenarios that it runs, if not all.
    only: Option<Vec<String>>,
}

pub enum Source {
    Started(Binary),
    Running(Box<External>),
    Saved(Box<Saved>),
}

/// The servers as the user named them, each with a label of its own.
pub struct Lineup {
    specs: Vec<Spec>,
    /// The peer is the last.
    has_peer: bool,
}

impl Lineup {
    /// Targets are judged for the first of `servers`.
    pub fn parse(servers: &[String], peer: Option<&str>) -> Result<Self, BenchError> {
        let mut specs: Vec<Spec> = Vec::new();
        for text in servers.iter().map(String::as_str).chain(peer) {
            let mut spec = Spec::parse(text)?;
            if spec.label == RELAY_LABEL || specs.iter().any(|earlier| earlier.label == spec.label) {
                spec.label = format!("{} #{}", spec.label, specs.len() + 1);
            }
            specs.push(spec);
        }
        Ok(Self { specs, has_peer: peer.is_some() })
    }

    /// The scenarios of the first saved results, as they were run, if there are any.
    pub fn saved_scenarios(&self) -> Option<Vec<Scenario>> {
        self.specs.iter().find_map(|spec| match &spec.target {
            Target::Saved(saved) => Some(saved.scenarios().cloned().collect()),
            Target::Command(_) | Target::Url(_) => None,
        })
    }

    /// The servers, then the peer, then the first server again as its own control, then the bare relay. Each has been
    /// asked for its version.
    pub(super) fn assemble(self, scenarios: &[Scenario], options: &Options) -> Result<Vec<Server>, BenchError> {
        let (pids, count) = (self.pids(&options.pids)?, self.specs.len());
        let mut servers = Vec::new();
        for (Spec { label, target }, pid) in self.specs.into_iter().zip(pids) {
            let kind = match servers.len() {
                index if self.has_peer && index + 1 == count => ServerKind::Peer,
                // Targets are for default settings, so a grid has no subject to judge.
                0 if options.grid.is_empty() => ServerKind::Subject,
                _ => ServerKind::Other,
            };
            let source = match target {
                Target::Command(line) => Source::Started(Binary::new(line)?),
                Target::Url(url) => Source::Running(Box::new(External::connect(url, pid, scenarios, options)?)),
                Target::Saved(saved) => Source::Saved(saved),
            };
            servers.push(Server { label, kind, source, only: None });
        }
        for only in &options.only {
            restrict(&mut servers, only, scenarios)?;
        }
        for scenario in scenarios.iter().filter(|scenario| scenario.needs_config()) {
            servers.iter().try_for_each(|server| server.check_leaves_config_to_rig(scenario))?;
        }
        if scenarios.iter().any(|load| load.target.kept.is_some()) {
            servers.extend(servers.first().and_then(Server::control));
        }
        let suits_relay = scenarios.iter().flat_map(Scenario::points).any(|load| load.suits_relay());
        if options.baselines && suits_relay && servers.iter().any(Server::is_started) {
            let source = Source::Started(Binary::relay()?);
            servers.push(Server { label: RELAY_LABEL.into(), kind: ServerKind::Baseline, source, only: None });
        }
        Ok(servers)
    }

    /// Each server's process id, from texts of the form `[LABEL=]PID`.
    fn pids(&self, texts: &[String]) -> Result<Vec<Option<u32>>, BenchError> {
        let mut pids = vec![None; self.specs.len()];
        for text in texts {
            let refuse = |problem: &str| BenchError::Input(format!("--pid {}: {problem}", printable(text.as_bytes())));
            let (label, pid) = text.rsplit_once('=').map_or((None, text.as_str()), |(label, pid)| (Some(label), pid));
            let is_meant = |&index: &usize| {
                let spec = &self.specs[index];
                matches!(spec.target, Target::Url(_)) && label.is_none_or(|label| spec.label == label)
            };
            let index = match (0..self.specs.len()).filter(is_meant).collect::<Vec<_>>()[..] {
                [index] => index,
                [] => return Err(refuse("it names no running server; give one as in --server 'LABEL: URL'")),
                _ => return Err(refuse("several servers are running, so write LABEL=PID")),
            };
            pids[index] = Some(pid.trim().parse().map_err(|_| refuse("write a process id, or LABEL=PID"))?);
        }
        Ok(pids)
    }
}

fn restrict(servers: &mut [Server], only: &str, scenarios: &[Scenario]) -> Result<(), BenchError> {
    let refuse = |problem: &str| BenchError::Input(format!("--only {}: {problem}", printable(only.as_bytes())));
    let (label, names) = only.split_once('=').ok_or_else(|| refuse("write LABEL=SCENARIO,SCENARIO"))?;
    let server = servers.iter_mut().find(|server| server.label == label);
    let server = server.ok_or_else(|| refuse("no server has that label; give one as in --server 'LABEL: BINARY'"))?;
    for name in names.split(',').map(str::trim) {
        if !scenarios.iter().cloned().chain(scenario::all()).any(|s| s.name.eq_ignore_ascii_case(name)) {
            return Err(refuse(&format!("there is no scenario {name:?}")));
        }
        server.only.get_or_insert_default().push(name.into());
    }
    Ok(())
}

impl Server {
    fn binary(&self) -> Option<&Binary> {
        match &self.source {
            Source::Started(binary) => Some(binary),
            Source::Running(_) | Source::Saved(_) => None,
        }
    }

    pub fn is_started(&self) -> bool {
        self.binary().is_some()
    }

    /// The subject again, to be run without TLS and permissions. Only a server that the rig configures can be.
    fn control(&self) -> Option<Self> {
        let source = Source::Started(self.binary().filter(|_| self.kind == ServerKind::Subject)?.clone());
        let label = format!("{} unsecured", self.label);
        Some(Self { label, kind: ServerKind::Control, source, only: self.only.clone() })
    }

    /// The peer keeps its own settings even if it is corelay, so that ratios are to one thing.
    pub fn follows_grid(&self) -> bool {
        self.binary().is_some_and(Binary::is_corelay) && self.kind != ServerKind::Peer
    }

    pub fn takes_part_in(&self, load: &Scenario) -> bool {
        let chosen = self.only.as_ref().is_none_or(|names| names.iter().any(|n| n.eq_ignore_ascii_case(&load.name)));
        let is_needed = match self.kind {
            ServerKind::Control => load.target.kept.is_some(),
            ServerKind::Baseline => load.suits_relay(),
            ServerKind::Subject | ServerKind::Other | ServerKind::Peer => true,
        };
        chosen && is_needed
    }

    /// The load as this server runs it.
    pub fn variant_of(&self, load: &Scenario) -> Scenario {
        if self.kind == ServerKind::Control { load.unsecured() } else { load.clone() }
    }

    fn check_leaves_config_to_rig(&self, load: &Scenario) -> Result<(), BenchError> {
        match self.binary().and_then(|binary| binary.own_config_flag(load)).filter(|_| self.takes_part_in(load)) {
            Some(flag) => Err(BenchError::Input(format!(
                "{}: the rig writes the config file and chooses the store, so {} cannot have {}",
                load.name,
                self.label,
                printable(flag.as_bytes())
            ))),
            None => Ok(()),
        }
    }

    /// How the report names it.
    pub fn entry(&self) -> ServerEntry {
        let (version, command, origin) = match &self.source {
            Source::Started(binary) => (binary.version().into(), binary.shown_command(), Origin::Started),
            Source::Running(external) => (external.version(), None, external.origin()),
            Source::Saved(saved) => {
                let ServerEntry { version, command, origin, .. } = saved.entry();
                (version.clone(), command.clone(), origin.clone())
            }
        };
        ServerEntry { label: self.label.clone(), kind: self.kind, version, command, origin }
    }
}
