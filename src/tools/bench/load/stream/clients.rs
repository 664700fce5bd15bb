//! The connections of each JetStream load.

use std::sync::Arc;

use super::acks::Acks;
use super::getter::{Contents, Getter};
use super::publisher::StreamPublisher;
use super::puller::{Consumer, Puller};
use super::requests::{ID_PREFIX_BYTES, Order, Requests};
use super::sender::{Quota, Sender};
use super::{Stream, Streams, new_inbox, random_token};
use crate::tools::bench::BenchError;
use crate::tools::bench::load::Setup;
use crate::tools::bench::load::body::Body;
use crate::tools::bench::load::clients::{Clients, ClientsBuilder, TimedTo};
use crate::tools::bench::load::flow::{Flow, Purpose};
use crate::tools::bench::load::pacer::Pacer;
use crate::tools::bench::load::receipts::{Membership, Receipts};
use crate::tools::bench::load::role::Role;
use crate::tools::bench::load::role::subscriber::Receiver;
use crate::tools::bench::load::schedule::Schedule;
use crate::tools::bench::load::subjects::Rows;

/// Publishes in flight over all streams, while they are filled for a later measurement.
const FILL_IN_FLIGHT: u64 = 4000;
/// Gets in flight on each bucket, while it is read back.
const READ_BACK_IN_FLIGHT: u64 = 256;

fn subscribe(inbox: &str) -> String {
    format!("SUB {inbox}.* 1\r\n")
}

