//! The scenarios in `perf/scenarios`, built into the binary.

use super::{Scenario, Target, file};
use crate::base::text::printable;
use crate::config::did_you_mean;
use crate::tools::bench::BenchError;

macro_rules! scenarios {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../../perf/scenarios/", $name, ".toml")))),*]
    };
}

/// In the order of the report.
const FILES: &[(&str, &str)] = scenarios![
    "small",
    "medium",
    "large",
    "fanout",
    "subjects",
    "churn",
    "reqrep",
    "cross",
    "medium-permissions",
    "medium-tls",
    "route",
    "route-subjects",
    "route-reqrep",
    "leaf",
    "quiet",
    "busy",
    "reqrep-latency",
    "idle",
    "sweep",
    "scaling",
    "frozen",
    "mixed",
    "slow-worker",
    "rotating",
    "million",
    "hot",
    "hot-paced",
    "flood",
    "fanout-x10",
    "subjects-x10",
    "reqrep-x10",
    "idle-tenth",
    "js-publish",
    "js-dedup",
    "js-many-streams",
    "js-many-clients",
    "js-fsync",
    "js-fsync-one",
    "js-one",
    "js-one-default",
    "js-consume",
    "js-restart",
    "kv-put",
    "kv-get",
    "js-publish-latency",
    "js-deliver-latency",
    "kv-put-latency",
    "kv-get-latency",
];

pub fn all() -> impl Iterator<Item = Scenario> {
    FILES.iter().map(|(name, text)| file::parse(name, text).expect("built-in scenarios are valid"))
}

/// The file of a built-in scenario, with its comments.
pub fn text(name: &str) -> Result<&'static str, BenchError> {
    FILES.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|&(_, text)| text).ok_or_else(|| {
        let (shown, hint) = (printable(name.as_bytes()), did_you_mean(name, FILES.iter().map(|&(own, _)| own)));
        BenchError::Input(format!("{shown}: `corelay bench list` has no such scenario{hint}"))
    })
}

pub(super) fn find(name: &str) -> Option<Scenario> {
    all().find(|scenario| scenario.name.eq_ignore_ascii_case(name))
}

/// Loads names, paths and the groups `targets`, `extras`, `core`, `jetstream`, `links` and `all`, each scenario once.
pub fn select(names: &[String]) -> Result<Vec<Scenario>, BenchError> {
    let has_target = |scenario: &Scenario| scenario.target != Target::default();
    let mut selected: Vec<Scenario> = Vec::new();
    for name in names {
        let group = match name.to_ascii_lowercase().as_str() {
            "all" => all().collect(),
            "targets" => all().filter(has_target).collect(),
            "extras" => all().filter(|scenario| !has_target(scenario)).collect(),
            "core" => all().filter(|scenario| !scenario.kind.is_jetstream()).collect(),
            "jetstream" => all().filter(|scenario| scenario.kind.is_jetstream()).collect(),
            "links" => all().filter(|scenario| scenario.link.is_some()).collect(),
            _ => vec![file::load(name)?],
        };
        for scenario in group {
            match selected.iter().find(|earlier| earlier.name == scenario.name) {
                None => selected.push(scenario),
                Some(earlier) if *earlier == scenario => {}
                Some(_) => {
                    return Err(BenchError::Input(format!("two scenarios are named {}; rename one", scenario.name)));
                }
            }
        }
    }
    Ok(selected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_is_built_in_and_described() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/perf/scenarios")).unwrap();
        assert_eq!(all().filter(|scenario| !scenario.description.is_empty()).count(), files.count());
    }

    #[test]
    fn groups_expand_without_repeats() {
        let selected = select(&["Quiet".into(), "targets".into()]).unwrap();
        assert_eq!((selected.len(), selected[0].name.as_str(), selected[1].name.as_str()), (28, "quiet", "small"));
        let count = |group: &str| select(&[group.into()]).unwrap().len();
        assert_eq!((count("jetstream"), count("core") + count("jetstream")), (16, count("all")));
        assert_eq!(count("links"), 4);
    }
}
