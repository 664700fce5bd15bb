//! One shard's streams: hands each its messages and completions, and gives those that have work a slice of the turn.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::address::{Address, CommandKind, StreamSlot};
use super::api::Endpoint;
use super::api_entry::Reception;
use super::context::{Answer, Command, Context, Subscribers};
use super::output::OutputBatch;
use super::stream::{PACING_POLL, Stream, StreamMark};
use super::waiting_requests::{WaitingRequest, WaitingRequests};
use super::{ConsumerInfoJob, Service};
use crate::base::ids::{ClientId, ShardId, SubId, Via};
use crate::base::time::{Nanos, SteadyTime};
use crate::metrics::Timing;
use crate::protocol::Message;
use crate::rings::Origin;
use crate::store::{Completion, JobResult, Journal, Request, Writer};
use crate::sublist::Target;

/// What may wait for a stream, or for the API, before it takes no more from other servers. nats-server has the same.
const LINK_BACKLOG_BYTES_MAX: usize = 128 << 20;
/// With this much of the API's answers unsent or requests waiting, its clients pause. Streams' outputs do not count, or a flood of those
/// would hold every account's clients for as long as it lasted.
const READY_BYTES_ENOUGH: usize = 8 << 20;
const TIMERS_PER_TURN_MAX: usize = 64;
/// What one trim frees, unless the caches are small. It frees more for each stream, since it looks at all of them.
const TRIM_BYTES: usize = 1 << 20;
const TRIM_BYTES_PER_STREAM: usize = 4 << 10;
/// However small the caches are, they grow by this much for each stream before the next trim, which pays for its pass.
const GROWTH_BYTES_PER_STREAM_MIN: usize = 256;
const REVIEWS_PER_STEP_MAX: usize = 8;
/// How long a [`ConsumerInfoJob`] may wait for the disk, or for streams' long commands.
const INFO_JOB_WAIT_MAX: Nanos = Nanos::from_secs(2);

/// What became of a message.
pub enum Handled {
    Taken,
    /// An API request, which took much longer than a message does.
    Answered,
    /// The message is for this stream, which may be on another shard.
    Forward(Target),
}

/// Who has made a request to the disk, and gets its completion.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiskUser {
    Stream(StreamSlot),
    Journal,
}

/// A stream, with what its engine needs to schedule it.
struct StreamEntry {
    stream: Box<Stream>,
    is_runnable: bool,
    /// The stream's entry in the timers, which is at or before its deadline.
    timer: Option<SteadyTime>,
    cache_bytes: usize,
}

pub struct Engine {
    service: Arc<Service>,
    cx: Context,
    streams: Vec<Option<StreamEntry>>,
    /// The streams that have work. A stream is at most once in this queue, and at most once in the timers.
    runnable: VecDeque<StreamSlot>,
    timers: BTreeSet<(SteadyTime, StreamSlot)>,
    /// The streams' requests to the disk. Each stream has a few under way at most.
    requests: VecDeque<(StreamSlot, Request)>,
    journal: Journal,
    waiting: WaitingRequests,
    cache_bytes: usize,
    /// What the caches held after they were last trimmed.
    trimmed_bytes: usize,
    is_api_congested: bool,
    is_stopping: bool,
}

impl Engine {
    pub fn new(shard: ShardId, service: Arc<Service>, seed: u64) -> Self {
        Self {
            cx: Context::new(shard, Arc::<Service>::clone(&service), seed),
            journal: Journal::new(service.rings.shards(), seed.rotate_left(32)),
            service,
            streams: Vec::new(),
            runnable: VecDeque::new(),
            timers: BTreeSet::new(),
            requests: VecDeque::new(),
            waiting: WaitingRequests::default(),
            cache_bytes: 0,
            trimmed_bytes: 0,
            is_api_congested: false,
            is_stopping: false,
        }
    }

    /// Whether the engine of whichever shard has a message for this subscription should be given it.
    #[inline]
    pub fn is_everywhere(sub: SubId) -> bool {
        Address::parts(sub).0 == CommandKind::Api
    }

