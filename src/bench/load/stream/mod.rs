//! The JetStream loads. A run succeeds only if every publish was acknowledged with the next sequence, the stream then
//! holds exactly those messages, and a consumer got each of them once, in order.
//!
//! Every run has a stream of its own, with file storage and the server's defaults otherwise, on subjects that no other
//! run uses.

mod acks;
mod admin;
mod frames;
mod puller;
mod storer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use self::admin::Admin;
use self::frames::Frames;
use self::puller::Puller;
use self::storer::{Quota, Storer};
use super::cast::Cast;
use super::dialer::Dialer;
use super::role::Role;
use super::subjects::Subjects;
use super::{Outcome, Setup, perform};
use crate::bench::BenchError;
use crate::bench::host::interrupt;
use crate::bench::scenario::{Kind, Scenario};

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

/// Runs a scenario that publishes or consumes, and deletes its stream whatever the result.
pub fn run(scenario: &Scenario, setup: &Setup) -> Result<Outcome, BenchError> {
    let began = Instant::now();
    let mut stream = Stream::create(scenario, setup)?;
    let outcome = stream.store(setup).and_then(|stored| match scenario.kind {
        Kind::Consume => stream.consume(setup, began),
        _ => Ok(stored),
    });
    let deleted = Admin::connect(&stream, setup).and_then(|mut admin| admin.delete_stream());
    outcome.and_then(|outcome| deleted.map(|()| outcome))
}

impl<'a> Stream<'a> {
    pub fn create(scenario: &'a Scenario, setup: &Setup) -> Result<Self, BenchError> {
        let id = random_token(8);
        let stream =
            Self { scenario, name: format!("bench-{id}"), root: format!("{}.{id}", scenario.prefix), stored: 0 };
        Admin::connect(&stream, setup)?.create_stream()?;
        Ok(stream)
    }

    /// Publishes for the scenario's duration, or its number of messages, and checks what the stream then holds.
    pub fn store(&mut self, setup: &Setup) -> Result<Outcome, BenchError> {
        let (scenario, began, inbox) = (self.scenario, Instant::now(), new_inbox());
        let (in_flight, quota) = match scenario.kind {
            Kind::Publish => (scenario.in_flight, Quota::AtMost(scenario.messages_max())),
            _ => (FILL_IN_FLIGHT, Quota::Exactly(scenario.messages)),
        };
        let id_prefix = scenario.ids.then(|| random_token(frames::ID_PREFIX_BYTES));
        let frames = Frames::new(self.subjects().names, &inbox, id_prefix.as_deref(), scenario.size.0, in_flight);
        let acked = Arc::new(AtomicU64::new(0));
        let storer = Storer::new(frames, acks::Acks::new(&self.name, &inbox), in_flight, quota, Arc::clone(&acked));
        let outcome = self.play(storer, &inbox, setup, began)?;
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
        perform(self.scenario, setup, Cast::solo(connection, role)?, began, None)
    }

    fn subjects(&self) -> Subjects {
        Subjects::new(self.root.clone(), self.scenario.subjects, 0)
    }
}

fn random_token(len: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(len).collect()
}

/// As long as the official clients' inboxes.
fn new_inbox() -> String {
    format!("_INBOX.{}", random_token(22))
}
