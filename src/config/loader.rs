//! Builds a `Config` from a file, the environment and flags, and gathers every problem on the way.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use super::absent::{self, Absent};
use super::error::{ConfigError, Origin, Problem, quote};
use super::keys::{self, Key};
use super::settings::Config;
use super::source::Source;
use super::value::{Entry, Value};
use super::{did_you_mean, syntax, validate};

const BLOCK: &str = "corelay";

/// Whatever is applied later overrides what was applied before.
#[derive(Default)]
pub(crate) struct Loader {
    config: Config,
    /// Where each key was last set, by its usual name.
    origins: HashMap<&'static str, Origin>,
    problems: Vec<Problem>,
}

impl Loader {
    pub fn read_file(&mut self, path: &Path, source: &dyn Source) {
        match syntax::read(path, source) {
            Ok(entries) => self.top_level(&entries),
            Err(problem) => self.problems.push(problem),
        }
    }

    /// Applies the `CORELAY_*` variables; an empty one counts as unset.
    pub fn read_environment(&mut self, source: &dyn Source) {
        for &(variable, key) in keys::VARIABLES {
            if let Some(text) = source.variable(variable).filter(|text| !text.is_empty()) {
                self.set_argument(key, text, Origin::Variable(variable));
            }
        }
    }

    /// Applies `flag` as the supported key that it stands for.
    pub fn set_flag(&mut self, flag: &str, key: &str, text: OsString) {
        self.set_argument(key, text, Origin::Flag(flag.into()));
    }

    pub fn set_absent_flag(&mut self, flag: &str, absent: &Absent, text: OsString) {
        if let Err(cause) = absent.check(&Value::Argument(text)) {
            self.problems.push(Origin::Flag(flag.into()).problem(cause));
        }
    }

    pub fn finish(mut self) -> Result<Config, ConfigError> {
        // A flag that stands for two keys would say the same thing twice.
        self.problems.dedup();
        for violation in validate::violations(&self.config) {
            let origin = violation.keys.iter().find_map(|key| self.origins.get(key));
            self.problems.push(origin.unwrap_or(&Origin::Unknown).problem(violation.cause));
        }
        ConfigError::check(self.problems).map(|()| self.config)
    }

    fn top_level(&mut self, entries: &[Entry]) {
        for (name, entry, is_last) in by_name(entries) {
            let (key, absent) = (keys::find(keys::TOP, &name), absent::find_key(&name));
            if key.is_none() && absent.is_none() && name != BLOCK {
                let hint =
                    if keys::find(keys::OWN, &name).is_some() { "; it belongs in a corelay { } block" } else { "" };
                self.unknown(entry, hint, keys::names(keys::TOP).chain(absent::key_names()).chain([BLOCK]));
            } else if !is_last {
                continue;
            } else if let Some(key) = key {
                self.set_entry(key, entry);
            } else if let Some(absent) = absent {
                self.report(entry, absent.check(&entry.value));
            } else if let Value::Map(entries) = &*entry.value {
                self.own_block(entries);
            } else {
                self.report(entry, Err(entry.value.mismatch("a map")));
            }
        }
    }

    fn own_block(&mut self, entries: &[Entry]) {
        for (name, entry, is_last) in by_name(entries) {
            match keys::find(keys::OWN, &name) {
                Some(key) if is_last => self.set_entry(key, entry),
                Some(_) => {}
                None => {
                    let hint = match name.starts_with(|c: char| c.is_ascii_digit()) {
                        true => "; a list of CPUs with commas needs quotes",
                        false if keys::find(keys::TOP, &name).is_some() => "; it belongs outside the corelay block",
                        false => "",
                    };
                    self.unknown(entry, hint, keys::names(keys::OWN));
                }
            }
        }
    }

    fn unknown(&mut self, entry: &Entry, hint: &str, known: impl Iterator<Item = &'static str>) {
        // A file that is not a config at all has a great many unknown keys, and each suggestion is a search.
        const SUGGESTIONS_MAX: usize = 100;
        if !entry.is_variable {
            let suggests = hint.is_empty() && self.problems.len() < SUGGESTIONS_MAX;
            let hint = if suggests { did_you_mean(&entry.key, known) } else { hint.into() };
            self.problems.push(entry.origin.problem(format!("unknown key {}{hint}", quote(&entry.key))));
        }
    }

    fn set_entry(&mut self, key: &Key, entry: &Entry) {
        let result = self.set(key, &entry.value, &entry.origin);
        self.report(entry, result);
    }

    fn set_argument(&mut self, name: &str, text: OsString, origin: Origin) {
        let key = keys::find(keys::TOP, name).or(keys::find(keys::OWN, name)).expect("flags and variables name keys");
        if let Err(cause) = self.set(key, &Value::Argument(text), &origin) {
            self.problems.push(origin.problem(cause));
        }
    }

    fn set(&mut self, key: &Key, value: &Value, origin: &Origin) -> Result<(), String> {
        (key.set)(&mut self.config, value)?;
        self.origins.insert(key.names[0], origin.clone());
        Ok(())
    }

    fn report(&mut self, entry: &Entry, result: Result<(), String>) {
        if let Err(cause) = result {
            self.problems.push(entry.origin.problem(format!("{}: {cause}", entry.key)));
        }
    }
}

/// Each entry with its key in lower case, and whether it is the last of that name.
fn by_name(entries: &[Entry]) -> impl Iterator<Item = (String, &Entry, bool)> {
    let named = || entries.iter().enumerate().map(|(index, entry)| (entry.key.to_lowercase(), index));
    let last: HashMap<String, usize> = named().collect();
    named().map(move |(name, index)| {
        let is_last = last[&name] == index;
        (name, &entries[index], is_last)
    })
}
