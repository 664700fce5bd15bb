//! Which cases a scenario has, and on which CPUs each runs.

use super::Options;
use super::placement::{Placement, RunCpus};
use super::server::Server;
use super::store::StoreRoot;
use crate::tools::bench::BenchError;
use crate::tools::bench::explain::{Explainer, sampling_for};
use crate::tools::bench::grid::{Point, SHARDS};
use crate::tools::bench::host::reserve_connections;
use crate::tools::bench::load::samples_expected;
use crate::tools::bench::results::{Case, Spin};
use crate::tools::bench::scenario::{Measure, Scenario};

/// One load of a scenario, which has several if it sweeps, and everything that is to run under it.
pub struct Step<'a> {
    pub load: Scenario,
    pub entries: Vec<Entry<'a>>,
}

pub struct Entry<'a> {
    pub server: &'a Server,
    pub cpus: RunCpus,
    pub case: Case,
    pub explainer: Option<Explainer>,
}

/// Refuses a grid or an explanation that these scenarios and servers leave without meaning.
pub fn check(scenarios: &[Scenario], servers: &[Server], options: &Options) -> Result<(), BenchError> {
    let refuse = |problem: String| Err(BenchError::Input(problem));
    if !servers.iter().any(Server::follows_grid) && (options.explain || !options.grid.is_empty()) {
        let flag = if options.explain { "--explain" } else { "--grid" };
        return refuse(format!("{flag} needs a --server that is corelay"));
    }
    if let Some(swept) = scenarios.iter().find(|it| !it.sweep.shards.is_empty() && options.grid.varies(SHARDS)) {
        return refuse(format!("{}: it sweeps shards itself, so --grid cannot", swept.name));
    }
    if options.explain && scenarios.iter().all(|scenario| scenario.measure() != Measure::Latency) {
        return refuse("--explain needs timed messages; give a --rate, or choose a latency scenario".into());
    }
    Ok(())
}

/// The steps of a scenario that this machine can hold, and why it cannot hold the others.
pub fn steps<'a>(
    scenario: &Scenario,
    servers: &'a [Server],
    placement: &Placement,
    stores: Option<&StoreRoot>,
    options: &Options,
) -> (Vec<Step<'a>>, Vec<String>) {
    let (mut steps, mut skipped) = (Vec::new(), Vec::new());
    for load in scenario.points() {
        let is_explained = options.explain && load.measure() == Measure::Latency;
        let fits = placement.assign(load.shards).and_then(|_| {
            reserve_connections(load.connection_count())?;
            is_explained.then(|| samples_expected(&load)).transpose()?;
            stores.map_or(Ok(()), |stores| stores.check_room(&load))
        });
        if let Err(reason) = fits {
            // The steps of a sweep only grow.
            skipped.push(reason.to_string());
            break;
        }
        let mut entries = Vec::new();
        for server in servers {
            for (spin, point) in variants(server, &load, options) {
                match placement.assign(point.shards().or(load.shards)) {
                    Ok(cpus) => entries.push(Entry {
                        server,
                        case: Case::new(&server.label, spin, &load, Some(cpus.server.clone())).at(point),
                        cpus,
                        explainer: (is_explained && server.speaks_nats())
                            .then(|| Explainer::new(options.runs, sampling_for(&load))),
                    }),
                    Err(reason) if skipped.contains(&reason.to_string()) => {}
                    Err(reason) => skipped.push(reason.to_string()),
                }
            }
        }
        steps.push(Step { load, entries });
    }
    (steps, skipped)
}

/// In a grid, a point runs on exactly its own settings, and so never again without spinning.
fn variants(server: &Server, load: &Scenario, options: &Options) -> Vec<(Spin, Point)> {
    let spins = server.spins(load).iter().copied();
    if options.grid.is_empty() {
        return spins.map(|spin| (spin, Point::default())).collect();
    }
    let points = if server.follows_grid() { options.grid.points() } else { vec![Point::default()] };
    spins.take(1).flat_map(|spin| points.iter().map(move |point| (spin, point.clone()))).collect()
}
