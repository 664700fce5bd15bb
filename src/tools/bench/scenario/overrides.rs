//! The flags that replace a scenario's values.

use super::check::{Problem, check};
use super::{Arrivals, Kind, Link, Scenario, Storage, Sweep, Target};
use crate::tools::bench::BenchError;
use crate::tools::bench::units::{Bytes, TimeSpan, parse_count};

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Changing the scenario")]
pub struct Overrides {
    /// Payload size, such as 128 or 16KiB
    #[arg(long)]
    size: Option<Bytes>,
    /// Spread payload sizes from --size up to this
    #[arg(long, value_name = "SIZE")]
    size_max: Option<Bytes>,
    /// A header for every message; repeat it for more
    #[arg(long, short = 'H', value_name = "NAME:VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
    /// Messages a second, open loop; several, with commas, make a rate sweep
    #[arg(long, value_parser = parse_count, value_delimiter = ',', action = clap::ArgAction::Set)]
    rate: Vec<u64>,
    /// Subscribers for each publisher, consumers for each stream, or else connections that request, publish, put, get
    /// or idle
    #[arg(long, value_name = "N", value_parser = parse_count)]
    connections: Option<u64>,
    /// Subscribers for each publisher, or consumers for each stream
    #[arg(long, value_name = "N", value_parser = parse_count, conflicts_with = "connections")]
    subscribers: Option<u64>,
    /// Members of the queue group that answers requests
    #[arg(long, value_name = "N", value_parser = parse_count)]
    responders: Option<u64>,
    /// Make each subscriber a queue group of this many connections, or have as many pull from each consumer
    #[arg(long, value_name = "N", value_parser = parse_count)]
    queue_members: Option<u64>,
    /// Receiving connections that spend --work-time on each message
    #[arg(long, value_name = "N", value_parser = parse_count)]
    slow_workers: Option<u64>,
    /// What a slow worker spends on each message
    #[arg(long, value_name = "TIME")]
    work_time: Option<TimeSpan>,
    /// Streams or buckets, each with a connection of its own at least
    #[arg(long, value_name = "N", value_parser = parse_count)]
    streams: Option<u64>,
    /// file or memory
    #[arg(long, value_name = "KIND")]
    storage: Option<Storage>,
    /// Publishers, each with subjects and subscribers of its own
    #[arg(long, value_name = "N", value_parser = parse_count)]
    publishers: Option<u64>,
    /// Subjects in rotation, or keys in a bucket
    #[arg(long, value_name = "N", value_parser = parse_count)]
    subjects: Option<u64>,
    /// Have `compare` start a second server for subscribers and responders, joined by a route or as a leaf
    #[arg(long, value_name = "route|leaf")]
    link: Option<Link>,
    /// Measured time of each run, such as 500ms or 10s
    #[arg(long, value_name = "TIME")]
    duration: Option<TimeSpan>,
    /// Unmeasured time before it
    #[arg(long, value_name = "TIME")]
    warmup: Option<TimeSpan>,
    /// constant, poisson or burst
    #[arg(long, value_name = "PATTERN")]
    arrivals: Option<Arrivals>,
    /// Messages in each burst
    #[arg(long, value_name = "N", value_parser = parse_count)]
    burst: Option<u64>,
    /// Seed of Poisson arrivals, and of the order of sizes
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Bytes on their way to subscribers, at which publishers wait
    #[arg(long, value_name = "SIZE")]
    window: Option<Bytes>,
    /// Publishes to a stream, puts or gets that await their answer, on each connection
    #[arg(long, value_name = "N", value_parser = parse_count)]
    in_flight: Option<u64>,
    /// Messages stored before a stream is consumed or its server restarted
    #[arg(long, value_name = "N", value_parser = parse_count)]
    messages: Option<u64>,
    /// Messages that one pull asks for
    #[arg(long, value_name = "N", value_parser = parse_count)]
    batch: Option<u64>,
    /// Pulls that a connection has open at once
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pulls: Option<u64>,
    /// The most that a JetStream run may store
    #[arg(long, value_name = "SIZE")]
    store_max: Option<Bytes>,
    /// The p99 that a rate sweep must hold
    #[arg(long, value_name = "TIME")]
    p99: Option<TimeSpan>,
    /// The first tokens of every subject
    #[arg(long, value_name = "SUBJECT")]
    prefix: Option<String>,
}

