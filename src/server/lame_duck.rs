//! Empties a broker gently: every client is warned, is served through the grace period, and is closed within the
//! duration, at a time of its own so that they do not all reconnect at once.

use std::time::{Duration, Instant};

use tracing::info;

use super::broker::Broker;
use crate::shard::{ClientHandle, DisconnectCause, announce_lame_duck};

/// A few clients do not take the whole duration.
const GAP_MAX: Duration = Duration::from_secs(1);
/// Clients whose times lie closer together are closed in one task.
const TICK: Duration = Duration::from_millis(5);

pub struct LameDuck {
    /// When to call `advance`.
    pub due: Instant,
    closing_time: Duration,
    /// `None` during the grace period.
    schedule: Option<CloseSchedule>,
}

struct CloseSchedule {
    waiting: Vec<ClientHandle>,
    next_at: Instant,
    gap: Duration,
}

impl LameDuck {
    /// Returns `None` if there is no client to wait for.
    pub fn begin(broker: &Broker) -> Option<Self> {
        info!("Entering lame duck mode, stop accepting new clients");
        broker.acceptor.stop();
        broker.remote.shared.cluster.change(|topology| topology.enter_lame_duck());
        broker.monitor.announce_lame_duck();
        if broker.clients().is_empty() {
            return None;
        }
        broker.remote.ask(|_| announce_lame_duck());
        let config = &broker.remote.shared.settings().config;
        let closing_time = config.lame_duck_duration.saturating_sub(config.lame_duck_grace_period);
        Some(Self { due: Instant::now() + config.lame_duck_grace_period, closing_time, schedule: None })
    }

    /// Closes the clients whose time has come. Returns whether any remain.
    pub fn advance(&mut self, broker: &Broker) -> bool {
        let now = Instant::now();
        let schedule = self.schedule.get_or_insert_with(|| {
            info!("Closing existing clients");
            let mut waiting = broker.clients();
            fastrand::shuffle(&mut waiting);
            CloseSchedule { gap: gap(self.closing_time, waiting.len()), waiting, next_at: now }
        });
        let mut leaving = Vec::new();
        while schedule.next_at <= now
            && let Some(client) = schedule.waiting.pop()
        {
            leaving.push(client);
            schedule.next_at += schedule.gap.mul_f64(fastrand::f64().max(0.5));
        }
        broker.disconnect(&leaving, DisconnectCause::Shutdown);
        self.due = schedule.next_at.max(now + TICK);
        !schedule.waiting.is_empty()
    }
}

/// The longest time between two closings.
fn gap(closing_time: Duration, clients: usize) -> Duration {
    (closing_time / u32::try_from(clients).unwrap_or(u32::MAX).max(1)).min(GAP_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_clients_share_the_time_and_few_do_not_need_it() {
        let time = Duration::from_secs(110);
        assert_eq!([0, 3, 10_000].map(|clients| gap(time, clients).as_millis()), [1000, 1000, 11]);
    }
}
