//! Reads a map by a table of its keys, so that each entry is applied, refused or named in a warning, and none is
//! passed over.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use super::did_you_mean;
use super::error::{Origin, Problem, quote};
use super::unsupported::Unsupported;
use super::value::{Entry, Value};

/// What may stand in one kind of map, which fills a `T`.
pub(super) struct Block<T: 'static> {
    /// What messages and the manual call it; empty at the top of a file.
    pub name: &'static str,
    pub keys: &'static [Key<T>],
    /// Advice on an unknown key, as the end of a sentence.
    pub hint: fn(&str) -> &'static str,
}

pub(super) const fn block<T>(name: &'static str, keys: &'static [Key<T>]) -> Block<T> {
    Block { name, keys, hint: |_| "" }
}

pub(super) struct Key<T> {
    /// The usual name, then its aliases.
    pub names: Names,
    pub action: KeyAction<T>,
}

type Names = &'static [&'static str];
type Setter<T> = fn(&mut T, &Value) -> Result<(), String>;
type Nester<T> = fn(&mut Reader, &mut T, &Entry) -> Outcome;

pub(super) enum KeyAction<T> {
    Set(Setter<T>),
    /// Opens another block, or needs to know its own place.
    Nest(Nester<T>),
    /// Has no effect here, and only its type is checked.
    Ignored(fn(&Value) -> Result<(), String>),
    Refused(Unsupported),
}

pub(super) const fn key<T>(names: Names, set: Setter<T>) -> Key<T> {
    Key { names, action: KeyAction::Set(set) }
}

pub(super) const fn nest<T>(names: Names, read: Nester<T>) -> Key<T> {
    Key { names, action: KeyAction::Nest(read) }
}

pub(super) const fn idle<T>(names: Names, check: fn(&Value) -> Result<(), String>) -> Key<T> {
    Key { names, action: KeyAction::Ignored(check) }
}

pub(super) const fn refused<T>(names: Names, unsupported: Unsupported) -> Key<T> {
    Key { names, action: KeyAction::Refused(unsupported) }
}

impl<T> Block<T> {
    pub fn find(&self, name: &str) -> Option<&'static Key<T>> {
        self.keys.iter().find(|key| key.names.contains(&name))
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<T> {
        self.keys.iter().flat_map(|key| key.names).copied()
    }
}

pub(super) type Outcome<T = ()> = Result<T, Fault>;

pub(super) enum Fault {
    /// To be reported at the entry that was being read.
    Cause(String),
    /// Something inside it has been reported already.
    Reported,
}

impl<T: Into<String>> From<T> for Fault {
    fn from(cause: T) -> Self {
        Self::Cause(cause.into())
    }
}

/// A setting that can only be judged once everything is read, with the place to blame then.
#[derive(Debug, Clone)]
pub(super) struct Located<T> {
    pub value: T,
    pub origin: Origin,
}

/// All that reading finds, besides the settings.
#[derive(Default)]
pub(super) struct Reader {
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// The names of settings that were given and have no effect.
    pub idle: BTreeSet<String>,
    /// Files that settings name, with their keys.
    pub files: Vec<(String, Located<PathBuf>)>,
    /// What the users' copies of default permissions take so far.
    pub copied_bytes: usize,
    /// Where each key was last set, by its block's name and its usual one.
    origins: HashMap<(&'static str, &'static str), Origin>,
}

impl Reader {
    pub fn entries<T>(&mut self, block: &Block<T>, target: &mut T, entries: &[Entry]) {
        for (name, entry, is_last) in by_name(entries) {
            match block.find(&name) {
                None => self.unknown(entry, (block.hint)(&name), block.names()),
                Some(key) if is_last => self.apply(block, key, target, entry),
                Some(_) => {}
            }
        }
    }

    /// Reads an entry whose value is a map into `target`.
    pub fn fill<T>(&mut self, block: &Block<T>, target: &mut T, entry: &Entry) -> Outcome {
        let entries = entry.value.map()?;
        self.all(|reader| reader.entries(block, target, entries))
    }

