//! Checks all that a stream's clients receive against the model.
//!
//! A stream's outputs leave in order, so the order in which they arrive is the order in which things happened.

use std::time::Duration;

use super::in_flight::Sent;
use super::{Conditions, Phase, Tester};
use crate::sim::crash::audit::{Confirmed, Found};
use crate::sim::crash::model::Model;
use crate::sim::crash::ops::{Answer, Delivery, Op, Received, code};
use crate::sim::crash::state::{Change, SLOTS, Serial};
use crate::sim::crash::stats::{Stats, event};
use crate::sim::crash::wire;
use crate::sim::disk::SimDisk;

impl Tester {
    /// The broker has nothing to do, so it has carried out the requests that have no answer.
    pub fn handle_quiet(&mut self, now: Duration) {
        self.model.now = self.model.now.max(now);
        if let Some(last) = self.in_flight.iter().take_while(|sent| sent.op.is_silent()).last() {
            self.pass_silent(last.serial);
        }
    }

    pub fn receive(&mut self, received: Received, conditions: &Conditions, disk: &SimDisk, stats: &mut Stats) {
        if conditions.is_traced {
            println!("{:?} {} receives {received:?}", conditions.now, self.name);
        }
        self.model.now = self.model.now.max(conditions.now);
        self.active_at = conditions.now;
        match received {
            Received::Delivery(slot, delivery) => {
                stats.count(event::PUSH, usize::from(self.pulls[slot].is_none()));
                self.check_delivery(slot, &delivery);
            }
            Received::Answer(serial, Answer::Status(status), _) => self.check_end_of_pull(serial, status),
            Received::Answer(serial, Answer::Stopped, _) => self.handle_stop(serial, conditions),
            // A stream that has stopped can still be deleted, and then says so to those who were waiting for its commit.
            Received::Answer(serial, Answer::Refused(code::NO_STREAM), _) if self.deletion(conditions).is_some() => {
                self.handle_stop(serial, conditions);
            }
            Received::Answer(serial, Answer::Done, _) if self.deletion(conditions) == Some(serial) => {
                self.handle_stop(serial, conditions);
                (self.phase, self.confirmed, self.lost_seq) =
                    (Phase::Working, Confirmed::at(self.model.journal.len()), None);
            }
            Received::Answer(serial, answer, lost) => {
                assert!(!self.has_stopped_stream(), "{} went on after a failed write: {answer:?}", self.name);
                let mut taken = self.in_flight.take_through(serial);
                let sent = taken.pop();
                let sent = sent.unwrap_or_else(|| panic!("{} answered {serial} out of turn: {answer:?}", self.name));
                self.carry_out_silent(taken);
                self.count_coverage(&sent, &answer, stats);
                if self.is_auditing() {
                    return self.handle_audit_answer(answer);
                }
                self.check_answer(&sent, &answer, conditions, disk);
                let is_unreported =
                    matches!(answer, Answer::Stream(_)) && self.lost_seq.is_some_and(|it| !lost.contains(&it));
                assert!(!is_unreported, "{} reports {lost:?} as lost, not {:?}", self.name, self.lost_seq);
            }
        }
    }

    /// The request in flight to delete a stream that may have stopped.
    fn deletion(&self, conditions: &Conditions) -> Option<Serial> {
        let last = self.in_flight.last().filter(|_| conditions.will_fail && conditions.has_failed)?;
        matches!(last.op, Op::Delete).then_some(last.serial)
    }

    fn count_coverage(&self, sent: &Sent, answer: &Answer, stats: &mut Stats) {
        let has_overtaken = self.in_flight.iter().any(|other| other.serial < sent.serial && !other.op.is_silent());
        stats.count(event::OVERTAKING, has_overtaken.into());
        match (&sent.op, answer) {
            (Op::Update(_), Answer::Done) => stats.count(event::STREAM_UPDATE, 1),
            (Op::PutConsumer(slot, new), Answer::Consumer(_)) => {
                let Some(old) = &self.model.state.consumers[*slot] else { return };
                stats
                    .count(if old.config.filter == new.filter { event::CONSUMER_UPDATE } else { event::NEW_FILTER }, 1);
            }
            _ => {}
        }
    }

    /// A request that has no answer has been carried out, and so have the earlier ones on its connection.
    fn pass_silent(&mut self, serial: Serial) {
        let taken = self.in_flight.take_through(serial);
        self.carry_out_silent(taken);
    }

    fn carry_out_silent(&mut self, requests: Vec<Sent>) {
        for Sent { op, .. } in requests {
            assert!(op.is_silent(), "{} passed over {op:?}", self.name);
            self.model.carry_out(&op);
        }
    }

    fn handle_audit_answer(&mut self, answer: Answer) {
        let Phase::Auditing(floor, stream) = &mut self.phase else { unreachable!("it has asked") };
        let consumers = match answer {
            Answer::Stream(view) => return *stream = Some(view),
            Answer::Consumers(consumers) => consumers,
            Answer::Refused(code::NO_STREAM) if self.in_flight.is_empty() => [None; SLOTS],
            Answer::Refused(code::NO_STREAM) => return,
            other => panic!("after the restart, {} answered {other:?}", self.name),
        };
        self.model.restart(&Found { stream: stream.take(), consumers }, *floor, self.damaged);
        self.model.state.ids.retain(|id, _| self.workload.ids.contains(id));
        (self.phase, self.damaged) = (Phase::Working, self.damaged.filter(|_| self.damaged_seq().is_some()));
        self.plan_to_read(usize::from(self.damaged.is_none()));
    }

