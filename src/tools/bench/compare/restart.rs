//! Times a recovery: fills a stream, kills the server, and starts it again on the same store.
//!
//! The time runs from just before the new process is spawned until the stream's count is right and its last message
//! reads back. The page cache stays warm, as it does after any crash that spares the machine.

use std::time::{Instant, SystemTime};

use super::launch::Running;
use super::runner::Runner;
use crate::tools::bench::BenchError;
use crate::tools::bench::load::{Outcome, Streams};

pub fn run(runner: &Runner) -> Result<Outcome, String> {
    // The thread that watches for the server must keep off the server's CPU.
    let pinned = || {
        runner.cpus.generator.pin_thread().map_err(|error| format!("cannot pin the generator: {error}"))?;
        fill_and_restart(runner)
    };
    std::thread::scope(|scope| scope.spawn(pinned).join().expect("a panic ends the process"))
}

fn fill_and_restart(runner: &Runner) -> Result<Outcome, String> {
    let filling = Instant::now();
    // Dropping a server sends it SIGKILL, and waits until it is gone.
    let (streams, filled) = runner.drive(runner.start()?, |setup| {
        let streams = Streams::create(runner.load, setup)?;
        streams.fill(setup).map(|filled| (streams, filled))
    })?;
    let (setup, began, restarting) = (filling.elapsed(), SystemTime::now(), Instant::now());
    // A second attempt would hide a recovery that failed.
    let server = Running::start_once(&|ports| runner.command(ports, None), runner.listeners(None), &runner.cpus.server)
        .map_err(|reason| format!("cannot start the server again: {reason}"))?;
    let recovered = runner.drive(vec![server], |again| {
        streams.await_contents(again)?;
        let elapsed_ns = restarting.elapsed().as_nanos() as u64;
        let used = again.processes.map(|server| Ok::<_, BenchError>((server.cpu_ns()?, server.memory()?)));
        Ok((elapsed_ns, used.transpose()?))
    });
    let (elapsed_ns, server) = recovered.map_err(|error| format!("after the restart: {error}"))?;
    Ok(Outcome { setup, began, elapsed_ns, server, generator_busy: 0.0, generator_preempted: 0.0, ..filled })
}
