//! A simulated broker behind calls that wait, as a client library's do. Waiting runs the shards, the disk and the clock.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::faults::DiskFaults;
use super::{Msg, Stored};
use crate::sim::crash::STEPS_AT_ONCE_MAX;
use crate::sim::crash::machine::Machine;
use crate::sim::disk::DamagedMessage;

/// A request that has had no answer for this long never will.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A request that was refused for lack of space is made again after this.
pub const RETRY_AFTER: Duration = Duration::from_millis(250);

/// The broker has crashed. What it had said until then can still be taken.
#[derive(Debug)]
pub struct Crashed;

#[derive(Debug, Clone, Copy)]
pub struct Sub(usize);

pub struct Broker {
    pub machine: Machine,
    pub rng: Rng,
    /// No crash strikes the last, so that a workload can see its work to the end.
    pub is_last: bool,
    /// The messages that have had a bit flipped since the first life, oldest first.
    pub damaged: Vec<DamagedMessage>,
    pub(super) faults: DiskFaults,
    /// The connection that sends, which a workload may change to another that `connect` gave it.
    pub client: Option<usize>,
    /// By subscription.
    received: Vec<VecDeque<Msg>>,
    is_traced: bool,
}

impl Broker {
    pub(super) fn new(
        machine: Machine,
        faults: DiskFaults,
        damaged: Vec<DamagedMessage>,
        rng: Rng,
        is_last: bool,
        is_traced: bool,
    ) -> Self {
        Self { machine, rng, is_last, damaged, faults, client: None, received: Vec::new(), is_traced }
    }

    /// From now on a crash may strike within any write to the disk, a write may fail, and the disk may be full.
    pub fn enable_faults(&mut self) {
        if !self.is_last {
            self.machine.crash_chances = ([0.01, 0.04, 0.15][self.rng.usize(..3)], [0.02, 0.3][self.rng.usize(..2)]);
            self.faults.enable(self.machine.now(), &mut self.machine.disk.device(), &mut self.rng);
        }
    }

    /// From now on, keeps a copy of the disk for each record of an append that holds these bytes, torn after that record.
    pub fn tear_appends_with(&mut self, marker: &'static [u8]) {
        self.machine.disk.device().tears_appends_with = Some(marker);
    }

    pub fn is_damaged(&self, seq: u64, subject: &str) -> bool {
        self.damaged.iter().any(|message| message.seq == seq && message.subject == subject)
    }

    /// Whether any message on this subject has been damaged.
    pub fn has_damage_on(&self, subject: &str) -> bool {
        self.damaged.iter().any(|message| message.subject == subject)
    }

