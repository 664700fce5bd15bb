//! Holds all that a client hears to the model.
//!
//! A stream's outputs leave in order, so the order in which they arrive is the order in which things happened.

use std::time::Duration;

use super::{Conditions, Phase, SWEEP_TIME, Sent, Tester};
use crate::sim::crash::audit::{Confirmed, Found};
use crate::sim::crash::model::Model;
use crate::sim::crash::ops::{Answer, Delivery, Op, Received, code};
use crate::sim::crash::state::{Change, SLOTS, Serial};
use crate::sim::crash::wire;
use crate::sim::disk::SimDisk;

impl Tester {
    /// The broker has nothing to do, so it has carried out the requests that have no answer.
    pub fn handle_quiet(&mut self, now: Duration) {
        self.model.now = self.model.now.max(now);
        if let Some(last) = self.sent.iter().take_while(|sent| sent.op.is_silent()).last() {
            self.pass_silent(last.serial);
        }
    }

    pub fn receive(&mut self, received: Received, conditions: &Conditions, disk: &SimDisk) {
        if conditions.is_traced {
            println!("{:?} {} hears {received:?}", conditions.now, self.name);
        }
        self.model.now = self.model.now.max(conditions.now);
        match received {
            Received::Delivery(slot, delivery) => self.check_delivery(slot, &delivery),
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
                self.pass_silent(serial - 1);
                let sent = self.sent.pop_front().filter(|sent| sent.serial == serial);
                let sent = sent.unwrap_or_else(|| panic!("{} answered {serial} out of turn: {answer:?}", self.name));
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
        let last = self.sent.back().filter(|_| conditions.will_fail && conditions.has_failed)?;
        matches!(last.op, Op::Delete).then_some(last.serial)
    }

    fn pass_silent(&mut self, until: Serial) {
        let count = self.sent.partition_point(|sent| sent.serial <= until);
        for Sent { op, .. } in self.sent.drain(..count) {
            assert!(op.is_silent(), "{} passed over {op:?}", self.name);
            self.model.carry_out(&op);
        }
    }

    fn handle_audit_answer(&mut self, answer: Answer) {
        let Phase::Auditing(floor, stream) = &mut self.phase else { unreachable!("it has asked") };
        let consumers = match answer {
            Answer::Stream(view) => return *stream = Some(view),
            Answer::Consumers(consumers) => consumers,
            Answer::Refused(code::NO_STREAM) if self.sent.is_empty() => [None; SLOTS],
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
                code::NOT_DELETED if !description.contains("older copies") => self.model.carry_out(op),
                _ => return,
            }
            return self.confirmed.stream = self.model.journal.len();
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
        self.lost_seq.take_if(|_| matches!(op, Op::Delete));
        self.model.enforce_limits();
        if matches!(op, Op::Update(_) | Op::DeleteConsumer(_)) && !self.model.state.unneeded().is_empty() {
            self.resume_at = conditions.now + SWEEP_TIME;
            self.model.now = self.resume_at;
            self.model.sweep();
        }
    }

    fn check_delivery(&mut self, slot: usize, delivery: &Delivery) {
        let Some(pull) = &mut self.pulls[slot] else { panic!("{} delivered {delivery:?} unasked", self.name) };
        let (serial, seq) = (pull.serial, delivery.message.seq);
        pull.left -= 1;
        self.pulls[slot].take_if(|pull| pull.left == 0);
        self.pass_silent(serial);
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
            409 => self.sent.iter().any(|sent| matches!(sent.op, Op::Delete | Op::DeleteConsumer(_))),
            _ => status == 408,
        };
        assert!(is_right, "consumer {slot} of {} said {status}, and owes {:?}", self.name, self.model.owed(slot));
    }

    /// Whatever was in flight may have reached the disk before the write that failed, or with it.
    fn handle_stop(&mut self, serial: Serial, conditions: &Conditions) {
        assert!(conditions.has_failed && conditions.will_fail, "{} stopped though no write failed", self.name);
        if !matches!(std::mem::replace(&mut self.phase, Phase::Stopped), Phase::Stopped) {
            for Sent { op, .. } in &self.sent {
                self.model.carry_out(op);
                self.model.enforce_limits();
                self.model.sweep();
            }
        }
        self.sent.retain(|sent| sent.serial > serial);
    }
}
