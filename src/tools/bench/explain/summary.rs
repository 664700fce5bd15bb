//! Sums up the joined deliveries of a case's runs. The slowest 1% are chosen by the client's times alone, over all runs
//! together, so that what the server failed to sample shows as unmatched and never as fast.

use std::cmp::Reverse;

use serde::Serialize;

use super::advice;
use super::join::Join;
use super::log::Log;
use super::parts::{Part, Side, Times};
use crate::tools::bench::load::{JoinKeys, Sample, TimedTo};
use crate::tools::bench::scenario::{Kind, Scenario};

/// With fewer of the slowest matched, one odd message can decide the picture.
const MATCHED_ENOUGH: u64 = 30;
/// The slowest matched deliveries that are listed one by one.
const LISTED_MAX: usize = 10;

#[derive(Default, Serialize)]
pub struct Explanation {
    /// The server's `latency_sampling`.
    pub sampling: Option<String>,
    /// Whether the time before the broker can be told from the time after it.
    pub shares_clock: bool,
    /// The least latency among the slowest 1%.
    pub threshold_ns: u64,
    pub slowest: Breakdown,
    pub all: Breakdown,
    pub worst: Vec<Delivery>,
    /// Why there are no figures, or why they may mislead, and what to set.
    pub problems: Vec<String>,
}

/// Some deliveries, and where those of them that were matched spent their time.
#[derive(Default, Serialize)]
pub struct Breakdown {
    pub deliveries: u64,
    pub matched: u64,
    pub mean_ns: Option<f64>,
    /// Of that time.
    pub outside_share: Option<f64>,
    /// Only those that took any time.
    pub parts: Vec<Portion>,
}

#[derive(Serialize)]
pub struct Portion {
    pub part: Part,
    pub side: Side,
    pub mean_ns: f64,
    pub share: f64,
    /// The deliveries in which no part took longer.
    pub largest_in: u64,
}

#[derive(Clone, Serialize)]
pub struct Delivery {
    /// From 1.
    pub run: usize,
    pub publisher: u32,
    pub subscriber: u32,
    pub seq: u64,
    pub latency_ns: u64,
    pub parts_ns: Times,
    /// The messages that it stands for.
    pub weight: u32,
}

/// Times are weighted, or the moments in which `auto` sampled densely would count for more than the others.
#[derive(Default)]
struct Sums {
    deliveries: u64,
    matched: u64,
    weight: f64,
    times_ns: [f64; Part::COUNT],
    largest_in: [u64; Part::COUNT],
}

#[derive(Default)]
pub struct Explainer {
    runs_planned: usize,
    runs: usize,
    advised_sampling: u64,
    timed_to: TimedTo,
    has_several_consumers: bool,
    all: Sums,
    /// The latencies that may still be among the slowest 1% after the last run, slowest first.
    slowest: Vec<(u64, Option<Box<Delivery>>)>,
    sampling: Option<String>,
    shares_clock: bool,
    missed: u64,
    failure: Option<String>,
}

impl Explainer {
    pub fn new(runs_planned: usize, advised_sampling: u64) -> Self {
        Self { runs_planned, advised_sampling, shares_clock: true, ..Self::default() }
    }

    pub fn of_load(self, load: &Scenario) -> Self {
        Self { has_several_consumers: load.kind == Kind::Deliver && load.subscribers > 1, ..self }
    }

