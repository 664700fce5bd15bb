//! The system account: events about the broker and its clients, and answers to requests under `$SYS.REQ`.
//!
//! The broker takes part as one more client, so subscriptions, imports and flow control apply to it as to any other. One
//! thread reads that connection and waits for nothing else. A second publishes events and answers the system account.
//! A third answers requests that other accounts imported, so that they cannot crowd out an operator's.

mod events;
mod fair_queue;
mod internal_client;
mod reply;
mod requests;
mod roster;

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use serde_json::{Value, json};
use tracing::warn;

use self::events::EventPublisher;
use self::fair_queue::FairQueue;
use self::internal_client::{InternalClient, Request};
use self::roster::Roster;
use super::reports::{joined, sparse};
use super::{Observer, spawn};
use crate::config::ExportKind;
use crate::protocol::NATS_VERSION;
use crate::shard::Event;

/// Events that wait to be published: enough for every client of a full broker to leave at once. Later ones are dropped,
/// and the log says how many.
const EVENTS_MAX: usize = 1 << 17;
/// Requests that wait, from each account. Later ones get no answer.
const REQUESTS_MAX: usize = 1024;

/// Dropping it announces the shutdown and waits for its threads.
pub struct System {
    context: Arc<SystemContext>,
    queue: Queue,
    publisher: Option<JoinHandle<()>>,
    others: Vec<JoinHandle<()>>,
}

/// What the threads share.
struct SystemContext {
    observer: Arc<Observer>,
    client: InternalClient,
    last_seq: AtomicU64,
    roster: Mutex<Roster>,
    /// Takes `RELOAD` requests to the thread that carries them out.
    reloads: Mutex<Option<SyncSender<Request>>>,
}

enum Work {
    Event(Event),
    Request(Request),
    /// Somebody may have begun to listen.
    Wake,
    LameDuck,
    Stop,
}

/// Adding to it never waits.
#[derive(Clone)]
struct Queue {
    sender: Sender<Work>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    events: AtomicUsize,
    requests: AtomicUsize,
    dropped_events: AtomicUsize,
}

impl Backlog {
    /// The count that this belongs to, and its limit.
    fn count_of(&self, work: &Work) -> Option<(&AtomicUsize, usize)> {
        match work {
            Work::Event(_) => Some((&self.events, EVENTS_MAX)),
            Work::Request(_) => Some((&self.requests, REQUESTS_MAX)),
            _ => None,
        }
    }
}

impl Queue {
    fn push(&self, work: Work) {
        if let Some((count, max)) = self.backlog.count_of(&work)
            && count.fetch_add(1, SeqCst) >= max
        {
            count.fetch_sub(1, SeqCst);
            self.backlog.dropped_events.fetch_add(usize::from(matches!(work, Work::Event(_))), SeqCst);
        } else {
            _ = self.sender.send(work);
        }
    }
}

impl System {
    pub fn start(observer: &Arc<Observer>) -> io::Result<Self> {
        let (client, socket) =
            InternalClient::open(observer.remote.clone(), requests::filters(&observer.settings().info.server_id))?;
        let context = SystemContext {
            observer: Arc::clone(observer),
            client,
            last_seq: 0.into(),
            roster: Mutex::default(),
            reloads: Mutex::default(),
        };
        let ((sender, work), (imports, imported)) = (mpsc::channel(), mpsc::channel());
        let queue = Queue { sender, backlog: Arc::default() };
        let mut system = Self { context: Arc::new(context), queue, publisher: None, others: Vec::new() };

        let (context, queue) = (Arc::clone(&system.context), system.queue.clone());
        let lines = Arc::new(Mutex::new(FairQueue::new(REQUESTS_MAX)));
        let waiting = Arc::clone(&lines);
        let sort = move |request: Request| match request.origin.as_ref().map(|origin| origin.acc.clone()) {
            // The channel only counts them.
            Some(account) => _ = lines.lock().expect("a panic aborts").join(account, request).then(|| imports.send(())),
            None => queue.push(Work::Request(request)),
        };
        system.others.push(spawn("system-link", move || context.client.read(socket, sort))?);
        let context = Arc::clone(&system.context);
        let requests = imported.into_iter().filter_map(move |()| waiting.lock().expect("a panic aborts").serve());
        let answer = move || requests.take_while(|_| context.client.is_open()).for_each(|it| context.answer(it));
        system.others.push(spawn("system-imports", answer)?);
        let (context, backlog) = (Arc::clone(&system.context), Arc::clone(&system.queue.backlog));
        system.publisher = Some(spawn("system-events", move || context.run(&work, &backlog))?);

        let queue = system.queue.clone();
        observer.remote.shared.event_sink.set_reader(move |event| queue.push(Work::Event(event)));
        Ok(system)
    }

