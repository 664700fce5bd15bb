//! A broker process with JetStream and a store of its own, which ends with its test.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use async_nats::Client;
use async_nats::jetstream::{Context, ContextBuilder};
use tempfile::TempDir;

use crate::process::{command, reserve_address};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub struct Broker {
    address: SocketAddr,
    process: Child,
    store: TempDir,
}

impl Broker {
    pub async fn start() -> Self {
        let (address, store) = (reserve_address(), tempfile::tempdir().unwrap());
        let mut broker = Self { address, process: spawn(address, store.path()), store };
        broker.listening().await;
        broker
    }

    /// Kills the broker with SIGKILL, starts it again, and waits until `client` is back.
    pub async fn crash(&mut self, client: &Client) {
        let old_id = client.server_info().server_id;
        self.kill();
        self.process = spawn(self.address, self.store.path());
        self.listening().await;
        eventually("the client reconnects", async || client.server_info().server_id != old_id).await;
    }

    /// Makes a new connection.
    pub async fn jetstream(&self) -> Context {
        let client = async_nats::connect(self.address.to_string()).await.unwrap();
        ContextBuilder::new().timeout(PATIENCE).build(client)
    }

    async fn listening(&mut self) {
        eventually("the broker listens", async || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the broker exited");
            TcpStream::connect(self.address).is_ok()
        })
        .await;
    }

    fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn spawn(address: SocketAddr, store: &Path) -> Child {
    command(address).args(["-js", "-sd"]).arg(store).spawn().expect("the broker's binary runs")
}
