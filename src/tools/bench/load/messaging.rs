//! Turns a scenario without JetStream into connections with roles.

use std::sync::Arc;

use super::Setup;
use super::body::Body;
use super::clients::{Clients, ClientsBuilder, TimedTo};
use super::flow::{Flow, Purpose};
use super::pacer::Pacer;
use super::probe;
use super::receipts::{Membership, Receipts};
use super::role::churn::Churner;
use super::role::idle::Idler;
use super::role::member::Member;
use super::role::publisher::Publisher;
use super::role::request::{Requester, Requests, Responder, TimedRequester};
use super::role::subscriber::{Receiver, Subscriber};
use super::schedule::Schedule;
use super::subjects::{Interest, Subjects};
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::{Arrivals, Kind, Scenario};

/// One publisher's load, before it is connected.
struct FlowPlan {
    flow: Arc<Flow>,
    subjects: Subjects,
    /// One for each subscribing connection, or queue group.
    interests: Vec<Arc<Interest>>,
    pacer: Option<Pacer>,
    window_bytes: usize,
}

pub fn connect(scenario: &Scenario, setup: &Setup) -> Result<Clients, BenchError> {
    let timed_to = if scenario.kind == Kind::Request { TimedTo::Reply } else { TimedTo::Delivery };
    // A link that comes up later is told of the subscriptions in any order, so the second probe could overtake them.
    probe::await_interest(scenario, setup)?;
    let mut builder = ClientsBuilder::new(scenario, setup, timed_to);
    match scenario.kind {
        Kind::PubSub => pub_sub(scenario, setup, &mut builder)?,
        Kind::Request => request(scenario, setup, &mut builder)?,
        Kind::Idle => builder.add_many(scenario.connections, |index| {
            let subject = format!("{}.idle.{index}", scenario.prefix);
            (format!("SUB {subject} 1\r\n"), Box::new(Idler::new(subject)))
        })?,
        Kind::Publish | Kind::Deliver | Kind::Consume | Kind::Restart | Kind::Put | Kind::Get => {
            unreachable!("a JetStream load connects its own clients")
        }
    }
    probe::await_interest(scenario, setup)?;
    Ok(builder.finish())
}

fn pub_sub(scenario: &Scenario, setup: &Setup, builder: &mut ClientsBuilder) -> Result<(), BenchError> {
    let body = Arc::new(Body::of(scenario));
    let mut plans: Vec<_> =
        (0..scenario.publishers).map(|index| FlowPlan::measured(scenario, setup, index, &body)).collect();
    for plan in &plans {
        match scenario.queue_members {
            None => plan.add_subscribers(builder)?,
            Some(members) => plan.add_queue_groups(members, builder)?,
        }
    }
    let frozen_interest = Arc::clone(&plans[0].interests[0]);
    // A server that deals connections out in turn then has as many publishers as subscribers on each shard, and no
    // publisher on its subscriber's.
    plans.rotate_left(1);
    plans.into_iter().try_for_each(|plan| plan.add_publisher(setup, builder))?;
    if let Some(plan) = FlowPlan::background(scenario, setup) {
        builder.add_receiver(&plan.interests[0].subscribe, plan.subscriber(0))?;
        plan.add_publisher(setup, builder)?;
    }
    if scenario.churn > 0 {
        let schedule = Schedule::new(scenario.churn as f64, Arrivals::Constant, 1, 0);
        builder.add_receiver(b"", Box::new(Churner::new(format!("_INBOX.{}.churn", scenario.prefix), schedule)))?;
    }
    (0..scenario.frozen).try_for_each(|_| builder.add_frozen(&frozen_interest.subscribe))
}

fn request(scenario: &Scenario, setup: &Setup, builder: &mut ClientsBuilder) -> Result<(), BenchError> {
    let Scenario { prefix, connections, responders, window, .. } = scenario;
    let (subject, body) = (format!("{prefix}.service"), Arc::new(Body::of(scenario)));
    for index in 0..*responders as u32 {
        let subscribe = format!("SUB {subject} workers 1\r\n");
        builder.add_responder(index, subscribe.as_bytes(), Box::new(Responder::new(index)))?;
    }
    let window_msgs = (window.0 / connections / (subject.len() + body.mean_len())).max(1) as u64;
    builder.add_many(*connections, |index| {
        let inbox = format!("_INBOX.{prefix}.{index}");
        let subscribe = format!("SUB {inbox}.* 1\r\n");
        let requests = |in_flight| Requests::new(&subject, &inbox, Arc::clone(&body), in_flight);
        let Some(schedule) = Schedule::share_of(scenario, index, *connections) else {
            return (subscribe, Box::new(Requester::new(requests(1))));
        };
        let pacer = Pacer::new(schedule, setup.grace_ns());
        (subscribe, Box::new(TimedRequester::new(index as u32, requests(window_msgs), pacer, window_msgs)))
    })
}