    /// Whether a check passes, if need be with the damaged message lost.
    fn holds(&mut self, check: impl Fn(&Model) -> bool) -> bool {
        if check(&self.model) {
            return true;
        }
        let Some(seq) = self.damaged_seq() else { return false };
        self.model.change(Change::Removed(seq));
        self.lost_seq = Some(seq);
        check(&self.model)
    }

    fn check_answer(&mut self, Sent { op, at, .. }: &Sent, answer: &Answer, conditions: &Conditions, disk: &SimDisk) {
        if let Answer::DiskError(code, description) = answer {
            let is_excused = conditions.has_failed || conditions.full_until.is_some_and(|until| *at <= until);
            assert!(is_excused, "{} refused {op:?} though the disk is well: {description}", self.name);
            match *code {
                // A crash may come before it has cleared up.
                code::NOT_CREATED => [op, &Op::Delete].into_iter().for_each(|op| self.model.carry_out(op)),
                // An erasure that cannot get rid of other copies is refused before it removes the message.
                code::NOT_DELETED if !description.contains("cannot be removed") => self.model.carry_out(op),
                _ => return,
            }
            return self.confirmed.stream = self.model.journal.len();
        }
        // The answer to a new filter may come before or after the removal of what only the old filter kept.
        if let Op::PutConsumer(slot, _) = op
            && self.model.state.consumers[*slot].is_some()
            && self.model.expect(op) != *answer
        {
            self.model.carry_out(op);
            self.model.sweep();
        }
        let is_right = self.holds(|model| model.expect(op) == *answer);
        assert!(is_right, "{} answered {op:?}\nwith {answer:?}\nnot  {:?}", self.name, self.model.expect(op));
        if let (Op::Remove { seq, erases: true }, Answer::Done) = (op, answer) {
            let tag = wire::tag(self.model.state.messages[seq].0.serial);
            assert!(!disk.device().now.holds(tag.as_bytes()), "{} erased {seq}, and it is still on disk", self.name);
        }
        self.model.carry_out(op);
        let len = self.model.journal.len();
        match op {
            Op::Publish(_) if !matches!(answer, Answer::Stored(_)) => {}
            Op::Publish(_) | Op::Get { is_direct: true, .. } => self.confirmed.stream = len,
            Op::Ack { slot, .. } => (self.confirmed.stream, self.confirmed.progress[*slot]) = (len, len),
            _ => self.confirmed = Confirmed::at(len),
        }
        match op {
            Op::Delete => self.lost_seq = None,
            Op::Update(_) | Op::PutConsumer(..) | Op::DeleteConsumer(_) => self.model.sweep(),
            Op::Unsubscribe(slot) => self.subscribers[*slot] = None,
            _ => {}
        }
        self.model.enforce_limits();
    }

    fn check_delivery(&mut self, slot: usize, delivery: &Delivery) {
        if let Some(pull) = &mut self.pulls[slot] {
            let serial = pull.serial;
            pull.left -= 1;
            self.pulls[slot].take_if(|pull| pull.left == 0);
            self.pass_silent(serial);
        } else {
            let is_bound = self.subscribers[slot].is_some() && self.model.state.consumer(slot).config.is_push;
            assert!(is_bound, "consumer {slot} of {} delivered {delivery:?} unasked", self.name);
        }
        let seq = delivery.message.seq;
        let is_right = self.holds(|model| model.expect_delivery(slot, seq).as_ref() == Some(delivery));
        let expected = || (self.model.expect_delivery(slot, seq), self.model.owed(slot));
        assert!(is_right, "consumer {slot} of {} delivered {delivery:?}\nnot {:?}", self.name, expected());
        self.model.deliver(slot, seq);
    }

    fn check_end_of_pull(&mut self, serial: Serial, status: u16) {
        let slot = self.pulls.iter_mut().position(|pull| pull.take_if(|pull| pull.serial == serial).is_some());
        let slot = slot.unwrap_or_else(|| panic!("{} ended pull {serial}, which was not open", self.name));
        self.pass_silent(serial);
        let is_right = match status {
            404 => self.holds(|model| model.owed(slot).is_none()),
            409 => self.in_flight.ops().any(|op| matches!(op, Op::Delete | Op::DeleteConsumer(_))),
            _ => status == 408,
        };
        assert!(is_right, "consumer {slot} of {} said {status}, and owes {:?}", self.name, self.model.owed(slot));
    }

    /// Whatever was in flight may have reached the disk before the write that failed, or with it.
    fn handle_stop(&mut self, serial: Serial, conditions: &Conditions) {
        assert!(conditions.has_failed && conditions.will_fail, "{} stopped though no write failed", self.name);
        if !matches!(std::mem::replace(&mut self.phase, Phase::Stopped), Phase::Stopped) {
            for op in self.in_flight.ops() {
                self.model.carry_out(op);
                self.model.enforce_limits();
                self.model.sweep();
            }
        }
        self.in_flight.take_through(serial);
    }
}
