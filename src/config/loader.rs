//! Builds a `Config` from a file, the environment and flags, and gathers every problem on the way.

use std::ffi::OsString;
use std::path::Path;

use super::error::{ConfigError, Origin};
use super::keys::{self, Draft};
use super::reader::Reader;
use super::settings::validate;
use super::settings::{Config, ConfigFile};
use super::source::Source;
use super::value::{Entry, Value};
use super::{digest, syntax};

/// Warnings about single entries that are spelled out; the rest are only counted.
const WARNINGS_MAX: usize = 100;

/// Whatever is applied later overrides what was applied before.
pub(crate) struct Loader<'a> {
    source: &'a dyn Source,
    draft: Draft,
    reader: Reader,
}

impl<'a> Loader<'a> {
    pub fn new(source: &'a dyn Source) -> Self {
        Self { source, draft: Draft::default(), reader: Reader::default() }
    }

    pub fn read_file(&mut self, path: &Path) {
        match syntax::read(path, self.source) {
            Ok(entries) => {
                self.draft.config().file = Some(ConfigFile { path: path.into(), digest: digest::of(&entries) });
                self.reader.entries(&keys::TOP, &mut self.draft, &entries);
                self.draft.check_file(&mut self.reader);
            }
            Err(problem) => self.reader.problems.push(problem),
        }
    }

    /// Applies the `CORELAY_*` variables; an empty one counts as unset.
    pub fn read_environment(&mut self) {
        for &(variable, key) in keys::VARIABLES {
            if let Some(text) = self.source.variable(variable).filter(|text| !text.is_empty()) {
                self.set_argument(key, text, Origin::Variable(variable));
            }
        }
    }

    /// Applies `flag` as the key that it stands for.
    pub fn set_flag(&mut self, flag: &str, key: &str, text: OsString) {
        self.set_argument(key, text, Origin::Flag(flag.into()));
    }

    fn set_argument(&mut self, name: &str, text: OsString, origin: Origin) {
        let found = keys::FOR_ARGUMENTS.iter().find_map(|block| Some((block, block.find(name)?)));
        let (block, key) = found.expect("flags and variables name keys");
        let entry = Entry { key: name.into(), value: Value::Argument(text).into(), origin, is_variable: false };
        self.reader.apply(block, key, &mut self.draft, &entry);
    }

    pub fn finish(self) -> Result<Config, ConfigError> {
        let Self { source, draft, mut reader } = self;
        // A flag that stands for two keys, or a variable that many users share, would say the same thing again.
        reader.problems.dedup();
        let mut config = draft.finish(source, &mut reader);
        for (key, file) in &reader.files {
            if let Err(error) = source.try_open(&file.value) {
                reader.problems.push(file.origin.about(key, &format!("cannot read {:?}: {error}", file.value)));
            }
        }
        for violation in validate::violations(&config) {
            let places = violation.keys.iter().flat_map(|&key| keys::VALIDATED.map(|block| (block, key)));
            let origin = places.filter_map(|(block, key)| reader.origin(block, key)).next();
            reader.problems.push(origin.unwrap_or(&Origin::Unknown).problem(violation.cause));
        }
        config.warnings = warnings(&mut reader);
        ConfigError::check(reader.problems).map(|()| config)
    }
}

fn warnings(reader: &mut Reader) -> Vec<String> {
    reader.warnings.dedup();
    let mut lines: Vec<String> = reader.warnings.iter().take(WARNINGS_MAX).map(ToString::to_string).collect();
    if reader.warnings.len() > WARNINGS_MAX {
        lines.push(format!("and {} more warnings", reader.warnings.len() - WARNINGS_MAX));
    }
    if !reader.idle.is_empty() {
        let names: Vec<&str> = reader.idle.iter().map(String::as_str).collect();
        lines.push(format!("These settings have no effect in corelay: {}", names.join(", ")));
    }
    lines
}
