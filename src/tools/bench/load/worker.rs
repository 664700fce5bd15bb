//! One generator thread's event loop, from the warm-up to the last check.
//!
//! A run has four phases: warm-up, the measured time, settling (everything sent must arrive), and closing (nothing more
//! may arrive). A worker keeps serving its connections until every worker has left a phase, since they may depend on it.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::time::{ClockId, clock_gettime};

use super::Fault;
use super::client::Client;
use super::role::{Context, Role};
use super::tally::{Clock, Counts, Tally};
use super::wire::Scratch;
use crate::tools::bench::BenchError;
use crate::tools::bench::host::{Memory, Processes, interrupt};

/// Sources get a turn at least this often, in connections served.
const EVENTS_PER_TURN_MAX: usize = 256;
/// How long a worker that may sleep does so, before it looks at the clock and at other workers' progress.
const IDLE_SLEEP: Duration = Duration::from_millis(1);

/// What the workers of a run share.
pub struct SharedState {
    pub workers: usize,
    /// Polls without ever sleeping.
    pub spin: bool,
    /// Whether the far end answers PINGs.
    pub speaks_nats: bool,
    /// How long the server may be silent while something is outstanding.
    pub timeout_ns: u64,
    /// The start and the end of the measured time, which any worker may bring forward for all.
    pub measured_ns: [AtomicU64; 2],
    pub done: AtomicUsize,
    pub settled: AtomicUsize,
    pub closed: AtomicUsize,
    pub failed: AtomicBool,
}

/// One worker's part of the measured time.
pub struct WorkerOutcome {
    pub elapsed_ns: u64,
    /// Time in turns that had something to do.
    pub busy_ns: u64,
    /// The thread's own CPU time.
    pub on_cpu_ns: u64,
    pub counts: Counts,
    /// The server's CPU time and memory, from the worker that watched it.
    pub server: Option<(u64, Memory)>,
    pub tally: Tally,
}

pub struct Worker<'a> {
    shared: &'a SharedState,
    clients: &'a mut [Client],
    /// Each one's index among the clients, and when it next needs a tick.
    sources: Vec<(usize, u64)>,
    poll: Poll,
    events: Events,
    scratch: Scratch,
    tally: Tally,
    clock: Clock,
    now_ns: u64,
    worked_at_ns: u64,
    busy_ns: u64,
}

impl<'a> Worker<'a> {
    /// `start` is called once all is prepared, and gives the run's clock.
    pub fn new(
        shared: &'a SharedState,
        clients: &'a mut [Client],
        tally: Tally,
        start: impl FnOnce() -> Clock,
    ) -> io::Result<Self> {
        let poll = Poll::new().and_then(|poll| {
            for (index, client) in clients.iter().enumerate() {
                let socket = &mut SourceFd(&client.output.stream.as_raw_fd());
                poll.registry().register(socket, Token(index), Interest::READABLE | Interest::WRITABLE)?;
            }
            Ok(poll)
        });
        let sources =
            (0..clients.len()).filter(|&index| clients[index].role.is_source()).map(|index| (index, 0)).collect();
        let (events, scratch) = (Events::with_capacity(EVENTS_PER_TURN_MAX), Scratch::new());
        // Other workers wait in `start`, so it is called even when this one cannot go on.
        let clock = start();
        Ok(Self {
            shared,
            clients,
            sources,
            poll: poll?,
            events,
            scratch,
            tally,
            clock,
            now_ns: 0,
            worked_at_ns: 0,
            busy_ns: 0,
        })
    }

    /// Returns `None` if another worker failed.
    pub fn run(mut self, server: Option<&Processes>) -> Result<Option<WorkerOutcome>, BenchError> {
        let is_task = self.clients.iter().all(|client| client.role.is_task());
        let cpu_ns = || server.map(Processes::cpu_ns).transpose();
        for client in self.clients.iter_mut() {
            // The handshake's last read may have brought more than its PONG.
            client.receive(&mut self.scratch, &mut self.tally, self.clock, false)?;
        }
        self.for_each_role(|role, cx| role.start(cx))?;
        if !is_task {
            self.work_until(|tally| tally.measured_ns.start)?;
        }

        let (began_ns, busy_before_ns, counts_before, cpu_before_ns) =
            (self.now_ns, self.busy_ns, self.tally.counts, cpu_ns()?);
        let on_cpu_before_ns = thread_cpu_ns();
        if is_task {
            self.settle(&self.shared.done)?;
        } else {
            self.work_until(|tally| tally.measured_ns.end)?;
        }
        let on_cpu_ns = thread_cpu_ns() - on_cpu_before_ns;
        let (elapsed_ns, busy_ns) = (self.now_ns - began_ns, self.busy_ns - busy_before_ns);
        let counts = self.tally.counts - counts_before;
        let cpu_used_ns = cpu_ns()?.zip(cpu_before_ns).map(|(after, before)| after - before);

        self.clients.iter_mut().for_each(|client| client.role.stop());
        self.settle(&self.shared.settled)?;
        let memory = server.map(Processes::memory).transpose()?;
        if self.shared.speaks_nats && !self.is_aborted() {
            self.for_each_role(|role, cx| role.close(cx))?;
            self.clients.iter_mut().try_for_each(Client::ping)?;
            self.settle(&self.shared.closed)?;
        }
        let finished = !self.is_aborted();
        Ok(finished.then(|| WorkerOutcome {
            elapsed_ns,
            busy_ns,
            on_cpu_ns,
            counts,
            server: cpu_used_ns.zip(memory),
            tally: self.tally,
        }))
    }

