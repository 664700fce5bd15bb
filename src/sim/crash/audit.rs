//! Checks that a restarted stream is as it was at some moment of its last life, no earlier than what was confirmed.
//!
//! Each consumer's progress may be that of an earlier moment than the rest, and has a bound of its own.

use super::model::Model;
use super::ops::{ConsumerView, StreamView};
use super::state::{Change, Consumer, Progress, SLOTS, Serial, State};

/// How many of the journal's changes must have survived.
#[derive(Debug, Clone, Copy, Default)]
pub struct Confirmed {
    pub stream: usize,
    pub progress: [usize; SLOTS],
}

impl Confirmed {
    pub fn at(len: usize) -> Self {
        Self { stream: len, progress: [len; SLOTS] }
    }

    pub fn raised_to(self, len: usize) -> Self {
        Self { stream: self.stream.max(len), progress: self.progress.map(|own| own.max(len)) }
    }
}

#[derive(Debug)]
pub struct Found {
    pub stream: Option<StreamView>,
    pub consumers: [Option<ConsumerView>; SLOTS],
}

impl Found {
    fn has(&self, seq: u64) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.seqs.binary_search(&seq).is_ok())
    }
}

impl Model {
    /// Goes on from the state that was found. `damaged` is a message that may be missing from it.
    pub fn restart(&mut self, found: &Found, floor: Confirmed, damaged: Option<Serial>) {
        let consumers = std::array::from_fn(|slot| self.find_progress(found, slot, floor.progress[slot]));
        let test = |state: &State, next: Option<&Change>| {
            // If the next change brings it closer to what was found, it is enough to try that one.
            let is_passed_over = matches!(next, Some(Change::Progressed(..)))
                || matches!(next, Some(Change::Removed(seq) | Change::Evicted(seq)) if !found.has(*seq));
            let mut losses = [None].into_iter().chain(damaged.map(Some)).filter(|_| !is_passed_over);
            losses.find_map(|lost| self.restarted(state, found, &consumers, lost))
        };
        // A torn write may keep messages and not the evictions that they caused, which are then worked out afresh.
        let evictions =
            (floor.stream..self.journal.len()).filter(|&it| matches!(self.journal[it].1, Change::Evicted(_)));
        let state =
            [usize::MAX].into_iter().chain(evictions).find_map(|until| self.find_state(floor.stream, until, test));
        let Some(state) = state else { self.fail("the stream", found, floor.stream) };
        (self.base, self.state) = (state.clone(), state);
        self.journal.clear();
    }

    /// Offers each state from the floor on, with the change that followed it.
    fn find_state<T>(
        &self,
        floor: usize,
        evicts_until: usize,
        test: impl Fn(&State, Option<&Change>) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.base.clone();
        for (index, (_, change)) in self.journal.iter().enumerate() {
            if index >= floor
                && let Some(found) = test(&state, Some(change))
            {
                return Some(found);
            }
            if index < evicts_until || !matches!(change, Change::Evicted(_)) {
                state.apply(change);
            }
        }
        test(&state, None)
    }

    fn find_progress(&self, found: &Found, slot: usize, floor: usize) -> Option<Consumer> {
        let view = found.consumers[slot]?;
        let consumer = self.find_state(floor, usize::MAX, |state, _| {
            let consumer = state.consumers[slot].as_ref().filter(|it| {
                (it.config.version, it.delivered_seq, it.deliveries)
                    == (view.version, view.delivered_seq, view.deliveries)
            })?;
            let consumer = self.restarted_consumer(consumer.clone(), found);
            let counts = (consumer.pending.len(), consumer.num_redelivered());
            (counts == (view.num_ack_pending, view.num_redelivered)).then_some(consumer)
        });
        Some(consumer.unwrap_or_else(|| self.fail(&format!("the progress of consumer {slot}"), found, floor)))
    }

    /// What a consumer becomes once it has forgotten the messages that are gone, and its overdue timers have fired.
    fn restarted_consumer(&self, mut consumer: Consumer, found: &Found) -> Consumer {
        let gone: Vec<_> = consumer.unacked().filter(|&seq| !found.has(seq)).collect();
        gone.into_iter().for_each(|seq| consumer.advance(Progress::Settled(seq)));
        consumer.out_of_deliveries(self.epoch).into_iter().for_each(|seq| consumer.advance(Progress::Exhausted(seq)));
        consumer.pending.values_mut().for_each(|pending| pending.may_be_naked = true);
        consumer
    }

    /// What a state becomes once the broker has caught up with its limits, if that is what was found.
    fn restarted(
        &self,
        state: &State,
        found: &Found,
        consumers: &[Option<Consumer>; SLOTS],
        lost: Option<Serial>,
    ) -> Option<State> {
        let Some(config) = state.config.filter(|config| !config.is_in_memory) else {
            return found.stream.is_none().then(State::default);
        };
        let versions = |of: &[Option<Consumer>; SLOTS]| of.each_ref().map(|it| it.as_ref().map(|it| it.config.version));
        found.stream.as_ref().filter(|it| (it.version, it.last_seq) == (config.version, state.last_seq))?;
        if versions(&state.consumers) != versions(consumers) {
            return None;
        }
        let state = State { consumers: consumers.clone(), ..state.clone() };
        let mut model = Model { state, epoch: self.epoch, ..Model::default() };
        if let Some(serial) = lost {
            model.change(Change::Removed(model.state.seq_of(serial)?));
        }
        model.enforce_limits();
        model.sweep();
        let mut state = model.state;
        for slot in 0..SLOTS {
            let Some(mut consumer) = state.consumers[slot].take() else { continue };
            consumer.latest = state.latest(consumer.config.filter, consumer.latest_until);
            state.consumers[slot] = Some(consumer);
        }
        let is_it = (0..SLOTS).all(|slot| state.consumer_view(slot) == found.consumers[slot]);
        (is_it && state.view() == found.stream).then_some(state)
    }

    fn fail(&self, what: &str, found: &Found, floor: usize) -> ! {
        let confirmed = self.find_state(floor, usize::MAX, |state, _| {
            Some(Found { stream: state.view(), consumers: std::array::from_fn(|slot| state.consumer_view(slot)) })
        });
        let later: Vec<_> = self.journal[floor..].iter().map(|(_, change)| change).take(40).collect();
        panic!(
            "after the restart, {what} has lost something that was confirmed, or is as it never was\n\
             found:      {found:?}\nconfirmed:  {confirmed:?}\nand then:   {later:?}"
        )
    }
}