    /// A run whose log could not be had still counts, with nothing matched.
    pub fn add(&mut self, samples: &[Sample], join_keys: &JoinKeys, log: Result<Log, String>) {
        match &log {
            Ok(log) => {
                self.sampling = Some(log.sampling.clone());
                self.shares_clock &= log.shares_clock;
                self.missed = self.missed.saturating_add(log.missed);
            }
            Err(failure) => self.failure = Some(failure.clone()),
        }
        let log = log.unwrap_or_default();
        let join = Join::new(samples, join_keys, &log);
        self.runs += 1;
        self.timed_to = join_keys.timed_to;
        samples.iter().for_each(|sample| self.all.add(join.divide(sample)));

        // The runs of a case follow one schedule, so each has as many deliveries as this one.
        let to_come = samples.len() * self.runs_planned.saturating_sub(self.runs);
        let kept = (self.all.deliveries as usize + to_come).div_ceil(100);
        let latency_ns = |sample: &Sample| sample.received_ns.saturating_sub(sample.due_ns);
        let mut slowest: Vec<_> = samples.iter().collect();
        if kept < slowest.len() {
            slowest.select_nth_unstable_by_key(kept, |sample| Reverse(latency_ns(sample)));
            slowest.truncate(kept);
        }
        let run = self.runs;
        self.slowest.extend(slowest.into_iter().map(|sample| {
            let (Sample { publisher, subscriber, seq, .. }, latency_ns) = (*sample, latency_ns(sample));
            let delivery = |(parts_ns, weight)| {
                Box::new(Delivery { run, publisher, subscriber, seq, latency_ns, parts_ns, weight })
            };
            (latency_ns, join.divide(sample).map(delivery))
        }));
        self.slowest.sort_by_key(|&(latency_ns, _)| Reverse(latency_ns));
        self.slowest.truncate(kept);
    }

    pub fn explanation(&self) -> Explanation {
        let slowest = &self.slowest[..self.slowest.len().min(self.all.deliveries.div_ceil(100) as usize)];
        let mut sums = Sums::default();
        slowest.iter().for_each(|(_, delivery)| sums.add(delivery.as_ref().map(|it| (it.parts_ns, it.weight))));
        Explanation {
            sampling: self.sampling.clone(),
            shares_clock: self.sampling.is_some() && self.shares_clock,
            threshold_ns: slowest.last().map_or(0, |&(latency_ns, _)| latency_ns),
            slowest: sums.breakdown(),
            all: self.all.breakdown(),
            worst: slowest.iter().filter_map(|(_, delivery)| delivery.as_deref().cloned()).take(LISTED_MAX).collect(),
            problems: self.problems(&sums),
        }
    }

    fn problems(&self, slowest: &Sums) -> Vec<String> {
        let mut problems = Vec::from_iter(self.failure.clone());
        let (Some(sampling), advised) = (&self.sampling, self.advised_sampling) else { return problems };
        let Sums { matched, deliveries, .. } = *slowest;
        if self.missed > 0 {
            let cure = if sampling.parse().is_ok_and(|one_in: u64| one_in >= advised) {
                "other traffic filled it, so raise its --latency_sampling".into()
            } else {
                advice::sampling(advised)
            };
            problems.push(format!(
                "the server's log dropped its {} oldest samples, so only the end of a run is explained; {cure}",
                self.missed
            ));
        }
        if self.has_several_consumers {
            problems.push(
                "the server follows a message only to the first of its consumers, so the slower ones are not \
                 explained; use --subscribers 1"
                    .into(),
            );
        } else if matched < MATCHED_ENOUGH.min(deliveries) {
            let cure = match sampling.parse::<u64>().ok().filter(|&one_in| one_in <= advised) {
                None => advice::sampling(advised),
                Some(2..) if self.timed_to == TimedTo::Reply => {
                    "a request counts only if its reply is sampled too, so \
                     lower --rate or --duration until the server's log holds a run at --latency_sampling 1"
                        .into()
                }
                Some(_) => "each sample follows a message to one receiver, so raise --rate or --duration".into(),
            };
            problems.push(format!(
                "only {matched} of the slowest {deliveries} deliveries were matched, which is too few to rely on: the \
                 server's sampling is {sampling}; {cure}"
            ));
        }
        problems
    }
}

impl Sums {
    fn add(&mut self, matched: Option<(Times, u32)>) {
        self.deliveries += 1;
        let Some((times, weight)) = matched else { return };
        self.matched += 1;
        self.weight += f64::from(weight);
        Part::all().for_each(|part| self.times_ns[part.index()] += times.get(part) as f64 * f64::from(weight));
        self.largest_in[times.largest().index()] += 1;
    }