    #[inline]
    pub fn is_pull(sub: SubId) -> bool {
        Address::parts(sub).0 == CommandKind::Pull
    }

    #[inline]
    pub fn is_publish(sub: SubId) -> bool {
        Address::parts(sub).0 == CommandKind::Publish
    }

    #[inline]
    pub fn is_copy(sub: SubId) -> bool {
        Address::parts(sub).0 == CommandKind::Copy
    }

    /// Where a traced message goes in place of `target`, if that stores messages.
    pub fn traced(target: Target) -> Option<Target> {
        let sub = Address::with_kind(target.sub, CommandKind::Traced);
        Self::is_publish(target.sub).then_some(Target { sub, ..target })
    }

    pub fn api(&self) -> Target {
        Address::of_api(self.cx.shard()).target(CommandKind::Api)
    }

    /// `now` must never go back.
    pub fn set_time(&mut self, now: SteadyTime) {
        self.cx.now = now;
    }

    /// The time of day has jumped by `size`.
    #[cold]
    pub fn handle_clock_step(&mut self, size: Nanos) {
        self.cx.stepped += size;
        for index in 0..self.streams.len() {
            if let Some(entry) = &mut self.streams[index] {
                entry.stream.handle_clock_step(&self.cx, size);
                self.wake(StreamSlot(index as u16));
            }
        }
    }

    /// Takes over this shard's share of the streams that were on disk.
    pub fn open_streams(&mut self) {
        while !self.follow_accounts() {}
    }

    /// Reviews a few of the streams whose accounts a reload has changed. Returns whether it is done.
    pub fn follow_accounts(&mut self) -> bool {
        for _ in 0..REVIEWS_PER_STEP_MAX {
            let Some(slot) = self.service.registry.poll_review(self.cx.shard()) else { return true };
            self.unpark(slot);
            if let Some(Some(entry)) = self.streams.get_mut(slot.index()) {
                if let Some(saved) = self.service.registry.take_reopened(slot) {
                    entry.stream.come_online(&*self.service, *saved);
                    if let Some(observer) = &self.service.effect_observer {
                        entry.stream.start_sharing_effects(&**observer);
                    }
                }
                entry.stream.follow_account(&*self.service);
                self.wake(slot);
            }
        }
        false
    }

    /// Describes a few consumers. Returns whether the job is done.
    pub fn collect_consumer_infos(&mut self, info_job: &mut ConsumerInfoJob) -> bool {
        let may_wait = self.cx.now < *info_job.waits_until.get_or_insert(self.cx.now + INFO_JOB_WAIT_MAX);
        let Some((address, consumers)) = info_job.left.last_mut() else { return true };
        let entry = self.streams.get_mut(address.slot.index()).and_then(Option::as_mut);
        let mut is_done = true;
        if let Some(StreamEntry { stream, .. }) = entry.filter(|entry| entry.stream.address() == *address) {
            self.cx.outputs.speak_for(*address);
            is_done = stream.describe_more_consumers(&mut self.cx, consumers, may_wait);
            self.wake(address.slot);
        }
        info_job.done.extend(info_job.left.pop_if(|_| is_done));
        info_job.left.is_empty()
    }

    #[cold]
    fn unpark(&mut self, slot: StreamSlot) {
        if let Some(mut stream) = self.service.registry.unpark(self.cx.shard(), slot) {
            stream.follow_account(&*self.service);
            if let Some(observer) = &self.service.effect_observer {
                stream.start_sharing_effects(&**observer);
            }
            if self.streams.len() <= slot.index() {
                self.streams.resize_with(slot.index() + 1, || None);
            }
            match &mut self.streams[slot.index()] {
                // The catalog has given the slot away, so it has removed the stream that has yet to notice that.
                Some(entry) => {
                    let mut removed = std::mem::replace(&mut entry.stream, stream);
                    self.cx.outputs.speak_for(removed.address());
                    removed.finish_leaving(&mut self.cx);
                    assert!(removed.is_gone(), "a slot is reused only after its stream's removal");
                    removed.store_mut().leave_journal(self.cx.now, &mut self.journal, Writer(slot.0));
                }
                vacant => *vacant = Some(StreamEntry { stream, is_runnable: false, timer: None, cache_bytes: 0 }),
            }
            self.wake(slot);
        }
    }

