//! The seeds that every test run tries, and the entry point of `scripts/simulate`.

use std::time::{Duration, Instant};

use super::features;
use super::run::run;
use super::stats::Stats;

/// A run panics at the first promise that is broken.
fn stats_of(seeds: impl IntoIterator<Item = u64>) -> Stats {
    let mut stats = Stats::default();
    seeds.into_iter().for_each(|seed| run(seed, &mut stats, false));
    stats
}

#[test]
fn the_promises_hold_through_crashes_at_every_kind_of_moment() {
    let stats = stats_of(crate::sim::seeds(16));
    assert_eq!(stats.crashes.len(), 9, "some kind of moment was never struck:\n{stats}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(stats_of(100..104), stats_of(100..104));
}

#[test]
fn a_torn_write_keeps_no_message_without_the_removal_that_made_room_for_it() {
    stats_of([29]);
}

#[test]
fn a_trimmed_tail_stays_trimmed_after_a_failed_sync() {
    stats_of([75]);
}

#[test]
fn a_roll_over_does_not_free_the_subject_of_the_message_that_caused_it() {
    stats_of([210]);
}

#[test]
fn a_torn_write_keeps_nothing_without_the_skipped_sequence_before_it() {
    stats_of([575]);
}

#[test]
fn erasing_a_damaged_message_does_not_make_its_record_pass_for_sound() {
    stats_of([823]);
}

#[test]
fn a_torn_write_right_after_a_damaged_record_is_still_trimmed() {
    stats_of([5_005_987]);
}

pub fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(format!("CORELAY_SIM_{name}")).ok().filter(|value| !value.is_empty())?;
    Some(value.parse().unwrap_or_else(|_| panic!("CORELAY_SIM_{name} is no number")))
}

#[test]
#[ignore = "scripts/simulate runs it"]
fn long_run() {
    let (mut stats, start) = (Stats::default(), Instant::now());
    if let Some(seed) = setting("REPLAY") {
        run(seed, &mut stats, true);
        return features::run(seed, &mut stats, true);
    }
    let (crashes, time) = (setting("CRASHES"), setting("SECONDS").map(Duration::from_secs));
    let first = setting("SEED").unwrap_or(0);
    let mut seed = first;
    while crashes.is_none_or(|it| stats.crash_count() < it) && time.is_none_or(|it| start.elapsed() < it) {
        run(seed, &mut stats, false);
        features::run(seed, &mut stats, false);
        seed += 1;
    }
    println!(
        "Seeds {first} to {} passed in {:.0?}, with digest {:08x}:\n{stats}",
        seed.saturating_sub(1),
        start.elapsed(),
        stats.digest
    );
}
