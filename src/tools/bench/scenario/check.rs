//! The limits on a scenario's values. A scenario that passes can be run.

use std::ops::RangeInclusive;

use super::{Kind, Link, Measure, Permissions, Scenario, Storage, TimeSpan};
use crate::subject;
use crate::tools::bench::load::{STAMP_BYTES, TIMED_STAMP_BYTES};

const SIZE_BYTES_MAX: usize = 64 << 20;
const WINDOW_BYTES_MAX: usize = 1 << 30;
const CONNECTIONS_MAX: usize = 1_000_000;
const SUBJECTS_MAX: usize = 10_000_000;
/// Each subscriber's expected control lines are held in a table, some 40 bytes for each subject of each publisher.
const SUBJECTS_TOTAL_MAX: usize = 50_000_000;
const RATE_MAX: u64 = 1_000_000_000;
const SHARDS_MAX: usize = 1024;
const SWEEP_STEPS_MAX: usize = 100;
const PREFIX_BYTES_MAX: usize = 1000;
const IN_FLIGHT_MAX: u64 = 1_000_000;
/// With fewer windows than this in a store, the warm-up could leave nothing to measure.
const WINDOWS_PER_STORE_MIN: u64 = 8;
/// Poisson arrivals vary, so a store must hold this many times the messages that are scheduled on average.
const SCHEDULED_MARGIN: f64 = 1.05;
const STREAMS_MAX: usize = 10_000;
const WORK_TIME_MAX: TimeSpan = TimeSpan::from_millis(1000);
const BATCH_MAX: u64 = 1_000_000;
/// A consumer's default `max_waiting`.
const PULLS_MAX: u64 = 512;
const TIME_MAX: TimeSpan = TimeSpan::from_millis(24 * 3600 * 1000);

/// A value that is out of bounds, by its dotted key.
#[derive(Debug, PartialEq)]
pub struct Problem {
    pub key: &'static str,
    pub rule: String,
}

fn require(holds: bool, key: &'static str, rule: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem { key, rule: rule.into() }) }
}

fn within<T: PartialOrd + std::fmt::Display>(
    key: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Problem> {
    require(range.contains(&value), key, format!("must be from {} to {}, not {value}", range.start(), range.end()))
}

pub fn check(scenario: &Scenario) -> Result<(), Problem> {
    check_load(scenario)?;
    check_receivers(scenario)?;
    check_sweep(scenario)?;
    check_stream(scenario)?;
    check_target(scenario)
}

fn check_load(s: &Scenario) -> Result<(), Problem> {
    require((TimeSpan::from_millis(1)..=TIME_MAX).contains(&s.duration), "duration", "must be from 1ms to 24h")?;
    require(s.warmup <= TIME_MAX, "warmup", "must be at most 24h")?;
    let stamp_bytes = if s.measure() == Measure::Latency { TIMED_STAMP_BYTES } else { STAMP_BYTES };
    let why =
        if (STAMP_BYTES..stamp_bytes).contains(&s.size.0) { ": with a rate, a payload carries its times" } else { "" };
    within("size", s.size.0, stamp_bytes..=SIZE_BYTES_MAX).map_err(|it| Problem { rule: it.rule + why, ..it })?;
    within("size_max", s.largest_size(), s.size.0..=SIZE_BYTES_MAX)?;
    s.headers.check().map_err(|rule| Problem { key: "headers", rule })?;
    let is_token =
        |token: &str| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic() && !b"*>".contains(&b));
    require(
        s.prefix.len() <= PREFIX_BYTES_MAX && s.prefix.split('.').all(is_token),
        "prefix",
        format!("must be an ASCII subject of at most {PREFIX_BYTES_MAX} bytes, without wildcards or spaces"),
    )?;
    let is_rule = |entry: &String| {
        let (subject, queue) = entry.split_once(' ').unwrap_or((entry, "q"));
        let is_filter = |word: &str| !word.contains(char::is_control) && subject::is_valid_filter(word.as_bytes());
        is_filter(subject) && is_filter(queue)
    };
    let has_rules = s.permissions.iter().flat_map(Permissions::entries).all(is_rule);
    require(has_rules, "permissions", "must list subjects, each with an optional queue name")?;
    let locks_out_leaf = s.link == Some(Link::Leaf) && s.permissions.is_some();
    require(!locks_out_leaf, "permissions", "cannot be set with a leaf link, since the leaf node has no login")?;
    within("shards", s.shards.unwrap_or(1), 1..=SHARDS_MAX)?;
    within("publishers", s.publishers, 1..=CONNECTIONS_MAX)?;
    within("subscribers", s.subscribers, 1..=CONNECTIONS_MAX)?;
    within("streams", s.streams, 1..=STREAMS_MAX)?;
    within("connections", s.connections, 1..=CONNECTIONS_MAX)?;
    within("responders", s.responders, 1..=CONNECTIONS_MAX)?;
    within("frozen", s.frozen, 0..=CONNECTIONS_MAX)?;
    let publishers_max = s.publishers.saturating_mul(s.sweep.shards.iter().copied().max().unwrap_or(1).max(1));
    within("subjects", s.subjects, 1..=SUBJECTS_MAX.min(SUBJECTS_TOTAL_MAX / publishers_max.max(s.streams)).max(1))?;
    within("wildcards", s.wildcards, 0..=s.subjects)?;
    within("literals", s.literal_count(), usize::from(s.wildcards == 0)..=s.subjects)?;
    within("window", s.window.0, 1..=WINDOW_BYTES_MAX)?;
    within("rate", s.rate.unwrap_or(1), 1..=RATE_MAX)?;
    within("burst", s.burst, 1..=RATE_MAX)?;
    within("churn", s.churn, 0..=RATE_MAX)?;
    if let Some(background) = &s.background {
        within("background.rate", background.rate, 1..=RATE_MAX)?;
        within("background.subjects", background.subjects.unwrap_or(1), 1..=SUBJECTS_MAX)?;
        within("background.size", background.size.unwrap_or(s.size).0, STAMP_BYTES..=SIZE_BYTES_MAX)?;
    }
    Ok(())
}

