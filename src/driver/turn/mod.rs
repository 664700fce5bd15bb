//! The loop of a shard's thread, whichever driver does its I/O.

mod meter;
mod scheduler;
mod spin;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use tracing::debug;

use self::meter::TurnMeter;
use self::spin::Spin;
use super::files::workers::RequestContext;
use super::files::{Attempt, Files};
use super::helpers::Helpers;
use super::mailbox::{Command, Mailbox};
use super::net::socket::Socket;
use crate::base::ids::{ConnId, ShardId};
use crate::metrics::Counter;
use crate::shard::{Action, Shard};
use crate::store::Request;

/// The most commands, such as new connections, that one turn handles. So a storm of them does not hurt other clients'
/// latency.
const COMMANDS_PER_TURN_MAX: usize = 16;
/// How often a shard with streams is told the time of day.
const WALL_CLOCK_EVERY: Duration = Duration::from_millis(10);

/// The sockets of one shard, and the file I/O that it can do without blocking.
pub trait Io {
    fn adopt(&mut self, shard: &mut Shard, now: Instant, id: ConnId, socket: Socket);

    /// Tells the shard what has happened on its sockets, without waiting. Each connection gets a bounded share.
    fn receive(&mut self, shard: &mut Shard, now: Instant) -> Activity;

    /// Offers each of these sockets its output once, and tells the shard what they took.
    fn send(&mut self, shard: &mut Shard, now: Instant, due: &[ConnId]);

    fn socket(&mut self, id: ConnId) -> &Socket;

    fn resume_input(&mut self, id: ConnId);

    fn close(&mut self, id: ConnId);

    /// Starts a request on an open file. Returns the request if this driver cannot do it without blocking.
    fn start_on_file(&mut self, context: RequestContext, request: Request) -> Option<(RequestContext, Request)> {
        Some((context, request))
    }

    /// Returns the next file request that `receive` has seen finish.
    fn poll_file(&mut self) -> Option<(RequestContext, Attempt)> {
        None
    }

    /// Whether `receive` is already known to have something to report.
    fn has_news(&self) -> bool;

    /// Sleeps until a socket or the waker is ready, or for the timeout. It may return early.
    async fn wait(&mut self, timeout: Option<Duration>);
}

#[derive(Default)]
pub struct Activity {
    pub from_sockets: bool,
    pub was_woken: bool,
}

pub struct Turns {
    pub id: ShardId,
    pub shard: Shard,
    pub commands: Receiver<Command>,
    pub mailboxes: Arc<[Mailbox]>,
    pub helpers: Arc<Helpers>,
    /// `None` without JetStream.
    pub files: Option<Files>,
    /// How long to keep polling after activity.
    pub spin: Duration,
}

#[derive(Default)]
struct CommandState {
    may_have_more: bool,
    when_delivered: Option<Sender<()>>,
    is_closing: bool,
}

