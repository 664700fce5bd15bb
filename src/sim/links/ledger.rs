//! What was published and subscribed to, and the promises that each delivery must keep.
//!
//! One exception is the protocol's own. A leaf node or a gateway that dials again may reach another server, while
//! messages are still on their way along the old path. Those may come late, or by both paths. A queue group still gets
//! them once at most, and routes have no exception.

use std::collections::HashMap;

use crate::subject::matches_naively;

/// Who has subscribed or published. A client that connects again is another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Party {
    pub serial: usize,
    pub server: usize,
    pub account: &'static str,
}

#[derive(Debug)]
pub struct Subscription {
    pub party: Party,
    pub filter: String,
    pub group: Option<&'static str>,
    /// Every server has had the time to learn of it, or need not.
    pub is_known: bool,
    pub has_ended: bool,
}

#[derive(Debug)]
pub struct Publish {
    pub party: Party,
    pub subject: String,
    pub reply: Option<String>,
    pub is_reply: bool,
    pub weather: Weather,
    /// The network's count when it was published.
    pub path_changes: u64,
}

/// What else goes on while a message is under way, which decides what is owed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Weather {
    /// It may be lost.
    Faults,
    /// Each plain subscription that is known, and stays, gets it.
    Churn,
    /// So does each queue group, in order.
    Calm,
}

struct Message {
    publish: Publish,
    body: String,
    /// Subscriptions.
    owed_to: Vec<usize>,
    received_by: Vec<usize>,
}

#[derive(Default)]
pub struct Ledger {
    /// By sid.
    pub subscriptions: Vec<Subscription>,
    /// By the number that ends the body.
    messages: Vec<Message>,
    /// By publisher and receiver.
    last_received: HashMap<(Party, Party), usize>,
    /// Deliveries on another server than the publisher's, by [`Weather`].
    pub crossings: [usize; 3],
}

impl Subscription {
    pub fn wants(&self, account: &str, subject: &str) -> bool {
        self.party.account == account && matches_naively(self.filter.as_bytes(), subject.as_bytes())
    }

    pub fn key(&self) -> String {
        self.group.map_or_else(|| self.filter.clone(), |group| format!("{} {group}", self.filter))
    }
}

impl Ledger {
    pub fn live(&self) -> impl Iterator<Item = (usize, &Subscription)> {
        self.subscriptions.iter().enumerate().filter(|(_, sub)| !sub.has_ended)
    }

    /// Returns the body to send, which begins with `start`.
    pub fn note_publish(&mut self, publish: Publish, start: &str) -> &str {
        let is_owed = |sub: &Subscription| {
            let is_promised =
                publish.weather == Weather::Calm || publish.weather == Weather::Churn && sub.group.is_none();
            is_promised && sub.is_known && sub.wants(publish.party.account, &publish.subject)
        };
        let owed_to = self.live().filter(|(_, sub)| is_owed(sub)).map(|(sid, _)| sid).collect();
        let body = format!("{start}#{}", self.messages.len());
        self.messages.push(Message { publish, body, owed_to, received_by: Vec::new() });
        &self.messages.last().unwrap().body
    }

    /// Returns the weather for a reply to it.
    pub fn note_delivery(
        &mut self,
        (party, sid): (Party, usize),
        (subject, reply, body): (&str, Option<&str>, &str),
        path_changes: u64,
    ) -> Weather {
        let number: usize = body.rsplit('#').next().unwrap().parse().unwrap();
        let (sub, Message { publish, body: sent, received_by, .. }) =
            (&self.subscriptions[sid], &mut self.messages[number]);
        let case = || format!("#{number} {publish:?} to {sid} {sub:?}");
        assert_eq!((subject, reply, body), (&*publish.subject, publish.reply.as_deref(), &**sent), "{}", case());
        assert!(sub.party == party && sub.wants(publish.party.account, subject), "unwanted: {}", case());
        let has_kept_path = publish.path_changes == path_changes;
        if sub.group.is_some() {
            let other = received_by.iter().map(|&sid| &self.subscriptions[sid]).find(|other| other.group == sub.group);
            assert!(other.is_none(), "a second member after {other:?}: {}", case());
        } else {
            assert!(!has_kept_path || !received_by.contains(&sid), "a duplicate: {}", case());
        }
        // A reply to another cluster takes a path of its own, as does a message whose queue member has gone.
        if !publish.is_reply && (sub.group.is_none() || publish.weather == Weather::Calm) {
            let last = self.last_received.entry((publish.party, party)).or_default();
            assert!(!has_kept_path || *last <= number, "overtaken by #{last}: {}", case());
            *last = number.max(*last);
        }
        received_by.push(sid);
        self.crossings[publish.weather as usize] += usize::from(party.server != publish.party.server);
        // A request that has gone round a departed queue member may have overtaken the interest in its inbox.
        if publish.weather == Weather::Churn && sub.group.is_some() { Weather::Faults } else { publish.weather }
    }

    /// Call when nothing is under way.
    pub fn assert_nothing_is_owed(&mut self) {
        for (number, Message { publish, owed_to, received_by, .. }) in self.messages.iter_mut().enumerate() {
            for sid in owed_to.drain(..) {
                let sub = &self.subscriptions[sid];
                let serves = |&other: &usize| {
                    other == sid || sub.group.is_some() && self.subscriptions[other].group == sub.group
                };
                assert!(
                    sub.has_ended || received_by.iter().any(serves),
                    "lost: #{number} {publish:?} to {sid} {sub:?}"
                );
            }
        }
    }
}
