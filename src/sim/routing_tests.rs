//! The promises about order, barriers, counts and loss, checked from what random clients saw.
//!
//! A client knows only when it sent something and when a `PONG` confirmed it, so those two moments are all that the
//! checks use. The clock stands still: nothing here may depend on a timer.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{Event, World, seeds};
use crate::config::Limits;
use crate::subject::matches_naively;

const NEVER: usize = usize::MAX;
const CLIENTS: usize = 7;
/// These two subscribe once and stay, so that their groups always have a member.
const ANCHORS: usize = 2;
/// No queue group hears the last two, so that their messages can travel as runs.
const SUBJECTS: [&str; 6] = ["t.a", "t.b", "t.a.x", "t.b.x", "u.c", "u.d"];
const FILTERS: [&str; 9] = ["t.a", "t.*", "t.>", "*.b", "t.*.x", "*.*.x", "u.c", "u.d", "u.*"];
/// Members of the first come and go. The second has only the anchors, so its messages keep their order.
const GROUPS: [&str; 2] = ["restless", "steady"];

/// When an operation was sent, and when a later `PING` of the same client was answered.
#[derive(Clone, Copy)]
struct Span {
    sent: usize,
    confirmed: usize,
}

struct Publish {
    client: usize,
    subject: &'static str,
    span: usize,
}

struct Sub {
    client: usize,
    filter: &'static str,
    group: Option<&'static str>,
    max: Option<usize>,
    span: usize,
    ended: Option<usize>,
    got: Vec<usize>,
}

enum Seen {
    Message { publish: usize, sub: usize },
    Pong { ping_sent: usize },
}

#[derive(Default)]
struct History {
    unconfirmed: Vec<usize>,
    pings: VecDeque<(usize, Vec<usize>)>,
    seen: Vec<Seen>,
}

struct Run {
    world: World,
    moment: usize,
    spans: Vec<Span>,
    publishes: Vec<Publish>,
    subs: Vec<Sub>,
    histories: Vec<History>,
    /// For each request, how many answers it got.
    answers: Vec<usize>,
    is_serving: bool,
}