    fn is_aborted(&self) -> bool {
        self.shared.failed.load(Ordering::Relaxed)
    }

    fn for_each_role(&mut self, act: impl Fn(&mut dyn Role, &mut Context) -> Result<(), Fault>) -> Result<(), Fault> {
        self.clients.iter_mut().try_for_each(|client| {
            act(
                &mut *client.role,
                &mut Context { output: &mut client.output, tally: &mut self.tally, clock: self.clock },
            )
        })
    }

    /// Takes at least one turn, so that the measured time is never empty. A role may bring the end forward.
    fn work_until(&mut self, end_ns: fn(&Tally) -> u64) -> Result<(), BenchError> {
        loop {
            self.turn()?;
            self.share_measured_time();
            if self.now_ns >= end_ns(&self.tally) || self.is_aborted() {
                return Ok(());
            }
        }
    }

    fn share_measured_time(&mut self) {
        let own_ns = [&mut self.tally.measured_ns.start, &mut self.tally.measured_ns.end];
        for (own_ns, shared_ns) in own_ns.into_iter().zip(&self.shared.measured_ns) {
            match shared_ns.load(Ordering::Relaxed) {
                earliest_ns if earliest_ns <= *own_ns => *own_ns = earliest_ns,
                _ => _ = shared_ns.fetch_min(*own_ns, Ordering::Relaxed),
            }
        }
    }

    /// Works until nothing is outstanding on any worker; `arrived` counts those that have got there.
    fn settle(&mut self, arrived: &AtomicUsize) -> Result<(), BenchError> {
        self.worked_at_ns = self.clock.now_ns();
        for index in 0..self.clients.len() {
            while let Some(fault) = self.clients[index].outstanding() {
                if self.is_aborted() {
                    return Ok(());
                }
                // Silence is judged by a turn that began after the deadline, so a paused generator blames nobody.
                let overdue = self.now_ns > self.worked_at_ns + self.shared.timeout_ns;
                if !self.turn()? && overdue && self.clients[index].outstanding().is_some() {
                    return Err(fault.into());
                }
            }
        }
        arrived.fetch_add(1, Ordering::Relaxed);
        while arrived.load(Ordering::Relaxed) < self.shared.workers && !self.is_aborted() {
            self.turn()?;
        }
        Ok(())
    }

    /// Serves the sockets that are ready, then lets the sources send. Returns whether there was anything to do.
    fn turn(&mut self) -> Result<bool, BenchError> {
        interrupt::check()?;
        let may_sleep = !self.shared.spin && self.worked_at_ns != self.now_ns;
        match self.poll.poll(&mut self.events, Some(if may_sleep { IDLE_SLEEP } else { Duration::ZERO })) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.events.clear(),
            polled => polled.map_err(BenchError::system("poll the sockets"))?,
        }
        let began_ns = if may_sleep { self.clock.now_ns() } else { self.now_ns };
        let worked = self.serve_sockets()? | self.tick_sources()?;
        self.now_ns = self.clock.now_ns();
        if worked {
            self.busy_ns += self.now_ns - began_ns;
            self.worked_at_ns = self.now_ns;
        }
        Ok(worked)
    }

    fn serve_sockets(&mut self) -> Result<bool, Fault> {
        let mut worked = false;
        for event in &self.events {
            let client = &mut self.clients[event.token().0];
            let ended = event.is_read_closed() || event.is_error();
            if event.is_readable() || ended {
                worked |= client.receive(&mut self.scratch, &mut self.tally, self.clock, ended)?;
            }
            if event.is_writable() && !client.output.is_drained() {
                worked |= client.output.flush()?;
            }
        }
        Ok(worked)
    }

    fn tick_sources(&mut self) -> Result<bool, Fault> {
        let mut worked = false;
        let now_ns = if self.tally.is_timed() { self.clock.now_ns() } else { self.now_ns };
        for (index, wake_ns) in self.sources.iter_mut().filter(|(_, wake_ns)| *wake_ns <= now_ns) {
            let client = &mut self.clients[*index];
            let cx = &mut Context { output: &mut client.output, tally: &mut self.tally, clock: self.clock };
            match client.role.tick(cx) {
                Ok(sent) => worked |= sent,
                Err(fault) => {
                    // A server says why before it closes, and that is worth more than the broken pipe.
                    client.receive(&mut self.scratch, &mut self.tally, self.clock, true)?;
                    return Err(fault);
                }
            }
            *wake_ns = client.role.wake_ns();
        }
        Ok(worked)
    }
}

fn thread_cpu_ns() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
