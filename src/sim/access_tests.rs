//! Logins, permissions and imports, while shards interleave and reloads land at any moment.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;

use super::{Event, World, seeds};
use crate::base::ids::ShardId;
use crate::config::{Account, Config, read_in_memory};
use crate::shard::{Reload, Sent, Update};
use crate::subject::matches_naively;

const ACCOUNTS: [&str; 3] = ["A", "B", "C"];
const SUBJECTS: [&str; 5] = ["a", "a.x", "a.y", "b.x", "b.x.y"];
const FILTERS: [&str; 8] = ["a", "a.x", "a.*", "a.>", "*.x", "b.*", "b.>", ">"];

fn config(text: &str) -> Config {
    read_in_memory(text.as_bytes()).unwrap_or_else(|error| panic!("{error} in {text}"))
}

fn matches(filter: &str, subject: &str) -> bool {
    matches_naively(filter.as_bytes(), subject.as_bytes())
}

fn log_in(world: &mut World, user: &str, password: &str) -> usize {
    world.connect(&format!(r#","no_responders":true,"user":"{user}","pass":"{password}""#))
}

fn lines(world: &mut World, client: usize) -> Vec<String> {
    let line = |event| match event {
        Event::Line(line) => line,
        Event::Msg { subject, body, .. } => format!("{subject} {}", body.rsplit("\r\n").next().unwrap()),
    };
    world.clients[client].events().into_iter().map(line).collect()
}

/// One user in each account, named after it. Each account may import one filter from the next.
struct Rules {
    denied_publishes: [&'static str; 3],
    denied_subscriptions: [&'static str; 3],
    imports: [Option<&'static str>; 3],
}

impl Rules {
    fn new(rng: &mut Rng) -> Self {
        let mut filters = || [(); 3].map(|()| FILTERS[rng.usize(..FILTERS.len() - 1)]);
        let (denied_publishes, denied_subscriptions, imports) = (filters(), filters(), filters());
        // The last imports nothing, which would make a cycle.
        Self {
            denied_publishes,
            denied_subscriptions,
            imports: [Some(imports[0]), rng.bool().then_some(imports[1]), None],
        }
    }

    fn config(&self) -> Config {
        let account = |(index, name): (usize, &&str)| {
            let (publish, subscribe) = (self.denied_publishes[index], self.denied_subscriptions[index]);
            let import = self.imports[index].map_or(String::new(), |filter| {
                format!("{{stream: {{account: {}, subject: '{filter}'}}}}", ACCOUNTS[index + 1])
            });
            let permissions = format!("publish: {{deny: '{publish}'}}, subscribe: {{deny: '{subscribe}'}}");
            let user = format!("{{user: {name}, password: pw, permissions: {{{permissions}}}}}");
            format!("{name}: {{users: [{user}], exports: [{{stream: '>'}}], imports: [{import}]}}\n")
        };
        config(&format!("accounts {{\n{}}}", ACCOUNTS.iter().enumerate().map(account).collect::<String>()))
    }

    /// Whether the message may be published, may reach the other account, and may be seen there.
    fn steps(&self, from: usize, to: usize, subject: &str) -> [bool; 3] {
        let is_imported = from == to + 1 && self.imports[to].is_some_and(|filter| matches(filter, subject));
        [
            !matches(self.denied_publishes[from], subject),
            from == to || is_imported,
            !matches(self.denied_subscriptions[to], subject),
        ]
    }
}

/// Every account publishes every subject, often enough for the caches to hold it.
fn publish_everything(world: &mut World) {
    for (from, subject) in (0..ACCOUNTS.len()).flat_map(|from| SUBJECTS.map(|subject| (from, subject))) {
        (0..3).for_each(|_| world.clients[from].publish(subject, &from.to_string()));
    }
}

/// The publisher's account, the subject and the sid of each message that has come.
fn received(world: &mut World, client: usize) -> Vec<(usize, String, String)> {
    let message = |event| match event {
        Event::Msg { subject, sid, body, .. } => Some((body.parse().unwrap(), subject, sid)),
        Event::Line(_) => None,
    };
    world.clients[client].events().into_iter().filter_map(message).collect()
}

#[test]
fn nothing_crosses_an_account_or_a_permission_before_during_or_after_a_reload() {
    for seed in seeds(25) {
        let rng = &mut Rng::with_seed(seed);
        let mut rules = Rules::new(rng);
        let mut world = World::configured(seed, 3, &rules.config());
        // The first three publish, and the next three subscribe.
        ACCOUNTS.iter().chain(&ACCOUNTS).for_each(|name| _ = log_in(&mut world, name, "pw"));
        for _ in 0..4 {
            let subscriptions =
                FILTERS.map(|filter| format!("SUB {filter} {filter}\r\nSUB {filter} q{filter} q{filter}\r\n"));
            (3..6).for_each(|client| world.clients[client].send(&subscriptions.concat()));
            world.settle();
            publish_everything(&mut world);
            world.settle();
            for to in 0..3 {
                let mut expected = Vec::new();
                let filters = FILTERS.iter().filter(|filter| !matches(rules.denied_subscriptions[to], filter));
                for (filter, subject) in filters.flat_map(|filter| SUBJECTS.map(|subject| (filter, subject))) {
                    for from in
                        (0..3).filter(|&from| matches(filter, subject) && rules.steps(from, to, subject) == [true; 3])
                    {
                        let sids = [filter.to_string(), format!("q{filter}")].into_iter().cycle().take(6);
                        expected.extend(sids.map(|sid| (from, subject.to_string(), sid)));
                    }
                }
                let mut got = received(&mut world, 3 + to);
                [&mut expected, &mut got].into_iter().for_each(|list| list.sort());
                assert_eq!(got, expected, "seed {seed}");
            }

            let before = std::mem::replace(&mut rules, Rules::new(rng));
            publish_everything(&mut world);
            (0..rng.usize(..40)).for_each(|_| _ = world.step());
            world.reload(&rules.config());
            world.settle();
            for to in 0..3 {
                for (from, subject, _) in received(&mut world, 3 + to) {
                    let (old, new) = (before.steps(from, to, &subject), rules.steps(from, to, &subject));
                    assert!((0..3).all(|step| old[step] || new[step]), "seed {seed}: {subject} from {from} to {to}");
                }
            }
        }
    }
}

const SERVICES: &str = r#"accounts {
    A: {users: [{user: A, password: pw}], imports: [{service: {account: B, subject: ask}}]}
    B: {users: [{user: B, password: pw}], exports: [{service: ask, response_threshold: "50ms"}]}
    C: {users: [{user: C, password: pw}]}
}"#;

fn replies(world: &mut World, client: usize) -> Vec<(String, String)> {
    let request = |event| match event {
        Event::Msg { reply, body, .. } => (reply.unwrap(), body.rsplit("\r\n").next().unwrap().into()),
        Event::Line(line) => panic!("{line}"),
    };
    world.clients[client].events().into_iter().map(request).collect()
}

#[test]
fn requests_and_responses_keep_their_order_and_each_request_has_one_response() {
    for seed in seeds(30) {
        let mut world = World::configured(seed, 4, &config(SERVICES));
        let [asker, service, rival, stranger] = ["A", "B", "B", "C"].map(|name| log_in(&mut world, name, "pw"));
        world.clients[asker].send("SUB in.* 1\r\n");
        world.clients[service].send("SUB ask 1\r\n");
        world.settle();
        (0..40).for_each(|count| world.clients[asker].publish(&format!("ask in.{count}"), &count.to_string()));
        world.settle();
        let requests = replies(&mut world, service);
        assert_eq!(requests.iter().map(|(reply, _)| reply).collect::<BTreeSet<_>>().len(), 40, "seed {seed}");
        for (reply, _) in &requests {
            [stranger, asker].into_iter().for_each(|client| world.clients[client].publish(reply, "forged"));
        }
        world.settle();
        for (reply, body) in &requests {
            [service, rival].into_iter().for_each(|client| world.clients[client].publish(reply, body));
        }
        world.settle();
        let expected: Vec<_> = (0..40).map(|count| format!("in.{count} {count}")).collect();
        assert_eq!(lines(&mut world, asker), expected, "seed {seed}");
    }
}

#[test]
fn a_late_response_goes_nowhere_and_leaves_nothing_to_wake_for() {
    let mut world = World::configured(1, 2, &config(SERVICES));
    let [asker, service] = ["A", "B"].map(|name| log_in(&mut world, name, "pw"));
    world.clients[asker].send("SUB in 1\r\n");
    world.clients[service].send("SUB ask 1\r\n");
    world.settle();
    let idle_until = world.deadline();
    world.clients[asker].publish("ask in", "");
    world.pass_ms(60);
    let (reply, _) = replies(&mut world, service).remove(0);
    world.clients[service].publish(&reply, "late");
    world.settle();
    assert_eq!((lines(&mut world, asker), world.deadline()), (vec![], idle_until));
}

fn hashed(password: &str) -> Config {
    let hash = bcrypt::hash(password, 4).unwrap();
    config(&format!("authorization {{timeout: 0.05, users: [{{user: ann, password: '{hash}'}}]}}"))
}

#[test]
fn what_follows_a_connect_waits_for_its_check_and_the_shard_sleeps_meanwhile() {
    let mut world = World::configured(1, 1, &hashed("right"));
    world.holds_jobs = true;
    let [right, wrong] = ["right", "wrong"].map(|password| log_in(&mut world, "ann", password));
    [right, wrong].into_iter().for_each(|client| world.clients[client].send("SUB a 1\r\nPUB a 2\r\nhi\r\nPING\r\n"));
    world.pass_ms(100);
    assert_eq!([lines(&mut world, right), lines(&mut world, wrong)].concat(), [""; 0]);
    world.release_jobs();
    assert_eq!(lines(&mut world, right), ["a hi", "PONG"]);
    assert_eq!(lines(&mut world, wrong), ["-ERR 'Authorization Violation'"]);
}

#[test]
fn a_check_counts_for_no_later_password_and_no_later_connection() {
    let mut world = World::configured(1, 1, &hashed("old"));
    world.holds_jobs = true;
    let overtaken = log_in(&mut world, "ann", "old");
    world.settle();
    world.reload(&hashed("new"));
    world.release_jobs();
    assert_eq!(lines(&mut world, overtaken), ["-ERR 'Authorization Violation'"]);

    world.holds_jobs = true;
    let gone = log_in(&mut world, "ann", "new");
    world.settle();
    world.now += std::time::Duration::from_secs(31);
    world.settle();
    assert_eq!(lines(&mut world, gone), ["-ERR 'Authentication Timeout'"]);
    let heir = log_in(&mut world, "ann", "guess");
    world.settle();
    world.release_jobs();
    assert_eq!(lines(&mut world, heir), ["-ERR 'Authorization Violation'"]);
}

#[test]
fn shards_admit_no_more_than_an_account_allows_between_them() {
    let limited = |max: usize| {
        config(&format!("accounts {{A: {{users: [{{user: A, password: pw}}], limits: {{max_conn: {max}}}}}}}"))
    };
    for seed in seeds(10) {
        let mut world = World::configured(seed, 4, &limited(5));
        (0..12).for_each(|_| _ = log_in(&mut world, "A", "pw"));
        for max in [5, 2] {
            world.reload(&limited(max));
            world.settle();
            assert_eq!(world.clients.iter().filter(|client| !client.is_closed()).count(), max, "seed {seed}");
        }
    }
}

#[test]
fn a_client_that_changes_account_as_its_socket_fails_leaves_no_subscription_behind() {
    let mut world = World::configured(1, 1, &config(SERVICES));
    let [leaver, asker] = ["C", "C"].map(|name| log_in(&mut world, name, "pw"));
    world.clients[leaver].send("SUB left group 1\r\n");
    world.clients[asker].send("SUB in 1\r\n");
    world.settle();
    let (id, conn, now) = (world.clients[leaver].shard, world.clients[leaver].conn.unwrap(), world.now);
    world.wake(id);
    world.shard(id).handle_sent(now, conn, Sent::Failed(std::io::ErrorKind::BrokenPipe));
    world.shard(id).handle_input(now, conn, b"CONNECT {\"user\":\"B\"}\r\n");
    world.settle();
    let sublist = &world.shared.sublist;
    assert!(!sublist.has_listener(id, sublist.account_id("C"), b"left", &mut Default::default()));
    assert!(sublist.has_listener(id, sublist.account_id("C"), b"in", &mut Default::default()));
}

fn account(config: &Config, name: &str) -> Account {
    config.access.accounts.iter().find(|account| account.name == name).unwrap().clone()
}

#[test]
fn an_account_goes_and_comes_back_by_itself_while_the_others_carry_on() {
    for seed in seeds(10) {
        let config = config(SERVICES);
        let mut world = World::configured(seed, 3, &config);
        let [asker, service, bystander] = ["A", "B", "C"].map(|name| log_in(&mut world, name, "pw"));
        [asker, bystander].into_iter().for_each(|client| world.clients[client].send("SUB in 1\r\n"));
        world.settle();

        (0..20).for_each(|_| world.clients[bystander].publish("in", "still"));
        (0..world.rng.usize(..10)).for_each(|_| _ = world.step());
        let exporter = world.shared.sublist.account_id("B");
        world.update(world.shared.change_accounts(|accounts| accounts.remove(exporter)));
        world.settle();
        let refused = log_in(&mut world, "B", "pw");
        world.settle();
        assert!(world.clients[service].is_closed(), "seed {seed}");
        assert_eq!(lines(&mut world, refused), ["-ERR 'Authorization Violation'"], "seed {seed}");
        assert_eq!(lines(&mut world, bystander), ["in still"; 20], "seed {seed}");

        world.update(world.shared.change_accounts(|accounts| accounts.insert([&account(&config, "B")])));
        world.settle();
        let service = log_in(&mut world, "B", "pw");
        world.clients[service].send("SUB ask 1\r\n");
        world.settle();
        world.clients[asker].publish("ask in", "again");
        world.settle();
        let (reply, body) = replies(&mut world, service).remove(0);
        world.clients[service].publish(&reply, &body);
        world.settle();
        assert_eq!(lines(&mut world, asker), ["in again"], "seed {seed}");
    }
}

#[test]
fn a_change_costs_only_the_connections_that_it_affects() {
    const CONNECTIONS: usize = 1000;
    let mut config = config(SERVICES);
    let mut world = World::configured(1, 1, &config);
    (0..CONNECTIONS).for_each(|_| _ = log_in(&mut world, "C", "pw"));
    let [first, second] = ["A", "A"].map(|name| log_in(&mut world, name, "pw"));
    world.settle();
    // A step looks at 2,048 connections, or reviews 128.
    let steps = |world: &mut World, update: Update| {
        let mut reload = Reload::new(Arc::new(update));
        world.wake(ShardId(0));
        let steps = (1..).find(|_| reload.step(world.shard(ShardId(0)))).unwrap();
        world.settle();
        steps
    };

    let mut limited = account(&config, "A");
    limited.limits.max_connections = Some(1);
    let update = world.shared.change_accounts(|accounts| accounts.insert([&limited]));
    assert_eq!(steps(&mut world, update), 1);
    assert_ne!(world.clients[first].is_closed(), world.clients[second].is_closed());

    for (user, expected) in [("B", 1), ("C", CONNECTIONS.div_ceil(128))] {
        let changed = config.access.users.iter_mut().find(|it| it.name == user).unwrap();
        changed.permissions = Some(Default::default());
        let update = world.shared.install(&config, Default::default(), Default::default()).unwrap();
        assert_eq!(steps(&mut world, update), expected, "{user}");
    }
    assert_eq!(world.clients.iter().filter(|client| client.is_closed()).count(), 1);
}

#[test]
fn a_connection_that_is_closing_counts_against_no_max_connections() {
    let users = "users: [{user: A, password: pw}]";
    for (server, account) in [("max_connections: 1", ""), ("", "limits: {max_connections: 1}")] {
        let mut world = World::configured(1, 2, &config(&format!("{server}\naccounts {{A: {{{users}, {account}}}}}")));
        let first = log_in(&mut world, "A", "pw");
        world.settle();
        // The error cannot be sent, so the socket stays open.
        world.clients[first].room = 0;
        world.clients[first].send("NONSENSE\r\n");
        world.settle();
        let second = log_in(&mut world, "A", "pw");
        world.clients[second].send("PING\r\n");
        world.settle();
        assert!(!world.clients[first].is_closed());
        assert_eq!(lines(&mut world, second), ["PONG"]);
    }
}