/// Every third client has echo off. The anchors never publish.
fn has_echo(client: usize) -> bool {
    client % 3 != 2
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed, 2 + seed as usize % 3, Limits::default());
        (0..CLIENTS)
            .for_each(|client| _ = world.connect(&format!(",\"no_responders\":true,\"echo\":{}", has_echo(client))));
        let histories = (0..CLIENTS).map(|_| History::default()).collect();
        let mut run = Self {
            world,
            moment: 0,
            spans: vec![],
            publishes: vec![],
            subs: vec![],
            histories,
            answers: vec![],
            is_serving: false,
        };
        for anchor in 0..ANCHORS {
            GROUPS.into_iter().for_each(|group| run.subscribe(anchor, "t.>", Some(group), None));
            run.world.clients[anchor].send("SUB service pool service\r\n");
        }
        run.world.settle();
        run
    }

    fn span(&mut self, client: usize) -> usize {
        self.moment += 1;
        self.spans.push(Span { sent: self.moment, confirmed: NEVER });
        self.histories[client].unconfirmed.push(self.spans.len() - 1);
        self.spans.len() - 1
    }

    fn subscribe(&mut self, client: usize, filter: &'static str, group: Option<&'static str>, max: Option<usize>) {
        let (sid, span) = (self.subs.len(), self.span(client));
        self.world.clients[client].send(&format!("SUB {filter} {} {sid}\r\n", group.unwrap_or("")));
        if let Some(max) = max {
            self.world.clients[client].send(&format!("UNSUB {sid} {max}\r\n"));
        }
        self.subs.push(Sub { client, filter, group, max, span, ended: None, got: vec![] });
    }

    fn publish(&mut self, client: usize, subject: &'static str) {
        let padding = if self.world.rng.u8(..25) == 0 { 9000 } else { self.world.rng.usize(..40) };
        self.world.clients[client].publish(subject, &format!("{} {}", self.publishes.len(), "x".repeat(padding)));
        let span = self.span(client);
        self.publishes.push(Publish { client, subject, span });
    }

    fn ping(&mut self, client: usize) {
        self.moment += 1;
        let history = &mut self.histories[client];
        history.pings.push_back((self.moment, std::mem::take(&mut history.unconfirmed)));
        self.world.clients[client].send("PING\r\n");
    }

    fn act(&mut self) {
        let rng = &mut self.world.rng;
        let client = rng.usize(ANCHORS..CLIENTS);
        match rng.u8(..20) {
            0..9 => {
                let (subject, burst) =
                    (rng.choice(SUBJECTS).unwrap(), if rng.u8(..4) == 0 { rng.usize(2..7) } else { 1 });
                (0..burst).for_each(|_| self.publish(client, subject));
            }
            9..13 => {
                let anyone = rng.usize(..CLIENTS);
                self.ping(anyone);
            }
            13..15 => {
                let (filter, group, max) =
                    (rng.choice(FILTERS).unwrap(), rng.bool().then_some(GROUPS[0]), rng.usize(..6));
                let max = (max < 3).then(|| rng.usize(1..6));
                self.subscribe(client, filter, group.filter(|_| !filter.starts_with('u')), max);
            }
            15..17 => {
                let open = (0..self.subs.len())
                    .filter(|&sid| self.subs[sid].client == client && self.subs[sid].ended.is_none());
                if let Some(sid) = rng.choice(open.collect::<Vec<_>>()) {
                    self.world.clients[client].send(&format!("UNSUB {sid}\r\n"));
                    self.subs[sid].ended = Some(self.span(client));
                }
            }
            17..19 => {
                let (inbox, subject) =
                    (format!("in.{}", self.answers.len()), rng.choice(["service", "fickle"]).unwrap());
                self.world.clients[client].send(&format!("SUB {inbox} {inbox}\r\n"));
                self.world.clients[client].publish(&format!("{subject} {inbox}"), "");
                self.answers.push(0);
            }
            _ => {
                self.is_serving = !self.is_serving;
                let queue = rng.choice(["", "pool"]).unwrap();
                self.world.clients[0].send(&if self.is_serving {
                    format!("SUB fickle {queue} fickle\r\n")
                } else {
                    "UNSUB fickle\r\n".into()
                });
            }
        }
    }

    /// Returns whether any client had something to read.
    fn listen(&mut self) -> bool {
        let mut any = false;
        for client in 0..CLIENTS {
            for event in self.world.clients[client].events() {
                any = true;
                self.moment += 1;
                match event {
                    Event::Msg { reply: Some(reply), .. } => self.world.clients[client].publish(&reply, "answer"),
                    Event::Msg { subject, .. } if subject.starts_with("in.") => {
                        self.answers[subject[3..].parse::<usize>().unwrap()] += 1
                    }
                    Event::Msg { subject, sid, body, .. } => {
                        let (publish, sub): (usize, usize) =
                            (body.split(' ').next().unwrap().parse().unwrap(), sid.parse().unwrap());
                        assert_eq!((&*subject, client), (self.publishes[publish].subject, self.subs[sub].client));
                        self.subs[sub].got.push(publish);
                        self.histories[client].seen.push(Seen::Message { publish, sub });
                    }
                    Event::Line(line) => {
                        assert_eq!(line, "PONG", "seed {}", self.world.seed);
                        let (ping_sent, confirmed) = self.histories[client].pings.pop_front().unwrap();
                        confirmed.into_iter().for_each(|span| self.spans[span].confirmed = self.moment);
                        self.histories[client].seen.push(Seen::Pong { ping_sent });
                    }
                }
            }
        }
        any
    }

    fn check_order(&self) {
        let seed = self.world.seed;
        for history in &self.histories {
            assert!(history.pings.is_empty(), "seed {seed}: a PING was never answered");
            let (mut last_from, mut latest_sent) = (HashMap::new(), 0);
            for seen in &history.seen {
                match *seen {
                    Seen::Message { sub, .. } if self.subs[sub].group == Some(GROUPS[0]) => {}
                    Seen::Message { publish, .. } => {
                        let Publish { client, span, .. } = self.publishes[publish];
                        assert!(
                            last_from.insert(client, publish) <= Some(publish),
                            "seed {seed}: {publish} was overtaken"
                        );
                        assert!(
                            self.spans[span].confirmed > latest_sent,
                            "seed {seed}: {publish} fell behind its barrier"
                        );
                        latest_sent = latest_sent.max(self.spans[span].sent);
                    }
                    Seen::Pong { ping_sent } => latest_sent = latest_sent.max(ping_sent),
                }
            }
        }
    }

    fn check_subscription(&self, sid: usize) {
        let (seed, sub) = (self.world.seed, &self.subs[sid]);
        let got: HashSet<_> = sub.got.iter().collect();
        assert_eq!(got.len(), sub.got.len(), "seed {seed}: sid {sid} got a message twice");
        // Both operations are in one write, but a read may end between them.
        let limit = sub.max.map(|max| {
            max.max(
                sub.got
                    .iter()
                    .filter(|&&got| self.spans[self.publishes[got].span].sent < self.spans[sub.span].confirmed)
                    .count(),
            )
        });
        assert!(got.len() <= limit.unwrap_or(NEVER), "seed {seed}: sid {sid} went over its count");
        let is_spent = sub.max.is_some_and(|max| got.len() >= max);
        let (began, ended) =
            (self.spans[sub.span], sub.ended.map_or(Span { sent: NEVER, confirmed: NEVER }, |span| self.spans[span]));
        for (index, publish) in self.publishes.iter().enumerate() {
            let span = self.spans[publish.span];
            let is_wanted = matches_naively(sub.filter.as_bytes(), publish.subject.as_bytes())
                && (publish.client != sub.client || has_echo(sub.client));
            let may_come =
                is_wanted && span.sent < ended.confirmed && (span.confirmed > began.sent || sub.group.is_some());
            let must_come =
                is_wanted && span.sent > began.confirmed && (span.confirmed < ended.sent || sub.ended.is_none());
            assert!(may_come || !got.contains(&index), "seed {seed}: sid {sid} should not have got {index}");
            assert!(
                !must_come || is_spent || sub.group.is_some() || got.contains(&index),
                "seed {seed}: sid {sid} lost {index}"
            );
        }
    }

    fn check_groups(&self) {
        for group in GROUPS {
            let members = self.subs.iter().filter(|sub| sub.group == Some(group));
            let mut got: Vec<_> = members.flat_map(|sub| sub.got.clone()).collect();
            got.sort_unstable();
            assert!(
                got.into_iter()
                    .eq((0..self.publishes.len()).filter(|&index| self.publishes[index].subject.starts_with('t'))),
                "seed {}: {group} did not get each message once",
                self.world.seed
            );
        }
    }
}

