//! The clients: one for each account on each server. They subscribe, publish, ask and answer at random.

use fastrand::Rng;

use super::estate::ACCOUNTS;
use super::ledger::{Ledger, Party, Publish, Subscription, Weather};
use super::network::Network;
use crate::sim::{Client, Event};

/// No queue group hears the last two, so that their messages can travel as runs.
pub const SUBJECTS: [&str; 6] = ["t.a", "t.b", "t.a.x", "t.b.x", "u.c", "u.d"];
const GROUP_FILTERS: [&str; 5] = ["t.a", "t.*", "t.>", "*.b", "t.*.x"];
const FILTERS: [&str; 8] = ["t.a", "t.*", "t.>", "*.b", "t.*.x", "u.c", "u.d", "u.*"];
const GROUPS: [&str; 2] = ["p", "q"];
const HEADERS: &str = "NATS/1.0\r\nKey: value\r\n\r\n";

pub struct Traffic {
    pub ledger: Ledger,
    pub weather: Weather,
    clients: Vec<Connected>,
    last_serial: usize,
    rng: Rng,
}

#[derive(Clone, Copy)]
struct Connected {
    party: Party,
    socket: usize,
}

impl Connected {
    fn socket(self, network: &mut Network) -> &mut Client {
        &mut network.servers[self.party.server].as_mut().unwrap().world.clients[self.socket]
    }
}

impl Traffic {
    pub fn new(rng: Rng) -> Self {
        Self { ledger: Ledger::default(), weather: Weather::Faults, clients: Vec::new(), last_serial: 0, rng }
    }

    pub fn handle_start(&mut self, network: &mut Network, server: usize) {
        ACCOUNTS.into_iter().for_each(|account| self.connect(network, server, account));
    }

    pub fn handle_crash(&mut self, server: usize) {
        self.forget(|party| party.server == server);
    }

    fn connect(&mut self, network: &mut Network, server: usize, account: &'static str) {
        let world = &mut network.servers[server].as_mut().unwrap().world;
        let socket = world.connect(&format!(r#","user":"{account}","pass":"pw""#));
        self.last_serial += 1;
        self.clients.push(Connected { party: Party { serial: self.last_serial, server, account }, socket });
    }

    fn forget(&mut self, is_gone: impl Fn(Party) -> bool) {
        self.clients.retain(|client| !is_gone(client.party));
        self.ledger.subscriptions.iter_mut().for_each(|sub| sub.has_ended |= is_gone(sub.party));
    }

    /// Has a client subscribe, unsubscribe or connect anew.
    pub fn churn(&mut self, network: &mut Network) {
        let Some(&client) = self.rng.choice(&self.clients) else { return };
        match self.rng.u8(..20) {
            0 => {
                client.socket(network).hang_up();
                self.forget(|party| party == client.party);
                self.connect(network, client.party.server, client.party.account);
            }
            1..8 => self.unsubscribe_one(network),
            _ => {
                let group = self.rng.choice(GROUPS).filter(|_| self.rng.bool());
                let filter = *self.rng.choice(if group.is_some() { &GROUP_FILTERS[..] } else { &FILTERS }).unwrap();
                self.subscribe(network, client, filter.into(), group);
            }
        }
    }

    fn subscribe(&mut self, network: &mut Network, client: Connected, filter: String, group: Option<&'static str>) {
        let sub = Subscription { party: client.party, filter, group, is_known: false, has_ended: false };
        client.socket(network).send(&format!("SUB {} {}\r\n", sub.key(), self.ledger.subscriptions.len()));
        self.ledger.subscriptions.push(sub);
    }

    pub fn unsubscribe_one(&mut self, network: &mut Network) {
        let live: Vec<_> = self.ledger.live().map(|(sid, _)| sid).collect();
        let Some(sid) = self.rng.choice(live) else { return };
        let sub = &mut self.ledger.subscriptions[sid];
        sub.has_ended = true;
        let client = self.clients.iter().find(|client| client.party == sub.party).unwrap();
        client.socket(network).send(&format!("UNSUB {sid}\r\n"));
    }

    /// Has a client send a request or a burst of messages.
    pub fn publish_some(&mut self, network: &mut Network) {
        let Some(&client) = self.rng.choice(&self.clients) else { return };
        let subject = self.rng.choice(SUBJECTS).unwrap();
        if self.rng.u8(..4) == 0 {
            return self.request(network, client, subject);
        }
        (0..self.rng.u8(1..6)).for_each(|_| self.publish(network, client, subject, None));
    }

    /// Has every client send a message to every subject, and one request.
    pub fn publish_everywhere(&mut self, network: &mut Network) {
        for client in self.clients.clone() {
            SUBJECTS.into_iter().for_each(|subject| self.publish(network, client, subject, None));
            let subject = self.rng.choice(SUBJECTS).unwrap();
            self.request(network, client, subject);
        }
    }

    /// The replies are owed although the request follows the subscription to its inbox at once.
    fn request(&mut self, network: &mut Network, client: Connected, subject: &str) {
        let sid = self.ledger.subscriptions.len();
        let inbox = format!("_INBOX.{sid}");
        self.subscribe(network, client, inbox.clone(), None);
        self.ledger.subscriptions[sid].is_known = true;
        self.publish(network, client, subject, Some(inbox));
    }

    fn publish(&mut self, network: &mut Network, client: Connected, subject: &str, reply: Option<String>) {
        let (party, weather, path_changes) = (client.party, self.weather, network.path_changes);
        let publish = Publish { party, subject: subject.into(), reply, is_reply: false, weather, path_changes };
        self.send(network, client, publish);
    }

    fn send(&mut self, network: &mut Network, client: Connected, publish: Publish) {
        let subjects = format!("{} {}", publish.subject, publish.reply.as_deref().unwrap_or_default());
        let (socket, subjects) = (client.socket(network), subjects.trim_end());
        match self.rng.u8(..100) {
            0 => socket.publish(subjects, self.ledger.note_publish(publish, &"x".repeat(self.rng.usize(..20_000)))),
            1..12 => {
                let body = self.ledger.note_publish(publish, HEADERS);
                socket.send(&format!("HPUB {subjects} {} {}\r\n{body}\r\n", HEADERS.len(), body.len()));
            }
            _ => socket.publish(subjects, self.ledger.note_publish(publish, "")),
        }
    }

    /// Judges what the clients have received, and answers requests and pings. Returns whether there was anything.
    pub fn receive(&mut self, network: &mut Network) -> bool {
        let mut has_news = false;
        for index in 0..self.clients.len() {
            let client = self.clients[index];
            let socket = client.socket(network);
            assert!(!socket.is_closed(), "{:?} was disconnected: {:?}", client.party, socket.events());
            if !socket.received.is_empty() {
                for event in socket.events() {
                    self.handle_event(network, client, event);
                    has_news = true;
                }
            }
        }
        has_news
    }

    fn handle_event(&mut self, network: &mut Network, client: Connected, event: Event) {
        let (party, path_changes) = (client.party, network.path_changes);
        match event {
            Event::Line(line) => {
                assert_eq!(line, "PING", "to {party:?}");
                client.socket(network).send("PONG\r\n");
            }
            Event::Msg { subject, sid, reply, body } => {
                let message = (&*subject, reply.as_deref(), &*body);
                let weather = self.ledger.note_delivery((party, sid.parse().unwrap()), message, path_changes);
                if let Some(subject) = reply {
                    let answer = Publish { party, subject, reply: None, is_reply: true, weather, path_changes };
                    self.send(network, client, answer);
                }
            }
        }
    }
}
