//! The JetStream loads. A run succeeds only if every publish was acknowledged with a sequence of its own, each stream
//! then holds exactly those messages, a consumer got each of them once, in order, and each get gave its key's last value.
//!
//! Every run has streams of its own, on the server's defaults but for their storage, on subjects that no other run uses.

mod acks;
mod admin;
mod clients;
mod getter;
mod ledger;
mod publisher;
mod puller;
mod requests;
mod sender;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::admin::Admin;
use self::ledger::Ledger;
use super::body::Body;
use super::subjects::{Rows, Subjects};
use super::{Outcome, Setup, run_clients};
use crate::tools::bench::BenchError;
use crate::tools::bench::host::interrupt;
use crate::tools::bench::scenario::{Kind, Scenario};

/// The pause before a server that is still recovering is asked again.
const RETRY_GAP: Duration = Duration::from_millis(1);

/// A run's streams. They outlast connections, and the server too.
pub struct Streams<'a> {
    scenario: &'a Scenario,
    body: Arc<Body>,
    streams: Vec<Stream>,
}

struct Stream {
    name: String,
    /// The first tokens of its subjects.
    root: String,
    subjects: Arc<Rows>,
    ledger: Arc<Ledger>,
}

/// Runs a scenario that needs no restart, and deletes its streams whatever the result.
pub fn run(scenario: &Scenario, setup: &Setup, samples_expected: Option<usize>) -> Result<Outcome, BenchError> {
    let began = Instant::now();
    let streams = Streams::create(scenario, setup)?;
    let outcome = streams.measure(setup, began, samples_expected);
    let deleted = streams.delete(setup);
    outcome.and_then(|outcome| deleted.map(|()| outcome))
}

impl<'a> Streams<'a> {
    /// Leaves none behind if it fails.
    pub fn create(scenario: &'a Scenario, setup: &Setup) -> Result<Self, BenchError> {
        let mut admin = Admin::connect(scenario, setup)?;
        let mut created = Self { scenario, body: Arc::new(Body::of(scenario)), streams: Vec::new() };
        for _ in 0..scenario.streams {
            let stream = Stream::new(scenario);
            if let Err(error) = interrupt::check().and_then(|()| admin.create_stream(&stream)) {
                // Why the run failed matters more than a second failure.
                _ = created.delete(setup);
                return Err(error);
            }
            created.streams.push(stream);
        }
        Ok(created)
    }

    fn delete(&self, setup: &Setup) -> Result<(), BenchError> {
        let mut admin = Admin::connect(self.scenario, setup)?;
        self.streams.iter().try_for_each(|stream| admin.delete_stream(stream))
    }

    fn measure(&self, setup: &Setup, began: Instant, samples_expected: Option<usize>) -> Result<Outcome, BenchError> {
        let (scenario, kind) = (self.scenario, self.scenario.kind);
        if scenario.messages_filled() > 0 {
            self.fill(setup)?;
        }
        if kind.has_consumers() {
            let mut admin = Admin::connect(scenario, setup)?;
            self.streams.iter().try_for_each(|stream| admin.create_consumers(stream))?;
        }
        let clients = match kind {
            Kind::Consume => self.connect_readers(setup),
            Kind::Deliver => self.connect_publishers_and_readers(setup),
            Kind::Get => self.connect_getters(setup),
            _ => self.connect_publishers(setup),
        };
        let outcome = run_clients(scenario, setup, clients?, began, samples_expected)?;
        if !matches!(kind, Kind::Consume | Kind::Get) {
            self.check_stored(setup)?;
        }
        if kind == Kind::Put {
            run_clients(scenario, setup, self.connect_read_back(setup)?, began, None)?;
        }
        Ok(outcome)
    }

    /// Stores the scenario's number of messages, or a value for each key.
    pub fn fill(&self, setup: &Setup) -> Result<Outcome, BenchError> {
        let began = Instant::now();
        let outcome = run_clients(self.scenario, setup, self.connect_fillers(setup)?, began, None)?;
        self.check_stored(setup)?;
        Ok(outcome)
    }

    /// Checks the streams against what they have just acknowledged.
    fn check_stored(&self, setup: &Setup) -> Result<(), BenchError> {
        let mut admin = Admin::connect(self.scenario, setup)?;
        self.streams.iter().try_for_each(|stream| {
            stream.ledger.check_sequences()?;
            admin.check_last_id_is_known(stream)?;
            admin.check_contents(stream, &self.body)
        })
    }

    /// Waits until a server that has just been started reports each stream's count and returns its last message.
    pub fn await_contents(&self, setup: &Setup) -> Result<(), BenchError> {
        let mut admin = Admin::connect(self.scenario, setup)?;
        for stream in &self.streams {
            let deadline = Instant::now() + setup.timeout;
            while let Err(error) = admin.check_contents(stream, &self.body) {
                if Instant::now() >= deadline {
                    return Err(error);
                }
                interrupt::check()?;
                std::thread::sleep(RETRY_GAP);
            }
        }
        Ok(())
    }
}

impl Stream {
    fn new(scenario: &Scenario) -> Self {
        let (id, count) = (random_token(8), scenario.subjects);
        if scenario.kind.is_key_value() {
            let root = format!("$KV.bench-{id}");
            let subjects = Arc::new(Subjects::keys(&root, count));
            Self { name: format!("KV_bench-{id}"), root, subjects, ledger: Arc::new(Ledger::new(count)) }
        } else {
            let root = format!("{}.{id}", scenario.prefix);
            let subjects = Arc::new(Subjects::new(root.clone(), count, 0).names);
            Self { name: format!("bench-{id}"), root, subjects, ledger: Arc::new(Ledger::new(0)) }
        }
    }

    /// Acknowledged publishes, which is also the last sequence.
    fn stored(&self) -> u64 {
        self.ledger.acked().count
    }
}

fn random_token(len: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(len).collect()
}

/// As long as the official clients' inboxes.
fn new_inbox() -> String {
    format!("_INBOX.{}", random_token(22))
}
