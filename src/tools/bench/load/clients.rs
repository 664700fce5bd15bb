//! Turns a scenario into connections with roles. When it returns, the server knows every subscription.

use std::collections::HashMap;
use std::sync::Arc;

use super::Setup;
use super::client::Client;
use super::dialer::Dialer;
use super::flow::{Flow, Purpose};
use super::role::Role;
use super::role::churn::Churner;
use super::role::idle::Idler;
use super::role::publisher::Publisher;
use super::role::request::{Requester, Responder};
use super::role::subscriber::Subscriber;
use super::schedule::Schedule;
use super::subjects::{Interest, Subjects};
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::{Arrivals, Kind, Scenario};
use crate::tools::client::Connection;

/// Handshakes in progress at once, where there are thousands to make.
const DIALERS: usize = 8;

#[derive(Default)]
pub struct Clients {
    pub active: Vec<Client>,
    /// Subscribers that are never read.
    pub frozen: Vec<Connection>,
    pub server_version: String,
    pub join_keys: JoinKeys,
}

/// What is needed to join the rig's samples with the server's: its ids for the connections, and a common clock.
#[derive(Default)]
pub struct JoinKeys {
    /// When the run's clock started, on `CLOCK_MONOTONIC`.
    pub origin_ns: u64,
    /// The client ids of publishers, and of subscribers by publisher and number.
    pub publishers: HashMap<u32, u64>,
    pub subscribers: HashMap<(u32, u32), u64>,
}

impl Clients {
    pub fn single(connection: Connection, role: impl Role + 'static) -> Result<Self, BenchError> {
        let server_version = connection.info().product();
        Ok(Self { active: vec![Client::new(connection, Box::new(role))?], server_version, ..Self::default() })
    }
}

/// One publisher's load, before it is connected.
struct FlowPlan {
    flow: Arc<Flow>,
    subjects: Subjects,
    /// One for each subscribing connection.
    interests: Vec<Arc<Interest>>,
    schedule: Option<Schedule>,
    window_bytes: usize,
}

struct ClientsBuilder<'a> {
    scenario: &'a Scenario,
    setup: &'a Setup<'a>,
    dialer: Dialer<'a>,
    clients: Clients,
}

pub fn connect(scenario: &Scenario, setup: &Setup) -> Result<Clients, BenchError> {
    let mut builder =
        ClientsBuilder { scenario, setup, dialer: Dialer::new(scenario, setup), clients: Clients::default() };
    match scenario.kind {
        Kind::PubSub => builder.pub_sub()?,
        Kind::Request => builder.request()?,
        Kind::Idle => builder.idle()?,
        Kind::Publish | Kind::Consume | Kind::Restart | Kind::Put | Kind::Get => {
            unreachable!("a JetStream load connects its own clients")
        }
    }
    Ok(builder.clients)
}