impl FlowPlan {
    fn measured(scenario: &Scenario, setup: &Setup, index: usize, body: &Arc<Body>) -> Self {
        let subjects = Subjects::new(format!("{}.{index}", scenario.prefix), scenario.subjects, scenario.wildcards);
        let wildcards = (scenario.wildcards > 0).then(|| subjects.wildcards(body));
        let literals = (scenario.literal_count() > 0).then(|| subjects.literals(scenario.literal_count(), body));
        let interests: Vec<_> = [wildcards, literals]
            .into_iter()
            .flatten()
            .flat_map(|interest| std::iter::repeat_n(Arc::new(interest), scenario.subscribers))
            .collect();
        let schedule = Schedule::share_of(scenario, index, scenario.publishers);
        let pacer = schedule.map(|schedule| Pacer::new(schedule, setup.grace_ns()));
        let purpose = if pacer.is_some() { Purpose::Timed } else { Purpose::Counted };
        let flow = Arc::new(Flow::new(index as u32, purpose, Arc::clone(body), interests.len()));
        Self { flow, subjects, interests, pacer, window_bytes: scenario.window.0 / scenario.publishers }
    }

    fn background(scenario: &Scenario, setup: &Setup) -> Option<Self> {
        let background = scenario.background.as_ref()?;
        let (body, count) = (Body::plain(background.size.unwrap_or(scenario.size).0), background.subjects.unwrap_or(1));
        let subjects = Subjects::new(format!("{}.background", scenario.prefix), count, 0);
        let schedule = Schedule::new(background.rate as f64, background.arrivals, scenario.burst, !scenario.seed);
        Some(Self {
            interests: vec![Arc::new(subjects.literals(count, &body))],
            flow: Arc::new(Flow::new(scenario.publishers as u32, Purpose::Background, Arc::new(body), 1)),
            subjects,
            pacer: Some(Pacer::new(schedule, setup.grace_ns()).unmeasured()),
            window_bytes: scenario.window.0,
        })
    }

    fn receiver(&self, index: usize) -> Receiver {
        Receiver { flow: Arc::clone(&self.flow), index: index as u32 }
    }

    fn subscriber(&self, index: usize) -> Box<Subscriber> {
        Box::new(Subscriber::new(self.receiver(index), Arc::clone(&self.interests[index])))
    }

    fn add_subscribers(&self, builder: &mut ClientsBuilder) -> Result<(), BenchError> {
        self.interests.iter().enumerate().try_for_each(|(index, interest)| {
            builder.add_subscriber((self.flow.index, index as u32), &interest.subscribe, self.subscriber(index))
        })
    }

    fn add_queue_groups(&self, members: usize, builder: &mut ClientsBuilder) -> Result<(), BenchError> {
        let window_msgs = self.window_msgs();
        for (group, interest) in self.interests.iter().enumerate() {
            let subscribe = interest.subscribe_in(&format!("workers-{group}"));
            let membership = Membership::new(Receipts::new(0, window_msgs));
            for index in group * members..(group + 1) * members {
                let member = Member::new(self.receiver(index), group as u32, Arc::clone(interest), membership.clone());
                builder.add_subscriber((self.flow.index, index as u32), &subscribe, Box::new(member))?;
            }
        }
        Ok(())
    }

    fn add_publisher(self, setup: &Setup, builder: &mut ClientsBuilder) -> Result<(), BenchError> {
        let line = if setup.speaks_nats {
            self.publish_line()
        } else {
            // A bare relay changes nothing, so it is sent what its subscribers expect.
            let line = self.interests[0].lines.get(0);
            line[..memchr::memrchr(b' ', line).expect("a length ends the line")].to_vec()
        };
        let (index, window_msgs) = (self.flow.index, self.window_msgs());
        let publisher = Publisher::new(self.flow, line, self.subjects.names, window_msgs, self.pacer);
        builder.add_publisher(index, b"", Box::new(publisher))
    }

    /// Of the first subject, up to its lengths.
    fn publish_line(&self) -> Vec<u8> {
        [self.flow.body.op_prefix().as_bytes(), b"PUB ", self.subjects.names.get(0)].concat()
    }

    fn window_msgs(&self) -> u64 {
        let body_len = self.flow.body.mean_len();
        let rotation_bytes: usize =
            self.interests.iter().map(|interest| interest.lines.count() * (interest.lines.width + body_len)).sum();
        // Messages that nobody subscribes to still occupy the server's input.
        let message_bytes = (rotation_bytes / self.subjects.names.count()).max(self.publish_line().len() + body_len);
        (self.window_bytes / message_bytes).max(1) as u64
    }
}
