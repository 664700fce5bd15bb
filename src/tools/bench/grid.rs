//! A grid of corelay's settings and a scenario's. Those of corelay are flags that the broker accepts at every point of a
//! grid that parses, because the broker's own reader checks each value.

use std::fmt;

use serde::{Serialize, Serializer};

use super::BenchError;
use super::scenario::{Overrides, Scenario};
use crate::base::text::printable;
use crate::config::{Config, Loader, System, did_you_mean};

/// With five runs of two seconds, this many already take a quarter of an hour for each scenario.
const POINTS_MAX: usize = 64;

pub const SHARDS: &str = "shards";
pub const SAMPLING: &str = "latency_sampling";
/// corelay's own. Each is the name of a flag and of a key.
const SETTINGS: [&str; 7] = ["io", "spin", SHARDS, "read_budget", "l1_size", "generation_stripes", SAMPLING];
/// What people call some of them.
const ALIASES: [(&str, &str); 6] = [
    ("driver", "io"),
    ("l1", "l1_size"),
    ("stripes", "generation_stripes"),
    ("sampling", SAMPLING),
    ("fanout", "subscribers"),
    ("fan_out", "subscribers"),
];

/// Whether a setting is corelay's, and not a scenario's.
fn is_of_server(setting: &str) -> bool {
    SETTINGS.contains(&setting)
}

/// Every combination of its axes' values. Without an axis there is one point, which sets nothing.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Grid(pub Vec<GridAxis>);

#[derive(Debug, Clone, Serialize)]
pub struct GridAxis {
    pub setting: &'static str,
    /// As the user wrote them, in that order.
    pub values: Vec<String>,
}

/// A value for each of some settings.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Point(Vec<(&'static str, String)>);

impl Grid {
    /// Each text is `SETTING=VALUE,VALUE...`.
    pub fn parse(texts: &[String]) -> Result<Self, BenchError> {
        let mut grid = Self::default();
        for text in texts {
            let refuse = |problem| BenchError::Input(format!("--grid {}: {problem}", printable(text.as_bytes())));
            let axis = GridAxis::parse(text).map_err(refuse)?;
            if grid.varies(axis.setting) {
                return Err(refuse(format!("{} has a --grid already; list all its values in one", axis.setting)));
            }
            grid.0.push(axis);
        }
        if grid.varies("connections") && grid.varies("subscribers") {
            return Err(BenchError::Input("--grid: where there are subscribers, connections means them too".into()));
        }
        let count = grid.0.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.values.len()));
        if count > POINTS_MAX {
            return Err(BenchError::Input(format!("the grid has {count} points, and may have {POINTS_MAX}; split it")));
        }
        Ok(grid)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn varies(&self, setting: &str) -> bool {
        self.0.iter().any(|axis| axis.setting == setting)
    }

    pub fn varies_server(&self) -> bool {
        self.0.iter().any(|axis| is_of_server(axis.setting))
    }

    /// The scenario at each combination of the values of its own settings. `flags` have been applied to it.
    pub fn loads(&self, scenario: &Scenario, flags: &Overrides) -> Result<Vec<(Point, Scenario)>, BenchError> {
        let axes = Self(self.0.iter().filter(|axis| !is_of_server(axis.setting)).cloned().collect());
        if let Some(GridAxis { setting, .. }) = axes.0.iter().find(|it| !Overrides::applies(it.setting, scenario.kind))
        {
            let name = &scenario.name;
            return Err(BenchError::Input(format!("{name}: --grid {setting} does not apply to this kind of scenario")));
        }
        let at = |point: Point| {
            let mut overrides = flags.kept_in_grid(scenario.kind);
            point.0.iter().for_each(|(setting, value)| overrides.set(setting, value).expect("the axis has read it"));
            match overrides.apply(scenario) {
                Ok(load) => Ok((point, load)),
                Err(error) if point.is_empty() => Err(error),
                Err(error) => Err(BenchError::Input(format!("--grid {point}: {error}"))),
            }
        };
        axes.points().into_iter().map(at).collect()
    }

    /// The last axis changes fastest.
    pub fn points(&self) -> Vec<Point> {
        self.0.iter().fold(vec![Point::default()], |points, GridAxis { setting, values }| {
            let extended = |point: &Point, value: &String| Point([&point.0[..], &[(*setting, value.clone())]].concat());
            points.iter().flat_map(|point| values.iter().map(move |value| extended(point, value))).collect()
        })
    }
}

