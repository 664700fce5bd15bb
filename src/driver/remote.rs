//! Lets other threads run work on the shards, and wait for the results.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::files::workers::Workers;
use super::mailbox::{Command, Mailbox};
use super::net::socket::Socket;
use crate::base::ids::{ClientId, ShardId};
use crate::base::permits::ConnectionPermit;
use crate::base::time::{Nanos, Timestamp};
use crate::config::Config;
use crate::jetstream::{Report, ReportOptions, Service};
use crate::protocol::ServerInfo;
use crate::shard::{NewConnection, Reload, Shard, Shared, Update};
use crate::transport::{ListenerKind, Transports};

#[derive(Clone)]
pub struct Remote {
    pub(super) mailboxes: Arc<[Mailbox]>,
    pub shared: Arc<Shared>,
}

impl Remote {
    /// Runs a short step on each shard in every turn, until the step returns a result. The results are in the shards'
    /// order, and a shard that has stopped gives none.
    pub fn ask<T, Step>(&self, mut step_for: impl FnMut(ShardId) -> Step) -> Vec<T>
    where
        T: Send + 'static,
        Step: FnMut(&mut Shard, Instant) -> Option<T> + Send + 'static,
    {
        let answers: Vec<_> = ShardId::all(self.mailboxes.len()).map(|id| self.ask_one(id, step_for(id))).collect();
        answers.into_iter().filter_map(|answer| answer.recv().ok()).collect()
    }

    /// Like [`Remote::ask`], for one shard and without waiting.
    pub fn ask_one<T: Send + 'static>(
        &self,
        id: ShardId,
        mut step: impl FnMut(&mut Shard, Instant) -> Option<T> + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (sender, receiver) = mpsc::channel();
        let task = move |shard: &mut Shard, now| step(shard, now).map(|answer| sender.send(answer)).is_some();
        self.mailboxes[id.index()].send(Command::RunTask(Box::new(task)));
        receiver
    }

    /// Has one shard do something short, and does not wait for it.
    pub fn tell(&self, id: ShardId, mut act: impl FnMut(&mut Shard, Instant) + Send + 'static) {
        self.mailboxes[id.index()].send(Command::RunTask(Box::new(move |shard, now| {
            act(shard, now);
            true
        })));
    }

    /// Returns once every connection is under the new settings, or says why nothing has changed.
    pub fn reload(&self, config: &Config, info: ServerInfo, transports: Transports) -> Result<(), String> {
        self.put_in_force(self.shared.install(config, info, transports)?);
        Ok(())
    }

    fn put_in_force(&self, update: Update) {
        let update = Arc::new(update);
        self.ask(|_| {
            let mut reload = Reload::new(Arc::clone(&update));
            move |shard, _| reload.step(shard).then_some(())
        });
    }

    /// Returns once every shard of a broker that started without JetStream has an engine for `service`.
    pub fn add_jetstream(&self, service: Arc<Service>, workers: &Arc<Workers>) {
        for mailbox in self.mailboxes.iter() {
            mailbox.send(Command::AddJetStream(Arc::clone(&service), Arc::clone(workers)));
        }
        // A shard handles its commands in order, so this waits for the ones above.
        self.ask(|_| |_, _| Some(()));
        _ = self.shared.jetstream.set(service);
    }

    /// Builds JetStream's report. Only the details of consumers need to be fetched from the shards.
    pub fn jetstream_report(&self, options: &ReportOptions) -> Report {
        let now = Timestamp::ZERO + Nanos::from(std::time::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut report = self.shared.jetstream.get().map(|service| service.report(options, now)).unwrap_or_default();
        if options.consumers && report.consumers > 0 {
            let info_jobs = self.ask(|id| {
                let mut info_job = report.info_job(id);
                move |shard, now| shard.collect_consumer_infos(now, &mut info_job)
            });
            report.add_consumers(info_jobs, options);
        }
        report
    }

    /// A connection to the first shard, in the system account, for the broker's own use.
    pub fn connect_internally(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        let address = ([127, 0, 0, 1], 0).into();
        let new_connection = NewConnection {
            client: ClientId::INTERNAL,
            address,
            listener_kind: ListenerKind::Internal,
            permit: Some(ConnectionPermit::UNCOUNTED),
        };
        self.mailboxes[0].send(Command::Adopt(Socket::new(theirs.into(), None), new_connection));
        Ok(ours)
    }
}
