//! Publishes to a stream, and enters the acknowledgements in its ledger.

use std::sync::Arc;

use super::acks::Acks;
use super::ledger::{Acked, Ledger, Published};
use super::requests::Order;
use super::sender::Sender;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::Fault;
use crate::tools::bench::load::flow::Flow;
use crate::tools::bench::load::role::{Context, Role};

pub struct StreamPublisher {
    sender: Sender,
    acks: Acks,
    account: Account,
    /// Present if consumers read along. They count the messages then, and each is in flight until all have it.
    flow: Option<Arc<Flow>>,
}

/// One publisher's part of a ledger.
struct Account {
    ledger: Arc<Ledger>,
    order: Order,
    acked: Acked,
}

impl Account {
    #[inline(always)]
    fn add(&mut self, number: u64, seq: u64) {
        self.acked.add(seq);
        if self.ledger.key_count() > 0 {
            self.ledger.note_put(self.order.index(number, self.ledger.key_count()), seq, number);
        }
    }
}

impl StreamPublisher {
    pub fn new(sender: Sender, acks: Acks, ledger: Arc<Ledger>) -> Self {
        let account = Account { ledger, order: sender.requests().order(), acked: Acked::default() };
        Self { sender, acks, account, flow: None }
    }

    pub fn read_by(self, flow: Arc<Flow>) -> Self {
        Self { sender: self.sender.timed_to_delivery(), flow: Some(flow), ..self }
    }

    fn count_acks(&mut self, cx: &mut Context) {
        if self.flow.is_none() {
            cx.tally.counts.delivered += self.acks.count() - self.sender.answered();
        }
        self.sender.handle_answers(self.acks.count(), cx);
    }

    fn tell_total(&self) {
        if let Some((flow, last)) = self.flow.as_ref().zip(self.sender.last()) {
            flow.set_total(last);
        }
    }
}

impl Role for StreamPublisher {
    fn is_source(&self) -> bool {
        true
    }

    fn is_receiver(&self) -> bool {
        self.flow.is_none()
    }

    fn is_task(&self) -> bool {
        self.sender.is_task()
    }

    fn wake_ns(&self) -> u64 {
        self.sender.wake_ns()
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let read = self.flow.as_ref().map_or(u64::MAX, |flow| flow.oldest_awaited());
        let has_sent = self.sender.send(self.acks.count().min(read), cx)?;
        self.tell_total();
        Ok(has_sent)
    }

    fn take_expected(&mut self, input: &[u8], _cx: &mut Context) -> usize {
        self.acks.take_expected(input, self.sender.requests().made(), |number, seq| self.account.add(number, seq))
    }

    fn handle_message(&mut self, message: &Message, _cx: &mut Context) -> Result<(), Fault> {
        self.acks.handle(message, self.sender.requests().made())?;
        self.account.add(self.acks.count(), self.acks.last_seq());
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.count_acks(cx);
        Ok(())
    }

    fn stop(&mut self) {
        self.sender.stop();
        self.tell_total();
    }

    fn close(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        let (mut acked, requests) = (std::mem::take(&mut self.account.acked), self.sender.requests());
        acked.newest = (acked.count > 0).then(|| Published {
            seq: self.acks.last_seq(),
            number: self.acks.count(),
            subject: requests.subject(self.acks.count()).into(),
            id_prefix: requests.id_prefix().map(String::from),
        });
        self.account.ledger.enter(acked);
        Ok(())
    }

    fn outstanding(&self) -> Option<Fault> {
        (!self.sender.is_settled()).then_some(Fault::Unacknowledged { expected: self.acks.count() + 1 })
    }
}
