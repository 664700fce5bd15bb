//! `/latencyz`: where messages spend their time, and what the shards were doing when it was long.

mod flight;
mod history;
mod metrics;
mod report;
mod trace;

pub use self::history::LatencyHistory;
pub use self::metrics::register;
pub use self::report::{LatencyOptions, latencyz};
pub use self::trace::trace;
use super::Observer;
use crate::base::ids::ShardId;
use crate::driver::stopwatch;
use crate::metrics::SamplePage;
use crate::shard::LogPage;

const PAGE_LEN_MAX: usize = 16_384;

pub struct SampleOptions {
    pub shard: usize,
    pub cursor: u64,
    /// 0 for as many as a page may have.
    pub limit: usize,
}

pub fn samples(observer: &Observer, options: &SampleOptions) -> Result<SamplePage, String> {
    let shards = observer.remote.shared.rings.shards();
    let id = ShardId::all(shards).nth(options.shard);
    let id = id.ok_or_else(|| format!("There is no shard {}: they go from 0 to {}", options.shard, shards - 1))?;
    let limit = if options.limit == 0 { PAGE_LEN_MAX } else { options.limit.min(PAGE_LEN_MAX) };
    let mut page = LogPage { limit, next: options.cursor, timings: Vec::with_capacity(limit), ..LogPage::default() };
    let page =
        observer.remote.ask_one(id, move |shard, _| shard.copy_log(&mut page).then(|| std::mem::take(&mut page)));
    let LogPage { next, end, missed, abandoned, timings, .. } = page.recv().map_err(|_| "The broker is stopping")?;
    Ok(SamplePage {
        shard: id.0,
        shards,
        sampling: sampling(observer),
        now_ns: stopwatch().now_ns(),
        next,
        end,
        missed,
        abandoned,
        messages: timings.iter().map(|timing| timing.report(id)).collect(),
    })
}

fn sampling(observer: &Observer) -> String {
    observer.settings().config.listeners.monitoring.latency_sampling.to_string()
}