impl GridAxis {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, list) = text.split_once('=').ok_or("write SETTING=VALUE,VALUE, as in l1_size=off,16384")?;
        let setting = setting_named(name)?;
        let values: Vec<String> = list.split(',').map(|value| value.trim().into()).collect();
        if values.len() > POINTS_MAX {
            return Err(format!("a grid may have {POINTS_MAX} points"));
        }
        if values.iter().any(String::is_empty) {
            return Err("a value is empty".into());
        }
        if is_of_server(setting) {
            check_values(&values, |value| config_with(setting, value))?;
        } else {
            check_values(&values, |value| {
                let mut overrides = Overrides::default();
                overrides.set(setting, value).map(|()| overrides)
            })?;
        }
        Ok(Self { setting, values })
    }
}

/// Each value must be readable, and mean something else than those before it.
fn check_values<T: PartialEq>(values: &[String], read: impl Fn(&str) -> Result<T, String>) -> Result<(), String> {
    let mut seen = Vec::new();
    for value in values {
        let meaning = read(value)?;
        if let Some(earlier) = seen.iter().position(|other| *other == meaning) {
            return Err(format!("{value} is the same as {}", values[earlier]));
        }
        seen.push(meaning);
    }
    Ok(())
}

fn setting_named(name: &str) -> Result<&'static str, String> {
    let name = name.trim().trim_start_matches('-').to_lowercase().replace('-', "_");
    if name == "rate" {
        return Err("rates are swept with --rate RATE,RATE, which works beside a grid too".into());
    }
    let known = || SETTINGS.into_iter().chain(Overrides::KEYS).map(|setting| (setting, setting)).chain(ALIASES);
    known().find(|(spelling, _)| *spelling == name).map(|(_, setting)| setting).ok_or_else(|| {
        let hint = did_you_mean(&name, known().map(|(spelling, _)| spelling));
        let (servers, scenarios) = (SETTINGS.join(", "), Overrides::KEYS.join(", "));
        format!("a grid can vary {servers}, a scenario's {scenarios}, and nothing else{hint}")
    })
}

fn config_with(setting: &str, value: &str) -> Result<Config, String> {
    let mut loader = Loader::new(&System);
    loader.set_flag(setting, setting, value.into());
    // The caller names the flag, and the reader names it once or twice more.
    loader.finish().map_err(|error| {
        let cause = error.to_string();
        cause.trim_start_matches("flag ").trim_start_matches(&format!("{setting}: ")).into()
    })
}

