//! What to tell a user whose run cannot be explained. Each piece of advice is whole: following it must not lead to
//! another error.

use super::sampling_for;
use crate::tools::bench::load::TIMED_STAMP_BYTES;
use crate::tools::bench::scenario::{Kind, Scenario};

/// Low enough for one publish at a time on an ordinary disk.
const ADVISED_RATE: u64 = 1000;

/// How to get timed messages in place of a scenario that has none.
pub fn timing(scenario: &Scenario) -> String {
    // A sweep of shards would then be refused by all but `compare`.
    if !scenario.kind.takes("rate") || !scenario.sweep.shards.is_empty() {
        return timed_scenario(scenario);
    }
    let size = (scenario.size.0 < TIMED_STAMP_BYTES).then(|| format!(" --size {TIMED_STAMP_BYTES}"));
    format!("add `--rate {ADVISED_RATE}{}`, or {}", size.unwrap_or_default(), timed_scenario(scenario))
}

/// Names the built-in scenario with a rate that is most like this one.
pub fn timed_scenario(scenario: &Scenario) -> String {
    let name = match scenario.kind {
        Kind::PubSub | Kind::Idle => "quiet",
        Kind::Request => "reqrep-latency",
        Kind::Publish | Kind::Restart => "js-publish-latency",
        Kind::Deliver | Kind::Consume => "js-deliver-latency",
        Kind::Put => "kv-put-latency",
        Kind::Get => "kv-get-latency",
    };
    format!("choose a scenario with a rate, such as `{name}`")
}

/// The same for a running server, which will then need its flags too.
pub fn timing_and_server_flags(scenario: &Scenario, port: &str) -> String {
    format!("{}; corelay must run with `{}`", timing(scenario), flags(port, 1, scenario.kind))
}

/// A running server keeps one setting through a sweep.
pub fn sampling_for_all_steps(scenario: &Scenario) -> u64 {
    scenario.points().iter().map(sampling_for).max().unwrap_or(1)
}

/// Every flag that corelay needs for this scenario to be explained, with its monitoring port on `port`.
pub fn server_flags(scenario: &Scenario, port: &str) -> String {
    flags(port, sampling_for_all_steps(scenario), scenario.kind)
}

fn flags(port: &str, sampling: u64, kind: Kind) -> String {
    let jetstream = if kind.is_jetstream() { " -js" } else { "" };
    format!("-m {port} --latency_sampling {sampling}{jetstream}")
}

/// For a server that has its monitoring port already.
pub(super) fn sampling(one_in: u64) -> String {
    format!("keep its monitoring port, and start it with --latency_sampling {one_in}")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::tools::bench::load::samples_expected;
    use crate::tools::bench::scenario::{self, Measure, Overrides};

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        overrides: Overrides,
    }

    #[test]
    fn the_advice_for_each_built_in_scenario_gives_one_that_can_be_explained() {
        for untimed in scenario::all().filter(|scenario| scenario.measure() != Measure::Latency) {
            let advice = timing(&untimed);
            for quoted in advice.split('`').skip(1).step_by(2) {
                let followed = match Flags::try_parse_from(quoted.split(' ')) {
                    Ok(flags) => flags.overrides.apply(&untimed),
                    Err(_) => scenario::load(quoted),
                };
                let followed = followed.unwrap_or_else(|error| panic!("{advice}: {error}"));
                assert!(followed.measure() == Measure::Latency && samples_expected(&followed).is_ok(), "{advice}");
            }
        }
    }
}
