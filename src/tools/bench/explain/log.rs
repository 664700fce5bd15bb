//! Fetches the messages that a server sampled during a run. An error says what to set.

use super::advice;
use crate::base::text::printable;
use crate::config::Runtime;
use crate::metrics::{SamplePage, SampledMessage};
use crate::tools::bench::host::monotonic_ns;
use crate::tools::bench::monitor::{Monitor, MonitorError};

/// Eight pages empty a shard's log. A server that others keep busy could fill pages for ever.
const PAGES_PER_SHARD_MAX: usize = 16;

/// Where each shard's log ended before a run.
pub struct LogPosition<'a> {
    monitor: &'a Monitor,
    cursors: Vec<u64>,
}

#[derive(Default)]
pub struct Log {
    /// The server's `latency_sampling`.
    pub sampling: String,
    /// Whether the server's times are on the rig's clock, as they are on one machine.
    pub shares_clock: bool,
    /// Samples that had left the log.
    pub missed: u64,
    pub messages: Vec<SampledMessage>,
}

impl<'a> LogPosition<'a> {
    /// `advised` is the sampling to suggest.
    pub fn at_end(monitor: &'a Monitor, advised: u64) -> Result<Self, String> {
        let first = page(monitor, 0, u64::MAX)?;
        if first.sampling == "off" {
            return Err(format!("the server samples no messages; {}", advice::sampling(advised)));
        }
        let others = (1..first.shards.min(Runtime::SHARDS_MAX)).map(|shard| Ok(page(monitor, shard, u64::MAX)?.end));
        Ok(Self { monitor, cursors: [Ok(first.end)].into_iter().chain(others).collect::<Result<_, String>>()? })
    }

    pub fn read_on(self) -> Result<Log, String> {
        let mut log = Log { shares_clock: true, ..Log::default() };
        for (shard, mut cursor) in self.cursors.into_iter().enumerate() {
            for _ in 0..PAGES_PER_SHARD_MAX {
                let asked_ns = monotonic_ns();
                let page = page(self.monitor, shard, cursor)?;
                log.shares_clock &= (asked_ns..=monotonic_ns()).contains(&page.now_ns);
                log.sampling = printable(page.sampling.as_bytes());
                log.missed = log.missed.saturating_add(page.missed);
                log.messages.extend(page.messages);
                cursor = page.next;
                if page.next >= page.end {
                    break;
                }
            }
        }
        Ok(log)
    }
}

fn page(monitor: &Monitor, shard: usize, cursor: u64) -> Result<SamplePage, String> {
    monitor.get(&format!("/latencyz/samples?shard={shard}&cursor={cursor}")).map_err(|error| match error {
        MonitorError::NotFound(_) => format!("{monitor}: {error}, so this server does not time messages; corelay does"),
        _ => format!("{monitor}: {error}"),
    })
}
