//! One run's servers: how they are started, put under load, and asked what they saw.

use std::process::Command;
use std::time::Duration;

use super::binary::Binary;
use super::config::RunConfig;
use super::launch::{Listeners, Ports, Running};
use super::link::LinkEnd;
use super::placement::RunCpus;
use crate::tools::bench::BenchError;
use crate::tools::bench::explain::{Explainer, LogPosition, sampling_for};
use crate::tools::bench::grid::Point;
use crate::tools::bench::host::Processes;
use crate::tools::bench::load::{self, Outcome, Setup};
use crate::tools::bench::monitor::Monitor;
use crate::tools::bench::results::Spin;
use crate::tools::bench::scenario::Scenario;
use crate::tools::client::ServerUrl;

pub struct Runner<'a> {
    pub server: &'a Binary,
    pub spin: Spin,
    pub point: &'a Point,
    pub load: &'a Scenario,
    pub cpus: &'a RunCpus,
    pub config: RunConfig,
    pub threads: usize,
    pub timeout: Duration,
    pub is_explained: bool,
}

impl Runner<'_> {
    pub fn listeners(&self, end: Option<LinkEnd>) -> Listeners {
        // A monitoring port switches sampling on, so a plain comparison opens none.
        let monitoring = self.server.is_corelay() && (self.is_explained || self.point.flags().next().is_some());
        Listeners { monitoring, links: end.is_some_and(LinkEnd::listens) }
    }

    /// Also writes the config file that the command names.
    pub fn command(&self, ports: Ports, end: Option<LinkEnd>) -> Result<Command, BenchError> {
        let link_block = end.map(|end| end.config_block(ports.links)).unwrap_or_default();
        let config_file = self.config.write(ports.clients, &link_block)?;
        let mut command = self.server.command(ports.clients, self.spin, self.load, config_file.as_deref());
        command.args(self.point.flags());
        if let Some(port) = ports.monitoring {
            command.args(["-m", &port.to_string()]);
        }
        // A variable, because a flag of the user's or of the grid's wins over it.
        const SAMPLING: &str = "CORELAY_LATENCY_SAMPLING";
        let is_chosen = command.get_envs().any(|(name, _)| name == SAMPLING) || std::env::var_os(SAMPLING).is_some();
        if self.is_explained && !is_chosen {
            command.env(SAMPLING, sampling_for(self.load).to_string());
        }
        Ok(command)
    }

    /// Starts the publishers' server, and then the subscribers' if the load has a link. The load waits for the link.
    pub fn start(&self) -> Result<Vec<Running>, String> {
        let start = |end| Running::start(&|ports| self.command(ports, end), self.listeners(end), &self.cpus.server);
        let first = start(self.load.link.map(LinkEnd::Accepting))
            .map_err(|reason| format!("cannot start the server: {reason}"))?;
        let Some((link, port)) = self.load.link.zip(first.ports.links) else { return Ok(vec![first]) };
        let second = start(Some(LinkEnd::Dialing(link, port)))
            .map_err(|reason| format!("cannot start the second server: {reason}"))?;
        Ok(vec![first, second])
    }

    /// Runs the load on fresh servers.
    pub fn run(&self, explainer: Option<&mut Explainer>) -> Result<Outcome, String> {
        let servers = self.start()?;
        let first = &servers[0];
        let monitor = first.ports.monitoring.map(|port| Monitor::at(&first.url().host, port, self.timeout));
        self.drive(servers, |setup| {
            let position = explainer.is_some().then(|| match &monitor {
                Some(monitor) => LogPosition::at_end(monitor, sampling_for(self.load)),
                None => Err("it does not time messages; corelay does".into()),
            });
            let mut outcome = load::run(self.load, setup)?;
            outcome.caches = monitor.as_ref().and_then(|monitor| monitor.cache_counts().ok());
            if let Some((explainer, position)) = explainer.zip(position) {
                explainer.add(&outcome.samples, &outcome.join_keys, position.and_then(LogPosition::read_on));
            }
            Ok(outcome)
        })
    }

    /// Does `work` on the servers, and then kills them.
    pub fn drive<T>(
        &self,
        mut servers: Vec<Running>,
        work: impl FnOnce(&Setup) -> Result<T, BenchError>,
    ) -> Result<T, String> {
        let with_login = |server: &Running| ServerUrl { credentials: self.config.credentials.clone(), ..server.url() };
        let urls: Vec<_> = servers.iter().map(with_login).collect();
        let pids: Vec<_> = servers.iter().map(Running::pid).collect();
        let processes = Processes::open(&pids).map_err(|error| error.to_string())?;
        let setup = Setup {
            url: &urls[0],
            linked_urls: &urls[1..],
            tls: &self.config.tls,
            speaks_nats: self.server.speaks_nats(),
            processes: processes.as_ref(),
            threads: self.threads,
            cpus: Some(&self.cpus.generator),
            shares_cpus: self.cpus.shared,
            timeout: self.timeout,
            keep_samples: self.is_explained,
        };
        work(&setup).map_err(|error| match servers.iter_mut().find_map(Running::describe_exit) {
            Some(exit) => format!("{error}; {exit}"),
            None => error.to_string(),
        })
    }
}
