//! The seeds that every test run tries, and the entry point of `scripts/simulate`.

use std::time::{Duration, Instant};

use super::features;
use super::run::run;
use super::stats::{Stats, event};
use crate::sim::setting;

/// A run panics at the first promise that is broken.
fn stats_of(seeds: impl IntoIterator<Item = u64>) -> Stats {
    let mut stats = Stats::default();
    seeds.into_iter().for_each(|seed| run(seed, &mut stats, false));
    stats
}

#[test]
fn the_promises_hold_through_crashes_at_every_kind_of_moment() {
    let stats = stats_of(crate::sim::seeds(24));
    assert_eq!(stats.crashes.len(), 10, "some kind of moment was never struck:\n{stats}");
    use super::followers::{COMPARISON, CUT, CUT_ACROSS_SEGMENTS, WAIT};
    use event::*;
    for event in [
        PUSH,
        OUT_OF_DELIVERIES,
        NEW_FILTER,
        CONSUMER_UPDATE,
        STREAM_UPDATE,
        OVERTAKING,
        OVERLAP,
        LATE_CATALOG_CHANGE,
        COMPARISON,
        WAIT,
        CUT,
        CUT_ACROSS_SEGMENTS,
    ] {
        assert!(stats.has(event), "there were no {event}:\n{stats}");
    }
    println!("{stats}");
}

#[test]
fn a_checkpoint_during_the_rebuild_of_a_cursor_is_not_ahead_of_the_log() {
    assert!(stats_of([61145]).has(super::followers::CUT));
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(stats_of(100..104), stats_of(100..104));
}

#[test]
#[ignore = "scripts/simulate runs it"]
fn long_run() {
    let (mut stats, start) = (Stats::default(), Instant::now());
    let run_chosen = |seed, stats: &mut Stats, is_traced| {
        if features::is_chosen(features::MAIN) {
            run(seed, stats, is_traced);
        }
        features::run(seed, stats, is_traced);
    };
    if let Some(seed) = setting("REPLAY") {
        return run_chosen(seed, &mut stats, true);
    }
    let (crashes, time) = (setting("CRASHES"), setting("SECONDS").map(Duration::from_secs));
    let first = setting("SEED").unwrap_or(0);
    let mut seed = first;
    while crashes.is_none_or(|it| stats.crash_count() < it) && time.is_none_or(|it| start.elapsed() < it) {
        run_chosen(seed, &mut stats, false);
        seed += 1;
    }
    println!(
        "Seeds {first} to {} passed in {:.0?}, with digest {:08x}:\n{stats}",
        seed.saturating_sub(1),
        start.elapsed(),
        stats.digest
    );
}
