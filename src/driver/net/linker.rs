//! Carries out the topology's orders on a thread of its own: it dials other servers, and passes word to the shards.
//!
//! Each dial blocks a thread of its own, so that no unreachable server delays the others. A stop does not wait for those.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

use super::adopter::Adopter;
use super::dial::{Dialled, dial};
use crate::cluster::{DialError, DialPlan, Order};
use crate::driver::mailbox::Command;
use crate::driver::or_abort;
use crate::shard::announce_cluster;

/// Further dials wait for one of these to end.
const DIALS_UNDER_WAY_MAX: usize = 64;

/// Dropping this ends the dialling.
pub struct Linker {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    adopter: Arc<Adopter>,
    dials_under_way: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Linker {
    pub fn start(adopter: Arc<Adopter>) -> io::Result<Self> {
        let state =
            Arc::new(State { adopter, dials_under_way: AtomicUsize::new(0), is_stopping: AtomicBool::new(false) });
        let its_state = Arc::clone(&state);
        let thread = thread::Builder::new().name("corelay-links".into()).spawn(|| or_abort(move || its_state.run()))?;
        Ok(Self { state, thread: Some(thread) })
    }
}

impl Drop for Linker {
    fn drop(&mut self) {
        self.state.is_stopping.store(true, Release);
        self.state.adopter.shards.shared.cluster.drive(|topology| topology.stop());
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl State {
    fn run(self: &Arc<Self>) {
        let (shards, mut waiting_dials, this_thread) = (&self.adopter.shards, VecDeque::new(), thread::current());
        shards.shared.cluster.set_waker(move || this_thread.unpark());
        while !self.is_stopping.load(Acquire) {
            let (next_at, orders): (_, Vec<_>) = shards.shared.cluster.drive(|topology| {
                (topology.advance(Instant::now()), std::iter::from_fn(|| topology.poll_order()).collect())
            });
            let has_news_for_clients = orders.iter().any(|order| matches!(order, Order::TellClients));
            for order in orders {
                match order {
                    Order::Dial(plan) => waiting_dials.push_back(plan),
                    Order::Send(link, line) => {
                        shards.tell(link.conn.shard(), move |shard, now| shard.send_on_link(now, link, &line))
                    }
                    Order::Close(link, refusal) => {
                        shards.tell(link.conn.shard(), move |shard, now| shard.close_link(now, link, &refusal))
                    }
                    Order::TellClients => {}
                }
            }
            while self.dials_under_way.load(Acquire) < DIALS_UNDER_WAY_MAX
                && let Some(plan) = waiting_dials.pop_front()
            {
                self.start_dial(plan);
            }
            if has_news_for_clients {
                // Waiting joins the news that come meanwhile into one more round.
                shards.ask(|_| announce_cluster());
                // That wait may have swallowed a wake-up.
                continue;
            }
            match next_at {
                Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
    }

    fn start_dial(self: &Arc<Self>, plan: Box<DialPlan>) {
        self.dials_under_way.fetch_add(1, Release);
        let (state, its_plan, linker) = (Arc::clone(self), plan.clone(), thread::current());
        let run = move || state.finish_dial(&its_plan, state.dial(&its_plan), &linker);
        if let Err(error) = thread::Builder::new().name("corelay-dial".into()).spawn(|| or_abort(run)) {
            self.finish_dial(&plan, Err(DialError::Failed(error.to_string())), &thread::current());
        }
    }

    fn dial(&self, plan: &DialPlan) -> Result<(), DialError> {
        let settings = self.adopter.shards.shared.settings();
        let Dialled { socket, address, codec, input } = dial(plan, &settings.config, &settings.transports)?;
        let shard = self.adopter.pick_shard().map_err(|error| DialError::Failed(error.to_string()))?;
        if !self.is_stopping.load(Acquire) {
            let command = |socket, new| Command::AdoptDialled(socket, new, (Box::new(plan.clone()), codec), input);
            self.adopter.hand_over(shard, (socket.into(), address), plan.purpose.kind().listener_kind(), command);
        }
        Ok(())
    }

    fn finish_dial(&self, plan: &DialPlan, outcome: Result<(), DialError>, linker: &Thread) {
        if let Err(error) = outcome {
            self.adopter
                .shards
                .shared
                .cluster
                .drive(|topology| topology.handle_dial_error(Instant::now(), plan, &error));
        }
        self.dials_under_way.fetch_sub(1, Release);
        linker.unpark();
    }
}
