//! Which cases a scenario has, and on which CPUs each runs.

use super::Options;
use super::binary::Binary;
use super::placement::{Placement, RunCpus};
use super::server::{Server, Source};
use super::store::StoreRoot;
use crate::tools::bench::BenchError;
use crate::tools::bench::explain::{Explainer, advice, sampling_for};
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

impl Entry<'_> {
    /// False for saved results, whose case is complete.
    pub fn is_to_be_run(&self) -> bool {
        !matches!(self.server.source, Source::Saved(_))
    }
}

/// Refuses a grid or an explanation that these scenarios and servers leave without meaning.
pub fn check(scenarios: &[Scenario], servers: &[Server], options: &Options) -> Result<(), BenchError> {
    let refuse = |problem: String| Err(BenchError::Input(problem));
    if !servers.iter().any(Server::follows_grid) && (options.explain || options.grid.varies_server()) {
        let flag = if options.explain { "--explain" } else { "--grid" };
        return refuse(format!("{flag} needs a --server that is corelay, given as a command for the rig to start"));
    }
    if let Some(swept) = scenarios.iter().find(|it| !it.sweep.shards.is_empty() && options.grid.varies(SHARDS)) {
        return refuse(format!("{}: it sweeps shards itself, so --grid cannot", swept.name));
    }
    let is_linked_and_timed = |it: &&Scenario| it.link.is_some() && it.measure() == Measure::Latency;
    if let Some(linked) = scenarios.iter().find(is_linked_and_timed).filter(|_| options.explain) {
        return refuse(format!("{}: --explain cannot follow a message from one server to another", linked.name));
    }
    if let [first, ..] = scenarios
        && options.explain
        && scenarios.iter().all(|scenario| scenario.measure() != Measure::Latency)
    {
        // A rate would apply to all of the scenarios, and may not suit all.
        let advice = if scenarios.len() == 1 { advice::timing(first) } else { advice::timed_scenario(first) };
        return refuse(format!("--explain needs timed messages; {advice}"));
    }
    Ok(())
}

/// The steps of a scenario that this machine can hold, at each of the grid's loads, and what is left out, with the reason.
pub fn steps<'a>(
    scenario: &Scenario,
    servers: &'a [Server],
    placement: &Placement,
    stores: Option<&StoreRoot>,
    options: &Options,
) -> Result<(Vec<Step<'a>>, Vec<String>), BenchError> {
    let (mut steps, mut skipped) = (Vec::new(), Vec::new());
    for (point, load) in options.grid.loads(scenario, &options.overrides)? {
        let (more, reasons) = sweep_steps(&load, &point, servers, placement, stores, options);
        steps.extend(more);
        skipped.extend(reasons.into_iter().map(|it| if point.is_empty() { it } else { format!("at {point}: {it}") }));
    }
    // The report takes one step of a sweep at a time.
    steps.sort_by_key(|step| (step.load.rate, step.load.shards));
    Ok((steps, skipped))
}

/// `scenario` has the grid's settings that `load_point` names.
fn sweep_steps<'a>(
    scenario: &Scenario,
    load_point: &Point,
    servers: &'a [Server],
    placement: &Placement,
    stores: Option<&StoreRoot>,
    options: &Options,
) -> (Vec<Step<'a>>, Vec<String>) {
    let (mut steps, mut skipped) = (Vec::new(), Vec::new());
    for load in scenario.points() {
        let servers = || servers.iter().filter(|server| server.takes_part_in(&load));
        // A running server is not the rig's to place, and saved results ask nothing of this machine.
        let shards = load.shards.filter(|_| servers().any(Server::is_started));
        let is_run = servers().any(|server| !matches!(server.source, Source::Saved(_)));
        let is_explained = options.explain && load.measure() == Measure::Latency;
        let fits = placement.assign(shards).and_then(|cpus| {
            is_run.then(|| reserve_connections(load.connection_count())).transpose()?;
            is_explained.then(|| samples_expected(&load)).transpose()?;
            stores.map_or(Ok(()), |stores| stores.check_room(&load)).map(|()| cpus)
        });
        let cpus = match fits {
            Ok(cpus) => cpus,
            Err(reason) => {
                // The steps of a sweep only grow.
                skipped.push(reason.to_string());
                break;
            }
        };
        let planner = Planner { scenario, load: &load, load_point, placement, cpus, is_explained, options };
        let mut entries = Vec::new();
        for planned in servers().flat_map(|server| planner.entries(server)) {
            match planned {
                Ok(entry) => entries.push(entry),
                Err(reason) if skipped.contains(&reason) => {}
                Err(reason) => skipped.push(reason),
            }
        }
        steps.push(Step { load, entries });
    }
    (steps, skipped)
}

/// Plans one step of a scenario.
struct Planner<'a> {
    scenario: &'a Scenario,
    load: &'a Scenario,
    load_point: &'a Point,
    placement: &'a Placement,
    /// Unless a point of the grid asks for others.
    cpus: RunCpus,
    is_explained: bool,
    options: &'a Options,
}

impl Planner<'_> {
    /// Each of the server's entries, or why it is left out.
    fn entries<'s>(&self, server: &'s Server) -> Vec<Result<Entry<'s>, String>> {
        let as_it_is = |case: Case| {
            Ok(Entry { server, cpus: self.cpus.clone(), case: case.at(self.load_point.clone()), explainer: None })
        };
        let left_out = |reason: &str| vec![Err(format!("{}, because {reason}", server.label))];
        match &server.source {
            Source::Started(binary) => {
                let variants = self.variants(server, binary).into_iter();
                variants.map(|(spin, point)| self.started(server, binary, spin, point)).collect()
            }
            Source::Running(external) => match external.obstacle(self.scenario) {
                None => vec![as_it_is(Case::new(&server.label, Spin::Default, self.load, None))],
                Some(reason) => left_out(reason),
            },
            Source::Saved(saved) => match saved.cases(&server.label, self.load) {
                Ok(cases) => {
                    let is_wanted = |case: &Case| case.spin == Spin::Default || self.options.grid.is_empty();
                    cases.into_iter().filter(is_wanted).map(as_it_is).collect()
                }
                Err(reason) => left_out(&reason),
            },
        }
    }

    /// In a grid, a point runs on exactly its own settings, and so never again without spinning.
    fn variants(&self, server: &Server, binary: &Binary) -> Vec<(Spin, Point)> {
        let grid = &self.options.grid;
        if grid.is_empty() {
            return binary.spins(self.load).iter().map(|&spin| (spin, Point::default())).collect();
        }
        let points = if server.follows_grid() { grid.points() } else { vec![self.load_point.clone()] };
        points
            .into_iter()
            .filter(|point| point.of_load() == *self.load_point)
            .map(|point| (Spin::Default, point))
            .collect()
    }

    fn started<'s>(&self, server: &'s Server, binary: &Binary, spin: Spin, point: Point) -> Result<Entry<'s>, String> {
        let cpus = self.placement.assign(point.shards().or(self.load.shards)).map_err(|reason| reason.to_string())?;
        let is_explained = self.is_explained && binary.speaks_nats();
        Ok(Entry {
            server,
            case: Case::new(&server.label, spin, self.load, Some(cpus.server.clone())).at(point),
            cpus,
            explainer: is_explained
                .then(|| Explainer::new(self.options.runs, sampling_for(self.load)).of_load(self.load)),
        })
    }
}