    /// Call when new settings or changed accounts have come into force.
    pub fn follow_settings(&self) {
        let shared = &self.context.observer.remote.shared;
        let is_exported = shared.read_accounts(|accounts| {
            let mut imports = shared.system_account.into_iter().flat_map(|id| accounts.imports_leaving(id));
            imports.any(|(_, import)| import.kind == ExportKind::Stream)
        });
        shared.event_sink.set_exported(is_exported);
        self.queue.push(Work::Wake);
    }

    pub fn announce_lame_duck(&self) {
        self.queue.push(Work::LameDuck);
    }

    pub fn on_reload_request(&self, reload: impl Fn() -> Result<(), String> + Send + 'static) {
        let ((sender, requests), context) = (mpsc::sync_channel(16), Arc::downgrade(&self.context));
        let serve = move || {
            for request in requests {
                let outcome = reload();
                context.upgrade().inspect(|context| context.confirm(&request, outcome));
            }
        };
        match spawn("system-reload", serve) {
            Ok(_) => *self.context.reloads.lock().expect("a panic aborts") = Some(sender),
            Err(error) => warn!("Cannot take RELOAD requests: {error}"),
        }
    }
}

impl Drop for System {
    fn drop(&mut self) {
        self.context.client.hurry();
        self.queue.push(Work::Stop);
        _ = self.publisher.take().map(JoinHandle::join);
        self.context.client.close();
        self.others.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl SystemContext {
    fn run(&self, queue: &Receiver<Work>, backlog: &Backlog) {
        let mut publisher = EventPublisher::new(self);
        loop {
            let next = match publisher.deadline() {
                Some(deadline) => queue.recv_timeout(deadline.saturating_duration_since(Instant::now())),
                None => queue.recv().map_err(RecvTimeoutError::from),
            };
            next.as_ref().ok().and_then(|work| backlog.count_of(work)).map(|(count, _)| count.fetch_sub(1, SeqCst));
            match next {
                Ok(Work::Event(event)) => publisher.tell(&event),
                Ok(Work::Request(news)) if requests::is_news(&news) => publisher.hear(&news),
                Ok(Work::Request(request)) if self.client.is_open() => self.answer(request),
                Ok(Work::LameDuck) => publisher.tell_of_server("LAMEDUCK"),
                Ok(Work::Request(_) | Work::Wake) | Err(RecvTimeoutError::Timeout) => {}
                Ok(Work::Stop) | Err(RecvTimeoutError::Disconnected) => return publisher.tell_of_server("SHUTDOWN"),
            }
            let is_idle = backlog.events.load(SeqCst) == 0;
            publisher.keep_time(Instant::now(), is_idle);
            if is_idle && let dropped @ 1.. = backlog.dropped_events.swap(0, SeqCst) {
                warn!("The system account missed {dropped} events, because they came faster than it could take them");
            }
        }
    }

    /// How every message names its sender. Each call takes the next sequence number.
    fn server(&self) -> Value {
        let settings = self.observer.settings();
        let jetstream = settings.config.jetstream.as_ref();
        let always = json!({
            "name": settings.info.server_name,
            "host": settings.info.host,
            "id": settings.info.server_id,
            "ver": NATS_VERSION,
            "jetstream": jetstream.is_some(),
            "flags": u8::from(jetstream.is_some()),
            "seq": self.last_seq.fetch_add(1, SeqCst) + 1,
            "time": self.observer.clock.now().time,
        });
        let domain = jetstream.and_then(|settings| settings.domain.as_ref());
        let if_set = json!({"cluster": self.observer.directory().cluster_name, "domain": domain, "tags": settings.config.server_tags, "metadata": settings.config.server_metadata});
        joined(always, sparse(if_set))
    }

    fn publish(&self, subject: impl AsRef<[u8]>, message: &Value) {
        self.client.publish(subject.as_ref(), "", message.to_string().as_bytes());
    }

    /// An account's `max_connections` holds for all servers together, so accounts learn of each change.
    fn change_roster<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        let mut roster = self.roster.lock().expect("a panic aborts");
        let result = change(&mut roster);
        for (id, count) in roster.take_changes() {
            self.observer.remote.shared.read_accounts(|all| {
                all.table().find(id).into_iter().for_each(|it| it.set_connections_elsewhere(count))
            });
        }
        result
    }

    fn count_other_servers(&self) -> usize {
        let directory = self.observer.directory();
        self.change_roster(|roster| {
            roster.forget_lost(Instant::now(), |id| directory.servers.iter().any(|server| server.id == id));
            roster.len()
        })
    }

    fn publish_statsz(&self, subject: Option<&[u8]>) {
        let heartbeat = format!("$SYS.SERVER.{}.STATSZ", self.observer.settings().info.server_id);
        let statsz = super::reports::statsz(&self.observer, self.count_other_servers());
        self.publish(subject.unwrap_or(heartbeat.as_bytes()), &json!({"server": self.server(), "statsz": statsz}));
    }
}
