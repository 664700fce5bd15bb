//! A member of a queue group. It accepts any of one publisher's messages that no other member has had, in order, on the
//! right subject and sid.

use std::sync::Arc;

use super::subscriber::Receiver;
use super::{Context, Role};
use crate::protocol::server_op::Message;
use crate::tools::bench::load::receipts::Membership;
use crate::tools::bench::load::subjects::Interest;
use crate::tools::bench::load::{Fault, stamp};

pub struct Member {
    receiver: Receiver,
    /// The group's number among the flow's subscribers.
    group: u32,
    interest: Arc<Interest>,
    membership: Membership,
}

impl Member {
    pub fn new(receiver: Receiver, group: u32, interest: Arc<Interest>, membership: Membership) -> Self {
        Self { receiver, group, interest, membership }
    }

    fn awaited(&self) -> u64 {
        self.receiver.flow.awaited(self.group)
    }
}

impl Role for Member {
    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        let seq = stamp::read_seq(message.payload)
            .ok_or_else(|| Fault::Damaged { expected: self.awaited(), part: "payload" })?;
        let line = self.interest.line_of(seq).ok_or(Fault::Damaged { expected: seq, part: "subject" })?;
        self.receiver.check(seq, line, message)?;
        self.membership.take(seq)?;
        self.receiver.accept(seq, message.payload, cx);
        Ok(())
    }

    fn end_read(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        let report = |oldest| self.receiver.flow.set_awaited(self.group, oldest);
        self.membership.end_read(|seq| self.interest.following(seq), report)
    }

    fn outstanding(&self) -> Option<Fault> {
        let expected = self.awaited();
        self.receiver.flow.total().is_none_or(|total| expected < total).then_some(Fault::Missing { expected })
    }
}
