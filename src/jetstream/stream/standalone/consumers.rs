//! The consumers of a stream that is being imported.

use super::{StandaloneError, StandaloneStream};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::{ConsumerConfig, ConsumerDefaults, DeliverPolicy};
use crate::jetstream::archive::{Pair, progress_at};
use crate::jetstream::consumer::{Consumer, Progress};
use crate::store::{Found, cost};

pub struct ConsumerView<'a> {
    pub config: &'a ConsumerConfig,
    pub created: Timestamp,
    /// How many deliveries the consumer has made.
    pub deliveries: u64,
    /// How many of those are below its ack floor.
    pub settled: u64,
}

/// Where a consumer is to carry on.
pub enum ConsumerStart {
    Exact(Box<Progress>),
    /// Nothing is pending.
    Settled {
        delivered: Pair,
        floor: Pair,
    },
    /// The consumer delivers everything above its ack floor again.
    AtFloor(Pair),
}

/// A consumer that has been taken out of its stream.
pub struct RemovedConsumer(Consumer);

impl StandaloneStream<'_> {
    pub fn consumers(&self) -> impl Iterator<Item = ConsumerView<'_>> {
        self.state.consumers().iter().map(|consumer| ConsumerView {
            config: consumer.config(),
            created: consumer.created(),
            deliveries: consumer.progress().delivered.consumer_seq.0,
            settled: consumer.progress().floor.consumer_seq.0,
        })
    }

    /// Adds a consumer, in place of any of its name.
    pub fn put_consumer(
        &mut self,
        (config, created): (ConsumerConfig, Timestamp),
        start_at: ConsumerStart,
    ) -> Result<(), StandaloneError> {
        // Times do not say what the stream held when the consumer began if they are a mirror's origin's, or if a restore
        // has given the stream and its consumers new creation times.
        let oldest = self.finish(|Self { state, .. }| Ok(state.store().first_from(StreamSeq::NONE)?))?;
        let is_restored = oldest.is_some_and(|oldest| oldest.entry.time < self.created());
        let has_own_times = self.config().mirror.is_none() && !is_restored;
        let at_creation = self.finish(|Self { state, .. }| Ok(state.store().seq_from_time(created)?))?;
        let is_latest = has_own_times && config.deliver_policy == DeliverPolicy::LastPerSubject;
        let latest_until = if is_latest { at_creation.previous() } else { StreamSeq::NONE };
        let consumer = Consumer::new(&self.config().name, config, created, latest_until);
        let progress = match start_at {
            ConsumerStart::Exact(progress) => *progress,
            ConsumerStart::Settled { delivered, floor } => progress_at(delivered, floor),
            ConsumerStart::AtFloor(mut floor) => {
                // A server may give the floor as 0 until the first ack, wherever the consumer began.
                if floor.stream_seq == 0 {
                    floor.stream_seq =
                        self.start_of(&consumer, Some(at_creation).filter(|_| has_own_times))?.previous().0;
                }
                progress_at(floor, floor)
            }
        };
        self.load_consumer(consumer.with_progress(progress))
    }

    /// At or before the first message that the consumer delivered.
    fn start_of(&mut self, consumer: &Consumer, at_creation: Option<StreamSeq>) -> Result<StreamSeq, StandaloneError> {
        let (config, filter) = (consumer.config(), consumer.filter());
        let (mut next, mut last) = (StreamSeq::NONE, None);
        self.finish(|Self { state, .. }| match (config.deliver_policy, at_creation) {
            (DeliverPolicy::ByStartSequence, _) => Ok(StreamSeq(config.opt_start_seq)),
            (DeliverPolicy::ByStartTime, _) => {
                Ok(state.store().seq_from_time(config.opt_start_time.unwrap_or_default().0)?)
            }
            (DeliverPolicy::New, Some(end)) => Ok(end),
            (DeliverPolicy::Last, Some(end)) => {
                while let Some(Found { entry, .. }) =
                    state.store().first_from(next)?.filter(|found| found.entry.seq < end)
                {
                    state.store().spend(cost::MATCH)?;
                    last = filter.matches(state.store().subject(entry.subject)).then_some(entry.seq).or(last);
                    next = entry.seq.next();
                }
                Ok(last.unwrap_or(end))
            }
            _ => Ok(StreamSeq::NONE),
        })
    }

    pub fn remove_consumer(&mut self, name: &str) -> Option<RemovedConsumer> {
        let id = self.state.consumers().find(name.as_bytes())?;
        Some(RemovedConsumer(self.state.delete_consumer(id, None)))
    }

    pub fn put_back(&mut self, RemovedConsumer(consumer): RemovedConsumer) -> Result<(), StandaloneError> {
        self.load_consumer(consumer)
    }

    fn load_consumer(&mut self, consumer: Consumer) -> Result<(), StandaloneError> {
        let defaults = ConsumerDefaults { consumers_max: None, ..ConsumerDefaults::default() };
        self.loader().load_consumer(consumer, &defaults).map_err(|error| StandaloneError(error.description.into()))
    }
}
