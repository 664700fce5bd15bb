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
use super::{did_you_mean, jetstream, syntax, validate};

/// What may stand at one level of a file.
struct Block {
    keys: &'static [Key],
    absent: &'static [Absent],
    /// Keys that do more than set a field, such as those that open another block.
    special: &'static [(&'static str, Reader)],
    /// Advice on an unknown key, as the end of a sentence.
    hint: fn(&str) -> &'static str,
}

type Reader = fn(&mut Loader, &Value) -> Result<(), String>;

static TOP: Block = Block {
    keys: keys::TOP,
    absent: absent::ABSENT,
    special: &[("corelay", |loader, value| loader.read_map(&OWN, value)), ("jetstream", Loader::read_jetstream)],
    hint: |name| match name {
        _ if keys::find(keys::OWN, name).is_some() => "; it belongs in a corelay { } block",
        _ if keys::find(jetstream::KEYS, name).is_some() => "; it belongs in a jetstream { } block",
        _ => "",
    },
};

static OWN: Block = Block {
    keys: keys::OWN,
    absent: &[],
    special: &[],
    hint: |name| match name {
        _ if name.starts_with(|c: char| c.is_ascii_digit()) => "; a list of CPUs with commas needs quotes",
        _ if keys::find(keys::TOP, name).is_some() => "; it belongs outside the corelay block",
        _ => "",
    },
};

static JETSTREAM: Block = Block {
    keys: jetstream::KEYS,
    absent: absent::IN_JETSTREAM,
    special: &[
        ("enabled", Loader::enable_jetstream),
        ("enable", Loader::enable_jetstream),
        ("limits", |loader, value| loader.read_map(&JETSTREAM_LIMITS, value)),
    ],
    hint: |name| if keys::find(jetstream::LIMITS, name).is_some() { "; it belongs in a limits { } block" } else { "" },
};

static JETSTREAM_LIMITS: Block =
    Block { keys: jetstream::LIMITS, absent: absent::IN_JETSTREAM_LIMITS, special: &[], hint: |_| "" };

impl Block {
    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        keys::names(self.keys).chain(absent::key_names(self.absent)).chain(self.special.iter().map(|(name, _)| *name))
    }
}

/// Whatever is applied later overrides what was applied before.
#[derive(Default)]
pub(crate) struct Loader {
    config: Config,
    has_jetstream: bool,
    /// Where each key was last set, by its usual name.
    origins: HashMap<&'static str, Origin>,
    problems: Vec<Problem>,
}

impl Loader {
    pub fn read_file(&mut self, path: &Path, source: &dyn Source) {
        match syntax::read(path, source) {
            Ok(entries) => self.read_block(&TOP, &entries),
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
        self.config.jetstream = self.has_jetstream.then(|| self.config.jetstream.take().unwrap_or_default());
        // A flag that stands for two keys would say the same thing twice.
        self.problems.dedup();
        for violation in validate::violations(&self.config) {
            let origin = violation.keys.iter().find_map(|key| self.origins.get(key));
            self.problems.push(origin.unwrap_or(&Origin::Unknown).problem(violation.cause));
        }
        ConfigError::check(self.problems).map(|()| self.config)
    }

    fn read_block(&mut self, block: &Block, entries: &[Entry]) {
        for (name, entry, is_last) in by_name(entries) {
            let (key, absent) = (keys::find(block.keys, &name), absent::find_key(block.absent, &name));
            let special = block.special.iter().find(|(special, _)| *special == name);
            match (key, absent, special) {
                (None, None, None) => self.unknown(entry, (block.hint)(&name), block.names()),
                _ if !is_last => {}
                (Some(key), ..) => self.set_entry(key, entry),
                (_, Some(absent), _) => self.report(entry, absent.check(&entry.value)),
                (.., Some((_, read))) => {
                    let result = read(self, &entry.value);
                    self.report(entry, result);
                }
            }
        }
    }

    fn read_map(&mut self, block: &Block, value: &Value) -> Result<(), String> {
        let Value::Map(entries) = value else { return Err(value.mismatch("a map")) };
        self.read_block(block, entries);
        Ok(())
    }

    fn read_jetstream(&mut self, value: &Value) -> Result<(), String> {
        if let Value::Map(entries) = value {
            self.has_jetstream = true;
            self.read_block(&JETSTREAM, entries);
        } else {
            self.has_jetstream = jetstream::is_enabled(value)?;
        }
        Ok(())
    }

    fn enable_jetstream(&mut self, value: &Value) -> Result<(), String> {
        value.boolean().map(|on| self.has_jetstream = on)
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
        let value = Value::Argument(text);
        let result = match keys::find(keys::TOP, name).or(keys::find(keys::OWN, name)) {
            Some(key) => self.set(key, &value, &origin),
            None if name == "jetstream" => self.read_jetstream(&value),
            None => unreachable!("flags and variables name keys"),
        };
        if let Err(cause) = result {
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
