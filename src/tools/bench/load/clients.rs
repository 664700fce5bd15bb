//! A run's connections, each with its role. Once one has been added, its own server knows its subscriptions.

use std::collections::HashMap;

use super::Setup;
use super::client::Client;
use super::dialer::Dialer;
use super::role::Role;
use super::role::slow::Slow;
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::Scenario;
use crate::tools::client::Connection;

/// Handshakes in progress at once, where there are thousands to make.
const DIALERS: usize = 8;

#[derive(Default)]
pub struct Clients {
    pub active: Vec<Client>,
    /// Subscribers that are never read.
    pub frozen: Vec<Connection>,
    pub join_keys: JoinKeys,
}

/// What is needed to join the rig's samples with the server's: its ids for the connections, and a common clock.
#[derive(Default)]
pub struct JoinKeys {
    /// When the run's clock started, on `CLOCK_MONOTONIC`.
    pub origin_ns: u64,
    pub timed_to: TimedTo,
    /// The client ids of publishers, of subscribers by publisher and number, and of responders.
    pub publishers: HashMap<u32, u64>,
    pub subscribers: HashMap<(u32, u32), u64>,
    pub responders: HashMap<u32, u64>,
}

/// What ends a message's time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TimedTo {
    /// A subscriber or a consumer's reader has it.
    #[default]
    Delivery,
    /// Its sender has a stream's answer.
    Answer,
    /// Its sender has a responder's reply.
    Reply,
}

pub struct ClientsBuilder<'a> {
    scenario: &'a Scenario,
    setup: &'a Setup<'a>,
    dialer: Dialer<'a>,
    /// How many receiving connections have been opened.
    receivers: usize,
    clients: Clients,
}

impl<'a> ClientsBuilder<'a> {
    pub fn new(scenario: &'a Scenario, setup: &'a Setup, timed_to: TimedTo) -> Self {
        let clients = Clients { join_keys: JoinKeys { timed_to, ..JoinKeys::default() }, ..Clients::default() };
        Self { scenario, setup, dialer: Dialer::new(scenario, setup), receivers: 0, clients }
    }

    pub fn finish(self) -> Clients {
        self.clients
    }

    /// Adds a connection on the subscribers' side, and returns its client id.
    pub fn add_receiver(&mut self, subscribe: &[u8], role: Box<dyn Role>) -> Result<u64, BenchError> {
        let connection = self.open_receiver(subscribe)?;
        self.add(connection, role)
    }

    fn open_receiver(&mut self, subscribe: &[u8]) -> Result<Connection, BenchError> {
        let url = self.setup.receiver_url(self.receivers);
        self.receivers += 1;
        self.dialer.open_at(url, subscribe)
    }

    fn add(&mut self, connection: Connection, role: Box<dyn Role>) -> Result<u64, BenchError> {
        let client_id = connection.info().client_id;
        self.clients.active.push(Client::new(connection, role)?);
        Ok(client_id)
    }

    pub fn add_publisher(&mut self, index: u32, subscribe: &[u8], role: Box<dyn Role>) -> Result<(), BenchError> {
        let client_id = self.add(self.dialer.open(subscribe)?, role)?;
        self.clients.join_keys.publishers.insert(index, client_id);
        Ok(())
    }

    /// Adds a publisher's receiving connection with this number. The first few may be slow workers.
    pub fn add_subscriber(
        &mut self,
        (publisher, index): (u32, u32),
        subscribe: &[u8],
        role: Box<dyn Role>,
    ) -> Result<(), BenchError> {
        let client_id = self.add_receiver(subscribe, self.slowed(index, role))?;
        self.clients.join_keys.subscribers.insert((publisher, index), client_id);
        Ok(())
    }

    /// The first few may be slow workers.
    pub fn add_responder(&mut self, index: u32, subscribe: &[u8], role: Box<dyn Role>) -> Result<(), BenchError> {
        let client_id = self.add_receiver(subscribe, self.slowed(index, role))?;
        self.clients.join_keys.responders.insert(index, client_id);
        Ok(())
    }

    pub fn add_frozen(&mut self, subscribe: &[u8]) -> Result<(), BenchError> {
        let connection = self.open_receiver(subscribe)?;
        self.clients.frozen.push(connection);
        Ok(())
    }

    /// Adds publishers whose order does not matter, several at a time. `make` gives each one's SUB and role.
    pub fn add_many(
        &mut self,
        count: usize,
        make: impl Fn(usize) -> (String, Box<dyn Role>) + Sync,
    ) -> Result<(), BenchError> {
        let (subscribe, role) = make(0);
        self.add_publisher(0, subscribe.as_bytes(), role)?;
        let dialer = &self.dialer;
        let open = |index: usize| -> Result<_, BenchError> {
            let (subscribe, role) = make(index);
            let connection = dialer.open(subscribe.as_bytes())?;
            Ok((index as u32, connection.info().client_id, Client::new(connection, role)?))
        };
        let open_share = |first: usize| (first..count).step_by(DIALERS).map(open).collect::<Result<Vec<_>, _>>();
        std::thread::scope(|scope| {
            let shares: Vec<_> =
                (1..count.min(DIALERS + 1)).map(|first| scope.spawn(move || open_share(first))).collect();
            for share in shares {
                for (index, client_id, client) in share.join().expect("a panic ends the process")? {
                    self.clients.join_keys.publishers.insert(index, client_id);
                    self.clients.active.push(client);
                }
            }
            Ok(())
        })
    }

    fn slowed(&self, index: u32, role: Box<dyn Role>) -> Box<dyn Role> {
        if (index as usize) < self.scenario.slow_workers {
            Box::new(Slow::new(role, self.scenario.work_time.0, self.setup.grace_ns()))
        } else {
            role
        }
    }
}