fn parse_header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once(':').ok_or("write NAME:VALUE, as in Content-Type:application/json")?;
    Ok((name.trim().into(), value.trim().into()))
}

impl Overrides {
    /// The keys that [`Overrides::set`] takes.
    pub const KEYS: [&str; 19] = [
        "size",
        "size_max",
        "publishers",
        "subscribers",
        "queue_members",
        "slow_workers",
        "work_time",
        "subjects",
        "connections",
        "responders",
        "window",
        "arrivals",
        "burst",
        "streams",
        "storage",
        "in_flight",
        "messages",
        "batch",
        "pulls",
    ];

    /// Does what the flag for one of [`Overrides::KEYS`] does.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let count = || parse_count(value).map(Some);
        match key {
            "size" => self.size = Some(value.parse()?),
            "size_max" => self.size_max = Some(value.parse()?),
            "publishers" => self.publishers = count()?,
            "subscribers" => self.subscribers = count()?,
            "queue_members" => self.queue_members = count()?,
            "slow_workers" => self.slow_workers = count()?,
            "work_time" => self.work_time = Some(value.parse()?),
            "subjects" => self.subjects = count()?,
            "connections" => self.connections = count()?,
            "responders" => self.responders = count()?,
            "window" => self.window = Some(value.parse()?),
            "arrivals" => self.arrivals = Some(value.parse()?),
            "burst" => self.burst = count()?,
            "streams" => self.streams = count()?,
            "storage" => self.storage = Some(value.parse()?),
            "in_flight" => self.in_flight = count()?,
            "messages" => self.messages = count()?,
            "batch" => self.batch = count()?,
            "pulls" => self.pulls = count()?,
            _ => unreachable!("{key} is not among the keys"),
        }
        Ok(())
    }

    /// Whether a flag, named as a key, means anything to this kind of scenario.
    pub fn applies(flag: &str, kind: Kind) -> bool {
        match flag {
            // It stands for the subscribers in each kind that has those.
            "connections" => kind.takes("connections") || kind.takes("subscribers"),
            "header" => kind.takes("headers"),
            key => kind.takes(key),
        }
    }

    /// The scenario with these flags applied. A target belongs to its load, so a change of load drops it.
    pub fn apply(&self, original: &Scenario) -> Result<Scenario, BenchError> {
        let scenario = self.apply_unchecked(original)?;
        let refuse =
            |problem: Problem| BenchError::Input(format!("{}: {} {}", original.name, problem.key, problem.rule));
        check(&scenario).map_err(refuse).map(|()| scenario)
    }

    /// The flags that a point of a grid would otherwise undo.
    pub fn kept_in_grid(&self, kind: Kind) -> Self {
        Self { connections: self.connections.filter(|_| !kind.takes("subscribers")), ..Self::default() }
    }

    /// For a scenario that a grid is yet to change, and then to check.
    pub fn apply_unchecked(&self, original: &Scenario) -> Result<Scenario, BenchError> {
        let refuse = |problem: String| BenchError::Input(format!("{}: {problem}", original.name));
        if let Some(key) = self.flags_given().find(|key| !Self::applies(key, original.kind)) {
            return Err(refuse(format!("--{} does not apply to this kind of scenario", key.replace('_', "-"))));
        }
        let mut scenario = original.clone();
        self.change_load(&mut scenario);
        if scenario != *original {
            scenario.target = Target::default();
            scenario.description = format!("Changed by flags from the {} scenario", original.name);
        }
        scenario.duration = self.duration.unwrap_or(scenario.duration);
        scenario.warmup = self.warmup.unwrap_or(scenario.warmup);
        scenario.seed = self.seed.unwrap_or(scenario.seed);
        scenario.window = self.window.unwrap_or(scenario.window);
        scenario.store_max = self.store_max.unwrap_or(scenario.store_max);
        scenario.sweep.p99 = self.p99.or(scenario.sweep.p99);
        scenario.prefix = self.prefix.clone().unwrap_or(scenario.prefix);
        Ok(scenario)
    }

    /// Those of the flags given that only some kinds of scenario take.
    fn flags_given(&self) -> impl Iterator<Item = &'static str> {
        [
            ("size", self.size.is_some()),
            ("size_max", self.size_max.is_some()),
            ("header", !self.header.is_empty()),
            ("queue_members", self.queue_members.is_some()),
            ("slow_workers", self.slow_workers.is_some()),
            ("work_time", self.work_time.is_some()),
            ("streams", self.streams.is_some()),
            ("storage", self.storage.is_some()),
            ("subscribers", self.subscribers.is_some()),
            ("responders", self.responders.is_some()),
            ("batch", self.batch.is_some()),
            ("pulls", self.pulls.is_some()),
            ("rate", !self.rate.is_empty()),
            ("publishers", self.publishers.is_some()),
            ("subjects", self.subjects.is_some()),
            ("arrivals", self.arrivals.is_some()),
            ("burst", self.burst.is_some()),
            ("connections", self.connections.is_some()),
            ("in_flight", self.in_flight.is_some()),
            ("messages", self.messages.is_some()),
            ("link", self.link.is_some()),
        ]
        .into_iter()
        .filter_map(|(flag, given)| given.then_some(flag))
    }

    fn change_load(&self, scenario: &mut Scenario) {
        let count = |flag: Option<u64>| flag.map(|count| usize::try_from(count).unwrap_or(usize::MAX));
        scenario.size = self.size.unwrap_or(scenario.size);
        scenario.publishers = count(self.publishers).unwrap_or(scenario.publishers);
        scenario.arrivals = self.arrivals.or(self.burst.map(|_| Arrivals::Burst)).unwrap_or(scenario.arrivals);
        scenario.burst = self.burst.unwrap_or(scenario.burst);
        scenario.in_flight = self.in_flight.unwrap_or(scenario.in_flight);
        scenario.messages = self.messages.unwrap_or(scenario.messages);
        scenario.size_max = self.size_max.or(scenario.size_max);
        scenario.link = self.link.or(scenario.link);
        scenario.headers.extend(self.header.iter().cloned());
        scenario.queue_members = count(self.queue_members).or(scenario.queue_members);
        scenario.slow_workers = count(self.slow_workers).unwrap_or(scenario.slow_workers);
        scenario.work_time = self.work_time.unwrap_or(scenario.work_time);
        scenario.streams = count(self.streams).unwrap_or(scenario.streams);
        scenario.storage = self.storage.unwrap_or(scenario.storage);
        scenario.subscribers = count(self.subscribers).unwrap_or(scenario.subscribers);
        scenario.responders = count(self.responders).unwrap_or(scenario.responders);
        scenario.batch = self.batch.unwrap_or(scenario.batch);
        scenario.pulls = self.pulls.unwrap_or(scenario.pulls);
        match count(self.connections) {
            None => scenario.give_each_stream_a_connection(),
            Some(connections) if scenario.kind.takes("subscribers") => scenario.subscribers = connections,
            Some(connections) => scenario.connections = connections,
        }
        if let Some(subjects) = count(self.subjects) {
            scenario.subjects = subjects;
            scenario.literals = scenario.literals.map(|literals| literals.min(subjects));
            scenario.wildcards = scenario.wildcards.min(subjects);
        }
        match self.rate[..] {
            [] => {}
            [rate] => {
                scenario.rate = Some(rate);
                scenario.sweep = Sweep { shards: scenario.sweep.shards.clone(), ..Sweep::default() };
            }
            _ => (scenario.rate, scenario.sweep.rates) = (None, self.rate.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::scenario::load;

    #[test]
    fn only_a_change_of_load_drops_the_target() {
        let small = load("small").unwrap();
        let shorter = Overrides { duration: Some(TimeSpan(5_000_000)), ..Overrides::default() }.apply(&small).unwrap();
        assert_eq!((shorter.duration, shorter.target), (TimeSpan(5_000_000), small.target));
        let wider = Overrides { connections: Some(3), ..Overrides::default() }.apply(&small).unwrap();
        assert_eq!((wider.subscribers, wider.target), (3, Target::default()));
    }

    #[test]
    fn a_flag_that_means_nothing_is_refused() {
        let error = Overrides { rate: vec![5], ..Overrides::default() }.apply(&load("idle").unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "idle: --rate does not apply to this kind of scenario");
    }
}
