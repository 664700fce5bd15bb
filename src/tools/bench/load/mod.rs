//! The load generator. A run succeeds only if every message arrived once, in order, where it should.
//!
//! Each thread runs one event loop over its share of the connections, and each connection has a role. Frames are
//! patched and checked in place, and the clock is read for each turn of the loop, never for each message.

mod body;
mod client;
mod clients;
mod dialer;
mod fault;
mod flow;
mod frames;
mod messaging;
mod pacer;
mod probe;
mod receipts;
mod role;
mod schedule;
mod stamp;
mod stream;
mod subjects;
mod tally;
mod wire;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;

use self::client::Client;
use self::clients::Clients;
pub use self::clients::{JoinKeys, TimedTo};
pub use self::fault::Fault;
pub use self::stamp::{STAMP_BYTES, TIMED_STAMP_BYTES};
pub use self::stream::Streams;
use self::tally::{Clock, Tally};
pub use self::tally::{Counts, Sample, histogram};
use self::worker::{SharedState, Worker, WorkerOutcome};
use super::BenchError;
use super::host::{Cpus, Memory, Processes, monotonic_ns_at, reserve_connections};
use super::monitor::CacheCounts;
use super::scenario::{Kind, Scenario};
use crate::tools::client::{ServerUrl, Tls};

/// Samples are held in memory until the run ends, at 48 bytes each.
const SAMPLES_MAX: f64 = 50e6;

/// Where and how to run a scenario.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// The server of publishers and requesters.
    pub url: &'a ServerUrl,
    /// The servers of subscribers and responders, which are linked to that one. With none, it has those too.
    pub linked_urls: &'a [ServerUrl],
    pub tls: &'a Tls,
    /// False for the bare relay.
    pub speaks_nats: bool,
    /// The servers' processes, if they are on this machine and are to be measured.
    pub processes: Option<&'a Processes>,
    pub threads: usize,
    pub cpus: Option<&'a Cpus>,
    /// Whether the server needs the generator's CPUs too. The generator then sleeps when it can, and is free to move.
    pub shares_cpus: bool,
    /// How long the server may be silent while something is outstanding.
    pub timeout: Duration,
    pub keep_samples: bool,
}

impl<'a> Setup<'a> {
    /// The server of the receiving connection with this number. They are dealt out in turn, from the last server back.
    fn receiver_url(&self, number: usize) -> &'a ServerUrl {
        let count = self.linked_urls.len();
        if count == 0 { self.url } else { &self.linked_urls[count - 1 - number % count] }
    }

    /// How long after a run's end a backlog of timed messages is still worked off.
    fn grace_ns(&self) -> u64 {
        self.timeout.as_nanos() as u64
    }
}

/// What one run measured.
pub struct Outcome {
    /// The time taken to connect and subscribe.
    pub setup: Duration,
    /// When the measured time began.
    pub began: SystemTime,
    pub elapsed_ns: u64,
    pub counts: Counts,
    /// The server's CPU time within the measured time, and its memory after it.
    pub server: Option<(u64, Memory)>,
    /// The share of the measured time in which the busiest generator thread had something to do.
    pub generator_busy: f64,
    /// The largest share of the measured time that a generator thread wanted a CPU of its own and was denied it.
    pub generator_preempted: f64,
    pub interval_ns: u64,
    /// Latencies by the interval in which they were due; empty for a closed-loop run.
    pub intervals: Vec<Histogram<u64>>,
    pub send_lag: Histogram<u64>,
    /// In the order that they were due.
    pub samples: Vec<Sample>,
    pub join_keys: JoinKeys,
    /// Present if the server was asked for them, and had them.
    pub caches: Option<CacheCounts>,
    /// Whether some scheduled messages were never sent.
    pub gave_up: bool,
    /// Whether the measured time ended early, at the limit on stored data.
    pub was_cut_short: bool,
}

/// Runs one point of a scenario.
pub fn run(scenario: &Scenario, setup: &Setup) -> Result<Outcome, BenchError> {
    reserve_connections(scenario.connection_count())?;
    let samples_expected = setup.keep_samples.then(|| samples_expected(scenario)).transpose()?;
    if scenario.kind.is_jetstream() {
        return stream::run(scenario, setup, samples_expected);
    }
    let connecting = Instant::now();
    run_clients(scenario, setup, messaging::connect(scenario, setup)?, connecting, samples_expected)
}

/// Runs the load on clients that are connected. `preparing` is when the work to set them up began.
fn run_clients(
    scenario: &Scenario,
    setup: &Setup,
    clients: Clients,
    preparing: Instant,
    samples_expected: Option<usize>,
) -> Result<Outcome, BenchError> {
    let setup_time = preparing.elapsed();
    let mut shares: Vec<Vec<Client>> = Vec::new();
    shares.resize_with(setup.threads.min(clients.active.len()), Vec::new);
    for (client, index) in clients.active.into_iter().zip((0..shares.len()).cycle()) {
        shares[index].push(client);
    }
    let ((clock, started), outcomes) = work(scenario, setup, &mut shares, samples_expected)?;
    let began = started + scenario.warmup.duration();
    let join_keys = JoinKeys { origin_ns: monotonic_ns_at(clock.0), ..clients.join_keys };
    Ok(Outcome { join_keys, ..merge(outcomes, spins(scenario, setup), setup_time, began) })
}