    fn breakdown(&self) -> Breakdown {
        let Self { deliveries, matched, weight, times_ns, largest_in } = *self;
        let total_ns: f64 = times_ns.iter().sum();
        let parts = Part::all().filter(|part| times_ns[part.index()] > 0.0).map(|part| Portion {
            part,
            side: part.side(),
            mean_ns: times_ns[part.index()] / weight,
            share: times_ns[part.index()] / total_ns,
            largest_in: largest_in[part.index()],
        });
        let mut breakdown = Breakdown { deliveries, matched, parts: parts.collect(), ..Breakdown::default() };
        if total_ns > 0.0 {
            breakdown.mean_ns = Some(total_ns / weight);
            breakdown.outside_share = Some(breakdown.share(|side| side != Side::Inside));
        }
        breakdown
    }
}

impl Breakdown {
    pub fn share(&self, counts: impl Fn(Side) -> bool) -> f64 {
        self.parts.iter().filter(|portion| counts(portion.side)).fold(0.0, |sum, portion| sum + portion.share)
    }

    pub fn portion(&self, part: Part) -> Option<&Portion> {
        self.parts.iter().find(|portion| portion.part == part)
    }
}

#[cfg(test)]
mod tests {
    use super::super::join::tests::{join_keys, record, sample};
    use super::*;
    use crate::metrics::{SampledMessage, Stage};

    /// 5,000 deliveries that take 10 ns in `route`, of which the first `slow` also wait `slow_ns` for their subscriber.
    fn add_run(explainer: &mut Explainer, (slow, slow_ns): (u64, u64), one_in: u64, missed: u64) {
        let samples: Vec<_> = (0..5000)
            .map(|seq| sample(seq, [seq * 1000, seq * 1000, seq * 1000 + 10 + if seq < slow { slow_ns } else { 0 }]))
            .collect();
        let sampled = (0..5000).step_by(one_in as usize);
        let messages = sampled.map(|seq| record(seq, seq * 1000, &[(Stage::Route, 10)])).collect();
        explainer.add(
            &samples,
            &join_keys(),
            Ok(Log { sampling: one_in.to_string(), shares_clock: true, missed, messages }),
        );
    }

    #[test]
    fn the_slowest_of_all_runs_are_explained_by_their_own_times() {
        let mut explainer = Explainer::new(2, 1);
        add_run(&mut explainer, (100, 90), 1, 0);
        add_run(&mut explainer, (100, 40), 1, 0);
        let Explanation { threshold_ns, slowest, all, worst, problems, .. } = explainer.explanation();
        assert_eq!((threshold_ns, slowest.deliveries, slowest.matched, slowest.mean_ns), (100, 100, 100, Some(100.0)));
        assert_eq!((slowest.outside_share, slowest.portion(Part::Outbound).unwrap().largest_in), (Some(0.9), 100));
        assert_eq!((all.matched, all.portion(Part::Broker(Stage::Route)).unwrap().largest_in), (10_000, 9800));
        assert_eq!((worst.len(), worst[0].run, problems.len()), (10, 1, 0));
    }

    #[test]
    fn a_sample_counts_for_the_messages_that_it_stands_for() {
        let (mut explainer, samples) = (Explainer::new(1, 1), [sample(0, [0, 0, 100]), sample(1, [0, 0, 200])]);
        let messages = vec![record(0, 0, &[]), SampledMessage { weight: 9, ..record(1, 0, &[]) }];
        explainer.add(&samples, &join_keys(), Ok(Log { messages, ..Log::default() }));
        assert_eq!(explainer.explanation().all.mean_ns, Some(190.0));
    }

    #[test]
    fn thin_sampling_a_full_log_and_a_missing_one_are_named_with_their_cure() {
        let mut explainer = Explainer::new(1, 3);
        add_run(&mut explainer, (50, 90), 10, 7);
        let Explanation { slowest, problems, .. } = explainer.explanation();
        assert_eq!((slowest.deliveries, slowest.matched, slowest.mean_ns), (50, 5, Some(100.0)));
        assert!(problems[0].contains("dropped its 7 oldest samples"), "{problems:?}");
        assert!(problems[1].starts_with("only 5 of the slowest 50") && problems[1].ends_with("--latency_sampling 3"));

        let mut explainer = Explainer::new(1, 1);
        explainer.add(&[sample(0, [0, 0, 5])], &join_keys(), Err("no log".into()));
        let Explanation { slowest, problems, .. } = explainer.explanation();
        assert_eq!((slowest.deliveries, slowest.mean_ns, problems), (1, None, vec!["no log".into()]));
    }
}
