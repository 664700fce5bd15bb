//! Bounds the work that one message can cause through service imports.
//!
//! Imports form no cycle, but mappings can close one, and even without a cycle the number of paths can grow as a power
//! of their length. So two rules apply:
//! 1. As in nats-server, a path that returns to an export which it has passed ends there.
//! 2. The first pass through each import is always allowed. Further passes spend credit, of which a message starts
//!    with some and earns more with each first pass.

use std::time::Instant;

use tracing::error;

use crate::accounts::{ExportId, ServiceImport};
use crate::base::log_throttle::LogThrottle;

/// The longest path, in imports and responses, which is also the longest that nats-server accepts in a config.
const DEPTH_MAX: usize = 1024;
/// Each level takes a few frames, which are largest for a traced message in an unoptimised build.
pub const STACK_BYTES: usize = (2 << 20) + 2 * DEPTH_MAX * (8 << 10);

/// The unit of credit is a look at one import. A pass costs more, and copies the message.
const PASS_COST: usize = 32;
const BYTES_PER_UNIT: usize = 2 << 10;
const INITIAL_CREDIT: usize = 8192 * PASS_COST;
const FIRST_PASS_CREDIT: usize = 8 * PASS_COST;

#[derive(Default)]
pub struct ImportBudget {
    /// The number of accounts whose imports are being followed, one within another. It is 0 between messages.
    depth: usize,
    /// Counts messages.
    message: u64,
    /// For each service import, the last message that passed it.
    last_messages: Vec<u64>,
    /// The exports on the way to the present account.
    exports: Vec<ExportId>,
    credit: usize,
    has_sent_response: bool,
    is_exceeded: bool,
    log: LogThrottle,
}

impl ImportBudget {
    /// Call before following the `count` imports that match in one account, and `leave_imports` afterwards.
    #[inline]
    pub fn enter_imports(&mut self, count: usize) {
        if self.depth == 0 {
            self.message += 1;
            self.credit = INITIAL_CREDIT;
            self.has_sent_response = false;
        }
        self.depth += 1;
        self.credit = self.credit.saturating_sub(count);
    }

    /// `account` names the account whose imports were followed.
    #[inline]
    pub fn leave_imports(&mut self, now: Instant, account: &str) {
        self.depth -= 1;
        if self.depth == 0 && std::mem::take(&mut self.is_exceeded) {
            self.log_excess(now, account);
        }
    }

    /// Whether a message of `len` bytes, which has come through `services_passed` services, may pass this one. If so,
    /// call `leave_service` afterwards.
    pub fn enter_service(&mut self, service: &ServiceImport, services_passed: usize, len: usize) -> bool {
        // Any exports before those belong to the message that this one reports on.
        if self.exports[self.exports.len() - services_passed..].contains(&service.export) {
            return false;
        }
        if self.last_messages.len() <= service.index {
            self.last_messages.resize(service.index + 1, 0);
        }
        let is_first = self.last_messages[service.index] != self.message;
        if self.depth > DEPTH_MAX || !is_first && !self.spend(len) {
            self.is_exceeded = true;
            return false;
        }
        if is_first {
            self.last_messages[service.index] = self.message;
            self.credit += FIRST_PASS_CREDIT;
        }
        self.exports.push(service.export);
        true
    }

    pub fn leave_service(&mut self) {
        self.exports.pop();
    }

    /// Whether a response may go on. Another shard gives it a new budget, so only one for each message may go there.
    pub fn admit_response(&mut self, len: usize, is_for_another_shard: bool) -> bool {
        let is_second = is_for_another_shard && std::mem::replace(&mut self.has_sent_response, true);
        // A message with no service on its way is one response to one chain of requests, which the depth bounds.
        let is_admitted = !is_second && self.depth <= DEPTH_MAX && (self.exports.is_empty() || self.spend(len));
        self.is_exceeded |= !is_admitted;
        is_admitted
    }

    fn spend(&mut self, len: usize) -> bool {
        let Some(left) = self.credit.checked_sub(PASS_COST + len / BYTES_PER_UNIT) else { return false };
        self.credit = left;
        true
    }

    #[cold]
    fn log_excess(&mut self, now: Instant, account: &str) {
        if self.log.allows(now) {
            error!(
                "A message of account {account:?} did not take all its paths through service imports: \
                 they are too many or too long"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::base::ids::{AccountId, ImportId};
    use crate::config::ResponseType;

    fn service(index: usize, place: u32) -> ServiceImport {
        let export = ExportId { exporter: AccountId::GLOBAL, place };
        let (response_type, response_threshold) = (ResponseType::Singleton, Duration::ZERO);
        ServiceImport {
            id: ImportId(0),
            index,
            export,
            response_type,
            response_threshold,
            latency: None,
            shares: false,
        }
    }

    fn pass(budget: &mut ImportBudget, service: &ServiceImport, len: usize) -> bool {
        let is_admitted = budget.enter_service(service, 0, len);
        if is_admitted {
            budget.leave_service();
        }
        is_admitted
    }

    #[test]
    fn a_path_ends_at_an_export_that_it_has_passed_but_a_report_has_a_path_of_its_own() {
        let mut budget = ImportBudget::default();
        budget.enter_imports(1);
        assert!(budget.enter_service(&service(0, 7), 0, 0));
        assert!(!budget.enter_service(&service(1, 7), 1, 0));
        assert!(budget.enter_service(&service(1, 7), 0, 0));
    }

    #[test]
    fn repeated_passes_run_out_sooner_for_a_large_message_and_first_passes_never_do() {
        let mut budget = ImportBudget::default();
        for (len, expected) in [(0, 8201), (1 << 20, 483), (0, 8201)] {
            budget.enter_imports(0);
            assert_eq!((0..10_000).filter(|_| pass(&mut budget, &service(0, 0), len)).count(), expected);
            assert!((1..20_000).all(|index| pass(&mut budget, &service(index, 0), len)));
            budget.leave_imports(Instant::now(), "A");
        }
    }

    #[test]
    fn each_message_may_send_one_response_to_another_shard() {
        let mut budget = ImportBudget::default();
        for _ in 0..2 {
            budget.enter_imports(1);
            assert_eq!([true, false, true].map(|is_remote| budget.admit_response(0, is_remote)), [true, true, false]);
            budget.leave_imports(Instant::now(), "A");
        }
    }
}