    /// Opens a connection on a random shard, with more fields for its CONNECT, and sends through it from now on.
    pub fn connect(&mut self, options: &str) -> usize {
        *self.client.insert(self.machine.world.connect(&format!(r#","no_responders":true{options}"#)))
    }

    fn write(&mut self, bytes: &[u8]) {
        let client = self.client.unwrap_or_else(|| self.connect(""));
        self.machine.world.clients[client].unread.extend(bytes);
    }

    pub fn subscribe(&mut self, filter: &str) -> Sub {
        self.write(format!("SUB {filter} {}\r\n", self.received.len()).as_bytes());
        self.received.push(VecDeque::new());
        Sub(self.received.len() - 1)
    }

    pub fn inbox(&mut self) -> (String, Sub) {
        let subject = format!("_INBOX.{}", self.received.len());
        let sub = self.subscribe(&subject);
        (subject, sub)
    }

    /// The reply may be empty.
    pub fn publish(&mut self, subject: &str, reply: &str, headers: &[(&str, &str)], payload: &[u8]) {
        let fields: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let block = format!("NATS/1.0\r\n{fields}\r\n");
        let head = match headers {
            [] => format!("PUB {subject} {reply} {}\r\n", payload.len()),
            _ => format!("HPUB {subject} {reply} {} {}\r\n{block}", block.len(), block.len() + payload.len()),
        };
        self.trace("->", &head, payload);
        self.write(&[head.as_bytes(), payload, b"\r\n"].concat());
    }

    /// Makes a request without waiting. Its answers come to the subscription.
    pub fn ask(&mut self, subject: &str, headers: &[(&str, &str)], payload: &[u8]) -> Sub {
        let (reply, sub) = self.inbox();
        self.publish(subject, &reply, headers, payload);
        sub
    }

    /// Makes a request, and makes it again for as long as it is refused for lack of space.
    pub fn request(&mut self, subject: &str, headers: &[(&str, &str)], payload: &[u8]) -> Result<Msg, Crashed> {
        let until = self.machine.now() + ANSWER_TIMEOUT;
        loop {
            let answer = self.request_once(subject, headers, payload)?;
            if !answer.is_out_of_space() {
                return Ok(answer);
            }
            assert!(self.machine.now() < until, "requests to {subject} are still refused for lack of space");
            self.pass(RETRY_AFTER)?;
        }
    }

    pub fn request_once(&mut self, subject: &str, headers: &[(&str, &str)], payload: &[u8]) -> Result<Msg, Crashed> {
        let sub = self.ask(subject, headers, payload);
        Ok(self.next(sub, ANSWER_TIMEOUT)?.unwrap_or_else(|| panic!("a request to {subject} has had no answer")))
    }

    /// `endpoint` follows `$JS.API.`, and a null body is none.
    pub fn api(&mut self, endpoint: &str, body: Value) -> Result<Value, Crashed> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        Ok(self.request(&format!("$JS.API.{endpoint}"), &[], body.as_bytes())?.json())
    }

    /// The same for a request that must succeed.
    pub fn ok(&mut self, endpoint: &str, body: Value) -> Result<Value, Crashed> {
        let answer = self.api(endpoint, body)?;
        assert!(answer["error"].is_null(), "{endpoint} answered {answer}");
        Ok(answer)
    }

    /// All of a stream, read without a consumer.
    pub fn messages(&mut self, stream: &str) -> Result<Vec<Stored>, Crashed> {
        let mut messages: Vec<Stored> = Vec::new();
        loop {
            let seq = messages.last().map_or(1, |last| last.seq + 1);
            let answer = self.api(&format!("STREAM.MSG.GET.{stream}"), json!({"seq": seq, "next_by_subj": ">"}))?;
            if answer["error"]["err_code"] == 10037 {
                return Ok(messages);
            }
            assert!(answer["error"].is_null(), "reading {stream} gave {answer}");
            messages.push(Stored::from_json(&answer["message"]));
        }
    }

    /// A message that has arrived already.
    pub fn take(&mut self, sub: Sub) -> Option<Msg> {
        self.received[sub.0].pop_front()
    }

    pub fn next(&mut self, sub: Sub, timeout: Duration) -> Result<Option<Msg>, Crashed> {
        self.run_until(timeout, |broker| !broker.received[sub.0].is_empty())?;
        let msg = self.take(sub);
        // A stream that stops after a failed write drops the answers to acks, pulls and direct gets.
        let mut device = self.machine.disk.device();
        if msg.is_none() && device.has_failed_write {
            device.crash();
            return Err(Crashed);
        }
        Ok(msg)
    }

    pub fn pass(&mut self, time: Duration) -> Result<(), Crashed> {
        self.run_until(time, |_| false)
    }

    /// Takes a few steps, so that requests are caught at any stage.
    pub fn step_times(&mut self, count: usize) -> Result<(), Crashed> {
        let left = std::cell::Cell::new(count);
        self.run_until(Duration::from_millis(50), |_| left.replace(left.get().saturating_sub(1)) == 0)
    }

    fn run_until(&mut self, timeout: Duration, is_done: impl Fn(&Self) -> bool) -> Result<(), Crashed> {
        let (until, mut steps) = (self.machine.now() + timeout, 0);
        while !is_done(self) {
            if self.machine.disk.device().crashed.is_some() {
                return Err(Crashed);
            }
            if self.machine.step() {
                steps += 1;
                assert!(steps < STEPS_AT_ONCE_MAX, "the shards never went to sleep");
                self.read_replies();
            } else if self.machine.now() < until {
                steps = 0;
                let now =
                    self.machine.next_event().into_iter().chain(self.faults.deadline()).fold(until, Duration::min);
                self.machine.set_time(now);
                self.faults.handle_time(now, &mut self.machine.disk.device());
            } else {
                break;
            }
        }
        Ok(())
    }

    fn read_replies(&mut self) {
        for client in 0..self.machine.world.clients.len() {
            assert!(!self.machine.world.clients[client].is_closed(), "the broker closed a connection");
            let mut received = std::mem::take(&mut self.machine.world.clients[client].received);
            let mut unread = &received[..];
            while let Some((sid, msg)) = Msg::read(&mut unread) {
                self.trace("<-", &format!("{} {} {}", msg.subject, msg.reply, msg.headers), &msg.payload);
                if !self.handle_disk_error(&msg) {
                    return;
                }
                self.received[sid].push_back(msg);
            }
            received.drain(..received.len() - unread.len());
            self.machine.world.clients[client].received = received;
        }
    }

    /// Returns whether the broker goes on. After a failed write, it is restarted at the first error.
    fn handle_disk_error(&mut self, msg: &Msg) -> bool {
        let mut device = self.machine.disk.device();
        if msg.is_out_of_space() {
            self.faults.handle_refusal(self.machine.now(), msg, &mut self.rng);
        } else if device.has_failed_write && msg.is_error() {
            device.crash();
            return false;
        }
        true
    }

    fn trace(&self, arrow: &str, head: &str, payload: &[u8]) {
        if self.is_traced {
            println!("{:?} {arrow} {head:?} {:.400}", self.machine.now(), String::from_utf8_lossy(payload));
        }
    }
}
