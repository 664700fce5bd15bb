//! Opens a new inbox subscription and closes the one before it, on a schedule.

use std::io::Write;

use super::{Context, Role};
use crate::tools::bench::load::Fault;
use crate::tools::bench::load::schedule::Schedule;

/// A longer backlog goes out over several turns.
const PAIRS_PER_TURN_MAX: u64 = 1024;

pub struct Churner {
    inbox: String,
    schedule: Schedule,
    sid: u64,
    operations: Vec<u8>,
}

impl Churner {
    pub fn new(inbox: String, schedule: Schedule) -> Self {
        Self { inbox, schedule, sid: 0, operations: Vec::new() }
    }
}

impl Role for Churner {
    fn is_source(&self) -> bool {
        true
    }

    fn is_receiver(&self) -> bool {
        false
    }

    fn start(&mut self, cx: &mut Context) -> Result<(), Fault> {
        Ok(cx.output.send(format!("SUB {}.0 0\r\n", self.inbox).as_bytes())?)
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let now_ns = cx.clock.now_ns();
        if self.schedule.due_ns() > now_ns || now_ns >= cx.tally.measured_ns.end || !cx.output.is_drained() {
            return Ok(false);
        }
        self.operations.clear();
        let first = self.sid;
        while self.schedule.due_ns() <= now_ns && self.sid - first < PAIRS_PER_TURN_MAX {
            let (old, new) = (self.sid, self.sid + 1);
            write!(self.operations, "SUB {}.{new} {new}\r\nUNSUB {old}\r\n", self.inbox)
                .expect("a Vec takes every write");
            self.sid = new;
            self.schedule.advance();
        }
        cx.tally.counts.churn_pairs += self.sid - first;
        cx.output.send(&self.operations)?;
        Ok(true)
    }
}