    #[inline]
    fn wake(&mut self, slot: StreamSlot) {
        if let Some(entry) = &mut self.streams[slot.index()]
            && !std::mem::replace(&mut entry.is_runnable, true)
        {
            self.runnable.push_back(slot);
        }
    }

    /// Never refuses. A stream that has too much to do marks itself congested, and its sources should pause.
    #[inline]
    pub fn handle_message(&mut self, sub: SubId, message: &Message<'_>, origin: &Origin) -> Handled {
        let (kind, slot) = Address::parts(sub);
        let client = if origin.via == Via::Local { origin.client } else { ClientId::BEYOND_A_LINK };
        let command = Command { kind, message: *message, client, conn: origin.conn };
        if origin.via != Via::Local && self.refuses_from_link(sub, &command) {
            return Handled::Taken;
        } else if kind == CommandKind::Api {
            return self.handle_request(&command, origin);
        }
        if !self.hand_to_stream(sub, &command) {
            self.unpark(slot);
            if !self.hand_to_stream(sub, &command) {
                self.speak_for_api(origin);
                self.cx.turn_away(&command);
            }
        }
        if kind == CommandKind::Request { Handled::Answered } else { Handled::Taken }
    }

    /// A link cannot be paused, so beyond a bound its commands are refused, and those for a flooded API are dropped.
    #[inline(never)]
    fn refuses_from_link(&mut self, sub: SubId, command: &Command<'_>) -> bool {
        if command.kind == CommandKind::Api {
            return self.cx.outputs.api_ready_bytes() + self.waiting.bytes() > LINK_BACKLOG_BYTES_MAX;
        }
        let slot = Address::parts(sub).1;
        let Some(Some(StreamEntry { stream, .. })) = self.streams.get_mut(slot.index()) else { return false };
        let is_refused =
            stream.address().generation == sub.generation && stream.backlog_bytes() > LINK_BACKLOG_BYTES_MAX;
        if is_refused {
            self.cx.outputs.speak_for(stream.address());
            stream.refuse_overload(&mut self.cx, command);
            self.wake(slot);
        }
        is_refused
    }

    /// Returns false if the engine does not have the stream.
    #[inline]
    fn hand_to_stream(&mut self, sub: SubId, command: &Command<'_>) -> bool {
        let slot = Address::parts(sub).1;
        let Some(Some(StreamEntry { stream, .. })) = self.streams.get_mut(slot.index()) else { return false };
        if stream.address().generation != sub.generation {
            return false;
        }
        self.cx.outputs.speak_for(stream.address());
        stream.handle(&mut self.cx, command);
        self.wake(slot);
        true
    }

    fn speak_for_api(&mut self, requester: &Origin) {
        self.cx.outputs.speak_for(Address { account: requester.account, ..Address::of_api(self.cx.shard()) });
    }

    #[inline(never)]
    fn handle_request(&mut self, command: &Command<'_>, origin: &Origin) -> Handled {
        self.speak_for_api(origin);
        let handled = match self.cx.receive_request(&self.service, command) {
            Reception::Answered => Handled::Answered,
            Reception::ForStream(stream) => Handled::Forward(stream.target(CommandKind::Request)),
            Reception::Waits(proposal) => {
                self.waiting.push(proposal, &command.message, *origin);
                Handled::Answered
            }
        };
        self.update_api_congestion();
        handled
    }

    /// A request whose stream the catalog has now created. It should be handed to the API again. Those that the catalog
    /// has refused are answered on the way.
    #[inline]
    pub fn poll_resumed_request(&mut self) -> Option<WaitingRequest> {
        loop {
            let (request, outcome) = self.waiting.poll_decided()?;
            let Err(error) = outcome else { return Some(request) };
            let (message, Origin { client, conn, .. }) = (request.message(), request.origin);
            let endpoint = Endpoint::find(message.subject).expect("only a request to an endpoint waits");
            self.speak_for_api(&request.origin);
            let command = Command { kind: CommandKind::Api, message, client, conn };
            self.cx.answer_now(&command, &Answer::error(endpoint.response_type, &error));
        }
    }

