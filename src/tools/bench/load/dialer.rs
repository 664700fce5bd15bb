//! Opens one of the generator's connections, and returns it once the server knows its subscriptions.

use std::time::Duration;

use socket2::SockRef;

use super::Setup;
use super::body::Body;
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::{Kind, Scenario};
use crate::tools::client::{Connection, ServerUrl};

/// Subscriptions are confirmed in pieces of about this size, so that the timeout applies to each piece.
const SUBSCRIBE_BYTES_MAX: usize = 256 << 10;

pub struct Dialer<'a> {
    setup: &'a Setup<'a>,
    payload_bytes_max: usize,
}

impl<'a> Dialer<'a> {
    pub fn new(scenario: &Scenario, setup: &'a Setup) -> Self {
        let background = scenario.background.as_ref().and_then(|background| background.size).unwrap_or(scenario.size);
        let measured = Body::of(scenario).headers().len() + scenario.largest_size();
        let payload_bytes_max = if scenario.kind == Kind::Idle { 0 } else { measured.max(background.0) };
        Self { setup, payload_bytes_max }
    }

    /// Connects to the server of publishers and requesters.
    pub fn open(&self, subscribe: &[u8]) -> Result<Connection, BenchError> {
        self.open_at(self.setup.url, subscribe)
    }

    pub fn open_at(&self, url: &ServerUrl, subscribe: &[u8]) -> Result<Connection, BenchError> {
        let Setup { tls, timeout, speaks_nats, .. } = *self.setup;
        let failed = |source| BenchError::Server { url: Box::new(url.clone()), source };
        let opened = if speaks_nats {
            Connection::open(url, tls, "corelay bench", timeout)
        } else {
            Connection::open_raw(url, timeout)
        };
        let mut connection = opened.map_err(failed)?;
        // Closing with a reset leaves no TIME_WAIT behind, which thousands of connections per run would pile up.
        SockRef::from(connection.socket())
            .set_linger(Some(Duration::ZERO))
            .map_err(BenchError::system("set up a socket"))?;
        if let Some(limit) = connection.info().max_payload.filter(|&limit| limit < self.payload_bytes_max) {
            let size = self.payload_bytes_max;
            return Err(BenchError::Input(format!(
                "{url}: its max_payload is {limit} bytes, and the scenario sends {size}"
            )));
        }
        if speaks_nats {
            pieces(subscribe).try_for_each(|piece| connection.round_trip(piece)).map_err(failed)?;
        }
        Ok(connection)
    }
}

/// Splits operations at line ends.
fn pieces(mut operations: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let last_newline = memchr::memrchr(b'\n', &operations[..operations.len().min(SUBSCRIBE_BYTES_MAX)])?;
        operations.split_off(..last_newline + 1)
    })
}
