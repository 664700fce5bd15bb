//! The monitoring port. However many clients are slow, idle or greedy, `/healthz` is answered promptly.
//!
//! One thread moves all bytes without ever waiting for a client or a shard, and answers health checks itself. Workers
//! make the other reports. When connections or unsent answers reach their limit, the oldest make way.

mod connection;
mod endpoints;
mod page;
mod query;
mod request;
mod response;
mod stream;

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::ServerConnection;

use self::connection::{HttpConnection, Step};
use self::request::Request;
#[cfg(feature = "fuzzing")]
pub use self::request::assert_requests_are_read_soundly;
use self::response::Response;
use self::stream::Stream;
use super::{Observer, spawn};
use crate::driver::DescriptorBudget;

const CONNECTIONS_MAX: usize = 1024;
/// Requests that wait for a worker. The next gets a 503.
const WAITING_MAX: usize = 512;
/// All unsent answers together. The newest is kept even if it is larger.
const ANSWER_BYTES_MAX: usize = 128 << 20;
const WORKERS: usize = 2;
/// Few enough that a newcomer is read before others can push it out.
const ACCEPTS_PER_TURN_MAX: usize = 32;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);

/// The token of a connection, its answer, and whether that is its last.
type Answer = (Token, Vec<u8>, bool);

/// Dropping it closes the port and waits for its threads.
pub struct Server {
    is_stopping: Arc<AtomicBool>,
    waker: Arc<Waker>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    pub fn start(observer: &Arc<Observer>, listeners: Vec<TcpListener>) -> io::Result<Self> {
        let poll = Poll::new()?;
        for listener in &listeners {
            listener.set_nonblocking(true)?;
            poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        }
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let mut server = Self { is_stopping: Arc::default(), waker, threads: Vec::new() };
        let ((requests, queue), (done, answers)) = (mpsc::sync_channel(WAITING_MAX), mpsc::channel());
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..WORKERS {
            let (observer, queue, done, waker) = (observer.clone(), queue.clone(), done.clone(), server.waker.clone());
            server.threads.push(spawn("monitor-report", move || work(&observer, &queue, &done, &waker))?);
        }
        let port = Port {
            observer: Arc::clone(observer),
            poll,
            listeners,
            accept_at: None,
            connections: HashMap::new(),
            last_token: WAKER,
            ready: HashSet::new(),
            requests,
            answers,
        };
        let is_stopping = Arc::clone(&server.is_stopping);
        server.threads.push(spawn("monitor-http", move || port.run(&is_stopping))?);
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        _ = self.waker.wake();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

fn work(observer: &Observer, queue: &Mutex<Receiver<(Token, Request)>>, done: &Sender<Answer>, waker: &Waker) {
    let next = || queue.lock().expect("a panic aborts").recv();
    while let Ok((token, request)) = next() {
        let bytes = endpoints::answer(observer, &request).into_bytes(request.is_head, request.is_last);
        if done.send((token, bytes, request.is_last)).is_err() {
            return;
        }
        _ = waker.wake();
    }
}

/// If the question fails, `accept` answers it.
fn has_caller(listener: &TcpListener) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

struct Port {
    observer: Arc<Observer>,
    poll: Poll,
    listeners: Vec<TcpListener>,
    /// When to try accepting; `None` until a listener has news.
    accept_at: Option<Instant>,
    /// No token is used twice, so a late answer never reaches a stranger.
    connections: HashMap<Token, HttpConnection>,
    last_token: Token,
    /// Those that may be able to take a step.
    ready: HashSet<Token>,
    requests: SyncSender<(Token, Request)>,
    answers: Receiver<Answer>,
}

impl Port {
    fn run(mut self, is_stopping: &AtomicBool) {
        let mut events = Events::with_capacity(256);
        while !is_stopping.load(Ordering::SeqCst) {
            let deadline =
                self.connections.values().filter_map(|connection| connection.deadline).chain(self.accept_at).min();
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, if self.ready.is_empty() { timeout } else { Some(Duration::ZERO) }) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome.expect("the poll is ours and open"),
            }
            let now = Instant::now();
            for event in &events {
                match event.token() {
                    LISTENER => self.accept_at = Some(now),
                    WAKER => {}
                    token => _ = self.ready.insert(token),
                }
            }
            if self.accept_at.is_some_and(|at| at <= now) {
                self.accept(now);
            }
            while let Ok(answer) = self.answers.try_recv() {
                self.hand_over(answer, now);
            }
            std::mem::take(&mut self.ready).into_iter().for_each(|token| self.step(token, now));
            self.connections.retain(|_, connection| connection.deadline.is_none_or(|deadline| deadline > now));
        }
    }

    fn accept(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_TURN_MAX {
            match self.next_connection() {
                Ok(socket) => _ = self.welcome(socket, now),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.accept_at = None,
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
                // Out of descriptors, most likely.
                Err(_) => {
                    self.drop_oldest(|connection| {
                        connection.deadline.is_some() && connection.since + ACCEPT_RETRY <= now
                    });
                    return self.accept_at = Some(now + ACCEPT_RETRY);
                }
            }
        }
    }

    /// The listeners take turns, so that a flood on one keeps nobody out of another.
    fn next_connection(&mut self) -> io::Result<TcpStream> {
        let budget = DescriptorBudget::now(self.observer.settings().config.jetstream.is_some());
        self.listeners.rotate_left(1);
        let listener = self.listeners.iter().find(|listener| has_caller(listener)).ok_or(ErrorKind::WouldBlock)?;
        budget.check_monitoring_connection(listener)?;
        listener.accept().map(|(socket, _)| socket)
    }

    fn welcome(&mut self, socket: TcpStream, now: Instant) -> io::Result<()> {
        if self.connections.len() >= CONNECTIONS_MAX {
            self.drop_oldest(|connection| connection.deadline.is_some());
        }
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let tls = self.observer.https()?.map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        self.last_token.0 += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), self.last_token, interest)?;
        self.connections.insert(self.last_token, HttpConnection::new(Stream::new(socket, tls), now));
        Ok(())
    }

    /// Returns whether there was one.
    fn drop_oldest(&mut self, may_go: impl Fn(&HttpConnection) -> bool) -> bool {
        let oldest =
            self.connections.iter().filter(|(_, connection)| may_go(connection)).min_by_key(|(_, it)| it.since);
        oldest.map(|(&token, _)| token).and_then(|token| self.connections.remove(&token)).is_some()
    }

    fn hand_over(&mut self, (token, bytes, is_last): Answer, now: Instant) {
        while self.connections.values().map(HttpConnection::answer_bytes).sum::<usize>() + bytes.len()
            > ANSWER_BYTES_MAX
            && self.drop_oldest(|connection| connection.answer_bytes() > ANSWER_BYTES_MAX / CONNECTIONS_MAX)
        {}
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.answer(bytes, is_last, now);
            self.ready.insert(token);
        }
    }

    fn step(&mut self, token: Token, now: Instant) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        match connection.step(now) {
            Step::Blocked => return,
            Step::Over => return drop(self.connections.remove(&token)),
            Step::Again => {}
            Step::Asked(request) => {
                let (is_head, is_last) = (request.is_head, request.is_last);
                let response = if endpoints::is_urgent(&self.observer, &request) {
                    endpoints::answer(&self.observer, &request)
                } else if self.requests.try_send((token, request)).is_err() {
                    Response::refusal(503)
                } else {
                    return;
                };
                connection.answer(response.into_bytes(is_head, is_last), is_last, now);
            }
        }
        self.ready.insert(token);
    }
}
