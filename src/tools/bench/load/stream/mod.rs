//! The JetStream loads. A run succeeds only if every publish was acknowledged with the next sequence, the stream then
//! holds exactly those messages, a consumer got each of them once, in order, and each get gave its key's last value.
//!
//! Every run has a stream of its own, with file storage and the server's defaults otherwise, on subjects that no other
//! run uses.

mod acks;
mod admin;
mod frames;
mod getter;
mod publisher;
mod puller;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use self::admin::Admin;
use self::frames::{Frames, Order};
use self::getter::{Contents, Getter};
use self::publisher::{Quota, StreamPublisher};
use self::puller::Puller;
use super::clients::Clients;
use super::dialer::Dialer;
use super::role::Role;
use super::subjects::{Rows, Subjects};
use super::{Outcome, Setup, run_clients};
use crate::tools::bench::BenchError;
use crate::tools::bench::host::interrupt;
use crate::tools::bench::scenario::{Kind, Scenario};

/// Publishes in flight while a stream is filled for a later measurement.
const FILL_IN_FLIGHT: u64 = 4000;
/// The pause before a server that is still recovering is asked again.
const RETRY_GAP: Duration = Duration::from_millis(1);

/// A run's stream. It outlasts connections, and the server too.
pub struct Stream<'a> {
    scenario: &'a Scenario,
    name: String,
    /// The first tokens of its subjects.
    root: String,
    /// Acknowledged publishes, which is also the last sequence.
    stored: u64,
}

/// Runs a scenario that needs no restart, and deletes its stream whatever the result.
pub fn run(scenario: &Scenario, setup: &Setup) -> Result<Outcome, BenchError> {
    let began = Instant::now();
    let mut stream = Stream::create(scenario, setup)?;
    let outcome = stream.measure(setup, began);
    let deleted = Admin::connect(&stream, setup).and_then(|mut admin| admin.delete_stream());
    outcome.and_then(|outcome| deleted.map(|()| outcome))
}

impl<'a> Stream<'a> {
    pub fn create(scenario: &'a Scenario, setup: &Setup) -> Result<Self, BenchError> {
        let id = random_token(8);
        let (name, root) = if scenario.kind.is_key_value() {
            (format!("KV_bench-{id}"), format!("$KV.bench-{id}"))
        } else {
            (format!("bench-{id}"), format!("{}.{id}", scenario.prefix))
        };
        let stream = Self { scenario, name, root, stored: 0 };
        Admin::connect(&stream, setup)?.create_stream()?;
        Ok(stream)
    }

    fn measure(&mut self, setup: &Setup, began: Instant) -> Result<Outcome, BenchError> {
        let (scenario, inbox) = (self.scenario, new_inbox());
        if scenario.kind != Kind::Publish {
            self.fill(setup)?;
        }
        match scenario.kind {
            Kind::Consume => self.consume(setup, began),
            Kind::Get => self.play(self.getter(&inbox, scenario.in_flight).at_random(), &inbox, setup, began),
            _ => {
                let outcome = self.store(setup, began, scenario.in_flight, Quota::AtMost(scenario.messages_max()))?;
                if scenario.kind == Kind::Put {
                    self.play(self.getter(&inbox, scenario.in_flight), &inbox, setup, began)?;
                }
                Ok(outcome)
            }
        }
    }

    /// Stores the scenario's number of messages, or a value for each key.
    pub fn fill(&mut self, setup: &Setup) -> Result<Outcome, BenchError> {
        self.store(setup, Instant::now(), FILL_IN_FLIGHT, Quota::Exactly(self.scenario.messages_filled()))
    }

    /// Publishes, and checks what the stream then holds.
    fn store(&mut self, setup: &Setup, began: Instant, in_flight: u64, quota: Quota) -> Result<Outcome, BenchError> {
        let (scenario, inbox) = (self.scenario, new_inbox());
        let id_prefix = scenario.ids.then(|| random_token(frames::ID_PREFIX_BYTES));
        let frames = Frames::new(self.subjects(), &inbox, id_prefix.as_deref(), scenario.size.0, in_flight)
            .in_order(self.order(), self.stored);
        let (acks, acked) = (acks::Acks::new(&self.name, &inbox, self.stored), Arc::new(AtomicU64::new(self.stored)));
        let publisher = StreamPublisher::new(frames, acks, in_flight, quota, Arc::clone(&acked));
        let outcome = self.play(publisher, &inbox, setup, began)?;
        self.stored = acked.load(Ordering::Relaxed);

        let mut admin = Admin::connect(self, setup)?;
        if let Some(id_prefix) = id_prefix {
            admin.check_last_id_is_known(&id_prefix)?;
        }
        admin.check_contents()?;
        Ok(outcome)
    }

    fn consume(&self, setup: &Setup, began: Instant) -> Result<Outcome, BenchError> {
        Admin::connect(self, setup)?.create_consumer()?;
        let inbox = new_inbox();
        self.play(Puller::new(self, &inbox, setup.timeout), &inbox, setup, began)
    }

    fn getter(&self, inbox: &str, in_flight: u64) -> Getter {
        let contents = Contents::after(self.stored, self.subjects(), self.scenario.size.0);
        Getter::of_every_key(&self.name, contents, inbox, in_flight)
    }

    /// Waits until a server that has just been started reports the right count and returns the last message.
    pub fn await_contents(&self, setup: &Setup) -> Result<(), BenchError> {
        let mut admin = Admin::connect(self, setup)?;
        let deadline = Instant::now() + setup.timeout;
        loop {
            match admin.check_contents() {
                Err(_) if Instant::now() < deadline => interrupt::check()?,
                checked => return checked,
            }
            std::thread::sleep(RETRY_GAP);
        }
    }

    fn play(
        &self,
        role: impl Role + 'static,
        inbox: &str,
        setup: &Setup,
        began: Instant,
    ) -> Result<Outcome, BenchError> {
        let connection = Dialer::new(self.scenario, setup).open(format!("SUB {inbox}.* 1\r\n").as_bytes())?;
        run_clients(self.scenario, setup, Clients::single(connection, role)?, began, None)
    }

    fn subjects(&self) -> Rows {
        if self.scenario.kind.is_key_value() {
            Subjects::keys(&self.root, self.scenario.subjects)
        } else {
            Subjects::new(self.root.clone(), self.scenario.subjects, 0).names
        }
    }

    fn order(&self) -> Order {
        if self.scenario.kind.is_key_value() { Order::Scattered } else { Order::Rotation }
    }
}

fn random_token(len: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(len).collect()
}

/// As long as the official clients' inboxes.
fn new_inbox() -> String {
    format!("_INBOX.{}", random_token(22))
}
