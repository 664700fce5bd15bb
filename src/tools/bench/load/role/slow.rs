//! A slow worker. Like a client library, it reads its socket at once and queues the messages; the role within then gets
//! them one at a time, each when its work is done. The senders' windows limit that queue.

use std::collections::VecDeque;

use super::{Context, Role};
use crate::protocol::server_op::Message;
use crate::tools::bench::load::Fault;

struct Queued {
    subject: Vec<u8>,
    sid: Vec<u8>,
    reply: Option<Vec<u8>>,
    headers: Vec<u8>,
    payload: Vec<u8>,
    done_ns: u64,
}

pub struct Slow {
    role: Box<dyn Role>,
    work_ns: u64,
    /// How long after the measured time it still takes its time, so that a backlog's latencies are true.
    grace_ns: u64,
    queue: VecDeque<Queued>,
    is_stopped: bool,
}

impl Slow {
    pub fn new(role: Box<dyn Role>, work_ns: u64, grace_ns: u64) -> Self {
        Self { role, work_ns, grace_ns, queue: VecDeque::new(), is_stopped: false }
    }
}

impl Role for Slow {
    fn start(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.role.start(cx)
    }

    fn is_source(&self) -> bool {
        true
    }

    fn is_task(&self) -> bool {
        self.role.is_task()
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let now_ns = cx.clock.now_ns();
        let is_timed = cx.tally.is_timed();
        let is_hurried = self.is_stopped && (!is_timed || now_ns >= cx.tally.measured_ns.end + self.grace_ns);
        let mut has_finished_any = false;
        while self.queue.front().is_some_and(|queued| queued.done_ns <= now_ns || is_hurried)
            && let Some(queued) = self.queue.pop_front()
        {
            let Queued { subject, sid, reply, headers, payload, done_ns } = &queued;
            cx.tally.gave_up |= is_timed && *done_ns > now_ns;
            self.role.handle_message(&Message { subject, sid, reply: reply.as_deref(), headers, payload }, cx)?;
            has_finished_any = true;
        }
        if has_finished_any {
            self.role.end_read(cx)?;
        }
        // While the run settles, work in hand must not pass for the server's silence.
        Ok(self.role.tick(cx)? || has_finished_any || (self.is_stopped && !self.queue.is_empty()))
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        let begins_ns = self.queue.back().map_or(0, |last| last.done_ns).max(cx.clock.now_ns());
        self.queue.push_back(Queued {
            subject: message.subject.into(),
            sid: message.sid.into(),
            reply: message.reply.map(Vec::from),
            headers: message.headers.into(),
            payload: message.payload.into(),
            done_ns: begins_ns + self.work_ns,
        });
        Ok(())
    }

    fn stop(&mut self) {
        self.is_stopped = true;
        self.role.stop();
    }

    fn close(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.role.close(cx)
    }

    fn outstanding(&self) -> Option<Fault> {
        self.role.outstanding().or((!self.queue.is_empty()).then_some(Fault::Stalled))
    }
}