    /// The same, unless the value is a boolean, which it gives.
    pub fn fill_or_switch<T>(&mut self, block: &Block<T>, target: &mut T, entry: &Entry) -> Outcome<Option<bool>> {
        match &*entry.value {
            Value::Bool(on) => Ok(Some(*on)),
            Value::Map(_) => self.fill(block, target, entry).map(|()| None),
            value => Err(value.mismatch("true, false or a map").into()),
        }
    }

    pub fn read<T: Default>(&mut self, block: &Block<T>, entry: &Entry) -> Outcome<T> {
        let mut target = T::default();
        self.fill(block, &mut target, entry).map(|()| target)
    }

    /// Reads each member of an array as if it stood alone under the array's key.
    pub fn each_member(&mut self, entry: &Entry, mut read: impl FnMut(&mut Self, &Entry) -> Outcome) -> Outcome {
        let members = entry.value.array()?;
        self.all(|reader| {
            for value in members {
                let first = if let Value::Map(entries) = &**value { entries.first() } else { None };
                let member =
                    Entry { value: value.clone(), origin: first.unwrap_or(entry).origin.clone(), ..entry.clone() };
                let outcome = read(reader, &member);
                reader.report(&member, outcome);
            }
        })
    }

    /// Reads each entry of a map whose keys the user chooses.
    pub fn each_entry(&mut self, entry: &Entry, mut read: impl FnMut(&mut Self, &Entry) -> Outcome) -> Outcome {
        let entries = entry.value.map()?;
        self.all(|reader| {
            for inner in entries {
                if let Err(Fault::Cause(cause)) = read(reader, inner) {
                    reader.problems.push(inner.origin.problem(format!(
                        "{}: {}: {cause}",
                        entry.key,
                        quote(&inner.key)
                    )));
                }
            }
        })
    }

    fn all(&mut self, read: impl FnOnce(&mut Self)) -> Outcome {
        let before = self.problems.len();
        read(self);
        if self.problems.len() == before { Ok(()) } else { Err(Fault::Reported) }
    }

    pub fn apply<T>(&mut self, block: &Block<T>, key: &Key<T>, target: &mut T, entry: &Entry) {
        let outcome = match key.action {
            KeyAction::Set(set) => set(target, &entry.value).map_err(Fault::Cause),
            KeyAction::Nest(read) => read(self, target, entry),
            KeyAction::Ignored(check) => {
                self.idle.insert(match (&entry.origin, block.name) {
                    (Origin::Flag(flag), _) => flag.clone(),
                    (_, "") => key.names[0].into(),
                    (_, name) => format!("{name}.{}", key.names[0]),
                });
                check(&entry.value).map_err(Fault::Cause)
            }
            KeyAction::Refused(unsupported) => unsupported.check(&entry.value).map_err(Fault::Cause),
        };
        if outcome.is_ok() {
            self.origins.insert((block.name, key.names[0]), entry.origin.clone());
        }
        self.report(entry, outcome);
    }

    /// The name of a file that the broker will have to read; an empty one means no file.
    pub fn file(&mut self, entry: &Entry) -> Outcome<Option<PathBuf>> {
        let path = entry.value.path()?;
        self.files.extend(path.clone().map(|path| (entry.key.clone(), entry.place(path))));
        Ok(path)
    }

    pub fn warn(&mut self, entry: &Entry, text: &str) {
        self.warnings.push(entry.origin.about(&entry.key, text));
    }

    pub fn origin(&self, block: &'static str, key: &'static str) -> Option<&Origin> {
        self.origins.get(&(block, key))
    }

    /// Reports a problem at a key that was read earlier.
    pub fn blame(&mut self, block: &'static str, key: &'static str, cause: &str) {
        self.problems.push(self.origin(block, key).unwrap_or(&Origin::Unknown).about(key, cause));
    }

    fn report(&mut self, entry: &Entry, outcome: Outcome) {
        if let Err(Fault::Cause(cause)) = outcome {
            self.problems.push(entry.origin.about(&entry.key, &cause));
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
}

impl Entry {
    pub fn place<T>(&self, value: T) -> Located<T> {
        Located { value, origin: self.origin.clone() }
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
