//! A server of a comparison that is already running. The rig is only its client: it does not start, pin, configure or
//! signal it.

use std::time::Duration;

use super::Options;
use super::placement::RunCpus;
use crate::tools::bench::BenchError;
use crate::tools::bench::host::{Cpus, Processes};
use crate::tools::bench::load::{self, Outcome, Setup};
use crate::tools::bench::results::Origin;
use crate::tools::bench::running::{self, Survey};
use crate::tools::bench::scenario::{Measure, Scenario};
use crate::tools::client::{Credentials, ServerUrl, Tls};

pub struct External {
    url: ServerUrl,
    tls: Tls,
    timeout: Duration,
    survey: Survey,
    processes: Option<Processes>,
}

impl External {
    /// Each server has a URL of its own and all share the flags, so a login in the URL wins.
    pub fn connect(
        mut url: ServerUrl,
        pid: Option<u32>,
        scenarios: &[Scenario],
        options: &Options,
    ) -> Result<Self, BenchError> {
        if url.credentials == Credentials::None {
            url.credentials = options.credentials.clone();
        }
        let processes = Processes::open(pid.as_slice())?;
        let survey = running::survey(&url, &options.tls, options.timeout, scenarios)?;
        Ok(Self { url, tls: options.tls.clone(), timeout: options.timeout, survey, processes })
    }

    pub fn version(&self) -> String {
        self.survey.info.product()
    }

    pub fn origin(&self) -> Origin {
        Origin::Running { streams_checked: self.survey.streams_checked }
    }

    /// Why it cannot run the scenario, if it cannot.
    pub fn obstacle(&self, scenario: &Scenario) -> Option<&'static str> {
        let info = &self.survey.info;
        let obstacles = [
            (scenario.measure() == Measure::Restart, "the rig restarts only a server that it started"),
            (!scenario.sweep.shards.is_empty(), "the rig sets the shards only of a server that it started"),
            (scenario.link.is_some(), "the rig links only servers that it started"),
            (scenario.kind.is_jetstream() && !info.jetstream, "JetStream is not enabled there"),
            (scenario.tls && !(info.tls_required || info.tls_available), "it does not offer TLS"),
            (
                scenario.measure() == Measure::Footprint && self.processes.is_none(),
                "its memory is unknown without --pid",
            ),
        ];
        obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// Without `cpus` the generator is left to the scheduler, which keeps it away from a busy server.
    pub fn run(&self, load: &Scenario, cpus: Option<&RunCpus>, threads: usize) -> Result<Outcome, BenchError> {
        let url = ServerUrl { demands_tls: self.url.demands_tls || load.tls, ..self.url.clone() };
        let setup = Setup {
            url: &url,
            linked_urls: &[],
            tls: &self.tls,
            speaks_nats: true,
            processes: self.processes.as_ref(),
            threads,
            cpus: cpus.map(|cpus| &cpus.generator),
            shares_cpus: match cpus {
                Some(cpus) => cpus.shared,
                None => Cpus::allowed()?.count() <= threads,
            },
            timeout: self.timeout,
            keep_samples: false,
        };
        load::run(load, &setup)
    }
}
