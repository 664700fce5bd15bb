//! A TCP connection between two servers: bytes arrive late, but in order, until it is cut.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::server::Server;
use crate::sim::Client;

/// How much of a packet a replay prints.
const TRACED_BYTES_MAX: usize = 1200;

pub struct Wire {
    /// That of the server that has dialled comes first.
    ends: [End; 2],
    delay_us_max: u64,
    /// A sender waits while the other server has this much to read or to receive.
    window_bytes: usize,
    is_cut: bool,
    /// What a replay calls it. `None` prints nothing.
    trace_name: Option<String>,
}

struct End {
    server: usize,
    /// Its place among the server's clients. `None` once the server has crashed.
    socket: Option<usize>,
    /// What this end has sent, and when it arrives.
    in_flight: VecDeque<(Instant, Packet)>,
    in_flight_bytes: usize,
    has_closed: bool,
}

enum Packet {
    Bytes(Vec<u8>),
    Close,
}

impl End {
    fn socket<'a>(&self, servers: &'a mut [Option<Server>]) -> Option<&'a mut Client> {
        let index = self.socket?;
        Some(&mut servers[self.server].as_mut()?.world.clients[index])
    }
}

impl Wire {
    /// Each end is a server and a socket of it.
    pub fn new(ends: [(usize, usize); 2], trace_name: Option<String>, rng: &mut Rng) -> Self {
        let end = |(server, socket)| End {
            server,
            socket: Some(socket),
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            has_closed: false,
        };
        Self {
            ends: ends.map(end),
            delay_us_max: rng.choice([50, 500, 5000, 30_000]).unwrap(),
            window_bytes: rng.choice([2 << 10, 1 << 20]).unwrap(),
            is_cut: false,
            trace_name,
        }
    }

    pub fn servers(&self) -> [usize; 2] {
        [self.ends[0].server, self.ends[1].server]
    }

    pub fn is_sound(&self) -> bool {
        !self.is_cut && !self.ends[0].has_closed && !self.ends[1].has_closed
    }

    pub fn is_over(&self) -> bool {
        self.ends[0].has_closed && self.ends[1].has_closed
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.ends.iter().filter_map(|end| Some(end.in_flight.front()?.0)).min()
    }

    /// Loses what is in flight, from any byte on. Each server is told soon, late or never.
    pub fn cut(&mut self, now: Instant, rng: &mut Rng) {
        self.trace(0, "is cut");
        self.is_cut = true;
        for end in &mut self.ends {
            end.in_flight.truncate(rng.usize(..=end.in_flight.len()));
            if let Some((_, Packet::Bytes(bytes))) = end.in_flight.back_mut() {
                let lost = rng.usize(..bytes.len());
                bytes.truncate(bytes.len() - lost);
            }
            if let Some(millis) = rng.choice([Some(0), Some(0), Some(700), None]).unwrap() {
                end.in_flight.push_back((now + Duration::from_millis(millis), Packet::Close));
            }
        }
    }

    pub fn handle_crash(&mut self, server: usize, now: Instant, rng: &mut Rng) {
        if self.servers().contains(&server) {
            self.cut(now, rng);
        }
        for end in self.ends.iter_mut().filter(|end| end.server == server) {
            end.socket = None;
            end.has_closed = true;
        }
    }

    /// Takes what the servers have written, and gives them what has arrived. Returns whether they have any news.
    pub fn carry(&mut self, servers: &mut [Option<Server>], now: Instant, is_partitioned: bool, rng: &mut Rng) -> bool {
        let mut has_news = false;
        for from in 0..2 {
            self.collect(from, servers, now, rng);
            has_news |= !is_partitioned && self.deliver(from, servers, now);
            let receiver = self.ends[1 - from].socket(servers).filter(|socket| !socket.is_closed());
            let used = self.ends[from].in_flight_bytes + receiver.map_or(0, |socket| socket.unread.len());
            if let Some(socket) = self.ends[from].socket(servers) {
                let room = self.window_bytes.saturating_sub(used);
                has_news |= socket.room == 0 && room > 0;
                socket.room = room;
            }
        }
        has_news
    }

    fn collect(&mut self, from: usize, servers: &mut [Option<Server>], now: Instant, rng: &mut Rng) {
        let Some(socket) = self.ends[from].socket(servers) else { return };
        let end = &mut self.ends[from];
        let mut arrival = || now + Duration::from_micros(rng.u64(..self.delay_us_max));
        if !socket.received.is_empty() {
            let bytes = std::mem::take(&mut socket.received);
            end.in_flight_bytes += bytes.len();
            if !self.is_cut {
                end.in_flight.push_back((arrival(), Packet::Bytes(bytes)));
            }
        }
        if socket.is_closed() && !std::mem::replace(&mut end.has_closed, true) && !self.is_cut {
            end.in_flight.push_back((arrival(), Packet::Close));
        }
    }

    fn deliver(&mut self, from: usize, servers: &mut [Option<Server>], now: Instant) -> bool {
        let mut has_delivered = false;
        while self.ends[from].in_flight.front().is_some_and(|&(at, _)| at <= now) {
            let (_, packet) = self.ends[from].in_flight.pop_front().unwrap();
            let socket = self.ends[1 - from].socket(servers).filter(|socket| !socket.has_hung_up);
            has_delivered = true;
            match packet {
                Packet::Bytes(bytes) => {
                    self.trace(from, bytes[..bytes.len().min(TRACED_BYTES_MAX)].escape_ascii());
                    self.ends[from].in_flight_bytes -= bytes.len();
                    socket.into_iter().for_each(|socket| socket.unread.extend(&bytes));
                }
                Packet::Close => {
                    self.trace(from, "closes");
                    socket.into_iter().for_each(Client::hang_up);
                }
            }
        }
        has_delivered
    }

    fn trace(&self, from: usize, what: impl std::fmt::Display) {
        if let Some(name) = &self.trace_name {
            println!("  {name} s{}>s{} {what}", self.ends[from].server, self.ends[1 - from].server);
        }
    }
}