impl Point {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, setting: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| *name == setting).map(|(_, value)| value.as_str())
    }

    pub fn shards(&self) -> Option<usize> {
        self.get(SHARDS).map(|count| count.parse().expect("the broker's reader took it for a count"))
    }

    /// corelay's.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .filter(|(setting, _)| is_of_server(setting))
            .map(|(setting, value)| format!("--{setting}={value}"))
    }

    /// The scenario's settings among them.
    pub fn of_load(&self) -> Self {
        self.only(|setting| !is_of_server(setting))
    }

    pub fn only(&self, keeps: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(setting, _)| keeps(setting)).cloned().collect())
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(setting, value)| format!("{setting}={value}")).collect::<Vec<_>>().join(" "))
    }
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(setting, value)| (setting, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(texts: &[&str]) -> Result<Grid, String> {
        Grid::parse(&texts.iter().map(|&text| text.into()).collect::<Vec<_>>()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_grid_is_every_combination_in_the_order_written() {
        let points = parse(&["Driver=uring, epoll", "--l1-size=off,1024", "shards=+2"]).unwrap().points();
        let shown: Vec<_> = points.iter().map(|point| point.only(|name| name != SHARDS).to_string()).collect();
        assert_eq!(
            shown,
            ["io=uring l1_size=off", "io=uring l1_size=1024", "io=epoll l1_size=off", "io=epoll l1_size=1024"]
        );
        assert_eq!((points[3].flags().next().unwrap().as_str(), points[3].shards()), ("--io=epoll", Some(2)));
        assert_eq!(Grid::default().points(), [Point::default()]);
    }

    #[test]
    fn a_scenarios_settings_change_its_load_and_are_no_flags_of_the_server() {
        let grid = parse(&["size=64,1KiB", "spin=0", "Fan-out=2,1k"]).unwrap();
        let loads = |name| grid.loads(&crate::tools::bench::scenario::load(name).unwrap(), &Overrides::default());
        let found: Vec<_> = loads("quiet").unwrap().iter().map(|(_, it)| (it.size.0, it.subscribers)).collect();
        assert_eq!(found, [(64, 2), (64, 1000), (1024, 2), (1024, 1000)]);
        let last = grid.points().pop().unwrap();
        assert_eq!(last.flags().collect::<Vec<_>>(), ["--spin=0"]);
        assert_eq!(last.of_load(), loads("quiet").unwrap()[3].0);
        assert!(loads("reqrep").unwrap_err().to_string().starts_with("reqrep: --grid subscribers does not apply"));
        Overrides::KEYS.iter().for_each(|key| _ = Overrides::default().set(key, "1"));
    }

    #[test]
    fn flags_hold_at_every_point_and_only_the_points_must_be_valid() {
        let loads = |name, (key, value), axis| {
            let mut flags = Overrides::default();
            flags.set(key, value).unwrap();
            let scenario = flags.apply_unchecked(&crate::tools::bench::scenario::load(name).unwrap()).unwrap();
            parse(&[axis]).unwrap().loads(&scenario, &flags)
        };
        assert_eq!(loads("quiet", ("slow_workers", "2"), "queue_members=4,8").unwrap().len(), 2);
        assert!(
            loads("js-publish", ("connections", "4"), "streams=1,4").unwrap().iter().all(|it| it.1.connections == 4)
        );
        let error = loads("js-publish", ("connections", "4"), "streams=1,8").unwrap_err();
        assert!(error.to_string().starts_with("--grid streams=8: js-publish: "), "{error}");
    }

    #[test]
    fn each_mistake_names_its_cause() {
        for (texts, expected) in [
            (&["l1_sise=4"][..], "and nothing else; did you mean \"l1_size\"?"),
            (&["port=1"], "--grid port=1: a grid can vary io, spin, shards,"),
            (&["size=1KiB,1024"], "1024 is the same as 1KiB"),
            (&["storage=disk"], "use file or memory"),
            (&["rate=1,2"], "rates are swept with --rate"),
            (&["spin"], "write SETTING=VALUE,VALUE"),
            (&["spin=0,"], "a value is empty"),
            (&["io=uring,kqueue"], "--grid io=uring,kqueue: expected auto, uring or epoll, found \"kqueue\""),
            (&["shards=0"], "--grid shards=0: 0 is not between 1 and 256"),
            (&["read_budget=64KB,65536"], "65536 is the same as 64KB"),
            (&["io=uring", "driver=epoll"], "io has a --grid already"),
            (&["shards=1,2,3,4,5,6,7,8,9", "stripes=1,2,3,4,5,6,7,8"], "the grid has 72 points, and may have 64"),
        ] {
            let error = parse(texts).unwrap_err();
            assert!(error.contains(expected), "{texts:?}: {error}");
        }
    }
}