/// A schedule is kept only by never sleeping. Other loads spin where that costs the server nothing, to spare it the
/// work of waking the generator.
fn spins(scenario: &Scenario, setup: &Setup) -> bool {
    scenario.rate.is_some() || scenario.background.is_some() || (scenario.kind != Kind::Idle && !setup.shares_cpus)
}

/// A little above the number of timed deliveries, since Poisson arrivals vary.
pub fn samples_expected(scenario: &Scenario) -> Result<usize, BenchError> {
    let copies = match scenario.kind {
        Kind::PubSub => scenario.literal_count() as f64 / scenario.subjects as f64 + f64::from(scenario.wildcards > 0),
        _ => 1.0,
    };
    let published = scenario.rate.unwrap_or(0) as f64 * scenario.duration.duration().as_secs_f64();
    let expected = published * copies * scenario.subscribers as f64;
    if expected > SAMPLES_MAX {
        return Err(BenchError::Input(format!(
            "--samples and --explain keep at most {SAMPLES_MAX} messages, and this run would have {expected:.0}; shorten it"
        )));
    }
    Ok((expected * 1.05) as usize + 1000)
}

/// Runs a worker for each share of the clients. The connections outlive all workers, so none sees another's closing.
fn work(
    scenario: &Scenario,
    setup: &Setup,
    shares: &mut [Vec<Client>],
    samples_expected: Option<usize>,
) -> Result<((Clock, SystemTime), Vec<WorkerOutcome>), BenchError> {
    let timed = scenario.rate.is_some();
    let measured_ns = scenario.warmup.0..scenario.warmup.0 + scenario.duration.0;
    let shared = SharedState {
        workers: shares.len(),
        spin: spins(scenario, setup),
        speaks_nats: setup.speaks_nats,
        timeout_ns: setup.timeout.as_nanos() as u64,
        measured_ns: [measured_ns.start, measured_ns.end].map(AtomicU64::new),
        done: AtomicUsize::new(0),
        settled: AtomicUsize::new(0),
        closed: AtomicUsize::new(0),
        failed: AtomicBool::new(false),
    };
    let (ready, start) = (Barrier::new(shared.workers), OnceLock::new());
    let run_worker = |index: usize, share: &mut [Client]| {
        let pinned = match setup.cpus {
            Some(cpus) if setup.shares_cpus => cpus.pin_thread(),
            Some(cpus) => cpus.one(index).pin_thread(),
            None => Ok(()),
        };
        let receives = share.iter().any(|client| client.role.is_receiver());
        let tally = Tally::new(measured_ns.clone(), timed, samples_expected.filter(|_| receives));
        let worker = Worker::new(&shared, share, tally, || {
            ready.wait();
            start.get_or_init(|| (Clock(Instant::now()), SystemTime::now())).0
        });
        pinned.map_err(BenchError::system("pin the generator"))?;
        worker.map_err(BenchError::system("poll the sockets"))?.run(setup.processes.filter(|_| index == 0))
    };
    let outcomes: Result<Vec<_>, _> = thread::scope(|scope| {
        let (run_worker, failed) = (&run_worker, &shared.failed);
        let workers: Vec<_> = (shares.iter_mut().enumerate())
            .map(|(index, share)| {
                scope.spawn(move || run_worker(index, share).inspect_err(|_| failed.store(true, Ordering::Relaxed)))
            })
            .collect();
        workers.into_iter().map(|worker| worker.join().expect("a panic ends the process")).collect()
    });
    Ok((*start.get().expect("the workers have started"), outcomes?.into_iter().flatten().collect()))
}

fn merge(outcomes: Vec<WorkerOutcome>, spins: bool, setup: Duration, began: SystemTime) -> Outcome {
    let first = &outcomes[0];
    let mut outcome = Outcome {
        setup,
        began,
        elapsed_ns: first.elapsed_ns.max(1),
        counts: Counts::default(),
        server: first.server,
        generator_busy: 0.0,
        generator_preempted: 0.0,
        interval_ns: first.tally.interval_ns,
        intervals: vec![histogram(); first.tally.intervals.len()],
        send_lag: histogram(),
        samples: Vec::new(),
        join_keys: JoinKeys::default(),
        caches: None,
        gave_up: false,
        was_cut_short: false,
    };
    for WorkerOutcome { elapsed_ns, busy_ns, on_cpu_ns, counts, tally, .. } in outcomes {
        outcome.counts = outcome.counts + counts;
        outcome.generator_busy = outcome.generator_busy.max(busy_ns as f64 / elapsed_ns.max(1) as f64);
        outcome.intervals.iter_mut().zip(&tally.intervals).for_each(|(merged, interval)| *merged += interval);
        if spins {
            let preempted = elapsed_ns.saturating_sub(on_cpu_ns) as f64 / elapsed_ns.max(1) as f64;
            outcome.generator_preempted = outcome.generator_preempted.max(preempted);
        }
        outcome.send_lag += &tally.send_lag;
        outcome.samples.extend(tally.samples.into_iter().flatten());
        outcome.gave_up |= tally.gave_up;
        outcome.was_cut_short |= tally.was_cut_short;
    }
    outcome.samples.sort_unstable_by_key(|sample| (sample.due_ns, sample.publisher, sample.seq, sample.subscriber));
    outcome
}