    #[inline]
    fn stream_of(&mut self, sub: SubId) -> Option<&mut Stream> {
        let (kind, slot) = Address::parts(sub);
        let stream = &mut *self.streams.get_mut(slot.index())?.as_mut()?.stream;
        (kind != CommandKind::Api && stream.address().generation == sub.generation).then_some(stream)
    }

    /// Call before a sampled message is handled. `None` if no stream is behind this subscription.
    pub fn mark(&mut self, sub: SubId) -> Option<StreamMark> {
        self.stream_of(sub).map(|stream| stream.mark(Address::parts(sub).0))
    }

    /// Has the answer to the message that was just handled, and its first delivery, carry this timing.
    pub fn follow_command(&mut self, sub: SubId, before: StreamMark, timing: &Timing) {
        let now = self.cx.now;
        self.stream_of(sub).into_iter().for_each(|stream| stream.follow_command(now, before, timing));
    }

    fn update_api_congestion(&mut self) {
        let is_held = self.service.rings.sender_holds.is_held(self.api().conn);
        let is_congested = is_held || self.cx.outputs.api_ready_bytes() + self.waiting.bytes() > READY_BYTES_ENOUGH;
        if std::mem::replace(&mut self.is_api_congested, is_congested) != is_congested {
            self.cx.host.set_congested(Address::of_api(self.cx.shard()), is_congested);
        }
    }

    pub fn handle_completion(&mut self, user: DiskUser, completion: Completion) {
        match (user, completion) {
            (DiskUser::Stream(slot), completion) => {
                let entry =
                    self.streams[slot.index()].as_mut().expect("a stream stays until its requests are answered");
                entry.stream.handle_completion(self.cx.now, completion);
                self.wake(slot);
            }
            (DiskUser::Journal, Completion::Job(JobResult::Journal(completion))) => {
                self.journal.handle_completion(self.cx.now, completion);
                self.pass_on_notices();
            }
            (DiskUser::Journal, _) => panic!("a completion answers a request"),
        }
    }

    /// Writes the small commits of all streams together. Call it at the end of each turn.
    #[inline]
    pub fn advance_journal(&mut self) {
        self.journal.advance(self.cx.now);
        self.pass_on_notices();
    }

    #[inline]
    fn pass_on_notices(&mut self) {
        while let Some((Writer(slot), notice)) = self.journal.poll_notice() {
            if let Some(entry) = &mut self.streams[usize::from(slot)] {
                entry.stream.store_mut().handle_notice(notice);
                self.wake(StreamSlot(slot));
            }
        }
    }

    /// Wakes the streams whose time has come, and returns how many have work.
    pub fn fire_timers(&mut self) -> usize {
        if self.is_api_congested {
            self.update_api_congestion();
        }
        for _ in 0..TIMERS_PER_TURN_MAX {
            let Some(&(_, slot)) = self.timers.first().filter(|(at, _)| *at <= self.cx.now) else { break };
            self.timers.pop_first();
            self.streams[slot.index()].iter_mut().for_each(|entry| entry.timer = None);
            self.wake(slot);
        }
        self.runnable.len()
    }

