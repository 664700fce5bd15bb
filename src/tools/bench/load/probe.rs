//! Waits until linked servers know of each other's subscriptions, using only what any NATS client can do.
//!
//! It relies on a server passing its subscriptions on in the order in which they were made. The probe subscribes to a
//! new subject on one server, and publishes to it on the other until a message arrives.

use std::time::{Duration, Instant};

use super::Setup;
use super::dialer::Dialer;
use crate::tools::bench::BenchError;
use crate::tools::bench::host::interrupt;
use crate::tools::bench::scenario::{Kind, Scenario};
use crate::tools::client::{ClientError, ServerUrl};

/// How long one message is awaited before the next is sent.
const RESEND_INTERVAL: Duration = Duration::from_millis(5);

/// Returns once the subscriptions made so far are known wherever their messages will be published.
pub fn await_interest(scenario: &Scenario, setup: &Setup) -> Result<(), BenchError> {
    let dialer = Dialer::new(scenario, setup);
    for linked in setup.linked_urls {
        // The subjects lie beside the load's own, so that the same permissions and exports apply.
        let subject = format!("{}.probe.{:016x}", scenario.prefix, fastrand::u64(..));
        probe(&dialer, &subject, setup.url, linked, setup.timeout)?;
        if scenario.kind == Kind::Request {
            probe(&dialer, &format!("_INBOX.{subject}"), linked, setup.url, setup.timeout)?;
        }
    }
    Ok(())
}

fn probe(
    dialer: &Dialer,
    subject: &str,
    from: &ServerUrl,
    to: &ServerUrl,
    timeout: Duration,
) -> Result<(), BenchError> {
    let failed = |url: &ServerUrl, source| BenchError::Server { url: Box::new(url.clone()), source };
    let mut subscriber = dialer.open_at(to, format!("SUB {subject} 1\r\n").as_bytes())?;
    subscriber.socket().set_read_timeout(Some(RESEND_INTERVAL)).map_err(BenchError::system("set up a socket"))?;
    let mut publisher = dialer.open_at(from, b"")?;
    let publish = format!("PUB {subject} 0\r\n\r\n");
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        interrupt::check()?;
        publisher.round_trip(publish.as_bytes()).map_err(|source| failed(from, source))?;
        match subscriber.receive_messages(|_| Ok(())) {
            Err(ClientError::Timeout(_)) => {}
            received => return received.map_err(|source| failed(to, source)),
        }
    }
    Err(BenchError::Unlinked { from: Box::new(from.clone()), to: Box::new(to.clone()), timeout })
}