impl Streams<'_> {
    /// A connection for each stream, which stores its share of the scenario's messages, or a value for each key.
    pub(super) fn connect_fillers(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let (total, count) = (self.scenario.messages_filled(), self.streams.len() as u64);
        self.connect_senders(setup, self.streams.len(), |index, inbox| {
            let share = total / count + u64::from((index as u64) < total % count);
            Box::new(self.publisher(
                index,
                inbox,
                count as usize,
                FILL_IN_FLIGHT.div_ceil(count),
                Quota::Exactly(share),
            ))
        })
    }

    pub(super) fn connect_publishers(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let count = self.scenario.connections;
        self.connect_senders(setup, count, |index, inbox| {
            Box::new(self.publisher(
                index,
                inbox,
                count,
                self.scenario.in_flight,
                self.store_quota(setup, index, count),
            ))
        })
    }

    /// They get keys at random, for as long as the run lasts.
    pub(super) fn connect_getters(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let (scenario, subjects) = (self.scenario, self.direct_get_subjects());
        self.connect_senders(setup, scenario.connections, |index, inbox| {
            let quota = self.scheduled(setup, index, scenario.connections).unwrap_or(Quota::AtMost(u64::MAX));
            let requests = get_requests(&subjects[index % subjects.len()], inbox, scenario.in_flight)
                .in_order(Order::Scattered { salt: index as u64 }, scenario.subjects as u64);
            self.getter(index, inbox, Sender::new(index as u32, requests, scenario.in_flight, quota))
        })
    }

    /// A connection for each bucket, which gets each key once.
    pub(super) fn connect_read_back(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let subjects = self.direct_get_subjects();
        self.connect_senders(setup, self.streams.len(), |index, inbox| {
            let requests = get_requests(&subjects[index], inbox, READ_BACK_IN_FLIGHT);
            let quota = Quota::Exactly(self.scenario.subjects as u64);
            self.getter(index, inbox, Sender::new(index as u32, requests, READ_BACK_IN_FLIGHT, quota))
        })
    }

    /// The readers of streams that have been filled.
    pub(super) fn connect_readers(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let mut builder = ClientsBuilder::new(self.scenario, setup, TimedTo::Delivery);
        for (index, stream) in self.streams.iter().enumerate() {
            let (flow, total) = (self.flow(index), stream.stored());
            flow.set_total(total);
            self.add_pullers(&flow, total, setup, &mut builder)?;
        }
        Ok(builder.finish())
    }

    /// A publisher for each stream, and the readers that keep up with it.
    pub(super) fn connect_publishers_and_readers(&self, setup: &Setup) -> Result<Clients, BenchError> {
        let mut builder = ClientsBuilder::new(self.scenario, setup, TimedTo::Delivery);
        let (count, in_flight) = (self.streams.len(), self.scenario.in_flight);
        for index in 0..count {
            let (flow, inbox) = (self.flow(index), new_inbox());
            self.add_pullers(&flow, in_flight, setup, &mut builder)?;
            let publisher = self.publisher(index, &inbox, count, in_flight, self.store_quota(setup, index, count));
            builder.add_publisher(index as u32, subscribe(&inbox).as_bytes(), Box::new(publisher.read_by(flow)))?;
        }
        Ok(builder.finish())
    }

    /// `role` gets each connection's number and inbox.
    fn connect_senders(
        &self,
        setup: &Setup,
        count: usize,
        role: impl Fn(usize, &str) -> Box<dyn Role> + Sync,
    ) -> Result<Clients, BenchError> {
        let mut builder = ClientsBuilder::new(self.scenario, setup, TimedTo::Answer);
        builder.add_many(count, |index| {
            let inbox = new_inbox();
            (subscribe(&inbox), role(index, &inbox))
        })?;
        Ok(builder.finish())
    }

    /// Connections are dealt out to the streams in turn.
    fn stream_of(&self, connection: usize) -> &Stream {
        &self.streams[connection % self.streams.len()]
    }

    fn scheduled(&self, setup: &Setup, index: usize, count: usize) -> Option<Quota> {
        let schedule = Schedule::share_of(self.scenario, index, count)?;
        Some(Quota::Scheduled(Pacer::new(schedule, setup.grace_ns())))
    }

    /// Without a rate, each of `count` publishers gets an equal share of the room that is left in the store.
    fn store_quota(&self, setup: &Setup, index: usize, count: usize) -> Quota {
        let room = self.scenario.messages_max() - self.scenario.messages_filled();
        self.scheduled(setup, index, count).unwrap_or(Quota::AtMost(room / count as u64))
    }

    /// The one with this number among `count`.
    fn publisher(&self, index: usize, inbox: &str, count: usize, in_flight: u64, quota: Quota) -> StreamPublisher {
        let (scenario, stream) = (self.scenario, self.stream_of(index));
        let order =
            if scenario.kind.is_key_value() { Order::Scattered { salt: index as u64 } } else { Order::Rotation };
        let id_prefix = scenario.ids.then(|| random_token(ID_PREFIX_BYTES));
        let requests = Requests::new(Arc::clone(&stream.subjects), inbox, id_prefix, &self.body, in_flight)
            .in_order(order, stream.stored());
        let has_company = index % self.streams.len() + self.streams.len() < count;
        let acks = Acks::new(&stream.name, inbox, stream.stored());
        let acks = if has_company { acks.among_other_publishers() } else { acks };
        StreamPublisher::new(Sender::new(index as u32, requests, in_flight, quota), acks, Arc::clone(&stream.ledger))
    }

    fn direct_get_subjects(&self) -> Vec<Arc<Rows>> {
        let subjects = |it: &Stream| it.subjects.prefixed(format!("$JS.API.DIRECT.GET.{}.", it.name).as_bytes());
        self.streams.iter().map(subjects).map(Arc::new).collect()
    }

    fn getter(&self, index: usize, inbox: &str, sender: Sender) -> Box<dyn Role> {
        let Stream { subjects, ledger, .. } = self.stream_of(index);
        let contents =
            Contents { keys: Arc::clone(subjects), ledger: Arc::clone(ledger), body: Arc::clone(&self.body) };
        Box::new(Getter::new(sender, contents, inbox))
    }

    fn flow(&self, index: usize) -> Arc<Flow> {
        let purpose = if self.scenario.rate.is_some() { Purpose::Timed } else { Purpose::Counted };
        Arc::new(Flow::new(index as u32, purpose, Arc::clone(&self.body), self.scenario.subscribers))
    }

    /// The stream never gets more than `window` messages ahead of a consumer.
    fn add_pullers(
        &self,
        flow: &Arc<Flow>,
        window: u64,
        setup: &Setup,
        builder: &mut ClientsBuilder,
    ) -> Result<(), BenchError> {
        let (stream, members) = (self.stream_of(flow.index as usize), self.scenario.member_count() as u32);
        for number in 0..self.scenario.subscribers as u32 {
            let membership = (members > 1).then(|| Membership::new(Receipts::new(1, window)));
            for member in 0..members {
                let (inbox, index) = (new_inbox(), number * members + member);
                let consumer =
                    Consumer { stream, number, membership: membership.clone(), is_first_member: member == 0 };
                let receiver = Receiver { flow: Arc::clone(flow), index };
                let puller = Puller::new(self.scenario, consumer, receiver, &inbox, setup.timeout);
                builder.add_subscriber((flow.index, index), subscribe(&inbox).as_bytes(), Box::new(puller))?;
            }
        }
        Ok(())
    }
}

fn get_requests(subjects: &Arc<Rows>, inbox: &str, in_flight: u64) -> Requests {
    Requests::new(Arc::clone(subjects), inbox, None, &Body::plain(0), in_flight)
}
