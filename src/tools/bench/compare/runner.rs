//! One run's server: how it is started, put under load, and asked what it saw.

use std::process::Command;
use std::time::Duration;

use super::binary::Binary;
use super::config::RunConfig;
use super::launch::{Ports, Running};
use super::placement::RunCpus;
use crate::tools::bench::BenchError;
use crate::tools::bench::explain::{Explainer, LogPosition, sampling_for};
use crate::tools::bench::grid::Point;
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
    /// A monitoring port switches sampling on, so a plain comparison opens none.
    pub fn is_monitored(&self) -> bool {
        self.server.is_corelay() && (self.is_explained || self.point.flags().next().is_some())
    }

    pub fn command(&self, ports: Ports) -> Command {
        let mut command = self.server.command(ports.clients, self.spin, self.load, self.config.file.as_deref());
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
        command
    }

    pub fn start(&self) -> Result<Running, String> {
        Running::start(|ports| self.command(ports), self.is_monitored(), &self.cpus.server)
            .map_err(|reason| format!("cannot start the server: {reason}"))
    }

    /// Runs the load on a fresh server.
    pub fn run(&self, explainer: Option<&mut Explainer>) -> Result<Outcome, String> {
        let running = self.start()?;
        let monitor = running.monitoring_port.map(|port| Monitor::at(&running.url.host, port, self.timeout));
        self.drive(running, |setup| {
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

    /// Does `work` on the server, and then kills it.
    pub fn drive<T>(
        &self,
        mut running: Running,
        work: impl FnOnce(&Setup) -> Result<T, BenchError>,
    ) -> Result<T, String> {
        let url = ServerUrl { credentials: self.config.credentials.clone(), ..running.url.clone() };
        let setup = Setup {
            url: &url,
            tls: &self.config.tls,
            speaks_nats: self.server.speaks_nats(),
            process: Some(&running.process),
            threads: self.threads,
            cpus: Some(&self.cpus.generator),
            shares_cpus: self.cpus.shared,
            timeout: self.timeout,
            keep_samples: self.is_explained,
        };
        work(&setup).map_err(|error| match running.describe_exit() {
            Some(exit) => format!("{error}; {exit}"),
            None => error.to_string(),
        })
    }
}