#[test]
fn random_clients_see_order_barriers_exact_counts_and_no_loss() {
    for seed in seeds(150) {
        let mut run = Run::new(seed);
        let steps_per_action = run.world.rng.usize(2..25);
        for _ in 0..400 {
            run.act();
            (0..run.world.rng.usize(..steps_per_action)).for_each(|_| _ = run.world.step());
            run.listen();
            let client = run.world.rng.usize(..CLIENTS);
            run.world.clients[client].room = run.world.rng.choice([0, 7, 300, NEVER / 2]).unwrap();
        }
        run.world.clients.iter_mut().for_each(|client| client.room = NEVER / 2);
        run.world.settle();
        while run.listen() {
            run.world.settle();
        }
        run.check_order();
        (0..run.subs.len()).for_each(|sid| run.check_subscription(sid));
        run.check_groups();
        assert!(run.answers.iter().all(|&count| count == 1), "seed {seed}: a request got no answer, or two");
    }
}

fn bodies(world: &mut World, client: usize) -> Vec<usize> {
    let body = |event| if let Event::Msg { body, .. } = event { body.parse().ok() } else { None };
    world.clients[client].events().into_iter().filter_map(body).collect()
}

#[test]
fn workers_that_hang_up_leave_their_messages_to_the_rest_and_their_slots_to_strangers() {
    for seed in seeds(60) {
        let mut world = World::new(seed, 3, Limits::default());
        let (publisher, mut strangers) = (world.connect(""), Vec::new());
        let workers: Vec<_> = (0..6).map(|_| world.connect("")).collect();
        workers.iter().for_each(|&worker| world.clients[worker].send("SUB jobs pool 1\r\n"));
        world.settle();
        for job in 0..300 {
            world.clients[publisher].publish("jobs", &job.to_string());
            (0..3).for_each(|_| _ = world.step());
            if job % 50 == 49 && job < 250 {
                world.clients[workers[job / 50]].hang_up();
            } else if job % 10 == 0 {
                strangers.push(world.connect(""));
                world.clients.last_mut().unwrap().send("SUB other 1\r\n");
            }
        }
        world.clients[publisher].hang_up();
        world.settle();
        let mut done: Vec<_> = workers.iter().flat_map(|&worker| bodies(&mut world, worker)).collect();
        done.sort_unstable();
        assert!(done.into_iter().eq(0..300), "seed {seed}");
        assert!(strangers.iter().all(|&stranger| world.clients[stranger].events().is_empty()), "seed {seed}");
    }
}

#[test]
fn a_shutdown_delivers_everything_that_was_read() {
    for seed in seeds(40) {
        let mut world = World::new(seed, 3, Limits::default());
        let [publisher, subscriber] = [world.connect(""), world.connect("")];
        world.clients[subscriber].send("SUB a 1\r\n");
        world.settle();
        (0..200).for_each(|number| world.clients[publisher].publish("a", &number.to_string()));
        while !world.clients[publisher].unread.is_empty() {
            world.step();
        }
        world.shut_down();
        assert!(bodies(&mut world, subscriber).into_iter().eq(0..200), "seed {seed}");
    }
}