fn check_receivers(s: &Scenario) -> Result<(), Problem> {
    within("queue_members", s.member_count(), 1..=CONNECTIONS_MAX / s.subscribers)?;
    within("slow_workers", s.slow_workers, 0..=s.receiver_count())?;
    require((TimeSpan(1)..=WORK_TIME_MAX).contains(&s.work_time), "work_time", "must be above zero, and at most 1s")
}

fn check_stream(s: &Scenario) -> Result<(), Problem> {
    if !s.kind.is_jetstream() {
        return Ok(());
    }
    within("in_flight", s.in_flight, 1..=IN_FLIGHT_MAX)?;
    within("batch", s.batch, 1..=BATCH_MAX)?;
    within("pulls", s.pulls, 1..=PULLS_MAX)?;
    require(
        !s.kind.takes("connections") || s.connections >= s.streams,
        "connections",
        format!("must be at least {}, which is one for each stream, not {}", s.streams, s.connections),
    )?;
    let survives = s.kind != Kind::Restart || s.storage == Storage::File;
    require(survives, "storage", "must be file, since a stream in memory does not survive a restart")?;
    check_store(s)
}

fn check_store(s: &Scenario) -> Result<(), Problem> {
    let (fitting, filled) = (s.messages_max(), s.messages_filled());
    let holds = |needed: u64, what: String| {
        require(fitting >= needed, "store_max", format!("must hold {what}, and holds {fitting}"))
    };
    let in_flight = s.in_flight * s.connections.max(s.streams) as u64;
    let fastest = Scenario { rate: s.sweep.rates.last().copied().or(s.rate), ..s.clone() };
    match s.kind {
        Kind::Consume | Kind::Restart => require(
            (s.streams as u64..=fitting).contains(&s.messages),
            "messages",
            format!("must be from {} to the {fitting} that fit in `store_max`, not {}", s.streams, s.messages),
        ),
        Kind::Get => holds(filled, "every key".into()),
        _ if fastest.rate.is_some() => {
            let needed = filled + (fastest.messages_scheduled() * SCHEDULED_MARGIN).ceil() as u64;
            holds(needed, format!("the {needed} messages that a run at this rate may store"))
        }
        _ => {
            let what = if s.kind == Kind::Put { "keys and the puts" } else { "messages" };
            holds(
                WINDOWS_PER_STORE_MIN * (in_flight + filled),
                format!("{WINDOWS_PER_STORE_MIN} times the {what} in flight"),
            )
        }
    }
}

fn check_sweep(s: &Scenario) -> Result<(), Problem> {
    let sweep = &s.sweep;
    let rule = format!("must list at most {SWEEP_STEPS_MAX} values, each above the last");
    require(sweep.rates.len() <= SWEEP_STEPS_MAX && sweep.rates.is_sorted_by(|a, b| a < b), "sweep.rates", &rule)?;
    require(sweep.shards.len() <= SWEEP_STEPS_MAX && sweep.shards.is_sorted_by(|a, b| a < b), "sweep.shards", &rule)?;
    sweep.rates.iter().try_for_each(|&rate| within("sweep.rates", rate, 1..=RATE_MAX))?;
    sweep.shards.iter().try_for_each(|&shards| within("sweep.shards", shards, 1..=SHARDS_MAX))?;
    require(sweep.shards.is_empty() || s.kind == Kind::PubSub, "sweep.shards", "needs the kind \"pubsub\"")?;
    require(sweep.rates.is_empty() || sweep.shards.is_empty(), "sweep.shards", "cannot be swept along with rates")?;
    require(sweep.rates.is_empty() || s.rate.is_none(), "rate", "cannot be set when rates are swept")?;
    require(sweep.shards.is_empty() || s.shards.is_none(), "shards", "cannot be set when shards are swept")?;
    require(sweep.p99.is_none() || !sweep.rates.is_empty(), "sweep.p99", "needs rates to sweep")
}

fn check_target(s: &Scenario) -> Result<(), Problem> {
    let (target, measure) = (s.target, s.measure());
    for (key, value, is_measured) in [
        ("target.throughput", target.throughput, measure == Measure::Throughput),
        ("target.wall_clock", target.wall_clock, matches!(measure, Measure::Throughput | Measure::Stream)),
        ("target.kept", target.kept, measure == Measure::Throughput && s.is_secured()),
        ("target.p50", target.p50, measure == Measure::Latency),
        ("target.p99", target.p99, measure == Measure::Latency),
        ("target.restart", target.restart, measure == Measure::Restart),
        ("target.memory", target.memory, true),
        ("target.cpu", target.cpu, true),
    ] {
        let Some(value) = value else { continue };
        require(value.is_finite() && value >= 0.0, key, "must be a number that is not negative")?;
        require(is_measured, key, "is not something that this scenario measures")?;
        require(s.sweep.rates.is_empty() && s.sweep.shards.is_empty(), key, "cannot be set for a sweep")?;
    }
    Ok(())
}