    /// Gives the stream that has waited longest a slice. Returns whether it had to leave work for another.
    pub fn run_next(&mut self, subscribers: &mut impl Subscribers) -> bool {
        let Some(slot) = self.runnable.pop_front() else { return false };
        let entry = self.streams[slot.index()].as_mut().expect("a stream leaves when it runs");
        self.cx.outputs.speak_for(entry.stream.address());
        entry.stream.store_mut().look_at_journal(&self.journal);
        let mut has_more = entry.stream.run(&mut self.cx, subscribers, self.is_stopping);
        entry.stream.store_mut().write_journal(self.cx.now, &mut self.journal, Writer(slot.0));
        if let Some(observer) = &self.service.effect_observer {
            has_more |= entry.stream.share_effects(&**observer);
        }
        self.requests.extend(std::iter::from_fn(|| entry.stream.poll_request()).map(|request| (slot, request)));
        let (cache_bytes, is_gone) = (entry.stream.cache_bytes(), entry.stream.is_gone());
        self.cache_bytes -= std::mem::replace(&mut entry.cache_bytes, if is_gone { 0 } else { cache_bytes });
        self.cache_bytes += entry.cache_bytes;
        let deadline = entry.stream.deadline();
        if is_gone || deadline.is_some_and(|deadline| entry.timer.is_none_or(|at| deadline < at)) {
            if let Some(at) = entry.timer {
                self.timers.remove(&(at, slot));
            }
            entry.timer = deadline.filter(|_| !is_gone);
            self.timers.extend(entry.timer.map(|at| (at, slot)));
        }
        entry.is_runnable = has_more && !is_gone;
        if entry.is_runnable {
            self.runnable.push_back(slot);
        } else if is_gone {
            entry.stream.store_mut().leave_journal(self.cx.now, &mut self.journal, Writer(slot.0));
            self.streams[slot.index()] = None;
        }
        self.trim_caches();
        has_more
    }

    /// Brings the caches a step below their limit, by cutting those that are above an equal share of it.
    fn trim_caches(&mut self) {
        let bytes_max = self.service.cache_bytes_per_shard;
        let step_bytes = (TRIM_BYTES + self.streams.len() * TRIM_BYTES_PER_STREAM).min(bytes_max / 8);
        self.trimmed_bytes = self.trimmed_bytes.min(self.cache_bytes);
        let growth_bytes = (step_bytes / 2).max(self.streams.len() * GROWTH_BYTES_PER_STREAM_MIN);
        if self.cache_bytes <= bytes_max.max(self.trimmed_bytes + growth_bytes) {
            return;
        }
        let mut holders: Vec<_> = self.streams.iter_mut().flatten().filter(|entry| entry.cache_bytes > 0).collect();
        holders.sort_unstable_by_key(|entry| entry.cache_bytes);
        let (count, mut kept_bytes) = (holders.len(), 0);
        for (index, entry) in holders.into_iter().enumerate() {
            let share_bytes = (bytes_max - step_bytes).saturating_sub(kept_bytes) / (count - index);
            entry.cache_bytes = entry.stream.trim_cache(share_bytes);
            kept_bytes += entry.cache_bytes;
        }
        (self.cache_bytes, self.trimmed_bytes) = (kept_bytes, kept_bytes);
    }

    /// Outputs to publish, in order. The batch should come back through [`Engine::recycle`].
    pub fn poll_outputs(&mut self) -> Option<OutputBatch> {
        self.cx.outputs.poll()
    }

    pub fn recycle(&mut self, batch: OutputBatch) {
        self.cx.outputs.recycle(batch);
        self.update_api_congestion();
    }

    pub fn has_outputs(&self) -> bool {
        self.cx.outputs.ready_bytes() > 0
    }

    pub fn poll_request(&mut self) -> Option<(DiskUser, Request)> {
        let of_journal = self.journal.poll_request().map(|request| (DiskUser::Journal, request));
        of_journal.or_else(|| self.requests.pop_front().map(|(slot, request)| (DiskUser::Stream(slot), request)))
    }

    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty() || !self.requests.is_empty() || self.journal.has_requests()
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        let api = (self.is_api_congested || !self.waiting.is_empty()).then_some(self.cx.now + PACING_POLL);
        self.timers.first().map(|&(at, _)| at).into_iter().chain(api).chain(self.journal.deadline()).min()
    }

    /// From now on no consumer delivers, and every change is synced at once.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.journal.stop();
        (0..self.streams.len()).for_each(|index| self.wake(StreamSlot(index as u16)));
    }

    /// Whether every command has been carried out and answered.
    pub fn has_answered_all(&self) -> bool {
        !self.has_outputs()
            && self.waiting.is_empty()
            && self.streams.iter().flatten().all(|entry| entry.stream.has_answered_all())
    }

    /// After `stop`: whether the disk has everything.
    pub fn has_stopped(&self) -> bool {
        !self.has_work()
            && self.journal.has_stopped()
            && self.streams.iter().flatten().all(|entry| entry.stream.has_stopped())
    }
}