impl ClientsBuilder<'_> {
    fn pub_sub(&mut self) -> Result<(), BenchError> {
        let scenario = self.scenario;
        let mut plans: Vec<_> = (0..scenario.publishers).map(|index| measured_flow(scenario, index)).collect();
        plans.iter().try_for_each(|plan| self.add_subscribers(plan))?;
        let frozen_interest = Arc::clone(&plans[0].interests[0]);
        // A server that deals connections out in turn then has as many publishers as subscribers on each shard, and no
        // publisher on its subscriber's.
        plans.rotate_left(1);
        plans.into_iter().try_for_each(|plan| self.add_publisher(plan))?;
        if let Some(plan) = background_flow(scenario) {
            self.add_subscribers(&plan)?;
            self.add_publisher(plan)?;
        }
        if scenario.churn > 0 {
            let schedule = Schedule::new(scenario.churn as f64, Arrivals::Constant, 1, 0);
            self.add(b"", Churner::new(format!("_INBOX.{}.churn", scenario.prefix), schedule))?;
        }
        for _ in 0..scenario.frozen {
            let connection = self.dialer.open(&frozen_interest.subscribe)?;
            self.clients.frozen.push(connection);
        }
        Ok(())
    }

    fn add_subscribers(&mut self, plan: &FlowPlan) -> Result<(), BenchError> {
        for (interest, index) in plan.interests.iter().zip(0..) {
            let subscriber = Subscriber::new(Arc::clone(&plan.flow), index, Arc::clone(interest));
            let client_id = self.add(&interest.subscribe, subscriber)?;
            self.clients.join_keys.subscribers.insert((plan.flow.index, index), client_id);
        }
        Ok(())
    }

    fn add_publisher(&mut self, plan: FlowPlan) -> Result<(), BenchError> {
        let FlowPlan { flow, subjects, interests, schedule, window_bytes } = plan;
        let line = if self.setup.speaks_nats {
            [b"PUB ", subjects.names.get(0), format!(" {}\r\n", flow.size).as_bytes()].concat()
        } else {
            // A bare relay changes nothing, so it is sent what its subscribers expect.
            interests[0].lines.get(0).to_vec()
        };
        let rotation_bytes: usize =
            interests.iter().map(|interest| interest.lines.count() * (interest.lines.width + flow.size + 2)).sum();
        // Messages that nobody subscribes to still occupy the server's input.
        let message_bytes = (rotation_bytes / subjects.names.count()).max(line.len() + flow.size);
        let window_msgs = (window_bytes / message_bytes).max(1) as u64;
        let grace_ns = self.setup.timeout.as_nanos() as u64;
        let index = flow.index;
        let client_id = self.add(b"", Publisher::new(flow, &line, subjects.names, window_msgs, schedule, grace_ns))?;
        self.clients.join_keys.publishers.insert(index, client_id);
        Ok(())
    }

    fn request(&mut self) -> Result<(), BenchError> {
        let Scenario { prefix, size, connections, responders, .. } = self.scenario;
        let subject = format!("{prefix}.service");
        for _ in 0..*responders {
            self.add(format!("SUB {subject} workers 1\r\n").as_bytes(), Responder::default())?;
        }
        self.add_many(*connections, |index| {
            let inbox = format!("_INBOX.{prefix}.{index}");
            (format!("SUB {inbox}.* 1\r\n"), Requester::new(&subject, &inbox, size.0))
        })
    }

    fn idle(&mut self) -> Result<(), BenchError> {
        let Scenario { prefix, connections, .. } = self.scenario;
        self.add_many(*connections, |index| {
            let subject = format!("{prefix}.idle.{index}");
            (format!("SUB {subject} 1\r\n"), Idler::new(subject))
        })
    }

    /// Returns the connection's client id.
    fn add(&mut self, subscribe: &[u8], role: impl Role + 'static) -> Result<u64, BenchError> {
        let connection = self.dialer.open(subscribe)?;
        let client_id = connection.info().client_id;
        self.clients.server_version = connection.info().product();
        self.clients.active.push(Client::new(connection, Box::new(role))?);
        Ok(client_id)
    }

    /// Adds connections whose order does not matter, several at a time. `make` gives each one's SUB and role.
    fn add_many<R: Role + 'static>(
        &mut self,
        count: usize,
        make: impl Fn(usize) -> (String, R) + Sync,
    ) -> Result<(), BenchError> {
        let (subscribe, role) = make(0);
        self.add(subscribe.as_bytes(), role)?;
        let dialer = &self.dialer;
        let open_share = |first: usize| -> Result<Vec<Client>, BenchError> {
            let parts = (first..count).step_by(DIALERS).map(&make);
            parts.map(|(subscribe, role)| Client::new(dialer.open(subscribe.as_bytes())?, Box::new(role))).collect()
        };
        std::thread::scope(|scope| {
            let shares: Vec<_> = (1..=DIALERS).map(|first| scope.spawn(move || open_share(first))).collect();
            for share in shares {
                self.clients.active.extend(share.join().expect("a panic ends the process")?);
            }
            Ok(())
        })
    }
}

fn measured_flow(scenario: &Scenario, index: usize) -> FlowPlan {
    let size = scenario.size.0;
    let subjects = Subjects::new(format!("{}.{index}", scenario.prefix), scenario.subjects, scenario.wildcards);
    let wildcards = (scenario.wildcards > 0).then(|| subjects.wildcards(size));
    let literals = (scenario.literal_count() > 0).then(|| subjects.literals(scenario.literal_count(), size));
    let interests: Vec<_> = [wildcards, literals]
        .into_iter()
        .flatten()
        .flat_map(|interest| std::iter::repeat_n(Arc::new(interest), scenario.subscribers))
        .collect();
    let publishers = scenario.publishers as f64;
    let schedule = scenario.rate.map(|rate| {
        let seed = scenario.seed.wrapping_add(index as u64);
        Schedule::new(rate as f64 / publishers, scenario.arrivals, scenario.burst, seed)
            .staggered(index as f64 / publishers)
    });
    let purpose = if schedule.is_some() { Purpose::Timed } else { Purpose::Counted };
    let flow = Arc::new(Flow::new(index as u32, purpose, size, interests.len()));
    FlowPlan { flow, subjects, interests, schedule, window_bytes: scenario.window.0 / scenario.publishers }
}

fn background_flow(scenario: &Scenario) -> Option<FlowPlan> {
    let background = scenario.background.as_ref()?;
    let (size, count) = (background.size.unwrap_or(scenario.size).0, background.subjects.unwrap_or(1));
    let subjects = Subjects::new(format!("{}.background", scenario.prefix), count, 0);
    Some(FlowPlan {
        flow: Arc::new(Flow::new(scenario.publishers as u32, Purpose::Background, size, 1)),
        interests: vec![Arc::new(subjects.literals(count, size))],
        subjects,
        schedule: Some(Schedule::new(background.rate as f64, background.arrivals, scenario.burst, !scenario.seed)),
        window_bytes: scenario.window.0,
    })
}
