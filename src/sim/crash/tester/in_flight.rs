//! The requests that a stream's clients have sent, and that the model has yet to carry out.
//!
//! Requests on one connection take effect in the order sent. Requests on different connections race, and their answers
//! show which won. Where the answers could not show that, the later request goes on the connection of the earlier one.

use std::collections::VecDeque;
use std::time::Duration;

use crate::sim::crash::ops::Op;
use crate::sim::crash::state::Serial;

pub struct Sent {
    pub serial: Serial,
    pub op: Op,
    pub at: Duration,
    pub connection: usize,
    /// The request follows all earlier ones, and no other is sent until it has been answered.
    pub is_barrier: bool,
}

/// In the order sent.
#[derive(Default)]
pub struct InFlight(VecDeque<Sent>);

fn must_follow(op: &Op, earlier: &Op) -> bool {
    match (op, earlier) {
        // Only a later answer on the same connection shows when an unconfirmed ack took effect.
        (Op::Ack { is_confirmed: false, .. }, _) | (_, Op::Ack { is_confirmed: false, .. }) => true,
        // An ack of many messages takes several turns, between which a pull that had overtaken it would be served.
        (Op::Pull { .. }, Op::Ack { .. }) => true,
        // Nobody answers an ack or a pull for a consumer that has gone.
        (Op::DeleteConsumer(deleted), Op::Ack { slot, .. } | Op::Pull { slot, .. }) => deleted == slot,
        _ => false,
    }
}

impl InFlight {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sent> {
        self.0.iter()
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.0.iter().map(|sent| &sent.op)
    }

    pub fn last(&self) -> Option<&Sent> {
        self.0.back()
    }

    pub fn push(&mut self, sent: Sent) {
        self.0.push_back(sent);
    }

    /// The connection for a request: `preferred`, unless it must follow others. `None` if those are on several.
    pub fn connection_for(&self, op: &Op, is_barrier: bool, preferred: usize) -> Option<usize> {
        let earlier = self.0.iter().filter(|earlier| is_barrier || must_follow(op, &earlier.op));
        let mut connections = earlier.map(|earlier| earlier.connection);
        let first = connections.next().unwrap_or(preferred);
        connections.all(|other| other == first).then_some(first)
    }

    /// Takes a request and the earlier ones on its connection, oldest first. Takes none if it is not in flight.
    pub fn take_through(&mut self, serial: Serial) -> Vec<Sent> {
        let Some(last) = self.0.iter().position(|sent| sent.serial == serial) else { return Vec::new() };
        let connection = self.0[last].connection;
        let (taken, others): (Vec<_>, Vec<_>) = self.0.drain(..=last).partition(|sent| sent.connection == connection);
        others.into_iter().rev().for_each(|sent| self.0.push_front(sent));
        taken
    }

    pub fn restart_timeouts(&mut self, now: Duration) {
        self.0.iter_mut().for_each(|sent| sent.at = now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::crash::ops::AckKind;

    /// Their serials count from 1.
    fn in_flight(requests: impl IntoIterator<Item = (usize, Op)>) -> InFlight {
        let sent = |((connection, op), serial)| Sent { serial, op, at: Duration::ZERO, connection, is_barrier: false };
        InFlight(requests.into_iter().zip(1..).map(sent).collect())
    }

    #[test]
    fn requests_race_unless_their_order_would_not_show() {
        let ack = |is_confirmed| Op::Ack { slot: 0, seq: 1, kind: AckKind::Ack, is_confirmed };
        let spread = in_flight([(0, Op::Info), (1, ack(true))]);
        assert_eq!(spread.connection_for(&Op::Info, false, 2), Some(2));
        assert_eq!(spread.connection_for(&Op::DeleteConsumer(0), false, 2), Some(1));
        assert_eq!(spread.connection_for(&Op::DeleteConsumer(1), false, 2), Some(2));
        assert_eq!(spread.connection_for(&ack(false), false, 2), None);
        assert_eq!(spread.connection_for(&Op::Delete, true, 2), None);
        assert_eq!(in_flight([(1, ack(false))]).connection_for(&Op::Info, false, 2), Some(1));
    }

    #[test]
    fn an_answer_says_nothing_of_other_connections() {
        let mut requests = in_flight([0, 1, 2, 1, 1].map(|connection| (connection, Op::Info)));
        assert!(requests.take_through(4).iter().map(|sent| sent.serial).eq([2, 4]));
        assert!(requests.take_through(2).is_empty());
        assert!(requests.iter().map(|sent| sent.serial).eq([1, 3, 5]));
    }
}