impl Turns {
    /// Returns after [`Command::CloseAll`], once the last connection has closed and the streams are on disk.
    pub async fn run(mut self, io: &mut impl Io) {
        let mut command_state = CommandState::default();
        let mut due = Vec::new();
        let mut wall_clock_at = Instant::now();
        let mut spin = Spin::new(self.spin, wall_clock_at);
        scheduler::ask_for_short_slices();
        let is_real_time = scheduler::is_real_time();
        let mut meter = TurnMeter::new(self.id, &mut self.shard);
        let mut has_slept = false;
        loop {
            let now = Instant::now();
            meter.start_turn(&mut self.shard, now);
            spin.start_turn(now, scheduler::time_denied);
            if self.files.is_some() && now >= wall_clock_at {
                wall_clock_at = now + WALL_CLOCK_EVERY;
                let (read_at, time_of_day) = super::clocks::now_and_time_of_day();
                self.shard.handle_wall_clock(read_at, time_of_day);
            }
            let activity = io.receive(&mut self.shard, now);
            if activity.from_sockets {
                meter.end_receiving();
            }
            if std::mem::take(&mut has_slept) && activity.was_woken {
                self.shard.count(Counter::WakeupsReceived, 1);
            }
            if activity.was_woken || command_state.may_have_more {
                self.handle_commands(&mut command_state, io, now);
            }
            if let Some(files) = &mut self.files {
                files.finish(&mut self.shard, io, now, activity.was_woken);
            }
            let has_moved = self.shard.advance(now);
            if let Some(files) = &mut self.files {
                files.start(&mut self.shard, io);
            }
            while let Some(job) = self.shard.poll_job() {
                self.helpers.submit(self.id, job);
            }
            while let Some(sleeper) = self.shard.poll_wake() {
                self.mailboxes[sleeper.index()].waker.wake();
                self.shard.count(Counter::WakeupsSent, 1);
            }
            self.shard.take_flushes(&mut due);
            if !due.is_empty() {
                meter.start_sending(&mut self.shard);
            }
            io.send(&mut self.shard, now, &due);
            while let Some((id, action)) = self.shard.poll_action() {
                match action {
                    Action::ResumeInput => io.resume_input(id),
                    Action::EndInput => io.socket(id).end_input(),
                    Action::EndOutput => io.socket(id).end_output(),
                    Action::CountUnacknowledged => {
                        self.shard.handle_unacknowledged(now, id, io.socket(id).unacknowledged_bytes())
                    }
                    Action::Close => io.close(id),
                }
            }
            command_state.when_delivered.take_if(|_| self.shard.has_delivered_all());

            if activity.from_sockets || has_moved {
                spin.note_activity(Instant::now);
            }
            if command_state.is_closing && self.shard.has_stopped() && self.files.as_ref().is_none_or(Files::is_idle) {
                break;
            }
            // Spinning would keep the CPU from the thread that does the disk's work.
            let spins = !self.files.as_ref().is_some_and(Files::is_awaited) && spin.goes_on(now);
            let has_more = command_state.may_have_more || io.has_news();
            let may_yield = if has_more { is_real_time } else { spins };
            if may_yield && self.files.as_ref().is_some_and(Files::is_writing_journal) {
                std::thread::yield_now();
            } else if has_more || spins {
                std::hint::spin_loop();
            } else if self.shard.try_sleep() {
                let now = Instant::now();
                meter.start_sleep(&mut self.shard, now);
                io.wait(self.shard.deadline().map(|deadline| deadline.saturating_duration_since(now))).await;
                has_slept = true;
                self.shard.handle_wake();
            }
        }
        let stats = self.shard.resolver_stats();
        debug!(
            "Shard {} stopped after {} trie walks and {} large routes built",
            self.id.0, stats.walks, stats.large_builds
        );
    }

    fn handle_commands(&mut self, command_state: &mut CommandState, io: &mut impl Io, now: Instant) {
        command_state.may_have_more = true;
        for _ in 0..COMMANDS_PER_TURN_MAX {
            match self.commands.try_recv() {
                Ok(Command::Adopt(socket, new_connection)) => {
                    let id = self.shard.handle_open(now, new_connection);
                    io.adopt(&mut self.shard, now, id, socket);
                }
                // A shard that is closing would wait for it in vain.
                Ok(Command::AdoptDialled(..)) if command_state.is_closing => {}
                Ok(Command::AdoptDialled(socket, new_connection, dial, input)) => {
                    let id = self.shard.handle_dialled(now, new_connection, dial, &input);
                    io.adopt(&mut self.shard, now, id, socket);
                }
                Ok(Command::RunTask(task)) => self.shard.handle_task(task),
                Ok(Command::OpenStreams) => self.shard.open_streams(),
                Ok(Command::AddJetStream(service, workers)) => {
                    self.files = Some(Files::new(self.id, workers, Arc::clone(&self.mailboxes)));
                    self.shard.add_jetstream(now, service);
                    self.shard.handle_wall_clock(now, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
                }
                Ok(Command::StopReading(when_delivered)) => {
                    self.shard.stop_reading();
                    command_state.when_delivered = Some(when_delivered);
                }
                Ok(Command::CloseAll) => {
                    self.shard.close_all(now);
                    command_state.is_closing = true;
                }
                Err(_) => return command_state.may_have_more = false,
            }
        }
    }
}

/// A driver's state for each socket, by connection.
pub struct Sockets<T>(Vec<Option<T>>);

impl<T> Sockets<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn insert(&mut self, id: ConnId, socket: T) {
        if self.0.len() <= id.index() {
            self.0.resize_with(id.index() + 1, || None);
        }
        self.0[id.index()] = Some(socket);
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnId) -> Option<&mut T> {
        self.0[id.index()].as_mut()
    }

    #[inline]
    pub fn open(&mut self, id: ConnId) -> &mut T {
        self.get_mut(id).expect("the shard names only open connections")
    }

    pub fn remove(&mut self, id: ConnId) -> T {
        self.0[id.index()].take().expect("the shard closes a connection once")
    }
}
